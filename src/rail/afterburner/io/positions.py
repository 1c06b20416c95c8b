"""Finding the columns of right ascension and declination in a catalogue."""

import logging
import re
from dataclasses import dataclass

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io.catalogue import Catalogue
from rail.afterburner.io.settings import Settings
from rail.afterburner.utils.arrays import Array, make_row_slices
from rail.afterburner.utils.options import Options, option
from rail.afterburner.utils.progress import log

KNOWN_POSITION_COLUMNS = (
    ("ra", "dec"),
    ("coord_ra", "coord_dec"),  # Rubin
    ("ra", "decl"),
    ("target_ra", "target_dec"),  # DESI
    ("RAJ2000", "DEJ2000"),  # VizieR
    ("RAJ2000", "DECJ2000"),
    ("_RAJ2000", "_DEJ2000"),
    ("RA_ICRS", "DE_ICRS"),
    ("RAdeg", "DEdeg"),
    ("ra", "de"),
    ("ALPHA_J2000", "DELTA_J2000"),  # SExtractor
    ("ALPHAWIN_J2000", "DELTAWIN_J2000"),
    ("ALPHA_SKY", "DELTA_SKY"),
    ("alpha", "delta"),  # VIPERS and VVDS
    ("ra_j2000", "dec_j2000"),
    ("ra_deg", "dec_deg"),
    ("raMean", "decMean"),  # Pan-STARRS
    ("plug_ra", "plug_dec"),  # SDSS
    ("right_ascension", "declination"),
)
"""Pairs of (RA, Dec) column names in order of preference. Letter case is ignored."""
NAME_TOKEN_PATTERN = re.compile(r"[A-Z]+(?![a-z])|[A-Za-z][a-z]*")
POSITION_TOKEN_PATTERN = re.compile(
    r"(ra|de|dec)(j|deg|rad)?|decl|declination|ascension|alpha|delta|g?lon|g?lat|world", re.IGNORECASE
)
POSITION_RANGES = {"ra_col": (-180, 360), "dec_col": (-90, 90)}  # Degrees.


@dataclass(frozen=True, kw_only=True)
class PositionOptions(Options):
    """The position columns of a catalogue."""

    ra_col: str = option(
        "ra", "The column of right ascensions, in its stated unit or else degrees. Unset: detected from common names."
    )
    dec_col: str = option("dec", "The column of declinations.")


def select_position_columns(catalogue: Catalogue, settings: Settings) -> None:
    """Resolve the RA and Dec columns of a catalogue.

    Parameters
    ----------
    catalogue
        The catalogue whose `position_columns` are set.
    settings
        Gives `ra_col` and `dec_col`. If both have their defaults, `KNOWN_POSITION_COLUMNS` are tried in order.
    """
    options = settings.get_options(PositionOptions)
    is_default = options == PositionOptions()
    catalogue.resolve_position_columns(KNOWN_POSITION_COLUMNS if is_default else [(options.ra_col, options.dec_col)])


def get_position_columns(catalogue: Catalogue, settings: Settings) -> list[str]:
    """Return the names of the RA and Dec columns, or an empty list.

    Parameters
    ----------
    catalogue
        A catalogue that `select_position_columns` has been applied to.
    settings
        Gives `ra_col` and `dec_col`. Unless both have their defaults, the columns are required.
    """
    if settings.get_options(PositionOptions) != PositionOptions():
        _require_position_columns(catalogue, settings)
    return list(catalogue.position_columns)


def check_position_columns(catalogue: Catalogue, settings: Settings) -> list[str]:
    """Return the names of the RA and Dec columns, or raise `InputError` if they are missing or out of range.

    Parameters
    ----------
    catalogue
        A catalogue that `select_position_columns` has been applied to. Each position must be NaN or within
        `POSITION_RANGES`.
    settings
        Gives `ra_col` and `dec_col`, for messages.
    """
    _require_position_columns(catalogue, settings)
    for chunk in catalogue.iter_chunks(catalogue.position_columns, make_row_slices(len(catalogue))):
        for (option_name, (low, high)), values in zip(POSITION_RANGES.items(), chunk.values(), strict=True):
            if (is_out_of_range := (values < low) | (values > high)).any():
                raise InputError(
                    f"The {option_name} of {catalogue.label} holds {values[is_out_of_range][0]}, "
                    f"outside {low} to {high} degrees. Convert it, or write NaN for an unknown position."
                )
    return list(catalogue.position_columns)


def _require_position_columns(catalogue: Catalogue, settings: Settings) -> None:
    if not catalogue.position_columns:
        if catalogue.non_numeric_position_columns:
            raise InputError(describe_missing_positions(catalogue))
        for option_name, name in vars(settings.get_options(PositionOptions)).items():
            catalogue.require_column(name, option_name)


def stack_positions(ra: Array, dec: Array) -> Array:
    """Stack positions as a (rows, 2) array, with NaN in both columns where either is missing or out of range.

    Parameters
    ----------
    ra, dec
        (rows,) Right ascensions and declinations in degrees.
    """
    positions, (lower, upper) = np.column_stack([ra, dec]).astype(float), zip(*POSITION_RANGES.values(), strict=True)
    positions[~((positions >= lower) & (positions <= upper)).all(axis=1)] = np.nan
    return positions


def find_unrecognized_positions(catalogue: Catalogue) -> list[str]:
    """Return the columns that may hold positions but were not selected: non-numeric ones, or similarly named ones.

    Parameters
    ----------
    catalogue
        The catalogue. The result is empty if it has `position_columns`.
    """
    if catalogue.position_columns:
        return []
    names = [
        name
        for name in catalogue.column_names
        if any(map(POSITION_TOKEN_PATTERN.fullmatch, NAME_TOKEN_PATTERN.findall(name)))
    ]
    return list(catalogue.non_numeric_position_columns) or (names if len(names) > 1 else [])


def describe_missing_positions(catalogue: Catalogue) -> str:
    """Return a message that explains why no positions were found, and the remedy.

    Parameters
    ----------
    catalogue
        A catalogue without `position_columns`.
    """
    if names := catalogue.non_numeric_position_columns:
        return f"Columns {names[0]!r} and {names[1]!r} of {catalogue.label} must hold numbers. Convert them to degrees."
    candidates = ", ".join(map(repr, find_unrecognized_positions(catalogue)[:6]))
    hint = f" It has {candidates}." if candidates else ""
    return f"No positions were found in {catalogue.label}.{hint} Name their columns with ra_col and dec_col."


def report_missing_positions(catalogue: Catalogue, consequence: str, log_level: int = logging.INFO) -> None:
    """Log a message if a catalogue has no positions.

    Parameters
    ----------
    catalogue
        The catalogue to check.
    consequence
        A sentence on the effect of the missing positions, which is appended to the message.
    log_level
        The logging level. `logging.WARNING` is used instead if there are unrecognized position columns.
    """
    if not catalogue.position_columns:
        log_level = logging.WARNING if find_unrecognized_positions(catalogue) else log_level
        log.log(log_level, "%s %s", describe_missing_positions(catalogue), consequence)
