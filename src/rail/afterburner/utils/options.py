"""Options as frozen, validated dataclasses, from which the stages derive their ceci parameters."""

import functools
import numbers
import types
import typing
from collections.abc import Collection, Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any, Self

import numpy as np

from rail.afterburner.errors import InputError, find_closest_names


def option(
    default: Any,
    doc: str,
    *,
    paper: Any = MISSING,
    within: tuple[float, float] | None = None,
    choices: Iterable[str] = (),
) -> Any:
    """Declare a field of an `Options` dataclass.

    Parameters
    ----------
    default
        The default value.
    doc
        One or two sentences of help text.
    paper
        The value under `preset: paper`, if it differs from `default`.
    within
        The inclusive minimum and maximum of a number, or of each number in a list.
    choices
        The allowed values of a string.
    """
    return field(default=default, metadata={"doc": doc, "paper": paper, "within": within, "choices": tuple(choices)})


def validate_option_names(names: Iterable[str], valid_names: Collection[str], location: str = "") -> None:
    """Raise `InputError` for an unknown option name, suggesting the closest valid name.

    Parameters
    ----------
    names
        The names to validate.
    valid_names
        The accepted names.
    location
        Text that follows the name in the error message, with a leading space, such as " for method".
    """
    for name in names:
        if name not in valid_names:
            raise InputError(
                f"There is no option {name!r}{location}. The nearest is {find_closest_names(name, valid_names)[0]!r}."
            )


class _PresetMeta(type):
    """A metaclass that applies `preset` before `__init__`, where explicit values and defaults are indistinguishable."""

    def __call__(cls: Any, **values: Any) -> Any:
        paper_values = {option_field.name: option_field.metadata["paper"] for option_field in fields(cls)}
        validate_option_names(values, paper_values)
        preset = {name: value for name, value in paper_values.items() if value is not MISSING}
        return type.__call__(cls, **(preset if values.get("preset") == "paper" else {}) | values)


@dataclass(frozen=True, kw_only=True)
class Options(metaclass=_PresetMeta):
    """A group of options. Each value is converted to its annotated type and validated on construction.

    An omitted option takes its value from the `preset`, or else its default. An unknown name raises `InputError`.
    """

    def __post_init__(self) -> None:
        for option_field in fields(self):
            value = getattr(self, option_field.name)
            if value is not None or option_field.default is not None:
                value = convert_option_value(option_field.name, value, self.get_field_types()[option_field.name])
                validate_option_value(
                    option_field.name, value, option_field.metadata["within"], option_field.metadata["choices"]
                )
                object.__setattr__(self, option_field.name, value)

    @classmethod
    @functools.cache
    def get_field_types(cls) -> dict[str, Any]:
        """Return the annotated type of each option by name, with `None` removed from unions."""
        hints = typing.get_type_hints(cls)
        return {
            name: typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
            for name, hint in hints.items()
        }

    @classmethod
    def from_keywords(cls, **values: Any) -> Self:
        """Create the group from keyword arguments.

        Parameters
        ----------
        **values
            The option values. An unknown name raises `InputError`.
        """
        return cls(**values)

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Create the group from a mapping that may also contain the options of other groups.

        Parameters
        ----------
        values
            The option values by name. Names that are not fields of this group are ignored.
        """
        return cls(**{name: value for name, value in values.items() if name in cls.get_field_types()})


@dataclass(frozen=True, kw_only=True)
class SeedOptions(Options):
    """The options of any component that draws random numbers."""

    seed: int = option(0, "Seed of every random draw.", within=(0, 2**63))

    def create_rng(self, *spawn_key: int) -> np.random.Generator:
        """Create an independent random generator, so that results do not depend on the order in which tasks run.

        Parameters
        ----------
        *spawn_key
            The integers that identify the stream, usually a `RandomStream` constant followed by any indices.
        """
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=spawn_key))


@dataclass(frozen=True, kw_only=True)
class MethodOptions(SeedOptions):
    """The options common to all methods."""

    preset: str = option(
        "default", "`paper` selects the published method. Explicit options override it.", choices=("default", "paper")
    )


def convert_option_value(name: str, value: Any, expected_type: Any) -> Any:
    """Return an option value converted to its declared type, or raise `InputError`.

    Parameters
    ----------
    name
        The option name, for the error message.
    value
        The value to convert. Strings are parsed as booleans, numbers or comma-separated lists where required.
    expected_type
        `Any`, `bool`, `str`, `int` or `float`, or a tuple, dictionary or optional type of these.
    """
    container, type_arguments = typing.get_origin(expected_type), typing.get_args(expected_type)
    if expected_type is Any or (container is types.UnionType and value is None):
        return value
    if container is types.UnionType:
        return convert_option_value(name, value, type_arguments[0])
    if container is tuple and isinstance(value, Iterable):
        items = value.split(",") if isinstance(value, str) else value
        return tuple(convert_option_value(name, item, type_arguments[0]) for item in items)
    if container is dict and isinstance(value, Mapping):
        return {str(key): convert_option_value(name, item, type_arguments[1]) for key, item in value.items()}
    if expected_type is bool and str(value).lower() in ("true", "false"):
        return str(value).lower() == "true"
    if expected_type is str and isinstance(value, str):
        return str(value)
    if expected_type in (int, float) and isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        try:
            number = float(value)  # YAML reads 1e-3 as a string.
        except ValueError:
            pass
        else:
            if expected_type is float:
                return number
            if number.is_integer():
                return int(value) if isinstance(value, numbers.Integral) else int(number)
    type_descriptions = {tuple: "a list", dict: "a mapping", bool: "true or false", str: "a string", int: "an integer"}
    raise InputError(
        f"Option {name} must be {type_descriptions.get(container or expected_type, 'a number')}, not {value!r}."
    )


def validate_option_value(
    name: str, value: Any, within: tuple[float, float] | None = None, choices: tuple[str, ...] = ()
) -> None:
    """Raise `InputError` if an option value is out of range or is not an allowed choice.

    Parameters
    ----------
    name
        The option name, for the error message.
    value
        The value. Each item of a tuple, or value of a dictionary, is validated separately.
    within
        The inclusive minimum and maximum, or None for no limits.
    choices
        The allowed values. An empty tuple allows any value.
    """
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
    for item in items:
        if within and not within[0] <= item <= within[1]:
            raise InputError(f"Option {name} must be from {within[0]:,} to {within[1]:,}, not {item!r}.")
        if choices and item not in choices:
            closest_choice = find_closest_names(item, choices)[0]
            raise InputError(
                f"Option {name} must be one of {', '.join(choices)}, not {item!r}. Try {closest_choice!r}."
            )
