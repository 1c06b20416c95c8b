"""Comparison of several photo-z estimators on one catalogue."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas

from rail.afterburner.errors import InputError
from rail.afterburner.io.inputs import check_ids_match
from rail.afterburner.utils.arrays import Columns
from rail.afterburner.utils.metrics import compute_pit_ks_distance, compute_point_metrics, select_top_fraction
from rail.afterburner.workflow.result import Prediction

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class EstimatorComparison:
    """The metrics of several estimators on the same galaxies.

    Attributes
    ----------
    table
        One row per estimator: the `cde_loss` and `pit_ks` of its PDFs, the `nmad`, `sigma`, `outliers` and `bias` of
        its `z_best`, and `kept_nmad` and `kept_outliers` for its highest-confidence galaxies.
    columns_by_estimator
        For each estimator, the per-galaxy columns `redshift`, `zphot`, `confidence` and `pit`.
    """

    table: pandas.DataFrame
    columns_by_estimator: dict[str, Columns]

    def __repr__(self) -> str:
        return self.table.to_string(float_format="{:.4f}".format)

    def _repr_html_(self) -> str:
        return self.table.to_html(float_format="{:.4f}".format)

    def plot(self) -> "Figure":
        """Plot the outlier rate and the NMAD against the retained fraction, and the PIT distribution."""
        from rail.afterburner.report.notebook_figures import draw_comparison  # matplotlib is slow to import.

        return draw_comparison(self.columns_by_estimator)


def compare(estimates: Mapping[str, Any], truth: Any = None, keep: float = 0.75, **options: Any) -> EstimatorComparison:
    """Evaluate several estimators on the galaxies that have a true redshift and an estimate from each.

    Parameters
    ----------
    estimates
        For each estimator name, a `Prediction` with PDFs, a qp ensemble or its file. All are for the same catalogue.
    truth
        The true redshifts in row order, or a table or file that contains them. Default: those of the first estimate.
    keep
        The fraction of galaxies, in descending order of confidence, used for `kept_nmad` and `kept_outliers`. PDFs
        without confidence scores are ranked by their probability of |e| < 0.1.
    **options
        Options for reading the table `truth`, such as `redshift_col`.
    """
    if not estimates or not 0 < keep <= 1:
        raise InputError(f"Give at least one estimate, and a fraction keep above 0 and at most 1 (keep={keep}).")
    results = {
        name: estimate if isinstance(estimate, Prediction) else Prediction.from_qp(estimate)
        for name, estimate in estimates.items()
    }
    first_name, first_result = next(iter(results.items()))
    for name, result in results.items():
        if len(result) != len(first_result):
            raise InputError(f"{name} has {len(result):,} galaxies, but {first_name} has {len(first_result):,}.")
        if "id" in result.columns and "id" in first_result.columns:
            check_ids_match(result["id"], first_result["id"], 0, f"{name} and {first_name}")
    truth = first_result.true_redshifts() if truth is None else truth
    redshifts = [result.true_redshifts(truth, **options) for result in results.values()]
    row_indices = np.flatnonzero(
        np.isfinite([redshifts[0], *(result["z_best"] for result in results.values())]).all(axis=0)
    )
    if not len(row_indices):
        raise InputError("No galaxy has a true redshift and a finite z_best from every estimator.")

    redshift, columns_by_estimator, metrics_by_estimator = redshifts[0][row_indices], {}, {}
    for name, result in results.items():
        zphot, confidence = result["z_best"][row_indices], result["confidence"][row_indices]
        diagnostics, top_rows = (
            result.get_pdfs(row_indices).compute_diagnostics(redshift),
            select_top_fraction(confidence, keep),
        )
        columns_by_estimator[name] = {
            "redshift": redshift,
            "zphot": zphot,
            "confidence": confidence,
            "pit": diagnostics["pit"],
        }
        top_metrics = compute_point_metrics(zphot[top_rows], redshift[top_rows])
        metrics_by_estimator[name] = {
            "cde_loss": diagnostics["cde_loss"].mean(),
            "pit_ks": compute_pit_ks_distance(diagnostics["pit"]),
        }
        metrics_by_estimator[name] |= compute_point_metrics(zphot, redshift) | {
            "kept_nmad": top_metrics["nmad"],
            "kept_outliers": top_metrics["outliers"],
        }
    return EstimatorComparison(pandas.DataFrame.from_dict(metrics_by_estimator, orient="index"), columns_by_estimator)
