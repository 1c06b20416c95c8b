"""Opening catalogues by file format, and reading a list of files as one catalogue."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io import text as text_formats
from rail.afterburner.io.catalogue import CATALOGUE_FORMATS, Catalogue, CatalogueOptions
from rail.afterburner.io.fits import FitsTable
from rail.afterburner.io.hats import is_hats_root, open_hats
from rail.afterburner.io.hdf5 import read_hdf5
from rail.afterburner.io.ids import concatenate_ids
from rail.afterburner.io.parquet import ParquetTable
from rail.afterburner.io.paths import (
    CatalogueFiles,
    expand_path,
    get_format_suffix,
    is_file_name,
    is_url,
    parse_path,
    require_file,
    wrap_read_errors,
)
from rail.afterburner.io.tables import wrap_table
from rail.afterburner.utils.arrays import Columns, concatenate_rows

SUFFIXES_BY_FORMAT = {
    "hdf5": (".hdf5", ".h5", ".hdf", ".hf5", ".hd5"),
    "parquet": (".pq", ".parquet", ".parq"),
    "fits": (".fits", ".fit"),
    "csv": (".csv", ".tsv"),
    "ecsv": (".ecsv",),
    "text": (".txt", ".dat", ".cat", ".ascii"),
}
READERS_BY_FORMAT: dict[str, Callable[[Path, CatalogueOptions], Catalogue]] = {
    "hdf5": read_hdf5,
    "parquet": ParquetTable,
    "fits": FitsTable,
    "csv": text_formats.read_csv,
    "ecsv": text_formats.read_ecsv,
    "text": text_formats.read_whitespace_delimited,
}
FILE_LIST_SUFFIX = ".files"
FILE_INDEX_COLUMN = "<file number>"
"""A virtual column of `MultiFileCatalogue`: the index in `paths` of each row's file."""


def infer_file_format(path: Path) -> str | None:
    """Return the format that a file's suffix indicates, or None if the suffix is unknown.

    Parameters
    ----------
    path
        The file. A compression suffix is ignored.
    """
    return next((name for name, suffixes in SUFFIXES_BY_FORMAT.items() if get_format_suffix(path) in suffixes), None)


def is_file_list(path: Path) -> bool:
    """Test whether a file is a list of other files.

    Parameters
    ----------
    path
        The file. Only its suffix is compared, with `FILE_LIST_SUFFIX`.
    """
    return path.suffix.lower() == FILE_LIST_SUFFIX


def open_catalogue(source: Any, options: CatalogueOptions, tag: str = "input") -> Catalogue:
    """Open a catalogue.

    Parameters
    ----------
    source
        A path or URL of a file, `.files` list or HATS catalogue; a `CatalogueFiles`; an in-memory table; a list of
        files and tables; or a `Catalogue`, which is returned unchanged.
    options
        The file format and column names.
    tag
        The name of an in-memory table in messages.
    """
    if isinstance(source, Catalogue):
        return source
    if isinstance(source, CatalogueFiles):
        return MultiFileCatalogue(source, options)
    if isinstance(source, list | tuple) and source:
        parts: list[Any] = [open_catalogue(part, options, f"{tag} #{number}") for number, part in enumerate(source, 1)]
        return MultiFileCatalogue(CatalogueFiles(parts, " and ".join(map(str, parts))), options)
    if not is_file_name(source):
        return wrap_table(source, options.hdf5_groupname, f"the {tag} table")
    if files := find_catalogue_files(source):
        return MultiFileCatalogue(files, options)
    path = require_file(source)
    # An HDF5 suffix overrides `file_format`, because the outputs of earlier stages are always HDF5.
    file_format = "hdf5" if infer_file_format(path) == "hdf5" else options.file_format or infer_file_format(path)
    if file_format is None:
        raise InputError(
            f"Cannot infer the format of {path} from its suffix. Set file_format: {', '.join(CATALOGUE_FORMATS)}."
        )
    with wrap_read_errors(
        str(path), file_format, text_formats.TEXT_FORMAT_HINT if file_format in ("csv", "text") else ""
    ):
        return READERS_BY_FORMAT[file_format](path, options)


def find_catalogue_files(name: str | os.PathLike[str]) -> CatalogueFiles | None:
    """Return the files of a HATS catalogue or of a `.files` list, or None for a single file.

    Parameters
    ----------
    name
        An existing path or URL.
    """
    if is_hats_root(expand_path(name)):
        return open_hats(expand_path(name))
    path = require_file(name)
    return CatalogueFiles(read_file_list(path), str(path)) if is_file_list(path) else None


def require_input_path(name: str | os.PathLike[str]) -> Path:
    """Return the expanded path of an input, or raise `InputError` if it does not exist.

    Parameters
    ----------
    name
        A path or URL of a file or of the root of a HATS catalogue.
    """
    return expand_path(name) if is_hats_root(expand_path(name)) else require_file(name)


def write_file_list(stem: Path, files: Sequence[Path]) -> Path:
    """Write a list of catalogue files for `read_file_list`, and return its path.

    Parameters
    ----------
    stem
        The list's path, without `FILE_LIST_SUFFIX`. Its directory is created if necessary.
    files
        The paths or URLs to list.
    """
    path = stem.with_name(stem.name + FILE_LIST_SUFFIX)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{file}\n" for file in files), "utf-8")
    return path


def read_file_list(path: Path) -> list[Path]:
    """Read the paths in a `.files` list.

    Parameters
    ----------
    path
        The list. Each line is a URL or a path, which is relative to the list's directory unless absolute.
    """
    with wrap_read_errors(str(path), "a list of files"):
        lines = filter(None, map(str.strip, path.read_bytes().decode("utf-8-sig").splitlines()))
        files = [parse_path(line) if is_url(line) else path.parent / line for line in lines]
    if not files:
        raise InputError(f"{path} lists no files.")
    return files


class MultiFileCatalogue(Catalogue):
    """The concatenation of several files. Only the `schema_representatives` stay open.

    Its columns are the union of the files' columns. The rows of a file that lacks a column are masked in it;
    `require_column` rejects such a file.

    Parameters
    ----------
    files
        The files, in row order.
    options
        The file format and column names, which apply to every file.

    Attributes
    ----------
    schema_representatives
        The first file with each distinct schema (column names and units), by file index.
    representative_indices
        (files,) For each file, the index of the representative with the same schema.
    cumulative_row_counts
        (files,) The number of rows up to and including each file.
    """

    def __init__(self, files: CatalogueFiles, options: CatalogueOptions) -> None:
        self.paths, self.options = files.paths, options
        self.first_file = open_catalogue(self.paths[0], options)
        self.schema_representatives = {0: self.first_file}
        self._declared_positions = [files.position_columns] if files.position_columns else []
        self._position_candidates: list[tuple[str, ...]] = []
        row_counts, representative_indices = [], []
        index_by_schema: dict[frozenset[tuple[str, str]], int] = {}
        for file_index in range(len(self.paths)):
            file = self.open_file(file_index)
            check_same_id_column(self.first_file, file, options)
            row_counts.append(len(file))
            representative_indices.append(
                index_by_schema.setdefault(
                    frozenset((name, file._get_stored_unit(name)) for name in file.column_names), file_index
                )
            )
            self.schema_representatives.setdefault(representative_indices[-1], file)
        self.cumulative_row_counts, self.representative_indices = (
            np.cumsum(row_counts),
            np.array(representative_indices),
        )
        names = list(self.first_file.column_names)
        for file in self.schema_representatives.values():
            lowercase_names = {name.lower() for name in names}
            names += [name for name in file.column_names if name.lower() not in lowercase_names]
        super().__init__(files.label, names, int(self.cumulative_row_counts[-1]))
        self.missing_column_hint = self.first_file.missing_column_hint

    def open_file(self, file_index: int) -> Catalogue:
        """Return one file as a catalogue, with its position columns resolved.

        Parameters
        ----------
        file_index
            The file's index in `paths`.
        """
        if file_index in self.schema_representatives:
            return self.schema_representatives[file_index]
        file = open_catalogue(self.paths[file_index], self.options)
        file.resolve_position_columns(self._position_candidates)
        return file

    def resolve_position_columns(self, candidates: Sequence[tuple[str, ...]]) -> None:
        """Resolve the position columns of each file separately.

        All are read under the column names of the first file that has positions.

        Parameters
        ----------
        candidates
            Pairs of (RA, Dec) column names, in order of preference. A pair that the catalogue's metadata declares is
            tried second.
        """
        self._position_candidates = [*candidates[:1], *self._declared_positions, *candidates[1:]]
        representatives = self.schema_representatives.values()
        for file in representatives:
            file.resolve_position_columns(self._position_candidates)
        position_columns = next((file.position_columns for file in representatives if file.position_columns), ())
        self.position_columns = tuple(map(self.resolve_column_name, position_columns))
        self.non_numeric_position_columns = max(file.non_numeric_position_columns for file in representatives)

    def require_column(self, name: str, option_name: str, excluded_suggestions: Sequence[str] = ()) -> None:
        for file in self.schema_representatives.values():
            file.require_column(name, option_name, excluded_suggestions)

    def is_numeric(self, name: str) -> bool:
        return all(
            file.is_numeric(file.resolve_column_name(name))
            for file in self.schema_representatives.values()
            if file.has_column(name)
        )

    def get_unit(self, name: str) -> str:
        stored_name = self.resolve_column_name(name)
        units = {file.get_unit(name) for file in self.schema_representatives.values() if file.has_column(stored_name)}
        if len(units) > 1 and stored_name not in self.position_columns:
            raise InputError(
                f"The files of {self.label} give {name!r} in several units, {sorted(units)}, and one column of the "
                "output can have only one. Convert them to one unit."
            )
        return max(units)

    def _iter_stored_chunks(self, names: Sequence[str], slices: Iterable[slice]) -> Iterator[Columns]:
        raise NotImplementedError("MultiFileCatalogue reads through the `iter_chunks` of each file.")

    def iter_chunks(
        self, names: Sequence[str], slices: Iterable[slice], text_columns: Sequence[str] = ()
    ) -> Iterator[Columns]:
        file_ranges, slices_by_file = [], defaultdict(list)
        for rows in slices:
            last_index = int(np.searchsorted(self.cumulative_row_counts, rows.stop))
            file_ranges.append(
                range(
                    min(int(np.searchsorted(self.cumulative_row_counts, rows.start, "right")), last_index),
                    last_index + 1,
                )
            )
            for file_index in file_ranges[-1]:
                start = self.cumulative_row_counts[file_index - 1] if file_index else 0
                slices_by_file[file_index].append(
                    slice(max(rows.start - start, 0), min(rows.stop, self.cumulative_row_counts[file_index]) - start)
                )
        file_chunks = (
            file_chunk
            for file_index, file_slices in slices_by_file.items()
            for file_chunk in self._iter_file_chunks(file_index, names, file_slices, text_columns)
        )
        for file_range in file_ranges:
            chunks = [next(file_chunks) for _ in file_range]
            ids = {
                name: concatenate_ids([chunk.pop(name) for chunk in chunks])
                for name in set(text_columns) & set(names) - set(self.position_columns)
            }
            yield concatenate_rows(chunks) | ids

    def _iter_file_chunks(
        self, file_index: int, names: Sequence[str], slices: list[slice], text_columns: Sequence[str]
    ) -> Iterator[Columns]:
        """Yield a chunk for each of the row `slices` of one file. Absent columns are masked, or NaN for positions."""
        file = self.open_file(file_index)
        position_aliases = dict(zip_longest(self.position_columns, file.position_columns[: len(self.position_columns)]))
        source_names = {
            name: position_aliases.get(
                self.resolve_column_name(name), name if file.has_column(self.resolve_column_name(name)) else None
            )
            for name in names
            if name != FILE_INDEX_COLUMN
        }
        chunks = file.iter_chunks(list(filter(None, source_names.values())), slices, text_columns)
        for rows, chunk in zip(slices, chunks, strict=True):
            row_count = rows.stop - rows.start
            missing = np.ma.array(np.full(row_count, np.nan), mask=True)
            columns = {
                name: chunk[source_name] if source_name else missing.data if name in self.position_columns else missing
                for name, source_name in source_names.items()
            }
            yield columns | ({FILE_INDEX_COLUMN: np.full(row_count, file_index)} if FILE_INDEX_COLUMN in names else {})


def check_same_id_column(first: Catalogue, other: Catalogue, options: CatalogueOptions) -> None:
    """Raise `InputError` if two files have different id columns, or if only one has an id column.

    Parameters
    ----------
    first, other
        Two files of one survey.
    options
        Gives the candidate names of the id column.
    """
    id_columns = [catalogue.find_id_column(options) for catalogue in (first, other)]
    if id_columns[0] != id_columns[1]:
        descriptions = [f"its ids in {name!r}" if name else "no ids" for name in id_columns]
        raise InputError(
            f"{first.label} has {descriptions[0]}, but {other.label} has {descriptions[1]}. "
            "Set id_col to a column that both have."
        )
