"""The option `augment: true`, and models that have only augmented rows to calibrate on."""

import numpy as np
import pytest
from adaptation_helpers import TRAINING_SET, adapt_training_set
from helpers import SMALL_CHAIN_OPTIONS, copy_rows
from simulation import BAND_OPTIONS, drop_redshifts, simulate_catalogue

import rail.afterburner as ab

SURVEY = simulate_catalogue(2000, 2, ra=30)


def test_adapter_with_forced_augmentation_matches_corrected_survey_photometry():
    def compute_augmented_colour(survey):
        table, _ = adapt_training_set(survey, augment=True, n_samples=2000)
        rows = table["adapted_is_copy"] & (table["mag_i"] < 23.5)
        return np.median(table["mag_r"][rows] - table["mag_i"][rows])

    shifted_survey = simulate_catalogue(2000, 2, ra=30, offsets=[0, 0, 0.25, 0, 0])
    assert compute_augmented_colour(shifted_survey) == pytest.approx(compute_augmented_colour(SURVEY), abs=0.03)


def test_adapter_with_forced_augmentation_accepts_survey_beyond_the_spectra():
    bright_spectra = copy_rows(TRAINING_SET, TRAINING_SET["mag_i"] < 22.3)
    with pytest.raises(ab.InputError, match="covers only"):
        adapt_training_set(SURVEY, bright_spectra)
    table, adaptation = adapt_training_set(SURVEY, bright_spectra, augment=True)
    assert adaptation.failure_reason is None
    assert adaptation.diagnostics.augmented_row_count == table["adapted_is_copy"].sum() > 500


def test_fit_without_observed_rows_gives_no_accuracy_limit_and_no_nz_error(capsys):
    options = BAND_OPTIONS | SMALL_CHAIN_OPTIONS | {"augment": True, "keep_real": False, "n_samples": 1000}
    ab.fit(TRAINING_SET, drop_redshifts(SURVEY), **options).save("model.npz")
    assert "calibrated on augmented rows" in capsys.readouterr().err
    result = ab.load("model.npz").predict(SURVEY, keep_fraction=0.5)
    assert result["selected"].sum() == 1000
    assert [name for name in result.meta if name.startswith("expected_")] == []
    with pytest.raises(ab.InputError, match="calibrated on augmented rows"):
        result.select(max_outlier_rate=0.1)
    nz = result.nz()
    assert np.isfinite(nz.mean).all()
    assert np.isnan(nz.mean_error).all()
