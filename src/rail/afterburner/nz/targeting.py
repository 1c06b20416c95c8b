"""The allocation of new spectra that most lowers the errors of the bins' mean redshifts.

A stratum is one colour-magnitude cell of one bin. The estimator weights its calibration sample to these strata, so
targets that are random within each of them leave it unbiased, whatever the allocation between them.
"""

import functools
from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.nz.correction import compute_mean_and_std
from rail.afterburner.nz.estimator import (
    MIN_BIN_COVERED_FRACTION,
    MIN_BIN_EFFECTIVE_SAMPLE_SIZE,
    DoublyRobustNzEstimator,
)
from rail.afterburner.nz.sufficient_statistics import OUT_OF_SUPPORT_CELL, NzSufficientStatistics
from rail.afterburner.utils.arrays import Array, Columns

PDF_VARIANCE_PSEUDOCOUNT = 30  # A stratum's PDF variance has the weight of this many spectra's squared residuals.
SUPPORT_HALF_COUNT = 10  # This many targets bring half of the galaxies outside the spectra's support into it.
VARIANCE_EXPONENT = 3  # The objective is Σ variance³ over the bins, which the largest errors dominate.


@dataclass(frozen=True)
class StratifiedErrorModel:
    """The variance of each bin's mean as a function of the number of new spectra in each stratum.

    Attributes
    ----------
    fractions, residual_variances, spectra_counts
        Each stratum's fraction of its bin, variance of the redshift error and effective number of spectra, as
        (bins, cells).
    bin_widths
        The standard deviation of each bin's redshifts.
    fixed_variances
        The variance of each mean that more spectra do not lower.
    sampling_variances
        The present variance that they do lower, or NaN for a bin that has no error yet.
    """

    fractions: Array
    residual_variances: Array
    spectra_counts: Array
    bin_widths: Array
    fixed_variances: Array
    sampling_variances: Array

    @classmethod
    def from_estimator(
        cls, estimator: DoublyRobustNzEstimator, statistics: NzSufficientStatistics, survey: Columns, has_spectra: bool
    ) -> Self:
        """Build the model from the present calibration of a survey's bins.

        Parameters
        ----------
        estimator, statistics
            The survey's n(z) estimator and sufficient statistics.
        survey
            The `tomo_bin_index`, `cell` and `zsigma` of a random sample of the survey.
        has_spectra
            Whether the calibration sample is of observed galaxies, rather than simulated ones.
        """
        calibration, shape = estimator.calibrate_bins(statistics), statistics.cell_weights.shape
        counts, squared_residuals, pdf_variances = np.zeros((3, *shape))
        for index, sample in enumerate(calibration.samples):
            rows = survey["tomo_bin_index"] == index
            cells = survey["cell"][rows]
            pdf_variances[index] = _average_by_cell(cells, survey["zsigma"][rows] ** 2.0, np.ones(len(cells)), shape[1])
            cells, weights = estimator.held_out.table["cell"][sample.row_indices], sample.untruncated_weights
            squared_residuals[index] = _average_by_cell(cells, sample.centred_residuals**2, weights, shape[1])
            galaxy_weights = np.bincount(sample.galaxy_indices, weights)[sample.galaxy_indices]
            square_sums = np.bincount(cells, weights * galaxy_weights, shape[1])
            counts[index] = has_spectra * np.bincount(cells, weights, shape[1]) ** 2 / np.maximum(square_sums, 1e-300)
        weights = statistics.cell_weights.clip(min=0)
        covariances = calibration.error_model.compute_covariances([s.centred_residuals for s in calibration.samples])
        fixed = sum(np.diag(covariances[name]) for name in covariances.keys() - {"spectra", "fields"})
        fixed = fixed + calibration.error_model.shift_responses["spectra"][:, -1] ** 2 * has_spectra
        return cls(
            weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-300),
            (counts * squared_residuals + PDF_VARIANCE_PSEUDOCOUNT * pdf_variances)
            / (counts + PDF_VARIANCE_PSEUDOCOUNT),
            counts,
            compute_mean_and_std(calibration.stacked_masses, estimator.stacker.grid)[1],
            fixed,
            np.diag(calibration.covariance) - fixed,
        )

    def allocate_targets(self, candidate_counts: Array, target_count: int) -> Array:
        """Add one target at a time to the stratum in which it most lowers the objective.

        Parameters
        ----------
        candidate_counts
            The number of candidates in each stratum, as (bins, cells).
        target_count
            The number of targets, at most the number of candidates.

        Returns
        -------
        Array
            The flat index of each target's stratum, in order of decreasing priority.
        """
        added, strata = np.zeros(self.fractions.shape), np.empty(target_count, int)
        for rank in range(target_count):
            (sampling, uncovered), (next_sampling, next_uncovered) = map(self._compute_terms, (added, added + 1))
            sums = [terms.sum(axis=1, keepdims=True) for terms in (sampling, uncovered)]
            present = self._combine_terms(*sums)
            following = self._combine_terms(sums[0] + next_sampling - sampling, sums[1] + next_uncovered - uncovered)
            gains = present**VARIANCE_EXPONENT - following**VARIANCE_EXPONENT
            strata[rank] = np.where(added < candidate_counts, gains, -np.inf).argmax()
            added.flat[strata[rank]] += 1
        return strata

    def forecast_errors(self, added: Array) -> Array:
        """Forecast each bin's `mean_error`. It is NaN if the spectra would still not cover the bin.

        Parameters
        ----------
        added
            The number of new spectra in each stratum, as (bins, cells).
        """
        sampling, uncovered = (terms.sum(axis=1, keepdims=True) for terms in self._compute_terms(added))
        has_error = np.isfinite(self.sampling_variances) | (
            (1 - uncovered[:, 0] >= MIN_BIN_COVERED_FRACTION)
            & ((self.spectra_counts + added).sum(axis=1) >= MIN_BIN_EFFECTIVE_SAMPLE_SIZE)
        )
        return np.where(has_error, np.sqrt(self._combine_terms(sampling, uncovered)[:, 0]), np.nan)

    def _compute_terms(self, added: Array) -> tuple[Array, Array]:
        """Return each stratum's sampling variance and its uncovered fraction of the bin."""
        counts = self.spectra_counts + added
        uncovered = (counts == 0).astype(float)
        uncovered[:, OUT_OF_SUPPORT_CELL] = SUPPORT_HALF_COUNT / (SUPPORT_HALF_COUNT + added[:, OUT_OF_SUPPORT_CELL])
        return self.fractions**2 * self.residual_variances / np.maximum(counts, 1), self.fractions * uncovered

    def _combine_terms(self, sampling: Array, uncovered: Array) -> Array:
        """Return the variance of the means for the sums of `_compute_terms`, each as (bins, alternatives)."""
        modelled = sampling + (uncovered * self.bin_widths[:, None]) ** 2
        return np.asarray(self.fixed_variances[:, None] + self._scales[:, None] * modelled)

    @functools.cached_property
    def _scales(self) -> Array:
        """The factors that make the modelled variances equal the estimator's present ones."""
        sampling, uncovered = (terms.sum(axis=1) for terms in self._compute_terms(np.zeros(self.fractions.shape)))
        modelled = np.maximum(sampling + (uncovered * self.bin_widths) ** 2, 1e-300)
        return np.asarray(np.nan_to_num(self.sampling_variances / modelled, nan=1.0))


def _average_by_cell(cells: Array, values: Array, weights: Array, cell_count: int) -> Array:
    return np.bincount(cells, weights * values, cell_count) / np.maximum(
        np.bincount(cells, weights, cell_count), 1e-300
    )
