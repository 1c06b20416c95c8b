"""The common interface to tables in files and in memory."""

import functools
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError, find_closest_names
from rail.afterburner.io.ids import to_utf8_bytes
from rail.afterburner.io.paths import wrap_read_errors
from rail.afterburner.io.row_filters import apply_row_filter, parse_row_filter
from rail.afterburner.io.units import parse_angle_unit
from rail.afterburner.utils.arrays import Array, Columns
from rail.afterburner.utils.options import Options, option

CATALOGUE_FORMATS = ("hdf5", "parquet", "fits", "csv", "ecsv", "text")
DEFAULT_ID_COLUMNS = ("object_id", "id", "objectId")
VECTOR_ELEMENT_PATTERN = re.compile(r"(.+)\[(\d+)\]")
TYPE_SAMPLE_ROWS = 100  # The number of rows from which the type of a column of Python objects is inferred.
ESTIMATOR_ATTRIBUTE = "afterburner_estimator"
"""The metadata key that names the afterburner estimator that produced a file's PDFs."""
MASK_SUFFIX = ".mask"  # astropy saves a masked column x as its data in x and its mask in x.mask.

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class CatalogueOptions(Options):
    """The format and column names of catalogue files."""

    hdf5_groupname: str = option("photometry", "The HDF5 group that holds the columns. Flat files need none.")
    fits_table: str | None = option(
        None, "The name or HDU number of the table to read from a FITS file that has several. Unset: the first."
    )
    id_col: str = option(
        "object_id", "The id column. Unset: `object_id_col`, the training set's, `object_id`, `id` or `objectId`."
    )
    object_id_col: str | None = option(None, "An id column that is used if it exists. Catalog tags set this option.")
    first_id: int = option(0, "The id of the first row, in a catalogue without an id column.", within=(0, 2**62))
    redshift_col: str = option("redshift", "The column of true redshifts.")
    min_redshift: float = option(
        0.002, "True redshifts below this are treated as stars or sentinel values, and are excluded.", within=(0, 9)
    )
    secure_if: dict[str, Any] | None = option(
        None,
        "Train only on redshifts whose row has each of these columns in a range, or equal to a text or boolean value: "
        "{flag: [from, to, from, to], SPECTYPE: [GALAXY]}.",
    )
    file_format: str | None = option(
        None, "The format of catalogue files. Unset: inferred from the suffix.", choices=CATALOGUE_FORMATS
    )
    separator: str | None = option(None, "The field delimiter of a CSV file. Unset: a comma, or a tab.")
    column_names: tuple[str, ...] | None = option(None, "The names of all columns of a text file that has no header.")

    def __post_init__(self) -> None:
        if isinstance(self.fits_table, int):
            object.__setattr__(self, "fits_table", str(self.fits_table))
        super().__post_init__()
        object.__setattr__(self, "secure_if", parse_row_filter("secure_if", self.secure_if))

    @property
    def label_columns(self) -> list[tuple[str, str]]:
        """The (option name, column name) pairs of the columns that a training set needs for its redshifts."""
        return [("redshift_col", self.redshift_col), *(("secure_if", name) for name in self.secure_if or ())]

    @property
    def explicit_id_columns(self) -> list[str]:
        """The id columns that the user or a catalog tag named."""
        return [name for name in (self.id_col, self.object_id_col) if name and name != DEFAULT_ID_COLUMNS[0]]

    @property
    def candidate_id_columns(self) -> tuple[str, ...]:
        """The candidate names of the id column, in order of preference."""
        return (*self.explicit_id_columns, *DEFAULT_ID_COLUMNS)


class Catalogue(ABC):
    """A read-only table that is read in chunks of selected rows and columns.

    Parameters
    ----------
    label
        The table's name in messages.
    column_names
        The names of the stored columns, including astropy's mask columns.
    row_count
        The number of rows.

    Attributes
    ----------
    column_names
        The column names, excluding astropy's mask columns.
    meta
        The table's metadata, such as HDF5 attributes.
    missing_column_hint
        Text appended to the error message about a missing column.
    position_columns
        The RA and Dec columns that `resolve_position_columns` selected, if any. They are read in degrees, with NaN for
        a missing or non-numeric cell.
    non_numeric_position_columns
        The first pair of RA and Dec columns that `resolve_position_columns` rejected as non-numeric, if any.
    """

    def __init__(self, label: str, column_names: Iterable[str], row_count: int) -> None:
        stored_names = list(column_names)
        self._mask_columns = {name + MASK_SUFFIX for name in stored_names} & set(stored_names)
        self.label = label
        self.column_names = tuple(name for name in stored_names if name not in self._mask_columns)
        self.row_count = row_count
        self.meta: Mapping[str, Any] = {}
        self.missing_column_hint = ""
        self.position_columns: tuple[str, ...] = ()
        self.non_numeric_position_columns: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self.row_count

    def __str__(self) -> str:
        return self.label

    @abstractmethod
    def _iter_stored_chunks(self, names: Sequence[str], slices: Iterable[slice]) -> Iterator[Columns]:
        """Yield the stored columns `names`, unconverted, for each of the ascending row `slices`."""

    def _get_stored_unit(self, name: str) -> str:
        return ""

    def get_unit(self, name: str) -> str:
        """Return the unit that the table states for a column, or an empty string.

        Parameters
        ----------
        name
            The column name. A position column with a stated unit gives "deg", because it is converted when read.
        """
        stored_name = self.resolve_column_name(name)
        return (
            "deg"
            if stored_name in self.position_columns and self._get_stored_unit(stored_name)
            else self._get_stored_unit(stored_name)
        )

    def resolve_position_columns(self, candidates: Sequence[tuple[str, ...]]) -> None:
        """Set `position_columns` to the first candidate pair whose columns both exist and are numeric.

        Parameters
        ----------
        candidates
            Pairs of (RA, Dec) column names, in order of preference.
        """
        self.position_columns = self.non_numeric_position_columns = ()
        for pair in candidates:
            if all(len(self._find_matching_columns(name)) == 1 for name in pair):
                names = tuple(map(self.resolve_column_name, pair))
                if all(map(self._has_any_number, names)):
                    self.position_columns = names
                    return
                self.non_numeric_position_columns = self.non_numeric_position_columns or names

    def _has_any_number(self, name: str) -> bool:
        values = self._read_first_rows(name)
        if values.dtype.kind in "iuf" or not np.ma.count(values):
            return values.ndim == 1
        return values.ndim == 1 and bool(np.isfinite(parse_floats(values)).any())

    def _read_first_rows(self, name: str) -> Array:
        with wrap_read_errors(self.label, "a table"):
            (chunk,) = self._iter_stored_chunks([name], [slice(0, min(TYPE_SAMPLE_ROWS, len(self)))])
        return chunk[name]

    def resolve_column_name(self, name: str) -> str:
        """Return the stored name of a column, or raise `InputError` if it is missing or ambiguous.

        Parameters
        ----------
        name
            The column name in any letter case, optionally with a vector index, as in `flux[2]`.
        """
        return self._locate_column(name)[0]

    def has_distinct_columns(self, names: Sequence[str]) -> bool:
        """Test whether all `names` resolve to different columns or vector elements.

        Parameters
        ----------
        names
            Column names. Case-insensitive matching resolves both mag_y and mag_Y to mag_y if only that exists.
        """
        return len({self._locate_column(name) for name in names}) == len(names)

    def has_column(self, name: str) -> bool:
        """Test whether a column exists.

        Parameters
        ----------
        name
            The column name, in any letter case.
        """
        return bool(self._find_matching_columns(name))

    def is_numeric(self, name: str) -> bool:
        """Test whether a column holds one number per row, from its first `TYPE_SAMPLE_ROWS` rows.

        Parameters
        ----------
        name
            The stored column name.
        """
        values = self._read_first_rows(name)
        return values.ndim == 1 and (values.dtype.kind in "iufb" or name in self.position_columns)

    def iter_chunks(
        self, names: Sequence[str], slices: Iterable[slice], text_columns: Sequence[str] = ()
    ) -> Iterator[Columns]:
        """Yield one chunk of the requested columns for each row slice.

        Parameters
        ----------
        names
            Column names in any letter case, optionally with a vector index. They are the keys of each chunk.
        slices
            Row ranges, in ascending order.
        text_columns
            The subset of `names` that may hold text, which is returned as UTF-8 bytes. The others must be numeric.
        """
        locations = {name: self._locate_column(name) for name in names}
        stored_names = list(dict.fromkeys(column for column, _ in locations.values()))
        mask_columns = {name: name + MASK_SUFFIX for name in stored_names if name + MASK_SUFFIX in self._mask_columns}
        with wrap_read_errors(self.label, "a table"):
            for chunk in self._iter_stored_chunks([*stored_names, *mask_columns.values()], slices):
                chunk |= {
                    name: apply_mask(_stack_vector_cells(chunk[name]), _stack_vector_cells(chunk[mask]))
                    for name, mask in mask_columns.items()
                }
                yield {
                    name: self._convert_to_degrees(column, chunk[column])
                    if column in self.position_columns
                    else self._to_scalar_column(
                        name, _stack_vector_cells(chunk[column]), element_index, name in text_columns
                    )
                    for name, (column, element_index) in locations.items()
                }

    def read(self, names: Sequence[str], limit: int | None = None, text_columns: Sequence[str] = ()) -> Columns:
        """Read columns into memory as one chunk.

        Parameters
        ----------
        names, text_columns
            As in `iter_chunks`.
        limit
            The maximum number of rows, counted from the first. None reads all rows.
        """
        (columns,) = self.iter_chunks(
            names, [slice(0, len(self) if limit is None else min(limit, len(self)))], text_columns
        )
        return columns

    def find_id_column(self, options: CatalogueOptions) -> str | None:
        """Return the name of the id column, or None if there is none.

        Parameters
        ----------
        options
            Gives the candidate names. If `id_col` is not the default, that column is required.
        """
        if options.id_col not in ("", DEFAULT_ID_COLUMNS[0]):
            self.require_column(options.id_col, "id_col")
        return next(filter(self.has_column, options.candidate_id_columns), None)

    def read_secure_redshifts(self, options: CatalogueOptions) -> Array:
        """Read the (rows,) redshifts, with NaN where `secure_if` is not satisfied.

        Parameters
        ----------
        options
            Gives `redshift_col` and `secure_if`.
        """
        for option_name, name in options.label_columns:
            self.require_column(name, option_name)
        row_filter = options.secure_if or {}
        columns = self.read(
            [options.redshift_col, *row_filter], text_columns=list(row_filter.keys() - {options.redshift_col})
        )
        is_secure = apply_row_filter("secure_if", row_filter, columns)
        return np.where(is_secure, to_floats(columns[options.redshift_col]), np.nan)

    def read_training_redshifts(self, options: CatalogueOptions) -> Array:
        """Read the (rows,) redshifts, with NaN where they fail `secure_if` or are below `min_redshift`.

        Parameters
        ----------
        options
            Gives `redshift_col`, `secure_if` and `min_redshift`.
        """
        redshift = self.read_secure_redshifts(options)
        is_below_minimum = redshift < options.min_redshift
        if is_below_minimum.any():
            log.warning(
                "%s has %s redshifts below min_redshift, %g. They are dropped as stars or sentinel values.",
                *(self.label, f"{np.count_nonzero(is_below_minimum):,}", options.min_redshift),
            )
        return np.where(is_below_minimum, np.nan, redshift)

    def require_column(self, name: str, option_name: str, excluded_suggestions: Sequence[str] = ()) -> None:
        """Raise `InputError` if a column is missing or ambiguous.

        Parameters
        ----------
        name
            The column name, in any letter case.
        option_name
            The option that names the column, or other text that completes "Check ..." in the message.
        excluded_suggestions
            Columns that the message must not suggest as alternatives.
        """
        self._locate_column(name, f" Check {option_name}.", excluded_suggestions)

    @functools.cached_property
    def _names_by_key(self) -> dict[str, list[str]]:
        index: dict[str, list[str]] = {}
        for name in self.column_names:
            index.setdefault(to_hdf5_name(name).lower(), []).append(name)
        return index

    def _find_matching_columns(self, name: str) -> list[str]:
        """Return the stored names that match `name`: exactly if any does, otherwise ignoring letter case."""
        matches = self._names_by_key.get(to_hdf5_name(name).lower(), [])
        return [stored_name for stored_name in matches if stored_name == name] or matches

    def _convert_to_degrees(self, name: str, values: Array) -> Array:
        scale = parse_angle_unit(self._get_stored_unit(name))
        if scale is None:
            raise InputError(
                f"Column {name!r} of {self.label} is in {self._get_stored_unit(name)!r}, "
                "which is not a known unit of angle. "
                "State deg, rad, arcsec or hourangle, or name other columns with ra_col and dec_col."
            )
        if scale == 1 and values.dtype.kind in "iuf" and not np.ma.is_masked(values):
            return values.astype(values.dtype.newbyteorder("="), copy=False)
        return scale * parse_floats(values)

    def _locate_column(
        self, name: str, hint: str = "", excluded_suggestions: Sequence[str] = ()
    ) -> tuple[str, int | None]:
        """Return the stored name of column `name` and its vector index, if any. `hint` is added to error messages."""
        element_match = None if self.has_column(name) else VECTOR_ELEMENT_PATTERN.fullmatch(name)
        matches = self._find_matching_columns(element_match[1] if element_match else name)
        if len(matches) > 1:
            raise InputError(f"{self.label} has several columns that match {name!r}: {matches}.{hint}")
        if not matches:
            candidates = [stored_name for stored_name in self.column_names if stored_name not in excluded_suggestions]
            suggestions = (
                ", ".join(repr(stored_name[:80]) for stored_name in find_closest_names(name, candidates)) or "none"
            )
            message = (
                f"{self.label} has no column {name!r}. The nearest are {suggestions}.{hint} {self.missing_column_hint}"
            )
            raise InputError(message.strip())
        return matches[0], int(element_match[2]) if element_match else None

    def _to_scalar_column(self, name: str, values: Array, element_index: int | None, allow_text: bool) -> Array:
        """Select any vector element, and return a (rows,) column in native byte order or as UTF-8 bytes."""
        if element_index is not None and len(values):
            if values.ndim != 2 or element_index >= values.shape[1]:
                raise InputError(f"{self.label} has no {name!r}: each cell has shape {values.shape[1:]}.")
            values = values[:, element_index]
        if values.ndim > 1 and values.size != len(values):
            raise InputError(f"Column {name!r} of {self.label} holds vectors. Name one element, as in '{name}[0]'.")
        values = values.reshape(len(values))
        if values.dtype.kind in "iufb" or (allow_text and values.dtype.kind == "M"):
            return values.astype(values.dtype.newbyteorder("="), copy=False)
        if allow_text:
            return apply_mask(to_utf8_bytes(np.ma.getdata(values)), np.ma.getmask(values))
        try:
            return apply_mask(np.ma.filled(values, "0").astype(float), np.ma.getmask(values))
        except (ValueError, TypeError) as error:
            raise InputError(f"Column {name!r} of {self.label} must hold numbers: {error}.") from error


def apply_mask(values: Array, mask: Any) -> Array:
    """Return `values` as a masked array, or unchanged if `mask` is false everywhere.

    NaN is never masked, because it may mark a non-detection and astropy masks every NaN when it reads a file.

    Parameters
    ----------
    values
        The column.
    mask
        True for each missing cell, with the shape of `values`, or a scalar False.
    """
    if not np.any(mask):
        return values
    is_masked = np.asarray(mask, bool)
    return np.ma.array(values, mask=is_masked & ~np.isnan(values) if values.dtype.kind == "f" else is_masked)


def to_floats(values: Array) -> Array:
    """Convert a column to double precision, with NaN for masked cells.

    Parameters
    ----------
    values
        A numeric array, optionally masked.
    """
    return np.ma.filled(values.astype(float), np.nan)


def parse_floats(values: Array) -> Array:
    """Convert a column to double precision, with NaN for each masked or non-numeric cell.

    Parameters
    ----------
    values
        A (rows,) array of any dtype, optionally masked.
    """
    if values.dtype.kind in "iufb":
        return to_floats(values)

    def parse_cell(cell: Any) -> float:
        try:
            return float(cell.replace("\N{MINUS SIGN}", "-") if isinstance(cell, str) else cell)
        except (TypeError, ValueError):
            return np.nan

    return np.array([parse_cell(cell) for cell in values.tolist()], float)


def to_hdf5_name(name: str) -> str:
    """Convert a column name to a valid HDF5 dataset name.

    Parameters
    ----------
    name
        The column name. Surrounding whitespace is removed, and "/" becomes "_".
    """
    return name.strip().replace("/", "_")


def _stack_vector_cells(values: Array) -> Array:
    """Stack an object column of 1-D arrays, as Arrow and pandas return, into a matrix. Other columns are unchanged."""
    if values.dtype.kind == "O" and len(values) and np.ndim(values[0]) == 1:
        return np.stack(list(values))
    return values
