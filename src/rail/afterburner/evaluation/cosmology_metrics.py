"""The cosmological scores of DESC's n(z) data challenge: the precision and the bias of S₈ and of w₀–wₐ."""

from dataclasses import replace

import numpy as np

from rail.afterburner.cosmology.forecast import forecast_bins, forecast_nz
from rail.afterburner.cosmology.options import ForecastOptions
from rail.afterburner.evaluation.bin_metrics import TrueRedshiftStatistics
from rail.afterburner.nz.result import NzEstimate
from rail.afterburner.pdfs.gridded import compute_cell_edges


def compute_challenge_metrics(
    truth: TrueRedshiftStatistics, nz: NzEstimate | None, options: ForecastOptions
) -> dict[str, float]:
    """Compute the metrics of the bin assignment and, if there is an n(z), those of the n(z) and of its cosmology.

    Parameters
    ----------
    truth, options
        As for `compute_cosmology_metrics`.
    nz
        The estimated n(z), or None. If it records no galaxy counts, those of `truth` are used.
    """
    metrics = truth.compute_assignment_metrics()
    if nz is None:
        return metrics
    if np.isnan(nz.effective_fractions).any():
        fractions = metrics["assigned"] * truth.moment_sums[0] / truth.moment_sums[0].sum()
        nz = replace(nz, bin_statistics=nz.bin_statistics | {"effective_fraction": fractions})
    return metrics | truth.compute_nz_metrics(nz.density) | compute_cosmology_metrics(truth, nz, options)


def compute_cosmology_metrics(
    truth: TrueRedshiftStatistics, nz: NzEstimate, options: ForecastOptions
) -> dict[str, float]:
    """Compare the forecast from an n(z) with those from the true redshifts.

    Parameters
    ----------
    truth
        The statistics of the bins' true redshifts, on the grid of `nz`.
    nz
        The estimated n(z).
    options
        The survey and the analysis.

    Returns
    -------
    dict
        `sigma_s8` and `figure_of_merit`, with the error of n(z); `s8_bias_sigma` and `w0_wa_bias_sigma`, the biases in
        units of those errors; and, for bins with edges, `s8_precision` and `w0_wa_precision`, the ratios of 1 / σ(S₈)
        and of the figure of merit to those of perfect tomography. It is empty if no bin has an n(z).
    """
    if not np.isfinite(nz.mean).any():
        return {}
    forecast = forecast_nz(nz, options, (truth.grid, truth.density))
    metrics = {
        "sigma_s8": forecast.sigma_s8,
        "figure_of_merit": forecast.figure_of_merit,
        "s8_bias_sigma": forecast.s8_bias / forecast.sigma_s8,
        "w0_wa_bias_sigma": forecast.w0_wa_bias_sigma,
    }
    if np.isnan(truth.edges[0]):
        return metrics
    # In perfect tomography, every galaxy is in its true bin, and each n(z) is known exactly.
    grid_edges = compute_cell_edges(truth.grid)
    all_density = replace(truth, redshift_histograms=truth.all_histogram[None]).density
    bin_edges = np.concatenate([[-np.inf], truth.edges[1:-1], [np.inf]])
    masses = all_density * np.diff(grid_edges.clip(bin_edges[:-1, None], bin_edges[1:, None]))
    masses = masses[masses.any(axis=1)]
    # Weights lower the effective density of perfect tomography by the same factor as that of the estimated bins.
    weight_efficiency = nz.effective_fractions.sum() / truth.compute_assignment_metrics()["assigned"]
    perfect = forecast_bins(
        truth.grid,
        masses / np.diff(grid_edges),
        masses.sum(axis=1) * min(weight_efficiency, 1),
        np.zeros((len(masses), len(masses))),
        forecast.options,
    )
    return metrics | {
        "s8_precision": perfect.sigma_s8 / forecast.sigma_s8,
        "w0_wa_precision": forecast.figure_of_merit / perfect.figure_of_merit,
    }
