"""Filter curves from astro-sedpy, pz-rail-base and the user's files, and the filters of known column names."""

import functools
import re
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError, find_closest_names
from rail.afterburner.io import rubin
from rail.afterburner.io.paths import wrap_read_errors
from rail.afterburner.io.settings import Settings
from rail.afterburner.population.filters import FilterCurve

ROMAN_FILTERS = dict(
    zip("RZYJWHFK", (f"roman_wfi_f{n:03}" for n in (62, 87, 106, 129, 146, 158, 184, 213)), strict=True)
)
ROMAN_BAND_PATTERN = re.compile(r"mag_(?P<band>[RZYJWHFK])_roman")


def get_rail_data_directory() -> Path:
    """Return the directory of the filter curves and SED templates that pz-rail-base installs."""
    return Path(str(resources.files("rail.core"))).parent / "examples_data" / "estimation_data" / "data"


def find_filter_names(bands: Sequence[str], user_filters: Any, settings: Settings) -> list[str] | None:
    """Return each band's filter, or None if the user gave none and a column's name does not identify one.

    Parameters
    ----------
    bands
        The names of the band columns.
    user_filters
        The value of the option `filters`, without the entries of excluded bands.
    settings
        The run's options, with the filters of RAIL's active catalogue tag.
    """
    tag_filters = {band: name for band, name in settings.get_rail_filters().items() if name in _list_rail_filters()}
    known_filters = {band: _infer_filter_name(band) for band in bands} | tag_filters
    if user_filters is None:
        return [str(known_filters[band]) for band in bands] if all(map(known_filters.get, bands)) else None
    if not isinstance(user_filters, Mapping):
        names = user_filters.split(",") if isinstance(user_filters, str) else np.atleast_1d(user_filters).tolist()
        if len(names) != len(bands):
            raise InputError(f"There are {len(bands)} bands but {len(names)} filters. Give one filter per band.")
        user_filters = dict(zip(bands, names, strict=True))
    for name in user_filters.keys() - set(bands):
        raise InputError(f"Option filters names {name!r}, which is not among {', '.join(bands)}.")
    known_filters |= user_filters
    for band in (band for band in bands if not known_filters[band]):
        raise InputError(f"Option filters has no filter for the band {band}.")
    return [str(known_filters[band]).strip() for band in bands]


def load_filter(name: str) -> FilterCurve:
    """Load a filter curve.

    Parameters
    ----------
    name
        A filter of astro-sedpy or, failing that, of pz-rail-base. Or the path of a text file whose first two columns
        are the wavelength in Å and the transmission.
    """
    from sedpy.observate import Filter, list_available_filters

    sedpy_names, rail_paths = list_available_filters(), _list_rail_filters()
    if name in sedpy_names:
        curve = Filter(name)
        return FilterCurve(name, np.array(curve.wavelength, float), np.array(curve.transmission, float))
    path = rail_paths.get(name, Path(name))
    if not path.is_file():
        suggestions = find_closest_names(name, [*sedpy_names, *rail_paths], max_count=3)
        raise InputError(
            f"Filter {name!r} is not a file, and is in neither astro-sedpy nor pz-rail-base. "
            f"The closest names are {', '.join(suggestions)}."
        )
    with wrap_read_errors(str(path), "a filter curve, with columns of wavelength in Å and transmission"):
        lines = path.read_text("utf-8-sig").splitlines()
        rows = [line for line in map(str.strip, lines) if line and not line.startswith("#")]
        has_header = bool(rows) and rows[0].lstrip('"')[:1].isalpha()
        delimiter = next((character for character in ";," if rows and character in rows[-1]), None)
        table = np.loadtxt(rows[has_header:], delimiter=delimiter, usecols=(0, 1), ndmin=2, quotechar='"')
    return FilterCurve(name if name in rail_paths else path.name, *np.unique(table, axis=0).T.copy())


@functools.cache
def _list_rail_filters() -> dict[str, Path]:
    return {path.stem: path for path in (get_rail_data_directory() / "FILTER").glob("*.res")}


def _infer_filter_name(band: str) -> str | None:
    if match := rubin.RAIL_BAND_PATTERN.fullmatch(band):
        return f"DC2LSST_{match['band']}"
    if match := rubin.MEASUREMENT_PATTERN.fullmatch(band):
        return f"lsstcam_{match['band']}"
    return ROMAN_FILTERS[match["band"]] if (match := ROMAN_BAND_PATTERN.fullmatch(band)) else None
