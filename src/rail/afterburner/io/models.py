"""Model files: a zip archive of NumPy arrays, with one JSON header that describes the model's structure."""

import dataclasses
import hashlib
import importlib
import io
import json
import math
import os
import types
import typing
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from rail.afterburner import __version__
from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.errors import InputError
from rail.afterburner.io.model_layout import (
    FORMAT_1_KIND_ALIASES,
    MODEL_FORMAT,
    MODEL_LAYOUT,
    get_layout_name,
    migrate_from_format_1,
    migrate_from_format_2,
)
from rail.afterburner.io.paths import require_file
from rail.afterburner.population.pretrained import Population
from rail.afterburner.training.preprocessor import Preprocessor
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.options import Options

MODEL_HEADER_FILE = "afterburner.json"
PRETRAINED_POPULATION_PATH = Path(__file__).parents[1] / "population" / "pretrained.npz"
SAME_AS_KEY = "same_as"  # Marks a reference to a `Preprocessor` that is already stored. The value is its path.
# Arrays are stored uncompressed, and none reaches this ratio if the archive is compressed later.
MAX_COMPRESSION_RATIO = 100
# The class in `workflow.models` of each kind. That module imports this one, so it is resolved when a file is read.
MODEL_CLASSES_BY_KIND = {"Afterburner": "Afterburner"} | {
    kind: f"{kind}Model" for kind in ("TPZ", "Refiner", "NNC", "NezNet", "Sharpener")
}


def save_model(model: Any, path: str | os.PathLike[str] | IO[bytes]) -> None:
    """Write a model file. The output is deterministic: the same model always gives the same bytes.

    Parameters
    ----------
    model
        A model whose `kind` is in `MODEL_CLASSES_BY_KIND`.
    path
        The output path, with any suffix, or a binary file object.
    """
    _write_archive(model, model.kind, path)


def _write_archive(model: Any, kind: str, path: str | os.PathLike[str] | IO[bytes]) -> None:
    encoder = _Encoder()
    header = {"format": MODEL_FORMAT, "kind": kind, "version": __version__, "model": encoder.encode(model, "")}
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MODEL_HEADER_FILE), json.dumps(header, indent=1))
        for name, array in encoder.arrays.items():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)


def load_model(path: str | os.PathLike[str] | io.BytesIO) -> Any:
    """Load a model, and check that its arrays are consistent. No code from the file is executed.

    Parameters
    ----------
    path
        The path of a model file, or a buffer with its contents.
    """
    if isinstance(path, io.BytesIO):
        return _read_archive(path, len(path.getbuffer()))
    path = require_file(path)
    try:
        with path.open("rb") as file:
            return _read_archive(file, path.stat().st_size)
    except zipfile.BadZipFile as error:
        raise InputError(
            f"{path} is not an afterburner model that can be opened: {_describe_invalid_file(path)}."
        ) from error
    except InputError as error:
        raise InputError(f"{path} is not an afterburner model that can be opened: {error}.") from error
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, OSError, RuntimeError, zlib.error) as error:
        raise InputError(f"{path} is not an afterburner model that can be opened: it is damaged ({error}).") from error


def load_population(source: Any) -> Population:
    """Return the population that the option `population` names.

    Parameters
    ----------
    source
        `auto` for the pre-trained population, or the path of a file.
    """
    population = load_model(PRETRAINED_POPULATION_PATH if source == "auto" else source)
    if not isinstance(population, Population):
        raise InputError(
            f"Option population needs a file from PopulationModeler, but {source} is a {population.kind} model."
        )
    return population


def serialize_model(model: Any) -> bytes:
    """Return the contents of a model's file.

    Parameters
    ----------
    model
        A model whose `kind` is in `MODEL_CLASSES_BY_KIND`.
    """
    contents = io.BytesIO()
    save_model(model, contents)
    return contents.getvalue()


def serialize_component(component: Any) -> bytes:
    """Serialize a model component in the format of a model file.

    Parameters
    ----------
    component
        An instance of a class in `MODEL_LAYOUT`.
    """
    contents = io.BytesIO()
    _write_archive(component, type(component).__name__, contents)
    return contents.getvalue()


def deserialize_component[Component](contents: bytes, component_type: type[Component]) -> Component:
    """Deserialize a model component.

    Parameters
    ----------
    contents
        The output of `serialize_component`.
    component_type
        The class of the component.
    """
    with zipfile.ZipFile(io.BytesIO(contents)) as archive:
        header = json.loads(archive.read(MODEL_HEADER_FILE))
        return _Decoder(archive, header["format"]).decode(header["model"], component_type, "")


def compute_model_digest(component: Any) -> str:
    """Compute the hexadecimal SHA-256 digest of all the state that affects a model's results.

    Parameters
    ----------
    component
        A model, or a component of one.
    """
    encoder = _Encoder(with_diagnostics=False)
    digest = hashlib.sha256(json.dumps(encoder.encode(component, "")).encode())
    for array in encoder.arrays.values():
        digest.update(np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()


def _read_archive(source: IO[bytes], file_size: int) -> Any:
    with zipfile.ZipFile(source) as archive:
        if MODEL_HEADER_FILE not in archive.namelist():
            raise InputError(f"it is a zip archive without {MODEL_HEADER_FILE}")
        declared_size = sum(member.file_size for member in archive.infolist())
        if declared_size > MAX_COMPRESSION_RATIO * file_size:
            raise InputError(
                f"it is damaged: it declares {declared_size:,} bytes, more than {MAX_COMPRESSION_RATIO} times "
                f"its size of {file_size:,} bytes"
            )
        header = json.loads(archive.read(MODEL_HEADER_FILE))
        kind = FORMAT_1_KIND_ALIASES.get(header["kind"], header["kind"])
        if header["format"] > MODEL_FORMAT or kind not in (*MODEL_CLASSES_BY_KIND, Population.kind):
            raise InputError(f"it has a newer format, from version {header['version']}. Upgrade this package")
        model_module = importlib.import_module("rail.afterburner.workflow.models")
        model_class = Population if kind == Population.kind else getattr(model_module, MODEL_CLASSES_BY_KIND[kind])
        return _Decoder(archive, header["format"]).decode(header["model"], model_class, "")


def _describe_invalid_file(path: Path) -> str:
    """Return why a file is not a valid zip archive, judging by its first bytes."""
    with path.open("rb") as file:
        magic_bytes = file.read(2)
    if magic_bytes[:1] == b"\x80":
        return "it is a pickle, as other RAIL estimators write. Train with an afterburner informer"
    return "it is truncated or damaged" if magic_bytes in (b"PK", b"") else "it is another kind of file"


class _Encoder:
    """Encodes a model as JSON values, and collects its `arrays` by their paths within the model.

    Parameters
    ----------
    with_diagnostics
        Whether to encode each whole `Adaptation`, rather than only the state that affects results.
    """

    def __init__(self, with_diagnostics: bool = True) -> None:
        self._with_diagnostics = with_diagnostics
        self.arrays: dict[str, Array] = {}
        self._preprocessor_paths: dict[Preprocessor, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        """Return the JSON form of `value`, with each array replaced by its member name in the archive.

        Parameters
        ----------
        value
            A model, or a value within it.
        path
            The slash-separated path of `value` within the model. It is empty for the root.
        """
        if isinstance(value, np.ndarray):
            self.arrays[f"{path[1:]}.npy"] = value
            return f"{path[1:]}.npy"
        if isinstance(value, Adaptation) and not self._with_diagnostics:
            value = value.get_effective_adaptation()
        if isinstance(value, Preprocessor) and self._preprocessor_paths.setdefault(value, path) != path:
            return {SAME_AS_KEY: self._preprocessor_paths[value]}
        if isinstance(value, Options):
            value = {name: getattr(value, name) for name in value.get_field_types()}
        elif dataclasses.is_dataclass(value):
            layout = MODEL_LAYOUT[get_layout_name(type(value))]
            value = {name: getattr(value, attribute) for name, attribute in layout.items()}
        if isinstance(value, Mapping):
            return {key: self.encode(item, f"{path}/{key}") for key, item in value.items()}
        if isinstance(value, tuple):
            return [self.encode(item, f"{path}/{index}") for index, item in enumerate(value)]
        return value.item() if isinstance(value, np.generic) else value


class _Decoder:
    """Decodes a model from JSON values. The types come from the classes' annotations, so a file names no class."""

    def __init__(self, archive: zipfile.ZipFile, format_version: int) -> None:
        self._archive = archive
        self._format_version = format_version
        self._preprocessors: dict[str, Preprocessor] = {}

    def decode(self, value: Any, expected_type: Any, path: str) -> Any:
        """Return the object that a JSON value encodes.

        Parameters
        ----------
        value
            The JSON value.
        expected_type
            The annotated type of the object.
        path
            The slash-separated path of `value` within the model. It is empty for the root.
        """
        container, type_arguments = typing.get_origin(expected_type), typing.get_args(expected_type)
        if container in (types.UnionType, typing.Union):
            return None if value is None else self.decode(value, type_arguments[0], path)
        if expected_type == Array:
            return self._read_array(value)
        if container is dict:
            return {key: self.decode(item, type_arguments[1], f"{path}/{key}") for key, item in value.items()}
        if container is tuple:
            return tuple(self.decode(item, type_arguments[0], f"{path}/{index}") for index, item in enumerate(value))
        if issubclass(expected_type, Options):
            return expected_type(**value)
        if expected_type is Preprocessor:
            if SAME_AS_KEY not in value:
                self._preprocessors[path] = self._decode_component(value, expected_type, path)
            return self._preprocessors[value.get(SAME_AS_KEY, path)]
        return (
            self._decode_component(value, expected_type, path)
            if dataclasses.is_dataclass(expected_type)
            else expected_type(value)
        )

    def _decode_component(self, stored: dict[str, Any], component_type: Any, path: str) -> Any:
        if self._format_version == 1:
            stored = migrate_from_format_1(get_layout_name(component_type), stored)
        if self._format_version <= 2:
            stored = migrate_from_format_2(get_layout_name(component_type), stored)
        hints, layout = typing.get_type_hints(component_type), MODEL_LAYOUT[get_layout_name(component_type)]
        return component_type(
            **{
                attribute: self.decode(stored[name], hints[attribute], f"{path}/{name}")
                for name, attribute in layout.items()
            }
        )

    def _read_array(self, name: str) -> Array:
        """Read the array in the archive member `name`, after checking its header against the member's size.

        NumPy would allocate all the memory that the header declares before it detected that the data is missing.
        """
        with self._archive.open(name) as member:
            if np.lib.format.read_magic(member) != (1, 0):
                raise InputError(f"it is damaged: {name} is not in NPY format version 1.0")
            shape, _, dtype = np.lib.format.read_array_header_1_0(member)
            if math.prod(shape) * max(dtype.itemsize, 1) > self._archive.getinfo(name).file_size:
                raise InputError(f"it is damaged: {name} declares an array of shape {shape}, which it does not hold")
            member.seek(0)
            array = np.lib.format.read_array(member, allow_pickle=False)
            member.read()  # zipfile verifies the CRC at the end of the member.
        return array
