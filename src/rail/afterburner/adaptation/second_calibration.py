"""A part of a survey that has other zero points than the rest, and that no position or file identifies.

Its rows cannot be corrected one by one. The training galaxies get the same offsets, with the same probability, so that
the PDFs, the accuracy limits and n(z) are marginalised over which calibration a galaxy has.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit, log_expit, logit

from rail.afterburner.adaptation.colour_mixture import ColourMixture
from rail.afterburner.adaptation.goodness_of_fit import ExcessNoise
from rail.afterburner.adaptation.offset_fit import MIN_OFFSET_FIT_ROWS
from rail.afterburner.adaptation.symmetric_offset_fit import NoiseMatchedPair
from rail.afterburner.adaptation.thresholds import (
    MAX_CALIBRATION_POPULATION_DISTANCE,
    MAX_MAGNITUDE_DEPENDENT_OFFSET,
    MAX_MULTIBAND_OFFSET,
    MIN_SECOND_CALIBRATION_GAIN,
)
from rail.afterburner.adaptation.zero_points import apply_magnitude_offsets
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array

MAX_SECOND_CALIBRATION_ROWS, SECOND_CALIBRATION_TRIAL_ROWS = 2000, 500
MIN_LOCUS_ROWS_PER_BAND = 80  # With fewer spectra, a second copy would only supply detail that the mixture lacks.
INITIAL_BAND_OFFSET, INITIAL_FRACTION = 0.2, 0.25  # Each trial starts with this offset in one band, in magnitudes.
TRIAL_ITERATIONS, SECOND_CALIBRATION_ITERATIONS = 2, 30
MATCHING_BIN_COUNT, MAX_SURVEY_EXCESS_RATIO = 10, 1.25  # The ratio of the survey's to the spectra's magnitude density.
NULL_SCALE_FACTORS = (1.0, 1.25, 1.6, 2.0, 3.0)  # The null hypothesis has one calibration, and any of these scatters.
LOGIT_SLOPE_PRIOR_SIGMA = 3.0  # Per magnitude.


@dataclass(frozen=True)
class SecondCalibration:
    """The offsets of a fraction of a survey's rows. The fraction may depend on magnitude, as saturation does.

    Attributes
    ----------
    offsets
        Those rows' magnitudes minus the other rows', shape (bands,).
    fraction
        The mean fraction of the rows that have the offsets.
    reference_band_index, magnitude_range, logit_range
        The logit of the fraction is linear in this band's magnitude, and constant outside the range.
    """

    offsets: Array
    fraction: float
    reference_band_index: int
    magnitude_range: Array
    logit_range: Array

    @classmethod
    def fit(cls, training: Galaxies, survey: Galaxies, band_index: int, rng: np.random.Generator) -> Self | None:
        """Fit the survey as two displaced copies of the training set's locus.

        Parameters
        ----------
        training, survey
            The catalogues, in random row order and on approximately the same zero points.
        band_index
            The band that measures brightness.
        rng
            Draws the noise and initialises the mixture.

        Returns
        -------
        None unless two copies fit better than one broadened copy, and hold the same galaxy population.
        """
        if training.selection_labels is not None:  # Pooled selections have edges, which a second copy would smooth.
            training = training[training.selection_labels == 0]
        no_offsets = np.zeros(survey.flux.shape[1])
        pair = NoiseMatchedPair.from_catalogues(training, survey, band_index, ExcessNoise(), rng, no_offsets, False)
        if pair is None:
            return None
        selection = pair.selection
        training_points, points = (
            selection.compute_points(selection.select_fit_sample(galaxies)) for galaxies in (pair.training, pair.survey)
        )
        training_points = training_points[: 2 * MAX_SECOND_CALIBRATION_ROWS]
        points = points[_match_magnitudes(points[:, 0], training_points[:, 0], rng)][:MAX_SECOND_CALIBRATION_ROWS]
        if len(training_points) < MIN_LOCUS_ROWS_PER_BAND * points.shape[1] or len(points) < MIN_OFFSET_FIT_ROWS:
            return None
        mixture = ColourMixture.fit(training_points, rng)
        fit = _ShiftedMixtureFit.from_best_trial(mixture, points)
        gains = fit.compute_gains(mixture, points)
        parameter_count = points.shape[1] + 1
        lower_bound = gains.mean() - 2 * gains.std() / np.sqrt(len(gains)) - parameter_count / len(gains)
        offsets = selection.to_band_offsets(fit.offsets[1] - fit.offsets[0])
        # Other kinds of object, such as galaxies at higher redshift, can also resemble a displaced locus.
        if (
            lower_bound < MIN_SECOND_CALIBRATION_GAIN
            or fit.conditional_distance > MAX_CALIBRATION_POPULATION_DISTANCE
            or fit.marginal_distance * np.abs(offsets).max() > MAX_MAGNITUDE_DEPENDENT_OFFSET
            or np.sort(np.abs(offsets))[-2] > MAX_MULTIBAND_OFFSET
        ):
            return None
        sign = 1 if fit.fraction < 0.5 else -1  # The smaller part is the second.
        centred_range = selection.magnitude_range - selection.magnitude_range.mean()
        return cls(
            sign * offsets,
            min(fit.fraction, 1 - fit.fraction),
            int(selection.band_indices[selection.reference_band_index]),
            selection.magnitude_range,
            sign * (fit.logit_coefficients[0] + fit.logit_coefficients[1] * centred_range),
        )

    def add_offsets(self, galaxies: Galaxies, rng: np.random.Generator) -> Galaxies:
        """Return `galaxies` with `offsets` added to the magnitudes of random rows.

        Parameters
        ----------
        galaxies
            Training galaxies.
        rng
            Selects the rows.
        """
        magnitudes = np.nan_to_num(galaxies.magnitudes[:, self.reference_band_index], nan=self.magnitude_range[1])
        is_offset = rng.random(len(galaxies)) < expit(np.interp(magnitudes, self.magnitude_range, self.logit_range))
        return apply_magnitude_offsets(galaxies, -np.outer(is_offset, self.offsets))

    def select_bands(self, band_indices: Array) -> Self:
        """Return this calibration for a subset of the bands.

        Parameters
        ----------
        band_indices
            The bands to keep, in their new order.
        """
        nearest_index = int(np.abs(band_indices - self.reference_band_index).argmin())
        return replace(self, offsets=self.offsets[band_indices], reference_band_index=nearest_index)


@dataclass(frozen=True)
class _ShiftedMixtureFit:
    """A fit of one or two displaced copies of a mixture, with common component weights.

    `offsets` has shape (copies, colours). The logit of the second copy's fraction is the polynomial
    `logit_coefficients` of the centred magnitude. The distances are between the two copies' galaxy populations: at
    fixed magnitude, and overall.
    """

    offsets: Array
    logit_coefficients: Array
    fraction: float
    log_likelihoods: Array
    conditional_distance: float
    marginal_distance: float

    @property
    def mean_offsets(self) -> Array:
        return np.asarray(np.array([1 - self.fraction, self.fraction]) @ self.offsets)

    def compute_gains(self, mixture: ColourMixture, points: Array) -> Array:
        """Compute each fitted row's gain in log-likelihood over the best single copy of any width."""
        null_fits = (
            self.run_em(mixture.inflate_scales(factor), points, self.mean_offsets[None], 4)
            for factor in NULL_SCALE_FACTORS
        )
        return np.asarray(self.log_likelihoods - max((null.log_likelihoods for null in null_fits), key=np.sum))

    @classmethod
    def from_best_trial(cls, mixture: ColourMixture, points: Array) -> Self:
        """Fit two copies, starting from the best of a positive and a negative offset in each band."""
        trial_points = points[:SECOND_CALIBRATION_TRIAL_ROWS]
        main_offsets, _ = mixture.fit_offsets_by_em(trial_points, 0.0, 2 * TRIAL_ITERATIONS)
        band_directions = -np.diff(np.eye(points.shape[1]))
        trials = (
            cls.run_em(mixture, trial_points, main_offsets + np.outer([0, offset], direction), TRIAL_ITERATIONS)
            for direction in band_directions
            for offset in (-INITIAL_BAND_OFFSET, INITIAL_BAND_OFFSET)
        )
        best_trial = max(trials, key=lambda trial: trial.log_likelihoods.sum())
        return cls.run_em(mixture, points, best_trial.offsets, SECOND_CALIBRATION_ITERATIONS)

    @classmethod
    def run_em(cls, mixture: ColourMixture, points: Array, offsets: Array, iterations: int) -> Self:
        """Fit the copies' offsets and fraction, and the component weights, from the initial `offsets`."""
        design_matrix = np.column_stack([np.ones(len(points)), points[:, 0]])
        coefficients = np.array([logit(INITIAL_FRACTION), 0.0])
        for _ in range(iterations + 1):
            responsibilities, robust_weights, log_joint = map(
                np.array, zip(*(mixture.run_e_step(points - np.append(0, offset)) for offset in offsets), strict=True)
            )
            if len(offsets) == 2:
                log_joint += log_expit(np.outer([-1, 1], design_matrix @ coefficients))
            log_likelihoods = np.logaddexp.reduce(log_joint)
            memberships = np.exp(log_joint - log_likelihoods)[..., None]
            responsibilities *= memberships
            offsets = np.array([mixture.solve_offsets(points, weights) for weights in memberships * robust_weights])
            mixture = mixture.with_counts(responsibilities.sum(axis=(0, 1)))
            coefficients = _update_logistic_regression(design_matrix, memberships[-1, :, 0], coefficients)
        counts, fraction = responsibilities[-1].sum(axis=0), float(memberships[-1].mean())
        distances = [
            _compute_count_distance(counts, row_fractions @ responsibilities.sum(axis=0), len(points))
            for row_fractions in (expit(design_matrix @ coefficients), np.full(len(points), fraction))
        ]
        return cls(offsets, coefficients, fraction, log_likelihoods.astype(float), *distances)


def _match_magnitudes(magnitudes: Array, training_magnitudes: Array, rng: np.random.Generator) -> Array:
    """Return a mask that thins the survey where spectra are scarce, and the locus is therefore an extrapolation."""
    edges = np.quantile(magnitudes, np.arange(1, MATCHING_BIN_COUNT) / MATCHING_BIN_COUNT)
    training_counts = np.bincount(np.searchsorted(edges, training_magnitudes), minlength=MATCHING_BIN_COUNT)
    keep_probabilities = MAX_SURVEY_EXCESS_RATIO * training_counts / training_counts.mean()
    return np.asarray(rng.random(len(magnitudes)) < keep_probabilities[np.searchsorted(edges, magnitudes)])


def _compute_count_distance(counts: Array, expected_counts: Array, row_count: int) -> float:
    """Compute the total variation distance of a part's component counts from those expected, less sampling noise."""
    excess_counts = np.abs(counts - expected_counts) - np.sqrt(expected_counts / 2)
    return float(excess_counts.sum() / 2 / (min(counts.sum(), row_count - counts.sum()) + 1))


def _update_logistic_regression(design_matrix: Array, targets: Array, coefficients: Array) -> Array:
    """Take one Newton step, of at most 1 per coefficient, under a zero-mean Gaussian prior."""
    probabilities, prior_precision = expit(design_matrix @ coefficients), LOGIT_SLOPE_PRIOR_SIGMA**-2
    gradient = (targets - probabilities) @ design_matrix - prior_precision * coefficients
    hessian = (design_matrix.T * probabilities * (1 - probabilities)) @ design_matrix + prior_precision * np.eye(2)
    step = np.linalg.solve(hessian, gradient)
    return np.asarray(coefficients + step / max(np.abs(step).max(), 1))
