"""The plots of the report, also for use in notebooks. Each function draws on the given Axes."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm
from matplotlib.ticker import PercentFormatter

from rail.afterburner.evaluation.curves import RANKING_SIGNS, Curve, Curves
from rail.afterburner.evaluation.post_stratification import resample_systematically
from rail.afterburner.networks.layers import TrainedNetwork
from rail.afterburner.utils.arrays import Array, Columns
from rail.afterburner.utils.metrics import (
    OUTLIER_THRESHOLD,
    RocCurve,
    compute_effective_sample_size,
    compute_point_metrics,
)

BLUE, ORANGE, GREEN, GREY = "#0072b2", "#d55e00", "#009e73", "#777777"
RANKING_COLOURS = dict(zip(RANKING_SIGNS, (BLUE, ORANGE, GREEN), strict=True))
MIN_LABEL_SEPARATION = 0.05  # As a fraction of the x range. Closer labels would overlap.
AXIS_LABELS = {
    "outliers": "Outliers, |e| > 0.15",
    "nmad": "NMAD of e",
    "sigma": "σ of e",
    "bias": "Median of e",
    "redshift": "True redshift",
    "zphot": "Photometric redshift",
    "magnitude": "Magnitude",
}


def escape_mathtext(text: str) -> str:
    """Escape dollar signs, so that matplotlib does not parse `text` as mathtext.

    Parameters
    ----------
    text
        User-supplied text, such as a column name.
    """
    return text.replace("$", r"\$")


def plot_redshifts(
    ax: Axes, redshift: Array, zphot: Array, title: str = "", zmax: float | None = None, weights: Array | None = None
) -> None:
    """Plot z_phot against z_true, with the outlier boundary and the sample's outlier rate and NMAD.

    Parameters
    ----------
    ax
        The Axes to draw on.
    redshift, zphot
        The true and the photometric redshifts, shape (galaxies,).
    title
        The line of the title above the metrics.
    zmax
        The upper limit of both axes. By default, the largest redshift, and at least 0.1.
    weights
        The weight of each galaxy, shape (galaxies,). If given, an equal-weight resample of the effective size is drawn.
    """
    metrics = compute_point_metrics(zphot, redshift, weights)
    if weights is not None:
        rows = resample_systematically(weights, round(compute_effective_sample_size(weights)))
        redshift, zphot = redshift[rows], zphot[rows]
    zmax = zmax or float(max(redshift.max(initial=0.1), zphot.max(initial=0.1)))
    if len(redshift):
        extent = [(0, zmax)] * 2
        ax.hist2d(redshift, zphot, bins=90, range=extent, cmap="viridis", norm=LogNorm(1, max(len(zphot) / 100, 2)))
    limits = np.array([0, zmax])
    for sign in (-1, 1):
        ax.plot(limits, limits + sign * OUTLIER_THRESHOLD * (1 + limits), color=GREY, linestyle="--", linewidth=0.8)
    metrics_text = f"outliers {metrics['outliers']:.2%}, NMAD {metrics['nmad']:.4f}" if len(zphot) else "no galaxies"
    ax.set(xlim=limits, ylim=limits, xlabel=AXIS_LABELS["redshift"], ylabel=AXIS_LABELS["zphot"])
    ax.set_title(f"{escape_mathtext(title)}\n{metrics_text}".strip(), fontsize="medium")


def _plot_curve_with_errors(ax: Axes, curve: Curve, colour: str, label: str | None = None) -> None:
    ax.plot(curve.x, curve.value, color=colour, label=label)
    ax.fill_between(curve.x, curve.value - curve.error, curve.value + curve.error, color=colour, alpha=0.2, linewidth=0)


def plot_accuracy(ax: Axes, curves: Curves, quantity: str = "outliers", with_legend: bool = True) -> None:
    """Plot a point metric against the retained fraction, for each ranking.

    Parameters
    ----------
    ax
        The Axes to draw on.
    curves
        The curves of a SelectionEvaluator.
    quantity
        The metric: "outliers", "nmad", "sigma" or "bias".
    with_legend
        Whether to draw the legend of the rankings.
    """
    for ranking, colour in RANKING_COLOURS.items():
        _plot_curve_with_errors(ax, curves[quantity, ranking], colour, ranking)
    ax.set(xlabel="Fraction kept", ylabel=AXIS_LABELS[quantity], xlim=(0, 1))
    if quantity == "outliers":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    if quantity != "bias":
        ax.set_ylim(bottom=0)
    if with_legend:
        ax.legend(title="Cut on", frameon=False)


def plot_completeness(ax: Axes, curves: Curves, against: str = "redshift") -> None:
    """Plot the selected fraction against redshift or magnitude.

    Parameters
    ----------
    ax
        The Axes to draw on.
    curves
        The curves of a SelectionEvaluator.
    against
        The variable on the x axis: "redshift", "zphot" or "magnitude".
    """
    _plot_curve_with_errors(ax, curves[f"kept_by_{against}", ""], BLUE)
    ax.set(xlabel=AXIS_LABELS[against], ylabel="Fraction selected", ylim=(0, 1.02))


def plot_reliability(ax: Axes, curves: Curves) -> None:
    """Plot the reliability diagram: the inlier fraction against the confidence.

    A point's area shows its number of galaxies.

    Parameters
    ----------
    ax
        The Axes to draw on.
    curves
        The curves of a SelectionEvaluator.
    """
    curve = curves["reliability", ""]
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=0.8)
    count_curve = curves.get(("count_by_confidence", ""))  # Outputs in format version 1 have no counts.
    areas = 16 if count_curve is None else 3 + 500 * count_curve.value / count_curve.value.sum()
    ax.errorbar(curve.x, curve.value, curve.error, fmt="none", ecolor=GREY, elinewidth=0.6)
    ax.scatter(curve.x, curve.value, areas, color=BLUE, alpha=0.75, linewidths=0, zorder=3, clip_on=False)
    ax.set(xlabel="Confidence", ylabel="Fraction that is right", xlim=(-0.02, 1.05), ylim=(-0.02, 1.1))


def plot_pit(ax: Axes, curves: Curves) -> None:
    """Plot the PIT histogram, which is flat for calibrated PDFs.

    Parameters
    ----------
    ax
        The Axes to draw on.
    curves
        The curves of a SelectionEvaluator.
    """
    curve = curves["pit", ""]
    ax.bar(curve.x, curve.value, 1 / len(curve.x), yerr=curve.error, color=BLUE, alpha=0.6, ecolor=GREY)
    ax.axhline(1, color=GREY, linestyle="--", linewidth=0.8)
    ks_distance, cde_loss = (curves[name, ""].value[0] for name in ("pit_ks", "cde_loss"))
    ax.set(xlabel="PIT", ylabel="Density", xlim=(0, 1))
    ax.set_title(f"KS distance {ks_distance:.3f}, CDE loss {cde_loss:.2f}", fontsize="medium")


def plot_coverage(
    ax: Axes, training: Columns, survey: Columns, labels: Sequence[str] = ("Magnitude", "Colour")
) -> None:
    """Plot the survey's colour-magnitude density, and contours that enclose 50%, 90% and 99% of the training set.

    Parameters
    ----------
    ax
        The Axes to draw on.
    training, survey
        The `magnitude` and `colour` columns of each sample.
    labels
        The labels of the magnitude and colour axes.
    """
    from scipy.ndimage import gaussian_filter

    pooled_columns = [np.concatenate([training[name], survey[name]]) for name in ("magnitude", "colour")]
    extent = [np.nanquantile(values, (0.001, 0.999)) + np.array([-0.3, 0.3]) for values in pooled_columns]
    counts, x, y = np.histogram2d(survey["magnitude"], survey["colour"], 50, extent)
    ax.pcolormesh(x, y, np.ma.masked_equal(counts.T, 0), cmap="Greys", norm=LogNorm(0.3, 3 * counts.max() + 1))
    density = gaussian_filter(np.histogram2d(training["magnitude"], training["colour"], [x, y])[0].T, 1.2)
    sorted_density = np.sort(density, axis=None)
    levels = np.unique(
        sorted_density[np.searchsorted(np.cumsum(sorted_density), np.array([0.01, 0.1, 0.5]) * sorted_density.sum())]
    )
    ax.contour((x[1:] + x[:-1]) / 2, (y[1:] + y[:-1]) / 2, density, levels, colors=ORANGE, linewidths=1.2)
    ax.set(xlabel=escape_mathtext(labels[0]), ylabel=escape_mathtext(labels[1]))
    ax.set_title("Survey (grey) and training set (contours)", fontsize="medium")


def plot_nz(
    ax: Axes, grid: Array, stacked: Array, true_redshifts: Sequence[Array] = (), band: Array | None = None
) -> None:
    """Plot each bin's n(z), and the histograms of any true redshifts.

    Parameters
    ----------
    ax
        The Axes to draw on.
    grid
        The redshift grid, shape (points,).
    stacked
        Each bin's n(z) or summed PDFs, shape (bins, points). Each is normalised for the plot, and bins that are all
        zero or NaN are omitted.
    true_redshifts
        The true redshifts of each bin's galaxies.
    band
        The lower and upper limits of the uncertainty band, shape (2, bins, points), as from `NzEstimate.band`.
    """
    nonempty_bins = np.flatnonzero(np.nan_to_num(stacked).any(axis=1)).tolist()
    for index in nonempty_bins:
        colour = f"C{index % 10}"
        ax.plot(grid, stacked[index] / np.trapezoid(stacked[index], grid), color=colour, label=f"bin {index}")
        if band is not None:
            ax.fill_between(grid, *band[:, index], color=colour, alpha=0.3, linewidth=0)
    for index, redshifts in enumerate(true_redshifts):
        if len(redshifts):
            edges = np.linspace(grid[0], grid[-1], 101)
            ax.stairs(
                np.histogram(redshifts, edges)[0] / len(redshifts) / np.diff(edges),
                edges,
                color=f"C{index % 10}",
                alpha=0.5,
            )
    ax.set(xlabel="Redshift", ylabel="n(z)", xlim=(grid[0], grid[-1]), ylim=(0, None))
    ax.set_title("Estimated (curves) and true redshifts (steps)" if true_redshifts else "", fontsize="medium")
    if 0 < len(nonempty_bins) <= 12:
        ax.legend(frameon=False, fontsize="small")


def plot_contamination(
    ax: Axes, table: Columns, bin_counts: Sequence[int] = (3, 5, 10, 20, 40), limit: float | None = None
) -> None:
    """Plot the contamination of the bins against the retained fraction.

    Parameters
    ----------
    ax
        The Axes to draw on.
    table
        The output of a TomographyEvaluator.
    bin_counts
        The numbers of bins to draw a curve for. Those absent from `table` are skipped.
    limit
        The contamination at which to draw a dashed line, if any.
    """
    if limit is not None:
        ax.axhline(limit, color=GREY, linestyle="--", linewidth=0.8)
    for bin_count in np.intersect1d(bin_counts, table["n_bins"]):
        rows = table["n_bins"] == bin_count
        ax.plot(table["kept_fraction"][rows], table["contamination"][rows], marker=".", label=f"{bin_count} bins")
    ax.set(xlabel="Fraction kept", ylabel="Fraction in a wrong bin", ylim=(0, None))
    ax.legend(frameon=False, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))


def plot_signal_to_noise(ax: Axes, table: Columns) -> None:
    """Plot the clustering signal-to-noise ratio against the retained fraction, annotated with the numbers of bins.

    Parameters
    ----------
    ax
        The Axes to draw on.
    table
        The output of a TomographyEvaluator.
    """
    rows = np.isfinite(table["signal_to_noise"])
    retained_fractions, ratios = table["kept_fraction"][rows], table["signal_to_noise"][rows]
    ax.plot(retained_fractions, ratios, color=BLUE, marker="o", markersize=4)
    labelled_fractions: list[float] = []
    for row in np.argsort(-ratios):
        distances = np.abs(np.array(labelled_fractions) - retained_fractions[row])
        if (distances <= MIN_LABEL_SEPARATION * np.ptp(retained_fractions)).any():
            continue
        labelled_fractions.append(retained_fractions[row])
        ax.annotate(
            str(table["n_bins"][rows][row]),
            (retained_fractions[row], ratios[row]),
            xytext=(0, 6),
            textcoords="offset points",
            ha="center",
            fontsize="small",
        )
    ax.margins(y=0.15)
    ax.set(xlabel="Fraction kept", ylabel="Signal-to-noise")


def plot_importances(ax: Axes, importances: Mapping[str, float], count: int = 12) -> None:
    """Plot the largest permutation importances of a TPZ model.

    Parameters
    ----------
    ax
        The Axes to draw on.
    importances
        The fractional increase of the error when a feature is permuted, by feature name.
    count
        The maximum number of features to show.
    """
    names = sorted(importances, key=importances.__getitem__)[-count:]
    ax.barh([escape_mathtext(name) for name in names], [importances[name] for name in names], color=BLUE)
    ax.xaxis.set_major_formatter(PercentFormatter(1))
    ax.set(xlabel="Rise of the error when shuffled")
    ax.tick_params(axis="y", labelsize="small")


def plot_training(ax: Axes, networks: Sequence[TrainedNetwork], title: str = "") -> None:
    """Plot each network's training and held-out loss against the epoch.

    Parameters
    ----------
    ax
        The Axes to draw on.
    networks
        The trained networks.
    title
        The title of the plot.
    """
    for index, network in enumerate(networks):
        epochs = np.arange(1, len(network.loss_history) + 1)
        for losses, colour, label in zip(network.loss_history.T, (GREY, BLUE), ("training", "held out"), strict=True):
            ax.plot(epochs, losses, color=colour, linewidth=0.9, label=None if index else label)
    ax.set(xlabel="Epoch", ylabel="Loss")
    ax.set_title(escape_mathtext(title), fontsize="medium")
    ax.legend(frameon=False)


def plot_pdf(ax: Axes, grid: Array, density: Array, zphot: float, redshift: float = np.nan, title: str = "") -> None:
    """Plot one PDF with its point estimate and, if it is known, the true redshift.

    Parameters
    ----------
    ax
        The Axes to draw on.
    grid, density
        The redshift grid and the PDF on it, shape (points,).
    zphot
        The point estimate.
    redshift
        The true redshift, or NaN if it is unknown.
    title
        The title of the plot.
    """
    ax.fill_between(grid, density, color=BLUE, alpha=0.5, linewidth=0)
    ax.axvline(zphot, color=BLUE, linewidth=0.9, label="estimate")
    if np.isfinite(redshift):
        ax.axvline(redshift, color=ORANGE, linestyle="--", linewidth=1.1, label="true")
    visible_redshifts = np.append(grid[density >= 0.005 * density.max()], [zphot, redshift])
    limits = (
        max(np.nanmin(visible_redshifts) - 0.1 * np.ptp(grid), grid[0]),
        np.nanmax(visible_redshifts) + 0.1 * np.ptp(grid),
    )
    ax.set(xlabel="Redshift", ylabel="p(z)", xlim=limits, ylim=(0, None))
    ax.set_title(escape_mathtext(title), fontsize="medium")
    ax.legend(frameon=False, fontsize="small")


def plot_roc(ax: Axes, curves: Mapping[str, RocCurve]) -> None:
    """Plot ROC curves, with their AUC in the legend.

    Parameters
    ----------
    ax
        The Axes to draw on.
    curves
        The curves, by legend label.
    """
    for label, curve in curves.items():
        ax.plot(
            curve.false_positive_rates,
            curve.true_positive_rates,
            label=f"{escape_mathtext(label)}: AUC {curve.auc:.2f}",
        )
    ax.plot([0, 1], [0, 1], color=GREY, linestyle="--", linewidth=0.8)
    ax.set(xlabel="False positive rate", ylabel="True positive rate")
    ax.legend(frameon=False, fontsize="small", loc="lower right")
