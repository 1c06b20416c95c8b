"""The doubly robust correction of one bin's stacked PDFs, as a smooth, non-negative density."""

import functools
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from rail.afterburner.nz.held_out import CalibrationSample
from rail.afterburner.pdfs.gridded import compute_cell_edges
from rail.afterburner.training.sample_variance import compute_nz_bandwidth
from rail.afterburner.utils.arrays import Array

# The limits of the multiplicative correction. An excess above the maximum is applied additively, because it represents
# redshifts that the PDFs miss. A deficit below the minimum is attributed to shot noise in a sparse tail.
MIN_CORRECTION_FACTOR, MAX_CORRECTION_FACTOR = 0.25, 2.0
CORRECTION_PRIOR_COUNT = 3.0  # With this many calibration galaxies within one bandwidth, the correction is halved.
# Relative to the correction's bandwidth. The PDFs fit the spectra's noise on scales down to about the PDF width.
NOISE_BANDWIDTH_RATIO = 0.3
MEAN_MATCHING_ITERATIONS = 3  # A shift truncates mass at the ends of the grid, which the next iteration corrects.


def compute_mean_and_std(masses: Array, grid: Array) -> tuple[Array, Array]:
    """Compute the mean and the standard deviation of each row of `masses`.

    Parameters
    ----------
    masses
        Probability masses, not necessarily normalised, as (..., points).
    grid
        The redshifts of the masses, as (points,).
    """
    totals = masses.sum(axis=-1)
    means = masses @ grid / totals
    return means, np.sqrt((masses @ grid**2 / totals - means**2).clip(min=0))


def shift_to_means(grid: Array, densities: Array, target_means: Array) -> Array:
    """Shift each density in redshift so that it has a given mean, and normalise it.

    Parameters
    ----------
    grid, densities
        The redshift grid, as (points,), and the densities, as (rows, points).
    target_means
        The means, as (rows,).
    """
    cell_widths = np.diff(compute_cell_edges(grid))

    def shift_density(density: Array, target_mean: float) -> Array:
        result, shift = density, 0.0
        for _ in range(MEAN_MATCHING_ITERATIONS):
            shift += target_mean - float(compute_mean_and_std(result * cell_widths, grid)[0])
            shifted = np.interp(grid - shift, grid, density, 0, 0)
            result = shifted if shifted.any() else result
        return np.asarray(result / (result @ cell_widths))

    return np.array(list(map(shift_density, densities, target_means)))


@dataclass(frozen=True)
class DoublyRobustCorrection:
    """One bin's stacked PDFs, corrected by the importance-weighted residuals of its calibration sample.

    The mean of the result is exactly that of stack + Σ w (δ(z − z_true) − p(z)). Its shape is smoothed, because the
    calibration redshifts have shot noise and trace the large-scale structure of the training fields.

    Attributes
    ----------
    stacked_masses, stacked_mean
        The stack as probability masses on `grid` that sum to 1, and its mean redshift.
    calibration_density
        The out-of-sample PDFs of the calibration sample, as (calibration rows, points).
    bandwidth
        The smoothing bandwidth in ln(1 + z).
    """

    grid: Array
    stacked_masses: Array
    stacked_mean: float
    calibration_sample: CalibrationSample
    calibration_density: Array
    bandwidth: float

    @classmethod
    def compute_bandwidth(cls, redshift: Array) -> float:
        """Compute the smoothing `bandwidth` for a training set.

        Parameters
        ----------
        redshift
            The training set's true redshifts.
        """
        return compute_nz_bandwidth(float(np.log1p(redshift).std()))

    def compute_densities(self, weight_changes: Array, redshift_shifts: Array) -> Array:
        """Compute the corrected density for each draw of the perturbations, as (draws, points).

        Parameters
        ----------
        weight_changes
            The changes of the calibration weights, as (draws, calibration rows).
        redshift_shifts
            The shifts of the whole bin, as (draws,).
        """
        sample = self.calibration_sample
        weights = sample.truncated_weights
        excess, scale = self._compute_smoothed_residuals(weights[None], self._smoothing_kernels[0])
        factors = (1 + excess / scale).clip(MIN_CORRECTION_FACTOR, MAX_CORRECTION_FACTOR)
        central_masses = self.stacked_masses * factors + (excess - (MAX_CORRECTION_FACTOR - 1) * scale).clip(min=0)
        excess, scale = self._compute_smoothed_residuals(
            weight_changes - weight_changes.sum(axis=1, keepdims=True) * weights, self._smoothing_kernels[1]
        )
        masses = central_masses * (1 + excess / scale).clip(MIN_CORRECTION_FACTOR, MAX_CORRECTION_FACTOR)
        means = self.stacked_mean + sample.mean_correction + weight_changes @ sample.centred_residuals + redshift_shifts
        return shift_to_means(self.grid, masses / self._cell_widths, means)

    def _compute_smoothed_residuals(self, weights: Array, kernel: Array) -> tuple[Array, Array]:
        """Compute Σ w (δ − p) for each row of `weights`, and the calibration sample's Σ w p plus a prior.

        Both sums are smoothed by `kernel`.
        """
        all_weights = np.vstack([weights, self.calibration_sample.truncated_weights]).astype(np.float32)
        predicted_masses = all_weights @ self.calibration_density * self._cell_widths
        prior = CORRECTION_PRIOR_COUNT / max(self.calibration_sample.effective_sample_size, 1) * np.diag(kernel)
        return (weights @ self._true_masses - predicted_masses[:-1]) @ kernel, predicted_masses[-1] @ kernel + prior

    @functools.cached_property
    def _cell_widths(self) -> Array:
        return np.diff(compute_cell_edges(self.grid))

    @functools.cached_property
    def _true_masses(self) -> sparse.csr_array:
        """The one-hot encoding of the grid point nearest to each true redshift, as (calibration rows, points)."""
        grid_indices = np.searchsorted(compute_cell_edges(self.grid)[1:-1], self.calibration_sample.redshift)
        rows = np.arange(len(grid_indices))
        return sparse.csr_array((np.ones(len(rows)), (rows, grid_indices)), (len(rows), len(self.grid)))

    @functools.cached_property
    def _smoothing_kernels(self) -> Array:
        """Row-normalised Gaussian kernels for the correction and for its noise, as (2, points, points)."""
        bandwidths = self.bandwidth * np.array([1, NOISE_BANDWIDTH_RATIO])[:, None, None]
        distances = np.subtract.outer(np.log1p(self.grid), np.log1p(self.grid)) / bandwidths
        kernels = np.exp(-(distances**2).clip(max=100) / 2) * self._cell_widths
        return np.asarray(kernels / kernels.sum(axis=2, keepdims=True))


def draw_shifted_realizations(
    grid: Array, density: Array, covariance: Array, rng: np.random.Generator, count: int
) -> Array:
    """Draw realisations of n(z) whose means have a given covariance, as (bins, count, points).

    Parameters
    ----------
    grid, density
        The redshift grid, as (points,), and each bin's n(z), as (bins, points). A bin with NaN stays NaN.
    covariance
        The covariance of the means, as (bins, bins). A bin with NaN is not shifted.
    rng, count
        The random generator, and the number of realisations.
    """
    means = compute_mean_and_std(density * np.diff(compute_cell_edges(grid)), grid)[0]
    shifts = rng.multivariate_normal(np.zeros(len(means)), np.nan_to_num(covariance), count, method="eigh").T
    return np.array(
        [
            shift_to_means(grid, np.tile(bin_density, (count, 1)), mean + bin_shifts)
            for bin_density, mean, bin_shifts in zip(density, means, shifts, strict=True)
        ],
        np.float32,
    )
