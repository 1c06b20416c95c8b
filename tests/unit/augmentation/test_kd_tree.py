"""Exact and approximate nearest-neighbour search."""

import numpy as np
import pytest

from rail.afterburner.augmentation.kd_tree import NearestNeighbourIndex


@pytest.mark.parametrize(
    ("point_count", "dimension_count", "neighbour_count"), [(3000, 6, 1), (3000, 3, 20), (500, 40, 5), (50, 1, 50)]
)
def test_find_nearest_with_duplicate_points_matches_brute_force(point_count, dimension_count, neighbour_count):
    rng = np.random.default_rng(0)
    points, query_points = (rng.standard_t(3, (row_count, dimension_count)) for row_count in (point_count, 300))
    points[: point_count // 10] = points[0]  # More duplicates than the leaf size.
    distances = np.linalg.norm(query_points[:, None] - points, axis=2)
    expected_distances, index = np.sort(distances)[:, :neighbour_count], NearestNeighbourIndex(points)
    exact_indices, approximate_indices = (
        index.find_nearest(query_points, neighbour_count, tolerance) for tolerance in (0, 1)
    )
    np.testing.assert_allclose(
        np.take_along_axis(distances, exact_indices, 1), expected_distances, rtol=1e-4, atol=1e-5
    )
    assert (np.take_along_axis(distances, approximate_indices, 1) <= 2 * expected_distances + 1e-5).all()
    assert all(len(set(row)) == neighbour_count for row in (*exact_indices, *approximate_indices))
