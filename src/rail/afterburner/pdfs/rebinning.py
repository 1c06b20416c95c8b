"""Rebinning between grids, as a sparse matrix product."""

import numpy as np
from scipy import sparse

from rail.afterburner.kernels.compilation import compile_exact_kernel
from rail.afterburner.kernels.simd import (
    LANE_COUNT,
    broadcast_scalar,
    load_vector,
    multiply_add,
    select_maximum,
    store_vector,
)
from rail.afterburner.kernels.tiles import allocate_tile, read_tile, write_tile
from rail.afterburner.utils.arrays import Array

type CsrArrays = tuple[Array, Array, Array]
"""A CSR matrix as kernel arguments: row offsets, column indices and values."""


def build_integration_matrix(grid: Array, edges: Array) -> sparse.csr_array:
    """Return the (cells, points) matrix that integrates a piecewise-linear function over each cell.

    Parameters
    ----------
    grid
        Increasing points at which the function is tabulated. It is zero outside them.
    edges
        Increasing cell edges, shape (cells + 1,).
    """
    breakpoints = np.union1d(grid, edges)
    breakpoints = breakpoints[(breakpoints >= max(grid[0], edges[0])) & (breakpoints <= min(grid[-1], edges[-1]))]
    cell, left = (np.searchsorted(boundaries, breakpoints[:-1], side="right") - 1 for boundaries in (edges, grid))
    lengths = np.diff(breakpoints)
    right_weights = lengths * (breakpoints[:-1] + lengths / 2 - grid[left]) / np.diff(grid)[left]
    indices = np.tile(cell, 2), np.concatenate([left, left + 1])
    return sparse.csr_array(
        (np.concatenate([lengths - right_weights, right_weights]), indices), shape=(len(edges) - 1, len(grid))
    )


def to_csr_arrays(matrix: sparse.sparray) -> CsrArrays:
    """Convert a sparse matrix to the arrays that `multiply_tile` takes.

    Parameters
    ----------
    matrix
        Sparse matrix in any format.
    """
    csr = sparse.csr_array(matrix)
    return csr.indptr.astype(np.uint32), csr.indices.astype(np.uint32), csr.data.astype(np.float32)


def multiply_rows(matrix: sparse.sparray, rows: Array) -> Array:
    """Return `rows @ matrix.T`, with negative results set to 0.

    Parameters
    ----------
    matrix
        Shape (outputs, points).
    rows
        Shape (rows, points).
    """
    result = np.empty((len(rows), matrix.shape[0]), np.float32)
    _multiply_rows(to_csr_arrays(matrix), rows, result)
    return result


@compile_exact_kernel
def multiply_tile(matrix: CsrArrays, source: Array, target: Array) -> None:
    """Compute `matrix @ source`, with negative results set to 0.

    Parameters
    ----------
    matrix
        Shape (outputs, points), from `to_csr_arrays`.
    source
        Input tile, shape (points, lanes).
    target
        Output tile, shape (outputs, lanes). Overwritten.
    """
    row_offsets, columns, values = matrix
    for point in range(len(target)):
        total = broadcast_scalar(0)
        for entry in range(np.uint64(row_offsets[point]), np.uint64(row_offsets[point + 1])):
            total = multiply_add(load_vector(source, columns[entry] * LANE_COUNT), values[entry], total)
        store_vector(target, point * LANE_COUNT, select_maximum(total, 0))


@compile_exact_kernel
def _multiply_rows(matrix: CsrArrays, rows: Array, result: Array) -> None:
    source, target = allocate_tile(rows.shape[1]), allocate_tile(result.shape[1])
    for start in range(0, len(rows), LANE_COUNT):
        read_tile(rows, start, source)
        multiply_tile(matrix, source, target)
        write_tile(target, result, start)
