"""Groups of sky patches with different selection functions, such as the fields of two spectroscopic surveys.

A zero-point map attributes all colour variation across the sky to zero points, which is valid only among patches with
the same galaxy population. Offsets between groups with different populations are fitted as between two catalogues.
"""

from dataclasses import dataclass, replace

import numpy as np

from rail.afterburner.adaptation.colour_mixture import ColourMixture
from rail.afterburner.adaptation.goodness_of_fit import ExcessNoise
from rail.afterburner.adaptation.offset_fit import CommonSelection, find_selection_band
from rail.afterburner.adaptation.symmetric_offset_fit import SymmetricOffsetFit
from rail.afterburner.adaptation.zero_points import SkyPartitionTree, ZeroPoints, apply_magnitude_offsets
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array

# A squared Le Cam distance. A cut that removes a sixth of the galaxies gives this value.
SELECTION_GROUP_DISTANCE_THRESHOLD = 0.08
MAX_SELECTION_GROUPS = 8  # Each group's offset fit takes up to a second.
MAX_PATCH_RESPONSIBILITY_ROWS = 1000  # Per patch.
MAX_SELECTION_GROUP_ROWS = 30_000  # The same limit as for any comparison of two catalogues.


@dataclass(frozen=True)
class SkyCalibrationMap:
    """A catalogue's zero-point map and selection groups.

    Attributes
    ----------
    zero_points
        The offsets relative to the catalogue's mean.
    sky_partition
        The patches on which the selection groups are defined.
    selection_labels
        The zero-based selection group of each node of `sky_partition`, as (nodes,).
    """

    zero_points: ZeroPoints
    sky_partition: SkyPartitionTree
    selection_labels: Array

    @classmethod
    def from_single_selection(cls, zero_points: ZeroPoints) -> "SkyCalibrationMap":
        """Create the map of a catalogue with a single selection group.

        Parameters
        ----------
        zero_points
            The offsets relative to the catalogue's mean.
        """
        return cls(zero_points, SkyPartitionTree.create_single_leaf(), np.zeros(1, np.int8))

    def homogenize_zero_points(self, galaxies: Galaxies) -> Galaxies:
        """Return `galaxies` corrected to the common zero points, with their `selection_labels` set.

        Parameters
        ----------
        galaxies
            Uncorrected rows of the catalogue. Without positions, they are assigned to the root node.
        """
        nodes = (
            np.zeros(len(galaxies), int)
            if galaxies.positions is None
            else self.sky_partition.find_leaf_indices(galaxies.positions)
        )
        return replace(self.zero_points.correct_photometry(galaxies), selection_labels=self.selection_labels[nodes])


def refit_selection_group_offsets(
    zero_points: ZeroPoints,
    galaxies: Galaxies,
    mixture: ColourMixture,
    common_selection: CommonSelection,
    rng: np.random.Generator,
) -> SkyCalibrationMap:
    """Group the patches by galaxy population, and refit the offsets between the groups.

    The offsets within each group, relative to its mean, are preserved.

    Parameters
    ----------
    zero_points
        The map that was fitted to `galaxies` assuming a single population.
    galaxies
        The uncorrected catalogue, with positions.
    mixture
        The colour mixture of the corrected galaxies in `common_selection`.
    common_selection
        The bands and the magnitude range in which colours are compared.
    rng
        The random generator for the offset fits.
    """
    assert galaxies.positions is not None
    nodes, corrected = (
        zero_points.sky_partition.find_leaf_indices(galaxies.positions),
        zero_points.correct_photometry(galaxies),
    )
    selected_rows = common_selection.select_indices(corrected)
    groups = _group_leaves_by_population(
        nodes[selected_rows], common_selection.compute_points(corrected[selected_rows]), mixture
    )
    if len(groups) == 1:
        return SkyCalibrationMap.from_single_selection(zero_points)

    offsets, errors, catalogues = zero_points.offsets.copy(), zero_points.errors.copy(), []
    selection_labels = np.zeros(len(offsets), np.int8)
    for label, leaves in enumerate(groups):
        selection_labels[leaves] = label
        rows = np.flatnonzero(np.isin(nodes, leaves))[:MAX_SELECTION_GROUP_ROWS]
        row_offsets = offsets[nodes[rows]]
        # A single-patch group must get exactly 0. Subtracting its mean would leave a rounding error.
        offsets[leaves] = offsets[leaves] - row_offsets.mean(axis=0) if len(leaves) > 1 else 0
        catalogues.append(apply_magnitude_offsets(galaxies[rows], offsets[nodes[rows]]))
    reference_catalogue, reference_band_index = catalogues[0], find_selection_band(catalogues[0])
    for leaves, catalogue in zip(groups[1:], catalogues[1:], strict=True):
        offset_fit = SymmetricOffsetFit.fit(reference_catalogue, catalogue, reference_band_index, ExcessNoise(), rng)
        if offset_fit is not None and offset_fit.chi_squared_per_galaxy:
            offsets[leaves] += offset_fit.posterior_band_offsets
            variances = np.diag(offset_fit.forward_fit.common_selection.to_band_covariance(offset_fit.covariance))
            errors[leaves] = np.sqrt(errors[leaves] ** 2 + variances)
    if not offsets.any():
        return SkyCalibrationMap(
            ZeroPoints.from_uniform_offsets(offsets[0]), zero_points.sky_partition, selection_labels
        )
    offsets[np.concatenate(groups)] -= offsets[nodes].mean(axis=0)
    return SkyCalibrationMap(
        replace(zero_points, offsets=offsets, errors=errors), zero_points.sky_partition, selection_labels
    )


def _group_leaves_by_population(nodes: Array, points: Array, mixture: ColourMixture) -> list[list[int]]:
    """Group the leaves by galaxy population, in descending order of colour variance.

    `nodes` holds the leaf index of each of the `points`. Each group is represented by its leaf with the most rows.
    """
    leaves, row_counts = np.unique(nodes[nodes > 0], return_counts=True)
    groups: list[list[int]] = []
    representatives: list[Array] = []
    for leaf in leaves[np.argsort(-row_counts, kind="stable")]:
        component_counts = mixture.run_e_step(points[np.flatnonzero(nodes == leaf)[:MAX_PATCH_RESPONSIBILITY_ROWS]])[
            0
        ].sum(axis=0, dtype=float)
        distances = [_compute_le_cam_distance(component_counts, representative) for representative in representatives]
        if min(distances, default=np.inf) > SELECTION_GROUP_DISTANCE_THRESHOLD and len(groups) < MAX_SELECTION_GROUPS:
            groups.append([leaf])
            representatives.append(component_counts)
        else:
            groups[int(np.argmin(distances))].append(leaf)
    return sorted(groups, key=lambda group: -points[np.isin(nodes, group), 1:].var(axis=0).sum())


def _compute_le_cam_distance(first_counts: Array, second_counts: Array) -> float:
    """Compute the squared Le Cam distance between two vectors of component counts, minus its sampling bias.

    It is 0 for identical populations and 1 for disjoint ones.
    """
    first_fractions, second_fractions = first_counts / first_counts.sum(), second_counts / second_counts.sum()
    sampling_bias = (
        np.count_nonzero(first_counts + second_counts > 1) * (1 / first_counts.sum() + 1 / second_counts.sum()) / 4
    )
    return float(
        np.sum((first_fractions - second_fractions) ** 2 / (first_fractions + second_fractions + 1e-12)) / 2
        - sampling_bias
    )
