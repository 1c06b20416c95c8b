"""Low-dimensional k-nearest-neighbour search. SciPy builds the k-d tree, but its query is 2 to 3 times slower."""

import numpy as np
from scipy.spatial import KDTree, cKDTree

from rail.afterburner.kernels.compilation import compile_exact_kernel, compile_inline
from rail.afterburner.kernels.simd import (
    LANE_COUNT,
    broadcast_scalar,
    has_lane_below,
    load_vector,
    multiply_add,
    store_vector,
)
from rail.afterburner.utils.arrays import Array, check_model_consistency

KD_TREE_LEAF_SIZE = 48
KD_TREE_LEAF_MARKER = -1


class NearestNeighbourIndex:
    """A k-d tree for Euclidean nearest-neighbour queries.

    Parameters
    ----------
    points
        The points to index, of shape (points, dimensions).
    """

    def __init__(self, points: Array) -> None:
        # Splits are axis-aligned, so the tree is most efficient in the points' principal axes.
        self._centre, self._principal_axes = points.mean(axis=0), np.linalg.eigh(np.atleast_2d(np.cov(points.T)))[1]
        rotated_points = self._rotate_points(points)
        tree = cKDTree(rotated_points, KD_TREE_LEAF_SIZE, balanced_tree=False)
        nodes, links = [tree.tree], []
        for node in nodes:  # Breadth-first: the list grows during iteration, so siblings are adjacent.
            is_leaf = node.split_dim == KD_TREE_LEAF_MARKER
            links.append(
                (KD_TREE_LEAF_MARKER, node.start_idx, node.end_idx) if is_leaf else (node.split_dim, len(nodes), 0)
            )
            nodes += [] if is_leaf else [node.lesser, node.greater]
        self._point_indices, self._depth = tree.indices, nodes[-1].level + 1
        coordinates = np.ascontiguousarray(np.pad(rotated_points[self._point_indices], ((0, LANE_COUNT), (0, 0))).T)
        self._tree = np.array(links), np.array([node.split for node in nodes], np.float32), coordinates

    def find_nearest(self, query_points: Array, neighbour_count: int, tolerance: float) -> Array:
        """Return the indices of each query's nearest points, nearest first, of shape (queries, `neighbour_count`).

        Parameters
        ----------
        query_points
            The queries, of shape (queries, dimensions).
        neighbour_count
            The number of neighbours, at most the number of indexed points.
        tolerance
            The last neighbour may be up to 1 + `tolerance` times as distant as the exact one. 0 gives an exact search.
        """
        check_model_consistency(neighbour_count <= len(self._point_indices), "number of donors")
        rotated_points, neighbour_indices = (
            self._rotate_points(query_points),
            np.empty((len(query_points), neighbour_count), np.int64),
        )
        # Processing nearby queries consecutively improves cache locality.
        query_order = KDTree(rotated_points, 512, balanced_tree=False).indices
        _search_tree(
            self._tree, self._depth, rotated_points, query_order, np.float32((1 + tolerance) ** 2), neighbour_indices
        )
        return self._point_indices[neighbour_indices]

    def _rotate_points(self, points: Array) -> Array:
        return np.ascontiguousarray((points - self._centre) @ self._principal_axes, np.float32)


@compile_exact_kernel
def _search_tree(
    tree: tuple[Array, ...],
    depth: int,
    query_points: Array,
    query_order: Array,
    pruning_factor: np.float32,
    neighbour_indices: Array,
) -> None:
    """Fill `neighbour_indices` by depth-first branch-and-bound search.

    Each far child is pushed on a stack with a lower bound on its squared distance and that bound's term for each axis.
    A node is pruned if its bound times `pruning_factor` reaches the squared distance of the last neighbour.
    """
    links, splits, coordinates = tree
    node_stack, bound_stack = np.empty(depth, np.int64), np.empty(depth, np.float32)
    offset_stack, squared_offsets = (
        np.empty((depth, query_points.shape[1]), np.float32),
        np.empty(query_points.shape[1], np.float32),
    )
    best_distances, distances = np.empty(neighbour_indices.shape[1], np.float32), np.empty(LANE_COUNT, np.float32)
    for row in query_order:
        best_distances[:], neighbour_indices[row], offset_stack[0], node_stack[0], bound_stack[0], stack_size = (
            np.inf,
            0,
            0,
            0,
            0,
            1,
        )
        while stack_size:
            stack_size -= 1
            node, bound = node_stack[stack_size], bound_stack[stack_size]
            if bound * pruning_factor >= best_distances[-1]:
                continue
            _copy_array(offset_stack[stack_size], squared_offsets)
            while links[node, 0] != KD_TREE_LEAF_MARKER:
                axis = links[node, 0]
                offset = query_points[row, axis] - splits[node]
                node, far_child = links[node, 1] + (offset >= 0), links[node, 1] + (offset < 0)
                node_stack[stack_size], bound_stack[stack_size] = (
                    far_child,
                    bound - squared_offsets[axis] + offset * offset,
                )
                if bound_stack[stack_size] * pruning_factor < best_distances[-1]:
                    _copy_array(squared_offsets, offset_stack[stack_size])
                    offset_stack[stack_size, axis] = offset * offset
                    stack_size += 1
            _scan_leaf(
                coordinates,
                links[node, 1],
                links[node, 2],
                query_points[row],
                distances,
                best_distances,
                neighbour_indices[row],
            )


@compile_inline
def _copy_array(source: Array, destination: Array) -> None:
    for index in range(len(source)):
        destination[index] = source[index]


@compile_inline
def _scan_leaf(
    coordinates: Array,
    start: int,
    end: int,
    query_point: Array,
    distances: Array,
    best_distances: Array,
    neighbour_indices: Array,
) -> None:
    """Insertion-sort points `start:end` into `neighbour_indices`, and their squared distances into `best_distances`."""
    for block_start in range(start, end, LANE_COUNT):
        squared_distances = broadcast_scalar(0)
        for axis in range(len(query_point)):
            offset = load_vector(coordinates, axis * coordinates.shape[1] + block_start) - query_point[axis]
            squared_distances = multiply_add(offset, offset, squared_distances)
        if not has_lane_below(squared_distances, best_distances[-1]):
            continue
        store_vector(distances, 0, squared_distances)
        for lane in range(min(end - block_start, LANE_COUNT)):
            insert_index = len(best_distances) - 1
            if distances[lane] < best_distances[insert_index]:
                while insert_index and best_distances[insert_index - 1] > distances[lane]:
                    best_distances[insert_index], neighbour_indices[insert_index] = (
                        best_distances[insert_index - 1],
                        neighbour_indices[insert_index - 1],
                    )
                    insert_index -= 1
                best_distances[insert_index], neighbour_indices[insert_index] = distances[lane], block_start + lane
