"""An output directory with transactional updates.

A run holds the directory's lock, and stages its outputs in a hidden work directory. It commits them through a journal,
and only when all are complete. A run that fails or is killed therefore leaves the previous outputs intact, and the next
run reuses its completed work. A manifest lists every committed file and its provenance.
"""

import contextlib
import itertools
import json
import logging
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from rail.afterburner.errors import InputError, format_name_list
from rail.afterburner.io.locks import hold_file_lock
from rail.afterburner.io.paths import is_url, wrap_read_errors

MANIFEST_FILE = ".rail-afterburner.json"
MANIFEST_FORMAT = 2
OUTPUT_LOCK_FILE = ".rail-afterburner.lock"
WORK_DIRECTORY = ".rail-afterburner-inprogress"
JOURNAL_FILE = "journal.json"
SUPERSEDED_DIRECTORY = "superseded"
PRODUCT_DIRECTORIES = ("pz", "scores", "bins")  # Each contains one output for each survey file.
FLAT_TABLE_DIRECTORY = "photoz"  # Contains one flat table for each survey file.
FORMAT_1_MANIFEST_DIRECTORY = ".survey/entries"

log = logging.getLogger(__name__)


def get_size_and_mtime(path: Path) -> list[int]:
    """Return a file's size in bytes and its modification time in nanoseconds, for change detection.

    Parameters
    ----------
    path
        The file. A symbolic link is not followed. For a URL, the file system's checksum replaces the time.
    """
    if is_url(path):
        url: Any = path
        return [url.fs.size(url.path) or 0, url.fs.checksum(url.path)]
    status = path.lstat()
    return [status.st_size, status.st_mtime_ns]


def write_json(path: Path, document: Any) -> None:
    """Write a JSON file atomically.

    Parameters
    ----------
    path
        The destination. Missing parent directories are created.
    document
        The JSON-serializable content.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{path.name}.new")
    temporary_path.write_text(json.dumps(document, indent=1))
    temporary_path.replace(path)


@dataclass(frozen=True)
class ManifestEntry:
    """The manifest's metadata for one output file. The attribute names are the stored JSON keys.

    Attributes
    ----------
    recipe
        The cache key: a hash of the models, options, threshold and bins on which the file depends. An existing file is
        current if a new run has the same key. A file with an empty key is valid only for the run that wrote it.
    source
        Its other dependencies. For the output of a survey file, `path` is the input file.
    stamp
        Its size and modification time when it was committed.
    """

    recipe: str = ""
    source: dict[str, Any] = field(default_factory=dict)
    stamp: list[int] = field(default_factory=list)


@dataclass
class PendingCommit:
    """The outputs of a run that are ready to commit.

    Attributes
    ----------
    entries
        The manifest entries, by output path relative to the output directory.
    staged_paths
        The staged file of each new output, relative to the output directory. An entry without a staged file is already
        at its final path.
    cache_keys
        The cache keys that are current, whether or not this run has a file for each.
    input_root
        The directory relative to which the survey's input paths determine the output names.
    survey_path
        The path, glob pattern or URL of the survey. The outputs of a different survey are never overwritten.
    """

    entries: dict[str, ManifestEntry] = field(default_factory=dict)
    staged_paths: dict[str, str] = field(default_factory=dict)
    cache_keys: list[str] = field(default_factory=list)
    input_root: str | None = None
    survey_path: str | None = None

    def save(self, path: Path) -> None:
        """Serialize the pending commit for another process.

        Parameters
        ----------
        path
            The JSON file to write.
        """
        write_json(path, asdict(self))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a pending commit.

        Parameters
        ----------
        path
            A JSON file written by `save`.
        """
        document = json.loads(path.read_text())
        return cls(
            **document | {"entries": {name: ManifestEntry(**entry) for name, entry in document["entries"].items()}}
        )


class OutputDirectory:
    """An output directory, and the manifest of the files that were committed to it.

    Parameters
    ----------
    directory
        The directory's path. It need not exist yet.

    Attributes
    ----------
    work_directory
        The hidden subdirectory for staged files and the journal.
    entries, input_root, survey_path
        The manifest's contents, as in `PendingCommit`.
    """

    def __init__(self, directory: Path) -> None:
        if directory.exists() and not directory.is_dir():
            raise InputError(f"The output directory {directory} is a file.")
        self.path = directory.resolve()
        self.work_directory = self.path / WORK_DIRECTORY
        self.entries: dict[str, ManifestEntry] = {}
        self.input_root: str | None = None
        self.survey_path: str | None = None
        self._read_manifest()

    @contextlib.contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Lock the directory against other runs, and first complete any interrupted commit."""
        is_new = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            with hold_file_lock(self.path / OUTPUT_LOCK_FILE, f"into {self.path}"):
                try:
                    self._replay_journal()
                    yield
                finally:
                    _remove_empty_directories(self.work_directory)
        finally:
            if is_new:
                _remove_empty_directories(self.path)

    @property
    def has_incomplete_commit(self) -> bool:
        """Whether a commit was interrupted. If so, its staged files must remain for the next run to complete it."""
        return (self.work_directory / JOURNAL_FILE).exists()

    def is_unmodified_output(self, name: str) -> bool:
        """Test whether a file exists, with the size and modification time that the manifest records.

        Parameters
        ----------
        name
            The path relative to the output directory.
        """
        return (
            name in self.entries
            and self._has_file(name)
            and self.entries[name].stamp == get_size_and_mtime(self.path / name)
        )

    def check_replaceable(self, names: Iterable[str]) -> None:
        """Raise `InputError` if any of the files exists, and is modified or is not in the manifest.

        Parameters
        ----------
        names
            The paths to be written, relative to the output directory.
        """
        for name in names:
            if self._has_file(name) and not self.is_unmodified_output(name):
                raise InputError(
                    f"{self.path / name} would be overwritten, but it is modified or was not written by this command. "
                    "Move it, or choose another output directory."
                )

    def add_staged_files(
        self, pending_commit: PendingCommit, staging_directory: Path, entries: dict[str, ManifestEntry]
    ) -> None:
        """Add the non-hidden files of a directory to a pending commit.

        Parameters
        ----------
        pending_commit
            The commit, which is modified in place.
        staging_directory
            A directory inside the output directory. Its subdirectories are ignored.
        entries
            Manifest entries by file name. Any other file gets an empty entry.
        """
        for path in staging_directory.iterdir():
            if not path.name.startswith(".") and not path.is_dir():
                pending_commit.entries[path.name] = entries.get(path.name, ManifestEntry())
                pending_commit.staged_paths[path.name] = str(path.relative_to(self.path))

    def commit_outputs(self, pending_commit: PendingCommit, prune: bool = False, only_products: bool = False) -> None:
        """Move the staged files to their final paths, and outdated outputs to `SUPERSEDED_DIRECTORY`.

        Parameters
        ----------
        pending_commit
            The outputs of this run.
        prune
            Whether to delete the existing outputs that are not in `pending_commit`, current or not. Modified files are
            never deleted.
        only_products
            Whether to retain the existing top-level files that are not in `pending_commit`, so that only outputs in
            subdirectories can be outdated.
        """
        self.check_replaceable(pending_commit.staged_paths)
        existing_entries = {name: entry for name, entry in self.entries.items() if self._has_file(name)}
        unreplaced_names = [
            name
            for name in existing_entries
            if name not in pending_commit.entries and ("/" in name or not only_products)
        ]
        outdated_names = [
            name for name in unreplaced_names if prune or existing_entries[name].recipe not in pending_commit.cache_keys
        ]
        # If an output name now belongs to a different input, the existing file is superseded, not overwritten.
        outdated_names += [
            name
            for name in pending_commit.staged_paths.keys() & existing_entries.keys()
            if existing_entries[name].source.get("path") != pending_commit.entries[name].source.get("path")
            or (pending_commit.survey_path != self.survey_path and "path" not in existing_entries[name].source)
        ]
        deleted_names = {
            name
            for name in outdated_names
            if self.is_unmodified_output(name) and (prune or (self.path / name).is_symlink())
        }
        superseded_directory = next(
            path for n in itertools.count(1) if not (self.path / (path := f"{SUPERSEDED_DIRECTORY}/{n}")).exists()
        )

        entries = {name: existing_entries[name] for name in existing_entries.keys() - outdated_names}
        for name, entry in pending_commit.entries.items():
            entries[name] = replace(
                entry, stamp=get_size_and_mtime(self.path / pending_commit.staged_paths.get(name, name))
            )
        files = {name: asdict(entries[name]) for name in sorted(entries)}
        manifest = {
            "format": MANIFEST_FORMAT,
            "root": pending_commit.input_root or self.input_root,
            "survey": pending_commit.survey_path,
            "files": files,
        }
        superseded_paths = {
            name: f"{superseded_directory}/{name}" for name in outdated_names if name not in deleted_names
        }
        # A deletion is a move into the work directory, so that replaying the journal is idempotent.
        discarded_paths = {name: f"{WORK_DIRECTORY}/deleted/{name}" for name in deleted_names}
        write_json(
            self.work_directory / JOURNAL_FILE,
            {"out": superseded_paths | discarded_paths, "in": pending_commit.staged_paths, "record": manifest},
        )
        self._replay_journal()

        if superseded_paths:
            log.warning(
                "Moved outputs that are no longer current to %s: %s",
                self.path / superseded_directory,
                format_name_list(superseded_paths),
            )
        if prune and deleted_names:
            log.warning("Deleted outputs of earlier runs: %s", format_name_list(sorted(deleted_names)))
        if retained_names := sorted(name for name in set(unreplaced_names) - set(outdated_names) if "/" in name):
            log.warning(
                "Kept outputs of files that are not in this run, as they are still current: %s",
                format_name_list(retained_names),
            )

    def _has_file(self, name: str) -> bool:
        return (self.path / name).exists() or (self.path / name).is_symlink()

    def _replay_journal(self) -> None:
        if self.has_incomplete_commit:
            with wrap_read_errors(
                str(self.work_directory / JOURNAL_FILE),
                "the journal of an earlier run",
                "Choose another output directory.",
            ):
                journal = json.loads((self.work_directory / JOURNAL_FILE).read_text())
            for name, destination in journal["out"].items():
                if not self._has_file(destination):
                    self._move_file(name, destination)
            for name, staged_path in journal["in"].items():
                self._move_file(staged_path, name)
            write_json(self.path / MANIFEST_FILE, journal["record"])
            (self.work_directory / JOURNAL_FILE).unlink()
            shutil.rmtree(self.work_directory, ignore_errors=True)
            for product in (*PRODUCT_DIRECTORIES, FLAT_TABLE_DIRECTORY):
                _remove_empty_directories(self.path / product)
        self._read_manifest()

    def _move_file(self, source: str, destination: str) -> None:
        if self._has_file(_validate_relative_path(source)):
            (self.path / _validate_relative_path(destination)).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.path / source, self.path / destination)  # The move may cross file systems.

    def _read_manifest(self) -> None:
        with wrap_read_errors(
            str(self.path / MANIFEST_FILE), "the manifest of an earlier run", "Choose another output directory."
        ):
            manifest = (
                json.loads((self.path / MANIFEST_FILE).read_text()) if self._has_file(MANIFEST_FILE) else {"files": {}}
            )
            if manifest.get("format", 1) > MANIFEST_FORMAT:
                raise InputError(
                    f"{self.path} was written by a newer version: its manifest has format {manifest['format']} "
                    f"(maximum {MANIFEST_FORMAT}). Upgrade, or choose another output directory."
                )
            files = manifest["files"] if "format" in manifest else self._convert_format_1_entries(manifest["files"])
            self.entries = {_validate_relative_path(name): ManifestEntry(**entry) for name, entry in files.items()}
            self.input_root, self.survey_path = manifest.get("root"), manifest.get("survey")

    def _convert_format_1_entries(self, sizes_and_mtimes: dict[str, list[int]]) -> dict[str, dict[str, Any]]:
        """Convert the entries of a format 1 manifest.

        Format 1 cannot show whether a survey's outputs were modified. They get no `source`, and so are superseded.
        """
        entry_directory = self.path / FORMAT_1_MANIFEST_DIRECTORY
        names = [str(entry.relative_to(entry_directory).with_suffix("")) for entry in entry_directory.rglob("*.json")]
        outputs = filter(self._has_file, (f"{product}/{name}" for name in names for product in PRODUCT_DIRECTORIES))
        sizes_and_mtimes = sizes_and_mtimes | {name: get_size_and_mtime(self.path / name) for name in outputs}
        return {name: {"stamp": value} for name, value in sizes_and_mtimes.items()}


def _validate_relative_path(name: str) -> str:
    """Return the path `name` from a manifest or journal, or raise `InputError` if it escapes the output directory."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(
            f"The manifest lists {name}, which is outside the output directory. Choose another output directory."
        )
    return name


def _remove_empty_directories(root_directory: Path) -> None:
    for directory in [
        *sorted((path for path in root_directory.rglob("*") if path.is_dir()), reverse=True),
        root_directory,
    ]:
        with contextlib.suppress(OSError):  # The directory is not empty, or does not exist.
            directory.rmdir()
