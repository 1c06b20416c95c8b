"""Build the ceci pipeline that is equivalent to a job, for reproducing the job or running it under MPI."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from rail.afterburner.io.formats import is_file_list, read_file_list, write_file_list
from rail.afterburner.io.paths import CatalogueFiles, is_url, require_file, strip_compression_suffix, wrap_read_errors
from rail.afterburner.stages import pipeline_steps
from rail.afterburner.utils.threads import get_thread_count

THREAD_COUNT_PLACEHOLDER = "{threads_per_process}"


def build_job_steps(
    includes_training: bool,
    neighbours: bool,
    has_multiple_files: bool,
    has_spectra: bool = True,
    has_reference: bool = False,
) -> list[pipeline_steps.PipelineStep]:
    """Return the pipeline steps of a job.

    Parameters
    ----------
    includes_training
        Whether to include the steps that train the models.
    neighbours
        Whether to add NezNet and the Sharpener.
    has_multiple_files
        Whether the survey is a set of files. A single `SurveyApplier` then replaces all steps but those of training.
    has_spectra
        Whether the training set is a catalogue of spectra, rather than simulated.
    has_reference
        Whether to add the clustering redshifts.
    """
    steps = pipeline_steps.build_afterburner_pipeline() if has_spectra else pipeline_steps.build_population_pipeline()
    if neighbours:
        steps += pipeline_steps.build_neighbour_steps("adapted", "apply", "spectra", "refiner_train_pz", "pz")
    if has_reference:
        steps.append(pipeline_steps.make_clustering_step())
    if has_multiple_files:
        steps = [
            *filter(pipeline_steps.is_training_step, steps),
            pipeline_steps.make_step("survey_apply", "SurveyApplier", input="apply"),
        ]
    return [step for step in steps if includes_training or not pipeline_steps.is_training_step(step)]


def make_shell_safe_inputs(
    pipeline_directory: Path, inputs: Mapping[str, Path], survey_files: CatalogueFiles | None
) -> dict[str, str]:
    """Return a shell-safe file name for each pipeline input, by tag.

    ceci does not quote paths in its shell commands, so an unsafe path is replaced by a symlink or a file list.

    Parameters
    ----------
    pipeline_directory
        The pipeline's working directory, in which the symlinks and file lists are created.
    inputs
        The path or URL of each input, by tag.
    survey_files
        The survey's files, if any. They are written to a file list unless `inputs` has the tag "apply".
    """
    names = {}
    for tag, path in inputs.items():
        if is_url(path):  # ceci accepts only inputs that exist locally.
            names[tag] = write_file_list(pipeline_directory / f"{tag}_input", [path]).name
            continue
        names[tag] = (
            str(path)
            if shlex.quote(str(path)) == str(path)
            else _create_shell_safe_alias(pipeline_directory, tag, path)
        )
    if survey_files is not None and "apply" not in names:
        names["apply"] = write_file_list(pipeline_directory / "apply", survey_files.paths).name
    return names


def read_site_config(file: Path | None) -> dict[str, Any]:
    """Read the `site` block of a ceci file, which configures how MPI processes are launched.

    Parameters
    ----------
    file
        The YAML file. None gives an empty configuration.
    """
    if file is None:
        return {}
    with wrap_read_errors(str(file), "a site configuration"):
        return dict(yaml.safe_load(require_file(file).read_text())["site"])


def build_pipeline_document(
    steps: Sequence[pipeline_steps.PipelineStep], inputs: dict[str, str], rank_count: int, site: Mapping[str, Any]
) -> dict[str, Any]:
    """Build the contents of a pipeline file that ceci can run from the directory that holds it and config.yaml.

    Parameters
    ----------
    steps
        The pipeline's stages.
    inputs
        The file name of each input, by tag.
    rank_count
        The number of MPI ranks for each stage whose name ends in "_apply".
    site
        Overrides for ceci's `site` block. Its `threads_per_process` sets the threads of each rank (default: the cores
        divided by `rank_count`).
    """
    core_count, site = get_thread_count(), dict(site)
    threads_per_process = site.pop("threads_per_process", max(core_count // rank_count, 1))
    if "mpi_command" in site:
        site["mpi_command"] = site["mpi_command"].replace(THREAD_COUNT_PLACEHOLDER, str(threads_per_process))
    parallel_resources, serial_resources = (
        {"nprocess": rank_count, "threads_per_process": threads_per_process},
        {"threads_per_process": core_count},
    )
    return {
        "inputs": inputs,
        "config": "config.yaml",
        "output_dir": ".",
        "log_dir": "logs",
        "resume": False,
        "modules": "rail.afterburner_stages",
        "launcher": {"name": "mini", "interval": 0.2},
        "site": {"name": "local", "max_threads": max(core_count, rank_count * threads_per_process)} | site,
        "stages": [
            step.to_ceci_entry(**parallel_resources if step.name.endswith("_apply") else serial_resources)
            for step in steps
        ],
    }


def _create_shell_safe_alias(pipeline_directory: Path, tag: str, path: Path) -> str:
    """Create a symlink or file list in `pipeline_directory` that refers to `path`, and return its shell-safe name."""
    if is_file_list(path):  # Its entries are relative to its directory, so a symlink would break them.
        return write_file_list(pipeline_directory / f"{tag}_input", read_file_list(path)).name
    suffixes = path.name.removeprefix(strip_compression_suffix(path).stem)
    link = pipeline_directory / f"{tag}_input{suffixes if suffixes.replace('.', '').isalnum() else ''}"
    link.symlink_to(path)
    return link.name
