"""The fit of a user's own galaxy population, from a catalogue of spectra."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io.settings import Settings
from rail.afterburner.io.training_reader import TrainingReader
from rail.afterburner.networks.worker import call_in_worker
from rail.afterburner.population.parameters import Parameters
from rail.afterburner.population.pretrained import Population
from rail.afterburner.population.sample import ObservedCatalogue
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.workflow.population_fitting import PopulationFitter

REFIT_PRIOR_SCALE, REFIT_STEP_COUNT = 0.4, 300
MAX_EFFECTIVE_SPECTRA_COUNT = 10_000
REFIT_SELECTION_PRIOR_SCALE = 2.0


def fit_population(
    initial: Parameters,
    sources: Sequence[tuple[ObservedCatalogue, float, float]],
    prior_scale: float,
    step_count: int,
    rng: np.random.Generator,
) -> Parameters:
    """Fit one class of the population to spectroscopic catalogues, in the training process.

    Parameters
    ----------
    initial
        The means of the priors.
    sources, prior_scale, step_count, rng
        As for `rail.afterburner.population.fitting.fit_to_spectra`.
    """
    arguments = {"population": initial, "sources": sources, "prior_scale": prior_scale}
    arguments |= {"step_count": step_count, "rng": rng}
    return dict(call_in_worker("rail.afterburner.population.fitting:fit_to_spectra", arguments, {}))


class PopulationTrainer:
    """The fit of the option `population` to a catalogue of spectra. The constructor reads and validates the inputs.

    Parameters
    ----------
    spectra
        The spectroscopic catalogue, as a table or file.
    settings
        The run's options.
    """

    def __init__(self, spectra: Any, settings: Settings) -> None:
        training = TrainingReader(spectra, settings).read()
        fitter = PopulationFitter.from_settings(training.bands.options.bands, settings)
        if fitter is None:
            raise InputError("Fitting a population needs the option filters, and a population other than none.")
        rows = np.flatnonzero(training.calibration_mask & training.labels.is_observed)
        if not len(rows):
            raise InputError("A population is fitted to observed galaxies, but every row is augmented or simulated.")
        self._fitter = fitter
        self._catalogue = ObservedCatalogue.from_galaxies(
            training.galaxies[rows], fitter.filters, training.redshift[rows]
        )

    def fit_population(self) -> Population:
        """Return the fitted population."""
        source = (
            self._catalogue,
            min(len(self._catalogue.sample), MAX_EFFECTIVE_SPECTRA_COUNT),
            REFIT_SELECTION_PRIOR_SCALE,
        )
        rng = self._fitter.options.create_rng(RandomStream.POPULATION_FIT)
        initial = self._fitter.population
        parameters = fit_population(initial.parameters, [source], REFIT_PRIOR_SCALE, REFIT_STEP_COUNT, rng)
        return replace(initial, parameters=parameters)
