"""Training on many-band labels and on wrong spectra, whose true redshifts the simulation knows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import qp
from helpers import SMALL_CHAIN_OPTIONS, copy_rows, make_quiet_stage, make_small_stage_flags, replace_cells
from simulation import BAND_OPTIONS, simulate_catalogue

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.errors import InputError
from rail.afterburner.io.settings import Settings
from rail.afterburner.io.training_reader import TrainingReader

SCATTER, BIAS = 0.04, 0.015
ERROR_OPTIONS = BAND_OPTIONS | {"redshift_err_col": "z_err"}


def add_label_errors(table, bias=BIAS, outlier_rate=0.04):
    rng, redshift = np.random.default_rng(0), table["redshift"]
    labels = np.abs(redshift + (1 + redshift) * rng.normal(bias, SCATTER, len(redshift))) + 0.003
    labels = np.where(rng.random(len(labels)) < outlier_rate, rng.uniform(0.01, 2.5, len(labels)), labels)
    return table | {"redshift": labels, "z_err": SCATTER * (1 + labels)}


def read_labels(catalogues, **options):
    """Return the training labels in the catalogues' row order."""
    training = TrainingReader(catalogues, Settings(BAND_OPTIONS | options)).read()
    return training.labels[np.argsort(training.catalogue_indices)]


@pytest.fixture(scope="module")
def truth():
    return simulate_catalogue(3000, 1)


@pytest.fixture(scope="module")
def test_table():
    return simulate_catalogue(4000, 2, ra=30.0)


@pytest.fixture(scope="module")
def catalogues(truth):
    """Many-band labels for all galaxies, and spectra for 300 of them."""
    return [copy_rows(truth, slice(300)), add_label_errors(truth)]


@pytest.fixture(scope="module")
def model(catalogues, test_table):
    return ab.fit(catalogues, test_table, **SMALL_CHAIN_OPTIONS | ERROR_OPTIONS)


def test_pdfs_describe_the_true_redshifts_and_not_the_labels(model, catalogues, test_table):
    naive_model = ab.fit(catalogues[1], **SMALL_CHAIN_OPTIONS | BAND_OPTIONS, correct_wrong_spectra=False)
    naive, corrected = (
        part.predict(test_table).get_pdfs().compute_metrics(test_table["redshift"]) for part in (naive_model, model)
    )
    assert corrected["pit_ks"] < 0.08 < naive["pit_ks"]
    assert corrected["cde_loss"] < 1.15 * naive["cde_loss"]


def test_nz_error_has_a_labels_component_that_covers_the_true_means(model, test_table):
    model.save("model.npz")
    prediction = ab.load("model.npz").predict(test_table)
    nz = prediction.nz()
    true_means = [test_table["redshift"][prediction["tomo_bin_index"] == index].mean() for index in range(len(nz))]
    assert (nz.to_pandas()["error_labels"] > 0.002).all()
    assert np.abs((nz.mean - true_means) / nz.mean_error).max() < 2.5


def test_exact_labels_have_no_labels_component(prediction):
    assert not prediction.nz().to_pandas()["error_labels"].any()


def test_accuracy_limit_holds_for_the_true_redshifts(model, test_table):
    prediction, redshift = model.predict(test_table, max_outlier_rate=0.03), test_table["redshift"]
    is_outlier = np.abs(prediction["zphot"] - redshift) > 0.15 * (1 + redshift)
    assert prediction["selected"].mean() > 0.7
    assert is_outlier[prediction["selected"]].mean() < 0.03


@pytest.mark.parametrize("is_paired", [True, False])
def test_spectra_measure_the_bias_of_many_band_labels(truth, is_paired):
    many_band = copy_rows(add_label_errors(truth, outlier_rate=0), slice(0 if is_paired else 800, None))
    labels = read_labels([copy_rows(truth, slice(800)), many_band], redshift_err_col="z_err")
    np.testing.assert_array_equal(labels.redshift[:800], truth["redshift"][:800])
    assert labels.is_many_band.sum() == 2200
    assert np.mean(np.log1p(labels.redshift[-2200:]) - np.log1p(truth["redshift"][800:])) == pytest.approx(
        0, abs=BIAS / 2.5
    )
    assert np.median(labels.systematic_errors[-2200:] / (1 + labels.redshift[-2200:])) < 0.006


def test_unmeasured_bias_has_the_prior(truth):
    labels = read_labels(copy_rows(add_label_errors(truth, outlier_rate=0), slice(600)), redshift_err_col="z_err")
    assert np.median(labels.systematic_errors / (1 + labels.redshift)) == pytest.approx(0.011, abs=0.002)


def test_wrong_spectra_are_replaced_and_right_ones_are_kept(truth):
    is_wrong = np.arange(3000) % 20 == 0
    table = replace_cells(truth, is_wrong, redshift=truth["redshift"][1::20])
    redshift = read_labels(table).redshift
    outlier_counts = [
        np.sum(np.abs(np.log1p(values) - np.log1p(truth["redshift"])) > 0.18)
        for values in (table["redshift"], redshift)
    ]
    assert outlier_counts[1] < 0.55 * outlier_counts[0]
    assert np.mean(redshift[~is_wrong] == truth["redshift"][~is_wrong]) > 0.98
    for options in ({"correct_wrong_spectra": False}, {"preset": "paper"}):
        np.testing.assert_array_equal(read_labels(table, **options).redshift, table["redshift"])


def test_secure_spectra_are_unchanged_by_small_errors(truth):
    labels = read_labels(truth | {"z_err": np.full(3000, 0.001)}, redshift_err_col="z_err")
    np.testing.assert_array_equal(labels.redshift, truth["redshift"])
    assert labels.uncertainties is None


def test_adapted_table_carries_the_drawn_labels_and_their_errors(truth, test_table):
    table = copy_rows(add_label_errors(truth), slice(600))
    adapter = make_quiet_stage(stages.SurveyAdapter, **ERROR_OPTIONS, augment=False, hdf5_groupname="")
    expected, actual = (
        TrainingReader(source, Settings(ERROR_OPTIONS)).read().labels
        for source in (table, adapter.adapt(table, test_table).data)
    )
    np.testing.assert_array_equal(actual.redshift, expected.redshift)
    np.testing.assert_array_equal(actual.uncertainties, expected.uncertainties)


def test_command_trains_on_several_files(command, truth, test_table):
    pd.DataFrame(truth)[:300].to_csv("spectra.csv", index=False)
    pd.DataFrame(add_label_errors(truth))[300:900].to_parquet("deep.parquet")
    pd.DataFrame(test_table)[:1500].to_parquet("survey.parquet")
    flags = [f"--{name.replace('_', '-')}={','.join(columns)}" for name, columns in BAND_OPTIONS.items()]
    flags += ["--redshift-err-col", "z_err", *make_small_stage_flags("tpz_inform", "refiner_inform", "nnc_inform")]
    command("--train", "spectra.csv", "deep.parquet", "--apply", "survey.parquet", *flags)
    assert ab.load("out").provenance.observed_galaxy_count == 900
    assert (qp.read("out/nz.hdf5").ancil["error_labels"] > 0).all()
    assert len(Path("out/train.files").read_text().splitlines()) == 2


def test_command_with_models_reads_neighbours_from_several_files(command, truth):
    pd.DataFrame(truth)[:400].to_parquet("first.parquet")
    pd.DataFrame(truth)[400:800].to_parquet("second.parquet")
    pd.DataFrame(truth)[800:1600].to_parquet("survey.parquet")
    flags = ["--train", "first.parquet", "second.parquet", "--apply", "survey.parquet", "--neighbours"]
    band_flags = [f"--{name.replace('_', '-')}={','.join(columns)}" for name, columns in BAND_OPTIONS.items()]
    stage_flags = make_small_stage_flags(
        "tpz_inform", "refiner_inform", "nnc_inform", "neznet_inform", "sharpener_inform"
    )
    assert command(*flags, *band_flags, *stage_flags, "--out=trained", with_report=False) == 0
    assert command(*flags, "--models=trained", with_report=False) == 0
    assert qp.read("out/sharpened.hdf5").npdf == 800
    assert len(Path("out/train.files").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("factor", "message"),
    [(-1, "negative, infinite or missing"), (np.nan, "negative, infinite or missing"), (100, "km/s"), (3e5, "km/s")],
)
def test_invalid_label_errors_are_rejected(truth, factor, message):
    table = add_label_errors(truth)
    with pytest.raises(InputError, match=message):
        ab.fit(table | {"z_err": factor * table["z_err"]}, **ERROR_OPTIONS)


def test_missing_error_column_is_rejected(truth):
    with pytest.raises(InputError, match="Check redshift_err_col"):
        ab.fit([truth, truth], **ERROR_OPTIONS)


def test_catalogues_with_different_bands_are_rejected(truth):
    many_band = {name: values for name, values in add_label_errors(truth).items() if not name.endswith("_u")}
    with pytest.raises(InputError, match="#2 table has no column 'mag_u'"):
        ab.fit([truth, many_band], **ERROR_OPTIONS)
