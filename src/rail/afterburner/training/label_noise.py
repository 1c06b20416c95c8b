"""The scatter of the labels and the fraction that is wrong, measured against out-of-sample photometric redshifts.

ζ is ln(1 + z). docs/methods.md has the model and its priors.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.photometry.features import fit_principal_colours
from rail.afterburner.training.label_pairs import LabelPairs
from rail.afterburner.training.labels import TrainingLabels
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.metrics import NMAD_FACTOR

NEIGHBOUR_COUNT, MAX_NEIGHBOUR_ROWS, MAX_SCREENED_ROWS = 16, 30_000, 10_000
# A galaxy's redshift is unambiguous if its spread is small. For neighbours, that is a quantile of their distances.
SPREAD_QUANTILE, MAX_UNAMBIGUOUS_SPREAD, MAX_UNAMBIGUOUS_FRACTION = 0.85, 0.06, 0.5
WRONG_LABEL_DISTANCE = 0.18  # In ζ, besides three of the label's errors.
# The outlier rate that secure spectra show even for unambiguous galaxies. Blends cause it, so it is not removed.
INTRINSIC_OUTLIER_RATE, MAX_SECURE_OUTLIER_RATE = 0.003, 0.015
SECURE_TEST_SIGMAS = 2.0
MANY_BAND_PRIOR_OUTLIER_RATE, MANY_BAND_PRIOR_COUNT = 0.04, 40.0
MAX_WRONG_FRACTION = 0.3
ERROR_SCALE_PRIOR_COUNT = 20.0  # The number of pairs that has the weight of the stated errors.
MAX_ERROR_TO_SCATTER_RATIO = 0.85  # Part of the labels' scatter at fixed photometry is always real.
WRONG_UNIT_ERROR_TO_SCATTER_RATIO, WRONG_UNIT_MEDIAN_ERROR = 10.0, 0.3


@dataclass(frozen=True)
class WrongLabelRate:
    """The fraction of one kind of label that is unrelated to the galaxy's photometry.

    Attributes
    ----------
    total, error
        That fraction, and its standard error.
    removed
        The part of `total` that is attributed to the labels. The rest counts as real outliers.
    """

    total: float
    error: float
    removed: float

    @property
    def is_excessive(self) -> bool:
        """Whether the rate is significantly above that of a secure spectroscopic sample."""
        return self.total - SECURE_TEST_SIGMAS * self.error > MAX_SECURE_OUTLIER_RATE


@dataclass(frozen=True)
class LabelNoise:
    """The wrong fraction of the `spectra` and of the `many_band` labels, and the factor of the stated errors."""

    spectra: WrongLabelRate
    many_band: WrongLabelRate
    error_scale: float

    @classmethod
    def fit(cls, labels: TrainingLabels, medians: Array, spreads: Array, pairs: LabelPairs) -> Self:
        """Measure the labels, or raise `InputError` if their errors cannot be in units of z.

        Parameters
        ----------
        labels
            The stated labels of distinct observed galaxies, in random order.
        medians, spreads
            The centre and the width of each galaxy's distribution of ζ, predicted without its own label.
        pairs
            The galaxies that have both kinds of label.
        """
        zeta = np.log1p(labels.redshift)
        distances, is_many_band = np.abs(zeta - medians), labels.is_many_band
        errors = labels.errors / (1 + labels.redshift)
        error_scale = _fit_error_scale(distances[is_many_band], errors[is_many_band], pairs)
        thresholds = WRONG_LABEL_DISTANCE + 3 * error_scale * errors
        draws = np.sort(build_wrong_label_sample(zeta))
        near_counts = np.searchsorted(draws, medians + thresholds) - np.searchsorted(draws, medians - thresholds)

        def count_outliers(is_kind: Array) -> tuple[float, float]:
            """Return the number of outliers, and the number that there would be if every label were wrong."""
            rows = np.flatnonzero(is_kind)
            rows = rows[np.argsort(spreads[rows])[: int(MAX_UNAMBIGUOUS_FRACTION * len(rows))]]
            rows = rows[spreads[rows] < MAX_UNAMBIGUOUS_SPREAD]
            return float(np.sum(distances[rows] > thresholds[rows])), float(np.sum(1 - near_counts[rows] / len(draws)))

        outlier_count, exposure = count_outliers(is_many_band)
        outlier_count += np.sum(np.abs(pairs.differences) > WRONG_LABEL_DISTANCE + 3 * error_scale * pairs.errors)
        exposure += len(pairs.errors) * (1 - near_counts.mean() / len(draws)) + MANY_BAND_PRIOR_COUNT
        many_band = _estimate_rate(outlier_count + MANY_BAND_PRIOR_OUTLIER_RATE * MANY_BAND_PRIOR_COUNT, exposure)
        return cls(_estimate_rate(*count_outliers(~is_many_band)), many_band, error_scale)


def build_wrong_label_sample(zeta: Array) -> Array:
    """Return a sample of the ζ of wrong labels: half are distributed as all labels are, and half uniformly.

    Parameters
    ----------
    zeta
        All labels, in random order.
    """
    sample = zeta[:MAX_SCREENED_ROWS]
    return np.append(sample, np.linspace(0, np.quantile(sample, 0.999), len(sample)))


def summarize_neighbours(magnitudes: Array, zeta: Array) -> tuple[Array, Array]:
    """Return the median and the spread of the labels of each galaxy's neighbours, for `MAX_SCREENED_ROWS` galaxies.

    Parameters
    ----------
    magnitudes, zeta
        The complete photometry and the labels of distinct galaxies, in random order.
    """
    from scipy.spatial import KDTree

    magnitudes = magnitudes[:MAX_NEIGHBOUR_ROWS]
    points = np.column_stack([fit_principal_colours(magnitudes)(magnitudes), magnitudes.mean(axis=1)])
    ranks = np.arange(2, min(NEIGHBOUR_COUNT + 1, len(points)) + 1)
    neighbour_zeta = zeta[KDTree(points).query(points[:MAX_SCREENED_ROWS], ranks, eps=0.5)[1]]
    medians = np.median(neighbour_zeta, axis=1)
    return medians, np.quantile(np.abs(neighbour_zeta - medians[:, None]), SPREAD_QUANTILE, axis=1)


def _fit_error_scale(distances: Array, errors: Array, pairs: LabelPairs) -> float:
    """Return the factor of the stated errors that the pairs measure, limited by the scatter about the neighbours."""
    if not len(errors):
        return 1.0
    scatter_to_error_ratio = NMAD_FACTOR * float(np.median(distances / errors))
    is_too_large = scatter_to_error_ratio < 1 / WRONG_UNIT_ERROR_TO_SCATTER_RATIO and len(errors) > NEIGHBOUR_COUNT
    if is_too_large or np.median(errors) > WRONG_UNIT_MEDIAN_ERROR:
        raise InputError(
            f"The median of redshift_err_col is {np.median(errors):.3g} (1 + z), but the labels of similar galaxies "
            f"scatter by only {NMAD_FACTOR * np.median(distances):.2g} (1 + z). Give each label's 1σ error in z, and "
            "not in km/s or per cent."
        )
    scale = 1.0
    if pair_count := len(pairs.errors):
        pulls = (pairs.differences - np.median(pairs.differences)) / pairs.errors
        pulls = pulls[np.abs(pulls) <= 4 * NMAD_FACTOR * np.median(np.abs(pulls))]
        measured_scale = max(float(np.sqrt(np.mean(pulls**2))), 0.01)
        scale = measured_scale ** (pair_count / (pair_count + ERROR_SCALE_PRIOR_COUNT))
    return max(min(scale, MAX_ERROR_TO_SCATTER_RATIO * scatter_to_error_ratio), 0.01)


def _estimate_rate(outlier_count: float, exposure: float) -> WrongLabelRate:
    """Return a Poisson rate. One standard error of it, and the intrinsic rate, are left as real outliers."""
    total, error = (
        min(outlier_count / max(exposure, 1), MAX_WRONG_FRACTION),
        (outlier_count + 1) ** 0.5 / max(exposure, 1),
    )
    return WrongLabelRate(total, error, max(total - error - INTRINSIC_OUTLIER_RATE, 0.0))
