"""Resolution of the user's options and RAIL's defaults into option groups."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from rail.afterburner.errors import InputError
from rail.afterburner.io.band_exclusion import parse_names, remove_bands, remove_untrained_bands
from rail.afterburner.io.catalogue import DEFAULT_ID_COLUMNS, CatalogueOptions
from rail.afterburner.io.row_filters import parse_row_filter
from rail.afterburner.pdfs.grid_extension import extend_grid
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.options import Options, option, validate_option_names

UNIT_OPTIONS = ("unit", "flux_zero_point")
"""The options that state the bands' units together, so that setting one overrides both."""
PHOTOMETRY_FORMAT_OPTIONS = (
    *UNIT_OPTIONS,
    "inverse_variance",
    "nondetect_val",
    "nonobserved_val",
    "flag_bands",
    "ebv_col",
    "extinction",
)
"""The photometry options that describe a file, and so may differ between a training set and a survey."""


@dataclass(frozen=True, kw_only=True)
class RunOptions(Options):
    """Execution options. None of them changes the results."""

    chunk_size: int = option(
        10_000,
        "Maximum number of rows that a thread processes at once. Unset: up to 40,000 for a distilled model.",
        within=(1, 2**63),
    )
    progress: bool = option(True, "Report progress on standard error.")
    logging_level: int = option(
        30,
        "Minimum level of log messages other than progress. 40 hides both warnings and progress.",
        within=(0, 50),
    )


@dataclass(frozen=True, kw_only=True)
class SurveyColumnOptions(Options):
    """Options for a survey whose format differs from the training set's, and for survey-only columns."""

    band_columns: dict[str, str | None] | None = option(
        None, "The survey's column names, as {the model's column: the survey's}. Null for a band that it lacks."
    )
    for_survey: dict[str, Any] | None = option(
        None,
        "Options that apply to the survey and not to the spectra, such as {unit: nJy, id_col: objectId}: those of "
        f"the catalogue's layout, ra_col, dec_col, filters, {', '.join(PHOTOMETRY_FORMAT_OPTIONS)}.",
    )
    sample_weight_col: str | None = option(
        None,
        "The survey's lensing or clustering weights, which are used in thresholds, bins and n(z). NaN counts as 0. A "
        "weight that includes a shear response may be negative.",
    )
    bin_col: str | None = option(
        None,
        "The survey's own zero-based bin index, which replaces our bins. A negative or missing value is in no bin. The "
        "default confidence threshold is then 0.",
    )
    usable_if: dict[str, Any] | None = option(
        None,
        "Flag a survey's row, and never select it, unless each of these columns is in a range, or equal to a text or "
        "boolean value: {extendedness: [1, 1], detect_isPrimary: true}.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_option_names(
            self.for_survey or {},
            (*CatalogueOptions.get_field_types(), *PHOTOMETRY_FORMAT_OPTIONS, "ra_col", "dec_col", "filters"),
            " in for_survey",
        )
        object.__setattr__(self, "usable_if", parse_row_filter("usable_if", self.usable_if))


@dataclass(frozen=True)
class Settings:
    """The options that a user set. RAIL's shared parameters default to RAIL's values, and so follow its catalogue tags.

    Attributes
    ----------
    user_options
        The values by option name, as the user wrote them. Unset options are omitted.
    rail_defaults
        RAIL's defaults at the time a stage was constructed. If None, they are looked up on demand.
    """

    user_options: Mapping[str, Any]
    rail_defaults: Mapping[str, Any] | None = field(default=None, repr=False)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], groups: Iterable[type[Options]]) -> Self:
        """Build settings from the keyword arguments of a call.

        Parameters
        ----------
        keywords
            The option values by name. None means unset.
        groups
            The accepted option groups. A keyword that belongs to none of them raises `InputError`.
        """
        validate_option_names(keywords, [name for group in groups for name in group.get_field_types()])
        return cls({name: value for name, value in keywords.items() if value is not None})

    def __or__(self, overrides: Mapping[str, Any]) -> Self:
        return replace(self, user_options={**self.user_options, **overrides})

    def get_options[Group: Options](self, group: type[Group]) -> Group:
        """Resolve one option group from the user's options and RAIL's defaults.

        Parameters
        ----------
        group
            The class of the option group.
        """
        defaults, user_options = self._get_rail_defaults(group), self.user_options
        excluded_bands = parse_names(user_options, "excluded_bands")
        if group is PhotometryOptions and set(excluded_bands) & set(defaults["bands"]):
            user_options = {"bands": defaults["bands"], **user_options}
        user_options = remove_bands(user_options, excluded_bands)
        if group is PhotometryOptions:
            defaults |= _resolve_band_defaults(user_options, defaults) | {"extinction": _get_rail_extinction()}
        if group is CatalogueOptions:
            defaults["object_id_col"] = _find_custom_id_column(
                defaults.get("object_id_col"), _get_active_tag_id_column()
            )
        return group.from_mapping(defaults | user_options)

    def exclude_bands(self, bands: Iterable[str]) -> Self:
        """Return these settings with further `excluded_bands`.

        Parameters
        ----------
        bands
            The names of the band columns to leave out.
        """
        names = list(dict.fromkeys([*parse_names(self.user_options, "excluded_bands"), *bands]))
        return self | {"excluded_bands": names} if names else self

    def resolve_training_grid(self, redshift: Array, incoming_zmax: float = 0.0) -> GridOptions:
        """Return a new model's grid. Unless the user set `zmax`, here or in RAIL's defaults, it follows the inputs.

        Parameters
        ----------
        redshift, incoming_zmax
            As for `extend_grid`.
        """
        grid = self.get_options(GridOptions)
        if "zmax" in self.user_options or grid.zmax != GridOptions().zmax:
            return grid
        if "nzbins" in self.user_options:
            return replace(grid, zmax=extend_grid(GridOptions(), redshift, incoming_zmax).zmax)
        return extend_grid(grid, redshift, incoming_zmax)

    def override_trained_options[Group: Options](self, group: type[Group], trained_options: Options) -> Group:
        """Resolve one option group from the user's options, with a model's options as the defaults.

        Parameters
        ----------
        group
            The class of the option group.
        trained_options
            The options that the model was trained with.
        """
        return group.from_mapping(vars(trained_options) | dict(self.user_options))

    def to_training_settings(self) -> Self:
        """Return the settings for reading a training set, without the `SurveyColumnOptions`."""
        return replace(
            self,
            user_options={k: v for k, v in self.user_options.items() if k not in SurveyColumnOptions.get_field_types()},
        )

    def to_survey_settings(self, trained_id_col: str | None = None) -> Self:
        """Return the settings for reading a survey, with `for_survey` applied.

        Parameters
        ----------
        trained_id_col
            The training set's id column, which is also a candidate for the survey's.
        """
        survey_overrides = self.get_options(SurveyColumnOptions).for_survey or {}
        survey_overrides = {name: value for name, value in survey_overrides.items() if value is not None}
        overridden_names = UNIT_OPTIONS if survey_overrides.keys() & set(UNIT_OPTIONS) else ()
        user_options = {
            name: value for name, value in self.user_options.items() if name not in overridden_names
        } | survey_overrides
        if id_col := _find_custom_id_column(user_options.get("object_id_col"), trained_id_col) or trained_id_col:
            user_options["object_id_col"] = id_col
        return replace(self, user_options=user_options)

    def check_photometry_compatibility(self, trained_options: PhotometryOptions) -> None:
        """Raise `InputError` if the user's photometry options conflict with a model's. The order of bands is ignored.

        Parameters
        ----------
        trained_options
            The photometry options that the model was trained with.
        """
        applicable_options = remove_untrained_bands(self.user_options, trained_options)
        user_options = {name: value for name, value in applicable_options.items() if name not in UNIT_OPTIONS}
        unset_options = dict.fromkeys(("ref_band", "flag_bands", *UNIT_OPTIONS))
        requested_options = PhotometryOptions.from_mapping(
            {**vars(trained_options), "err_bands": (), **unset_options, **user_options}
        )
        error_columns = [
            dict(zip(options.bands, options.err_bands, strict=False))
            for options in (requested_options, trained_options)
        ]
        limits = [
            {band: (options.mag_limits or {}).get(band) for band in trained_options.bands}
            for options in (requested_options, trained_options)
        ]
        is_compatible = {
            "bands": set(requested_options.bands) == set(trained_options.bands),
            "excluded_bands": set(requested_options.excluded_bands).isdisjoint(trained_options.bands),
            "err_bands": error_columns[0] == error_columns[1],
            "ref_band": requested_options.ref_band == trained_options.ref_band,
            "size_col": requested_options.size_col == trained_options.size_col,
            "mag_limits": limits[0] == limits[1],
            "extra_features": set(requested_options.extra_features) == set(trained_options.extra_features),
        }
        for name in (name for name in is_compatible if name in user_options and not is_compatible[name]):
            raise InputError(
                f"Option {name} is {getattr(requested_options, name)}, but the model was trained with "
                f"{getattr(trained_options, name)}. "
                "Omit the option. If the survey has other names for the bands, or lacks one, set band_columns."
            )

    def get_rail_filters(self) -> dict[str, str]:
        """Return the filter of each of RAIL's default bands, which follow its catalogue tag."""
        from rail.core.common_params import SHARED_PARAMS

        bands, filters = (
            (self.rail_defaults or {}).get(name, SHARED_PARAMS[name]) for name in ("bands", "filter_list")
        )
        # A user who sets RAIL's bands by hand may leave its filters at their defaults.
        is_default = [
            name.startswith("DC2LSST_") and "lsst" not in band.lower()
            for band, name in zip(bands, filters, strict=False)
        ]
        return {} if len(bands) != len(filters) or any(is_default) else dict(zip(bands, filters, strict=True))

    def _get_rail_defaults(self, group: type[Options]) -> dict[str, Any]:
        # Importing RAIL also imports ceci. Before that import no catalogue tag is active, and only RAIL's
        # photometry defaults differ from this package's.
        if group is not PhotometryOptions and "rail.core.common_params" not in sys.modules:
            return {}
        from rail.core.common_params import SHARED_PARAMS

        values = self.rail_defaults or {}
        names = (name for name in group.get_field_types() if name in SHARED_PARAMS)
        return {name: values[name] if name in values else SHARED_PARAMS[name] for name in names}


def _resolve_band_defaults(user_options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return RAIL's `err_bands` and `ref_band`, restricted to the bands that the user set."""
    from rail.core.common_params import SHARED_PARAMS

    requested_options = PhotometryOptions(
        bands=user_options.get("bands", defaults["bands"]), mag_limits=user_options.get("mag_limits")
    )
    has_custom_limits = requested_options.mag_limits and requested_options.mag_limits != defaults["mag_limits"]
    if has_custom_limits and not set(requested_options.mag_limits or ()) & set(requested_options.bands):
        raise InputError(f"Option mag_limits names none of the bands {', '.join(requested_options.bands)}.")
    if "bands" not in user_options:
        return {}
    error_columns = dict(zip(SHARED_PARAMS["bands"], SHARED_PARAMS["err_bands"], strict=False))
    if "err_bands" not in user_options and not set(requested_options.bands) <= set(error_columns):
        raise InputError("Option bands needs err_bands: the bands' error columns, or [] if there are none.")
    reference_band = defaults["ref_band"] if defaults["ref_band"] in requested_options.bands else None
    return {"err_bands": [error_columns.get(band) for band in requested_options.bands], "ref_band": reference_band}


def _get_rail_extinction() -> dict[str, float]:
    from rail.core.common_params import SHARED_PARAMS

    return dict(SHARED_PARAMS["band_a_env"])


def _get_active_tag_id_column() -> str | None:
    tag_module = sys.modules.get("rail.utils.catalog_tag")
    tag = tag_module and tag_module.CatalogTag.get_active_tag()
    return tag.config.object_id_col if tag else None


def _find_custom_id_column(*names: str | None) -> str | None:
    """Return the first of `names` that is set and is not among the `DEFAULT_ID_COLUMNS`, or None."""
    return next((name for name in names if name and name not in DEFAULT_ID_COLUMNS), None)
