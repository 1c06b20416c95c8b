"""Export a table as Parquet, FITS or HDF5."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io.catalogue import ESTIMATOR_ATTRIBUTE, MASK_SUFFIX, to_hdf5_name
from rail.afterburner.io.hdf5 import flush_and_close_file, open_hdf5
from rail.afterburner.io.inputs import fill_masked_values
from rail.afterburner.io.outputs import remove_on_failure
from rail.afterburner.utils.arrays import Array, Columns, concatenate_rows

if TYPE_CHECKING:
    import pyarrow

TABLE_FORMATS = ("parquet", "fits", "hdf5")
MAX_FITS_NAME_LENGTH = 68
PARQUET_ROW_GROUP_SIZE = 200_000  # Readers are slow on many small row groups.


def to_arrow(columns: Columns) -> "pyarrow.Table":
    """Convert columns to an Arrow table.

    Parameters
    ----------
    columns
        The columns. Masked values become nulls, and byte strings become UTF-8 strings.
    """
    import pyarrow

    def to_arrow_array(values: Array) -> "pyarrow.Array":
        mask = np.ma.getmask(values) if np.ma.is_masked(values) else None
        if values.dtype.kind in "SU":  # From a NumPy array of bytes, Arrow would keep the NUL padding.
            return pyarrow.array(np.ma.getdata(values).astype(object), pyarrow.string(), mask)
        return pyarrow.array(np.ma.getdata(values), mask=mask)

    return pyarrow.table({name: to_arrow_array(values) for name, values in columns.items()})


def write_table_file(
    path: Path, chunks: Iterable[Columns], table_format: str, estimator_name: str | None = None
) -> None:
    """Write a table. Parquet is streamed, and the other formats are assembled in memory.

    Parameters
    ----------
    path
        The output file, which is deleted on failure.
    chunks
        Consecutive chunks of rows, at least one.
    table_format
        One of `TABLE_FORMATS`.
    estimator_name
        The estimator of the PDFs, which Parquet and HDF5 store as metadata, or None.
    """
    meta = {ESTIMATOR_ATTRIBUTE: estimator_name} if estimator_name else {}
    with remove_on_failure(path):
        if table_format == "parquet":
            _write_parquet(path, iter(chunks), meta)
        elif table_format == "fits":
            _write_fits(path, concatenate_rows(list(chunks)))
        else:
            _write_hdf5(path, concatenate_rows(list(chunks)), meta)


def _write_parquet(path: Path, chunks: Iterator[Columns], meta: dict[str, str]) -> None:
    import pyarrow
    from pyarrow import parquet

    buffered = [to_arrow(next(chunks))]
    # Floats rarely repeat, and attempting dictionary encoding would dominate the write time.
    with parquet.ParquetWriter(path, buffered[0].schema, use_dictionary=False) as writer:
        for chunk in chunks:
            if sum(map(len, buffered)) >= PARQUET_ROW_GROUP_SIZE:
                writer.write_table(pyarrow.concat_tables(buffered))
                buffered = []
            buffered.append(to_arrow(chunk).cast(writer.schema))
        writer.write_table(pyarrow.concat_tables(buffered))
        writer.add_key_value_metadata(meta)


def check_fits_name(name: str) -> None:
    """Raise `InputError` if a FITS header cannot store a column name.

    Parameters
    ----------
    name
        The column name.
    """
    if not (name.isascii() and name.isprintable() and len(name.replace("'", "''")) <= MAX_FITS_NAME_LENGTH):
        raise InputError(
            f"FITS cannot hold the column name {name!r}: it allows up to {MAX_FITS_NAME_LENGTH} ASCII characters. "
            "Rename the column, or set table_format to parquet or hdf5."
        )


def check_fits_text(values: Array, label: str) -> None:
    """Raise `InputError` if a text column has trailing spaces, which FITS drops.

    Parameters
    ----------
    values
        The column of byte strings.
    label
        The description of the column and its table in the error message.
    """
    text = np.ma.compressed(values)
    if (is_padded := np.strings.endswith(text, b" ")).any():
        raise InputError(
            f"{label} holds {text[is_padded][0].decode()!r}, but FITS drops trailing spaces. "
            "Strip them, or set table_format to parquet or hdf5."
        )


def _write_fits(path: Path, columns: Columns) -> None:
    from astropy.table import Table

    with path.open("wb") as file:
        Table({name: _encode_fits_column(values) for name, values in columns.items()}).write(file, format="fits")


def _encode_fits_column(values: Array) -> Array:
    """Convert `values` to a dtype that FITS supports, with a null sentinel that no unmasked value equals."""
    if values.dtype.kind in "SM":
        return fill_masked_values({"text": values})["text"]
    if values.dtype.kind == "f":
        return np.ma.filled(values.astype(np.promote_types(values.dtype, np.float32)), np.nan)
    if not np.ma.is_masked(values):
        return np.asarray(values, np.int16 if values.dtype == np.int8 else None)
    # astropy reads a logical null as False, and readers disagree on TNULL in unsigned columns. So these become signed.
    unmasked = np.ma.compressed(values)
    dtype = np.promote_types(values.dtype, np.int16)
    if values.dtype == np.uint64:
        dtype = np.dtype(np.int64 if unmasked.max(initial=0) <= np.iinfo(np.int64).max else np.uint64)
    candidates = np.iinfo(dtype).min + np.arange(min(len(unmasked) + 1, np.iinfo(dtype).max), dtype=dtype)
    return np.ma.array(values.astype(dtype), fill_value=np.setdiff1d(candidates, unmasked.astype(dtype))[0])


def _write_hdf5(path: Path, columns: Columns, meta: dict[str, str]) -> None:
    """Write an HDF5 table. HDF5 has no nulls, so a masked column gets a boolean `.mask` column, as in astropy."""
    masks = {
        name + MASK_SUFFIX: np.ma.getmaskarray(values) for name, values in columns.items() if np.ma.is_masked(values)
    }
    file = open_hdf5(path, "w")
    try:
        file.attrs.update(meta)
        for name, values in (fill_masked_values(columns) | masks).items():
            file.create_dataset(to_hdf5_name(name), data=values, track_times=False)
    finally:
        flush_and_close_file(file)
