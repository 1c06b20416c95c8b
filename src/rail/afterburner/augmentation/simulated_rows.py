"""The choice of the simulated galaxies that extend a training set to the magnitudes of a survey."""

import numpy as np

from rail.afterburner.adaptation.offset_fit import find_selection_band
from rail.afterburner.augmentation.rows import AugmentedRows
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.training.labels import TrainingLabels
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.arrays import Array

GAP_MAGNITUDE_BIN_COUNT = 20
GAP_FILLING_FRACTION = 0.5  # A bin is filled up to this fraction of its simulated galaxies.


def select_simulated_rows(
    training: TrainingSet, galaxies: Galaxies, redshift: Array, rng: np.random.Generator
) -> AugmentedRows:
    """Return the simulated galaxies that fill the magnitude bins in which the spectra are too few.

    They keep the survey's galaxies within the training distribution. Each has a random donor, whose fold it shares.

    Parameters
    ----------
    training
        The spectra.
    galaxies, redshift
        Simulated galaxies with the survey's magnitude distribution, in random order.
    rng
        Draws the rows and the donors.
    """
    band_index = find_selection_band(galaxies)
    fluxes, spectra_fluxes = galaxies.flux[:, band_index], training.galaxies.flux[training.calibration_mask, band_index]
    edges = np.quantile(fluxes, np.arange(1, GAP_MAGNITUDE_BIN_COUNT) / GAP_MAGNITUDE_BIN_COUNT)
    spectra_counts = np.bincount(np.searchsorted(edges, np.nan_to_num(spectra_fluxes)), minlength=len(edges) + 1)
    keep_probabilities = GAP_FILLING_FRACTION - spectra_counts * GAP_MAGNITUDE_BIN_COUNT / len(galaxies)
    rows = np.flatnonzero(rng.random(len(galaxies)) < keep_probabilities[np.searchsorted(edges, fluxes)])
    labels = TrainingLabels.from_redshifts(redshift[rows], is_augmented=True)
    return AugmentedRows(galaxies[rows], labels, np.resize(rng.permutation(len(training)), len(rows)))
