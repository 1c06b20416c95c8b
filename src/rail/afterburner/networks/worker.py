"""A child process for TensorFlow, so that training neither reads nor changes the state of the caller's process.

TensorFlow's thread pools and devices, and Keras's backend and dtype policy, are global and cannot be restored. The
worker is started with `subprocess`, because `multiprocessing` cannot start children from Dask's daemonic workers.
It is reused between calls, since importing TensorFlow takes seconds.
"""

import atexit
import contextlib
import importlib
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any

import cloudpickle

from rail.afterburner.utils.allocator import configure_allocator

PRELOADED_MODULE = "rail.afterburner.networks.ensemble_training"
WORKER_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "KERAS_BACKEND": "tensorflow",
    "KERAS_HOME": os.devnull,  # The user's keras.json is neither read nor created.
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "0",
    # The networks are too small to gain from intra-op threads, and sums would depend on the thread count.
    "TF_NUM_INTRAOP_THREADS": "1",
}
CALLBACK_MESSAGE, RESULT_MESSAGE, EXCEPTION_MESSAGE = range(3)

type WorkerProcess = subprocess.Popen[bytes]

_idle_workers: list[WorkerProcess] = []


def preload_worker() -> None:
    """Start a worker if none is idle, so that it imports TensorFlow while the caller does other work."""
    if not _idle_workers:
        _idle_workers.append(_start_worker())


def call_in_worker(
    function_name: str, arguments: Mapping[str, Any], callbacks: Mapping[str, Callable[..., Any]]
) -> Any:
    """Call a function in a worker, and return its result or raise its exception.

    Parameters
    ----------
    function_name
        The function, as `module:name`.
    arguments
        Keyword arguments that are copied to the worker.
    callbacks
        Keyword arguments that are functions, and run in the calling thread whenever the worker calls them.
    """
    worker = _acquire_worker()
    assert worker.stdin is not None
    assert worker.stdout is not None
    try:
        _send_message(worker.stdin, (function_name, arguments, list(callbacks)))
        while (message := pickle.load(worker.stdout))[0] == CALLBACK_MESSAGE:
            _, name, callback_arguments = message
            _send_message(worker.stdin, callbacks[name](*callback_arguments))
    except BaseException as error:
        _stop_worker(worker)
        if isinstance(error, EOFError | BrokenPipeError):
            raise ChildProcessError(
                f"The process that trains the networks ended with status {worker.returncode}. Check that there is "
                "enough memory, and that `import tensorflow` works."
            ) from error
        raise
    _idle_workers.append(worker)
    if message[0] == EXCEPTION_MESSAGE:
        raise message[1]
    return message[1]


def _acquire_worker() -> WorkerProcess:
    with contextlib.suppress(IndexError):
        while (worker := _idle_workers.pop()).poll() is not None:
            _stop_worker(worker)
        return worker
    return _start_worker()


def _start_worker() -> WorkerProcess:
    inherited_environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("TF_", "KERAS_"))
    }
    import_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=os.sep,  # The caller's directory may be deleted while the worker runs.
        env=inherited_environment | WORKER_ENVIRONMENT | {"PYTHONPATH": import_path},
    )


def _stop_worker(worker: WorkerProcess) -> None:
    with contextlib.suppress(BrokenPipeError), worker:
        worker.kill()
    worker.wait()


@atexit.register
def _stop_idle_workers() -> None:
    while _idle_workers:
        _stop_worker(_idle_workers.pop())


def _send_message(stream: IO[bytes], message: Any) -> None:
    cloudpickle.dump(message, stream)
    stream.flush()


def _serve_requests() -> None:
    """Serve `call_in_worker` requests until the parent closes the pipe."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles SIGINT and kills a busy worker.
    requests, responses, lock = sys.stdin.buffer, os.fdopen(os.dup(1), "wb"), threading.Lock()
    os.dup2(2, 1)  # Redirect stdout to stderr, so that library output cannot corrupt the response pipe.
    configure_allocator()
    importlib.import_module(PRELOADED_MODULE)

    def call_parent(name: str, *arguments: Any) -> Any:
        with lock:
            _send_message(responses, (CALLBACK_MESSAGE, name, arguments))
            return pickle.load(requests)

    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            function_name, arguments, callback_names = pickle.load(requests)
            arguments |= {name: partial(call_parent, name) for name in callback_names}
            try:
                response = RESULT_MESSAGE, pkgutil.resolve_name(function_name)(**arguments)
            except Exception as error:
                error.add_note(f"In the training process:\n{''.join(traceback.format_tb(error.__traceback__))}")
                response = EXCEPTION_MESSAGE, error
            _send_message(responses, response)


if __name__ == "__main__":
    _serve_requests()
else:
    os.register_at_fork(after_in_child=_idle_workers.clear)  # The pipes belong to the parent.
