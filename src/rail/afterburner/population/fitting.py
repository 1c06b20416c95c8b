"""The fits of the population: to spectra, and to a survey. Only the training process imports this module."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from rail.afterburner.population.grids import LOG_ZETA_WIDTHS, ZETA_NODES, find_interpolation_nodes
from rail.afterburner.population.likelihood import compute_log_joint
from rail.afterburner.population.optimizer import LikelihoodTerm, ParameterBlock, maximize_posterior
from rail.afterburner.population.parameters import (
    CALIBRATION_PRIOR_SIGMAS,
    POPULATION_PRIOR_SIGMAS,
    REDSHIFT_BIAS_PRIOR_SIGMAS,
    SELECTION_PRIOR_SIGMAS,
    Parameters,
    initialize_calibration,
    initialize_selection,
)
from rail.afterburner.population.point_sources import STAR_PRIOR_SIGMAS, get_prior_sigmas
from rail.afterburner.population.pretrained import Population
from rail.afterburner.population.sample import ObservedCatalogue
from rail.afterburner.population.screening import screen_survey
from rail.afterburner.population.survey_fit import FOLD_COUNT, SurveyFit
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.threads import limit_threads, map_in_threads

type Blocks = dict[str, ParameterBlock]

PRETRAINING_LEARNING_RATE = 0.06
CALIBRATION_STEP_COUNT, CALIBRATION_LEARNING_RATE = 80, 0.2
FINE_TUNING_STEP_COUNT, FINE_TUNING_LEARNING_RATE = 20, 0.2  # For each prior scale.
FINE_TUNING_PRIOR_SCALES = (0.1, 0.25, 0.6)  # The widths of the population's priors, relative to pre-training.
# The model is not exact, so more photometry than this would only fit its errors more closely.
MAX_EFFECTIVE_SURVEY_ROW_COUNT = 500
SELECTION_PRIOR_SCALE = 2.0
SPECTRA_NOISE_PRIOR_SIGMAS = {"log_floor": 0.3, "log_error_scale": 0.15}  # Relative to the survey's.
MAX_VALIDATION_ROW_COUNT = 400  # Per fold.
MIN_VALIDATION_DENSITY = 0.02  # In ζ. It bounds the influence of one outlier on the cross-validation.
STAR_STEP_COUNT, STAR_FINE_TUNING_PRIOR_SCALE = 60, 0.5
MIN_SCREENED_ROW_COUNT = 30
SURVEY_BLOCK_NAMES = ("population", "calibration", "selection")


def fit_to_spectra(
    population: Parameters,
    sources: Sequence[tuple[ObservedCatalogue, float, float]],
    prior_scale: float,
    step_count: int,
    rng: np.random.Generator,
) -> Parameters:
    """Fit the population to spectroscopic catalogues, each with its own calibration and selection.

    Parameters
    ----------
    population
        The means of the priors.
    sources
        Each catalogue, its effective row count, and the scale of the prior on its selection function.
    prior_scale
        The factor of the widths of the priors.
    step_count
        The number of gradient steps.
    rng
        Draws the batches.
    """
    blocks, terms = {"population": ParameterBlock(population, get_prior_sigmas(population), prior_scale)}, []
    for index, (catalogue, effective_row_count, selection_scale) in enumerate(sources):
        names = f"calibration {index}", f"selection {index}"
        blocks |= dict(zip(names, _create_catalogue_blocks(population, catalogue, selection_scale), strict=True))
        terms.append(LikelihoodTerm(catalogue, ("population", *names), effective_row_count))
    return maximize_posterior(blocks, terms, step_count, PRETRAINING_LEARNING_RATE, rng, True)["population"].values


def fit_to_survey(
    pretrained: Population,
    survey: ObservedCatalogue,
    alternative_responses: Sequence[Array],
    spectra: ObservedCatalogue | None,
    fold_indices: Array,
    zero_point_difference: float | None,
    rng: np.random.Generator,
    thread_count: int,
) -> SurveyFit:
    """Calibrate a survey by its photometry, and then fine-tune the population on each fold of the spectra.

    Parameters
    ----------
    pretrained
        The pre-trained population.
    survey, spectra
        The catalogues. `spectra` is None if there are none. Only the survey's galaxies are fitted, or its quasars if
        they are more numerous.
    alternative_responses
        The responses of other filters that the survey might have, in its band order.
    fold_indices
        The fold of each row of `spectra`.
    zero_point_difference
        The RMS difference of the catalogues' zero points in magnitudes, or None if they have different filters.
    rng
        Draws the batches.
    thread_count
        The number of folds that are fitted concurrently.
    """

    def create_blocks(population: Parameters) -> Blocks:
        catalogue_blocks = _create_catalogue_blocks(population, survey, SELECTION_PRIOR_SCALE)
        return dict(zip(SURVEY_BLOCK_NAMES, (ParameterBlock(population, {}), *catalogue_blocks), strict=True))

    initial = LikelihoodTerm(survey, SURVEY_BLOCK_NAMES, 0).gather_parameters(create_blocks(pretrained.parameters))
    screening = screen_survey(pretrained, initial, survey, alternative_responses, rng)
    if len(screening.sample) < MIN_SCREENED_ROW_COUNT:
        return SurveyFit(initial, screening.filter_gains)
    population = pretrained.quasars if screening.is_quasar_survey else pretrained.parameters
    survey, blocks = replace(survey, sample=screening.sample), create_blocks(population)
    term = LikelihoodTerm(survey, SURVEY_BLOCK_NAMES, min(len(survey.sample), MAX_EFFECTIVE_SURVEY_ROW_COUNT))
    blocks = maximize_posterior(blocks, [term], CALIBRATION_STEP_COUNT, CALIBRATION_LEARNING_RATE, rng)
    fit = SurveyFit(term.gather_parameters(blocks), screening.filter_gains, screening.is_quasar_survey)
    if spectra is None:
        return fit

    calibration, selection = _create_catalogue_blocks(population, spectra, SELECTION_PRIOR_SCALE)
    block_names, output_term = ["population", "spectra calibration", "spectra selection"], term
    if zero_point_difference is not None:
        sigmas = SPECTRA_NOISE_PRIOR_SIGMAS | {"zero_point": zero_point_difference}
        calibration = ParameterBlock({name: np.zeros_like(calibration.prior_means[name]) for name in sigmas}, sigmas)
        blocks["redshift bias"] = ParameterBlock(
            {"redshift_bias": blocks["calibration"].prior_means["redshift_bias"]}, REDSHIFT_BIAS_PRIOR_SIGMAS
        )
        block_names += ["calibration", "redshift bias"]
        output_term = replace(term, block_names=(*SURVEY_BLOCK_NAMES, "redshift bias"))
    blocks |= {"population": ParameterBlock(population, POPULATION_PRIOR_SIGMAS)}
    blocks |= {"spectra calibration": calibration, "spectra selection": selection}

    def fine_tune_fold(scale: float, fold: tuple[int, Blocks, np.random.Generator]) -> tuple[Blocks, Array]:
        fold_index, fold_blocks, fold_rng = fold
        fitted, held_out = (
            spectra.sample[(fold_indices == fold_index) == is_held_out] for is_held_out in (False, True)
        )
        spectra_term = LikelihoodTerm(replace(spectra, sample=fitted), block_names, len(fitted))
        fold_blocks = fold_blocks | {"population": fold_blocks["population"].rescale_prior(scale)}
        fold_blocks = maximize_posterior(
            fold_blocks, [term, spectra_term], FINE_TUNING_STEP_COUNT, FINE_TUNING_LEARNING_RATE, fold_rng
        )
        validation = replace(spectra, sample=held_out[:MAX_VALIDATION_ROW_COUNT])
        return fold_blocks, _score_redshifts(spectra_term.gather_parameters(fold_blocks), validation)

    folds, best_log_densities = [blocks] * FOLD_COUNT, None
    with limit_threads(thread_count):
        for scale in FINE_TUNING_PRIOR_SCALES:
            tasks = zip(range(FOLD_COUNT), folds, rng.spawn(FOLD_COUNT), strict=True)
            folds, fold_scores = map(
                list, zip(*map_in_threads(functools.partial(fine_tune_fold, scale), tasks), strict=True)
            )
            log_densities, residuals = np.hstack(fold_scores)
            if best_log_densities is not None and not _is_significant_gain(log_densities - best_log_densities):
                break
            best_log_densities = log_densities
            fold_parameters = tuple(map(output_term.gather_parameters, folds))
            fit = replace(fit, fold_parameters=fold_parameters, prior_scale=scale, held_out_residuals=residuals)
    return fit


def fit_to_stars(parameters: Parameters, stars: ObservedCatalogue, rng: np.random.Generator) -> Parameters:
    """Fit the stellar locus to a survey's probable stars, whose calibration differs from that of its galaxies.

    Parameters
    ----------
    parameters
        The means of the priors: the stars, with the survey's calibration in the order of the bands of `stars`.
    stars
        The probable stars, with redshifts of 0.
    rng
        Draws the batches.
    """
    sigmas = {name: STAR_FINE_TUNING_PRIOR_SCALE * sigma for name, sigma in STAR_PRIOR_SIGMAS.items()}
    sigmas |= {name: CALIBRATION_PRIOR_SIGMAS[name] for name in ("zero_point", "log_floor")}
    term = LikelihoodTerm(stars, ["stars"], min(len(stars.sample), MAX_EFFECTIVE_SURVEY_ROW_COUNT))
    blocks = {"stars": ParameterBlock(parameters, sigmas)}
    return maximize_posterior(blocks, [term], STAR_STEP_COUNT, CALIBRATION_LEARNING_RATE, rng)["stars"].values


def _is_significant_gain(gains: Array) -> bool:
    """Apply the one-standard-error rule to the held-out galaxies' gains in log density."""
    return bool(gains.sum() > np.sqrt(np.square(gains).sum()))


def _create_catalogue_blocks(
    population: Parameters, catalogue: ObservedCatalogue, selection_scale: float
) -> tuple[ParameterBlock, ParameterBlock]:
    return (
        ParameterBlock(initialize_calibration(len(catalogue.band_order)), CALIBRATION_PRIOR_SIGMAS),
        ParameterBlock(initialize_selection(population), SELECTION_PRIOR_SIGMAS, selection_scale),
    )


def _score_redshifts(parameters: Parameters, spectra: ObservedCatalogue) -> Array:
    """Return each galaxy's log posterior density at its true ζ, and its mode minus that ζ, shape (2, rows)."""
    log_joint = compute_log_joint(parameters, spectra.response, spectra.sample)
    densities = np.exp(log_joint - logsumexp(log_joint, axis=1, keepdims=True) - LOG_ZETA_WIDTHS)
    rows, (nodes, fractions) = np.arange(len(densities)), find_interpolation_nodes(spectra.sample.zeta)
    at_truth = (1 - fractions) * densities[rows, nodes] + fractions * densities[rows, nodes + 1]
    return np.array(
        [np.log(at_truth + MIN_VALIDATION_DENSITY), ZETA_NODES[densities.argmax(axis=1)] - spectra.sample.zeta]
    )
