"""Detection of stated errors that are far larger than a catalogue's colour scatter allows."""

import numpy as np

from rail.afterburner.adaptation.offset_fit import MIN_OFFSET_FIT_ROWS
from rail.afterburner.adaptation.thresholds import MAX_ERROR_OVERSTATEMENT
from rail.afterburner.photometry.galaxies import Galaxies

MAX_SCATTER_TEST_ROWS = 3000
NORMAL_MEDIAN_ABSOLUTE_DEVIATION = 0.6745


def find_overstated_errors(training: Galaxies, survey: Galaxies) -> str | None:
    """Return the failure reason if the survey's errors exceed its scatter by over `MAX_ERROR_OVERSTATEMENT`, or None.

    Parameters
    ----------
    training, survey
        The catalogues, in random row order. Errors that the training set overstates equally are accepted.
    """
    ratio = _compute_error_to_scatter_ratio(survey)
    if ratio <= MAX_ERROR_OVERSTATEMENT or ratio <= MAX_ERROR_OVERSTATEMENT * _compute_error_to_scatter_ratio(training):
        return None
    return (
        f"its stated errors are {ratio:.0f} times the scatter of its colours (limit {MAX_ERROR_OVERSTATEMENT:g}), so "
        "they are too large. Check err_bands, and that the errors have the unit of the bands"
    )


def _compute_error_to_scatter_ratio(galaxies: Galaxies) -> float:
    """Compute the median over the colours of the stated error over the scatter, or 0 without enough valid errors.

    The scatter includes the spread of the population, so correct errors give a ratio below 1.
    """
    sample, ratios = galaxies[:MAX_SCATTER_TEST_ROWS], []
    for band in range(1, sample.flux.shape[1]):
        errors = np.hypot(sample.errors[:, band - 1], sample.errors[:, band])
        rows = np.flatnonzero((sample.flux[:, band - 1 : band + 1] > 0).all(axis=1) & (errors > 0) & (errors < np.inf))
        if len(rows) >= MIN_OFFSET_FIT_ROWS:
            # Noise dominates the scatter of the noisiest rows.
            rows = rows[np.argsort(-errors[rows], kind="stable")[: max(len(rows) // 4, MIN_OFFSET_FIT_ROWS)]]
            colours = sample.magnitudes[rows, band - 1] - sample.magnitudes[rows, band]
            pulls = np.abs(colours - np.median(colours)) / errors[rows]
            ratios += [NORMAL_MEDIAN_ABSOLUTE_DEVIATION / np.median(pulls)] if np.median(pulls) else []
    return float(np.median(ratios)) if ratios else 0.0
