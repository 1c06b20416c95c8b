"""The linking of repeat observations by position, and by redshift and photometry."""

import numpy as np
import pytest
from helpers import BAND_COLUMNS, DC2_TRAIN_PATH, ERROR_COLUMNS, read_hdf5_table

from rail.afterburner.identity.duplicate_matcher import GalaxyFingerprints, compute_id_keys
from rail.afterburner.identity.repeat_observations import label_repeat_observations
from rail.afterburner.training.grouping import RepeatIndex

GALAXY_COUNT = 3000


def observe_galaxies(copy_count, noise_scale=0.3, field_size=1.0):
    """Return the fingerprints, redshifts and positions of `copy_count` noisy observations of each DC2 galaxy."""
    rng, table = np.random.default_rng(0), read_hdf5_table(DC2_TRAIN_PATH)
    rows = np.tile(rng.permutation(len(table["id"]))[:GALAXY_COUNT], copy_count)
    magnitudes, errors = (
        np.column_stack([table[name][rows] for name in names]) for names in (BAND_COLUMNS, ERROR_COLUMNS)
    )
    magnitudes = np.where(magnitudes < 50, magnitudes + noise_scale * errors * rng.normal(size=errors.shape), np.inf)
    fingerprints = GalaxyFingerprints(magnitudes, errors, compute_id_keys(np.arange(len(rows)), len(rows)))
    positions = np.tile(10 + field_size * rng.random((GALAXY_COUNT, 2)), (copy_count, 1))
    return fingerprints, table["redshift"][rows].astype(float), positions


@pytest.mark.parametrize("copy_count", [2, 3])
def test_label_repeat_observations_with_astrometric_and_redshift_errors_links_by_position(copy_count):
    fingerprints, redshift, positions = observe_galaxies(copy_count, noise_scale=1, field_size=10)
    rng = np.random.default_rng(1)
    redshift = np.abs(redshift + rng.normal(0, 3e-4, len(redshift)))
    labels = label_repeat_observations(fingerprints, redshift, positions + rng.normal(0, 0.05 / 3600, positions.shape))
    np.testing.assert_array_equal(labels, np.tile(np.arange(GALAXY_COUNT), copy_count))


def test_label_repeat_observations_with_one_wrong_redshift_links_by_position_and_photometry():
    fingerprints, redshift, positions = observe_galaxies(2, field_size=10)
    redshift[:100] += 0.5
    labels = label_repeat_observations(fingerprints, redshift, positions)
    np.testing.assert_array_equal(labels[:GALAXY_COUNT], labels[GALAXY_COUNT:])


@pytest.mark.parametrize(
    "degrade_positions",
    [
        np.zeros_like,
        np.ones_like,
        lambda x: x * np.nan,
        lambda x: x.round(1),
        lambda x: x.round(2),
        lambda x: x.round(3),
    ],
)
def test_label_repeat_observations_with_placeholder_or_coarse_positions_links_nothing(degrade_positions):
    fingerprints, redshift, positions = observe_galaxies(1)
    assert label_repeat_observations(fingerprints, redshift, degrade_positions(positions)).max() + 1 == GALAXY_COUNT


def test_label_repeat_observations_without_positions_links_by_redshift_and_photometry():
    fingerprints, redshift, _ = observe_galaxies(2)
    labels = label_repeat_observations(fingerprints, redshift, None)
    assert (labels[:GALAXY_COUNT] == labels[GALAXY_COUNT:]).mean() > 0.99
    assert len(set(labels[:GALAXY_COUNT])) == GALAXY_COUNT


@pytest.mark.parametrize("decimals", [2, 3, 4])
def test_label_repeat_observations_with_rounded_redshifts_links_nothing(decimals):
    fingerprints, redshift, _ = observe_galaxies(1)
    assert label_repeat_observations(fingerprints, redshift.round(decimals), None).max() + 1 == GALAXY_COUNT


def test_repeat_index_with_augmented_rows_cycles_through_observed_rows():
    index = RepeatIndex.from_galaxy_ids(np.array([0, 1, 0, 0, 1]), np.array([False, True, True, True, False]))
    np.testing.assert_array_equal(index.select_observations(0), [True, True, True, False, True])
    np.testing.assert_array_equal(index.select_observations(1), [True, True, False, True, True])


@pytest.mark.parametrize(("separation_arcsec", "expected_count"), [(0.0, GALAXY_COUNT), (0.3, 2 * GALAXY_COUNT)])
def test_label_repeat_observations_with_other_fluxes_links_only_unresolved_pairs(separation_arcsec, expected_count):
    fingerprints, redshift, positions = observe_galaxies(2, field_size=10)
    fingerprints.magnitudes[:GALAXY_COUNT] -= 2
    positions[:GALAXY_COUNT, 1] += separation_arcsec / 3600
    assert label_repeat_observations(fingerprints, redshift, positions).max() + 1 == expected_count
