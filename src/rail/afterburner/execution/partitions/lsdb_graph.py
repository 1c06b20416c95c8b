"""The two operations on an `lsdb.Catalog` that require LSDB's private API."""

from collections.abc import Sequence
from typing import Any

import lsdb
from dask.task_spec import Task, TaskRef
from dask.tokenize import tokenize
from lsdb.operations.lsdb_ops import FromHealpixMap, MapPartitions


def _identity(value: Any) -> Any:
    return value


class _SharedValueOperation(MapPartitions):
    """An identity operation on partitions that adds one task, `key`, which returns `value`."""

    def __init__(self, base: Any, key: str, value: Any) -> None:
        super().__init__(base, _identity, meta=base.meta)
        self._task = Task(key, _identity, value)

    def build(self, pixels: Any = None) -> Any:
        graph = super().build(pixels)
        graph.graph[self._task.key] = self._task
        return graph


def attach_shared_value(catalog: Any, value: Any) -> tuple[Any, TaskRef]:
    """Add `value` to a catalogue's task graph as one task that all partitions share.

    An argument of `map_partitions` would be serialized with every task, and a future would expire with its client.

    Parameters
    ----------
    catalog
        An `lsdb.Catalog`, or its margin catalogue.
    value
        The object to share.

    Returns
    -------
    tuple
        An equivalent catalogue, and the reference to pass to its `map_partitions` instead of `value`.
    """
    key = f"afterburner-model-{tokenize(value)}"
    operation = _SharedValueOperation(catalog._operation, key, value)
    return catalog._create_updated_dataset(op=operation), TaskRef(key)


def reopen_with_columns(catalog: Any, columns: Sequence[str]) -> Any | None:
    """Reopen a catalogue with additional columns.

    Parameters
    ----------
    catalog
        An `lsdb.Catalog`, as `lsdb.open_catalog` returned it with its default columns.
    columns
        The names of the columns to add.

    Returns
    -------
    lsdb.Catalog or None
        None if `catalog` was opened with explicit columns, or has been searched or transformed.
    """
    loading_config, hats_structure = catalog.loading_config, catalog.hc_structure
    has_default_columns = set(catalog.columns) == set(hats_structure.catalog_info.default_columns or ())
    if loading_config is None or type(catalog._operation) is not FromHealpixMap or not has_default_columns:
        return None
    return lsdb.open_catalog(
        hats_structure.catalog_base_dir,
        columns=[*catalog.columns, *columns],
        margin_cache=loading_config.margin_cache,
        filters=loading_config.filters,
        path_generator=loading_config.path_generator,
        **loading_config.kwargs,
    )
