"""The input files of the `run` command."""

from pathlib import Path

from rail.afterburner.cli.job import Job
from rail.afterburner.cli.matched_training_set import write_matches
from rail.afterburner.cli.options import JobOptions
from rail.afterburner.errors import InputError
from rail.afterburner.execution.file_discovery import find_survey_files
from rail.afterburner.execution.output_directory import OutputDirectory
from rail.afterburner.execution.output_plan import assign_output_names, check_outputs_replaceable
from rail.afterburner.io.formats import require_input_path, write_file_list
from rail.afterburner.io.hats import HatsFiles, import_optional_module
from rail.afterburner.io.paths import parse_path, resolve_path


class JobInputs:
    """Finds a job's input files, and checks that they suit its arguments and that it would overwrite none of them.

    Parameters
    ----------
    job
        The command's arguments.
    workspace
        The job's output directory.

    Attributes
    ----------
    paths
        The path of each input, by its tag in the pipeline.
    survey_files
        The files of a multi-file survey, or None for a single file.
    survey_source
        `survey_files`, or else the path of the single file.
    uses_dask
        Whether the survey's files are distributed among Dask workers.
    """

    def __init__(self, job: Job, workspace: OutputDirectory) -> None:
        self._job = job
        self._workspace = workspace
        self.survey_files = find_survey_files(job.survey_catalogue, workspace.path, "file_format" in job.settings)
        if self.survey_files and job.neighbours:
            raise InputError("--neighbours works on one field at a time. Give --apply a single file.")
        self.uses_dask = bool(job.worker_count or job.scheduler_address) or (
            isinstance(self.survey_files, HatsFiles) and job.process_count == 1
        )
        if self.uses_dask:
            if not self.survey_files:
                raise InputError(
                    f"Dask parallelizes over the files of a survey, but --apply {job.survey_catalogue} is a single "
                    "file. Use --nprocess."
                )
            import_optional_module("distributed", "Dask")
        self.paths = self._resolve_input_paths()
        self.survey_source = self.survey_files or self.paths["apply"]

    def _resolve_input_paths(self) -> dict[str, Path]:
        """Return the path of each input by its tag, after checking that the run would overwrite none of them."""
        job, workspace = self._job, self._workspace
        uses_file_list = self.survey_files and not isinstance(self.survey_files, HatsFiles)
        training_paths = [resolve_path(require_input_path(parse_path(name))) for name in job.training_catalogues or ()]
        training_catalogue = (
            str(write_file_list(workspace.work_directory / "train", training_paths))
            if len(training_paths) > 1
            else None
        )
        training_catalogue = training_catalogue or next(iter(job.training_catalogues or ()), None)
        names_by_tag = {
            "train": None if job.model_path else training_catalogue,
            "apply": None if uses_file_list else job.survey_catalogue,
        }
        names_by_tag |= {
            "spectra": (job.field_spectra or training_catalogue) if job.neighbours else None,
            "redshifts": job.redshift_list,
            "reference": job.reference_catalogue,
            "randoms": job.random_catalogue,
        }
        inputs = {tag: resolve_path(require_input_path(parse_path(name))) for tag, name in names_by_tag.items() if name}
        previous_outputs, survey_paths = (
            {workspace.path / name for name in workspace.entries},
            self.survey_files.paths if self.survey_files else (),
        )
        for path in (*inputs.values(), *training_paths, *map(resolve_path, survey_paths)):
            if path in previous_outputs:
                raise InputError(f"{path} is an output of the earlier run, which this one replaces. Copy it elsewhere.")
        if survey_paths:
            check_outputs_replaceable(assign_output_names(survey_paths, workspace)[0], workspace)
        return inputs

    def match_redshifts(self, options: JobOptions) -> None:
        """Cross-match the redshift list to the photometry, and replace both in `paths` with the result.

        Parameters
        ----------
        options
            The job's options.
        """
        settings = options.get_stage_settings("adapt") | options.match_options
        settings = settings.to_training_settings() if "train" in self.paths else settings
        photometry, redshifts = self.paths.get("train", self.survey_source), self.paths.pop("redshifts")
        self.paths["train"] = write_matches(photometry, redshifts, settings, self._workspace.work_directory / "matched")
        if self._job.neighbours and not self._job.field_spectra:
            self.paths["spectra"] = self.paths["train"]
