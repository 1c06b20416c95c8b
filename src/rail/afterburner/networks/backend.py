"""The Keras and TensorFlow training backend. Only the worker process imports this module."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from rail.afterburner.networks.layers import Architecture, Tensor, TrainedNetwork
from rail.afterburner.networks.tasks import ExampleBatch, TrainingSchedule, TrainingTask
from rail.afterburner.utils.arrays import Array

ADAM_BETA_1, ADAM_BETA_2, ADAM_EPSILON = 0.9, 0.999, 1e-7  # The Keras defaults.
XLA_BATCH_PART_COUNT = 2  # It is fixed, so that the sums do not depend on the number of threads.


class KerasLayerBuilder:
    """The Keras implementation of `LayerBuilder`."""

    def __init__(self) -> None:
        self.layers_by_name: dict[str, keras.layers.Dense] = {}
        self.zero_initialized_names: set[str] = set()

    def add_dense(self, name: str, x: Tensor, units: int, activation: str = "linear", *, zeros: bool = False) -> Tensor:
        if name not in self.layers_by_name:
            self.layers_by_name[name] = keras.layers.Dense(units, activation, kernel_initializer="zeros", name=name)
        if zeros:
            self.zero_initialized_names.add(name)
        return self.layers_by_name[name](x)

    def add_activation(self, x: Tensor, activation: str) -> Tensor:
        return keras.layers.Activation(activation)(x)

    @property
    def variables(self) -> list[keras.Variable]:
        """The kernel and bias of each layer, in the order of the flat weight vector."""
        return [variable for layer in self.layers_by_name.values() for variable in (layer.kernel, layer.bias)]

    def draw_initial_weights(self, rng: np.random.Generator) -> Array:
        """Return a flat weight vector of LeCun-normal kernels (zero for `zero_initialized_names`) and zero biases.

        Parameters
        ----------
        rng
            The generator of the initializers' seeds.
        """
        parts = []
        for name, layer in self.layers_by_name.items():
            initializer = keras.initializers.LecunNormal(seed=int(rng.integers(2**31)))
            parts += [
                np.ravel(initializer(layer.kernel.shape)) * (name not in self.zero_initialized_names),
                np.zeros(layer.bias.shape),
            ]
        return np.concatenate(parts, dtype=np.float32)

    def unpack_weights(self, weights: Tensor) -> list[Tensor]:
        """Split a flat weight vector into one tensor for each of the `variables`.

        Parameters
        ----------
        weights
            The flat weight vector.
        """
        shapes = [variable.shape for variable in self.variables]
        parts = tf.split(weights, [math.prod(shape) for shape in shapes])
        return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]

    def to_trained_network(self, weights: Tensor, loss_history: Array) -> TrainedNetwork:
        """Convert a flat weight vector to a `TrainedNetwork`.

        Parameters
        ----------
        weights
            The flat weight vector.
        loss_history
            The training and validation losses, shape (epochs, 2).
        """
        values = [part.numpy() for part in self.unpack_weights(weights)]
        kernels = dict(zip(self.layers_by_name, values[::2], strict=True))
        return TrainedNetwork(kernels, dict(zip(self.layers_by_name, values[1::2], strict=True)), loss_history)


def build_keras_model(architecture: Architecture, inputs: Sequence[Array]) -> tuple[keras.Model, KerasLayerBuilder]:
    """Build a Keras model, and return it with the builder that holds its layers.

    Parameters
    ----------
    architecture
        The function that defines the network.
    inputs
        Example input arrays. Only their shapes after the row axis are used.
    """
    layer_builder = KerasLayerBuilder()
    symbolic_inputs = [keras.Input(array.shape[1:]) for array in inputs]
    return keras.Model(symbolic_inputs, architecture(layer_builder, *symbolic_inputs)), layer_builder


class TrainState(NamedTuple):
    """The training state of one network: its flat weight vector and Adam's first and second moment estimates."""

    weights: tf.Variable
    first_moment: tf.Variable
    second_moment: tf.Variable


class CompiledTrainStep:
    """The loss and training graphs of a Keras model, traced once and called concurrently by all ensemble members.

    One graph call runs many steps. `keras.Model.fit` would return to Python after every step, which takes longer than
    the step and holds the GIL that the other members' threads need. With a flat weight vector, the Adam update is one
    operation.

    Parameters
    ----------
    task
        The architecture, loss and example factory.
    """

    def __init__(self, task: TrainingTask) -> None:
        inputs, targets = task.example_factory(np.arange(1), None)
        self._loss = task.loss
        self._xla_gradient = (
            tf.function(self._compute_gradient, autograph=False, jit_compile=True) if task.uses_xla else None
        )
        self._model, self.layer_builder = build_keras_model(task.architecture, inputs)
        state, scalar_spec = self.create_train_state(np.random.default_rng(0)), tf.TensorSpec([])
        example_specs = ExampleBatch(
            inputs=[tf.TensorSpec([None, *array.shape[1:]]) for array in inputs],
            targets=[tf.TensorSpec([None, *array.shape[1:]]) for array in targets],
            weights=tf.TensorSpec([None]),
        )
        step_specs = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None]), scalar_spec, scalar_spec, scalar_spec
        # Tracing in the calling thread means that the members' threads share no mutable tracing state.
        self._loss_graph = tf.function(self._compute_mean_loss, autograph=False).get_concrete_function(
            state.weights, example_specs
        )
        self._training_graph = tf.function(self._run_steps, autograph=False).get_concrete_function(
            state, example_specs, *step_specs
        )

    def create_train_state(self, rng: np.random.Generator) -> TrainState:
        """Return a state with random initial weights and zero moment estimates.

        Parameters
        ----------
        rng
            The generator for weight initialization.
        """
        weights = self.layer_builder.draw_initial_weights(rng)
        return TrainState(tf.Variable(weights), tf.Variable(0 * weights), tf.Variable(0 * weights))

    def evaluate_loss(self, state: TrainState, examples: ExampleBatch) -> float:
        """Return the weighted mean loss.

        Parameters
        ----------
        state
            The state of the network to evaluate.
        examples
            The inputs, targets and sample weights.
        """
        return float(self._loss_graph(state.weights, examples))

    def train_on_batches(
        self,
        state: TrainState,
        examples: ExampleBatch,
        batches: Array,
        learning_rates: Array,
        schedule: TrainingSchedule,
        completed_step_count: int,
    ) -> float:
        """Run one Adam step per batch, and return the mean of the batch losses.

        Parameters
        ----------
        state
            The training state, which is updated in place.
        examples
            The inputs, targets and sample weights.
        batches
            Row indices into `examples`, shape (steps, batch size).
        learning_rates
            The learning rate of each step, shape (steps,).
        schedule
            The source of `weight_decay` and `clip_norm`.
        completed_step_count
            The number of earlier steps, for Adam's bias correction.
        """
        scalars = np.array([completed_step_count, schedule.weight_decay, schedule.clip_norm], np.float32)
        return float(
            self._training_graph(state, examples, batches.astype(np.int32), learning_rates.astype(np.float32), *scalars)
        )

    def _compute_mean_loss(self, weights: Tensor, examples: ExampleBatch) -> Tensor:
        values = list(zip(self.layer_builder.variables, self.layer_builder.unpack_weights(weights), strict=True))
        with keras.StatelessScope(values):
            losses = self._loss(keras.ops, self._model(examples.inputs), *examples.targets)
        return tf.reduce_sum(losses * examples.weights) / tf.reduce_sum(examples.weights)

    def _compute_gradient(self, weights: Tensor, examples: ExampleBatch) -> tuple[Tensor, Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss = self._compute_mean_loss(weights, examples)
        return loss, tape.gradient(loss, weights)

    def _compute_batch_gradient(self, weights: Tensor, examples: ExampleBatch, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weighted mean loss of the `rows` of `examples`, and its gradient."""

        def gather_examples(rows: Tensor) -> ExampleBatch:
            batch: ExampleBatch = tf.nest.map_structure(lambda values: tf.gather(values, rows), examples)
            return batch

        if self._xla_gradient is None:
            return self._compute_gradient(weights, gather_examples(rows))
        parts = [gather_examples(rows[index::XLA_BATCH_PART_COUNT]) for index in range(XLA_BATCH_PART_COUNT)]
        losses, gradients = zip(*(self._xla_gradient(weights, part) for part in parts), strict=True)
        weight_sums = tf.stack([tf.reduce_sum(part.weights) for part in parts])
        fractions = weight_sums / tf.reduce_sum(weight_sums)
        return tf.tensordot(fractions, tf.stack(losses), 1), tf.tensordot(fractions, tf.stack(gradients), 1)

    def _run_steps(
        self,
        state: TrainState,
        examples: ExampleBatch,
        batches: Tensor,
        learning_rates: Tensor,
        completed_step_count: Tensor,
        weight_decay: Tensor,
        clip_norm: Tensor,
    ) -> Tensor:
        def run_step(index: Tensor, total_loss: Tensor) -> tuple[Tensor, Tensor]:
            learning_rate, weights = learning_rates[index], state.weights.read_value()
            loss, gradient = self._compute_batch_gradient(weights, examples, batches[index])
            state.weights.assign(weights * (1 - learning_rate * weight_decay))  # Decoupled, as in AdamW.
            step_number = completed_step_count + tf.cast(index + 1, tf.float32)
            tf.raw_ops.ResourceApplyAdam(
                var=state.weights.handle,
                m=state.first_moment.handle,
                v=state.second_moment.handle,
                beta1_power=ADAM_BETA_1**step_number,
                beta2_power=ADAM_BETA_2**step_number,
                lr=learning_rate,
                beta1=ADAM_BETA_1,
                beta2=ADAM_BETA_2,
                epsilon=ADAM_EPSILON,
                grad=gradient * tf.minimum(1.0, clip_norm / tf.norm(gradient)),
            )
            return index + 1, total_loss + loss

        step_count = tf.shape(learning_rates)[0]
        total_loss = tf.while_loop(lambda index, _: index < step_count, run_step, (0, 0.0), parallel_iterations=1)[1]
        return total_loss / tf.cast(step_count, tf.float32)
