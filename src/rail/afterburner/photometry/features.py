"""Photometric features, each a linear combination of magnitudes."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.kernels.compilation import compile_exact_kernel
from rail.afterburner.photometry.bands import Bands
from rail.afterburner.utils.arrays import Array, check_model_consistency

FEATURE_BLOCK_ROWS = 64  # The kernel vectorises across this many rows.


@dataclass(frozen=True, eq=False)
class LinearFeatures:
    """Named linear combinations of magnitudes.

    Attributes
    ----------
    weights
        Coefficients, shape (inputs, features). The inputs are the bands, followed by any extra features.
    """

    names: tuple[str, ...]
    weights: Array

    def __post_init__(self) -> None:
        check_model_consistency(self.weights.ndim == 2 and self.weights.shape[1] == len(self.names), "features")

    def __len__(self) -> int:
        return len(self.names)

    def __add__(self, other: "LinearFeatures") -> Self:
        return type(self)(self.names + other.names, np.hstack([self.weights, other.weights]))

    def append_extra_features(self, names: tuple[str, ...]) -> Self:
        """Return a copy that also passes extra features through unchanged.

        Parameters
        ----------
        names
            Names of the extra features, whose input columns follow the magnitudes.
        """
        weights = np.pad(self.weights, (0, len(names)))
        weights[len(self.weights) :, len(self) :] = np.eye(len(names))
        return type(self)(self.names + names, weights)

    def __call__(self, magnitudes: Array) -> Array:
        """Compute the features, shape (rows, features).

        Parameters
        ----------
        magnitudes
            Magnitudes and any extra features, shape (rows, inputs), without missing values.
        """
        check_model_consistency(magnitudes.shape[1] == len(self.weights), "features")
        return _compute_linear_combinations(
            np.ascontiguousarray(magnitudes, np.float32), np.ascontiguousarray(self.weights, float)
        )


def build_empty_features(bands: Bands) -> LinearFeatures:
    """Return an empty feature set, to which others can be added.

    Parameters
    ----------
    bands
        Input bands.
    """
    return LinearFeatures((), np.empty((len(bands), 0)))


def build_difference_features(bands: Bands, order: int) -> LinearFeatures:
    """Return the finite differences of the magnitudes across adjacent bands.

    Parameters
    ----------
    bands
        Input bands.
    order
        0 for magnitudes, 1 for adjacent colours, 2 for band triplets (differences of adjacent colours).
    """
    names = bands.options.bands
    template = ("{0}", "{0} - {1}", "({0} - {1}) - ({1} - {2})")[order]
    labels = tuple(template.format(*names[first:]) for first in range(len(names) - order))
    return LinearFeatures(labels, (-1) ** order * np.diff(np.eye(len(names)), order, axis=1))


def build_reference_magnitude_feature(bands: Bands) -> LinearFeatures:
    """Return the feature that is the magnitude in the reference band.

    Parameters
    ----------
    bands
        Input bands.
    """
    return LinearFeatures((bands.options.bands[bands.reference_index],), np.eye(len(bands))[:, [bands.reference_index]])


def fit_principal_colours(magnitudes: Array) -> LinearFeatures:
    """Return the principal components of the colours, each scaled to unit variance.

    Parameters
    ----------
    magnitudes
        Magnitudes without missing values, shape (rows, bands).
    """
    colour_matrix = -np.diff(np.eye(magnitudes.shape[1]), axis=1)
    centred = (magnitudes - magnitudes.mean(axis=0, dtype=float)) @ colour_matrix
    variances, eigenvectors = np.linalg.eigh(centred.T @ centred / len(centred))
    names = tuple(f"principal colour {number}" for number in range(len(eigenvectors), 0, -1))
    return LinearFeatures(names, colour_matrix @ eigenvectors / np.sqrt(variances + 1e-6))


def compute_median_magnitudes(magnitudes: Array) -> Array:
    """Return each band's median magnitude, or 0 for a band without observations.

    Parameters
    ----------
    magnitudes
        Magnitudes, shape (rows, bands), with NaN for an unobserved band.
    """
    return np.asarray(np.ma.median(np.ma.masked_invalid(magnitudes), axis=0).filled(0))


def impute_median_colours(magnitudes: Array, median_magnitudes: Array) -> Array:
    """Fill each missing magnitude with the band's median plus the galaxy's mean offset in its observed bands.

    Parameters
    ----------
    magnitudes
        Magnitudes, shape (rows, bands), with NaN for an unobserved band. Not modified.
    median_magnitudes
        Median of each band, shape (bands,).
    """
    incomplete_rows, filled = np.flatnonzero(np.isnan(magnitudes).any(axis=1)), magnitudes.copy()
    mean_offsets = (
        np.ma.masked_invalid(magnitudes[incomplete_rows] - median_magnitudes).mean(axis=1, keepdims=True).filled(0)
    )
    filled[incomplete_rows] = np.where(
        np.isnan(magnitudes[incomplete_rows]), median_magnitudes + mean_offsets, magnitudes[incomplete_rows]
    )
    return filled


@compile_exact_kernel
def _compute_linear_combinations(magnitudes: Array, weights: Array) -> Array:
    # Not a matrix product, whose rounding would depend on the number of rows.
    features = np.empty((len(magnitudes), weights.shape[1]), np.float32)
    block, total = np.zeros((len(weights), FEATURE_BLOCK_ROWS)), np.empty(FEATURE_BLOCK_ROWS)
    for start in range(0, len(magnitudes), FEATURE_BLOCK_ROWS):
        inputs, outputs = magnitudes[start : start + FEATURE_BLOCK_ROWS], features[start:]
        for row in range(len(inputs)):
            for band in range(len(weights)):
                block[band, row] = inputs[row, band]
        for feature in range(weights.shape[1]):
            total[:] = 0
            for band in range(len(weights)):
                weight = weights[band, feature]
                if weight != 0:
                    for row in range(FEATURE_BLOCK_ROWS):
                        total[row] += block[band, row] * weight
            for row in range(len(inputs)):
                outputs[row, feature] = total[row]
    return features
