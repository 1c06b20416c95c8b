"""The stage that writes a flat table of redshifts, in the layout of Rubin's catalogues."""

from pathlib import Path
from typing import Any

from rail.core.data import DataHandle, QPHandle, TableHandle

from rail.afterburner.errors import InputError
from rail.afterburner.io.formats import infer_file_format
from rail.afterburner.io.positions import PositionOptions
from rail.afterburner.io.settings import SurveyColumnOptions
from rail.afterburner.io.table_files import TABLE_FORMATS, to_arrow
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.selection.bins import PointOptions
from rail.afterburner.stages.handles import ParquetHandle
from rail.afterburner.stages.stage import Stage
from rail.afterburner.utils.arrays import concatenate_rows
from rail.afterburner.workflow.flat_table import FlatTable, TableOptions


class PhotozTableWriter(Stage):
    """Write one row per galaxy: id, position, point estimates, credible intervals, confidence and bin.

    The output is Parquet, unless its suffix specifies FITS or HDF5.
    """

    name = "PhotozTableWriter"
    entrypoint_function = "tabulate"
    interactive_function = "photoz_table_writer"
    option_groups = (TableOptions, SurveyColumnOptions, PositionOptions, PointOptions, GridOptions)
    inputs = [("input", TableHandle), ("pz", QPHandle), ("scores", TableHandle), ("bins", TableHandle)]
    optional_inputs = ("scores", "bins")
    outputs = [("output", ParquetHandle)]

    def tabulate(
        self, input_data: Any, pz: Any = None, scores: Any = None, bins: Any = None, **kwargs: Any
    ) -> DataHandle:
        """Build the flat table.

        Parameters
        ----------
        input_data : TableLike
            The survey's catalogue, or its path.
        pz : qp.Ensemble
            Its PDFs, from any estimator.
        scores : TableLike
            Its scores from the NNC. Default: the scores in the ancillary data of `pz`, or else
            probabilities computed from the PDFs.
        bins : TableLike
            Its bins from TomographicBinner. If omitted, the table has no bins.

        Returns
        -------
        ParquetHandle
            The table, as a DataFrame.
        """
        return self.run_entry_point({"input": input_data, "pz": pz, "scores": scores, "bins": bins}, kwargs)

    def prepare_task(self) -> FlatTable:
        if (path := self.get_output_path("output")) and infer_file_format(path) not in TABLE_FORMATS:
            raise InputError(f"The suffix of {Path(path).name} must be that of Parquet, FITS or HDF5.")
        catalogue, pz, scores, bins = map(self.get_input_source, self.input_tags())
        return FlatTable(
            catalogue,
            pz,
            scores,
            bins,
            self.settings.to_survey_settings() | {"table_format": infer_file_format(path) if path else "parquet"},
        )

    def run_task(self, task: FlatTable) -> None:
        if self.rank > 0:
            return
        if path := self.get_output_path("output"):
            task.write(path, str(infer_file_format(path)))
        needs_dataframe = path is None or self._returns_data
        self.register_output(
            "output", to_arrow(concatenate_rows(list(task.iterate_chunks()))).to_pandas() if needs_dataframe else None
        )
