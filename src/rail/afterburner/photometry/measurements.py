"""Decoding and encoding of photometry columns: units, non-detections and unobserved bands."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.photometry.galaxies import NANOJANSKY_ZERO_POINT, POGSON_FACTOR, Galaxies, to_flux
from rail.afterburner.utils.arrays import Array, Columns
from rail.afterburner.utils.options import Options, convert_option_value, option, validate_option_value

MAX_BANDS = 64
NO_COLUMN = "none"
ZERO_POINTS_BY_UNIT = {"nJy": 31.4, "uJy": 23.9, "mJy": 16.4, "Jy": 8.9, "nanomaggy": 22.5, "maggy": 0.0, "cgs": -48.6}
GENERIC_FLUX_UNIT = "flux"
UNIT_NAMES = ("mag", *ZERO_POINTS_BY_UNIT, GENERIC_FLUX_UNIT)
MAX_ZERO_POINT = 100.0
MAX_EXTINCTION_COEFFICIENT = 20.0  # The far-ultraviolet coefficient is about 8.
PLAUSIBLE_MAGNITUDE_RANGE = (5.0, 35.0)
VALID_MAGNITUDE_RANGE = (5.0, 60.0)
NON_DETECTION_SENTINELS = (99.0, 99.9, 99.99, 99.999, np.inf)
NOT_OBSERVED_SENTINELS = (-99.0, -99.9, -99.99, -100.0, -999.0, -9999.0, np.nan)
# Fluxes span orders of magnitude: if nearly all of at least this many values are in this range, they are magnitudes.
MAGNITUDE_LIKE_RANGE, MIN_UNIT_CHECK_VALUES = (12.0, 32.0), 30
MAX_FLOAT32 = float(np.finfo(np.float32).max)
# The error of a non-detection is interpreted as the 1σ depth if it is in this range.
LIMITING_MAGNITUDE_RANGE = (15.0, 40.0)


@dataclass(frozen=True, kw_only=True)
class PhotometryOptions(Options):
    """The names, units and sentinel values of the photometry columns."""

    bands: tuple[str, ...] = option((), "Magnitude or flux columns, from blue to red. `name[2]` reads from a vector.")
    err_bands: tuple[str, ...] = option((), "Their error columns, in the same order. An empty list means no errors.")
    excluded_bands: tuple[str, ...] = option(
        (), "Bands to leave out, with their entries in per-band options. Training adds those that the survey lacks."
    )
    ref_band: str | None = option(None, "The band of the reference magnitude. Unset: the best measured band.")
    mag_limits: dict[str, float] | None = option(
        None, "Limiting magnitude by band. Missing limits are estimated from the training set.", within=(5, 60)
    )
    nondetect_val: float = option(99.0, "The value that marks a non-detection, besides 99, 99.99 and +inf.")
    nonobserved_val: float = option(-99.0, "The value that marks an unobserved band, besides −99, −999 and NaN.")
    unit: Any = option(
        None,
        f"Unit of the bands: {', '.join(UNIT_NAMES)}. `cgs` is erg/s/cm²/Hz, and `flux` has `flux_zero_point`. One for "
        "all bands, a list in band order, or {band: unit}. Unset: the unit in the file, or else mag.",
    )
    flux_zero_point: Any = option(
        None,
        "The AB magnitude of a flux of 1, such as 25 or 30. One for all bands, a list in band order, or {band: zero "
        "point}, with null for a band in another unit.",
    )
    inverse_variance: bool = option(False, "Whether `err_bands` hold inverse variances.")
    flag_bands: tuple[str, ...] | None = option(
        None,
        "For each band, a column that is true where it was not measured, or `none`. Unset: Rubin's flag columns.",
    )
    ebv_col: str | None = option(
        None, "The column of E(B−V) to deredden by, or `none`. Unset: `ebv`, if the bands are Rubin's columns."
    )
    extinction: Any = option(
        None,
        "Extinction per unit E(B−V): a list in band order, or {band: coefficient}. Unset: Rubin's values, or RAIL's.",
    )
    extra_features: tuple[str, ...] = option(
        (), "Additional input columns, such as a size or a total magnitude. Missing values are allowed."
    )
    size_col: str | None = option(
        None,
        "A survey column that tells point sources from galaxies, such as a radius or an extendedness, or `none`. It "
        "needs the population. Unset: Rubin's extendedness, if there is one.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= len(self.bands) <= MAX_BANDS:
            raise InputError(f"Option bands must name from 1 to {MAX_BANDS} columns, not {len(self.bands)}.")
        if len(self.err_bands) not in (0, len(self.bands)):
            raise InputError(
                f"There are {len(self.bands)} bands but {len(self.err_bands)} err_bands. Give one column per band."
            )
        if len(set(self.columns)) < len(self.columns):
            raise InputError(f"Options bands and err_bands name a column twice: {', '.join(self.columns)}.")
        if self.ref_band is not None and self.ref_band not in self.bands:
            raise InputError(f"Option ref_band is {self.ref_band!r}, which is not among {', '.join(self.bands)}.")
        if self.flag_bands and len(self.flag_bands) != len(self.bands):
            raise InputError(
                f"There are {len(self.bands)} bands but {len(self.flag_bands)} flag_bands. Give one column per band."
            )
        if len(self.bands) + len(self.extra_features) > MAX_BANDS:
            raise InputError(
                f"Options bands and extra_features may name up to {MAX_BANDS} columns together, "
                f"not {len(self.bands) + len(self.extra_features)}."
            )
        if len({*self.columns, *self.extra_features}) < len(self.columns) + len(self.extra_features):
            raise InputError(
                f"Option extra_features names a column twice, or one of bands or err_bands: "
                f"{', '.join(self.extra_features)}."
            )
        if self.extinction is not None:
            object.__setattr__(self, "extinction", self._parse_extinction())
        object.__setattr__(self, "unit", self._parse_per_band("unit", _parse_unit_name))
        object.__setattr__(self, "flux_zero_point", self._parse_per_band("flux_zero_point", _parse_zero_point))

    @property
    def columns(self) -> tuple[str, ...]:
        """Names of the band columns, followed by those of the error columns."""
        return self.bands + self.err_bands

    def _parse_per_band(self, option_name: str, parse_value: Callable[[Any], Any]) -> Any:
        """Return an option as None, as one value for all bands, or as {band: value} without the unset bands."""
        values = getattr(self, option_name)
        if isinstance(values, str) and "," in values:
            values = [value.strip() for value in values.split(",")]
        if isinstance(values, str) or not np.iterable(values):
            return None if values is None else parse_value(values)
        if not isinstance(values, Mapping):
            if len(values := list(values)) != len(self.bands):
                raise InputError(
                    f"Option {option_name} has {len(values)} values, but there are {len(self.bands)} bands."
                )
            values = dict(zip(self.bands, values, strict=True))
        for band in values.keys() - set(self.bands):
            raise InputError(f"Option {option_name} names {band!r}, which is not among {', '.join(self.bands)}.")
        return {band: parse_value(values[band]) for band in self.bands if values.get(band) not in (None, "null", "")}

    def _parse_extinction(self) -> dict[str, float]:
        """Return `extinction` as {band: coefficient}. Additional bands, as in a catalog tag, are ignored."""
        if isinstance(self.extinction, Mapping):
            by_band = convert_option_value("extinction", self.extinction, dict[str, float])
        elif len(coefficients := convert_option_value("extinction", self.extinction, tuple[float, ...])) == len(
            self.bands
        ):
            by_band = dict(zip(self.bands, coefficients, strict=True))
        else:
            raise InputError(
                f"Option extinction has {len(coefficients)} coefficients, but there are {len(self.bands)} bands."
            )
        if not all(0 <= value <= MAX_EXTINCTION_COEFFICIENT for value in by_band.values()):
            raise InputError(
                f"Option extinction must be from 0 to {MAX_EXTINCTION_COEFFICIENT:g}, not {self.extinction!r}."
            )
        return {band: by_band[band] for band in self.bands if band in by_band}


def _parse_unit_name(value: Any) -> str:
    name: str = convert_option_value("unit", value, str)
    validate_option_value("unit", name, choices=UNIT_NAMES)
    return name


def _parse_zero_point(value: Any) -> float:
    zero_point: float = convert_option_value("flux_zero_point", value, float)
    validate_option_value("flux_zero_point", zero_point, within=(-MAX_ZERO_POINT, MAX_ZERO_POINT))
    return zero_point


@dataclass(frozen=True)
class BandColumns:
    """The columns and units of one band in one catalogue.

    Attributes
    ----------
    value_column, error_column
        Column names. `error_column` is None if the catalogue has no errors.
    zero_point
        AB magnitude of a flux of 1, or None if the values are magnitudes.
    value_scale
        Factor that converts the values to magnitudes, such as 0.001 for mmag. It is 1 for fluxes.
    error_scale
        Factor that converts the errors to magnitudes, or to the unit of the fluxes.
    is_inverse_variance
        Whether `error_column` holds inverse variances.
    flag_columns
        Names of the columns that are true where the band was not measured.
    """

    value_column: str
    error_column: str | None
    zero_point: float | None = None
    value_scale: float = 1.0
    error_scale: float = 1.0
    is_inverse_variance: bool = False
    flag_columns: tuple[str, ...] = ()

    def to_magnitudes(self, values: Array) -> Array:
        """Convert values of this band to AB magnitudes.

        Parameters
        ----------
        values
            Detections, in the unit of `value_column`.
        """
        return self.value_scale * values if self.zero_point is None else self.zero_point - 2.5 * np.log10(values)


def decode_photometry(columns: Columns, bands: Sequence[BandColumns | None], options: PhotometryOptions) -> Galaxies:
    """Convert catalogue columns to fluxes and flux errors in nJy.

    Parameters
    ----------
    columns
        Catalogue columns by name.
    bands
        Columns and units of each band. None for a band that was not observed.
    options
        Provides the sentinels `nondetect_val` and `nonobserved_val`.
    """
    flux = np.full((len(bands), len(next(iter(columns.values())))), np.nan)
    errors = np.full_like(flux, np.nan)
    with np.errstate(all="ignore"):
        for index, band in enumerate(bands):
            if band is not None:
                flux[index], errors[index] = _decode_band(columns, band, options)
    return Galaxies(flux.T, errors.T)


def _decode_band(columns: Columns, band: BandColumns, options: PhotometryOptions) -> tuple[Array, Array]:
    """Return one band's fluxes and flux errors in nJy."""
    values, undetected, unobserved = _classify_values(columns[band.value_column], band, options)
    errors = (
        np.ma.filled(columns[band.error_column].astype(float), np.nan)
        if band.error_column
        else np.full(len(values), np.nan)
    )
    for name in band.flag_columns:
        unobserved |= np.nan_to_num(np.ma.filled(columns[name], 0)) != 0
    if band.is_inverse_variance:
        unobserved |= errors == 0
        errors **= -0.5
    errors *= band.error_scale
    if band.zero_point is None:
        flux = to_flux(band.value_scale * values)
        # RAIL's catalogues give the 1σ depth as the error of a non-detection.
        depths = errors[undetected]
        errors *= flux / POGSON_FACTOR
        errors[undetected] = np.where(
            (depths > LIMITING_MAGNITUDE_RANGE[0]) & (depths < LIMITING_MAGNITUDE_RANGE[1]), to_flux(depths), np.nan
        )
        flux[undetected] = 0
    else:
        # A non-positive flux without a valid error is a catalogue's fill value, not a non-detection.
        if band.error_column:
            unobserved |= (values <= 0) & ~((errors > 0) & (errors < np.inf))
        nanojansky_per_unit = 10 ** (0.4 * (NANOJANSKY_ZERO_POINT - band.zero_point))
        flux = np.where(_matches_sentinel(values, options.nondetect_val) & undetected, 0, values * nanojansky_per_unit)
        errors *= nanojansky_per_unit
    is_valid = undetected | ((flux < to_flux(VALID_MAGNITUDE_RANGE[0])) & (flux > to_flux(VALID_MAGNITUDE_RANGE[1])))
    flux[unobserved | ~is_valid] = errors[unobserved | ~is_valid] = np.nan
    return flux, errors


def encode_photometry(
    flux: Array, errors: Array, zero_point: float, bands: Sequence[BandColumns], options: PhotometryOptions
) -> Columns:
    """Convert fluxes to catalogue columns.

    Parameters
    ----------
    flux, errors
        Fluxes and flux errors, shape (rows, bands), with a flux of NaN for an unobserved band.
    zero_point
        AB magnitude of a `flux` of 1.
    bands
        Output columns and units of each band.
    options
        Provides the sentinels `nondetect_val` and `nonobserved_val`.
    """
    columns = {}
    with np.errstate(all="ignore"):
        for index, band in enumerate(bands):
            values, band_errors = flux[:, index], errors[:, index]
            if band.zero_point is None:
                # RAIL's estimators expect the 1σ depth as the error of a non-detection.
                band_errors = np.where(
                    values > 0, POGSON_FACTOR * band_errors / values, zero_point - 2.5 * np.log10(band_errors)
                )
                values = np.where(
                    values > 0, (zero_point - 2.5 * np.log10(values)) / band.value_scale, options.nondetect_val
                )
            else:
                values, band_errors = np.array([values, band_errors]) * 10 ** (0.4 * (band.zero_point - zero_point))
            columns[band.value_column] = np.where(np.isnan(flux[:, index]), options.nonobserved_val, values)
            if band.error_column:
                columns[band.error_column] = (band_errors / band.error_scale) ** (-2 if band.is_inverse_variance else 1)
    return columns


def check_units(columns: Columns, bands: Sequence[BandColumns | None], options: PhotometryOptions, source: str) -> None:
    """Raise `InputError` if the values of a band are implausible in its unit.

    Parameters
    ----------
    columns
        Sample of catalogue rows.
    bands
        Columns and units of each band. Entries that are None are skipped.
    options
        Provides the sentinels `nondetect_val` and `nonobserved_val`.
    source
        Name of the catalogue, for error messages.
    """
    magnitude_like = []
    for band in filter(None, bands):
        values, undetected, unobserved = _classify_values(columns[band.value_column], band, options)
        values = values[~undetected & ~unobserved & (values != 0) & (values != 9999)]
        magnitudes = band.to_magnitudes(values)
        implausible_count = np.count_nonzero(
            (magnitudes < PLAUSIBLE_MAGNITUDE_RANGE[0]) | (magnitudes > PLAUSIBLE_MAGNITUDE_RANGE[1])
        )
        if implausible_count > 1 + 0.2 * len(values):
            raise InputError(
                f"Column {band.value_column!r} of {source} does not look like values in "
                f"{'mag' if band.zero_point is None else 'its unit of flux'}: {implausible_count} of {len(values)} "
                f"are outside magnitudes {PLAUSIBLE_MAGNITUDE_RANGE[0]:g} to {PLAUSIBLE_MAGNITUDE_RANGE[1]:g}. "
                "For fluxes, set flux_zero_point to the AB magnitude of a flux of 1, as the catalogue's documentation "
                f"gives it, or set unit to one of {', '.join(ZERO_POINTS_BY_UNIT)}. Both take a value for each band. "
                "For placeholders, set nondetect_val or nonobserved_val."
            )
        if band.zero_point is not None:
            magnitude_like.append((values > MAGNITUDE_LIKE_RANGE[0]) & (values < MAGNITUDE_LIKE_RANGE[1]))
    if sum(map(len, magnitude_like)) >= MIN_UNIT_CHECK_VALUES and np.concatenate(magnitude_like).mean() > 0.95:
        raise InputError(f"The bands of {source} are read as fluxes, but look like magnitudes. Set unit to mag.")


def decode_extra_feature(column: Array, options: PhotometryOptions) -> Array:
    """Convert an extra feature to floats, with NaN for masked, sentinel and fill values.

    Parameters
    ----------
    column
        Catalogue column, optionally masked.
    options
        Provides the sentinel `nonobserved_val`.
    """
    values = np.ma.filled(column.astype(float), np.nan)
    is_missing = (np.abs(values) >= MAX_FLOAT32) | _matches_sentinel(
        values, options.nonobserved_val, *NOT_OBSERVED_SENTINELS
    )
    return np.where(is_missing, np.nan, values)


def _classify_values(column: Array, band: BandColumns, options: PhotometryOptions) -> tuple[Array, Array, Array]:
    """Return a column's values, the mask of non-detections and the mask of unobserved values."""
    values = np.asarray(np.ma.getdata(column), float)
    rounded = _round_to_single(values)
    is_user_sentinel = _matches_sentinel(rounded, options.nondetect_val)
    unobserved = _matches_sentinel(rounded, options.nonobserved_val, *NOT_OBSERVED_SENTINELS)
    if band.zero_point is None:
        unobserved &= ~is_user_sentinel
        undetected = is_user_sentinel | (_matches_sentinel(rounded, *NON_DETECTION_SENTINELS) & ~unobserved)
    else:
        undetected = is_user_sentinel & ~(values > 0)  # A positive sentinel such as 99 is a valid flux.
        unobserved &= ~undetected
        undetected |= (values <= 0) & ~unobserved
    # Some writers fill a missing value with the largest number of its type.
    is_fill_value = np.isfinite(values) & (np.abs(values) >= MAX_FLOAT32) & ~is_user_sentinel
    unobserved |= np.ma.getmaskarray(column) | is_fill_value
    return values, undetected & ~unobserved, unobserved


def _matches_sentinel(values: Array, *sentinels: float) -> Array:
    """Test whether each value equals one of `sentinels` in single precision. NaN matches NaN."""
    rounded = values if values.dtype == np.float32 else _round_to_single(values)
    return np.logical_or.reduce(
        [np.isnan(rounded) if np.isnan(value) else rounded == value for value in _round_to_single(np.array(sentinels))]
    )


def _round_to_single(values: Array) -> Array:
    """Round to single precision, in which many files store sentinels. A finite value stays finite."""
    return np.where(np.isinf(values), values, values.clip(-MAX_FLOAT32, MAX_FLOAT32)).astype(np.float32)
