"""The PDF kernels, compared with closed forms and NumPy reference implementations."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_columns_equal, copy_rows, to_gridded_pdfs
from scipy import stats
from scipy.integrate import cumulative_trapezoid
from scipy.ndimage import gaussian_filter1d

from rail.afterburner.flags import Flag
from rail.afterburner.networks.mixture_density import MixtureDensityHead
from rail.afterburner.pdfs.calibration import LogRedshiftGrid, PdfCalibrator
from rail.afterburner.pdfs.encoder import PdfColumnEncoder, decode_pdfs
from rail.afterburner.pdfs.gaussians import add_gaussians
from rail.afterburner.pdfs.gridded import GridOptions, Pdfs, ZConfOptions
from rail.afterburner.pdfs.point_estimates import compute_min_risk_redshifts, compute_rail_zbest

MEANS, WIDTHS = np.array([0.503, 1.0, 1.777]), np.array([0.05, 0.1, 0.2])
GRIDS = [np.linspace(0, 3, 301), np.expm1(np.linspace(0, np.log(4), 500))]


def make_gaussian_pdfs(grid, means=MEANS, widths=WIDTHS):
    return Pdfs.from_unnormalized(grid, 7 * stats.norm.pdf(grid, means[:, None], widths[:, None]))


@pytest.mark.parametrize("grid", GRIDS)
def test_compute_summaries_of_gaussians_matches_closed_form(grid):
    fixed_window, zsigma_window = (
        make_gaussian_pdfs(grid).compute_summaries(ZConfOptions(zconf_window=rule)) for rule in ("fixed", "zsigma")
    )
    for name in ("zmode", "zmean", "zmedian"):
        np.testing.assert_allclose(fixed_window[name], MEANS, atol=2e-4)
    np.testing.assert_allclose(fixed_window["zsigma"], WIDTHS, rtol=5e-3)
    np.testing.assert_allclose(fixed_window["zconf"], 2 * stats.norm.cdf(0.02 * (1 + MEANS) / WIDTHS) - 1, atol=2e-3)
    np.testing.assert_allclose(zsigma_window["zconf"], 2 * stats.norm.cdf(1 + MEANS) - 1, atol=2e-3)


@pytest.mark.parametrize("grid", GRIDS)
def test_probabilities_and_cde_loss_of_gaussians_match_closed_form(grid):
    pdfs, true_redshifts, normal = make_gaussian_pdfs(grid), MEANS + 0.03, stats.norm(MEANS, WIDTHS)
    np.testing.assert_allclose(pdfs.cdf(true_redshifts), normal.cdf(true_redshifts), atol=2e-3)
    np.testing.assert_allclose(
        pdfs.compute_cde_losses(true_redshifts),
        0.5 / np.sqrt(np.pi) / WIDTHS - 2 * normal.pdf(true_redshifts),
        rtol=5e-3,
    )
    expected_inlier_probability = normal.cdf((1 + MEANS) / 0.95 - 1) - normal.cdf((1 + MEANS) / 1.05 - 1)
    np.testing.assert_allclose(pdfs.compute_inlier_probability(MEANS, 0.05), expected_inlier_probability, atol=2e-3)
    edges = np.array([-1, 0.48, 1.0, 2.0, 5.0])
    np.testing.assert_allclose(pdfs.compute_bin_probabilities(edges), np.diff(normal.cdf(edges[:, None]).T), atol=2e-3)
    np.testing.assert_array_equal(pdfs.pdf(np.full(3, 3.5)), 0)


@pytest.mark.parametrize("n_points", [2, 15, 16, 50, 301])
def test_pdf_kernels_with_full_and_partial_tiles_match_numpy(n_points):
    rng = np.random.default_rng(n_points)
    grid = np.cumsum(10 ** rng.uniform(-4, -1, n_points))
    pdfs = Pdfs.from_unnormalized(grid, rng.random((37, n_points)) + 0.01)
    z = np.sort(np.concatenate([grid, rng.uniform(-0.1, grid[-1] + 0.1, 40)]))
    query_points, clipped_z = np.tile(z, (37, 1)), z.clip(grid[0], grid[-1])
    expected_density = np.array([np.interp(clipped_z, grid, row) for row in pdfs.density])
    expected_cdf = cumulative_trapezoid(expected_density, clipped_z, initial=0)

    np.testing.assert_allclose(pdfs.pdf(query_points), expected_density * (z == clipped_z), rtol=1e-5)
    np.testing.assert_allclose(pdfs.cdf(query_points), expected_cdf, atol=1e-5)
    np.testing.assert_allclose(pdfs.compute_bin_probabilities(z[::3]), np.diff(expected_cdf[:, ::3]), atol=1e-5)
    np.testing.assert_allclose(pdfs.cdf(pdfs.compute_quantiles((0.01, 0.5, 0.99))), [[0.01, 0.5, 0.99]] * 37, atol=1e-5)
    summaries = pdfs.compute_summaries(ZConfOptions())
    np.testing.assert_allclose(summaries["zmean"], np.trapezoid(pdfs.density * grid, grid), rtol=1e-5)
    np.testing.assert_allclose(summaries["zmode"], pdfs.compute_modes(), rtol=1e-6)
    assert_columns_equal(pdfs[5:8].compute_summaries(ZConfOptions()), copy_rows(summaries, slice(5, 8)))


def test_from_unnormalized_with_zero_or_non_finite_rows_returns_flagged_uniform_pdfs():
    values = np.array([[0, 0, 0], [1, np.nan, 1], [1, np.inf, 1], [-1, 2, 0]])
    pdfs = Pdfs.from_unnormalized(np.array([0, 1, 2]), values)
    np.testing.assert_array_equal(pdfs.density, [[0.5] * 3] * 3 + [[0, 1, 0]])
    np.testing.assert_array_equal(pdfs.flags, [Flag.BAD_PDF] * 3 + [0])


def test_compute_min_risk_redshifts_with_narrow_low_probability_peak_returns_main_peak():
    grid = GRIDS[0]
    pdfs = Pdfs.from_unnormalized(grid, [0.9, 0.1] @ stats.norm.pdf(grid, [[0.8], [2.0]], [[0.06], [0.005]])[None])
    assert pdfs.compute_modes()[0] == pytest.approx(2.0, abs=0.01)
    assert compute_min_risk_redshifts(pdfs, pdfs.compute_summaries(ZConfOptions()))[0] == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("sharpening", [0, 2])
def test_calibrator_compute_pdfs_matches_numpy(sharpening):
    rng = np.random.default_rng(1)
    identity_calibrator = PdfCalibrator.create_identity(rng.uniform(0, 2.5, 500), GridOptions())
    calibrator = replace(identity_calibrator, smoothing_bandwidth=0.03, sharpening=sharpening).fit_pit_correction(
        rng.beta(2, 3, 5000), np.ones(5000)
    )
    raw_masses = np.zeros((4, identity_calibrator.grid.size), np.float32)
    raw_masses[np.arange(4)[:, None], rng.integers(60, 250, (4, 5))] = 1
    mixing_weights, points = np.array([1, 1, 0.5, 0]), np.linspace(0, 1.5, 301)

    mass = gaussian_filter1d(raw_masses, 0.03 / identity_calibrator.grid.log_step, mode="constant") ** (
        1 + sharpening / 4
    )
    pit = (mass.cumsum(axis=1) - mass / 2) / mass.sum(axis=1, keepdims=True)
    mass *= np.polynomial.polynomial.polyval(2 * pit - 1, calibrator.pit_density_coefficients)
    mass = (
        mixing_weights[:, None] * mass / mass.sum(axis=1, keepdims=True)
        + (1 - mixing_weights[:, None]) * identity_calibrator.prior
    )
    nodes = identity_calibrator.grid.redshifts
    density = np.array(
        [np.interp(points, nodes, row / (identity_calibrator.grid.log_step * (1 + nodes))) for row in mass]
    )
    on_grid_probability = cumulative_trapezoid(density, points)[:, -1]

    actual = calibrator.compute_pdfs(raw_masses, mixing_weights, points)
    np.testing.assert_allclose(actual.on_grid_probability, on_grid_probability, atol=3e-3)
    np.testing.assert_allclose(actual.density, density / on_grid_probability[:, None], atol=0.02, rtol=0.01)


def test_fit_pit_correction_with_overdispersed_pdfs_makes_pit_uniform():
    rng = np.random.default_rng(2)
    centres = rng.uniform(0.4, 0.8, 4000)
    true_redshifts = np.expm1(rng.normal(centres, 0.02))
    identity_calibrator = PdfCalibrator.create_identity(true_redshifts, GridOptions())
    raw_masses = stats.norm.pdf(np.log1p(identity_calibrator.grid.redshifts), centres[:, None] + 0.005, 0.03).astype(
        np.float32
    )
    uncalibrated = identity_calibrator.compute_pdfs(raw_masses, np.ones(4000), GRIDS[0])
    calibrated = identity_calibrator.fit_pit_correction(uncalibrated.cdf(true_redshifts), np.ones(4000)).compute_pdfs(
        raw_masses, np.ones(4000), GRIDS[0]
    )
    assert uncalibrated.compute_metrics(true_redshifts)["pit_ks"] > 0.12
    assert calibrated.compute_metrics(true_redshifts)["pit_ks"] < 0.02


def test_add_gaussians_with_mixture_components_matches_scipy():
    rng, grid = np.random.default_rng(3), LogRedshiftGrid(0.004, 350)
    mixture = MixtureDensityHead(np.array([0.3, 0.6, 0.9], np.float32), 0.1, 0.003)
    output = rng.normal(size=(5, 9)).astype(np.float32)
    masses = np.zeros((5, grid.size), np.float32)
    add_gaussians(
        masses, grid.log_step * np.arange(grid.size), mixture.decode_components(output).reshape(3, -1), 3 * np.arange(6)
    )
    weights = np.exp(output[:, :3]) / np.exp(output[:, :3]).sum(axis=1, keepdims=True)
    normal = stats.norm(output[:, 3:6] * 0.1 + mixture.initial_means, np.log1p(np.exp(output[:, 6:] - 1)) * 0.1 + 0.003)
    expected = (normal.pdf(grid.log_step * np.arange(grid.size)[:, None, None]) * weights).sum(axis=2).T * grid.log_step
    np.testing.assert_allclose(masses * grid.log_step, expected, atol=1e-5, rtol=2e-3)


def test_min_risk_estimates_match_brute_force_search():
    grid, rng = np.linspace(0, 3, 301), np.random.default_rng(0)
    means, widths = rng.uniform(0.3, 2.5, (2, 37, 1)), rng.uniform(0.02, 0.05, (37, 1))
    pdfs = Pdfs.from_unnormalized(
        grid, stats.norm.pdf(grid, means[0], widths) + 0.3 * stats.norm.pdf(grid, means[1], 3 * widths)
    )
    candidates = np.linspace(0, 3, 6001)[:, None]
    residuals_by_estimator = {
        compute_min_risk_redshifts: np.log((1 + candidates) / (1 + grid)) / 0.02,
        compute_rail_zbest: (candidates - grid) / (1 + grid) / 0.15,
    }
    for compute_estimates, residuals in residuals_by_estimator.items():
        risks = pdfs.density @ (residuals**2 / (1 + residuals**2)).T
        expected = candidates[risks.argmin(axis=1), 0]
        np.testing.assert_allclose(compute_estimates(pdfs, pdfs.compute_summaries(ZConfOptions())), expected, atol=1e-3)


@pytest.mark.parametrize("compute_estimates", [compute_min_risk_redshifts, compute_rail_zbest])
def test_min_risk_estimates_with_rounding_errors_are_stable(compute_estimates, pz):
    pdfs = to_gridded_pdfs(pz)
    rounded = Pdfs.from_unnormalized(pdfs.grid, pdfs.density.astype(float) * 1.37)
    expected, actual = (
        compute_estimates(variant, variant.compute_summaries(ZConfOptions())) for variant in (pdfs, rounded)
    )
    np.testing.assert_allclose(expected, actual, atol=5e-6, rtol=0)


def test_round_trip_pdfs_matches_encode_then_decode():
    grid = np.linspace(0, 3, 31)
    values = stats.norm.pdf(grid, np.linspace(0, 3, 200)[:, None], np.geomspace(0.01, 0.2, 200)[::-1, None])
    encoder, original = PdfColumnEncoder(grid), Pdfs.from_unnormalized(grid, values)
    round_tripped = encoder.round_trip_pdfs(Pdfs.from_unnormalized(grid, values))
    np.testing.assert_array_equal(
        round_tripped.density, decode_pdfs(grid, encoder.encode_pdfs(Pdfs.from_unnormalized(grid, values))).density
    )
    # Encoding lowers the peak of some PDFs that are narrower than the grid step.
    assert (round_tripped.density.max(axis=1) < 0.95 * original.density.max(axis=1)).any()
