"""Colour terms: where two cameras' filters differ, a band's offset depends on the galaxy's colours.

A red galaxy is fainter in a slightly bluer filter, in proportion to its spectral slope at that band. The slope is
defined as the mean of the two colours adjacent to the band, or the single adjacent colour for the first and last bands.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies
from rail.afterburner.utils.arrays import Array, check_model_consistency

COLOUR_TERM_QUANTILES = (0.002, 0.5, 0.998)


def build_slope_matrix(n_bands: int) -> Array:
    """Build the matrix, shape (colours, bands), that maps adjacent colours to the spectral slope at each band.

    Parameters
    ----------
    n_bands
        The number of bands, at least 2.
    """
    adjacency = np.eye(n_bands - 1, n_bands) + np.eye(n_bands - 1, n_bands, 1)
    return np.asarray(adjacency / adjacency.sum(axis=0))


@dataclass(frozen=True)
class ColourTerms:
    """Band offsets that are linear in a galaxy's colours, and zero at the survey's median colours.

    Attributes
    ----------
    band_pairs
        The indices of the two bands of each colour, shape (2, colours).
    colour_quantiles
        The `COLOUR_TERM_QUANTILES` of each colour, shape (3, colours). Colours are clipped to the outer two, beyond
        which the terms were not measured.
    coefficients
        Magnitudes of offset per magnitude of colour, shape (colours, bands). A positive offset means fainter.
    """

    band_pairs: Array
    colour_quantiles: Array
    coefficients: Array

    def __post_init__(self) -> None:
        n_colours, n_bands = self.coefficients.shape
        has_valid_shapes = self.band_pairs.shape == (2, n_colours) and self.colour_quantiles.shape == (3, n_colours)
        check_model_consistency(has_valid_shapes and np.isin(self.band_pairs, np.arange(n_bands)).all(), "colour terms")

    @classmethod
    def from_slope_coefficients(cls, slope_coefficients: Array, band_indices: Array, survey: Galaxies) -> Self:
        """Build colour terms from one coefficient per band.

        Parameters
        ----------
        slope_coefficients
            Magnitudes of offset per magnitude of spectral slope, for each of `band_indices`.
        band_indices
            The bands that have colour terms.
        survey
            Galaxies that are detected in all those bands. They define `colour_quantiles`.
        """
        coefficients = np.zeros((len(band_indices) - 1, survey.flux.shape[1]))
        coefficients[:, band_indices] = build_slope_matrix(len(band_indices)) * slope_coefficients
        colour_quantiles = np.quantile(-np.diff(survey.magnitudes[:, band_indices]), COLOUR_TERM_QUANTILES, axis=0)
        return cls(np.array([band_indices[:-1], band_indices[1:]]), colour_quantiles, coefficients)

    @property
    def slope_coefficients(self) -> Array:
        """Each band's offset in magnitudes per magnitude of spectral slope at that band."""
        return np.asarray(self.coefficients.sum(axis=0))

    def evaluate_offsets(self, galaxies: Galaxies) -> Array:
        """Compute each galaxy's offsets in magnitudes, shape (rows, bands).

        Parameters
        ----------
        galaxies
            Survey photometry. Fluxes are floored at their 1σ errors, and a missing colour is replaced by the median.
        """
        flux = np.where(np.isnan(galaxies.flux), np.nan, np.fmax(galaxies.flux, galaxies.flux_errors).clip(min=0))
        with np.errstate(all="ignore"):
            colours = POGSON_FACTOR * np.log(flux[:, self.band_pairs[1]] / flux[:, self.band_pairs[0]])
        lower, median, upper = self.colour_quantiles
        # einsum sums each row separately, whereas the rounding of a matrix product depends on the row count.
        return np.einsum("nc,cb->nb", np.nan_to_num(colours.clip(lower, upper) - median), self.coefficients)

    def select_bands(self, band_indices: Array) -> Self:
        """Restrict the terms to a subset of the bands, dropping the colours that involve any other band.

        Parameters
        ----------
        band_indices
            The bands to keep, in their new order.
        """
        new_indices = np.full(self.coefficients.shape[1], -1)
        new_indices[band_indices] = np.arange(len(band_indices))
        colour_mask = (new_indices[self.band_pairs] >= 0).all(axis=0)
        band_pairs, coefficients = (
            new_indices[self.band_pairs[:, colour_mask]],
            self.coefficients[np.ix_(colour_mask, band_indices)],
        )
        return replace(
            self,
            band_pairs=band_pairs,
            colour_quantiles=self.colour_quantiles[:, colour_mask],
            coefficients=coefficients,
        )
