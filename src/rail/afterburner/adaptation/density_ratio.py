"""Importance weights for covariate shift, and the fraction of a survey that is outside the training support."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.adaptation.colour_mixture import to_magnitude_colour_points
from rail.afterburner.adaptation.offset_fit import estimate_faint_flux_errors
from rail.afterburner.photometry.features import compute_median_magnitudes, impute_median_colours
from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies
from rail.afterburner.utils.arrays import Array, iterate_slices
from rail.afterburner.utils.threads import map_in_threads

MAX_DENSITY_RATIO_ROWS = 10_000  # Per catalogue, in the neighbour search.
DENSITY_RATIO_NEIGHBOUR_COUNT = 60
MAX_SUPPORT_TEST_ROWS = 4000
MAX_PRINCIPAL_COLOURS = 5  # In more dimensions, the neighbour search is slow and the neighbours are not local.
MAGNITUDE_AXIS_WEIGHT = 2.0  # Relative to a standardised colour, because samples have sharp magnitude limits.
DENSITY_RATIO_MAGNITUDE_BIN_COUNT = 12
SUPPORT_DISTANCE_QUANTILE = 0.9


@dataclass(frozen=True)
class KnnDensityRatio:
    """A k-nearest-neighbour estimator of the ratio of a survey's density to a training set's.

    Attributes
    ----------
    training_points, survey_points
        A scaled magnitude followed by the principal components of the scaled colours, as (rows, dimensions). The rows
        are in random order.
    """

    training_points: Array
    survey_points: Array

    @classmethod
    def from_catalogues(cls, training: Galaxies, survey: Galaxies, reference_band_index: int) -> Self:
        """Project both catalogues into magnitude-colour space, in the bands observed for most galaxies of each.

        Parameters
        ----------
        training, survey
            The catalogues, with rows in random order. Only the first `MAX_DENSITY_RATIO_ROWS` of `survey` are used.
        reference_band_index
            The band of the magnitude axis. If it is excluded, the nearest included band is used.
        """
        survey = survey[:MAX_DENSITY_RATIO_ROWS]
        observed_fractions = np.minimum(*(np.isfinite(catalogue.flux).mean(axis=0) for catalogue in (training, survey)))
        band_indices = np.flatnonzero(observed_fractions >= min(0.5, observed_fractions.max()))
        softening = np.maximum(estimate_faint_flux_errors(training), estimate_faint_flux_errors(survey))
        softening = np.where(softening > 0, softening, 0.01 * np.nanmedian(np.abs(training.flux)))[band_indices]
        training_points, survey_points = (
            to_magnitude_colour_points(
                _compute_imputed_magnitudes(catalogue.flux[:, band_indices], softening),
                int(np.abs(band_indices - reference_band_index).argmin()),
            )
            for catalogue in (training, survey)
        )
        scales = (
            np.append(training_points[:, 0].std() / MAGNITUDE_AXIS_WEIGHT, training_points[:, 1:].std(axis=0)) + 0.01
        )
        training_points, survey_points = training_points / scales, survey_points / scales
        principal_axes = np.linalg.svd(
            training_points[:MAX_DENSITY_RATIO_ROWS, 1:] - training_points[:MAX_DENSITY_RATIO_ROWS, 1:].mean(axis=0),
            False,
        )[2][:MAX_PRINCIPAL_COLOURS].T
        return cls(
            *(
                np.column_stack([points[:, 0], points[:, 1:] @ principal_axes])
                for points in (training_points, survey_points)
            )
        )

    def compute_importance_weights(self) -> Array:
        """Estimate the survey-to-training density ratio at each training galaxy, normalised to a mean of 1.

        The ratio is estimated from each galaxy's nearest neighbours in the pooled catalogues (after Lima et al. 2008).
        The counts are noisy, so the ratios are shrunk towards 1 by the fraction of their variance that is noise.
        """
        training_count, survey_count = min(len(self.training_points), MAX_DENSITY_RATIO_ROWS), len(self.survey_points)
        survey_fraction = survey_count / (training_count + survey_count)
        neighbour_count = min(
            round(DENSITY_RATIO_NEIGHBOUR_COUNT / (4 * survey_fraction * (1 - survey_fraction))),
            4 * DENSITY_RATIO_NEIGHBOUR_COUNT,
            (training_count + survey_count) // 4,
        )
        local_fractions = self._count_survey_neighbours(self.training_points, neighbour_count) / neighbour_count
        noise_variance = survey_fraction * (1 - survey_fraction) / neighbour_count
        signal_fraction = max(
            1 - noise_variance / max(float(np.mean((local_fractions - survey_fraction) ** 2)), 1e-12), 0
        )
        survey_probabilities = survey_fraction + signal_fraction * (local_fractions - survey_fraction)
        ratios = (survey_probabilities + 0.5 * survey_fraction / neighbour_count) / (
            1 - survey_probabilities + 1 / neighbour_count
        )
        if signal_fraction > 0.5:
            ratios *= self._compute_magnitude_factors(ratios)
        return np.asarray(ratios / ratios.mean())

    def _compute_magnitude_factors(self, weights: Array) -> Array:
        """Compute per-galaxy factors that match `weights` to the survey's magnitude distribution.

        The neighbour estimate oversmooths that distribution where spectra are sparse.
        """
        edges = np.quantile(
            self.survey_points[:, 0],
            np.arange(1, DENSITY_RATIO_MAGNITUDE_BIN_COUNT) / DENSITY_RATIO_MAGNITUDE_BIN_COUNT,
        )
        bin_indices = np.searchsorted(edges, self.training_points[:, 0])
        is_in_range = self.training_points[:, 0] <= self.survey_points[:, 0].max()
        bin_counts, bin_weights = (
            np.bincount(bin_indices, row_weights * is_in_range, DENSITY_RATIO_MAGNITUDE_BIN_COUNT)
            for row_weights in (1.0, weights)
        )
        target_weight = bin_weights.sum() / DENSITY_RATIO_MAGNITUDE_BIN_COUNT
        # The exponent shrinks the factors of sparse bins towards 1.
        factors = (target_weight / bin_weights.clip(min=1e-12)) ** (bin_counts / (bin_counts + 5))
        return np.where(is_in_range, factors[bin_indices], 1)

    def compute_support_mask(self) -> Array:
        """Return whether each of the survey's first `MAX_SUPPORT_TEST_ROWS` rows is within the training support.

        A galaxy is outside it if all its neighbours are survey galaxies, and its distance to the nearest training
        galaxy exceeds the `SUPPORT_DISTANCE_QUANTILE` of the training set's nearest-neighbour distances. The second
        condition avoids false positives in a survey with a narrow colour range.
        """
        from scipy.spatial import KDTree

        query_points, tree = (
            self.survey_points[:MAX_SUPPORT_TEST_ROWS],
            KDTree(self.training_points[:MAX_DENSITY_RATIO_ROWS]),
        )
        max_distance = np.quantile(
            tree.query(self.training_points[:MAX_SUPPORT_TEST_ROWS], 2)[0][:, 1], SUPPORT_DISTANCE_QUANTILE
        )
        neighbour_count = int(
            np.clip(
                DENSITY_RATIO_NEIGHBOUR_COUNT / 2 * len(self.survey_points) / tree.n,
                3,
                min(4 * DENSITY_RATIO_NEIGHBOUR_COUNT, len(self.survey_points) - 1),
            )
        )
        has_only_survey_neighbours = self._count_survey_neighbours(query_points, neighbour_count) == neighbour_count
        return ~has_only_survey_neighbours | (tree.query(query_points)[0] <= max_distance)

    def _count_survey_neighbours(self, query_points: Array, neighbour_count: int) -> Array:
        """Count the survey galaxies among each point's `neighbour_count` nearest neighbours, excluding itself."""
        from scipy.spatial import KDTree

        training_count = min(len(self.training_points), MAX_DENSITY_RATIO_ROWS)
        tree = KDTree(np.vstack([self.training_points[:training_count], self.survey_points]), 32)

        def count_batch(rows: slice) -> Array:
            return np.count_nonzero(
                tree.query(query_points[rows], neighbour_count + 1, eps=0.5)[1][:, 1:] >= training_count, axis=1
            )

        return np.concatenate(
            list(map_in_threads(count_batch, iterate_slices(len(query_points), MAX_SUPPORT_TEST_ROWS)))
        )


def _compute_imputed_magnitudes(flux: Array, softening: Array) -> Array:
    """Compute asinh magnitudes, with missing values imputed from the median colours."""
    magnitudes = -POGSON_FACTOR * (np.arcsinh(np.maximum(flux, 0) / (2 * softening)) + np.log(softening))
    return impute_median_colours(magnitudes, compute_median_magnitudes(magnitudes))
