"""Additional input columns for every estimator, such as a size or a total magnitude."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtri

from rail.afterburner.photometry.locus import IMPUTATION_DRAW_COUNT, ImputedPhotometry, LocusMixture
from rail.afterburner.utils.arrays import Array, Columns, check_model_consistency

QUANTILE_KNOT_COUNT = 200
MIN_FEATURE_VALUE_COUNT = 30  # A feature with fewer finite training values is dropped.


@dataclass(frozen=True)
class ExtraFeatureTransformer:
    """Quantile transform of each extra feature to a standard normal, with imputation of missing values.

    The transform uses ranks in the training set, so it is invariant to units and logarithms and robust to outliers.

    Attributes
    ----------
    knots, normal_scores
        Ascending training quantiles of each feature and their normal scores, shape (features, knots).
    locus
        Joint Gaussian mixture of the magnitudes and the normal scores, from which missing values are drawn.
    """

    names: tuple[str, ...]
    knots: Array
    normal_scores: Array
    locus: LocusMixture

    def __post_init__(self) -> None:
        check_model_consistency(
            self.knots.shape == self.normal_scores.shape and len(self.knots) == len(self.names), "extra features"
        )

    @classmethod
    def fit(cls, features: Columns, magnitudes: Array, rng: np.random.Generator) -> Self | None:
        """Fit the transform to a training set.

        Parameters
        ----------
        features
            Extra features by name, with NaN for missing values.
        magnitudes
            Training magnitudes without missing values, shape (rows, bands).
        rng
            Random number generator for the mixture fit.

        Returns
        -------
        transformer
            None if every feature is constant or has fewer than `MIN_FEATURE_VALUE_COUNT` finite values.
        """
        finite_values = {name: values[np.isfinite(values)] for name, values in features.items()}
        names = tuple(
            name
            for name, values in finite_values.items()
            if len(values) >= MIN_FEATURE_VALUE_COUNT and np.ptp(values) > 0
        )
        if not names:
            return None
        quantile_levels = (np.arange(QUANTILE_KNOT_COUNT) + 0.5) / QUANTILE_KNOT_COUNT
        knots = np.array([np.quantile(finite_values[name], quantile_levels, method="inverted_cdf") for name in names])
        # Ties, as in a categorical column, get their mid-rank.
        doubled_ranks = [np.searchsorted(row, row, "left") + np.searchsorted(row, row, "right") for row in knots]
        knot_scores = ndtri(np.array(doubled_ranks) / (2 * QUANTILE_KNOT_COUNT))
        training_scores = _compute_normal_scores(
            np.column_stack([features[name] for name in names]), knots, knot_scores
        )
        return cls(names, knots, knot_scores, LocusMixture.fit(np.hstack([magnitudes, training_scores]), rng))

    def stack_features(self, features: Columns, row_count: int) -> Array:
        """Return the untransformed features as an array of shape (rows, features).

        Parameters
        ----------
        features
            Extra features by name. An absent column is filled with NaN.
        row_count
            Number of galaxies.
        """
        return np.column_stack([features.get(name, np.full(row_count, np.nan)) for name in self.names])

    def append_features(self, imputed: ImputedPhotometry, features: Columns) -> ImputedPhotometry:
        """Return a copy of `imputed` whose `extra_features` are the normal scores of `features`.

        Parameters
        ----------
        imputed
            Imputed photometry of the galaxies.
        features
            Their extra features by name. A galaxy with a missing value gets `IMPUTATION_DRAW_COUNT` draws.
        """
        scores = _compute_normal_scores(
            self.stack_features(features, len(imputed.flags)), self.knots, self.normal_scores
        )
        input_counts, is_incomplete = np.diff(imputed.draw_offsets), np.isnan(scores).any(axis=1)
        draw_counts = np.where(is_incomplete, IMPUTATION_DRAW_COUNT, input_counts)
        draw_offsets = np.append(0, np.cumsum(draw_counts))
        draw_indices = np.arange(draw_offsets[-1]) - np.repeat(draw_offsets[:-1], draw_counts)
        source_rows = np.repeat(imputed.draw_offsets[:-1], draw_counts) + draw_indices % np.repeat(
            input_counts, draw_counts
        )
        extra_features = np.repeat(scores, draw_counts, axis=0)
        conditional_draws = self.locus.draw_conditional_magnitudes(
            np.hstack([imputed.average_draws(imputed.magnitudes)[is_incomplete], scores[is_incomplete]])
        )
        extra_features[np.repeat(is_incomplete, draw_counts)] = conditional_draws[..., -len(self.names) :].reshape(
            -1, len(self.names)
        )
        return replace(
            imputed,
            magnitudes=imputed.magnitudes[source_rows],
            errors=imputed.errors[source_rows],
            draw_offsets=draw_offsets,
            extra_features=extra_features,
        )


def _compute_normal_scores(values: Array, knots: Array, knot_scores: Array) -> Array:
    """Interpolate the normal scores of `values`, shape (rows, features), between each feature's `knots`."""
    return np.column_stack([np.interp(*feature) for feature in zip(values.T, knots, knot_scores, strict=True)]).astype(
        np.float32
    )
