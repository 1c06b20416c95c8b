"""The correction of survey galaxies and of training galaxies to a model's zero points."""

from dataclasses import dataclass, replace

import numpy as np

from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.adaptation.zero_points import apply_magnitude_offsets
from rail.afterburner.identity.membership import TrainingRowIndex
from rail.afterburner.photometry.bands import compute_fingerprints
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array


@dataclass(frozen=True)
class ZeroPointCorrector:
    """Subtracts the survey's offsets from a survey galaxy, and its own field's from a training galaxy.

    Attributes
    ----------
    adaptation
        The model's adaptation, or None for no correction.
    training_row_index
        The index by which training galaxies are recognised.
    """

    adaptation: Adaptation | None
    training_row_index: TrainingRowIndex

    def homogenize_zero_points(self, spectra: Galaxies) -> Galaxies:
        """Put the training catalogue on the common zero points of its fields. Return any other sample unchanged.

        `training_row_index` may hold only part of that catalogue, and `correct_zero_points` would apply the survey's
        offsets to the other rows.

        Parameters
        ----------
        spectra
            A spectroscopic sample. It is the training catalogue if it has at least half of the indexed training rows.
        """
        if self.adaptation is None or spectra.is_corrected:
            return spectra
        if (
            np.isin(self.training_row_index.magnitude_hashes, compute_fingerprints(spectra).magnitude_hashes).mean()
            < 0.5
        ):
            return spectra
        return replace(
            self.adaptation.field_zero_points.correct_photometry(spectra), unadapted_source=spectra, is_corrected=True
        )

    def correct_zero_points(self, galaxies: Galaxies, is_training_row: Array | None = None) -> Galaxies:
        """Return the galaxies on the training set's zero points.

        Parameters
        ----------
        galaxies
            The galaxies to correct. Those with `is_corrected` are returned unchanged.
        is_training_row
            A mask of the rows that get the offsets of their training field instead of the survey's, shape (rows,). By
            default, the rows whose magnitude hashes are in `training_row_index`.
        """
        if self.adaptation is None or not self.adaptation.has_correction or galaxies.is_corrected:
            return galaxies
        if is_training_row is None:
            is_training_row = np.isin(
                compute_fingerprints(galaxies).magnitude_hashes, self.training_row_index.magnitude_hashes
            )
        offsets = self.adaptation.survey_zero_points.evaluate_offsets(galaxies)
        offsets[is_training_row] = self.adaptation.field_zero_points.evaluate_offsets(galaxies[is_training_row])
        return apply_magnitude_offsets(galaxies, offsets)
