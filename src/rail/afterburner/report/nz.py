"""The report's section on n(z)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from matplotlib.figure import Figure

from rail.afterburner.evaluation.bin_metrics import TrueRedshiftStatistics
from rail.afterburner.nz.result import DESC_MEAN_ERROR_LIMITS, NzEstimate
from rail.afterburner.report.elements import FigureSection, Table, draw_panel_row, format_number
from rail.afterburner.report.plots import plot_nz
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN, get_sample_weights
from rail.afterburner.utils.arrays import Array, Columns

ERROR_COMPONENT_LABELS = {
    "spectra": "Spectra",
    "fields": "Fields",
    "zero_points": "Zero points",
    "labels": "Labels",
    "assignment": "Assignment",
    "survey": "Survey",
}
ERROR_COMPONENT_ADVICE = {
    "spectra": "the number of spectra: more spectra of galaxies like the survey's would help most",
    "fields": "the sample variance of the training fields: spectra in more fields would help most",
    "zero_points": "the zero points: spectra with the survey's own photometry would help most",
    "labels": "the errors of the training labels: spectra of galaxies with many-band redshifts would help most",
    "assignment": "the part of your own bins that photometry does not predict: see bins_from_photometry",
    "survey": "the size of the survey itself",
}
NZ_PLOT_LIMIT_QUANTILE = 0.995  # The redshift axis extends just beyond this quantile of every bin.


@dataclass(frozen=True)
class NzSection:
    """The report's section on n(z).

    Attributes
    ----------
    figure
        Each bin's n(z) with its 68% band.
    warnings
        The reasons why a bin has no n(z) or no uncertainty.
    error_budget
        DESC's requirements on the mean redshifts, and the dominant component of their error.
    mean_table
        Each bin's mean redshift with its error components.
    truth_comparison
        The accuracy against true redshifts, or None if no binned galaxy has one.
    """

    figure: FigureSection
    warnings: Sequence[str]
    error_budget: str
    mean_table: Table
    truth_comparison: str | None


def build_nz_section(nz: NzEstimate, galaxies: Columns | None) -> NzSection:
    """Build the section that shows each bin's n(z) and the error of its mean.

    Parameters
    ----------
    nz
        The survey's estimated n(z).
    galaxies
        A sample of survey galaxies with true redshifts and their bin assignments, or None.
    """
    truth, true_redshifts = None, []
    if galaxies is not None and get_sample_weights(galaxies)[galaxies["tomo_bin_index"] >= 0].any():
        truth = TrueRedshiftStatistics.from_chunks([galaxies], nz.edges, nz.grid)
        if SAMPLE_WEIGHT_COLUMN not in galaxies:  # plot_nz draws unweighted histograms.
            true_redshifts = [galaxies["redshift"][galaxies["tomo_bin_index"] == index] for index in range(len(nz))]
    caption = "Each bin's n(z), corrected by held-out spectra. The bands hold 68% of its realisations."
    return NzSection(
        figure=FigureSection.from_figure("Redshifts in each bin", caption, _draw_nz_figure(nz, true_redshifts)),
        warnings=nz.problems,
        error_budget=_describe_error_budget(nz),
        mean_table=_build_mean_table(nz, truth),
        truth_comparison=None if truth is None else _describe_truth_comparison(nz, truth),
    )


def _draw_nz_figure(nz: NzEstimate, true_redshifts: Sequence[Array]) -> Figure:
    figure = draw_panel_row(
        [partial(plot_nz, grid=nz.grid, stacked=nz.density, true_redshifts=true_redshifts, band=nz.band())]
    )
    cumulative = np.cumsum(np.nan_to_num(nz.density), axis=1)
    if cumulative.any():
        quantile_indices = (cumulative < NZ_PLOT_LIMIT_QUANTILE * cumulative[:, -1:]).sum(axis=1)
        figure.axes[0].set_xlim(right=1.05 * nz.grid[quantile_indices.max()] + 0.01)
    return figure


def _describe_error_budget(nz: NzEstimate) -> str:
    limits = " and ".join(f"{limit} (1 + z) in {year}" for year, limit in DESC_MEAN_ERROR_LIMITS.items())
    text = f"DESC requires each mean to within {limits}. The error is the quadrature sum of the columns after it."
    variances = {
        component: np.nansum(np.diag(covariance) / (1 + nz.mean) ** 2)
        for component, covariance in nz.covariances.items()
    }
    if any(variances.values()):
        dominant_component = max(variances, key=variances.__getitem__)
        text += f" Its largest component comes from {ERROR_COMPONENT_ADVICE[dominant_component]}."
    return text


def _build_mean_table(nz: NzEstimate, truth: TrueRedshiftStatistics | None) -> Table:
    def format_values(values: Array) -> list[str]:
        return [format_number(value) for value in values]

    scaled_errors = nz.mean_error / (1 + nz.mean)
    columns = {
        "Bin": [
            f"{index}: {low:.2f}–{high:.2f}".removesuffix(": nan–nan")
            for index, (low, high) in enumerate(pairwise(nz.edges))
        ],
        "Galaxies": [f"{count:,}" for count in nz.n_objects],
        "Mean": format_values(nz.mean),
    }
    if truth is not None:
        columns["True mean"] = format_values(truth.mean_redshifts)
    columns["Error"] = format_values(nz.mean_error)
    for component, label in ERROR_COMPONENT_LABELS.items():
        if component != "assignment" or np.nansum(nz.covariances[component]):
            columns[label] = format_values(np.sqrt(np.diag(nz.covariances[component])))
    columns["Error / (1\N{NO-BREAK SPACE}+\N{NO-BREAK SPACE}z)"] = format_values(scaled_errors)
    for year, limit in DESC_MEAN_ERROR_LIMITS.items():
        columns[year.capitalize()] = [
            "–" if np.isnan(error) else "met" if error <= limit else "not met" for error in scaled_errors
        ]
    return Table(list(columns), list(zip(*columns.values(), strict=True)))


def _describe_truth_comparison(nz: NzEstimate, truth: TrueRedshiftStatistics) -> str:
    accuracy = truth.compute_assignment_metrics().get("accuracy")
    rms_error = truth.compute_nz_metrics(nz.density)["rms_scaled_mean_error"]
    text = (
        ""
        if accuracy is None
        else f"Of the binned galaxies with a true redshift, {accuracy:.1%} are in their true bin."
    )
    if np.isfinite(rms_error):
        text += (
            f" The RMS difference between the estimated and true means is {rms_error:.4f} (1 + z). That tests "
            "the n(z) only if these galaxies are a representative sample of the survey."
        )
    return text
