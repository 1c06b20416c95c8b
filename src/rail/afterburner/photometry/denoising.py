"""Posterior sampling of the magnitudes of noisy galaxies, with the training locus as the prior."""

import numpy as np

from rail.afterburner.kernels.compilation import compile_inline, compile_kernel
from rail.afterburner.utils.arrays import Array

UNOBSERVED_BAND_VARIANCE = 1e4  # In mag²: large enough to make an unobserved band uninformative.


def draw_posterior_magnitudes(
    magnitudes: Array, variances: Array, mixture: tuple[Array, ...], deviates: Array
) -> tuple[Array, Array]:
    """Draw each galaxy's magnitudes from their posterior, at the noise level of the training set.

    Parameters
    ----------
    magnitudes
        Observed magnitudes, shape (rows, bands), with NaN for an unobserved band.
    variances
        Noise variance in excess of the training set's, in mag², shape (rows, bands).
    mixture
        Weights, means and covariances of the Gaussian mixture prior.
    deviates
        Standard normal deviates, shape (draws, bands).

    Returns
    -------
    draws
        Posterior draws, shape (rows, draws, bands).
    log_densities
        Maximum over the components of each row's weighted log density, up to a constant. Noise enters the Mahalanobis
        distance but not the normalisation, so the value measures only how atypical the galaxy is.
    """
    weights, means, covariances = mixture
    is_missing = np.isnan(magnitudes)
    observed = np.ascontiguousarray(np.where(is_missing, weights @ means, magnitudes), float)
    cholesky_factors = np.linalg.cholesky(covariances)
    log_peak_densities = np.log(weights) - np.log(np.diagonal(cholesky_factors, axis1=1, axis2=2)).sum(axis=1)
    prior_draws = means[:, None] + np.einsum("kij,dj->kdi", cholesky_factors, deviates)
    noise_variances = np.ascontiguousarray(np.where(is_missing, UNOBSERVED_BAND_VARIANCE, variances), float)
    # The noise must be independent of the prior draw, so it uses the deviates of another draw and band.
    noise_deviates = np.roll(deviates, (3, 1), axis=(0, 1))
    return _sample_posterior(
        observed, noise_variances, np.log(weights), log_peak_densities, means, covariances, prior_draws, noise_deviates
    )


@compile_kernel
def _sample_posterior(
    observed: Array,
    noise_variances: Array,
    log_weights: Array,
    log_peak_densities: Array,
    means: Array,
    covariances: Array,
    prior_draws: Array,
    deviates: Array,
) -> tuple[Array, Array]:
    """Transform each prior draw x₀ and noise draw n into the posterior draw x₀ + Σ (Σ + N)⁻¹ (y − x₀ − n)."""
    (n_rows, n_bands), n_draws = observed.shape, len(deviates)
    draws, log_densities = np.empty((n_rows, n_draws, n_bands), np.float32), np.empty(n_rows)
    factors, responsibilities, residual = np.empty(covariances.shape), np.empty(len(means)), np.empty(n_bands)
    for row in range(n_rows):
        log_densities[row] = max_log_weight = -np.inf
        for component in range(len(means)):
            determinant = _compute_cholesky_factor(covariances[component], noise_variances[row], factors[component])
            for band in range(n_bands):
                residual[band] = observed[row, band] - means[component, band]
            squared_distance = _solve_lower_triangular(factors[component], residual)
            responsibilities[component] = log_weights[component] - np.log(determinant) - squared_distance / 2
            log_densities[row] = max(log_densities[row], log_peak_densities[component] - squared_distance / 2)
            max_log_weight = max(max_log_weight, responsibilities[component])
        total = 0.0  # Convert the log responsibilities to unnormalised cumulative sums, in place.
        for component in range(len(means)):
            total += np.exp(responsibilities[component] - max_log_weight)
            responsibilities[component] = total

        component = 0
        for draw in range(n_draws):
            while component < len(means) - 1 and responsibilities[component] < (draw + 0.5) / n_draws * total:
                component += 1
            for band in range(n_bands):
                noise_draw = np.sqrt(noise_variances[row, band]) * deviates[draw, band]
                residual[band] = observed[row, band] - prior_draws[component, draw, band] - noise_draw
            _solve_lower_triangular(factors[component], residual)
            _solve_upper_triangular(factors[component], residual)
            for band in range(n_bands):  # Σ (Σ + N)⁻¹ = 1 − N (Σ + N)⁻¹.
                noise_draw = np.sqrt(noise_variances[row, band]) * deviates[draw, band]
                draws[row, draw, band] = observed[row, band] - noise_draw - noise_variances[row, band] * residual[band]
    return draws, log_densities


@compile_inline
def _compute_cholesky_factor(covariance: Array, noise_variances: Array, factor: Array) -> float:
    """Fill `factor` with the Cholesky factor of `covariance` + diag(`noise_variances`), and return its determinant."""
    determinant = 1.0
    for i in range(len(noise_variances)):
        for j in range(i + 1):
            remainder = covariance[i, j]
            for k in range(j):
                remainder -= factor[i, k] * factor[j, k]
            factor[i, j] = np.sqrt(remainder + noise_variances[i]) if i == j else remainder / factor[j, j]
        determinant *= factor[i, i]
    return determinant


@compile_inline
def _solve_lower_triangular(factor: Array, vector: Array) -> float:
    """Overwrite `vector` with the solution x of `factor` x = `vector`, and return the squared norm of x."""
    squared_norm = 0.0
    for i in range(len(vector)):
        for k in range(i):
            vector[i] -= factor[i, k] * vector[k]
        vector[i] /= factor[i, i]
        squared_norm += vector[i] * vector[i]
    return squared_norm


@compile_inline
def _solve_upper_triangular(factor: Array, vector: Array) -> None:
    """Overwrite `vector` with the solution x of `factor`ᵀ x = `vector`."""
    for i in range(len(vector) - 1, -1, -1):
        for k in range(i + 1, len(vector)):
            vector[i] -= factor[k, i] * vector[k]
        vector[i] /= factor[i, i]
