"""Removal of the option `excluded_bands` from the options that list bands."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rail.afterburner.io import rubin
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.utils.options import convert_option_value

PER_BAND_OPTIONS = (
    "bands",
    "err_bands",
    "flag_bands",
    "mag_limits",
    "unit",
    "flux_zero_point",
    "extinction",
    "zero_points",
    "filters",
)


def parse_names(options: Mapping[str, Any], option_name: str, default: Sequence[str] = ()) -> tuple[str, ...]:
    """Return an option that lists column names as a tuple.

    Parameters
    ----------
    options
        The option values by name, as the user wrote them.
    option_name
        The option to read.
    default
        The names if the option is unset.
    """
    return tuple(convert_option_value(option_name, options.get(option_name, default), tuple[str, ...]))


def remove_bands(user_options: Mapping[str, Any], excluded_bands: Collection[str]) -> dict[str, Any]:
    """Return `user_options` without the entries of `excluded_bands` in `PER_BAND_OPTIONS` and `ref_band`.

    Parameters
    ----------
    user_options
        The options as the user wrote them. Lists follow the order of `bands`, or else of RAIL's default bands.
    excluded_bands
        The names of the band columns to remove.
    """
    options = dict(user_options)
    if not excluded_bands:
        return options
    bands = parse_names(options, "bands", _get_rail_default("bands"))
    aliases = options.get("band_columns") or {}
    excluded_keys = {*excluded_bands, *({aliases.get(band) for band in excluded_bands} - set(bands))}
    for name in options.keys() & set(PER_BAND_OPTIONS):
        values = options[name]
        if isinstance(values, Mapping):
            options[name] = {key: value for key, value in values.items() if key not in excluded_keys}
        elif np.iterable(values):
            values = values.split(",") if isinstance(values, str) else list(values)
            if len(values) == len(bands):
                options[name] = [value for band, value in zip(bands, values, strict=True) if band not in excluded_bands]
    if options.get("ref_band") in excluded_bands:
        del options["ref_band"]
    return options


def remove_untrained_bands(user_options: Mapping[str, Any], trained_options: PhotometryOptions) -> dict[str, Any]:
    """Return `user_options` without the entries of the bands that training excluded.

    Parameters
    ----------
    user_options
        As for `remove_bands`. If the bands are Rubin's columns, lists follow the order ugrizy by default.
    trained_options
        The resolved options of the training set.
    """
    all_bands = (*trained_options.bands, *trained_options.excluded_bands)
    if trained_options.excluded_bands and all(map(rubin.get_measurement_unit, all_bands)):
        user_options = {"bands": sorted(all_bands, key=lambda name: "ugrizy".index(name[0])), **user_options}
    return remove_bands(user_options, trained_options.excluded_bands)


def list_excluded_columns(user_options: Mapping[str, Any], excluded_bands: Collection[str]) -> list[str]:
    """Return the names of `excluded_bands`, followed by those of their error columns that the options give.

    Parameters
    ----------
    user_options, excluded_bands
        As for `remove_bands`.
    """
    if not excluded_bands:
        return []
    error_columns = dict(zip(_get_rail_default("bands"), _get_rail_default("err_bands"), strict=False))
    if "err_bands" in user_options:
        bands = parse_names(user_options, "bands", _get_rail_default("bands"))
        error_columns = dict(zip(bands, parse_names(user_options, "err_bands"), strict=False))
    return [*excluded_bands, *(error_columns[band] for band in excluded_bands if band in error_columns)]


def _get_rail_default(name: str) -> list[str]:
    from rail.core.common_params import SHARED_PARAMS

    return list(SHARED_PARAMS[name])
