"""Correction of the training redshifts for sample variance from large-scale structure.

Spectroscopic redshifts cluster at the overdensities of their field. Held-out galaxies share these, so training and
tuning favour PDFs with spikes at those redshifts, which do not generalise to other fields.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.pdfs.calibration import LogRedshiftGrid
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.options import MethodOptions, Options, option

OVERDENSITY_BIN_WIDTH = 0.0005  # In ln(1 + z), as are the widths below.
OVERDENSITY_KERNEL_WIDTH = 0.0015  # The width of an overdensity in redshift space: 450 km/s.
MAX_NZ_BANDWIDTH = 0.05  # The true n(z) is assumed to be smooth on this scale.
NZ_BANDWIDTH_PER_SIGMA = 0.4  # The bandwidth of a shallow sample, as a fraction of its standard deviation.
MIN_RMS_OVERDENSITY = 0.1  # Weaker structure is not corrected.
MAX_REDSHIFT_JITTER = 0.002


@dataclass(frozen=True, kw_only=True)
class FieldOptions(Options):
    """Whether a method learns the large-scale structure of the training field."""

    same_field: bool = option(
        False, "Keep the training field's redshift structure, for a survey that lies inside that field.", paper=True
    )


@dataclass(frozen=True, kw_only=True)
class StructureOptions(FieldOptions, MethodOptions):
    """The options common to TPZ and the Refiner."""


def smooth_counts(counts: Array, bandwidth: float) -> Array:
    """Smooth a histogram with a Gaussian kernel and a multiplicative bias correction.

    The correction (Jones, Linton & Nielsen 1995) restores broad peaks. Without it a smooth n(z) would appear to have
    structure.

    Parameters
    ----------
    counts
        The histogram, shape (bins,).
    bandwidth
        The standard deviation of the kernel, in bins.
    """
    from scipy.ndimage import gaussian_filter1d

    pilot_estimate = gaussian_filter1d(counts, bandwidth) + 1e-12
    return np.asarray(pilot_estimate * gaussian_filter1d(counts / pilot_estimate, bandwidth))


def compute_nz_bandwidth(log_redshift_std: float) -> float:
    """Compute the smoothing bandwidth in ln(1 + z) that separates large-scale structure from the n(z).

    Parameters
    ----------
    log_redshift_std
        The standard deviation of the sample's ln(1 + z).
    """
    return min(MAX_NZ_BANDWIDTH, NZ_BANDWIDTH_PER_SIGMA * log_redshift_std)


@dataclass(frozen=True)
class SampleVarianceWeights:
    """Weights that undo the ratio of a field's redshift density to the cosmic mean.

    Attributes
    ----------
    rms_overdensity
        The RMS of that ratio about 1, with shot noise subtracted. It is 0 if below `MIN_RMS_OVERDENSITY`.
    weights
        The expected inverse of the ratio at each galaxy's redshift, normalised to a mean of 1.
    bandwidth
        The smoothing scale in ln(1 + z) that separates the n(z) from large-scale structure.
    """

    rms_overdensity: float
    weights: Array
    bandwidth: float

    @classmethod
    def fit(cls, redshift: Array, group_ids: Array, is_observed: Array) -> Self:
        """Estimate the overdensities of a field and the weights that undo them.

        Parameters
        ----------
        redshift
            The training redshifts, shape (rows,).
        group_ids
            Each row's duplicate group. A group is counted once.
        is_observed
            False for augmented rows, which are weighted but not counted.
        """
        from scipy.ndimage import gaussian_filter1d

        bin_indices = np.rint(np.log1p(redshift) / OVERDENSITY_BIN_WIDTH).astype(int)
        distinct_rows = np.flatnonzero(is_observed)[np.unique(group_ids[is_observed], return_index=True)[1]]
        counts = np.bincount(bin_indices[distinct_rows], minlength=bin_indices.max() + 1).astype(float)
        bandwidth = compute_nz_bandwidth(OVERDENSITY_BIN_WIDTH * bin_indices[distinct_rows].std())

        # Counts within a window whose variance for independent galaxies equals its mean, as a Poisson count's does.
        window_width = 2 * np.sqrt(np.pi) * OVERDENSITY_KERNEL_WIDTH / OVERDENSITY_BIN_WIDTH
        observed = window_width * gaussian_filter1d(counts, OVERDENSITY_KERNEL_WIDTH / OVERDENSITY_BIN_WIDTH)
        expected = window_width * smooth_counts(counts, max(bandwidth / OVERDENSITY_BIN_WIDTH, 1))
        variance = np.sum((observed - expected) ** 2 - expected) / np.sum(expected**2)
        if variance < MIN_RMS_OVERDENSITY**2:
            return cls(0.0, np.ones(len(redshift)), bandwidth)
        # With a gamma prior of this variance on the ratio ρ, the mean of 1 / ρ given the other galaxies. The prior
        # keeps shot noise out of the weights, so a sparse or wide sample keeps its effective sample size.
        leave_one_out_counts = np.maximum(observed[bin_indices] - np.sqrt(2), 0)
        weights = (expected[bin_indices] + 1 / variance) / (leave_one_out_counts + 1 / variance)
        return cls(float(np.sqrt(variance)), weights / weights.mean(), bandwidth)

    @property
    def jitter_scale(self) -> float:
        """The standard deviation in ln(1 + z) of the jitter that fills voids, which have no galaxies to reweight."""
        return MAX_REDSHIFT_JITTER * min(self.rms_overdensity / 0.5, 1.0)

    def jitter_redshifts(self, redshift: Array, rng: np.random.Generator) -> Array:
        """Add Gaussian noise of `jitter_scale` in ln(1 + z), reflected at z = 0.

        Parameters
        ----------
        redshift
            The redshifts, shape (rows,).
        rng
            The generator of the noise.
        """
        return np.expm1(np.abs(np.log1p(redshift) + self.jitter_scale * rng.standard_normal(len(redshift))))

    def compute_nz_correction_factors(self, pdfs: Pdfs, grid: LogRedshiftGrid) -> Array | None:
        """Compute the factor at each grid node that smooths the stacked PDFs, or None if they are nearly smooth.

        Parameters
        ----------
        pdfs
            The PDFs of held-out training galaxies.
        grid
            The grid of the factors.
        """
        if not self.rms_overdensity:
            return None
        stacked_masses = (
            Pdfs.from_unnormalized(pdfs.grid, pdfs.density.sum(axis=0, keepdims=True))
            .compute_bin_probabilities(grid.edges)[0]
            .astype(float)
        )
        floor = 0.01 * stacked_masses.max()  # Damps the factors in the tails, where shot noise dominates.
        factors = (smooth_counts(stacked_masses, max(self.bandwidth / grid.log_step, 1)) + floor) / (
            stacked_masses + floor
        )
        has_structure = np.average((factors - 1) ** 2, weights=stacked_masses) > MIN_RMS_OVERDENSITY**2
        return factors.astype(np.float32) if has_structure else None
