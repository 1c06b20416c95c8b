"""Row hashes, hash-based random numbers and connected components of rows."""

import numpy as np

from rail.afterburner.utils.arrays import Array, Columns


def hash_rows(values: Array) -> Array:
    """Compute a 64-bit hash of each row at single precision, so that it is invariant to the file format.

    Parameters
    ----------
    values
        The numbers to hash, shape (rows, columns).
    """
    canonical = np.where(np.isnan(values), np.float32(np.nan), values.astype(np.float32))
    hashes = np.zeros(len(values), np.uint64)
    for column in canonical.view(np.uint32).T:
        hashes = _mix_bits(hashes + column)
    return hashes


def hash_table_rows(columns: Columns) -> Array:
    """Compute a 64-bit hash of each row of a table, independent of the column order.

    Parameters
    ----------
    columns
        The table. Only floating-point columns are hashed.
    """
    return hash_rows(np.column_stack([columns[name] for name in sorted(columns) if columns[name].dtype.kind == "f"]))


def draw_uniform_from_hashes(hashes: Array, keys: Array) -> Array:
    """Return uniform variates in (0, 1), shape (rows, keys), that depend on a row's hash and not on its index.

    Parameters
    ----------
    hashes
        The row hashes, shape (rows,).
    keys
        Random integers, shape (keys,), each of which seeds one variate per row.
    """
    bits = _mix_bits(_mix_bits(hashes[:, None] ^ keys.astype(np.uint64)))
    return ((bits >> np.uint64(12)) + 0.5) / 2**52


def _mix_bits(bits: Array) -> Array:
    bits = (bits + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    return bits ^ bits >> np.uint64(29)


def label_connected_rows(row_count: int, *labels: Array, pairs: Array | None = None) -> Array:
    """Return the connected component of each row, numbered in order of first appearance.

    Parameters
    ----------
    row_count
        The number of rows.
    labels
        Columns of shape (rows,). Rows with an equal unmasked value in any of them are connected.
    pairs
        Additional edges as row indices, shape (pairs, 2).
    """
    from scipy.sparse import coo_array, csgraph

    edge_lists = [np.empty((0, 2), int) if pairs is None else pairs]
    for label in labels:
        unmasked = np.flatnonzero(~np.ma.getmaskarray(label))
        order = unmasked[np.asarray(label)[unmasked].argsort()]
        values = np.asarray(label)[order]
        repeats = np.flatnonzero(values[1:] == values[:-1])
        edge_lists.append(np.column_stack([order[repeats], order[repeats + 1]]))
    edges = np.concatenate(edge_lists)
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(row_count, row_count))
    return csgraph.connected_components(graph, directed=False)[1]
