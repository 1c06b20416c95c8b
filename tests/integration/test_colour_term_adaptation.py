"""Adaptation to a survey whose filters differ from the training set's."""

import numpy as np
import pytest
from helpers import SMALL_CHAIN_OPTIONS, copy_rows, make_quiet_stage
from simulation import BAND_OPTIONS, drop_redshifts, simulate_catalogue

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.adaptation.messages import describe_adaptation
from rail.afterburner.errors import InputError

SLOPE_COEFFICIENTS = [0.0, 0.12, -0.12, 0.06, -0.06]
TRAINING_SET = simulate_catalogue(4000, 1)
SURVEY = simulate_catalogue(4000, 2, ra=30, terms=SLOPE_COEFFICIENTS, offsets=[0, 0.1, 0, 0, -0.05])
SAME_FILTERS_SURVEY = simulate_catalogue(4000, 2, ra=30)


@pytest.fixture(scope="module")
def unadapted_model():
    return ab.fit(TRAINING_SET, **BAND_OPTIONS, **SMALL_CHAIN_OPTIONS)


@pytest.fixture(scope="module")
def adapted_model(unadapted_model):
    return unadapted_model.adapt(drop_redshifts(SURVEY))


def compute_cde_loss(model, survey):
    return model.predict(drop_redshifts(survey)).get_pdfs().compute_metrics(survey["redshift"])["cde_loss"]


def test_adapt_with_different_filters_recovers_and_describes_colour_terms(adapted_model):
    np.testing.assert_allclose(
        adapted_model.adaptation.survey_zero_points.colour_terms.slope_coefficients, SLOPE_COEFFICIENTS, atol=0.03
    )
    assert any(
        line.startswith("Colour terms:")
        for line in describe_adaptation(adapted_model.adaptation, BAND_OPTIONS["bands"])
    )


def test_adapt_with_colour_terms_is_more_accurate_than_offsets_only(unadapted_model, adapted_model):
    offsets_only_model = unadapted_model.adapt(
        drop_redshifts(SURVEY), zero_points=list(adapted_model.adaptation.survey_zero_points.offsets[0])
    )
    assert offsets_only_model.adaptation.survey_zero_points.colour_terms is None
    assert compute_cde_loss(adapted_model, SURVEY) < 0.95 * compute_cde_loss(unadapted_model, SAME_FILTERS_SURVEY)
    assert compute_cde_loss(offsets_only_model, SURVEY) > 0.8 * compute_cde_loss(unadapted_model, SAME_FILTERS_SURVEY)


def test_adapt_with_narrow_training_population_recovers_colour_terms():
    spectra = simulate_catalogue(6000, 1)
    model = ab.fit(copy_rows(spectra, spectra["redshift"] > 0.5), method="tpz", n_trees=10, **BAND_OPTIONS)
    np.testing.assert_allclose(
        model.adapt(drop_redshifts(SURVEY)).adaptation.survey_zero_points.colour_terms.slope_coefficients,
        SLOPE_COEFFICIENTS,
        atol=0.05,
    )


def test_adapt_with_underestimated_errors_fits_no_colour_terms(unadapted_model):
    assert (
        unadapted_model.adapt(
            drop_redshifts(simulate_catalogue(4000, 2, noise_factor=1.7))
        ).adaptation.survey_zero_points.colour_terms
        is None
    )


def test_adapt_with_two_bands_fits_no_colour_terms():
    bands = {option: names[1:3] for option, names in BAND_OPTIONS.items()}
    model = ab.fit(TRAINING_SET, method="tpz", n_trees=10, **bands)
    assert (
        model.adapt(
            drop_redshifts(simulate_catalogue(4000, 2, terms=[0, 0.2, -0.2, 0, 0]))
        ).adaptation.survey_zero_points.colour_terms
        is None
    )


def test_predict_with_mismatched_colour_terms_raises_input_error(unadapted_model, adapted_model):
    for model, survey in ((unadapted_model, SURVEY), (adapted_model, SAME_FILTERS_SURVEY)):
        with pytest.raises(InputError, match=r"it has colour terms.*model\.adapt"):
            model.predict(survey)


def test_stored_model_with_colour_terms_is_independent_of_chunking(adapted_model):
    adapted_model.save("model.npz")
    full_result, rows = adapted_model.predict(SURVEY), np.arange(3999, 0, -80)
    subset_result = ab.load("model.npz").predict(copy_rows(SURVEY, rows), chunk_size=7)
    np.testing.assert_array_equal(subset_result["yvals"], full_result["yvals"][rows])


def test_survey_corrector_with_shifted_tile_removes_colour_terms():
    def compute_tile_offsets(ra, dec):
        return np.outer(ra > 150.5, [0, 0, 0.15, 0, 0])

    survey, expected = (
        simulate_catalogue(6000, 2, terms=SLOPE_COEFFICIENTS, offsets=compute_tile_offsets),
        simulate_catalogue(6000, 2),
    )
    adapter = make_quiet_stage(
        stages.SurveyAdapter, **BAND_OPTIONS, augment=False, output_mode="default", output="adapted.hdf5"
    )
    spectra = adapter.adapt(TRAINING_SET, drop_redshifts(survey)).path
    corrected = make_quiet_stage(stages.SurveyCorrector, **BAND_OPTIONS).correct(spectra, survey).data["photometry"]
    colour_residuals = np.diff([corrected[band] - expected[band] for band in BAND_OPTIONS["bands"]], axis=0)
    assert np.median(np.abs(colour_residuals), axis=1).max() < 0.015


def test_nz_with_small_uncorrected_colour_terms_is_less_biased_than_stacking(unadapted_model):
    survey = simulate_catalogue(8000, 3, terms=0.6 * np.array(SLOPE_COEFFICIENTS))
    result = unadapted_model.tpz.predict(drop_redshifts(survey)).bin(n_bins=5)
    bin_indices = result["tomo_bin_index"]
    true_means, stacked_means = (
        np.bincount(bin_indices, redshifts) / np.bincount(bin_indices)
        for redshifts in (survey["redshift"], result["z_mean"])
    )
    assert np.abs(result.nz().mean - true_means).max() < 0.2 * np.abs(stacked_means - true_means).max()
