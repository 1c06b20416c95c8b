"""The bins of held-out galaxies under a selection that was made elsewhere, learned from the survey's own assignment."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import ndtri

from rail.afterburner.utils.arrays import Array, Columns

ASSIGNMENT_SCORE_COLUMNS = ("zmode", "zmean", "zmedian", "zsigma", "pdf_confidence", "zphot", "confidence")
MAX_COLOUR_BAND_SEPARATION = 3  # Colours of bands that are further apart in the list of bands are not features.
MIN_CLASS_ROWS = 10  # A bin with fewer sampled galaxies is not learned, and so has no calibration sample.
# The RMS of a uniform prior from 0 to 1 on the correlation of the unpredicted assignment with the redshift error.
RMS_ASSIGNMENT_CORRELATION = 1 / np.sqrt(3)


@dataclass(frozen=True)
class LearnedAssignment:
    """The result of learning a survey's bins.

    Attributes
    ----------
    bin_indices
        Each held-out row's bin, drawn from its predicted probabilities. It is negative for an unassigned row.
    accuracy
        The expected fraction of the survey whose most probable bin is its actual one.
    shift_responses
        The RMS shift of each bin's mean if the unpredicted part of the assignment depends on redshift, as (bins, 2).
        The first column is from the choice of bin, and the second from the choice of whether to assign a galaxy.
    """

    bin_indices: Array
    accuracy: float
    shift_responses: Array


def learn_assignment(
    survey: Columns, survey_bins: Array, bin_count: int, held_out: Columns, rng: np.random.Generator
) -> LearnedAssignment:
    """Fit a classifier of a survey's bins, and apply it to the held-out galaxies.

    Parameters
    ----------
    survey, held_out
        The results of `build_galaxy_table` for a random sample of the survey and for the held-out rows.
    survey_bins
        The sample's bins, which are negative for unassigned galaxies.
    bin_count
        The number of bins.
    rng
        The random generator of the validation split and the draws.
    """
    from sklearn.ensemble import HistGradientBoostingClassifier

    names = [name for name in ASSIGNMENT_SCORE_COLUMNS if name in survey and name in held_out]
    labels = np.where(survey_bins < 0, bin_count, survey_bins)  # The last class is that of the unassigned galaxies.
    label_counts = np.bincount(labels, minlength=bin_count + 1)
    rows, classes = label_counts[labels] >= MIN_CLASS_ROWS, np.flatnonzero(label_counts >= MIN_CLASS_ROWS)
    probabilities = np.zeros((len(held_out["zmean"]), bin_count + 1))
    if len(classes) > 1:
        classifier = HistGradientBoostingClassifier(
            learning_rate=0.2,
            max_leaf_nodes=15,
            l2_regularization=1.0,
            early_stopping=True,
            validation_fraction=max(0.1, len(classes) / rows.sum()),
            n_iter_no_change=5,
            tol=1e-3,
            random_state=int(rng.integers(2**31)),
        ).fit(_build_features(survey, names)[rows], labels[rows])
        probabilities[:, classes] = classifier.predict_proba(_build_features(held_out, names))
    else:
        probabilities[:, classes if len(classes) else bin_count] = 1
    draws = (np.cumsum(probabilities, axis=1)[:, :-1] <= rng.random((len(probabilities), 1))).sum(axis=1)
    return LearnedAssignment(
        np.where(draws < bin_count, draws, -1),
        float(np.average(probabilities.max(axis=1), weights=held_out["weight"])),
        RMS_ASSIGNMENT_CORRELATION * _compute_max_shifts(probabilities[:, :-1], held_out),
    )


def _build_features(table: Columns, score_names: list[str]) -> Array:
    magnitudes = table["magnitudes"]
    colours = [
        magnitudes[:, blue] - magnitudes[:, red]
        for blue, red in combinations(range(magnitudes.shape[1]), 2)
        if red - blue <= MAX_COLOUR_BAND_SEPARATION
    ]
    features = np.column_stack([magnitudes, *colours, table["features"], *(table[name] for name in score_names)])
    return np.nan_to_num(features, nan=-1e6)  # The classifier rejects a column that has only NaN.


def _compute_max_shifts(probabilities: Array, held_out: Columns) -> Array:
    """Compute the shifts of the means if the true redshift decided whatever the classifier cannot, as (bins, 2).

    A galaxy would then be in a bin if its true redshift lay between two quantiles a and b of its PDF. For a Gaussian of
    width σ, that adds σ (φ(a) − φ(b)) to the bin's sum of redshifts.
    """

    def compute_normal_density(quantile_levels: Array) -> Array:
        return np.asarray(np.exp(-(ndtri(quantile_levels.clip(0, 1)) ** 2) / 2) / np.sqrt(2 * np.pi))

    weights, widths = held_out["weight"], np.nan_to_num(held_out["zsigma"])
    bin_weights = np.maximum(weights @ probabilities, 1e-300)
    order = np.argsort((weights * np.nan_to_num(held_out["zmean"])) @ probabilities / bin_weights)
    assigned = probabilities.sum(axis=1, keepdims=True)
    conditional = probabilities / np.maximum(assigned, 1e-300)
    upper_levels = np.cumsum(conditional[:, order], axis=1)[:, np.argsort(order)]
    bin_choice = assigned * (compute_normal_density(upper_levels - conditional) - compute_normal_density(upper_levels))
    cut_choice = conditional * compute_normal_density(assigned)
    return np.column_stack([(weights * widths) @ change / bin_weights for change in (bin_choice, cut_choice)])
