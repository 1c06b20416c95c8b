"""Fitting colour terms: the linear transformation that maps a survey's colours onto the training set's locus.

The terms are estimated from the mean position of each component's galaxies, not from their dispersion. Otherwise
underestimated photometric errors would be mistaken for colour terms.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.adaptation.colour_mixture import ColourMixture
from rail.afterburner.adaptation.colour_terms import build_slope_matrix
from rail.afterburner.adaptation.offset_fit import SELECTION_VARIANCE_FRACTION, SHIFT_SIGNIFICANCE_LEVEL, OffsetFit
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.threads import map_in_threads

COLOUR_TERM_PRIOR_SIGMA = 0.06  # Corresponds to a filter that is displaced by 6% of the spacing between bands.
# A term common to all bands displaces all filters equally, which is degenerate with redshift, so its prior is narrower.
SHARED_COLOUR_TERM_PRIOR_SIGMA = 0.012
COLOUR_TERM_SELECTION_VARIANCE_FACTOR = 2.0  # Colour selection biases colour terms more than it biases offsets.
# χ² per galaxy. Slightly underestimated errors give this value, and such terms have a negligible effect.
MIN_COLOUR_TERM_CHI_SQUARED = 0.03
# With fewer bands the locus is not thin, and a population difference mimics colour terms.
MIN_COLOUR_TERM_BANDS = 4
MAX_COLOUR_TERM_FIT_ROWS = 5000
MAX_COLOUR_TERM_ITERATIONS = 8
COLOUR_TERM_CONVERGENCE_TOLERANCE = 2e-3


def compute_variance_fraction(total_variation_distance: float, *row_counts: int) -> float:
    """Compute the ratio of the colour terms' variance to their per-galaxy variance, from sampling and selection.

    Parameters
    ----------
    total_variation_distance
        The distance between the two catalogues' component weights.
    *row_counts
        The size of each sample that contributes sampling error.
    """
    return (
        sum(1 / row_count for row_count in row_counts)
        + COLOUR_TERM_SELECTION_VARIANCE_FACTOR * SELECTION_VARIANCE_FRACTION * total_variation_distance**2
    )


@dataclass(frozen=True)
class ColourTermFit:
    """Fitted colour terms for the bands of a `CommonSelection`.

    Attributes
    ----------
    slope_coefficients
        Each band's offset in magnitudes per magnitude of spectral slope at that band, shape (bands,).
    fisher_information
        Their Fisher information per galaxy, marginalised over the colour offsets and the component weights.
    variance_fraction
        The result of `compute_variance_fraction`.
    """

    slope_coefficients: Array
    fisher_information: Array
    variance_fraction: float

    @classmethod
    def from_offset_fit(cls, offset_fit: OffsetFit) -> Self:
        """Fit the survey's colour terms against each mixture, subtract those of its held-out galaxies, and average.

        Parameters
        ----------
        offset_fit
            Supplies the corrected survey points, the mixtures and the held-out training galaxies.
        """
        survey_points, mixtures = offset_fit.corrected_survey_points[:MAX_COLOUR_TERM_FIT_ROWS], offset_fit.mixtures
        held_out_points = [
            offset_fit.common_selection.compute_points(galaxies) for galaxies in offset_fit.held_out_galaxies
        ]
        variance_fraction = compute_variance_fraction(
            offset_fit.total_variation_distance, len(survey_points), sum(map(len, held_out_points))
        )
        tasks = [*((mixture, survey_points) for mixture in mixtures), *zip(mixtures, held_out_points, strict=True)]
        fits = list(map_in_threads(lambda task: cls.fit(*task, variance_fraction), tasks))
        survey_terms, baseline_terms = np.split(np.array([fit.slope_coefficients for fit in fits]), 2)
        return cls((survey_terms - baseline_terms).mean(axis=0), fits[0].fisher_information, variance_fraction)

    @classmethod
    def fit(
        cls, mixture: ColourMixture, points: Array, variance_fraction: float, steps: int = MAX_COLOUR_TERM_ITERATIONS
    ) -> Self:
        """Fit colour terms under their Gaussian prior, jointly with colour offsets and the component weights.

        Parameters
        ----------
        mixture
            The model of the locus.
        points
            Magnitude-colour points that are approximately aligned with `mixture`, shape (rows, bands).
        variance_fraction
            The result of `compute_variance_fraction`, which weights the prior against the mean log-likelihood.
        steps
            The maximum number of Newton steps.
        """
        n_bands = points.shape[1]
        to_slopes, to_colours = build_slope_matrix(n_bands), -np.diff(np.eye(n_bands))
        mean_colours = points[:, 1:].mean(axis=0)
        point_slopes, component_slopes = (
            (coordinates[:, 1:] - mean_colours) @ to_slopes for coordinates in (points, mixture.means)
        )
        offset_jacobian = np.tile(np.eye(n_bands - 1), (len(component_slopes), 1, 1))
        jacobian = np.hstack([component_slopes[:, :, None] * to_colours, offset_jacobian])
        prior_precision = np.pad(variance_fraction * _build_prior_precision(n_bands), (0, n_bands - 1))
        # The parameter vector holds the colour terms, followed by the colour offsets.
        parameters, weights = np.zeros(len(prior_precision)), mixture.weights
        for _ in range(steps):
            coefficients, offsets = np.split(parameters, [n_bands])
            corrected_points = points - np.insert(point_slopes * coefficients @ to_colours + offsets, 0, 0, axis=1)
            current = mixture.compute_efficient_scores(corrected_points, weights, jacobian)
            step = current.compute_newton_step(parameters, prior_precision)
            parameters, weights = parameters + step, current.component_weights
            if np.abs(step).max() < COLOUR_TERM_CONVERGENCE_TOLERANCE:
                break
        return cls(
            parameters[:n_bands],
            np.linalg.inv(np.linalg.inv(current.fisher_information)[:n_bands, :n_bands]),
            variance_fraction,
        )

    @property
    def covariance(self) -> Array:
        """The posterior covariance of `slope_coefficients`."""
        return np.linalg.inv(
            self.fisher_information / self.variance_fraction + _build_prior_precision(len(self.slope_coefficients))
        )

    @property
    def chi_squared_per_galaxy(self) -> float:
        """The terms' χ² per galaxy, or 0 if they are negligible, not significant, or fitted in too few bands."""
        from scipy.special import chdtri

        chi_squared = float(self.slope_coefficients @ self.fisher_information @ self.slope_coefficients)
        is_significant = self.slope_coefficients @ np.linalg.solve(self.covariance, self.slope_coefficients) > chdtri(
            len(self.slope_coefficients), SHIFT_SIGNIFICANCE_LEVEL
        )
        return (
            chi_squared
            if is_significant
            and chi_squared > MIN_COLOUR_TERM_CHI_SQUARED
            and len(self.slope_coefficients) >= MIN_COLOUR_TERM_BANDS
            else 0.0
        )

    def compute_colour_covariance(self, points: Array) -> Array:
        """Propagate the error of the colour terms to a covariance of the colour offsets, shape (colours, colours).

        Parameters
        ----------
        points
            The magnitude-colour points over which the covariance is averaged, shape (rows, bands).
        """
        n_bands = len(self.slope_coefficients)
        slopes, to_colours = points[:, 1:] @ build_slope_matrix(n_bands), -np.diff(np.eye(n_bands))
        return np.asarray(to_colours.T @ (self.covariance * np.cov(slopes.T)) @ to_colours)


def _build_prior_precision(n_bands: int) -> Array:
    """Return the inverse covariance of the Gaussian prior on the colour terms."""
    mean_projection = np.full((n_bands, n_bands), 1 / n_bands)
    return (
        np.eye(n_bands) - mean_projection
    ) / COLOUR_TERM_PRIOR_SIGMA**2 + mean_projection / SHARED_COLOUR_TERM_PRIOR_SIGMA**2
