"""Loading a model from a file or a directory, and resolving it to an expected model class."""

import os
from typing import Any

from rail.afterburner.errors import InputError
from rail.afterburner.io.models import load_model
from rail.afterburner.io.paths import is_file_name, parse_path
from rail.afterburner.workflow.models import CHAIN_MODEL_CLASSES, Afterburner, Model

MODEL_FILE_NAME = "model.npz"  # In the command's output directory.


def load(path: str | os.PathLike[str]) -> Any:
    """Load a model. No code from the file is executed.

    Parameters
    ----------
    path
        A model file with any suffix, of the chain or of one method, or an output directory of the command or of the
        pipeline afterburner.yaml.
    """
    model_directory = parse_path(path)
    if not model_directory.is_dir():
        return load_model(path)
    if (model_directory / MODEL_FILE_NAME).exists() or not (model_directory / "tpz_model.npz").exists():
        return resolve_model(model_directory / MODEL_FILE_NAME, Afterburner)
    return Afterburner.from_models(
        *(
            resolve_model(model_directory / f"{name}_model.npz", model_class)
            for name, model_class in CHAIN_MODEL_CLASSES.items()
        )
    )


def resolve_model(source: Any, expected_class: Any, caller_name: str = "This") -> Any:
    """Return a model of the expected class, extracting it from a chain if necessary.

    Parameters
    ----------
    source
        A model, or the path of its file.
    expected_class
        The class of which the model, or a component of the chain, must be an instance.
    caller_name
        The subject of the InputError message if there is no such model.
    """
    is_file = is_file_name(source)
    model = load_model(source) if is_file else source
    for candidate in (model, *(model.component_models if isinstance(model, Afterburner) else ())):
        if isinstance(candidate, expected_class):
            return candidate
    if expected_class is Model:
        raise InputError(f"{caller_name} needs a rail.afterburner model, not a {type(model).__name__}.")
    actual_kind = getattr(model, "kind", None) or type(model).__name__
    label = source if is_file else "the one given"
    raise InputError(
        f"{caller_name} needs a model from {expected_class.kind}Informer, but {label} is a {actual_kind} model."
    )
