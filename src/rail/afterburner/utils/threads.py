"""Thread counts and an order-preserving parallel map."""

import contextlib
import operator
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

_THREAD_LIMIT: ContextVar[int | None] = ContextVar("thread_limit", default=None)


@contextlib.contextmanager
def limit_threads(thread_count: int) -> Iterator[None]:
    """Override the result of `get_thread_count` in the calling thread, within the context.

    Parameters
    ----------
    thread_count
        The number of threads to use.
    """
    token = _THREAD_LIMIT.set(thread_count)
    try:
        yield
    finally:
        _THREAD_LIMIT.reset(token)


def get_thread_count() -> int:
    """Return the `limit_threads` override, else OMP_NUM_THREADS, else the number of CPUs available to the process.

    ceci passes its `threads_per_process` as OMP_NUM_THREADS.
    """
    if limit := _THREAD_LIMIT.get():
        return limit
    setting = os.environ.get("OMP_NUM_THREADS", "")
    if setting.isdigit() and int(setting) > 0:
        return int(setting)
    return os.process_cpu_count() or 1


def map_in_threads[Item, Result](function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """Apply a function in a thread pool and yield the results in input order.

    Unlike `Executor.map`, this reads only one item ahead of the threads, so memory use does not grow with `items`. With
    a thread count of 1, the function runs in the calling thread.

    Parameters
    ----------
    function
        A thread-safe function of one item.
    items
        The inputs, which are consumed lazily.
    """
    thread_count = get_thread_count()
    if thread_count == 1:
        yield from map(function, items)
        return
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(thread_count) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def run_concurrently(*jobs: Callable[[], Any]) -> list[Any]:
    """Run independent jobs in a thread pool and return their results in argument order.

    Parameters
    ----------
    *jobs
        Functions without arguments.
    """
    return list(map_in_threads(operator.call, jobs))
