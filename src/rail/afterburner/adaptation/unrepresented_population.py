"""Survey objects of a kind that the spectra lack, such as stars, or galaxies beyond the spectra's redshift range.

Both catalogues are fitted with one mixture in colour. A component is unrepresented if it holds far fewer spectra than
the magnitudes of its survey objects predict. docs/adaptation.md gives the model.
"""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit, gammaln, logit

from rail.afterburner.adaptation.colour_mixture import ColourMixture
from rail.afterburner.adaptation.noise_model import SurveyNoiseModel
from rail.afterburner.adaptation.offset_fit import (
    MIN_OFFSET_FIT_ROWS,
    WELL_CONSTRAINED_ROW_COUNT,
    estimate_faint_flux_errors,
)
from rail.afterburner.adaptation.thresholds import MIN_UNREPRESENTED_FRACTION
from rail.afterburner.adaptation.zero_points import SkyPartitionTree
from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies
from rail.afterburner.photometry.locus import IMPUTATION_DRAW_COUNT, LocusMixture
from rail.afterburner.utils.arrays import Array, check_model_consistency

MAX_POPULATION_COUNT_ROWS, MAX_POPULATION_FIT_ROWS = 10_000, 4000  # Per catalogue.
MAX_POPULATION_COMPONENTS, MIN_POPULATION_ROWS_PER_DIMENSION = 64, 10
POPULATION_IMPUTATION_ROUNDS, POPULATION_EM_ITERATIONS = 3, 12  # Missing bands are drawn again after each round.
POPULATION_COVARIANCE_PRIOR_COUNT = 2.0  # Low enough for a component to be as thin as the stellar locus.
POOLED_MIXTURE_COUNT = 3  # One fit may merge part of a population with galaxies, so several are averaged.
COMPLETENESS_MAGNITUDE_BIN_COUNT = 12
COUNT_MODEL_ITERATIONS = 8
# The gamma distributions of a component's observed over expected spectra. The mean is 1 if it is represented, and the
# shape is fitted: fields and cameras differ. An unrepresented one holds the spectra of the galaxies that it overlaps.
REPRESENTED_SHAPE_GRID = np.geomspace(3, 30, 8)
UNREPRESENTED_MEAN, UNREPRESENTED_SHAPE = 0.1, 1.0
MIN_UNREPRESENTED_PRIOR = 0.02  # The prior probability of a component, unless more than this fraction is unrepresented.
MAX_COMPLETENESS_RATIO = 1.5  # Spectra beyond this multiple of the expected count have no counterparts in the survey.
# Unrepresented objects also lie among the galaxies, where they cannot be counted. This prior gives each unrepresented
# component a concentric one, with this multiple of its weight and of its width.
BROAD_COMPONENT_WEIGHT_RATIO, BROAD_COMPONENT_WIDTH_RATIO = 0.3, 3.0
# Others are in clusters that went undetected. Their prior fraction is this multiple of the detected one, up to the
# detection limit. Shot noise sets that limit in small catalogues, and the overlap with galaxies in large ones.
UNDETECTED_FRACTION_RATIO, MIN_DETECTABLE_CLUSTER_SIZE, MIN_DETECTION_LIMIT = 0.5, 15, 0.01


@dataclass(frozen=True)
class UnrepresentedPopulation:
    """A model of the probability that no spectrum is of a survey object's kind.

    Attributes
    ----------
    softening
        The flux in nJy at which each band's asinh magnitude turns over, shape (bands,).
    mixture
        The survey's distribution in the asinh colours of adjacent bands.
    component_probabilities
        The unrepresented fraction of each component.
    fraction
        The unrepresented fraction of the survey, without the broad components.
    sky_partition, region_probabilities
        Sky regions, and the minimum probability in each, shape (nodes,). It is positive where most are unrepresented.
    band_indices
        For each band of the model, its index in `softening`. Any other band counts as unobserved.
    """

    softening: Array
    mixture: ColourMixture
    component_probabilities: Array
    fraction: float
    sky_partition: SkyPartitionTree
    region_probabilities: Array
    band_indices: Array

    def __post_init__(self) -> None:
        check_model_consistency(
            self.mixture.means.shape == (len(self.component_probabilities), len(self.softening) - 1)
            and len(self.region_probabilities) == len(self.sky_partition.split_axes),
            "unrepresented population",
        )

    @classmethod
    def fit(cls, training: Galaxies, survey: Galaxies, band_index: int, rng: np.random.Generator) -> Self | None:
        """Find the survey's unrepresented objects.

        Parameters
        ----------
        training
            The spectra with the survey's noise, in random row order.
        survey
            The corrected survey, in random row order.
        band_index
            The band that measures brightness.
        rng
            Draws the noise and the missing bands, and initialises the mixture.

        Returns
        -------
        None if less than `MIN_UNREPRESENTED_FRACTION` is unrepresented, or if too few rows have every band.
        """
        training, sample = training[:MAX_POPULATION_COUNT_ROWS], survey[:MAX_POPULATION_COUNT_ROWS]
        sample = SurveyNoiseModel.fit(training, sample, band_index).degrade_photometry(sample, rng)
        softening = 2 * np.maximum(estimate_faint_flux_errors(training), estimate_faint_flux_errors(sample))
        softening = np.where(softening > 0, softening, 0.01 * np.nanmedian(np.abs(training.flux)))
        training_magnitudes, survey_magnitudes = (_to_magnitudes(rows.flux, softening) for rows in (training, sample))
        complete_rows = survey_magnitudes[np.isfinite(survey_magnitudes).all(axis=1)]
        if len(softening) < 3 or len(complete_rows) < 2 * MIN_OFFSET_FIT_ROWS:
            return None
        low, high = np.quantile(complete_rows[:, band_index], (0.001, 0.999))
        is_in_range = (training_magnitudes[:, band_index] > low) & (training_magnitudes[:, band_index] < high)
        training_magnitudes = training_magnitudes[is_in_range]
        if np.isfinite(training_magnitudes).all(axis=1).sum() < WELL_CONSTRAINED_ROW_COUNT:
            return None

        def fit_classified_mixture() -> tuple[ColourMixture, Array, float]:
            fitted, imputed = _fit_joint_mixture([survey_magnitudes, training_magnitudes], rng)
            return fitted, *_classify_components(fitted, imputed[0], imputed[1], band_index)

        fits = [fit_classified_mixture()]
        if (fraction := fits[0][2]) < MIN_UNREPRESENTED_FRACTION:
            return None
        fits += [fit_classified_mixture() for _ in range(POOLED_MIXTURE_COUNT - 1)]
        mixtures, probabilities = [fit[0] for fit in fits], np.concatenate([fit[1] for fit in fits])
        mixture = ColourMixture(
            np.concatenate([fitted.weights for fitted in mixtures]) / len(mixtures),
            np.vstack([fitted.means for fitted in mixtures]),
            np.vstack([fitted.precisions for fitted in mixtures]),
        )
        detection_limit = MIN_DETECTABLE_CLUSTER_SIZE * (1 / len(survey_magnitudes) + 1 / len(training_magnitudes))
        background = min(UNDETECTED_FRACTION_RATIO * fraction, max(detection_limit, MIN_DETECTION_LIMIT))
        mixture, probabilities = _add_broad_components(mixture, np.maximum(probabilities, background))
        population = cls(
            softening,
            mixture,
            probabilities,
            fraction,
            SkyPartitionTree.create_single_leaf(),
            np.zeros(1),
            np.arange(len(softening)),
        )
        return population._fit_regions(survey)

    def compute_probabilities(self, galaxies: Galaxies) -> Array:
        """Compute the probability that each object is unrepresented, shape (rows,).

        Parameters
        ----------
        galaxies
            Objects on the training set's zero points. The result is averaged over draws of any missing bands.
        """
        flux = np.full((len(galaxies), len(self.softening)), np.nan)
        flux[:, self.band_indices] = galaxies.flux
        magnitudes = _to_magnitudes(flux, self.softening)
        is_complete, probabilities = np.isfinite(magnitudes).all(axis=1), np.empty(len(magnitudes))
        draws = self._imputer.draw_conditional_magnitudes(magnitudes[~is_complete]).reshape(-1, magnitudes.shape[1])
        probabilities[is_complete] = self._evaluate_probabilities(magnitudes[is_complete])
        probabilities[~is_complete] = (
            self._evaluate_probabilities(draws).reshape(-1, IMPUTATION_DRAW_COUNT).mean(axis=1)
        )
        if galaxies.positions is not None:
            nodes = self.sky_partition.find_leaf_indices(galaxies.positions)
            probabilities = np.maximum(probabilities, self.region_probabilities[nodes])
        return probabilities

    def select_bands(self, band_indices: Array) -> Self:
        """Return this population for a subset of the bands.

        Parameters
        ----------
        band_indices
            The bands to keep, in their new order.
        """
        return replace(self, band_indices=self.band_indices[band_indices])

    def draw_represented_rows(self, survey: Galaxies, rng: np.random.Generator) -> Array:
        """Return the indices of a random subsample, which omits each object with its probability.

        Parameters
        ----------
        survey
            Objects on the training set's zero points.
        rng
            Selects the rows.
        """
        return np.flatnonzero(rng.random(len(survey)) >= self.compute_probabilities(survey))

    def _evaluate_probabilities(self, magnitudes: Array) -> Array:
        if not len(magnitudes):
            return np.empty(0)
        responsibilities = self.mixture.run_e_step(-np.diff(magnitudes.astype(float)))[0]
        return np.asarray((responsibilities * self.component_probabilities).sum(axis=1))

    @functools.cached_property
    def _imputer(self) -> LocusMixture:
        return _build_imputer(self.mixture)

    def _fit_regions(self, survey: Galaxies) -> Self:
        """Return a copy in which a sky region of mostly unrepresented objects is unrepresented as a whole."""
        if survey.positions is None or not (has_position := np.isfinite(survey.positions).all(axis=1)).any():
            return self
        positions, probabilities = survey.positions[has_position], self.compute_probabilities(survey[has_position])
        partition = SkyPartitionTree.fit(positions, probabilities[:, None] / (probabilities.std() + 1e-6))
        nodes, node_count = partition.find_leaf_indices(positions), len(partition.split_axes)
        means = np.bincount(nodes, probabilities, node_count) / np.bincount(nodes, minlength=node_count).clip(min=1)
        is_unrepresented = (means > 0.5) & (len(partition) > 1)
        if not is_unrepresented.any():
            return self
        return replace(self, sky_partition=partition, region_probabilities=means * is_unrepresented)


def _to_magnitudes(flux: Array, softening: Array) -> Array:
    """Compute asinh magnitudes with an arbitrary zero point, and NaN for an unobserved band."""
    scaled_flux = np.maximum(flux, 0) / (2 * softening)
    return np.asarray(-POGSON_FACTOR * (np.arcsinh(scaled_flux) + np.log(softening / np.median(softening))))


def _build_imputer(mixture: ColourMixture) -> LocusMixture:
    """Convert a mixture in colour to one in magnitudes, with a nearly flat prior on the first magnitude."""
    band_count = mixture.means.shape[1] + 1
    to_magnitudes = -np.tri(band_count, band_count - 1, -1)
    covariances = to_magnitudes @ np.linalg.inv(mixture.precisions) @ to_magnitudes.T + 100
    deviates = np.random.default_rng(0).standard_normal((IMPUTATION_DRAW_COUNT, band_count))
    return LocusMixture(
        mixture.weights, mixture.means @ to_magnitudes.T, covariances, np.zeros((2, band_count)), deviates
    )


def _fit_joint_mixture(samples: list[Array], rng: np.random.Generator) -> tuple[ColourMixture, list[Array]]:
    """Fit one mixture to the colours of several samples, and return it with their imputed magnitudes."""
    imputed_samples = [magnitudes[np.isfinite(magnitudes).all(axis=1)] for magnitudes in samples]
    pooled_colours = np.vstack([-np.diff(magnitudes[:MAX_POPULATION_FIT_ROWS]) for magnitudes in imputed_samples])
    component_count = len(pooled_colours) // (MIN_POPULATION_ROWS_PER_DIMENSION * pooled_colours.shape[1])
    mixture = ColourMixture.from_random_points(
        pooled_colours, int(np.clip(component_count, 1, MAX_POPULATION_COMPONENTS)), rng
    )
    for _ in range(POPULATION_IMPUTATION_ROUNDS):
        colours = [-np.diff(magnitudes[:MAX_POPULATION_FIT_ROWS]) for magnitudes in imputed_samples]
        mixture = mixture.fit_samples(colours, POPULATION_EM_ITERATIONS, POPULATION_COVARIANCE_PRIOR_COUNT)
        imputer, imputed_samples = _build_imputer(mixture), [magnitudes.copy() for magnitudes in samples]
        for magnitudes in imputed_samples:
            rows = np.flatnonzero(np.isnan(magnitudes).any(axis=1))
            draw_indices = rng.integers(IMPUTATION_DRAW_COUNT, size=len(rows))
            magnitudes[rows] = imputer.draw_conditional_magnitudes(magnitudes[rows])[np.arange(len(rows)), draw_indices]
    return mixture, imputed_samples


def _classify_components(
    mixture: ColourMixture, survey_magnitudes: Array, training_magnitudes: Array, band_index: int
) -> tuple[Array, float]:
    """Return each component's unrepresented fraction, and the fraction of the survey in unrepresented components."""
    survey_responsibilities, training_responsibilities = (
        mixture.run_e_step(-np.diff(magnitudes))[0] for magnitudes in (survey_magnitudes, training_magnitudes)
    )
    bin_count = COMPLETENESS_MAGNITUDE_BIN_COUNT
    edges = np.quantile(survey_magnitudes[:, band_index], np.arange(1, bin_count) / bin_count)
    survey_counts, training_counts = (  # Each has shape (magnitude bins, components).
        np.eye(bin_count)[np.searchsorted(edges, magnitudes[:, band_index])].T @ responsibilities
        for magnitudes, responsibilities in (
            (survey_magnitudes, survey_responsibilities),
            (training_magnitudes, training_responsibilities),
        )
    )
    counts, weights = training_counts.sum(axis=0), survey_counts.sum(axis=0) / len(survey_magnitudes)
    probabilities, matched_fractions = np.zeros(len(counts)), np.ones(len(counts))
    # A component's survey count has shot noise too. It is doubled, because the component was fitted to those objects.
    represented_shapes = 1 / (1 / REPRESENTED_SHAPE_GRID[:, None] + 2 / survey_counts.sum(axis=0).clip(min=1))
    for _ in range(COUNT_MODEL_ITERATIONS):
        completeness = training_counts @ matched_fractions / (survey_counts @ (1 - probabilities)).clip(min=1)
        expected_counts = completeness @ survey_counts + 1e-6
        matched_fractions = np.minimum(1, MAX_COMPLETENESS_RATIO * expected_counts / (counts + 1e-6))
        represented = _compute_count_log_likelihood(counts * matched_fractions, expected_counts, represented_shapes)
        unrepresented = _compute_count_log_likelihood(
            counts * matched_fractions, UNREPRESENTED_MEAN * expected_counts, UNREPRESENTED_SHAPE
        )
        prior_logit = logit(np.clip(weights @ probabilities, MIN_UNREPRESENTED_PRIOR, 0.5))
        best_index = np.argmax(np.logaddexp(represented, unrepresented + prior_logit) @ weights)
        probabilities = expit(prior_logit + unrepresented - represented[best_index])
    fraction = float(weights @ (probabilities * (probabilities > 0.9)))
    return probabilities, fraction


def _compute_count_log_likelihood(counts: Array, means: Array, shape: Array | float) -> Array:
    """Compute the negative binomial log-likelihood, without the term that depends only on `counts`."""
    return np.asarray(
        gammaln(counts + shape) - gammaln(shape) - shape * np.log1p(means / shape) - counts * np.log1p(shape / means)
    )


def _add_broad_components(mixture: ColourMixture, probabilities: Array) -> tuple[ColourMixture, Array]:
    """Return the mixture and its probabilities with a broad component for each probably unrepresented one."""
    indices = np.flatnonzero(probabilities > 0.5)
    return ColourMixture(
        np.append(mixture.weights, BROAD_COMPONENT_WEIGHT_RATIO * (mixture.weights * probabilities)[indices]),
        np.vstack([mixture.means, mixture.means[indices]]),
        np.vstack([mixture.precisions, mixture.precisions[indices] / BROAD_COMPONENT_WIDTH_RATIO**2]),
    ), np.append(probabilities, np.ones(len(indices)))
