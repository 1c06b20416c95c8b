"""Detection of extra features whose distribution at fixed photometry differs between two catalogues."""

from collections.abc import Iterable

import numpy as np

from rail.afterburner.adaptation.density_ratio import MAX_DENSITY_RATIO_ROWS, KnnDensityRatio
from rail.afterburner.adaptation.offset_fit import MIN_OFFSET_FIT_ROWS, find_selection_band
from rail.afterburner.adaptation.thresholds import MAX_FEATURE_SHIFT
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array

MAX_FEATURE_TEST_ROWS = 2000
FEATURE_NEIGHBOUR_COUNT = 10


def find_shifted_features(
    training: Galaxies, survey: Galaxies, names: Iterable[str], stars: Galaxies | None
) -> list[str]:
    """Return the features that are shifted by over `MAX_FEATURE_SHIFT` of their scatter, plus three standard errors.

    Parameters
    ----------
    training, survey
        The catalogues, in random row order, with the same zero points and noise.
    names
        The features to test. One with under `MIN_OFFSET_FIT_ROWS` finite values in either catalogue is not tested.
    stars
        The training file's stars, or None. Survey values that are more typical of them are left out.
    """
    training, survey = training[:MAX_DENSITY_RATIO_ROWS], survey[:MAX_FEATURE_TEST_ROWS]
    names = [name for name in names if name in training.extra_features and name in survey.extra_features]
    if not names:
        return []
    points = KnnDensityRatio.from_catalogues(training, survey, find_selection_band(training))
    shifted_names = []
    for name in names:
        training_values, values = training.extra_features[name], survey.extra_features[name]
        if stars is not None and name in stars.extra_features:
            values = np.where(_is_stellar(values, training_values, stars.extra_features[name]), np.nan, values)
        if _is_shifted(points, training_values, values):
            shifted_names.append(name)
    return shifted_names


def _is_stellar(values: Array, galaxy_values: Array, star_values: Array) -> Array:
    """Return whether most of the training file's values next to each of `values` are those of stars."""
    pooled_values = np.append(galaxy_values, star_values)
    order = np.argsort(pooled_values, kind="stable")[: np.isfinite(pooled_values).sum()]
    star_counts = np.append(0, np.cumsum(order >= len(galaxy_values)))
    starts = np.searchsorted(pooled_values[order], values, "left") - FEATURE_NEIGHBOUR_COUNT
    stops = np.searchsorted(pooled_values[order], values, "right") + FEATURE_NEIGHBOUR_COUNT
    starts, stops = starts.clip(min=0), stops.clip(max=len(order))
    return np.asarray(star_counts[stops] - star_counts[starts] > (stops - starts) / 2)


def _is_shifted(points: KnnDensityRatio, training_values: Array, survey_values: Array) -> bool:
    """Compare the rank of each survey value with the ranks of its nearest training galaxies' values."""
    from scipy.spatial import KDTree

    training_rows, survey_rows = (
        np.flatnonzero(np.isfinite(training_values)),
        np.flatnonzero(np.isfinite(survey_values)),
    )
    if min(len(training_rows), len(survey_rows)) < MIN_OFFSET_FIT_ROWS:
        return False
    sorted_values = np.sort(training_values[training_rows])
    training_ranks, survey_ranks = (
        np.searchsorted(sorted_values, values, "left") + np.searchsorted(sorted_values, values, "right")
        for values in (training_values[training_rows], survey_values[survey_rows])
    )
    tree = KDTree(points.training_points[training_rows])
    distances, neighbours = tree.query(points.survey_points[survey_rows], FEATURE_NEIGHBOUR_COUNT)
    is_close = distances[:, -1] <= np.median(distances[:, -1])  # Distant neighbours differ in their photometry.
    neighbour_ranks = training_ranks[neighbours[is_close]]
    residuals = survey_ranks[is_close] - neighbour_ranks.mean(axis=1)
    scatter = np.sqrt(neighbour_ranks.var(axis=1, ddof=1).mean())
    standard_error = scatter * np.sqrt(1 / len(residuals) + 1 / len(np.unique(neighbours[is_close])))
    return bool(abs(residuals.mean()) > MAX_FEATURE_SHIFT * scatter + 3 * standard_error)
