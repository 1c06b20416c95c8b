"""The held-out calibration sample of the doubly robust n(z) estimator: a model's stored spectra, or external ones."""

from dataclasses import replace
from typing import Any

import numpy as np

from rail.afterburner.adaptation.messages import describe_rejected_files
from rail.afterburner.adaptation.offset_fit import MIN_OFFSET_FIT_ROWS
from rail.afterburner.adaptation.offset_prior import (
    UNMEASURED_BAND_OFFSET_ERROR,
    UNMEASURED_OFFSET_ERROR,
)
from rail.afterburner.adaptation.options import AdaptationOptions, InsistOptions
from rail.afterburner.adaptation.survey_comparison import (
    SurveyComparison,
    TrainingDomain,
    compare_survey,
)
from rail.afterburner.adaptation.zero_points import apply_magnitude_offsets
from rail.afterburner.errors import InputError
from rail.afterburner.estimators.base import PredictionBatch, TrainedEstimator
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.inputs import AlignedInputs
from rail.afterburner.io.settings import Settings
from rail.afterburner.io.training_reader import TrainingReader
from rail.afterburner.nz.estimator import DoublyRobustNzEstimator, NullNzEstimator
from rail.afterburner.nz.held_out import BinnedHeldOutSample, bin_held_out_chunk, get_selection_scores, summarize_pdfs
from rail.afterburner.nz.options import NzOptions
from rail.afterburner.nz.sufficient_statistics import NzStacker
from rail.afterburner.pdfs.encoder import PdfColumnEncoder, decode_pdfs
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.selection.bins import SURVEY_BIN_COLUMN, BinAssignmentRule
from rail.afterburner.training.provenance import AUGMENTED_CALIBRATION_REASON, TrainingProvenance
from rail.afterburner.training.sample_variance import FieldOptions
from rail.afterburner.training.stored_sample import MAX_TRAINING_SUBSAMPLE_ROWS
from rail.afterburner.utils.arrays import Array, Columns, concatenate_rows, iterate_slices, take_rows
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.utils.threads import map_in_threads
from rail.afterburner.workflow.model_settings import get_adaptation_options
from rail.afterburner.workflow.scored_sample import resolve_score_table

# Limits on the noise realizations for a shallower survey, per galaxy and in total. More give little improvement.
MAX_NOISE_DRAWS_PER_GALAXY, MAX_NOISE_DRAW_ROWS = 6, 40_000
NZ_CALIBRATION_ROWS_PER_CHUNK = 5000


def check_model_supports_nz(model: TrainedEstimator) -> None:
    """Raise InputError unless the model can predict PDFs for its training galaxies.

    Parameters
    ----------
    model
        The model, which must produce PDFs without requiring input PDFs.
    """
    if model.requires_pdfs or not model.produces_pdfs:
        raise InputError(
            f"A {model.kind} model alone cannot calibrate an n(z). Use the chain or TPZ, or give "
            "AnyEstimatorNzSummarizer the spectra and their PDFs."
        )


def build_model_nz_estimator(
    model: TrainedEstimator, sample: Galaxies, rule: BinAssignmentRule, grid: Array, settings: Settings
) -> DoublyRobustNzEstimator | NullNzEstimator:
    """Build an n(z) estimator from a model's stored spectra, degraded to match the survey and predicted out of bag.

    Parameters
    ----------
    model
        A model that passes `check_model_supports_nz`.
    sample
        A random sample of the survey. Unless `rule.is_repeatable`, its `survey_columns` give its bins.
    rule
        The selection and bin assignment that were applied to the survey.
    grid
        The redshift grid of the n(z).
    settings
        The user's options.

    Returns
    -------
    DoublyRobustNzEstimator or NullNzEstimator
        The latter if the model has no stored training sample.
    """
    preprocessor, bands, options = model.preprocessor, model.bands, settings.get_options(NzOptions)
    spectra, adaptation_options = preprocessor.stored_sample, get_adaptation_options(model, settings)
    if spectra is None:
        failure_reason = (
            "There is no n(z): a model of format 1 keeps no training galaxies to calibrate it. Train it again."
        )
        return NullNzEstimator.from_bands(rule, grid, bands, options, failure_reason)
    domain = preprocessor.get_training_domain()
    comparison = _compare_with_spectra(domain, sample, adaptation_options)
    rows = np.flatnonzero(model.has_held_out_member(spectra.training_row_indices.astype(int)))
    draw_count = (
        int(np.clip(MAX_NOISE_DRAW_ROWS // len(rows), 1, MAX_NOISE_DRAWS_PER_GALAXY))
        if comparison.adaptation.has_added_noise
        else 1
    )
    rows, rng = np.tile(rows, draw_count), adaptation_options.create_rng(RandomStream.NZ_CALIBRATION_NOISE)
    galaxies = _degrade_spectra(spectra.galaxies, rows, comparison, rng)
    galaxies = _mask_missing_values(sample, galaxies, rng)
    training_row_indices = spectra.training_row_indices[rows].astype(int)
    truth_columns = {
        "redshift": spectra.redshift[rows],
        "weight": (spectra.weights * comparison.importance_weights)[rows],
        "galaxy": training_row_indices,
    }
    if spectra.label_uncertainties is not None:
        truth_columns["label_uncertainties"] = spectra.label_uncertainties[rows]
    stacker = NzStacker.fit(
        len(rule),
        grid,
        bands,
        comparison.applied.survey_zero_points,
        galaxies[:MAX_TRAINING_SUBSAMPLE_ROWS],
        comparison.adaptation.unrepresented_population,
    )
    stacker = replace(stacker, class_prior=comparison.adaptation.class_prior, evaluate_classes=domain.evaluate_classes)

    def predict_out_of_bag(chunk_slice: slice) -> tuple[Columns, Array]:
        chunk_galaxies = replace(galaxies[chunk_slice], is_corrected=True)
        columns = model.predict_batch(
            PredictionBatch(
                chunk_galaxies,
                pdf_encoder=PdfColumnEncoder(grid),
                training_row_indices=training_row_indices[chunk_slice],
            )
        )
        return bin_held_out_chunk(
            chunk_galaxies, decode_pdfs(grid, columns), columns | take_rows(truth_columns, chunk_slice), rule, stacker
        )

    estimator = DoublyRobustNzEstimator(
        rule=rule,
        stacker=stacker,
        held_out=BinnedHeldOutSample.from_chunks(
            map_in_threads(predict_out_of_bag, iterate_slices(len(rows), NZ_CALIBRATION_ROWS_PER_CHUNK))
        ),
        zero_point_covariance=_get_zero_point_covariance(comparison, options),
        options=options,
        same_field=FieldOptions(same_field=settings.user_options.get("same_field", model.is_same_field)).same_field,
        insist=adaptation_options.insist,
        failure_reason=_format_failure_reason(comparison, model.provenance),
        has_second_calibration=comparison.adaptation.second_calibration is not None,
        estimator_name=model.estimator_name,
    )
    if rule.is_repeatable:
        return estimator
    table = predict_sample(model, sample, grid)[1]
    selected = get_selection_scores(table, rule)[0] >= (rule.threshold or 0)
    return estimator.learn_bins(sample, table | rule.assign_rows(table | {"selected": selected}, None))


def predict_sample(model: TrainedEstimator, sample: Galaxies, grid: Array) -> tuple[Pdfs, Columns]:
    """Predict a sample of a survey in memory.

    Parameters
    ----------
    model
        A model that passes `check_model_supports_nz`.
    sample
        The galaxies, with uncorrected photometry.
    grid
        The redshift grid of the PDFs.

    Returns
    -------
    tuple
        The PDFs, and the result of `summarize_pdfs` for the model's columns and the sample's `survey_columns`.
    """

    def predict_chunk(rows: slice) -> Columns:
        return model.predict_batch(PredictionBatch(sample[rows], pdf_encoder=PdfColumnEncoder(grid)))

    columns = concatenate_rows(
        list(map_in_threads(predict_chunk, iterate_slices(len(sample), NZ_CALIBRATION_ROWS_PER_CHUNK)))
    )
    pdfs = decode_pdfs(grid, columns)
    return pdfs, summarize_pdfs(pdfs, columns | sample.survey_columns)


class ExternalCalibrationSpectra:
    """A spectroscopic sample that calibrates the n(z) of any estimator.

    Parameters
    ----------
    spec
        The catalogue of spectra.
    pz
        Their PDFs, from an estimator that was not trained on them.
    scores
        Their confidence scores, or None.
    settings
        The user's options.
    """

    def __init__(self, spec: Any, pz: Any, scores: Any, settings: Settings) -> None:
        self._settings = settings
        self._reader = TrainingReader(spec, settings, pz, tag="spec")
        assert self._reader.inputs.ensemble is not None
        self.ensemble = self._reader.inputs.ensemble
        self._scores = AlignedInputs(resolve_score_table(self.ensemble, scores), self.ensemble, CatalogueOptions())
        self.photometry_options = self._reader.galaxy_reader.photometry_reader.options

    @staticmethod
    def get_adaptation_options(settings: Settings) -> AdaptationOptions:
        """Return the options for measuring the survey against the spectra.

        Parameters
        ----------
        settings
            The user's options, of which `seed` and `insist` are used.
        """
        return AdaptationOptions(
            seed=settings.get_options(NzOptions).seed, insist=settings.get_options(InsistOptions).insist
        )

    def build_nz_estimator(self, sample: Galaxies, rule: BinAssignmentRule, grid: Array) -> DoublyRobustNzEstimator:
        """Build an n(z) estimator from the spectra, importance-weighted to the survey.

        Their PDFs cannot be recomputed, so their zero points and depth must match the survey's. Otherwise InputError is
        raised, unless `insist` is set.

        Parameters
        ----------
        sample
            A random sample of the survey. Unless `rule.is_repeatable`, its `survey_columns` give its bins and the
            result of `summarize_pdfs`.
        rule
            The selection and bin assignment that were applied to the survey.
        grid
            The redshift grid of the n(z).
        """
        training, adaptation_options = self._reader.read(), self.get_adaptation_options(self._settings)
        rows, options = np.flatnonzero(training.calibration_mask), self._settings.get_options(NzOptions)
        domain = TrainingDomain(
            training.bands.options.bands,
            training.homogenized_galaxies[rows],
            training.homogenized_galaxies[np.flatnonzero(~training.calibration_mask)],
            training.adaptation,
            np.broadcast_to(training.importance_weights, len(training))[rows],
        )
        comparison = _compare_with_spectra(domain, sample, adaptation_options)
        failure_reason = _format_failure_reason(comparison, training.provenance)
        file_offsets = comparison.adaptation.survey_zero_points.file_offsets
        if not failure_reason and file_offsets and len(file_offsets.rejected_keys):  # Another estimator flags no file.
            failure_reason = describe_rejected_files(file_offsets)
        if not failure_reason and not comparison.is_photometry_unchanged:
            failure_reason = "the spectra and the survey differ in zero points or depth"
            if not adaptation_options.insist:
                raise InputError(
                    f"No n(z) can be calibrated: {failure_reason}. Train the estimator on part of SurveyAdapter's "
                    "output and pass the rest as spec, as pipelines/any_estimator.yaml does. With insist, n(z) has no "
                    "errors."
                )

        names = list(filter(self._scores.catalogue.has_column, ("confidence", "flags", rule.zphot_col)))
        table = take_rows(self._scores.catalogue.read(names), training.catalogue_indices[rows]) if names else {}
        table |= {"redshift": training.redshift[rows], "galaxy": training.group_ids[rows]}
        table["weight"] = training.weights[rows] * comparison.importance_weights
        if (label_uncertainties := training.labels[rows].uncertainties) is not None:
            table["label_uncertainties"] = label_uncertainties
        galaxies = training.galaxies[rows]
        stacker = NzStacker.fit(
            len(rule),
            grid,
            training.bands,
            comparison.applied.survey_zero_points,
            galaxies[:MAX_TRAINING_SUBSAMPLE_ROWS],
            comparison.adaptation.unrepresented_population,
        )
        estimator = DoublyRobustNzEstimator(
            rule=rule,
            stacker=stacker,
            held_out=BinnedHeldOutSample.from_chunks(
                [bin_held_out_chunk(galaxies, training.pdfs[rows], table, rule, stacker)]
            ),
            zero_point_covariance=_get_zero_point_covariance(comparison, options)
            + np.outer(comparison.residual_offsets, comparison.residual_offsets),
            options=options,
            same_field=FieldOptions(same_field=self._settings.user_options.get("same_field", False)).same_field,
            insist=adaptation_options.insist,
            failure_reason=failure_reason,
            has_second_calibration=comparison.adaptation.second_calibration is not None,
            estimator_name=self.ensemble.estimator_name,
        )
        if rule.is_repeatable:
            return estimator
        survey_table = sample.survey_columns
        return estimator.learn_bins(sample, survey_table | {"tomo_bin_index": survey_table[SURVEY_BIN_COLUMN]})


def _format_failure_reason(comparison: SurveyComparison, provenance: TrainingProvenance) -> str | None:
    """Return why the calibration sample cannot give the errors of n(z), or None if it can."""
    if provenance.is_calibrated_on_augmented_rows:
        return AUGMENTED_CALIBRATION_REASON
    adaptation = comparison.adaptation
    if len(comparison.survey) < MIN_OFFSET_FIT_ROWS and not adaptation.has_user_zero_points:
        return f"the survey is too small to measure its zero points (minimum {MIN_OFFSET_FIT_ROWS} galaxies)"
    return adaptation.failure_reason and f"the survey cannot be adapted to: {adaptation.failure_reason}"


def _mask_missing_values(sample: Galaxies, galaxies: Galaxies, rng: np.random.Generator) -> Galaxies:
    """Return `galaxies` without the bands and extra features that random rows of the survey `sample` lack."""
    if not len(sample):
        return galaxies
    patterns = sample[rng.integers(len(sample), size=len(galaxies))]
    features = {
        name: np.where(np.isnan(patterns.extra_features.get(name, np.nan)), np.nan, values)
        for name, values in galaxies.extra_features.items()
    }
    return replace(galaxies, flux=np.where(np.isnan(patterns.flux), np.nan, galaxies.flux), extra_features=features)


def _compare_with_spectra(domain: TrainingDomain, sample: Galaxies, options: AdaptationOptions) -> SurveyComparison:
    """Run `compare_survey`, without remeasuring zero points that the user specified for the model."""
    if domain.adaptation is not None and domain.adaptation.has_user_zero_points:
        options = replace(options, zero_points=tuple(domain.adaptation.survey_zero_points.offsets[0]))
    return compare_survey(domain, sample, options)


def _degrade_spectra(
    spectra: Galaxies, rows: Array, comparison: SurveyComparison, rng: np.random.Generator
) -> Galaxies:
    """Return `spectra[rows]` with the survey's noise and the offsets that the model leaves uncorrected."""
    galaxies, offsets = comparison.adaptation.degrade_photometry(spectra[rows], rng), comparison.residual_offsets
    measured, applied = comparison.adaptation.survey_zero_points, comparison.applied.survey_zero_points
    if measured.colour_terms is not applied.colour_terms:
        uncorrected = replace(apply_magnitude_offsets(galaxies, -measured.offsets[0]), positions=None)
        colour_offsets = measured.evaluate_offsets(uncorrected) - applied.evaluate_offsets(uncorrected)
        offsets = offsets + colour_offsets - np.average(colour_offsets, 0, comparison.importance_weights[rows])
    if comparison.shift_estimate is not None:
        offsets = offsets + _draw_regional_offsets(comparison, len(rows), rng)
    return apply_magnitude_offsets(galaxies, -offsets)


def _draw_regional_offsets(comparison: SurveyComparison, row_count: int, rng: np.random.Generator) -> Array:
    """Draw the uncorrected offsets of random survey galaxies' sky regions, minus their mean, shape (rows, bands)."""
    measured, applied = (
        replace(adaptation.survey_zero_points, colour_terms=None, file_offsets=None).evaluate_offsets(comparison.survey)
        for adaptation in (comparison.adaptation, comparison.applied)
    )
    residuals = measured - applied
    return np.asarray((residuals - residuals.mean(axis=0))[rng.integers(len(residuals), size=row_count)])


def _get_zero_point_covariance(comparison: SurveyComparison, options: NzOptions) -> Array:
    """Return the zero-point covariance in mag², shape (bands, bands).

    `zero_point_error` overrides the measured covariance. Without it, user-specified zero points have zero covariance,
    and a band that could not be measured has the prior's.
    """
    adaptation, band_count = comparison.adaptation, len(comparison.residual_offsets)
    if options.zero_point_error is not None or adaptation.has_user_zero_points:
        return (options.zero_point_error or 0.0) ** 2 * np.eye(band_count)
    if adaptation.offset_covariance is None:
        return UNMEASURED_OFFSET_ERROR**2 * np.eye(band_count)
    is_measured = adaptation.offset_errors > 0
    prior_variance = UNMEASURED_BAND_OFFSET_ERROR**2 + np.mean(
        adaptation.survey_zero_points.offsets[0, is_measured] ** 2
    )
    return np.asarray(adaptation.offset_covariance + np.diag(prior_variance * ~is_measured))
