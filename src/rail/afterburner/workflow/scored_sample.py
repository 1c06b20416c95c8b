"""Row-aligned reading of a catalogue, its PDFs and its scores as one per-galaxy table."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.evaluation.curves import select_rows_with_redshifts
from rail.afterburner.io.catalogue import Catalogue, CatalogueOptions, to_floats
from rail.afterburner.io.ensembles import EnsembleReader
from rail.afterburner.io.formats import open_catalogue
from rail.afterburner.io.galaxy_reader import open_inputs
from rail.afterburner.io.inputs import AlignedInputs, InputChunk
from rail.afterburner.io.sampling import SURVEY_SAMPLE_BLOCK_COUNT, make_evenly_spaced_slices
from rail.afterburner.io.settings import Settings
from rail.afterburner.io.tables import ColumnTable
from rail.afterburner.pdfs.gridded import GridOptions, Pdfs, ZConfOptions
from rail.afterburner.selection.bins import SURVEY_COLUMNS, PointOptions
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN
from rail.afterburner.selection.pdf_scores import DEFAULT_CONFIDENCE_BOUNDARY, compute_scores_from_pdfs
from rail.afterburner.training.preprocessor import CLASS_COLUMNS
from rail.afterburner.training.training_set import is_valid_redshift
from rail.afterburner.utils.arrays import Array, Columns, iterate_slices, make_row_slices
from rail.afterburner.utils.metrics import compute_scaled_error, is_physical_pair
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.threads import map_in_threads
from rail.afterburner.workflow.survey_columns import SurveyColumnReader

POINT_ESTIMATE_COLUMNS = ("zmode", "zmean", "zmedian")
PDF_SUMMARY_COLUMNS = (*POINT_ESTIMATE_COLUMNS, "zsigma", "zconf")
OPTIONAL_SCORE_COLUMNS = ("confidence", "selected", "flags", "cell", *CLASS_COLUMNS, *SURVEY_COLUMNS)
MIN_SUBSAMPLE_BLOCK_ROWS = 500  # The overhead of reading a block equals the cost of a few hundred rows.
PDF_VALUES_PER_CHUNK = 3_000_000  # 12 MB as float32.


def open_scores(source: Any, tag: str = "scores") -> Catalogue:
    """Open a stage's output table with default options, since the user's catalogue options do not apply to it.

    Parameters
    ----------
    source
        A table or file.
    tag
        The input's name in messages.
    """
    return open_catalogue(source, CatalogueOptions(), tag)


def open_bins(source: Any) -> Catalogue:
    """Open the output of `TomographicBinner`, which must have `bin_edges` in its metadata.

    Parameters
    ----------
    source
        A table or file.
    """
    bins = open_scores(source, "bins")
    if "bin_edges" not in bins.meta:
        raise InputError(f"{bins.label} records no bin_edges. Give the output of TomographicBinner as it is.")
    return bins


def resolve_score_table(ensemble: EnsembleReader, source: Any = None) -> Catalogue:
    """Return the score table of an ensemble.

    Parameters
    ----------
    ensemble
        The PDFs.
    source
        The scores as a table or file. If None, the scores that the chain wrote to the ancillary data are used.

    Returns
    -------
    Catalogue
        The scores. For PDFs without scores: the row indices and any ancillary ids, true redshifts and weights.
    """
    if source is not None:
        scores = open_scores(source)
        scores.require_column("selected", "that scores is the output of NNCClassifier or NezNetClassifier")
        return scores
    if ensemble.is_native and ensemble.ancil.has_column("selected"):
        return ensemble.ancil
    column_names = ("object_id", "id", "redshift", *SURVEY_COLUMNS)
    ancillary_columns = [(name, column) for name, column in ensemble.ancil.columns.items() if name in column_names]
    return ColumnTable(ensemble.label, [*ancillary_columns, ("row", range(len(ensemble)))])


def make_pdf_slices(ensemble: EnsembleReader, default_grid: Array) -> list[slice]:
    """Split an ensemble into row slices of about `PDF_VALUES_PER_CHUNK` density values.

    Parameters
    ----------
    ensemble
        The PDFs.
    default_grid
        The redshifts at which the PDFs are evaluated if the ensemble has no grid.
    """
    grid_size = len(default_grid if ensemble.grid is None else ensemble.grid)
    return list(iterate_slices(len(ensemble), max(PDF_VALUES_PER_CHUNK // grid_size, 1)))


def subsample_slices(row_count: int, max_rows: int, row_slices: list[slice]) -> list[slice]:
    """Return evenly spaced slices that cover about `max_rows` rows, or `row_slices` if `row_count` <= `max_rows`.

    Parameters
    ----------
    row_count
        The total number of rows.
    max_rows
        The approximate size of the subsample.
    row_slices
        Slices that cover all rows. No returned slice is longer than the first of these.
    """
    if row_count <= max_rows:
        return row_slices
    return make_evenly_spaced_slices(
        row_count,
        max_rows,
        max(
            min(SURVEY_SAMPLE_BLOCK_COUNT, -(-max_rows // MIN_SUBSAMPLE_BLOCK_ROWS)), -(-max_rows // row_slices[0].stop)
        ),
    )


def resolve_zphot_column(scores: Catalogue, options: PointOptions) -> str:
    """Return the name of the score column or PDF summary to use as the point estimate.

    Parameters
    ----------
    scores
        The score table.
    options
        The options with `zphot_col`. If that is unset, `zphot` or `z_neighbour` is used if present, and else `zmode`.
    """
    name = options.zphot_col or next((name for name in ("zphot", "z_neighbour") if scores.has_column(name)), "zmode")
    if name not in POINT_ESTIMATE_COLUMNS:
        scores.require_column(name, "zphot_col")
    return name


def mask_invalid_redshifts(column: Array, options: CatalogueOptions) -> Array:
    """Return the redshifts as floats, with NaN for missing values, stars and sentinel values.

    Parameters
    ----------
    column
        The redshift column as read, shape (n,).
    options
        The options with `min_redshift`, below which redshifts are also masked.
    """
    redshift = to_floats(column)
    return np.where(is_valid_redshift(redshift) & (redshift >= options.min_redshift), redshift, np.nan)


class ScoredSample:
    """A catalogue, its PDFs and its scores, validated for row alignment.

    Parameters
    ----------
    catalogue, pz
        The catalogue and its PDFs, each as a file or in memory.
    scores
        The output of the NNC or NezNet. For None, see `resolve_score_table` and `compute_scores_from_pdfs`.
    settings
        The run's options.
    tag
        The catalogue's input name in messages.
    """

    def __init__(self, catalogue: Any, pz: Any, scores: Any, settings: Settings, tag: str = "input") -> None:
        self.settings = settings
        self.inputs = inputs = open_inputs(catalogue, settings, pz, tag)
        assert inputs.ensemble is not None
        self.ensemble = inputs.ensemble
        self.scores = resolve_score_table(self.ensemble, scores)
        if len(self.scores) != len(inputs):
            raise InputError(
                f"{self.scores.label} has {len(self.scores):,} rows, but {self.ensemble.label} has {len(inputs):,}."
            )
        if scores is not None:
            self.scores.require_column("confidence", "that scores is the output of NNCClassifier or NezNetClassifier")
            if self.ensemble.has_ids:
                AlignedInputs(self.scores, self.ensemble, CatalogueOptions())
        self.zphot_col = resolve_zphot_column(self.scores, settings.get_options(PointOptions))
        self.boundary = float(
            settings.user_options.get("boundary", self.scores.meta.get("boundary", DEFAULT_CONFIDENCE_BOUNDARY))
        )
        self._default_grid = settings.get_options(GridOptions).points
        self.chunk_slices = make_pdf_slices(self.ensemble, self._default_grid)

    def __len__(self) -> int:
        return len(self.inputs)

    @functools.cached_property
    def survey_columns(self) -> SurveyColumnReader:
        """The reader of the catalogue's `sample_weight_col` and `usable_if` columns."""
        return SurveyColumnReader(self.inputs.catalogue, self.settings)

    def map_chunks(
        self,
        column_names: Sequence[str],
        chunk_function: Callable[..., Any],
        max_rows: int | None = None,
        with_pdfs: bool = True,
    ) -> Iterator[Any]:
        """Apply `chunk_function` to each chunk in worker threads, and yield the results in order.

        Parameters
        ----------
        column_names
            The catalogue columns to read.
        chunk_function
            Called with the `InputChunk`, its PDFs, and its table of scores and PDF summaries.
        max_rows
            If the catalogue has more rows, about this many are read, in evenly spaced blocks. None reads all rows.
        with_pdfs
            If False, the PDFs are not read and `chunk_function` receives None for them. This is for native ensembles,
            which store their summaries.
        """
        row_slices = self.chunk_slices if max_rows is None else subsample_slices(len(self), max_rows, self.chunk_slices)
        score_columns = list(filter(self.scores.has_column, (*OPTIONAL_SCORE_COLUMNS, self.zphot_col)))
        summary_columns = list(
            filter(
                self.ensemble.ancil.has_column, PDF_SUMMARY_COLUMNS if self.ensemble.is_native else ("zsigma", "zconf")
            )
        )

        def process_chunk(item: tuple[InputChunk, Columns, Columns]) -> Any:
            chunk, scores, ancil = item
            pdfs, table = (
                self.ensemble.decode(chunk.stored_pdfs, self._default_grid) if with_pdfs else None,
                ancil | scores,
            )
            if pdfs is not None and len(summary_columns) < len(PDF_SUMMARY_COLUMNS):
                table = pdfs.compute_summaries(ZConfOptions()) | table
            if pdfs is not None and "confidence" not in table:
                table |= compute_scores_from_pdfs(pdfs, table[self.zphot_col], self.boundary)
            return chunk_function(
                chunk, pdfs, table | {"zphot": table[self.zphot_col], "selected": table["selected"] != 0}
            )

        chunk_iterators = (
            self.inputs.iter_chunks(column_names, row_slices, with_pdfs),
            self.scores.iter_chunks(score_columns, row_slices),
            self.ensemble.ancil.iter_chunks(summary_columns, row_slices),
        )
        return map_in_threads(process_chunk, zip(*chunk_iterators, strict=True))

    def iterate_point_estimates(self) -> Iterator[Columns]:
        """Yield chunks of `redshift`, `zphot`, `confidence` and any `sample_weight`, for the rows that can be scored.

        The PDFs are read only if the score table lacks the point estimate.
        """
        redshift_col = self.inputs.options.redshift_col
        catalogue_columns = [redshift_col, *self.survey_columns.required_columns]
        score_columns = [self.zphot_col, "confidence", *filter(self.scores.has_column, [SAMPLE_WEIGHT_COLUMN])]
        if self.scores.has_column(self.zphot_col):
            row_slices = make_row_slices(len(self))
            chunks = self.inputs.iter_chunks(catalogue_columns, row_slices, False)
            pairs: Iterator[Any] = zip(chunks, self.scores.iter_chunks(score_columns, row_slices), strict=True)
        else:
            pairs = self.map_chunks(catalogue_columns, lambda chunk, _, table: (chunk, table))
        for chunk, scores in pairs:
            table = {name: scores[name] for name in score_columns[1:]} | {"zphot": scores[self.zphot_col]}
            table["redshift"] = mask_invalid_redshifts(chunk.columns[redshift_col], self.inputs.options)
            yield select_rows_with_redshifts(self.survey_columns.update_table(table, chunk.columns))

    def add_truth_diagnostics(self, table: Columns, pdfs: Pdfs, redshift: Array) -> Columns:
        """Return `table` with the true redshift, the PIT, the CDE loss and the column `right`.

        `right` is the outcome whose probability the confidence estimates: an inlier, or for NezNet a physical pair.

        Parameters
        ----------
        table
            The scores of one chunk, including `zphot`.
        pdfs
            The chunk's PDFs.
        redshift
            The chunk's true redshift column as read, shape (n,).
        """
        redshift = mask_invalid_redshifts(redshift, self.inputs.options)
        if "delta_z" in self.scores.meta and "boundary" not in self.settings.user_options:
            is_correct = is_physical_pair(redshift, table["zphot"], self.scores.meta["delta_z"])
        else:
            is_correct = np.abs(compute_scaled_error(table["zphot"], redshift)) < self.boundary
        return table | {"redshift": redshift, "right": is_correct} | pdfs.compute_diagnostics(np.nan_to_num(redshift))

    def check_redshift_column(self) -> None:
        """Raise `InputError` if the catalogue lacks the column `redshift_col`."""
        self.inputs.catalogue.require_column(self.inputs.options.redshift_col, "redshift_col")

    def check_scored_count(self, scored_count: int) -> None:
        """Raise `InputError` if `scored_count` is 0, and log a warning if any rows were excluded.

        Parameters
        ----------
        scored_count
            The number of rows with a true redshift, a photometric redshift and a positive weight.
        """
        is_weighted = self.scores.has_column(SAMPLE_WEIGHT_COLUMN) or "sample_weight_col" in self.settings.user_options
        weight_condition = ", and a positive weight" if is_weighted else ""
        if not scored_count:
            raise InputError(
                f"No row of {self.inputs.catalogue.label} has a true and a photometric redshift{weight_condition}."
            )
        if excluded_count := len(self) - scored_count:
            log.warning(
                "Left out %s rows without a true or a photometric redshift%s.",
                f"{excluded_count:,}",
                ", or with a weight of 0" if is_weighted else "",
            )
