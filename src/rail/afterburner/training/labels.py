"""Training labels: a redshift with its error and its source."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array, concatenate_rows

MAX_SPECTROSCOPIC_ERROR = 0.003  # Divided by 1 + z. A label with a larger error is a many-band redshift.


class LabelSource(enum.IntEnum):
    """Where a training row's redshift and photometry come from."""

    SPECTRUM = 0
    AUGMENTED = 1
    MANY_BAND = 2


@dataclass(frozen=True)
class TrainingLabels:
    """The labels of training rows. Every array has shape (rows,).

    Attributes
    ----------
    redshift
        The redshift to train on. `deconvolve_labels` replaces it with a draw of the true redshift.
    measured_redshift, errors
        The catalogue's redshift, and its 1σ error, which is 0 for an exact label.
    systematic_errors
        The uncertainty of the correction for bias and outliers, in z. It does not average out between similar galaxies.
    sources
        The `LabelSource` of each row.
    """

    redshift: Array
    measured_redshift: Array
    errors: Array
    systematic_errors: Array
    sources: Array

    def __len__(self) -> int:
        return len(self.redshift)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    @classmethod
    def from_redshifts(cls, redshift: Array, is_augmented: Array | bool = False, errors: Array | float = 0.0) -> Self:
        """Create the labels that a catalogue states.

        Parameters
        ----------
        redshift
            The redshifts, shape (rows,).
        is_augmented
            Nonzero for the rows that were generated, as a scalar or shape (rows,). A masked value is zero.
        errors
            The 1σ errors in z. They are negligible up to `MAX_SPECTROSCOPIC_ERROR`, and in a generated row.
        """
        is_augmented = np.ma.filled(is_augmented, 0) != 0
        is_many_band = (errors > MAX_SPECTROSCOPIC_ERROR * (1 + redshift)) & np.logical_not(is_augmented)
        sources = np.where(is_many_band, LabelSource.MANY_BAND, LabelSource.AUGMENTED * is_augmented).astype(np.int8)
        redshift = redshift.astype(float)
        return cls(redshift, redshift, np.where(is_many_band, errors, 0.0), np.zeros(len(redshift)), sources)

    @classmethod
    def concatenate_labels(cls, parts: Sequence["TrainingLabels"]) -> Self:
        """Concatenate the labels of several sets of rows.

        Parameters
        ----------
        parts
            The sets, in order.
        """
        return cls(**concatenate_rows([vars(part) for part in parts]))

    @property
    def is_observed(self) -> Array:
        """Whether each row is an observed galaxy, rather than a generated one."""
        return np.asarray(self.sources != LabelSource.AUGMENTED)

    @property
    def is_many_band(self) -> Array:
        """Whether each label has an error that cannot be neglected."""
        return np.asarray(self.sources == LabelSource.MANY_BAND)

    @property
    def uncertainties(self) -> Array | None:
        """`errors` and `systematic_errors`, shape (rows, 2), or None if all are zero."""
        values = np.column_stack([self.errors, self.systematic_errors]).astype(np.float32)
        return values if values.any() else None


@dataclass(frozen=True)
class TrainingRows:
    """The rows of a training catalogue, before they are validated, sorted and grouped into a `TrainingSet`.

    Attributes
    ----------
    source_ids
        Rows with the same id derive from one galaxy, shape (rows,). None if the catalogue has no such ids.
    adaptation, importance_weights
        If `galaxies` are adapted to a survey: the adaptation, and each row's importance weight, shape (rows,).
    """

    galaxies: Galaxies
    labels: TrainingLabels
    source_ids: Array | None = None
    adaptation: Adaptation | None = None
    importance_weights: Array | None = None

    def __getitem__(self, rows: Array) -> Self:
        names = ("galaxies", "labels", "source_ids", "importance_weights")
        return replace(self, **{name: values[rows] for name in names if (values := getattr(self, name)) is not None})
