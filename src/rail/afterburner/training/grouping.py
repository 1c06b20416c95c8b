"""Grouping of the training rows that derive from one galaxy."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.identity.duplicate_matcher import GalaxyFingerprints
from rail.afterburner.identity.hashing import label_connected_rows
from rail.afterburner.identity.repeat_observations import MAX_REPEAT_REDSHIFT_DIFFERENCE, label_repeat_observations
from rail.afterburner.training.labels import TrainingLabels
from rail.afterburner.utils.arrays import Array


def label_observed_galaxies(fingerprints: GalaxyFingerprints, labels: TrainingLabels, positions: Array | None) -> Array:
    """Return a label that the observed rows of one galaxy share, masked for augmented rows, shape (rows,).

    An augmented row has its target's id and its donor's position, so neither identifies it.

    Parameters
    ----------
    fingerprints
        The ids and measured photometry of the rows.
    labels
        Their valid redshifts and label sources.
    positions
        Their RA and Dec in degrees, shape (rows, 2), or None.
    """
    rows, galaxy_labels = np.flatnonzero(labels.is_observed), np.ma.masked_all(len(labels), int)
    galaxy_labels[rows] = label_repeat_observations(
        fingerprints[rows], labels.redshift[rows], None if positions is None else positions[rows]
    )
    return galaxy_labels


def split_groups_by_redshift(group_ids: Array, galaxy_labels: Array, labels: TrainingLabels) -> Array:
    """Return an id for each distinct galaxy among the observed rows of the groups, shape (rows,).

    A group also holds galaxies that a model cannot distinguish, such as those beyond the depth in every band. Its rows
    are therefore one galaxy only if their redshifts agree or `galaxy_labels` links them.

    Parameters
    ----------
    group_ids
        Each row's group, whose rows are held out together.
    galaxy_labels
        The result of `label_observed_galaxies`.
    labels
        The rows' valid redshifts and label sources.
    """
    rows = np.flatnonzero(labels.is_observed)
    rows = rows[np.lexsort((labels.redshift[rows], group_ids[rows]))]
    is_linked = (np.diff(group_ids[rows]) == 0) & (
        np.diff(np.log1p(labels.redshift[rows])) <= MAX_REPEAT_REDSHIFT_DIFFERENCE
    )
    return label_connected_rows(len(labels), galaxy_labels, pairs=np.column_stack([rows[:-1], rows[1:]])[is_linked])


@dataclass(frozen=True)
class RepeatIndex:
    """The numbering of each galaxy's observed rows. An augmented row has rank 0 and count 1.

    Attributes
    ----------
    ranks
        Each row's index among the observed rows of its galaxy, shape (rows,).
    counts
        The number of those rows, shape (rows,).
    """

    ranks: Array
    counts: Array

    @classmethod
    def from_galaxy_ids(cls, galaxy_ids: Array, is_observed: Array) -> Self:
        """Number the observed rows of each galaxy, in row order.

        Parameters
        ----------
        galaxy_ids
            Each row's galaxy.
        is_observed
            False for augmented rows.
        """
        rows = np.flatnonzero(is_observed)
        rows = rows[np.argsort(galaxy_ids[rows], kind="stable")]
        _, starts, group_sizes = np.unique(galaxy_ids[rows], return_index=True, return_counts=True)
        ranks, counts = np.zeros(len(galaxy_ids), int), np.ones(len(galaxy_ids), int)
        ranks[rows] = np.arange(len(rows)) - np.repeat(starts, group_sizes)
        counts[rows] = np.repeat(group_sizes, group_sizes)
        return cls(ranks, counts)

    def select_observations(self, member_index: int = 0) -> Array:
        """Return a mask of one observed row of each galaxy, and of all augmented rows.

        Parameters
        ----------
        member_index
            The index of an ensemble member. Successive members cycle through a galaxy's rows.
        """
        return np.asarray(self.ranks == member_index % self.counts)
