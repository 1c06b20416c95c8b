"""Ensemble training. The calling process draws the examples, and a worker process runs the gradient steps.

Jittering the examples takes nearly as long as training on them, so the members run each epoch in lockstep and select
their rows from one shared draw.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rail.afterburner.networks.layers import TrainedNetwork
from rail.afterburner.networks.tasks import EpochShard, TrainingSchedule, TrainingTask
from rail.afterburner.networks.worker import call_in_worker
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.threads import get_thread_count

ROWS_PER_SHARD = 16_384  # A shard's examples occupy 80 MB at 60 neighbours per row.

log = logging.getLogger(__name__)


def train_ensemble(
    task: TrainingTask, schedules: Sequence[TrainingSchedule], in_bag_mask: Array, rng: np.random.Generator
) -> tuple[TrainedNetwork, ...]:
    """Train one network per schedule, and return the networks in the same order.

    Parameters
    ----------
    task
        The architecture, loss, examples and sample weights.
    schedules
        The hyperparameters of each member.
    in_bag_mask
        The training rows of each member, shape (rows, members). A member is validated on its remaining rows.
    rng
        The generator for initialization, shuffling and jitter.
    """
    rows = np.flatnonzero(in_bag_mask.any(axis=1))
    shard_count = -(-len(rows) // max(ROWS_PER_SHARD, 2 * max(schedule.batch_size for schedule in schedules)))
    log.info("Training %d %s networks", len(schedules), task.name)
    arguments = {
        "task_fields": {name: value for name, value in vars(task).items() if name != "example_factory"},
        "members": list(zip(schedules, in_bag_mask.T, rng.spawn(len(schedules)), strict=True)),
        "shard_count": shard_count,
        "thread_count": get_thread_count(),
    }
    callbacks: dict[str, Callable[..., Any]] = {
        "draw_shard": _generate_shards(task, rows, shard_count, rng).__next__,
        "get_examples": task.example_factory,
    }
    networks: tuple[TrainedNetwork, ...] = call_in_worker(
        "rail.afterburner.networks.ensemble_training:train_members", arguments, callbacks
    )
    return networks


def _generate_shards(
    task: TrainingTask, rows: Array, shard_count: int, rng: np.random.Generator
) -> Iterator[EpochShard]:
    """Yield shards indefinitely. Each epoch shuffles `rows` and splits them into `shard_count` shards."""
    while True:
        for shard_number, shard_rows in enumerate(np.array_split(rng.permutation(rows), shard_count), 1):
            yield EpochShard(shard_rows, task.draw_examples(shard_rows, rng), shard_number == shard_count)
