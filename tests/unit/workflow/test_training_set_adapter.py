"""Offsets, noise and weights that `TrainingSetAdapter` estimates, against simulations with known values."""

import numpy as np
import pytest
from adaptation_helpers import TRAINING_SET, adapt_training_set, evaluate_offsets_at
from helpers import copy_rows
from simulation import BAND_OPTIONS, simulate_catalogue

from rail.afterburner.adaptation.goodness_of_fit import ExcessNoise
from rail.afterburner.errors import InputError
from rail.afterburner.io import adapted_catalogue


@pytest.mark.parametrize("offsets", [[0, 0, 0.05, 0, 0], [0.3, -0.3, 0, 0.2, -0.1], [-0.9, 0.1, -0.15, -0.37, -0.53]])
def test_offset_fit_on_shifted_survey_recovers_colour_offsets_within_errors(offsets):
    _, adaptation = adapt_training_set(simulate_catalogue(4000, 2, offsets=offsets))
    residuals = adaptation.survey_zero_points.offsets[0] - offsets
    assert np.abs(np.diff(residuals)).max() < 0.01
    assert (np.abs(residuals - residuals.mean()) < 4 * adaptation.offset_errors).all()
    assert adaptation.offset_errors.max() < 0.01
    assert len(adaptation.survey_zero_points.sky_partition) == len(adaptation.field_zero_points.sky_partition) == 1
    assert adaptation.survey_zero_points.colour_terms is None


@pytest.mark.parametrize("population", ["all", "red", "blue", "bright", "narrow"])
def test_offset_fit_on_different_population_applies_no_correction(population):
    survey = simulate_catalogue(12_000, 2)
    colour = survey["mag_g"] - survey["mag_i"]
    rows_by_population = {
        "all": slice(4000),
        "red": colour > np.quantile(colour, 0.75),
        "blue": colour < np.quantile(colour, 0.25),
        "bright": survey["mag_i"] < 22.3,
        "narrow": np.abs(survey["redshift"] - 0.6) < 0.1,
    }
    assert not adapt_training_set(copy_rows(survey, rows_by_population[population]))[
        1
    ].survey_zero_points.corrected_band_mask.any()


def test_offset_fit_with_narrow_training_population_is_unbiased():
    spectra, offsets = simulate_catalogue(6000, 1), [0, 0.1, 0, 0, -0.05]
    _, adaptation = adapt_training_set(
        simulate_catalogue(5000, 2, offsets=offsets), copy_rows(spectra, spectra["redshift"] > 0.5)
    )
    np.testing.assert_allclose(np.diff(adaptation.survey_zero_points.offsets[0]), np.diff(offsets), atol=0.02)
    assert adaptation.excess_noise == ExcessNoise()


def test_offset_fit_with_shifted_tile_and_field_recovers_local_offsets():
    def compute_tile_offsets(ra, dec):
        return np.outer((ra > 150.5) & (dec > 0.5), [0, 0, 0.08, 0, 0])

    first_field, second_field = (
        simulate_catalogue(3000, 1, ra=359.5),
        simulate_catalogue(2000, 3, ra=35.0, offsets=[0, 0.2, 0, 0, -0.12]),
    )
    spectra = {name: np.append(first_field[name], second_field[name]) for name in first_field}
    spectra["ra"] %= 360
    _, adaptation = adapt_training_set(simulate_catalogue(8000, 2, offsets=compute_tile_offsets), spectra)
    field_difference = evaluate_offsets_at(adaptation.field_zero_points, 35.5, 0.5) - evaluate_offsets_at(
        adaptation.field_zero_points, 359.8, 0.5
    )
    np.testing.assert_allclose(np.diff(field_difference), np.diff([0, 0.2, 0, 0, -0.12]), atol=0.015)
    for ra, dec in ((150.2, 0.2), (150.2, 0.8), (150.8, 0.2)):
        tile_difference = evaluate_offsets_at(adaptation.survey_zero_points, 150.8, 0.8) - evaluate_offsets_at(
            adaptation.survey_zero_points, ra, dec
        )
        np.testing.assert_allclose(np.diff(tile_difference), np.diff([0, 0, 0.08, 0, 0]), atol=0.015)
    survey_field_difference = evaluate_offsets_at(adaptation.survey_zero_points, 150.2, 0.2) - evaluate_offsets_at(
        adaptation.field_zero_points, 0.2, 0.5
    )
    np.testing.assert_allclose(np.diff(survey_field_difference), 0, atol=0.015)
    for outside_position in ((20.0, -40.0), (np.nan, np.nan)):
        np.testing.assert_array_equal(
            evaluate_offsets_at(adaptation.survey_zero_points, *outside_position),
            adaptation.survey_zero_points.offsets[0],
        )


def test_depth_matching_with_nonuniform_depth_reproduces_survey_noise():
    survey = simulate_catalogue(4000, 2, depth_reduction=np.random.default_rng(0).choice([0.5, 1.5], 4000))
    table, adaptation = adapt_training_set(survey)
    assert (adaptation.noise_model.depth_change_signs == 1).all()
    assert not adaptation.survey_zero_points.offsets.any()
    quantile_levels = (0.1, 0.35, 0.65, 0.9)
    for name in ("mag_err_r", "mag_err_z"):
        np.testing.assert_allclose(
            np.quantile(table[name], quantile_levels), np.quantile(survey[name], quantile_levels), rtol=0.12
        )
    assert np.mean(table["mag_u"] == 99) == pytest.approx(np.mean(survey["mag_u"] == 99), abs=0.01)
    added_noise = table["adapted_flux_mag_r"] - table["measured_flux_mag_r"]
    expected_sigma = np.sqrt(table["adapted_flux_error_mag_r"] ** 2 - table["measured_flux_error_mag_r"] ** 2)
    assert np.std(added_noise[expected_sigma > 0] / expected_sigma[expected_sigma > 0]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("depth_loss", [0.0, -1.0])
def test_depth_matching_with_equal_or_deeper_survey_adds_no_noise(depth_loss):
    table, adaptation = adapt_training_set(simulate_catalogue(4000, 2, depth_reduction=depth_loss))
    assert not adaptation.has_added_noise
    np.testing.assert_array_equal(table["adapted_flux_mag_r"], table["measured_flux_mag_r"])


def test_excess_noise_with_underestimated_errors_recovers_error_factor():
    _, adaptation = adapt_training_set(simulate_catalogue(4000, 2, noise_factor=2))
    assert adaptation.excess_noise.error_factor == pytest.approx(2, abs=0.25)


def test_excess_noise_without_error_columns_measures_magnitude_floor():
    _, adaptation = adapt_training_set(simulate_catalogue(4000, 2, depth_reduction=0.7), err_bands=[])
    assert 0.03 < adaptation.excess_noise.magnitude_floor < 0.15


def test_offset_fit_with_missing_values_recovers_offsets():
    def insert_missing_values(table):
        rng = np.random.default_rng(0)
        return table | {band: np.where(rng.random(4000) < 0.2, -99, table[band]) for band in BAND_OPTIONS["bands"]}

    _, adaptation = adapt_training_set(
        insert_missing_values(simulate_catalogue(4000, 2, offsets=[0, 0.1, 0, 0, 0])),
        insert_missing_values(TRAINING_SET),
    )
    np.testing.assert_allclose(adaptation.survey_zero_points.offsets[0], [0, 0.1, 0, 0, 0], atol=0.02)


def test_importance_weights_for_bright_training_set_match_survey_magnitudes():
    spectra, survey = simulate_catalogue(12_000, 1), simulate_catalogue(4000, 2)
    is_selected = np.random.default_rng(0).random(12_000) < 10 ** (-0.5 * (spectra["mag_i"] - 22))
    table, adaptation = adapt_training_set(survey, copy_rows(spectra, is_selected))
    assert table["mag_i"].mean() < survey["mag_i"].mean() - 0.6
    assert np.average(table["mag_i"], weights=table[adapted_catalogue.SURVEY_WEIGHT_COLUMN]) == pytest.approx(
        survey["mag_i"].mean(), abs=0.06
    )
    assert adaptation.diagnostics.covered_fraction > 0.95
    assert adaptation.diagnostics.effective_sample_size < 0.7 * is_selected.sum()


def test_adaptation_with_reversed_rows_is_identical():
    survey = simulate_catalogue(2000, 2, offsets=[0, 0.1, 0, 0, 0], depth_reduction=0.5)
    expected, actual = (
        adapt_training_set(copy_rows(survey, rows), copy_rows(TRAINING_SET, rows))[0]
        for rows in (slice(None), slice(None, None, -1))
    )
    for name in expected:
        np.testing.assert_array_equal(expected[name], actual[name], err_msg=name)


def test_adaptation_with_too_few_survey_rows_applies_no_correction():
    table, adaptation = adapt_training_set(simulate_catalogue(15, 2, offsets=[0, 0.2, 0, 0, 0], depth_reduction=1))
    assert adaptation.get_effective_adaptation() is None
    assert (table[adapted_catalogue.SURVEY_WEIGHT_COLUMN] == 1).all()


@pytest.mark.parametrize("zero_points", [[0, 0.1, 0, 0, 0], {"mag_g": 0.1}, "0,0.1,0,0,0"])
def test_adaptation_with_explicit_zero_points_uses_them_unchanged(zero_points):
    _, adaptation = adapt_training_set(simulate_catalogue(1000, 2, offsets=[0, 0.12, 0, 0, 0]), zero_points=zero_points)
    np.testing.assert_array_equal(adaptation.survey_zero_points.offsets, [[0, 0.1, 0, 0, 0]])


@pytest.mark.parametrize("options", [{"zero_points": "none", "match_depth": False}, {"preset": "paper"}])
def test_adaptation_when_disabled_leaves_photometry_unchanged(options):
    table, adaptation = adapt_training_set(
        simulate_catalogue(1000, 2, offsets=[0, 0.12, 0, 0, 0], depth_reduction=1), **options
    )
    assert not adaptation.survey_zero_points.offsets.any()
    np.testing.assert_array_equal(table["adapted_flux_mag_g"], table["measured_flux_mag_g"])


@pytest.mark.parametrize(
    ("zero_points", "message"),
    [
        ("automatic", "must be auto, none or offsets"),
        ([0.1], "1 offsets, but there are 5"),
        ({"g": 1}, "names 'g'"),
        ([np.nan] * 5, "within ±10"),
    ],
)
def test_adaptation_with_invalid_zero_points_raises_input_error(zero_points, message):
    with pytest.raises(InputError, match=message):
        adapt_training_set(TRAINING_SET, zero_points=zero_points)


def swap_bands(survey, first, second):
    pairs = [
        (f"{kind}_{a}", f"{kind}_{b}") for kind in ("mag", "mag_err") for a, b in ((first, second), (second, first))
    ]
    return survey | {name: survey[other] for name, other in pairs}


@pytest.mark.parametrize(
    ("survey", "cause"),
    [
        (swap_bands(simulate_catalogue(3000, 2), "g", "r"), "mag_g and mag_r seem to be swapped"),
        (swap_bands(simulate_catalogue(3000, 2), "r", "z"), "mag_r and mag_z seem to be swapped"),
        (simulate_catalogue(3000, 2, noise_factor=4), r"errors that are [34]\.\d times too small"),
        (simulate_catalogue(3000, 2, offsets=[7.5] * 5), "7.5 mag fainter in mag_i. Check its unit"),
        (
            simulate_catalogue(3000, 2, magnitude_limit=26, depth_reduction=-2),
            "of its galaxies in magnitude and colour .minimum 50%., and its median is 2.0 mag",
        ),
    ],
)
def test_adaptation_to_incompatible_survey_raises_input_error_with_cause(survey, cause):
    with pytest.raises(InputError, match=f"{cause}.*set insist"):
        adapt_training_set(survey)
    assert adapt_training_set(survey, insist=True)[1].failure_reason
