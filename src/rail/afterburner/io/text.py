"""Text catalogues: CSV, ECSV and whitespace-delimited. Each file is read into memory in full."""

import csv as python_csv
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io.catalogue import Catalogue, CatalogueOptions
from rail.afterburner.io.paths import get_format_suffix, read_decompressed
from rail.afterburner.io.tables import ColumnTable, wrap_table

TEXT_FORMAT_HINT = "Each row needs one cell for each name. Check separator, or give the names as column_names."
ECSV_SIGNATURE = "# %ECSV"
LEADING_COMMENTS_PATTERN = re.compile(r"(?:[ \t]*(?:#[^\n]*)?\n)*")
NUMBERED_NAME_PATTERN = re.compile(r"\s*#\s*(\d+)\s+(\S+)")
CELL_PATTERN = re.compile(r'(?:"[^"]*")+|\S+')
MASKED_CELL = "--"  # astropy's representation of a masked value.
HEADER_DETECTION_ROWS = 50  # The number of rows that astropy parses to detect the header.


def read_csv(path: Path, options: CatalogueOptions) -> Catalogue:
    """Read a delimiter-separated file, which may begin with comment lines.

    Parameters
    ----------
    path
        The file, optionally compressed. A file with an ECSV signature is read as ECSV.
    options
        Gives `separator`, `column_names` and the candidate id columns.
    """
    text = _read_text(path)
    if text.startswith(ECSV_SIGNATURE):
        return read_ecsv(path, options)
    separator = options.separator or ("\t" if get_format_suffix(path) == ".tsv" else ",")
    body_start = LEADING_COMMENTS_PATTERN.match(text).end()  # type: ignore[union-attr]
    comments, body = text[:body_start].strip().splitlines(), text[body_start:]
    names = options.column_names
    if names is None:
        first_line, _, remaining_lines = body.partition("\n")
        last_comment = comments[-1].lstrip("# \t") if comments else ""
        cells, comment_cells = (
            next(python_csv.reader([line], delimiter=separator)) for line in (first_line, last_comment)
        )
        # NumPy writes the header as a comment, in which case the first uncommented line is a row of numbers.
        if not any(cells) or (len(comment_cells) == len(cells) and any(map(_is_number, cells))):
            names = tuple(comment_cells)
        else:
            names, body = tuple(cells), remaining_lines
    catalogue = _parse_rows(body, [name.strip() for name in names], separator, options, str(path))
    catalogue.missing_column_hint = "The names must be on the first line that does not begin with #."
    if len(names) == 1:
        catalogue.missing_column_hint = (
            "It was read as a single column: for a text file, check separator and file_format."
        )
    return catalogue


def read_ecsv(path: Path, options: CatalogueOptions) -> Catalogue:
    """Read astropy's ECSV format, which states each column's type and unit.

    Parameters
    ----------
    path
        The file, optionally compressed.
    options
        Unused. All readers have the same signature.
    """
    from astropy.io import ascii

    return wrap_table(ascii.read(_read_text(path).splitlines(), format="ecsv", guess=False), "", str(path))


def read_whitespace_delimited(path: Path, options: CatalogueOptions) -> Catalogue:
    """Read a file whose cells are separated by spaces or tabs.

    astropy detects the header, which may be a comment or SExtractor's numbered lines.

    Parameters
    ----------
    path
        The file, optionally compressed. A file with an ECSV signature is read as ECSV.
    options
        Gives `column_names` and the candidate id columns.
    """
    text = _read_text(path)
    if text.startswith(ECSV_SIGNATURE):
        return read_ecsv(path, options)
    lines = [line for line in text.expandtabs(1).splitlines() if line.strip()]
    comments = list(takewhile(_is_comment, lines))
    rows = [line for line in lines if not _is_comment(line)]
    names, units = list(options.column_names or ()), {}
    if not names:
        sample_table = _detect_header([*comments, *rows[:HEADER_DETECTION_ROWS]], path)
        names = _restore_truncated_names(sample_table.colnames, comments)
        units = {name: str(column.unit or "") for name, column in zip(names, sample_table.itercols(), strict=True)}
        rows = rows[min(len(rows), HEADER_DETECTION_ROWS) - len(sample_table) :]
    body = "\n".join(" ".join(CELL_PATTERN.findall(row) if '"' in row else row.split()) for row in rows)
    catalogue = _parse_rows(body, names, " ", options, str(path))
    catalogue.units = units
    return catalogue


def _read_text(path: Path) -> str:
    content = read_decompressed(path)
    if not content.strip():
        raise InputError(f"{path} is empty.")
    try:
        return content.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        raise InputError(
            f"The encoding of {path} is not UTF-8: see its byte {error.start:,}. Save it again as UTF-8."
        ) from error


def _is_comment(line: str) -> bool:
    return line.lstrip().startswith("#")


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True


def _detect_header(lines: list[str], path: Path) -> Any:
    """Parse the first `lines` of `path` with astropy, and raise `InputError` if they have no header."""
    from astropy.io import ascii

    try:
        sample_table = ascii.read([*lines, ""], delimiter=" ")
    except ascii.InconsistentTableError as error:
        raise InputError(f"The rows of {path} have different numbers of cells. {TEXT_FORMAT_HINT}") from error
    if sample_table.colnames[0] == "col1":
        raise InputError(
            f"{path} has no header with one name for each of its {len(sample_table.colnames)} columns. "
            f"{TEXT_FORMAT_HINT}"
        )
    return sample_table


def _restore_truncated_names(names: Sequence[str], comments: Sequence[str]) -> list[str]:
    """Restore the column `names` of a SExtractor header from its numbered `comments`.

    astropy truncates a name at its first special character, so that g+ becomes g, and a later g becomes g_1.
    """
    names_by_number = {int(match[1]): match[2] for match in map(NUMBERED_NAME_PATTERN.match, comments) if match}
    if not names_by_number.get(1, "").startswith(names[0]):
        return list(names)
    return [names_by_number.get(number, name) for number, name in enumerate(names, start=1)]


def _parse_rows(body: str, names: list[str], separator: str, options: CatalogueOptions, label: str) -> ColumnTable:
    """Parse the rows in `body`. Blank lines are skipped, as are rows of empty cells if there is an id column."""
    import pyarrow
    from pyarrow import csv

    contents = pyarrow.py_buffer(f"{body}\n".encode())
    keys = [str(index) for index in range(len(names))]  # The names may repeat.

    def parse_columns(included_keys: list[str], text_keys: list[str]) -> Any:
        return csv.read_csv(
            contents,
            csv.ReadOptions(column_names=keys, use_threads=False),
            csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if row.text.strip() and not _is_comment(row.text) else "skip",
            ),
            csv.ConvertOptions(
                column_types=dict.fromkeys(text_keys, pyarrow.string()),
                include_columns=included_keys,
                null_values=[*csv.ConvertOptions().null_values, MASKED_CELL],
            ),
        )

    id_names = {name.lower() for name in options.candidate_id_columns}
    id_keys = [key for key, name in zip(keys, names, strict=True) if name.lower() in {*id_names, "source_id"}]
    table = parse_columns(keys, id_keys)
    parsed = {key: _parse_ids(table[key]) if key in id_keys else _trim_cells(table[key]) for key in keys}
    if ambiguous_keys := [key for key in keys if _may_be_altered(table[key])]:
        text_table = parse_columns(ambiguous_keys, ambiguous_keys)
        parsed |= {key: _restore_altered_cells(table[key], text_table[key]) for key in ambiguous_keys}
    columns = list(parsed.values())
    if id_names & {name.lower() for name in names}:  # Spreadsheets write a blank row as separators alone.
        is_nonempty_row = np.logical_or.reduce([np.asarray(column.is_valid()) for column in columns])
        columns = [column.filter(is_nonempty_row) for column in columns]
    return ColumnTable(label, zip(names, columns, strict=True))


def _trim_cells(column: Any) -> Any:
    """Trim whitespace from the cells of a string `column`, and convert empty cells to null."""
    from pyarrow import compute, types

    if not types.is_string(column.type):
        return column
    trimmed = compute.utf8_trim_whitespace(column)
    return compute.if_else(compute.equal(trimmed, ""), None, trimmed)


def _may_be_altered(column: Any) -> bool:
    """Test whether Arrow's type inference may have changed a value: 007, a 20-digit integer, or a date."""
    from pyarrow import compute, types

    if types.is_floating(column.type):
        return bool(compute.any(compute.greater_equal(compute.abs(column), 2.0**63)).as_py())
    return bool(types.is_integer(column.type) or types.is_temporal(column.type))


def _restore_altered_cells(inferred: Any, text: Any) -> Any:
    """Return the `inferred` column if it has the values of its `text`, or else exact integers or text."""
    from pyarrow import compute, types

    text = compute.if_else(inferred.is_valid(), _trim_cells(text), None)
    if types.is_floating(inferred.type) and not compute.all(compute.match_substring_regex(text, r"^-?\d+$")).as_py():
        return inferred
    return _parse_ids(text)


def _parse_ids(column: Any) -> Any:
    """Convert `column` to integers if they round-trip exactly. Otherwise return text, preserving 007 and 9813.10."""
    import pyarrow

    text = _trim_cells(column)
    for dtype in ("int64", "uint64"):
        try:
            integers = text.cast(dtype)
        except pyarrow.ArrowInvalid:
            continue
        if integers.cast("string").equals(text):
            return integers
    return text
