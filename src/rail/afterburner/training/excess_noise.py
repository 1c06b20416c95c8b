"""Handling of galaxies whose flux errors are larger or smaller than those of the training set."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.noise_model import FluxErrorModel, has_valid_error
from rail.afterburner.kernels.compilation import compile_exact_kernel
from rail.afterburner.photometry.bands import BAD_ERROR_THRESHOLD, Bands
from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies, to_flux
from rail.afterburner.utils.arrays import Array, check_model_consistency

NEGLIGIBLE_MAGNITUDE_ERROR = 0.02  # Below the intrinsic scatter at fixed redshift, so smaller errors change no PDF.
ERROR_RATIO_THRESHOLD_QUANTILE = 0.97
MAX_SQUARED_ERROR_RATIO = 100.0  # Caps the contribution of one band to the mean squared ratio.
FLUX_UPPER_BOUND_SIGMAS = 1.7  # In σ.
MIN_ERROR_RATIO_THRESHOLD = 1.4
EXCESS_NOISE_SATURATION_FACTOR = 1.35  # The excess noise weight is 1 from this multiple of error_ratio_threshold.


@dataclass(frozen=True)
class TrainingNoiseModel:
    """The noise level of the training photometry.

    Attributes
    ----------
    depth
        The median flux error as a function of flux in each band.
    error_ratio_threshold
        The RMS ratio of a galaxy's errors to the median errors above which it has excess noise.
    """

    depth: FluxErrorModel
    error_ratio_threshold: float

    @classmethod
    def fit(cls, galaxies: Galaxies) -> Self:
        """Fit the error model and the error ratio threshold.

        Parameters
        ----------
        galaxies
            The training galaxies.
        """
        error_model = FluxErrorModel.fit(galaxies)
        _, error_ratios = _compute_error_ratios(galaxies, error_model, 0.0)
        return cls(
            error_model,
            max(float(np.quantile(error_ratios, ERROR_RATIO_THRESHOLD_QUANTILE)), MIN_ERROR_RATIO_THRESHOLD),
        )

    def clip_errors_and_score_noise(self, galaxies: Galaxies, is_deeper: Array) -> tuple[Galaxies, Array]:
        """Clip flux errors from below to the training range, and score each galaxy's excess noise.

        A network would extrapolate from smaller errors to overconfident PDFs.

        Parameters
        ----------
        galaxies
            The galaxies to predict for.
        is_deeper
            Whether the survey is deeper than the training set, per band or as a scalar. The errors of a deeper band
            carry no information about the galaxy, so they are raised to the training median.

        Returns
        -------
        galaxies
            The galaxies with clipped errors.
        excess_noise_weight
            From 0 (no excess noise) to 1, shape (rows,).
        """
        errors, error_ratios = _compute_error_ratios(
            galaxies, self.depth, np.where(is_deeper, 1.0, self.depth.error_ratio_range[0])
        )
        excess_noise_weight = np.log(np.maximum(error_ratios / self.error_ratio_threshold, 1)) / np.log(
            EXCESS_NOISE_SATURATION_FACTOR
        )
        return replace(galaxies, flux_errors=errors), np.minimum(excess_noise_weight, 1).astype(np.float32)

    def compute_excess_variance(self, galaxies: Galaxies, bands: Bands) -> tuple[Array, Array]:
        """Return the asinh magnitudes and their variance in excess of the training noise, both (rows, bands).

        Parameters
        ----------
        galaxies
            The galaxies with excess noise.
        bands
            The source of the softening magnitudes.
        """
        errors = np.where(has_valid_error(galaxies), galaxies.flux_errors, 0)
        variances = np.nan_to_num(errors**2 - self.depth.predict_median_errors(galaxies.flux) ** 2).clip(min=0)
        softening = to_flux(bands.softening_magnitudes)
        flux, variances = np.maximum(galaxies.flux, 0) / softening, variances / softening**2
        # d(magnitude)/d(flux) is very large at low flux, so evaluate it at an upper bound on the true flux.
        squared_slopes = POGSON_FACTOR**2 / (flux**2 + FLUX_UPPER_BOUND_SIGMAS**2 * variances + 4)
        return bands.softening_magnitudes - POGSON_FACTOR * np.arcsinh(flux / 2), variances * squared_slopes


def _compute_error_ratios(
    galaxies: Galaxies, error_model: FluxErrorModel, min_error_ratio: Array | float
) -> tuple[Array, Array]:
    """Return the errors, floored at `min_error_ratio` times the median, and each row's RMS ratio to the median."""
    check_model_consistency(
        galaxies.flux.shape
        == galaxies.flux_errors.shape
        == (len(galaxies), error_model.variance_coefficients.shape[1]),
        "depths",
    )
    flux, errors = np.ascontiguousarray(galaxies.flux.T, float), np.array(galaxies.flux_errors.T, float, order="C")
    squared_ratio_sums = np.zeros(len(galaxies))
    _accumulate_error_ratios(
        flux, errors, error_model.variance_coefficients, min_error_ratio + np.zeros(len(flux)), squared_ratio_sums
    )
    return errors.T, np.sqrt(squared_ratio_sums / len(flux))


@compile_exact_kernel
def _accumulate_error_ratios(
    flux: Array, errors: Array, coefficients: Array, min_error_ratios: Array, squared_ratio_sums: Array
) -> None:
    """Clip `errors` in place, and add each band's squared error ratio to `squared_ratio_sums`."""
    for band in range(len(flux)):
        for row in range(len(squared_ratio_sums)):
            clipped_flux, error = max(flux[band, row], 0.0), errors[band, row]
            median_variance = coefficients[0, band] + clipped_flux * (
                coefficients[1, band] + clipped_flux * coefficients[2, band]
            )
            negligible_variance = (NEGLIGIBLE_MAGNITUDE_ERROR / POGSON_FACTOR * clipped_flux) ** 2
            squared_ratio = (error**2 + negligible_variance) / (median_variance + negligible_variance)
            # Catalogues give a non-detection a limit of 1σ, of 5σ or none, so only detections measure the noise.
            squared_ratio_sums[row] += (
                min(squared_ratio, MAX_SQUARED_ERROR_RATIO)
                if POGSON_FACTOR * error < BAD_ERROR_THRESHOLD * clipped_flux and squared_ratio < np.inf
                else 1.0
            )
            min_error = min_error_ratios[band] * np.sqrt(median_variance)
            errors[band, row] = min_error if 0 < error < min_error else error
