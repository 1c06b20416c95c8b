"""The galaxy population beside spectra that are few or bright, on simulated surveys."""

import numpy as np
import pytest
from helpers import SMALL_NNC_OPTIONS, SMALL_REFINER_OPTIONS, copy_rows, drop_columns, has_flag, make_quiet_stage
from population_helpers import BAND_OPTIONS, FILTER_NAMES, SMALL_POPULATION_OPTIONS, simulate_table

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner.io.models import load_population, save_model
from rail.afterburner.population.grids import CONTINUUM_KNOTS, SED_BASIS
from rail.afterburner.utils.metrics import compute_point_metrics


@pytest.fixture(scope="module")
def table():
    return simulate_table(3000, 2)


@pytest.fixture(scope="module")
def bright_spectra():
    return simulate_table(600, 3, faint_limit=21.5)


@pytest.fixture(scope="module")
def adapted_table(bright_spectra, table):
    options = BAND_OPTIONS | {"population": "auto", "filters": FILTER_NAMES, "simulated_galaxies": 500_000}
    stage = make_quiet_stage(stages.SurveyAdapter, **options, hdf5_groupname="")
    return stage.adapt(bright_spectra, drop_columns(table, "redshift")).data


@pytest.fixture(scope="module")
def model(adapted_table):
    return ab.fit(
        adapted_table, **BAND_OPTIONS, tpz={"n_trees": 40}, refiner=SMALL_REFINER_OPTIONS, nnc=SMALL_NNC_OPTIONS
    )


def test_galaxies_far_fainter_than_the_spectra_get_the_populations_redshifts(model, table):
    prediction, is_faint = model.predict(table), table["mag_i"] > 23
    metrics = compute_point_metrics(prediction["zphot"][is_faint], table["redshift"][is_faint])
    assert metrics["nmad"] < 0.04
    inlier_probability = prediction.get_pdfs().compute_inlier_probability(prediction["zphot"], 0.15)
    assert metrics["outliers"] == pytest.approx(1 - inlier_probability[is_faint].mean(), abs=0.02)
    assert not prediction["spectroscopic_support"][is_faint].any()
    assert np.median(prediction["confidence"][is_faint]) > 0.9


def test_accuracy_limit_selects_no_galaxy_that_spectra_cannot_check(model, table):
    prediction, is_faint = model.predict(table, max_outlier_rate=0.05), table["mag_i"] > 23
    assert prediction["selected"][table["mag_i"] < 21].mean() > 0.8
    assert not prediction["selected"][is_faint].any()
    assert has_flag(prediction["flags"][is_faint], Flag.UNREPRESENTED | Flag.FAR_FROM_TRAINING).all()


def test_each_spectrum_is_predicted_by_the_fit_that_did_not_use_it(model, bright_spectra):
    hashes = model.preprocessor.transform(model.predict(bright_spectra).galaxies).magnitude_hashes
    memberships = [np.isin(hashes, fold) for fold in model.refiner.population_blend.emulator.fold_hashes]
    assert (memberships[0] != memberships[1]).mean() > 0.99
    assert memberships[0].mean() == pytest.approx(0.5, abs=0.02)


def test_twenty_spectra_inform_the_population_and_are_otherwise_refused(table):
    spectra = simulate_table(20, 4)
    with pytest.raises(InputError, match="its filters, the galaxy population needs no spectra"):
        ab.fit(spectra, table, **BAND_OPTIONS)
    model = ab.fit(spectra, table, **SMALL_POPULATION_OPTIONS | {"simulated_galaxies": 200_000})
    assert "fitted to 20 spectra" in str(model)
    assert compute_point_metrics(model.predict(table)["zphot"], table["redshift"])["nmad"] < 0.045


def test_refusal_for_bright_spectra_names_the_filters(bright_spectra, table):
    with pytest.raises(InputError, match="With the option filters"):
        ab.fit(bright_spectra, copy_rows(table, table["mag_i"] > 21), **BAND_OPTIONS, augment=False)


def test_modeler_recovers_a_change_of_the_seds():
    change = np.zeros(len(SED_BASIS), np.float32)
    change[: len(CONTINUUM_KNOTS)] = -0.15 * (np.abs(CONTINUUM_KNOTS - 2950) < 500)
    spectra = simulate_table(4000, 5, parameter_changes={"shared_correction": change})
    population = (
        make_quiet_stage(stages.PopulationModeler, **BAND_OPTIONS, filters=FILTER_NAMES).fit_model(spectra).data
    )
    save_model(population, "population.npz")
    fitted, initial = (load_population(source).parameters for source in ("population.npz", "auto"))
    differences = (fitted["shared_correction"] - initial["shared_correction"])[: len(CONTINUUM_KNOTS)]
    differences += (fitted["correction"] - initial["correction"]).mean(axis=0)
    is_changed, is_observed = change[: len(CONTINUUM_KNOTS)] < 0, np.abs(CONTINUUM_KNOTS - 3800) < 2000
    recovered_change = differences[is_changed].mean() - differences[is_observed & ~is_changed].mean()
    assert 0.6 < recovered_change / -0.15 < 1.1  # The prior shrinks it, and the factors and zero points share it.
