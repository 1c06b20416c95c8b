"""Helpers shared by the tests of `TrainingSetAdapter`."""

import numpy as np
from simulation import BAND_OPTIONS, drop_redshifts, simulate_catalogue

from rail.afterburner.io import adapted_catalogue
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.formats import open_catalogue
from rail.afterburner.io.settings import Settings
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.workflow.training_adaptation import TrainingSetAdapter

TRAINING_SET = simulate_catalogue(4000, 1)


def adapt_training_set(survey, spectra=TRAINING_SET, **options):
    """Adapt `spectra` to `survey`, and return the adapted table and its `Adaptation`."""
    table = TrainingSetAdapter(
        spectra, drop_redshifts(survey), Settings(BAND_OPTIONS | {"augment": False} | options)
    ).build_table()
    return table, adapted_catalogue.read_adaptation(open_catalogue(table, CatalogueOptions()), BAND_OPTIONS["bands"])


def evaluate_offsets_at(zero_points, ra, dec):
    return zero_points.evaluate_offsets(Galaxies(np.ones((1, 5)), np.ones((1, 5)), positions=np.array([[ra, dec]])))[0]
