"""The chunked processing loop that all row-wise tasks share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol

from rail.afterburner.io.inputs import AlignedInputs, InputChunk
from rail.afterburner.io.outputs import OutputWriter, open_output, write_atomically
from rail.afterburner.io.settings import RunOptions, Settings
from rail.afterburner.utils.arrays import Array, Columns, iterate_slices
from rail.afterburner.utils.progress import RowProgressLogger
from rail.afterburner.utils.threads import get_thread_count, map_in_threads

MAX_CELLS_PER_CHUNK = 3_200_000  # Elements in a chunk's largest array: 13 MB in float32.
MIN_ROWS_PER_THREAD = 500  # Below this, the threading overhead outweighs the gain.
DEFAULT_CELLS_PER_ROW = 320  # The minimum size of an estimator's working grid.


class RowSink(Protocol):
    """A destination for a task's output rows."""

    def write(self, rows: slice, columns: Columns) -> None:
        """Write a chunk.

        Parameters
        ----------
        rows
            The destination row range.
        columns
            The values, with one row for each of `rows`.
        """


class RowTask(ABC):
    """A task that maps each input row to one output row. Its constructor validates the inputs.

    Parameters
    ----------
    inputs
        The catalogue and any input PDFs.
    settings
        The stage's options.
    columns
        The catalogue columns that `process_chunk` needs, stored as `required_columns`.

    Attributes
    ----------
    grid
        The redshift grid of the output, or None if it is not an ensemble of PDFs.
    cells_per_row
        The number of elements per row in the largest array of `process_chunk`, excluding any input PDFs.
    """

    def __init__(self, inputs: AlignedInputs, settings: Settings, columns: Sequence[str]) -> None:
        self.inputs = inputs
        self.settings = settings
        self.required_columns = list(columns)
        self.grid: Array | None = None
        self.cells_per_row = DEFAULT_CELLS_PER_ROW

    def __len__(self) -> int:
        return len(self.inputs)

    @abstractmethod
    def process_chunk(self, chunk: InputChunk) -> Columns:
        """Compute the output columns of one chunk. It must be thread-safe and treat rows independently.

        Parameters
        ----------
        chunk
            The input rows.
        """

    @abstractmethod
    def finalize_output(self, output: OutputWriter) -> None:
        """Run the final step that needs all rows, such as choosing a threshold.

        Parameters
        ----------
        output
            The writer that holds every output row.
        """

    def make_chunk_slices(self, rank_count: int = 1) -> list[slice]:
        """Split the rows into chunks of at most `chunk_size`, or smaller ones to balance load and bound memory.

        Parameters
        ----------
        rank_count
            The number of MPI ranks that share the rows.
        """
        input_grid = self.inputs.ensemble.grid if self.inputs.ensemble else None
        max_cells_per_row = max(self.cells_per_row, 0 if input_grid is None else len(input_grid))
        # All ranks must compute the same slices, and their thread counts may differ.
        worker_count = get_thread_count() if rank_count == 1 else rank_count
        rows_per_worker = max(-(-len(self) // worker_count), MIN_ROWS_PER_THREAD)
        chunk_size = min(rows_per_worker, max(MAX_CELLS_PER_CHUNK // max_cells_per_row, 1))
        max_rows = self.settings.get_options(RunOptions).chunk_size
        if "chunk_size" in self.settings.user_options or max_rows != RunOptions().chunk_size:
            chunk_size = min(chunk_size, max_rows)
        return list(iterate_slices(len(self), chunk_size))

    def iter_results(self, slices: Sequence[slice]) -> Iterator[Columns]:
        """Yield the output columns of each chunk, including `object_id`.

        Parameters
        ----------
        slices
            Row ranges in ascending order.
        """
        progress, chunks = RowProgressLogger(len(self)), self.inputs.iter_chunks(self.required_columns, slices)
        results = map_in_threads(lambda chunk: {"object_id": chunk.ids} | self.process_chunk(chunk), chunks)
        for rows, columns in zip(slices, results, strict=True):
            yield columns
            progress.update_progress(rows.stop)
        progress.log_completion()

    def write_results(self, sink: RowSink) -> None:
        """Process every row in this process, without finalising.

        Parameters
        ----------
        sink
            The destination of the output rows.
        """
        slices = self.make_chunk_slices()
        for rows, columns in zip(slices, self.iter_results(slices), strict=True):
            sink.write(rows, columns)

    def run(self, output: OutputWriter) -> None:
        """Process every row in this process, and finalise the output.

        Parameters
        ----------
        output
            The destination of the output rows.
        """
        self.write_results(output)
        self.finalize_output(output)

    def write(self, path: Path) -> None:
        """Run the task, and write its output atomically.

        Parameters
        ----------
        path
            The output HDF5 file.
        """
        with write_atomically(path) as staged_path, open_output(staged_path, len(self), self.grid) as output:
            self.run(output)
