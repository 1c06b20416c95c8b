"""Score PDF files and selections, and print Markdown tables.

If an independent scorer exists at `$AFTERBURNER_DATA/../tools/score.py`, every score of a PDF file is
checked against it.
"""

import runpy

import numpy as np
import qp
from catalogues import get_data_directory

from rail.afterburner.utils.arrays import iterate_slices
from rail.afterburner.utils.metrics import (
    compute_pit_ks_distance,
    compute_point_metrics,
    compute_scaled_error,
    select_top_fraction,
)

REDSHIFT_STEP = 0.001  # One tenth of the estimators' grid spacing.
TOLERANCES = {"cde_loss": 0.02, "pit_ks": 0.002, "nmad": 1e-4, "outliers": 1e-4}


def compute_pdf_scores(path, truth):
    """Return the CDE loss, PIT KS distance and point metrics of the modes, for a qp file of any parameterisation."""
    ensemble = qp.read(str(path))
    grid = REDSHIFT_STEP * np.arange(max(3, truth.max()) / REDSHIFT_STEP + 2)
    truth_indices = np.rint(truth.clip(0) / REDSHIFT_STEP).astype(int)
    loss, pit, modes = np.zeros((3, len(truth)))
    for rows in iterate_slices(len(truth), 2000):
        density = np.nan_to_num(ensemble[rows].pdf(grid)).clip(0).reshape(-1, len(grid))
        masses = density / density.sum(axis=1, keepdims=True).clip(1e-30)  # Each point stands for one whole step.
        at_truth = np.arange(len(density)), truth_indices[rows]
        loss[rows] = ((masses**2).sum(axis=1) - 2 * masses[at_truth]) / REDSHIFT_STEP
        pit[rows], modes[rows] = masses.cumsum(axis=1)[at_truth] - masses[at_truth] / 2, grid[density.argmax(axis=1)]
    scores = {"cde_loss": loss.mean(), "pit_ks": compute_pit_ks_distance(pit)} | compute_point_scores(modes, truth)
    cross_check_scores(scores, path, truth)
    return scores


def cross_check_scores(scores, path, truth):
    """Assert that `scores` match the independent scorer's within `TOLERANCES`, if that scorer exists."""
    script = get_data_directory().parent / "tools" / "score.py"
    if script.exists():
        expected = runpy.run_path(str(script))["pdf_scores"](path, truth)
        for name, tolerance in TOLERANCES.items():
            np.testing.assert_allclose(scores[name], expected[name], atol=tolerance, err_msg=f"{name} of {path}")


def compute_point_scores(zphot, truth):
    """Return the point metrics of `zphot`, and the fraction with a scaled error below 0.003."""
    return compute_point_metrics(zphot, truth) | {
        "within_0.003": np.mean(np.abs(compute_scaled_error(zphot, truth)) < 0.003)
    }


def compute_selection_scores(zphot, truth, ranking, fraction):
    """Return the point scores of the top `fraction` by `ranking`."""
    indices = select_top_fraction(ranking, fraction)
    return compute_point_scores(zphot[indices], truth[indices])


def read_ancillary_column(path, name):
    """Read the ancillary column `name` of the qp file `path`."""
    return qp.read(str(path)).ancil[name].ravel()


def compute_calibration_error(confidence, is_correct):
    """Return the expected calibration error in ten confidence bins of equal width."""
    bin_indices = np.minimum((confidence * 10).astype(int), 9)
    return np.abs(np.bincount(bin_indices, confidence - is_correct)).sum() / len(bin_indices)


def print_table(title, rows):
    """Print `rows`, which are dicts with the same keys, as a Markdown table."""
    if rows:
        lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
        print(f"\n## {title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)
