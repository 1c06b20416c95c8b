"""The base class of the models that use spectroscopic neighbours."""

from dataclasses import dataclass
from typing import Any

from rail.afterburner.estimators.base import TrainedMethod
from rail.afterburner.estimators.neighbours.pairs import SkyGalaxies, SpectroscopicNeighbourIndex
from rail.afterburner.flags import Flag
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array

ARRAY_ELEMENTS_PER_PAIR = 40  # Approximately the number of network inputs per pair.


@dataclass(frozen=True, repr=False, eq=False)
class TrainedNeighbourMethod(TrainedMethod):
    """A model that is applied with an in-memory spectroscopic sample of the survey's field."""

    requires_spectra = True

    options: Any

    def build_spectra_index(self, galaxies: Galaxies, redshift: Array, ids: Array) -> SpectroscopicNeighbourIndex:
        """Build the neighbour index of a spectroscopic sample.

        Parameters
        ----------
        galaxies
            The photometry and positions of the sample.
        redshift, ids
            The spectroscopic redshift and the id of each galaxy, shape (rows,).
        """
        return SpectroscopicNeighbourIndex(
            SkyGalaxies.from_galaxies(
                self.preprocessor.zero_point_corrector.homogenize_zero_points(galaxies), self.preprocessor
            ),
            redshift,
            ids,
        )

    def count_cells_per_row(self) -> int:
        return ARRAY_ELEMENTS_PER_PAIR * self.options.n_neighbours

    def get_out_of_bag_mask_and_flags(self, targets: SkyGalaxies) -> tuple[Array, Array]:
        """Look up the targets among the training rows.

        Parameters
        ----------
        targets
            The galaxies to predict for.

        Returns
        -------
        out_of_bag_mask
            True where a network was not trained on a target, shape (targets, networks).
        flags
            `Flag.TRAINING_ROW` for the targets that are training rows, shape (targets,).
        """
        training_row_indices = self.preprocessor.training_row_index.find_indices(targets.identity)
        return self.in_bag_mask.get_out_of_bag_mask(training_row_indices), Flag.TRAINING_ROW.to_bitmask(
            training_row_indices >= 0
        )
