"""Record which ensemble members (trees, networks) were trained on each galaxy."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.identity.duplicate_matcher import DuplicateMatcher, GalaxyFingerprints
from rail.afterburner.utils.arrays import Array, check_model_consistency


@dataclass(frozen=True)
class TrainingRowIndex:
    """An index of the distinct training galaxies.

    Attributes
    ----------
    magnitude_hashes
        The hashes of their magnitudes, in ascending order.
    matcher
        The matcher by id and approximate photometry. A model of format 1 has None, and matches only exact
        magnitudes.
    """

    magnitude_hashes: Array
    matcher: DuplicateMatcher | None

    def __post_init__(self) -> None:
        check_model_consistency(
            len(self.magnitude_hashes) and (self.matcher is None or len(self.matcher.id_keys) == len(self)),
            "training rows: magnitude_hashes must be non-empty, and as long as the matcher's id_keys",
        )

    def __len__(self) -> int:
        return len(self.magnitude_hashes)

    def find_indices(self, fingerprints: GalaxyFingerprints) -> Array:
        """Return the index of each galaxy among the training galaxies, or −1 if it is not one of them.

        Parameters
        ----------
        fingerprints
            The galaxies to look up.
        """
        if self.matcher is not None:
            return self.matcher.find_indices(fingerprints)
        return self.find_indices_by_hash(fingerprints.magnitude_hashes)

    def find_indices_by_hash(self, hashes: Array) -> Array:
        """Return the index of the training galaxy with each hash, or −1 if there is none.

        Parameters
        ----------
        hashes
            Magnitude hashes, shape (rows,).
        """
        indices = np.searchsorted(self.magnitude_hashes, hashes).clip(max=len(self) - 1)
        return np.where(self.magnitude_hashes[indices] == hashes, indices, -1)


@dataclass(frozen=True)
class InBagMask:
    """A bit mask of the ensemble members that were trained on each galaxy of a `TrainingRowIndex`.

    Attributes
    ----------
    packed_bits
        The mask from `np.packbits`, shape (galaxies, ceil(member_count / 8)).
    """

    packed_bits: Array
    member_count: int

    def __post_init__(self) -> None:
        check_model_consistency(
            self.packed_bits.ndim == 2 and self.packed_bits.shape[1] == -(-self.member_count // 8),
            f"training rows: packed_bits has shape {self.packed_bits.shape} for {self.member_count} members",
        )

    @classmethod
    def from_mask(cls, in_bag_mask: Array) -> Self:
        """Pack a boolean mask.

        Parameters
        ----------
        in_bag_mask
            True where a member was trained on a galaxy, shape (galaxies, members).
        """
        return cls(np.packbits(in_bag_mask, axis=1), in_bag_mask.shape[1])

    def get_out_of_bag_mask(self, indices: Array) -> Array:
        """Return a (rows, members) mask that is true where a member was not trained on a galaxy.

        Parameters
        ----------
        indices
            Each galaxy's index in the `TrainingRowIndex`, or −1 for one that is out of bag for every member.
        """
        out_of_bag, is_training_row = np.ones((len(indices), self.member_count), bool), indices >= 0
        out_of_bag[is_training_row] = (
            np.unpackbits(self.packed_bits[indices[is_training_row]], axis=1, count=self.member_count) == 0
        )
        return out_of_bag
