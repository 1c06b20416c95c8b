"""Branch-free tree traversal.

A node is packed into one 64-bit word: its left child, the complement of its threshold, and its feature index. Adding a
galaxy's feature value to the middle field carries into the child field exactly when the value exceeds the threshold, so
a step needs no comparison. A leaf holds its own index, and zeros in the other fields.
"""

import numpy as np

from rail.afterburner.kernels.compilation import compile_exact_kernel
from rail.afterburner.utils.arrays import Array

FEATURE_BITS = 8
CHILD_SHIFT = FEATURE_BITS + 32
# Galaxies traversed together so that their memory reads overlap. More would spill registers. `_traverse_tree` has one
# variable for each, because Numba does not keep arrays in registers.
INTERLEAVED_ROW_COUNT = 12


def find_leaves(root_indices: Array, nodes: Array, features: Array, draw_starts: Array, draw_counts: Array) -> Array:
    """Return the node index of the leaf that each galaxy reaches in each tree, shape (trees, galaxies).

    Parameters
    ----------
    root_indices
        The index of each tree's first node, followed by the end index of the last tree.
    nodes
        The packed nodes from `pack_nodes`.
    features
        The feature matrix, shape (total draws, features).
    draw_starts, draw_counts
        The first row and the number of rows of each galaxy in `features`, shape (galaxies,). Successive trees cycle
        through these rows.
    """
    # A structured dtype makes the row stride a compile-time constant, which saves a multiplication in every step.
    record_dtype = np.dtype([("values", np.uint64, -(-features.shape[1] // 32) * 32)], align=True)
    galaxies = np.zeros(-(-len(draw_starts) // INTERLEAVED_ROW_COUNT) * INTERLEAVED_ROW_COUNT, record_dtype)
    leaves = np.empty((len(root_indices) - 1, len(galaxies)), np.uint32)
    draw_schedule = draw_starts, draw_counts, np.arange(len(draw_starts)), np.flatnonzero(draw_counts > 1)
    _traverse_forest(root_indices, nodes, np.ascontiguousarray(features, np.float32), draw_schedule, galaxies, leaves)
    return leaves[:, : len(draw_starts)]


@compile_exact_kernel
def _encode_sortable_float(value: np.float32) -> np.uint64:
    """Map `value` to a 32-bit integer with the same sort order. +0 equals -0, and NaN sorts lowest."""
    bits = np.int64(np.float32(value).view(np.uint32))
    absolute_bits = bits & (2**31 - 1)
    return np.uint64(
        0 if absolute_bits > 0x7F800000 else 2**31 + (absolute_bits if absolute_bits == bits else -absolute_bits)
    )


@compile_exact_kernel
def pack_nodes(node_links: Array, thresholds: Array) -> Array:
    """Pack each node into one 64-bit word.

    Parameters
    ----------
    node_links, thresholds
        The attributes of `DecisionForest` with these names, shape (nodes,).
    """
    nodes, uint64 = np.empty(len(node_links), np.uint64), np.uint64
    for node in range(len(node_links)):
        child, feature = uint64(node_links[node] >> FEATURE_BITS), uint64(node_links[node] & (2**FEATURE_BITS - 1))
        split_bits = (uint64(2**32 - 1) - _encode_sortable_float(thresholds[node])) << uint64(FEATURE_BITS) | feature
        nodes[node] = child << uint64(CHILD_SHIFT) | (uint64(0) if thresholds[node] == np.inf else split_bits)
    return nodes


@compile_exact_kernel
def _traverse_forest(
    root_indices: Array, nodes: Array, features: Array, draw_schedule: tuple[Array, ...], galaxies: Array, leaves: Array
) -> None:
    draw_starts, draw_counts, all_rows, multi_draw_rows = draw_schedule
    for tree in range(len(leaves)):
        for row in multi_draw_rows if tree else all_rows:
            draw = draw_starts[row] + tree % draw_counts[row]
            for feature in range(features.shape[1]):
                galaxies[row].values[feature] = _encode_sortable_float(features[draw, feature]) << np.uint64(
                    FEATURE_BITS
                )
        _traverse_tree(nodes[root_indices[tree] :], galaxies, leaves[tree], np.uint64(root_indices[tree]))


@compile_exact_kernel
def _descend_node(node: np.uint64, galaxy: Array, visited_bits: np.uint64) -> tuple[np.uint64, np.uint64]:
    """Return the index of the child that `galaxy` descends to, and `visited_bits | node`."""
    return (node + galaxy["values"][node & np.uint64(2**FEATURE_BITS - 1)]) >> np.uint64(
        CHILD_SHIFT
    ), visited_bits | node


@compile_exact_kernel
def _traverse_tree(nodes: Array, galaxies: Array, leaves: Array, root: np.uint64) -> None:
    """Fill `leaves` for one tree, in interleaved groups of galaxies. The only branch is the loop condition."""
    for start in range(0, len(galaxies), INTERLEAVED_ROW_COUNT):
        group = galaxies[start:]
        a = b = c = d = e = f = g = h = i = j = k = m = np.uint64(0)
        visited_bits = np.uint64(1)
        while visited_bits << np.uint64(64 - CHILD_SHIFT):
            a, visited_bits = _descend_node(nodes[a], group[0], np.uint64(0))
            b, visited_bits = _descend_node(nodes[b], group[1], visited_bits)
            c, visited_bits = _descend_node(nodes[c], group[2], visited_bits)
            d, visited_bits = _descend_node(nodes[d], group[3], visited_bits)
            e, visited_bits = _descend_node(nodes[e], group[4], visited_bits)
            f, visited_bits = _descend_node(nodes[f], group[5], visited_bits)
            g, visited_bits = _descend_node(nodes[g], group[6], visited_bits)
            h, visited_bits = _descend_node(nodes[h], group[7], visited_bits)
            i, visited_bits = _descend_node(nodes[i], group[8], visited_bits)
            j, visited_bits = _descend_node(nodes[j], group[9], visited_bits)
            k, visited_bits = _descend_node(nodes[k], group[10], visited_bits)
            m, visited_bits = _descend_node(nodes[m], group[11], visited_bits)
        for lane, node in enumerate((a, b, c, d, e, f, g, h, i, j, k, m)):
            leaves[np.uint64(start + lane)] = root + node
