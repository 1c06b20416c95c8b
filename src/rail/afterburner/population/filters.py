"""Filter curves, and the linear map from a rest-frame SED to its photometry at each redshift."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.population.grids import (
    CELL_WAVELENGTHS,
    EMISSION_LINE_GROUPS,
    LOG_WAVELENGTH_EDGES,
    ZETA_NODES,
)
from rail.afterburner.utils.arrays import Array

EFFECTIVE_WAVELENGTH_RANGE = (1300.0, 50_000.0)  # In Å. Dust emission, which is not modelled, dominates beyond it.
LINE_HALF_WIDTH = 0.004  # In ln λ. It makes a line's photometry linear between redshift nodes.
LYMAN_LIMIT = 912.0
# Madau (1995): the optical depth of each line of the series is its coefficient × (observed / line wavelength)^3.46.
LYMAN_SERIES_COEFFICIENTS = {1215.7: 3.6e-3, 1025.7: 1.7e-3, 972.5: 1.2e-3, 949.7: 9.3e-4}
LYMAN_CONTINUUM_OPTICAL_DEPTH = 2.5  # Of the galaxy and the intergalactic medium together.


@dataclass(frozen=True, eq=False)
class FilterCurve:
    """The transmission of a photon-counting system, at ascending wavelengths in Å."""

    name: str
    wavelengths: Array
    transmission: Array

    def __post_init__(self) -> None:
        is_valid = np.isfinite([self.wavelengths, self.transmission]).all() and len(self.wavelengths) > 1
        if not (is_valid and self.wavelengths[0] > 0 and self.transmission.max() > 0):
            raise InputError(f"Filter {self.name} needs two or more positive wavelengths with finite transmissions.")
        if not EFFECTIVE_WAVELENGTH_RANGE[0] < self.effective_wavelength < EFFECTIVE_WAVELENGTH_RANGE[1]:
            raise InputError(
                f"Filter {self.name} has an effective wavelength of {self.effective_wavelength:,.6g} Å, but the "
                f"population covers {EFFECTIVE_WAVELENGTH_RANGE[0]:,.0f} to {EFFECTIVE_WAVELENGTH_RANGE[1]:,.0f} Å. "
                "Give its wavelengths in Å, or omit the band."
            )

    @property
    def effective_wavelength(self) -> float:
        """The transmission-weighted geometric mean wavelength, in Å."""
        log_wavelengths = np.log(self.wavelengths)
        weights = self.transmission.clip(min=0) * np.gradient(log_wavelengths)
        return float(np.exp(np.average(log_wavelengths, weights=weights)))

    def integrate_transmission(self, log_wavelengths: Array) -> Array:
        """Return the fraction of ∫ T d ln λ that lies below each wavelength.

        Parameters
        ----------
        log_wavelengths
            Observed values of ln(λ / Å), of any shape.
        """
        edges = np.linspace(np.log(self.wavelengths[0]), np.log(self.wavelengths[-1]), 5000)
        transmission = np.interp(np.exp((edges[1:] + edges[:-1]) / 2), self.wavelengths, self.transmission.clip(min=0))
        return np.interp(log_wavelengths, edges, np.append(0, np.cumsum(transmission) / transmission.sum()))


def compute_igm_transmission(rest_wavelengths: Array, zeta: Array) -> Array:
    """Compute the mean transmission of the intergalactic medium, shape (redshifts, wavelengths).

    Parameters
    ----------
    rest_wavelengths
        In Å.
    zeta
        The sources' ln(1 + z).
    """
    observed = np.outer(np.exp(zeta), rest_wavelengths)
    optical_depth = LYMAN_CONTINUUM_OPTICAL_DEPTH * (rest_wavelengths < LYMAN_LIMIT) + sum(
        coefficient * (observed / line) ** 3.46 * (rest_wavelengths < line)
        for line, coefficient in LYMAN_SERIES_COEFFICIENTS.items()
    )
    return np.asarray(np.exp(-optical_depth))


def compute_response(filters: Sequence[FilterCurve], zeta: Array = ZETA_NODES) -> Array:
    """Compute the weights that turn an SED vector into each band's mean f_ν, shape (SED elements, redshifts, bands).

    Parameters
    ----------
    filters
        The curve of each band.
    zeta
        The values of ln(1 + z).
    """
    igm_transmission, band_responses = compute_igm_transmission(CELL_WAVELENGTHS, zeta), []
    for curve in filters:
        columns = [np.diff(curve.integrate_transmission(zeta[:, None] + LOG_WAVELENGTH_EDGES)) * igm_transmission]
        for lines in EMISSION_LINE_GROUPS.values():
            wavelengths, flux_ratios = np.array(list(lines.items())).T
            centres = zeta[:, None] + np.log(wavelengths)
            fractions = np.subtract(
                *curve.integrate_transmission(np.add.outer([LINE_HALF_WIDTH, -LINE_HALF_WIDTH], centres))
            )
            # ∫ f_ν d ln λ of a line is its flux divided by its frequency.
            columns.append(fractions @ (flux_ratios * wavelengths / wavelengths[0])[:, None] / (2 * LINE_HALF_WIDTH))
        band_responses.append(np.hstack(columns))
    return np.ascontiguousarray(np.transpose(band_responses), np.float32)
