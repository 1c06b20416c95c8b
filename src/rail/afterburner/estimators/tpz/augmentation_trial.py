"""A trial forest that tests whether augmented rows improve accuracy, without the survey's redshifts."""

from dataclasses import replace

import numpy as np

from rail.afterburner.estimators.tpz.fitting import compute_out_of_bag_losses
from rail.afterburner.estimators.tpz.options import TPZOptions
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.progress import log, suppress_progress

MIN_AUGMENTATION_RATIO = 0.1  # Fewer augmented rows per spectrum have too little effect to justify a trial.
VALIDATION_TREE_COUNT = 100
# In standard errors. The threshold is low because unnecessary augmentation mainly costs run time.
MIN_AUGMENTATION_GAIN_Z_SCORE = 0.5


def is_augmentation_beneficial(augmented: TrainingSet, seed: int) -> bool:
    """Test whether the augmented rows lower a small forest's importance-weighted, out-of-bag CDE loss.

    The loss is evaluated on observed galaxies. The gain must exceed `MIN_AUGMENTATION_GAIN_Z_SCORE` standard errors.

    Parameters
    ----------
    augmented
        The training set, including the augmented rows.
    seed
        The random seed of both forests.
    """
    options = TPZOptions(n_trees=VALIDATION_TREE_COUNT, seed=seed, augmented_share=0.5)
    with suppress_progress():
        baseline_losses, weights = compute_out_of_bag_losses(augmented, replace(options, augmented_share=0.0))
        gains = baseline_losses - compute_out_of_bag_losses(augmented, options)[0]
    mean_gain = np.average(gains, weights=weights)
    standard_error = np.linalg.norm(weights * (gains - mean_gain)) / weights.sum()
    is_beneficial = bool(mean_gain > MIN_AUGMENTATION_GAIN_Z_SCORE * standard_error)
    log.info(
        "Augmentation changes the out-of-bag CDE loss by %.2f ± %.2f, so it is %s",
        -mean_gain,
        standard_error,
        "applied" if is_beneficial else "not applied",
    )
    return is_beneficial
