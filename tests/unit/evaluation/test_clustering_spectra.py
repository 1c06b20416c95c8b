"""Angular power spectra and the clustering signal-to-noise ratio."""

import itertools

import numpy as np
import pyccl
import pytest

from rail.afterburner.evaluation.clustering import ShellPowerSpectra, compute_signal_to_noise
from rail.afterburner.utils.sphere import FULL_SKY_SQUARE_DEGREES


def test_compute_signal_to_noise_matches_closed_form_and_full_covariance():
    mode_counts, area, counts = 2 * np.arange(2.0, 100) + 1, 50.0, np.array([4000, 1000])
    noise, sky_fraction = area * (np.pi / 180) ** 2 / counts, area / FULL_SKY_SQUARE_DEGREES
    white_spectra = np.full((98, 1, 1), 3 * noise[0])
    assert compute_signal_to_noise(white_spectra, counts[:1], mode_counts, area) == pytest.approx(
        0.75 * np.sqrt(sky_fraction * (100**2 - 2**2) / 2)
    )
    signal, pairs = np.array([[2, 0.7], [0.7, 1]]) * 1e-5, [(0, 0), (0, 1), (1, 1)]
    observed_spectra = signal + np.diag(noise)
    covariance = np.reshape(
        [
            observed_spectra[i, k] * observed_spectra[j, m] + observed_spectra[i, m] * observed_spectra[j, k]
            for (i, j), (k, m) in itertools.product(pairs, pairs)
        ],
        (3, 3),
    )
    data = np.array([signal[pair] for pair in pairs])
    expected = np.sqrt(sky_fraction * mode_counts.sum() * data @ np.linalg.solve(covariance, data))
    assert compute_signal_to_noise(np.array([signal] * 98), counts, mode_counts, area) == pytest.approx(expected)


def test_compute_binned_spectra_matches_pyccl_angular_spectrum():
    redshift, shells = (
        np.random.default_rng(0).normal(0.8, 0.1, 400_000),
        ShellPowerSpectra.compute_limber_spectra(2.0, 2000),
    )
    actual = shells.compute_binned_spectra(np.histogram(redshift, shells.redshift_edges)[0][None])[0][-1, 0, 0]
    cosmology = pyccl.Cosmology(
        Omega_c=0.27, Omega_b=0.045, h=0.67, sigma8=0.83, n_s=0.96, transfer_function="eisenstein_hu"
    )
    z = np.linspace(0.2, 1.4, 400)
    tracer = pyccl.NumberCountsTracer(
        cosmology, has_rsd=False, dndz=(z, np.exp(-50 * (z - 0.8) ** 2)), bias=(z, 1 + 0.84 * z)
    )
    assert actual == pytest.approx(pyccl.angular_cl(cosmology, tracer, tracer, 1891), rel=0.02)
    assert shells.mode_counts.sum() == sum(2 * ell + 1 for ell in range(2, 2000))
