"""The options of the galaxy population model."""

from dataclasses import dataclass
from typing import Any

from rail.afterburner.utils.options import MethodOptions, option


@dataclass(frozen=True, kw_only=True)
class PopulationOptions(MethodOptions):
    """The filters, and the galaxy population that supplements or replaces the spectra."""

    filters: Any = option(
        None,
        "For each band, the name of a filter in astro-sedpy or pz-rail-base, or a text file of wavelength in Å and "
        "transmission: a list in band order, or {band: filter}. Unset: known from Rubin's, Roman's and RAIL's "
        "column names.",
    )
    population: str = option(
        "auto",
        "`auto` uses the pre-trained population where the filters are known, and `none` never does. Or the file of a "
        "population that PopulationModeler fitted.",
        paper="none",
    )
    simulated_galaxies: int = option(
        2_400_000, "Number of simulated galaxies on which the population's network trains.", within=(1, 10**9)
    )
