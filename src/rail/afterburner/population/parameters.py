"""The parameters of the population and of a catalogue, with their initial values and priors."""

import numpy as np

from rail.afterburner.population.grids import (
    CELL_WAVELENGTHS,
    CONTINUUM_KNOTS,
    EVOLUTION_KNOTS,
    IS_LINE,
    LINE_WAVELENGTHS,
    LUMINOSITY_BAND_WEIGHTS,
    REDSHIFT_BIAS_BASIS,
    SED_BASIS,
    SELECTION_BASIS,
)
from rail.afterburner.utils.arrays import Array

Parameters = dict[str, Array]

FACTOR_COUNT = 4
DEGREES_OF_FREEDOM = 10.0  # Of the Student-t distribution of a component's flux ratios.
STARBURST_EQUIVALENT_WIDTHS = np.array([4.0, 35.0, 8.0, 20.0, 55.0])  # In Å, for the `EMISSION_LINE_GROUPS`.

# The standard deviations of the Gaussian priors. A `shared_` parameter is added to that of every component.
POPULATION_PRIOR_SIGMAS = {
    "correction": 0.15,
    "shared_correction": 0.15,
    "log_line_strength": 0.7,
    "loading": 0.05,
    "shared_loading": 0.1,
    "factor_evolution": 1.0,
    "shared_factor_evolution": 0.5,
    "log_density": 1.0,
    "density_evolution": 0.7,
    "shared_density_evolution": 0.7,
    "m_star": 0.7,
    "m_star_slope": 0.7,
    "shared_m_star_evolution": 0.4,
    "faint_slope": 0.25,
    "shared_faint_slope_evolution": 0.15,
}
CALIBRATION_PRIOR_SIGMAS = {"zero_point": 0.05, "log_floor": 0.7, "log_error_scale": 0.3, "filter_shift": 0.005}
SELECTION_PRIOR_SIGMAS = {
    "redshift_selection": 0.3,
    "type_selection": 0.3,
    "magnitude_selection": 0.05,
    "component_selection": 0.3,
}
# The bias in ζ that a calibration by photometry leaves. Only spectra can measure it.
REDSHIFT_BIAS_PRIOR_SIGMAS = {"redshift_bias": 0.005}
INITIAL_ERROR_FLOOR = 0.025  # As a fraction of the flux.


def compute_dust_attenuation(wavelengths: Array) -> Array:
    """Compute A(λ) / E(B − V) of Calzetti et al. (2000), held constant below 900 Å.

    Parameters
    ----------
    wavelengths
        In Å.
    """
    wavenumbers = 1e4 / np.maximum(wavelengths, 900)
    blue, red = np.polyval([0.011, -0.198, 1.509, -2.156], wavenumbers), np.polyval([1.04, -1.857], wavenumbers)
    return np.maximum(4.05 + 2.659 * np.where(wavelengths < 6300, blue, red), 0)


def initialize_population(continua: Array, star_formation: Array) -> Parameters:
    """Return the parameters from which pre-training starts.

    Parameters
    ----------
    continua
        Each component's f_ν at `CELL_WAVELENGTHS`, in any unit, shape (components, cells).
    star_formation
        Each component's star-formation index, from 0 for a passive galaxy to 1 for a starburst.
    """
    component_count, knot_count = len(continua), len(CONTINUUM_KNOTS)
    at_lines = np.array([np.interp(1.02 * LINE_WAVELENGTHS, CELL_WAVELENGTHS, continuum) for continuum in continua])
    seds = np.hstack([continua, at_lines * STARBURST_EQUIVALENT_WIDTHS / LINE_WAVELENGTHS])
    loading = np.zeros((FACTOR_COUNT, len(SED_BASIS)))
    loading[0, :knot_count] = 0.04 * (4.7 - compute_dust_attenuation(CONTINUUM_KNOTS))
    loading[1, :knot_count] = 0.08 * (CONTINUUM_KNOTS < 3900)  # The strength of the 4000 Å break.
    loading[2, :knot_count] = 0.08 * np.abs(np.log(CONTINUUM_KNOTS / 4500))  # The continuum's curvature.
    loading[3, knot_count:] = 0.4  # The strength of the lines.
    decline = np.minimum(EVOLUTION_KNOTS**2, 2 * EVOLUTION_KNOTS)
    parameters = {
        "log_template": np.log(np.maximum(seds / (seds @ LUMINOSITY_BAND_WEIGHTS)[:, None], 1e-5)),
        "star_formation": star_formation,
        "correction": np.zeros((component_count, knot_count)),
        "shared_correction": np.zeros(len(SED_BASIS)),
        "log_line_strength": np.log(np.outer(star_formation + 0.01, np.ones(IS_LINE.sum()))),
        "loading": np.zeros((component_count, *loading.shape)),
        "shared_loading": loading,
        "factor_evolution": np.zeros((component_count, FACTOR_COUNT)),
        "shared_factor_evolution": np.zeros((FACTOR_COUNT, len(EVOLUTION_KNOTS))),
        "log_density": np.zeros(component_count),
        "density_evolution": -2 * np.outer(1.2 - star_formation, decline),
        "shared_density_evolution": -decline,
        "m_star": np.full(component_count, -20.6),
        "m_star_slope": np.zeros(component_count),
        "shared_m_star_evolution": -np.minimum(EVOLUTION_KNOTS, 1.25),
        "faint_slope": -0.6 - 0.8 * star_formation,
        "shared_faint_slope_evolution": np.zeros(len(EVOLUTION_KNOTS)),
    }
    return {name: values.astype(np.float32) for name, values in parameters.items()}


def initialize_calibration(band_count: int) -> Parameters:
    """Return the photometric parameters of a perfectly calibrated catalogue.

    Parameters
    ----------
    band_count
        The number of bands.
    """
    parameters = {name: np.zeros(band_count, np.float32) for name in CALIBRATION_PRIOR_SIGMAS}
    parameters["log_floor"] += np.log(INITIAL_ERROR_FLOOR)
    return parameters | {"redshift_bias": np.zeros(len(REDSHIFT_BIAS_BASIS), np.float32)}


def reorder_calibration(parameters: Parameters, band_indices: Array) -> Parameters:
    """Return `parameters` with those of each band in another order.

    Parameters
    ----------
    parameters, band_indices
        Parameters that include a calibration, and the index of each band to return.
    """
    return parameters | {name: parameters[name][band_indices] for name in CALIBRATION_PRIOR_SIGMAS}


def initialize_selection(population: Parameters) -> Parameters:
    """Return the selection function of a catalogue that is limited only in magnitude.

    Parameters
    ----------
    population
        The population, which gives the number of components.
    """
    parameters = {name: np.zeros(len(SELECTION_BASIS), np.float32) for name in SELECTION_PRIOR_SIGMAS}
    return parameters | {"component_selection": np.zeros_like(population["log_density"])}
