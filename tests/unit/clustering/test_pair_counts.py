"""The pair-count kernel, against a plain computation of all separations."""

import numpy as np
import pytest

from rail.afterburner.clustering.options import ClusteringOptions
from rail.afterburner.clustering.pair_counts import AnnulusCentres, PairCounts, compute_angular_diameter_distances
from rail.afterburner.utils.sphere import to_unit_vectors


@pytest.mark.parametrize(
    ("ra_range", "dec_range"), [((10, 11), (-30, -29)), ((-0.5, 0.5), (0, 1)), ((0, 360), (89.4, 90))], ids=str
)
def test_count_pairs_in_two_parts_matches_all_separations(ra_range, dec_range):
    rng = np.random.default_rng(0)
    positions = np.column_stack([rng.uniform(*ra_range, 3100), rng.uniform(*dec_range, 3100)])
    references = np.column_stack([positions[:100], rng.uniform(0.05, 2, 100), np.ones(100)])
    centres = AnnulusCentres.from_catalogues(references, None, ClusteringOptions())
    positions, bin_indices, weights = positions[100:], rng.integers(3, size=3000), rng.normal(1, 1, 3000)
    parts = [
        centres.count_pairs(positions[rows], bin_indices[rows], weights[rows])
        for rows in np.split(np.arange(3000), [700])
    ]
    counts = PairCounts.merge(parts)

    chords = np.linalg.norm(to_unit_vectors(*centres.positions.T)[:, None] - to_unit_vectors(*positions.T), axis=2)
    radii = centres.radii[:, None]
    expected = ((chords >= 0.1 * radii) & (chords < radii)) * weights / (chords * radii) @ np.eye(3)[bin_indices]
    assert expected.any()
    np.testing.assert_allclose(counts.densities, expected[counts.centre_indices], rtol=1e-7)
    assert not np.delete(expected, counts.centre_indices, axis=0).any()


def test_compute_angular_diameter_distances_matches_astropy():
    from astropy.cosmology import FlatLambdaCDM

    redshifts = np.array([0.05, 0.5, 3.0])
    expected = FlatLambdaCDM(67, 0.315).angular_diameter_distance(redshifts).value
    np.testing.assert_allclose(compute_angular_diameter_distances(redshifts), expected, rtol=1e-3)
