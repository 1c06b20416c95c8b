"""Decision trees stored as flat arrays."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.estimators.tpz import traversal
from rail.afterburner.estimators.tpz.leaf_histograms import LeafHistograms
from rail.afterburner.estimators.tpz.traversal import FEATURE_BITS
from rail.afterburner.utils.arrays import Array, check_model_consistency, iterate_slices

TRAVERSAL_ROWS_PER_BLOCK = 1008  # Not a power of two, to avoid cache conflicts between a galaxy's leaf indices.


@dataclass(frozen=True)
class DecisionForest:
    """The nodes of all trees, concatenated tree by tree.

    Attributes
    ----------
    root_indices
        The index of each tree's first node, followed by the total node count.
    node_links
        For each node, the index of its left child within the tree, shifted left by `FEATURE_BITS`, and its feature
        index in the low bits. The right child follows the left child. A leaf is its own left child.
    thresholds
        A galaxy goes to the right child if its feature exceeds the threshold. Infinite for a leaf.
    leaf_sample_offsets
        The samples of node i are `leaf_sample_grid_indices[leaf_sample_offsets[i]:leaf_sample_offsets[i + 1]]`.
    leaf_sample_grid_indices
        The redshift of each training galaxy in each leaf, as an index into the working grid.
    feature_count, grid_size
        The number of input features, and of nodes in the working grid.
    leaf_sample_weights
        The weight of each leaf sample, or None for equal weights.
    """

    root_indices: Array
    node_links: Array
    thresholds: Array
    leaf_sample_offsets: Array
    leaf_sample_grid_indices: Array
    feature_count: int
    grid_size: int
    leaf_sample_weights: Array | None = None

    def __post_init__(self) -> None:
        arrays = (
            self.root_indices,
            self.node_links,
            self.thresholds,
            self.leaf_sample_offsets,
            self.leaf_sample_grid_indices,
        )
        expected_dtypes = (np.int64, np.uint32, np.float32, np.uint32, np.uint16)
        check_model_consistency(
            all(array.ndim == 1 and array.dtype == dtype for array, dtype in zip(arrays, expected_dtypes, strict=True)),
            "tree arrays",
        )
        check_model_consistency(
            len(self.root_indices) > 1
            and self.root_indices[0] == 0
            and (self.root_indices[1:] > self.root_indices[:-1]).all(),
            "tree roots",
        )
        check_model_consistency(
            self.root_indices[-1] == len(self.node_links) == len(self.thresholds) == len(self.leaf_sample_offsets) - 1,
            "tree sizes",
        )
        check_model_consistency((self.leaf_sample_offsets[1:] >= self.leaf_sample_offsets[:-1]).all(), "leaves")
        check_model_consistency(
            self.leaf_sample_offsets[-1] == len(self.leaf_sample_grid_indices)
            and self.leaf_sample_grid_indices.max(initial=0) < self.grid_size,
            "leaves",
        )
        if (weights := self.leaf_sample_weights) is not None:
            check_model_consistency(
                weights.shape == self.leaf_sample_grid_indices.shape and weights.dtype == np.float32,
                "weights of leaves",
            )
            check_model_consistency(((weights >= 0) & (weights < np.inf)).all(), "weights of leaves")
        check_model_consistency((self.node_links & (2**FEATURE_BITS - 1)).max() < self.feature_count, "tree features")
        for start, stop in zip(self.root_indices[:-1], self.root_indices[1:], strict=True):
            node_indices, left_children = np.arange(stop - start), self.node_links[start:stop] >> FEATURE_BITS
            is_leaf = (left_children == node_indices) & (self.thresholds[start:stop] == np.inf)
            check_model_consistency(
                (is_leaf | ((left_children > node_indices) & (left_children + 1 < stop - start))).all(), "tree links"
            )

    def __len__(self) -> int:
        return len(self.root_indices) - 1

    @classmethod
    def concatenate_forests(cls, forests: Sequence[Self]) -> Self:
        """Concatenate the trees of several forests into one forest.

        Parameters
        ----------
        forests
            Forests with the same features and working grid.
        """
        node_counts = np.concatenate([np.diff(forest.root_indices) for forest in forests])
        leaf_sizes = np.concatenate([np.diff(forest.leaf_sample_offsets) for forest in forests])
        weights = [forest.leaf_sample_weights for forest in forests if forest.leaf_sample_weights is not None]
        return cls(
            np.concatenate([[0], np.cumsum(node_counts)]),
            np.concatenate([forest.node_links for forest in forests]),
            np.concatenate([forest.thresholds for forest in forests]),
            np.concatenate([[0], np.cumsum(leaf_sizes, dtype=np.int64)]).astype(np.uint32),
            np.concatenate([forest.leaf_sample_grid_indices for forest in forests]),
            forests[0].feature_count,
            forests[0].grid_size,
            np.concatenate(weights) if weights else None,
        )

    @functools.cached_property
    def _packed_nodes(self) -> Array:
        return traversal.pack_nodes(self.node_links, self.thresholds)

    @functools.cached_property
    def _get_leaf_histograms(self) -> Callable[[bool], LeafHistograms]:
        leaf_arguments = (self.leaf_sample_offsets, self.leaf_sample_grid_indices, self.grid_size)
        return functools.cache(
            functools.partial(LeafHistograms.build_leaf_histograms, *leaf_arguments, weights=self.leaf_sample_weights)
        )

    def find_leaf_indices(self, features: Array, draw_offsets: Array) -> Array:
        """Return the node index of the leaf that each galaxy reaches in each tree, shape (trees, galaxies).

        Parameters
        ----------
        features
            The feature matrix, shape (total draws, features).
        draw_offsets
            The draws of galaxy i are `features[draw_offsets[i]:draw_offsets[i + 1]]`. Successive trees cycle through
            them.
        """
        check_model_consistency(features.shape == (draw_offsets[-1], self.feature_count), "features")
        return traversal.find_leaves(
            self.root_indices, self._packed_nodes, features, draw_offsets[:-1], np.diff(draw_offsets)
        )

    def partition_rows(self, features: Array, draw_offsets: Array) -> list[Array]:
        """Partition the galaxy indices into blocks that fit in the CPU cache.

        Galaxies are sorted by their leaf in the first tree, because those that share a leaf take similar paths in all
        trees.

        Parameters
        ----------
        features
            The feature matrix, shape (total draws, features).
        draw_offsets
            The draws of galaxy i are `features[draw_offsets[i]:draw_offsets[i + 1]]`. Successive trees cycle through
            them.
        """
        check_model_consistency(features.shape == (draw_offsets[-1], self.feature_count), "features")
        order = traversal.find_leaves(
            self.root_indices[:2], self._packed_nodes, features, draw_offsets[:-1], np.diff(draw_offsets)
        )[0].argsort()
        return [order[block] for block in iterate_slices(len(order), TRAVERSAL_ROWS_PER_BLOCK)]

    def compute_histograms(
        self, features: Array, draw_offsets: Array, rows: Array, out_of_bag_mask: Array, pool_leaves: bool
    ) -> Array:
        """Sum the redshift histograms of the leaves that each galaxy reaches, shape (rows, grid nodes).

        Parameters
        ----------
        features
            The feature matrix, shape (total draws, features).
        draw_offsets
            The draws of galaxy i are `features[draw_offsets[i]:draw_offsets[i + 1]]`. Successive trees cycle through
            them.
        rows
            The indices of the galaxies to evaluate.
        out_of_bag_mask
            True for the trees to include for each galaxy, shape (rows, trees).
        pool_leaves
            Whether to weight each leaf by the total weight of its samples, instead of equally.
        """
        check_model_consistency(features.shape == (draw_offsets[-1], self.feature_count), "features")
        check_model_consistency(out_of_bag_mask.shape == (len(rows), len(self)), "trees and training rows")
        leaves = traversal.find_leaves(
            self.root_indices,
            self._packed_nodes,
            features,
            draw_offsets[rows],
            draw_offsets[rows + 1] - draw_offsets[rows],
        )
        return self._get_leaf_histograms(pool_leaves).sum_histograms(leaves, out_of_bag_mask)
