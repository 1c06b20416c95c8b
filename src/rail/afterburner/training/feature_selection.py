"""Selection of extra features by permutation importance, so that uninformative ones do not degrade a model."""

import numpy as np

from rail.afterburner.photometry.extra_features import ExtraFeatureTransformer
from rail.afterburner.photometry.locus import ImputedPhotometry
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.progress import log

MAX_FEATURE_SELECTION_ROWS = 20_000
MIN_PERMUTATION_IMPORTANCE_SIGMAS = 3.0  # In standard errors: a false positive rate of 1 in 700.


def select_extra_features(
    transformer: ExtraFeatureTransformer,
    imputed: ImputedPhotometry,
    redshift: Array,
    group_ids: Array,
    rng: np.random.Generator,
) -> list[str]:
    """Return the names of the extra features with a significant permutation importance.

    The importance is the increase in the absolute error in ln(1 + z) of a small forest, by two-fold cross-validation.

    Parameters
    ----------
    transformer
        The candidate features.
    imputed
        The photometry of observed training galaxies in random order, with the candidate features appended.
    redshift, group_ids
        Each galaxy's redshift and duplicate group, shape (rows,). A group stays in one fold.
    rng
        The generator for the imputation draws, folds, forests and permutations.
    """
    from sklearn.ensemble import ExtraTreesRegressor

    draws = imputed.select_draw_indices(np.arange(min(len(redshift), MAX_FEATURE_SELECTION_ROWS)), rng)
    magnitudes, targets = imputed.magnitudes[draws], np.log1p(redshift[: len(draws)])
    inputs = np.column_stack([imputed.extra_features[draws], np.diff(magnitudes), magnitudes.mean(axis=1)])
    error_increases = np.zeros((len(transformer.names), len(draws)))
    is_first_fold = rng.permutation(group_ids.max() + 1)[group_ids[: len(draws)]] % 2 == 0
    for is_held_out in (is_first_fold, ~is_first_fold):
        forest = ExtraTreesRegressor(40, min_samples_leaf=5, random_state=int(rng.integers(2**31)))
        forest.fit(inputs[~is_held_out], targets[~is_held_out])
        errors = np.abs(forest.predict(inputs[is_held_out]) - targets[is_held_out])
        for index in range(len(error_increases)):
            shuffled = inputs[is_held_out]
            shuffled[:, index] = rng.permutation(shuffled[:, index])
            error_increases[index, is_held_out] = np.abs(forest.predict(shuffled) - targets[is_held_out]) - errors
    is_significant = error_increases.mean(axis=1) > MIN_PERMUTATION_IMPORTANCE_SIGMAS * error_increases.std(
        axis=1
    ) / np.sqrt(len(draws))
    if not is_significant.all():
        dropped_names = ", ".join(np.array(transformer.names)[~is_significant])
        log.warning(
            "These extra_features do not improve held-out redshifts, and are excluded from redshift estimation: %s.",
            dropped_names,
        )
    return [name for name, is_kept in zip(transformer.names, is_significant, strict=True) if is_kept]
