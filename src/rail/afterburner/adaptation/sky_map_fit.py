"""Fitting the variation of a catalogue's zero points across the sky, relative to its mean."""

import numpy as np

from rail.afterburner.adaptation.colour_mixture import ColourMixture
from rail.afterburner.adaptation.offset_fit import (
    WELL_CONSTRAINED_ROW_COUNT,
    CommonSelection,
    find_selection_band,
)
from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.adaptation.selection_groups import SkyCalibrationMap, refit_selection_group_offsets
from rail.afterburner.adaptation.zero_points import MIN_PATCH_ROWS, SKY_LEAF_MARKER, SkyPartitionTree, ZeroPoints
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.utils.sphere import to_unit_vectors
from rail.afterburner.utils.threads import map_in_threads

MAX_SKY_MAP_MIXTURE_ROWS = 30_000  # The subsample for fitting the common selection and the mixtures.
MAX_SKY_MAP_ROWS = 200_000
MAX_PATCH_REFIT_ROWS = 1000
REFERENCE_FIELD_RADIUS_DEGREES = 3.0
# The shift, in χ² per galaxy, above which a single Newton step underestimates it.
PATCH_REFIT_CHI_SQUARED_THRESHOLD = 0.5


def fit_zero_point_map(galaxies: Galaxies, options: AdaptationOptions) -> SkyCalibrationMap:
    """Fit a catalogue's zero-point map, which is uniform if the options or the data do not permit a fit.

    A mixture fitted to the whole catalogue would assign separate components to a field with a large offset, and so
    absorb that offset. A first mixture is therefore fitted to the densest field alone, and a second to all fields after
    correction by the first map.

    Parameters
    ----------
    galaxies
        The uncorrected catalogue, with rows in random order.
    options
        The adaptation options. A fit requires `zero_points` to be `auto` and `zero_point_map` to be true.
    """
    uniform_map = SkyCalibrationMap.from_single_selection(
        ZeroPoints.from_uniform_offsets(np.zeros(galaxies.flux.shape[1]))
    )
    if options.zero_points != "auto" or not options.zero_point_map or galaxies.positions is None:
        return uniform_map
    positioned = galaxies[np.flatnonzero(np.isfinite(galaxies.positions).all(axis=1))[:MAX_SKY_MAP_ROWS]]
    subsample = positioned[:MAX_SKY_MAP_MIXTURE_ROWS]
    common_selection = (
        CommonSelection.from_catalogues(subsample, subsample, find_selection_band(subsample))
        if len(subsample) >= 2 * MIN_PATCH_ROWS
        else None
    )
    if common_selection is None:
        return uniform_map
    densest_field = common_selection.select_fit_sample(subsample[_find_densest_field_rows(subsample)])

    def fit_mixture(homogenized: Galaxies, stream: int) -> ColourMixture:
        return ColourMixture.fit(
            common_selection.compute_points(common_selection.select_fit_sample(homogenized)), options.create_rng(stream)
        )

    def fit_map(initial_zero_points: ZeroPoints, mixture: ColourMixture) -> SkyCalibrationMap:
        zero_points = _fit_patch_offsets(positioned, initial_zero_points, mixture, common_selection)
        return (
            uniform_map
            if len(zero_points.sky_partition) == 1
            else refit_selection_group_offsets(
                zero_points, positioned, mixture, common_selection, options.create_rng(RandomStream.SELECTION_GROUP_FIT)
            )
        )

    first_map = fit_map(
        uniform_map.zero_points,
        fit_mixture(
            densest_field if len(densest_field) >= 4 * WELL_CONSTRAINED_ROW_COUNT else subsample,
            RandomStream.SKY_MAP_FIRST_MIXTURE,
        ),
    )
    initial_zero_points = first_map.zero_points
    return (
        first_map
        if len(initial_zero_points.sky_partition) == 1
        else fit_map(
            initial_zero_points,
            fit_mixture(initial_zero_points.correct_photometry(subsample), RandomStream.SKY_MAP_SECOND_MIXTURE),
        )
    )


def _fit_patch_offsets(
    galaxies: Galaxies, initial_zero_points: ZeroPoints, mixture: ColourMixture, common_selection: CommonSelection
) -> ZeroPoints:
    """Fit patches and their offsets, starting from `initial_zero_points`.

    `mixture` must have been fitted to galaxies with homogeneous zero points.
    """
    corrected, band_count = initial_zero_points.correct_photometry(galaxies), common_selection.total_band_count
    selected = corrected[common_selection.select_indices(corrected)]
    assert selected.positions is not None
    points = common_selection.compute_points(selected)
    global_shift = mixture.fit_shift(points[: common_selection.max_fit_rows])
    batches = np.array_split(points, -(-len(points) // common_selection.max_fit_rows))
    scores = np.vstack(
        list(
            map_in_threads(lambda batch: mixture.fit_shift(batch, global_shift.colour_offsets, steps=1).scores, batches)
        )
    )

    # One Newton step gives a per-galaxy estimate of the shift, whose mean over a patch estimates the patch's shift.
    per_galaxy_covariance, initial_colour_offsets = (
        np.linalg.inv(global_shift.fisher_information),
        -np.diff(initial_zero_points.evaluate_offsets(selected)[:, common_selection.band_indices]),
    )
    estimates = initial_colour_offsets + scores @ per_galaxy_covariance
    sky_partition = SkyPartitionTree.fit(
        selected.positions, estimates @ np.linalg.cholesky(global_shift.fisher_information)
    )
    if len(sky_partition) == 1:
        return ZeroPoints.from_uniform_offsets(np.zeros(band_count))
    nodes, leaves = (
        sky_partition.find_leaf_indices(selected.positions),
        np.flatnonzero(sky_partition.split_axes == SKY_LEAF_MARKER),
    )
    leaf_rows = [np.flatnonzero(nodes == leaf) for leaf in leaves]
    shifts = np.array([estimates[rows].mean(axis=0) for rows in leaf_rows])
    if (
        not initial_zero_points.offsets.any()
        and np.einsum("pi,ij,pj->p", shifts, global_shift.fisher_information, shifts).max()
        > PATCH_REFIT_CHI_SQUARED_THRESHOLD
    ):
        for index, rows in enumerate(leaf_rows):
            shifts[index] = mixture.fit_shift(
                points[rows[:MAX_PATCH_REFIT_ROWS]], global_shift.colour_offsets + shifts[index]
            ).colour_offsets

    offsets, errors = np.zeros((2, len(sky_partition.split_axes), band_count))
    offsets[leaves] = [common_selection.to_band_offsets(colour_offsets) for colour_offsets in shifts]
    offsets[leaves] -= offsets[nodes].mean(axis=0)
    errors[leaves] = [
        np.sqrt(np.diag(common_selection.to_band_covariance(per_galaxy_covariance / len(rows)))) for rows in leaf_rows
    ]
    return ZeroPoints(sky_partition, offsets, errors)


def _find_densest_field_rows(galaxies: Galaxies) -> Array:
    """Return the indices of the rows within `REFERENCE_FIELD_RADIUS_DEGREES` of the densest sky position."""
    assert galaxies.positions is not None
    directions = to_unit_vectors(*galaxies.positions.T)
    min_cosine = np.cos(np.radians(REFERENCE_FIELD_RADIUS_DEGREES))
    centre = directions[(directions[:200] @ directions[:5000].T > min_cosine).sum(axis=1).argmax()]
    return np.flatnonzero(directions @ centre > min_cosine)
