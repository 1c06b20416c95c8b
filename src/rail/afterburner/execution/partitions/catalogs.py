"""Prediction on LSDB catalogues, with lazy LSDB catalogues as results."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.cosmology.options import SearchOptions
from rail.afterburner.errors import InputError
from rail.afterburner.estimators.nnc.model import DEFAULT_CONFIDENCE_THRESHOLD
from rail.afterburner.execution.partitions.dask_executor import share_with_workers
from rail.afterburner.execution.partitions.processor import ROW_ORDER_COLUMN, PartitionCut, PartitionProcessor
from rail.afterburner.io.galaxy_reader import open_inputs, validate_survey_columns
from rail.afterburner.io.hats import import_optional_module
from rail.afterburner.io.sampling import compute_sample_size, draw_sampling_seed, select_bottom_k, to_galaxies
from rail.afterburner.io.settings import RunOptions, Settings
from rail.afterburner.io.tables import get_arrow_units
from rail.afterburner.nz.options import NzOptions
from rail.afterburner.nz.sufficient_statistics import NzStacker, NzSufficientStatistics
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.report.report_data import describe_chain
from rail.afterburner.selection.accuracy import AccuracyOptions
from rail.afterburner.selection.bins import BinAssignmentRule, BinOptions
from rail.afterburner.selection.cuts import ConfidenceCut
from rail.afterburner.training.sample_variance import FieldOptions
from rail.afterburner.utils.arrays import Columns, take_rows
from rail.afterburner.utils.options import Options
from rail.afterburner.workflow.distillation import DistillOptions, apply_distill_option, count_distillation_rows
from rail.afterburner.workflow.domain_check import (
    DOMAIN_CHECK_ROW_COUNT,
    DomainCheckResult,
    SurveySamples,
    check_sample_domain,
)
from rail.afterburner.workflow.flat_table import TableOptions, resolve_carried_columns
from rail.afterburner.workflow.loading import resolve_model
from rail.afterburner.workflow.model_adaptation import adapt_to_sample
from rail.afterburner.workflow.model_settings import (
    enter_run_context,
    get_adaptation_options,
    get_cut_options,
    get_prediction_option_groups,
)
from rail.afterburner.workflow.models import Afterburner
from rail.afterburner.workflow.nz_result import Nz
from rail.afterburner.workflow.selection_search import check_search_settings, create_selection_search, find_best_options
from rail.afterburner.workflow.summary import Selection, fit_bin_rule, summarize_survey

LSDB_PREDICTION_OPTION_GROUPS: tuple[type[Options], ...] = (
    *get_prediction_option_groups(Afterburner),
    AccuracyOptions,
    BinOptions,
    TableOptions,
)
WHOLE_CATALOGUE_OPTIONS = (
    "keep_fraction",
    "max_outlier_rate",
    "max_sigma",
    "n_bins",
    "binning",
    "bin_zmin",
    "bin_zmax",
)
SAMPLE_MERGE_FAN_IN = 8  # Limits memory: each partition contributes up to 200,000 candidate rows.
UNBOUNDED_ROW_COUNT = 2**62


@dataclass(frozen=True)
class CatalogSummary:
    """The catalogue-wide results of `summarize_catalog`.

    Attributes
    ----------
    model
        The model, adapted to the catalogue, and distilled for a large one.
    meta
        The confidence `threshold`, and the expected accuracy of the selection.
    bin_edges, nz
        The edges of the tomographic bins, and their n(z).
    catalog
        The lazy flat table, computed with this model, selection and bins.
    """

    model: Afterburner
    meta: dict[str, float]
    bin_edges: np.ndarray
    nz: Nz
    catalog: Any


def predict_catalog(model: Any, catalog: Any, **options: Any) -> Any:
    """Return the flat table of an LSDB catalogue as a lazy catalogue with the same partitions. No rows are read yet.

    The result is not bound to a Dask client. In each computation, a worker receives the model once.

    Parameters
    ----------
    model
        An `Afterburner`, or the path of its file. It is not adapted, so it must already match the catalogue. The domain
        check runs on each partition.
    catalog
        An `lsdb.Catalog`.
    **options
        The options of `predict`, and `table_prefix` and `carry_columns`. Set the cut with `min_confidence`, and any
        bins with `bin_edges`. The other selection and binning options depend on the whole catalogue, and require
        `summarize_catalog`.
    """
    settings = Settings.from_keywords(options, LSDB_PREDICTION_OPTION_GROUPS)
    for name in settings.user_options.keys() & set(WHOLE_CATALOGUE_OPTIONS):
        raise InputError(f"Option {name} depends on the whole catalogue. Give it to summarize_catalog.")
    (catalog, processor), bin_options = _prepare_catalog(model, catalog, settings), settings.get_options(BinOptions)
    threshold = get_cut_options(processor.model, settings).min_confidence
    has_bins = bin_options.bin_edges is not None or "bin_col" in settings.user_options
    rule = fit_bin_rule([], bin_options, {}) if has_bins else None
    cut = ConfidenceCut(DEFAULT_CONFIDENCE_THRESHOLD if threshold is None else threshold)
    return _build_lazy_table(catalog, processor, PartitionCut(cut), rule)


def summarize_catalog(model: Any, catalog: Any, *, optimize_selection: bool = False, **options: Any) -> CatalogSummary:
    """Adapt a model to a whole LSDB catalogue, and compute the catalogue's threshold, bins and n(z).

    This reads the catalogue three times and applies the model once, on the current Dask client or else in threads. The
    workers keep about 33 bytes for each galaxy in memory until it returns.

    Parameters
    ----------
    model
        An `Afterburner`, or the path of its file.
    catalog
        An `lsdb.Catalog`.
    optimize_selection
        Whether to choose the threshold and the bin edges as `Prediction.optimize_selection` does.
    **options
        The options of `adapt`, `predict`, `nz` and `optimize_selection`, and `distill`, `table_prefix` and
        `carry_columns`.
    """
    settings = Settings.from_keywords(
        options,
        (
            *LSDB_PREDICTION_OPTION_GROUPS,
            AdaptationOptions,
            NzOptions,
            FieldOptions,
            SearchOptions,
            DistillOptions,
            RunOptions,
        ),
    )
    catalog, processor = _prepare_catalog(model, catalog, settings)
    for option_group in (BinOptions, NzOptions, DistillOptions):  # Validate them before any work.
        settings.get_options(option_group)
    if optimize_selection:
        check_search_settings(settings)
    frames = catalog.to_delayed()
    with enter_run_context("summarize", settings):
        large_sample, row_count = _draw_catalog_sample(frames, processor, count_distillation_rows(settings))
        sample = large_sample[: compute_sample_size(row_count, True)]
        model = adapt_to_sample(processor.model, sample, settings, "the catalogue")
        domain_check = check_sample_domain(
            model, SurveySamples(sample[:DOMAIN_CHECK_ROW_COUNT], lambda _: sample), settings, "the catalogue"
        )
        model = apply_distill_option(model, row_count, lambda size: large_sample[:size], settings)
        if optimize_selection:
            settings |= find_best_options(create_selection_search(model, sample, row_count, settings), settings)
        processor = PartitionProcessor(model, processor.settings, processor.column_units, domain_check)
        partitions = _ScoredPartitions(frames, processor, row_count)
        summary = summarize_survey(model, partitions, sample, domain_check, settings)
        table = _build_lazy_table(catalog, processor, partitions.resolve_ties(summary.selection.cut), summary.rule)
    return CatalogSummary(model, summary.selection.metadata, summary.rule.edges, summary.nz, table)


class _ScoredPartitions:
    """The `ScoredSurvey` of a catalogue's partitions, whose scores stay in the workers' memory.

    Its row order is that of the HATS spatial index.
    """

    def __init__(self, frames: Sequence[Any], processor: PartitionProcessor, row_count: int) -> None:
        import dask

        self._frames = frames
        self._row_count = row_count
        self._call_delayed = _make_delayed_caller(share_with_workers(processor))
        provisional_rule = fit_bin_rule([], processor.settings.get_options(BinOptions), {})
        self._scores = dask.persist(
            *(self._call_delayed(PartitionProcessor.predict_scores, frame, rule=provisional_rule) for frame in frames)
        )

    def scan_scores(self) -> Iterator[Columns]:
        for delayed_scores in self._scores:
            scores = delayed_scores.compute()
            yield take_rows(scores, np.argsort(scores[ROW_ORDER_COLUMN], kind="stable"))

    def resolve_ties(self, cut: ConfidenceCut) -> PartitionCut:
        """Return the cut that selects the same rows as `cut`, but can be applied to each partition on its own."""
        if cut.tie_weight == np.inf:
            return PartitionCut(cut)
        last_indices = (
            int(scores[ROW_ORDER_COLUMN][scores["selected"] & cut.find_ties(scores)].max(initial=-1))
            for scores in cut.mark_chunks(self.scan_scores())
        )
        return PartitionCut(cut, max(last_indices))

    def compute_nz_statistics(
        self, selection: Selection, rule: BinAssignmentRule, stacker: NzStacker
    ) -> Sequence[NzSufficientStatistics]:
        import dask

        arguments = {"cut": self.resolve_ties(selection.cut), "rule": rule, "stacker": stacker}
        return dask.compute(
            *(
                self._call_delayed(PartitionProcessor.compute_nz_statistics, *pair, **arguments, n_rows=self._row_count)
                for pair in zip(self._frames, self._scores, strict=True)
            )
        )


def _prepare_catalog(model: Any, catalog: Any, settings: Settings) -> tuple[Any, PartitionProcessor]:
    """Validate the columns of `catalog`. Return it with all required columns loaded, and its partition processor."""
    lsdb, model = (
        import_optional_module("lsdb", "An LSDB catalogue"),
        resolve_model(model, Afterburner, "An LSDB catalogue"),
    )
    if not isinstance(catalog, lsdb.Catalog):
        raise InputError(f"Give an lsdb.Catalog, as lsdb.open_catalog returns, and not a {type(catalog).__name__}.")
    describe_chain(model)  # Raises an error if the model has no NNC.
    catalog_info, stored_schema = catalog.hc_structure.catalog_info, catalog.hc_structure.original_schema
    settings = settings | {"ra_col": catalog_info.ra_column, "dec_col": catalog_info.dec_column}
    processor = PartitionProcessor(model, settings, {} if stored_schema is None else get_arrow_units(stored_schema))
    if stored_schema is not None:  # An unloaded E(B−V) or flag column would otherwise be ignored.
        empty_table = {name: np.empty(0) for name in (*stored_schema.names, *catalog.columns)}
        reader = processor.create_reader(empty_table)
        survey_settings = settings.to_survey_settings(model.provenance.id_col)
        required_columns = [
            *reader.required_columns,
            reader.inputs.id_column,
            *resolve_carried_columns(reader.inputs, survey_settings),
        ]
        validate_survey_columns(reader.inputs.catalogue, survey_settings)
        stored_names = dict.fromkeys(map(reader.inputs.catalogue.resolve_column_name, filter(None, required_columns)))
        if unloaded_columns := [
            name for name in stored_names if name not in (*catalog.columns, catalog.meta.index.name)
        ]:
            from rail.afterburner.execution.partitions.lsdb_graph import reopen_with_columns

            catalog = reopen_with_columns(catalog, unloaded_columns)
            if catalog is None:
                raise InputError(
                    f"The catalogue has the columns {unloaded_columns}, but they are not loaded. "
                    f"Give lsdb.open_catalog columns={list(stored_names)}."
                )
    processor.create_prediction_task(catalog.meta)
    _get_retained_columns(catalog, processor)
    return catalog, processor


def _get_retained_columns(catalog: Any, processor: PartitionProcessor) -> list[str]:
    """Return the id column and the carried columns, which the flat table copies from `catalog`."""
    survey_settings = processor.settings.to_survey_settings(processor.model.provenance.id_col)
    inputs = open_inputs(processor.wrap_partition(catalog.meta), survey_settings)
    names = [inputs.catalogue.resolve_column_name(inputs.id_column)] if inputs.id_column else []
    return [name for name in (*names, *resolve_carried_columns(inputs, survey_settings)) if name in catalog.columns]


def _make_delayed_caller(shared_processor: Any) -> Callable[..., Any]:
    """Return a function that creates delayed calls of a `PartitionProcessor` method on `shared_processor`.

    Keyword arguments are bound with `functools.partial`, because Dask would traverse any dataclass among them.
    """
    import dask

    delayed_processor = dask.delayed(shared_processor, traverse=False)
    return lambda method, *inputs, **common_arguments: dask.delayed(functools.partial(method, **common_arguments))(
        delayed_processor, *inputs
    )


def _draw_catalog_sample(frames: Sequence[Any], processor: PartitionProcessor, min_size: int) -> tuple[Galaxies, int]:
    """Draw a bottom-k sample whose leading rows serve adaptation, and return it with the catalogue's row count."""
    import dask

    sampling_seed, max_sample_size = (
        draw_sampling_seed(get_adaptation_options(processor.model, processor.settings)),
        max(compute_sample_size(UNBOUNDED_ROW_COUNT, True), min_size),
    )
    call_delayed = _make_delayed_caller(share_with_workers(processor))
    candidates = [
        call_delayed(
            PartitionProcessor.draw_sample_candidates, frame, sampling_seed=sampling_seed, sample_size=max_sample_size
        )
        for frame in frames
    ]
    if not candidates:
        raise InputError("The catalogue has no partitions.")
    while len(candidates) > 1:
        groups = (
            candidates[start : start + SAMPLE_MERGE_FAN_IN] for start in range(0, len(candidates), SAMPLE_MERGE_FAN_IN)
        )
        candidates = [dask.delayed(_merge_sample_candidates)(group, max_sample_size) for group in groups]
    table, row_count = candidates[0].compute()
    return to_galaxies(select_bottom_k([table], max_sample_size)), row_count


def _merge_sample_candidates(candidates: Sequence[tuple[Columns, int]], sample_size: int) -> tuple[Columns, int]:
    return select_bottom_k([table for table, _ in candidates], sample_size), sum(
        row_count for _, row_count in candidates
    )


def _build_partition_table(frame: Any, processor: PartitionProcessor, check_domain: bool, *arguments: Any) -> Any:
    return (
        processor if check_domain else replace(processor, domain_check=processor.domain_check or DomainCheckResult())
    ).build_flat_table(frame, *arguments)


def _build_lazy_table(
    catalog: Any, processor: PartitionProcessor, cut: PartitionCut, rule: BinAssignmentRule | None
) -> Any:
    """Build the lazy flat table of `catalog`.

    A margin catalogue gets the same columns, so that the result can be joined and written. It is not a representative
    sample, so its domain check is skipped.
    """
    from rail.afterburner.execution.partitions.lsdb_graph import attach_shared_value

    arguments = (_get_retained_columns(catalog, processor), cut, rule)
    meta = processor.build_flat_table(catalog.meta, *arguments)

    def map_table(dataset: Any, check_domain: bool) -> Any:
        dataset, shared_processor = attach_shared_value(dataset, processor)
        return dataset.map_partitions(_build_partition_table, shared_processor, check_domain, *arguments, meta=meta)

    result = map_table(catalog, check_domain=True)
    if catalog.margin is not None:
        result.margin = map_table(catalog.margin, check_domain=False)
    return result
