"""Options of the survey adaptation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.options import MethodOptions, Options, convert_option_value, option

MAX_ZERO_POINT_OFFSET = 10.0  # Magnitudes. Vega-to-AB offsets reach 7 in the mid-infrared.


@dataclass(frozen=True, kw_only=True)
class InsistOptions(Options):
    """Whether to continue when the results are unreliable."""

    insist: bool = option(
        False,
        "Continue if the adaptation to the survey fails. Its galaxies are flagged, and no accuracy is guaranteed.",
        paper=True,
    )


@dataclass(frozen=True, kw_only=True)
class CorrectionOptions(InsistOptions):
    """How a survey that differs from the training set is corrected."""

    zero_points: Any = option(
        "auto",
        "`auto` measures the survey's offsets, and `none` applies no correction. Or give the offsets in magnitudes "
        "(survey minus training set), as a list in band order or as {band: offset}.",
        paper="none",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        value = self.zero_points
        if not (isinstance(value, str) and value in ("auto", "none")):
            try:
                value = convert_option_value(
                    "", value, dict[str, float] if isinstance(value, Mapping) else tuple[float, ...]
                )
            except InputError:
                raise InputError(f"Option zero_points must be auto, none or offsets, not {value!r}.") from None
            if not (np.abs(list(value.values() if isinstance(value, dict) else value)) <= MAX_ZERO_POINT_OFFSET).all():
                raise InputError(
                    f"Option zero_points must be magnitudes within ±{MAX_ZERO_POINT_OFFSET:g}, not {value!r}."
                )
            object.__setattr__(self, "zero_points", value)

    def get_user_offsets(self, bands: Sequence[str]) -> Array | None:
        """Return the offsets in magnitudes that `zero_points` specifies, as (bands,), or None if it is `auto`.

        Parameters
        ----------
        bands
            The band names. A band that a mapping omits has an offset of 0.
        """
        value = self.zero_points
        if isinstance(value, str):
            return None if value == "auto" else np.zeros(len(bands))
        if isinstance(value, tuple) and len(value) != len(bands):
            raise InputError(f"Option zero_points has {len(value)} offsets, but there are {len(bands)} bands.")
        for name in value.keys() - set(bands) if isinstance(value, dict) else ():
            raise InputError(f"Option zero_points names {name!r}, which is not among {', '.join(bands)}.")
        return np.array(value if isinstance(value, tuple) else [value.get(band, 0.0) for band in bands])


@dataclass(frozen=True, kw_only=True)
class AdaptationOptions(CorrectionOptions, MethodOptions):
    """Which differences between the survey and the training set are measured and corrected."""

    zero_point_map: bool = option(True, "If positions are available, fit zero points that vary across the sky.")
    match_depth: bool = option(True, "Add noise to the training set to match the survey's depth.", paper=False)
    match_colours: bool = option(
        True, "Calibrate with importance weights that match the survey's magnitudes and colours.", paper=False
    )
