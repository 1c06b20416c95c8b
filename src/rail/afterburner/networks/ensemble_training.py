"""The ensemble training loop. It runs in the worker process, the only process that imports TensorFlow."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.networks.backend import CompiledTrainStep
from rail.afterburner.networks.layers import TrainedNetwork
from rail.afterburner.networks.tasks import (
    EpochShard,
    ExampleFactory,
    TrainingSchedule,
    TrainingTask,
    compute_learning_rates,
)
from rail.afterburner.utils.arrays import Array, iterate_slices
from rail.afterburner.utils.threads import limit_threads, run_concurrently

VALIDATION_BATCH_SIZE = 4096
MAX_LOSS_CURVE_ROWS = 1000  # Validation rows without early stopping, when their loss is only recorded.


def train_members(
    task_fields: dict[str, Any],
    members: Sequence[tuple[TrainingSchedule, Array, np.random.Generator]],
    shard_count: int,
    thread_count: int,
    draw_shard: Callable[[], EpochShard],
    get_examples: ExampleFactory,
) -> tuple[TrainedNetwork, ...]:
    """Train the members of an ensemble in lockstep, and return their networks.

    Parameters
    ----------
    task_fields, get_examples
        The fields of the `TrainingTask`, and its `example_factory`, which runs in the parent process because the
        training set is there.
    members
        For each network: its schedule, the (rows,) mask of its training rows, and its random generator.
    shard_count
        The number of shards in an epoch.
    thread_count
        The number of members that train concurrently.
    draw_shard
        Returns the next shard.
    """
    task = TrainingTask(**task_fields, example_factory=get_examples)
    train_step = CompiledTrainStep(task)
    trainers = [_MemberTrainer(train_step, task, schedule, mask, shard_count, rng) for schedule, mask, rng in members]
    shard = draw_shard()
    with limit_threads(thread_count):
        while active_trainers := [trainer for trainer in trainers if not trainer.is_done]:
            jobs = [functools.partial(trainer.train_on_shard, shard) for trainer in active_trainers]
            *_, shard = run_concurrently(*jobs, draw_shard)
    return tuple(trainer.to_trained_network() for trainer in trainers)


class _MemberTrainer:
    """Trains one network on the rows in `training_mask`, in `shard_count` shards per epoch."""

    def __init__(
        self,
        train_step: CompiledTrainStep,
        task: TrainingTask,
        schedule: TrainingSchedule,
        training_mask: Array,
        shard_count: int,
        rng: np.random.Generator,
    ) -> None:
        self._train_step = train_step
        self._task = task
        self._schedule = schedule
        self._training_mask = training_mask
        self._rng = rng
        self._state = train_step.create_train_state(rng)
        rows_per_shard = -(-int(training_mask.sum()) // shard_count)
        batch_size = min(schedule.batch_size, rows_per_shard)
        self._batches_shape = (-(-rows_per_shard // batch_size), batch_size)
        self._total_step_count = schedule.epoch_count * shard_count * self._batches_shape[0]
        self._completed_step_count = 0
        self._epoch_losses: list[float] = []
        self._loss_history: list[tuple[float, float]] = []
        self._validation_rows = np.flatnonzero(~training_mask)[
            : MAX_LOSS_CURVE_ROWS if schedule.early_stopping_epochs is None else None
        ]
        # Most validation sets fit in one batch, which the cache then builds only once.
        self._get_validation_batch = functools.lru_cache(1)(
            lambda *bounds: task.draw_examples(self._validation_rows[slice(*bounds)], None)
        )
        self._checkpoint_weights = self._state.weights.numpy()
        self._checkpoint_epoch = 0
        self._checkpoint_loss = np.inf if schedule.early_stopping_epochs is None else self._compute_validation_loss()

    @property
    def is_done(self) -> bool:
        """Whether all epochs have run or the early-stopping criterion is met."""
        completed_epochs = len(self._loss_history)
        return (
            completed_epochs == self._schedule.epoch_count
            or completed_epochs - self._checkpoint_epoch == self._schedule.early_stopping_epochs
        )

    def train_on_shard(self, shard: EpochShard) -> None:
        """Train on this member's rows of `shard`, repeating them cyclically to fill the last batch."""
        batches = np.resize(
            self._rng.permutation(np.flatnonzero(self._training_mask[shard.row_indices])), self._batches_shape
        )
        learning_rates = compute_learning_rates(
            self._schedule, self._completed_step_count + np.arange(len(batches)), self._total_step_count
        )
        self._epoch_losses.append(
            self._train_step.train_on_batches(
                self._state, shard.examples, batches, learning_rates, self._schedule, self._completed_step_count
            )
        )
        self._completed_step_count += len(batches)
        if shard.is_last_in_epoch:
            self._end_epoch()

    def to_trained_network(self) -> TrainedNetwork:
        """Return the network of the best epoch, or of the last epoch if `early_stopping_epochs` is None."""
        return self._train_step.layer_builder.to_trained_network(self._checkpoint_weights, np.array(self._loss_history))

    def _end_epoch(self) -> None:
        loss = self._compute_validation_loss()
        self._loss_history.append((float(np.mean(self._epoch_losses)), loss))
        self._epoch_losses.clear()
        if not np.isfinite(self._loss_history[-1]).all():
            raise InputError(
                f"The {self._task.name} network diverged in epoch {len(self._loss_history)}. Lower learning_rate."
            )
        if self._schedule.early_stopping_epochs is None or loss < self._checkpoint_loss:
            self._checkpoint_weights = self._state.weights.numpy()
            self._checkpoint_epoch = len(self._loss_history)
            self._checkpoint_loss = loss

    def _compute_validation_loss(self) -> float:
        weighted_loss_sum = 0.0
        for rows in iterate_slices(len(self._validation_rows), VALIDATION_BATCH_SIZE):
            batch = self._get_validation_batch(rows.start, rows.stop)
            weighted_loss_sum += self._train_step.evaluate_loss(self._state, batch) * batch.weights.sum()
        return float(weighted_loss_sum / self._task.weights[self._validation_rows].sum())
