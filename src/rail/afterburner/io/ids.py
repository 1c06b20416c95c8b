"""Lossless conversion, concatenation and comparison of object ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.utils.arrays import Array


def to_utf8_bytes(values: Array) -> Array:
    """Convert a column to UTF-8 bytes, the string type that HDF5 and qp store.

    Parameters
    ----------
    values
        A (rows,) array. Values other than bytes are formatted with `str`.
    """
    if values.dtype.kind == "S":
        return np.asarray(values)
    if values.dtype.kind in "Mm":  # `tolist` would give nanoseconds as integers.
        values = np.asarray(values).astype(str)
    return np.array([value if isinstance(value, bytes) else str(value).encode() for value in values.tolist()], "S")


def concatenate_ids(chunks: Sequence[Array]) -> Array:
    """Concatenate id columns losslessly. NumPy would promote a mixture of int64 and uint64 to float.

    Parameters
    ----------
    chunks
        One or more (rows,) arrays, optionally masked.

    Returns
    -------
    ids
        The concatenation, with any mask. Non-negative signed and unsigned integers combine as uint64; any other mixture
        of dtype kinds becomes UTF-8 bytes.
    """
    nonempty_chunks = [chunk for chunk in chunks if len(chunk)] or chunks[:1]
    dtype = next((chunk for chunk in nonempty_chunks if np.ma.count(chunk)), nonempty_chunks[0]).dtype
    values = [np.ma.getdata(chunk) if np.ma.count(chunk) else np.zeros(len(chunk), dtype) for chunk in nonempty_chunks]
    dtype_kinds = {chunk.dtype.kind for chunk in values}
    if dtype_kinds == {"i", "u"} and all(chunk.min() >= 0 for chunk in values):
        values = [chunk.astype(np.uint64) for chunk in values]
    elif len(dtype_kinds) > 1:
        values = [to_utf8_bytes(chunk) for chunk in values]
    mask = np.concatenate([np.ma.getmaskarray(chunk) for chunk in nonempty_chunks])
    return np.ma.array(np.concatenate(values), mask=mask) if mask.any() else np.concatenate(values)


def cast_column(values: Array, dtype: np.dtype[Any]) -> Array:
    """Convert one chunk of a column to the column's common dtype, preserving its mask.

    Parameters
    ----------
    values
        The (rows,) chunk.
    dtype
        The dtype that `concatenate_ids` gives for all chunks of the column.
    """
    if values.dtype == dtype:
        return values
    data = np.ma.getdata(values) if np.ma.count(values) else np.zeros(len(values), dtype)
    data = to_utf8_bytes(data) if dtype.kind == "S" else data.astype(dtype)
    return np.ma.array(data, mask=np.ma.getmask(values)) if np.ma.is_masked(values) else data


def select_extreme_ids(ids: Array) -> Array:
    """Return at most two ids that require the same dtype as all of `ids`.

    Parameters
    ----------
    ids
        A (rows,) array. Numbers give their minimum and maximum; fixed-width bytes give their first element.
    """
    if ids.dtype.kind == "S" or not len(ids):
        return ids[:1]
    return np.array([ids.min(), ids.max()])


def is_ascii(text: Array) -> bool:
    """Test whether a column holds only ASCII.

    Parameters
    ----------
    text
        An array of fixed-width bytes.
    """
    return bool(np.ascontiguousarray(text).view(np.uint8).max(initial=0) < 128)


def check_utf8(values: Array, label: str) -> None:
    """Raise `InputError` if a column of bytes is not valid UTF-8.

    Parameters
    ----------
    values
        The column. Other dtypes are accepted without a check.
    label
        The column and its table, for messages.
    """
    if values.dtype.kind == "S" and not is_ascii(values):
        try:
            np.strings.decode(np.asarray(values))
        except UnicodeDecodeError as error:
            raise InputError(f"{label} holds {error.object!r}, which is not UTF-8 text. Save it as UTF-8.") from error


def make_join_keys(ids: Array, other_dtype: np.dtype[Any], label: str) -> Array:
    """Convert `ids` to keys that are equal to those of another column exactly where the ids are.

    Parameters
    ----------
    ids
        Integers, floats or UTF-8 bytes.
    other_dtype
        The dtype of the other column.
    label
        The column and its table, for messages.
    """
    if ids.dtype.kind == "f":
        limit = 2 ** (np.finfo(ids.dtype).nmant + 1)
        if (is_inexact := np.abs(ids) >= limit).any():
            raise InputError(
                f"{label} holds ids as {ids.dtype.name}, such as {ids[is_inexact][0]:.0f}, "
                f"but that type rounds integers from {limit:,} up. "
                "Export the ids again as integers or text, or match by position."
            )
    if "S" in (ids.dtype.kind, other_dtype.kind):
        return np.strings.decode(to_utf8_bytes(ids))
    # Python's int and float compare exactly. NumPy and pandas would convert int64 and uint64 to floats.
    return ids if ids.dtype.kind == other_dtype.kind else ids.astype(object)
