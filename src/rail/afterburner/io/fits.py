"""FITS catalogues. astropy reads and scales the values; nulls are detected in the raw stored values."""

import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io.catalogue import Catalogue, CatalogueOptions, apply_mask
from rail.afterburner.io.paths import COMPRESSION_BY_SUFFIX, is_url, read_decompressed
from rail.afterburner.io.tables import parse_astropy_units
from rail.afterburner.utils.arrays import Array, Columns, take_rows

FITS_BLOCK_BYTES = 5_000_000  # Opening a table takes milliseconds, so several chunks are read at once.
ASTROPY_BEGIN_MARKER, ASTROPY_END_MARKER = (f"--{word}-ASTROPY-SERIALIZED-COLUMNS--" for word in ("BEGIN", "END"))


class FitsTable(Catalogue):
    """One table of a FITS file, read in blocks.

    Parameters
    ----------
    path
        The file. A compressed or remote file cannot be memory-mapped, and is held in memory in full.
    options
        Gives `fits_table`.
    """

    def __init__(self, path: Path, options: CatalogueOptions) -> None:
        from astropy.io import fits

        self.path = path
        is_memory_mapped = path.suffix.lower() not in COMPRESSION_BY_SUFFIX and not is_url(path)
        with fits.open(path if is_memory_mapped else io.BytesIO(read_decompressed(path))) as file:
            table_types = (fits.BinTableHDU, fits.TableHDU)
            names_by_index = {index: hdu.name for index, hdu in enumerate(file) if isinstance(hdu, table_types)}
            table_list = ", ".join(f"{index} ({name or 'no name'})" for index, name in names_by_index.items())
            self.hdu_index = _select_table(
                names_by_index, options.fits_table, f"{path} has the tables {table_list or 'none'}."
            )
            table = file[self.hdu_index]
            self.is_ascii_table = isinstance(table, fits.TableHDU)
            self.units = _parse_comment_units(table.header) | {c.name: c.unit for c in table.columns if c.unit}
            self.null_values = {column.name: column.null for column in table.columns}
            self.logical_columns = {column.name for column in table.columns if str(column.format).endswith("L")}
            self.rows_per_block = FITS_BLOCK_BYTES // max(table.header["NAXIS1"], 1)
            self.in_memory_records = None if is_memory_mapped else table.data
            super().__init__(str(path), table.columns.names, table.header["NAXIS2"])
        if len(names_by_index) > 1:
            self.missing_column_hint = f"Table {self.hdu_index} was read. Set fits_table to choose among {table_list}."

    def _get_stored_unit(self, name: str) -> str:
        return self.units.get(name, "")

    def _iter_stored_chunks(self, names: Sequence[str], slices: Iterable[slice]) -> Iterator[Columns]:
        block, start, stop = None, 0, 0
        for rows in slices:
            if block is None or rows.stop > stop:
                start, stop = rows.start, max(rows.stop, rows.start + self.rows_per_block)
                block = self._read_block(names, slice(start, stop))
            yield take_rows(block, slice(rows.start - start, rows.stop - start))

    def _read_block(self, names: Sequence[str], rows: slice) -> Columns:
        from astropy.io import fits

        if self.in_memory_records is not None:
            return self._extract_columns(self.in_memory_records[rows], names)
        # The file is remapped for each block, so that the pages already read do not stay resident.
        with fits.open(self.path, memmap=True) as file:
            return self._extract_columns(file[self.hdu_index].data[rows], names)

    def _extract_columns(self, records: Any, names: Sequence[str]) -> Columns:
        raw_records = records.view(np.ndarray)
        return {
            name: apply_mask(
                raw_records[name] == ord("T"), raw_records[name] == 0
            )  # astropy reads a logical null as False.
            if name in self.logical_columns
            else self._mask_nulls(np.array(records[name]), raw_records[name], self.null_values[name])
            for name in names
        }

    def _mask_nulls(self, values: Array, raw_values: Array, null_value: Any) -> Array:
        """Mask empty strings, and the cells that equal the column's TNULL, `null_value`."""
        if values.dtype.kind in "SU":
            values = np.strings.rstrip(values)
            return apply_mask(values, np.strings.str_len(values) == 0)
        if self.is_ascii_table:
            is_null = np.isin(np.strings.strip(raw_values), [b"", str(null_value or "").strip().encode()])
            return np.ma.array(values, mask=is_null) if is_null.any() else values
        if null_value is None or raw_values.dtype.kind not in "iu":
            return values
        # The standard's TNULL is the stored value. For an unsigned column astropy writes the scaled value instead, and
        # other writers use the minimum or maximum of the stored type.
        if values.dtype.kind == "u" and null_value >= 0 and null_value != np.iinfo(raw_values.dtype).max:
            return apply_mask(values, values == null_value)
        return apply_mask(values, raw_values == null_value)


def _select_table(names_by_index: dict[int, str], requested_table: str | None, description: str) -> int:
    """Return the index of the HDU that `requested_table` names or numbers. `description` begins error messages."""
    if not names_by_index:
        raise InputError(description)
    if requested_table is None or len(names_by_index) == 1:
        return next(iter(names_by_index))
    matches = [index for index, name in names_by_index.items() if requested_table.upper() in (str(index), name.upper())]
    if len(matches) != 1:
        raise InputError(f"{description} Set fits_table to the number of one of them, not to {requested_table!r}.")
    return matches[0]


def _parse_comment_units(header: Any) -> dict[str, str]:
    """Return the non-FITS units that astropy serializes in COMMENT cards, where a backslash continues a line."""
    comments = list(header.get("COMMENT", ()))
    if ASTROPY_BEGIN_MARKER not in comments or ASTROPY_END_MARKER not in comments:
        return {}
    text = "\n".join(comments[comments.index(ASTROPY_BEGIN_MARKER) + 1 : comments.index(ASTROPY_END_MARKER)])
    return parse_astropy_units(text.replace("\\\n", "").splitlines())
