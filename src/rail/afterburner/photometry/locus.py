"""A Gaussian mixture model of the training galaxies in magnitude space.

The mixture has two uses: multiple imputation of unobserved bands, over whose draws every estimator averages, and
detection of out-of-distribution galaxies.
"""

import functools
import warnings
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from rail.afterburner.flags import Flag
from rail.afterburner.kernels.compilation import compile_exact_kernel, compile_kernel
from rail.afterburner.photometry.bands import Photometry
from rail.afterburner.photometry.denoising import draw_posterior_magnitudes
from rail.afterburner.utils.arrays import Array, check_model_consistency

IMPUTATION_DRAW_COUNT = 16
MAX_LOCUS_COMPONENTS = 16
MAX_LOCUS_FIT_ROWS = 12_000
LOW_DENSITY_QUANTILE = 0.002  # The in-distribution weight decays below this quantile of the training log density.
LOG_DENSITY_DECAY_SCALE = 4.0  # The e-folding scale of that decay, in ln(density).
MAGNITUDE_DECAY_SCALE = 0.5  # At d mag beyond the training range, the weight is at most exp(−(d / scale)²).
MIN_IN_DISTRIBUTION_WEIGHT = 0.5
ROWS_PER_CACHE_BLOCK = 256


@dataclass(frozen=True)
class ImputedPhotometry:
    """Photometry after multiple imputation of missing values.

    Attributes
    ----------
    magnitudes, errors
        Shape (total draws, bands). A galaxy has one draw if all its bands were observed, and otherwise
        `IMPUTATION_DRAW_COUNT`.
    draw_offsets
        The draws of galaxy i are the rows `draw_offsets[i]:draw_offsets[i + 1]`.
    in_distribution_weight
        For each galaxy: 1 within the training distribution, decaying to 0 far from it.
    flags
        `Flag` bitmask of each galaxy.
    extra_features
        Normal scores of any extra features, shape (total draws, features).
    """

    magnitudes: Array
    errors: Array
    draw_offsets: Array
    in_distribution_weight: Array
    flags: Array
    extra_features: Array = field(default_factory=lambda: np.empty((0, 0), np.float32))

    @functools.cached_property
    def inputs(self) -> Array:
        """The magnitudes followed by the extra features: the input of an estimator's `LinearFeatures`."""
        return self.append_extra_features(self.magnitudes, slice(None))

    def append_extra_features(self, magnitudes: Array, draws: Array | slice) -> Array:
        """Return `magnitudes` with the extra features of `draws` appended as columns.

        Parameters
        ----------
        magnitudes
            Replacement magnitudes, shape (selected draws, bands).
        draws
            Indices of the selected draws.
        """
        return np.hstack([magnitudes, self.extra_features[draws]]) if self.extra_features.shape[1] else magnitudes

    def repeat_per_draw(self, values: Array) -> Array:
        """Repeat each galaxy's values once for each of its draws.

        Parameters
        ----------
        values
            Array with one row per galaxy.
        """
        return np.repeat(values, np.diff(self.draw_offsets), axis=0)

    def average_draws(self, values: Array) -> Array:
        """Return the mean of `values` over each galaxy's draws.

        Parameters
        ----------
        values
            Array with one row per draw.
        """
        if len(values) == len(self.flags):
            return values
        draw_counts = np.diff(self.draw_offsets).astype(values.dtype)
        return (np.add.reduceat(values, self.draw_offsets[:-1]).T / draw_counts).T

    def select_draw_indices(self, rows: Array, rng: np.random.Generator | None = None) -> Array:
        """Return the index of one draw for each selected galaxy.

        Parameters
        ----------
        rows
            Galaxy indices.
        rng
            Generator that selects a draw at random. None selects the first draw.
        """
        return (
            self.draw_offsets[rows]
            if rng is None
            else rng.integers(self.draw_offsets[rows], self.draw_offsets[rows + 1])
        )

    def fill_missing_magnitudes(
        self, rows: Array, magnitudes: Array, errors: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Return `magnitudes` with missing values taken from a random draw, and `errors` unchanged.

        Parameters
        ----------
        rows
            Galaxy indices.
        magnitudes, errors
            Replacement photometry of those galaxies, shape (rows, bands), with NaN for a missing magnitude.
        rng
            Generator that selects the draws.
        """
        return np.where(np.isnan(magnitudes), self.magnitudes[self.select_draw_indices(rows, rng)], magnitudes), errors


@dataclass(frozen=True)
class LocusMixture:
    """Gaussian mixture of the training magnitudes.

    Attributes
    ----------
    weights, means, covariances
        Mixture parameters, of shapes (components,), (components, bands) and (components, bands, bands).
    magnitude_range
        Minimum and maximum training magnitude, shape (2, bands).
    normal_deviates
        Fixed standard normal deviates from which every galaxy's draws are computed, shape (draws, bands).
    log_density_threshold
        The `LOW_DENSITY_QUANTILE` quantile of the log density of the training set.
    """

    weights: Array
    means: Array
    covariances: Array
    magnitude_range: Array
    normal_deviates: Array
    log_density_threshold: float = -np.inf

    def __post_init__(self) -> None:
        n_components, n_bands = self.means.shape
        check_model_consistency(
            n_components and self.weights.shape == (n_components,) and self.magnitude_range.shape == (2, n_bands),
            "locus",
        )
        check_model_consistency(self.covariances.shape == (n_components, n_bands, n_bands), "locus")
        check_model_consistency(self.normal_deviates.shape == (IMPUTATION_DRAW_COUNT, n_bands), "locus")

    @classmethod
    def fit(cls, magnitudes: Array, rng: np.random.Generator) -> Self:
        """Fit the mixture, alternating between imputation and refitting if values are missing.

        Parameters
        ----------
        magnitudes
            Training magnitudes, shape (rows, bands), with NaN for an unobserved band.
        rng
            Random number generator for subsampling, initialisation and imputation.
        """
        magnitude_range = np.array([np.nanmin(magnitudes, axis=0), np.nanmax(magnitudes, axis=0)])
        sample = magnitudes[rng.permutation(len(magnitudes))[:MAX_LOCUS_FIT_ROWS]]
        is_missing = np.isnan(sample)
        medians = np.nanmedian(magnitudes, axis=0)
        initial_values = (
            medians + np.nanmean(sample - medians, axis=1, keepdims=True) + rng.normal(0, 0.3, sample.shape)
        )
        filled = np.where(is_missing, initial_values, sample)
        half_deviates = rng.normal(size=(IMPUTATION_DRAW_COUNT // 2, sample.shape[1]))
        deviates = rng.permutation(
            np.vstack([half_deviates, -half_deviates]) / np.sqrt((half_deviates**2).mean(axis=0))
        )
        for _ in range(5 if is_missing.any() else 1):
            locus = cls(*_fit_mixture(filled, rng), magnitude_range, deviates)
            filled = locus.draw_conditional_magnitudes(sample)[
                np.arange(len(sample)), rng.integers(IMPUTATION_DRAW_COUNT, size=len(sample))
            ]
        return replace(
            locus, log_density_threshold=float(np.quantile(locus.compute_log_density(filled), LOW_DENSITY_QUANTILE))
        )

    def impute_photometry(self, photometry: Photometry) -> ImputedPhotometry:
        """Impute unobserved bands, and compute each galaxy's in-distribution weight.

        Parameters
        ----------
        photometry
            Cleaned photometry in the bands of the mixture.
        """
        check_model_consistency(photometry.magnitudes.shape[1] == self.means.shape[1], "locus")
        is_incomplete = Flag.NOT_OBSERVED.is_set(photometry.flags)
        draw_counts = np.where(is_incomplete, IMPUTATION_DRAW_COUNT, 1)
        draw_offsets = np.concatenate([[0], np.cumsum(draw_counts)])
        magnitudes = np.repeat(photometry.magnitudes, draw_counts, axis=0)
        magnitudes[np.repeat(is_incomplete, draw_counts)] = self.draw_conditional_magnitudes(
            photometry.magnitudes[is_incomplete]
        ).reshape(-1, magnitudes.shape[1])
        log_densities = np.maximum.reduceat(self.compute_log_density(magnitudes), draw_offsets[:-1])
        range_excess = np.fmax(
            self.magnitude_range[0] - photometry.magnitudes, photometry.magnitudes - self.magnitude_range[1]
        )
        weights, flags = self._compute_weights_and_flags(log_densities, range_excess, photometry.flags)
        return ImputedPhotometry(
            magnitudes, np.repeat(photometry.errors, draw_counts, axis=0), draw_offsets, weights, flags
        )

    def denoise_photometry(
        self, imputed: ImputedPhotometry, rows: Array, magnitudes: Array, variances: Array
    ) -> ImputedPhotometry:
        """Return a copy of `imputed` with `IMPUTATION_DRAW_COUNT` posterior draws for each noisy galaxy.

        Their in-distribution weights and flags are recomputed so that noise alone does not make a galaxy out of
        distribution.

        Parameters
        ----------
        imputed
            Imputed photometry of all galaxies.
        rows
            Ascending indices of the noisy galaxies.
        magnitudes
            Their observed magnitudes, shape (rows, bands), with NaN for an unobserved band.
        variances
            Their noise variance in excess of the training set's, in mag², shape (rows, bands).
        """
        mixture = self.weights, self.means, self.covariances
        draws, log_densities = draw_posterior_magnitudes(magnitudes, variances, mixture, self.normal_deviates)
        range_excess = np.fmax(self.magnitude_range[0] - magnitudes, magnitudes - self.magnitude_range[1]) - np.sqrt(
            variances
        )
        weights, flags = imputed.in_distribution_weight.copy(), imputed.flags.copy()
        cleared_flags = flags[rows] & ~np.int32(Flag.FAR_FROM_TRAINING)
        weights[rows], flags[rows] = self._compute_weights_and_flags(log_densities, range_excess, cleared_flags)

        is_noisy = np.zeros(len(flags), bool)
        is_noisy[rows] = True
        draw_counts = np.where(is_noisy, IMPUTATION_DRAW_COUNT, np.diff(imputed.draw_offsets))
        all_draws = np.empty((draw_counts.sum(), magnitudes.shape[1]), np.float32)
        all_draws[np.repeat(is_noisy, draw_counts)] = draws.reshape(-1, magnitudes.shape[1])
        all_draws[np.repeat(~is_noisy, draw_counts)] = imputed.magnitudes[imputed.repeat_per_draw(~is_noisy)]
        errors = np.repeat(imputed.errors[imputed.draw_offsets[:-1]], draw_counts, axis=0)
        return ImputedPhotometry(all_draws, errors, np.append(0, np.cumsum(draw_counts)), weights, flags)

    def _compute_weights_and_flags(
        self, log_densities: Array, range_excess: Array, flags: Array
    ) -> tuple[Array, Array]:
        """Return each galaxy's in-distribution weight, and `flags` with FAR_FROM_TRAINING set where that is low.

        `range_excess` is the distance beyond `magnitude_range` in magnitudes, shape (rows, bands).
        """
        density_deficit, max_excess = (
            (self.log_density_threshold - log_densities).clip(min=0),
            np.fmax.reduce(range_excess, axis=1, initial=0),
        )
        weights = np.exp(
            -np.maximum(density_deficit / LOG_DENSITY_DECAY_SCALE, (max_excess / MAGNITUDE_DECAY_SCALE) ** 2)
        )
        has_no_photometry = Flag.NO_PHOTOMETRY.is_set(flags)
        far_flags = Flag.FAR_FROM_TRAINING.to_bitmask((weights < MIN_IN_DISTRIBUTION_WEIGHT) & ~has_no_photometry)
        return np.where(has_no_photometry, 0, weights).astype(np.float32), flags | far_flags

    def compute_log_density(self, magnitudes: Array) -> Array:
        """Return the maximum over the components of each row's weighted log density, up to a constant.

        Parameters
        ----------
        magnitudes
            Shape (rows, bands), without missing values.
        """
        factors = np.linalg.cholesky(self.covariances)
        return _compute_log_weights(magnitudes, self.weights, self.means, factors).max(axis=1)

    def draw_conditional_magnitudes(self, magnitudes: Array) -> Array:
        """Draw from the mixture conditional on each galaxy's observed bands.

        Parameters
        ----------
        magnitudes
            Shape (rows, bands), with NaN for an unobserved band.

        Returns
        -------
        draws
            Shape (rows, `IMPUTATION_DRAW_COUNT`, bands). Observed magnitudes are the same in every draw.
        """
        draws = np.empty((len(magnitudes), IMPUTATION_DRAW_COUNT, magnitudes.shape[1]), np.float32)
        is_missing = np.isnan(magnitudes)
        missing_patterns = (is_missing << np.arange(is_missing.shape[1])).sum(axis=1)
        for pattern in np.unique(missing_patterns):
            rows = np.flatnonzero(missing_patterns == pattern)
            # With the observed bands first, one Cholesky factor gives both the marginal and the conditional.
            order = np.argsort(is_missing[rows[0]], kind="stable")
            factors = np.linalg.cholesky(self.covariances[:, order][:, :, order])
            means = np.ascontiguousarray(self.means[:, order])
            observed = np.ascontiguousarray(magnitudes[rows][:, ~is_missing[rows[0]]], float)
            log_weights = _compute_log_weights(observed, self.weights, means, factors)
            draws[rows] = _sample_conditional(observed, log_weights, means, factors, self.normal_deviates)[
                ..., order.argsort()
            ]
        return draws


def _fit_mixture(magnitudes: Array, rng: np.random.Generator) -> tuple[Array, Array, Array]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.mixture import GaussianMixture

    n_rows, n_bands = magnitudes.shape
    n_components = int(np.clip(n_rows // (10 * n_bands * (n_bands + 1)), 1, MAX_LOCUS_COMPONENTS))
    mixture = GaussianMixture(n_components, reg_covar=1e-4, max_iter=40, random_state=int(rng.integers(2**31)))
    with warnings.catch_warnings(), threadpool_limits(1):
        warnings.simplefilter("ignore", ConvergenceWarning)  # An approximate fit is sufficient.
        mixture.fit(magnitudes.astype(float))
    return mixture.weights_, mixture.means_, mixture.covariances_


def _compute_log_weights(observed: Array, weights: Array, means: Array, factors: Array) -> Array:
    """Return each component's ln(weight × marginal density) of the leading bands `observed`, up to a constant."""
    conditional_sigmas = np.diagonal(factors, axis1=1, axis2=2)[:, : observed.shape[1]]
    result = np.empty((len(weights), len(observed)))
    log_heights = np.log(weights) - np.log(conditional_sigmas).sum(axis=1)
    _subtract_distances(np.ascontiguousarray(observed.T, float), log_heights, means, factors, result)
    return result.T


@compile_exact_kernel
def _subtract_distances(bands: Array, log_heights: Array, means: Array, factors: Array, result: Array) -> None:
    """Fill `result`, shape (components, rows), with `log_heights` minus half of each squared Mahalanobis distance."""
    whitened = np.empty((len(bands), ROWS_PER_CACHE_BLOCK))
    for start in range(0, bands.shape[1], ROWS_PER_CACHE_BLOCK):
        for component in range(len(means)):
            total = result[component, start : start + ROWS_PER_CACHE_BLOCK]
            total[:] = log_heights[component]
            for band in range(len(bands)):
                current, values, mean = whitened[band], bands[band, start:], means[component, band]
                for row in range(len(total)):
                    current[row] = values[row] - mean
                for earlier in range(band):
                    factor, previous = factors[component, band, earlier], whitened[earlier]
                    for row in range(len(total)):
                        current[row] -= factor * previous[row]
                scale = 1 / factors[component, band, band]
                for row in range(len(total)):
                    current[row] *= scale
                    total[row] -= 0.5 * current[row] * current[row]


@compile_kernel
def _sample_conditional(observed: Array, log_weights: Array, means: Array, factors: Array, deviates: Array) -> Array:
    """Draw the trailing bands given the leading bands `observed`, with stratified sampling of the components."""
    n_rows, n_observed = observed.shape
    n_draws, n_bands = deviates.shape
    draws = np.empty((n_rows, n_draws, n_bands))
    whitened = np.empty(n_bands)
    for row in range(n_rows):
        cumulative = np.cumsum(np.exp(log_weights[row] - log_weights[row].max()))
        for draw in range(n_draws):
            threshold = (draw + 0.5) / n_draws * cumulative[-1]
            component = min(np.searchsorted(cumulative, threshold), len(cumulative) - 1)
            for band in range(n_bands):
                conditional_mean = means[component, band]
                for earlier in range(band):
                    conditional_mean += factors[component, band, earlier] * whitened[earlier]
                if band < n_observed:
                    draws[row, draw, band] = observed[row, band]
                    whitened[band] = (observed[row, band] - conditional_mean) / factors[component, band, band]
                else:
                    whitened[band] = deviates[draw, band]
                    draws[row, draw, band] = conditional_mean + factors[component, band, band] * whitened[band]
    return draws
