"""The evaluators apply `sample_weight_col` and `usable_if`."""

import numpy as np
import pytest
from helpers import make_quiet_stage

from rail import afterburner_stages as stages
from rail.afterburner.errors import InputError
from rail.afterburner.evaluation.curves import Curves
from rail.afterburner.utils.metrics import compute_pit_ks_distance, compute_point_metrics

TOMOGRAPHY_OPTIONS = {"bin_zmin": 0, "bin_zmax": 3, "cuts": [0, 0.9], "max_bins": 12, "signal_to_noise": False}


@pytest.fixture(scope="module")
def weights(survey):
    return np.digitize(survey["mag_i_lsst"], [23, 24, 25])


@pytest.mark.parametrize("is_stored", [False, True])
def test_tomography_evaluator_with_weights_returns_weighted_fractions(survey, pz, scores, weights, is_stored):
    stage = make_quiet_stage(
        stages.TomographyEvaluator, **TOMOGRAPHY_OPTIONS, **({} if is_stored else {"sample_weight_col": "w"})
    )
    stored_weights = {"sample_weight": weights if is_stored else np.ones(1200)}
    table = stage.evaluate(survey | {"w": weights}, pz, dict(scores) | stored_weights).data
    is_misassigned = np.floor(scores["zphot"] / 0.25) != np.floor(survey["redshift"] / 0.25)
    selected_weights, rows = [weights, weights * scores["selected"]], table["n_bins"] == 12
    np.testing.assert_allclose(
        table["contamination"][rows], [np.average(is_misassigned, weights=w) for w in selected_weights]
    )
    np.testing.assert_allclose(table["kept_fraction"][rows], [w.sum() / weights.sum() for w in selected_weights])


def test_tomography_evaluator_signal_to_noise_depends_on_effective_count(survey, pz, scores):
    options = TOMOGRAPHY_OPTIONS | {"signal_to_noise": True, "max_bins": 1, "cuts": [0], "sample_weight_col": "w"}
    unit_ratio, scaled_ratio, uneven_ratio = (
        make_quiet_stage(stages.TomographyEvaluator, **options)
        .evaluate(survey | {"w": np.resize(pattern, 1200)}, pz, scores)
        .data["signal_to_noise"][0]
        for pattern in ([1.0], [8.0], [1.0, 9.0])
    )
    assert scaled_ratio == pytest.approx(unit_ratio)
    assert uneven_ratio < 0.8 * unit_ratio


def test_selection_evaluator_with_integer_weights_equals_repeated_rows(survey, pz, scores, weights):
    stage = make_quiet_stage(stages.SelectionEvaluator, sample_weight_col="w", n_bootstrap=2)
    curves = Curves.from_table(stage.evaluate(survey | {"w": weights}, pz, scores).data)
    rows = np.repeat(np.arange(1200), weights)
    for name, value in compute_point_metrics(scores["zphot"][rows], survey["redshift"][rows]).items():
        assert curves[name, "confidence"].value[-1] == pytest.approx(value, rel=1e-5)
    best_rows = rows[np.argsort(-scores["confidence"][rows])[: len(rows) // 2]]
    best_metrics = compute_point_metrics(scores["zphot"][best_rows], survey["redshift"][best_rows])
    assert curves["nmad", "confidence"].value[9] == pytest.approx(best_metrics["nmad"], rel=0.01)
    is_right = np.abs(scores["zphot"] - survey["redshift"]) < 0.1 * (1 + survey["redshift"])
    assert curves["reliability", ""].value[-1] == pytest.approx(
        is_right[rows][scores["confidence"][rows] >= 0.9].mean()
    )
    pit = np.ravel(pz.cdf(survey["redshift"][:, None]))
    assert curves["pit_ks", ""].value[0] == pytest.approx(compute_pit_ks_distance(pit[rows]), abs=0.003)
    assert curves["kept_by_magnitude", ""].x.min() > 23


@pytest.mark.parametrize("stage_name", ["SelectionEvaluator", "TomographyEvaluator"])
@pytest.mark.parametrize("options", [{"sample_weight_col": "absent"}, {"usable_if": {"absent": True}}])
def test_evaluator_with_missing_survey_column_raises_input_error(stage_name, options, survey, pz, scores):
    with pytest.raises(InputError, match="absent"):
        make_quiet_stage(getattr(stages, stage_name), **options).evaluate(survey, pz, scores)


def test_evaluators_with_usable_if_select_no_failing_row(survey, pz, scores):
    is_usable = np.arange(1200) % 2 == 0
    truth, options = survey | {"type": np.where(is_usable, "GALAXY", "STAR")}, {"usable_if": {"type": ["GALAXY"]}}
    expected_fraction = (scores["selected"] & is_usable).mean()

    stage = make_quiet_stage(stages.TomographyEvaluator, **TOMOGRAPHY_OPTIONS, **options)
    assert stage.evaluate(truth, pz, scores).data["kept_fraction"][-1] == pytest.approx(expected_fraction)
    stage = make_quiet_stage(stages.SelectionEvaluator, n_bootstrap=2, **options)
    counts = Curves.from_table(stage.evaluate(truth, pz, scores).data)["count_by_confidence", ""].value
    assert counts[-1] == pytest.approx(1200 * expected_fraction)
    bins = make_quiet_stage(stages.TomographicBinner).classify(pz, scores)
    metrics = make_quiet_stage(stages.NzEvaluator, **options).evaluate(truth, bins).data
    assert metrics["assigned"][0] == pytest.approx(expected_fraction)
