"""Estimating a survey's offsets, colour terms and excess noise relative to a training set, or why it is rejected."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rail.afterburner.adaptation.colour_terms import ColourTerms
from rail.afterburner.adaptation.density_ratio import KnnDensityRatio
from rail.afterburner.adaptation.goodness_of_fit import ExcessNoise, GoodnessOfFit
from rail.afterburner.adaptation.noise_model import SurveyNoiseModel, has_valid_error
from rail.afterburner.adaptation.offset_fit import MIN_OFFSET_FIT_ROWS, WELL_CONSTRAINED_ROW_COUNT, find_selection_band
from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.adaptation.overstated_errors import find_overstated_errors
from rail.afterburner.adaptation.symmetric_offset_fit import SymmetricOffsetFit
from rail.afterburner.adaptation.thresholds import (
    MAX_EXCESS_NOISE,
    MAX_EXCESS_NOISE_WITHOUT_ERRORS,
    MIN_OBSERVED_COVERED_FRACTION,
    MIN_SURVEY_COVERED_FRACTION,
)
from rail.afterburner.adaptation.zero_points import ZeroPoints
from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.random_streams import RandomStream

# The fraction of the per-galaxy variance that is added to the offsets per unit of mutual excess log distance.
LOCUS_MISMATCH_VARIANCE_FRACTION = 0.03
EXCESS_LOG_DISTANCE_TOLERANCE = 0.07  # About twice the standard error of the mean log Mahalanobis distance.
# Errors that are underestimated by more than this factor bias the offsets, which are then fitted again.
REFIT_ERROR_FACTOR_THRESHOLD = 1.75
# The difference of median magnitudes above which the message suggests a wrong unit. A factor of 10 in flux is 2.5 mag.
UNIT_MISMATCH_MAGNITUDE_THRESHOLD = 2.0
NEGLIGIBLE_OFFSET_ERROR = 0.2  # In per-galaxy standard errors. It would widen a PDF by 2%.


@dataclass(frozen=True)
class PhotometricShiftEstimate:
    """The photometric differences between a survey with spatially uniform zero points and the training set.

    Attributes
    ----------
    band_offsets, colour_terms
        From `SymmetricOffsetFit`, in magnitudes, survey minus training. They are 0 and None unless significant.
    chi_squared_per_galaxy
        The sum of their χ² per galaxy.
    covered_fraction
        The fraction of the survey that is inside the training support in magnitude and colour.
    offset_covariance
        The covariance of `band_offsets`, shape (bands, bands), or None if they were not measured.
    relative_offset_error
        The RMS error of the offsets in units of the per-galaxy standard error, or 0 if it is negligible.
    excess_noise
        The survey's noise beyond its stated errors.
    failure_reason
        Why the survey is rejected, or None.
    is_input_error
        Whether that reason, such as swapped bands, is one that no subpopulation could explain.
    """

    band_offsets: Array
    colour_terms: ColourTerms | None
    chi_squared_per_galaxy: float
    covered_fraction: float
    offset_covariance: Array | None = None
    relative_offset_error: float = 0.0
    excess_noise: ExcessNoise = field(default_factory=ExcessNoise)
    failure_reason: str | None = None
    is_input_error: bool = False

    @classmethod
    def from_catalogues(
        cls,
        training: Galaxies,
        survey: Galaxies,
        band_names: Sequence[str],
        options: AdaptationOptions,
        augmented_rows: Galaxies | None = None,
        requires_coverage: bool = True,
    ) -> "PhotometricShiftEstimate":
        """Estimate the photometric differences between two catalogues.

        Parameters
        ----------
        training, survey
            The catalogues, in random row order and with spatially uniform zero points.
        band_names
            The name of each band, for `failure_reason`.
        options
            Supplies the random streams. Colour terms are fitted only if `options.zero_points` is "auto".
        augmented_rows
            Rows that augmentation added to the training set. They can prevent a rejection, but are not coverage.
        requires_coverage
            Whether a `covered_fraction` below `MIN_SURVEY_COVERED_FRACTION` is a reason for rejection.
        """
        reference_band_index = find_selection_band(training)

        def evaluate_fit(fit: SymmetricOffsetFit | None) -> PhotometricShiftEstimate:
            offset_chi_squared = fit.chi_squared_per_galaxy if fit else 0.0
            offsets = fit.posterior_band_offsets if fit else np.zeros(len(band_names))
            colour_terms, term_chi_squared = (fit.colour_terms, fit.colour_term_chi_squared) if fit else (None, 0.0)
            corrected_survey = ZeroPoints.from_uniform_offsets(offsets, colour_terms).correct_photometry(survey)
            support_mask = _compute_support_mask(training, corrected_survey, reference_band_index, options)
            estimate = cls(offsets, colour_terms, offset_chi_squared + term_chi_squared, float(support_mask.mean()))
            return (
                estimate._with_goodness_of_fit(fit, corrected_survey, support_mask, band_names, options)
                if fit
                else estimate
            )

        if failure_reason := find_overstated_errors(training, survey):
            return cls(np.zeros(len(band_names)), None, 0.0, 0.0, failure_reason=failure_reason, is_input_error=True)
        training_group, fit = _fit_best_selection_group(training, survey, reference_band_index, options)
        estimate, excess_noise = evaluate_fit(fit), ExcessNoise()
        # Rejection is decided without colour terms, and also without colour cuts: either could conceal an input error.
        failure_reason = estimate.failure_reason
        if not estimate.is_input_error and (fit is None or fit.forward_fit.common_selection.excluded_fraction):
            uncut_fit = SymmetricOffsetFit.fit(
                training_group,
                survey,
                reference_band_index,
                excess_noise,
                options.create_rng(RandomStream.OFFSET_FIT),
                detect_cuts=False,
            )
            uncut_estimate = evaluate_fit(uncut_fit) if uncut_fit else estimate
            if uncut_estimate.is_input_error:
                return uncut_estimate
            failure_reason = failure_reason or uncut_estimate.failure_reason
        # A population that the spectra lack also looks like noise, so low coverage is the more probable cause.
        is_uncovered = requires_coverage and estimate.covered_fraction < MIN_SURVEY_COVERED_FRACTION
        if is_uncovered and len(survey) >= WELL_CONSTRAINED_ROW_COUNT and not estimate.is_input_error:
            corrected_survey = ZeroPoints.from_uniform_offsets(estimate.band_offsets).correct_photometry(survey)
            failure_reason = (
                _find_coverage_failure(
                    training, augmented_rows, corrected_survey, estimate.covered_fraction, band_names, options
                )
                or failure_reason
            )
        if failure_reason is not None:
            return replace(estimate, failure_reason=failure_reason)
        if estimate.excess_noise.error_factor > REFIT_ERROR_FACTOR_THRESHOLD:
            excess_noise = estimate.excess_noise
            fit = SymmetricOffsetFit.fit(
                training_group, survey, reference_band_index, excess_noise, options.create_rng(RandomStream.OFFSET_FIT)
            )
        if fit is not None and options.zero_points == "auto":
            fit = fit.refit_with_colour_terms(
                training_group, survey, reference_band_index, excess_noise, options.create_rng(RandomStream.OFFSET_FIT)
            )
        if excess_noise != ExcessNoise():
            return replace(evaluate_fit(fit), excess_noise=excess_noise, failure_reason=None)
        return replace(evaluate_fit(fit), failure_reason=None) if fit and fit.colour_terms else estimate

    def _with_goodness_of_fit(
        self,
        fit: SymmetricOffsetFit,
        corrected_survey: Galaxies,
        support_mask: Array,
        band_names: Sequence[str],
        options: AdaptationOptions,
    ) -> "PhotometricShiftEstimate":
        """Return a copy with the offsets' covariance, and with the excess noise or a failure reason, if any."""
        selection, estimate = fit.forward_fit.common_selection, self._with_covariance(fit, fit.posterior.covariance)
        if len(selection.select_indices(corrected_survey)) < 2:
            reason = "no zero points make its colours match the training set's. Check for swapped bands, and its unit"
            return replace(estimate, failure_reason=reason, is_input_error=True)
        overall_goodness = GoodnessOfFit(
            fit.forward_fit, corrected_survey, options.create_rng(RandomStream.GOODNESS_OF_FIT)
        )
        if not overall_goodness.is_significant:
            return estimate
        if swapped_bands := overall_goodness.find_swapped_bands():
            first, second = (band_names[band] for band in swapped_bands)
            return replace(
                estimate,
                failure_reason=f"its bands {first} and {second} seem to be swapped. Check bands and band_columns",
                is_input_error=True,
            )
        # Outside the training support, a large distance from the locus is not evidence of noise.
        covered_survey = corrected_survey[np.flatnonzero(support_mask)]
        if len(selection.select_indices(covered_survey)) < MIN_OFFSET_FIT_ROWS * 2:
            return estimate

        goodness = GoodnessOfFit(fit.forward_fit, covered_survey, options.create_rng(RandomStream.GOODNESS_OF_FIT))
        floor_model, factor_model = goodness.fit_noise_candidates(goodness.excess_log_distance)
        limit = MAX_EXCESS_NOISE if has_valid_error(covered_survey).any() else MAX_EXCESS_NOISE_WITHOUT_ERRORS
        if floor_model.magnitude_floor > limit.magnitude_floor and factor_model.error_factor > limit.error_factor:
            return replace(
                estimate,
                excess_noise=goodness.select_best_candidate((floor_model, factor_model)),
                failure_reason=(
                    f"its colour scatter implies {floor_model.magnitude_floor:.2f} mag of noise beyond its stated "
                    f"errors (limit {limit.magnitude_floor:g}), or errors that are {factor_model.error_factor:.1f} "
                    f"times too small (limit {limit.error_factor:g}). Check err_bands, and that each column has the "
                    "same band and magnitude type as in the training set"
                ),
            )
        # Excess noise in the survey also makes the reverse excess negative. If that is consistent with zero, the survey
        # only has a broader population.
        if (
            fit.reverse_excess_log_distance is not None
            and abs(fit.reverse_excess_log_distance) < EXCESS_LOG_DISTANCE_TOLERANCE
        ):
            return estimate
        # An excess in both directions indicates different filters, or sample variance of the fields. Half of it is
        # attributed to each catalogue, and it increases the covariance of the offsets.
        mutual_excess = float(np.clip(fit.reverse_excess_log_distance or 0, 0, max(goodness.excess_log_distance, 0)))
        covariance = fit.posterior.covariance + LOCUS_MISMATCH_VARIANCE_FRACTION * mutual_excess * np.linalg.inv(
            fit.forward_fit.fisher_information
        )
        excess_noise = goodness.select_best_candidate(
            goodness.fit_noise_candidates(goodness.excess_log_distance - mutual_excess / 2)
        )
        return replace(self._with_covariance(fit, covariance), excess_noise=excess_noise)

    def _with_covariance(self, fit: SymmetricOffsetFit, colour_covariance: Array) -> "PhotometricShiftEstimate":
        """Return a copy with `offset_covariance` and `relative_offset_error` derived from `colour_covariance`."""
        relative_error = float(
            np.sqrt(np.trace(colour_covariance @ fit.forward_fit.fisher_information) / len(colour_covariance))
        )
        band_covariance = fit.forward_fit.common_selection.to_band_covariance(colour_covariance)
        return replace(
            self,
            offset_covariance=band_covariance,
            relative_offset_error=relative_error
            * bool(self.chi_squared_per_galaxy or relative_error > NEGLIGIBLE_OFFSET_ERROR),
        )


def _fit_best_selection_group(
    training: Galaxies, survey: Galaxies, reference_band_index: int, options: AdaptationOptions
) -> tuple[Galaxies, SymmetricOffsetFit | None]:
    """Fit the offsets against each selection group of `training`, and return the most precise group and its fit.

    Pooling different selections creates discontinuities in the density along the locus, which would bias the offsets.
    """
    labels = training.selection_labels
    groups = [training] if labels is None else [training[labels == label] for label in np.unique(labels)]
    group_fits = [
        (
            group,
            SymmetricOffsetFit.fit(
                group, survey, reference_band_index, ExcessNoise(), options.create_rng(RandomStream.OFFSET_FIT)
            ),
        )
        for group in groups
    ]
    # Prefer the largest number of colours, and then the smallest total variance.
    return min(
        group_fits, key=lambda pair: (-len(pair[1].colour_offsets), np.trace(pair[1].covariance)) if pair[1] else (0, 0)
    )


def _compute_support_mask(
    training: Galaxies, survey: Galaxies, band_index: int, options: AdaptationOptions, augmented: Galaxies | None = None
) -> Array:
    """Return `KnnDensityRatio.compute_support_mask` for the degraded `training` and any `augmented` rows."""
    rng = options.create_rng(RandomStream.COMPARISON_NOISE)
    rows = SurveyNoiseModel.fit(survey, training, band_index).degrade_photometry(training, rng)
    if augmented:
        order = options.create_rng(RandomStream.COVERAGE_SHUFFLE).permutation(len(rows) + len(augmented))
        rows = Galaxies.concatenate_photometry([rows, augmented])[order]
    return KnnDensityRatio.from_catalogues(rows, survey, band_index).compute_support_mask()


def _find_coverage_failure(
    training: Galaxies,
    augmented: Galaxies | None,
    survey: Galaxies,
    covered_fraction: float,
    band_names: Sequence[str],
    options: AdaptationOptions,
) -> str | None:
    """Return the failure reason for a low `covered_fraction`, or None if the `augmented` rows supply the coverage."""
    band_index = find_selection_band(training)
    can_augment = covered_fraction >= MIN_OBSERVED_COVERED_FRACTION
    if can_augment and augmented:
        can_augment = False
        if (
            _compute_support_mask(training, survey, band_index, options, augmented).mean()
            >= MIN_SURVEY_COVERED_FRACTION
        ):
            return None
    training_median_flux, survey_median_flux = (
        np.median(galaxies.flux[galaxies.flux[:, band_index] > 0, band_index].tolist() or np.nan)
        for galaxies in (training, survey)
    )
    magnitude_difference = POGSON_FACTOR * np.log(training_median_flux / survey_median_flux)
    reason = (
        f"the training set covers only {covered_fraction:.0%} of its galaxies in magnitude and colour "
        f"(minimum {MIN_SURVEY_COVERED_FRACTION:.0%})"
    )
    if abs(magnitude_difference) > 0.5:
        reason += (
            f", and its median is {abs(magnitude_difference):.1f} mag "
            f"{'fainter' if magnitude_difference > 0 else 'brighter'} in {band_names[band_index]}"
        )
    hint = "its unit" if abs(magnitude_difference) > UNIT_MISMATCH_MAGNITUDE_THRESHOLD else "that no bands are swapped"
    remedy = "restrict it to the magnitudes and colours of the spectra, or add spectra"
    if can_augment and magnitude_difference > 0:
        remedy = f"train with it as survey and with augment unset, {remedy}"
    return f"{reason}. Check {hint}. Otherwise {remedy}"
