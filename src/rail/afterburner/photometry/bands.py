"""The per-band settings that a model stores, and the cleaned photometry that they produce."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner.identity.duplicate_matcher import GalaxyFingerprints, compute_id_keys
from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies, to_flux
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.utils.arrays import Array, Columns, check_model_consistency
from rail.afterburner.utils.threads import map_in_threads

MIN_MAGNITUDE_ERROR = 0.001
MAX_MAGNITUDE_ERROR = 1.0
BAD_ERROR_THRESHOLD = 10.0


@dataclass(frozen=True)
class Photometry:
    """Cleaned photometry of a set of galaxies.

    A photometric correction changes `magnitudes` and `errors` but not `fingerprints`.

    Attributes
    ----------
    magnitudes
        Asinh magnitudes (Lupton et al. 1999), shape (rows, bands), with NaN for an unobserved band. They equal AB
        magnitudes well above a band's limit and tend to the limit at zero flux, so a non-detection is fainter than
        every detection and no faint measurement is clipped.
    errors
        Errors of `magnitudes`, always finite and positive.
    flags
        `Flag` bitmask of each galaxy.
    fingerprints
        Values that identify each galaxy in duplicate matching.
    """

    magnitudes: Array
    errors: Array
    flags: Array
    fingerprints: GalaxyFingerprints

    def __len__(self) -> int:
        return len(self.flags)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(self.magnitudes[rows], self.errors[rows], self.flags[rows], self.fingerprints[rows])


@dataclass(frozen=True)
class Bands:
    """Per-band properties of a training set.

    Attributes
    ----------
    reference_index
        Index of the reference band.
    softening_magnitudes
        Limiting magnitude of each band, which is the asinh magnitude of zero flux.
    depths
        1σ depth of each band, in AB magnitudes.
    median_errors
        Median magnitude error of each band.
    uses_upper_limits
        Whether the flux errors of non-detections are used. False for models of format 1, which were trained without
        them.
    """

    options: PhotometryOptions
    reference_index: int
    softening_magnitudes: Array
    depths: Array
    median_errors: Array
    uses_upper_limits: bool = True

    def __post_init__(self) -> None:
        shapes = {self.softening_magnitudes.shape, self.depths.shape, self.median_errors.shape}
        check_model_consistency(shapes == {(len(self),)} and 0 <= self.reference_index < len(self), "bands")

    def __len__(self) -> int:
        return len(self.options.bands)

    @classmethod
    def fit(cls, galaxies: Galaxies, options: PhotometryOptions) -> Self:
        """Estimate the depths, the limiting magnitudes and the reference band from a training set.

        Parameters
        ----------
        galaxies
            Training set, with at least one detection in each band.
        options
            Band names. `mag_limits` and `ref_band`, if set, override the estimates.
        """
        depths, median_errors = np.array(
            [_estimate_depth_and_median_error(galaxies, index) for index in range(len(options.bands))]
        ).T.copy()
        for band in np.array(options.bands)[np.isnan(depths)]:
            raise InputError(f"No training galaxy is detected in '{band}'. Remove it from bands and err_bands.")
        configured_limits = options.mag_limits or {}
        limits = np.array(
            [configured_limits.get(band, depth) for band, depth in zip(options.bands, depths, strict=True)]
        )
        quality = np.isfinite(galaxies.magnitudes).mean(axis=0) - median_errors
        reference_index = options.bands.index(options.ref_band) if options.ref_band else int(quality.argmax())
        return cls(options, reference_index, limits, depths, median_errors)

    def replace_depths(self, galaxies: Galaxies) -> Self:
        """Return a copy with the depths of another catalogue.

        Parameters
        ----------
        galaxies
            Sample of that catalogue. A band without detections keeps its current depth.
        """
        depths = np.array(
            list(map_in_threads(lambda band: _estimate_depth_and_median_error(galaxies, band)[0], range(len(self))))
        )
        return replace(self, depths=np.where(np.isnan(depths), self.depths, depths))

    @property
    def colour_band_indices(self) -> tuple[int, int]:
        """Indices of the two bands of a wide-baseline colour, for plots: g − z for ugrizy."""
        return (1, len(self) - 2) if len(self) > 5 else (0, len(self) - 1)

    def compute_colour_magnitude(self, photometry: Photometry) -> Columns:
        """Return the columns `magnitude` (reference band) and `colour` (wide baseline).

        Parameters
        ----------
        photometry
            Cleaned photometry in these bands.
        """
        blue, red = photometry.magnitudes.T[list(self.colour_band_indices)]
        return {"magnitude": photometry.magnitudes[:, self.reference_index], "colour": blue - red}

    def compute_scaled_fluxes(self, galaxies: Galaxies, zero_points: Array | float) -> tuple[Array, Array]:
        """Return the fluxes and flux errors that the estimators use, each of shape (rows, bands).

        A non-detection has a flux of 0. An invalid error is replaced by the flux at the band's 1σ depth.

        Parameters
        ----------
        galaxies
            Measurements in these bands.
        zero_points
            AB magnitude of a returned flux of 1: a scalar, or shape (bands,).
        """
        unit_flux = to_flux(zero_points)
        has_valid_error = (galaxies.flux_errors > 0) & (galaxies.flux_errors < np.inf)
        if not self.uses_upper_limits:
            has_valid_error &= galaxies.flux > 0
        return np.maximum(galaxies.flux, 0) / unit_flux, np.where(
            has_valid_error, galaxies.flux_errors, to_flux(self.depths)
        ) / unit_flux

    def compute_flags(self, galaxies: Galaxies) -> Array:
        """Return each galaxy's bitmask of NON_DETECTION, NOT_OBSERVED, NO_PHOTOMETRY and BAD_ERROR.

        Parameters
        ----------
        galaxies
            Measurements in these bands.
        """
        detected, unobserved = np.isfinite(galaxies.magnitudes), np.isnan(galaxies.magnitudes)
        has_valid_error = (galaxies.errors > 0) & (galaxies.errors <= BAD_ERROR_THRESHOLD)
        return (
            Flag.NON_DETECTION.to_bitmask((~detected & ~unobserved).any(axis=1))
            | Flag.NOT_OBSERVED.to_bitmask(unobserved.any(axis=1))
            | Flag.NO_PHOTOMETRY.to_bitmask(~detected.any(axis=1))
            | Flag.BAD_ERROR.to_bitmask((detected & ~has_valid_error).any(axis=1) & bool(self.options.err_bands))
        )

    def compute_asinh_magnitudes(self, galaxies: Galaxies) -> tuple[Array, Array]:
        """Return the `magnitudes` and `errors` of `Photometry`, each of shape (rows, bands).

        Parameters
        ----------
        galaxies
            Measurements in these bands.
        """
        flux, flux_errors = self.compute_scaled_fluxes(galaxies, self.softening_magnitudes)
        slope = 1 / np.sqrt(flux**2 + 4)
        errors = np.where(np.isnan(flux), self.median_errors, POGSON_FACTOR * flux_errors * slope).clip(
            MIN_MAGNITUDE_ERROR, MAX_MAGNITUDE_ERROR
        )
        magnitudes = self.softening_magnitudes - POGSON_FACTOR * np.log(flux / 2 + 0.5 / slope)
        return np.ascontiguousarray(magnitudes, np.float32), np.ascontiguousarray(errors, np.float32)

    def clean_photometry(self, galaxies: Galaxies) -> Photometry:
        """Convert fluxes to asinh magnitudes, replace invalid errors and flag anomalous measurements.

        Parameters
        ----------
        galaxies
            Measurements in these bands.
        """
        return Photometry(
            *self.compute_asinh_magnitudes(galaxies), self.compute_flags(galaxies), compute_fingerprints(galaxies)
        )


def compute_fingerprints(galaxies: Galaxies) -> GalaxyFingerprints:
    """Return the values that identify galaxies in duplicate matching.

    Parameters
    ----------
    galaxies
        Galaxies to identify. Their unadapted photometry is used, so adaptation does not change the result.
    """
    unadapted = galaxies.unadapted
    return GalaxyFingerprints(unadapted.magnitudes, unadapted.errors, compute_id_keys(galaxies.ids, len(galaxies)))


def _estimate_depth_and_median_error(galaxies: Galaxies, band_index: int) -> tuple[float, float]:
    """Return a band's median 1σ depth and median error, in magnitudes.

    Without valid errors, the depth is 1 mag fainter than the faintest detection. Without detections, it is NaN.
    """
    magnitudes, errors = galaxies.magnitudes[:, band_index], galaxies.errors[:, band_index]
    detected = np.isfinite(magnitudes)
    is_valid = detected & (errors > 0) & (errors < np.inf)
    if is_valid.any():
        return np.median(magnitudes[is_valid] - 2.5 * np.log10(errors[is_valid] / POGSON_FACTOR)), np.median(
            errors[is_valid]
        )
    return magnitudes[detected].max() + 1 if detected.any() else np.nan, MIN_MAGNITUDE_ERROR
