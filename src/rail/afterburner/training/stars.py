"""The stars of a training file, which are used for star-galaxy separation and not for redshift training."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.identity.hashing import hash_rows
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array, check_model_consistency, take_rows

MAX_STELLAR_REDSHIFT = 0.002  # A radial velocity of 600 km/s.
MIN_STARS, MAX_STARS = 20, 3000


@dataclass(frozen=True)
class StarSample:
    """A sample of stars, with photometry in the same form as that of the training galaxies.

    Attributes
    ----------
    magnitude_hashes
        The hashes of their measured magnitudes.
    star_to_galaxy_ratio
        The number of stars per galaxy in the training file.
    """

    flux: Array
    flux_errors: Array
    features: dict[str, Array]
    magnitude_hashes: Array
    star_to_galaxy_ratio: float

    def __post_init__(self) -> None:
        check_model_consistency(
            self.flux.shape == self.flux_errors.shape and len(self.flux) == len(self.magnitude_hashes), "stars"
        )

    @classmethod
    def from_objects(cls, objects: Galaxies, is_star: Array, n_galaxies: int) -> Self | None:
        """Select up to `MAX_STARS` distinct detected stars in hash order. Return None if fewer than `MIN_STARS`.

        Parameters
        ----------
        objects
            The objects of the training file.
        is_star
            A mask of the stars, shape (rows,).
        n_galaxies
            The number of galaxies in the file.
        """
        stars = objects[np.flatnonzero(is_star & objects.has_detection)]
        hashes, rows = np.unique(hash_rows(stars.magnitudes), return_index=True)
        if len(rows) < MIN_STARS:
            return None
        rows, star_to_galaxy_ratio = rows[:MAX_STARS], len(rows) / max(n_galaxies, 1)
        features = take_rows(stars.extra_features, rows)
        return cls(stars.flux[rows], stars.flux_errors[rows], features, hashes[:MAX_STARS], star_to_galaxy_ratio)

    @property
    def objects(self) -> Galaxies:
        """The stars' photometry and extra features."""
        return Galaxies(self.flux, self.flux_errors, extra_features=self.features)
