"""Bin assignment by probability, survey sample weights, and the metrics of bins and n(z)."""

import numpy as np
import pytest
import qp
from helpers import copy_rows, make_quiet_stage, read_stage_output, replace_cells, write_hdf5_table
from scipy.stats import norm
from sklearn import metrics

import rail.afterburner as ab
from rail import afterburner_stages as stages

GRID = np.linspace(0, 3, 601)
BIN_EDGES = [0.2, 0.5, 0.8, 1.1, 1.6]


def test_binner_with_bin_edges_assigns_most_probable_bin():
    bimodal_density = 0.3 * norm.pdf(GRID, 0.35, 0.01) + 0.7 * norm.pdf(GRID, 0.95, 0.05)
    pz = qp.interp.create_ensemble(
        GRID, np.array([bimodal_density, norm.pdf(GRID, 0.52, 0.1), norm.pdf(GRID, 1.7, 0.1)])
    )

    def assign_bins(**options):
        return make_quiet_stage(stages.TomographicBinner, bin_edges=BIN_EDGES, **options).classify(pz).data

    assert assign_bins()["tomo_bin_index"].tolist() == [2, 1, -99]
    np.testing.assert_allclose(assign_bins()["bin_probability"], [0.698, 0.577, 0.159], atol=0.002)
    assert assign_bins(bin_by="zphot")["tomo_bin_index"].tolist() == [0, 1, -99]
    assert assign_bins(min_bin_probability=0.6)["tomo_bin_index"].tolist() == [2, -99, -99]
    table = ab.Prediction.from_qp(pz).bin(bin_edges=BIN_EDGES, min_bin_probability=0.6).to_pandas()
    assert table["tomo_bin_index"].tolist() == [2, -99, -99]
    np.testing.assert_array_equal(table["bin_probability"], assign_bins()["bin_probability"])
    with pytest.raises(ab.InputError, match="need bin_edges"):
        make_quiet_stage(stages.TomographicBinner, min_bin_probability=0.5)


def test_bin_probability_matches_observed_assignment_accuracy(adapted, survey):
    result = adapted.predict(survey, min_confidence=0, bin_edges=[0, 0.4, 0.6, 0.8, 1, 1.2, 3])
    is_correct = result["tomo_bin_index"] == np.digitize(survey["redshift"], result.bin_edges[1:-1])
    for rows in np.array_split(np.argsort(result["bin_probability"]), 3):
        assert is_correct[rows].mean() == pytest.approx(result["bin_probability"][rows].mean(), abs=0.06)


@pytest.fixture(scope="module")
def weighted_survey(survey):
    """The survey with a weight column `w`: 3 for i > 24.5, otherwise 1, and NaN in every tenth row."""
    weights = np.where(survey["mag_i_lsst"] > 24.5, 3.0, 1.0)
    weights[::10] = np.nan
    return survey | {"w": weights}


@pytest.mark.parametrize("cut", [{"keep_fraction": 0.6}, {"max_outlier_rate": 0.02}])
def test_predict_with_integer_weights_matches_repeated_rows(chain, weighted_survey, cut):
    repeated_survey = copy_rows(
        weighted_survey, np.repeat(np.arange(1200), np.nan_to_num(weighted_survey["w"]).astype(int))
    )
    result, expected = (
        chain.predict(weighted_survey, sample_weight_col="w", **cut),
        chain.predict(repeated_survey, **cut),
    )
    assert (
        result.meta["threshold"]
        == expected.meta["threshold"]
        != chain.predict(weighted_survey, **cut).meta["threshold"]
    )
    np.testing.assert_allclose(result.bin_edges, expected.bin_edges, atol=0.003)
    scores = [prediction.bin(bin_edges=BIN_EDGES).evaluate_bins() for prediction in (result, expected)]
    assert scores[0] == pytest.approx(scores[1], abs=0.005)


def test_command_with_sample_weights_applies_them_to_bins_and_nz(adapted, weighted_survey, command):
    adapted.save("model.npz")
    flags = (
        "--apply",
        write_hdf5_table("survey.hdf5", weighted_survey),
        "--keep-fraction=0.6",
        "--sample-weight-col=w",
    )
    assert command("--models=model.npz", *flags) == 0
    result = adapted.predict(weighted_survey, keep_fraction=0.6, sample_weight_col="w")
    weights, bins, stored = (
        np.nan_to_num(weighted_survey["w"]),
        result["tomo_bin_index"],
        read_stage_output("out/nz.hdf5"),
    )
    np.testing.assert_array_equal(read_stage_output("out/bins.hdf5")["tomo_bin_index"], bins)
    np.testing.assert_allclose(stored["weight"], 0.12 * weights.sum(), rtol=0.03)
    stacked_means = [np.average(result["zmean"][bins == index], weights=weights[bins == index]) for index in range(5)]
    np.testing.assert_allclose(stored["mean"] - stored["correction"], stacked_means, atol=2e-4)
    np.testing.assert_allclose(stored["mean"], result.nz().mean, atol=1e-9)


@pytest.mark.parametrize("value", [-99, np.inf])
def test_predict_with_sentinel_or_infinite_weight_raises_input_error(chain, weighted_survey, value):
    with pytest.raises(ab.InputError, match=f"sample_weight_col .* holds {value}"):
        chain.predict(replace_cells(weighted_survey, 5, w=value), sample_weight_col="w")


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
def test_evaluate_bins_matches_challenge_metric_definitions(adapted, survey):
    result = adapted.predict(survey, keep_fraction=0.9, bin_edges=BIN_EDGES)
    nz, rows = result.nz(), result["tomo_bin_index"] >= 0
    bins, redshift = result["tomo_bin_index"][rows], survey["redshift"][rows]
    labels = np.digitize(survey["redshift"], BIN_EDGES[1:-1]), result["tomo_bin_index"]
    histogram_edges = np.linspace(0, 3, 151)
    counts = np.array([np.histogram(redshift[bins == index], histogram_edges)[0] for index in range(4)])
    predicted_counts = np.diff(nz.to_qp().cdf(histogram_edges)) * counts.sum(axis=1, keepdims=True)
    expected = {
        "assigned": rows.mean(),
        "accuracy": metrics.accuracy_score(*labels),
        "balanced_accuracy": metrics.balanced_accuracy_score(*labels),
        "cohens_kappa": metrics.cohen_kappa_score(*labels),
        "mutual_information": metrics.mutual_info_score(*labels) / np.log(2),
        "rms_mean_error": np.sqrt(
            np.mean([(nz.mean[bin_index] - redshift[bins == bin_index].mean()) ** 2 for bin_index in range(4)])
        ),
        "rms_width_error": np.sqrt(
            np.mean([(nz.width[bin_index] - redshift[bins == bin_index].std()) ** 2 for bin_index in range(4)])
        ),
    }
    scores = result.evaluate_bins(nz=nz)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    divergence = (counts * np.log2(counts.clip(min=1) / predicted_counts.clip(min=1e-9))).sum() / counts.sum()
    assert scores["kl_divergence"] == pytest.approx(divergence, rel=0.15)

    table = make_quiet_stage(stages.TomographicBinner, bin_edges=BIN_EDGES).classify(result.to_qp()).data
    stage_scores = make_quiet_stage(stages.NzEvaluator).evaluate(survey, table, nz.to_qp()).data
    assert {name: values[0] for name, values in stage_scores.items()} == pytest.approx(scores, rel=1e-3)
    with pytest.raises(ab.InputError, match="not its realisations"):
        make_quiet_stage(stages.NzEvaluator).evaluate(survey, table, nz.realizations_to_qp())
    with pytest.raises(ab.InputError, match="ids"):
        make_quiet_stage(stages.NzEvaluator).evaluate(copy_rows(survey, slice(None, None, -1)), table)
