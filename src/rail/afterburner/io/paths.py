"""Resolving input paths and URLs, and reporting read errors."""

import contextlib
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from yaml import YAMLError

from rail.afterburner.errors import InputError

RAIL_PREFIX = "rail:"
COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".bz2": "bz2"}
URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


@dataclass(frozen=True)
class CatalogueFiles:
    """The files that form one catalogue.

    Attributes
    ----------
    paths
        The files, in row order.
    label
        The catalogue's name in messages.
    position_columns
        The (RA, Dec) column names that the catalogue's metadata declares, if any.
    """

    paths: Sequence[Path]
    label: str
    position_columns: tuple[str, ...] = ()


def is_url(name: object) -> bool:
    """Test whether `name` is an fsspec URL.

    Parameters
    ----------
    name
        Any object. A URL is a string or a `UPath` with a protocol.
    """
    return bool(URL_PATTERN.match(name)) if isinstance(name, str) else bool(getattr(name, "protocol", None))


def is_file_name(source: object) -> bool:
    """Test whether `source` is a path or a URL, as opposed to data in memory.

    Parameters
    ----------
    source
        Any object.
    """
    return isinstance(source, str | os.PathLike) or is_url(source)


def parse_path(name: str | os.PathLike[str]) -> Path:
    """Convert a file name to a `Path`, and a remote URL to a `UPath`, which has the same methods.

    Parameters
    ----------
    name
        A path or URL. A URL of the local file system gives a `Path`.
    """
    if not is_url(name):
        return Path(name)
    from upath import UPath

    try:
        path: Any = UPath(name)
        return Path(path.path) if "local" in path.fs.protocol else cast(Path, path)
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open the URL {name}: {error}") from error


def expand_path(name: str | os.PathLike[str]) -> Path:
    """Convert `name` as `parse_path` does, after expanding environment variables and `~`.

    Parameters
    ----------
    name
        A path or URL. Only a string that is not a URL is expanded.
    """
    if isinstance(name, str) and not is_url(name):
        return parse_path(os.path.expanduser(os.path.expandvars(name)))  # noqa: PTH111
    return parse_path(name)


def resolve_path(path: Path) -> Path:
    """Make a local path absolute, and resolve its symbolic links.

    Parameters
    ----------
    path
        The path. A URL is returned unchanged, without a request.
    """
    return path if is_url(path) else path.resolve()


def read_decompressed(path: Path) -> bytes:
    """Read and decompress the entire contents of a file.

    Parameters
    ----------
    path
        A local or remote file. Its suffix selects the codec, if any, in `COMPRESSION_BY_SUFFIX`.
    """
    import pyarrow

    with path.open("rb") as file, pyarrow.input_stream(file, COMPRESSION_BY_SUFFIX.get(path.suffix.lower())) as stream:
        return bytes(stream.read())


def require_file(name: str | os.PathLike[str]) -> Path:
    """Return the expanded path of a file, or raise `InputError` if it does not exist or is a directory.

    Parameters
    ----------
    name
        A path or URL as in `expand_path`, or `rail:PATH` for a file that a RAIL package installs.
    """
    name_string = str(name)
    if name_string.startswith(RAIL_PREFIX):
        from rail.utils.path_utils import find_rail_file

        with wrap_read_errors(name_string, "a RAIL package file"):
            return Path(find_rail_file(name_string.removeprefix(RAIL_PREFIX)))
    path = expand_path(name)
    with wrap_read_errors(name_string, "a file"):
        if not path.is_file():
            raise InputError(f"{path} is a directory, not a file." if path.is_dir() else f"There is no file {path}.")
    return path


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without its compression suffix, if it has one.

    Parameters
    ----------
    path
        A file path, such as t3.fits.gz.
    """
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_BY_SUFFIX else path


def get_format_suffix(path: Path) -> str:
    """Return the lower-case suffix that indicates a file's format: .fits for t3.FITS.gz.

    Parameters
    ----------
    path
        A file path. A compression suffix is ignored.
    """
    return strip_compression_suffix(path).suffix.lower()


@contextlib.contextmanager
def wrap_read_errors(label: str, expected_format: str, hint: str = "") -> Iterator[None]:
    """Convert a library's read error to a one-line `InputError` that names the input.

    Parameters
    ----------
    label
        The input's name in the message.
    expected_format
        The text that completes "Cannot read `label` as ...", such as "a table".
    hint
        A remedy to append to the message.
    """
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, IndexError, EOFError, YAMLError, zlib.error) as error:
        cause = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(f"Cannot read {label} as {expected_format}: {cause}. {hint}".strip()) from error
