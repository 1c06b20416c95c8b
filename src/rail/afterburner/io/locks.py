"""File locks that prevent concurrent writes to an output."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from rail.afterburner.errors import InputError
from rail.afterburner.io.hdf5 import LOCK_UNSUPPORTED_ERRNOS


@contextlib.contextmanager
def hold_file_lock(path: Path, output_label: str) -> Iterator[None]:
    """Hold an exclusive lock, or raise `InputError` without blocking if another process holds it.

    Parameters
    ----------
    path
        The lock file, which is deleted on release.
    output_label
        The description of the protected output in the error message.
    """
    try:
        lock = _acquire_lock(path)
    except filelock.Timeout as error:
        raise InputError(
            f"Another process is writing {output_label}. Wait for it, or write elsewhere. "
            f"If there is none, delete {error.lock_file}."
        ) from error
    try:
        yield
    finally:
        # Unlink before releasing, so that another process's lock file is never deleted.
        if not isinstance(lock, filelock.SoftFileLock):
            path.unlink(missing_ok=True)
        lock.release()


def _acquire_lock(path: Path) -> filelock.BaseFileLock:
    """Acquire an OS-level lock, which is released when its process exits.

    If the file system does not support locks, fall back to a soft lock: the existence of a `.held` file.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(path, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno not in LOCK_UNSUPPORTED_ERRNOS:
            raise
        lock = filelock.SoftFileLock(path.with_suffix(".held"), blocking=False)
        path.unlink(missing_ok=True)
        lock.acquire()
    return lock
