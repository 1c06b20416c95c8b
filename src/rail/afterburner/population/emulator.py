"""A network that reproduces the population's redshift PDFs, so that prediction evaluates no SED."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rail.afterburner.networks.layers import Architecture, InputScaler, TrainedNetwork, predict_members
from rail.afterburner.networks.mixture_density import MixtureDensityHead, build_mixture_architecture
from rail.afterburner.pdfs.calibration import LogRedshiftGrid
from rail.afterburner.pdfs.gaussians import MIN_SIGMA_GRID_STEPS, add_gaussians
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.population.classifier import ObjectClassifier
from rail.afterburner.population.encoder import FluxEncoder, select_bands
from rail.afterburner.population.spectral_fit import CalibratedPopulation
from rail.afterburner.utils.arrays import Array

HIDDEN_LAYERS, GAUSSIAN_COUNT = (64,) * 5, 6
ARCHITECTURE: Architecture = build_mixture_architecture(HIDDEN_LAYERS, GAUSSIAN_COUNT)
FOLD_INDICATORS = (
    -1.0,
    1.0,
)  # The input that selects the fit without each fold of the spectra. 0 selects the mean fit.


@dataclass(frozen=True)
class PopulationEmulator:
    """A mixture density network, trained on galaxies simulated from a population that is fitted to one survey.

    Attributes
    ----------
    population
        The fitted population, which only explanations evaluate.
    fold_hashes
        For each fold, the sorted magnitude hashes of its spectra. Each is predicted by the fit that did not use it.
    redshift_sample
        A sample of the simulated redshifts.
    classifier, quasars
        The survey's classifier of stars and quasars, and the emulator of its quasars. That emulator has neither.
    """

    population: CalibratedPopulation
    encoder: FluxEncoder
    scaler: InputScaler
    mixture_head: MixtureDensityHead
    network: TrainedNetwork
    fold_hashes: tuple[Array, ...]
    redshift_sample: Array
    classifier: ObjectClassifier | None = None
    quasars: "PopulationEmulator | None" = None

    def predict_masses(
        self, galaxies: Galaxies, bands: Sequence[str], magnitude_hashes: Array, grid: LogRedshiftGrid
    ) -> Array:
        """Predict the probability masses on a working grid, shape (galaxies, grid nodes).

        Parameters
        ----------
        galaxies, bands
            Galaxies on the training set's zero points, and the names of their bands.
        magnitude_hashes
            Each galaxy's hash, by which the spectra of the fit are recognised.
        grid
            The working grid.
        """
        indicators = np.zeros(len(galaxies))
        for indicator, hashes in zip(FOLD_INDICATORS, self.fold_hashes, strict=False):
            starts, stops = (hashes.searchsorted(magnitude_hashes, side) for side in ("left", "right"))
            indicators[stops > starts] = indicator
        inputs = self.scaler(
            self.encoder.encode_galaxies(select_bands(galaxies, bands, self.population.bands), indicators)
        )
        gaussians = self.mixture_head.decode_components(predict_members([self.network], ARCHITECTURE, inputs)[0])
        gaussians[0] *= grid.log_step
        gaussians[2] = gaussians[2].clip(min=MIN_SIGMA_GRID_STEPS * grid.log_step)
        masses, offsets = (
            np.zeros((len(galaxies), grid.size), np.float32),
            GAUSSIAN_COUNT * np.arange(len(galaxies) + 1),
        )
        add_gaussians(masses, grid.log_step * np.arange(grid.size), gaussians.reshape(3, -1), offsets)
        return masses
