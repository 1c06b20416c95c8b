"""In-memory catalogues."""

import numbers
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io.catalogue import Catalogue, apply_mask
from rail.afterburner.utils.arrays import Array, Columns


class ColumnTable(Catalogue):
    """A catalogue of sliceable columns: arrays, lists, pandas, astropy or Arrow columns, or HDF5 datasets.

    Parameters
    ----------
    label
        The table's name in messages.
    columns
        (name, column) pairs. Scalars, strings and mappings are ignored. The row count is the most common length.
    meta
        The table's metadata.
    units
        Units by column name, for columns that have no unit attribute.
    """

    def __init__(
        self,
        label: str,
        columns: Iterable[tuple[Any, Any]],
        meta: Mapping[str, Any] | None = None,
        units: Mapping[str, str] | None = None,
    ) -> None:
        named_columns = [(str(name), column) for name, column in columns if _is_column(column)]
        length_counts = Counter(len(column) for _, column in named_columns).most_common(1)
        super().__init__(label, (name for name, _ in named_columns), length_counts[0][0] if length_counts else 0)
        self.columns, self.meta, self.units = dict(named_columns), meta or {}, units or {}

    def _get_stored_unit(self, name: str) -> str:
        column = self.columns[name]
        unit = getattr(column, "unit", None) or getattr(column, "attrs", {}).get("unit", self.units.get(name, ""))
        return unit.decode() if isinstance(unit, bytes) else str(unit)

    def _iter_stored_chunks(self, names: Sequence[str], slices: Iterable[slice]) -> Iterator[Columns]:
        for name in names:
            if len(self.columns[name]) != len(self):
                raise InputError(
                    f"Column {name!r} of {self.label} has {len(self.columns[name]):,} rows, "
                    f"but the other columns have {len(self):,}."
                )
        columns = {name: _unwrap_pandas_column(self.columns[name]) for name in names}
        for rows in slices:
            yield {name: to_numpy(column[rows]) for name, column in columns.items()}


def _unwrap_pandas_column(column: Any) -> Any:
    """Return the NumPy or Arrow array of a pandas column, which is much faster to slice. Others are unchanged."""
    if not hasattr(column, "iloc"):
        return column
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy()
    import pyarrow

    return pyarrow.array(column)


def _is_column(column: Any) -> bool:
    return hasattr(column, "__len__") and not isinstance(column, str | Mapping) and getattr(column, "ndim", 1) > 0


def to_numpy(column: Any) -> Array:
    """Convert a column to a NumPy array, which is masked if it has missing values.

    A null in a float column becomes NaN, because pandas writes NaN as null. In other columns it is masked.

    Parameters
    ----------
    column
        A sequence, or a NumPy, pandas, astropy or Arrow column.
    """
    column = _unwrap_pandas_column(column)
    if hasattr(column, "null_count"):
        return _convert_arrow_column(column)
    if isinstance(column, Sequence) or getattr(column, "dtype", None) == np.dtype(object):
        return _convert_object_column(column)
    return apply_mask(np.asarray(getattr(column, "unmasked", column)), getattr(column, "mask", False))


def _convert_arrow_column(column: Any) -> Array:
    from pyarrow import types

    if types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if not column.null_count or types.is_floating(column.type) or types.is_null(column.type):
        return column.cast("float64" if types.is_null(column.type) else column.type).to_numpy(zero_copy_only=False)
    valid_values = column.drop_null().to_numpy(zero_copy_only=False)
    is_null = np.asarray(column.is_null())
    values = np.zeros(len(column), valid_values.dtype)
    values[~is_null] = valid_values
    return apply_mask(values, is_null)


def _convert_object_column(column: Any) -> Array:
    """Convert Python objects to an array without rounding integers. None and NaN are masked, except among floats."""
    cells, null_mask = list(column), np.ma.getmaskarray(column) if hasattr(column, "mask") else False
    null_mask = null_mask | np.array(
        [cell is None or (isinstance(cell, float) and cell != cell) for cell in cells], bool
    )
    valid_cells = [cell for cell, is_null in zip(cells, null_mask, strict=True) if not is_null]
    if valid_cells and all(isinstance(cell, bool | np.bool_) for cell in valid_cells):
        return apply_mask(np.array([cell is True or cell is np.True_ for cell in cells]), null_mask)
    if not all(isinstance(cell, numbers.Integral) for cell in valid_cells):
        if all(isinstance(cell, numbers.Real) for cell in valid_cells):
            return apply_mask(np.array(cells, float), getattr(column, "mask", False))
        return apply_mask(np.fromiter(cells, object), null_mask)
    minimum, maximum = min(valid_cells, default=0), max(valid_cells, default=0)
    integer_dtypes = (
        dtype for dtype in (np.int64, np.uint64) if np.iinfo(dtype).min <= minimum and maximum <= np.iinfo(dtype).max
    )
    values = np.zeros(len(cells), next(integer_dtypes, object))
    values[~null_mask] = valid_cells
    return apply_mask(values, null_mask)


def find_table_group(root: Mapping[str, Any], group_name: str, label: str) -> Any:
    """Find the table in nested mappings: `group_name` if it exists, else the top level, else the only group.

    The search descends through groups that hold only one other group, such as a nested pandas key creates.

    Parameters
    ----------
    root
        An HDF5 file or group, or a mapping.
    group_name
        The value of `hdf5_groupname`, or an empty string.
    label
        The source's name in messages.
    """
    if not isinstance(root, Mapping) or "pandas_type" in getattr(root, "attrs", ()):
        return root
    if group_name and group_name in root:
        return find_table_group(root[group_name], "", label)
    table_names = [name for name, item in root.items() if is_table(item)]
    if not table_names or any(
        _is_column(item) for name, item in root.items() if name not in table_names and name[-2:] != "__"
    ):
        return root
    if len(table_names) > 1:
        paths = [f"{getattr(root, 'name', '')}/{name}".lstrip("/") for name in table_names]
        raise InputError(f"{label} has several tables. Set hdf5_groupname to one of {', '.join(paths)}.")
    return find_table_group(root[table_names[0]], "", label)


def is_table(item: Any) -> bool:
    """Test whether `item` is a table (a mapping, data frame or structured array) rather than a column.

    Parameters
    ----------
    item
        A member of a mapping or of an HDF5 group.
    """
    field_names = getattr(getattr(item, "dtype", None), "names", None)
    return isinstance(item, Mapping) or hasattr(item, "columns") or bool(field_names)


def parse_astropy_units(header: Iterable[str]) -> dict[str, str]:
    """Return the units by column name from the metadata of a table that astropy saved.

    Parameters
    ----------
    header
        The lines of astropy's YAML header.
    """
    from astropy.table import meta

    description = meta.get_header_from_yaml(header)
    units = {column["name"]: column.get("unit") for column in description.get("datatype", ())}
    serialized_columns = description.get("meta", {}).get("__serialized_columns__", {})
    units |= {name: column["unit"] for name, column in serialized_columns.items() if "unit" in column}
    return {name: str(unit) for name, unit in units.items() if unit is not None}


def get_arrow_units(schema: Any) -> dict[str, str]:
    """Return the units by column name that an Arrow schema states.

    Parameters
    ----------
    schema
        The schema. Units in its field metadata take precedence over those in astropy's YAML header.
    """
    astropy_header = (schema.metadata or {}).get(b"table_meta_yaml")
    field_units = {
        field.name: field.metadata[b"unit"].decode() for field in schema if b"unit" in (field.metadata or {})
    }
    return (parse_astropy_units(astropy_header.decode().splitlines()) if astropy_header else {}) | field_units


def get_range_indices(schema: Any) -> dict[str, range]:
    """Return each named pandas `RangeIndex` that is stored as metadata instead of as a column, by name.

    Parameters
    ----------
    schema
        An Arrow schema.
    """
    indices = (schema.pandas_metadata or {}).get("index_columns", ())
    return {
        index["name"]: range(index["start"], index["stop"], index["step"])
        for index in indices
        if isinstance(index, dict) and index["name"] is not None and index["name"] not in schema.names
    }


def check_range_index(name: str, index: range, row_count: int, label: str) -> None:
    """Raise `InputError` if a pandas range index is stale. Arrow does not update it when rows are removed.

    Parameters
    ----------
    name, index
        An item of the result of `get_range_indices`.
    row_count
        The table's number of rows, which must equal the length of `index`.
    label
        The table's name in messages.
    """
    if len(index) != row_count:
        raise InputError(
            f"{label} has {row_count:,} rows, but its pandas index {name!r} was recorded for {len(index):,}. "
            "Save it again from pandas, after reset_index()."
        )


def wrap_table(table: Any, group_name: str, label: str) -> Catalogue:
    """Wrap an in-memory table as a `Catalogue`.

    Parameters
    ----------
    table
        A dict, DataFrame, astropy or Arrow table, or structured array.
    group_name
        The key of the table in a nested mapping, or an empty string.
    label
        The table's name in messages.
    """
    if hasattr(table, "hc_structure"):
        raise InputError(
            f"{label} is a lazy LSDB catalogue. Give the directory that it was opened from, or its .compute(); "
            "or use predict_catalog and summarize_catalog."
        )
    if isinstance(table, Mapping):
        table = find_table_group(table, group_name, label)
    if hasattr(table, "schema") and hasattr(table, "column_names"):
        indices = get_range_indices(table.schema)
        for name, index in indices.items():
            check_range_index(name, index, len(table), label)
        columns = [*zip(table.column_names, table.columns, strict=True)]
        columns += [(name, np.arange(index.start, index.stop, index.step)) for name, index in indices.items()]
        return ColumnTable(label, columns, units=get_arrow_units(table.schema))
    if hasattr(table, "index") and hasattr(table, "columns"):
        index_names = [name for name in table.index.names if name is not None and name not in table.columns]
        columns = [(name, table.index.get_level_values(name).to_series()) for name in index_names]
        return ColumnTable(label, [*table.items(), *columns], table.attrs)
    if hasattr(table, "items"):
        return ColumnTable(label, table.items(), getattr(table, "meta", None), getattr(table, "units", None))
    if is_table(table):
        return ColumnTable(label, ((name, table[name]) for name in table.dtype.names))
    raise InputError(f"{label} must be a file name or a table with named columns, not {type(table).__name__}.")
