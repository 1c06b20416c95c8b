"""An assessment of the calibration of the confidences and the PDFs."""

import numpy as np

from rail.afterburner.report.accuracy_sample import MIN_REPORT_TRUE_REDSHIFTS
from rail.afterburner.selection.cuts import get_sample_weights
from rail.afterburner.utils.arrays import Columns
from rail.afterburner.utils.metrics import compute_effective_sample_size, compute_pit_ks_distance

MAX_FAILURE_COUNT_RATIO = 1.25  # Observed failures among the selected galaxies, over those their confidences predict.
PIT_KS_TOLERANCE = 0.05
KS_CRITICAL_VALUE_95 = 1.36  # Divided by √n, the critical KS distance at the 5% significance level.


def describe_calibration(galaxies: Columns, is_survey_sample: bool, caveat: str | None = None) -> str:
    """Return the text that answers the report's heading "Can the numbers be trusted?".

    Parameters
    ----------
    galaxies
        The columns `selected`, `right`, `confidence`, `pit` and optional `sample_weight` of galaxies with true
        redshifts.
    is_survey_sample
        True if `galaxies` are from the survey, False if they are held-out training galaxies.
    caveat
        A clause that says why `galaxies` do not establish the calibration of the whole survey. With one, the answer is
        never yes.
    """
    selected, weights = galaxies["selected"], get_sample_weights(galaxies)
    if not selected.any():
        return f"The calibration cannot be assessed, because {caveat or 'no galaxy with a true redshift is selected'}."
    observed_rate = np.average(~galaxies["right"][selected], weights=weights[selected])
    expected_rate = np.average(1 - galaxies["confidence"][selected], weights=weights[selected])
    ks_distance, effective_count = (
        compute_pit_ks_distance(galaxies["pit"], weights),
        compute_effective_sample_size(weights),
    )
    selected_count = compute_effective_sample_size(weights[selected])
    poisson_margin = 2 * np.sqrt(max(expected_rate * selected_count, 1)) / selected_count
    if caveat is None and round(effective_count) < MIN_REPORT_TRUE_REDSHIFTS:
        caveat = f"the effective sample size is {effective_count:.0f} (minimum {MIN_REPORT_TRUE_REDSHIFTS})"

    if observed_rate > MAX_FAILURE_COUNT_RATIO * expected_rate + poisson_margin:
        assessment = "no, the confidences are too high"
    elif ks_distance >= PIT_KS_TOLERANCE + KS_CRITICAL_VALUE_95 / np.sqrt(effective_count):
        assessment = ("" if caveat else "the confidences can, but ") + "the PDFs are biased or of the wrong width"
    elif caveat:
        assessment = "the test finds no miscalibration"
    elif observed_rate < expected_rate / MAX_FAILURE_COUNT_RATIO - poisson_margin:
        assessment = "yes, and the confidences are conservative"
    else:
        assessment = "yes"
    if not is_survey_sample:
        assessment = f"on held-out training galaxies, weighted to the survey, {assessment}"
    return (f"Not for the whole survey: {caveat}. " if caveat else "") + (
        f"{assessment[0].upper()}{assessment[1:]}: of {selected.sum():,} selected galaxies, {expected_rate:.1%} were "
        f"expected to be wrong and {observed_rate:.1%} are, and the PIT of all {len(selected):,} has a KS distance of "
        f"{ks_distance:.3f} from uniform."
    )
