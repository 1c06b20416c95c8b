"""The one comparison of a survey with a model's training set: zero points, noise and covariate shift.

Training, `adapt`, the domain check and n(z) all call `compare_survey`, and the report shows its diagnostics.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rail.afterburner.adaptation.class_prior import ClassEvaluator, ClassEvidence, ClassPrior
from rail.afterburner.adaptation.density_ratio import KnnDensityRatio
from rail.afterburner.adaptation.fast_shift_test import FastShiftTest
from rail.afterburner.adaptation.feature_shift import find_shifted_features
from rail.afterburner.adaptation.file_comparison import fit_file_offsets
from rail.afterburner.adaptation.noise_model import FluxErrorModel, SurveyNoiseModel
from rail.afterburner.adaptation.offset_fit import MIN_OFFSET_FIT_ROWS, find_selection_band
from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.adaptation.photometric_shift import PhotometricShiftEstimate
from rail.afterburner.adaptation.result import Adaptation, AdaptationDiagnostics
from rail.afterburner.adaptation.sky_map_fit import fit_zero_point_map
from rail.afterburner.adaptation.subpopulations import SurveyComposition
from rail.afterburner.adaptation.thresholds import (
    MIN_SURVEY_COVERED_FRACTION,
    MIN_UNREPRESENTED_FRACTION,
    MODERATE_COLOUR_OFFSET,
    UNCHANGED_EXCESS_NOISE_TOLERANCE,
    UNCHANGED_OFFSET_TOLERANCE,
    UNCHANGED_WEIGHT_TOLERANCE,
)
from rail.afterburner.adaptation.zero_points import ZeroPoints
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.random_streams import RandomStream

MAX_SURVEY_COMPARISON_ROWS = 30_000  # Rows per catalogue, for every fit but the zero-point map.
MAX_SHIFT_TEST_FIT_ROWS = 5000
COLOUR_HISTOGRAM_BIN_COUNT = 40


@dataclass(frozen=True)
class TrainingDomain:
    """The training galaxies that a survey is compared with, and their current adaptation.

    Attributes
    ----------
    band_names
        The name of each band.
    galaxies
        The observed training galaxies, in random order, with zero points homogenized across their fields.
    augmented_galaxies
        The rows that augmentation added to the training set. They can prevent a rejection, but never count as coverage.
    adaptation, importance_weights
        The current adaptation, and the importance weights of `galaxies` as (rows,). None before any adaptation.
    stars
        The stars of the training file, if the model has learnt them.
    evaluate_classes
        The population's classifier of stars and quasars, or None.
    """

    band_names: Sequence[str]
    galaxies: Galaxies
    augmented_galaxies: Galaxies | None = None
    adaptation: Adaptation | None = None
    importance_weights: Array | None = None
    stars: Galaxies | None = None
    evaluate_classes: ClassEvaluator | None = None

    def sample_degraded_galaxies(self, rng: np.random.Generator) -> Galaxies:
        """Return up to `MAX_SURVEY_COMPARISON_ROWS` training galaxies, with the noise of the current adaptation.

        Parameters
        ----------
        rng
            The generator of the noise. It is not used if there is no adaptation.
        """
        galaxies = self.galaxies[:MAX_SURVEY_COMPARISON_ROWS]
        return galaxies if self.adaptation is None else self.adaptation.degrade_photometry(galaxies, rng)


@dataclass(frozen=True)
class SurveyComparison:
    """The result of `compare_survey`.

    Attributes
    ----------
    survey
        The survey sample.
    applied, applied_weights
        The domain's current adaptation, or the identity, and its importance weights as (rows,).
    adaptation, importance_weights
        The adaptation that this survey needs, with its diagnostics, and the importance weights for it as (rows,).
    shift_estimate
        The measured photometric shift. None if the survey is too small, or `applied` was measured on this sample.
    are_classes_unchanged
        Whether the class priors of `adaptation` and `applied` are equivalent for the survey's objects.
    """

    survey: Galaxies
    applied: Adaptation
    applied_weights: Array
    adaptation: Adaptation
    importance_weights: Array
    shift_estimate: PhotometricShiftEstimate | None = None
    are_classes_unchanged: bool = True

    @functools.cached_property
    def residual_offsets(self) -> Array:
        """The zero-point offsets that remain after the applied correction, in magnitudes, shape (bands,)."""
        if self.shift_estimate is not None:
            # A file with residual offsets is flagged, and so is in no calibrated sample.
            survey = replace(self.survey, file_keys=None)
            return np.asarray(self.adaptation.compute_residual_offsets(self.applied, survey).mean(axis=0))
        diagnostics = self.applied.diagnostics
        if len(self.survey) < MIN_OFFSET_FIT_ROWS or diagnostics is None or diagnostics.residual_offsets is None:
            return np.zeros(self.survey.flux.shape[1])
        return diagnostics.residual_offsets

    @property
    def lacks_coverage(self) -> bool:
        """Whether the survey is rejected, and too little of it is within the training support."""
        estimate = self.shift_estimate
        return bool(estimate and estimate.failure_reason and estimate.covered_fraction < MIN_SURVEY_COVERED_FRACTION)

    @property
    def are_zero_points_unchanged(self) -> bool:
        """Whether the offsets of `adaptation` and `applied` agree within `UNCHANGED_OFFSET_TOLERANCE`."""
        offset_changes = self.adaptation.compute_residual_offsets(self.applied, self.survey)
        return bool(np.sqrt(np.mean(offset_changes**2)) <= UNCHANGED_OFFSET_TOLERANCE)

    @property
    def is_photometry_unchanged(self) -> bool:
        """Whether `adaptation` agrees with `applied` within the `UNCHANGED_*` tolerances, and has equal depth.

        User-specified zero points must agree exactly.
        """
        previous, current, tolerance = self.applied, self.adaptation, UNCHANGED_EXCESS_NOISE_TOLERANCE
        offset_changes = current.compute_residual_offsets(previous, self.survey)
        offset_tolerance = 0 if current.has_user_zero_points else UNCHANGED_OFFSET_TOLERANCE
        floor_change = current.excess_noise.magnitude_floor - previous.excess_noise.magnitude_floor
        factor_change = current.excess_noise.error_factor - previous.excess_noise.error_factor
        file_changes = offset_changes - current.compute_residual_offsets(previous, replace(self.survey, file_keys=None))
        mean_second_offsets = [
            second.fraction * second.offsets if second else 0.0
            for second in (previous.second_calibration, current.second_calibration)
        ]
        return bool(
            current.has_user_zero_points == previous.has_user_zero_points
            and current.failure_reason == previous.failure_reason
            and np.sqrt(np.mean(offset_changes**2)) <= offset_tolerance
            and np.abs(file_changes).max(initial=0) < MODERATE_COLOUR_OFFSET / 2
            and abs(floor_change) < tolerance.magnitude_floor
            and abs(factor_change) < tolerance.error_factor
            and SurveyNoiseModel.have_equal_depth(current.noise_model, previous.noise_model)
            and np.max(np.abs(mean_second_offsets[0] - mean_second_offsets[1])) < UNCHANGED_OFFSET_TOLERANCE
        )

    @property
    def is_population_unchanged(self) -> bool:
        """Whether `adaptation` and `applied` ignore the same features, and find the same kinds of object."""
        sample, probabilities = self.survey[:MAX_SURVEY_COMPARISON_ROWS], []
        for adaptation in (self.applied, self.adaptation):
            population, corrected = (
                adaptation.unrepresented_population,
                adaptation.survey_zero_points.correct_photometry(sample),
            )
            probabilities.append(population.compute_probabilities(corrected) if population else 0.0)
        return bool(
            self.adaptation.ignored_features == self.applied.ignored_features
            and self.are_classes_unchanged
            and np.mean(np.abs(probabilities[0] - probabilities[1])) < MIN_UNREPRESENTED_FRACTION
        )

    @property
    def are_weights_unchanged(self) -> bool:
        """Whether the normalized weights' total variation distance is below `UNCHANGED_WEIGHT_TOLERANCE`."""
        previous, current = self.applied_weights, self.importance_weights
        return bool(np.abs(previous / previous.sum() - current / current.sum()).sum() / 2 < UNCHANGED_WEIGHT_TOLERANCE)


def compute_sample_digest(survey: Galaxies, adaptation: Adaptation) -> str:
    """Hash a survey's sample, so that a model can recognise the survey that it is adapted to.

    Parameters
    ----------
    survey
        The sample. Its fluxes, errors, positions, sizes and extra features are hashed in single precision.
    adaptation
        If it treats some files differently, the rows' files are also hashed.
    """
    digest = hashlib.sha256()
    for values in (survey.flux, survey.flux_errors, survey.positions, survey.sizes, *survey.extra_features.values()):
        digest.update(b"" if values is None else values.astype(np.float32).tobytes())
    if adaptation.survey_zero_points.file_offsets is not None and survey.file_keys is not None:
        digest.update(survey.file_keys.tobytes())
    return digest.hexdigest()[:20]


def _compute_measurement_digest(survey: Galaxies, options: AdaptationOptions) -> str:
    """Hash the options and the photometry of a measurement, as `AdaptationDiagnostics.digest` stores them."""
    digest = hashlib.sha256(repr(replace(options, insist=False)).encode())
    for values in (survey.flux, survey.flux_errors, survey.positions):
        digest.update(b"" if values is None else values.astype(np.float32).tobytes())
    return digest.hexdigest()[:20]


def compare_survey(
    domain: TrainingDomain, survey: Galaxies, options: AdaptationOptions, fit_global_shift: bool = True
) -> SurveyComparison:
    """Estimate a survey's zero points and noise relative to a training set, and the importance weights.

    A survey of fewer than `MIN_OFFSET_FIT_ROWS` rows is not measured: it keeps the current adaptation, with any offsets
    that the user gave. Nor is a sample on which the current adaptation was measured.

    Parameters
    ----------
    domain
        The training galaxies and their current adaptation.
    survey
        A sample of the survey, in random order.
    options
        The adaptation options.
    fit_global_shift
        False if the survey as a whole is known to match, so that only its parts are measured.
    """
    applied = domain.adaptation or Adaptation.create_unmeasured(len(domain.band_names))
    weights = np.ones(len(domain.galaxies)) if domain.importance_weights is None else domain.importance_weights
    unchanged, measured = SurveyComparison(survey, applied, weights, applied, weights), applied.diagnostics
    is_repeat = measured is not None and measured.digest == _compute_measurement_digest(survey, options)
    if is_repeat and measured and measured.sample_digest == compute_sample_digest(survey, applied):
        return unchanged
    if len(survey) < MIN_OFFSET_FIT_ROWS:
        adaptation = applied.apply_user_offsets(options.get_user_offsets(domain.band_names))
        return SurveyComparison(survey, applied, weights, adaptation, weights)
    comparison = SurveyComparison(survey, applied, weights, *_measure_survey(domain, survey, options, fit_global_shift))
    comparison = classify_survey(domain, comparison, options, fit_global_shift)
    # The digest omits files, sizes and extra features, and a model of format 2 was not searched for differing parts.
    has_subsample_corrections = applied.has_subsample_corrections or comparison.adaptation.has_subsample_corrections
    return unchanged if is_repeat and comparison.are_classes_unchanged and not has_subsample_corrections else comparison


def classify_survey(
    domain: TrainingDomain, comparison: SurveyComparison, options: AdaptationOptions, fit_global_shift: bool = True
) -> SurveyComparison:
    """Add the survey's fractions of stars and quasars to a comparison. If they are many, repeat it without them.

    Parameters
    ----------
    domain, options, fit_global_shift
        As for `compare_survey`. Without `domain.evaluate_classes`, the comparison is returned unchanged.
    comparison
        The comparison of the whole survey.
    """
    if (evaluate_classes := domain.evaluate_classes) is None or comparison.shift_estimate is None:
        return comparison
    survey, rng = comparison.survey, options.create_rng(RandomStream.OBJECT_CLASSES)

    def fit_prior(adaptation: Adaptation) -> tuple[ClassPrior, ClassEvidence]:
        spectra = replace(domain, adaptation=adaptation).sample_degraded_galaxies(rng)
        corrected = adaptation.survey_zero_points.correct_photometry(survey[:MAX_SURVEY_COMPARISON_ROWS])
        evidence = evaluate_classes(corrected)
        return ClassPrior.fit(evidence, evaluate_classes(spectra)), evidence

    prior, sample_evidence = fit_prior(comparison.adaptation)
    if prior.is_contaminated:
        evidence = evaluate_classes(comparison.adaptation.survey_zero_points.correct_photometry(survey))
        is_kept = rng.random(len(survey)) >= prior.compute_contamination(prior.compute_probabilities(evidence))
        if is_kept.sum() >= MIN_OFFSET_FIT_ROWS:
            measurement = _measure_survey(domain, survey, options, fit_global_shift, is_kept)
            comparison = SurveyComparison(survey, comparison.applied, comparison.applied_weights, *measurement)
            prior, sample_evidence = fit_prior(comparison.adaptation)
    return replace(
        comparison,
        adaptation=replace(comparison.adaptation, class_prior=prior),
        are_classes_unchanged=prior.is_equivalent(comparison.applied.class_prior, sample_evidence),
    )


def _measure_survey(
    domain: TrainingDomain,
    survey: Galaxies,
    options: AdaptationOptions,
    fit_global_shift: bool,
    is_galaxy: Array | None = None,
) -> tuple[Adaptation, Array, PhotometricShiftEstimate]:
    """Return the adaptation, the importance weights and the shift estimate, measured on the rows `is_galaxy`."""
    training, band_index = domain.galaxies[:MAX_SURVEY_COMPARISON_ROWS], find_selection_band(domain.galaxies)
    galaxies = survey if is_galaxy is None else survey[is_galaxy]
    zero_points, sample = _homogenize_survey(training, galaxies, domain.band_names, options)
    adaptation = Adaptation.create_unmeasured(len(domain.band_names), options.get_user_offsets(domain.band_names))

    def estimate_shift(reference: Galaxies, sample: Galaxies) -> PhotometricShiftEstimate:
        if not fit_global_shift:
            return PhotometricShiftEstimate(np.zeros(len(domain.band_names)), None, 0.0, 1.0)
        return PhotometricShiftEstimate.from_catalogues(
            reference, sample, domain.band_names, options, domain.augmented_galaxies
        )

    homogenized = zero_points.correct_photometry(adaptation.survey_zero_points.correct_photometry(sample))
    composition = SurveyComposition.fit(training, domain.stars, homogenized, estimate_shift, options)
    adaptation = _apply_composition(adaptation, zero_points, composition)
    corrected = adaptation.survey_zero_points.correct_photometry(sample)
    noise_model = SurveyNoiseModel.fit(corrected, training, band_index)
    if options.match_depth:
        adaptation = replace(adaptation, noise_model=noise_model, excess_noise=composition.shift_estimate.excess_noise)

    rng = options.create_rng(RandomStream.IMPORTANCE_WEIGHT_NOISE)
    degraded, represented = adaptation.degrade_photometry(domain.galaxies, rng), corrected
    if adaptation.unrepresented_population is not None:
        represented = corrected[adaptation.unrepresented_population.draw_represented_rows(corrected, rng)]
    weights = np.ones(len(degraded))
    if options.match_colours and len(represented) >= MIN_OFFSET_FIT_ROWS:
        weights = KnnDensityRatio.from_catalogues(degraded, represented, band_index).compute_importance_weights()
    absent_features = [name for name, values in sample.extra_features.items() if not np.isfinite(values).any()]
    shifted_features = find_shifted_features(degraded, represented, training.extra_features, domain.stars)
    adaptation = replace(adaptation, ignored_features=tuple(sorted({*absent_features, *shifted_features})))

    edges, counts = _compute_colour_histograms([degraded[: len(training)], sample, corrected], weights[: len(training)])
    if is_galaxy is not None:  # Any part of the survey must pass the shift test with its stars.
        corrected = adaptation.survey_zero_points.correct_photometry(survey[:MAX_SHIFT_TEST_FIT_ROWS])
    diagnostics = AdaptationDiagnostics(
        row_count=len(survey),
        digest=_compute_measurement_digest(survey, options),
        covered_fraction=composition.shift_estimate.covered_fraction,
        effective_sample_size=float(weights.sum() ** 2 / (weights @ weights)),
        limiting_magnitudes=np.array(
            [FluxErrorModel.fit(training).limiting_magnitudes, noise_model.error_model.limiting_magnitudes]
        ),
        colour_edges=edges,
        colour_counts=counts,
        sample_digest=compute_sample_digest(survey, adaptation),
        sample_seed=options.seed,
        shift_test=FastShiftTest.fit(
            corrected[:MAX_SHIFT_TEST_FIT_ROWS], options.create_rng(RandomStream.SURVEY_SHIFT_TEST)
        ),
    )
    return replace(adaptation, diagnostics=diagnostics), weights, composition.shift_estimate


def _homogenize_survey(
    training: Galaxies, survey: Galaxies, band_names: Sequence[str], options: AdaptationOptions
) -> tuple[ZeroPoints, Galaxies]:
    """Return a survey's offsets by sky region and by file, and its uncorrected sample without rejected files.

    The map is fitted first, because it applies to the same rows in any files or partitions.
    """
    zero_points = fit_zero_point_map(survey, options).zero_points
    if options.zero_points == "auto" and survey.file_keys is not None and np.ptp(survey.file_keys):
        rng = options.create_rng(RandomStream.SURVEY_SHIFT_TEST)
        shift_test = FastShiftTest.fit(training[:MAX_SHIFT_TEST_FIT_ROWS], rng)
        corrected = zero_points.correct_photometry(survey)
        file_offsets = fit_file_offsets(corrected, shift_test, band_names) if shift_test else None
        if file_offsets and len(file_offsets.rejected_keys):
            survey = survey[~np.isin(survey.file_keys, file_offsets.rejected_keys)]
            if not file_offsets.offsets.any():  # Other files' offsets are relative to the first map.
                zero_points = fit_zero_point_map(survey, options).zero_points
        zero_points = replace(zero_points, file_offsets=file_offsets)
    return zero_points, survey[:MAX_SURVEY_COMPARISON_ROWS]


def _apply_composition(adaptation: Adaptation, relative: ZeroPoints, composition: SurveyComposition) -> Adaptation:
    """Return `adaptation` with the subpopulations, and with the measured zero points unless the user gave them."""
    estimate = composition.shift_estimate
    adaptation = replace(
        adaptation,
        failure_reason=estimate.failure_reason,
        second_calibration=composition.second_calibration,
        unrepresented_population=composition.unrepresented_population,
    )
    if adaptation.has_user_zero_points:
        return adaptation
    zero_points = replace(
        relative, offsets=relative.offsets + estimate.band_offsets, colour_terms=estimate.colour_terms
    )
    return replace(
        adaptation,
        survey_zero_points=zero_points,
        offset_covariance=estimate.offset_covariance,
        relative_offset_error=estimate.relative_offset_error,
    )


def _compute_colour_histograms(catalogues: Sequence[Galaxies], weights: Array) -> tuple[Array, Array]:
    """Return `colour_edges` and `colour_counts` for `AdaptationDiagnostics`. `weights` apply to the first catalogue."""
    with np.errstate(invalid="ignore"):
        colours = [-np.diff(galaxies.magnitudes).T for galaxies in catalogues]
    edges = np.zeros((len(colours[0]), COLOUR_HISTOGRAM_BIN_COUNT + 1))
    counts = np.zeros((len(catalogues), len(colours[0]), COLOUR_HISTOGRAM_BIN_COUNT))
    for colour_index, values in enumerate(zip(*colours, strict=True)):
        pooled = np.concatenate(values)
        low, high = np.quantile(np.append(pooled[np.isfinite(pooled)], 0), (0.005, 0.995))
        edges[colour_index] = np.linspace(low - 0.05, high + 0.05, COLOUR_HISTOGRAM_BIN_COUNT + 1)
        for catalogue_index, catalogue_colours in enumerate(values):
            counts[catalogue_index, colour_index] = np.histogram(
                catalogue_colours, edges[colour_index], weights=None if catalogue_index else weights
            )[0]
    return edges, counts
