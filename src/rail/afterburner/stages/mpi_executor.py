"""Synchronization of MPI ranks.

MPI's blocking calls busy-wait, which takes a core from the worker threads, so these functions poll and sleep.
"""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rail.afterburner.errors import InputError
from rail.afterburner.execution.executor import Executor

MPI_POLL_INTERVAL_SECONDS = 0.0005
WRITE_TOKEN_TAG = 1
RANK_COUNT_VARIABLE = "RAIL_AFTERBURNER_RANKS"
# Environment variables with the process count, set by the CLI, MPICH's mpiexec, Open MPI's mpiexec and srun.
WORLD_SIZE_VARIABLES = (RANK_COUNT_VARIABLE, "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")


def check_world_size(world_size: int) -> None:
    """Raise `InputError` if several processes were launched but MPI reports a world size of 1.

    Each process would otherwise run the whole job.

    Parameters
    ----------
    world_size
        The size of the MPI communicator.
    """
    launched_count = next(
        (os.environ[name] for name in WORLD_SIZE_VARIABLES if os.environ.get(name, "").isdigit()), "1"
    )
    if world_size == 1 and int(launched_count) > 1:
        raise InputError(
            f"{launched_count} processes were started, but MPI gives each of them rank 0 of 1. The launcher does "
            "not belong to the MPI library that mpi4py uses: build mpi4py against the cluster's MPI, or use its own "
            "mpiexec."
        )


def _wait_until(predicate: Callable[[], bool]) -> None:
    while not predicate():
        time.sleep(MPI_POLL_INTERVAL_SECONDS)


@contextlib.contextmanager
def hold_write_token(comm: Any, write_index: int, write_count: int) -> Iterator[None]:
    """Serialize writes in index order: receive the token on entry, and send it to the next rank on exit.

    Parameters
    ----------
    comm
        The MPI communicator.
    write_index
        The index of the write. It must belong to this rank: `write_index % comm.size == comm.rank`.
    write_count
        The total number of writes on all ranks.
    """
    if write_index > 0:
        _wait_until(lambda: comm.iprobe((write_index - 1) % comm.size, WRITE_TOKEN_TAG))
        comm.recv(source=(write_index - 1) % comm.size, tag=WRITE_TOKEN_TAG)
    yield
    if write_index + 1 < write_count:
        comm.send(None, (write_index + 1) % comm.size, WRITE_TOKEN_TAG)


def wait_at_barrier(comm: Any) -> None:
    """Block until every rank has reached the barrier.

    Parameters
    ----------
    comm
        The MPI communicator, or None to return immediately.
    """
    if comm is not None:
        _wait_until(comm.Ibarrier().Test)


class MpiExecutor(Executor):
    """An executor that distributes tasks round-robin over MPI ranks. Rank 0 is the root.

    Parameters
    ----------
    comm
        The MPI communicator.
    """

    def __init__(self, comm: Any) -> None:
        self._comm = comm
        self.is_root = comm.rank == 0

    def get_local_tasks[Task](self, tasks: Sequence[Task]) -> Sequence[Task]:
        return tasks[self._comm.rank :: self._comm.size]

    def broadcast_from_root(self, value: Any) -> Any:
        return self._comm.bcast(value)

    def gather_dicts(self, local_items: dict[Any, Any]) -> dict[Any, Any]:
        return {key: value for rank_dict in self._comm.allgather(local_items) for key, value in rank_dict.items()}

    def wait_for_ranks(self) -> None:
        wait_at_barrier(self._comm)
