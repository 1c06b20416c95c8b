"""An executor that distributes a survey's files among Dask workers."""

import contextlib
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rail.afterburner.errors import InputError
from rail.afterburner.execution.executor import Executor
from rail.afterburner.io.hats import import_optional_module
from rail.afterburner.utils.allocator import configure_dask_worker_allocator
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.threads import get_thread_count, limit_threads

DASK_PROGRESS_MESSAGE_COUNT = 10


def _identity(value: Any) -> Any:
    return value


def submit_shared_value(client: Any, value: Any) -> Any:
    """Return a future for `value`. Each worker fetches it once, and Dask can recompute it if all replicas are lost.

    Parameters
    ----------
    client
        The `distributed.Client`.
    value
        The object that many tasks take as an argument.
    """
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")  # Intentional: the value is sent only once.
        return client.submit(_identity, value, pure=False)


def find_dask_client() -> Any:
    """Return the default Dask client, or None if there is none."""
    try:
        return sys.modules["distributed"].default_client()
    except (KeyError, ValueError):
        return None


def share_with_workers(value: Any) -> Any:
    """Return a future for `value` if there is a default Dask client, and otherwise `value` itself.

    Parameters
    ----------
    value
        The object that many tasks take as an argument.
    """
    client = find_dask_client()
    return value if client is None else submit_shared_value(client, value)


def _run_task(task: Any, shared: Any, function: Callable[[Any, Any], Any]) -> Any:
    configure_dask_worker_allocator()
    with limit_threads(1):  # Dask already runs one task for each core.
        return function(shared, task)


class DaskExecutor(Executor):
    """An executor that runs tasks on Dask workers. The calling process is the root, and runs none of them.

    Parameters
    ----------
    client
        The `distributed.Client`.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._shared_value_and_future: tuple[Any, Any] = (None, None)

    def map(self, function: Callable[[Any, Any], Any], shared: Any, tasks: Sequence[Any]) -> list[Any]:
        from distributed import KilledWorker, as_completed

        if self._shared_value_and_future[0] is not shared:
            self._shared_value_and_future = shared, submit_shared_value(self._client, shared)
        futures = [
            self._client.submit(_run_task, task, self._shared_value_and_future[1], function, pure=False)
            for task in tasks
        ]
        try:
            for completed_count, future in enumerate(as_completed(futures, loop=self._client.loop), 1):
                future.result()
                if completed_count % max(len(futures) // DASK_PROGRESS_MESSAGE_COUNT, 1) == 0:
                    log.info("%s of %s files", f"{completed_count:,}", f"{len(futures):,}")
            return list(self._client.gather(futures))
        except KilledWorker as error:
            raise InputError(
                "Dask workers repeatedly died on one file, possibly because they ran out of memory. Use fewer workers."
            ) from error
        finally:
            self._client.cancel(futures)


@contextlib.contextmanager
def open_dask_executor(scheduler: str | None, worker_count: int | None) -> Iterator[DaskExecutor]:
    """Connect to a Dask cluster or start a local one, and yield its executor.

    Parameters
    ----------
    scheduler
        The scheduler's address, or the path of a Dask scheduler file. If None, a local cluster is started.
    worker_count
        The number of single-threaded worker processes in a local cluster. If None, `get_thread_count()`.
    """
    distributed = import_optional_module("distributed", "Dask")
    with contextlib.ExitStack() as stack:
        if scheduler is None:
            cluster = distributed.LocalCluster(
                n_workers=worker_count or get_thread_count(),
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                silence_logs=logging.ERROR,
            )
            client_arguments = {"address": stack.enter_context(cluster)}
        else:
            client_arguments = {"scheduler_file" if Path(scheduler).is_file() else "address": scheduler}
        try:
            client = stack.enter_context(distributed.Client(**client_arguments, set_as_default=False))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach a Dask scheduler at {scheduler}: {error}.") from error
        yield DaskExecutor(client)
