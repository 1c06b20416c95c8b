"""Chunked reading of a score table, and writing of its `selected` column."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rail.afterburner.selection.bins import SURVEY_COLUMNS
from rail.afterburner.selection.cuts import ConfidenceCut
from rail.afterburner.utils.arrays import Columns, make_row_slices

SCANNED_SCORE_COLUMNS = ("confidence", "flags", "cell", "zphot", *SURVEY_COLUMNS)
"""The columns from which the threshold and the bin edges are computed."""


def scan_scores(table: Mapping[str, Any], names: Iterable[str] = SCANNED_SCORE_COLUMNS) -> Iterator[Columns]:
    """Yield consecutive chunks of a score table.

    Parameters
    ----------
    table
        Arrays or HDF5 datasets by column name, including `flags`.
    names
        The columns to read, if `table` has them.
    """
    for rows in make_row_slices(len(table["flags"])):
        yield {name: table[name][rows] for name in names if name in table}


def fill_selected_column(table: Mapping[str, Any], cut: ConfidenceCut) -> ConfidenceCut:
    """Fill the `selected` column in place, and return the cut for the table that follows this one in the survey.

    Parameters
    ----------
    table
        Arrays or HDF5 datasets by column name, including `confidence`, `flags` and `selected`.
    cut
        The cut to apply.
    """
    for rows, scores in zip(make_row_slices(len(table["flags"])), scan_scores(table), strict=True):
        table["selected"][rows] = cut.select_rows(scores)
        cut = cut.skip_rows(scores)
    return cut
