"""n(z) from a stored model of format 1."""

import numpy as np
from helpers import (
    REPOSITORY_ROOT,
)

import rail.afterburner as ab


def test_nz_with_format_1_model_returns_counts_and_failure_reason():
    directory = REPOSITORY_ROOT / "tests/format_1"
    nz = ab.load(directory / "run").predict(directory / "galaxies.hdf5", min_confidence=0).nz()
    assert np.isnan(nz.density).all()
    assert nz.n_objects.sum() > 0
    assert "format 1" in nz.problems[0]
