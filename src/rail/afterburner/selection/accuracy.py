"""The expected accuracy above each confidence threshold, under covariate shift between training set and survey.

Held-out training galaxies calibrate the outlier rate and the squared errors against the risk, 1 − confidence. They are
importance-weighted to the survey's counts in colour-magnitude cells, and the calibration is applied to the survey's
confidences. docs/methods.md derives the accuracy limit, with the symbols that are used here.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.flags import UNUSABLE_FLAGS, Flag
from rail.afterburner.kernels.search import count_values_below
from rail.afterburner.photometry.bands import Bands
from rail.afterburner.photometry.features import (
    LinearFeatures,
    build_reference_magnitude_feature,
    fit_principal_colours,
)
from rail.afterburner.selection.cuts import ConfidenceCut, CutOptions, get_sample_weights
from rail.afterburner.selection.redshift_edge import RedshiftEdge
from rail.afterburner.utils.arrays import Array, TableScan, check_model_consistency
from rail.afterburner.utils.metrics import OUTLIER_THRESHOLD, compute_scaled_error, is_outlier
from rail.afterburner.utils.options import option

EXCLUDED_FLAGS = UNUSABLE_FLAGS | Flag.FAR_FROM_TRAINING | Flag.UNADAPTED | Flag.UNREPRESENTED
CONFIDENCE_THRESHOLDS = np.concatenate([[0], 1 / (1 + np.exp(-np.arange(-4, 14, 0.02)))])
MIDPOINT_RISKS = 1 - (CONFIDENCE_THRESHOLDS + np.append(CONFIDENCE_THRESHOLDS[1:], 1)) / 2
CELL_MAGNITUDE_QUANTILES = (0.05, 0.2, 0.4, 0.6, 0.8, 0.9, 0.95, 0.98, 0.993)
CELL_COLOUR_QUANTILES = (1 / 3, 2 / 3)
PHOTOMETRIC_CELL_COUNT = (len(CELL_MAGNITUDE_QUANTILES) + 1) * (len(CELL_COLOUR_QUANTILES) + 1)
MIN_HELD_OUT_ABOVE_THRESHOLD = 20
UPPER_LIMIT_CONFIDENCE_LEVEL = 0.95  # One-sided. This upper limit must meet the accuracy limit.
# The prior's relative scatter of the loss per unit of risk at one threshold, about that of all confident galaxies.
LOSS_RATIO_PRIOR_SCATTER = 0.25
NEAR_OUTLIER_BOUNDARY = 0.1  # A galaxy with at least this |e| could be an outlier in another catalogue.
# A smaller catalogue reveals an offset only to within the error of one galaxy over the square root of its size.
FULLY_CHECKED_ROW_COUNT = 400
RULE_OF_THREE = 3.0  # With no outlier among n galaxies, the 95% upper limit on the rate is 3 / n.


@dataclass(frozen=True, kw_only=True)
class AccuracyOptions(CutOptions):
    """Options that set the `selected` column, including by accuracy limits."""

    max_outlier_rate: float | None = option(
        None, "Select the largest sample in which at most this fraction has |e| > 0.15.", within=(0, 1)
    )
    max_sigma: float | None = option(None, "Select the largest sample whose e has at most this σ.", within=(0, 10))

    @property
    def accuracy_limits(self) -> dict[str, float]:
        """The limits that are set, by metric name: `outlier_rate` or `sigma`."""
        limits = {"outlier_rate": self.max_outlier_rate, "sigma": self.max_sigma}
        return {name: limit for name, limit in limits.items() if limit is not None}


@dataclass(frozen=True)
class ColourMagnitudeCells:
    """Cells in reference magnitude and first principal colour, finest at the faint end, where spectra are sparse.

    Attributes
    ----------
    axis_features
        The map from magnitudes to the two axes: the first feature is the magnitude, and the last the colour.
    magnitude_edges, colour_edges
        The interior cell edges along each axis.
    """

    axis_features: LinearFeatures
    magnitude_edges: Array
    colour_edges: Array

    @classmethod
    def fit(cls, bands: Bands, magnitudes: Array) -> Self:
        """Fit the cell edges to the quantiles of a training set.

        Parameters
        ----------
        bands
            The photometric bands, which define the reference band.
        magnitudes
            The training magnitudes, as (galaxies, bands).
        """
        axes = build_reference_magnitude_feature(bands) + fit_principal_colours(magnitudes)
        values = axes(magnitudes)
        return cls(
            axes, np.quantile(values[:, 0], CELL_MAGNITUDE_QUANTILES), np.quantile(values[:, -1], CELL_COLOUR_QUANTILES)
        )

    def __call__(self, magnitudes: Array) -> Array:
        """Return each galaxy's cell index, as (galaxies,).

        Parameters
        ----------
        magnitudes
            The magnitudes, as (galaxies, bands).
        """
        values = self.axis_features(magnitudes)
        magnitude_indices = count_values_below(self.magnitude_edges, values[:, 0])
        colour_indices = count_values_below(self.colour_edges, values[:, -1])
        return (magnitude_indices * (len(CELL_COLOUR_QUANTILES) + 1) + colour_indices).astype(np.uint8)


@dataclass(frozen=True)
class AccuracyByThreshold:
    """The sample size and accuracy above each of the `CONFIDENCE_THRESHOLDS`.

    Attributes
    ----------
    selected_counts
        The number of selected galaxies, as (thresholds,).
    expected_scores, upper_limits
        By metric name, the expected value and its upper confidence limit, as (thresholds,).
    redshift_edge
        The upper end of the spectra's redshifts.
    """

    selected_counts: Array
    expected_scores: dict[str, Array]
    upper_limits: dict[str, Array]
    redshift_edge: RedshiftEdge

    def get_expected_scores(self, threshold: float) -> dict[str, float]:
        """Return the expected value of each metric above `threshold`.

        Parameters
        ----------
        threshold
            A confidence, which is rounded down to one of the `CONFIDENCE_THRESHOLDS`.
        """
        index = np.searchsorted(CONFIDENCE_THRESHOLDS, threshold, side="right") - 1
        return {name: float(values[index]) for name, values in self.expected_scores.items()}

    def find_loosest_cut(self, limits: dict[str, float], explanation: str = "") -> ConfidenceCut:
        """Return the cut with the lowest threshold that meets all `limits`, or raise `InputError` if there is none.

        Parameters
        ----------
        limits
            The maximum of each metric, by name. It is compared with the metric's upper confidence limit.
        explanation
            Text to append to the error message.
        """
        if self.selected_counts[0] == 0:
            return ConfidenceCut(1.0, tie_weight=0, excluded_flags=EXCLUDED_FLAGS)
        meets_limits = np.logical_and.reduce([self.upper_limits[name] <= limit for name, limit in limits.items()])
        if meets_limits.any():
            return ConfidenceCut(float(CONFIDENCE_THRESHOLDS[meets_limits.argmax()]), excluded_flags=EXCLUDED_FLAGS)
        max_limit_ratios = np.max(
            [self.upper_limits[name] / max(limit, 1e-12) for name, limit in limits.items()], axis=0
        )
        if np.isnan(max_limit_ratios).all():
            raise InputError(
                f"No accuracy limit can be met: fewer than {MIN_HELD_OUT_ABOVE_THRESHOLD} held-out training galaxies "
                "resemble this catalogue. Add spectra, or use min_confidence or keep_fraction."
            )
        if edge_description := self.redshift_edge.describe_edge():
            explanation += f" Galaxies at higher redshift cannot be ruled out, because {edge_description}."
        best_index = np.nanargmin(max_limit_ratios)
        requested_limits = " and ".join(f"max_{name} {limit:g}" for name, limit in limits.items())
        attainable_limits = " and ".join(
            f"max_{name} {self.upper_limits[name][best_index] * 1.005:.3g}" for name in limits
        )
        raise InputError(
            f"No threshold meets the accuracy limit {requested_limits} with this training set. "
            f"The best is {attainable_limits}, "
            f"which keeps {self.selected_counts[best_index]:,} galaxies.{explanation}"
        )


@dataclass(frozen=True)
class SystematicMargin:
    """The systematic error that an accuracy limit includes if the survey's photometry differs from the training set's.

    Attributes
    ----------
    relative_rate_error
        The relative error that the adaptation may leave in any rate.
    min_outliers_per_risk
        The floor on the upper limit of the number of outliers per unit of 1 − confidence.
    has_unrepresented_population
        Whether the confidences already allow for objects that the spectra lack, including those at higher redshift.
    has_second_calibration
        Whether part of the survey has other zero points, with which galaxies at higher redshift can be confused.
    """

    relative_rate_error: float = 0.0
    min_outliers_per_risk: float = 0.0
    has_unrepresented_population: bool = False
    has_second_calibration: bool = False


NO_SYSTEMATIC_MARGIN = SystematicMargin()


@dataclass(frozen=True)
class HeldOutScores:
    """Out-of-sample predictions for the training galaxies, each from the ensemble members that did not train on it.

    Attributes
    ----------
    confidence, zphot, redshift
        The predicted confidence, the photometric redshift and the true redshift, as (rows,).
    cell_indices
        Each row's index in the `ColourMagnitudeCells`, as (rows,).
    weights
        The rows' weights before they are rescaled to a catalogue's cell counts, as (rows,).
    """

    confidence: Array
    zphot: Array
    redshift: Array
    cell_indices: Array
    weights: Array

    def __post_init__(self) -> None:
        arrays = (self.confidence, self.zphot, self.redshift, self.cell_indices, self.weights)
        check_model_consistency(
            len({array.shape for array in arrays}) == 1 and self.cell_indices.max() < PHOTOMETRIC_CELL_COUNT,
            "held-out scores",
        )

    def estimate_accuracy(
        self, scan: TableScan, margin: SystematicMargin = NO_SYSTEMATIC_MARGIN
    ) -> AccuracyByThreshold:
        """Estimate the accuracy of a catalogue above each threshold.

        Parameters
        ----------
        scan
            Yields chunks of the catalogue's `confidence`, `cell`, `flags` and optional `sample_weight`.
        margin
            The systematic error to include in the upper limits.
        """
        counts = np.zeros(len(CONFIDENCE_THRESHOLDS) * PHOTOMETRIC_CELL_COUNT, np.int64)
        weight_sums = np.zeros(len(counts))
        for scores in scan():
            is_eligible = ~EXCLUDED_FLAGS.is_set(scores["flags"])
            flat_indices = (
                _find_threshold_index(scores["confidence"][is_eligible]) * PHOTOMETRIC_CELL_COUNT
                + scores["cell"][is_eligible]
            )
            counts += np.bincount(flat_indices, minlength=len(counts))
            weight_sums += np.bincount(flat_indices, get_sample_weights(scores)[is_eligible], len(counts))
        survey_weights = weight_sums.reshape(-1, PHOTOMETRIC_CELL_COUNT)
        # A pseudo-count of 1 in each cell bounds the importance weights of nearly empty cells.
        weights = (
            self.weights
            * (survey_weights.sum(axis=0) / (np.bincount(self.cell_indices, self.weights, PHOTOMETRIC_CELL_COUNT) + 1))[
                self.cell_indices
            ]
        )

        error, threshold_weights = (
            compute_scaled_error(self.zphot.astype(float), self.redshift),
            survey_weights.sum(axis=1),
        )
        outlier_mask = is_outlier(error)
        unchecked_variance = max(1 / max(int(counts.sum()), 1) - 1 / FULLY_CHECKED_ROW_COUNT, 0)
        margin = replace(margin, relative_rate_error=math.sqrt(margin.relative_rate_error**2 + unchecked_variance))
        with np.errstate(all="ignore"):
            survey_risk = _compute_suffix_sums(threshold_weights * MIDPOINT_RISKS) / _compute_suffix_sums(
                threshold_weights
            )
            survey_risk[self._sum_above_thresholds(weights > 0) < MIN_HELD_OUT_ABOVE_THRESHOLD] = np.nan
            rates = survey_risk * self._estimate_loss_per_risk(outlier_mask.astype(float), 1.0, weights, margin)
            effective_sample_sizes = self._sum_above_thresholds(weights) ** 2 / self._sum_above_thresholds(weights**2)
            rates[1] = np.maximum(rates[1], RULE_OF_THREE / effective_sample_sizes)
            # Galaxies beyond an abrupt redshift edge are outliers that no held-out galaxy can reveal.
            edge = RedshiftEdge.from_redshifts(self.redshift, 0 if margin.has_second_calibration else int(counts.sum()))
            is_near_edge, undetected_rates = self.redshift > edge.window_start, np.zeros(rates.shape)
            if edge.undetected_fraction and not margin.has_unrepresented_population:
                near_edge_fractions = self._sum_above_thresholds(is_near_edge) / self._sum_above_thresholds(
                    weights >= 0
                )
                undetected_rates[1] = edge.undetected_fraction * near_edge_fractions / is_near_edge.mean()
            rates += undetected_rates
            inlier_variance = self._sum_above_thresholds(
                weights * error**2 * ~outlier_mask
            ) / self._sum_above_thresholds(weights)
            sigmas = np.sqrt(
                inlier_variance
                + undetected_rates * (2 * OUTLIER_THRESHOLD) ** 2
                + survey_risk
                * self._estimate_loss_per_risk(error**2 * outlier_mask, OUTLIER_THRESHOLD**2, weights, margin)
            )
        expected, upper_limits = (
            {"outlier_rate": rate, "sigma": sigma} for rate, sigma in zip(rates, sigmas, strict=True)
        )
        return AccuracyByThreshold(
            _compute_suffix_sums(counts.reshape(-1, PHOTOMETRIC_CELL_COUNT).sum(axis=1)), expected, upper_limits, edge
        )

    def compute_near_outlier_ratio(self, boundary: float) -> float:
        """Compute the ratio of the counts with |e| ≥ `NEAR_OUTLIER_BOUNDARY` and |e| ≥ `boundary`, each plus 1.

        Parameters
        ----------
        boundary
            The scaled error |e| that defines the confidence.
        """
        error = np.abs(compute_scaled_error(self.zphot.astype(float), self.redshift))
        return (np.count_nonzero(error >= NEAR_OUTLIER_BOUNDARY) + 1) / (np.count_nonzero(error >= boundary) + 1)

    def _sum_above_thresholds(self, values: Array) -> Array:
        """Sum `values` over the galaxies above each threshold."""
        return _compute_suffix_sums(
            np.bincount(_find_threshold_index(self.confidence), values, len(CONFIDENCE_THRESHOLDS))
        )

    def _estimate_loss_per_risk(self, loss: Array, min_loss: float, weights: Array, margin: SystematicMargin) -> Array:
        """Estimate the outliers' `loss` per unit of 1 − confidence above each threshold, as (estimate, upper limit).

        A weighted sum of rare losses approximately follows a scaled Poisson distribution (Bohm & Zech 2014), so the
        ratio has a gamma posterior. `min_loss` is the minimum loss of an outlier.
        """
        from scipy.special import gammaincinv

        loss_scale = loss @ loss / loss.sum() if loss.any() else min_loss
        risk = MIDPOINT_RISKS[_find_threshold_index(self.confidence)]
        scale = self._sum_above_thresholds(weights**2 * risk) / self._sum_above_thresholds(weights * risk)
        count = self._sum_above_thresholds(weights * loss / loss_scale) / scale  # N
        exposure = self._sum_above_thresholds(weights * risk) / scale  # E

        # High thresholds leave few outliers, so the prior is the ratio among all confident galaxies.
        pooled_index = _find_threshold_index(np.minimum([0.5], np.median(self.confidence)))[0]
        pooled_ratio = (count[pooled_index] + 1) / exposure[pooled_index]  # ρ₀
        # Confidently wrong redshifts contradict that prior, whose scatter then grows to the significant excess.
        excess = ((count - 2 * np.sqrt(count)) / (pooled_ratio * exposure) - 1).clip(min=0)
        prior_shape = np.minimum(1 / (LOSS_RATIO_PRIOR_SCATTER**2 + excess**2), count[pooled_index] + 1)  # a
        ratio = (count + prior_shape) / (exposure + prior_shape / pooled_ratio)

        # The prior is estimated from the same galaxies, so the shape is capped at their total outlier count plus 1.
        shape = 1 / (1 / np.minimum(count + prior_shape, count[0] + 1) + margin.relative_rate_error**2)  # k
        upper_limit = ratio * gammaincinv(shape, UPPER_LIMIT_CONFIDENCE_LEVEL) / shape
        return loss_scale * np.array([ratio, np.maximum(upper_limit, margin.min_outliers_per_risk)])


def _find_threshold_index(confidence: Array) -> Array:
    return count_values_below(CONFIDENCE_THRESHOLDS, confidence, inclusive=True) - 1


def _compute_suffix_sums(values: Array) -> Array:
    return np.cumsum(values[::-1])[::-1]
