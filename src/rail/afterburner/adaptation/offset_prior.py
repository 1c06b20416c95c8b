"""The prior on a survey's zero-point offsets, and the posterior of a measurement under it."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.utils.arrays import Array

# A spike-and-slab prior. With the first probability the catalogues share their calibration. Otherwise the bands have
# independent Gaussian offsets of one of the other widths, in magnitudes: from two reductions to Vega magnitudes.
OFFSET_PRIOR_SIGMAS = np.array([0.0, 0.05, 0.2, 1.0])
OFFSET_PRIOR_PROBABILITIES = np.array([0.8, 0.13, 0.05, 0.02])
UNMEASURED_OFFSET_ERROR = 0.05  # Magnitudes. The typical offset between the cameras of two catalogues.
UNMEASURED_BAND_OFFSET_ERROR = 0.02  # Magnitudes, for one band of a survey whose other bands have no offsets.


@dataclass(frozen=True)
class OffsetPosterior:
    """The colour offsets to subtract, in magnitudes, and their mean squared error, shape (colours, colours)."""

    colour_offsets: Array
    covariance: Array

    @classmethod
    def from_measurement(cls, colour_offsets: Array, covariance: Array) -> Self:
        """Shrink measured offsets towards 0.

        The estimate is the posterior mean of the slabs, or exactly 0 if the spike has over half of the probability.
        Offsets too small to resolve are always possible, so the spike has the narrowest slab's covariance.

        Parameters
        ----------
        colour_offsets, covariance
            The maximum-likelihood offsets of adjacent bands' colours in magnitudes, and their covariance.
        """
        to_colours = np.diff(np.eye(len(colour_offsets) + 1), axis=0)
        prior_covariances = OFFSET_PRIOR_SIGMAS[:, None, None] ** 2 * (to_colours @ to_colours.T)
        precisions = np.linalg.inv(prior_covariances + covariance)
        log_evidences = (np.linalg.slogdet(precisions)[1] - colour_offsets @ precisions @ colour_offsets) / 2
        probabilities = OFFSET_PRIOR_PROBABILITIES * np.exp(log_evidences - log_evidences.max())
        probabilities /= probabilities.sum()
        gains = prior_covariances @ precisions
        means, covariances = gains @ colour_offsets, gains @ covariance
        covariances[0] = covariances[1]
        estimate = means[0] if probabilities[0] > 0.5 else probabilities @ means / (1 - probabilities[0])
        squared_errors = covariances + (means - estimate)[:, :, None] * (means - estimate)[:, None]
        return cls(estimate, np.tensordot(probabilities, squared_errors, 1))

    def drop_offsets(self) -> Self:
        """Return zero offsets, for a measurement that is as likely to come from a selection effect as to be real."""
        squared_bias = np.outer(self.colour_offsets, self.colour_offsets)
        return type(self)(np.zeros_like(self.colour_offsets), self.covariance + squared_bias / 2)
