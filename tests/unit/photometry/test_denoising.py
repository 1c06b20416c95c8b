"""Posterior draws of noise-free magnitudes."""

import numpy as np

from rail.afterburner.photometry.denoising import draw_posterior_magnitudes


def test_draw_posterior_magnitudes_with_gaussian_prior_matches_analytic_posterior():
    rng = np.random.default_rng(0)
    covariance, noise, observed = (
        np.array([[1.0, 0.8, 0.5], [0.8, 1.0, 0.6], [0.5, 0.6, 1.0]]),
        [0.5, 0.0, 1e4],
        [1.0, 2.0, 0.0],
    )
    gain = covariance @ np.linalg.inv(covariance + np.diag(noise))
    mixture = np.array([0.5, 0.5]), np.array([[0.0] * 3, [50.0] * 3]), np.array([covariance] * 2)
    (draws,), _ = draw_posterior_magnitudes(
        np.array([[1.0, 2.0, np.nan]]), np.array([noise]), mixture, rng.normal(size=(20_000, 3))
    )
    np.testing.assert_allclose(draws.mean(axis=0), gain @ observed, atol=0.03)
    np.testing.assert_allclose(np.cov(draws.T), covariance - gain @ covariance, atol=0.03)
