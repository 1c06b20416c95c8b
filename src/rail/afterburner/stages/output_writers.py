"""Writers for each type of stage output, in one process or under MPI."""

import contextlib
import itertools
import math
from typing import Any

from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.models import save_model
from rail.afterburner.io.outputs import OutputWriter, remove_on_failure, write_text_file
from rail.afterburner.io.streaming import RowTask
from rail.afterburner.stages.mpi_executor import hold_write_token, wait_at_barrier
from rail.afterburner.stages.stage import Stage
from rail.afterburner.utils.arrays import Columns
from rail.afterburner.workflow.nz_result import Nz

CHUNKS_PER_WRITE = 4  # Under MPI. Each write waits for the previous rank, and opens the file again.


def write_rows(stage: Stage, task: RowTask, as_catalogue: bool = False) -> None:
    """Run `task` and write its rows to the stage's output `output`.

    MPI ranks share the file but no memory, so in return mode rank 0 computes every row.

    Parameters
    ----------
    stage
        The stage that owns the output.
    task
        The task that computes the rows, chunk by chunk.
    as_catalogue
        Whether to write the columns in the HDF5 group `hdf5_groupname` instead of the root group.
    """
    path, group = stage.get_output_path("output"), _get_hdf5_group(stage, as_catalogue)
    is_multi_rank = path is not None and stage.size > 1
    if stage.rank == 0:
        with stage.open_output_writer("output", len(task), task.grid, group) as output:
            if is_multi_rank:
                _write_rank_chunks(task, output, stage.comm)
            else:
                task.write_results(output)
            output.open()
            task.finalize_output(output)
    elif is_multi_rank:
        _write_rank_chunks(task, OutputWriter(path, len(task), task.grid, group), stage.comm)


def write_table(stage: Stage, tag: str, columns: Columns, units: dict[str, str] | None = None, **meta: Any) -> None:
    """Write a complete table as a stage output, on rank 0 only.

    Parameters
    ----------
    stage
        The stage that owns the output.
    tag
        The output tag.
    columns
        The columns by name, all of the same length.
    units
        The units by column name. Unless None, even if empty, the table is written as a catalogue, in the HDF5
        group `hdf5_groupname`.
    **meta
        Metadata to store with the table.
    """
    if stage.rank == 0:
        with stage.open_output_writer(
            tag, len(next(iter(columns.values()))), group=_get_hdf5_group(stage, units is not None)
        ) as output:
            output.write_all_rows(columns, units)
            output.meta |= meta


def write_model(stage: Stage, tag: str, model: Any) -> None:
    """Register a model as a stage output, and save it unless the stage is in return mode.

    Parameters
    ----------
    stage
        The stage that owns the output.
    tag
        The output tag.
    model
        The trained model.
    """
    if path := stage.get_output_path(tag):
        with remove_on_failure(path):
            save_model(model, path)
    stage.register_output(tag, model)


def write_nz(stage: Stage, nz: Nz) -> None:
    """Register an n(z) in each format that is an output of the stage, and write it unless the stage is in return mode.

    Parameters
    ----------
    stage
        The stage that owns the outputs.
    nz
        The n(z).
    """
    converters = {"output": nz.realizations_to_qp, "single_NZ": nz.to_qp, "sacc": nz.to_sacc, "txpipe": nz.txpipe_to_qp}
    for tag in filter(converters.__contains__, stage.output_tags()):
        if path := stage.get_output_path(tag):
            nz.write_file(tag, path)
        stage.register_output(tag, converters[tag]())


def write_report(stage: Stage, html: str) -> None:
    """Register an HTML page as the output `report`, and write it unless the stage is in return mode.

    Parameters
    ----------
    stage
        The stage that owns the output.
    html
        The text of the page.
    """
    if path := stage.get_output_path("report"):
        write_text_file(path, html)
    stage.register_output("report", html)


def _get_hdf5_group(stage: Stage, as_catalogue: bool) -> str:
    return stage.settings.get_options(CatalogueOptions).hdf5_groupname if as_catalogue else ""


def _write_rank_chunks(task: RowTask, output: OutputWriter, comm: Any) -> None:
    """Compute and write this rank's chunks. PyPI's h5py lets only one process open a file, so writes are serialized."""
    chunk_slices = task.make_chunk_slices(comm.size)
    rank_slices = [chunk_slices[rank :: comm.size] for rank in range(comm.size)]
    write_count = sum(math.ceil(len(slices) / CHUNKS_PER_WRITE) for slices in rank_slices)
    chunks = zip(rank_slices[comm.rank], task.iter_results(rank_slices[comm.rank]), strict=True)
    for write_index in itertools.count(comm.rank, comm.size):
        if not (pending_chunks := list(itertools.islice(chunks, CHUNKS_PER_WRITE))):
            break
        with hold_write_token(comm, write_index, write_count), contextlib.closing(output):
            while pending_chunks:
                output.write(*pending_chunks.pop(0))
    wait_at_barrier(comm)
