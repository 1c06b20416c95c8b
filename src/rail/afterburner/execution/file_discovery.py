"""Discovery of the input files of a survey."""

import glob
import logging
import os
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from rail.afterburner.errors import InputError, format_name_list
from rail.afterburner.execution.output_directory import MANIFEST_FILE
from rail.afterburner.io.formats import infer_file_format, is_file_list, read_file_list
from rail.afterburner.io.hats import find_margin_and_index_files, is_hats_root, open_hats
from rail.afterburner.io.paths import CatalogueFiles, is_url, parse_path

HATS_AUXILIARY_FILES = ("data_thumbnail.parquet", "per_partition_statistics.parquet", "partition_info.csv")

log = logging.getLogger(__name__)


def find_survey_files(name: str, output_directory: Path | None, any_suffix: bool) -> CatalogueFiles | None:
    """List the catalogue files of a multi-file survey.

    Parameters
    ----------
    name
        The path or URL of a HATS catalogue or a `.files` list, or a local directory or glob pattern.
    output_directory
        The output directory, whose files are never inputs, or None.
    any_suffix
        Whether to accept a directory's files regardless of suffix, because the user set `file_format`.

    Returns
    -------
    CatalogueFiles or None
        None if `name` is a single catalogue file, or a local path that does not exist.
    """
    path = parse_path(name)
    name = str(path) if is_url(name) else name
    if is_hats_root(path):
        return open_hats(path)
    if path.is_file():
        return _make_catalogue_files(read_file_list(path)) if is_file_list(path) else None
    if is_url(path):
        raise InputError(f"There is no file or HATS catalogue at {path}. For several remote files, give a .files list.")
    excluded_directories = [] if output_directory is None else [output_directory.resolve()]
    if path.is_dir():
        base_directory, candidates = (
            path,
            sorted(_walk_directory(path, {path.resolve(), *excluded_directories}), key=str),
        )
    elif glob.escape(name) != name:
        base_directory = Path(*takewhile(lambda part: glob.escape(part) == part, path.parts))
        matches = map(Path, sorted(glob.glob(name, recursive=True)))  # noqa: PTH207
        candidates = [match for match in matches if not match.is_dir()]
    else:
        return None
    candidates = [file for file in candidates if not any(map(file.resolve().is_relative_to, excluded_directories))]
    include_metadata = any(map(_is_metadata_name, path.relative_to(base_directory).parts))  # The pattern names them.

    def is_catalogue(file: Path) -> bool:
        parts = file.relative_to(base_directory).parts
        if file.is_dir() or (not include_metadata and any(map(_is_metadata_name, parts))):
            return False
        if not file.exists():
            raise InputError(f"{file} is a broken symbolic link. Fix its target, or remove it.")
        return any_suffix or not path.is_dir() or infer_file_format(file) is not None

    margin_and_index_files = find_margin_and_index_files(candidates)
    files = [file for file in candidates if is_catalogue(file) and file not in margin_and_index_files]
    if skipped_files := sorted(map(str, set(candidates) - set(files))):
        log.warning("Skipped paths that are not catalogue files of this survey: %s", format_name_list(skipped_files))
    if not files:
        exclusion = f", excluding the output directory {output_directory}" if output_directory else ""
        raise InputError(f"There are no catalogue files in {name}{exclusion}.")
    if path.is_dir() and len(file_formats := sorted({infer_file_format(file) or file.suffix for file in files})) > 1:
        raise InputError(
            f"{name} contains files of several formats: {', '.join(file_formats)}. Give a glob pattern for one format."
        )
    return _make_catalogue_files(files)


def _make_catalogue_files(files: list[Path]) -> CatalogueFiles:
    return CatalogueFiles([file.absolute() for file in files], "the survey" if len(files) > 1 else str(files[0]))


def _is_metadata_name(name: str) -> bool:
    """Test whether `name` is a HATS auxiliary file, or has the prefix of a log or temporary file.

    Spark, Delta and Arrow give such files names that begin with an underscore or a dot.
    """
    return name.startswith(("_", ".")) or name in HATS_AUXILIARY_FILES


def _walk_directory(directory: Path, visited_directories: set[Path]) -> Iterator[Path]:
    """Yield the files below `directory` recursively, and the subdirectories that are skipped.

    Unlike glob, this raises an error for an unreadable directory.
    """
    for path in sorted(Path(entry) for entry in os.scandir(directory)):
        if (
            not path.is_dir()
            or _is_metadata_name(path.name)
            or path.resolve() in visited_directories
            or (path / MANIFEST_FILE).exists()
        ):
            yield path
        else:
            visited_directories.add(path.resolve())
            yield from _walk_directory(path, visited_directories)
