"""The measurement of a survey's class fractions from likelihoods with known distributions."""

import numpy as np
import pytest

from rail.afterburner.adaptation.class_prior import GALAXY, QUASAR, SIZE_FEATURE, STAR, ClassEvidence, ClassPrior

CLASS_MEANS = np.array([[0, 0], [4, 0], [0, 4]])


def draw_evidence(classes, rng):
    colours = CLASS_MEANS[classes] + rng.standard_normal((len(classes), 2))
    log_likelihoods = -0.5 * np.square(colours[:, None] - CLASS_MEANS).sum(axis=2)
    return ClassEvidence(log_likelihoods, np.linspace(18, 24, len(classes)))


def test_fractions_follow_magnitude():
    rng = np.random.default_rng(0)
    classes = np.where(rng.random(10_000) < np.linspace(0.5, 0, 10_000), STAR, GALAXY)
    prior = ClassPrior.fit(draw_evidence(classes, rng))
    np.testing.assert_allclose(prior.fractions[1:, STAR], (24 - prior.magnitude_knots[1:]) / 12, atol=0.05)
    assert prior.mean_fractions[QUASAR] < 0.002


def test_uninformative_colours_give_no_stars():
    rng = np.random.default_rng(0)
    evidence = ClassEvidence(rng.normal([0, 0.05, 0], 0.1, (5000, 3)), rng.uniform(20, 25, 5000))
    assert not ClassPrior.fit(evidence).is_contaminated


@pytest.mark.parametrize("object_class", [STAR, QUASAR])
def test_class_that_the_spectra_share_is_no_contamination(object_class):
    rng = np.random.default_rng(0)
    survey, spectra = (draw_evidence(object_class * (np.arange(20_000) % 20 == 0), rng) for _ in range(2))
    assert ClassPrior.fit(survey).is_contaminated
    assert not ClassPrior.fit(survey, spectra).is_contaminated


@pytest.mark.parametrize(("point_size", "galaxy_size"), [(0.0, 1.0), (1.0, 0.0)])
def test_size_of_either_orientation_separates_the_classes(point_size, galaxy_size):
    rng = np.random.default_rng(0)
    classes = STAR * (rng.random(10_000) < 0.05)
    colours = draw_evidence(classes, rng)
    sizes = np.where(classes == STAR, point_size, galaxy_size)
    with_sizes = ClassEvidence(colours.log_likelihoods, colours.magnitudes, {SIZE_FEATURE: sizes})
    error_counts = [
        np.sum(ClassPrior.fit(evidence).compute_probabilities(evidence).argmax(axis=1) != classes)
        for evidence in (colours, with_sizes)
    ]
    assert error_counts[1] < 0.4 * error_counts[0]
