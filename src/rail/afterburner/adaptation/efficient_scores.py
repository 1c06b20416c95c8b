"""The scores of a sample under a `ColourMixture`, and Fisher scoring with them."""

from dataclasses import dataclass

import numpy as np

from rail.afterburner.utils.arrays import Array

MAX_NEWTON_STEP = 0.05  # Magnitudes.


@dataclass(frozen=True)
class EfficientScores:
    """The scores of a sample for parameters that displace a mixture's component means.

    Attributes
    ----------
    component_weights
        The mixture weights fitted to the sample, shape (components,).
    scores
        Each galaxy's gradient of the log-likelihood, minus its projection on the scores of the component weights: the
        efficient score (Bickel et al. 1993). Shape (rows, parameters).
    mean_log_likelihood, gradient
        The mean log-density, up to a constant, and its gradient with respect to the parameters.
    """

    component_weights: Array
    scores: Array
    mean_log_likelihood: float
    gradient: Array

    @property
    def fisher_information(self) -> Array:
        """The empirical Fisher information per galaxy, with a small ridge term. Shape (parameters, parameters)."""
        return self.scores.T @ self.scores / len(self.scores) + 1e-3 * np.eye(len(self.gradient))

    def compute_newton_step(self, parameters: Array, prior_precision: Array | None = None) -> Array:
        """Compute one Fisher-scoring step, scaled down so that no element exceeds `MAX_NEWTON_STEP`.

        Parameters
        ----------
        parameters
            The values at which the scores were evaluated, shape (parameters,).
        prior_precision
            The inverse covariance of a zero-mean Gaussian prior, on the per-galaxy scale of `fisher_information`.
            None for a flat prior.
        """
        prior_precision = np.zeros((len(parameters), len(parameters))) if prior_precision is None else prior_precision
        step = np.linalg.solve(self.fisher_information + prior_precision, self.gradient - prior_precision @ parameters)
        return np.asarray(step * min(1.0, MAX_NEWTON_STEP / max(np.abs(step).max(), 1e-12)))


@dataclass(frozen=True)
class ColourShift(EfficientScores):
    """The maximum-likelihood colour offsets of a sample, with the scores of the last iteration.

    Attributes
    ----------
    colour_offsets
        Sample minus mixture, in magnitudes, shape (colours,). Positive values mean that the sample is redder.
    """

    colour_offsets: Array
