"""The application of a job's models to a survey of one file."""

from pathlib import Path

from rail.afterburner.cli.job import Job
from rail.afterburner.cli.job_inputs import JobInputs
from rail.afterburner.cli.options import CHAIN_APPLY_STAGES, JobOptions
from rail.afterburner.cli.training import NEIGHBOUR_MODEL_FILES
from rail.afterburner.execution.output_directory import FLAT_TABLE_DIRECTORY, PendingCommit
from rail.afterburner.execution.output_plan import compute_pdf_cache_key, compute_product_cache_keys
from rail.afterburner.io.models import load_model
from rail.afterburner.io.outputs import write_text_file
from rail.afterburner.nz.estimator import DoublyRobustNzEstimator, NullNzEstimator
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.report.report_data import describe_chain
from rail.afterburner.utils.threads import run_concurrently
from rail.afterburner.workflow.binning_task import BinningTask
from rail.afterburner.workflow.clustering_nz import ClusteringReference
from rail.afterburner.workflow.flat_table import FlatTable, OutputFormatOptions
from rail.afterburner.workflow.model_settings import apply_zero_point_settings
from rail.afterburner.workflow.models import Afterburner
from rail.afterburner.workflow.nz_result import Nz
from rail.afterburner.workflow.nz_summary import NzSummaryTask
from rail.afterburner.workflow.on_demand_pdfs import OnDemandPdfReader, SummaryPredictionTask
from rail.afterburner.workflow.reporting import CatalogueReport
from rail.afterburner.workflow.task import PredictionTask, move_scores_to_file

PZ_FILE, SCORES_FILE, BINS_FILE, REPORT_FILE = "pz.hdf5", "scores.hdf5", "bins.hdf5", "report.html"
NEIGHBOUR_OUTPUT_FILES = {"neznet": "neighbours.hdf5", "sharpener": "sharpened.hdf5"}


def get_result_file_names(options: OutputFormatOptions, with_neighbours: bool) -> list[str]:
    """Return the names of the per-galaxy files that `OneFileRun` writes.

    Parameters
    ----------
    options
        The format of the flat table.
    with_neighbours
        Whether NezNet and the Sharpener run too.
    """
    neighbour_files = NEIGHBOUR_OUTPUT_FILES.values() if with_neighbours else ()
    return [PZ_FILE, SCORES_FILE, BINS_FILE, _get_table_file_name(options), *neighbour_files]


def _get_table_file_name(options: OutputFormatOptions) -> str:
    return f"{FLAT_TABLE_DIRECTORY}.{options.table_format}"


class OneFileRun:
    """Runs the pipeline's steps after training, in this process. Under MPI, ceci has already written the PDFs.

    Parameters
    ----------
    job, inputs, options
        The job's arguments, input files and options.
    model
        The chain, adapted to the survey.
    staging_directory
        The directory that holds any neighbour models, and receives the results.
    """

    def __init__(
        self, job: Job, inputs: JobInputs, options: JobOptions, model: Afterburner, staging_directory: Path
    ) -> None:
        self.job = job
        self.inputs = inputs
        self.options = options
        self.model = model
        self.staging_directory = staging_directory
        self.output_options = OutputFormatOptions(**options.output_options)
        self.prediction_settings = options.get_stage_settings(*CHAIN_APPLY_STAGES)
        self.neighbour_model_files = NEIGHBOUR_MODEL_FILES if job.neighbours else {}

    def stage_outputs(
        self, model_digest: str, survey_sample: Galaxies | None, reference: ClusteringReference | None
    ) -> PendingCommit:
        """Write every result to the staging directory, and return the commit that would publish them.

        Parameters
        ----------
        model_digest
            The model's digest, which is part of the cache keys.
        survey_sample
            The survey's random sample, if adaptation has already drawn it.
        reference
            The references for clustering redshifts, or None.
        """
        survey, get_stage_settings = self.inputs.paths["apply"], self.options.get_stage_settings
        scores, bins, pz = (
            self.staging_directory / SCORES_FILE,
            self.staging_directory / BINS_FILE,
            self._predict_one_file(),
        )
        BinningTask(pz, scores, get_stage_settings("bin")).write(bins)
        table = FlatTable(
            survey, pz, scores, bins, get_stage_settings("write_table").to_survey_settings(self.model.provenance.id_col)
        )
        summary = NzSummaryTask(self.model, survey, pz, bins, get_stage_settings("summarize"))
        training_report_data = describe_chain(apply_zero_point_settings(self.model, self.prediction_settings))
        report = CatalogueReport(training_report_data, survey, pz, scores, bins, get_stage_settings("write_report"))
        reusable_sample = (
            None
            if "seed" in {**get_stage_settings("summarize").user_options, **self.prediction_settings.user_options}
            else survey_sample
        )
        table_path = self.staging_directory / _get_table_file_name(self.output_options)

        def estimate_nz() -> tuple[DoublyRobustNzEstimator | NullNzEstimator, Nz]:
            estimator = summary.build_nz_estimator(reusable_sample)
            return estimator, summary.estimate_nz(estimator)

        _, (estimator, nz) = run_concurrently(
            lambda: table.write(table_path, self.output_options.table_format), estimate_nz
        )
        nz.write(self.staging_directory)
        clustering = None
        if reference is not None:
            clustering = reference.estimate_nz([reference.count_pairs(table_path)], nz)
            clustering.write(self.staging_directory)
        write_text_file(self.staging_directory / REPORT_FILE, report.render_html(estimator, nz, clustering))
        if self.output_options.without_pdfs:
            (self.staging_directory / PZ_FILE).unlink(missing_ok=True)
        user_options = {
            **self.prediction_settings.user_options,
            **get_stage_settings("write_table").user_options,
            **self.options.output_options,
        }
        return PendingCommit(
            cache_keys=[
                *compute_product_cache_keys(
                    compute_pdf_cache_key(model_digest, user_options), report.rule, user_options
                ).values()
            ]
        )

    def _predict_one_file(self) -> Path | OnDemandPdfReader:
        """Stage the scores and any neighbour outputs, and return the PDF file or an on-demand reader.

        MPI runs and the Sharpener always need the PDFs in a file.
        """
        survey, pz, scores = (
            self.inputs.paths["apply"],
            self.staging_directory / PZ_FILE,
            self.staging_directory / SCORES_FILE,
        )
        if self.job.process_count > 1:
            if self.model.student is not None:
                move_scores_to_file(pz, scores)
            return pz
        if self.output_options.without_pdfs and not self.neighbour_model_files:
            summary_task = SummaryPredictionTask(self.model, survey, self.prediction_settings)
            summary_task.write_scores(scores)
            return OnDemandPdfReader(summary_task, scores)
        PredictionTask(self.model, survey, self.prediction_settings).write_pdfs_and_scores(pz, scores)
        for name, file in self.neighbour_model_files.items():
            model, settings = (
                load_model(self.staging_directory / file),
                self.options.get_stage_settings(f"{name}_apply"),
            )
            task = PredictionTask(
                model, survey, settings, pz if model.requires_pdfs else None, self.inputs.paths["spectra"]
            )
            task.write(self.staging_directory / NEIGHBOUR_OUTPUT_FILES[name])
        return pz
