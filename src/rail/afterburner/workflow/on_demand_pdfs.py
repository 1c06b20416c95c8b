"""Prediction without storing the PDFs, which are recomputed on demand."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rail.afterburner.io.ensembles import EnsembleReader
from rail.afterburner.io.inputs import InputChunk
from rail.afterburner.io.outputs import open_output, write_atomically
from rail.afterburner.pdfs.encoder import decode_pdfs
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.pdfs.storage import PDF_COLUMNS
from rail.afterburner.utils.arrays import Array, Columns
from rail.afterburner.workflow.flat_table import compute_credible_intervals
from rail.afterburner.workflow.scored_sample import open_scores
from rail.afterburner.workflow.task import PredictionTask


class SummaryPredictionTask(PredictionTask):
    """A prediction task that outputs each PDF's summary statistics and credible intervals instead of the PDF."""

    def process_chunk(self, chunk: InputChunk) -> Columns:
        columns, pdfs = self.predict_columns_and_pdfs(chunk)
        return columns | compute_credible_intervals(pdfs)

    def predict_columns_and_pdfs(self, chunk: InputChunk) -> tuple[Columns, Pdfs]:
        """Return a chunk's non-PDF columns, and its PDFs after a round trip through the storage encoding.

        Parameters
        ----------
        chunk
            The input rows.
        """
        assert self.grid is not None
        columns = super().process_chunk(chunk)
        return {name: values for name, values in columns.items() if name not in PDF_COLUMNS}, decode_pdfs(
            self.grid, columns
        )

    def write_scores(self, path: Path, select: bool = True) -> None:
        """Write the output as one score table.

        Parameters
        ----------
        path
            The file to write.
        select
            Whether to choose the cut, fill the `selected` column and write the metadata.
        """
        with write_atomically(path) as temporary_path, open_output(temporary_path, len(self)) as output:
            self.write_results(output)
            if select:
                self.finalize_output(output)


class OnDemandPdfReader(EnsembleReader):
    """An ensemble reader that recomputes PDFs instead of reading them from a file.

    Parameters
    ----------
    task
        The task that predicts the PDFs.
    scores
        The score table that `task` wrote, which provides the ancillary data.
    """

    is_stored = False

    def __init__(self, task: SummaryPredictionTask, scores: Any) -> None:
        self._task = task
        self.ancil = open_scores(scores)  # type: ignore[assignment]
        self.label, self.row_count = self.ancil.label, len(task)
        self.grid, self.estimator_name = task.grid, task.model.estimator_name

    def iter_chunks(self, slices: Sequence[slice]) -> Iterator[Columns]:
        return ({"chunk": chunk} for chunk in self._task.inputs.iter_chunks(self._task.required_columns, slices))  # type: ignore[dict-item]

    def decode(self, stored: Columns, points: Array) -> Pdfs:
        return self._task.predict_columns_and_pdfs(stored["chunk"])[1]  # type: ignore[arg-type]
