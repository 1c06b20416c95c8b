"""The spectroscopic neighbour search, companion counts and NezNet's edge convolution."""

from dataclasses import replace

import numpy as np
import pytest
from astropy.coordinates import SkyCoord

from rail.afterburner.estimators.neighbours import neznet as pair_network
from rail.afterburner.estimators.neighbours.pairs import (
    SkyGalaxies,
    SpectroscopicNeighbourIndex,
    compute_companion_counts,
)
from rail.afterburner.identity.duplicate_matcher import GalaxyFingerprints, compute_id_keys
from rail.afterburner.utils.sphere import to_unit_vectors


def make_sky_galaxies(ra, dec, first_hash=0):
    row_count = len(ra)
    magnitudes = np.arange(first_hash, first_hash + row_count)[:, None]
    fingerprints = GalaxyFingerprints(magnitudes, magnitudes, compute_id_keys(None, row_count))
    return SkyGalaxies(
        to_unit_vectors(ra, dec),
        np.zeros((row_count, 1)),
        fingerprints,
        np.ones(row_count),
        np.zeros(row_count, np.int32),
    )


def make_neighbour_index(ra, dec):
    return SpectroscopicNeighbourIndex(make_sky_galaxies(ra, dec), np.linspace(0.5, 0.52, len(ra)), np.arange(len(ra)))


@pytest.mark.parametrize(("ra_range", "dec_range"), [((-1, 1), (-1, 1)), ((0, 360), (89, 90)), ((0, 360), (-90, -89))])
def test_find_nearest_across_ra_zero_and_at_poles_matches_astropy(ra_range, dec_range):
    rng = np.random.default_rng(0)
    ra, dec = rng.uniform(*ra_range, 200) % 360, np.append(rng.uniform(*dec_range, 199), dec_range[1])
    spectra_index, coordinates = make_neighbour_index(ra, dec), SkyCoord(ra, dec, unit="deg")
    pairs = spectra_index.find_nearest(make_sky_galaxies(ra, dec, 1000), 5)
    separations = coordinates[:, None].separation(coordinates[None]).arcsec
    np.testing.assert_array_equal(spectra_index.ids[pairs.neighbour_indices], separations.argsort(axis=1)[:, 1:6])
    np.testing.assert_allclose(pairs.separation, np.sort(separations, axis=1)[:, 1:6], rtol=1e-5)
    expected = coordinates[:199].spherical_offsets_to(coordinates[spectra_index.ids[pairs.neighbour_indices[:199, 0]]])
    for actual_offsets, expected_offsets in zip(
        spectra_index.compute_tangent_offsets(make_sky_galaxies(ra, dec), pairs), expected, strict=True
    ):
        np.testing.assert_allclose(actual_offsets[:199, 0], expected_offsets.arcsec, atol=0.05)


def test_find_nearest_with_duplicates_of_target_excludes_them():
    spectra_index = make_neighbour_index(np.array([10.0] * 9 + [10.0002, 10.01, 10.02]), np.zeros(12))
    np.testing.assert_array_equal(
        spectra_index.ids[spectra_index.find_nearest(make_sky_galaxies([10.0], [0.0], 99), 2).neighbour_indices],
        [[10, 11]],
    )
    displaced_pairs = spectra_index.find_nearest(
        make_sky_galaxies([10.009], [0.0], 10), 12
    )  # Matched by photometry only.
    assert displaced_pairs.is_valid.sum() == 11
    assert 10 not in spectra_index.ids[displaced_pairs.neighbour_indices[displaced_pairs.is_valid]]


def test_compute_companion_counts_with_weights_matches_numpy_reference():
    rng = np.random.default_rng(0)
    spectra_index = make_neighbour_index(*rng.uniform(0, 1, (2, 50)))
    pairs, weights = spectra_index.find_nearest(spectra_index.galaxies, 9), rng.random((50, 9))
    log_redshifts = np.log1p(spectra_index.redshift[pairs.neighbour_indices])
    overlap = (1 - ((log_redshifts[:, :, None] - log_redshifts[:, None]) / 0.003) ** 2).clip(min=0) * (1 - np.eye(9))
    expected = (overlap * weights[:, None]).sum(axis=2)
    np.testing.assert_allclose(
        compute_companion_counts(spectra_index, pairs, (0.003,), weights)[0], expected, atol=1e-3
    )


def test_neznet_network_without_target_layers_matches_published_edge_convolution(neznet):
    rng, network = np.random.default_rng(0), neznet.networks[0]
    kernels, biases = network.kernels, network.biases
    target, neighbour = rng.normal(size=(2, 7, 1, len(kernels["node"]))).astype(np.float32)
    target_embedding, neighbour_embedding = (
        np.maximum(x @ kernels["node"] + biases["node"], 0) for x in (target, neighbour)
    )
    edge_kernel = np.vstack([kernels["own"], kernels["difference"]])
    message_sum = sum(
        np.maximum(np.concatenate([x, y - x], axis=2) @ edge_kernel + biases["own"], 0)
        for x, y in ((target_embedding, neighbour_embedding), (neighbour_embedding, target_embedding))
    )
    expected = np.maximum(message_sum @ kernels["pair"] + biases["pair"], 0) @ kernels["output"] + biases["output"]
    np.testing.assert_allclose(
        network.predict(
            pair_network.build_neznet_architecture(replace(neznet.options, target_layers=())), target, neighbour
        ),
        expected,
        atol=1e-4,
    )
