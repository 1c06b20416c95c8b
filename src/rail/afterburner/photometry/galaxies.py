"""The in-memory representation of galaxies, independent of the file format."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Self

import numpy as np

from rail.afterburner.utils.arrays import Array, Columns, take_rows

POGSON_FACTOR = 2.5 / np.log(10)
NANOJANSKY_ZERO_POINT = 31.4  # The AB magnitude of 1 nJy.


@dataclass(frozen=True)
class Galaxies:
    """Measurements of a set of galaxies.

    Attributes
    ----------
    flux, flux_errors
        In nJy, shape (rows, bands). An unobserved band has a flux of NaN. A non-detection has its measured flux, which
        may be negative, or 0 if the catalogue gives none. A missing error is NaN.
    ids
        Integers, floats or bytes. None if the catalogue has no ids.
    positions
        RA and Dec in degrees, shape (rows, 2), with NaN where unknown.
    weights
        Sample weight of each galaxy.
    extra_features
        Additional numeric columns by name, with NaN for missing values.
    unadapted_source
        For training galaxies that are already adapted to a survey: the same galaxies before adaptation.
    is_corrected
        Whether the fluxes are already on the training set's zero points, so that a model must not correct them.
    usable_mask
        Whether each galaxy satisfies the option `usable_if`. None if all do.
    selection_labels
        For training galaxies: an integer label shared by fields with a similar galaxy selection. None if unknown.
    file_keys
        For survey galaxies: a hash of the absolute path of each one's file. None if unknown.
    sizes
        The column `size_col`, with NaN for missing values. None if the catalogue has none.
    survey_columns
        For survey galaxies: any sample weights and bin indices, under their names in the outputs.
    """

    flux: Array
    flux_errors: Array
    ids: Array | None = None
    positions: Array | None = None
    weights: Array | None = None
    extra_features: Columns = field(default_factory=dict)
    unadapted_source: "Galaxies | None" = None
    usable_mask: Array | None = None
    selection_labels: Array | None = None
    is_corrected: bool = False
    file_keys: Array | None = None
    sizes: Array | None = None
    survey_columns: Columns = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.flux)

    def __getitem__(self, rows: Array | slice) -> Self:
        selected = {
            attribute.name: values[rows]
            for attribute in fields(self)
            if isinstance(values := getattr(self, attribute.name), np.ndarray | Galaxies)
        }
        tables = {name: take_rows(getattr(self, name), rows) for name in ("extra_features", "survey_columns")}
        return replace(self, **selected, **tables)  # type: ignore[arg-type]

    @classmethod
    def concatenate_photometry(cls, parts: Sequence["Galaxies"]) -> Self:
        """Concatenate the fluxes, flux errors and extra features of several sets, and drop all other attributes.

        Parameters
        ----------
        parts
            Sets of galaxies with the same bands. Only the extra features of the first are kept, with NaN where another
            set lacks one.
        """
        features = {
            name: np.concatenate([part.extra_features.get(name, np.full(len(part), np.nan)) for part in parts])
            for name in parts[0].extra_features
        }
        flux, errors = np.vstack([part.flux for part in parts]), np.vstack([part.flux_errors for part in parts])
        return cls(flux, errors, extra_features=features)

    @functools.cached_property
    def magnitudes(self) -> Array:
        """AB magnitudes, shape (rows, bands), with +inf for a non-detection and NaN for an unobserved band."""
        with np.errstate(divide="ignore"):
            return NANOJANSKY_ZERO_POINT - POGSON_FACTOR * np.log(np.maximum(self.flux, 0))

    @functools.cached_property
    def errors(self) -> Array:
        """Errors of `magnitudes`, valid only for detections."""
        with np.errstate(all="ignore"):
            return POGSON_FACTOR * self.flux_errors / self.flux

    @property
    def unadapted(self) -> "Galaxies":
        """The galaxies before any adaptation, from which their fingerprints are computed."""
        return self if self.unadapted_source is None else self.unadapted_source

    @property
    def has_detection(self) -> Array:
        """Whether each galaxy is detected in at least one band."""
        return np.asarray((self.flux > 0).any(axis=1))

    @property
    def is_usable_detection(self) -> Array:
        """Whether each galaxy is detected and satisfies `usable_if`, and so may be sampled to characterise a survey."""
        return self.has_detection if self.usable_mask is None else self.has_detection & self.usable_mask


def to_flux(magnitudes: Array | float) -> Array:
    """Convert magnitudes to fluxes in nJy.

    Parameters
    ----------
    magnitudes
        AB magnitudes, of any shape.
    """
    return np.exp((NANOJANSKY_ZERO_POINT - magnitudes) / POGSON_FACTOR)
