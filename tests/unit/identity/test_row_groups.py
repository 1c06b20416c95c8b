"""Grouping of linked training rows, and their in-bag membership."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rail.afterburner.identity.duplicate_matcher import DuplicateMatcher, GalaxyFingerprints, compute_id_keys
from rail.afterburner.identity.hashing import label_connected_rows
from rail.afterburner.identity.membership import InBagMask, TrainingRowIndex
from rail.afterburner.training.folds import draw_bootstrap_counts, draw_fold_mask


def test_label_connected_rows_with_two_label_arrays_links_by_either():
    np.testing.assert_array_equal(
        label_connected_rows(5, np.array([1, 1, 2, 3, 4]), np.array([7, 8, 8, 9, 9])), [0, 0, 0, 1, 1]
    )


@given(st.integers(2, 12), st.integers(50, 200), st.integers(0, 100))
def test_in_bag_mask_keeps_groups_together_and_leaves_each_row_out_of_bag(member_count, group_count, seed):
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(group_count), 2)
    folds = draw_fold_mask(groups, member_count, 1 / member_count, rng)
    magnitudes = 15 + 0.01 * np.append(groups, 999)[:, None]
    fingerprints = GalaxyFingerprints(magnitudes, magnitudes, compute_id_keys(None, len(magnitudes)))
    matcher, _ = DuplicateMatcher.fit(fingerprints[:-1], np.array([30.0]))
    training_row_indices = TrainingRowIndex(fingerprints.magnitude_hashes[:-1], matcher).find_indices(fingerprints)
    for is_in_bag in (draw_bootstrap_counts(groups, member_count, rng) > 0, folds):
        np.testing.assert_array_equal(is_in_bag[::2], is_in_bag[1::2])
        out_of_bag_mask, is_training_row = (
            InBagMask.from_mask(is_in_bag).get_out_of_bag_mask(training_row_indices),
            training_row_indices >= 0,
        )
        np.testing.assert_array_equal(out_of_bag_mask[:-1], ~is_in_bag)
        assert out_of_bag_mask.any(axis=1).all()
        assert out_of_bag_mask[-1].all()
        np.testing.assert_array_equal(is_training_row, [True] * len(groups) + [False])
