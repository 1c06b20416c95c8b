"""Parquet catalogues."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from rail.afterburner.io.catalogue import ESTIMATOR_ATTRIBUTE, Catalogue, CatalogueOptions
from rail.afterburner.io.paths import is_url
from rail.afterburner.io.tables import check_range_index, get_arrow_units, get_range_indices, to_numpy
from rail.afterburner.utils.arrays import Columns

PARQUET_BATCH_SIZE = 16_384  # Rows. Amortizes the per-call overhead, and needs only a few megabytes.


class ParquetTable(Catalogue):
    """A Parquet file, read in batches.

    Parameters
    ----------
    path
        A local or remote file.
    options
        Unused. All readers have the same signature.
    """

    def __init__(self, path: Path, options: CatalogueOptions) -> None:
        from pyarrow import parquet

        self.file = parquet.ParquetFile(path.open("rb") if is_url(path) else path, buffer_size=2**18, pre_buffer=False)
        schema = self.file.schema_arrow
        self.units = get_arrow_units(schema)
        self.pandas_range_indices = get_range_indices(schema)
        super().__init__(str(path), [*schema.names, *self.pandas_range_indices], self.file.metadata.num_rows)
        if estimator_name := (self.file.metadata.metadata or {}).get(ESTIMATOR_ATTRIBUTE.encode()):
            self.meta = {ESTIMATOR_ATTRIBUTE: estimator_name.decode(errors="replace")}

    def _get_stored_unit(self, name: str) -> str:
        return self.units.get(name, "")

    def _iter_stored_chunks(self, names: Sequence[str], slices: Iterable[slice]) -> Iterator[Columns]:
        import pyarrow

        stored_names = [name for name in names if name not in self.pandas_range_indices]
        indices = {name: self.pandas_range_indices[name] for name in names if name in self.pandas_range_indices}
        for name, index in indices.items():
            check_range_index(name, index, len(self), self.label)
        slices = list(slices)
        row_groups, skipped_row_counts = self._select_row_groups(slices)
        batches = self.file.iter_batches(
            PARQUET_BATCH_SIZE, row_groups=row_groups, columns=stored_names, use_threads=False
        )
        buffer, buffer_start = self.file.schema_arrow.empty_table().select(stored_names), 0
        for rows, skipped_rows in zip(slices, skipped_row_counts, strict=True):
            while stored_names and rows.stop > rows.start and buffer_start + len(buffer) < rows.stop - skipped_rows:
                consumed_rows = min(len(buffer), rows.start - skipped_rows - buffer_start)
                buffer = pyarrow.Table.from_batches(
                    [*buffer.slice(consumed_rows).to_batches(), next(batches).select(stored_names)]
                )
                buffer_start += consumed_rows
            chunk = buffer.slice(min(rows.start - skipped_rows - buffer_start, len(buffer)), rows.stop - rows.start)
            index_columns = {
                name: index.start + index.step * np.arange(rows.start, rows.stop) for name, index in indices.items()
            }
            yield {name: to_numpy(chunk[name]) for name in stored_names} | index_columns

    def _select_row_groups(self, slices: Sequence[slice]) -> tuple[list[int], list[int]]:
        """Return the row groups that overlap `slices`, and for each slice the row count of earlier skipped groups."""
        group_sizes = np.array(
            [self.file.metadata.row_group(index).num_rows for index in range(self.file.num_row_groups)], int
        )
        group_ends, is_selected = np.cumsum(group_sizes), np.zeros(len(group_sizes), bool)
        first_groups = np.searchsorted(group_ends, [rows.start for rows in slices], "right")
        for first_group, rows in zip(first_groups, slices, strict=True):
            is_selected[first_group : np.searchsorted(group_ends, rows.stop) + 1] = True
        return np.flatnonzero(is_selected).tolist(), np.append(0, np.cumsum(group_sizes * ~is_selected))[
            first_groups
        ].tolist()
