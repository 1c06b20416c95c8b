"""Surveys that are drawn from the pre-trained population, so that their true parameters are known."""

import numpy as np
from helpers import SMALL_CHAIN_OPTIONS, make_band_options

from rail.afterburner.adaptation.noise_model import FluxErrorModel
from rail.afterburner.adaptation.zero_points import ZeroPoints
from rail.afterburner.io.filters import load_filter
from rail.afterburner.io.models import load_population
from rail.afterburner.photometry.galaxies import to_flux
from rail.afterburner.population.filters import compute_response
from rail.afterburner.population.parameters import initialize_calibration, initialize_selection
from rail.afterburner.population.sample import ObservedCatalogue
from rail.afterburner.population.simulation import GalaxySimulator, SurveyObservations

FILTER_NAMES = [f"lsstcam_{band}" for band in "ugrizy"]
BAND_OPTIONS = make_band_options("ugrizy")
SMALL_POPULATION_OPTIONS = (
    SMALL_CHAIN_OPTIONS | BAND_OPTIONS | {"population": "auto", "filters": FILTER_NAMES, "simulated_galaxies": 500_000}
)
BAND_ORDER = np.array([3, 0, 1, 2, 4, 5])
DEPTHS = np.array([27.0, 28.0, 28.0, 27.5, 27.0, 26.0])  # At 1σ.


def simulate_table(row_count, seed, offsets=0.0, faint_limit=24.5, parameter_changes=None, object_class="parameters"):
    """Return a table of galaxies, `stars` or `quasars` that is limited in i, with `offsets` added to its magnitudes."""
    rng, parameters = np.random.default_rng(seed), getattr(load_population("auto"), object_class)
    parameters = parameters | initialize_calibration(6) | initialize_selection(parameters)
    parameters |= {name: parameters[name] + change for name, change in (parameter_changes or {}).items()}
    response = compute_response([load_filter(FILTER_NAMES[index]) for index in BAND_ORDER])
    observations = SurveyObservations(
        (faint_limit - rng.exponential(1.2, 5000)).clip(min=17),
        np.ones((5000, 6)),
        FluxErrorModel(np.outer([1, 0, 0], to_flux(DEPTHS) ** 2), np.ones((2, 6))),
        np.zeros(6),
        ZeroPoints.from_uniform_offsets(np.zeros(6) - offsets),
    )
    simulator = GalaxySimulator(parameters, ObservedCatalogue(None, response, BAND_ORDER), observations)
    galaxies, zeta = simulator.draw_galaxies(row_count, rng)
    is_detected = galaxies.flux > 0
    table = dict(zip(BAND_OPTIONS["bands"], np.where(is_detected, galaxies.magnitudes, 99).T, strict=True))
    table |= dict(zip(BAND_OPTIONS["err_bands"], np.where(is_detected, galaxies.errors, DEPTHS).T, strict=True))
    return table | {"redshift": np.expm1(zeta), "object_id": 100_000 * seed + np.arange(row_count)}
