"""Lookup of the interval that contains a redshift on any increasing grid, without a binary search."""

from typing import NamedTuple

import numpy as np

from rail.afterburner.kernels.compilation import compile_inline
from rail.afterburner.utils.arrays import Array

BUCKETS_PER_POINT = 4


class IntervalLookupTable(NamedTuple):
    """A grid with an index of uniform buckets.

    Attributes
    ----------
    points
        Increasing grid points.
    bucket_start_intervals
        Index of the grid interval in which each bucket begins.
    inverse_bucket_width
        Reciprocal of the bucket width.
    """

    points: Array
    bucket_start_intervals: Array
    inverse_bucket_width: float


def build_interval_lookup_table(points: Array) -> IntervalLookupTable:
    """Build the lookup table of a grid.

    Parameters
    ----------
    points
        At least two increasing grid points.
    """
    points = np.ascontiguousarray(points, float)
    bucket_starts, bucket_width = np.linspace(points[0], points[-1], BUCKETS_PER_POINT * len(points), retstep=True)
    return IntervalLookupTable(
        points, (np.searchsorted(points, bucket_starts) - 1).clip(0, len(points) - 2), float(1 / bucket_width)
    )


@compile_inline
def find_interval(table: IntervalLookupTable, z: float) -> int:
    """Return the index i of the interval from point i to point i + 1 that contains `z`.

    Parameters
    ----------
    table
        Lookup table of the grid.
    z
        Redshift. Outside the grid, the nearest interval is returned.
    """
    bucket, last_interval = (z - table.points[0]) * table.inverse_bucket_width, len(table.points) - 2
    left = table.bucket_start_intervals[
        np.uint64(min(bucket, len(table.bucket_start_intervals) - 1)) if bucket > 0 else np.uint64(0)
    ]
    # The first step is branchless, because most grids need no second step.
    left += (table.points[left + 1] < z) & (left < last_interval)
    while table.points[left + 1] < z and left < last_interval:
        left += 1
    return left
