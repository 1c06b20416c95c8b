"""The bias of the many-band labels, as a smooth function of redshift and magnitude. ζ is ln(1 + z)."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.training.label_noise import WRONG_LABEL_DISTANCE
from rail.afterburner.training.label_pairs import LabelPairs
from rail.afterburner.utils.arrays import Array, build_interpolation_basis

KNOT_QUANTILES = (0.03, 0.5, 0.97)
# The prior's standard deviations in ζ: of a constant, and of the departure from it at each knot of each variable.
CONSTANT_BIAS_PRIOR_SIGMA, KNOT_BIAS_PRIOR_SIGMA = 0.009, 0.004
# Spectra of other galaxies with the same photometry are selected differently, so they never measure it exactly.
UNPAIRED_BIAS_ERROR_FLOOR = 0.002
MIN_PROPENSITY_ROWS, MAX_PROPENSITY_ROWS = 20, 30_000  # The minimum is for each kind of label.


def estimate_propensities(features: Array, is_many_band: Array, rng: np.random.Generator) -> Array:
    """Estimate, out of sample, the probability that a galaxy with each row's photometry has a many-band label.

    Parameters
    ----------
    features, is_many_band
        The photometry and the kind of label, in random row order.
    rng
        Seeds the classifier.
    """
    if min(is_many_band.sum(), (~is_many_band).sum()) < MIN_PROPENSITY_ROWS:
        return is_many_band.astype(float)
    from sklearn.ensemble import HistGradientBoostingClassifier

    propensities, folds = np.empty(len(features)), np.empty(len(features), int)
    folds[np.argsort(is_many_band, kind="stable")] = np.arange(len(features)) % 2
    for fold in range(2):
        rows = np.flatnonzero(folds != fold)[:MAX_PROPENSITY_ROWS]
        classifier = HistGradientBoostingClassifier(
            max_iter=50, max_depth=3, learning_rate=0.2, early_stopping=False, random_state=int(rng.integers(2**31))
        )
        classifier.fit(features[rows], is_many_band[rows])
        propensities[folds == fold] = classifier.predict_proba(features[folds == fold])[:, -1]
    return propensities


@dataclass(frozen=True)
class LabelBias:
    """The Gaussian posterior of the bias of a many-band label at each training row.

    Attributes
    ----------
    basis
        The bias in ζ per unit of each coefficient, shape (rows, coefficients). The coefficients have unit priors.
    precision, projection
        The normal equations of the coefficients.
    """

    basis: Array
    precision: Array
    projection: Array

    @classmethod
    def create_prior(cls, zeta: Array, magnitudes: Array, is_many_band: Array) -> Self:
        """Create the prior.

        Parameters
        ----------
        zeta, magnitudes
            Each row's photometric estimate of ζ, and its reference magnitude.
        is_many_band
            The rows whose range the knots span. At least one is true.
        """
        columns = [
            KNOT_BIAS_PRIOR_SIGMA * build_interpolation_basis(values, np.quantile(values[is_many_band], KNOT_QUANTILES))
            for values in (zeta, magnitudes)
        ]
        basis = np.vstack([np.full(len(zeta), CONSTANT_BIAS_PRIOR_SIGMA), *columns]).T
        return cls(basis, np.eye(basis.shape[1]), np.zeros(basis.shape[1]))

    @property
    def means(self) -> Array:
        """The posterior mean of the bias at each row."""
        return np.asarray(self.basis @ np.linalg.solve(self.precision, self.projection))

    @property
    def errors(self) -> Array:
        """The posterior standard deviation of the bias at each row."""
        return np.sqrt(np.sum(self.basis @ np.linalg.inv(self.precision) * self.basis, axis=1))

    def add_pairs(self, pairs: LabelPairs, pair_rows: Array, error_scale: float) -> Self:
        """Return the posterior given the galaxies that have both kinds of label.

        Parameters
        ----------
        pairs, pair_rows
            Those galaxies, and their rows in `basis`.
        error_scale
            The factor of their stated errors.
        """
        errors = error_scale * pairs.errors
        weights = (np.abs(pairs.differences) < WRONG_LABEL_DISTANCE / 3 + 3 * errors) / (errors**2 + 1e-6)
        return self._add_observations(self.basis[pair_rows], pairs.differences, weights)

    def add_unpaired_rows(self, residuals: Array, weights: Array, is_many_band: Array, propensities: Array) -> Self:
        """Return the posterior given both kinds of label at the same photometry, by the estimator of Robinson (1988).

        Parameters
        ----------
        residuals, weights
            Each label minus its out-of-sample prediction from all labels, and the inverse variance of that.
        is_many_band, propensities
            Each row's kind of label, and the result of `estimate_propensities`.
        """
        contrasts = is_many_band - propensities
        weights = weights / (1 + UNPAIRED_BIAS_ERROR_FLOOR**2 * (weights @ contrasts**2))
        return self._add_observations(self.basis * contrasts[:, None], residuals, weights)

    def _add_observations(self, design: Array, values: Array, weights: Array) -> Self:
        weighted = design.T * weights
        return type(self)(self.basis, self.precision + weighted @ design, self.projection + weighted @ values)
