"""Kernels for Gaussian mixtures, which process `LANE_COUNT` mixtures at a time.

`components` holds the weights, means and standard deviations, as float32 of shape (3, components, rows). The row count
of every array is a multiple of `LANE_COUNT`.
"""

import numpy as np

from rail.afterburner.kernels.compilation import compile_exact_kernel, compile_inline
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
from rail.afterburner.kernels.tiles import allocate_tile
from rail.afterburner.utils.arrays import Array

# The normal tail is half of this polynomial to the power −16, to 1.5e-7 (Abramowitz & Stegun, equation 26.2.19).
NORMAL_TAIL_COEFFICIENTS = np.array(
    [0.0000053830, 0.0000488906, 0.0000380036, 0.0032776263, 0.0211410061, 0.0498673470, 1], np.float32
)
MAX_STANDARD_SCORE = 11.0  # Larger ones are clipped, which prevents overflow and subnormal numbers.
BRACKET_SIGMAS, BISECTION_ITERATIONS = 5.0, 11
MEAN_SHIFT_ITERATIONS = 10


@compile_exact_kernel
def evaluate_cdfs(components: Array, redshifts: Array) -> Array:
    """Evaluate each mixture's CDF, with the shape of `redshifts`.

    Parameters
    ----------
    components
        The mixtures.
    redshifts
        Float32 of shape (points, rows).
    """
    row_count, tile = components.shape[2], allocate_tile(3 * components.shape[1])
    result = np.empty_like(redshifts)
    for row in range(0, row_count, LANE_COUNT):
        load_components(components, row, tile)
        for index in range(row, redshifts.size, row_count):
            store_vector(result, index, _evaluate_cdf(tile, load_vector(redshifts, index)))
    return result


@compile_exact_kernel
def find_quantiles(components: Array, levels: Array) -> Array:
    """Find each mixture's quantiles by bisection and a final interpolation, shape (levels, rows).

    Parameters
    ----------
    components
        The mixtures.
    levels
        Cumulative probabilities, as float32.
    """
    row_count, tile = components.shape[2], allocate_tile(3 * components.shape[1])
    result = np.empty((len(levels), row_count), np.float32)
    for row in range(0, row_count, LANE_COUNT):
        load_components(components, row, tile)
        negative_minimum = maximum = broadcast_scalar(-np.inf)
        for component in range(components.shape[1]):
            _, mean, inverse_sigma = get_component(tile, component)
            negative_minimum = select_maximum(negative_minimum, BRACKET_SIGMAS / inverse_sigma - mean)
            maximum = select_maximum(maximum, BRACKET_SIGMAS / inverse_sigma + mean)
        for index, level in enumerate(levels):
            low, high, low_cdf, high_cdf = 0 - negative_minimum, maximum, broadcast_scalar(0), broadcast_scalar(1)
            for _ in range(BISECTION_ITERATIONS):
                middle = (low + high) * 0.5
                cdf = _evaluate_cdf(tile, middle)
                low, low_cdf = select_if_greater(cdf, level, low, middle), select_if_greater(cdf, level, low_cdf, cdf)
                high = select_if_greater(cdf, level, middle, high)
                high_cdf = select_if_greater(cdf, level, cdf, high_cdf)
            fraction = (level - low_cdf) / select_maximum(high_cdf - low_cdf, 1e-12)
            store_vector(result, index * row_count + row, multiply_add(fraction, high - low, low))
    return result


@compile_exact_kernel
def find_modes(components: Array) -> Array:
    """Find each mixture's highest mode by mean shift from its components' means, shape (rows,).

    Parameters
    ----------
    components
        The mixtures. Their weights need not sum to 1.
    """
    result, tile = np.empty(components.shape[2], np.float32), allocate_tile(3 * components.shape[1])
    for row in range(0, len(result), LANE_COUNT):
        load_components(components, row, tile)
        mode, max_density = broadcast_scalar(0), broadcast_scalar(-1)
        for component in range(components.shape[1]):
            candidate, density = _shift_to_mean(tile, _shift_to_mean(tile, get_component(tile, component)[1])[0])
            mode = select_if_greater(density, max_density, candidate, mode)
            max_density = select_maximum(density, max_density)
        for _ in range(MEAN_SHIFT_ITERATIONS):
            mode = _shift_to_mean(tile, mode)[0]
        store_vector(result, row, mode)
    return result


@compile_inline
def load_components(components: Array, row: int, tile: Array) -> None:
    """Fill a tile with the weight, the mean and the inverse standard deviation of each component in turn.

    Parameters
    ----------
    components, row
        The mixtures, and the index of the one that goes to lane 0.
    tile
        The destination, shape (3 × components, `LANE_COUNT`).
    """
    component_count, row_count = components.shape[1:]
    for component in range(component_count):
        for index in range(3):
            values = load_vector(components, (index * component_count + component) * row_count + row)
            store_vector(tile, (3 * component + index) * LANE_COUNT, 1 / values if index == 2 else values)


@compile_inline
def get_component(tile: Array, component: int) -> tuple[SimdVector, SimdVector, SimdVector]:
    """Return the three vectors that a tile holds for one component.

    Parameters
    ----------
    tile, component
        A tile in the layout of `load_components`, and the component's index.
    """
    start = 3 * component * LANE_COUNT
    return load_vector(tile, start), load_vector(tile, start + LANE_COUNT), load_vector(tile, start + 2 * LANE_COUNT)


@compile_inline
def compute_inverse_gaussian(square: SimdVector) -> SimdVector:
    """Approximate exp(square / 2) as the 16th power of a Taylor polynomial.

    Parameters
    ----------
    square
        Squared distances from the mean, in units of the variance.
    """
    y = select_if_greater(square, MAX_STANDARD_SCORE**2, MAX_STANDARD_SCORE**2, square) * (1 / 32)
    power = multiply_add(multiply_add(multiply_add(multiply_add(y, 1 / 24, 1 / 6), y, 1 / 2), y, 1), y, 1)
    for _ in range(4):
        power *= power
    return power


@compile_inline
def _evaluate_cdf(tile: Array, redshift: SimdVector) -> SimdVector:
    total = broadcast_scalar(0)
    for component in range(len(tile) // 3):
        weight, mean, inverse_sigma = get_component(tile, component)
        score = (redshift - mean) * inverse_sigma
        distance = select_maximum(score, 0 - score)
        distance = select_if_greater(distance, MAX_STANDARD_SCORE, MAX_STANDARD_SCORE, distance)
        power = broadcast_scalar(NORMAL_TAIL_COEFFICIENTS[0])
        for term in range(1, 7):
            power = multiply_add(power, distance, NORMAL_TAIL_COEFFICIENTS[term])
        for _ in range(4):
            power *= power
        tail = 0.5 / power
        total = multiply_add(weight, select_if_greater(score, 0, 1 - tail, tail), total)
    return total


@compile_inline
def _shift_to_mean(tile: Array, redshift: SimdVector) -> tuple[SimdVector, SimdVector]:
    """Return one mean-shift step from `redshift`, and the density there, up to a constant factor."""
    density = moment = precision = broadcast_scalar(0)
    for component in range(len(tile) // 3):
        weight, mean, inverse_sigma = get_component(tile, component)
        score = (mean - redshift) * inverse_sigma
        term = weight * inverse_sigma / compute_inverse_gaussian(score * score)
        density += term
        moment = multiply_add(term * inverse_sigma, score, moment)
        precision = multiply_add(term * inverse_sigma, inverse_sigma, precision)
    return redshift + moment / select_maximum(precision, 1e-30), density


def pad_rows(values: Array) -> Array:
    """Return a C-contiguous float32 copy whose last axis is padded with ones to a multiple of `LANE_COUNT`.

    Parameters
    ----------
    values
        An array of shape (..., rows).
    """
    row_count = values.shape[-1]
    padded = np.empty((*values.shape[:-1], -(-row_count // LANE_COUNT) * LANE_COUNT), np.float32)
    padded[..., :row_count], padded[..., row_count:] = values, 1
    return padded
