"""The initial parameters and the priors of the stars and the quasars."""

import numpy as np

from rail.afterburner.population.grids import CELL_WAVELENGTHS, CONTINUUM_KNOTS
from rail.afterburner.population.parameters import (
    CALIBRATION_PRIOR_SIGMAS,
    POPULATION_PRIOR_SIGMAS,
    Parameters,
    compute_dust_attenuation,
    initialize_population,
    initialize_selection,
)
from rail.afterburner.utils.arrays import Array

STELLAR_TEMPERATURES = np.append(np.geomspace(1900, 7000, 22), (8500, 11_000, 17_000))  # In K, of blackbodies.
SECOND_RADIATION_CONSTANT = 1.4388e8  # hc / k, in Å K.
STAR_PRIOR_SIGMAS = {
    "correction": 0.15,
    "shared_correction": 0.2,
    "loading": 0.02,
    "shared_loading": 0.05,
    "log_density": 1.0,
    "count_slope": 0.3,
}
# Each quasar component has a slope of f_ν against ln λ, an E(B − V), and a factor of its broad lines.
QUASAR_COMPONENTS = (
    *((slope, 0.0, line_factor) for slope in (0.1, 0.4, 0.7) for line_factor in (0.6, 1.1, 2.0)),
    *((0.5, reddening, line_factor) for reddening, line_factor in ((0.05, 0.6), (0.05, 1.5), (0.14, 1.0))),
)
# {Wavelength: equivalent width}, in Å, near those of Vanden Berk et al. (2001).
BROAD_LINES = {1033: 10, 1222: 95, 1400: 9, 1549: 35, 1900: 22, 2799: 35, 4342: 15, 4870: 55, 5000: 18, 6565: 220}
BROAD_LINE_SIGMA = 0.012  # In ln λ.
HOT_DUST_WAVELENGTH, HOT_DUST_SLOPE = 10_000.0, 0.7  # Dust steepens the continuum beyond this wavelength.
# Added in quadrature to a survey's error floors: the stars' zero points are not the galaxies', and quasars vary.
STAR_ERROR_FLOOR, QUASAR_ERROR_FLOOR = 0.02, 0.04


def initialize_stars() -> Parameters:
    """Return blackbodies, which scatter along their sequence in temperature and in the strength of the UV."""

    def compute_log_planck(wavelengths: Array, temperatures: Array) -> Array:
        exponents = SECOND_RADIATION_CONSTANT / np.outer(temperatures, wavelengths)
        return np.asarray(-3 * np.log(wavelengths) - np.log(np.expm1(exponents)))

    log_continua = compute_log_planck(CELL_WAVELENGTHS, STELLAR_TEMPERATURES)
    log_continua -= 0.5 * (CELL_WAVELENGTHS < 3850)  # Line blanketing, or the Balmer jump.
    initial = initialize_population(np.exp(log_continua), np.zeros(len(log_continua)))
    parameters = {
        name: initial[name] for name in ("log_template", "log_line_strength", *STAR_PRIOR_SIGMAS.keys() & initial)
    }
    knots = compute_log_planck(np.append(5000, CONTINUUM_KNOTS.clip(min=3000)), STELLAR_TEMPERATURES)
    parameters["loading"][:, 0, : len(CONTINUUM_KNOTS)] = 0.6 * np.gradient(knots[:, 1:] - knots[:, :1], axis=0)
    parameters["shared_loading"] *= np.array([[0.0], [1.0], [0.5], [0.0]], np.float32)
    return dict(sorted(parameters.items())) | {"count_slope": np.zeros(len(log_continua), np.float32)}


def initialize_quasars() -> Parameters:
    """Return power laws with broad lines, whose luminosity and density peak near z = 2."""
    log_wavelengths, continua = np.log(CELL_WAVELENGTHS), []
    profiles = np.exp(-0.5 * (np.subtract.outer(log_wavelengths, np.log(list(BROAD_LINES))) / BROAD_LINE_SIGMA) ** 2)
    lines = profiles @ [width / line for line, width in BROAD_LINES.items()] / (np.sqrt(2 * np.pi) * BROAD_LINE_SIGMA)
    for slope, reddening, line_factor in QUASAR_COMPONENTS:
        log_continuum = slope * log_wavelengths + HOT_DUST_SLOPE * np.log(CELL_WAVELENGTHS / HOT_DUST_WAVELENGTH).clip(
            0
        )
        attenuation = 10 ** (-0.4 * reddening * compute_dust_attenuation(CELL_WAVELENGTHS))
        continua.append(np.exp(log_continuum) * attenuation * (1 + line_factor * lines))
    parameters = initialize_population(np.array(continua), np.zeros(len(continua)))
    parameters["shared_loading"][3, : len(CONTINUUM_KNOTS)] = 0.25 * (CONTINUUM_KNOTS > HOT_DUST_WAVELENGTH)
    overrides = {
        "m_star": -22.3,
        "shared_m_star_evolution": (0, -1, -2.2, -3, -3.5, -3.7, -3.7, -3.7, -3.7),
        "shared_density_evolution": (0, 0, 0, 0, 0, -0.7, -2.5, -5, -8),
        "density_evolution": 0,
        "faint_slope": -1.3,
    }
    return parameters | {name: np.full_like(parameters[name], values) for name, values in overrides.items()}


def get_prior_sigmas(parameters: Parameters) -> dict[str, float]:
    """Return the widths of the priors of one class.

    Parameters
    ----------
    parameters
        Those of the galaxies, the quasars or the stars.
    """
    return POPULATION_PRIOR_SIGMAS if "m_star" in parameters else STAR_PRIOR_SIGMAS


def apply_survey_calibration(parameters: Parameters, survey_parameters: Parameters) -> Parameters:
    """Return one class with the calibration of a survey's main class, and no selection function.

    Parameters
    ----------
    parameters
        Those of the class.
    survey_parameters
        Those of the main class, fitted to the survey.
    """
    calibration = {name: survey_parameters[name] for name in (*CALIBRATION_PRIOR_SIGMAS, "redshift_bias")}
    floor = QUASAR_ERROR_FLOOR if "m_star" in parameters else STAR_ERROR_FLOOR
    calibration["log_floor"] = np.log(np.hypot(np.exp(calibration["log_floor"]), floor))
    return parameters | calibration | initialize_selection(parameters)
