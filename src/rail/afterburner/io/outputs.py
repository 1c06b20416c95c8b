"""Write a stage's output to an HDF5 file or to memory."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import h5py
import numpy as np

from rail.afterburner import __version__
from rail.afterburner.errors import WriteError
from rail.afterburner.io.catalogue import to_hdf5_name
from rail.afterburner.io.hdf5 import flush_and_close_file, open_hdf5
from rail.afterburner.pdfs.mixtures import MIXTURE_COLUMNS
from rail.afterburner.pdfs.storage import PACKED_LOG_FLOOR, PDF_COLUMNS
from rail.afterburner.utils.arrays import Array, Columns

if TYPE_CHECKING:
    import qp

OUTPUT_FORMAT = 1
ENSEMBLE_META_ATTRIBUTE = "afterburner_meta"
"""The attribute of an in-memory ensemble that holds the equivalent of a file's HDF5 attributes."""
MIXTURE_GRID_ATTRIBUTE = "afterburner_grid"
"""The attribute with the zmin, zmax and nzbins at which mixtures are evaluated. qp's metadata cannot hold a grid."""


class AnnotatedTable(dict[str, Array]):
    """A mapping of names to columns. `meta` and `units` hold what a file stores as HDF5 attributes."""

    meta: dict[str, Any]
    units: dict[str, str]


class OutputWriter:
    """A writer of a fixed-length table or qp ensemble.

    Parameters
    ----------
    path
        An existing HDF5 file, or None to write to memory.
    row_count
        The total number of rows.
    grid
        The redshift grid of a qp ensemble, whose data are among `PDF_COLUMNS`, or None for a table.
    group
        The HDF5 group of a table, or "" for the root group.

    Attributes
    ----------
    columns
        The arrays or HDF5 datasets. A task's `finalize_output` may read and rewrite them in slices.
    units, meta
        The HDF5 attributes of the columns and of the file, which `write_metadata` stores.
    """

    def __init__(self, path: Path | None, row_count: int, grid: Array | None, group: str) -> None:
        self.path, self.row_count, self.grid, self.group = path, row_count, grid, group
        self.file: h5py.File | None = None
        self.columns: dict[str, Any] = {}
        self.units: dict[str, str] = {}
        self.meta: dict[str, Any] = {"afterburner_format": OUTPUT_FORMAT, "afterburner_version": __version__}

    def open(self) -> None:
        """Open the existing file, unless it is already open or the output is in memory."""
        if self.path is not None and self.file is None:
            self.file = open_hdf5(self.path, "r+")
            self.columns = {name: self.file[self._get_dataset_path(name)] for name in self.columns}

    def close(self) -> None:
        """Close the file, so that another process can write to it."""
        if self.file is not None:
            file, self.file = self.file, None
            flush_and_close_file(file)

    def write(self, rows: slice, columns: Columns) -> None:
        """Write a chunk. A column's dtype is promoted if it cannot hold the new values.

        Parameters
        ----------
        rows
            The destination row range.
        columns
            The values, with one row for each of `rows`.
        """
        self.open()
        for name, values in columns.items():
            if name not in self.columns:
                self.columns[name] = self._allocate_column(name, (self.row_count, *values.shape[1:]), values.dtype)
            if not np.can_cast(values.dtype, self.columns[name].dtype):
                self._promote_column(name, np.result_type(values.dtype, self.columns[name].dtype))
            self.columns[name][rows] = values

    def write_all_rows(self, columns: Columns, units: dict[str, str] | None = None) -> None:
        """Write all rows at once.

        Parameters
        ----------
        columns
            The values, each with `row_count` rows.
        units
            The unit of each column that has one.
        """
        self.write(slice(0, self.row_count), columns)
        self.units = units or {}

    def get_contents(self) -> "AnnotatedTable | dict[str, AnnotatedTable] | qp.Ensemble":
        """Return the output in memory: an ensemble if `grid` is set, otherwise a table, nested under any `group`."""
        table = AnnotatedTable({name: decode_bytes(column[:]) for name, column in self.columns.items()})
        table.meta, table.units = self.meta, self.units
        if self.grid is not None:
            return to_ensemble(table, self.grid, self.meta)
        return {self.group: table} if self.group else table

    def write_metadata(self) -> None:
        """Write `meta`, `units` and qp's metadata to the file."""
        self.open()
        assert self.file is not None
        # A catalogue reader sees only the attributes of the table's group.
        for group in ["/", self.group] if self.group and self.group in self.file else ["/"]:
            self.file[group].attrs.update(self.meta)
        for name, unit in self.units.items():
            self.columns[name].attrs["unit"] = unit
        if self.grid is not None:
            self.file.attrs.update(_build_grid_attributes(self.columns, self.grid))
            for name, values in _build_qp_meta(self.columns, self.grid).items():
                self.file.create_dataset(f"meta/{name}", data=values, track_times=False)

    def _get_dataset_path(self, name: str) -> str:
        group = self.group if self.grid is None else "data" if name in PDF_COLUMNS else "ancil"
        return f"{group}/{to_hdf5_name(name)}"

    def _allocate_column(self, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        if self.file is None:
            return np.empty(shape, dtype)
        if self._get_dataset_path(name) in self.file:  # Another MPI rank created the dataset.
            return self.file[self._get_dataset_path(name)]
        return self.file.create_dataset(self._get_dataset_path(name), shape, dtype, track_times=False)

    def _promote_column(self, name: str, dtype: np.dtype[Any]) -> None:
        values = self.columns[name][:]
        if self.file is not None:
            del self.file[self._get_dataset_path(name)]
        self.columns[name] = self._allocate_column(name, values.shape, dtype)
        self.columns[name][:] = values.astype(dtype)


def decode_bytes(values: Array) -> Array:
    """Decode a column of byte strings to Unicode.

    Parameters
    ----------
    values
        The column. One of any other dtype is returned unchanged.
    """
    return np.strings.decode(values) if values.dtype.kind == "S" else values


def to_ensemble(columns: Columns, grid: Array, meta: dict[str, Any]) -> "qp.Ensemble":
    """Build a qp ensemble without copying any array.

    Parameters
    ----------
    columns
        The PDF arrays, named as in `PDF_COLUMNS`. The other columns become ancillary data.
    grid
        The redshift grid of the PDFs.
    meta
        The metadata to attach as `ENSEMBLE_META_ATTRIBUTE`.
    """
    import qp  # Imported lazily: the import takes longer than predicting thousands of galaxies.

    data = {name: values for name, values in columns.items() if name in PDF_COLUMNS}
    ancil = {name: values for name, values in columns.items() if name not in PDF_COLUMNS}
    # The densities are normalised already, and renormalising in qp would double their size and take seconds.
    skip_normalization = {"norm": np.array([False]), "warn": np.array([False])} if "yvals" in data else {}
    ensemble = qp.from_tables(
        {"meta": _build_qp_meta(columns, grid) | skip_normalization, "data": data, "ancil": ancil}
    )
    setattr(ensemble, ENSEMBLE_META_ATTRIBUTE, meta | _build_grid_attributes(columns, grid))
    return ensemble


def _build_qp_meta(columns: Columns, grid: Array) -> Columns:
    """Build qp's `meta` table for the PDFs in `columns`."""
    meta = {"pdf_name": b"interp", "pdf_version": 0, "xvals": grid}
    if "ypacked" in columns:
        meta |= {"pdf_name": b"packed_interp", "packing_type": 1, "log_floor": PACKED_LOG_FLOOR}
    elif MIXTURE_COLUMNS[0] in columns:
        meta = {"pdf_name": b"mixmod", "pdf_version": 0}
    return {name: np.array([value]) for name, value in meta.items()}


def _build_grid_attributes(columns: Columns, grid: Array) -> Columns:
    return {MIXTURE_GRID_ATTRIBUTE: np.array([grid[0], grid[-1], len(grid)])} if MIXTURE_COLUMNS[0] in columns else {}


@contextlib.contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a staging path, and rename it to `path` on success.

    Parameters
    ----------
    path
        The final file. An existing file stays intact until the rename.
    """
    staged_path = path.with_name(f"inprogress_{path.name}")
    with remove_on_failure(staged_path):
        yield staged_path
        staged_path.replace(path)


@contextlib.contextmanager
def remove_on_failure(path: Path) -> Iterator[None]:
    """Create the parent directory of `path`, and delete the file if the block raises.

    An exception that carries a system error number is re-raised as `WriteError`.

    Parameters
    ----------
    path
        The file that the block writes.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException as error:
        path.unlink(missing_ok=True)
        # h5py reports a failure while closing a file as a RuntimeError, with the errno only in its message.
        errno_match = re.search(r"errno = (\d+)", str(error)) if isinstance(error, OSError | RuntimeError) else None
        error_number = int(errno_match[1]) if errno_match else getattr(error, "errno", None)
        if error_number and not isinstance(error, WriteError):
            raise WriteError(f"Cannot write {path}: {os.strerror(error_number)}.") from error
        raise


@contextlib.contextmanager
def open_output(
    path: Path | None, row_count: int, grid: Array | None = None, group: str = ""
) -> Iterator[OutputWriter]:
    """Yield an `OutputWriter`. A file gets its metadata on success, and is deleted on failure.

    Parameters
    ----------
    path
        The HDF5 file to create, or None to write to memory.
    row_count, grid, group
        As for `OutputWriter`.
    """
    output = OutputWriter(path, row_count, grid, group)
    if path is None:
        yield output
        return
    with remove_on_failure(path), contextlib.closing(output):
        flush_and_close_file(open_hdf5(path, "w"))
        yield output
        output.write_metadata()


def write_text_file(path: Path, text: str) -> None:
    """Write text as UTF-8, and delete the file if that fails.

    Parameters
    ----------
    path
        The output file.
    text
        Its contents.
    """
    with remove_on_failure(path):
        path.write_text(text, "utf-8")
