"""The bits of the `flags` column."""

import enum

import numpy as np
from numpy.typing import ArrayLike

from rail.afterburner.utils.arrays import Array


class Flag(enum.IntFlag):
    """Per-galaxy quality flags. `docs/formats.md` describes how each case is handled."""

    NON_DETECTION = 1
    NOT_OBSERVED = 2
    NO_PHOTOMETRY = 4
    BAD_ERROR = 8
    FAR_FROM_TRAINING = 16
    OFF_GRID = 32
    TRAINING_ROW = 64
    BAD_PDF = 128
    BAD_POSITION = 256
    FAR_FROM_SPECTRA = 512
    UNADAPTED = 1024
    EXCLUDED = 2048
    UNREPRESENTED = 4096
    STAR = 8192

    def to_bitmask(self, condition: ArrayLike) -> Array:
        """Return an int32 flags array with this flag set where `condition` is true.

        Parameters
        ----------
        condition
            A boolean for each row.
        """
        return np.asarray(condition, np.int32) * np.int32(self)

    def is_set(self, flags: Array) -> Array:
        """Return a mask of the rows in which any bit of this flag is set.

        Parameters
        ----------
        flags
            The integer `flags` column.
        """
        return (flags & int(self)) != 0


UNUSABLE_FLAGS = Flag.NO_PHOTOMETRY | Flag.BAD_PDF | Flag.EXCLUDED | Flag.STAR
"""Galaxies with these flags get confidence 0 and are never selected."""

FLAG_DESCRIPTIONS = {
    Flag.NON_DETECTION: "Not detected in some band",
    Flag.NOT_OBSERVED: "Not observed in some band",
    Flag.NO_PHOTOMETRY: "Detected in no band",
    Flag.BAD_ERROR: "An unusable photometric error",
    Flag.FAR_FROM_TRAINING: "Outside the training distribution",
    Flag.OFF_GRID: "May lie off the redshift grid",
    Flag.TRAINING_ROW: "In the training set, and predicted out of bag",
    Flag.BAD_PDF: "An empty incoming PDF",
    Flag.BAD_POSITION: "No position",
    Flag.FAR_FROM_SPECTRA: "Far from every spectrum",
    Flag.UNADAPTED: "In a survey or file that the model is not adapted to",
    Flag.EXCLUDED: "Fails a condition of usable_if",
    Flag.UNREPRESENTED: "Fainter than the spectra, or of a kind that they lack",
    Flag.STAR: "More probably a star than not",
}
