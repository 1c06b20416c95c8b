"""Goodness of fit after zero-point correction: colour scatter in a survey that its stated errors do not explain."""

from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from rail.afterburner.adaptation.colour_mixture import to_magnitude_colour_points
from rail.afterburner.adaptation.noise_model import has_valid_error
from rail.afterburner.adaptation.offset_fit import OffsetFit
from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.threads import map_in_threads

MAX_GOODNESS_OF_FIT_ROWS = 4000
RESIDUAL_MAGNITUDE_BIN_COUNT = 8
NOISE_FLOOR_GRID = (0.0, 0.01, 0.02, 0.04, 0.08, 0.16, 0.32)
ERROR_FACTOR_GRID = (1.0, 1.5, 2.0, 3.0, 5.0, 10.0)
MAX_HELD_OUT_MAGNITUDE_ERROR = 0.3  # Magnitudes. Almost no galaxy in the common selection has a larger error.
# Subsets of one catalogue that are selected by colour or redshift differ by this much in mean log Mahalanobis distance.
MIN_SIGNIFICANT_EXCESS_LOG_DISTANCE = 0.1
MAX_BAND_SWAP_TEST_ROWS = 600
MAX_BAND_SWAP_DISTANCE = 5  # The maximum difference between the indices of two bands that are tested for a swap.


@dataclass(frozen=True)
class ExcessNoise:
    """Noise beyond a survey's stated errors.

    Attributes
    ----------
    magnitude_floor
        A constant scatter in magnitudes, added in quadrature.
    error_factor
        The ratio of the true errors to the stated errors.
    """

    magnitude_floor: float = 0.0
    error_factor: float = 1.0

    def exceeds_limit(self, limit: "ExcessNoise") -> bool:
        """Test whether `magnitude_floor` or `error_factor` exceeds its limit.

        Parameters
        ----------
        limit
            The maximum of each attribute.
        """
        return self.magnitude_floor > limit.magnitude_floor or self.error_factor > limit.error_factor

    def compute_magnitude_scatter(self, magnitude_errors: Array) -> Array:
        """Compute the standard deviation of the excess noise, in magnitudes.

        Parameters
        ----------
        magnitude_errors
            The stated errors in magnitudes, of any shape.
        """
        return np.sqrt(self.magnitude_floor**2 + (self.error_factor**2 - 1) * magnitude_errors**2)

    def add_noise(self, galaxies: Galaxies, rng: np.random.Generator) -> Galaxies:
        """Return `galaxies` with Gaussian excess noise added to their fluxes, which are then clipped at 0.

        Parameters
        ----------
        galaxies
            The photometry to degrade. Its stated errors are unchanged.
        rng
            Draws the noise.
        """
        if self == ExcessNoise():
            return galaxies
        flux_errors = np.where(has_valid_error(galaxies) & (galaxies.flux > 0), galaxies.flux_errors, 0)
        sigmas = np.sqrt(
            (self.magnitude_floor * galaxies.flux / POGSON_FACTOR) ** 2 + (self.error_factor**2 - 1) * flux_errors**2
        )
        return replace(galaxies, flux=np.maximum(galaxies.flux + sigmas * rng.standard_normal(sigmas.shape), 0))


class GoodnessOfFit:
    """A comparison of the distances from the locus of a survey and of held-out training galaxies, in magnitude bins.

    Parameters
    ----------
    offset_fit
        Supplies the common selection, the mixtures and the held-out training galaxies.
    survey
        The survey with its offsets subtracted, in random row order.
    rng
        Draws the normal deviates that all candidate noise models share.

    Attributes
    ----------
    excess_log_distance
        The mean of `ColourMixture.compute_log_mahalanobis_distances`, survey minus held-out, averaged over the bins.
    is_significant
        Whether that excess is more than two standard errors above `MIN_SIGNIFICANT_EXCESS_LOG_DISTANCE`.
    """

    def __init__(self, offset_fit: OffsetFit, survey: Galaxies, rng: np.random.Generator) -> None:
        self._selection = selection = offset_fit.common_selection
        self._mixtures = offset_fit.mixtures
        self._survey = selection.select_fit_sample(survey)[:MAX_GOODNESS_OF_FIT_ROWS]
        survey_points = selection.compute_points(self._survey)
        self._held_out_points = [selection.compute_points(galaxies) for galaxies in offset_fit.held_out_galaxies]
        self._held_out_errors = [
            np.nan_to_num(galaxies.errors[:, selection.band_indices]).clip(0, MAX_HELD_OUT_MAGNITUDE_ERROR)
            for galaxies in offset_fit.held_out_galaxies
        ]
        self._normal_deviates = [rng.standard_normal(errors.shape) for errors in self._held_out_errors]

        # Faint galaxies have larger distances, so the comparison is stratified by quantiles of the survey's magnitudes.
        bin_edges = np.quantile(
            survey_points[:, 0], np.arange(1, RESIDUAL_MAGNITUDE_BIN_COUNT) / RESIDUAL_MAGNITUDE_BIN_COUNT
        )
        self._held_out_bin_indices = np.searchsorted(bin_edges, np.vstack(self._held_out_points)[:, 0])
        counts = np.bincount(self._held_out_bin_indices, minlength=RESIDUAL_MAGNITUDE_BIN_COUNT)
        self._bin_weights = counts / (counts + 20.0)  # Down-weights bins with few held-out galaxies.
        self._bin_weights /= self._bin_weights.sum()
        log_distances = np.mean(
            [mixture.compute_log_mahalanobis_distances(survey_points) for mixture in self._mixtures], axis=0
        )
        self._survey_bin_means = _compute_bin_means(log_distances, np.searchsorted(bin_edges, survey_points[:, 0]))
        standard_error = log_distances.std() * np.sqrt(
            1 / len(log_distances) + np.sum(self._bin_weights**2 / counts.clip(min=1))
        )
        self.excess_log_distance = float(self._bin_weights @ self._compute_bin_residuals(ExcessNoise()))
        self.is_significant = self.excess_log_distance - 2 * standard_error > MIN_SIGNIFICANT_EXCESS_LOG_DISTANCE

    def fit_noise_candidates(self, target_excess: float) -> tuple[ExcessNoise, ExcessNoise]:
        """Return two noise models that each explain an excess: a magnitude floor alone, and an error factor alone.

        Parameters
        ----------
        target_excess
            The part of `excess_log_distance` to attribute to noise.
        """
        excess_by_floor, excess_by_factor = (
            [self.excess_log_distance - self._bin_weights @ self._compute_bin_residuals(noise) for noise in noise_grid]
            for noise_grid in (
                map(ExcessNoise, NOISE_FLOOR_GRID),
                [ExcessNoise(error_factor=factor) for factor in ERROR_FACTOR_GRID],
            )
        )
        return ExcessNoise(float(np.interp(target_excess, excess_by_floor, NOISE_FLOOR_GRID))), ExcessNoise(
            error_factor=float(np.interp(target_excess, excess_by_factor, ERROR_FACTOR_GRID))
        )

    def select_best_candidate(self, candidates: tuple[ExcessNoise, ExcessNoise]) -> ExcessNoise:
        """Return the noise model with the smaller weighted sum of squared residuals over the magnitude bins.

        Parameters
        ----------
        candidates
            The result of `fit_noise_candidates`.
        """
        return min(candidates, key=lambda noise: self._bin_weights @ self._compute_bin_residuals(noise) ** 2)

    def find_swapped_bands(self) -> tuple[int, int] | None:
        """Return the indices of two bands whose exchange removes over half of `excess_log_distance`, or None."""
        selection, mixture = self._selection, self._mixtures[0]
        magnitudes = (
            self._survey[:MAX_BAND_SWAP_TEST_ROWS].magnitudes[:, selection.band_indices]
            - selection.magnitude_range.mean()
        )

        def compute_distance_after_swap(pair: tuple[int, int]) -> float:
            band_order = np.arange(len(selection.band_indices))
            band_order[list(pair)] = pair[::-1]
            points = to_magnitude_colour_points(magnitudes[:, band_order], selection.reference_band_index)
            offsets = np.median(points, axis=0) - np.median(self._held_out_points[0], axis=0)
            offsets[1:] = mixture.fit_shift(points, offsets[1:], steps=6).colour_offsets
            return float(
                mixture.compute_log_mahalanobis_distances(points - offsets * (np.arange(len(offsets)) != 0)).mean()
            )

        pairs = [
            (a, b) for a, b in combinations(range(len(selection.band_indices)), 2) if b - a <= MAX_BAND_SWAP_DISTANCE
        ]
        baseline_distance, *swapped_distances = map_in_threads(compute_distance_after_swap, [(0, 0), *pairs])
        first, second = selection.band_indices[list(pairs[int(np.argmin(swapped_distances))])]
        return (
            (int(first), int(second))
            if baseline_distance - min(swapped_distances) > self.excess_log_distance / 2
            else None
        )

    def _compute_bin_residuals(self, excess_noise: ExcessNoise) -> Array:
        """Compute each magnitude bin's mean log distance: survey minus held-out galaxies with `excess_noise` added."""
        log_distances = [
            mixture.compute_log_mahalanobis_distances(
                points
                + to_magnitude_colour_points(
                    excess_noise.compute_magnitude_scatter(errors) * deviates, self._selection.reference_band_index
                )
            )
            for mixture, points, errors, deviates in zip(
                self._mixtures, self._held_out_points, self._held_out_errors, self._normal_deviates, strict=True
            )
        ]
        return self._survey_bin_means - _compute_bin_means(np.concatenate(log_distances), self._held_out_bin_indices)


def _compute_bin_means(values: Array, bin_indices: Array) -> Array:
    """Compute the mean of `values` in each magnitude bin, with 0 for an empty bin."""
    return np.bincount(bin_indices, values, RESIDUAL_MAGNITUDE_BIN_COUNT) / np.bincount(
        bin_indices, minlength=RESIDUAL_MAGNITUDE_BIN_COUNT
    ).clip(min=1)
