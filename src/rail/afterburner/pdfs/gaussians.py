"""Evaluation of Gaussian mixtures on a grid."""

import numpy as np

from rail.afterburner.kernels.compilation import compile_exact_kernel, compile_inline
from rail.afterburner.kernels.simd import LANE_COUNT, broadcast_scalar, load_vector, multiply_add, store_vector
from rail.afterburner.pdfs.interval_lookup import IntervalLookupTable, build_interval_lookup_table, find_interval
from rail.afterburner.utils.arrays import Array, check_model_consistency

GAUSSIAN_TRUNCATION_SIGMAS = 5.0  # Standard deviations beyond which a Gaussian may be truncated.
MIN_SIGMA_GRID_STEPS = 0.6  # A narrower Gaussian is not resolved by the grid.


def add_gaussians(values: Array, points: Array, gaussians: Array, row_offsets: Array) -> None:
    """Add weighted normal densities to each row of `values`, in place.

    Parameters
    ----------
    values
        Accumulator, shape (rows, points).
    points
        Increasing grid on which the densities are evaluated.
    gaussians
        Weights, means and standard deviations, shape (3, components). A standard deviation is raised to at least
        `MIN_SIGMA_GRID_STEPS` grid steps.
    row_offsets
        The components of row i are `row_offsets[i]:row_offsets[i + 1]`.
    """
    check_model_consistency(
        values.shape == (len(row_offsets) - 1, len(points)) and gaussians.shape == (3, row_offsets[-1]), "Gaussians"
    )
    max_count = int(np.diff(row_offsets).max(initial=0))
    _add_gaussians(
        values, build_interval_lookup_table(points), np.ascontiguousarray(gaussians, np.float32), row_offsets, max_count
    )


@compile_exact_kernel
def _add_gaussians(
    values: Array, table: IntervalLookupTable, gaussians: Array, row_offsets: Array, max_count: int
) -> None:
    padded_points = np.zeros((len(table.points) // LANE_COUNT + 1) * LANE_COUNT, np.float32)
    sums = np.empty_like(padded_points)
    for point in range(len(table.points)):
        padded_points[point] = table.points[point]
    parameters, index_ranges = np.empty((max_count, 3), np.float32), np.empty((max_count, 2), np.int64)
    for row in range(len(values)):
        sums[:] = 0
        for index in range(
            _prepare_gaussians(table, gaussians, row_offsets[row], row_offsets[row + 1], parameters, index_ranges)
        ):
            mean, height, rate = (
                broadcast_scalar(parameters[index, 0]),
                broadcast_scalar(parameters[index, 1]),
                broadcast_scalar(parameters[index, 2]),
            )
            for point in range(index_ranges[index, 0], index_ranges[index, 1], LANE_COUNT):
                # exp(−16 y) = 1 / exp(y)¹⁶, with exp(y) from its cubic Taylor polynomial.
                offset = load_vector(padded_points, point) - mean
                y = offset * offset * rate
                power = multiply_add(multiply_add(multiply_add(y, 1 / 6, 1 / 2), y, 1), y, 1)
                for _ in range(4):
                    power *= power
                store_vector(sums, point, load_vector(sums, point) + height / power)
        for point in range(len(table.points)):
            values[row, point] += sums[point]


@compile_inline
def _prepare_gaussians(
    table: IntervalLookupTable, gaussians: Array, start: int, stop: int, parameters: Array, index_ranges: Array
) -> int:
    """Precompute the non-negligible Gaussians in `start:stop`, and return their count.

    `parameters` receives each mean, height and 1 / 32σ², and `index_ranges` each range of grid points. A separate loop
    lets the processor pipeline this work across Gaussians.
    """
    grid, count = table.points, 0
    for index in range(np.uint64(start), np.uint64(stop)):
        weight, mean, sigma = gaussians[0, index], gaussians[1, index], gaussians[2, index]
        if not (weight > 1e-6 * sigma and abs(mean) + sigma < 1e6):
            continue
        mean_interval = find_interval(table, mean)
        sigma = max(sigma, np.float32(MIN_SIGMA_GRID_STEPS * (grid[mean_interval + 1] - grid[mean_interval])))
        first_interval = find_interval(table, mean - GAUSSIAN_TRUNCATION_SIGMAS * sigma)
        index_ranges[count, 0] = first_interval - first_interval % LANE_COUNT
        index_ranges[count, 1] = find_interval(table, mean + GAUSSIAN_TRUNCATION_SIGMAS * sigma) + 2
        parameters[count, 0] = mean
        parameters[count, 1] = weight / (sigma * np.sqrt(2 * np.pi))
        parameters[count, 2] = 1 / (32 * sigma * sigma)
        count += 1
    return count
