"""Augmented training rows, and their weights."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.augmentation.matching import SED_FLUX_ZERO_POINT, SedMatcher
from rail.afterburner.augmentation.options import SEDMatchOptions
from rail.afterburner.augmentation.target_count import count_targets
from rail.afterburner.photometry.galaxies import Galaxies, to_flux
from rail.afterburner.training.labels import TrainingLabels
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.arrays import Array, concatenate_rows
from rail.afterburner.utils.threads import map_in_threads


@dataclass(frozen=True)
class AugmentedRows:
    """Training galaxies that are dimmed to match survey galaxies.

    Attributes
    ----------
    donor_indices
        The index of each row's donor in the training set.
    """

    galaxies: Galaxies
    labels: TrainingLabels
    donor_indices: Array

    @classmethod
    def generate_rows(cls, training: TrainingSet, survey: Galaxies, options: SEDMatchOptions) -> Self | None:
        """Generate augmented rows at the magnitudes where the training set underrepresents the survey.

        Parameters
        ----------
        training
            The training set, which provides the donors.
        survey
            A sample of the survey, in random order.
        options
            The SED matching options.

        Returns
        -------
        AugmentedRows or None
            None if no row is needed.
        """
        target_count = count_targets(options, len(training), len(survey))
        matcher, flux_unit = SedMatcher(training, survey[:target_count], options), to_flux(SED_FLUX_ZERO_POINT)
        if not len(matcher.target_indices):
            return None
        matches = concatenate_rows(
            list(map(vars, map_in_threads(matcher.match_targets, matcher.split_target_indices())))
        )
        return cls(
            Galaxies(flux_unit * matches["flux"].clip(min=0), flux_unit * matches["flux_errors"]),
            TrainingLabels.from_redshifts(matches["redshift"], is_augmented=True),
            matches["donor_indices"],
        )


def compute_augmentation_weights(group_ids: Array, is_observed: Array) -> Array:
    """Return a weight of 1 for each observed row, and 1 / (1 + n) for each of a galaxy's n augmented rows.

    An augmented row adds no independent redshift, so a galaxy's augmented rows have a total weight below 1.

    Parameters
    ----------
    group_ids
        The non-negative group id of each row, which an augmented row shares with its donor.
    is_observed
        A boolean mask that is False for augmented rows.
    """
    return np.where(is_observed, 1.0, 1 / (1 + np.bincount(group_ids, ~is_observed)[group_ids]))
