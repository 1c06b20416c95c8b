"""The stored form of a population, without any survey."""

from dataclasses import dataclass

from rail.afterburner.population.grids import SED_WAVELENGTHS
from rail.afterburner.population.parameters import Parameters
from rail.afterburner.population.point_sources import get_prior_sigmas
from rail.afterburner.utils.arrays import check_model_consistency


@dataclass(frozen=True, repr=False, eq=False)
class Population:
    """Rest-frame SEDs and number counts by name: the galaxies' `parameters`, and those of `stars` and `quasars`."""

    kind = "Population"

    parameters: Parameters
    stars: Parameters
    quasars: Parameters

    def __post_init__(self) -> None:
        check_model_consistency(
            all(
                values.keys() > get_prior_sigmas(values).keys()
                and values["log_template"].shape == (len(values["log_density"]), len(SED_WAVELENGTHS))
                for values in (self.parameters, self.stars, self.quasars)
            ),
            "population",
        )

    def __repr__(self) -> str:
        return f"Galaxy population of {len(self.parameters['m_star'])} components"
