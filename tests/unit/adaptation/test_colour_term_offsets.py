"""Evaluation and band selection of `ColourTerms`."""

from dataclasses import replace

import numpy as np
import pytest

from rail.afterburner.adaptation.colour_terms import ColourTerms
from rail.afterburner.photometry.galaxies import Galaxies, to_flux

# The offset of band 1 of 3 is 0.1 times the mean deviation of its two colours from their medians, 1 and 0.5.
MIDDLE_BAND_TERMS = ColourTerms(
    np.array([[0, 1], [1, 2]]), np.array([[0, -1], [1, 0.5], [2, 1.5]]), np.array([[0, 0.05, 0], [0, 0.05, 0]])
)


@pytest.mark.parametrize(
    ("magnitudes", "expected"),
    [
        ([23.5, 22.5, 22], 0),
        ([24, 22.5, 21.5], 0.05),
        ([np.nan, 22.5, 21.5], 0.025),  # Not observed: the median colour.
        ([np.inf, 23.5, 23], 0.025),  # Not detected: the flux of 1σ.
        ([24, 19, 18.5], 0.05),  # Clipped to the fitted colour range.
        ([np.inf, np.nan, np.inf], 0),
    ],
)
def test_evaluate_offsets_with_missing_or_extreme_colours_is_bounded(magnitudes, expected):
    galaxy = Galaxies(to_flux(np.array([magnitudes])), np.full((1, 3), to_flux(25.0)))
    np.testing.assert_allclose(MIDDLE_BAND_TERMS.evaluate_offsets(galaxy), [[0, expected, 0]], atol=1e-12)
    assert np.isfinite(MIDDLE_BAND_TERMS.evaluate_offsets(replace(galaxy, flux_errors=np.full((1, 3), np.nan)))).all()


def test_select_bands_with_subset_keeps_terms_of_remaining_colours():
    galaxy = Galaxies(to_flux(np.array([[21.5, 22.5]])), np.ones((1, 2)))
    np.testing.assert_allclose(MIDDLE_BAND_TERMS.select_bands(np.array([2, 1])).evaluate_offsets(galaxy), [[0, 0.025]])
    np.testing.assert_array_equal(MIDDLE_BAND_TERMS.select_bands(np.array([0, 2])).evaluate_offsets(galaxy), [[0, 0]])
