"""Quantized redshift histograms of the leaves of a forest."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.kernels.compilation import compile_kernel
from rail.afterburner.kernels.simd import LANE_COUNT, load_vector, store_vector
from rail.afterburner.pdfs.calibration import MAX_LOG_GRID_NODES
from rail.afterburner.utils.arrays import Array

GRID_INDEX_BITS = (MAX_LOG_GRID_NODES - 1).bit_length()
MAX_QUANTIZED_WEIGHT = 2 ** (32 - GRID_INDEX_BITS) - 1
# Divisible by every leaf size up to 16, and small enough that the sum over 2,000 trees fits in 32 bits.
QUANTIZED_LEAF_WEIGHT = 720_720
MIN_MEDIAN_QUANTIZED_WEIGHT = 10  # Below this, rounding to integers distorts the relative weights.


@dataclass(frozen=True)
class LeafHistograms:
    """The sparse redshift histogram of each leaf, with integer weights.

    Attributes
    ----------
    entry_offsets
        The entries of node i are `packed_entries[entry_offsets[i]:entry_offsets[i + 1]]`.
    packed_entries
        A quantized weight in the high bits, and a grid index in the low `GRID_INDEX_BITS` bits.
    quantization_scale
        The quantized weight that represents 1.
    grid_size
        The number of nodes in the working grid.
    """

    entry_offsets: Array
    packed_entries: Array
    quantization_scale: int
    grid_size: int

    @classmethod
    def build_leaf_histograms(
        cls,
        sample_offsets: Array,
        sample_grid_indices: Array,
        grid_size: int,
        pool_leaves: bool,
        weights: Array | None = None,
    ) -> Self:
        """Build the histograms from the training samples in each leaf.

        Parameters
        ----------
        sample_offsets
            The samples of node i are `sample_grid_indices[sample_offsets[i]:sample_offsets[i + 1]]`.
        sample_grid_indices
            The redshift of each sample, as an index into the working grid.
        grid_size
            The number of nodes in the working grid.
        pool_leaves
            If True, each sample contributes its weight. If False, each leaf's histogram is normalized to 1.
        weights
            The weight of each sample, or None for unit weights.
        """
        if weights is None:
            weights, leaf_weights = np.empty(0, np.float32), np.diff(sample_offsets).astype(float)
        else:
            leaf_weights = _sum_leaf_weights(sample_offsets, weights)
        quantization_scale = (
            max(QUANTIZED_LEAF_WEIGHT // max(leaf_weights.max(initial=1), 1), 1)
            if pool_leaves
            else QUANTIZED_LEAF_WEIGHT
        )
        if (
            pool_leaves
            and len(weights)
            and (
                leaf_weights.max() > QUANTIZED_LEAF_WEIGHT
                or quantization_scale * np.median(weights) < MIN_MEDIAN_QUANTIZED_WEIGHT
            )
        ):
            raise InputError(
                f"The weights are too uneven for pool_leaves (median {np.median(weights):.3g}, largest leaf total "
                f"{leaf_weights.max():.3g}). Cap the largest weights, or set pool_leaves to false."
            )
        leaf_scales = (
            np.full(len(leaf_weights), float(quantization_scale))
            if pool_leaves
            else quantization_scale / leaf_weights.clip(min=1e-300)
        )
        entry_offsets, entries = (
            np.zeros_like(sample_offsets),
            np.zeros(len(sample_grid_indices) + LANE_COUNT, np.uint32),
        )
        _pack_histogram_entries(
            sample_offsets, sample_grid_indices, weights, leaf_scales, np.zeros(grid_size), entry_offsets, entries
        )
        return cls(entry_offsets, entries[: entry_offsets[-1] + LANE_COUNT].copy(), int(quantization_scale), grid_size)

    def sum_histograms(self, leaves: Array, out_of_bag_mask: Array) -> Array:
        """Sum the histograms of each galaxy's leaves, shape (galaxies, grid nodes).

        Parameters
        ----------
        leaves
            The node index of each galaxy's leaf in each tree, shape (trees, galaxies).
        out_of_bag_mask
            True for the trees to include for each galaxy, shape (galaxies, trees).
        """
        histograms = np.empty((len(out_of_bag_mask), self.grid_size), np.float32)
        _accumulate_histograms(
            np.ascontiguousarray(leaves),
            self.entry_offsets,
            self.packed_entries,
            np.float32(1 / self.quantization_scale),
            out_of_bag_mask,
            histograms,
        )
        return histograms


@compile_kernel
def _sum_leaf_weights(sample_offsets: Array, weights: Array) -> Array:
    leaf_weights = np.zeros(len(sample_offsets) - 1)
    for leaf in range(len(leaf_weights)):
        for sample in range(sample_offsets[leaf], sample_offsets[leaf + 1]):
            leaf_weights[leaf] += weights[sample]
    return leaf_weights


@compile_kernel
def _pack_histogram_entries(
    sample_offsets: Array,
    sample_grid_indices: Array,
    weights: Array,
    leaf_scales: Array,
    counts: Array,
    entry_offsets: Array,
    entries: Array,
) -> None:
    """Fill `entry_offsets` and `entries` with the quantized histogram of each leaf.

    `counts` is a zeroed scratch buffer with one element per grid node. `leaf_scales` is the quantized value of a unit
    weight in each leaf. An empty `weights` array means unit weights.
    """
    entry_count = 0
    for leaf in range(len(entry_offsets) - 1):
        start, stop = sample_offsets[leaf], sample_offsets[leaf + 1]
        for sample in range(start, stop):
            counts[sample_grid_indices[sample]] += weights[sample] if len(weights) else 1.0
        for sample in range(start, stop):
            node = sample_grid_indices[sample]
            entries[entry_count] = (
                min(int(counts[node] * leaf_scales[leaf] + 0.5), MAX_QUANTIZED_WEIGHT) << GRID_INDEX_BITS | node
            )
            entry_count += counts[node] > 0
            counts[node] = 0
        entry_offsets[leaf + 1] = entry_count


@compile_kernel
def _accumulate_histograms(
    leaves: Array, entry_offsets: Array, entries: Array, scale: np.float32, out_of_bag_mask: Array, histograms: Array
) -> None:
    """Fill `histograms` with the sum of each galaxy's leaf histograms, multiplied by `scale`.

    The entries are first copied into one queue, because a variable-length loop per leaf causes branch mispredictions.
    """
    entry_starts, entry_stops = np.empty(len(leaves), np.uint32), np.empty(len(leaves), np.uint32)
    counts, uint64 = np.zeros(histograms.shape[1], np.uint32), np.uint64
    queue = np.empty(len(leaves) * len(counts) + LANE_COUNT, np.uint32)
    for row in range(len(histograms)):
        # A separate branch-free loop lets these random memory reads overlap.
        for tree in range(len(leaves)):
            leaf = leaves[tree, row]
            entry_starts[tree], entry_stops[tree] = (
                entry_offsets[leaf],
                entry_offsets[leaf + np.uint32(out_of_bag_mask[row, tree])],
            )
        queue_length = uint64(0)
        for tree in range(len(leaves)):
            start, length = uint64(entry_starts[tree]), uint64(entry_stops[tree]) - uint64(entry_starts[tree])
            store_vector(queue, queue_length, load_vector(entries, start))
            if length > LANE_COUNT:
                for offset in range(uint64(LANE_COUNT), length, uint64(LANE_COUNT)):
                    store_vector(queue, queue_length + uint64(offset), load_vector(entries, start + uint64(offset)))
            queue_length += length
        for index in range(queue_length):
            counts[queue[index] & np.uint32(2**GRID_INDEX_BITS - 1)] += queue[index] >> np.uint32(GRID_INDEX_BITS)
        for node in range(len(counts)):
            histograms[row, node] = np.float32(np.int32(counts[node])) * scale
            counts[node] = 0
