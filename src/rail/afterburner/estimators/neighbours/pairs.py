"""Nearest-neighbour search in a spectroscopic sample on the sphere, and pair features."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner.identity.duplicate_matcher import GalaxyFingerprints
from rail.afterburner.identity.hashing import hash_rows, label_connected_rows
from rail.afterburner.identity.repeat_observations import find_coincident_pairs
from rail.afterburner.kernels.compilation import compile_exact_kernel
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.training.preprocessor import Preprocessor
from rail.afterburner.training.training_set import is_valid_redshift
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.sphere import RADIANS_PER_ARCSEC, to_unit_vectors

SELF_MATCH_RADIUS_ARCSEC = 1.0  # A spectrum within this radius is treated as the target itself.
MAX_SKY_NEIGHBOURS = 500
MAX_SPECTRA_PER_POSITION = 100  # More implies placeholder positions, which the search must skip one by one.


@dataclass(frozen=True)
class SkyGalaxies:
    """Preprocessed galaxies with sky positions.

    Attributes
    ----------
    position_vectors
        Unit vectors, shape (rows, 3). NaN for an invalid position.
    magnitudes
        The magnitudes followed by any extra features. A missing value is the mean of its imputed draws.
    """

    position_vectors: Array
    magnitudes: Array
    identity: GalaxyFingerprints
    in_distribution_weight: Array
    flags: Array

    def __len__(self) -> int:
        return len(self.flags)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(**{name: values[rows] for name, values in vars(self).items()})

    @classmethod
    def from_galaxies(cls, galaxies: Galaxies, preprocessor: Preprocessor) -> Self:
        """Preprocess galaxies and convert their positions to unit vectors.

        Parameters
        ----------
        galaxies
            The galaxies, which must have positions.
        preprocessor
            The model's preprocessor.
        """
        assert galaxies.positions is not None
        batch, vectors = preprocessor.transform(galaxies), to_unit_vectors(*galaxies.positions.T)
        photometry, imputed = batch.photometry, batch.imputed
        flags = imputed.flags | Flag.BAD_POSITION.to_bitmask(np.isnan(vectors[:, 2]))
        return cls(
            vectors,
            imputed.average_draws(imputed.inputs),
            photometry.fingerprints,
            imputed.in_distribution_weight,
            flags,
        )


@dataclass(frozen=True)
class NeighbourPairs:
    """Each target's neighbours in order of increasing separation. All arrays have shape (targets, neighbours).

    Attributes
    ----------
    neighbour_indices
        Indices into the `SpectroscopicNeighbourIndex`.
    separation
        The angular separation in arcseconds.
    is_valid
        False for the padding of a target with too few neighbours.
    """

    neighbour_indices: Array
    separation: Array
    is_valid: Array


class SpectroscopicNeighbourIndex:
    """A k-d tree of the usable galaxies of a spectroscopic sample, independent of the catalogue's row order.

    Parameters
    ----------
    galaxies
        The sample. Rows without a position, a valid redshift or a detected band are dropped, as are repeat
        observations of a galaxy.
    redshift, ids
        The spectroscopic redshift and the id of each galaxy, shape (rows,).
    """

    def __init__(self, galaxies: SkyGalaxies, redshift: Array, ids: Array) -> None:
        unusable = (Flag.BAD_POSITION | Flag.NO_PHOTOMETRY).is_set(galaxies.flags)
        rows = np.flatnonzero(is_valid_redshift(redshift) & ~unusable)
        if not len(rows):
            raise InputError("No spectroscopic galaxy has a position, a redshift and a detected band.")
        _check_duplicate_positions(galaxies.position_vectors[rows])
        rows = rows[np.argsort(galaxies.identity.magnitude_hashes[rows], kind="stable")]
        rows = rows[_find_distinct_indices(galaxies[rows], redshift[rows])]
        rows = rows[
            KDTree(galaxies.position_vectors[rows], balanced_tree=False).indices
        ]  # Tree order improves memory locality.
        self.galaxies, self.redshift, self.ids = galaxies[rows], redshift[rows].astype(np.float32), ids[rows]
        self.kd_tree = KDTree(self.galaxies.position_vectors, balanced_tree=False)
        self._feature_cache: dict[Callable[[Array], Array], Array] = {}

    def __len__(self) -> int:
        return len(self.redshift)

    def select_rows(self, rows: Array) -> "SpectroscopicNeighbourIndex":
        """Build the index of a subset of these galaxies.

        Parameters
        ----------
        rows
            Indices into this index, not into the catalogue.
        """
        return SpectroscopicNeighbourIndex(self.galaxies[rows], self.redshift[rows], self.ids[rows])

    def find_nearest(self, targets: SkyGalaxies, neighbour_count: int) -> NeighbourPairs:
        """Find each target's nearest neighbours, excluding self-matches by position or by photometry.

        Parameters
        ----------
        targets
            The query galaxies. One with an invalid position has no neighbours.
        neighbour_count
            The number of neighbours per target.
        """
        shape = (len(targets), neighbour_count)
        pairs = NeighbourPairs(np.zeros(shape, np.intp), np.full(shape, 180 * 3600, np.float32), np.zeros(shape, bool))
        rows, extra_count = np.flatnonzero(~Flag.BAD_POSITION.is_set(targets.flags)), 1
        while len(rows):
            query_count = min(neighbour_count + extra_count, len(self))
            chords, candidate_indices = (
                result.reshape(-1, query_count)
                for result in self.kd_tree.query(targets.position_vectors[rows], query_count)
            )
            is_duplicate = (
                self.galaxies.identity.magnitude_hashes[candidate_indices]
                == targets.identity.magnitude_hashes[rows, None]
            )
            is_distinct = (chords > SELF_MATCH_RADIUS_ARCSEC * RADIANS_PER_ARCSEC) & ~is_duplicate
            is_selected = is_distinct & (np.cumsum(is_distinct, axis=1, dtype=np.int32) <= neighbour_count)
            selected_counts = is_selected.sum(axis=1)
            output_mask = np.zeros(shape, bool)
            output_mask[rows] = np.arange(neighbour_count) < selected_counts[:, None]
            pairs.neighbour_indices[output_mask], pairs.is_valid[output_mask] = candidate_indices[is_selected], True
            pairs.separation[output_mask] = 2 * np.arcsin(np.minimum(chords[is_selected] / 2, 1)) / RADIANS_PER_ARCSEC
            rows, extra_count = rows[(selected_counts < neighbour_count) & (query_count < len(self))], 4 * extra_count
        return pairs

    def gather_features(self, compute_features: Callable[[Array], Array], pairs: NeighbourPairs) -> Array:
        """Return the features of each pair's neighbour, shape (features, targets, neighbours).

        Parameters
        ----------
        compute_features
            Maps `SkyGalaxies.magnitudes` to (rows, features). Its result for the whole sample is cached.
        pairs
            Each target's neighbours in this index.
        """
        if compute_features not in self._feature_cache:
            self._feature_cache[compute_features] = np.ascontiguousarray(compute_features(self.galaxies.magnitudes).T)
        return self._feature_cache[compute_features].take(pairs.neighbour_indices, axis=1)

    def compute_tangent_offsets(self, targets: SkyGalaxies, pairs: NeighbourPairs) -> tuple[Array, Array]:
        """Compute each neighbour's east and north offsets from its target, in arcseconds on the tangent plane.

        Parameters
        ----------
        targets, pairs
            The target galaxies, and their neighbours in this index.
        """
        x, y, z = np.nan_to_num(targets.position_vectors).T
        ra, cos_dec = np.arctan2(y, x), np.hypot(x, y)
        east = np.column_stack([-np.sin(ra), np.cos(ra), np.zeros_like(ra)])
        north = np.column_stack([-z * np.cos(ra), -z * np.sin(ra), cos_dec])
        neighbour_vectors = self.galaxies.position_vectors[pairs.neighbour_indices] / RADIANS_PER_ARCSEC
        return (neighbour_vectors * east[:, None]).sum(axis=2), (neighbour_vectors * north[:, None]).sum(axis=2)


def _find_distinct_indices(galaxies: SkyGalaxies, redshift: Array) -> Array:
    """Return the index of each galaxy's first row, because its repeat observations are not further neighbours."""
    x, y, z = galaxies.position_vectors.T
    positions = np.degrees(np.column_stack([np.arctan2(y, x), np.arctan2(z, np.hypot(x, y))]))
    labels = label_connected_rows(len(galaxies), pairs=find_coincident_pairs(galaxies.identity, redshift, positions))
    return np.unique(labels, return_index=True)[1]


def _check_duplicate_positions(vectors: Array) -> None:
    cells = np.floor(vectors / (SELF_MATCH_RADIUS_ARCSEC * RADIANS_PER_ARCSEC))
    max_count = np.unique(hash_rows(cells), return_counts=True)[1].max()
    if max_count > MAX_SPECTRA_PER_POSITION:
        raise InputError(
            f"{max_count:,} spectra have the same position (limit {MAX_SPECTRA_PER_POSITION}). "
            "Check ra_col and dec_col, and write NaN for an unknown position."
        )


def stack_pair_inputs(inputs: Sequence[Array]) -> Array:
    """Stack pair inputs into a float32 array of shape (targets, neighbours, inputs), each input contiguous.

    Parameters
    ----------
    inputs
        Arrays of shape (targets, neighbours).
    """
    return np.moveaxis(np.stack(inputs, dtype=np.float32), 0, 2)


def flag_far_from_spectra(targets: SkyGalaxies, pairs: NeighbourPairs, search_radius_arcsec: float) -> Array:
    """Return `Flag.FAR_FROM_SPECTRA` for the targets with a valid position but no nearby spectrum.

    Parameters
    ----------
    targets, pairs
        The target galaxies and their neighbours.
    search_radius_arcsec
        The maximum separation of the nearest neighbour of an unflagged target.
    """
    is_far = ~pairs.is_valid[:, 0] | (pairs.separation[:, 0] > search_radius_arcsec)
    return Flag.FAR_FROM_SPECTRA.to_bitmask(is_far & ~Flag.BAD_POSITION.is_set(targets.flags))


def compute_median_search_radius(pairs: NeighbourPairs) -> float:
    """Compute the median separation of the farthest neighbour, in arcseconds.

    Parameters
    ----------
    pairs
        The neighbours of the training targets. Targets without a valid pair are ignored.
    """
    if not pairs.is_valid.any():
        raise InputError("No training galaxy has a neighbour more than 1 arcsec away. Check ra_col and dec_col.")
    return float(np.median(np.where(pairs.is_valid, pairs.separation, 0).max(axis=1)[pairs.is_valid[:, 0]]))


def compute_companion_counts(
    spectra: SpectroscopicNeighbourIndex, pairs: NeighbourPairs, bandwidths: tuple[float, ...], weights: Array
) -> list[Array]:
    """Compute the kernel-weighted count of the target's other neighbours at each neighbour's redshift.

    Parameters
    ----------
    spectra, pairs
        The spectroscopic sample, and each target's neighbours in it.
    bandwidths
        The half-widths of the Epanechnikov kernels, in ln(1 + z).
    weights
        The weight of each neighbour, shape (targets, neighbours).

    Returns
    -------
    counts
        One array of shape (targets, neighbours) per bandwidth.
    """
    log_redshift, weights = (
        np.log1p(spectra.redshift[pairs.neighbour_indices]),
        (weights * pairs.is_valid).astype(np.float32),
    )
    return [_sum_companion_weights(log_redshift, weights, np.float32(1 / bandwidth)) for bandwidth in bandwidths]


@compile_exact_kernel
def _sum_companion_weights(log_redshift: Array, weights: Array, inverse_bandwidth: np.float32) -> Array:
    sums = -weights
    for row in range(len(sums)):
        row_log_redshift, row_sums = log_redshift[row], sums[row]
        for companion in range(len(row_log_redshift)):
            centre, weight = row_log_redshift[companion], weights[row, companion]
            for neighbour in range(len(row_log_redshift)):
                offset = (row_log_redshift[neighbour] - centre) * inverse_bandwidth
                row_sums[neighbour] += weight * max(np.float32(1) - offset * offset, np.float32(0))
    return np.maximum(sums, np.float32(0))
