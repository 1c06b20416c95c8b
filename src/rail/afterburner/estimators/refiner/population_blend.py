"""The blend of the Refiner's PDFs with the population's, by the local density of the spectra."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from rail.afterburner.adaptation.class_prior import GALAXY, QUASAR
from rail.afterburner.estimators.refiner.support import SpectroscopicSupport
from rail.afterburner.pdfs.calibration import LogRedshiftGrid
from rail.afterburner.population.emulator import PopulationEmulator
from rail.afterburner.training.preprocessor import PreprocessedBatch
from rail.afterburner.utils.arrays import Array

SPECTROSCOPIC_SUPPORT_COLUMN = "spectroscopic_support"
MAX_SPECTRA_COUNT = 100.0  # The spectra's weight is constant beyond this number of neighbours.
MAX_WEIGHT_CANDIDATES = np.linspace(0, 1, 11)
HALF_WEIGHT_COUNT_CANDIDATES = (3.0, 10.0, 30.0)
# Spectra of another camera are validated on that camera, which overstates their accuracy on the survey.
OTHER_FILTERS_WEIGHT_FACTOR = 0.6
MIN_QUASAR_WEIGHT = 0.005


class _QuasarMasses(NamedTuple):
    """The `rows` that may be quasars, their `masses` as quasars, and the probability of one that the spectra lack."""

    rows: Array
    masses: Array
    unrepresented_weights: Array


@dataclass(frozen=True)
class PopulationBlend:
    """The population's emulator, and the weight that the spectra have against it.

    With n spectra nearby, that weight is proportional to n / (n + `half_weight_count`). It reaches `max_spectra_weight`
    at `MAX_SPECTRA_COUNT`.
    """

    emulator: PopulationEmulator
    support: SpectroscopicSupport
    max_spectra_weight: float = 0.0
    half_weight_count: float = HALF_WEIGHT_COUNT_CANDIDATES[0]

    def select_weights(
        self, preprocessed: PreprocessedBatch, masses: Array, grid: LogRedshiftGrid, redshift: Array, weights: Array
    ) -> Self:
        """Return the blend with the lowest CDE loss on held-out spectra.

        Parameters
        ----------
        preprocessed, redshift, weights
            The held-out galaxies, their redshifts and their calibration weights.
        masses, grid
            Their probability masses from the spectra alone, and the working grid.
        """
        counts = self.support.count_spectra(preprocessed, MAX_SPECTRA_COUNT)
        population_masses = self._predict_population_masses(preprocessed, grid)[0]
        differences, inverse_widths = masses - population_masses, 1 / (1 + grid.redshifts)
        # A galaxy's loss is quadratic in the spectra's weight.
        quadratic_terms = np.square(differences) @ inverse_widths
        at_truth = (differences * inverse_widths)[np.arange(len(redshift)), grid.find_nearest_nodes(redshift)]
        linear_terms = 2 * ((differences * population_masses) @ inverse_widths - at_truth)

        def compute_loss(blend: Self) -> float:
            spectra_weights = blend._convert_counts(counts)
            return float(weights @ (spectra_weights * (linear_terms + spectra_weights * quadratic_terms)))

        candidates = (
            replace(self, max_spectra_weight=float(max_weight), half_weight_count=count)
            for max_weight, count in itertools.product(MAX_WEIGHT_CANDIDATES, HALF_WEIGHT_COUNT_CANDIDATES)
        )
        best_blend = min(candidates, key=compute_loss)
        factor = OTHER_FILTERS_WEIGHT_FACTOR if self.emulator.population.has_own_filters else 1.0
        return replace(best_blend, max_spectra_weight=factor * best_blend.max_spectra_weight)

    def mix_masses(self, preprocessed: PreprocessedBatch, masses: Array, grid: LogRedshiftGrid) -> Array:
        """Mix the population's probability masses into `masses` in place, and return the spectra's weights.

        Parameters
        ----------
        preprocessed
            The preprocessed photometry of the galaxies.
        masses, grid
            Their probability masses from the spectra alone, and the working grid.
        """
        spectra_weights = np.zeros(len(masses), np.float32)
        if self.max_spectra_weight:
            spectra_weights = self._convert_counts(self.support.count_spectra(preprocessed, MAX_SPECTRA_COUNT))
        population_masses, quasars = self._predict_population_masses(preprocessed, grid)
        masses -= population_masses
        masses *= spectra_weights[:, None]
        masses += population_masses
        if quasars is not None:  # The spectra say nothing about the quasars that they lack.
            masses[quasars.rows] += quasars.unrepresented_weights[:, None] * (quasars.masses - masses[quasars.rows])
            spectra_weights[quasars.rows] *= 1 - quasars.unrepresented_weights
        return spectra_weights

    def describe_blend(self) -> str:
        """Return clauses on the population's fit and its weight, without a final full stop."""
        extent = "every PDF"
        if self.max_spectra_weight:
            extent = f"{1 - self.max_spectra_weight:.0%} of a PDF where spectra are dense, and more where they are not"
        return f"{self.emulator.population.describe_fit()}. It makes up {extent}"

    def _convert_counts(self, counts: Array) -> Array:
        scale = self.max_spectra_weight * (1 + self.half_weight_count / MAX_SPECTRA_COUNT)
        return np.asarray(scale * counts / (counts + self.half_weight_count), np.float32)

    def _predict_population_masses(
        self, preprocessed: PreprocessedBatch, grid: LogRedshiftGrid
    ) -> tuple[Array, _QuasarMasses | None]:
        """Return the masses of galaxies and of the quasars that the spectra represent, and those of any quasars."""
        bands, hashes = preprocessed.preprocessor.bands.options.bands, preprocessed.magnitude_hashes
        masses = self.emulator.predict_masses(preprocessed.corrected, bands, hashes, grid)
        adaptation, probabilities = preprocessed.preprocessor.adaptation, preprocessed.class_probabilities
        if probabilities is None or self.emulator.quasars is None:
            return masses, None
        assert adaptation is not None
        assert adaptation.class_prior is not None
        weights = probabilities[:, QUASAR] / (probabilities[:, GALAXY] + probabilities[:, QUASAR]).clip(min=1e-30)
        if not len(rows := np.flatnonzero(weights > MIN_QUASAR_WEIGHT)):
            return masses, None
        quasar_masses = self.emulator.quasars.predict_masses(preprocessed.corrected[rows], bands, hashes[rows], grid)
        unrepresented = weights[rows] * np.float32(1 - adaptation.class_prior.represented_quasar_fraction)
        represented = (weights[rows] - unrepresented) / (1 - unrepresented).clip(min=1e-6)
        masses[rows] += represented.clip(max=1)[:, None] * (quasar_masses - masses[rows])
        return masses, _QuasarMasses(rows, quasar_masses, unrepresented)
