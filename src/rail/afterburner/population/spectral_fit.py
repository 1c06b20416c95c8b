"""A population with a survey's filters and calibration, and its best SED for one galaxy."""

from dataclasses import dataclass

import numpy as np

from rail.afterburner.population.filters import FilterCurve, compute_igm_transmission, compute_response
from rail.afterburner.population.grids import (
    CELL_WAVELENGTHS,
    EMISSION_LINE_GROUPS,
    IS_LINE,
    LOG_WAVELENGTH_EDGES,
    find_interpolation_nodes,
)
from rail.afterburner.population.model import LOG_FLUX_PER_MAGNITUDE, compute_factor_means, compute_sed_basis
from rail.afterburner.population.parameters import FACTOR_COUNT, Parameters
from rail.afterburner.utils.arrays import Array

DEFAULT_RELATIVE_ERROR = 0.1  # Of the galaxy's largest flux, for a band without a valid error.


@dataclass(frozen=True)
class FittedSed:
    """The population's best SED for one galaxy at one redshift. Wavelengths are observed, in Å, and f_ν is in nJy.

    Attributes
    ----------
    wavelengths, flux_density
        The SED. Each emission line is spread over its wavelength cell.
    band_wavelengths, model_flux, flux, flux_errors
        Each band's effective wavelength, the SED's flux in it, and the measurement on the population's zero points.
    """

    redshift: float
    wavelengths: Array
    flux_density: Array
    band_wavelengths: Array
    model_flux: Array
    flux: Array
    flux_errors: Array


@dataclass(frozen=True)
class CalibratedPopulation:
    """A population that is fitted to one survey.

    Attributes
    ----------
    bands, filters
        The name and the curve of each band.
    parameters
        Those of the population, and of the survey's calibration and selection. The calibration is in band order.
    prior_scale, spectra_count
        The strength of the fine-tuning, and the number of spectra that it used.
    has_own_filters
        Whether the survey has other filters than the spectra, by name or by its colour terms. The fit is then to its
        uncorrected photometry.
    """

    bands: tuple[str, ...]
    filters: tuple[FilterCurve, ...]
    parameters: Parameters
    prior_scale: float
    spectra_count: int
    has_own_filters: bool

    @property
    def zero_points(self) -> Array:
        """The survey's magnitudes minus the population's, relative to their median, shape (bands,)."""
        return np.asarray(self.parameters["zero_point"] - np.median(self.parameters["zero_point"]))

    def describe_fit(self) -> str:
        """Return a clause on the zero points and the fine-tuning, without a final full stop."""
        offsets = ", ".join(f"{band} {offset:+.3f}" for band, offset in zip(self.bands, self.zero_points, strict=True))
        basis = f"{self.spectra_count:,} spectra, with a prior scale of {self.prior_scale:g}"
        return (
            f"the population is fitted to {basis if self.spectra_count else 'photometry alone'}; zero points {offsets}"
        )

    def fit_sed(self, flux: Array, flux_errors: Array, redshift: float) -> FittedSed | None:
        """Return the component and factors that fit one galaxy best, or None if no band is detected.

        Parameters
        ----------
        flux, flux_errors
            The galaxy's photometry in this population's bands, in nJy.
        redshift
            The redshift at which to fit.
        """
        if not ((flux > 0).any() and redshift >= 0):
            return None
        parameters, zeta = self.parameters, np.log1p([redshift])
        flux_errors = np.where(flux_errors > 0, flux_errors, DEFAULT_RELATIVE_ERROR * np.nanmax(flux))
        flux_errors = np.hypot(
            flux_errors * np.exp(parameters["log_error_scale"]), flux * np.exp(parameters["log_floor"])
        )
        flux, flux_errors = np.array([flux, flux_errors]) * np.exp(self.zero_points * LOG_FLUX_PER_MAGNITUDE)
        basis, response = compute_sed_basis(np, parameters), compute_response(self.filters, zeta)[:, 0]
        factor_means = compute_factor_means(np, parameters)[find_interpolation_nodes(zeta)[0][0]]
        log_derivatives = basis[:, 1:] / basis[:, :1]
        basis = basis * np.exp(np.einsum("kf,kfw->kw", factor_means, log_derivatives))[:, None]

        is_observed = np.isfinite(flux + flux_errors)
        design, targets = (basis @ response / flux_errors)[..., is_observed], (flux / flux_errors)[is_observed]
        amplitudes = (design[:, 0] @ targets / np.square(design[:, 0]).sum(axis=1)).clip(min=1e-30)
        design *= amplitudes[:, None, None]
        normal_matrices = design @ design.mT + np.diag([0.0, *[1.0] * FACTOR_COUNT])
        coefficients = np.linalg.solve(normal_matrices, (design @ targets)[..., None])[..., 0]
        best_index = np.argmax(np.sum(coefficients * (design @ targets), axis=1))
        sed = (amplitudes[best_index] * coefficients[best_index] @ basis[best_index]).clip(min=0)

        flux_density = sed[~IS_LINE] * compute_igm_transmission(CELL_WAVELENGTHS, zeta)[0]
        for strength, lines in zip(sed[IS_LINE], EMISSION_LINE_GROUPS.values(), strict=True):
            wavelengths, flux_ratios = np.array(list(lines.items())).T
            cells = np.searchsorted(LOG_WAVELENGTH_EDGES, np.log(wavelengths)) - 1
            flux_density[cells] += (
                strength * flux_ratios * wavelengths / wavelengths[0] / np.diff(LOG_WAVELENGTH_EDGES)[cells]
            )
        band_wavelengths = np.array([curve.effective_wavelength for curve in self.filters])
        return FittedSed(
            redshift,
            CELL_WAVELENGTHS * (1 + redshift),
            flux_density,
            band_wavelengths,
            sed @ response,
            flux,
            flux_errors,
        )
