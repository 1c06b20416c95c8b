"""Minimum-risk point estimates, under bounded losses that limit the influence of outliers."""

from collections.abc import Sequence

import numpy as np

from rail.afterburner.kernels.compilation import compile_exact_kernel
from rail.afterburner.kernels.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    load_vector,
    multiply_add,
    select_if_greater,
    store_vector,
)
from rail.afterburner.kernels.tiles import allocate_tile, read_tile
from rail.afterburner.pdfs.gridded import Pdfs, compute_cell_edges
from rail.afterburner.utils.arrays import Array, Columns

MIN_RISK_LOSS_SCALE = 0.02  # In ln(1 + z): about the width of a well-constrained PDF.
MIN_RISK_ITERATIONS = 4  # Stored NNC models were trained on estimates with this iteration count.
RAIL_ZBEST_LOSS_SCALE = 0.15  # The γ of zbest's loss, as in RAIL.
RAIL_ZBEST_ITERATIONS = 30  # The wider loss converges more slowly.
TIE_BREAK_FACTOR = 1.0001  # A later minimum must improve the gain by this factor, so rounding does not break ties.


def compute_min_risk_redshifts(pdfs: Pdfs, summaries: Columns) -> Array:
    """Return the redshift of minimum risk under the loss e² / (e² + 0.02²), with e the error in ln(1 + z).

    It has the low scatter of the mode, but does not select narrow peaks that contain little probability.

    Parameters
    ----------
    pdfs
        Redshift PDFs.
    summaries
        Their columns `zmode` and `zmedian`, the initial values of the minimisation.
    """
    coordinates = np.log1p(pdfs.grid.clip(min=0))
    initial_values = [np.log1p(summaries[name].clip(min=0)) for name in ("zmode", "zmedian")]
    return np.expm1(
        _minimise_risk(
            pdfs, coordinates, np.full(len(coordinates), MIN_RISK_LOSS_SCALE), initial_values, MIN_RISK_ITERATIONS
        )
    )


def compute_rail_zbest(pdfs: Pdfs, summaries: Columns) -> Array:
    """Return RAIL's zbest: the redshift of minimum risk under e² / (e² + 0.15²), with e = (zbest − z) / (1 + z).

    Parameters
    ----------
    pdfs
        Redshift PDFs.
    summaries
        Their columns `zmode`, `zmedian` and `zmean`, the initial values of the minimisation.
    """
    initial_values = [summaries[name] for name in ("zmode", "zmedian", "zmean")]
    return _minimise_risk(
        pdfs, pdfs.grid, RAIL_ZBEST_LOSS_SCALE * (1 + pdfs.grid), initial_values, RAIL_ZBEST_ITERATIONS
    )


def _minimise_risk(
    pdfs: Pdfs, coordinates: Array, scales: Array, initial_values: Sequence[Array], iterations: int
) -> Array:
    """Return, for each PDF, the best of the local minima reached from its `initial_values`.

    The loss at a distance d from the grid point at `coordinates[i]` is d² / (d² + `scales[i]`²).
    """
    padded = np.zeros((len(initial_values), len(pdfs) + LANE_COUNT), np.float32)  # Padded to whole tiles.
    padded[:, : len(pdfs)] = initial_values
    grid_arrays = np.array([np.diff(compute_cell_edges(pdfs.grid)), coordinates, scales**-2.0], np.float32)
    return _find_best_minima(np.ascontiguousarray(pdfs.density, np.float32), grid_arrays, padded, iterations)[
        : len(pdfs)
    ].astype(float)


@compile_exact_kernel
def _find_best_minima(density: Array, grid_arrays: Array, initial_values: Array, iterations: int) -> Array:
    widths, coordinates, precisions = grid_arrays[0], grid_arrays[1], grid_arrays[2]
    result, masses = np.empty(initial_values.shape[1], np.float32), allocate_tile(len(coordinates))
    for row in range(0, len(density), LANE_COUNT):
        read_tile(density, row, masses)
        for point in range(len(coordinates)):
            store_vector(masses, point * LANE_COUNT, load_vector(masses, point * LANE_COUNT) * widths[point])
        best_estimate, best_gain = broadcast_scalar(0), broadcast_scalar(-1)
        for start_index in range(len(initial_values)):
            estimate, gain = _find_local_minimum(
                masses, coordinates, precisions, load_vector(initial_values[start_index], row), iterations
            )
            best_estimate = select_if_greater(gain, best_gain, estimate, best_estimate)
            best_gain = select_if_greater(gain, best_gain, gain * TIE_BREAK_FACTOR, best_gain)
        store_vector(result, row, best_estimate)
    return result


@compile_exact_kernel
def _find_local_minimum(
    masses: Array, coordinates: Array, precisions: Array, estimate: SimdVector, iterations: int
) -> tuple[SimdVector, SimdVector]:
    """Iterate reweighted means from `estimate`. Return the result, and the gain (1 − risk) before the last step."""
    gain = broadcast_scalar(0)
    for _ in range(iterations):
        gain, total, moment = broadcast_scalar(0), broadcast_scalar(1e-30), broadcast_scalar(0)
        for point in range(len(coordinates)):
            offset = coordinates[point] - estimate
            slope = offset * precisions[point]
            point_gain = 1 / multiply_add(offset, slope, 1)
            mass = load_vector(masses, point * LANE_COUNT) * point_gain
            gain += mass
            total = multiply_add(mass * point_gain, precisions[point], total)
            moment = multiply_add(mass * point_gain, slope, moment)
        estimate += moment / total
    return estimate, gain
