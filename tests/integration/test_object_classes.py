"""Stars and quasars in a simulated survey, whose training set has only galaxies."""

import numpy as np
import pytest
from helpers import drop_columns, has_flag
from population_helpers import SMALL_POPULATION_OPTIONS, simulate_table
from simulation import BAND_OPTIONS, concatenate_catalogues, simulate_catalogue

import rail.afterburner as ab
from rail.afterburner.adaptation.class_prior import SIZE_FEATURE
from rail.afterburner.adaptation.messages import describe_adaptation
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner.utils.arrays import take_rows

CLASS_COUNTS = {"parameters": 2400, "stars": 450, "quasars": 150}
CLASSES = np.repeat(list(CLASS_COUNTS), list(CLASS_COUNTS.values()))
IS_GALAXY, IS_STAR, IS_QUASAR = (name == CLASSES for name in CLASS_COUNTS)
EXTENDEDNESS = (IS_GALAXY ^ (np.arange(len(CLASSES)) % 25 == 0)).astype(float)


@pytest.fixture(scope="module")
def table():
    parts = [
        simulate_table(count, seed, faint_limit=23.5, object_class=name)
        for seed, (name, count) in enumerate(CLASS_COUNTS.items(), 10)
    ]
    table = concatenate_catalogues(parts)
    return table | {"redshift": np.where(IS_STAR, 0, table["redshift"]), "object_id": np.arange(len(CLASSES))}


@pytest.fixture(scope="module")
def model(table):
    return ab.fit(
        simulate_table(1500, 3, faint_limit=23.5), drop_columns(table, "redshift"), **SMALL_POPULATION_OPTIONS
    )


@pytest.fixture(scope="module")
def result(model, table):
    return model.predict(table)


def test_stars_and_quasars_are_found_and_counted(model, result):
    columns = result.to_pandas()
    assert (columns["p_star"][IS_STAR] > 0.5).mean() > 0.85
    assert (columns["p_quasar"][IS_QUASAR] > 0.5).mean() > 0.5
    assert (columns[["p_star", "p_quasar"]][IS_GALAXY] > 0.5).mean().max() < 0.02
    np.testing.assert_allclose(model.adaptation.class_prior.mean_fractions, [0.8, 0.15, 0.05], atol=0.02)


def test_stars_are_in_no_bin_and_leave_the_zero_points_unbiased(model, table):
    prediction = model.predict(table, min_confidence=0.0)
    is_flagged = has_flag(prediction["flags"], Flag.STAR)
    np.testing.assert_array_equal(is_flagged, prediction["p_star"] > 0.5)
    assert (prediction["tomo_bin_index"][is_flagged] < 0).all()
    assert np.abs(model.adaptation.survey_zero_points.offsets[0]).max() < 0.015


def test_accuracy_limit_and_nz_hold_with_stars(model, table):
    prediction, redshift = model.predict(table, max_outlier_rate=0.03), table["redshift"]
    is_outlier = np.abs(prediction["zphot"] - redshift) > 0.15 * (1 + redshift)
    assert prediction["selected"][IS_GALAXY].mean() > 0.6
    assert is_outlier[prediction["selected"]].mean() < 0.03
    nz = prediction.nz()
    true_means = [redshift[prediction["tomo_bin_index"] == index].mean() for index in range(len(nz))]
    assert np.isfinite(nz.mean_error).sum() >= 3
    assert np.nanmax(np.abs(nz.mean - true_means) / nz.mean_error) < 3


def test_probable_quasars_get_a_quasars_pdf(result, table):
    rows = np.flatnonzero(IS_QUASAR & (result["p_quasar"] > 0.8))
    levels = result.get_pdfs(rows).cdf(table["redshift"][rows])
    assert np.mean((levels > 0.025) & (levels < 0.975)) > 0.8
    assert np.median(np.abs(result["zphot"][rows] / table["redshift"][rows] - 1)) < 0.25
    assert has_flag(result["flags"][rows], Flag.UNREPRESENTED).all()


def test_explanation_and_summary_name_the_classes(result):
    assert "It is a star with a probability of 100%" in str(result.explain(row=int(result["p_star"].argmax())))
    assert "are quasars, by their colours" in " ".join(describe_adaptation(result.model.adaptation, list("ugrizy")))


def count_class_errors(prediction):
    return np.sum((prediction["p_star"] + prediction["p_quasar"] > 0.5) == IS_GALAXY)


@pytest.fixture(scope="module")
def sized_model(model, table):
    return model.adapt(table | {"refExtendedness": EXTENDEDNESS})


def test_extendedness_column_improves_the_classification(sized_model, result, table):
    sized_result = sized_model.predict(table | {"refExtendedness": EXTENDEDNESS})
    assert count_class_errors(sized_result) < 0.75 * count_class_errors(result)


def test_sizes_with_another_meaning_are_rejected_until_the_model_is_adapted(sized_model, result, table):
    inverted_table = table | {"refExtendedness": 1 - EXTENDEDNESS}
    with pytest.raises(InputError, match="separates stars from galaxies differently"):
        sized_model.predict(inverted_table)
    adapted_result = sized_model.adapt(inverted_table).predict(inverted_table)
    assert count_class_errors(adapted_result) < 0.75 * count_class_errors(result)


def test_survey_that_is_cut_on_its_sizes_is_accepted(sized_model, table):
    extended_table = take_rows(table | {"refExtendedness": EXTENDEDNESS}, np.flatnonzero(EXTENDEDNESS))
    assert (sized_model.predict(extended_table)["p_star"] > 0.5).mean() < 0.02


def test_sizes_are_learnt_for_a_known_survey_with_few_stars(model):
    survey = simulate_table(2000, 20, faint_limit=23.5)
    adapted_model = model.adapt(survey).adapt(survey | {"refExtendedness": EXTENDEDNESS[:2000]})
    assert SIZE_FEATURE in adapted_model.adaptation.class_prior.feature_likelihoods


def test_adapting_to_a_survey_without_stars_measures_its_own_fractions(model):
    adapted_model = model.adapt(simulate_table(2000, 20, faint_limit=23.5))
    assert adapted_model.adaptation.class_prior.mean_fractions[0] > 0.99


def test_model_without_a_population_has_unknown_classes(prediction):
    assert prediction.to_pandas()[["p_star", "p_quasar"]].isna().all(axis=None)


def test_size_column_is_rejected_if_absent_or_without_a_population(table):
    with pytest.raises(InputError, match="Check size_col"):
        ab.fit(survey=table, size_col="radius", **SMALL_POPULATION_OPTIONS)
    with pytest.raises(InputError, match="size_col needs the population"):
        ab.fit(simulate_catalogue(100, 1), simulate_catalogue(100, 2), size_col="ra", **BAND_OPTIONS)
