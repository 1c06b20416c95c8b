"""Estimation of the overdensity variance in redshift slices."""

import numpy as np
import pytest

from rail.afterburner.nz.uncertainty import REDSHIFT_SLICE_WIDTH, estimate_overdensity_variances


@pytest.mark.parametrize("rms_overdensity", [0.0, 0.3])
def test_estimate_overdensity_variances_with_known_contrast_recovers_variance(rms_overdensity):
    rng = np.random.default_rng(0)
    counts = rng.poisson(300 * (1 + rms_overdensity * rng.standard_normal((40, 100))).clip(min=0))
    variances = [
        estimate_overdensity_variances(np.expm1(REDSHIFT_SLICE_WIDTH * (np.repeat(np.arange(100), slice_counts) + 0.5)))
        for slice_counts in counts
    ]
    assert np.mean(variances) == pytest.approx(rms_overdensity**2, rel=0.3, abs=0.002)
