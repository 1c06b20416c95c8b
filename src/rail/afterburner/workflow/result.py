"""The in-memory result of a prediction."""

import functools
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rail.afterburner.adaptation.options import InsistOptions
from rail.afterburner.cosmology.options import ForecastOptions, SearchOptions
from rail.afterburner.errors import InputError, find_closest_names
from rail.afterburner.estimators.base import TrainedEstimator
from rail.afterburner.estimators.refiner.population_blend import SPECTROSCOPIC_SUPPORT_COLUMN
from rail.afterburner.evaluation.bin_metrics import TrueRedshiftStatistics
from rail.afterburner.evaluation.cosmology_metrics import compute_challenge_metrics
from rail.afterburner.io.catalogue import ESTIMATOR_ATTRIBUTE, CatalogueOptions, to_floats
from rail.afterburner.io.ensembles import EnsembleReader
from rail.afterburner.io.formats import open_catalogue
from rail.afterburner.io.inputs import AlignedInputs, check_ids_match
from rail.afterburner.io.outputs import decode_bytes, to_ensemble
from rail.afterburner.io.sampling import draw_in_memory_sample
from rail.afterburner.io.settings import RunOptions, Settings
from rail.afterburner.nz.options import NzOptions
from rail.afterburner.nz.sufficient_statistics import NzSufficientStatistics, count_binned_galaxies, make_nz_grid
from rail.afterburner.nz.uncertainty import NZ_ERROR_COMPONENTS
from rail.afterburner.pdfs.encoder import decode_pdfs
from rail.afterburner.pdfs.gridded import GridOptions, Pdfs, ZConfOptions
from rail.afterburner.pdfs.storage import PDF_COLUMNS
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.selection.accuracy import AccuracyOptions
from rail.afterburner.selection.bins import (
    SURVEY_BIN_COLUMN,
    SURVEY_COLUMNS,
    BinAssignmentRule,
    BinOptions,
    check_no_bin_options,
    to_bin_indices,
)
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN
from rail.afterburner.selection.marking import fill_selected_column, scan_scores
from rail.afterburner.selection.pdf_scores import DEFAULT_CONFIDENCE_BOUNDARY, compute_scores_from_pdfs
from rail.afterburner.training.sample_variance import FieldOptions
from rail.afterburner.utils.arrays import Array, Columns, concatenate_rows, iterate_slices, take_rows
from rail.afterburner.utils.metrics import compute_point_metrics
from rail.afterburner.utils.threads import map_in_threads
from rail.afterburner.workflow.domain_check import DomainCheckResult, check_accuracy_limit_validity
from rail.afterburner.workflow.explanation import PredictionExplanation
from rail.afterburner.workflow.flat_table import build_photoz_columns, compute_credible_intervals
from rail.afterburner.workflow.model_settings import enter_run_context, get_adaptation_options
from rail.afterburner.workflow.nz_calibration import build_model_nz_estimator, check_model_supports_nz
from rail.afterburner.workflow.nz_result import Nz
from rail.afterburner.workflow.scored_sample import mask_invalid_redshifts, resolve_score_table
from rail.afterburner.workflow.selection_search import check_search_settings, create_selection_search, find_best_options
from rail.afterburner.workflow.summary import finalize_nz, fit_bin_rule, select_galaxies
from rail.afterburner.workflow.task import NNC_SCORE_COLUMNS

if TYPE_CHECKING:
    import pandas
    import qp

PREDICTION_NZ_OPTION_GROUPS = (NzOptions, FieldOptions, InsistOptions, RunOptions)
PREDICTION_PDF_ROWS_PER_CHUNK = 10_000  # 12 MB of PDFs per chunk.


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """The results for a catalogue, in its row order. Index it by column name, as in `prediction["confidence"]`.

    Attributes
    ----------
    columns
        The columns that the model's stage would write.
    grid
        The redshift grid of the PDFs, or None for a model that produces no PDFs.
    meta
        The attributes that an output file would store, such as `threshold` and `expected_outlier_rate`.
    passthrough_columns
        The id and position columns, under their names in the catalogue.
    bin_options
        The tomographic binning options.
    model, galaxies
        The model and its input photometry. None for a result of `from_qp`.
    domain_check
        The result of comparing the survey with the model's training domain.
    """

    columns: Columns
    grid: Array | None
    meta: dict[str, Any]
    passthrough_columns: Columns
    bin_options: BinOptions = field(default_factory=BinOptions)
    model: TrainedEstimator | None = None
    galaxies: Galaxies | None = None
    domain_check: DomainCheckResult = field(default_factory=DomainCheckResult)

    @classmethod
    def from_qp(cls, pz: Any, **grid_options: Any) -> Self:
        """Create a `Prediction` from any estimator's PDFs, to select, bin or evaluate them.

        Parameters
        ----------
        pz
            A qp ensemble, or its file. Unless it contains the NNC's columns, the point estimate is the PDF's mode, and
            the confidence is the PDF's probability of |e| < 0.1.
        **grid_options
            `zmin`, `zmax` and `nzbins`, for PDFs that have no native grid.
        """
        ensemble, grid_points = (
            EnsembleReader(pz),
            Settings.from_keywords(grid_options, [GridOptions]).get_options(GridOptions).points,
        )
        pdfs = ensemble.decode(ensemble.read(slice(0, len(ensemble))), grid_points)
        score_inputs = AlignedInputs(resolve_score_table(ensemble), None, CatalogueOptions())
        names = (*NNC_SCORE_COLUMNS, *SURVEY_COLUMNS, "redshift") if ensemble.is_native else ("redshift",)
        chunk = score_inputs.read_all_rows([name for name in names if score_inputs.catalogue.has_column(name)])
        columns = {"object_id": decode_bytes(chunk.ids), "yvals": pdfs.density} | pdfs.compute_summaries(ZConfOptions())
        columns |= {"flags": pdfs.flags, "on_grid": pdfs.on_grid_probability} | {
            name: chunk.columns[name] for name in names if name in chunk.columns
        }
        if ensemble.ancil.has_column("id"):
            columns["id"] = columns["object_id"]
        return cls(columns, pdfs.grid, dict(ensemble.ancil.meta), {"object_id": columns["object_id"]})

    def __len__(self) -> int:
        return len(self.columns["object_id"])

    def __repr__(self) -> str:
        return f"Prediction for {len(self):,} galaxies, of which {np.count_nonzero(self['selected']):,} are selected"

    def __getitem__(self, name: str) -> Array:
        """Return the column `name` of the stage's output or of the flat table."""
        if name in self.columns:
            return self.columns[name]
        if name not in self._flat_table:
            raise KeyError(
                f"There is no column {name!r}. "
                f"The nearest are {find_closest_names(name, self._flat_table | self.columns)}."
            )
        return self._flat_table[name]

    @property
    def bin_edges(self) -> Array:
        """The edges of the tomographic bins. Passed as `bin_edges`, they reproduce these bins."""
        return self._bin_rule.edges.copy()

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the flat table: id, position, Rubin's redshift columns, confidence, selection and flags."""
        import pandas

        table = pandas.DataFrame(self._flat_table)
        table.attrs = {name: self.meta[name] for name in self.meta.keys() & {ESTIMATOR_ATTRIBUTE}}
        return table

    def to_qp(self) -> "qp.Ensemble":
        """Return the PDFs as a qp ensemble, with the other output columns as ancillary data."""
        return to_ensemble(self.columns, self._pdf_grid, self.meta)

    def select(self, mask: Any = None, /, **options: float) -> Self:
        """Return a copy with a different cut and recomputed bins, without repeating the prediction.

        Parameters
        ----------
        mask
            A cut of your own, as a boolean for each row. It applies in addition to `options`, or else alone.
        **options
            `min_confidence` or `keep_fraction`; or, with the NNC, `max_outlier_rate`, `max_sigma` or both.
        """
        if mask is not None:
            result = self.select(**options or {"min_confidence": 0.0})
            selected = result["selected"] & self._validate_row_values(mask, "mask", "b", "booleans")
            # Neither the threshold nor the expected accuracy describes this sample.
            meta = {name: value for name, value in result.meta.items() if not name.startswith("expected_")}
            return replace(result, columns=result.columns | {"selected": selected}, meta=meta | {"threshold": np.nan})
        cut_options = AccuracyOptions(**options)
        if cut_options.accuracy_limits and not (self.model and self.model.cut_options_class is AccuracyOptions):
            raise InputError(
                "max_outlier_rate and max_sigma require a model with the NNC. Use min_confidence or keep_fraction."
            )
        if cut_options.accuracy_limits and self.model and self.galaxies and not self.domain_check.has_severe_shift:
            check_accuracy_limit_validity(self.model, self.galaxies, self.domain_check)
        table = self.columns | self._scores | {"selected": np.zeros(len(self), bool)}
        selection = select_galaxies(self.model, lambda: scan_scores(table), cut_options, self.domain_check)
        fill_selected_column(table, selection.cut)
        retained_metadata = {name: value for name, value in self.meta.items() if not name.startswith("expected_")}
        return replace(self, columns=table, meta=retained_metadata | selection.metadata)

    def bin(self, bin_indices: Any = None, /, **options: Any) -> Self:
        """Return a copy with the same selection and different tomographic bins.

        Parameters
        ----------
        bin_indices
            Bins of your own, as a zero-based index for each row. A negative or missing value is in no bin.
        **options
            `n_bins`, `binning`, `bin_zmin` and `bin_zmax`; or `bin_edges`, `bin_by` and `min_bin_probability`.
        """
        columns = {name: values for name, values in self.columns.items() if name != SURVEY_BIN_COLUMN}
        if bin_indices is not None:
            check_no_bin_options(BinOptions(**options))
            values = self._validate_row_values(bin_indices, "bin_indices", "iuf", "numbers")
            columns[SURVEY_BIN_COLUMN] = to_bin_indices(values.astype(float), "bin_indices")
        return replace(self, columns=columns, bin_options=BinOptions(**options))

    def optimize_selection(self, **options: Any) -> Self:
        """Return a copy with the confidence threshold and the bin edges that give the best forecast.

        Parameters
        ----------
        **options
            `objective`, and `n_bins` or `max_search_bins`; the options of `Nz.forecast`; and those of `nz`.
        """
        settings = Settings.from_keywords(options, (SearchOptions, BinOptions, *PREDICTION_NZ_OPTION_GROUPS))
        check_search_settings(settings)
        model, galaxies = self._get_model_and_galaxies()
        with enter_run_context("optimize", settings):
            sample = draw_in_memory_sample(galaxies, get_adaptation_options(model, settings))
            best_options = find_best_options(create_selection_search(model, sample, len(self), settings), settings)
        return self.select(min_confidence=best_options.pop("min_confidence")).bin(**best_options)

    def nz(self, **options: Any) -> Nz:
        """Estimate the calibrated n(z) of the selected galaxies in each bin, with its uncertainties.

        Parameters
        ----------
        **options
            `n_realizations`, `zero_point_error`, `number_density`, `bins_from_photometry`, `seed`,
            `same_field`, `insist` and `progress`.
        """
        settings = Settings.from_keywords(options, PREDICTION_NZ_OPTION_GROUPS)
        model, galaxies = self._get_model_and_galaxies()
        galaxies = replace(galaxies, survey_columns={SURVEY_BIN_COLUMN: self._bin_columns["tomo_bin_index"]})
        with enter_run_context("n(z)", settings):
            sample = draw_in_memory_sample(galaxies, get_adaptation_options(model, settings))
            estimator = build_model_nz_estimator(model, sample, self._bin_rule, make_nz_grid(self._pdf_grid), settings)

            def compute_chunk_statistics(rows: slice) -> NzSufficientStatistics:
                return estimator.stacker.compute_statistics(
                    galaxies[rows], self.get_pdfs(rows), take_rows(self._bin_columns, rows)
                )

            chunk_slices = iterate_slices(len(self), PREDICTION_PDF_ROWS_PER_CHUNK)
            return finalize_nz(estimator, map_in_threads(compute_chunk_statistics, chunk_slices))

    def true_nz(self, truth: Any = None, **options: Any) -> Nz:
        """Return the histogram of each bin's true redshifts as an n(z) without an error, for `Nz.forecast`.

        Parameters
        ----------
        truth, **options
            As for `true_redshifts`.
        """
        table = self._bin_columns | {"redshift": self.true_redshifts(truth, **options)}
        grid, bin_count = make_nz_grid(self._pdf_grid), len(self._bin_rule)
        density = TrueRedshiftStatistics.from_chunks([table], self.bin_edges, grid).density
        counts = count_binned_galaxies(table, bin_count)
        covariances = dict.fromkeys(NZ_ERROR_COMPONENTS, np.zeros((bin_count, bin_count)))
        return Nz(grid, density, density[:, None], self.bin_edges, covariances, counts, [])

    def evaluate_bins(self, truth: Any = None, nz: Nz | None = None, **options: Any) -> dict[str, float]:
        """Compute the metrics of DESC's n(z) challenge for the galaxies with a true redshift.

        A galaxy that is assigned to no bin counts as misclassified.

        Parameters
        ----------
        truth
            As for `true_redshifts`.
        nz
            The n(z) of these bins, to evaluate as well.
        **options
            The options of `true_redshifts` and of `Nz.forecast`.

        Returns
        -------
        dict
            `assigned`, `accuracy`, `balanced_accuracy`, `cohens_kappa` and `mutual_information`. With `nz`, also
            the errors of the n(z) and the cosmological scores that docs/nz.md lists.
        """
        forecast_options = Settings.from_keywords(options, (ForecastOptions, CatalogueOptions)).get_options(
            ForecastOptions
        )
        options = {name: value for name, value in options.items() if name in CatalogueOptions.get_field_types()}
        table = self._bin_columns | {"redshift": self.true_redshifts(truth, **options)}
        statistics = TrueRedshiftStatistics.from_chunks(
            [table], self.bin_edges, np.array([0.0, 3.0]) if nz is None else nz.grid
        )
        return compute_challenge_metrics(statistics, nz, forecast_options)

    def evaluate(self, truth: Any = None, **options: Any) -> dict[str, float]:
        """Compute the point-estimate and PDF metrics of the selected galaxies that have a true redshift.

        They are weighted by any `sample_weight_col`.

        Parameters
        ----------
        truth, **options
            As for `true_redshifts`.

        Returns
        -------
        dict
            `galaxies`, the `nmad`, `sigma`, `outliers` and `bias` of `z_best`, and the PDFs' `cde_loss` and `pit_ks`.
        """
        redshift = self.true_redshifts(truth, **options)
        rows = np.flatnonzero(self["selected"] & np.isfinite(redshift) & np.isfinite(self._scores["zphot"]))
        if not len(rows):
            raise InputError("No selected galaxy has a true redshift.")
        weights = self.columns[SAMPLE_WEIGHT_COLUMN][rows] if SAMPLE_WEIGHT_COLUMN in self.columns else None
        if weights is not None and not weights.any():
            raise InputError("No selected galaxy with a true redshift has a positive weight.")
        metrics = {"galaxies": len(rows)} | compute_point_metrics(self._scores["zphot"][rows], redshift[rows], weights)
        return metrics if self.grid is None else metrics | self.get_pdfs(rows).compute_metrics(redshift[rows], weights)

    def true_redshifts(self, truth: Any = None, **options: Any) -> Array:
        """Return each row's true redshift, with NaN for stars, sentinel values and missing values.

        Parameters
        ----------
        truth
            The redshifts in row order, or a table or file that contains them. If None, the redshifts of the input
            catalogue are used.
        **options
            The catalogue options for that table, such as `redshift_col`.
        """
        catalogue_options = CatalogueOptions(**options)
        if truth is None and "redshift" not in self.columns:
            raise InputError("This Prediction has no true redshifts. Pass them as truth.")
        truth = self.columns["redshift"] if truth is None else truth
        if isinstance(truth, list) or (getattr(truth, "ndim", None) == 1 and not getattr(truth.dtype, "names", None)):
            truth = {catalogue_options.redshift_col: truth}
        inputs = AlignedInputs(open_catalogue(truth, catalogue_options, "truth"), None, catalogue_options)
        inputs.catalogue.require_column(catalogue_options.redshift_col, "redshift_col")
        if len(inputs) != len(self):
            raise InputError(f"{inputs.catalogue.label} has {len(inputs):,} rows, but there are {len(self):,} results.")
        chunk = inputs.read_all_rows([catalogue_options.redshift_col])
        if inputs.id_column and "id" in self.columns:
            check_ids_match(decode_bytes(chunk.ids), self.columns["id"], 0, f"{inputs.catalogue.label} and the results")
        return mask_invalid_redshifts(to_floats(chunk.columns[catalogue_options.redshift_col]), catalogue_options)

    def explain(self, object_id: Any = None, *, row: int | None = None) -> PredictionExplanation:
        """Explain one galaxy's confidence. Print the result, or call its `plot` method.

        Parameters
        ----------
        object_id, row
            The galaxy's id, or its row index in the catalogue. Exactly one is required.
        """
        if (object_id is None) == (row is None):
            raise InputError("Pass exactly one of object_id and row.")
        if row is not None and not (isinstance(row, int | np.integer) and -len(self) <= row < len(self)):
            raise InputError(
                f"There is no row {row!r} among {len(self):,} results. Give an index from 0 to {len(self) - 1}."
            )
        matching_rows = (
            np.arange(len(self))[[row]] if row is not None else np.flatnonzero(self["object_id"] == object_id)
        )
        if len(matching_rows) != 1:
            raise InputError(f"{len(matching_rows)} galaxies have the id {object_id!r}. Pass row instead of object_id.")
        row_values = {name: values[matching_rows[0]] for name, values in (self.columns | self._scores).items()}
        leaf_redshifts, risks, fitted_sed = None, {}, None
        if self.model and self.galaxies:
            galaxy = self.galaxies[matching_rows]
            if row_values.get(SPECTROSCOPIC_SUPPORT_COLUMN, 1):
                leaf_redshifts = self.model.get_leaf_redshifts(galaxy)
            if not row_values.get("p_star", 0) + row_values.get("p_quasar", 0) > 0.5:
                fitted_sed = self.model.fit_sed(galaxy, float(row_values["zphot"]))
            risks = {risk: float(sizes[0]) for risk, sizes in self.model.compute_risks(galaxy).items()}
        boundary = self.meta.get("boundary", DEFAULT_CONFIDENCE_BOUNDARY)
        return PredictionExplanation.from_row(
            row_values, self.get_pdfs(matching_rows), boundary, leaf_redshifts, risks, fitted_sed
        )

    def get_pdfs(self, rows: Array | slice = slice(None)) -> Pdfs:
        """Return PDFs as densities on `grid`.

        Parameters
        ----------
        rows
            The rows to decode, as indices, a mask or a slice. The default is all rows.
        """
        names = self.columns.keys() & {*PDF_COLUMNS, "flags", "on_grid"}
        return decode_pdfs(self._pdf_grid, {name: self.columns[name][rows] for name in names})

    def _get_model_and_galaxies(self) -> tuple[TrainedEstimator, Galaxies]:
        """Return the model and its input, or raise `InputError` if they cannot calibrate an n(z)."""
        if self.model is None or self.galaxies is None:
            raise InputError("This Prediction has no model. Pass its PDFs to AnyEstimatorNzSummarizer, with spectra.")
        check_model_supports_nz(self.model)
        return self.model, self.galaxies

    def _validate_row_values(self, values: Any, name: str, dtype_kinds: str, description: str) -> Array:
        array = (
            np.ma.filled(values, False if dtype_kinds == "b" else -1) if np.ma.is_masked(values) else np.asarray(values)
        )
        if array.shape != (len(self),) or array.dtype.kind not in dtype_kinds:
            raise InputError(
                f"{name} has shape {array.shape} and type {array.dtype}, expected {len(self):,} {description}."
            )
        return array

    @property
    def _pdf_grid(self) -> Array:
        if self.grid is None:
            raise InputError("These results hold no PDFs: the model produces only confidences.")
        return self.grid

    def _map_pdf_chunks(self, compute_columns: Any) -> Columns:
        """Concatenate `compute_columns(pdfs, rows)` over chunks, to avoid decoding all PDFs at once."""
        return concatenate_rows(
            list(
                map_in_threads(
                    lambda rows: compute_columns(self.get_pdfs(rows), rows),
                    iterate_slices(len(self), PREDICTION_PDF_ROWS_PER_CHUNK),
                )
            )
        )

    @functools.cached_property
    def _scores(self) -> Columns:
        """The model's `zphot`, `confidence` and `selected`, or those derived from the PDFs if it has none."""
        if "confidence" not in self.columns:
            return self._map_pdf_chunks(lambda pdfs, rows: compute_scores_from_pdfs(pdfs, self.columns["zmode"][rows]))
        zphot = self.columns["zphot" if "zphot" in self.columns else "z_neighbour"]
        return {"zphot": zphot} | {name: self.columns[name] for name in ("confidence", "selected")}

    @functools.cached_property
    def _bin_rule(self) -> BinAssignmentRule:
        chunks = scan_scores(self.columns | self._scores, ("zphot", "selected", *SURVEY_COLUMNS))
        cut_metadata = {"threshold": 0.0} | self.meta
        return fit_bin_rule(chunks, self.bin_options, cut_metadata, is_default_zphot=self.grid is not None)

    @functools.cached_property
    def _bin_columns(self) -> Columns:
        """The columns that `TomographicBinner` would add."""
        rule, zphot, selected = self._bin_rule, self._scores["zphot"], self._scores["selected"]
        if rule.min_bin_probability is None:
            bins = rule.assign_rows(self.columns | self._scores, None)
        else:
            bins = self._map_pdf_chunks(lambda pdfs, rows: rule.assign_galaxies(zphot[rows], selected[rows], pdfs))
        return bins | {name: self.columns[name] for name in (SAMPLE_WEIGHT_COLUMN, "flags") if name in self.columns}

    @functools.cached_property
    def _flat_table(self) -> Columns:
        credible_intervals = (
            {} if self.grid is None else self._map_pdf_chunks(lambda pdfs, _: compute_credible_intervals(pdfs))
        )
        return self.passthrough_columns | build_photoz_columns(
            self.columns | self._scores | credible_intervals | self._bin_columns
        )
