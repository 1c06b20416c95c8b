"""A screening test that takes milliseconds, and decides whether a survey needs the full photometric shift estimate."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.adaptation.colour_mixture import ColourMixture
from rail.afterburner.adaptation.colour_term_fit import ColourTermFit, compute_variance_fraction
from rail.afterburner.adaptation.offset_fit import MIN_OFFSET_FIT_ROWS, CommonSelection, find_selection_band
from rail.afterburner.adaptation.thresholds import (
    LENIENT_SHIFT_THRESHOLDS,
    MIN_RELATIVE_SELECTED_FRACTION,
    STRICT_SHIFT_THRESHOLDS,
)
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array

MAX_SHIFT_TEST_ROWS = 1500
MIN_NEWTON_ROWS = 400  # With fewer rows, sampling error alone would reach the thresholds.
SMALL_SAMPLE_EM_ITERATIONS = 8
SAMPLING_ALLOWANCE_SIGMAS = 3.0
LOG_DISTANCE_SCATTER = 0.8  # The standard deviation of one galaxy's log Mahalanobis distance.


@dataclass(frozen=True)
class FastShiftTest:
    """A mixture model of a training set or of an adapted survey, with baseline statistics to test a catalogue.

    Attributes
    ----------
    selected_fraction
        The fraction of the training set that passes `common_selection`.
    mean_log_distance
        The mean log Mahalanobis distance of held-out training galaxies from `mixture`.
    """

    common_selection: CommonSelection
    mixture: ColourMixture
    selected_fraction: float
    mean_log_distance: float

    @classmethod
    def fit(cls, training: Galaxies, rng: np.random.Generator) -> Self | None:
        """Fit the mixture and the baseline statistics.

        Parameters
        ----------
        training
            The training set, in random row order.
        rng
            Initialises the mixture.

        Returns
        -------
        None if the training set has too few well-measured rows or bands.
        """
        if (selection := CommonSelection.from_catalogues(training, training, find_selection_band(training))) is None:
            return None
        points = selection.compute_points(selection.select_fit_sample(training))
        held_out_points, fit_points = np.split(points, [len(points) // 4])
        mixture = ColourMixture.fit(fit_points, rng)
        selected_fraction = len(selection.select_indices(training)) / len(training)
        return cls(
            selection,
            mixture,
            selected_fraction,
            float(mixture.compute_log_mahalanobis_distances(held_out_points).mean()),
        )

    def is_consistent(self, survey: Galaxies, strict: bool) -> bool:
        """Test whether a survey's photometry is consistent with the training set's locus.

        Parameters
        ----------
        survey
            A sample with the model's zero-point correction applied, in random row order.
        strict
            Whether to use `STRICT_SHIFT_THRESHOLDS`, as an accuracy limit requires, or `LENIENT_SHIFT_THRESHOLDS`.

        Returns
        -------
        False if a statistic reaches its threshold, or if too few rows pass `common_selection`.
        """
        indices, expected_count = self.common_selection.select_indices(survey), self.selected_fraction * len(survey)
        min_count = MIN_RELATIVE_SELECTED_FRACTION * expected_count - np.sqrt(expected_count)
        if len(indices) < max(MIN_OFFSET_FIT_ROWS / 2, min_count):
            return False
        points = self.common_selection.compute_points(survey[indices[:MAX_SHIFT_TEST_ROWS]])
        excess_log_distance = self.mixture.compute_log_mahalanobis_distances(points).mean() - self.mean_log_distance
        if len(points) < MIN_NEWTON_ROWS:
            offsets, _ = self.mixture.fit_offsets_by_em(points, 0.0, SMALL_SAMPLE_EM_ITERATIONS)
            return self.is_within_thresholds(offsets, excess_log_distance, len(points), strict)
        shift = self.mixture.fit_shift(points, steps=2)
        variance_fraction = compute_variance_fraction(
            np.abs(shift.component_weights - self.mixture.weights).sum() / 2, len(points)
        )
        term_fit = ColourTermFit.fit(self.mixture, points, variance_fraction, steps=3)
        chi_squared_per_galaxy = (
            shift.colour_offsets @ shift.fisher_information @ shift.colour_offsets + term_fit.chi_squared_per_galaxy
        )
        statistics = (chi_squared_per_galaxy, np.abs(shift.colour_offsets).max(), excess_log_distance)
        return bool(np.less(statistics, STRICT_SHIFT_THRESHOLDS if strict else LENIENT_SHIFT_THRESHOLDS).all())

    def is_within_thresholds(self, offsets: Array, excess_log_distance: float, row_count: float, strict: bool) -> bool:
        """Test the statistics of a small sample against the thresholds, plus an allowance for sampling error.

        Parameters
        ----------
        offsets
            The colour offsets from `ColourMixture.fit_offsets_by_em`, in magnitudes.
        excess_log_distance
            The excess of the sample's mean log Mahalanobis distance.
        row_count
            The sample size.
        strict
            As for `is_consistent`.
        """
        max_chi_squared, max_offset, max_distance = STRICT_SHIFT_THRESHOLDS if strict else LENIENT_SHIFT_THRESHOLDS
        precision, allowance = self.mixture.colour_precision, SAMPLING_ALLOWANCE_SIGMAS / np.sqrt(row_count)
        return bool(
            offsets @ precision @ offsets < max_chi_squared + 2 * len(offsets) / row_count + allowance**2
            and (np.abs(offsets) < max_offset + allowance * np.sqrt(np.diag(np.linalg.inv(precision)))).all()
            and excess_log_distance < max_distance + allowance * LOG_DISTANCE_SCATTER
        )
