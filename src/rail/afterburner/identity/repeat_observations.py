"""Find repeat observations: rows of one galaxy whose photometry differs by noise.

Neither a position nor a redshift identifies a galaxy in every catalogue, because either may be rounded or a
placeholder. Each criterion is therefore validated on the catalogue itself before it links any rows.
"""

import numpy as np

from rail.afterburner.identity.duplicate_matcher import MISSING_ID_KEY, GalaxyFingerprints
from rail.afterburner.identity.hashing import label_connected_rows
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.sphere import RADIANS_PER_ARCSEC, to_unit_vectors

MAX_REPEAT_SEPARATION_ARCSEC = 0.5  # Above astrometric errors, and below the separation at which sources are deblended.
MIN_COMPANION_SEPARATION_ARCSEC = 0.1  # No survey resolves closer pairs.
MAX_REPEAT_COUNT = 30  # A position that more rows share is a placeholder.
MAX_REPEAT_REDSHIFT_DIFFERENCE = 0.003  # In ln(1 + z): 900 km/s.
MAX_REPEAT_REDUCED_CHI_SQUARED = 4.0
MAGNITUDE_ERROR_FLOOR = 0.02
PIPELINE_MAGNITUDE_SCATTER = 0.15  # Between the magnitudes that two pipelines measure for one galaxy.
MIN_CONFIRMED_PAIR_FRACTION = 0.5  # Distinct galaxies agree in redshift or photometry in a few per cent of pairs.
REPEAT_FALSE_DISCOVERY_RATE = 0.02
MAX_NULL_PAIRS = 300_000


def label_repeat_observations(fingerprints: GalaxyFingerprints, redshift: Array, positions: Array | None) -> Array:
    """Return a label that the observations of one galaxy share, shape (rows,).

    Rows are linked by id and redshift, by position, or by redshift and photometry. The resulting groups do not depend
    on the row order.

    Parameters
    ----------
    fingerprints
        The ids and measured photometry of observed galaxies. It may have no bands.
    redshift
        Their valid redshifts, shape (rows,).
    positions
        Their RA and Dec in degrees, shape (rows, 2), with NaN where unknown. None if the catalogue has no positions.
    """
    id_keys = fingerprints.id_keys
    rounded_redshift = np.rint(redshift * 1000).astype(np.uint64)
    id_labels = np.ma.array(id_keys * np.uint64(10_007) + rounded_redshift, mask=id_keys == MISSING_ID_KEY)
    pairs = [find_equal_redshift_pairs(fingerprints, redshift)]
    if positions is not None:
        pairs.append(find_coincident_pairs(fingerprints, redshift, positions))
    return label_connected_rows(len(redshift), id_labels, pairs=np.concatenate(pairs))


def find_coincident_pairs(fingerprints: GalaxyFingerprints, redshift: Array, positions: Array) -> Array:
    """Return the pairs of rows at one position whose redshifts or photometry agree, shape (pairs, 2).

    If fewer than `MIN_CONFIRMED_PAIR_FRACTION` of the coincident pairs agree, the positions are too coarse to identify
    a galaxy, and no pair is returned.

    Parameters
    ----------
    fingerprints, redshift, positions
        As for `label_repeat_observations`. The position (0, 0) is a placeholder.
    """
    from scipy.spatial import KDTree

    rows = np.flatnonzero(np.isfinite(positions).all(axis=1) & positions.any(axis=1))
    # A k-d tree cannot split equal points, so crowded positions are removed before it is built.
    _, position_indices, counts = np.unique(positions[rows] @ [1, 1j], return_inverse=True, return_counts=True)
    rows = rows[counts[position_indices] <= MAX_REPEAT_COUNT]
    tree = KDTree(to_unit_vectors(*positions[rows].T), balanced_tree=False)
    pairs = rows[tree.query_pairs(MAX_REPEAT_SEPARATION_ARCSEC * RADIANS_PER_ARCSEC, output_type="ndarray")]
    # A companion shares the redshift too. It differs from a measurement by another pipeline in its separation and flux.
    separations = np.linalg.norm(np.subtract(*(to_unit_vectors(*positions[side].T) for side in pairs.T)), axis=1)
    is_companion = (separations > MIN_COMPANION_SEPARATION_ARCSEC * RADIANS_PER_ARCSEC) & (
        compute_reduced_chi_squared(fingerprints, pairs, PIPELINE_MAGNITUDE_SCATTER) > MAX_REPEAT_REDUCED_CHI_SQUARED
    )
    is_same_redshift = np.ptp(np.log1p(redshift[pairs]), axis=1) <= MAX_REPEAT_REDSHIFT_DIFFERENCE
    is_same_photometry = compute_reduced_chi_squared(fingerprints, pairs) <= MAX_REPEAT_REDUCED_CHI_SQUARED
    pairs, is_confirmed = (
        values[~(is_same_redshift & is_companion)] for values in (pairs, is_same_redshift | is_same_photometry)
    )
    return pairs[is_confirmed & (is_confirmed.sum() > MIN_CONFIRMED_PAIR_FRACTION * len(pairs))]


def find_equal_redshift_pairs(fingerprints: GalaxyFingerprints, redshift: Array) -> Array:
    """Return the pairs of rows with an identical redshift whose photometry agrees beyond chance, shape (pairs, 2).

    Pairs with adjacent but unequal redshifts give the null distribution of χ², and the Benjamini-Hochberg procedure
    limits the expected fraction of false pairs to `REPEAT_FALSE_DISCOVERY_RATE`.

    Parameters
    ----------
    fingerprints, redshift
        As for `label_repeat_observations`.
    """
    redshift = redshift.astype(np.float32)
    order = np.lexsort((fingerprints.magnitude_hashes, redshift))
    if len(np.unique(redshift)) == len(redshift):
        return np.empty((0, 2), int)
    null_stride = 1 + len(order) * MAX_REPEAT_COUNT // MAX_NULL_PAIRS
    candidate_count, candidate_parts, null_parts = 0, [], []
    for lag in range(1, MAX_REPEAT_COUNT):
        pairs = np.column_stack([order[:-lag], order[lag:]])
        is_equal = redshift[pairs[:, 0]] == redshift[pairs[:, 1]]
        null_parts.append(compute_reduced_chi_squared(fingerprints, pairs[~is_equal][::null_stride]))
        pairs = pairs[is_equal]
        candidate_count += len(pairs)
        candidate_parts.append(
            pairs[compute_reduced_chi_squared(fingerprints, pairs) <= MAX_REPEAT_REDUCED_CHI_SQUARED]
        )
    candidates, null_values = np.concatenate(candidate_parts), np.sort(np.concatenate(null_parts))
    null_counts = np.searchsorted(null_values, compute_reduced_chi_squared(fingerprints, candidates), side="right")
    p_values = (null_counts + 1) / (len(null_values) + 1)
    sorted_p_values = np.sort(p_values)
    is_significant = sorted_p_values <= REPEAT_FALSE_DISCOVERY_RATE * np.arange(1, len(p_values) + 1) / candidate_count
    return candidates[p_values <= sorted_p_values[is_significant].max(initial=0)]


def compute_reduced_chi_squared(
    fingerprints: GalaxyFingerprints, pairs: Array, error_floor: float = MAGNITUDE_ERROR_FLOOR
) -> Array:
    """Compute the χ² per band of each pair's magnitudes, or +inf if fewer than two bands are detected in both.

    Parameters
    ----------
    fingerprints
        The photometry of all rows.
    pairs
        Row indices, shape (pairs, 2).
    error_floor
        A scatter in magnitudes, which is added in quadrature to the errors of each difference.
    """
    first, second = fingerprints[pairs[:, 0]], fingerprints[pairs[:, 1]]
    is_common = np.isfinite(first.magnitudes) & np.isfinite(second.magnitudes)
    differences = np.subtract(first.magnitudes, second.magnitudes, out=np.zeros(is_common.shape), where=is_common)
    variances = first.get_finite_errors() ** 2 + second.get_finite_errors() ** 2 + error_floor**2
    band_counts = is_common.sum(axis=1)
    return np.where(band_counts >= 2, (differences**2 / variances).sum(axis=1) / band_counts.clip(min=1), np.inf)
