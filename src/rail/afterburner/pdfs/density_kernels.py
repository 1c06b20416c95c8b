"""Kernels that compute statistics of piecewise-linear densities of shape (rows, grid points)."""

import numpy as np

from rail.afterburner.kernels.compilation import compile_exact_kernel, compile_inline, compile_kernel
from rail.afterburner.kernels.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    load_vector,
    multiply_add,
    select_if_greater,
    select_maximum,
    store_vector,
)
from rail.afterburner.kernels.tiles import allocate_tile, read_tile
from rail.afterburner.pdfs.interval_lookup import IntervalLookupTable, find_interval
from rail.afterburner.utils.arrays import Array

ONE_SIGMA_LEVELS = (0.158655, 0.841345)


@compile_exact_kernel
def compute_summary_statistics(table: IntervalLookupTable, density: Array, zconf_width: float) -> Array:
    """Compute the point estimates, width and confidence of each PDF.

    Parameters
    ----------
    table
        Lookup table of the redshift grid.
    density
        Normalised densities, shape (rows, points).
    zconf_width
        Half-width w of the window mean ± w (1 + mean). 0 selects each PDF's σ.

    Returns
    -------
    statistics
        Shape (5, rows): mode, mean, median, half-width σ of the central 68% interval, and probability in the window.
    """
    result, lane_results = np.empty((5, len(density)), np.float32), allocate_tile(5)
    values, cdfs, half_steps = _allocate_workspace(table)
    moment_weights = np.empty(len(values), np.float32)
    for point in range(len(moment_weights)):
        left_width = half_steps[point - 1] if point else np.float32(0)
        right_width = half_steps[point] if point < len(half_steps) else np.float32(0)
        moment_weights[point] = (left_width + right_width) * np.float32(table.points[point])
    for start in range(0, len(density), LANE_COUNT):
        _load_densities_and_cdfs(density, start, half_steps, values, cdfs)
        means, peak_indices = _compute_means_and_peak_indices(values, moment_weights)
        for index, lanes in enumerate(
            (
                peak_indices,
                means,
                _find_quantile_intervals(cdfs, ONE_SIGMA_LEVELS[0]),
                _find_quantile_intervals(cdfs, 0.5),
                _find_quantile_intervals(cdfs, ONE_SIGMA_LEVELS[1]),
            )
        ):
            store_vector(lane_results, index * LANE_COUNT, lanes)
        for lane in range(min(len(density) - start, LANE_COUNT)):
            row, mean = start + lane, lane_results[1, lane]
            lower_quantile = _interpolate_quantile(
                table, values, cdfs, lane, int(lane_results[2, lane]), ONE_SIGMA_LEVELS[0]
            )
            median = _interpolate_quantile(table, values, cdfs, lane, int(lane_results[3, lane]), 0.5)
            sigma = (
                _interpolate_quantile(table, values, cdfs, lane, int(lane_results[4, lane]), ONE_SIGMA_LEVELS[1])
                - lower_quantile
            ) / 2
            half_window = (zconf_width if zconf_width else sigma) * (1 + mean)
            zconf = _interpolate_cdf(table, values, cdfs, lane, mean + half_window) - _interpolate_cdf(
                table, values, cdfs, lane, mean - half_window
            )
            result[0, row] = _interpolate_mode(table, density, row, int(lane_results[0, lane]))
            result[1, row], result[2, row], result[3, row], result[4, row] = mean, median, sigma, zconf
    return result


@compile_exact_kernel
def compute_quantiles(table: IntervalLookupTable, density: Array, levels: Array) -> Array:
    """Return the quantiles of each PDF, shape (rows, levels).

    Parameters
    ----------
    table
        Lookup table of the redshift grid.
    density
        Normalised densities, shape (rows, points).
    levels
        Cumulative probabilities, from 0 to 1.
    """
    result, intervals = np.empty((len(density), len(levels))), np.empty(LANE_COUNT, np.float32)
    values, cdfs, half_steps = _allocate_workspace(table)
    for start in range(0, len(density), LANE_COUNT):
        _load_densities_and_cdfs(density, start, half_steps, values, cdfs)
        for column, level in enumerate(levels):
            store_vector(intervals, 0, _find_quantile_intervals(cdfs, level))
            for lane in range(min(len(density) - start, LANE_COUNT)):
                result[start + lane, column] = _interpolate_quantile(
                    table, values, cdfs, lane, int(intervals[lane]), level
                )
    return result


@compile_exact_kernel
def evaluate_cdfs(table: IntervalLookupTable, density: Array, z: Array) -> Array:
    """Evaluate each row's CDF at that row of `z`.

    Parameters
    ----------
    table
        Lookup table of the redshift grid.
    density
        Normalised densities, shape (rows, points).
    z
        Redshifts, shape (rows, k).
    """
    result = np.empty(z.shape)
    values, cdfs, half_steps = _allocate_workspace(table)
    for start in range(0, len(density), LANE_COUNT):
        _load_densities_and_cdfs(density, start, half_steps, values, cdfs)
        for lane in range(min(len(density) - start, LANE_COUNT)):
            for column in range(z.shape[1]):
                result[start + lane, column] = _interpolate_cdf(table, values, cdfs, lane, z[start + lane, column])
    return result


@compile_exact_kernel
def evaluate_densities(table: IntervalLookupTable, density: Array, z: Array) -> Array:
    """Evaluate each row's density at that row of `z`.

    Parameters
    ----------
    table
        Lookup table of the redshift grid.
    density
        Densities, shape (rows, points).
    z
        Redshifts, shape (rows, k). The density is 0 outside the grid.
    """
    result, grid = np.zeros(z.shape), table.points
    for row in range(z.shape[0]):
        for column in range(z.shape[1]):
            if grid[0] <= z[row, column] <= grid[-1]:
                left = find_interval(table, z[row, column])
                fraction = (z[row, column] - grid[left]) / (grid[left + 1] - grid[left])
                result[row, column] = max(density[row, left] * (1 - fraction) + density[row, left + 1] * fraction, 0.0)
    return result


@compile_exact_kernel
def interpolate_modes(table: IntervalLookupTable, density: Array, peak_indices: Array) -> Array:
    """Return each row's mode, by parabolic interpolation around its maximum.

    Parameters
    ----------
    table
        Lookup table of the redshift grid.
    density
        Densities, shape (rows, points).
    peak_indices
        Index of each row's maximum.
    """
    return np.array([_interpolate_mode(table, density, row, peak_indices[row]) for row in range(len(peak_indices))])


@compile_kernel
def integrate_squared_densities(density: Array, steps: Array) -> Array:
    """Return each row's ∫p² dz.

    Parameters
    ----------
    density
        Densities, shape (rows, points).
    steps
        Redshift differences between consecutive grid points, shape (points − 1,).
    """
    result = np.empty(len(density))
    for row in range(len(density)):
        total = np.float32(0)
        for point in range(len(steps)):
            left, right = density[row, point], density[row, point + 1]
            total += (left * left + left * right + right * right) * steps[point]
        result[row] = total / 3
    return result


@compile_exact_kernel
def _allocate_workspace(table: IntervalLookupTable) -> tuple[Array, Array, Array]:
    """Return a tile for densities, a tile for CDFs, and the half-width of each grid interval."""
    half_steps = np.empty(len(table.points) - 1, np.float32)
    for point in range(len(half_steps)):
        half_steps[point] = (table.points[point + 1] - table.points[point]) / 2
    return allocate_tile(len(table.points)), allocate_tile(len(table.points)), half_steps


@compile_exact_kernel
def _load_densities_and_cdfs(density: Array, start: int, half_steps: Array, values: Array, cdfs: Array) -> None:
    """Fill the tile `values` with the densities from row `start` onwards, and the tile `cdfs` with their CDFs."""
    read_tile(density, start, values)
    total = broadcast_scalar(0)
    for point in range(len(half_steps)):
        total = multiply_add(
            load_vector(values, point * LANE_COUNT) + load_vector(values, (point + 1) * LANE_COUNT),
            half_steps[point],
            total,
        )
        store_vector(cdfs, (point + 1) * LANE_COUNT, total)


@compile_exact_kernel
def _compute_means_and_peak_indices(values: Array, moment_weights: Array) -> tuple[SimdVector, SimdVector]:
    means = maxima = peak_indices = index = broadcast_scalar(0)
    for point in range(len(moment_weights)):
        value = load_vector(values, point * LANE_COUNT)
        means = multiply_add(value, moment_weights[point], means)
        peak_indices, maxima = select_if_greater(value, maxima, index, peak_indices), select_maximum(value, maxima)
        index += 1
    return means, peak_indices


@compile_exact_kernel
def _find_quantile_intervals(cdfs: Array, level: float) -> SimdVector:
    """Return the index of the grid interval in which each CDF reaches `level`."""
    count = broadcast_scalar(0)
    for point in range(1, len(cdfs) - 1):
        count += select_if_greater(level, load_vector(cdfs, point * LANE_COUNT), 1, 0)
    return count


@compile_inline
def _interpolate_quantile(
    table: IntervalLookupTable, values: Array, cdfs: Array, lane: int, left: int, level: float
) -> float:
    """Return the redshift in interval `left` at which the CDF in `lane` reaches `level`."""
    step = table.points[left + 1] - table.points[left]
    left_density, remaining = values[left, lane], max(level - cdfs[left, lane], 0.0)
    slope = (values[left + 1, lane] - left_density) / step
    # The root of left_density·x + slope·x²/2 = remaining, in the form that is numerically stable for a small slope.
    offset = (
        2
        * remaining
        / max(left_density + np.sqrt(max(left_density * left_density + 2 * slope * remaining, 0.0)), 1e-30)
    )
    return table.points[left] + min(offset, step)


@compile_inline
def _interpolate_cdf(table: IntervalLookupTable, values: Array, cdfs: Array, lane: int, z: float) -> float:
    """Return the CDF in `lane` at redshift `z`."""
    left = find_interval(table, z)
    step = table.points[left + 1] - table.points[left]
    offset = min(max(z - table.points[left], 0.0), step)
    density_change = (values[left + 1, lane] - values[left, lane]) * offset / step
    return min(cdfs[left, lane] + (values[left, lane] + density_change / 2) * offset, 1.0)


@compile_inline
def _interpolate_mode(table: IntervalLookupTable, density: Array, row: int, peak_index: int) -> float:
    """Return the vertex of the parabola through the point `peak_index` of a row and its two neighbours."""
    grid = table.points
    if not 0 < peak_index < len(grid) - 1:
        return grid[peak_index]
    left_step, right_step = grid[peak_index] - grid[peak_index - 1], grid[peak_index + 1] - grid[peak_index]
    rise = (density[row, peak_index] - density[row, peak_index - 1]) / left_step
    fall = (density[row, peak_index] - density[row, peak_index + 1]) / right_step
    return grid[peak_index] + (rise * right_step - fall * left_step) / (2 * max(rise + fall, 1e-30))
