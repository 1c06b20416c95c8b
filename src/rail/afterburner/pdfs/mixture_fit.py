"""The approximation of gridded PDFs by Gaussian mixtures, by expectation-maximisation on adaptive cells."""

import numpy as np

from rail.afterburner.kernels.compilation import compile_exact_kernel, compile_inline
from rail.afterburner.kernels.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    compute_sqrt,
    load_vector,
    multiply_add,
    select_if_greater,
    select_maximum,
    store_vector,
)
from rail.afterburner.kernels.tiles import allocate_tile
from rail.afterburner.pdfs.gridded import Pdfs, compute_cell_edges
from rail.afterburner.pdfs.mixture_kernels import compute_inverse_gaussian, get_component, load_components, pad_rows
from rail.afterburner.pdfs.mixtures import MIN_SIGMAS_FROM_RANGE_END, MIXTURE_COMPONENT_COUNT, MixturePdfs
from rail.afterburner.utils.arrays import Array

MIXTURE_FIT_CELL_COUNT, MIXTURE_FIT_ITERATIONS = 36, 30
CELL_DENSITY_FLOOR = 0.03  # Added to √p(z), so that no cell spans a wide gap between two peaks.
MIN_FITTED_SIGMA_GRID_STEPS = 0.4


def fit_mixtures(pdfs: Pdfs) -> MixturePdfs:
    """Approximate each PDF by `MIXTURE_COMPONENT_COUNT` Gaussians that have its mean and lie within its grid.

    Parameters
    ----------
    pdfs
        PDFs on a uniform grid.
    """
    grid, cell_widths = pdfs.grid.astype(np.float32), np.diff(compute_cell_edges(pdfs.grid)).astype(np.float32)
    components = pad_rows(np.zeros((3, MIXTURE_COMPONENT_COUNT, len(pdfs))))
    _fit_components(np.ascontiguousarray(pdfs.density, np.float32), grid, cell_widths, components)
    return MixturePdfs(pdfs.grid, pdfs.on_grid_probability, pdfs.flags, components[..., : len(pdfs)])


@compile_exact_kernel
def _fit_components(density: Array, grid: Array, cell_widths: Array, components: Array) -> None:
    """Fill `components`. Each starts from an equal number of consecutive cells."""
    component_count = components.shape[1]
    tile, moments = allocate_tile(3 * component_count), allocate_tile(3 * component_count)
    cells, terms = allocate_tile(3 * MIXTURE_FIT_CELL_COUNT), allocate_tile(component_count)
    for row in range(0, len(density), LANE_COUNT):
        for lane in range(min(len(density) - row, LANE_COUNT)):
            _merge_into_cells(density[row + lane], grid, cell_widths, cells, lane)
        tile[:] = 0
        for iteration in range(MIXTURE_FIT_ITERATIONS):
            moments[:] = 0
            for cell in range(MIXTURE_FIT_CELL_COUNT):
                mass, redshift, variance = get_component(cells, cell)
                if iteration:
                    scale = mass / _evaluate_terms(tile, redshift, variance, terms)
                else:
                    scale, terms[:] = mass, 0
                    terms[cell * component_count // MIXTURE_FIT_CELL_COUNT] = 1
                _accumulate_moments(tile, terms, scale, redshift, variance, moments)
            _store_fitted_components(tile, moments, grid, components, row)
            load_components(components, row, tile)


@compile_exact_kernel
def _merge_into_cells(density: Array, grid: Array, cell_widths: Array, cells: Array, lane: int) -> None:
    """Write the mass, mean and variance of cells that have equal integrals of √p(z). A grid point may be divided."""
    total = 0.0
    for point in range(len(grid)):
        total += np.sqrt(density[point]) + CELL_DENSITY_FLOOR
    capacity = total / MIXTURE_FIT_CELL_COUNT
    point, remaining = -1, 0.0
    for cell in range(MIXTURE_FIT_CELL_COUNT):
        mass, first_moment, second_moment, room = 1e-12, 1e-12 * grid[max(point, 0)], 0.0, capacity
        while room > 0 and (remaining > 0 or point < len(grid) - 1):
            if remaining <= 0:
                point += 1
                remaining = np.sqrt(density[point]) + CELL_DENSITY_FLOOR
            taken = min(room, remaining)
            point_mass = density[point] * cell_widths[point] * taken / (np.sqrt(density[point]) + CELL_DENSITY_FLOOR)
            mass, room, remaining = mass + point_mass, room - taken, remaining - taken
            first_moment += point_mass * grid[point]
            second_moment += point_mass * grid[point] * grid[point]
        mean = first_moment / mass
        cells[3 * cell, lane], cells[3 * cell + 1, lane] = mass, mean
        cells[3 * cell + 2, lane] = max(second_moment / mass - mean * mean, 0.0)


@compile_inline
def _evaluate_terms(tile: Array, redshift: SimdVector, variance: SimdVector, terms: Array) -> SimdVector:
    """Fill `terms` with each component's weighted geometric mean density over a cell, and return their sum."""
    total = broadcast_scalar(1e-35)
    for component in range(len(terms)):
        weight, mean, inverse_sigma = get_component(tile, component)
        squared_score = multiply_add(redshift - mean, redshift - mean, variance) * inverse_sigma * inverse_sigma
        term = weight * inverse_sigma / compute_inverse_gaussian(squared_score)
        store_vector(terms, component * LANE_COUNT, term)
        total += term
    return total


@compile_inline
def _accumulate_moments(
    tile: Array, terms: Array, scale: SimdVector, redshift: SimdVector, variance: SimdVector, moments: Array
) -> None:
    """Add the masses `scale` × `terms` of one cell to the components' moments about their present means."""
    for component in range(len(terms)):
        mass = select_maximum(load_vector(terms, component * LANE_COUNT) * scale, 1e-12)
        offset, start = redshift - get_component(tile, component)[1], 3 * component * LANE_COUNT
        weight, first_moment, second_moment = get_component(moments, component)
        store_vector(moments, start, weight + mass)
        store_vector(moments, start + LANE_COUNT, multiply_add(mass, offset, first_moment))
        squares = multiply_add(offset, offset, variance)
        store_vector(moments, start + 2 * LANE_COUNT, multiply_add(mass, squares, second_moment))


@compile_inline
def _store_fitted_components(tile: Array, moments: Array, grid: Array, components: Array, row: int) -> None:
    """Apply the maximisation step, and keep each component within the range of `grid`."""
    component_count, row_count = components.shape[1:]
    min_sigma = MIN_FITTED_SIGMA_GRID_STEPS * (grid[1] - grid[0])
    for component in range(component_count):
        weight, first_moment, second_moment = get_component(moments, component)
        shift = first_moment / weight
        mean = select_maximum(get_component(tile, component)[1] + shift, grid[0] + min_sigma)
        mean = select_if_greater(mean, grid[-1] - min_sigma, grid[-1] - min_sigma, mean)
        sigma = compute_sqrt(select_maximum(second_moment / weight - shift * shift, min_sigma * min_sigma))
        max_sigma = select_maximum(grid[0] - mean, mean - grid[-1]) / -MIN_SIGMAS_FROM_RANGE_END
        for index, values in enumerate((weight, mean, select_if_greater(sigma, max_sigma, max_sigma, sigma))):
            store_vector(components, (index * component_count + component) * row_count + row, values)
