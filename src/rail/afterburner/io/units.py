"""Parsing the photometric and angular units of catalogue columns."""

import re
import warnings
from dataclasses import dataclass

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.photometry.measurements import GENERIC_FLUX_UNIT, ZERO_POINTS_BY_UNIT, PhotometryOptions

EMPTY_UNIT_STRINGS = ("", "-", "--", "---", "none", "unitless", "dimensionless")
# Case-insensitive spellings that archives use and astropy does not recognize. Each is unambiguous.
UNIT_ALIAS_PATTERNS = {
    r"mag\s*[(_]\s*ab\s*\)?|ab[ _]?mag(nitude)?s?|ab|mag(nitude)?s?": "mag",
    r"millimag(nitude)?s?|mmags?": "mmag",
    r"(nano|n)(jansk(y|ys|ies)|jy)": "nJy",
    r"(micro|mu|u|µ|μ)(jansk(y|ys|ies)|jy)": "uJy",
    r"milli(jansk(y|ys|ies)|jy)": "mJy",
    r"jansk(y|ys|ies)|jy": "Jy",
    r"nanomagg(y|ys|ie|ies)|nmgy": (
        f"{10 ** (-0.4 * (ZERO_POINTS_BY_UNIT['nanomaggy'] - ZERO_POINTS_BY_UNIT['Jy']))!r} Jy"
    ),
    r"magg(y|ys|ie|ies)|mgy": f"{10 ** (0.4 * ZERO_POINTS_BY_UNIT['Jy'])!r} Jy",
}
DEGREES_PER_UNIT = {r"deg.*|d|°": 1.0, r"rad(ians?)?": 180 / np.pi, r"h|hrs?|hours?|hourangle": 15.0}


@dataclass(frozen=True)
class PhotometricUnit:
    """The unit of a band or of its errors.

    Attributes
    ----------
    is_flux
        True for a flux density, False for an AB magnitude.
    scale
        The size of the unit in Jy or in magnitudes. For an inverse variance, that of the corresponding error.
    is_inverse_variance
        Whether the column holds 1 / error².
    """

    is_flux: bool
    scale: float
    is_inverse_variance: bool = False

    @classmethod
    def from_name(cls, name: str) -> "PhotometricUnit":
        """Return a named unit.

        Parameters
        ----------
        name
            "mag", or a key of `ZERO_POINTS_BY_UNIT`.
        """
        return cls(False, 1.0) if name == "mag" else cls.from_zero_point(ZERO_POINTS_BY_UNIT[name])

    @classmethod
    def from_zero_point(cls, zero_point: float) -> "PhotometricUnit":
        """Return the flux unit with a given zero point.

        Parameters
        ----------
        zero_point
            The AB magnitude of a flux of 1.
        """
        return cls(True, 10 ** (0.4 * (ZERO_POINTS_BY_UNIT["Jy"] - zero_point)))

    def __str__(self) -> str:
        return self.name or f"{self.scale!r} {'Jy' if self.is_flux else 'mag'}"

    @property
    def zero_point(self) -> float | None:
        """The AB magnitude of a flux of 1, or None for magnitudes."""
        return round(ZERO_POINTS_BY_UNIT["Jy"] - 2.5 * float(np.log10(self.scale)), 9) if self.is_flux else None

    @property
    def name(self) -> str | None:
        """The choice of the option `unit` that equals this unit within 0.1%, or None."""
        units = {name: PhotometricUnit.from_name(name) for name in ("mag", *ZERO_POINTS_BY_UNIT)}
        matching_names = (name for name, unit in units.items() if abs(unit.scale / self.scale - 1) < 1e-3)
        return next((name for name in matching_names if units[name].is_flux == self.is_flux), None)


def is_unit_stated(text: str) -> bool:
    """Test whether `text` states a unit, that is, whether it is not one of `EMPTY_UNIT_STRINGS`.

    Parameters
    ----------
    text
        A column's unit string. Letter case and surrounding whitespace are ignored.
    """
    return text.strip().lower() not in EMPTY_UNIT_STRINGS


def parse_unit(text: str) -> PhotometricUnit | None:
    """Parse an AB magnitude, a flux density or the inverse variance of either. Return None for any other unit.

    Parameters
    ----------
    text
        A unit string in astropy's syntax, which may use the aliases in `UNIT_ALIAS_PATTERNS`.
    """
    if text in ("mag", *ZERO_POINTS_BY_UNIT):
        return PhotometricUnit.from_name(text)
    from astropy import units

    normalized_text, aliases = text.strip(), {}
    for (pattern, definition), letter in zip(UNIT_ALIAS_PATTERNS.items(), "abcdefgh", strict=True):
        aliases[f"alias{letter}"] = units.Unit(definition)
        normalized_text = re.sub(
            rf"(?<![^\W\d])({pattern})(?![^\W\d]|\()", f"alias{letter}", normalized_text, flags=re.IGNORECASE
        )
    with units.add_enabled_aliases(aliases), warnings.catch_warnings():
        warnings.simplefilter("ignore", units.UnitsWarning)  # Style warnings, such as for multiple slashes.
        unit = units.Unit(normalized_text, parse_strict="silent")
    for base in (units.mag, units.Jy):
        for power in (1, -2):
            if unit.is_equivalent(base**power):
                return PhotometricUnit(base is units.Jy, float(unit.to(base**power) ** (1 / power)), power < 0)
    return None


def get_option_unit(options: PhotometryOptions, band: str) -> PhotometricUnit | None:
    """Return the unit that the options set for a band, or None if they set none.

    Parameters
    ----------
    options
        Gives `unit` and `flux_zero_point`. They must agree, unless only `unit` is per band, which then takes
        precedence.
    band
        The band's key in per-band option values.
    """
    name, zero_point = (
        value.get(band) if isinstance(value, dict) else value for value in (options.unit, options.flux_zero_point)
    )
    if name in (None, GENERIC_FLUX_UNIT):
        if name and zero_point is None:
            raise InputError(
                f"Option unit is {GENERIC_FLUX_UNIT} for {band!r}, so flux_zero_point must be set for it too."
            )
        return None if zero_point is None else PhotometricUnit.from_zero_point(zero_point)
    is_more_specific = isinstance(options.unit, dict) and not isinstance(options.flux_zero_point, dict)
    if zero_point not in (None, ZERO_POINTS_BY_UNIT.get(name)) and not is_more_specific:
        raise InputError(
            f"Options unit ({name}) and flux_zero_point ({zero_point:g}) contradict each other for {band!r}. "
            "Set one of them for each band."
        )
    return PhotometricUnit.from_name(name)


def parse_angle_unit(text: str) -> float | None:
    """Return the size of an angular unit in degrees: 1 if no unit is stated, and None if it is not an angle.

    Parameters
    ----------
    text
        The unit string of a position column.
    """
    if not is_unit_stated(text):
        return 1.0
    for pattern, degrees in DEGREES_PER_UNIT.items():
        if re.fullmatch(pattern, text.strip(), re.IGNORECASE):
            return degrees
    from astropy import units

    unit = units.Unit(text, parse_strict="silent")
    return float(unit.to(units.deg)) if unit.is_equivalent(units.deg) else None
