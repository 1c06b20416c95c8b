"""Tiles: `LANE_COUNT` PDFs transposed to shape (points, lanes), so that sums over the grid vectorise across PDFs."""

import numpy as np

from rail.afterburner.kernels.compilation import compile_exact_kernel
from rail.afterburner.kernels.simd import LANE_COUNT, copy_transposed_block
from rail.afterburner.utils.arrays import Array

CACHE_LINE_BYTES = 64


@compile_exact_kernel
def allocate_tile(point_count: int) -> Array:
    """Return a zero-filled float32 tile of shape (point_count, `LANE_COUNT`), aligned to a cache line.

    Parameters
    ----------
    point_count
        The number of grid points.
    """
    buffer = np.zeros((point_count + 1) * LANE_COUNT, np.float32)
    alignment_offset = -np.int64(buffer.ctypes.data) % CACHE_LINE_BYTES // buffer.itemsize
    return buffer[alignment_offset : alignment_offset + point_count * LANE_COUNT].reshape(point_count, LANE_COUNT)


@compile_exact_kernel
def read_tile(rows: Array, first_row: int, tile: Array) -> None:
    """Copy up to `LANE_COUNT` rows into a tile, transposed.

    Parameters
    ----------
    rows
        The C-contiguous source, shape (rows, points).
    first_row
        The index of the row to copy to lane 0.
    tile
        The destination, shape (points, `LANE_COUNT`). Lanes beyond the last row are unchanged.
    """
    lane_count, point_count = min(len(rows) - first_row, LANE_COUNT), rows.shape[1]
    blocked_point_count = point_count - point_count % LANE_COUNT if lane_count == LANE_COUNT else 0
    for point in range(0, blocked_point_count, LANE_COUNT):
        copy_transposed_block(rows, first_row, point, tile, point, 0)
    for lane in range(lane_count):
        for point in range(blocked_point_count, point_count):
            tile[np.uint64(point), lane] = rows[np.uint64(first_row + lane), np.uint64(point)]


@compile_exact_kernel
def write_tile(tile: Array, rows: Array, first_row: int) -> None:
    """Copy a tile into up to `LANE_COUNT` rows, transposed.

    Parameters
    ----------
    tile
        The source, shape (points, `LANE_COUNT`). Lanes beyond the last row are ignored.
    rows
        The C-contiguous destination, shape (rows, points).
    first_row
        The index of the row that receives lane 0.
    """
    lane_count, point_count = min(len(rows) - first_row, LANE_COUNT), rows.shape[1]
    blocked_point_count = point_count - point_count % LANE_COUNT if lane_count == LANE_COUNT else 0
    for point in range(0, blocked_point_count, LANE_COUNT):
        copy_transposed_block(tile, point, 0, rows, first_row, point)
    for lane in range(lane_count):
        for point in range(blocked_point_count, point_count):
            rows[np.uint64(first_row + lane), np.uint64(point)] = tile[np.uint64(point), lane]
