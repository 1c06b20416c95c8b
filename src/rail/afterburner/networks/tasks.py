"""Training tasks, schedules and loss functions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rail.afterburner.networks.layers import Architecture, Tensor
from rail.afterburner.utils.arrays import Array

WARM_UP_FRACTION = 0.03  # The fraction of the steps in the linear warm-up of a cosine schedule.

type ExampleFactory = Callable[[Array, np.random.Generator | None], tuple[Sequence[Array], Sequence[Array]]]
"""Maps row indices to their inputs and targets. The second argument is the generator for jitter in training, and None
in validation."""

type LossFunction = Callable[..., Tensor]
"""Maps `keras.ops`, the network output and the targets to the loss of each row."""


@dataclass(frozen=True)
class TrainingSchedule:
    """The hyperparameters of the Adam optimizer and the training loop.

    Attributes
    ----------
    decay_steps
        The number of steps in which the learning rate decays by a factor of 10. With 0 it is constant. With None it has
        a linear warm-up and a cosine decay to zero over `epoch_count` epochs.
    early_stopping_epochs
        Stop after this many epochs without a lower validation loss, and restore the best weights. With None, run all
        epochs and keep the last weights, so that the validation rows do not influence the network.
    weight_decay
        The decoupled weight decay coefficient, as in AdamW.
    clip_norm
        The maximum global L2 norm of the gradient.
    """

    epoch_count: int
    batch_size: int
    learning_rate: float
    decay_steps: int | None = None
    early_stopping_epochs: int | None = None
    weight_decay: float = 0.0
    clip_norm: float = np.inf


class ExampleBatch(NamedTuple):
    """The inputs, targets and sample weights of a set of rows, all float32."""

    inputs: list[Tensor]
    targets: list[Tensor]
    weights: Tensor


@dataclass(frozen=True)
class EpochShard:
    """One part of an epoch: shuffled `row_indices` and a new random draw of their `examples`."""

    row_indices: Array
    examples: ExampleBatch
    is_last_in_epoch: bool


@dataclass(frozen=True)
class TrainingTask:
    """The learning problem of an ensemble.

    Attributes
    ----------
    weights
        The sample weight of every row.
    uses_xla
        Whether XLA compiles the gradient, which is then evaluated on the parts of each batch concurrently. The
        compilation takes seconds, so this suits one network that is trained for thousands of steps.
    """

    name: str
    architecture: Architecture
    loss: LossFunction
    example_factory: ExampleFactory
    weights: Array
    uses_xla: bool = False

    def draw_examples(self, rows: Array, rng: np.random.Generator | None) -> ExampleBatch:
        """Return the float32 inputs, targets and sample weights of the selected rows.

        Parameters
        ----------
        rows
            The row indices.
        rng
            The generator for jittering training examples, or None for validation examples.
        """
        inputs, targets = self.example_factory(rows, rng)
        return ExampleBatch(
            inputs=[array.astype(np.float32, copy=False) for array in inputs],
            targets=[array.astype(np.float32, copy=False) for array in targets],
            weights=self.weights[rows].astype(np.float32),
        )


def compute_learning_rates(schedule: TrainingSchedule, step_indices: Array, total_step_count: int) -> Array:
    """Return the learning rate at each step.

    Parameters
    ----------
    schedule
        The source of `learning_rate` and `decay_steps`.
    step_indices
        The zero-based indices of the steps.
    total_step_count
        The number of steps in the whole training run.
    """
    if schedule.decay_steps is None:
        warm_up = np.minimum((step_indices + 1) / (WARM_UP_FRACTION * total_step_count), 1)
        return schedule.learning_rate * warm_up * (1 + np.cos(np.pi * step_indices / total_step_count)) / 2
    return schedule.learning_rate * 0.1 ** (step_indices / (schedule.decay_steps or np.inf))


def compute_binary_cross_entropy(ops: Any, logits: Tensor, labels: Tensor) -> Tensor:
    """Return the binary cross-entropy, averaged over the last axis.

    Parameters
    ----------
    ops
        The `keras.ops` module.
    logits, labels
        The network outputs before the sigmoid, and the target probabilities, with the same shape.
    """
    return ops.mean(ops.binary_crossentropy(labels, logits, from_logits=True), axis=-1)


def compute_mean_squared_error(ops: Any, output: Tensor, targets: Tensor) -> Tensor:
    """Return the squared error, averaged over the last axis.

    Parameters
    ----------
    ops
        The `keras.ops` module.
    output, targets
        The network outputs and their target values, with the same shape.
    """
    return ops.mean(ops.square(output - targets), axis=-1)
