"""The partition of the sky into regions of constant zero points."""

import numpy as np

from rail.afterburner.adaptation.zero_points import SKY_LEAF_MARKER, SkyPartitionTree


def test_sky_partition_leaf_boxes_contain_assigned_positions():
    rng = np.random.default_rng(0)
    positions = rng.uniform(10, 20, (5000, 2))
    partition = SkyPartitionTree.fit(positions, rng.normal(size=(5000, 2)) + (positions > 14))
    boxes, leaf_indices = partition.compute_bounding_boxes(), partition.find_leaf_indices(positions)
    assert len(partition) == 4
    assert (partition.split_axes[leaf_indices] == SKY_LEAF_MARKER).all()
    assert ((positions >= boxes[leaf_indices, 0]) & (positions <= boxes[leaf_indices, 1] + 1e-5)).all()


def test_sky_partition_with_two_fields_splits_in_the_gap():
    rng = np.random.default_rng(0)
    is_second_field = np.arange(2000) >= 1000
    positions = rng.random((2000, 2)) + np.outer(is_second_field, [100, 0])
    outlier_indices = np.argsort(positions[:, 0])[1000:1020]  # Second-field rows with the first field's signal.
    signals = rng.normal(size=(2000, 2)) + is_second_field[:, None]
    signals[outlier_indices] = 0
    np.testing.assert_array_equal(
        SkyPartitionTree.fit(positions, signals).find_leaf_indices(positions), 1 + is_second_field
    )
