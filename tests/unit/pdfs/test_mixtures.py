"""Gaussian mixtures, against plain SciPy versions."""

import numpy as np
import pytest
from scipy.stats import norm

from rail.afterburner.pdfs.gridded import Pdfs, ZConfOptions
from rail.afterburner.pdfs.mixture_fit import fit_mixtures
from rail.afterburner.pdfs.mixtures import GAUSSIAN_LOSS_SCALE, MixturePdfs

GRID, FINE_GRID = np.linspace(0, 3, 301), np.linspace(0, 3, 6001)


@pytest.fixture(scope="module")
def columns():
    rng = np.random.default_rng(0)
    means = rng.uniform(0.3, 2.5, (101, 1)) + rng.normal(0, 0.3, (101, 6)) * (rng.random((101, 6)) < 0.4)
    means = means.clip(0.2, 2.8)
    return {"weights": rng.dirichlet(np.ones(6), 101), "means": means, "stds": rng.uniform(0.015, 0.05, (101, 6))}


def evaluate_plainly(function, columns, z):
    """Return the weighted sum of `function` over the components at `z`, which has shape (rows or 1, points)."""
    values = function(z[:, None], columns["means"][..., None], columns["stds"][..., None])
    return (columns["weights"][..., None] * values).sum(axis=1)


def test_mixture_cdf_quantiles_and_bin_probabilities_match_scipy(columns):
    pdfs, levels, edges = MixturePdfs.from_columns(GRID, columns), (0.025, 0.5, 0.84), np.array([-np.inf, 0.7, 1.2, 9])
    quantiles = pdfs.compute_quantiles(levels)
    np.testing.assert_allclose(evaluate_plainly(norm.cdf, columns, quantiles) - levels, 0, atol=2e-4)
    np.testing.assert_allclose(pdfs.cdf(quantiles), evaluate_plainly(norm.cdf, columns, quantiles), atol=1e-5)
    expected = np.diff(evaluate_plainly(norm.cdf, columns, edges[None]))
    np.testing.assert_allclose(pdfs.compute_bin_probabilities(edges), expected, atol=1e-5)


def test_mixture_summaries_match_those_on_a_fine_grid(columns):
    density = evaluate_plainly(norm.pdf, columns, FINE_GRID[None])
    pdfs, gridded = MixturePdfs.from_columns(GRID, columns), Pdfs.from_unnormalized(FINE_GRID, density)
    summaries, expected = (each.compute_summaries(ZConfOptions()) for each in (pdfs, gridded))
    for name in ("zmean", "zsigma", "zconf"):
        np.testing.assert_allclose(summaries[name], expected[name], atol=1e-3, err_msg=name)
    assert (gridded.pdf(summaries["zmode"]) > 0.995 * density.max(axis=1)).all()
    np.testing.assert_allclose(pdfs.density, density[:, ::20], atol=0.03)
    scaled_errors = (FINE_GRID[::4, None] - FINE_GRID) / (GAUSSIAN_LOSS_SCALE * (1 + FINE_GRID))
    gains = density @ np.exp(-(scaled_errors**2) / 2).T
    achieved = [
        np.interp(z, FINE_GRID[::4], row) for z, row in zip(pdfs.compute_min_risk_redshifts(), gains, strict=True)
    ]
    assert (achieved > 0.99 * gains.max(axis=1)).all()


def test_fit_mixtures_keeps_mean_and_shape_and_range(columns):
    edge_densities = [np.exp(-GRID / 0.03), np.exp((GRID - 3) / 0.1), np.ones(301), np.arange(301) == 100]
    pdfs = Pdfs.from_unnormalized(GRID, np.vstack([evaluate_plainly(norm.pdf, columns, GRID[None]), edge_densities]))
    fitted = fit_mixtures(pdfs)
    np.testing.assert_allclose(fitted.compute_means(), pdfs.compute_summaries(ZConfOptions())["zmean"], atol=1.5e-3)
    assert np.square(fitted.density - pdfs.density)[:101].sum() < 0.01 * np.square(pdfs.density[:101]).sum()
    end_cdfs = evaluate_plainly(norm.cdf, fitted.to_columns(), np.array([[0.0, 3.0]]))
    np.testing.assert_allclose(end_cdfs - (0, 1), 0, atol=0.0014)


@pytest.mark.parametrize("rows", [slice(0), slice(5, 6), slice(3, 40)])
def test_mixture_results_do_not_depend_on_other_rows(columns, rows):
    pdfs = Pdfs.from_unnormalized(GRID, evaluate_plainly(norm.pdf, columns, GRID[None]))
    whole, part = fit_mixtures(pdfs), fit_mixtures(pdfs[rows])
    np.testing.assert_array_equal(part.components, whole[rows].components)
    for name, values in part.compute_summaries(ZConfOptions()).items():
        np.testing.assert_array_equal(values, whole.compute_summaries(ZConfOptions())[name][rows])
