"""Forecasts from an n(z), the search for the best sample, the export of n(z) and the choice of spectra."""

import configparser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sacc
import yaml
from helpers import REPOSITORY_ROOT, copy_rows, make_quiet_stage, read_hdf5_table, write_hdf5_table

import rail.afterburner as ab
from rail import afterburner_stages as stages


@pytest.fixture(scope="module")
def result(adapted, survey):
    return adapted.predict(survey, keep_fraction=0.75)


@pytest.fixture(scope="module")
def nz(result):
    return result.nz(number_density=12)


@pytest.fixture(scope="module")
def best(result):
    return result.optimize_selection(n_bins=3)


def test_nz_forecast_uses_kept_fraction_and_number_density(result, nz):
    assert nz.effective_fractions.sum() == pytest.approx(0.75, abs=0.001)
    forecast = nz.forecast(area=5000)
    assert forecast.options.number_density == 12
    assert 0.001 < forecast.sigma_s8_statistical < forecast.sigma_s8 < 0.01
    assert "5,000 deg², with 12 galaxies" in repr(forecast)
    assert np.isnan(forecast.s8_bias)
    assert nz.forecast(nz).s8_bias == 0
    assert 0 < abs(nz.forecast(result.true_nz(), probes="lensing").s8_bias) < 0.02


def test_nz_forecast_with_empty_bin_omits_it_and_with_bad_input_raises(result, nz):
    forecast = result.bin(bin_edges=[0, 0.8, 3, 4], bin_by="zphot").nz().forecast()
    assert forecast.problems == ["Bin 2 has no n(z), and is omitted."]
    with pytest.raises(ab.InputError, match="nearest is 'area'"):
        nz.forecast(aera=1)
    with pytest.raises(ab.InputError, match="expected one for each of the 5 bins"):
        nz.forecast(result.bin(n_bins=2).true_nz())
    with pytest.raises(ab.InputError, match="no bin has an n"):
        result.select(keep_fraction=0).nz().forecast()


def test_optimize_selection_beats_equal_counts_with_and_without_cut(result, best):
    assert len(best.bin_edges) == 4
    merit = best.nz().forecast().figure_of_merit
    for fraction in (0.75, 1.0):
        assert merit > result.select(keep_fraction=fraction).bin(n_bins=3).nz().forecast().figure_of_merit
    assert np.isfinite(best.nz().mean_error).all()
    with pytest.raises(ab.InputError, match="bin_edges conflicts with optimize_selection"):
        result.optimize_selection(bin_edges=[0, 1])


def test_summarize_catalog_with_optimize_selection_matches_python(adapted, survey):
    catalog = pytest.importorskip("lsdb").from_dataframe(pd.DataFrame(survey), partition_rows=400)
    summary = ab.summarize_catalog(adapted, catalog, optimize_selection=True, n_bins=2)
    expected = summary.model.predict(survey).optimize_selection(n_bins=2)
    np.testing.assert_array_equal(summary.bin_edges, expected.bin_edges)
    np.testing.assert_allclose(summary.nz.mean, expected.nz().mean, atol=1e-6)
    assert summary.catalog.compute()["selected"].sum() == expected["selected"].sum()


@pytest.mark.parametrize("survey_path", ["survey/0.hdf5", "survey"])
def test_command_with_optimize_selection_matches_python_and_plots_forecast(command, adapted, survey, survey_path):
    adapted.save("model.npz")
    Path("survey").mkdir()
    write_hdf5_table("survey/0.hdf5", survey)
    flags = ["--models=model.npz", "--apply", survey_path, "--optimize-selection", "--area=5000", "--max-search-bins=3"]
    assert command(*flags, "--keep-fraction=0.5") == 1
    assert command(*flags, "--n-bins=2", "--set=forecast=true") == 0
    expected, nz = ab.load("out").predict(survey).optimize_selection(n_bins=2, area=5000), ab.Nz.read("out")
    np.testing.assert_array_equal(nz.edges, expected.bin_edges)
    np.testing.assert_allclose(nz.mean, expected.nz().mean, atol=1e-6)
    config = yaml.safe_load(Path("out/config.yaml").read_text())
    assert config.get("bin", config.get("survey_apply"))["bin_edges"] == expected.bin_edges.tolist()
    assert f"figure of merit of {nz.forecast(area=5000).figure_of_merit:.3g}" in Path("out/report.html").read_text(
        "utf-8"
    )


def test_cosmology_evaluator_table_approximates_forecast_of_same_sample(adapted, survey, result):
    table = make_quiet_stage(stages.CosmologyEvaluator, model=adapted, max_search_bins=3).evaluate(survey).data
    assert set(table["n_bins"]) == {1, 2, 3}
    row = np.flatnonzero((table["n_bins"] == 3) & np.isclose(table["kept_fraction"], 0.8, atol=0.01))[0]
    expected = result.select(min_confidence=table["min_confidence"][row]).bin(n_bins=3).nz().forecast()
    assert table["sigma_s8"][row] == pytest.approx(expected.sigma_s8, rel=0.1)
    assert table["figure_of_merit"][row] == pytest.approx(expected.figure_of_merit, rel=0.2)
    assert table.meta["best_bin_edges"] == result.optimize_selection(max_search_bins=3).bin_edges.tolist()


def test_evaluate_bins_scores_cosmology_against_perfect_tomography(result, nz):
    metrics = result.evaluate_bins(nz=nz, probes="lensing")
    assert metrics["sigma_s8"] == nz.forecast(probes="lensing").sigma_s8
    assert 0.3 < metrics["s8_precision"] < 1
    assert 0.1 < metrics["w0_wa_precision"] < 1


def test_nz_read_restores_every_attribute(nz):
    nz.write("out")
    for restored in (ab.Nz.read("out"), ab.Nz.read("out/nz.hdf5"), ab.Nz.read(nz.to_qp())):
        assert restored.to_pandas().sort_index(axis=1).equals(nz.to_pandas().sort_index(axis=1))
        np.testing.assert_array_equal(restored.covariances["spectra"], nz.covariances["spectra"])
        assert restored.forecast().sigma_s8 == pytest.approx(nz.forecast().sigma_s8)
    np.testing.assert_array_equal(ab.Nz.read("out").realizations, nz.realizations)
    with pytest.raises(ab.InputError, match="not its realisations"):
        ab.Nz.read("out/nz_samples.hdf5")


def test_nz_read_of_released_output_restores_errors_and_refuses_forecast():
    path = REPOSITORY_ROOT / "tests/format_2/run"
    nz, stored = ab.Nz.read(path), read_hdf5_table(path / "nz.hdf5", "ancil")
    np.testing.assert_allclose(nz.mean, stored["mean"])
    np.testing.assert_allclose(nz.covariance, stored["mean_covariance"])
    np.testing.assert_allclose(nz.to_pandas()["error_spectra"], stored["error_spectra"])
    with pytest.raises(ab.InputError, match="Estimate it again"):
        nz.forecast()


def test_nz_write_gives_tracer_densities_and_firecrown_priors(nz):
    nz.write("out")
    tracer = sacc.Sacc.load_fits("out/nz.sacc").tracers["source_1"]
    assert tracer.quantity == "galaxy_shear"
    assert tracer.metadata["n_eff"] == pytest.approx(12 * 0.75 / 5, rel=0.02)
    priors = configparser.ConfigParser()
    priors.read("out/nz_priors.ini")
    name, mean, error = priors["firecrown_two_point"]["source_1_delta_z"].split()
    assert (name, float(mean), float(error)) == ("gaussian", 0, pytest.approx(nz.mean_error[1], rel=1e-5))
    np.testing.assert_allclose(np.loadtxt("out/nz_covariance.txt"), nz.covariance, rtol=1e-6)


def test_select_targets_favours_worst_bin_within_magnitude_limit(adapted, survey, train, nz):
    table = {name: np.append(survey[name], train[name][:100]) for name in survey}
    targets = adapted.select_targets(survey, target_count=100, keep_fraction=0.75)
    np.testing.assert_allclose(targets.mean_error, nz.mean_error, rtol=0.02)
    assert len(set(targets["id"])) == len(targets) == 100
    assert np.bincount(targets["tomo_bin_index"]).argmax() == nz.mean_error.argmax()
    assert (targets.forecast_mean_error <= targets.mean_error * (1 + 1e-9)).all()
    assert (
        targets.forecast_mean_error.max() < np.sqrt(3000 / 3200) * targets.mean_error.max()
    )  # Twice the gain of random ones.
    bright = adapted.select_targets(table, target_count=2000, magnitude_limit=23.5).to_pandas()
    assert 50 < len(bright) < 2000
    rows = [
        np.flatnonzero(survey["id"] == object_id)[0] for object_id in bright["id"]
    ]  # No training galaxy is among them.
    assert copy_rows(survey, rows)["mag_i_lsst"].max() < 23.5
    np.testing.assert_allclose(bright["ra"], survey["ra"][rows])
    with pytest.raises(ab.InputError, match="within magnitude_limit"):
        adapted.select_targets(survey, magnitude_limit=10)
