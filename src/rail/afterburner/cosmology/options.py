"""Options of the cosmological forecast and of the search for the best sample."""

from dataclasses import dataclass

from rail.afterburner.nz.options import DensityOptions
from rail.afterburner.utils.options import option
from rail.afterburner.utils.sphere import FULL_SKY_SQUARE_DEGREES

DEFAULT_NUMBER_DENSITY = 10.0
MAX_SEARCH_BINS = 20


@dataclass(frozen=True, kw_only=True)
class ForecastOptions(DensityOptions):
    """The survey and the analysis for which constraints are forecast."""

    area: float = option(12_300.0, "The survey's area, in square degrees.", within=(1e-6, FULL_SKY_SQUARE_DEGREES))
    probes: str = option(
        "both",
        "The two-point functions. `both` includes galaxy-galaxy lensing.",
        choices=("both", "lensing", "clustering"),
    )
    shape_noise: float = option(0.26, "The RMS intrinsic ellipticity of one component.", within=(1e-3, 1))
    max_multipole: int = option(3000, "The highest multipole. The lowest is 20.", within=(50, 10_000))
    max_wavenumber: float = option(
        0.2, "The highest wavenumber at which galaxy counts are used, in 1/Mpc.", within=(0.01, 10)
    )


@dataclass(frozen=True, kw_only=True)
class SearchOptions(ForecastOptions):
    """The objective and the range of the search for the best confidence threshold and bin edges."""

    objective: str = option(
        "figure_of_merit",
        "Maximise the w0-wa figure of merit, or minimise the error of S8. Both include the error of n(z).",
        choices=("figure_of_merit", "sigma_s8"),
    )
    max_search_bins: int = option(
        10, "The largest number of bins that the search tries, unless n_bins is set.", within=(1, MAX_SEARCH_BINS)
    )
