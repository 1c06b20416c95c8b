"""The population's photometry and number counts in a catalogue's filters.

The functions take the array namespace `ops`: NumPy to simulate, or TensorFlow's NumPy API to fit. In `einsum`, z is the
redshift node, k the component, f the factor, b the band, and w the element of an SED. docs/methods.md has the model.
"""

from typing import Any, NamedTuple

import numpy as np

from rail.afterburner.networks.layers import Tensor
from rail.afterburner.photometry.galaxies import POGSON_FACTOR
from rail.afterburner.population.grids import (
    DISTANCE_MODULI,
    EVOLUTION_BASIS,
    LOG_VOLUMES,
    LUMINOSITY_BAND_WEIGHTS,
    REDSHIFT_BIAS_BASIS,
    SED_BASIS,
    SELECTION_BASIS,
    ZETA_DERIVATIVE_MATRIX,
    ZETA_NODES,
)
from rail.afterburner.population.parameters import Parameters

LOG_FLUX_PER_MAGNITUDE = float(1 / POGSON_FACTOR)
LOG_FLUX_RATIO_RANGE = (-12.0, 6.0)
PIVOT_ZETA, PIVOT_MAGNITUDE = 0.5, 22.0
BRIGHT_END_SLOPE = 5.0  # The luminosity function is a Schechter function with a power law of this slope at high L.
MAX_EVOLVING_ZETA = 1.5  # A component's own trend with redshift is not extrapolated beyond this.
_ZETA_TREND = np.minimum(ZETA_NODES, MAX_EVOLVING_ZETA) - PIVOT_ZETA


class PopulationGrid(NamedTuple):
    """The population as one catalogue sees it. The first two axes of each array are (redshift nodes, components).

    Attributes
    ----------
    flux_ratios
        Shape (..., 1 + factors, bands): the mean ratios to the first band's flux, then their change per unit factor.
    count_coefficients
        Shape (..., 3): the log density and its slope in ln L at M*, and the apparent M* in the first band.
    """

    flux_ratios: Tensor
    count_coefficients: Tensor


def compute_sed_basis(ops: Any, parameters: Parameters) -> Tensor:
    """Compute each component's SED and its derivatives by the factors, shape (components, 1 + factors, SED elements).

    Parameters
    ----------
    ops
        The array namespace.
    parameters
        Those of the population.
    """
    coefficients = ops.concatenate([parameters["correction"], parameters["log_line_strength"]], axis=1)
    seds = ops.exp(parameters["log_template"] + (coefficients + parameters["shared_correction"]) @ SED_BASIS)[:, None]
    loadings = ops.tensordot(parameters["loading"] + parameters["shared_loading"], SED_BASIS, 1)
    return ops.concatenate([seds, seds * loadings], axis=1)


def compute_factor_means(ops: Any, parameters: Parameters) -> Tensor:
    """Compute the evolution of the SEDs, as the means of their factors, shape (redshift nodes, components, factors).

    Parameters
    ----------
    ops
        The array namespace.
    parameters
        Those of the population.
    """
    shared = ops.transpose(parameters["shared_factor_evolution"] @ EVOLUTION_BASIS)
    return shared[:, None] + parameters["factor_evolution"] * _ZETA_TREND[:, None, None]


def evaluate_population(ops: Any, parameters: Parameters, response: Tensor) -> PopulationGrid:
    """Compute the photometry and the counts of every component at every redshift node.

    Parameters
    ----------
    ops
        The array namespace.
    parameters
        Those of the galaxies, the quasars or the stars, and of the catalogue's calibration and selection.
    response
        The result of `compute_response`, with the reference band first.
    """
    basis = compute_sed_basis(ops, parameters)
    if "m_star" not in parameters:
        return _evaluate_stars(ops, parameters, *_compute_log_fluxes(ops, basis, response[:, :1]))
    log_fluxes, log_derivatives = _compute_log_fluxes(ops, basis, response)
    log_fluxes += ops.sum(log_derivatives * compute_factor_means(ops, parameters)[..., None], axis=2)
    # Shifting a filter to the red is equivalent to lowering the redshift.
    shifts = (
        parameters["filter_shift"] + ops.tensordot(parameters["redshift_bias"], REDSHIFT_BIAS_BASIS, 1)[:, None, None]
    )
    log_fluxes -= shifts * ops.clip(ops.tensordot(ZETA_DERIVATIVE_MATRIX, log_fluxes, 1), -10, 10)
    log_fluxes -= parameters["zero_point"] * LOG_FLUX_PER_MAGNITUDE
    flux_ratios = _compute_flux_ratios(ops, log_fluxes, log_derivatives)

    def interpolate_knots(name: str, knot_basis: Tensor) -> Tensor:
        return ops.tensordot(parameters[name], knot_basis, 1)[:, None]

    log_luminosities = ops.log(ops.sum(basis[:, 0] * LUMINOSITY_BAND_WEIGHTS, axis=1))
    m_star = parameters["m_star"] + parameters["m_star_slope"] * _ZETA_TREND[:, None]
    m_star += interpolate_knots("shared_m_star_evolution", EVOLUTION_BASIS) + DISTANCE_MODULI[:, None]
    m_star += (log_luminosities - log_fluxes[..., 0]) / LOG_FLUX_PER_MAGNITUDE
    magnitude_selection = interpolate_knots("magnitude_selection", SELECTION_BASIS)
    log_density = (
        parameters["log_density"]
        + LOG_VOLUMES[:, None]
        + ops.transpose((parameters["density_evolution"] + parameters["shared_density_evolution"]) @ EVOLUTION_BASIS)
        + parameters["component_selection"]
        + interpolate_knots("redshift_selection", SELECTION_BASIS)
        + interpolate_knots("type_selection", SELECTION_BASIS) * (2 * parameters["star_formation"] - 1)
        + magnitude_selection * (m_star - PIVOT_MAGNITUDE) * LOG_FLUX_PER_MAGNITUDE
    )
    slope = 1 + parameters["faint_slope"] + interpolate_knots("shared_faint_slope_evolution", EVOLUTION_BASIS)
    return PopulationGrid(flux_ratios, ops.stack([log_density, slope - magnitude_selection, m_star], axis=-1))


def _evaluate_stars(ops: Any, parameters: Parameters, log_fluxes: Tensor, log_derivatives: Tensor) -> PopulationGrid:
    """Return stars with power-law counts. Every node repeats the first, so that a star's ζ carries no information."""
    log_fluxes = log_fluxes - parameters["zero_point"] * LOG_FLUX_PER_MAGNITUDE
    slopes = parameters["count_slope"]  # An M* of 0 puts every magnitude on the power law.
    log_density = parameters["log_density"] + slopes * PIVOT_MAGNITUDE * LOG_FLUX_PER_MAGNITUDE
    ones = np.ones((len(ZETA_NODES), 1, 1), np.float32)
    return PopulationGrid(
        _compute_flux_ratios(ops, log_fluxes, log_derivatives) * ones[..., None],
        ops.stack([log_density, slopes, 0 * slopes], axis=-1) * ones,
    )


def _compute_log_fluxes(ops: Any, basis: Tensor, response: Tensor) -> tuple[Tensor, Tensor]:
    """Return the log fluxes, with axes zkb, and their derivatives by the factors, with axes zkfb."""
    fluxes = ops.transpose(ops.tensordot(basis, response, 1), (2, 0, 1, 3))
    mean_fluxes = fluxes[:, :, :1] + 1e-7
    return ops.log(mean_fluxes[:, :, 0]), fluxes[:, :, 1:] / mean_fluxes


def _compute_flux_ratios(ops: Any, log_fluxes: Tensor, log_derivatives: Tensor) -> Tensor:
    ratios = ops.exp(ops.clip(log_fluxes - log_fluxes[..., :1], *LOG_FLUX_RATIO_RANGE))[:, :, None]
    return ops.concatenate([ratios, ratios * (log_derivatives - log_derivatives[..., :1])], axis=2)


def compute_log_counts(ops: Any, count_coefficients: Tensor, magnitudes: Tensor) -> Tensor:
    """Compute ln dN / (dm dζ), up to a constant.

    Parameters
    ----------
    ops
        The array namespace.
    count_coefficients
        As in `PopulationGrid`.
    magnitudes
        Magnitudes in the reference band, which are broadcast against the coefficients.
    """
    log_density, slope, m_star = (count_coefficients[..., index] for index in range(3))
    log_luminosity = (m_star - magnitudes) * LOG_FLUX_PER_MAGNITUDE
    cutoff = BRIGHT_END_SLOPE * ops.log1p(ops.exp(ops.minimum(log_luminosity, 40.0)) / BRIGHT_END_SLOPE)
    return log_density + slope * log_luminosity - cutoff
