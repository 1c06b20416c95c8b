"""Tree construction with scikit-learn."""

from dataclasses import replace
from typing import Any

import numpy as np

from rail.afterburner.estimators.tpz.forest import DecisionForest
from rail.afterburner.estimators.tpz.options import TPZOptions
from rail.afterburner.estimators.tpz.traversal import FEATURE_BITS
from rail.afterburner.pdfs.calibration import LogRedshiftGrid
from rail.afterburner.utils.arrays import Array


def compute_split_targets(redshift: Array, options: TPZOptions) -> Array:
    """Compute the targets on which the trees split.

    Parameters
    ----------
    redshift
        The training redshifts, shape (rows,).
    options
        `mode`, `n_classes` and `split_terms` select the targets.

    Returns
    -------
    targets
        Redshift bin indices in classification mode, or the redshifts if `split_terms` is 0, shape (rows,). Otherwise a
        cosine basis of the redshift's rank, shape (rows, split_terms).
    """
    if options.mode == "classification":
        log_redshift = np.log1p(redshift)
        return np.digitize(log_redshift, np.histogram_bin_edges(log_redshift, options.n_classes)[1:-1])
    if options.split_terms == 0:
        return redshift
    # The squared error of an orthogonal basis is a CDE loss (Pospisil & Lee 2018). Ranks make it scale-invariant.
    rank = np.searchsorted(np.sort(redshift), redshift) / len(redshift)
    frequencies = np.arange(1, options.split_terms + 1)
    return np.cos(np.pi * rank[:, None] * frequencies) / np.sqrt(frequencies)


def grow_tree(
    features: Array,
    targets: Array,
    redshift: Array,
    in_bag_counts: Array,
    weights: Array,
    grid: LogRedshiftGrid,
    options: TPZOptions,
    rng: np.random.Generator,
) -> DecisionForest:
    """Grow one tree on a bootstrap sample, and return it as a forest of one tree.

    Parameters
    ----------
    features
        The feature matrix, shape (rows, features).
    targets
        The split targets from `compute_split_targets`.
    redshift, weights
        The redshift and the weight of each training row, shape (rows,).
    in_bag_counts
        The multiplicity of each row in the bootstrap sample, shape (rows,).
    grid
        The working grid on which the leaves store redshifts.
    options
        The tree hyperparameters.
    rng
        The generator for the row subsample and the splits.
    """
    from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

    in_bag_rows = np.flatnonzero(in_bag_counts)
    split_rows = np.sort(rng.permutation(in_bag_rows)[: options.split_rows])
    sklearn_tree = (DecisionTreeClassifier if options.mode == "classification" else DecisionTreeRegressor)(
        splitter=options.thresholds,
        min_samples_leaf=options.min_leaf,
        max_features=max(1, round(options.feature_fraction * features.shape[1])),
        random_state=int(rng.integers(2**31)),
    )
    sklearn_tree.fit(features[split_rows], targets[split_rows], sample_weight=(in_bag_counts * weights)[split_rows])
    tree = convert_sklearn_tree(sklearn_tree.tree_, grid.size)

    leaves = tree.find_leaf_indices(features[in_bag_rows], np.arange(len(in_bag_rows) + 1))[0]
    sample_rows = in_bag_rows[leaves.argsort(kind="stable")]
    sample_offsets = np.concatenate([[0], np.cumsum(np.bincount(leaves, minlength=len(tree.node_links)))]).astype(
        np.uint32
    )
    sample_weights = None if (weights == 1).all() else weights[sample_rows].astype(np.float32)
    return replace(
        tree,
        leaf_sample_offsets=sample_offsets,
        leaf_sample_grid_indices=grid.find_nearest_nodes(redshift[sample_rows]),
        leaf_sample_weights=sample_weights,
    )


def convert_sklearn_tree(tree: Any, grid_size: int) -> DecisionForest:
    """Convert a scikit-learn tree to a forest of one tree with empty leaves, renumbered so siblings are adjacent.

    Parameters
    ----------
    tree
        The `tree_` attribute of a fitted scikit-learn tree.
    grid_size
        The number of nodes in the working grid.
    """
    internal_nodes = np.flatnonzero(tree.children_left >= 0)
    left_indices = 2 * np.arange(len(internal_nodes)) + 1
    new_indices = np.zeros(tree.node_count, np.int64)
    new_indices[tree.children_left[internal_nodes]], new_indices[tree.children_right[internal_nodes]] = (
        left_indices,
        left_indices + 1,
    )

    links = np.arange(tree.node_count, dtype=np.uint32) << FEATURE_BITS
    links[new_indices[internal_nodes]] = left_indices << FEATURE_BITS | tree.feature[internal_nodes]
    thresholds = np.full(tree.node_count, np.inf, np.float32)
    float64_thresholds = tree.threshold[internal_nodes]
    float32_thresholds = float64_thresholds.astype(np.float32)
    # Rounding down keeps every comparison with a single-precision feature as scikit-learn makes it.
    thresholds[new_indices[internal_nodes]] = np.where(
        float32_thresholds > float64_thresholds,
        np.nextafter(float32_thresholds, np.float32(-np.inf)),
        float32_thresholds,
    )
    empty_leaf_samples = np.zeros(tree.node_count + 1, np.uint32), np.empty(0, np.uint16)
    return DecisionForest(
        np.array([0, tree.node_count]), links, thresholds, *empty_leaf_samples, tree.n_features, grid_size
    )
