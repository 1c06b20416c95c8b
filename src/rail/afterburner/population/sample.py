"""The photometry that the population's likelihood reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.adaptation.noise_model import has_valid_error
from rail.afterburner.adaptation.offset_fit import find_selection_band
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.population.filters import FilterCurve, compute_response
from rail.afterburner.utils.arrays import Array

MIN_REFERENCE_SIGNAL_TO_NOISE = 3.0
MAGNITUDE_RANGE = (10.0, 32.0)
MAX_FLUX_RATIO = 1e4
FAINT_FLUX_QUANTILE, FAINT_RELATIVE_ERROR = 0.1, 0.1  # A band without errors has this relative error at that quantile.


def fill_flux_errors(galaxies: Galaxies) -> Array:
    """Return the flux errors, with each invalid one replaced by that of its band's faint galaxies.

    Parameters
    ----------
    galaxies
        A catalogue.
    """
    is_valid, errors = has_valid_error(galaxies), galaxies.flux_errors.copy()
    for band, flux in enumerate(galaxies.flux.T):
        faint_flux = np.quantile(flux[flux > 0], FAINT_FLUX_QUANTILE) if (flux > 0).any() else np.inf
        faint_errors = errors[is_valid[:, band] & (flux <= faint_flux), band]
        errors[~is_valid[:, band], band] = (
            np.median(faint_errors) if len(faint_errors) else FAINT_RELATIVE_ERROR * faint_flux
        )
    return errors


@dataclass(frozen=True)
class FluxRatioSample:
    """Galaxies' fluxes relative to a reference band, which comes first.

    Attributes
    ----------
    magnitudes
        In the reference band, shape (rows,).
    ratios, ratio_errors
        The fluxes and their errors over the reference flux, shape (rows, bands). An unobserved band has an error of 0.
    zeta
        ln(1 + z), or NaN where it is unknown, shape (rows,).
    row_indices
        Each row's index in the original galaxies.
    """

    magnitudes: Array
    ratios: Array
    ratio_errors: Array
    zeta: Array
    row_indices: Array

    def __len__(self) -> int:
        return len(self.magnitudes)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    @classmethod
    def from_galaxies(cls, galaxies: Galaxies, band_order: Array, redshift: Array | None = None) -> Self:
        """Convert the galaxies that are detected in the reference band.

        Parameters
        ----------
        galaxies
            A catalogue.
        band_order
            The indices of its bands, beginning with the reference band.
        redshift
            The galaxies' redshifts, if they are known.
        """
        flux, errors = galaxies.flux[:, band_order], fill_flux_errors(galaxies)[:, band_order]
        magnitudes = galaxies.magnitudes[:, band_order[0]]
        rows = np.flatnonzero(
            (flux[:, 0] > MIN_REFERENCE_SIGNAL_TO_NOISE * errors[:, 0])
            & (magnitudes > MAGNITUDE_RANGE[0])
            & (magnitudes < MAGNITUDE_RANGE[1])
        )
        ratios, ratio_errors = flux[rows] / flux[rows, :1], errors[rows] / flux[rows, :1]
        is_observed = (np.abs(ratios) < MAX_FLUX_RATIO) & (ratio_errors < MAX_FLUX_RATIO)
        return cls(
            magnitudes[rows].astype(np.float32),
            np.where(is_observed, ratios, 0).astype(np.float32),
            np.where(is_observed, np.maximum(ratio_errors, 1e-4), 0).astype(np.float32),
            np.full(len(rows), np.nan) if redshift is None else np.log1p(redshift[rows]),
            rows,
        )


@dataclass(frozen=True)
class ObservedCatalogue:
    """A catalogue's `sample`, and the `response` of its filters. Both have the catalogue's bands in `band_order`."""

    sample: FluxRatioSample
    response: Array
    band_order: Array

    @classmethod
    def from_galaxies(
        cls,
        galaxies: Galaxies,
        filters: Sequence[FilterCurve],
        redshift: Array | None = None,
        band_order: Array | None = None,
    ) -> Self:
        """Prepare a catalogue for the likelihood.

        Parameters
        ----------
        galaxies, filters
            The photometry in random row order, and the curve of each band.
        redshift
            The galaxies' redshifts, if they are known.
        band_order
            By default the band that limits the catalogue comes first, so that the likelihood is conditioned on it.
        """
        if band_order is None:
            reference_index = find_selection_band(galaxies)
            band_order = np.append(reference_index, np.delete(np.arange(len(filters)), reference_index))
        response = compute_response([filters[index] for index in band_order])
        return cls(FluxRatioSample.from_galaxies(galaxies, band_order, redshift), response, band_order)
