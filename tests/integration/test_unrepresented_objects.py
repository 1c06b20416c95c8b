"""Surveys with objects that the spectra lack: galaxies at higher redshift, and fainter ones."""

import numpy as np
import pytest
from claim_helpers import assert_limit_holds, load_dc2_survey, predict_with_limit
from helpers import DC2_TRAIN_PATH, SMALL_CHAIN_OPTIONS, copy_rows, has_flag, read_hdf5_table

import rail.afterburner as ab
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag


@pytest.fixture(scope="module")
def truncated_model(train):
    return ab.fit(copy_rows(train, train["redshift"] < 1), **SMALL_CHAIN_OPTIONS)


def test_adapt_with_spectra_that_end_at_redshift_one_flags_higher_redshifts(truncated_model):
    table = load_dc2_survey(4000)
    with pytest.raises(InputError, match="beyond the spectra's redshift range"):
        predict_with_limit(truncated_model, table)
    truncated_model.adapt(table).save("model.npz")
    prediction = predict_with_limit(ab.load("model.npz"), table, limit=0.03)
    assert_limit_holds(prediction, table["redshift"], 0.25, limit=0.03)
    is_flagged = has_flag(prediction["flags"], Flag.UNREPRESENTED)
    assert is_flagged[table["redshift"] > 1.1].mean() > 0.9
    assert "of a kind that the spectra lack" in str(prediction.explain(row=int(is_flagged.argmax())))
    nz = prediction.nz()
    assert np.isnan(nz.mean_error).all()
    assert "the spectra end abruptly at z = 1.00" in nz.problems[0]


def test_limit_on_survey_that_ends_where_the_spectra_do_holds(truncated_model):
    table = load_dc2_survey(4000)
    table = copy_rows(table, table["redshift"] < 1)
    assert_limit_holds(predict_with_limit(truncated_model, table), table["redshift"], 0.85)


def test_nz_from_few_spectra_that_end_abruptly_gives_no_wrong_error_for_the_last_bin(train):
    spectra = copy_rows(train, np.flatnonzero(train["redshift"] < 1.3)[:250])
    table = load_dc2_survey(4000)
    prediction = ab.fit(spectra, table, **SMALL_CHAIN_OPTIONS).predict(table)
    nz, true_mean = prediction.nz(), table["redshift"][prediction["tomo_bin_index"] == 4].mean()
    assert np.isnan(nz.mean_error[-1]) or abs(nz.mean[-1] - true_mean) < 3 * nz.mean_error[-1]


def test_limit_on_survey_too_small_to_reveal_higher_redshifts_is_withheld(truncated_model):
    table = load_dc2_survey(36)
    with pytest.raises(InputError, match=r"the spectra end abruptly at z = 1\.00"):
        predict_with_limit(truncated_model.adapt(table), table)


@pytest.fixture(scope="module")
def bright_spectra():
    table = read_hdf5_table(DC2_TRAIN_PATH)
    return copy_rows(table, table["mag_i_lsst"] < 22.5)


@pytest.fixture(scope="module")
def faint_survey():
    table = load_dc2_survey(5000)
    return copy_rows(table, table["mag_i_lsst"] < 24.5)


def test_fit_on_bright_spectra_augments_them_and_counts_only_observed_coverage(bright_spectra, faint_survey):
    model = ab.fit(bright_spectra, faint_survey, **SMALL_CHAIN_OPTIONS)
    assert model.adaptation.diagnostics.augmented_row_count > 1000
    assert 0.25 < model.adaptation.diagnostics.covered_fraction < 0.45
    prediction, is_faint = predict_with_limit(model, faint_survey), faint_survey["mag_i_lsst"] > 23
    redshift = faint_survey["redshift"]
    assert np.mean(np.abs(prediction["zphot"] - redshift) > 0.15 * (1 + redshift)) < 0.08
    assert has_flag(prediction["flags"], Flag.UNREPRESENTED)[is_faint].all()
    assert not prediction["selected"][is_faint].any()
    assert_limit_holds(prediction, redshift, 0.9, faint_survey["mag_i_lsst"] < 22.5)
    assert "few spectra are as faint" in str(prediction.explain(row=int(is_faint.argmax())))


def test_fit_on_bright_spectra_without_augmentation_names_it_as_the_remedy(bright_spectra, faint_survey):
    with pytest.raises(InputError, match=r"covers only 3\d% .* with augment unset"):
        ab.fit(bright_spectra, faint_survey, augment=False)
