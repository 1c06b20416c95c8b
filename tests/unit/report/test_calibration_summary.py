"""The report's calibration assessment."""

import numpy as np
import pytest

from rail.afterburner.report.calibration_summary import describe_calibration


@pytest.mark.parametrize(
    ("failure_count", "pit_exponent", "expected_prefix"),
    [
        (50, 1, "Yes: of 1,000 selected galaxies, 5.0% were expected to be wrong and 5.0% are"),
        (100, 1, "No, the confidences are too high"),
        (10, 1, "Yes, and the confidences are conservative"),
        (50, 2, "The confidences can, but the PDFs are biased"),
    ],
)
def test_describe_calibration_by_failure_count_and_pit_returns_expected_assessment(
    failure_count, pit_exponent, expected_prefix
):
    galaxies = {
        "confidence": np.full(1000, 0.95),
        "right": np.arange(1000) >= failure_count,
        "selected": np.ones(1000, bool),
    }
    galaxies["pit"] = np.linspace(0, 1, 1000) ** pit_exponent
    assert describe_calibration(galaxies, is_survey_sample=True).startswith(expected_prefix)
    assert describe_calibration(galaxies, is_survey_sample=False).startswith("On held-out training galaxies, ")
    assert "cannot be assessed" in describe_calibration(
        galaxies | {"selected": np.zeros(1000, bool)}, is_survey_sample=True
    )


def test_describe_calibration_with_dominant_weight_reports_effective_sample_size():
    galaxies = {"confidence": np.full(1000, 0.99), "right": np.ones(1000, bool), "selected": np.ones(1000, bool)}
    galaxies |= {"pit": np.linspace(0, 1, 1000), "sample_weight": np.where(np.arange(1000) == 500, 999.0, 1.0)}
    assert describe_calibration(galaxies, is_survey_sample=False).startswith(
        "Not for the whole survey: the effective sample size is 4 (minimum 100)."
    )
