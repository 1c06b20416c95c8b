"""Validate and decode a catalogue's photometry."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io import adapted_catalogue, rubin
from rail.afterburner.io.band_exclusion import list_excluded_columns, remove_untrained_bands
from rail.afterburner.io.catalogue import Catalogue
from rail.afterburner.io.dust import find_common_extinction_correction
from rail.afterburner.io.formats import FILE_INDEX_COLUMN, MultiFileCatalogue
from rail.afterburner.io.settings import PHOTOMETRY_FORMAT_OPTIONS, UNIT_OPTIONS, Settings, SurveyColumnOptions
from rail.afterburner.io.units import PhotometricUnit, get_option_unit, is_unit_stated, parse_unit
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.measurements import (
    NO_COLUMN,
    ZERO_POINTS_BY_UNIT,
    BandColumns,
    PhotometryOptions,
    check_units,
    decode_extra_feature,
    decode_photometry,
)
from rail.afterburner.utils.arrays import Columns, take_rows
from rail.afterburner.utils.options import convert_option_value

UNIT_CHECK_ROWS = 10_000

log = logging.getLogger(__name__)


def resolve_training_photometry_options(catalogue: Catalogue, settings: Settings) -> PhotometryOptions:
    """Return the photometry options for training.

    Rubin's native columns are used if `bands` is unset and the catalogue has none of RAIL's default bands. The bands
    that SurveyAdapter excluded from the catalogue remain excluded.

    Parameters
    ----------
    catalogue
        The training catalogue.
    settings
        The stage's options.
    """
    for name in settings.get_options(PhotometryOptions).excluded_bands:
        catalogue.require_column(name, "excluded_bands")
    settings = settings.exclude_bands(adapted_catalogue.read_excluded_bands(catalogue))
    options = settings.get_options(PhotometryOptions)
    if (
        "bands" in settings.user_options
        or any(map(catalogue.has_column, options.bands))
        or not (rubin_bands := rubin.find_band_columns(catalogue))
    ):
        return options
    return (settings | {"bands": rubin_bands, "err_bands": [f"{name}Err" for name in rubin_bands]}).get_options(
        PhotometryOptions
    )


class PhotometryReader:
    """A decoder of a catalogue's photometry. The constructor validates the columns and their units.

    Parameters
    ----------
    catalogue
        The table to read.
    options
        The bands, and their format in the training set.
    user_options
        The options that the user set for this catalogue. They take precedence over the catalogue's unit metadata,
        which takes precedence over `options`.
    """

    def __init__(self, catalogue: Catalogue, options: PhotometryOptions, user_options: Mapping[str, Any]) -> None:
        band_columns = SurveyColumnOptions.from_mapping(user_options).band_columns or {}
        self.excluded_columns = list_excluded_columns(user_options, options.excluded_bands)
        """The band and error columns of `excluded_bands`, which are not read."""
        self._user_options = user_options = remove_untrained_bands(user_options, options)
        self._format_options = _override_options(options, user_options, band_columns)
        self._default_units = [
            get_option_unit(options, band) or PhotometricUnit.from_name("mag") for band in options.bands
        ]
        is_unit_set = user_options.keys() & set(UNIT_OPTIONS)
        self._option_units = [
            get_option_unit(self._format_options, band) if is_unit_set else None for band in options.bands
        ]
        aliases = rubin.get_column_aliases(catalogue, options.bands, options.err_bands) | band_columns
        self.column_aliases = aliases | dict.fromkeys(self.excluded_columns)
        """The catalogue's column name for each model column that it names differently, or None if it lacks one."""
        self._column_pairs = _resolve_column_pairs(
            self._format_options, {name: aliases[name] for name in aliases.keys() - set(self.excluded_columns)}
        )
        features = {name: self.column_aliases.get(name, name) for name in options.extra_features}
        self._feature_columns = {name: column for name, column in features.items() if column}
        self._schema_index_by_file = (
            catalogue.representative_indices if isinstance(catalogue, MultiFileCatalogue) else np.zeros(1, int)
        )
        schemas = catalogue.schema_representatives if isinstance(catalogue, MultiFileCatalogue) else {0: catalogue}
        self._bands_by_schema = {file_index: self._resolve_bands(file) for file_index, file in schemas.items()}

        self.bands = self._bands_by_schema[0]
        """Each band's column layout, or None for an absent band. For multiple files, the first file's layout."""
        self._extinction = find_common_extinction_correction(
            list(schemas.values()),
            self._format_options,
            [values for values, _ in self._column_pairs],
            self._feature_columns,
        )
        self.required_columns = [name for pair in self._column_pairs for name in pair if name]
        """The columns that `decode_photometry` needs."""
        present_bands = [band for bands in self._bands_by_schema.values() for band in bands if band]
        self.required_columns += [
            *dict.fromkeys(name for band in present_bands for name in band.flag_columns),
            *self._feature_columns.values(),
        ]
        self.required_columns += [self._extinction.ebv_column] if self._extinction else []
        if len(schemas) > 1:
            self.required_columns.append(FILE_INDEX_COLUMN)
        self.options = replace(
            self._format_options,
            **self._get_unit_options(),
            inverse_variance=all(band.is_inverse_variance for band in present_bands),
        )
        """The options that a model stores, as defaults for surveys without unit metadata or user options."""

    def check_extinction(self, catalogue: Catalogue) -> None:
        """Raise `InputError` if the photometry must be dereddened but no row has a valid E(B−V).

        Parameters
        ----------
        catalogue
            The complete catalogue.
        """
        if self._extinction:
            self._extinction.check_ebv_values(catalogue)

    def _get_unit_options(self) -> dict[str, Any]:
        """Return the options `unit` and `flux_zero_point` of the bands on whose unit all files agree."""
        units = {}
        for band, layouts in zip(
            self._format_options.bands, zip(*self._bands_by_schema.values(), strict=True), strict=True
        ):
            if len(distinct_units := {get_column_unit(columns) for columns in layouts if columns}) == 1:
                units[band] = distinct_units.pop()
        names = {band: unit.name for band, unit in units.items() if unit.name}
        zero_points = {band: unit.zero_point for band, unit in units.items() if unit.is_flux and not unit.name}
        if len(names) == sum(band is not None for band in self.bands) and len(set(names.values())) == 1:
            return {"unit": next(iter(names.values())), "flux_zero_point": None}
        return {"unit": names or None, "flux_zero_point": zero_points or None}

    def decode_photometry(self, columns: Columns) -> Galaxies:
        """Decode a chunk's photometry and extra features, and deredden them if required.

        Parameters
        ----------
        columns
            The chunk's `required_columns`.
        """
        galaxies = decode_photometry(columns, self.bands, self._format_options)
        for file_index, bands in list(self._bands_by_schema.items())[1:]:
            rows = np.flatnonzero(self._schema_index_by_file[columns[FILE_INDEX_COLUMN]] == file_index)
            file_galaxies = decode_photometry(take_rows(columns, rows), bands, self._format_options)
            galaxies.flux[rows] = file_galaxies.flux
            galaxies.flux_errors[rows] = file_galaxies.flux_errors
        features = {
            name: decode_extra_feature(columns[column], self._format_options)
            for name, column in self._feature_columns.items()
        }
        galaxies = replace(galaxies, extra_features=features)
        return self._extinction.deredden_galaxies(galaxies, columns) if self._extinction else galaxies

    @property
    def has_extinction_correction(self) -> bool:
        """Whether `decode_photometry` corrects for Galactic extinction."""
        return self._extinction is not None

    def build_auxiliary_columns(self, galaxies: Galaxies) -> Columns:
        """Build the extra-feature, flag and E(B−V) columns of a catalogue that stores decoded photometry.

        A flag is true only where the flux is NaN. E(B−V) is zero, so that the correction is not applied twice.

        Parameters
        ----------
        galaxies
            The result of `decode_photometry`.
        """
        columns = {
            column: galaxies.extra_features.get(name, np.full(len(galaxies), np.nan))
            for name, column in self._feature_columns.items()
        }
        columns |= {
            name: np.isnan(galaxies.flux[:, index])
            for bands in self._bands_by_schema.values()
            for index, band in enumerate(bands)
            for name in (band.flag_columns if band else ())
        }
        return columns | ({self._extinction.ebv_column: np.zeros(len(galaxies))} if self._extinction else {})

    def _resolve_bands(self, catalogue: Catalogue) -> list[BandColumns | None]:
        """Validate the columns and units of `catalogue`, and return each band's layout, or None if it is absent."""
        names = [name for pair in self._column_pairs for name in pair if name]
        for model_name, (value_column, error_column) in zip(
            self._format_options.bands, self._column_pairs, strict=True
        ):
            remedy = f"or, for a survey, set band_columns to its column name, or to {{{model_name}: null}} if absent"
            for option_name, name in (("bands", value_column), ("err_bands", error_column)):
                if name:
                    catalogue.require_column(name, f"{option_name} {remedy}", names)
        if not catalogue.has_distinct_columns(names):
            raise InputError(f"{catalogue.label} has one column for two of {', '.join(names)}. Check bands.")
        bands = [
            self._resolve_band_columns(catalogue, index, value_column, error_column) if value_column else None
            for index, (value_column, error_column) in enumerate(self._column_pairs)
        ]
        for name in self._feature_columns.values():
            catalogue.require_column(
                name, "extra_features or, for a survey that names it otherwise or lacks it, band_columns"
            )
        bands = [
            band and replace(band, flag_columns=self._find_flag_columns(catalogue, index, band))
            for index, band in enumerate(bands)
        ]
        check_units(catalogue.read(names, UNIT_CHECK_ROWS), bands, self._format_options, catalogue.label)
        for band, option_unit in zip(bands, self._option_units, strict=True):
            unit_text = catalogue.get_unit(band.value_column) if band and option_unit else ""
            if (
                band
                and is_unit_stated(unit_text)
                and (stated_unit := parse_unit(unit_text))
                and str(stated_unit) != str(option_unit)
            ):
                log.warning(
                    "%s has %r in %s, but the option unit takes precedence.",
                    catalogue.label,
                    band.value_column,
                    unit_text,
                )
        return bands

    def _find_flag_columns(self, catalogue: Catalogue, index: int, band: BandColumns) -> tuple[str, ...]:
        flag_bands = self._format_options.flag_bands
        if flag_bands is None:
            return rubin.find_flag_columns(band.value_column, catalogue)
        flag_column = self.column_aliases.get(flag_bands[index], flag_bands[index]) if flag_bands else None
        if flag_column is None or flag_column == NO_COLUMN:
            return ()
        catalogue.require_column(flag_column, "flag_bands")
        return (flag_column,)

    def _resolve_band_unit(self, catalogue: Catalogue, index: int, name: str) -> PhotometricUnit:
        """Return the unit of column `name`: from user options, unit metadata, Rubin's naming or the training set."""
        if option_unit := self._option_units[index]:
            return option_unit
        rubin_unit = rubin.get_measurement_unit(name)
        unit = self._parse_column_unit(catalogue, index, name) or (
            PhotometricUnit.from_name(rubin_unit) if rubin_unit else self._default_units[index]
        )
        if unit.is_inverse_variance:
            raise InputError(
                f"Column {name!r} of {catalogue.label} is in {catalogue.get_unit(name)}, a unit of inverse variance. "
                "Check bands."
            )
        return unit

    def _resolve_band_columns(
        self, catalogue: Catalogue, index: int, value_column: str, error_column: str | None
    ) -> BandColumns:
        """Return the layout of band `index`, with the scale factors of its values and errors."""
        unit = self._resolve_band_unit(catalogue, index, value_column)
        band = BandColumns(value_column, error_column, unit.zero_point, 1.0 if unit.is_flux else unit.scale)
        if error_column is None:
            return band
        error_unit = self._parse_column_unit(catalogue, index, error_column)
        # Some writers give an error or an inverse variance the unit of its band, whatever that is.
        if error_unit is None or catalogue.get_unit(error_column) == catalogue.get_unit(value_column):
            inherits_inverse_variance = (
                self._format_options.inverse_variance
                and error_unit is None
                and unit.is_flux == self._default_units[index].is_flux
            )
            is_inverse_variance = (
                self._format_options.inverse_variance
                if "inverse_variance" in self._user_options
                else inherits_inverse_variance
            )
            return replace(band, error_scale=band.value_scale, is_inverse_variance=is_inverse_variance)
        if error_unit.is_flux != unit.is_flux:
            raise InputError(
                f"{catalogue.label} has the errors {error_column!r} in {catalogue.get_unit(error_column)}, but "
                f"{value_column!r} is read as {'a flux' if unit.is_flux else 'a magnitude'}. Check err_bands and unit."
            )
        scale = error_unit.scale / unit.scale if unit.is_flux else error_unit.scale
        return replace(band, error_scale=scale, is_inverse_variance=error_unit.is_inverse_variance)

    def _parse_column_unit(self, catalogue: Catalogue, index: int, name: str) -> PhotometricUnit | None:
        """Parse the unit metadata of column `name`. Return None if it is absent, or unknown but overridden."""
        unit_text = catalogue.get_unit(name)
        if not is_unit_stated(unit_text):
            return None
        unit = parse_unit(unit_text)
        if unit is None and self._option_units[index] is None:
            raise InputError(
                f"Column {name!r} of {catalogue.label} is in {unit_text!r}, which is not a recognised unit of AB "
                "magnitude or flux density. Convert it, or set unit to its equivalent: "
                f"mag, {', '.join(ZERO_POINTS_BY_UNIT)}. For counts, set flux_zero_point."
            )
        return unit


def get_column_unit(band: BandColumns) -> PhotometricUnit:
    """Return the unit in which a band's values are read.

    Parameters
    ----------
    band
        The band's column layout.
    """
    return (
        PhotometricUnit(False, band.value_scale)
        if band.zero_point is None
        else PhotometricUnit.from_zero_point(band.zero_point)
    )


def _override_options(
    options: PhotometryOptions, user_options: Mapping[str, Any], band_columns: Mapping[str, str | None]
) -> PhotometryOptions:
    """Return `options` with the `PHOTOMETRY_FORMAT_OPTIONS` in `user_options` applied.

    Per-band lists follow the order of `bands` in `user_options`. A mapping of units may be keyed by the catalogue's
    column names in `band_columns`.
    """
    overrides = {name: user_options[name] for name in PHOTOMETRY_FORMAT_OPTIONS if name in user_options}
    if overrides.keys() & set(UNIT_OPTIONS):
        model_names = {column: band for band, column in band_columns.items() if column not in options.bands}
        for name in UNIT_OPTIONS:
            value = overrides.get(name)
            overrides[name] = (
                {model_names.get(k, k): v for k, v in value.items()} if isinstance(value, Mapping) else value
            )
    band_order = convert_option_value("bands", user_options.get("bands", options.bands), tuple[str, ...])
    if band_order != options.bands and sorted(band_order) == sorted(options.bands):
        parsed = PhotometryOptions(bands=band_order, **overrides)
        overrides = {name: getattr(parsed, name) for name in overrides}
        if parsed.flag_bands:
            overrides["flag_bands"] = [parsed.flag_bands[band_order.index(band)] for band in options.bands]
    return replace(options, **overrides)


def _resolve_column_pairs(
    options: PhotometryOptions, column_aliases: dict[str, str | None]
) -> list[tuple[str | None, str | None]]:
    """Return each band's (value column, error column) in a catalogue, with None for an absent column."""
    valid_names = (*options.columns, *options.extra_features, *(options.flag_bands or ()))
    for name in column_aliases.keys() - set(valid_names):
        raise InputError(f"Option band_columns names {name!r}, which is not among {', '.join(valid_names)}.")
    errors = options.err_bands or [""] * len(options.bands)
    pairs = [
        (column_aliases.get(b, b), column_aliases.get(e, e) or None) for b, e in zip(options.bands, errors, strict=True)
    ]
    if not any(values for values, _ in pairs):
        raise InputError("Option band_columns leaves no band to read.")
    return [(values, errors) if values else (None, None) for values, errors in pairs]
