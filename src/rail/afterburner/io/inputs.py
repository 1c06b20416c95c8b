"""A catalogue and its PDFs, validated against each other and read in aligned chunks."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io.catalogue import Catalogue, CatalogueOptions, apply_mask
from rail.afterburner.io.ensembles import EnsembleReader
from rail.afterburner.io.ids import check_utf8, concatenate_ids, select_extreme_ids, to_utf8_bytes
from rail.afterburner.utils.arrays import Array, Columns, make_row_slices

SOURCE_ID_COLUMN = "source_id"


def fill_masked_values(columns: Columns) -> Columns:
    """Return columns with their masked values filled, ready to be written.

    A masked number becomes −99, which marks an unobserved band, or the maximum value in a 64-bit unsigned column.
    Masked text becomes empty. Timestamps become ISO 8601 text.

    Parameters
    ----------
    columns
        Arrays by name, which may be masked.
    """

    def fill_column(values: Array) -> Array:
        if values.dtype.kind == "S" or values.dtype == np.uint64:
            return np.ma.filled(values, b"" if values.dtype.kind == "S" else np.iinfo(np.uint64).max)
        return np.ma.filled(values.astype(np.promote_types(values.dtype, np.int8)), -99)

    columns = {
        name: apply_mask(to_utf8_bytes(values), np.ma.getmask(values)) if values.dtype.kind == "M" else values
        for name, values in columns.items()
    }
    return {
        name: fill_column(values) if np.ma.is_masked(values) else np.asarray(values) for name, values in columns.items()
    }


@dataclass(frozen=True)
class InputChunk:
    """A row range of all inputs.

    Attributes
    ----------
    rows
        The row range.
    ids
        The catalogue's ids, or else row numbers that start at the option `first_id`.
    columns
        The catalogue's columns.
    stored_pdfs
        The ensemble's arrays, not yet decoded. Empty if no PDFs were read.
    """

    rows: slice
    ids: Array
    columns: Columns
    stored_pdfs: Columns


class AlignedInputs:
    """A catalogue and an optional ensemble with the same galaxies in the same order.

    Parameters
    ----------
    catalogue, ensemble
        The catalogue, and its PDFs or None. Their row counts and ids must match.
    options
        The options that describe the catalogue.
    usable_if
        The column names in the option `usable_if`.
    """

    def __init__(
        self,
        catalogue: Catalogue,
        ensemble: EnsembleReader | None,
        options: CatalogueOptions,
        usable_if: Iterable[str] = (),
    ) -> None:
        self.catalogue, self.ensemble, self.options = catalogue, ensemble, options
        self._filter_columns = [
            name for name in (*(options.secure_if or ()), *usable_if) if name != options.redshift_col
        ]
        """The columns of `secure_if` and `usable_if`, which may hold text."""
        self.id_column = catalogue.find_id_column(options)
        if ensemble is not None and len(ensemble) != len(catalogue):
            raise InputError(
                f"{catalogue.label} has {len(catalogue):,} rows, but {ensemble.label} has {len(ensemble):,} PDFs. "
                "Give the PDFs that were estimated for this catalogue."
            )
        self.id_dtype = np.dtype(np.int64) if self.id_column is None else self._check_ids(self.id_column)

    def __len__(self) -> int:
        return len(self.catalogue)

    def iter_chunks(
        self, names: Sequence[str], slices: Sequence[slice], with_pdfs: bool = True
    ) -> Iterator[InputChunk]:
        """Yield one chunk of the inputs for each row slice.

        Parameters
        ----------
        names
            The catalogue columns to read, besides the id column.
        slices
            Row ranges, in ascending order.
        with_pdfs
            Whether to read the PDFs, if there are any.
        """
        id_dtypes = {SOURCE_ID_COLUMN: self._source_id_dtype} if SOURCE_ID_COLUMN in names else {}
        id_dtypes |= {self.id_column: self.id_dtype} if self.id_column else {}
        pdf_chunks = (
            self.ensemble.iter_chunks(slices) if self.ensemble is not None and with_pdfs else ({} for _ in slices)
        )
        for rows, columns, stored_pdfs in zip(
            slices,
            self.catalogue.iter_chunks([*names, *id_dtypes], slices, [*id_dtypes, *self._filter_columns]),
            pdf_chunks,
            strict=True,
        ):
            columns |= {name: columns[name].astype(dtype, copy=False) for name, dtype in id_dtypes.items()}
            ids = (
                columns[self.id_column] if self.id_column else self.options.first_id + np.arange(rows.start, rows.stop)
            )
            yield InputChunk(rows, ids, columns, stored_pdfs)

    def read_all_rows(self, names: Sequence[str]) -> InputChunk:
        """Read all rows, with any PDFs, as one chunk.

        Parameters
        ----------
        names
            The catalogue columns to read, besides the id column.
        """
        (chunk,) = self.iter_chunks(names, [slice(0, len(self))])
        return chunk

    def list_scalar_columns(self) -> list[str]:
        """Return the names of the scalar numeric columns, the columns of the row filters, and any `source_id`."""
        names = [
            name for name in self.catalogue.column_names if name == SOURCE_ID_COLUMN or self.catalogue.is_numeric(name)
        ]
        filter_columns = filter(self.catalogue.has_column, self._filter_columns)
        return [*names, *(name for name in filter_columns if self.catalogue.resolve_column_name(name) not in names)]

    def find_truth_column(self) -> str | None:
        """Return the name of the column of true redshifts, or None if it is missing or not numeric."""
        name, catalogue = self.options.redshift_col, self.catalogue
        return (
            name if catalogue.has_column(name) and catalogue.is_numeric(catalogue.resolve_column_name(name)) else None
        )

    def get_units(self, names: Iterable[str]) -> dict[str, str]:
        """Return the units that the catalogue states, by column name.

        Parameters
        ----------
        names
            The columns to look up. Those without a unit are omitted.
        """
        return {name: unit for name in names if (unit := self.catalogue.get_unit(name))}

    @functools.cached_property
    def _source_id_dtype(self) -> np.dtype[np.generic]:
        return find_common_dtype(self.catalogue, SOURCE_ID_COLUMN)

    def _check_ids(self, name: str) -> np.dtype[np.generic]:
        """Validate the id column `name` against the ensemble's ids, and return a dtype that holds every id."""
        slices = make_row_slices(len(self))
        ancil = self.ensemble.ancil if self.ensemble else None
        # A native ensemble has `id` if its galaxies had ids. Otherwise its `object_id` holds only row numbers.
        ignore_object_id = self.ensemble and self.ensemble.is_native and name != "object_id"
        ancil_id_columns = [
            column
            for column in (("id",) if ignore_object_id else ("id", "object_id"))
            if ancil and ancil.has_column(column)
        ][:1]
        ancil_chunks = (
            ancil.iter_chunks(ancil_id_columns, slices, ancil_id_columns)
            if ancil and ancil_id_columns
            else ({} for _ in slices)
        )
        extreme_ids = []
        for rows, catalogue_chunk, ancil_chunk in zip(
            slices, self.catalogue.iter_chunks([name], slices, [name]), ancil_chunks, strict=True
        ):
            if np.ma.is_masked(catalogue_chunk[name]):
                raise InputError(
                    f"Column {name!r} of {self.catalogue.label} has empty cells. Fill them, or set id_col."
                )
            check_utf8(catalogue_chunk[name], f"Column {name!r} of {self.catalogue.label}")
            extreme_ids.append(select_extreme_ids(catalogue_chunk[name]).copy())
            if ancil_chunk and ancil:
                check_ids_match(
                    catalogue_chunk[name],
                    ancil_chunk[ancil_id_columns[0]],
                    rows.start,
                    f"{self.catalogue.label} and {ancil.label}",
                )
        return concatenate_ids([to_utf8_bytes(ids) if ids.dtype.kind == "M" else ids for ids in extreme_ids]).dtype


def find_common_dtype(catalogue: Catalogue, name: str) -> np.dtype[np.generic]:
    """Scan an id column, and return a dtype that holds each of its values exactly.

    Parameters
    ----------
    catalogue
        The catalogue to scan.
    name
        The column name.
    """
    extreme_ids = []
    for chunk in catalogue.iter_chunks([name], make_row_slices(len(catalogue)), [name]):
        check_utf8(chunk[name], f"Column {name!r} of {catalogue.label}")
        extreme_ids.append(select_extreme_ids(np.ma.compressed(chunk[name])).copy())
    return concatenate_ids(extreme_ids).dtype


def check_ids_match(ids: Array, other_ids: Array, start_row: int, labels: str) -> None:
    """Raise `InputError` if two id columns differ.

    Parameters
    ----------
    ids, other_ids
        The ids to compare, each as (rows,). Rows in which `ids` is NaN are ignored.
    start_row
        The index of their first row in the tables, for the error message.
    labels
        The names of both tables, for the error message.
    """
    if ids.dtype.kind != other_ids.dtype.kind and {ids.dtype.kind, other_ids.dtype.kind} & {"S", "U"}:
        ids, other_ids = to_utf8_bytes(ids), to_utf8_bytes(other_ids)
    mismatch_indices = np.flatnonzero((ids != other_ids) & (ids == ids))
    if len(mismatch_indices):
        index = mismatch_indices[0]
        raise InputError(
            f"The ids of {labels} differ from row {start_row + index:,}: "
            f"{ids[index].item()!r} and {other_ids[index].item()!r}. "
            "Give the same galaxies in the same order, or check id_col."
        )
