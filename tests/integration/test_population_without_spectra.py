"""Redshifts from the galaxy population alone, on surveys that are simulated with known zero points."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import copy_rows, drop_columns, make_quiet_stage, make_small_stage_flags, replace_cells, write_hdf5_table
from population_helpers import BAND_OPTIONS, FILTER_NAMES, SMALL_POPULATION_OPTIONS, simulate_table

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.errors import InputError
from rail.afterburner.utils.metrics import compute_point_metrics

OFFSETS = np.array([0.08, -0.05, 0.0, 0.0, 0.04, -0.06])


@pytest.fixture(scope="module")
def table():
    return simulate_table(2000, 1, OFFSETS)


@pytest.fixture(scope="module")
def model(table):
    return ab.fit(survey=drop_columns(table, "redshift"), **SMALL_POPULATION_OPTIONS)


def test_zero_points_are_recovered_from_photometry(model):
    np.testing.assert_allclose(model.refiner.population_blend.emulator.population.zero_points, OFFSETS, atol=0.025)


def test_pdfs_and_confidences_are_accurate_and_calibrated(model, table):
    prediction = model.predict(table)
    metrics = compute_point_metrics(prediction["zphot"], table["redshift"])
    assert metrics["nmad"] < 0.035
    inlier_probability = prediction.get_pdfs().compute_inlier_probability(prediction["zphot"], 0.15)
    assert metrics["outliers"] == pytest.approx(1 - inlier_probability.mean(), abs=0.02)
    assert prediction.get_pdfs().compute_metrics(table["redshift"])["pit_ks"] < 0.07
    is_inlier = np.abs(prediction["zphot"] - table["redshift"]) < 0.1 * (1 + table["redshift"])
    assert prediction["confidence"].mean() == pytest.approx(is_inlier.mean(), abs=0.03)
    assert not prediction.to_pandas()["spectroscopic_support"].any()


def test_accuracy_limit_and_nz_errors_are_withheld(model, table):
    with pytest.raises(InputError, match="or simulated ones"):
        model.predict(table, max_outlier_rate=0.02)
    nz = model.predict(table).nz()
    assert np.isfinite(nz.mean).all()
    assert np.isnan(nz.mean_error).all()


def test_saved_model_gives_each_row_the_same_result_in_any_chunk(model, table):
    model.save("model.npz")
    expected, actual = model.predict(table), ab.load("model.npz").predict(table, chunk_size=37)
    np.testing.assert_array_equal(actual.get_pdfs().density, expected.get_pdfs().density)
    np.testing.assert_array_equal(actual["confidence"], expected["confidence"])


def test_unobserved_band_widens_the_pdfs_and_keeps_them_calibrated(model, table):
    rows = slice(500)
    complete, masked = (
        model.predict(source).get_pdfs(rows).compute_metrics(table["redshift"][rows])
        for source in (table, replace_cells(table, rows, mag_r=np.nan))
    )
    assert complete["cde_loss"] < masked["cde_loss"] < 0.5 * complete["cde_loss"]
    assert masked["pit_ks"] < 0.1


def test_explanation_has_an_sed_that_fits_the_photometry(model, table):
    explanation = model.predict(table).explain(row=int(np.abs(table["mag_i"] - 22).argmin()))
    sed = explanation.fitted_sed
    assert np.sum(((sed.model_flux - sed.flux) / sed.flux_errors) ** 2) < 10
    assert "the galaxy population 100%" in str(explanation)
    assert len(explanation.plot().axes) == 2


def test_filters_that_are_one_band_too_red_are_rejected(table):
    with pytest.raises(InputError, match="each moved one band to the blue"):
        ab.fit(survey=table, **SMALL_POPULATION_OPTIONS | {"filters": [*FILTER_NAMES[1:], "vista_vircam_J"]})


def test_swapped_bands_are_rejected_with_the_right_order(table):
    swapped = table | {"mag_g": table["mag_r"], "mag_r": table["mag_g"]}
    swapped |= {"mag_err_g": table["mag_err_r"], "mag_err_r": table["mag_err_g"]}
    with pytest.raises(InputError, match="in the order lsstcam_u, lsstcam_r, lsstcam_g, lsstcam_i"):
        ab.fit(survey=swapped, **SMALL_POPULATION_OPTIONS)


@pytest.mark.parametrize(
    ("row_count", "options", "message"),
    [
        (2000, {"filters": None}, "Give the option filters"),
        (2000, {"population": "none"}, "do not set population to none"),
        (2000, {"population": "absent.npz"}, "absent.npz"),
        (2000, {"weight_col": "mag_i"}, "no effect without spectra"),
        (30, {}, "only 30 of its galaxies"),
    ],
)
def test_fit_without_spectra_rejects_unusable_inputs(table, row_count, options, message):
    with pytest.raises(InputError, match=message):
        ab.fit(survey=copy_rows(table, slice(row_count)), **SMALL_POPULATION_OPTIONS | options)


def test_creator_writes_rows_with_the_surveys_photometry(table):
    options = BAND_OPTIONS | {"filters": FILTER_NAMES, "simulated_galaxies": 1, "n_samples": 4000, "hdf5_groupname": ""}
    rows = make_quiet_stage(stages.PopulationCreator, **options).sample(drop_columns(table, "redshift")).data
    assert len(rows["redshift"]) == 4000
    for name in (*BAND_OPTIONS["bands"], "redshift"):
        assert np.median(rows[name]) == pytest.approx(np.median(table[name]), abs=0.08)


def test_command_without_train_writes_redshifts_and_reuses_its_model(command, table, caplog):
    write_hdf5_table("survey.hdf5", drop_columns(table, "redshift"))
    flags = [
        f"--{name.replace('_', '-')}={','.join(value)}"
        for name, value in (BAND_OPTIONS | {"filters": FILTER_NAMES}).items()
    ]
    flags += [
        *make_small_stage_flags("tpz_inform", "nnc_inform"),
        "--set=adapt.population=auto",
        "--simulated-galaxies=200000",
    ]
    assert command("--apply=survey.hdf5", *flags) == 0
    result = pd.read_parquet("out/photoz.parquet")
    assert compute_point_metrics(result["z_best"].to_numpy(), table["redshift"])["nmad"] < 0.045
    assert not result["spectroscopic_support"].any()
    assert "fitted to photometry alone" in Path("out/report.html").read_text()
    assert yaml.safe_load(Path("out/pipeline.yaml").read_text())["stages"][0]["classname"] == "PopulationCreator"
    caplog.clear()
    assert command("--apply=survey.hdf5", *flags, with_report=False) == 0
    assert "Reusing the models" in caplog.text
