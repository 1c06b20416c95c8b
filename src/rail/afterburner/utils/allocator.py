"""Configuration of glibc's memory allocator."""

import contextlib
import ctypes
import functools
import platform

# Maps the mallopt parameters M_MMAP_THRESHOLD (-3) and M_TRIM_THRESHOLD (-1) to their values in bytes.
MALLOPT_THRESHOLDS = {-3: 32 * 2**20, -1: 128 * 2**20}


@functools.cache
def configure_allocator() -> None:
    """Raise glibc's mmap and trim thresholds, so that the memory of one chunk's arrays is reused for the next.

    This retains up to 128 MB per thread. Without it, requesting memory from the operating system takes a third of the
    run time of Dask workers, which Dask configures to release freed memory immediately.
    """
    if platform.libc_ver()[0] == "glibc":
        for parameter, threshold_bytes in MALLOPT_THRESHOLDS.items():
            ctypes.CDLL(None).mallopt(parameter, threshold_bytes)


def configure_dask_worker_allocator() -> None:
    """Call `configure_allocator` if this task runs in a worker process that Dask started, not in the user's process."""
    from distributed import get_worker

    with contextlib.suppress(ValueError):  # Dask's threaded scheduler has no workers.
        if get_worker().nanny:
            configure_allocator()
