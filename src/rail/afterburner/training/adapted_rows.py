"""A training catalogue that is adapted to a survey."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.errors import InputError
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.population.emulator import PopulationEmulator
from rail.afterburner.training.labels import TrainingLabels, TrainingRows
from rail.afterburner.training.stars import StarSample
from rail.afterburner.utils.arrays import Array


@dataclass(frozen=True)
class AdaptedRows:
    """The degraded, weighted and possibly augmented rows of a training catalogue. Arrays have shape (rows,).

    Attributes
    ----------
    galaxies
        The adapted photometry, with the measured photometry as its `unadapted_source`.
    catalogue_indices
        Each row's index in the original catalogue, or its donor's for an augmented row.
    group_ids
        The id that the rows of one galaxy share.
    augmentation_weights
        The factor that limits the total weight of a galaxy's augmented rows.
    importance_weights
        The weights for the covariate shift to the survey. Augmented rows have weight 1.
    selection_labels
        As in `Galaxies`.
    band_names
        The name of each band of `galaxies`.
    stars
        The catalogue's stars with the survey's noise, or None.
    population_emulator
        The emulator of the population from which the augmented rows are simulated, or None.
    """

    galaxies: Galaxies
    labels: TrainingLabels
    catalogue_indices: Array
    group_ids: Array
    augmentation_weights: Array
    importance_weights: Array
    selection_labels: Array
    adaptation: Adaptation
    band_names: Sequence[str]
    stars: StarSample | None = None
    population_emulator: PopulationEmulator | None = None

    def select_bands(self, band_names: Sequence[str]) -> Self:
        """Return these rows with some of their bands.

        Parameters
        ----------
        band_names
            The bands to keep, in order. `InputError` is raised for one that was not adapted.
        """
        if list(band_names) == list(self.band_names):
            return self
        for name in (name for name in band_names if name not in self.band_names):
            raise InputError(f"Band {name} is not among the adapted bands {', '.join(self.band_names)}. Check bands.")
        indices = np.array([self.band_names.index(name) for name in band_names])

        def select_fluxes[Source: (Galaxies, StarSample)](source: Source) -> Source:
            return replace(source, flux=source.flux[:, indices], flux_errors=source.flux_errors[:, indices])

        return replace(
            self,
            galaxies=replace(select_fluxes(self.galaxies), unadapted_source=select_fluxes(self.galaxies.unadapted)),
            adaptation=self.adaptation.select_bands(indices),
            band_names=band_names,
            stars=self.stars and select_fluxes(self.stars),
        )

    def to_training_rows(self, sources: Galaxies) -> TrainingRows:
        """Combine the adapted photometry with the other attributes of the original rows.

        Parameters
        ----------
        sources
            For each row, the original catalogue's galaxy, whose id, position and weight it gets. Only an observed row
            gets its extra features.
        """
        galaxies = replace(
            sources,
            flux=self.galaxies.flux,
            flux_errors=self.galaxies.flux_errors,
            unadapted_source=Galaxies(self.galaxies.unadapted.flux, self.galaxies.unadapted.flux_errors),
            is_corrected=True,
            weights=self.augmentation_weights * (1 if sources.weights is None else sources.weights),
            extra_features={
                name: np.where(self.labels.is_observed, values, np.nan)
                for name, values in sources.extra_features.items()
            },
            selection_labels=self.selection_labels.astype(np.int8),
        )
        return TrainingRows(galaxies, self.labels, self.group_ids, self.adaptation, self.importance_weights)
