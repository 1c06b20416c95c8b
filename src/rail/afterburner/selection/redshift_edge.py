"""The prior on the galaxies beyond the redshift at which a spectroscopic sample ends abruptly."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.utils.arrays import Array

EDGE_QUANTILE = 0.998  # Ignores a few wrong redshifts beyond the edge.
EDGE_WINDOW_WIDTH = 0.3  # In standard deviations of ln(1 + z).
NATURAL_TAIL_FRACTION = 0.015  # A long natural tail has up to this fraction of the sample in the window below the edge.
TAIL_TO_WINDOW_RATIO = 2.0  # The galaxies beyond the edge of a truncated tail, per galaxy in that window.
# An unrepresented population is missed with a probability of 1/e if this many are expected in the smaller catalogue.
DETECTABLE_GALAXY_COUNT = 25


@dataclass(frozen=True)
class RedshiftEdge:
    """The `redshift` at which the spectra end, and the `undetected_fraction` of a survey that may lie beyond it unseen.

    The edge `is_truncated` if the density just below it is too high for a natural tail. The spectra in that window,
    from `window_start`, estimate how often galaxies beyond the edge pass a cut.
    """

    redshift: float
    window_start: float
    is_truncated: bool
    undetected_fraction: float

    @classmethod
    def from_redshifts(cls, redshift: Array, survey_row_count: int) -> Self:
        """Extrapolate the density at the edge. A sample with a smooth tail has an `undetected_fraction` of 0.

        Parameters
        ----------
        redshift
            The redshifts of the spectra.
        survey_row_count
            The size of the survey, in which no unrepresented population was detected. It is 0 if the survey has a
            second calibration, which can absorb such a population.
        """
        values = np.log1p(redshift.astype(float))
        edge = np.quantile(values, EDGE_QUANTILE)
        window_start = edge - EDGE_WINDOW_WIDTH * values.std()
        window_count = np.count_nonzero(values > window_start)
        excess_fraction = (window_count - 2 * np.sqrt(window_count)) / len(values) - NATURAL_TAIL_FRACTION
        fraction = np.clip(TAIL_TO_WINDOW_RATIO * excess_fraction, 0, 0.5)
        detection_limit = DETECTABLE_GALAXY_COUNT * (1 / len(values) + 1 / max(survey_row_count, 1))
        return cls(
            float(np.expm1(edge)),
            float(np.expm1(window_start)),
            bool(fraction),
            float(fraction * np.exp(-fraction / detection_limit)),
        )

    @property
    def mean_redshift_beyond(self) -> float:
        """The mean redshift of the galaxies beyond the edge, for an exponential tail in ln(1 + z)."""
        return float((1 + self.redshift) * ((1 + self.redshift) / (1 + self.window_start)) ** TAIL_TO_WINDOW_RATIO - 1)

    def describe_edge(self) -> str:
        """Return a clause on the edge, without a final full stop, or an empty string if it is not abrupt."""
        return f"the spectra end abruptly at z = {self.redshift:.2f}" if self.is_truncated else ""
