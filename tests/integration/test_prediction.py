"""The interactive API of `Prediction`, and `compare`."""

import numpy as np
import pandas as pd
import pytest
import qp
from helpers import copy_rows, make_quiet_stage, replace_cells

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.flags import FLAG_DESCRIPTIONS, Flag

GRID = np.linspace(0, 3, 301)


def make_gaussian_ensemble(means, width):
    return qp.interp.create_ensemble(xvals=GRID, yvals=np.exp(-0.5 * ((GRID - np.array(means)[:, None]) / width) ** 2))


def test_to_pandas_returns_expected_columns_and_quantiles(prediction, survey):
    table = prediction.to_pandas()
    assert " ".join(table) == (
        "id ra dec z_mode z_mean z_median z_best z_err68_low z_err68_high z_err95_low z_err95_high "
        "confidence selected tomo_bin_index p_star p_quasar flags"
    )
    np.testing.assert_array_equal(table[["id", "ra"]].T, [survey["id"], survey["ra"]])
    cdf_values = prediction.to_qp()[:50].cdf(
        table[["z_err95_low", "z_err68_low", "z_err68_high", "z_err95_high"]][:50].values
    )
    np.testing.assert_allclose(cdf_values, [[0.025, 0.16, 0.84, 0.975]] * 50, atol=0.02)


@pytest.mark.parametrize("cut", [{"min_confidence": 0.99}, {"keep_fraction": 0.3}, {"max_outlier_rate": 0.02}])
def test_select_and_bin_with_new_options_do_not_recompute_prediction(chain, prediction, survey, cut, monkeypatch):
    expected, original_selection = chain.predict(survey, n_bins=3, **cut), prediction["selected"].copy()
    monkeypatch.setattr(ab.Afterburner, "predict_batch", None)
    actual = prediction.select(**cut).bin(n_bins=3)
    assert actual.to_pandas().equals(expected.to_pandas())
    assert actual.meta == expected.meta
    assert (actual["selected"] != original_selection).any()
    np.testing.assert_array_equal(prediction["selected"], original_selection)


def test_explain_with_bimodal_pdf_reports_second_peak():
    bimodal_density = (
        np.exp(-0.5 * ((GRID - 0.3) / 0.02) ** 2) * 0.7 / 0.02 + np.exp(-0.5 * ((GRID - 2.2) / 0.05) ** 2) * 0.3 / 0.05
    )
    pz = qp.interp.create_ensemble(
        xvals=GRID, yvals=np.array([bimodal_density, np.exp(-0.5 * ((GRID - 1) / 0.05) ** 2)])
    )
    result = ab.Prediction.from_qp(pz)
    assert result.explain(row=0).second_peak == pytest.approx((2.2, 0.3), abs=0.02)
    assert result.explain(row=1).second_peak is None


def test_explain_reports_flags_and_leaf_redshifts(chain, prediction, survey, train):
    explanation = prediction.explain(survey["id"][prediction["confidence"].argmax()])
    redshifts, leaf_weights = explanation.leaf_redshifts
    assert leaf_weights.sum() == pytest.approx(1)
    assert abs(leaf_weights @ redshifts - explanation.z_best) < 0.05
    assert np.abs(redshifts[:, None] - train["redshift"]).min(axis=1).max() < 0.002  # TPZ stores binned redshifts.
    assert "It has no flag" in repr(explanation)

    missing_band_explanation = chain.predict(replace_cells(copy_rows(survey, slice(5)), 2, mag_g_lsst=-99)).explain(
        row=2
    )
    assert FLAG_DESCRIPTIONS[Flag.NOT_OBSERVED] in missing_band_explanation.flag_descriptions
    assert missing_band_explanation.plot().axes
    with pytest.raises(ab.InputError, match="0 galaxies have the id"):
        prediction.explain(-5)


def test_pdfs_without_scores_can_be_binned_and_evaluated():
    rng = np.random.default_rng(0)
    means = rng.uniform(0.4, 2, 2000)
    pz, truth_table = make_gaussian_ensemble(means, 0.05), {"redshift": rng.normal(means, 0.05)}
    result = ab.Prediction.from_qp(pz).bin(bin_edges=[0, 1, 3])
    assert (result["tomo_bin_index"] == (means > 1)).mean() > 0.999
    scores = result.evaluate(truth_table)
    assert scores["cde_loss"] == pytest.approx(-1 / (2 * np.sqrt(np.pi) * 0.05), rel=0.08)
    assert scores["pit_ks"] < 0.04

    bins = make_quiet_stage(stages.TomographicBinner, bin_edges=[0, 1, 3]).classify(pz).data
    np.testing.assert_array_equal(bins["tomo_bin_index"], result["tomo_bin_index"])
    curves = make_quiet_stage(stages.SelectionEvaluator).evaluate(truth_table, pz).data
    assert curves["value"][curves["curve"] == "cde_loss"] == pytest.approx(scores["cde_loss"], rel=1e-4)
    assert (
        len(
            make_quiet_stage(stages.TomographyEvaluator, signal_to_noise=False).evaluate(truth_table, pz).data["n_bins"]
        )
        > 1
    )


def test_afterburner_estimator_output_passes_selection_to_binner(chain, prediction, survey):
    stages.AfterburnerEstimator.make_stage(model=chain, output="pz.hdf5").estimate(survey)
    bins = make_quiet_stage(stages.TomographicBinner, scores=None).classify("pz.hdf5").data
    np.testing.assert_array_equal(bins["tomo_bin_index"], prediction["tomo_bin_index"])
    tables = (result.select(keep_fraction=0.5).to_pandas() for result in (ab.Prediction.from_qp("pz.hdf5"), prediction))
    pd.testing.assert_frame_equal(*(table.loc[:, "z_mode":] for table in tables), atol=1e-4)


def test_compare_with_several_estimators_returns_table_and_plot(prediction, pz, survey):
    uninformative_pdfs = make_gaussian_ensemble(np.full(1200, 0.8), 0.4)
    comparison = ab.compare({"Chain": prediction, "TPZ": pz, "One guess": uninformative_pdfs}, survey)
    table = comparison.table
    assert list(table.index) == ["Chain", "TPZ", "One guess"]
    assert table["cde_loss"].is_monotonic_increasing
    assert table.loc["Chain", "nmad"] == pytest.approx(prediction.select(min_confidence=0).evaluate()["nmad"], rel=0.01)
    assert comparison.plot().axes
    with pytest.raises(ab.InputError, match="has 10 galaxies"):
        ab.compare({"Chain": prediction, "Few": uninformative_pdfs[:10]})
