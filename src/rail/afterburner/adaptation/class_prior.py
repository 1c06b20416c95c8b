"""The fractions of galaxies, stars and quasars in a survey, and how its point sources differ besides colour."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from scipy.special import softmax

from rail.afterburner.adaptation.thresholds import MIN_UNREPRESENTED_FRACTION
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array, Columns, build_interpolation_basis, check_model_consistency

CLASS_COUNT = 3
GALAXY, STAR, QUASAR = range(CLASS_COUNT)  # The order of the classes in every array.
MAGNITUDE_KNOT_QUANTILES = (0.005, 0.05, 0.2, 0.45, 0.75, 0.97)
FRACTION_EM_ITERATIONS, INITIAL_FRACTION, MIN_FRACTION = 40, 0.05, 1e-4
KNOT_PRIOR_COUNT = 5.0  # The weight of the survey's mean fractions at each knot, in objects.
# Where colours barely separate the classes, a small error of the galaxy model would pass for point sources. Each
# iteration multiplies the galaxies' fraction by this, so that a class survives only where it fits clearly better.
GALAXY_ODDS_FACTOR = 1.15
FEATURE_BIN_COUNT, FEATURE_PRIOR_COUNT = 12, 10.0
LIKELIHOOD_RATIO_RANGE = (0.03, 100.0)  # Of a feature. Some point sources are measured as extended, such as blends.
SIZE_FEATURE = "size"


@dataclass(frozen=True)
class ClassEvidence:
    """What the measurements say about each object's class, before the survey's fractions are known.

    Attributes
    ----------
    log_likelihoods
        Of the colours at the object's magnitude, up to a constant for each row, shape (rows, classes).
    magnitudes
        Each object's magnitude, with any zero point.
    features
        Other values that can differ between point sources and galaxies, by name. They are NaN where unknown.
    """

    log_likelihoods: Array
    magnitudes: Array
    features: Columns = field(default_factory=dict)


type ClassEvaluator = Callable[[Galaxies], ClassEvidence]
"""Computes the evidence of objects on the training set's zero points."""


@dataclass(frozen=True)
class FeatureLikelihood:
    """The interior `edges` of a feature's bins, and the `ratios` of their probabilities for point sources and galaxies.

    `ratios` has shape (magnitude knots, bins).
    """

    edges: Array
    ratios: Array

    @classmethod
    def fit(cls, values: Array, galaxy_probabilities: Array, basis: Array) -> Self:
        """Learn a feature from the objects that their colours identify. It is not iterated, for it depends on colour.

        Parameters
        ----------
        values, galaxy_probabilities
            Finite values of the feature, and each object's probability from its colours.
        basis
            The weight of each magnitude knot at each object, shape (knots, rows).
        """
        quantiles = np.quantile(values, np.arange(1, FEATURE_BIN_COUNT) / FEATURE_BIN_COUNT)
        edges = np.unique(
            [*quantiles, np.nextafter(quantiles[-1], -np.inf)]
        )  # The most common value may be the largest.
        indicators = np.eye(len(edges) + 1)[np.searchsorted(edges, values)]

        def compute_histograms(weights: Array) -> Array:
            """Return the histogram at each knot, shrunk to that of all knots, which is shrunk to all objects'."""
            counts = (basis * weights) @ indicators
            pooled = counts.sum(axis=0) + FEATURE_PRIOR_COUNT * (indicators.mean(axis=0) + 1e-6)
            counts += FEATURE_PRIOR_COUNT * pooled / pooled.sum()
            return np.asarray(counts / counts.sum(axis=1, keepdims=True))

        point_histograms = compute_histograms((1 - galaxy_probabilities) * (galaxy_probabilities < 0.5))
        return cls(edges, (point_histograms / compute_histograms(galaxy_probabilities)).clip(*LIKELIHOOD_RATIO_RANGE))

    def compute_ratios(self, values: Array, basis: Array) -> Array:
        """Compute each object's likelihood ratio, which is 1 if its value is unknown.

        Parameters
        ----------
        values, basis
            As for `fit`.
        """
        ratios = np.sum(basis * self.ratios[:, np.searchsorted(self.edges, values)], axis=0)
        return np.where(np.isfinite(values), ratios, 1)


@dataclass(frozen=True)
class ClassPrior:
    """The prior probability of each class in one survey.

    Attributes
    ----------
    magnitude_knots, fractions
        Magnitudes between which the prior is interpolated, and its value at each, shape (knots, classes).
    mean_fractions
        The fraction of the whole survey in each class.
    false_star_fractions
        At each knot, the part of the objects with a star's colours that the spectra show to be galaxies.
    represented_quasar_fraction
        The fraction of the survey's quasars that the training set has in the same proportion.
    feature_likelihoods
        The likelihood of each of the survey's `ClassEvidence.features`.
    """

    magnitude_knots: Array
    fractions: Array
    mean_fractions: Array
    false_star_fractions: Array
    represented_quasar_fraction: float = 0.0
    feature_likelihoods: dict[str, FeatureLikelihood] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_model_consistency(self.fractions.shape == (len(self.magnitude_knots), CLASS_COUNT), "class fractions")

    @classmethod
    def fit(cls, survey: ClassEvidence, spectra: ClassEvidence | None = None) -> Self:
        """Measure the fractions by expectation-maximisation.

        Parameters
        ----------
        survey
            A random sample of the survey.
        spectra
            The training galaxies with the survey's noise. They hold no star, so they measure the false detections.
        """
        knots = np.quantile(survey.magnitudes, MAGNITUDE_KNOT_QUANTILES)
        knots += 1e-3 * np.arange(len(knots))  # They must ascend even if the magnitudes are rounded.
        basis = build_interpolation_basis(survey.magnitudes, knots)
        fractions = _fit_fractions(survey.log_likelihoods, basis)
        prior = cls(knots, fractions, np.zeros(CLASS_COUNT), np.zeros(len(knots)))
        galaxy_probabilities = prior.compute_probabilities(survey)[:, GALAXY]
        if likelihoods := {
            name: FeatureLikelihood.fit(values[rows], galaxy_probabilities[rows], basis[:, rows])
            for name, values in survey.features.items()
            if len(rows := np.flatnonzero(np.isfinite(values))) and np.ptp(values[rows])
        }:
            prior = replace(prior, feature_likelihoods=likelihoods)
            prior = replace(prior, fractions=_fit_fractions(prior._add_features(survey, basis), basis))
        if spectra is not None:
            known = _fit_fractions(spectra.log_likelihoods, build_interpolation_basis(spectra.magnitudes, knots))
            known, counts = np.minimum(known, fractions), basis.sum(axis=1)
            prior = replace(
                prior,
                false_star_fractions=known[:, STAR] / fractions[:, STAR],
                represented_quasar_fraction=float(counts @ known[:, QUASAR] / (counts @ fractions[:, QUASAR])),
            )
        return replace(prior, mean_fractions=prior.compute_probabilities(survey).mean(axis=0, dtype=float))

    @property
    def is_contaminated(self) -> bool:
        """Whether the stars, and the quasars that the training set lacks, are too many to neglect."""
        return bool(self.compute_contamination(self.mean_fractions) > MIN_UNREPRESENTED_FRACTION)

    def compute_contamination(self, probabilities: Array) -> Array:
        """Compute the probability of being a star, or a quasar that the training set lacks.

        Parameters
        ----------
        probabilities
            The probabilities of the classes, on the last axis.
        """
        return np.asarray(
            probabilities[..., STAR] + (1 - self.represented_quasar_fraction) * probabilities[..., QUASAR]
        )

    def compute_probabilities(self, evidence: ClassEvidence) -> Array:
        """Compute the posterior probability of each class, shape (rows, classes).

        Parameters
        ----------
        evidence
            The objects. One without features is classified by its colours alone.
        """
        basis = build_interpolation_basis(evidence.magnitudes, self.magnitude_knots)
        log_likelihoods = self._add_features(evidence, basis)
        odds = np.exp(log_likelihoods - log_likelihoods.max(axis=1, keepdims=True))
        odds *= np.einsum("kn,kc->cn", basis, self.fractions).T
        false_odds = odds[:, STAR] * np.einsum("kn,k->n", basis, self.false_star_fractions).clip(max=1)
        odds[:, GALAXY] += false_odds
        odds[:, STAR] -= false_odds
        return np.asarray(odds / odds.sum(axis=1, keepdims=True), np.float32)

    def is_equivalent(self, other: "ClassPrior | None", evidence: ClassEvidence) -> bool:
        """Test whether another prior uses sizes if this one does, and agrees within `MIN_UNREPRESENTED_FRACTION`.

        Parameters
        ----------
        other
            The prior to compare with. For None, the result is False.
        evidence
            The objects, over which the absolute difference of each class's probability is averaged.
        """
        if other is None or SIZE_FEATURE in self.feature_likelihoods.keys() - other.feature_likelihoods.keys():
            return False
        differences = self.compute_probabilities(evidence) - other.compute_probabilities(evidence)
        return bool(np.abs(differences).mean(axis=0).max() < MIN_UNREPRESENTED_FRACTION)

    def compute_size_information_bound(self, evidence: ClassEvidence) -> float:
        """Compute the mean of log p(colours | size) / p(colours) plus three standard errors, in nats per object.

        The expectation is not negative if sizes are measured as in this prior's survey, under a cut on size or colour.

        Parameters
        ----------
        evidence
            The objects, with their `SIZE_FEATURE`.
        """
        colour_evidence = replace(evidence, features={})
        magnitude_evidence = replace(colour_evidence, log_likelihoods=np.zeros_like(evidence.log_likelihoods))
        size_evidence = replace(magnitude_evidence, features={SIZE_FEATURE: evidence.features[SIZE_FEATURE]})
        given_colours, given_sizes, given_magnitudes = map(
            self.compute_probabilities, (colour_evidence, size_evidence, magnitude_evidence)
        )
        information = np.log(np.sum(given_colours * given_sizes / given_magnitudes.clip(min=MIN_FRACTION), axis=1))
        return float(information.mean() + 3 * information.std() / np.sqrt(len(information)))

    def _add_features(self, evidence: ClassEvidence, basis: Array) -> Array:
        """Return the log-likelihoods of the colours and the features together."""
        log_likelihoods = evidence.log_likelihoods.astype(float, order="F")  # For fast reductions over the classes.
        for name, likelihood in self.feature_likelihoods.items():
            if name in evidence.features:
                log_likelihoods[:, GALAXY] -= np.log(likelihood.compute_ratios(evidence.features[name], basis))
        return log_likelihoods


def _fit_fractions(log_likelihoods: Array, basis: Array) -> Array:
    """Return the fraction of each class at each knot of `basis`, shape (knots, classes)."""
    likelihoods = softmax(log_likelihoods, axis=1).astype(np.float32)
    fractions = np.tile(np.array([1, INITIAL_FRACTION, INITIAL_FRACTION], np.float32), (len(basis), 1))
    for _ in range(FRACTION_EM_ITERATIONS):
        fractions[:, GALAXY] *= GALAXY_ODDS_FACTOR
        responsibilities = likelihoods * (basis.T @ fractions)
        responsibilities /= responsibilities.sum(axis=1, keepdims=True)
        counts = basis @ responsibilities + KNOT_PRIOR_COUNT * responsibilities.mean(axis=0)
        fractions = (counts / counts.sum(axis=1, keepdims=True)).clip(min=MIN_FRACTION)
    return fractions.astype(float)
