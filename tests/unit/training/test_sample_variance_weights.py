"""Weights that remove large-scale structure from the training redshifts."""

import numpy as np
from simulation import draw_overdensity_redshifts, simulate_catalogue

from rail.afterburner.training.sample_variance import SampleVarianceWeights


def test_sample_variance_weights_suppress_overdensities_and_ignore_smooth_sample():
    def fit_weights(redshift):
        return SampleVarianceWeights.fit(redshift, np.arange(len(redshift)), np.ones(len(redshift), bool))

    smooth, clustered = (
        simulate_catalogue(6000, 1, overdensity_redshifts=overdensity_redshifts)["redshift"]
        for overdensity_redshifts in (None, draw_overdensity_redshifts(1))
    )
    assert fit_weights(smooth).rms_overdensity == fit_weights(smooth / 10).rms_overdensity == 0
    overdensity_masks = [
        np.abs(z[:, None] - draw_overdensity_redshifts(1)).min(axis=1) < 0.004 for z in (smooth, clustered)
    ]
    assert overdensity_masks[1].mean() > 4 * overdensity_masks[0].mean()
    assert np.average(overdensity_masks[1], weights=fit_weights(clustered).weights) < 2 * overdensity_masks[0].mean()
