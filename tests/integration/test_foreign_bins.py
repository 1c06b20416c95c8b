"""The n(z) of bins and cuts that were made elsewhere, and of signed weights."""

from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from helpers import SMALL_CHAIN_OPTIONS, copy_rows, make_quiet_stage, write_hdf5_table
from rail.estimation.algos.equal_count import EqualCountClassifier
from simulation import BAND_OPTIONS, drop_redshifts, simulate_catalogue

import rail.afterburner as ab
from rail import afterburner_stages as stages


@pytest.fixture(scope="module")
def wide():
    table = simulate_catalogue(4000, 2)
    colour = table["mag_r"] - table["mag_z"]
    return table | {
        "colour_bin": np.where(table["mag_i"] < 23.8, np.digitize(colour, np.quantile(colour, (0.3, 0.7))), -1)
    }


@pytest.fixture(scope="module")
def model(wide):
    return ab.fit(simulate_catalogue(4000, 1), drop_redshifts(wide), **BAND_OPTIONS, **SMALL_CHAIN_OPTIONS)


@pytest.fixture(scope="module")
def result(model, wide):
    return model.predict(wide, min_confidence=0)


@pytest.fixture(scope="module")
def colour_nz(model, wide):
    return model.predict(wide, bin_col="colour_bin").nz()


def assert_means_within_errors(nz, redshift, bin_indices, weights=1.0):
    weights = weights * np.ones(len(redshift))
    expected = [np.average(redshift[bin_indices == i], weights=weights[bin_indices == i]) for i in range(len(nz))]
    assert (np.abs(nz.mean - expected) < 3 * nz.mean_error).all()
    np.testing.assert_array_equal(nz.n_objects, np.bincount(bin_indices[bin_indices >= 0].astype(int)))


def test_nz_with_bin_col_keeps_every_binned_galaxy_and_is_calibrated(colour_nz, wide, result):
    assert_means_within_errors(colour_nz, wide["redshift"], wide["colour_bin"])
    assert (colour_nz.mean_error < 0.015).all()
    assert np.isnan(colour_nz.edges).all()
    np.testing.assert_allclose(result.bin(wide["colour_bin"]).nz().mean, colour_nz.mean)
    assert "accuracy" not in result.bin(wide["colour_bin"]).evaluate_bins()


def test_nz_with_bin_col_through_each_interface_gives_one_result(command, model, wide, result, colour_nz):
    with h5py.File("tomography.hdf5", "w") as file:  # The layout of TXPipe's shear_tomography_catalog.
        file["tomography/bin"], file["counts/counts"] = wide["colour_bin"].astype("i4"), np.zeros(3, "i4")
    for bins, options in (("tomography.hdf5", {}), (None, {"bin_col": "colour_bin"})):
        stage = make_quiet_stage(stages.CalibratedNzSummarizer, model=model, **options)
        stage.summarize(wide, result.to_qp(), bins)
        np.testing.assert_allclose(stage.nz.mean, colour_nz.mean, atol=1e-6)
    model.save("model.npz")
    Path("survey").mkdir()
    for index, rows in enumerate((wide["colour_bin"] < 2, wide["colour_bin"] == 2)):
        write_hdf5_table(f"survey/{index}.hdf5", copy_rows(wide, rows))
    for survey_path in ("survey", write_hdf5_table("survey.hdf5", wide)):
        assert command("--models=model.npz", "--apply", survey_path, "--bin-col=colour_bin") == 0
        np.testing.assert_allclose(
            ab.Nz.read("out").mean, ab.load("out").nz(wide, bin_col="colour_bin").mean, atol=1e-6
        )


def test_summarize_catalog_with_bin_col_keeps_bins_and_matches_python(model, wide):
    catalog = pytest.importorskip("lsdb").from_dataframe(pd.DataFrame(wide), partition_rows=1500)
    summary = ab.summarize_catalog(model, catalog, bin_col="colour_bin", carry_columns=["colour_bin"])
    np.testing.assert_allclose(summary.nz.mean, summary.model.nz(wide, bin_col="colour_bin").mean, atol=1e-6)
    table = summary.catalog.compute()
    np.testing.assert_array_equal(table["tomo_bin_index"].clip(lower=-1), table["colour_bin"])


def test_nz_with_rail_classifier_bins_is_calibrated_for_any_estimator(model, wide, result):
    bins = EqualCountClassifier.make_stage(output_mode="return", n_tom_bins=3).classify(result.to_qp()).data
    spectra = simulate_catalogue(3000, 3)
    stage = make_quiet_stage(stages.AnyEstimatorNzSummarizer, **BAND_OPTIONS)
    stage.summarize(wide, result.to_qp(), bins, spec=spectra, spec_pz=model.predict(spectra).to_qp())
    assert_means_within_errors(stage.nz, wide["redshift"], bins["tomo_bin_index"])
    assert (stage.nz.mean_error < 0.01).all()


def test_nz_with_own_cut_on_photometry_is_calibrated(wide, result):
    selected = result.select(wide["mag_g"] - wide["mag_r"] > 0.3).bin(n_bins=2)
    assert 0.2 < selected["selected"].mean() < 0.8
    assert_means_within_errors(selected.nz(), wide["redshift"], selected["tomo_bin_index"])


def test_nz_with_bins_not_predictable_from_photometry_withholds_errors(wide, result):
    bin_indices = np.random.default_rng(0).integers(2, size=4000)
    nz = result.bin(bin_indices).nz()
    assert np.isnan(nz.mean_error).all()
    assert "predict the bin of only 5" in nz.problems[0]
    assert_means_within_errors(result.bin(bin_indices).nz(bins_from_photometry=True), wide["redshift"], bin_indices)


def test_nz_with_signed_responses_weights_by_their_sign(model, wide):
    response = np.where(wide["mag_r"] - wide["mag_z"] > 0.7, 1.0, 0.3) + np.random.default_rng(0).normal(0, 0.7, 4000)
    result = model.predict(wide | {"response": response}, sample_weight_col="response", n_bins=2, keep_fraction=0.9)
    nz, bin_indices = result.nz(), result["tomo_bin_index"]
    assert_means_within_errors(nz, wide["redshift"], bin_indices, response)
    stacked_means = [
        np.average(result["zmean"][bin_indices == i], weights=response[bin_indices == i]) for i in range(2)
    ]
    np.testing.assert_allclose(nz.mean - nz.bin_statistics["correction"], stacked_means, atol=2e-4)
    assert (nz.density >= 0).all()


def test_predict_with_invalid_own_bins_raises_input_error(model, wide, result):
    with pytest.raises(ab.InputError, match=r"Column 'mag_i' of .* expected a bin index"):
        model.predict(wide, bin_col="mag_i")
    with pytest.raises(ab.InputError, match="n_bins has no effect with bin_col"):
        model.predict(wide, bin_col="colour_bin", n_bins=2)
    with pytest.raises(ab.InputError, match="expected 4,000 booleans"):
        result.select(wide["colour_bin"])
