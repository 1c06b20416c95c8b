"""The row filters `secure_if` and `usable_if`: per column, numeric ranges or a set of text or boolean values."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.utils.arrays import Array, Columns
from rail.afterburner.utils.options import convert_option_value

type RowFilter = Mapping[str, Sequence[Any]]


def parse_row_filter(option_name: str, conditions: Mapping[str, Any] | None) -> RowFilter | None:
    """Validate a row filter, and convert each condition to a tuple of bounds, strings or booleans.

    Parameters
    ----------
    option_name
        The option's name, for messages.
    conditions
        For each column: [from, to, from, to], or the accepted text or boolean values. A scalar is treated as a list
        of one value.
    """
    if conditions is None:
        return None
    parsed = {}
    for column, condition in conditions.items():
        is_list = isinstance(condition, str) or np.iterable(condition)
        values = convert_option_value(option_name, condition if is_list else [condition], tuple[Any, ...])
        is_set = values and any(
            all(isinstance(value, value_type) for value in values) for value_type in (str, bool | np.bool_)
        )
        parsed[column] = values if is_set else _parse_bounds(option_name, column, values)
    return parsed


def _parse_bounds(option_name: str, column: str, values: Sequence[Any]) -> tuple[float, ...]:
    bounds: tuple[float, ...] = convert_option_value(option_name, values, tuple[float, ...])
    if not bounds or len(bounds) % 2:
        raise InputError(
            f"Option {option_name} needs pairs of bounds for {column!r}, not {list(values)}. "
            "For one number, give it twice."
        )
    for low, high in zip(bounds[::2], bounds[1::2], strict=True):
        if not low <= high:
            raise InputError(
                f"Option {option_name} has the reversed range [{low:g}, {high:g}] for {column!r}. "
                f"Give the lower bound first: [{high:g}, {low:g}]."
            )
    return bounds


def apply_row_filter(option_name: str, row_filter: RowFilter, columns: Columns) -> Array:
    """Return the (rows,) mask of the rows that satisfy every condition. A missing value satisfies none.

    Parameters
    ----------
    option_name
        The option's name, for messages.
    row_filter
        The result of `parse_row_filter`.
    columns
        A chunk with the filter's columns, whose text is UTF-8 bytes.
    """
    is_accepted = np.ones(len(next(iter(columns.values()))), bool)
    for name, condition in row_filter.items():
        is_present = ~np.ma.getmaskarray(columns[name])
        values = np.ma.getdata(columns[name])[is_present]
        if values.dtype.kind == "f" and np.isnan(values).all():  # An all-null column of any type is read as NaN.
            is_present[:] = False
        else:
            is_present[is_present.copy()] = _match_values(option_name, name, condition, values) if len(values) else []
        is_accepted &= is_present
    return is_accepted


def _match_values(option_name: str, column: str, condition: Sequence[Any], values: Array) -> Array:
    """Return the mask of the non-missing `values` of `column` that satisfy `condition`."""
    is_text = values.dtype.kind == "S"
    if is_text and isinstance(condition[0], str):
        return np.isin(np.strings.strip(values), [value.strip().encode() for value in condition])
    with contextlib.suppress(ValueError):
        numbers = values.astype(float)
        if isinstance(condition[0], bool | np.bool_):
            return np.isin(numbers, condition)
        bounds = _parse_bounds(option_name, column, condition)  # YAML reads 1e-3 as a string.
        return np.asarray(((numbers[:, None] >= bounds[::2]) & (numbers[:, None] <= bounds[1::2])).any(axis=1))
    example = values[0].decode(errors="replace") if is_text else values[0].item()
    remedy = "the accepted text values" if is_text else "ranges as [from, to], or true or false"
    raise InputError(
        f"Option {option_name} gives {list(condition)} for the column {column!r}, which holds values such as "
        f"{example!r}. Give {remedy}."
    )
