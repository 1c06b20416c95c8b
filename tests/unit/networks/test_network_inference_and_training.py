"""The inference kernel and the trainer, compared with Keras, and training schedules and early stopping."""

from dataclasses import replace

import numpy as np
import pytest

from rail.afterburner.estimators.neighbours import neznet, sharpener
from rail.afterburner.estimators.neighbours.options import NezNetOptions, SharpenerOptions
from rail.afterburner.estimators.nnc import model as nnc
from rail.afterburner.estimators.nnc.options import NNCOptions
from rail.afterburner.estimators.refiner.options import RefinerOptions
from rail.afterburner.networks import backend
from rail.afterburner.networks.tasks import (
    TrainingSchedule,
    TrainingTask,
    compute_learning_rates,
    compute_mean_squared_error,
)
from rail.afterburner.networks.trainer import train_ensemble

ARCHITECTURES = {
    "published NNC": (nnc.build_nnc_architecture(NNCOptions.from_keywords(preset="paper"), 2), [(11,)]),
    "NNC": (nnc.build_nnc_architecture(NNCOptions(), 1), [(30,)]),
    "odd widths": (nnc.build_nnc_architecture(NNCOptions(hidden_layers=(7, 1, 5), activation="relu"), 1), [(3,)]),
    "Refiner": (RefinerOptions().architecture, [(25,)]),
    "edge convolution": (neznet.build_neznet_architecture(NezNetOptions()), [(1, 9), (30, 9)]),
    "one neighbour": (neznet.build_neznet_architecture(NezNetOptions(units=5)), [(1, 9), (1, 9)]),
    "deep set": (neznet.build_neznet_architecture(NezNetOptions(architecture="deep_set")), [(1, 9), (30, 9)]),
    "Sharpener": (sharpener.build_sharpener_architecture(SharpenerOptions()), [(60, 21)]),
}


@pytest.mark.parametrize("architecture_name", ARCHITECTURES)
def test_network_predict_for_each_architecture_matches_keras(architecture_name):
    architecture, shapes = ARCHITECTURES[architecture_name]
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=(500, *shape)).astype(np.float32) for shape in shapes]
    model, layers = backend.build_keras_model(architecture, inputs)
    model.set_weights([rng.normal(size=w.shape) / np.sqrt(len(w)) for w in model.get_weights()])
    network = layers.to_trained_network(
        np.concatenate([np.ravel(variable) for variable in layers.variables]), np.empty((0, 2))
    )
    kernel_output = network.predict(architecture, *inputs)
    np.testing.assert_allclose(kernel_output, model(inputs), atol=2e-5)
    for rows in (slice(7, 8), slice(101, 500)):
        np.testing.assert_array_equal(network.predict(architecture, *(x[rows] for x in inputs)), kernel_output[rows])


def test_training_schedule_with_paper_preset_matches_published_values():
    schedule = NNCOptions.from_keywords(preset="paper").schedule
    assert (schedule.batch_size, schedule.early_stopping_epochs) == (1000, 25)
    np.testing.assert_allclose(compute_learning_rates(schedule, np.array([0, 3500, 7000]), 10**6), [5e-3, 5e-4, 5e-5])


def test_train_ensemble_with_early_stopping_restores_best_weights_for_any_thread_count(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 20)).astype(np.float32)
    y = x[:, :1] + rng.normal(size=(200, 1))
    architecture = nnc.build_nnc_architecture(NNCOptions(), 1)
    task = TrainingTask(
        "test", architecture, compute_mean_squared_error, lambda rows, _: ([x[rows]], [y[rows]]), np.ones(200)
    )
    training_masks = np.arange(200)[:, None] % 3 != np.arange(3)
    runs = []
    for thread_count in ("1", "2"):
        monkeypatch.setenv("OMP_NUM_THREADS", thread_count)
        runs.append(
            train_ensemble(
                task,
                [TrainingSchedule(500, 32, 0.01, 0, early_stopping_epochs=6)] * 3,
                training_masks,
                np.random.default_rng(1),
            )
        )
    for network, repeated_network, is_training_row in zip(*runs, training_masks.T, strict=True):
        losses = network.loss_history[:, 1]
        assert len(losses) == losses.argmin() + 7
        assert np.mean((network.predict(architecture, x) - y)[~is_training_row] ** 2) == pytest.approx(
            losses.min(), rel=1e-4
        )
        np.testing.assert_array_equal(network.predict(architecture, x), repeated_network.predict(architecture, x))


def test_train_on_batches_with_weight_decay_and_clipping_matches_keras_adamw():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 4)).astype(np.float32), rng.normal(size=(60, 1)).astype(np.float32)
    architecture = nnc.build_nnc_architecture(NNCOptions(hidden_layers=(5,), calibrate=False), 1)
    task = TrainingTask(
        "test", architecture, compute_mean_squared_error, lambda rows, _: ([x[rows]], [y[rows]]), np.ones(60)
    )
    train_step, batches = backend.CompiledTrainStep(task), np.arange(60).reshape(6, 10)
    train_state, schedule = (
        train_step.create_train_state(rng),
        TrainingSchedule(1, 10, 0.01, weight_decay=0.3, clip_norm=0.5),
    )
    model, layers = backend.build_keras_model(architecture, [x])
    for variable, values in zip(layers.variables, layers.unpack_weights(train_state.weights), strict=True):
        variable.assign(values)
    model.compile(backend.keras.optimizers.AdamW(0.01, weight_decay=0.3, global_clipnorm=0.5), "mse", run_eagerly=True)
    for rows in batches:
        model.train_on_batch([x[rows]], y[rows])
    for completed_steps in (0, 3):
        examples = task.draw_examples(np.arange(60), None)
        train_step.train_on_batches(
            train_state,
            examples,
            batches[completed_steps : completed_steps + 3],
            np.full(3, 0.01),
            schedule,
            completed_steps,
        )
    np.testing.assert_allclose(train_state.weights, np.concatenate([np.ravel(v) for v in layers.variables]), atol=1e-5)


def test_train_ensemble_with_xla_and_unequal_weights_matches_training_without_it():
    rng = np.random.default_rng(0)
    x, y, weights = rng.normal(size=(70, 4)), rng.normal(size=(70, 1)), rng.exponential(size=70)
    architecture = nnc.build_nnc_architecture(NNCOptions(hidden_layers=(5,), calibrate=False), 1)
    task = TrainingTask("test", architecture, compute_mean_squared_error, lambda r, _: ([x[r]], [y[r]]), weights)
    schedule, training_mask = TrainingSchedule(3, 11, 0.02), np.arange(70)[:, None] >= 10
    expected, actual = (
        train_ensemble(replace(task, uses_xla=uses_xla), [schedule], training_mask, np.random.default_rng(1))[0]
        for uses_xla in (False, True)
    )
    np.testing.assert_allclose(actual.loss_history, expected.loss_history, rtol=1e-4)
    np.testing.assert_allclose(actual.predict(architecture, x), expected.predict(architecture, x), atol=1e-4)
