"""The TPZ forest's kernels, compared with reference implementations, and validation of its arrays."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import (
    BAND_COLUMNS,
)
from sklearn.tree import DecisionTreeRegressor

from rail.afterburner.estimators.tpz.leaf_histograms import LeafHistograms
from rail.afterburner.estimators.tpz.traversal import FEATURE_BITS
from rail.afterburner.estimators.tpz.tree_builder import convert_sklearn_tree
from rail.afterburner.pdfs.calibration import MAX_LOG_GRID_NODES


@pytest.mark.parametrize(("centre", "feature_count"), [(24, 5), (-24, 33), (0, 256)])
def test_find_leaf_indices_of_converted_tree_match_scikit_learn(centre, feature_count):
    rng = np.random.default_rng(0)
    # At 24, thresholds fall between adjacent floats.
    features = (centre + rng.normal(size=(3001, feature_count)) * 1e-4).astype(np.float32)
    sklearn_tree = DecisionTreeRegressor(min_samples_leaf=2, random_state=0).fit(features, rng.normal(size=3001))
    actual_leaves, expected_leaves = (
        convert_sklearn_tree(sklearn_tree.tree_, 10).find_leaf_indices(features, np.arange(3002))[0],
        sklearn_tree.apply(features),
    )
    assert (
        len(set(zip(actual_leaves, expected_leaves, strict=True)))
        == len(set(actual_leaves))
        == len(set(expected_leaves))
        > 500
    )


@pytest.mark.parametrize("pooled", [False, True])
def test_compute_histograms_with_tree_mask_matches_reference_traversal(tpz, survey, pooled):
    forest, rng = tpz.forest, np.random.default_rng(1)
    features = tpz.features(np.column_stack([survey[band][:40].clip(max=28) for band in BAND_COLUMNS]))
    row_offsets, tree_mask = np.append(np.arange(37), 40), rng.random((37, len(forest))) < 0.7
    expected = np.zeros((37, forest.grid_size))
    for row, tree in np.argwhere(tree_mask):
        values, node = (
            features[row_offsets[row] + tree % (row_offsets[row + 1] - row_offsets[row])],
            forest.root_indices[tree],
        )
        while np.isfinite(forest.thresholds[node]):
            left_child, feature_index = divmod(int(forest.node_links[node]), 2**FEATURE_BITS)
            node = forest.root_indices[tree] + left_child + (values[feature_index] > forest.thresholds[node])
        leaf = slice(forest.leaf_sample_offsets[node], forest.leaf_sample_offsets[node + 1])
        weights = forest.leaf_sample_weights[leaf]
        np.add.at(expected[row], forest.leaf_sample_grid_indices[leaf], weights if pooled else weights / weights.sum())
    np.testing.assert_allclose(
        forest.compute_histograms(features, row_offsets, np.arange(37), tree_mask, pooled), expected, rtol=1e-5
    )


@pytest.mark.parametrize("pooled", [False, True])
def test_sum_histograms_with_any_leaf_size_matches_bincount(pooled):
    rng, leaf_sizes = np.random.default_rng(2), np.array([0, 1, 16, 17, 33, 5000])
    leaf_offsets = np.append(0, leaf_sizes.cumsum()).astype(np.uint32)
    grid_indices = rng.integers(MAX_LOG_GRID_NODES, size=leaf_sizes.sum()).astype(np.uint16)
    leaf_indices = np.tile(np.arange(len(leaf_sizes), dtype=np.uint32), (2000, 1))
    histograms = LeafHistograms.build_leaf_histograms(
        leaf_offsets, grid_indices, MAX_LOG_GRID_NODES, pooled
    ).sum_histograms(leaf_indices, np.ones((len(leaf_sizes), 2000), bool))
    for histogram, leaf_grid_indices in zip(histograms, np.split(grid_indices, leaf_offsets[1:-1]), strict=True):
        expected = (
            2000
            * np.bincount(leaf_grid_indices, minlength=MAX_LOG_GRID_NODES)
            / (1 if pooled else max(len(leaf_grid_indices), 1))
        )
        np.testing.assert_allclose(histogram, expected, rtol=4e-3 if len(leaf_grid_indices) > 100 else 1e-4)


@pytest.mark.parametrize(
    ("array_name", "value"),
    [
        ("node_links", 2**31),
        ("node_links", 255 + 256),
        ("node_links", 0),
        ("leaf_sample_grid_indices", 60_000),
        ("leaf_sample_offsets", 2**30),
        ("root_indices", 5),
    ],
)
def test_forest_with_invalid_indices_raises_value_error(tpz, array_name, value):
    corrupted = getattr(tpz.forest, array_name).copy()
    corrupted[0] = value
    with pytest.raises(ValueError, match="inconsistent"):
        replace(tpz.forest, **{array_name: corrupted})
