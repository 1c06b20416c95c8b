"""The threshold options of `NNCClassifier`."""

import numpy as np
import pytest
from helpers import make_quiet_stage

from rail.afterburner.errors import InputError
from rail.afterburner.utils.metrics import select_top_fraction
from rail.afterburner_stages import NNCClassifier


@pytest.mark.parametrize("chunk_size", [37, 10_000])
def test_classifier_with_keep_fraction_selects_over_all_chunks(nnc, survey, pz, chunk_size):
    scores = (
        make_quiet_stage(NNCClassifier, model=nnc, keep_fraction=0.4, chunk_size=chunk_size).classify(survey, pz).data
    )
    assert list(np.flatnonzero(scores["selected"])) == sorted(select_top_fraction(scores["confidence"], 0.4))
    assert scores.meta["threshold"] == scores["confidence"][scores["selected"]].min()


def test_classifier_with_min_confidence_selects_rows_at_or_above_threshold(nnc, survey, pz):
    scores = make_quiet_stage(NNCClassifier, model=nnc, min_confidence=0.5).classify(survey, pz).data
    np.testing.assert_array_equal(scores["selected"], scores["confidence"] >= 0.5)


def test_classifier_with_two_threshold_options_raises_input_error():
    with pytest.raises(InputError, match="keep_fraction and max_sigma each choose"):
        make_quiet_stage(NNCClassifier, keep_fraction=0.5, max_sigma=0.03)


def test_classifier_with_accuracy_limits_meets_and_records_them(nnc, survey, pz, capsys):
    options = {"max_outlier_rate": 0.01, "max_sigma": 0.05, "progress": True}
    scores = make_quiet_stage(NNCClassifier, model=nnc, **options).classify(survey, pz).data
    residuals = ((scores["zphot"] - survey["redshift"]) / (1 + survey["redshift"]))[scores["selected"]]
    assert len(residuals) > 700
    assert np.mean(np.abs(residuals) > 0.15) < 0.01 + np.sqrt(0.01 / len(residuals))
    assert residuals.std() < 0.05
    assert scores.meta["expected_outlier_rate"] <= 0.01
    assert scores.meta["expected_sigma"] <= 0.05
    assert f"threshold {scores.meta['threshold']:.4g}" in capsys.readouterr().err


def test_classifier_with_unattainable_accuracy_limit_reports_attainable_limit(nnc, survey, pz):
    with pytest.raises(InputError, match=r"The best is max_sigma 0\.0") as exception_info:
        make_quiet_stage(NNCClassifier, model=nnc, max_sigma=0.001).classify(survey, pz)
    attainable_sigma = float(str(exception_info.value).split("The best is max_sigma ")[1].split(",")[0])
    assert (
        make_quiet_stage(NNCClassifier, model=nnc, max_sigma=attainable_sigma)
        .classify(survey, pz)
        .data["selected"]
        .any()
    )
