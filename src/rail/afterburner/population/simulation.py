"""Simulation of galaxies from the population, with a survey's magnitudes and noise."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import softmax

from rail.afterburner.adaptation.noise_model import FluxErrorModel, SurveyNoiseModel
from rail.afterburner.adaptation.zero_points import ZeroPoints
from rail.afterburner.kernels.compilation import compile_exact_kernel
from rail.afterburner.kernels.search import count_values_below
from rail.afterburner.photometry.galaxies import Galaxies, to_flux
from rail.afterburner.population.grids import LOG_ZETA_WIDTHS, ZETA_EDGES, find_interpolation_nodes
from rail.afterburner.population.model import compute_log_counts, evaluate_population
from rail.afterburner.population.parameters import DEGREES_OF_FREEDOM, FACTOR_COUNT, Parameters
from rail.afterburner.population.sample import MAGNITUDE_RANGE, ObservedCatalogue, fill_flux_errors
from rail.afterburner.utils.arrays import Array

PRIOR_MAGNITUDE_STEP = 0.1  # The redshift prior is tabulated at this spacing.
PRIOR_MAGNITUDES = np.arange(MAGNITUDE_RANGE[0], MAGNITUDE_RANGE[1] + 0.05, PRIOR_MAGNITUDE_STEP, dtype=np.float32)
MAGNITUDE_SMOOTHING = 0.05


@dataclass(frozen=True)
class SurveyObservations:
    """The magnitudes and the noise of a survey's galaxies, which simulated galaxies copy.

    Attributes
    ----------
    magnitudes, relative_errors
        Each galaxy's reference magnitude, and the ratios of its errors to those of `error_model`, shape (rows, bands).
    detection_thresholds
        As in `SurveyNoiseModel`.
    correction
        The map from the survey's photometry to the training set's zero points.
    """

    magnitudes: Array
    relative_errors: Array
    error_model: FluxErrorModel
    detection_thresholds: Array
    correction: ZeroPoints

    @classmethod
    def fit(cls, survey: Galaxies, catalogue: ObservedCatalogue, correction: ZeroPoints) -> Self:
        """Measure a survey.

        Parameters
        ----------
        survey, catalogue
            The survey's sample, and the same galaxies as the likelihood reads them.
        correction
            The value of the attribute.
        """
        survey = replace(survey, flux_errors=fill_flux_errors(survey))
        noise_model = SurveyNoiseModel.fit(survey, survey, catalogue.band_order[0])
        constant_coefficients = np.outer([1, 0, 0], np.median(survey.flux_errors, axis=0) ** 2)
        coefficients = noise_model.error_model.variance_coefficients
        error_model = replace(
            noise_model.error_model,
            variance_coefficients=np.where(np.isnan(coefficients), constant_coefficients, coefficients),
        )
        relative_errors = error_model.compute_relative_errors(survey[catalogue.sample.row_indices])
        return cls(
            catalogue.sample.magnitudes,
            np.nan_to_num(relative_errors, nan=1.0).clip(0.01, 100),
            error_model,
            noise_model.detection_thresholds,
            correction,
        )


class GalaxySimulator:
    """Draws galaxies from a population that is fitted to a survey.

    Parameters
    ----------
    parameters
        Those of the population, and of the survey's calibration and selection.
    catalogue
        The survey's filters and band order.
    observations
        The survey's magnitudes and noise.
    """

    def __init__(self, parameters: Parameters, catalogue: ObservedCatalogue, observations: SurveyObservations) -> None:
        grid, band_indices = evaluate_population(np, parameters, catalogue.response), np.argsort(catalogue.band_order)
        self._observations, self._reference_index = observations, catalogue.band_order[0]
        self._flux_ratios = np.ascontiguousarray(grid.flux_ratios[..., band_indices], np.float32)
        self._relative_errors = np.ascontiguousarray(observations.relative_errors)
        self._error_scales = np.exp(parameters["log_error_scale"])[band_indices]
        self._floors = np.exp(parameters["log_floor"])[band_indices]
        log_counts = compute_log_counts(np, grid.count_coefficients, PRIOR_MAGNITUDES[:, None, None])
        probabilities = softmax((log_counts + LOG_ZETA_WIDTHS[:, None]).astype(float), axis=(1, 2))
        # Each magnitude's cumulative distribution continues the previous one's, so that one search serves all rows.
        self._cumulative_probabilities = np.cumsum(probabilities)

    def draw_galaxies(
        self, row_count: int, rng: np.random.Generator, magnitude_changes: Array | float = 0.0
    ) -> tuple[Galaxies, Array]:
        """Return galaxies on the training set's zero points, and their values of ln(1 + z).

        Parameters
        ----------
        row_count
            The number of galaxies.
        rng
            The random generator.
        magnitude_changes
            Added to the magnitudes that are drawn from the survey's.
        """
        observations = self._observations
        donors = rng.integers(len(observations.magnitudes), size=row_count)
        magnitudes = observations.magnitudes[donors] + rng.normal(magnitude_changes, MAGNITUDE_SMOOTHING, row_count)
        magnitudes = magnitudes.clip(*MAGNITUDE_RANGE)
        levels = np.rint((magnitudes - PRIOR_MAGNITUDES[0]) / PRIOR_MAGNITUDE_STEP) + rng.uniform(
            1e-8, 1 - 1e-8, row_count
        )
        _, nodes, components = np.unravel_index(
            count_values_below(self._cumulative_probabilities, levels),
            (len(PRIOR_MAGNITUDES), *self._flux_ratios.shape[:2]),
        )
        zeta = rng.uniform(ZETA_EDGES[nodes], ZETA_EDGES[nodes + 1])
        nodes, fractions = find_interpolation_nodes(zeta)
        scales = np.sqrt(DEGREES_OF_FREEDOM / rng.chisquare(DEGREES_OF_FREEDOM, (row_count, 1)))
        factors = scales * rng.standard_normal((row_count, FACTOR_COUNT))
        flux = _interpolate_flux_ratios(self._flux_ratios, nodes, fractions, components.copy(), factors)
        flux *= to_flux(magnitudes)[:, None]
        relative_errors = self._relative_errors.take(donors, axis=0)
        errors = observations.error_model.predict_median_errors(flux) * relative_errors
        variances = np.square(errors * self._error_scales) + np.square(flux * self._floors)
        noise = scales * np.sqrt(variances) * rng.standard_normal(flux.shape)
        # The survey is selected on the measured reference flux, so that band's noise changes the true amplitude.
        reference = slice(self._reference_index, self._reference_index + 1)
        flux = flux * (1 - noise[:, reference] / flux[:, reference]).clip(min=0.2) + noise
        errors = observations.error_model.predict_median_errors(flux) * relative_errors
        flux[flux < observations.detection_thresholds * errors] = 0
        return observations.correction.correct_photometry(Galaxies(flux, errors)), zeta


@compile_exact_kernel
def _interpolate_flux_ratios(grid: Array, nodes: Array, fractions: Array, components: Array, factors: Array) -> Array:
    """Return each galaxy's non-negative flux ratios, shape (rows, bands), from `PopulationGrid.flux_ratios`."""
    ratios = np.zeros((len(nodes), grid.shape[3]))
    for row in range(len(nodes)):
        below, above = grid[nodes[row], components[row]], grid[nodes[row] + 1, components[row]]
        for term in range(len(below)):
            coefficient = factors[row, term - 1] if term else 1.0
            for band in range(grid.shape[3]):
                difference = above[term, band] - below[term, band]
                ratios[row, band] += coefficient * (below[term, band] + difference * fractions[row])
        for band in range(grid.shape[3]):
            ratios[row, band] = max(ratios[row, band], 0.0)
    return ratios
