"""Translation of the estimator configuration of Rubin's `meas_photoz_base` into `Settings`.

The Rubin task converts fluxes to magnitudes, dereddens them, and passes its options together with the stage's. It sets
`bands`, `err_bands`, `ref_band` and `mag_limits` to describe its chunks, regardless of the model's training bands.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from rail.afterburner.errors import InputError
from rail.afterburner.io.settings import Settings
from rail.afterburner.photometry.measurements import NO_COLUMN, PhotometryOptions

RUBIN_TASK_OPTIONS = frozenset(
    {"deredden", "band_ref", "bands_to_convert", "flux_column_template", "flux_err_column_template"}
    | {"mag_template", "mag_err_template"}
)
OVERRIDDEN_OPTIONS = ("bands", "err_bands", "ref_band", "mag_limits", "extra_features", "flux_zero_point")
LSST_BAND_PATTERN = re.compile(r"(?<![A-Za-z])[ugrizy](?![A-Za-z])")


def translate_task_config(
    settings: Settings, config: Mapping[str, Any], model_photometry: PhotometryOptions
) -> Settings:
    """Return the settings for reading a chunk from the Rubin task.

    Parameters
    ----------
    settings
        The stage's settings. Their `band_columns`, if set, take precedence.
    config
        All keyword arguments of the stage's constructor, including the `RUBIN_TASK_OPTIONS`.
    model_photometry
        The model's photometry options. Bands that the task does not convert, and all extra features, are treated
        as unobserved.
    """
    explicit_columns = settings.user_options.get("band_columns") or {}
    converted_bands = config.get("bands_to_convert", "ugrizy")
    templates = config.get("mag_template", "{band}_gaap1p0Mag"), config.get("mag_err_template", "{band}_gaap1p0MagErr")
    columns: dict[str, str | None] = dict.fromkeys(model_photometry.extra_features)
    for index, band in enumerate(model_photometry.bands):
        band_letters = LSST_BAND_PATTERN.findall(band)
        if len(band_letters) != 1 and band not in explicit_columns:
            raise InputError(
                f"The model's band {band!r} does not name one of ugrizy. Set band_columns to its column in the task's "
                f"chunks, such as {templates[0].format(band='g')}, or to null."
            )
        is_converted = len(band_letters) == 1 and band_letters[0] in converted_bands
        for name, template in zip((band, *model_photometry.err_bands[index : index + 1]), templates, strict=False):
            columns[name] = template.format(band=band_letters[0]) if is_converted else None
    user_options = {name: value for name, value in settings.user_options.items() if name not in OVERRIDDEN_OPTIONS}
    user_options |= {"unit": "mag", "inverse_variance": False, "flag_bands": (), "ebv_col": NO_COLUMN}
    return replace(settings, user_options=user_options | {"band_columns": columns | dict(explicit_columns)})
