"""Opening and closing HDF5 files, and reading catalogues from them."""

import contextlib
import errno
import os
from pathlib import Path

import h5py

from rail.afterburner.io.catalogue import Catalogue, CatalogueOptions
from rail.afterburner.io.pandas_hdf5 import open_pandas_frame
from rail.afterburner.io.paths import is_url, parse_path
from rail.afterburner.io.tables import ColumnTable, find_table_group, parse_astropy_units

# The errors of flock on file systems without locks. 524 is the kernel-internal ENOTSUPP, which Cray's DVS returns.
LOCK_UNSUPPORTED_ERRNOS = frozenset({errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524})


def open_hdf5(path: str | os.PathLike[str], mode: str = "r") -> h5py.File:
    """Open an HDF5 file, with locking where it is supported, so that a file is never read while being written.

    Parameters
    ----------
    path
        A path or URL. A URL is always opened read-only.
    mode
        The mode of `h5py.File`.
    """
    if is_url(path):
        return h5py.File(parse_path(path).open("rb"))
    try:
        return h5py.File(path, mode)
    except OSError as error:
        if error.errno not in LOCK_UNSUPPORTED_ERRNOS:
            raise
        return h5py.File(path, mode, locking=False)


def flush_and_close_file(file: h5py.File) -> None:
    """Flush and close an HDF5 file.

    A write failure during closing, as on a full disk, makes HDF5 crash the process later. If the flush fails, the file
    descriptor is therefore redirected to the null device before closing, and the error is re-raised.

    Parameters
    ----------
    file
        A file that is open for writing.
    """
    try:
        file.flush()
    except (OSError, RuntimeError):
        with Path(os.devnull).open("r+b") as null_device, contextlib.suppress(OSError, RuntimeError):
            os.dup2(null_device.fileno(), file.id.get_vfd_handle())
            file.close()
        raise
    file.close()


def read_hdf5(path: Path, options: CatalogueOptions) -> Catalogue:
    """Open a group of columns, a compound dataset or a pandas DataFrame as a catalogue.

    Parameters
    ----------
    path
        The file. It is closed when the catalogue is garbage-collected.
    options
        Gives `hdf5_groupname`.
    """
    table = find_table_group(open_hdf5(path), options.hdf5_groupname, str(path))
    if "pandas_type" in table.attrs:
        return open_pandas_frame(table, str(path))
    if not isinstance(table, h5py.Dataset):
        return ColumnTable(str(path), table.items(), table.attrs)
    astropy_header = table.file.get(f"{table.name}.__table_column_meta__")
    units = {} if astropy_header is None else parse_astropy_units(line.decode() for line in astropy_header[:])
    return ColumnTable(str(path), ((name, table.fields(name)) for name in table.dtype.names), units=units)
