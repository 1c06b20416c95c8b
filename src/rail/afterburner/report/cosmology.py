"""The report's sections on the cosmological forecast and on the clustering redshifts."""

from functools import partial

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rail.afterburner.clustering.estimate import ClusteringEstimate
from rail.afterburner.cosmology.forecast import Forecast
from rail.afterburner.report.elements import FigureSection, Table, draw_panel_row, format_number
from rail.afterburner.report.plots import BLUE, GREY, ORANGE
from rail.afterburner.utils.arrays import Columns

FORECAST_AXIS_LABELS = {"figure_of_merit": "w₀–wₐ figure of merit", "sigma_s8": "σ(S₈)"}
CLUSTERING_PANELS_PER_ROW = 5


def plot_forecasts(ax: Axes, table: Columns, quantity: str = "figure_of_merit", against: str = "kept_fraction") -> None:
    """Plot a forecast against the cut for each number of bins, or against the number of bins for each cut.

    Parameters
    ----------
    ax
        The Axes to draw on.
    table
        The output of `CosmologyEvaluator`.
    quantity
        "figure_of_merit" or "sigma_s8".
    against
        "kept_fraction" or "n_bins".
    """
    by_cut = against == "n_bins"
    curve_keys = table["kept_fraction" if by_cut else "n_bins"]
    keys = np.unique(curve_keys)
    for key, colour in zip(keys, colormaps["viridis"](np.linspace(0.9, 0, len(keys))), strict=True):
        rows = curve_keys == key
        label = f"{key:.0%}" if by_cut else str(key)
        ax.plot(table[against][rows], table[quantity][rows], ".-", color=colour, label=label)
    ax.set(xlabel="Number of bins" if by_cut else "Fraction kept", ylabel=FORECAST_AXIS_LABELS[quantity])
    ax.set_ylim(bottom=0)
    ax.legend(
        title="Kept" if by_cut else "Bins", frameon=False, fontsize="small", loc="center left", bbox_to_anchor=(1, 0.5)
    )


def build_forecast_section(
    forecast: Forecast, table: Columns | None, kept_fraction: float, bin_count: int
) -> FigureSection:
    """Build the section that gives the sample's forecast, and compares it with other cuts and numbers of bins.

    Parameters
    ----------
    forecast
        The forecast from the survey's n(z).
    table
        The result of `SelectionSearch.compute_table`, or None.
    kept_fraction, bin_count
        The survey's selected fraction and number of bins.
    """
    title = "What the sample gives for cosmology"
    caption = (
        f"For {forecast.describe_survey()}, this sample gives σ(S₈) = {forecast.sigma_s8:.2g} and a w₀–wₐ figure of "
        f"merit of {forecast.figure_of_merit:.3g}. Without the error of n(z), they would be "
        f"{forecast.sigma_s8_statistical:.2g} and {forecast.figure_of_merit_statistical:.3g}. "
        f"{' '.join([*forecast.problems, 'Set --area and --number-density to those of your survey.'])}"
    )
    if table is None or np.isnan(table["figure_of_merit"]).all():
        return FigureSection(title, caption, None)

    def plot_with_sample(ax: Axes, quantity: str, against: str) -> None:
        ax.plot(
            bin_count if against == "n_bins" else kept_fraction,
            getattr(forecast, quantity),
            "*",
            color=ORANGE,
            ms=13,
            zorder=3,
        )
        plot_forecasts(ax, table, quantity, against)

    panels = [
        partial(plot_with_sample, quantity=quantity, against=against)
        for quantity, against in (
            ("figure_of_merit", "kept_fraction"),
            ("figure_of_merit", "n_bins"),
            ("sigma_s8", "kept_fraction"),
        )
    ]
    caption += (
        " The star is this sample, and the curves are for bins of equal counts. --optimize-selection chooses the best "
        "cut and edges."
    )
    return FigureSection.from_figure(title, caption, draw_panel_row(panels))


def plot_clustering_nz(ax: Axes, clustering: ClusteringEstimate, bin_index: int) -> None:
    """Plot one bin's clustering redshifts, their fit and any photometric n(z).

    Parameters
    ----------
    ax
        The Axes to draw on.
    clustering
        The result of `estimate_clustering_nz`.
    bin_index
        The bin to plot.
    """
    redshifts, errors = clustering.slice_edges.mean(axis=1), np.sqrt(np.diag(clustering.density_covariance[bin_index]))
    ax.axhline(0, color=GREY, linewidth=0.5)
    if clustering.photometric_nz is not None:
        ax.plot(clustering.grid, clustering.photometric_nz.density[bin_index], color=BLUE, label="Photometric")
    ax.plot(clustering.grid, clustering.fitted_density[bin_index], color=ORANGE, linestyle="--", label="Fit")
    ax.errorbar(
        redshifts, clustering.density[bin_index], errors, fmt=".", color="black", elinewidth=0.7, label="Clustering"
    )
    ax.set(xlim=(0, 1.1 * clustering.slice_edges[-1, 1]), xlabel="Redshift", title=f"Bin {bin_index}")
    if np.isfinite(peak := clustering.fitted_density[bin_index].max()):
        ax.set_ylim(-0.4 * peak, 1.6 * peak)


def build_clustering_section(clustering: ClusteringEstimate) -> tuple[FigureSection, Table]:
    """Build the figure and the table that compare the clustering redshifts with the photometric n(z).

    Parameters
    ----------
    clustering
        The clustering estimate, with its photometric n(z).
    """
    column_count = min(len(clustering), CLUSTERING_PANELS_PER_ROW)
    row_count = -(-len(clustering) // column_count)
    figure = Figure((12.5, 3 * row_count), layout="constrained")
    for index in range(len(clustering)):
        plot_clustering_nz(figure.add_subplot(row_count, column_count, index + 1), clustering, index)
    figure.axes[0].set_ylabel("n(z)")
    figure.axes[0].legend(frameon=False, fontsize="small")
    caption = (
        f"From {clustering.reference_count:,} references inside the survey, with jackknife errors. "
        f"{' '.join([clustering.describe_agreement(), *clustering.problems])}"
    )
    summary = clustering.to_pandas()
    rows = [
        [str(index), *map(format_number, values[:-1]), format_number(values[-1], ".1f")]
        for index, values in enumerate(summary.to_numpy())
    ]
    header = ["Bin", "Clustering mean", "Error", "Photometric mean", "Error", "Difference / error"]
    return FigureSection.from_figure("Clustering redshifts", caption, figure), Table(header, rows)
