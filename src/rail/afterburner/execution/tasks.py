"""The per-file tasks of a multi-file survey, which run on any rank or worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rail.afterburner.execution.output_plan import SurveyFilePlan
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.settings import Settings
from rail.afterburner.nz.sufficient_statistics import NzStacker, NzSufficientStatistics
from rail.afterburner.selection.bins import BinAssignmentRule
from rail.afterburner.utils.progress import log, suppress_progress
from rail.afterburner.utils.threads import run_concurrently
from rail.afterburner.workflow.binned_sample import BinnedSample
from rail.afterburner.workflow.binning_task import BinningTask
from rail.afterburner.workflow.domain_check import DomainCheckResult
from rail.afterburner.workflow.flat_table import FlatTable, OutputFormatOptions
from rail.afterburner.workflow.models import Afterburner
from rail.afterburner.workflow.on_demand_pdfs import OnDemandPdfReader, SummaryPredictionTask
from rail.afterburner.workflow.task import PredictionTask


@dataclass(frozen=True)
class SurveyFileProcessor:
    """The state that all per-file tasks share. It is sent to each worker once. An interrupted task can be rerun.

    Attributes
    ----------
    settings
        The options for reading the survey and writing its results.
    domain_check
        The result of the domain check on the whole survey.
    staging_directory
        The directory for the outputs that depend on the whole survey.
    total_row_count
        The row count summed over all files.
    index_columns
        Additional survey columns to copy to the flat table.
    """

    model: Afterburner
    settings: Settings
    domain_check: DomainCheckResult
    staging_directory: Path
    total_row_count: int
    index_columns: tuple[str, ...] = ()

    def get_staged_path(self, product: str, file_plan: SurveyFilePlan) -> Path:
        """Return the path of one file's staged scores or bins.

        Parameters
        ----------
        product
            "scores" or "bins".
        file_plan
            The survey file.
        """
        return self.staging_directory / product / file_plan.output_name

    def predict_file(self, file_plan: SurveyFilePlan) -> None:
        """Write one file's scores and, if requested, its PDFs. No selection is applied yet.

        Parameters
        ----------
        file_plan
            The survey file and its output paths.
        """
        with suppress_progress():
            if file_plan.pz_path is None:
                self._create_prediction_task(file_plan, SummaryPredictionTask).write_scores(
                    file_plan.scores_path, select=False
                )
            else:
                self._create_prediction_task(file_plan, PredictionTask).write_pdfs_and_scores(
                    file_plan.pz_path, file_plan.scores_path, select=False
                )
        log.info("Finished %s", file_plan.output_name)

    def finalize_file(
        self, file_plan: SurveyFilePlan, rule: BinAssignmentRule, stacker: NzStacker
    ) -> NzSufficientStatistics:
        """Stage one file's bins and flat table, and return its sufficient statistics for n(z).

        Parameters
        ----------
        file_plan
            The survey file, whose scores must already be staged.
        rule
            The survey-wide bin assignment rule.
        stacker
            Computes the sufficient statistics.
        """
        scores_path, bins_path, pdf_source = (
            self.get_staged_path("scores", file_plan),
            self.get_staged_path("bins", file_plan),
            self.get_pdf_source(file_plan),
        )
        settings = self.get_file_settings(file_plan) | {"sample_weight_col": None}  # Stored with the bins.
        with suppress_progress():
            BinningTask(pdf_source, scores_path, Settings(rule.option_values)).write(bins_path)
        table = FlatTable(file_plan.input_path, pdf_source, scores_path, bins_path, settings, self.index_columns)
        sample = BinnedSample(
            file_plan.input_path, pdf_source, bins_path, self.model.bands.options, settings, self.total_row_count
        )
        _, nz_statistics = run_concurrently(
            lambda: table.write(
                self.staging_directory / file_plan.table_name, settings.get_options(OutputFormatOptions).table_format
            ),
            lambda: sample.compute_statistics(stacker),
        )
        return nz_statistics

    def get_pdf_source(self, file_plan: SurveyFilePlan) -> Path | OnDemandPdfReader:
        """Return the path of one file's PDFs or, if they are not stored, a reader that recomputes them.

        Parameters
        ----------
        file_plan
            The survey file, whose scores must already be staged.
        """
        return file_plan.pz_path or OnDemandPdfReader(
            self._create_prediction_task(file_plan, SummaryPredictionTask), self.get_staged_path("scores", file_plan)
        )

    def get_file_settings(self, file_plan: SurveyFilePlan) -> Settings:
        """Return the settings for reading one file, with `first_id` offset to the file's id range.

        Parameters
        ----------
        file_plan
            The survey file.
        """
        first_id = self.settings.get_options(CatalogueOptions).first_id + file_plan.source_metadata["first_row"]
        return self.settings | {"first_id": first_id, "for_survey": {}}

    def _create_prediction_task(self, file_plan: SurveyFilePlan, task_class: type[PredictionTask]) -> Any:
        return task_class(
            self.model, file_plan.input_path, self.get_file_settings(file_plan), domain_check=self.domain_check
        )
