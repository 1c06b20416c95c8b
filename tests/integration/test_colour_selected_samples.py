"""Adaptation with colour-selected surveys and training fields: a selection must not be fitted as an offset."""

import numpy as np
import pytest
from adaptation_helpers import adapt_training_set, evaluate_offsets_at
from helpers import SMALL_CHAIN_OPTIONS, copy_rows
from simulation import BAND_OPTIONS, concatenate_catalogues, drop_redshifts, simulate_catalogue

import rail.afterburner as ab
from rail.afterburner.adaptation.goodness_of_fit import ExcessNoise
from rail.afterburner.io import adapted_catalogue

OFFSETS = np.array([0, 0.1, 0, -0.05, 0])


def apply_colour_cut(table, fraction, **coefficients):
    """Return the top `fraction` of rows by the linear combination of magnitudes with `coefficients`."""
    values = sum(coefficient * table[f"mag_{band}"] for band, coefficient in coefficients.items())
    return copy_rows(table, values > np.quantile(values, 1 - fraction))


def compute_max_colour_error(adaptation, offsets):
    return np.abs(np.diff(adaptation - offsets)).max()


@pytest.mark.parametrize(
    "coefficients", [{"u": -1, "g": 1}, {"i": 1, "z": -1}, {"i": -1, "z": 1}, {"g": 1, "r": -3, "i": 2}]
)
def test_adaptation_to_colour_selected_survey_finds_no_offset_or_excess_noise(coefficients):
    _, adaptation = adapt_training_set(apply_colour_cut(simulate_catalogue(8000, 2), 0.12, **coefficients))
    assert not adaptation.survey_zero_points.corrected_band_mask.any()
    assert adaptation.excess_noise == ExcessNoise()


@pytest.mark.parametrize("coefficients", [{"i": 1, "z": -1}, {"i": -1, "z": 1}, {"g": 1, "r": -3, "i": 2}])
def test_adaptation_to_shifted_colour_selected_survey_recovers_offsets_within_errors(coefficients):
    _, adaptation = adapt_training_set(
        apply_colour_cut(simulate_catalogue(8000, 2, offsets=OFFSETS), 0.12, **coefficients)
    )
    residuals = adaptation.survey_zero_points.offsets[0] - OFFSETS
    assert adaptation.survey_zero_points.corrected_band_mask.any()
    assert (np.abs(residuals - residuals.mean()) < 4 * adaptation.offset_errors).all()
    assert adaptation.offset_errors.max() < 0.03


def test_adaptation_of_colour_selected_spectra_to_small_survey_finds_no_offset():
    _, adaptation = adapt_training_set(
        simulate_catalogue(500, 2), apply_colour_cut(simulate_catalogue(8000, 1), 0.4, g=1, r=-1), insist=True
    )
    assert not adaptation.survey_zero_points.corrected_band_mask.any()


@pytest.mark.parametrize("offsets", [0 * OFFSETS, OFFSETS])
def test_adaptation_with_colour_selected_training_field_recovers_field_offsets(offsets):
    spectra = concatenate_catalogues(
        [
            simulate_catalogue(2000, 1),
            apply_colour_cut(simulate_catalogue(20_000, 3, ra=35.0, offsets=offsets), 0.3, g=-1, r=1),
        ]
    )
    table, adaptation = adapt_training_set(simulate_catalogue(3000, 2), spectra)
    assert (
        compute_max_colour_error(
            evaluate_offsets_at(adaptation.field_zero_points, 35.5, 0.5)
            - evaluate_offsets_at(adaptation.field_zero_points, 150.5, 0.5),
            offsets,
        )
        < 0.025
    )
    assert (
        compute_max_colour_error(
            evaluate_offsets_at(adaptation.survey_zero_points, 150.5, 0.5),
            evaluate_offsets_at(adaptation.field_zero_points, 150.5, 0.5),
        )
        < 0.01
    )
    np.testing.assert_array_equal(table[adapted_catalogue.SELECTION_COLUMN], table["ra"] < 100)


def test_stored_model_with_colour_selected_field_measures_offsets_against_uncut_field(tmp_path):
    spectra = concatenate_catalogues(
        [simulate_catalogue(1500, 1), apply_colour_cut(simulate_catalogue(15_000, 3, ra=35.0), 0.2, i=1, z=-1)]
    )
    ab.fit(
        spectra, drop_redshifts(simulate_catalogue(1000, 4)), augment=False, **BAND_OPTIONS, **SMALL_CHAIN_OPTIONS
    ).save(tmp_path / "model.npz")
    model = ab.load(tmp_path / "model.npz")
    assert np.bincount(model.preprocessor.stored_sample.selections).tolist() == [1500, 3000]
    adaptation = model.adapt(drop_redshifts(simulate_catalogue(3000, 2, offsets=OFFSETS)), progress=False).adaptation
    assert compute_max_colour_error(adaptation.survey_zero_points.offsets[0], OFFSETS) < 0.01


def test_adaptation_with_shallower_tile_recovers_tile_offsets():
    def compute_tile_offsets(ra, dec):
        return np.outer(ra > 150.5, OFFSETS) + np.outer(dec > 0.5, [0, 0, 0.06, 0, 0])

    catalogues = [
        simulate_catalogue(10_000, seed, offsets=compute_tile_offsets, depth_reduction=loss)
        for seed, loss in ((2, 0.0), (3, 1.0))
    ]
    survey = concatenate_catalogues(
        [copy_rows(catalogues[0], catalogues[0]["dec"] < 0.5), copy_rows(catalogues[1], catalogues[1]["dec"] > 0.5)]
    )
    _, adaptation = adapt_training_set(survey)
    for ra, dec in ((150.2, 0.2), (150.2, 0.8), (150.8, 0.2), (150.8, 0.8)):
        assert (
            compute_max_colour_error(
                evaluate_offsets_at(adaptation.survey_zero_points, ra, dec),
                compute_tile_offsets(np.array([ra]), np.array([dec]))[0],
            )
            < 0.02
        )
