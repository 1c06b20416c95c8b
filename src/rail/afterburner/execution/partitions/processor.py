"""The tasks that run on one partition of an LSDB catalogue, which is a DataFrame."""

import uuid
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rail.afterburner.estimators.base import TrainedEstimator
from rail.afterburner.io.catalogue import Catalogue
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs
from rail.afterburner.io.inputs import InputChunk
from rail.afterburner.io.sampling import build_candidate_table, select_bottom_k
from rail.afterburner.io.settings import Settings
from rail.afterburner.io.table_files import to_arrow
from rail.afterburner.io.tables import wrap_table
from rail.afterburner.nz.sufficient_statistics import NzStacker, NzSufficientStatistics
from rail.afterburner.selection.bins import SURVEY_COLUMNS, UNASSIGNED_BIN_INDEX, BinAssignmentRule
from rail.afterburner.selection.cuts import ConfidenceCut
from rail.afterburner.utils.allocator import configure_dask_worker_allocator
from rail.afterburner.utils.arrays import Array, Columns, concatenate_rows, make_row_slices, take_rows
from rail.afterburner.utils.threads import limit_threads
from rail.afterburner.workflow.binned_sample import make_shape_sample_slices, merge_nz_statistics
from rail.afterburner.workflow.domain_check import DomainCheckResult
from rail.afterburner.workflow.flat_table import TableOptions, build_photoz_columns, compute_credible_intervals
from rail.afterburner.workflow.on_demand_pdfs import SummaryPredictionTask

PARTITION_SCORE_COLUMNS = ("confidence", "flags", "cell", "zphot", "zmean", *SURVEY_COLUMNS, "tomo_bin_index")
ROW_ORDER_COLUMN = "spatial_index"


@dataclass(frozen=True)
class PartitionCut:
    """A catalogue-wide cut that gives each row the same result in any partition or margin.

    Attributes
    ----------
    last_tie_index
        The largest HATS spatial index at which a tie at the threshold is selected, or None to select every tie.
    """

    cut: ConfidenceCut
    last_tie_index: int | None = None

    def select_rows(self, scores: Columns) -> Array:
        """Return the mask of the selected rows.

        Parameters
        ----------
        scores
            A partition's scores, with `ROW_ORDER_COLUMN` unless `last_tie_index` is None.
        """
        selected = replace(self.cut, tie_weight=np.inf).select_rows(scores)
        if self.last_tie_index is None:
            return selected
        return selected & ~(self.cut.find_ties(scores) & (scores[ROW_ORDER_COLUMN] > self.last_tie_index))


@dataclass(frozen=True)
class PartitionProcessor:
    """A model, and the settings for applying it to each partition. It is sent to each worker once.

    Attributes
    ----------
    column_units
        The units in the catalogue's schema, by column name. A DataFrame does not store them.
    domain_check
        The result of the domain check on the whole catalogue. If None, each partition is checked separately.
    dask_token
        The unique token that identifies this object in Dask's task keys.
    """

    model: TrainedEstimator
    settings: Settings
    column_units: dict[str, str]
    domain_check: DomainCheckResult | None = None
    dask_token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        return self.dask_token  # Dask would otherwise pickle the model to compute each task key.

    def wrap_partition(self, frame: Any) -> Catalogue:
        """Wrap a partition as a `Catalogue` with `column_units`.

        Parameters
        ----------
        frame
            The partition.
        """
        table: Any = wrap_table(frame, "", "the catalogue")
        table.units = self.column_units
        return table

    def create_reader(self, frame: Any) -> GalaxyReader:
        """Create a reader of a partition's galaxies.

        Parameters
        ----------
        frame
            The partition.
        """
        survey_settings = self.settings.to_survey_settings(self.model.provenance.id_col)
        return GalaxyReader.create_with_optional_positions(
            open_inputs(self.wrap_partition(frame), survey_settings), self.model.bands.options, survey_settings
        )

    def create_prediction_task(self, frame: Any) -> SummaryPredictionTask:
        """Create the task that applies the model to a partition.

        Parameters
        ----------
        frame
            The partition.
        """
        return SummaryPredictionTask(
            self.model, self.wrap_partition(frame), self.settings, domain_check=self.domain_check
        )

    def draw_sample_candidates(self, frame: Any, sampling_seed: Array, sample_size: int) -> tuple[Columns, int]:
        """Select a partition's candidates for the catalogue's bottom-k sample.

        Parameters
        ----------
        frame
            The partition.
        sampling_seed
            The result of `draw_sampling_seed`, which is common to all partitions.
        sample_size
            The maximum number of candidates.

        Returns
        -------
        tuple
            The rows with the smallest sampling keys, and the partition's row count.
        """
        reader = self.create_reader(frame)
        chunks = reader.inputs.iter_chunks(reader.required_columns, make_row_slices(len(frame)))
        return select_bottom_k(
            [build_candidate_table(reader.decode_galaxies(chunk), sampling_seed) for chunk in chunks], sample_size
        ), len(frame)

    def predict_scores(self, frame: Any, rule: BinAssignmentRule | None) -> Columns:
        """Predict the `PARTITION_SCORE_COLUMNS` and the spatial index, which the cut, the bins and n(z) require.

        Parameters
        ----------
        frame
            The partition.
        rule
            The bin assignment rule, if any. A rule with `min_bin_probability` requires the PDFs, so it is applied here
            to every galaxy, before the cut.
        """
        table = self._predict_columns(frame, rule)
        return {name: table[name] for name in PARTITION_SCORE_COLUMNS if name in table} | self._compute_spatial_index(
            frame
        )

    def build_flat_table(
        self, frame: Any, retained_columns: list[str], cut: PartitionCut, rule: BinAssignmentRule | None
    ) -> Any:
        """Build a partition's flat table as a DataFrame.

        Parameters
        ----------
        frame
            The partition.
        retained_columns
            The columns of `frame` that precede the photo-z columns.
        cut
            The confidence cut.
        rule
            The bin assignment rule, or None for no bins.
        """
        import pandas

        table = self._predict_columns(frame, rule)
        if cut.last_tie_index is not None:
            table |= self._compute_spatial_index(frame)
        table_prefix = self.settings.get_options(TableOptions).table_prefix
        columns = build_photoz_columns(apply_cut_and_bins(table, cut, rule), table_prefix)
        photoz_frame = to_arrow(columns).to_pandas(types_mapper=pandas.ArrowDtype)
        return frame[retained_columns].assign(**{name: photoz_frame[name].array for name in columns})

    def compute_nz_statistics(
        self, frame: Any, scores: Columns, cut: PartitionCut, rule: BinAssignmentRule, stacker: NzStacker, n_rows: int
    ) -> NzSufficientStatistics:
        """Compute a partition's sufficient statistics for the catalogue's n(z).

        Parameters
        ----------
        frame
            The partition.
        scores
            Its result from `predict_scores`.
        cut, rule
            The catalogue-wide confidence cut and bin assignment rule.
        stacker
            Computes the sufficient statistics.
        n_rows
            The row count of the whole catalogue, which determines the subsample whose PDFs are stacked.
        """
        with limit_threads(1):
            table, reader, task = (
                apply_cut_and_bins(scores, cut, rule),
                self.create_reader(frame),
                self.create_prediction_task(frame),
            )
            count_chunks = reader.inputs.iter_chunks(reader.required_columns, make_row_slices(len(frame)))
            shape_chunks = task.inputs.iter_chunks(
                task.required_columns, make_shape_sample_slices(len(frame), n_rows, task.make_chunk_slices())
            )
            count_statistics = [
                stacker.compute_statistics(reader.decode_galaxies(chunk), None, take_rows(table, chunk.rows))
                for chunk in count_chunks
            ]
            return merge_nz_statistics(
                [
                    *count_statistics,
                    *(
                        stacker.stack_pdfs(
                            task.predict_columns_and_pdfs(shape_chunk)[1], take_rows(table, shape_chunk.rows)
                        )
                        for shape_chunk in shape_chunks
                    ),
                ]
            )

    def _compute_spatial_index(self, frame: Any) -> Columns:
        """Compute the `ROW_ORDER_COLUMN` from the positions, because a catalogue need not store it."""
        from hats.pixel_math import compute_spatial_index

        ra, dec = (
            frame[self.settings.user_options[name]].to_numpy(float, na_value=0) for name in ("ra_col", "dec_col")
        )
        return {ROW_ORDER_COLUMN: compute_spatial_index(ra, dec) if len(frame) else np.empty(0, np.int64)}

    def _predict_columns(self, frame: Any, rule: BinAssignmentRule | None) -> Columns:
        def predict_chunk(chunk: InputChunk) -> Columns:
            columns, pdfs = task.predict_columns_and_pdfs(chunk)
            if rule is not None and rule.min_bin_probability is not None:
                columns |= rule.assign_galaxies(columns["zphot"], np.ones(len(pdfs), bool), pdfs)
            return columns | compute_credible_intervals(pdfs)

        configure_dask_worker_allocator()
        with limit_threads(1):  # Dask already runs one partition for each core.
            task = self.create_prediction_task(frame)
            return concatenate_rows(
                [
                    predict_chunk(chunk)
                    for chunk in task.inputs.iter_chunks(task.required_columns, task.make_chunk_slices())
                ]
            )


def apply_cut_and_bins(table: Columns, cut: PartitionCut, rule: BinAssignmentRule | None) -> Columns:
    """Return `table` with a `selected` column, and with only the selected galaxies assigned to bins.

    Parameters
    ----------
    table
        A partition's scores. They must include `tomo_bin_index` if `rule` has a `min_bin_probability`.
    cut
        The confidence cut.
    rule
        The bin assignment rule, or None for no bins.
    """
    table = table | {"selected": cut.select_rows(table)}
    if rule is None:
        return table
    if rule.min_bin_probability is None:
        return table | rule.assign_rows(table, None)
    return table | {
        "tomo_bin_index": np.where(table["selected"], table["tomo_bin_index"], np.int32(UNASSIGNED_BIN_INDEX))
    }
