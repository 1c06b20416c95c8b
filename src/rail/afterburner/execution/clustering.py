"""Clustering redshifts of a survey in memory, in files or in the partitions of a HATS catalogue."""

from typing import Any

from rail.afterburner.clustering.options import ClusteringOptions
from rail.afterburner.clustering.pair_counts import PairCounts
from rail.afterburner.execution.executor import Executor
from rail.afterburner.execution.file_discovery import find_survey_files
from rail.afterburner.execution.partitions.dask_executor import (
    DaskExecutor,
    find_dask_client,
    share_with_workers,
)
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.hats import HatsFiles
from rail.afterburner.io.paths import is_file_name
from rail.afterburner.io.positions import PositionOptions
from rail.afterburner.io.settings import RunOptions, Settings, SurveyColumnOptions
from rail.afterburner.nz.result import NzEstimate
from rail.afterburner.utils.options import Options
from rail.afterburner.utils.threads import limit_threads
from rail.afterburner.workflow.clustering_nz import ClusteringNz, ClusteringReference, check_estimator_is_independent
from rail.afterburner.workflow.flat_table import TableOptions
from rail.afterburner.workflow.model_settings import enter_run_context
from rail.afterburner.workflow.nz_result import Nz
from rail.afterburner.workflow.result import Prediction

CLUSTERING_OPTION_GROUPS: tuple[type[Options], ...] = (
    ClusteringOptions,
    TableOptions,
    SurveyColumnOptions,
    PositionOptions,
)


def estimate_clustering_nz(
    table: Any, reference: Any, randoms: Any = None, nz: Any = None, **options: Any
) -> ClusteringNz:
    """Estimate each bin's n(z) from its clustering with spectroscopic references, and test and constrain an n(z).

    Files and partitions are streamed, and are distributed over the workers of any current Dask client.

    Parameters
    ----------
    table
        The survey's flat table, with positions and `tomo_bin_index`: a `Prediction`, a table, an `lsdb.Catalog`, or
        the path of a file, a directory or a HATS catalogue.
    reference
        A table or file of the references' positions and redshifts.
    randoms
        A table or file of random positions in the references' footprint, with or without redshifts. If None, the
        references' own positions are used, with shuffled redshifts.
    nz
        The photometric n(z) of the bins: an `Nz`, or anything that `Nz.read` accepts. If None, there is no test.
    **options
        The options of `ClusteringNzSummarizer`, such as `reference_redshift_col`, `max_separation` or `bin_col`.
    """
    settings = Settings.from_keywords(options, (*CLUSTERING_OPTION_GROUPS, CatalogueOptions, RunOptions))
    with enter_run_context("clustering", settings):
        nz = read_photometric_nz(nz)
        if hasattr(table, "hc_structure"):
            return _estimate_from_lsdb(table, reference, randoms, nz, settings)
        sources, settings = find_table_parts(table.to_pandas() if isinstance(table, Prediction) else table, settings)
        clustering = ClusteringReference(reference, randoms, settings)
        client = find_dask_client() if len(sources) > 1 else None
        executor = Executor() if client is None else DaskExecutor(client)
        return clustering.estimate_nz(executor.map(ClusteringReference.count_pairs, clustering, sources), nz)


def read_photometric_nz(source: Any) -> NzEstimate | None:
    """Return the n(z) to test, or raise `InputError` if it is from the Sharpener's PDFs.

    Parameters
    ----------
    source
        An `Nz`, anything that `Nz.read` accepts, or None.
    """
    nz = source if source is None or isinstance(source, NzEstimate) else Nz.read(source)
    check_estimator_is_independent(None if nz is None else nz.estimator_name, "the n(z)")
    return nz


def find_table_parts(table: Any, settings: Settings) -> tuple[list[Any], Settings]:
    """Return the files of a flat table, or the table itself, and the settings with which they are read.

    Parameters
    ----------
    table
        A table, or the path of a file, a directory or a HATS catalogue, or a glob pattern.
    settings
        The user's options.
    """
    files = find_survey_files(str(table), None, "file_format" in settings.user_options) if is_file_name(table) else None
    if isinstance(files, HatsFiles):
        settings = settings | dict(zip(("ra_col", "dec_col"), files.position_columns, strict=True))
    return list(files.paths) if files else [table], settings


def _estimate_from_lsdb(
    catalog: Any, reference: Any, randoms: Any, nz: NzEstimate | None, settings: Settings
) -> ClusteringNz:
    import dask

    info = catalog.hc_structure.catalog_info
    settings = settings | {"ra_col": info.ra_column, "dec_col": info.dec_column}
    clustering = ClusteringReference(reference, randoms, settings)
    clustering.open_table(catalog.meta)
    shared = dask.delayed(share_with_workers(clustering), traverse=False)
    parts = dask.compute(*(dask.delayed(_count_partition_pairs)(shared, frame) for frame in catalog.to_delayed()))
    return clustering.estimate_nz(list(parts), nz)


def _count_partition_pairs(clustering: ClusteringReference, frame: Any) -> PairCounts:
    with limit_threads(1):  # Dask already runs one partition for each core.
        return clustering.count_pairs(frame)
