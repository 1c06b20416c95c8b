"""Figures for notebooks: the explanation of one prediction, and the comparison of several estimators."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from rail.afterburner.evaluation.curves import CURVE_BIN_COUNT, RETAINED_FRACTIONS
from rail.afterburner.population.spectral_fit import FittedSed
from rail.afterburner.report.plots import AXIS_LABELS, BLUE, GREEN, GREY, ORANGE, escape_mathtext, plot_pdf
from rail.afterburner.utils.arrays import Columns
from rail.afterburner.utils.metrics import compute_point_metrics, select_top_fraction

LEAF_REDSHIFT_HISTOGRAM_BINS = 100  # The bins span the whole redshift grid.


def draw_explanation(explanation: Any) -> Figure:
    """Draw one galaxy's PDF with its inlier interval, its second peak and the training redshifts in its TPZ leaves.

    Parameters
    ----------
    explanation
        The galaxy's `PredictionExplanation`.
    """
    has_sed = explanation.fitted_sed is not None
    figure, panels = pyplot.subplots(
        1 + has_sed, figsize=(8.5, 4.6 + 2.8 * has_sed), layout="constrained", squeeze=False
    )
    ax = panels[0, 0]
    if has_sed:
        _plot_fitted_sed(panels[1, 0], explanation.fitted_sed)
    grid, density = explanation.grid, explanation.density
    ax.axvspan(*explanation.inlier_interval, color=GREEN, alpha=0.12, linewidth=0, label="inlier interval")
    if explanation.leaf_redshifts is not None:
        edges = np.linspace(grid[0], grid[-1], LEAF_REDSHIFT_HISTOGRAM_BINS + 1)
        heights = np.histogram(explanation.leaf_redshifts[0], edges, weights=explanation.leaf_redshifts[1])[
            0
        ] / np.diff(edges)
        ax.stairs(heights, edges, color="black", linewidth=0.9, label="training galaxies in its leaves")
    if explanation.second_peak:
        peak_redshift, probability = explanation.second_peak
        ax.axvline(peak_redshift, color=ORANGE, linestyle=":", label=f"second peak, {probability:.0%}")
    plot_pdf(ax, grid, density, explanation.z_best, explanation.true_redshift)
    ax.set_xlim(grid[0], grid[-1])
    text = "\n".join(textwrap.fill(sentence, 105) for sentence in explanation.format_lines())
    ax.set_title(escape_mathtext(text), loc="left", fontsize="medium")
    pyplot.close(figure)  # Otherwise a notebook displays it twice: as the cell's result and as an open figure.
    return figure


def _plot_fitted_sed(ax: Axes, sed: FittedSed) -> None:
    """Plot the SED and its synthetic photometry over the measurements, in µm and µJy."""
    wavelengths, band_wavelengths = sed.wavelengths / 1e4, sed.band_wavelengths / 1e4
    is_shown = (wavelengths > 0.7 * band_wavelengths.min()) & (wavelengths < 1.3 * band_wavelengths.max())
    label = f"fitted SED at z = {sed.redshift:.3f}"
    ax.plot(wavelengths[is_shown], sed.flux_density[is_shown] / 1000, color=GREY, linewidth=0.9, label=label)
    ax.plot(
        band_wavelengths,
        sed.model_flux / 1000,
        "s",
        color=ORANGE,
        fillstyle="none",
        markersize=9,
        label="its photometry",
    )
    ax.errorbar(
        band_wavelengths, sed.flux / 1000, sed.flux_errors / 1000, fmt="o", color=BLUE, markersize=4, label="measured"
    )
    top = 1.6 * np.nanmax([sed.flux, sed.model_flux]) / 1000
    ax.set(xlabel="Observed wavelength (µm)", ylabel="Flux density (µJy)", ylim=(-0.05 * top, top))
    ax.legend(frameon=False, loc="upper left")


def draw_comparison(galaxies: Mapping[str, Columns]) -> Figure:
    """Draw each estimator's outlier rate and NMAD against the retained fraction, and its PIT histogram.

    Parameters
    ----------
    galaxies
        The columns `redshift`, `zphot`, `confidence` and `pit`, by estimator name.
    """
    figure, (outliers, nmad, pit) = pyplot.subplots(1, 3, figsize=(12.5, 3.6), layout="constrained")
    for name, table in galaxies.items():
        retained_indices = (select_top_fraction(table["confidence"], fraction) for fraction in RETAINED_FRACTIONS)
        metrics_by_fraction = [
            compute_point_metrics(table["zphot"][rows], table["redshift"][rows]) for rows in retained_indices
        ]
        (line,) = outliers.plot(
            RETAINED_FRACTIONS,
            [metrics["outliers"] for metrics in metrics_by_fraction],
            label=escape_mathtext(str(name)),
        )
        nmad.plot(RETAINED_FRACTIONS, [metrics["nmad"] for metrics in metrics_by_fraction], color=line.get_color())
        pit.stairs(
            *np.histogram(table["pit"], CURVE_BIN_COUNT, (0, 1), density=True), color=line.get_color(), baseline=None
        )
    for ax, quantity in ((outliers, "outliers"), (nmad, "nmad")):
        ax.set(
            xlabel="Fraction kept, the most confident first",
            ylabel=AXIS_LABELS[quantity],
            xlim=(0, 1),
            ylim=(0, None),
        )
    outliers.yaxis.set_major_formatter(PercentFormatter(1))
    outliers.legend(frameon=False)
    pit.axhline(1, color=GREY, linestyle="--", linewidth=0.8)
    pit.set(xlabel="PIT", ylabel="Density", xlim=(0, 1), ylim=(0, None))
    pyplot.close(figure)
    return figure
