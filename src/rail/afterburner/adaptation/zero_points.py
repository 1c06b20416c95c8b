"""Zero points that are piecewise constant on rectangles in RA and Dec, such as camera tiles and training fields."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.colour_terms import ColourTerms
from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies
from rail.afterburner.utils.arrays import Array, check_model_consistency

SKY_LEAF_MARKER = -1
MIN_PATCH_ROWS = 150
MAX_SPLIT_ADJUSTMENT_ROWS = 70  # Under half of MIN_PATCH_ROWS, so that moving splits cannot empty a patch.
MAX_PATCHES = 1000
# The fraction of its width by which a map extends beyond the galaxies that it was fitted to.
SKY_BOUNDS_MARGIN_FRACTION = 0.05
# Galaxy clustering also shifts a patch's colours, so the minimum gain is higher than for independent rows.
CLUSTERING_VARIANCE_INFLATION = 1.5


@dataclass(frozen=True)
class SkyPartitionTree:
    """A binary tree that partitions the sky into patches by splits in RA (axis 0) and Dec (axis 1).

    Attributes
    ----------
    split_axes
        Each node's split axis, or `SKY_LEAF_MARKER`, as (nodes,).
    split_thresholds
        Each node's split coordinate in degrees, as (nodes,).
    children
        Each node's lower and upper child, as (nodes, 2).
    bounds
        The minimum and maximum (RA, Dec) for which the map is valid, in degrees, as (2, 2).
    """

    split_axes: Array
    split_thresholds: Array
    children: Array
    bounds: Array

    def __post_init__(self) -> None:
        nodes = np.arange(len(self.split_axes))
        check_model_consistency(
            self.split_thresholds.shape == nodes.shape and self.children.shape == (len(nodes), 2), "patches"
        )
        is_valid_child = (self.children > nodes[:, None]) & (self.children < len(nodes))
        check_model_consistency(
            len(nodes)
            and (
                (self.split_axes == SKY_LEAF_MARKER) | (np.isin(self.split_axes, (0, 1)) & is_valid_child.all(axis=1))
            ).all(),
            "patches",
        )

    def __len__(self) -> int:
        return int(np.count_nonzero(self.split_axes == SKY_LEAF_MARKER))

    @classmethod
    def create_single_leaf(cls) -> Self:
        """Create a partition with a single patch."""
        return cls(np.array([SKY_LEAF_MARKER]), np.zeros(1), np.zeros((1, 2), int), np.zeros((2, 2)))

    @classmethod
    def fit(cls, positions: Array, signals: Array) -> Self:
        """Split the sky wherever the mean of `signals` changes significantly.

        Parameters
        ----------
        positions
            RA and Dec in degrees, as (rows, 2).
        signals
            Values of unit variance, as (rows, signals). Under the null hypothesis of a constant mean, the gain of a
            given split then has a χ² distribution.
        """
        from scipy.special import chdtri
        from sklearn.tree import DecisionTreeRegressor

        row_count, signal_count = signals.shape
        # A p-value of 1e-4 per split gives a false-positive rate of about 1% for the best of all splits.
        min_gain = CLUSTERING_VARIANCE_INFLATION * chdtri(signal_count, 1e-4)
        # Weak splits are allowed because isolating a tile can take two splits. Pruning removes the unneeded ones.
        regressor = DecisionTreeRegressor(
            min_samples_leaf=MIN_PATCH_ROWS,
            max_leaf_nodes=MAX_PATCHES,
            min_impurity_decrease=0.4 * min_gain / signal_count / row_count,
            ccp_alpha=min_gain / signal_count / row_count,
            random_state=0,
        )
        tree = regressor.fit(_normalize_positions(positions), signals).tree_
        lower_bounds, upper_bounds = (
            _normalize_positions(positions).min(axis=0),
            _normalize_positions(positions).max(axis=0),
        )
        partition = cls(
            np.where(tree.children_left < 0, SKY_LEAF_MARKER, tree.feature),
            tree.threshold.copy(),
            np.column_stack([tree.children_left, tree.children_right]),
            np.array(
                [
                    lower_bounds - SKY_BOUNDS_MARGIN_FRACTION * (upper_bounds - lower_bounds),
                    upper_bounds + SKY_BOUNDS_MARGIN_FRACTION * (upper_bounds - lower_bounds),
                ],
                float,
            ),
        )
        return partition._snap_splits_to_field_boundaries(_normalize_positions(positions))

    def _snap_splits_to_field_boundaries(self, positions: Array) -> Self:
        """Return this partition with each split that narrowly misses an empty interval moved to its centre.

        Noise displaces a split by some rows, which would otherwise get the zero points of another field.
        """
        thresholds, node_positions = self.split_thresholds.copy(), {0: positions}
        for node in np.flatnonzero(self.split_axes != SKY_LEAF_MARKER).tolist():  # Parents precede their children.
            points, axis = node_positions.pop(node), self.split_axes[node]
            coordinates = np.sort(points[:, axis]).astype(float)
            split_index = np.searchsorted(coordinates, thresholds[node], "right")
            nearby_coordinates = coordinates[
                max(split_index - MAX_SPLIT_ADJUSTMENT_ROWS, 0) : split_index + MAX_SPLIT_ADJUSTMENT_ROWS
            ]
            spacings = np.diff(nearby_coordinates)
            if len(spacings) and spacings.max() > spacings.sum() / 2:
                thresholds[node] = nearby_coordinates[spacings.argmax()] + spacings.max() / 2
            lower, upper = self.children[node]
            node_positions[lower], node_positions[upper] = (
                points[points[:, axis] <= thresholds[node]],
                points[points[:, axis] > thresholds[node]],
            )
        return replace(self, split_thresholds=thresholds)

    def find_leaf_indices(self, positions: Array) -> Array:
        """Return each galaxy's leaf index, or 0 (the root) if its position is missing or outside `bounds`.

        Parameters
        ----------
        positions
            RA and Dec in degrees, as (rows, 2).
        """
        positions, nodes = _normalize_positions(positions), np.zeros(len(positions), int)
        active_rows = np.flatnonzero(((positions >= self.bounds[0]) & (positions <= self.bounds[1])).all(axis=1))
        while len(active_rows := active_rows[self.split_axes[nodes[active_rows]] != SKY_LEAF_MARKER]):
            current_nodes = nodes[active_rows]
            nodes[active_rows] = self.children[
                current_nodes,
                (positions[active_rows, self.split_axes[current_nodes]] > self.split_thresholds[current_nodes]).astype(
                    int
                ),
            ]
        return nodes

    def compute_bounding_boxes(self) -> Array:
        """Compute each node's minimum and maximum (RA, Dec) in degrees, as (nodes, 2, 2)."""
        boxes = np.tile(self.bounds, (len(self.split_axes), 1, 1))
        for node in np.flatnonzero(self.split_axes != SKY_LEAF_MARKER):
            lower, upper = self.children[node]
            boxes[lower] = boxes[upper] = boxes[node]
            boxes[lower, 1, self.split_axes[node]] = boxes[upper, 0, self.split_axes[node]] = self.split_thresholds[
                node
            ]
        return boxes


@dataclass(frozen=True)
class FileOffsets:
    """The files of a survey that differ from the rest.

    Attributes
    ----------
    file_keys
        Their `Galaxies.file_keys` in ascending order, shape (files,).
    offsets
        Their magnitudes minus the other files', shape (files, bands). They are 0 if no offsets explain the difference.
    """

    file_keys: Array
    offsets: Array

    def __post_init__(self) -> None:
        check_model_consistency(0 < len(self.file_keys) == len(self.offsets), "file offsets")

    @property
    def rejected_keys(self) -> Array:
        """The keys of the files whose difference no offsets explain."""
        return np.asarray(self.file_keys[~self.offsets.any(axis=1)])

    def evaluate_offsets(self, file_keys: Array) -> Array:
        """Return each galaxy's offsets in magnitudes, shape (rows, bands), with 0 for any other file.

        Parameters
        ----------
        file_keys
            The key of each galaxy's file.
        """
        indices = np.searchsorted(self.file_keys, file_keys).clip(max=len(self.file_keys) - 1)
        return np.asarray(self.offsets[indices] * (self.file_keys[indices] == file_keys)[:, None])


@dataclass(frozen=True)
class ZeroPoints:
    """A catalogue's zero-point offsets in magnitudes, positive where it is too faint.

    Attributes
    ----------
    offsets, errors
        For each node of `sky_partition`, as (nodes, bands). Node 0 has the global offsets. The errors are those of a
        patch's offsets relative to the global ones.
    colour_terms
        The colour-dependent offsets, if the catalogue has different filters. They are evaluated on colours from which
        the variation between patches is removed, but not the global offsets.
    file_offsets
        The further offsets of some of the catalogue's files.
    """

    sky_partition: SkyPartitionTree
    offsets: Array
    errors: Array
    colour_terms: ColourTerms | None = None
    file_offsets: FileOffsets | None = None

    def __post_init__(self) -> None:
        check_model_consistency(
            self.offsets.shape == self.errors.shape and len(self.offsets) == len(self.sky_partition.split_axes),
            "zero points",
        )
        check_model_consistency(
            self.colour_terms is None or self.colour_terms.coefficients.shape[1] == self.offsets.shape[1],
            "colour terms",
        )

    @classmethod
    def from_uniform_offsets(cls, offsets: Array, colour_terms: ColourTerms | None = None) -> Self:
        """Create zero points that are constant across the sky.

        Parameters
        ----------
        offsets
            The offsets in magnitudes, as (bands,).
        colour_terms
            The colour-dependent offsets, if any.
        """
        return cls(
            SkyPartitionTree.create_single_leaf(), np.array([offsets], float), np.zeros((1, len(offsets))), colour_terms
        )

    @property
    def corrected_band_mask(self) -> Array:
        """Whether each band has a non-zero offset or colour term."""
        corrections = [self.offsets]
        corrections += [self.colour_terms.coefficients] if self.colour_terms else []
        corrections += [self.file_offsets.offsets] if self.file_offsets else []
        return np.asarray(np.vstack(corrections).any(axis=0))

    def select_bands(self, band_indices: Array) -> Self:
        """Return these zero points for a subset of the bands.

        Parameters
        ----------
        band_indices
            The bands to keep, in their new order.
        """
        colour_terms = self.colour_terms and self.colour_terms.select_bands(band_indices)
        files = self.file_offsets and replace(self.file_offsets, offsets=self.file_offsets.offsets[:, band_indices])
        return replace(
            self,
            offsets=self.offsets[:, band_indices],
            errors=self.errors[:, band_indices],
            colour_terms=colour_terms,
            file_offsets=files,
        )

    def evaluate_offsets(self, galaxies: Galaxies) -> Array:
        """Compute each galaxy's offsets in magnitudes, including colour terms, as (rows, bands).

        Parameters
        ----------
        galaxies
            Uncorrected galaxies. Without positions, they get the global offsets.
        """
        if galaxies.positions is None or len(self.offsets) == 1:
            offsets = np.tile(self.offsets[0], (len(galaxies), 1))
        else:
            offsets = self.offsets[self.sky_partition.find_leaf_indices(galaxies.positions)]
        if self.file_offsets is not None and galaxies.file_keys is not None:
            offsets += self.file_offsets.evaluate_offsets(galaxies.file_keys)
        if self.colour_terms is None:
            return offsets
        homogenized = apply_magnitude_offsets(galaxies, offsets - self.offsets[0])
        return offsets + self.colour_terms.evaluate_offsets(homogenized)

    def correct_photometry(self, galaxies: Galaxies) -> Galaxies:
        """Return `galaxies` with their offsets subtracted.

        Parameters
        ----------
        galaxies
            Uncorrected galaxies.
        """
        return (
            apply_magnitude_offsets(galaxies, self.evaluate_offsets(galaxies))
            if self.corrected_band_mask.any()
            else galaxies
        )

    def revert_correction(self, galaxies: Galaxies) -> Galaxies:
        """Invert `correct_photometry`. This is exact only without colour terms, as for training fields.

        Parameters
        ----------
        galaxies
            Corrected galaxies.
        """
        return apply_magnitude_offsets(galaxies, -self.evaluate_offsets(galaxies))


def apply_magnitude_offsets(galaxies: Galaxies, offsets: Array) -> Galaxies:
    """Return `galaxies` with `offsets` subtracted from their magnitudes, preserving the signal-to-noise ratios.

    Parameters
    ----------
    galaxies
        The galaxies whose fluxes and errors are scaled.
    offsets
        In magnitudes, broadcastable to (rows, bands). A positive offset increases the flux.
    """
    factors = np.exp(offsets / POGSON_FACTOR)
    return replace(galaxies, flux=galaxies.flux * factors, flux_errors=galaxies.flux_errors * factors)


def _normalize_positions(positions: Array) -> Array:
    """Wrap RA to 0-360 degrees, and convert to the single precision in which the tree is fitted."""
    return np.column_stack([positions[:, 0] % 360, positions[:, 1]]).astype(np.float32)
