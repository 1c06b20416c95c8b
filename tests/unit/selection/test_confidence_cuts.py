"""Confidence cuts for a target count or an accuracy limit."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rail.afterburner.flags import Flag
from rail.afterburner.selection.accuracy import HeldOutScores
from rail.afterburner.selection.cuts import find_cut_for_total_weight
from rail.afterburner.utils.arrays import iterate_slices
from rail.afterburner.utils.metrics import select_top_fraction


@given(st.lists(st.floats(0, 1) | st.sampled_from([0.0, 0.5, 1.0]), max_size=40), st.floats(0, 1), st.integers(1, 9))
def test_find_cut_for_total_weight_with_any_chunk_size_selects_exact_count(values, keep_fraction, chunk_size):
    confidence = np.array(values)
    chunks = [
        {"confidence": confidence[rows], "flags": np.zeros(len(values), int)[rows]}
        for rows in iterate_slices(len(values), chunk_size)
    ]
    cut = find_cut_for_total_weight(lambda: chunks, round(keep_fraction * len(values)))
    selected = np.concatenate([chunk["selected"] for chunk in cut.mark_chunks(chunks)])
    assert list(np.flatnonzero(selected)) == sorted(select_top_fraction(confidence, keep_fraction))


def test_find_loosest_cut_under_covariate_shift_meets_accuracy_limit():
    """In cell 1 (10% of the training set, 80% of the survey), the outlier rate is 4 times `1 - confidence`."""
    rng = np.random.default_rng(0)

    def simulate_scores(row_count, faint_fraction):
        predicted_outlier_probability, cells = (
            10 ** rng.uniform(-3, -0.7, row_count),
            (rng.random(row_count) < faint_fraction).astype(np.uint8),
        )
        return (
            1 - predicted_outlier_probability,
            cells,
            rng.random(row_count) < predicted_outlier_probability * (1 + 3 * cells),
        )

    confidence, cells, outliers = simulate_scores(50_000, 0.1)
    held_out = HeldOutScores(confidence, 1 + 0.5 * outliers, np.ones(50_000), cells, np.ones(50_000))
    confidence, cells, outliers = simulate_scores(200_000, 0.8)
    scores = {
        "confidence": confidence,
        "cell": cells,
        "flags": Flag.FAR_FROM_TRAINING.to_bitmask(np.arange(200_000) < 99),
    }
    selected = held_out.estimate_accuracy(lambda: [scores]).find_loosest_cut({"outlier_rate": 0.03}).select_rows(scores)
    assert 0.022 < outliers[selected].mean() < 0.031
    assert not selected[:99].any()
