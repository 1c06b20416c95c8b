"""Application of a model to a multi-file survey, with a common threshold, set of bins and n(z)."""

import functools
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rail.afterburner.clustering.pair_counts import PairCounts
from rail.afterburner.execution.executor import Executor
from rail.afterburner.execution.output_directory import (
    FLAT_TABLE_DIRECTORY,
    ManifestEntry,
    OutputDirectory,
    PendingCommit,
)
from rail.afterburner.execution.output_plan import (
    SurveyFilePlan,
    assign_output_names,
    check_outputs_replaceable,
    compute_pdf_cache_key,
    compute_product_cache_keys,
    plan_survey_files,
)
from rail.afterburner.execution.survey_files import ValidatedSurveyFiles
from rail.afterburner.execution.tasks import SurveyFileProcessor
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs
from rail.afterburner.io.hats import HatsFiles
from rail.afterburner.io.hats_output import write_collection
from rail.afterburner.io.hdf5 import open_hdf5
from rail.afterburner.io.models import compute_model_digest
from rail.afterburner.io.outputs import remove_on_failure
from rail.afterburner.io.sampling import draw_survey_sample
from rail.afterburner.io.settings import Settings
from rail.afterburner.nz.sufficient_statistics import NzStacker, NzSufficientStatistics
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.report.report_data import SurveyReportData, count_selected_and_flagged, describe_chain
from rail.afterburner.selection.bins import BinAssignmentRule
from rail.afterburner.selection.marking import fill_selected_column, scan_scores
from rail.afterburner.utils.arrays import Columns
from rail.afterburner.utils.progress import log
from rail.afterburner.workflow.clustering_nz import (
    CLUSTERING_FILE_NAMES,
    ClusteringNz,
    ClusteringReference,
    ReferenceFileOptions,
)
from rail.afterburner.workflow.domain_check import DomainCheckResult, check_survey_domain
from rail.afterburner.workflow.flat_table import OutputFormatOptions
from rail.afterburner.workflow.model_settings import (
    apply_zero_point_settings,
    get_adaptation_options,
)
from rail.afterburner.workflow.models import Afterburner
from rail.afterburner.workflow.nz_result import NZ_FILE_NAMES, Nz
from rail.afterburner.workflow.reporting import render_survey_report
from rail.afterburner.workflow.scored_sample import ScoredSample
from rail.afterburner.workflow.summary import Selection, SurveySummary, summarize_survey

MAX_PLOTTED_FILES = 20


class _ScoredFiles:
    """The `ScoredSurvey` of predicted files. The root rank drives it, and the other ranks call `finalize_files`.

    Attributes
    ----------
    galaxy_counts
        The counts of selected and flagged galaxies, after `compute_nz_statistics`.
    """

    def __init__(self, file_plans: list[SurveyFilePlan], processor: SurveyFileProcessor, executor: Executor) -> None:
        self._file_plans = file_plans
        self._processor = processor
        self._executor = executor
        self.galaxy_counts = Counter[str]()

    def scan_scores(self) -> Iterator[Columns]:
        for file_plan in self._file_plans:
            with open_hdf5(file_plan.scores_path) as table:
                yield from scan_scores(table)

    def compute_nz_statistics(
        self, selection: Selection, rule: BinAssignmentRule, stacker: NzStacker
    ) -> list[NzSufficientStatistics]:
        shutil.rmtree(self._processor.staging_directory, ignore_errors=True)  # A killed run may have left stale files.
        cut = selection.cut
        for file_plan in self._file_plans:
            staged_path = self._processor.get_staged_path("scores", file_plan)
            with (
                remove_on_failure(staged_path),
                open_hdf5(shutil.copyfile(file_plan.scores_path, staged_path), "r+") as table,
            ):
                cut = fill_selected_column(table, cut)
                table.attrs.update(selection.metadata)
                scores = {column: table[column][:] for column in ("flags", "selected")}
            self.galaxy_counts.update(count_selected_and_flagged(scores))
        return self.finalize_files({"rule": rule, "stacker": stacker})

    def finalize_files(self, root_arguments: dict[str, Any] | None = None) -> list[NzSufficientStatistics]:
        """Run `SurveyFileProcessor.finalize_file` on every file, with the root rank's keyword arguments."""
        finalize_file = functools.partial(
            SurveyFileProcessor.finalize_file, **self._executor.broadcast_from_root(root_arguments)
        )
        return self._executor.map(finalize_file, self._processor, self._file_plans)


class SurveyRun:
    """One run of a model on a multi-file survey. Files that a previous run completed are not predicted again.

    Parameters
    ----------
    model
        The trained model.
    survey
        The input files.
    settings
        The options of the run.
    output_directory
        The directory in which outputs are staged, and previous outputs are looked up.
    executor
        Distributes the files among ranks or workers.
    """

    def __init__(
        self,
        model: Afterburner,
        survey: ValidatedSurveyFiles,
        settings: Settings,
        output_directory: OutputDirectory,
        executor: Executor,
    ) -> None:
        settings.check_photometry_compatibility(model.bands.options)
        self._model = model = apply_zero_point_settings(model, settings)
        self._training_report_data = describe_chain(model)
        self._survey = survey
        self._settings = settings
        self._output_directory = output_directory
        self._staging_directory = output_directory.work_directory / "products"
        self._executor = executor
        domain_check = executor.broadcast_from_root(self._check_domain() if executor.is_root else None)
        self._clustering = executor.broadcast_from_root(self._open_reference() if executor.is_root else None)
        self._processor = SurveyFileProcessor(
            model, survey.settings, domain_check, self._staging_directory, sum(survey.row_counts), survey.index_columns
        )

    def stage_outputs(self, survey_sample: Galaxies | None = None) -> tuple[PendingCommit, str] | None:
        """Write every output to the work directory, without committing it.

        Parameters
        ----------
        survey_sample
            The survey's random sample for the n(z) calibration. If None, it is drawn here.

        Returns
        -------
        tuple or None
            The pending commit and the report's HTML on the root rank, and None on the other ranks.
        """
        executor = self._executor
        try:
            file_plans, incomplete_plans, input_root = executor.broadcast_from_root(
                self._plan_files() if executor.is_root else None
            )
            executor.map(SurveyFileProcessor.predict_file, self._processor, incomplete_plans)
            scored_files = _ScoredFiles(file_plans, self._processor, executor)
            if not executor.is_root:
                scored_files.finalize_files()
                self._count_pairs(file_plans)
                return None
            model, settings = self._model, self._settings
            sample = survey_sample or draw_survey_sample(self._survey_reader, get_adaptation_options(model, settings))
            summary = summarize_survey(model, scored_files, sample, self._processor.domain_check, settings)
            clustering = None
            if self._clustering is not None:
                clustering = self._clustering.estimate_nz(self._count_pairs(file_plans), summary.nz)
                clustering.write(self._staging_directory)
            pending_commit = self._build_pending_commit(file_plans, summary.rule, summary.nz, input_root)
            return pending_commit, self._render_report(file_plans, summary, scored_files.galaxy_counts, clustering)
        except Exception:
            # These files are cheap to recompute. The PDFs are in another directory, and are kept for the next run.
            shutil.rmtree(self._staging_directory, ignore_errors=True)
            raise

    def _open_reference(self) -> ClusteringReference | None:
        files, catalogue = self._settings.get_options(ReferenceFileOptions), self._survey_reader.inputs.catalogue
        if files.reference is None:
            return None
        return ClusteringReference.from_survey_settings(
            files.reference, files.randoms, catalogue, self._survey.settings
        )

    def _count_pairs(self, file_plans: list[SurveyFilePlan]) -> list[PairCounts]:
        """Count the pairs of each staged flat table with any references. Every rank must call this."""
        if self._clustering is None:
            return []
        paths = [self._staging_directory / file_plan.table_name for file_plan in file_plans]
        return self._executor.map(ClusteringReference.count_pairs, self._clustering, paths)

    def _check_domain(self) -> DomainCheckResult:
        """Run the domain check on all files as one catalogue, so that each is compared with the others."""
        return check_survey_domain(self._model, self._survey_reader, self._settings)

    @functools.cached_property
    def _survey_reader(self) -> GalaxyReader:
        survey = self._survey
        return GalaxyReader.create_with_optional_positions(
            open_inputs(survey.files, survey.settings), self._model.bands.options, survey.settings
        )

    def _plan_files(self) -> tuple[list[SurveyFilePlan], list[SurveyFilePlan], Path]:
        """Return the plans of all files, the incomplete plans in descending order of file size, and the input root."""
        survey, output_directory, format_options = (
            self._survey,
            self._output_directory,
            self._settings.get_options(OutputFormatOptions),
        )
        names, input_root = assign_output_names(survey.files.paths, output_directory)
        check_outputs_replaceable(names, output_directory)
        domain_check = self._processor.domain_check
        pdf_cache_key = compute_pdf_cache_key(
            compute_model_digest(self._model)
            + "flagged" * domain_check.has_severe_shift
            + "".join(map(str, sorted(domain_check.deviant_file_keys))),
            self._settings.user_options,
        )
        file_plans = plan_survey_files(
            survey.files,
            names,
            survey.row_counts,
            survey.has_generated_ids,
            pdf_cache_key,
            format_options,
            output_directory,
        )
        output_directory.check_replaceable(
            [
                *NZ_FILE_NAMES.values(),
                *(CLUSTERING_FILE_NAMES if self._clustering else ()),
                *(file_plan.table_name for file_plan in file_plans),
            ]
        )
        incomplete_plans = [file_plan for file_plan in file_plans if not file_plan.is_complete]
        log.info("%d of %d files are done already", len(file_plans) - len(incomplete_plans), len(file_plans))
        # Sorting by file size balances the load among the ranks.
        return (
            file_plans,
            sorted(incomplete_plans, key=lambda file_plan: -file_plan.source_metadata["stamp"][0]),
            input_root,
        )

    def _render_report(
        self,
        file_plans: list[SurveyFilePlan],
        summary: SurveySummary,
        galaxy_counts: Counter[str],
        clustering: ClusteringNz | None,
    ) -> str:
        plotted_plans, processor = file_plans[:: -(-len(file_plans) // MAX_PLOTTED_FILES)], self._processor
        label = (
            f"{len(file_plans):,} files. The counts and n(z) are of all, "
            f"and the other plots of {len(plotted_plans)} of them."
        )
        report_data = SurveyReportData(
            label,
            self._training_report_data,
            summary.selection.metadata,
            summary.rule,
            galaxy_counts,
            summary.nz,
            clustering=clustering,
        )
        return render_survey_report(
            report_data,
            [
                ScoredSample(
                    file_plan.input_path,
                    processor.get_pdf_source(file_plan),
                    processor.get_staged_path("scores", file_plan),
                    processor.get_file_settings(file_plan),
                )
                for file_plan in plotted_plans
            ],
            summary.estimator,
            self._settings,
        )

    def _build_pending_commit(
        self, file_plans: list[SurveyFilePlan], rule: BinAssignmentRule, nz: Nz, input_root: Path
    ) -> PendingCommit:
        files, cache_keys = (
            self._survey.files,
            compute_product_cache_keys(file_plans[0].source_metadata["recipe"], rule, self._settings.user_options),
        )
        pending_commit = PendingCommit(cache_keys=list(cache_keys.values()), input_root=str(input_root))
        nz.write(self._staging_directory)
        if isinstance(files, HatsFiles):
            write_collection(files, self._staging_directory / FLAT_TABLE_DIRECTORY)
            # An empty cache key supersedes the partitions of previous runs, which must not remain in a HATS catalogue.
            cache_keys[FLAT_TABLE_DIRECTORY] = ""
        for staged_path in filter(Path.is_file, self._staging_directory.rglob("*")):
            name = staged_path.relative_to(self._staging_directory).as_posix()
            pending_commit.entries[name], pending_commit.staged_paths[name] = (
                ManifestEntry(),
                str(staged_path.relative_to(self._output_directory.path)),
            )
        for file_plan in file_plans:
            names = {product: f"{product}/{file_plan.output_name}" for product in ("scores", "bins")} | {
                FLAT_TABLE_DIRECTORY: file_plan.table_name
            }
            pending_commit.entries |= {
                name: ManifestEntry(cache_keys[product], file_plan.source_metadata) for product, name in names.items()
            }
            if file_plan.pz_path is not None:
                pending_commit.entries[name := f"pz/{file_plan.output_name}"] = ManifestEntry(
                    cache_keys["pz"], file_plan.source_metadata
                )
                if file_plan.pz_path != self._output_directory.path / name:
                    pending_commit.staged_paths[name] = str(file_plan.pz_path.relative_to(self._output_directory.path))
        return pending_commit
