"""Bootstrap and fold assignment of training rows to the members (trees or networks) of an ensemble."""

import numpy as np

from rail.afterburner.utils.arrays import Array


def draw_bootstrap_counts(group_ids: Array, n_members: int, rng: np.random.Generator) -> Array:
    """Draw a group bootstrap, and return each row's multiplicity for each member, shape (rows, members).

    Every group is out of bag for at least one member.

    Parameters
    ----------
    group_ids
        Each row's duplicate group, numbered from 0.
    n_members
        The number of ensemble members.
    rng
        The random generator.
    """
    group_count = group_ids.max() + 1
    counts = np.empty((group_count, n_members), np.uint8)
    for member in range(n_members):
        counts[:, member] = np.bincount(rng.integers(group_count, size=group_count), minlength=group_count)
    always_drawn = np.flatnonzero(counts.all(axis=1))
    counts[always_drawn, always_drawn % n_members] = 0
    return counts[group_ids]


def draw_fold_mask(group_ids: Array, n_members: int, held_out_fraction: float, rng: np.random.Generator) -> Array:
    """Draw a mask that is true where a member trains on a row, shape (rows, members).

    Parameters
    ----------
    group_ids
        Each row's duplicate group, numbered from 0.
    n_members
        The number of ensemble members.
    held_out_fraction
        The fraction of the groups that each member holds out. The held-out sets overlap as little as possible.
    rng
        The random generator.
    """
    group_count = group_ids.max() + 1
    rank_fraction = (rng.permutation(group_count)[group_ids, None] + 0.5) / group_count
    return (rank_fraction - np.arange(n_members) / n_members) % 1 > max(held_out_fraction, 1 / group_count) + 1e-12
