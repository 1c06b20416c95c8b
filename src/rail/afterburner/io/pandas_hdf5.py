"""Reading pandas DataFrames from HDF5 without executing code from the file.

pandas reads them through PyTables, which unpickles every attribute and so can execute arbitrary code. Here h5py reads
the arrays. Name lists and text columns are pickles too, and a restricted unpickler extracts only their built-in values.
"""

import io
import pickle
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io.catalogue import Catalogue
from rail.afterburner.io.tables import ColumnTable
from rail.afterburner.utils.arrays import Array

PICKLED_NONE = b"N."  # The pickle of None.
PANDAS_CONVERSION_HINT = "If you trust the file, convert it with pandas.read_hdf(FILE).to_parquet(NEW_FILE)."


class _PickleStub:
    """A stub that replaces every class and function that a pickle references, and only stores its state."""

    def __init__(self, *arguments: Any) -> None:
        self.state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler of strings, numbers and containers. It imports nothing, so a pickle can call only the stub."""

    def find_class(self, module: str, name: str) -> type[_PickleStub]:
        return _PickleStub


def open_pandas_frame(group: h5py.Group, label: str) -> Catalogue:
    """Read the columns and the named index of a DataFrame into an in-memory catalogue.

    Parameters
    ----------
    group
        The HDF5 group of the DataFrame, in pandas's fixed or table format.
    label
        The file's name in messages.
    """
    try:
        return ColumnTable(label, list(_read_table_format(group) if "table" in group else _read_fixed_format(group)))
    except (
        OSError,
        KeyError,
        ValueError,
        TypeError,
        IndexError,
        AttributeError,
        EOFError,
        pickle.PickleError,
    ) as error:
        raise InputError(
            f"{label} is a pandas file that only PyTables can read, which may run code from it ({error}). "
            f"{PANDAS_CONVERSION_HINT}"
        ) from error


def _read_fixed_format(group: h5py.Group) -> Iterator[tuple[str, Array]]:
    for block in range(group.attrs["nblocks"]):
        names = _read_dataset(group[f"block{block}_items"]).tolist()
        values = _read_dataset(group[f"block{block}_values"]).reshape(-1, len(names))
        yield from zip(map(_decode_name, names), values.T, strict=True)
    levels: list[tuple[h5py.Dataset, Any]]
    if "axis1" in group:
        levels = [(group["axis1"], slice(None))]
    else:
        level_indices = range(group.attrs["axis1_nlevels"])
        levels = [
            (group[f"axis1_level{level}"], _read_dataset(group[f"axis1_label{level}"])) for level in level_indices
        ]
    for level, rows in levels:
        if level.attrs["name"] != PICKLED_NONE:
            yield _decode_name(level.attrs["name"]), _read_dataset(level)[rows]


def _read_table_format(group: h5py.Group) -> Iterator[tuple[str, Array]]:
    table = group["table"]
    records = _read_dataset(table)
    for field in _unpickle_values(group.attrs["values_cols"]):
        names = _unpickle_values(table.attrs[f"{field}_kind"])
        values = records[field].reshape(len(records), len(names))
        if table.attrs.get(f"{field}_meta") == b"category":  # The values are category codes, or −1 if missing.
            categories = _read_dataset(group[f"meta/{field}/meta/table"])["values"]
            values = np.ma.array(categories[values], mask=values < 0)
        yield from zip(names, values.T, strict=True)
    if index_name := _unpickle_values(group.attrs["info"]).get("index", {}).get("index_name"):
        yield index_name, records["index"]


def _read_dataset(dataset: h5py.Dataset) -> Array:
    if "shape" in dataset.attrs:  # pandas stores one dummy cell for an empty array.
        return np.empty(0)
    if "PSEUDOATOM" in dataset.attrs:
        _, shape, _, _, cells = _unpickle_values(dataset[0].tobytes()).state
        # NumPy pickles the elements of an object array in row-major order, regardless of its memory layout.
        return np.fromiter(cells, object).reshape(shape)
    # Read with the stored datatype, because HDF5 cannot convert PyTables's booleans.
    values = np.empty(dataset.shape, dataset.dtype)
    dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, values, dataset.id.get_type())
    return values


def _unpickle_values(pickled: bytes) -> Any:
    return _RestrictedUnpickler(io.BytesIO(pickled), encoding="latin-1").load()


def _decode_name(name: Any) -> str:
    return name.decode() if isinstance(name, bytes) else str(name)
