"""Training of the population's networks on a new draw of simulated objects at every step."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rail.afterburner.adaptation.class_prior import CLASS_COUNT, GALAXY
from rail.afterburner.adaptation.noise_model import FluxErrorModel
from rail.afterburner.networks.layers import Architecture, InputScaler, Tensor, TrainedNetwork
from rail.afterburner.networks.mixture_density import MixtureDensityHead
from rail.afterburner.networks.tasks import LossFunction, TrainingSchedule, TrainingTask
from rail.afterburner.networks.trainer import train_ensemble
from rail.afterburner.pdfs.calibration import LogRedshiftGrid
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.population.classifier import CLASS_TRAINING_FRACTIONS, ObjectClassifier, build_class_network
from rail.afterburner.population.emulator import ARCHITECTURE, FOLD_INDICATORS, GAUSSIAN_COUNT, PopulationEmulator
from rail.afterburner.population.encoder import FluxEncoder
from rail.afterburner.population.simulation import GalaxySimulator
from rail.afterburner.population.spectral_fit import CalibratedPopulation
from rail.afterburner.utils.arrays import Array

ROWS_PER_EPOCH, VALIDATION_ROW_COUNT = 16_000, 200
BATCH_SIZE, EMULATOR_LEARNING_RATE, CLASSIFIER_LEARNING_RATE = 256, 0.008, 0.02
REDSHIFT_SAMPLE_SIZE = 5000
# Fractions of the examples for conditions that the survey's sample may lack.
BAND_DROPOUT_FRACTION, SHALLOWER_FRACTION, OTHER_MAGNITUDE_FRACTION = 0.08, 0.08, 0.05
MAGNITUDE_CHANGE_RANGE = (-3.0, 1.0)
MAX_DROPOUT_RATE = 0.4
PECULIAR_GALAXY_FRACTION, PECULIAR_LOG_FLUX_SCATTER = 0.03, 0.15
MODEL_OUTLIER_FRACTION = 0.005  # Examples with a random redshift, for the galaxies that the population lacks.


def fit_emulator(
    population: CalibratedPopulation,
    simulators: Sequence[GalaxySimulator],
    error_model: FluxErrorModel,
    unobserved_mask: Array,
    fold_hashes: tuple[Array, ...],
    example_count: int,
    rng: np.random.Generator,
) -> PopulationEmulator:
    """Train the emulator.

    Parameters
    ----------
    population, fold_hashes
        As in `PopulationEmulator`.
    simulators
        The simulator of the mean fit, followed by that of the fit without each fold, if there are spectra.
    error_model
        The survey's errors.
    unobserved_mask
        The unobserved bands of a sample of the survey, shape (rows, bands).
    example_count
        The total number of simulated galaxies to train on.
    rng
        The random generator.
    """
    sample, zeta = simulators[0].draw_galaxies(REDSHIFT_SAMPLE_SIZE, rng)
    encoder, redshift = FluxEncoder.fit(sample, error_model), np.expm1(zeta)
    head = MixtureDensityHead.fit(redshift, GAUSSIAN_COUNT, LogRedshiftGrid.from_redshifts(redshift, GridOptions()))

    def draw_examples(row_count: int, example_rng: np.random.Generator) -> tuple[Array, Array]:
        simulator_indices = example_rng.integers(len(simulators), size=row_count)
        counts = np.bincount(simulator_indices, minlength=len(simulators)).tolist()
        parts = [_draw_galaxies(*arguments, example_rng) for arguments in zip(simulators, counts, strict=True)]
        galaxies = _degrade_galaxies(
            Galaxies.concatenate_photometry([part[0] for part in parts]), error_model, unobserved_mask, example_rng
        )
        indicators = np.repeat((0.0, *FOLD_INDICATORS)[: len(counts)], counts)
        return encoder.encode_galaxies(galaxies, indicators), np.concatenate([part[1] for part in parts])

    scaler, network = _train_network(
        "population", ARCHITECTURE, head.compute_loss, draw_examples, example_count, EMULATOR_LEARNING_RATE, rng
    )
    return PopulationEmulator(population, encoder, scaler, head, network, fold_hashes, redshift.astype(np.float32))


def fit_classifier(
    bands: tuple[str, ...],
    simulators: Sequence[GalaxySimulator],
    error_model: FluxErrorModel,
    unobserved_mask: Array,
    example_count: int,
    rng: np.random.Generator,
) -> ObjectClassifier:
    """Train the classifier of galaxies, stars and quasars.

    Parameters
    ----------
    bands
        The name of each band.
    simulators
        The simulator of each class.
    error_model, unobserved_mask, example_count, rng
        As for `fit_emulator`.
    """
    encoder = FluxEncoder.fit(simulators[GALAXY].draw_galaxies(REDSHIFT_SAMPLE_SIZE, rng)[0], error_model)

    def draw_examples(row_count: int, example_rng: np.random.Generator) -> tuple[Array, Array]:
        counts = example_rng.multinomial(row_count, CLASS_TRAINING_FRACTIONS)
        parts = [_draw_galaxies(*arguments, example_rng)[0] for arguments in zip(simulators, counts, strict=True)]
        flux = parts[GALAXY].flux  # An object that fits no class is then most likely a galaxy.
        is_peculiar = example_rng.random((len(flux), 1)) < PECULIAR_GALAXY_FRACTION
        flux *= np.exp(is_peculiar * example_rng.normal(0, PECULIAR_LOG_FLUX_SCATTER, flux.shape))
        objects = _degrade_galaxies(Galaxies.concatenate_photometry(parts), error_model, unobserved_mask, example_rng)
        return encoder.encode_galaxies(objects, np.zeros(row_count)), np.repeat(np.arange(CLASS_COUNT), counts)

    return ObjectClassifier(
        bands,
        encoder,
        *_train_network(
            "class",
            build_class_network,
            _compute_class_loss,
            draw_examples,
            example_count,
            CLASSIFIER_LEARNING_RATE,
            rng,
        ),
    )


def _compute_class_loss(ops: Any, logits: Tensor, classes: Tensor) -> Tensor:
    return ops.sparse_categorical_crossentropy(classes[:, 0], logits, from_logits=True)


def _train_network(
    name: str,
    architecture: Architecture,
    loss: LossFunction,
    draw_examples: Callable[[int, np.random.Generator], tuple[Array, Array]],
    example_count: int,
    learning_rate: float,
    rng: np.random.Generator,
) -> tuple[InputScaler, TrainedNetwork]:
    """Train one network on `example_count` new examples, whose inputs and scalar targets `draw_examples` returns."""
    validation_seed = rng.integers(2**63)
    scaler = InputScaler.fit(draw_examples(REDSHIFT_SAMPLE_SIZE, rng)[0])

    def build_examples(rows: Array, example_rng: np.random.Generator | None) -> tuple[list[Array], list[Array]]:
        inputs, targets = draw_examples(len(rows), example_rng or np.random.default_rng(validation_seed))
        return [scaler(inputs)], [targets[:, None]]

    is_training_row = np.arange(ROWS_PER_EPOCH + VALIDATION_ROW_COUNT) < ROWS_PER_EPOCH
    task = TrainingTask(name, architecture, loss, build_examples, np.ones(len(is_training_row)))
    schedule = TrainingSchedule(-(-example_count // ROWS_PER_EPOCH), BATCH_SIZE, learning_rate, clip_norm=1.0)
    return scaler, train_ensemble(task, [schedule], is_training_row[:, None], rng)[0]


def _draw_galaxies(simulator: GalaxySimulator, row_count: int, rng: np.random.Generator) -> tuple[Galaxies, Array]:
    changes = rng.uniform(*MAGNITUDE_CHANGE_RANGE, row_count) * (rng.random(row_count) < OTHER_MAGNITUDE_FRACTION)
    galaxies, zeta = simulator.draw_galaxies(row_count, rng, changes)
    return galaxies, np.where(rng.random(row_count) < MODEL_OUTLIER_FRACTION, np.roll(zeta, 1), zeta)


def _degrade_galaxies(
    galaxies: Galaxies, error_model: FluxErrorModel, unobserved_mask: Array, rng: np.random.Generator
) -> Galaxies:
    """Give the galaxies the survey's unobserved bands, and give some of them further ones or more noise."""
    shallower_rows, dropout_rows = (
        np.flatnonzero(rng.random(len(galaxies)) < fraction) for fraction in (SHALLOWER_FRACTION, BAND_DROPOUT_FRACTION)
    )
    shallower = error_model.degrade_to_random_depths(galaxies[shallower_rows], rng)
    galaxies.flux[shallower_rows], galaxies.flux_errors[shallower_rows] = shallower.flux, shallower.flux_errors
    mask = unobserved_mask[rng.integers(len(unobserved_mask), size=len(galaxies))]
    dropout_rates = rng.uniform(0, MAX_DROPOUT_RATE, (len(dropout_rows), 1))
    mask[dropout_rows] |= rng.random(mask[dropout_rows].shape) < dropout_rates
    return replace(galaxies, flux=np.where(mask, np.nan, galaxies.flux))
