"""Evaluation curves of a selection: accuracy against retained fraction, completeness and calibration."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN, get_sample_weights
from rail.afterburner.utils.arrays import Array, Columns, take_rows
from rail.afterburner.utils.metrics import (
    compute_effective_sample_size,
    compute_error_metrics,
    compute_pit_ks_distance,
    compute_scaled_error,
    count_leading_rows,
    select_top_fraction,
)
from rail.afterburner.utils.options import MethodOptions, option
from rail.afterburner.utils.threads import map_in_threads

RANKING_SIGNS = {"confidence": 1, "zsigma": -1, "zconf": 1}  # 1 if higher values are more reliable, else -1.
CURVE_COLUMNS = (
    "redshift",
    "zphot",
    "right",
    "selected",
    "pit",
    "cde_loss",
    "magnitude",
    *RANKING_SIGNS,
    SAMPLE_WEIGHT_COLUMN,
)
COMPLETENESS_COLUMNS = ("redshift", "zphot", "magnitude")
ACCURACY_METRICS = ("outliers", "nmad", "sigma", "bias")
RETAINED_FRACTIONS = np.arange(1, 21) / 20
MAX_BOOTSTRAP_ROWS = 20_000
CURVE_BIN_COUNT = 20
RELIABILITY_BIN_EDGES = np.linspace(0, 1, 11)


@dataclass(frozen=True, kw_only=True)
class CurveOptions(MethodOptions):
    """The options of the evaluation curves."""

    n_bootstrap: int = option(50, "Number of bootstrap resamples for the error bars.", within=(2, 10_000))
    boundary: float | None = option(
        None,
        "The threshold on |e| that defines the confidence. Unset: the value stored with the scores, or 0.1.",
        within=(1e-4, 1),
    )


@dataclass(frozen=True)
class Curve:
    """Values with their standard errors."""

    x: Array
    value: Array
    error: Array


class Curves(dict[tuple[str, str], Curve]):
    """Curves keyed by (name, ranking). The ranking is an empty string for a curve that does not depend on one."""

    def to_table(self) -> Columns:
        """Return one long-format table with the columns `curve`, `ranking`, `x`, `value` and `error`."""
        lengths = [len(curve.x) for curve in self.values()]
        names, rankings = (np.repeat(np.array(labels, "S"), lengths) for labels in zip(*self, strict=True))
        numeric_columns = {
            name: np.concatenate([vars(curve)[name] for curve in self.values()]) for name in ("x", "value", "error")
        }
        return {"curve": names, "ranking": rankings} | numeric_columns

    @classmethod
    def from_table(cls, table: Columns) -> Self:
        """Read the curves from the output of `SelectionEvaluator`.

        Parameters
        ----------
        table
            A table in the format of `to_table`.
        """
        names, rankings = (np.asarray(table[name]).astype(str) for name in ("curve", "ranking"))
        curves = cls()
        for name, ranking in dict.fromkeys(zip(names.tolist(), rankings.tolist(), strict=True)):
            rows = (names == name) & (rankings == ranking)
            curves[name, ranking] = Curve(*(np.asarray(table[column])[rows] for column in ("x", "value", "error")))
        return curves


def compute_ranking_scores(galaxies: Columns, ranking: str) -> Array:
    """Return the ranking column, signed so that the most reliable galaxies have the highest scores.

    Parameters
    ----------
    galaxies
        A table that contains the column `ranking`.
    ranking
        A key of `RANKING_SIGNS`.
    """
    return RANKING_SIGNS[ranking] * galaxies[ranking]


def get_optional_weights(galaxies: Columns) -> Array | None:
    """Return the sample weights, or None for a table without them, whose metrics are faster to compute.

    Parameters
    ----------
    galaxies
        A table with an optional `sample_weight` column.
    """
    return get_sample_weights(galaxies) if SAMPLE_WEIGHT_COLUMN in galaxies else None


def compute_selection_curves(galaxies: Columns, options: CurveOptions) -> Curves:
    """Compute all evaluation curves of a sample with known redshifts.

    Parameters
    ----------
    galaxies
        A table with the `CURVE_COLUMNS`, of which `magnitude` and `sample_weight` are optional. Weights must be
        positive.
    options
        The bootstrap resample count and seed.
    """
    return Curves(
        compute_accuracy_curves(galaxies, options)
        | compute_completeness_curves(galaxies)
        | compute_calibration_curves(galaxies)
    )


def compute_accuracy_curves(galaxies: Columns, options: CurveOptions) -> Curves:
    """Compute each of the `ACCURACY_METRICS` against the retained fraction, for each ranking.

    Parameters
    ----------
    galaxies
        The columns `redshift` and `zphot`, the rankings, and optional `sample_weight`.
    options
        The bootstrap resample count and seed.
    """
    curves, weights = Curves(), get_optional_weights(galaxies)
    for ranking in RANKING_SIGNS:
        values, errors = compute_accuracy_by_fraction(
            galaxies["zphot"], galaxies["redshift"], compute_ranking_scores(galaxies, ranking), options, weights
        )
        for metric_index, name in enumerate(ACCURACY_METRICS):
            curves[name, ranking] = Curve(RETAINED_FRACTIONS, values[:, metric_index], errors[:, metric_index])
    return curves


def compute_completeness_curves(galaxies: Columns, names: Sequence[str] = COMPLETENESS_COLUMNS) -> Curves:
    """Compute the selected fraction against each of the columns `names`.

    Parameters
    ----------
    galaxies
        A table with `selected` and optional `sample_weight`.
    names
        The binning variables. Those that `galaxies` lacks are skipped.
    """
    selected, weights = galaxies["selected"], get_sample_weights(galaxies)
    return Curves(
        ((f"kept_by_{name}", ""), compute_binned_fraction(galaxies[name], selected, weights))
        for name in names
        if name in galaxies
    )


def compute_calibration_curves(galaxies: Columns) -> Curves:
    """Compute the reliability diagram, the PIT histogram, the PIT's KS distance and the CDE loss.

    Parameters
    ----------
    galaxies
        The columns `confidence`, `right`, `pit`, `cde_loss` and optional `sample_weight`, with at least one row.
    """
    curves, weights, confidence = Curves(), get_sample_weights(galaxies), galaxies["confidence"]
    weights = weights / weights.mean()
    reliability = compute_binned_fraction(confidence, galaxies["right"], weights, RELIABILITY_BIN_EDGES)
    is_finite = np.isfinite(confidence)
    counts, variances = _sum_by_bin(
        confidence[is_finite], RELIABILITY_BIN_EDGES, weights[is_finite], weights[is_finite] ** 2
    )
    curves["reliability", ""] = reliability
    curves["count_by_confidence", ""] = Curve(reliability.x, counts, np.sqrt(variances))

    edges = np.linspace(0, 1, CURVE_BIN_COUNT + 1)
    counts, variances = (np.histogram(galaxies["pit"], edges, weights=weights**power)[0] for power in (1, 2))
    scale = CURVE_BIN_COUNT / (counts.sum() or 1)
    curves["pit", ""] = Curve((edges[1:] + edges[:-1]) / 2, counts * scale, np.sqrt(variances) * scale)

    mean_loss = np.average(galaxies["cde_loss"], weights=weights)
    loss_variance = np.average((galaxies["cde_loss"] - mean_loss) ** 2, weights=weights)
    scalars = {
        "cde_loss": (mean_loss, np.sqrt(loss_variance / compute_effective_sample_size(weights))),
        "pit_ks": (compute_pit_ks_distance(galaxies["pit"], weights), np.nan),
    }
    curves |= {(name, ""): Curve(*np.array([[1.0], [value], [error]])) for name, (value, error) in scalars.items()}
    return curves


def compute_accuracy_by_fraction(
    zphot: Array, redshift: Array, ranking_scores: Array, options: CurveOptions, weights: Array | None = None
) -> tuple[Array, Array]:
    """Compute the `ACCURACY_METRICS` of the top-ranked galaxies at each of the `RETAINED_FRACTIONS`.

    Parameters
    ----------
    zphot, redshift
        The estimated and true redshifts, shape (rows,).
    ranking_scores
        Shape (rows,). Galaxies with higher scores are retained first.
    options
        The bootstrap resample count and seed.
    weights
        The weight of each galaxy, shape (rows,). If given, the retained fractions are of the total weight.

    Returns
    -------
    values, errors
        The metrics and their bootstrap standard errors, each of shape (fractions, metrics).
    """
    order, errors = select_top_fraction(ranking_scores, 1.0), compute_scaled_error(zphot, redshift)

    def compute_metrics(rows: Array) -> Array:
        metrics_by_fraction = _iterate_leading_metrics(errors[rows], None if weights is None else weights[rows])
        return np.array([[metrics[name] for name in ACCURACY_METRICS] for metrics in metrics_by_fraction])

    # An m-out-of-n bootstrap bounds the cost for large samples. The standard deviation is rescaled by √(m / n).
    resample_size = min(len(order), MAX_BOOTSTRAP_ROWS)
    resamples = (
        order[np.sort(options.create_rng(k).integers(len(order), size=resample_size))]
        for k in range(options.n_bootstrap)
    )
    return compute_metrics(order), np.std(list(map_in_threads(compute_metrics, resamples)), axis=0, ddof=1) * np.sqrt(
        resample_size / len(order)
    )


def _iterate_leading_metrics(errors: Array, weights: Array | None) -> Iterator[dict[str, float]]:
    """Yield the metrics of the leading rows that hold each of the `RETAINED_FRACTIONS`."""
    if weights is None:
        for fraction in RETAINED_FRACTIONS:
            yield compute_error_metrics(errors[: round(fraction * len(errors))])
        return
    error_order = np.argsort(errors)  # Sorting once makes each weighted median linear in time.
    for row_count in count_leading_rows(weights, RETAINED_FRACTIONS):
        rows = np.compress(error_order < row_count, error_order)
        yield compute_error_metrics(errors[rows], weights[rows])


def compute_binned_fraction(x: Array, outcomes: Array, weights: Array, edges: Array | None = None) -> Curve:
    """Compute the weighted fraction of true outcomes in bins of `x`.

    Parameters
    ----------
    x
        The binning variable, shape (rows,). Rows with non-finite values are ignored.
    outcomes, weights
        A boolean and a non-negative weight for each row.
    edges
        The bin edges. None gives `CURVE_BIN_COUNT` equal bins between the 0.2% and 99.8% quantiles. Values outside the
        edges are counted in the outer bins.

    Returns
    -------
    curve
        For each non-empty bin, the mean `x`, the fraction, and its binomial standard error for the bin's effective
        sample size.
    """
    rows = np.isfinite(x) & (weights > 0)
    x, outcomes, weights = x[rows], outcomes[rows], weights[rows]
    if edges is None:
        low, high = np.quantile(x, (0.002, 0.998), weights=weights, method="inverted_cdf") if len(x) else (0, 1)
        edges = np.histogram_bin_edges(x, CURVE_BIN_COUNT, (low, high))
    weight_sums, square_sums, x_sums, success_sums = _sum_by_bin(
        x, edges, weights, weights**2, weights * x, weights * outcomes
    )
    fractions, effective_counts = success_sums / weight_sums, weight_sums**2 / square_sums
    smoothed = (fractions * effective_counts + 0.5) / (effective_counts + 1)
    return Curve(x_sums / weight_sums, fractions, np.sqrt(smoothed * (1 - smoothed) / effective_counts))


def _sum_by_bin(x: Array, edges: Array, *columns: Array) -> list[Array]:
    """Return the sums of each of `columns` in the non-empty bins of `x`. The outer bins are unbounded."""
    bin_indices = np.searchsorted(edges[1:-1], x, side="right")
    nonempty_bins = np.flatnonzero(np.bincount(bin_indices))
    return [np.bincount(bin_indices, column)[nonempty_bins] for column in columns]


def select_rows_with_redshifts(galaxies: Columns) -> Columns:
    """Return the rows that have a true redshift, a photometric redshift and a positive weight.

    Parameters
    ----------
    galaxies
        Columns that include `redshift` and `zphot`, with NaN for missing values, and optional `sample_weight`.
    """
    has_redshifts = np.isfinite(galaxies["redshift"]) & np.isfinite(galaxies["zphot"])
    return take_rows(galaxies, has_redshifts & (get_sample_weights(galaxies) > 0))
