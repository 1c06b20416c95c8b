"""A training set prepared for the neighbour models: spectroscopic index, targets and folds."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.estimators.neighbours.pairs import SkyGalaxies, SpectroscopicNeighbourIndex
from rail.afterburner.flags import Flag
from rail.afterburner.identity.membership import InBagMask
from rail.afterburner.training.folds import draw_fold_mask
from rail.afterburner.training.preprocessor import Preprocessor
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.training.validation import MIN_TRAINING_GALAXIES
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.options import MethodOptions
from rail.afterburner.utils.random_streams import RandomStream


@dataclass(frozen=True)
class NeighbourTrainingField:
    """The training galaxies as spectroscopic neighbours, and the subset of them that are also targets.

    Attributes
    ----------
    target_indices
        The targets' row indices in `training_set`.
    in_bag_mask
        True where a network trains on a target, shape (targets, networks).
    """

    training_set: TrainingSet
    preprocessor: Preprocessor
    spectra_index: SpectroscopicNeighbourIndex
    target_indices: Array
    targets: SkyGalaxies
    in_bag_mask: Array

    @classmethod
    def from_training_set(cls, training: TrainingSet, max_targets: int, n_folds: int, options: MethodOptions) -> Self:
        """Index the training galaxies, draw the targets and assign them to folds.

        Parameters
        ----------
        training
            The spectroscopic sample, with positions.
        max_targets
            The maximum number of targets.
        n_folds
            The number of folds, one per network.
        options
            The source of the random seed.
        """
        preprocessor = training.get_preprocessor(options)
        galaxies = SkyGalaxies.from_galaxies(training.galaxies, preprocessor)
        positioned_rows = np.flatnonzero(~Flag.BAD_POSITION.is_set(galaxies.flags))
        if len(positioned_rows) < MIN_TRAINING_GALAXIES:
            raise InputError(
                f"Only {len(positioned_rows)} training galaxies have a position (minimum {MIN_TRAINING_GALAXIES}). "
                "Check ra_col and dec_col."
            )
        target_indices = options.create_rng(RandomStream.NEIGHBOUR_TARGETS).permutation(positioned_rows)[:max_targets]
        in_bag_mask = draw_fold_mask(
            np.unique(training.group_ids[target_indices], return_inverse=True)[1],
            n_folds,
            1 / n_folds,
            options.create_rng(RandomStream.NEIGHBOUR_FOLDS),
        )
        preprocessor = preprocessor.restrict_training_rows(training.build_training_row_index(target_indices))
        return cls(
            training,
            preprocessor,
            SpectroscopicNeighbourIndex(galaxies, training.redshift, training.catalogue_indices),
            target_indices,
            galaxies[target_indices],
            in_bag_mask,
        )

    @property
    def target_redshift(self) -> Array:
        """The targets' redshifts."""
        return self.training_set.redshift[self.target_indices]

    @property
    def membership(self) -> InBagMask:
        """The packed `in_bag_mask`, in the order of the preprocessor's `TrainingRowIndex`."""
        return self.training_set.build_in_bag_mask(self.in_bag_mask, self.target_indices)
