"""Output names, cache keys and completion status for the files of a multi-file survey."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rail.afterburner import __version__
from rail.afterburner.errors import InputError
from rail.afterburner.execution.output_directory import (
    FLAT_TABLE_DIRECTORY,
    PRODUCT_DIRECTORIES,
    OutputDirectory,
    get_size_and_mtime,
)
from rail.afterburner.io.hats import HatsFiles
from rail.afterburner.io.paths import CatalogueFiles, is_url, resolve_path, strip_compression_suffix
from rail.afterburner.selection.bins import BinAssignmentRule
from rail.afterburner.utils.options import Options
from rail.afterburner.workflow.flat_table import OutputFormatOptions, TableOptions
from rail.afterburner.workflow.model_settings import PDF_OUTPUT_OPTION_GROUPS, SURVEY_INPUT_OPTION_GROUPS

PENDING_COMMIT_FILE = ".survey.json"
"""The file in the command's staging directory to which `SurveyApplier` writes its `PendingCommit`."""


def hash_values(*values: Any) -> str:
    """Return the first 20 hexadecimal digits of the SHA-256 digest of `values`.

    Parameters
    ----------
    *values
        The values, which are serialized as JSON. Unsupported types are converted with `str`.
    """
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:20]


def filter_options_by_group(groups: Sequence[type[Options]], user_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are fields of any of the `groups`.

    Parameters
    ----------
    groups
        The option classes.
    user_options
        The options that the user set, by name.
    """
    return {
        name: value for name, value in user_options.items() if any(name in group.get_field_types() for group in groups)
    }


def compute_pdf_cache_key(model_digest: str, user_options: Mapping[str, Any]) -> str:
    """Compute the cache key of the PDFs and confidences, which is common to all files of a survey.

    Parameters
    ----------
    model_digest
        The digest of the models.
    user_options
        The options that the user set. Only those that affect the input or the PDFs are hashed.
    """
    keeps_pdfs = not OutputFormatOptions.from_mapping(user_options).without_pdfs
    return hash_values(
        __version__,
        model_digest,
        filter_options_by_group((*SURVEY_INPUT_OPTION_GROUPS, *PDF_OUTPUT_OPTION_GROUPS), user_options),
        keeps_pdfs,
    )


def compute_product_cache_keys(
    pdf_cache_key: str, rule: BinAssignmentRule, user_options: Mapping[str, Any]
) -> dict[str, str]:
    """Compute the cache key of each of the `PRODUCT_DIRECTORIES` and of `FLAT_TABLE_DIRECTORY`.

    Parameters
    ----------
    pdf_cache_key
        The result of `compute_pdf_cache_key`.
    rule
        The confidence threshold and the bin options.
    user_options
        The options that the user set. Only those that affect the flat tables are hashed.
    """
    scores_cache_key = hash_values(pdf_cache_key, float(rule.threshold or 0))
    bins_cache_key = hash_values(scores_cache_key, rule.option_values)
    return {
        "pz": pdf_cache_key,
        "scores": scores_cache_key,
        "bins": bins_cache_key,
        FLAT_TABLE_DIRECTORY: hash_values(
            bins_cache_key, filter_options_by_group((TableOptions, OutputFormatOptions), user_options)
        ),
    }


def assign_output_names(files: Sequence[Path], output_directory: OutputDirectory) -> tuple[list[str], Path]:
    """Assign an output name to each survey file.

    A name is the file's path relative to the input root, with the suffix `.hdf5`. A file keeps the name that it had in
    previous runs.

    Parameters
    ----------
    files
        The survey's input files.
    output_directory
        The output directory, whose manifest has the names and input root of previous runs.

    Returns
    -------
    names
        One output name for each of the `files`.
    input_root
        The directory to which the names are relative.
    """
    for path, count in Counter(resolve_path(file) for file in files).items():
        if count > 1:
            raise InputError(f"{path} is in the survey {count} times, which would duplicate its rows. List it once.")
    paths = [
        Path("/", urlsplit(str(file)).path) if is_url(file) else Path(os.path.normpath(file.absolute()))
        for file in files
    ]
    common_directory = Path(os.path.commonpath([path.parent for path in paths]))
    input_root = (
        Path(output_directory.input_root)
        if output_directory.input_root and any(path.is_relative_to(output_directory.input_root) for path in paths)
        else common_directory
    )
    existing_names = {
        entry.source["path"]: name.partition("/")[2]
        for name, entry in output_directory.entries.items()
        if "path" in entry.source and name.partition("/")[0] in PRODUCT_DIRECTORIES
    }

    def get_output_name(file: Path, path: Path) -> str:
        relative_path = strip_compression_suffix(
            path.relative_to(input_root if path.is_relative_to(input_root) else common_directory)
        )
        return existing_names.get(str(resolve_path(file)), relative_path.with_suffix(".hdf5").as_posix())

    names = list(map(get_output_name, files, paths))
    for output_name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"Two input files would both have the output {output_name}. Rename one, or leave it out.")
    return names, input_root


def check_outputs_replaceable(names: Sequence[str], output_directory: OutputDirectory) -> None:
    """Raise `InputError` if an output would overwrite a file that is modified or is not in the manifest.

    Parameters
    ----------
    names
        The output names, which are checked in each of the `PRODUCT_DIRECTORIES`.
    output_directory
        The output directory.
    """
    output_directory.check_replaceable(f"{product}/{name}" for name in names for product in PRODUCT_DIRECTORIES)


@dataclass(frozen=True)
class SurveyFilePlan:
    """The input and output paths of one survey file.

    Attributes
    ----------
    output_name
        The path of its outputs, relative to each of the `PRODUCT_DIRECTORIES`.
    source_metadata
        All dependencies of its PDFs and confidences, as stored in `ManifestEntry.source`.
    pz_path, scores_path
        The existing or planned files of PDFs and scores. `pz_path` is None if PDFs are not stored. Existing scores may
        have a different threshold.
    table_name
        The path of its flat table, relative to the output directory.
    """

    input_path: Path
    output_name: str
    source_metadata: dict[str, Any]
    pz_path: Path | None
    scores_path: Path
    table_name: str

    @property
    def is_complete(self) -> bool:
        """Whether the scores and any PDFs exist. Both are written atomically, so an existing file is complete."""
        return (self.pz_path is None or self.pz_path.exists()) and self.scores_path.exists()


def plan_survey_files(
    files: CatalogueFiles,
    names: Sequence[str],
    row_counts: Sequence[int],
    has_generated_ids: bool,
    pdf_cache_key: str,
    format_options: OutputFormatOptions,
    output_directory: OutputDirectory,
) -> list[SurveyFilePlan]:
    """Plan the outputs of each survey file, reusing the PDFs and scores that a previous run completed.

    Parameters
    ----------
    files
        The survey's input files.
    names, row_counts
        The output name and the row count of each file.
    has_generated_ids
        Whether row numbers serve as ids, because there is no id column. Each file then gets a disjoint id range, which
        it keeps in later runs.
    pdf_cache_key
        The result of `compute_pdf_cache_key`.
    format_options
        Whether PDFs are stored, and the format of the flat tables.
    output_directory
        The output directory.
    """
    sources = {
        entry.source["path"]: entry.source for entry in output_directory.entries.values() if "path" in entry.source
    }
    next_first_row = max((source["first_row"] + source["rows"] for source in sources.values()), default=0)
    file_plans = []
    for name, file, row_count in zip(names, files.paths, row_counts, strict=True):
        path = resolve_path(file)
        previous_source = sources.get(str(path), {})
        if not has_generated_ids:
            row_range = {"first_row": 0, "rows": 0}
        elif previous_source.get("rows") == row_count:
            row_range = {"first_row": previous_source["first_row"], "rows": row_count}
        else:
            row_range, next_first_row = {"first_row": next_first_row, "rows": row_count}, next_first_row + row_count
        source = {"path": str(path), "stamp": get_size_and_mtime(path), "recipe": pdf_cache_key} | row_range
        outputs = {
            product: f"{product}/{name}"
            for product in (("scores",) if format_options.without_pdfs else ("scores", "pz"))
        }
        if all(
            output_directory.is_unmodified_output(output) and output_directory.entries[output].source == source
            for output in outputs.values()
        ):
            product_paths = {product: output_directory.path / output for product, output in outputs.items()}
        else:
            product_paths = {
                product: output_directory.work_directory / "finished" / f"{hash_values(source)}.{product}.hdf5"
                for product in outputs
            }
        table_path = (
            Path(FLAT_TABLE_DIRECTORY, file.relative_to(files.directory).as_posix())
            if isinstance(files, HatsFiles)
            else Path(name).with_suffix(f".{format_options.table_format}")
        )
        file_plans.append(
            SurveyFilePlan(
                file,
                name,
                source,
                product_paths.get("pz"),
                product_paths["scores"],
                f"{FLAT_TABLE_DIRECTORY}/{table_path.as_posix()}",
            )
        )
    return file_plans
