"""The tests of a survey before its calibration. Only the training process imports this module."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rail.afterburner.adaptation.class_prior import GALAXY, QUASAR, ClassEvidence, ClassPrior
from rail.afterburner.population.likelihood import compute_log_marginal
from rail.afterburner.population.parameters import Parameters
from rail.afterburner.population.point_sources import apply_survey_calibration
from rail.afterburner.population.pretrained import Population
from rail.afterburner.population.sample import FluxRatioSample, ObservedCatalogue
from rail.afterburner.utils.arrays import Array

FILTER_TEST_ROW_COUNT, FIRST_SCREENED_ROW_COUNT, MAX_SCREENED_ROW_COUNT = 160, 800, 4000
UNCALIBRATED_ERROR_FLOOR = 0.06  # It allows for the zero points, which are not yet fitted.
MAX_NEGLIGIBLE_CONTAMINATION = 0.02
MIN_GALAXY_FRACTION = 0.02  # In the test of the filters.


class Screening(NamedTuple):
    """The `sample` of a survey's main class, and its `is_quasar_survey` and `filter_gains` as in `SurveyFit`."""

    sample: FluxRatioSample
    is_quasar_survey: bool
    filter_gains: Array


def screen_survey(
    population: Population,
    parameters: Parameters,
    survey: ObservedCatalogue,
    alternative_responses: Sequence[Array],
    rng: np.random.Generator,
) -> Screening:
    """Select a survey's galaxies, or its quasars if they are more numerous, and test other filters.

    Parameters
    ----------
    population
        The source of the stars and the quasars.
    parameters
        Those of the galaxies, with an initial calibration and selection.
    survey, alternative_responses, rng
        As for `fit_to_survey`.
    """
    parameters = parameters | {"log_floor": np.full_like(parameters["log_floor"], np.log(UNCALIBRATED_ERROR_FLOOR))}
    classes = [
        parameters,
        *(apply_survey_calibration(part, parameters) for part in (population.stars, population.quasars)),
    ]
    sample = survey.sample
    for row_count in (FIRST_SCREENED_ROW_COUNT, MAX_SCREENED_ROW_COUNT):
        rows = survey.sample[:row_count]
        log_likelihoods = np.column_stack([compute_log_marginal(part, survey.response, rows) for part in classes])
        evidence = ClassEvidence(np.nan_to_num(log_likelihoods, nan=-1e4).clip(min=-1e4), rows.magnitudes)
        prior = ClassPrior.fit(evidence)
        main_class = QUASAR if prior.mean_fractions[QUASAR] > prior.mean_fractions[GALAXY] else GALAXY
        if prior.mean_fractions[main_class] > 1 - MAX_NEGLIGIBLE_CONTAMINATION:
            break
        sample = rows[rng.random(len(rows)) < prior.compute_probabilities(evidence)[:, main_class]]

    log_fractions, rows = (
        np.log(prior.mean_fractions.clip(min=MIN_GALAXY_FRACTION)),
        survey.sample[:FILTER_TEST_ROW_COUNT],
    )
    terms = evidence.log_likelihoods[:FILTER_TEST_ROW_COUNT] + log_fractions
    point_source_terms = np.logaddexp.reduce(np.delete(terms, GALAXY, axis=1), axis=1)
    gains = [
        np.logaddexp(compute_log_marginal(parameters, response, rows) + log_fractions[GALAXY], point_source_terms)
        - np.logaddexp.reduce(terms, axis=1)
        for response in alternative_responses
    ]
    return Screening(sample, main_class == QUASAR, np.mean(gains, axis=1))
