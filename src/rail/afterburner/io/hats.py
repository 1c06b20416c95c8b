"""HATS catalogues and their partition files."""

import functools
import importlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rail.afterburner.errors import InputError
from rail.afterburner.io.paths import CatalogueFiles, is_url, parse_path, wrap_read_errors

TABLE_PROPERTIES_FILES = ("hats.properties", "properties")
COLLECTION_PROPERTIES_FILE = "collection.properties"
DATAPRODUCT_TYPE_PATTERN = re.compile(r"^dataproduct_type\s*[=:]\s*(\w+)", re.MULTILINE)
SPATIAL_INDEX_COLUMN = "_healpix_29"


def import_optional_module(module_name: str, required_by: str) -> Any:
    """Import a module of the `lsdb` extra, or raise `InputError` with the installation command.

    Parameters
    ----------
    module_name
        The module to import.
    required_by
        The feature that needs the module, as the subject of the error message.
    """
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(
            f"{required_by} needs the package {module_name}. Install the lsdb extra: pip install '.[lsdb]'."
        ) from error


def read_dataproduct_type(directory: Path) -> str | None:
    """Return the type of a HATS catalogue, such as `object` or `margin`, or None if there is no catalogue.

    Parameters
    ----------
    directory
        The directory that may hold the catalogue's properties file.
    """
    for file in (directory / name for name in TABLE_PROPERTIES_FILES):
        if file.is_file() and (match := DATAPRODUCT_TYPE_PATTERN.search(file.read_bytes().decode(errors="replace"))):
            return match[1]
    return None


def is_hats_root(path: Path) -> bool:
    """Test whether `path` is the root of a HATS catalogue or collection.

    Parameters
    ----------
    path
        A local or remote path, which need not exist.
    """
    with wrap_read_errors(str(path), "a catalogue"):
        # An HTTP server need not list directories, so a URL is probed unless it names a partition.
        may_be_directory = path.suffix != ".parquet" if is_url(path) else path.is_dir()
        return may_be_directory and (
            (path / COLLECTION_PROPERTIES_FILE).is_file() or read_dataproduct_type(path) is not None
        )


def find_margin_and_index_files(files: Sequence[Path]) -> set[Path]:
    """Return the files in HATS margin or index catalogues, which only duplicate another catalogue's objects.

    Parameters
    ----------
    files
        The paths to test. Every ancestor directory of each is checked.
    """
    get_dataproduct_type = functools.cache(read_dataproduct_type)
    return {
        file
        for file in files
        if any(get_dataproduct_type(directory) in ("margin", "index") for directory in file.absolute().parents)
    }


@dataclass(frozen=True)
class HatsFiles(CatalogueFiles):
    """The partition files of a HATS catalogue.

    Attributes
    ----------
    directory
        The catalogue's root directory.
    hats_catalogue
        The catalogue's metadata, as read by `hats`.
    margin_directory
        The directory of its collection's default margin, if there is one.
    """

    directory: Path = Path()
    hats_catalogue: Any = None
    margin_directory: Any = None

    @property
    def index_column(self) -> str:
        """The column of HEALPix pixels by which LSDB sorts and joins."""
        return str(self.hats_catalogue.catalog_info.healpix_column or SPATIAL_INDEX_COLUMN)


def open_hats(root: Path) -> HatsFiles:
    """List the partition files of a HATS catalogue. Margins are excluded, so each object occurs once.

    Parameters
    ----------
    root
        The root of a catalogue, or of a collection, whose main catalogue is used.
    """
    hats = import_optional_module("hats", f"{root} is a HATS catalogue, which")
    with wrap_read_errors(str(root), "a HATS catalogue"):
        dataset = hats.read_hats(root, read_moc=False)
    catalogue = getattr(dataset, "main_catalog", dataset)
    properties, directory = catalogue.catalog_info, parse_path(catalogue.catalog_base_dir).absolute()
    if not isinstance(catalogue, hats.catalog.Catalog):
        raise InputError(f"{root} is a HATS {read_dataproduct_type(directory)} catalogue. Give the object catalogue.")
    paths = []
    for pixel in catalogue.get_healpix_pixels():
        partition_path = parse_path(hats.io.pixel_catalog_file(directory, pixel, npix_suffix=properties.npix_suffix))
        files = sorted(partition_path.glob("[!._]*")) if properties.npix_suffix == "/" else [partition_path]
        if not files or not files[0].is_file():
            raise InputError(
                f"The HATS catalogue {root} lists the partition {partition_path}, which is missing or empty."
            )
        paths += files
    if not paths:
        raise InputError(f"The HATS catalogue {root} has no partitions.")
    return HatsFiles(
        paths,
        str(root),
        (properties.ra_column, properties.dec_column),
        directory,
        catalogue,
        getattr(dataset, "default_margin_catalog_dir", None),
    )
