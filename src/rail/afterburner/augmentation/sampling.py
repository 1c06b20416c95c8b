"""Sampling probabilities for the targets of SED matching."""

import numpy as np

from rail.afterburner.utils.arrays import Array

MAX_AUGMENTATION_RATIO = 4.0  # Maximum augmented rows per observed row with `fill_gaps`.
DEFICIT_MAGNITUDE_BIN_COUNT = 12


def compute_augmentation_probabilities(donor_magnitudes: Array, target_magnitudes: Array) -> Array:
    """Compute each target's probability of getting an augmented row.

    Observed and augmented rows together then follow the targets' magnitude distribution. A bin's deficit is ignored
    unless it exceeds both 3σ of the Poisson noise and 25% of the expected count.

    Parameters
    ----------
    donor_magnitudes, target_magnitudes
        The reference-band magnitudes of the training galaxies and of the survey galaxies.
    """
    edges = np.quantile(target_magnitudes, np.arange(1, DEFICIT_MAGNITUDE_BIN_COUNT) / DEFICIT_MAGNITUDE_BIN_COUNT)
    bin_indices = np.searchsorted(edges, target_magnitudes)
    donor_counts, target_counts = (
        np.bincount(indices, minlength=DEFICIT_MAGNITUDE_BIN_COUNT)
        for indices in (np.searchsorted(edges, donor_magnitudes), bin_indices)
    )
    # Normalize to the third of the bins with the highest donor-to-target ratio.
    expected_counts = (
        np.sort(donor_counts / np.maximum(target_counts, 1))[-DEFICIT_MAGNITUDE_BIN_COUNT // 3 :].mean() * target_counts
    )
    poisson_error = expected_counts * np.sqrt(1 / np.maximum(expected_counts, 1) + 1 / np.maximum(target_counts, 1))
    deficit = np.where(
        expected_counts - donor_counts > np.maximum(3 * poisson_error, 0.25 * expected_counts),
        expected_counts - donor_counts,
        0,
    )
    deficit *= min(1.0, MAX_AUGMENTATION_RATIO * len(donor_magnitudes) / max(deficit.sum(), 1))
    return (deficit / np.maximum(target_counts, 1))[bin_indices]
