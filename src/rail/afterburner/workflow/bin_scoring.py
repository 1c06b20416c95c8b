"""The scoring of a catalogue's tomographic bins and n(z) against its true redshifts."""

from collections.abc import Iterator
from typing import Any

from rail.afterburner.cosmology.options import ForecastOptions
from rail.afterburner.errors import InputError
from rail.afterburner.evaluation.bin_metrics import TrueRedshiftStatistics
from rail.afterburner.evaluation.cosmology_metrics import compute_challenge_metrics
from rail.afterburner.io.ensembles import EnsembleReader
from rail.afterburner.io.galaxy_reader import open_inputs
from rail.afterburner.io.inputs import check_ids_match
from rail.afterburner.io.settings import Settings, SurveyColumnOptions
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.utils.arrays import Columns, make_row_slices
from rail.afterburner.workflow.bin_table import BinTable
from rail.afterburner.workflow.nz_result import Nz
from rail.afterburner.workflow.scored_sample import mask_invalid_redshifts
from rail.afterburner.workflow.survey_columns import SurveyColumnReader


class TomographicBinScorer:
    """Scores tomographic bins, and optionally their n(z), against true redshifts.

    Parameters
    ----------
    truth, bins
        The catalogue with true redshifts, and its bin assignments row for row. Each is a file or is in memory.
    nz
        An ensemble with one row per bin, as a file or in memory, or None.
    settings
        The stage's options.
    """

    def __init__(self, truth: Any, bins: Any, nz: Any, settings: Settings) -> None:
        self._truth = inputs = open_inputs(truth, settings, tag="truth")
        inputs.catalogue.require_column(inputs.options.redshift_col, "redshift_col")
        self._survey_columns = SurveyColumnReader(inputs.catalogue, settings | {"bin_col": None})
        self._bins = BinTable(bins, inputs, settings.get_options(SurveyColumnOptions).bin_col)
        self._edges, self._forecast_options = self._bins.rule.edges, settings.get_options(ForecastOptions)
        self._nz: Nz | None = None
        self._grid = settings.get_options(GridOptions).points
        if nz is not None:
            ensemble = EnsembleReader(nz, "nz")
            if len(ensemble) != len(self._edges) - 1:
                raise InputError(
                    f"{ensemble.label} has {len(ensemble)} rows for {len(self._edges) - 1} bins. Give a summarizer's "
                    "single_NZ, and not its realisations."
                )
            self._nz = Nz.from_ensemble(ensemble, self._grid)
            self._grid = self._nz.grid

    def compute_metrics(self) -> dict[str, float]:
        """Compute the metrics of the bin assignment, and of the n(z) and its cosmology if there is one."""
        statistics = TrueRedshiftStatistics.from_chunks(self._iter_chunks(), self._edges, self._grid)
        return compute_challenge_metrics(statistics, self._nz, self._forecast_options)

    def _iter_chunks(self) -> Iterator[Columns]:
        inputs, bins, slices = self._truth, self._bins.catalogue, make_row_slices(len(self._truth))
        redshift_column, labels = inputs.options.redshift_col, f"{inputs.catalogue.label} and {bins.label}"
        id_columns = ["object_id"] * bool(inputs.id_column and self._bins.has_ids and bins.has_column("object_id"))
        chunks = inputs.iter_chunks([redshift_column, *self._survey_columns.required_columns], slices)
        id_chunks = bins.iter_chunks(id_columns, slices, id_columns)
        for chunk, table, ids in zip(chunks, self._bins.iter_chunks(slices), id_chunks, strict=True):
            if id_columns:
                check_ids_match(chunk.ids, ids["object_id"], chunk.rows.start, labels)
            redshift = mask_invalid_redshifts(chunk.columns[redshift_column], inputs.options)
            yield self._survey_columns.update_table(table, chunk.columns) | {"redshift": redshift}
