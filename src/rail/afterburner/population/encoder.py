"""The inputs of the population's networks."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.adaptation.noise_model import FluxErrorModel, has_valid_error
from rail.afterburner.photometry.features import LinearFeatures, fit_principal_colours
from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies
from rail.afterburner.utils.arrays import Array

ERROR_FEATURE_FLOOR, MAX_ERROR_FEATURE = 0.01, 3.0  # In magnitudes. An unobserved band has the maximum.


@dataclass(frozen=True)
class FluxEncoder:
    """The encoder of fluxes and errors into network inputs. Any band may be unobserved, undetected or negative.

    Attributes
    ----------
    error_model
        The survey's errors, which set the asinh softening and replace invalid errors.
    colours
        The principal components of the colours, or None while they are being fitted.
    """

    error_model: FluxErrorModel
    colours: LinearFeatures | None = None

    @classmethod
    def fit(cls, galaxies: Galaxies, error_model: FluxErrorModel) -> Self:
        """Fit the principal colours.

        Parameters
        ----------
        galaxies, error_model
            Simulated galaxies, and the survey's errors.
        """
        return cls(error_model, fit_principal_colours(cls(error_model).compute_magnitudes(galaxies)[0]))

    def encode_galaxies(self, galaxies: Galaxies, fold_indicators: Array) -> Array:
        """Return the mean magnitude, the colours, the log errors and the fold indicator, shape (rows, features).

        Parameters
        ----------
        galaxies
            The photometry.
        fold_indicators
            Each row's entry of the emulator's `FOLD_INDICATORS`, or 0.
        """
        assert self.colours is not None
        magnitudes, errors = self.compute_magnitudes(galaxies)
        features = (
            magnitudes.mean(axis=1),
            np.diff(magnitudes),
            self.colours(magnitudes),
            np.log(errors),
            fold_indicators,
        )
        return np.vstack([values.T for values in features], dtype=np.float32).T

    def compute_magnitudes(self, galaxies: Galaxies) -> tuple[Array, Array]:
        """Return asinh magnitudes and errors, with an arbitrary zero point.

        Parameters
        ----------
        galaxies
            The photometry. An unobserved band gets the mean magnitude of its nearest neighbours.
        """
        flux, softening = galaxies.flux.clip(min=0), 2 * np.sqrt(self.error_model.variance_coefficients[0])
        has_error = has_valid_error(galaxies) & (flux > 0)
        median_errors = self.error_model.predict_median_errors(flux)
        # The network has not seen errors below the survey's range, as a deeper catalogue has.
        min_errors = median_errors * self.error_model.error_ratio_range[0]
        errors = np.where(has_error, np.maximum(galaxies.flux_errors, min_errors), median_errors)
        norms = np.sqrt(flux**2 + softening**2)
        magnitudes = (-POGSON_FACTOR * np.log(flux + norms)).astype(np.float32)
        errors = np.fmin(POGSON_FACTOR * errors / norms + ERROR_FEATURE_FLOOR, MAX_ERROR_FEATURE).astype(np.float32)
        if len(rows := np.flatnonzero(np.isnan(magnitudes).any(axis=1))):
            bluer, redder = magnitudes[rows], magnitudes[rows]
            for neighbours in (bluer.T, redder.T[::-1]):
                for previous, current in itertools.pairwise(neighbours):
                    np.copyto(current, previous, where=np.isnan(current))
            magnitudes[rows] = np.nan_to_num((np.fmin(bluer, redder) + np.fmax(bluer, redder)) / 2)
        return magnitudes, errors


def select_bands(galaxies: Galaxies, bands: Sequence[str], population_bands: tuple[str, ...]) -> Galaxies:
    """Return the photometry of `galaxies` in a population's bands. Those that they lack are unobserved.

    Parameters
    ----------
    galaxies, bands
        The galaxies, and the names of their bands.
    population_bands
        The names of the bands to return.
    """
    if tuple(bands) == population_bands:
        return galaxies
    indices = [list(bands).index(band) if band in bands else -1 for band in population_bands]
    padded = (
        np.pad(values, [(0, 0), (0, 1)], constant_values=np.nan) for values in (galaxies.flux, galaxies.flux_errors)
    )
    flux, errors = (values[:, indices] for values in padded)
    return Galaxies(flux, errors)
