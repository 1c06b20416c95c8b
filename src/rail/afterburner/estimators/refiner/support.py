"""The spectroscopic support of the Refiner: where observed spectra justify a correction of the incoming PDFs."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.flags import Flag
from rail.afterburner.kernels.compilation import compile_exact_kernel
from rail.afterburner.pdfs.gridded import Pdfs, compute_cell_edges, compute_off_grid_flags
from rail.afterburner.training.preprocessor import PreprocessedBatch
from rail.afterburner.utils.arrays import Array, check_model_consistency

MAX_SUPPORT_POINTS = 20_000
MAGNITUDE_KERNEL_RADIUS = 0.75  # In magnitudes.
COLOUR_KERNEL_RADIUS = 2.0  # The RMS colour difference, in standard deviations of the spectra's colours.
MIN_COLOUR_SCALE = 0.05  # In magnitudes.
FULL_SUPPORT_COUNT = 10.0  # The kernel-weighted number of spectra from which the correction applies in full.
MIN_SUPPORT_WEIGHT = 0.1  # Below this, a galaxy is flagged as outside the training distribution.


@dataclass(frozen=True)
class SpectroscopicSupport:
    """A kernel estimate of the number of observed spectra near a galaxy in magnitude and colour.

    Attributes
    ----------
    projection
        The map from magnitudes to the reference magnitude and the colours, in kernel radii, shape (bands, bands).
    points
        The projected spectra, sorted by their first column, shape (points, bands).
    spectra_per_point
        The number of spectra that each point represents. It exceeds 1 if the points are a subsample.
    """

    projection: Array
    points: Array
    spectra_per_point: float

    def __post_init__(self) -> None:
        check_model_consistency(
            self.points.ndim == 2 and self.projection.shape == (self.points.shape[1],) * 2 and self.projection.size,
            "spectroscopic support",
        )

    @classmethod
    def fit(cls, magnitudes: Array, reference_index: int) -> Self:
        """Scale the kernel to the spectra's colours, and store the spectra.

        Parameters
        ----------
        magnitudes
            The imputed magnitudes of distinct observed galaxies in random order, shape (galaxies, bands). There may be
            none.
        reference_index
            The index of the reference band.
        """
        sample, identity = magnitudes[:MAX_SUPPORT_POINTS], np.eye(magnitudes.shape[1])
        colour_axes = np.diff(identity, axis=1)
        colour_scales = np.diff(sample, axis=1).std(axis=0).clip(min=MIN_COLOUR_SCALE) if len(sample) else 1.0
        colour_axes /= COLOUR_KERNEL_RADIUS * np.sqrt(colour_axes.shape[1]) * colour_scales
        projection = np.column_stack([identity[reference_index] / MAGNITUDE_KERNEL_RADIUS, colour_axes])
        points = (sample @ projection).astype(np.float32)
        return cls(
            projection, points[np.argsort(points[:, 0], kind="stable")], max(len(magnitudes) / MAX_SUPPORT_POINTS, 1.0)
        )

    def compute_weights(self, preprocessed: PreprocessedBatch) -> Array:
        """Compute each galaxy's weight, which rises smoothly from 0 without spectra to 1 at `FULL_SUPPORT_COUNT`.

        Parameters
        ----------
        preprocessed
            The preprocessed photometry of the galaxies. A training galaxy does not count as its own neighbour.
        """
        fractions = self.count_spectra(preprocessed, FULL_SUPPORT_COUNT) / FULL_SUPPORT_COUNT
        return np.asarray(fractions**2 * (3 - 2 * fractions), np.float32)

    def count_spectra(self, preprocessed: PreprocessedBatch, max_count: float) -> Array:
        """Compute the kernel-weighted number of other spectra near each galaxy.

        Parameters
        ----------
        preprocessed
            The preprocessed photometry of the galaxies.
        max_count
            The count at which the search stops.
        """
        denoised = preprocessed.denoised
        check_model_consistency(denoised.magnitudes.shape[1] == len(self.projection), "spectroscopic support")
        kernel_sums = _sum_kernels(
            np.ascontiguousarray(denoised.average_draws(denoised.magnitudes), float),
            self.projection,
            self.points,
            (max_count + 1) / self.spectra_per_point,
        )
        counts = self.spectra_per_point * kernel_sums - (preprocessed.training_row_indices >= 0)
        return np.asarray(counts.clip(0, max_count))


@compile_exact_kernel
def _sum_kernels(magnitudes: Array, projection: Array, points: Array, max_sum: float) -> Array:
    """Sum the biweight kernel (1 − d²)² over `points` for each galaxy, stopping once the sum exceeds `max_sum`."""
    sums, query, sort_keys = np.zeros(len(magnitudes)), np.empty(len(projection)), points[:, 0].astype(np.float64)
    for row in range(len(magnitudes)):
        query[:] = 0
        for band in range(len(projection)):
            for axis in range(len(projection)):
                query[axis] += magnitudes[row, band] * projection[band, axis]
        centre = np.searchsorted(sort_keys, query[0])
        for step in (1, -1):  # Outwards from the nearest magnitudes, which contribute most.
            index = centre if step == 1 else centre - 1
            while 0 <= index < len(points) and abs(sort_keys[index] - query[0]) < 1 and sums[row] <= max_sum:
                squared_distance = 0.0
                for axis in range(len(query)):
                    squared_distance += (points[index, axis] - query[axis]) ** 2
                sums[row] += max(1 - squared_distance, 0.0) ** 2
                index += step
    return sums


def mix_with_incoming(refined: Pdfs, incoming: Pdfs, support_weights: Array) -> Pdfs:
    """Mix the refined PDFs in place with the incoming ones, and flag the galaxies that are below `MIN_SUPPORT_WEIGHT`.

    The mixture is formed on the output grid, because the working grid ends at the highest training redshift.

    Parameters
    ----------
    refined, incoming
        The PDFs, each on its own grid.
    support_weights
        The mixing weight of `refined`, from 0 to 1, shape (galaxies,).
    """
    rows = np.flatnonzero(support_weights < 1)
    if not len(rows):
        return refined
    if np.array_equal(incoming.grid, refined.grid):
        incoming_density, overlap = incoming.density[rows], np.ones(len(rows), np.float32)
    else:
        edges = compute_cell_edges(refined.grid)
        masses = incoming[rows].compute_bin_probabilities(edges)
        incoming_density = Pdfs.from_unnormalized(refined.grid, masses / np.diff(edges)).density
        overlap = masses.sum(axis=1).clip(0, 1)
    weights, on_grid = support_weights[rows], refined.on_grid_probability.copy()
    incoming_share = (1 - weights) * overlap
    on_grid[rows] = weights * on_grid[rows] + incoming_share
    fractions = (incoming_share / on_grid[rows].clip(min=1e-30))[:, None]
    refined.density[rows] = (1 - fractions) * refined.density[rows] + fractions * incoming_density
    flags = compute_off_grid_flags(on_grid) | Flag.FAR_FROM_TRAINING.to_bitmask(support_weights < MIN_SUPPORT_WEIGHT)
    return replace(refined, on_grid_probability=on_grid, flags=flags)
