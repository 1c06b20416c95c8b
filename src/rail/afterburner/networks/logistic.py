"""Logistic regression, by which the networks' outputs are calibrated."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from rail.afterburner.utils.arrays import Array

CALIBRATION_PRIOR_MEANS = np.array([1.0, 0.0, 0.0])


def fit_logistic_regression(terms: Sequence[Array], labels: Array, weights: Array, prior_sigmas: Array) -> Array:
    """Fit the coefficients of a base logit, a constant and a second logit. Those of the logits are not negative.

    Parameters
    ----------
    terms
        The three terms, each of shape (rows,).
    labels, weights
        Each row's outcome, which may be a probability, and its weight.
    prior_sigmas
        The widths of a Gaussian prior about `CALIBRATION_PRIOR_MEANS`, which keeps the solution finite when all labels
        are equal.
    """
    from scipy.optimize import minimize

    design_matrix = np.column_stack(terms)

    def compute_objective(coefficients: Array) -> tuple[float, Array]:
        logits, prior_z_scores = design_matrix @ coefficients, (coefficients - CALIBRATION_PRIOR_MEANS) / prior_sigmas
        loss = weights @ (np.logaddexp(0, logits) - labels * logits) + prior_z_scores @ prior_z_scores / 2
        return loss, (weights * (expit(logits) - labels)) @ design_matrix + prior_z_scores / prior_sigmas

    return minimize(compute_objective, CALIBRATION_PRIOR_MEANS, jac=True, bounds=[(0, None), (None, None), (0, None)]).x
