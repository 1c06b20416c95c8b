"""The `run` command: train or load the models, apply them to a survey and commit the outputs."""

import contextlib
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from rail.afterburner.cli import pipeline
from rail.afterburner.cli.ceci_files import run_ceci, write_yaml
from rail.afterburner.cli.job import Job
from rail.afterburner.cli.job_inputs import JobInputs
from rail.afterburner.cli.matched_training_set import MATCH_OUTCOMES_FILE
from rail.afterburner.cli.one_file_run import REPORT_FILE, OneFileRun, get_result_file_names
from rail.afterburner.cli.options import CHAIN_APPLY_STAGES, JobOptions
from rail.afterburner.cli.training import NEIGHBOUR_MODEL_FILES, TRAINING_MARKER_FILE, JobTraining
from rail.afterburner.clustering.options import ClusteringOptions
from rail.afterburner.errors import InputError
from rail.afterburner.execution.executor import Executor
from rail.afterburner.execution.output_directory import (
    ManifestEntry,
    OutputDirectory,
    PendingCommit,
)
from rail.afterburner.execution.output_plan import (
    PENDING_COMMIT_FILE,
)
from rail.afterburner.execution.partitions.dask_executor import open_dask_executor
from rail.afterburner.execution.run import SurveyRun
from rail.afterburner.execution.survey_files import ValidatedSurveyFiles
from rail.afterburner.io.galaxy_reader import open_inputs
from rail.afterburner.io.models import compute_model_digest, load_model
from rail.afterburner.io.outputs import write_text_file
from rail.afterburner.io.paths import CatalogueFiles, parse_path, resolve_path
from rail.afterburner.io.positions import check_position_columns
from rail.afterburner.io.sampling import draw_survey_sample
from rail.afterburner.io.settings import RunOptions, Settings
from rail.afterburner.networks.worker import preload_worker
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.report.report_data import describe_chain
from rail.afterburner.stages.pipeline_steps import substitute_distilled_model
from rail.afterburner.utils.progress import enable_stage_logging, log
from rail.afterburner.workflow.clustering_nz import CLUSTERING_FILE_NAMES, ClusteringReference
from rail.afterburner.workflow.distillation import DistillOptions, distill_survey_if_large
from rail.afterburner.workflow.domain_check import DomainCheckResult
from rail.afterburner.workflow.flat_table import OutputFormatOptions
from rail.afterburner.workflow.loading import MODEL_FILE_NAME, load, resolve_model
from rail.afterburner.workflow.model_adaptation import adapt_to_sample, draw_model_adaptation_sample
from rail.afterburner.workflow.model_settings import get_adaptation_options
from rail.afterburner.workflow.models import CHAIN_MODEL_CLASSES, Afterburner
from rail.afterburner.workflow.nz_result import NZ_FILE_NAMES
from rail.afterburner.workflow.selection_search import check_search_settings, create_selection_search, find_best_options
from rail.afterburner.workflow.task import PredictionTask, open_field_spectra

PIPELINE_FILE, CONFIG_FILE = "pipeline.yaml", "config.yaml"


def run_job(job: Job) -> Path:
    """Run a job, and return the path of its report.

    Parameters
    ----------
    job
        The command's arguments.
    """
    workspace, options = OutputDirectory(job.output_directory), RunOptions.from_mapping(job.settings)
    with (
        enable_stage_logging("run", options.progress, options.logging_level),
        workspace.hold_lock(),
        threadpool_limits(1),
    ):
        _JobRunner(job, workspace).execute_job()
    return workspace.path / REPORT_FILE


class _JobRunner:
    """Runs a job in its locked output directory. The constructor validates all options and inputs before training."""

    def __init__(self, job: Job, workspace: OutputDirectory) -> None:
        self.job = job
        self.workspace = workspace
        self.inputs = inputs = JobInputs(job, workspace)
        self.steps = pipeline.build_job_steps(
            not job.model_path,
            job.neighbours,
            bool(self.inputs.survey_files),
            job.has_spectra,
            bool(job.reference_catalogue),
        )
        user_options = job.settings | ({"adapt.augment": True} if job.augment else {})
        self.options = JobOptions(user_options, self.steps, has_redshift_list=bool(job.redshift_list))
        self.output_options = OutputFormatOptions(**self.options.output_options)
        self.site_config = pipeline.read_site_config(job.site_file)
        self.neighbour_model_files = NEIGHBOUR_MODEL_FILES if job.neighbours else {}

        self.training = None
        self.input_file_names: dict[str, str] = {}  # By their tags in the pipeline.
        self.survey_sample: Galaxies | None = None  # Set when pretrained models are adapted to the survey.
        if job.redshift_list:
            inputs.match_redshifts(self.options)
        if job.model_path:
            self.model = resolve_model(load(job.model_path), Afterburner, "--models")
            self.prediction_settings.check_photometry_compatibility(describe_chain(self.model).bands.options)
            bands, id_column = self.model.bands.options, self.model.provenance.id_col
        else:
            self.training = JobTraining(
                self.inputs.paths.get("train"), self.inputs.survey_source, job.neighbours, self.options
            )
            bands, id_column = self.training.bands, None
        read_settings = (
            self.prediction_settings
            if self.inputs.survey_files
            else self.prediction_settings
            | self.options.get_stage_settings("write_table").user_options
            | self.options.output_options
        )
        self.validated_survey = ValidatedSurveyFiles(
            self.inputs.survey_files or CatalogueFiles([self.inputs.paths["apply"]], job.survey_catalogue),
            bands,
            read_settings.to_survey_settings(id_column),
            Executor(),
        )
        if job.neighbours:
            neighbour_settings = self.options.get_stage_settings("neznet_apply")
            check_position_columns(
                open_inputs(self.inputs.survey_source, neighbour_settings.to_survey_settings(id_column)).catalogue,
                neighbour_settings,
            )
            open_field_spectra(
                self.inputs.paths["spectra"], self.inputs.survey_source, bands, neighbour_settings, id_column
            )
        if job.optimize_selection:
            check_search_settings(self.search_settings)
        self.clustering = self._open_reference(id_column)
        self.training_file_names = self.training.output_file_names if self.training else set()
        self.staging_directory = workspace.work_directory / (self.training.cache_key if self.training else "applying")

    @property
    def prediction_settings(self) -> Settings:
        """The options with which the chain is applied to the survey."""
        return self.options.get_stage_settings(*(["survey_apply"] if self.inputs.survey_files else CHAIN_APPLY_STAGES))

    @property
    def distillation_settings(self) -> Settings:
        """The options with which the chain is distilled."""
        return self.prediction_settings | self.options.distill_options

    @property
    def search_settings(self) -> Settings:
        """The options of the search for the best threshold and bin edges."""
        stage_names = [] if self.inputs.survey_files else ["bin", "summarize", "write_report"]
        return self.prediction_settings | self.options.get_stage_settings(*stage_names).user_options

    def _open_reference(self, id_column: str | None) -> ClusteringReference | None:
        """Validate any references against the survey. `SurveyRun` opens them again from its options."""
        files = {tag: str(path) for tag, path in self.inputs.paths.items() if tag in ("reference", "randoms")}
        if not files:
            for name in self.job.settings.keys() & ClusteringOptions.get_field_types().keys() - {"seed"}:
                raise InputError(f"Option {name} has no effect without --reference. Leave it out.")
            return None
        settings = self.validated_survey.settings
        if self.inputs.survey_files:
            self.options.pipeline_config["survey_apply"] |= files
        else:
            settings = self.options.get_stage_settings("cluster") | settings.user_options
        catalogue = open_inputs(self.inputs.survey_source, settings.to_survey_settings(id_column)).catalogue
        return ClusteringReference.from_survey_settings(files["reference"], files.get("randoms"), catalogue, settings)

    def _optimize_selection(self) -> None:
        """Search for the best threshold and bin edges, and record them in the options."""
        settings = self.search_settings
        task = PredictionTask(self.model, self.inputs.survey_source, settings, domain_check=DomainCheckResult())
        sample = draw_survey_sample(task.reader, get_adaptation_options(task.model, settings))
        search = create_selection_search(task.model, sample, len(task), settings)
        self.options.replace_selection(find_best_options(search, settings))

    def _distill_model(self) -> None:
        """Add or remove the model's student, as the option `distill` specifies, and stage the result."""
        model = distill_survey_if_large(self.model, self.inputs.survey_source, self.distillation_settings)
        if model.student is not self.model.student:
            model.save(self.staging_directory / MODEL_FILE_NAME)
        self.model = model

    def execute_job(self) -> None:
        """Write every output to the staging directory, then commit the outputs."""
        staging_directory, workspace = self.staging_directory, self.workspace
        staging_directory.mkdir(parents=True, exist_ok=True)
        self._clean_staging_directory()
        try:
            self._stage_inputs()
            result_file_names = [REPORT_FILE, PIPELINE_FILE, CONFIG_FILE]
            result_file_names += CLUSTERING_FILE_NAMES if self.clustering else ()
            if not self.inputs.survey_files:
                result_file_names += get_result_file_names(self.output_options, self.job.neighbours)
            workspace.check_replaceable(
                [
                    *result_file_names,
                    *NZ_FILE_NAMES.values(),
                    *self.training_file_names,
                    *(path.name for path in staging_directory.iterdir()),
                ]
            )
            if self.training:
                self.training.train_or_reuse_models(staging_directory, workspace)
                self.model = load(staging_directory)
            self._distill_model()
            if self.job.optimize_selection:
                self._optimize_selection()
            self._write_pipeline_files()
            log.info("Applying the model")
            if self.job.process_count > 1:
                self._apply_with_mpi()
            model_digest = compute_model_digest(self.model)
            if self.inputs.survey_files:
                pending_commit = self._apply_to_files()
            else:
                one_file_run = OneFileRun(self.job, self.inputs, self.options, self.model, staging_directory)
                pending_commit = one_file_run.stage_outputs(model_digest, self.survey_sample, self.clustering)
            self._commit_outputs(pending_commit, model_digest)
        except (InputError, OSError) as error:
            if not (staging_directory / TRAINING_MARKER_FILE).exists():
                raise
            raise InputError(
                f"{error} The new models are kept until a run into this output directory succeeds. To reuse "
                f"them, run again with the same --train, or give --models {shlex.quote(str(staging_directory))}"
            ) from error
        finally:
            if not workspace.has_incomplete_commit:
                self._clean_staging_directory()

    def _stage_inputs(self) -> None:
        """Stage the generated inputs and any pretrained models, and set `input_file_names`."""
        generated_inputs = {
            tag: path.name for tag, path in self.inputs.paths.items() if self.workspace.work_directory in path.parents
        }
        generated_paths = {self.inputs.paths[tag] for tag in generated_inputs}
        if self.job.redshift_list:
            generated_paths.add(self.inputs.paths["train"].with_name(MATCH_OUTCOMES_FILE))
        for path in generated_paths:
            shutil.copyfile(path, self.staging_directory / path.name)
        external_inputs = {tag: path for tag, path in self.inputs.paths.items() if tag not in generated_inputs}
        self.input_file_names = (
            pipeline.make_shell_safe_inputs(self.staging_directory, external_inputs, self.inputs.survey_files)
            | generated_inputs
        )
        if self.job.model_path:
            self._adapt_models(self.job.model_path)

    @property
    def _model_file_names(self) -> dict[str, str]:
        """The file name of each model, by its tag in the pipeline."""
        files = dict.fromkeys(CHAIN_MODEL_CLASSES, MODEL_FILE_NAME) | self.neighbour_model_files
        return {f"{name}_model": file for name, file in files.items()} | {"model": MODEL_FILE_NAME}

    def _write_pipeline_files(self) -> None:
        """Stage the ceci pipeline that repeats the job, with the steps of a distilled model if this one is."""
        omitted_tags = ["randoms"] if self.clustering else []
        if self.model.student is not None:
            self.steps = substitute_distilled_model(self.steps)
            omitted_tags += [] if self.inputs.survey_files else ["scores"]
            for step in self.steps:
                if step.name in ("distill", "chain_apply"):
                    self.options.add_stage_config(step, self.distillation_settings)
        inputs = dict.fromkeys(omitted_tags, "None") | self.input_file_names  # "None" is ceci's sentinel value.
        inputs |= self._model_file_names if self.job.model_path else {}
        block_names = {"global", *(step.name for step in self.steps)}
        config = {name: block for name, block in self.options.pipeline_config.items() if name in block_names}
        write_yaml(self.staging_directory / CONFIG_FILE, config)
        write_yaml(
            self.staging_directory / PIPELINE_FILE,
            pipeline.build_pipeline_document(self.steps, inputs, self.job.process_count, self.site_config),
        )

    def _adapt_models(self, model_path: Path) -> None:
        """Stage the pretrained models from `model_path`, adapted to the survey if they store a training sample."""
        settings, survey = self.prediction_settings | self.options.adaptation_options, self.inputs.survey_source
        distill_options = self.distillation_settings.get_options(DistillOptions)
        if self.model.student is None and distill_options.requests_student(sum(self.validated_survey.row_counts)):
            preload_worker()  # Adaptation leaves a core free for the import of TensorFlow.
        if self.model.preprocessor.stored_sample is None:
            log.warning("These models are of format 1, so the survey can be neither checked nor adapted to.")
        else:
            self.survey_sample, label = draw_model_adaptation_sample(self.model, survey, settings)
            self.model = adapt_to_sample(self.model, self.survey_sample, settings, label)
        self.model.save(self.staging_directory / MODEL_FILE_NAME)
        for file in self.neighbour_model_files.values():
            model = load_model(model_path / file)
            model.replace_preprocessor(replace(model.preprocessor, adaptation=self.model.adaptation)).save(
                self.staging_directory / file
            )

    def _apply_with_mpi(self) -> None:
        steps = [step for step in self.steps if step.name.endswith("_apply")]
        input_file_names = self.input_file_names | self._model_file_names
        run_ceci(
            pipeline.build_pipeline_document(steps, input_file_names, self.job.process_count, self.site_config),
            self.staging_directory,
            self.job.process_count,
        )
        (self.staging_directory / "tpz_pz.hdf5").unlink(missing_ok=True)

    def _apply_to_files(self) -> PendingCommit:
        if self.job.process_count > 1:
            return PendingCommit.load(self.staging_directory / PENDING_COMMIT_FILE)
        executor_context = (
            open_dask_executor(self.job.scheduler_address, self.job.worker_count)
            if self.inputs.uses_dask
            else contextlib.nullcontext(Executor())
        )
        with executor_context as executor:
            staged_outputs = SurveyRun(
                self.model, self.validated_survey, self.prediction_settings, self.workspace, executor
            ).stage_outputs(self.survey_sample)
        assert staged_outputs is not None  # Without MPI, this process is the root.
        pending_commit, report_html = staged_outputs
        write_text_file(self.staging_directory / REPORT_FILE, report_html)
        return pending_commit

    def _commit_outputs(self, pending_commit: PendingCommit, model_digest: str) -> None:
        """Commit the staged files, with the cache keys under which earlier outputs remain valid."""
        pending_commit.cache_keys.append(model_digest)
        pending_commit.survey_path = str(resolve_path(parse_path(self.job.survey_catalogue)))
        entries = dict.fromkeys([MODEL_FILE_NAME, *self.neighbour_model_files.values()], ManifestEntry(model_digest))
        entries |= dict.fromkeys(
            self.training_file_names, ManifestEntry(model_digest, {"training": self.staging_directory.name})
        )
        self.workspace.add_staged_files(pending_commit, self.staging_directory, entries)
        self.workspace.commit_outputs(pending_commit, self.job.prune)

    def _clean_staging_directory(self) -> None:
        """Delete the contents of the staging directory, except the outputs of a completed training."""
        retained_names = (
            {TRAINING_MARKER_FILE, *self.training_file_names}
            if (self.staging_directory / TRAINING_MARKER_FILE).exists()
            else set()
        )
        for path in self.staging_directory.glob("*"):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name not in retained_names:
                path.unlink()
