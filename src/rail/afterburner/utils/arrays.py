"""Array type aliases, and operations on tables stored as dictionaries of columns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rail.afterburner.errors import InputError

type Array = NDArray[Any]
type Columns = dict[str, Array]
type TableScan = Callable[[], Iterable[Columns]]
"""A function that returns a new iterable over all chunks of a table on each call."""

SCAN_ROWS_PER_CHUNK = 100_000


def iterate_slices(row_count: int, max_size: int) -> Iterator[slice]:
    """Yield consecutive slices that cover all rows.

    Parameters
    ----------
    row_count
        The number of rows. Zero yields one empty slice.
    max_size
        The maximum number of rows in a slice.
    """
    for start in range(0, max(row_count, 1), max_size):
        yield slice(start, min(start + max_size, row_count))


def take_rows(columns: Columns, rows: Array | slice) -> Columns:
    """Return the selected rows of every column.

    Parameters
    ----------
    columns
        The table.
    rows
        Row indices, a boolean mask or a slice.
    """
    return {name: values[rows] for name, values in columns.items()}


def concatenate_rows(tables: Sequence[Columns]) -> Columns:
    """Concatenate tables row-wise, preserving masked values.

    Parameters
    ----------
    tables
        At least one table. The result has the columns of the first.
    """
    columns = {name: [table[name] for table in tables] for name in tables[0]}
    return {
        name: (np.ma if any(map(np.ma.is_masked, arrays)) else np).concatenate(arrays)
        for name, arrays in columns.items()
    }


def check_model_consistency(condition: object, component_name: str) -> None:
    """Raise `InputError` for inconsistent model arrays, before they reach a kernel that does not check bounds.

    Parameters
    ----------
    condition
        True if the arrays are consistent.
    component_name
        The model component to name in the error message.
    """
    if not condition:
        raise InputError(f"inconsistent {component_name} (invalid array shapes or values)")


def make_row_slices(row_count: int) -> list[slice]:
    """Return consecutive slices of at most `SCAN_ROWS_PER_CHUNK` rows, for a scan of a few columns.

    Parameters
    ----------
    row_count
        The total number of rows.
    """
    return list(iterate_slices(row_count, SCAN_ROWS_PER_CHUNK))


def find_bottom_k_indices(sampling_keys: Array, count: int) -> Array:
    """Return the indices of the `count` smallest keys, in ascending order of key. Ties are in row order.

    Parameters
    ----------
    sampling_keys
        The keys, as (rows,).
    count
        The maximum number of indices.
    """
    if not len(sampling_keys):
        return np.empty(0, int)
    kth_index = min(count, len(sampling_keys)) - 1
    indices = np.flatnonzero(sampling_keys <= np.partition(sampling_keys, kth_index)[kth_index])
    return indices[np.argsort(sampling_keys[indices], kind="stable")[:count]]


def build_interpolation_basis(points: Array, knots: Array) -> Array:
    """Return the matrix that interpolates values at `knots` linearly to `points`, shape (knots, points).

    Parameters
    ----------
    points, knots
        The coordinates. `knots` ascend, and the interpolation is constant beyond them.
    """
    knot_indices = np.arange(len(knots), dtype=float)
    distances = np.abs(np.interp(points, knots, knot_indices) - knot_indices[:, None])
    return np.maximum((1 - distances).astype(np.float32), 0)
