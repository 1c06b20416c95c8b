"""Weighted counts of survey galaxies in an annulus around each reference galaxy and random point."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.clustering.options import ClusteringOptions
from rail.afterburner.kernels.compilation import compile_inline, compile_kernel
from rail.afterburner.utils.arrays import Array, iterate_slices
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.utils.sphere import to_unit_vectors
from rail.afterburner.utils.threads import map_in_threads

MIN_REFERENCE_REDSHIFT = 0.02  # Below it, the annulus is about a degree wide, and peculiar velocities dominate.
RANDOMS_PER_REFERENCE, MIN_RANDOM_COUNT = 3, 150_000  # A small reference sample gets more for each, at little cost.
HUBBLE_DISTANCE, MATTER_DENSITY = 4475.0, 0.315  # In Mpc for h = 0.67. They only set the angle of the annulus.
MIN_OVERLAP_RADIUS = np.radians(3 / 60)  # A centre is inside the survey if a binned galaxy is at least this close.
STRIP_HEIGHT = np.radians(1.5 / 60)  # Galaxies are sorted by right ascension within strips of declination.
STRIP_KEY_SPACING = 8.0  # A galaxy's sort key is its strip times this, plus its right ascension in radians.
CENTRES_PER_TASK = 10_000


def count_randoms(reference_count: int) -> int:
    """Return the number of random points to use, which is a multiple of the number of references.

    Parameters
    ----------
    reference_count
        The number of references.
    """
    return reference_count * max(RANDOMS_PER_REFERENCE, min(MIN_RANDOM_COUNT // reference_count, 20))


def compute_angular_diameter_distances(redshifts: Array) -> Array:
    """Compute the distances in Mpc, for flat ΛCDM.

    Parameters
    ----------
    redshifts
        The redshifts, up to 20.
    """
    edges = np.linspace(0, 20, 4001)
    expansion_rates = np.sqrt(MATTER_DENSITY * (1 + (edges[1:] + edges[:-1]) / 2) ** 3 + 1 - MATTER_DENSITY)
    comoving_distances = HUBBLE_DISTANCE * np.append(0, np.cumsum(np.diff(edges) / expansion_rates))
    return np.asarray(np.interp(redshifts, edges, comoving_distances) / (1 + redshifts))


@dataclass(frozen=True)
class PairCounts:
    """The counts around the centres that lie inside one part of a survey.

    Attributes
    ----------
    centre_indices
        The indices of those centres.
    densities
        Σ v / (θ θ_max) over each centre's annulus, which is proportional to a surface density, as (centres, bins).
    """

    centre_indices: Array
    densities: Array

    @classmethod
    def merge(cls, parts: list["PairCounts"]) -> Self:
        """Sum the counts of several parts of a survey.

        Parameters
        ----------
        parts
            At least one part. Those with fewer bins are padded with zeros.
        """
        indices = np.unique(np.concatenate([part.centre_indices for part in parts]))
        densities = np.zeros((len(indices), max(part.densities.shape[1] for part in parts)))
        for part in parts:
            densities[np.searchsorted(indices, part.centre_indices), : part.densities.shape[1]] += part.densities
        return cls(indices, densities)


@dataclass(frozen=True)
class AnnulusCentres:
    """The reference galaxies and the random points, sorted by position.

    Attributes
    ----------
    positions
        RA and Dec in degrees, as (centres, 2).
    redshifts, weights, is_reference
        Each as (centres,).
    radii
        The outer radius of each annulus, in radians.
    radius_ratio
        The inner radius over the outer one.
    """

    positions: Array
    redshifts: Array
    weights: Array
    is_reference: Array
    radii: Array
    radius_ratio: float

    @classmethod
    def from_catalogues(cls, references: Array, randoms: Array | None, options: ClusteringOptions) -> Self:
        """Combine the references with random points, of which at most `count_randoms` are used.

        Parameters
        ----------
        references, randoms
            RA, Dec, redshift and weight, as (rows, 4). A random point with a redshift of NaN is given that of a random
            reference. Without randoms, the references' own positions are used in that way.
        options
            The separations and the seed.
        """
        rng, count = options.create_rng(RandomStream.CLUSTERING_RANDOMS), count_randoms(len(references))
        references = references[np.lexsort(references.T)]
        if randoms is None:
            randoms = np.tile(references * [1, 1, np.nan, 1], (count // len(references), 1))
        randoms = randoms[rng.permutation(len(randoms))[:count]]
        randoms[:, 2] = np.where(np.isnan(randoms[:, 2]), np.resize(references[:, 2], len(randoms)), randoms[:, 2])
        rows = np.vstack([references, randoms])
        order = np.argsort(_compute_sort_keys(rows[:, :2]), kind="stable")
        rows = rows[order]
        radii = options.max_separation / compute_angular_diameter_distances(rows[:, 2])
        ratio = options.min_separation / options.max_separation
        return cls(rows[:, :2], rows[:, 2], rows[:, 3], order < len(references), radii, ratio)

    def count_pairs(
        self, positions: Array, bin_indices: Array, weights: Array, centre_indices: Array | None = None
    ) -> PairCounts:
        """Count one part of a survey around the centres.

        Parameters
        ----------
        positions
            The galaxies' finite RA and Dec in degrees, as (rows, 2).
        bin_indices, weights
            Their non-negative bin indices, and their weights.
        centre_indices
            The ascending indices of the centres to use. If None, all.
        """
        keys = _compute_sort_keys(positions)
        order = np.argsort(keys)
        galaxies = np.column_stack([to_unit_vectors(*positions.T), weights, bin_indices])[order]
        strip_count = int(np.pi / STRIP_HEIGHT) + 1
        keys = keys[order]
        strip_starts = np.searchsorted(keys, STRIP_KEY_SPACING * np.arange(strip_count + 1))
        indices = np.arange(len(self.radii)) if centre_indices is None else centre_indices
        margins, declinations = np.degrees(np.maximum(self.radii[indices], MIN_OVERLAP_RADIUS)), positions[:, 1]
        indices = indices[
            (self.positions[indices, 1] + margins >= declinations.min(initial=np.inf))
            & (self.positions[indices, 1] - margins <= declinations.max(initial=-np.inf))
        ]
        densities, is_inside = np.zeros((len(indices), bin_indices.max(initial=0) + 1)), np.zeros(len(indices), bool)

        def count_block(rows: slice) -> None:
            block = indices[rows]
            angles = np.radians(np.column_stack([self.positions[block, 0] % 360, self.positions[block, 1]]))
            centres = np.column_stack([to_unit_vectors(*self.positions[block].T), angles, self.radii[block]])
            _count_annuli(densities[rows], is_inside[rows], centres, self.radius_ratio, galaxies, keys, strip_starts)

        list(map_in_threads(count_block, iterate_slices(len(indices), CENTRES_PER_TASK)))
        return PairCounts(indices[is_inside], densities[is_inside])


def _compute_sort_keys(positions: Array) -> Array:
    strips = np.floor(np.radians(positions[:, 1] + 90) / STRIP_HEIGHT)
    return np.asarray(STRIP_KEY_SPACING * strips + np.radians(positions[:, 0] % 360))


@compile_inline
def _find_first_key(keys: Array, low: int, high: int, key: float) -> int:
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
    return low


@compile_kernel
def _count_annuli(
    densities: Array, is_inside: Array, centres: Array, ratio: float, galaxies: Array, keys: Array, strip_starts: Array
) -> None:
    """Accumulate the counts. A row of `centres` is x, y, z, RA, Dec, radius; one of `galaxies` is x, y, z, v, bin."""
    for index in range(len(centres)):
        x, y, z, ra, dec, radius = centres[index]
        reach = max(radius, MIN_OVERLAP_RADIUS)
        half_width = np.pi if abs(dec) + reach >= np.pi / 2 else np.arcsin(np.sin(reach) / np.cos(dec))
        inner_square, outer_square, has_neighbour = (ratio * radius) ** 2, radius**2, False
        first_strip = max(int((dec - reach + np.pi / 2) / STRIP_HEIGHT), 0)
        for strip in range(first_strip, min(int((dec + reach + np.pi / 2) / STRIP_HEIGHT) + 1, len(strip_starts) - 1)):
            for turn in (-2 * np.pi, 0.0, 2 * np.pi):  # The range of right ascension may wrap around.
                low, high = max(ra - half_width + turn, 0.0), min(ra + half_width + turn, 2 * np.pi)
                if low >= high:
                    continue
                end, offset = strip_starts[strip + 1], STRIP_KEY_SPACING * strip
                row = _find_first_key(keys, strip_starts[strip], end, offset + low)
                while row < end and keys[row] < offset + high:
                    square = (galaxies[row, 0] - x) ** 2 + (galaxies[row, 1] - y) ** 2 + (galaxies[row, 2] - z) ** 2
                    has_neighbour |= inner_square <= square < reach**2
                    if inner_square <= square < outer_square:
                        densities[index, int(galaxies[row, 4])] += galaxies[row, 3] / (np.sqrt(square) * radius)
                    row += 1
        is_inside[index] = has_neighbour
