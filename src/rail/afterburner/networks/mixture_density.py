"""The mixture density network: its architecture, loss and Gaussian components."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import softmax

from rail.afterburner.networks.layers import Architecture, LayerBuilder, Tensor, add_dense_stack, compute_softplus
from rail.afterburner.networks.tasks import TrainingSchedule
from rail.afterburner.pdfs.calibration import LogRedshiftGrid
from rail.afterburner.pdfs.gaussians import MIN_SIGMA_GRID_STEPS
from rail.afterburner.utils.arrays import Array

REFERENCE_TRAINING_SET_SIZE = 10_000
ERROR_JITTER = 0.05  # The scatter that training adds to the logarithm of each photometric error.


def build_schedule(row_count: int, learning_rate: float, weight_decay: float) -> TrainingSchedule:
    """Build the training schedule of one network, scaled to the size of the training set.

    Parameters
    ----------
    row_count, learning_rate
        The number of training rows, and Adam's peak learning rate.
    weight_decay
        The weight decay for a training set of `REFERENCE_TRAINING_SET_SIZE` rows.
    """
    relative_size = row_count / REFERENCE_TRAINING_SET_SIZE
    return TrainingSchedule(
        epoch_count=int(np.clip(120 * relative_size**-0.6, 12, 200)),
        batch_size=int(np.clip(row_count // 40, 32, 512)),
        learning_rate=learning_rate,
        weight_decay=weight_decay / max(relative_size, 0.2),
        clip_norm=1.0,
    )


def build_mixture_architecture(hidden_layers: Sequence[int], component_count: int) -> Architecture:
    """Build the network that maps a galaxy's inputs to the raw weights, means and widths of its Gaussians.

    Parameters
    ----------
    hidden_layers, component_count
        The widths of the hidden layers, and the number of Gaussians.
    """

    def build_network(layers: LayerBuilder, x: Tensor) -> Tensor:
        hidden = add_dense_stack(layers, "hidden", x, hidden_layers, "silu")
        return layers.add_dense("output", hidden, 3 * component_count, zeros=True)

    return build_network


@dataclass(frozen=True)
class MixtureDensityHead:
    """The decoder of a network's output into a Gaussian mixture in ln(1 + z).

    Attributes
    ----------
    initial_means
        The component means for an output of zeros: evenly spaced quantiles of the training ln(1 + z).
    log_redshift_scale
        The scale of the mean and width outputs, in ln(1 + z).
    min_width
        The minimum standard deviation of a component, in ln(1 + z).
    """

    initial_means: Array
    log_redshift_scale: float
    min_width: float

    @classmethod
    def fit(cls, redshift: Array, component_count: int, grid: LogRedshiftGrid) -> Self:
        """Fit the initial means and the scale to the training redshifts.

        Parameters
        ----------
        redshift
            The training redshifts, shape (rows,).
        component_count
            The number of Gaussians.
        grid
            The working grid, whose step sets the minimum width.
        """
        log_redshift = np.log1p(redshift)
        initial_means = np.quantile(log_redshift, (np.arange(component_count) + 0.5) / component_count).astype(
            np.float32
        )
        return cls(initial_means, max(float(log_redshift.std()), grid.log_step), MIN_SIGMA_GRID_STEPS * grid.log_step)

    def _split_output(self, output: Tensor, softplus: Any) -> tuple[Tensor, Tensor, Tensor]:
        component_count = len(self.initial_means)
        means = output[:, component_count : 2 * component_count] * self.log_redshift_scale + self.initial_means
        return (
            output[:, :component_count],
            means,
            softplus(output[:, 2 * component_count :] - 1) * self.log_redshift_scale + self.min_width,
        )

    def compute_loss(self, ops: Any, output: Tensor, log_redshift: Tensor) -> Tensor:
        """Compute the negative log-likelihood of each row, up to a constant.

        Parameters
        ----------
        ops
            The tensor operations of the training backend.
        output
            The network output, shape (rows, 3 * components).
        log_redshift
            The true ln(1 + z), shape (rows, 1).
        """
        logits, means, widths = self._split_output(output, ops.softplus)
        return -_compute_log_density(ops, logits, means, widths, log_redshift)

    def compute_noisy_label_loss(
        self, ops: Any, output: Tensor, labels: Tensor, errors: Tensor, log_wrong_odds: Tensor
    ) -> Tensor:
        """Compute the negative log-likelihood of labels that have errors and may be wrong, up to a constant.

        Parameters
        ----------
        ops, output
            As for `compute_loss`.
        labels, errors
            The measured ln(1 + z) and its standard deviation, shape (rows, 1).
        log_wrong_odds
            The log of the density of wrong labels at each label, times the odds of being wrong, shape (rows, 1).
        """
        logits, means, widths = self._split_output(output, ops.softplus)
        log_densities = _compute_log_density(ops, logits, means, ops.sqrt(widths**2 + errors**2), labels)
        wrong_terms = log_wrong_odds[:, 0] + 0.5 * math.log(2 * math.pi)
        return -wrong_terms - ops.softplus(log_densities - wrong_terms)

    def decode_components(self, output: Array) -> Array:
        """Decode the weights, means and widths of the Gaussians, shape (3, rows, components).

        Parameters
        ----------
        output
            The network output, shape (rows, 3 * components).
        """
        logits, means, widths = self._split_output(output, compute_softplus)
        return np.stack([softmax(logits.T.copy(), axis=0).T, means, widths])


def _compute_log_density(ops: Any, logits: Tensor, means: Tensor, widths: Tensor, values: Tensor) -> Tensor:
    """Compute the log of √(2π) times the mixture's density."""
    return ops.logsumexp(
        ops.log_softmax(logits) - ops.log(widths) - 0.5 * ops.square((values - means) / widths), axis=1
    )
