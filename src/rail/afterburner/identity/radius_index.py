"""Fixed-radius neighbour search in the Chebyshev metric, to find rows that agree within a rounding tolerance."""

import functools
from typing import NamedTuple

import numpy as np

from rail.afterburner.identity.hashing import hash_rows, label_connected_rows
from rail.afterburner.kernels.compilation import compile_inline, compile_kernel
from rail.afterburner.utils.arrays import Array

MAX_ROUNDING_TOLERANCE = 0.0051  # The rounding error of a magnitude with two decimals.
MIN_ROUNDING_TOLERANCE = 4e-6  # The rounding error of a single-precision magnitude.
FALSE_MATCH_RATE = 1e-5  # The acceptable fraction of unrelated rows that match an indexed row by chance.
DENSITY_NEIGHBOUR_COUNT = 8  # Exceeds the likely number of duplicates of a galaxy.
DENSITY_SAMPLE_SIZE, DENSITY_QUERY_COUNT = 20_000, 1000
MAX_STRIPS = 100_000


def estimate_false_match_radius(values: Array, expected_matches: float | Array) -> Array:
    """Estimate the radius within which an unrelated row has `expected_matches` neighbours on average.

    A row whose k-th neighbour is at distance d has about k (r / d)^D neighbours within r, in D dimensions.

    Parameters
    ----------
    values
        The reference rows, shape (rows, columns).
    expected_matches
        The mean number of false matches. An array gives one radius for each element.
    """
    from scipy.spatial import KDTree
    from scipy.special import logsumexp

    hashes = hash_rows(values)
    sample_fraction = min(DENSITY_SAMPLE_SIZE / max(len(values), 1), 1)
    rows = np.flatnonzero(hashes <= sample_fraction * 2.0**64)  # A uniform sample, independent of the row order.
    sample = values[rows[np.unique(hashes[rows], return_index=True)[1]]]
    if len(sample) <= DENSITY_NEIGHBOUR_COUNT:
        return np.zeros_like(expected_matches, float)
    distances = (
        KDTree(sample).query(sample[:DENSITY_QUERY_COUNT], [DENSITY_NEIGHBOUR_COUNT + 1], p=np.inf)[0].clip(min=1e-30)
    )
    dimensions = values.shape[1]
    log_density = logsumexp(
        -dimensions * np.log(distances), b=DENSITY_NEIGHBOUR_COUNT / len(distances) / sample_fraction
    )
    return np.exp((np.log(expected_matches) - log_density) / dimensions)


def clip_rounding_tolerance(false_match_radius: float) -> float:
    """Return the matching tolerance, clipped to [`MIN_ROUNDING_TOLERANCE`, `MAX_ROUNDING_TOLERANCE`].

    Parameters
    ----------
    false_match_radius
        The result of `estimate_false_match_radius` for `FALSE_MATCH_RATE`.
    """
    return float(np.clip(false_match_radius, MIN_ROUNDING_TOLERANCE, MAX_ROUNDING_TOLERANCE))


class _Strips(NamedTuple):
    """The `rows` bucketed into strips by `strip_column`, and sorted within each strip by `sort_column`.

    Strip i holds the rows `starts[i]` to `starts[i + 1]`, and its lower edge is `origin + i / strips_per_unit`.
    """

    rows: Array
    starts: Array
    strip_column: int
    sort_column: int
    origin: float
    strips_per_unit: float


class ChebyshevRadiusIndex:
    """An index for fixed-radius neighbour queries in the Chebyshev metric.

    SciPy's k-d tree takes ten times as long for these queries, which would slow every stage that applies a model.

    Parameters
    ----------
    points
        The finite rows to index, shape (rows, columns).
    radius
        The maximum absolute difference in any column between matching rows.
    """

    def __init__(self, points: Array, radius: float) -> None:
        self.points, self.radius = np.ascontiguousarray(points, np.float32), radius

    def find_nearest(self, query_points: Array) -> Array:
        """Return the index of the nearest point to each query, or −1 if none is within `radius`.

        Parameters
        ----------
        query_points
            Finite rows, shape (queries, columns).
        """
        order, strips = self._sorted_strips
        matches = _search_strips(np.ascontiguousarray(query_points, np.float32), self.radius, strips, False)
        return np.where(matches < 0, -1, order[matches])

    def label_duplicates(self) -> Array:
        """Return a group label for each point, shared with the points within `radius` of it."""
        if not len(self.points):
            return np.empty(0, int)
        order, strips = self._sorted_strips
        earlier_matches = _search_strips(strips.rows, self.radius, strips, True)
        linked = np.flatnonzero(earlier_matches >= 0)
        return label_connected_rows(len(order), pairs=order[np.column_stack([linked, earlier_matches[linked]])])

    @functools.cached_property
    def _sorted_strips(self) -> tuple[Array, _Strips]:
        """The permutation that sorts `points`, and the sorted strips."""
        sample = self.points[:: -(-len(self.points) // DENSITY_QUERY_COUNT)]
        negative_cardinalities = [-len(np.unique(column)) for column in sample.T]
        strip_column, sort_column = np.resize(np.argsort(negative_cardinalities, kind="stable"), 2).tolist()
        low, high = float(self.points[:, strip_column].min()), float(self.points[:, strip_column].max())
        # With strips at least 4 radii wide, at least half of the queries search only one.
        strips_per_unit = 1 / max(4 * self.radius, (high - low) / MAX_STRIPS)
        strip_indices = ((self.points[:, strip_column].astype(float) - low) * strips_per_unit).astype(np.int64)
        # Floats of one sign sort like their bit patterns, so one integer sort orders by strip and then by value.
        bits = self.points[:, sort_column].view(np.int32).astype(np.int64)
        order = np.argsort((strip_indices << 32) + np.where(bits < 0, -(bits & (2**31 - 1)), bits))
        starts = np.concatenate([[0], np.cumsum(np.bincount(strip_indices))])
        return order, _Strips(self.points.take(order, axis=0), starts, strip_column, sort_column, low, strips_per_unit)


@compile_kernel
def _search_strips(query_points: Array, radius: float, strips: _Strips, match_any_earlier: bool) -> Array:
    """Return the index of the nearest row of `strips` within `radius` of each query point, or −1.

    With `match_any_earlier`, the queries are the rows of `strips`, and any earlier row within `radius` matches.
    """
    matches, rows = np.full(len(query_points), -1), strips.rows
    for row in range(len(query_points)):
        min_distance, offset = radius, query_points[row, strips.strip_column] - strips.origin
        first_strip, last_strip = (
            int((offset - radius) * strips.strips_per_unit),
            int((offset + radius) * strips.strips_per_unit),
        )
        for strip in range(max(first_strip, 0), min(last_strip + 1, len(strips.starts) - 1)):
            stop = min(strips.starts[strip + 1], row) if match_any_earlier else strips.starts[strip + 1]
            for candidate in range(
                _find_lower_bound(strips, strip, query_points[row, strips.sort_column] - radius), stop
            ):
                if rows[candidate, strips.sort_column] > query_points[row, strips.sort_column] + radius:
                    break
                distance = 0.0
                for column in range(rows.shape[1]):
                    distance = max(distance, abs(query_points[row, column] - rows[candidate, column]))
                if distance <= min_distance:
                    min_distance, matches[row] = distance, candidate
                    if match_any_earlier:
                        break
    return matches


@compile_inline
def _find_lower_bound(strips: _Strips, strip: int, value: float) -> int:
    """Return the first row of `strip` whose sort key is at least `value`, or the row before it.

    The binary search is branchless, to avoid branch mispredictions.
    """
    first, count = strips.starts[strip], strips.starts[strip + 1] - strips.starts[strip]
    while count > 1:
        half = count // 2
        first += half * (strips.rows[first + half - 1, strips.sort_column] < value)
        count -= half
    return first
