"""The reading of a table of tomographic bins: ours, a RAIL classifier's, TXPipe's, or a column of the survey."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io.catalogue import CatalogueOptions, to_floats
from rail.afterburner.io.formats import open_catalogue
from rail.afterburner.io.inputs import AlignedInputs
from rail.afterburner.selection.bins import BinAssignmentRule, make_survey_bin_edges, to_bin_indices
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN
from rail.afterburner.utils.arrays import Columns, make_row_slices

BIN_INDEX_COLUMNS = ("tomo_bin_index", "bin", "source_bin")  # RAIL's name, and TXPipe's present and earlier names.
TXPIPE_BIN_GROUP = "tomography"


class BinTable:
    """A table that gives the bin of each row of a survey.

    Parameters
    ----------
    source
        The table or its file. If None, `bin_col` is a column of the survey.
    survey
        The survey, which must have the same rows.
    bin_col
        The option of that name. If the table lacks that column, its first of the `BIN_INDEX_COLUMNS` is used.

    Attributes
    ----------
    catalogue
        The table.
    rule
        The rule that `TomographicBinner` recorded, or else one with NaN edges.
    is_native
        Whether `TomographicBinner` wrote the table.
    """

    def __init__(self, source: Any, survey: AlignedInputs, bin_col: str | None) -> None:
        if source is None and bin_col is None:
            raise InputError("Give the input 'bins', or name the survey's own bin index with bin_col.")
        options = CatalogueOptions(hdf5_groupname=TXPIPE_BIN_GROUP)
        self.catalogue = table = survey.catalogue if source is None else open_catalogue(source, options, "bins")
        if len(table) != len(survey):
            raise InputError(
                f"{table.label} has {len(table):,} rows, but {survey.catalogue.label} has {len(survey):,}. Give the "
                "bins of this catalogue."
            )
        self.is_native = source is not None and "bin_edges" in table.meta
        names = [*filter(None, [None if self.is_native else bin_col]), *(() if source is None else BIN_INDEX_COLUMNS)]
        self._index_column = next(filter(table.has_column, names), names[0])
        table.require_column(self._index_column, "bin_col")
        if self.is_native:
            self.rule = BinAssignmentRule.from_metadata(table.meta)
        else:
            chunks = self.iter_chunks(make_row_slices(len(table)))
            self.rule = BinAssignmentRule(make_survey_bin_edges(chunk["tomo_bin_index"] for chunk in chunks))

    @property
    def has_ids(self) -> bool:
        """Whether the table has ids to check. RAIL's classifiers write row numbers under the name of an id column."""
        name = self.catalogue.find_id_column(CatalogueOptions())
        first_ids = self.catalogue.read([name], 100, [name])[name] if name else np.empty(0)
        return self.is_native or not np.array_equal(first_ids, np.arange(len(first_ids)))

    def iter_chunks(self, slices: Sequence[slice]) -> Iterator[Columns]:
        """Yield `tomo_bin_index`, `flags` and any stored `sample_weight` for each row range.

        Parameters
        ----------
        slices
            Row ranges in ascending order.
        """
        table, label = self.catalogue, f"Column {self._index_column!r} of {self.catalogue.label}"
        names = list(filter(table.has_column, ("flags", SAMPLE_WEIGHT_COLUMN) if self.is_native else ()))
        for chunk in table.iter_chunks([self._index_column, *names], slices):
            bin_indices = to_bin_indices(to_floats(chunk.pop(self._index_column)), label)
            yield {"tomo_bin_index": bin_indices, "flags": np.zeros(len(bin_indices), np.int32)} | chunk
