"""Detection of linear selection cuts in colour space."""

import numpy as np

from rail.afterburner.adaptation.colour_cuts import find_colour_cuts


def test_find_colour_cuts_detects_oblique_cut_and_ignores_narrower_distribution():
    rng = np.random.default_rng(0)
    parent_points, reference_points, normal = (
        rng.normal(size=(4000, 4)),
        rng.normal(size=(2000, 4)),
        np.array([0.3, 1, -0.6, 0]),
    )
    (colour_cut,) = find_colour_cuts(parent_points[parent_points @ normal > 0.5], reference_points)
    assert np.mean(colour_cut.compute_mask(reference_points) == (reference_points @ normal > 0.5)) > 0.98
    assert find_colour_cuts(0.8 * parent_points, reference_points) == []
