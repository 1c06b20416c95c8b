"""Accuracy metrics of point estimates, PDFs and classifiers."""

from dataclasses import dataclass

import numpy as np

from rail.afterburner.utils.arrays import Array

OUTLIER_THRESHOLD = 0.15
NMAD_FACTOR = 1.4826  # The ratio of a Gaussian's σ to its median absolute deviation.


def compute_scaled_error(zphot: Array, ztrue: Array) -> Array:
    """Return the scaled error e = (z_phot − z_true) / (1 + z_true).

    Parameters
    ----------
    zphot, ztrue
        The estimated and true redshifts, with broadcastable shapes.
    """
    return (zphot - ztrue) / (1 + ztrue)


def is_outlier(error: Array) -> Array:
    """Return a mask of the galaxies with |e| > `OUTLIER_THRESHOLD`.

    Parameters
    ----------
    error
        The scaled errors e.
    """
    return np.abs(error) > OUTLIER_THRESHOLD


def is_physical_pair(target_redshift: Array, neighbour_redshift: Array, delta_z: float) -> Array:
    """Return NezNet's binary label: whether |z_target − z_neighbour| < `delta_z` (1 + z_neighbour).

    Parameters
    ----------
    target_redshift, neighbour_redshift
        The redshifts of the two galaxies of each pair, with broadcastable shapes.
    delta_z
        The threshold on the scaled redshift difference.
    """
    return np.abs(target_redshift - neighbour_redshift) < delta_z * (1 + neighbour_redshift)


def compute_effective_sample_size(weights: Array) -> float:
    """Return Kish's effective sample size (Σw)² / Σw², or 0 if no weight is positive.

    Parameters
    ----------
    weights
        Non-negative weights, shape (rows,).
    """
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0


def compute_weighted_median(values: Array, weights: Array) -> float:
    """Return the weighted median. For integer weights it equals the median of the repeated values.

    Parameters
    ----------
    values, weights
        Shape (rows,), with at least one positive weight. The time is linear if `values` has few monotonic runs.
    """
    order = np.argsort(values, kind="stable")
    cumulative_weights = np.cumsum(weights[order])
    lower_index = np.searchsorted(cumulative_weights, cumulative_weights[-1] / 2, side="left")
    upper_index = np.searchsorted(cumulative_weights, cumulative_weights[-1] / 2, side="right")
    return float(values[order[lower_index]] + values[order[upper_index]]) / 2


def compute_pit_ks_distance(pit: Array, weights: Array | None = None) -> float:
    """Return the Kolmogorov-Smirnov distance between the PIT distribution and the uniform distribution.

    Parameters
    ----------
    pit
        The probability integral transform of each galaxy, shape (rows,).
    weights
        The weight of each galaxy, shape (rows,). None gives equal weights.
    """
    order = np.argsort(pit)
    weights = np.ones(len(pit)) if weights is None else weights[order]
    return float(np.abs(pit[order] - (np.cumsum(weights) - weights / 2) / weights.sum()).max())


def compute_point_metrics(zphot: Array, ztrue: Array, weights: Array | None = None) -> dict[str, float]:
    """Return the metrics of `compute_error_metrics` for point estimates.

    Parameters
    ----------
    zphot, ztrue
        The estimated and true redshifts, shape (rows,).
    weights
        The weight of each galaxy, shape (rows,). None gives equal weights.
    """
    return compute_error_metrics(compute_scaled_error(zphot, ztrue), weights)


def compute_error_metrics(error: Array, weights: Array | None = None) -> dict[str, float]:
    """Compute summary statistics of the scaled errors.

    Parameters
    ----------
    error
        The scaled errors e, shape (rows,).
    weights
        The weight of each galaxy, shape (rows,). None gives equal weights.

    Returns
    -------
    metrics
        `nmad`, `sigma` (standard deviation), `outliers` (outlier fraction) and `bias` (median). All are NaN for a
        sample that is empty or has no positive weight.
    """
    if len(error) == 0 or (weights is not None and not weights.any()):
        return dict.fromkeys(("nmad", "sigma", "outliers", "bias"), np.nan)
    if weights is None:
        bias = np.median(error)
        median_deviation = np.median(np.abs(error - bias), overwrite_input=True)
        sigma, outlier_rate = error.std(), is_outlier(error).mean()
    else:
        bias = compute_weighted_median(error, weights)
        median_deviation = compute_weighted_median(np.abs(error - bias), weights)
        fractions = weights / weights.sum()
        sigma = np.sqrt((fractions * (error - (fractions * error).sum()) ** 2).sum())
        outlier_rate = fractions[is_outlier(error)].sum()
    return {
        "nmad": float(NMAD_FACTOR * median_deviation),
        "sigma": float(sigma),
        "outliers": float(outlier_rate),
        "bias": float(bias),
    }


def compute_loss_change_upper_bound(
    baseline_losses: Array, candidate_losses: Array, weights: Array | None = None
) -> float:
    """Return the mean paired loss difference (candidate minus baseline) plus its standard error.

    This is the one-standard-error rule: the result is negative only if the improvement exceeds one standard error.

    Parameters
    ----------
    baseline_losses, candidate_losses
        The loss of each galaxy under the two models, shape (rows,).
    weights
        The weights of the mean, shape (rows,). The standard error is unweighted.
    """
    differences = candidate_losses - baseline_losses
    return float(np.average(differences, weights=weights) + differences.std() / np.sqrt(len(differences)))


def select_top_fraction(scores: Array, fraction: float, weights: Array | None = None) -> Array:
    """Return the indices of the rows with the highest scores, in descending order of score. Ties keep their row order.

    Parameters
    ----------
    scores
        The ranking score of each row, shape (rows,).
    fraction
        The fraction of the rows to select, from 0 to 1.
    weights
        The weight of each row, shape (rows,). If given, `fraction` is of the total weight.
    """
    order = np.argsort(-scores, kind="stable")
    return order[: round(fraction * len(scores)) if weights is None else count_leading_rows(weights[order], fraction)]


def count_leading_rows(weights: Array, fractions: Array | float) -> Array:
    """Return the number of leading rows that hold each of `fractions` of the total weight, to the nearest row.

    Parameters
    ----------
    weights
        Non-negative weights, shape (rows,).
    fractions
        Values from 0 to 1. The result has their shape.
    """
    return np.asarray(np.searchsorted(np.cumsum(weights) - weights / 2, fractions * weights.sum()))


@dataclass(frozen=True)
class RocCurve:
    """A ROC curve: the true and false positive rates of selecting scores ≥ each threshold, in descending order."""

    thresholds: Array
    true_positive_rates: Array
    false_positive_rates: Array

    @property
    def auc(self) -> float:
        """The area under the curve."""
        return float(np.trapezoid(np.append(0, self.true_positive_rates), np.append(0, self.false_positive_rates)))

    @property
    def optimal_threshold(self) -> float:
        """The threshold with the largest √(TPR (1 − FPR))."""
        return float(self.thresholds[np.argmax(self.true_positive_rates * (1 - self.false_positive_rates))])


def compute_roc_curve(confidence: Array, is_positive: Array) -> RocCurve:
    """Compute the ROC curve of a binary classifier. An empty class has a rate of 0.

    Parameters
    ----------
    confidence
        The classifier's scores, shape (rows,).
    is_positive
        The true boolean labels, shape (rows,).
    """
    thresholds, inverse = np.unique(-confidence, return_inverse=True)
    true_positives, false_positives = (np.cumsum(np.bincount(inverse, mask)) for mask in (is_positive, ~is_positive))
    return RocCurve(
        -thresholds, true_positives / max(true_positives[-1], 1), false_positives / max(false_positives[-1], 1)
    )


def format_metrics(metrics: dict[str, float]) -> str:
    """Format metrics as one line of text.

    Parameters
    ----------
    metrics
        The value of each metric, by name.
    """
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
