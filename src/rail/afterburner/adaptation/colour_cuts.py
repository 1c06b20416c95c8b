"""Detecting the colour cuts of a catalogue's selection from sharp edges in its distribution.

A cut truncates each mixture component that it crosses, which mimics an offset. The same cuts are therefore applied to
the other catalogue before the two are compared.
"""

from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple

import numpy as np

from rail.afterburner.adaptation.offset_fit import SELECTION_EDGE_QUANTILE, WELL_CONSTRAINED_ROW_COUNT, CommonSelection
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array

MIN_CUT_EXCLUDED_FRACTION = 0.1  # An edge that excludes less of the other catalogue is only a lighter tail.
# Limit on (10th percentile - edge) / (median - 10th percentile). The ratio is 0.2 to 0.3 at a cut, and 1 for a
# Gaussian, where a cut would conceal the excess noise or the offsets of the other catalogue.
MAX_CUT_TAIL_RATIO = 0.6
MAX_COLOUR_CUTS = 4  # Sufficient for a box in two colours.
# True cuts retain nearly all of the catalogue that they selected. Edges that halve both catalogues indicate an offset.
MIN_CUT_RETAINED_FRACTION = 0.7
MIN_ROWS_AFTER_CUTS = 50  # A sample of this size gets a mixture of one component.
MAX_CUT_SEARCH_ROWS = 2000  # Leaves ten rows beyond `SELECTION_EDGE_QUANTILE`.
CUT_SEARCH_STEP_ANGLES = np.geomspace(0.5, 0.02, 16)  # The RMS perturbation of the direction at each step, in radians.
CUT_SEARCH_TRIALS_PER_STEP = 32  # The search then takes about 10 ms.


class LinearColourCut(NamedTuple):
    """A half-space in magnitude-colour space: a point passes if `point @ direction >= threshold`.

    Attributes
    ----------
    excluded_fraction
        The fraction of the comparison catalogue that fails the cut, among the rows that pass its earlier cuts.
    """

    direction: Array
    threshold: float
    excluded_fraction: float

    def compute_mask(self, points: Array) -> Array:
        """Return whether each point passes the cut.

        Parameters
        ----------
        points
            Magnitude-colour points, shape (rows, dimensions).
        """
        return np.asarray(points @ self.direction >= self.threshold)


@dataclass(frozen=True)
class ColourCutSelection(CommonSelection):
    """A common selection that also requires each galaxy to pass all `cuts`."""

    cuts: tuple[LinearColourCut, ...]

    def select_indices(self, galaxies: Galaxies) -> Array:
        """Return the indices of the rows that pass the flux limits, the magnitude range and all `cuts`.

        Parameters
        ----------
        galaxies
            A catalogue with `total_band_count` bands.
        """
        indices = super().select_indices(galaxies)
        points = self.compute_points(galaxies[indices])
        return np.asarray(indices[np.all([cut.compute_mask(points) for cut in self.cuts], axis=0)])

    @property
    def excluded_fraction(self) -> float:
        """The fraction of galaxies that the cuts exclude."""
        return float(1 - np.prod([1 - cut.excluded_fraction for cut in self.cuts]))


def add_colour_cuts(selection: CommonSelection, training: Galaxies, survey: Galaxies) -> CommonSelection | None:
    """Detect the colour cuts of either catalogue, and add them to a selection.

    Parameters
    ----------
    selection
        The common selection of the catalogues, without cuts.
    training, survey
        The catalogues, in random row order.

    Returns
    -------
    The selection with the cuts, or None if they retain fewer than `MIN_ROWS_AFTER_CUTS` survey rows. It is `selection`
    itself if there are no cuts, if they retain less than `MIN_CUT_RETAINED_FRACTION` of both catalogues, or if they
    retain fewer than `MIN_ROWS_AFTER_CUTS` training rows.
    """
    if min(len(selection.select_indices(galaxies)) for galaxies in (training, survey)) < WELL_CONSTRAINED_ROW_COUNT:
        return selection  # The extremes of a small sample would be mistaken for edges.
    training_points, survey_points = (
        selection.compute_points(selection.select_fit_sample(galaxies)[:MAX_CUT_SEARCH_ROWS])
        for galaxies in (training, survey)
    )
    cuts = (*find_colour_cuts(survey_points, training_points), *find_colour_cuts(training_points, survey_points))
    if not cuts:
        return selection
    cut_selection = ColourCutSelection(**vars(selection), cuts=cuts)
    n_training, n_survey = len(cut_selection.select_indices(training)), len(cut_selection.select_indices(survey))
    if n_training < MIN_CUT_RETAINED_FRACTION * len(
        selection.select_indices(training)
    ) and n_survey < MIN_CUT_RETAINED_FRACTION * len(selection.select_indices(survey)):
        return selection
    if n_survey < MIN_ROWS_AFTER_CUTS:
        return None
    # Large offsets can move a narrow survey to a region with few training rows, and must still be fitted.
    return cut_selection if n_training >= MIN_ROWS_AFTER_CUTS else selection


def find_colour_cuts(selected_points: Array, comparison_points: Array) -> list[LinearColourCut]:
    """Find up to `MAX_COLOUR_CUTS` linear cuts at which one sample ends sharply and another continues.

    Each direction is initialised as the colour of two bands or as Fisher's linear discriminant, and is then optimised
    to exclude the largest fraction of `comparison_points`.

    Parameters
    ----------
    selected_points
        The sample whose cuts are sought, in the space of `to_magnitude_colour_points`, shape (rows, dimensions).
    comparison_points
        The other sample, in the same space.
    """
    band_directions = np.tri(selected_points.shape[1])  # Each row gives one band, up to its sign and a constant.
    colour_directions = [first - second for first, second in permutations(band_directions, 2)]
    rng = np.random.default_rng(0)
    cuts: list[LinearColourCut] = []
    while len(cuts) < MAX_COLOUR_CUTS and len(comparison_points) >= MIN_ROWS_AFTER_CUTS:
        covariance = np.cov(comparison_points.T) + np.cov(selected_points.T) + 1e-6 * np.eye(len(band_directions))
        discriminant = np.linalg.solve(covariance, selected_points.mean(axis=0) - comparison_points.mean(axis=0))
        cut = _select_best_cut(np.array([*colour_directions, discriminant]), selected_points, comparison_points)
        if cut.excluded_fraction < MIN_CUT_EXCLUDED_FRACTION:
            break
        cut = _optimise_cut_direction(cut, covariance, selected_points, comparison_points, rng)
        first_decile, median = np.quantile(selected_points @ cut.direction, (0.1, 0.5))
        if first_decile - cut.threshold > MAX_CUT_TAIL_RATIO * (median - first_decile):
            break
        cuts.append(cut)
        comparison_points = comparison_points[cut.compute_mask(comparison_points)]
    return cuts


def _optimise_cut_direction(
    cut: LinearColourCut, covariance: Array, selected_points: Array, comparison_points: Array, rng: np.random.Generator
) -> LinearColourCut:
    """Maximise the excluded fraction by random search from `cut`, with angles in the space whitened by `covariance`."""
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)) / np.sqrt(len(covariance))
    for angle in CUT_SEARCH_STEP_ANGLES:
        direction = cut.direction / np.sqrt(cut.direction @ covariance @ cut.direction)
        trial_directions = (
            direction + angle * rng.standard_normal((CUT_SEARCH_TRIALS_PER_STEP, len(whitening))) @ whitening
        )
        cut = _select_best_cut(np.vstack([direction, trial_directions]), selected_points, comparison_points)
    return cut


def _select_best_cut(directions: Array, selected_points: Array, comparison_points: Array) -> LinearColourCut:
    """Return the edge of `selected_points`, among `directions`, that excludes the most `comparison_points`."""
    thresholds = np.quantile(directions @ selected_points.T, SELECTION_EDGE_QUANTILE, axis=1)
    excluded_fractions = np.mean(directions @ comparison_points.T < thresholds[:, None], axis=1)
    best_index = excluded_fractions.argmax()
    return LinearColourCut(directions[best_index], float(thresholds[best_index]), float(excluded_fractions[best_index]))
