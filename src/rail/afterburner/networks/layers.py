"""The layer interface on which architectures are defined, and inference with trained networks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from rail.afterburner.networks.program import InferenceProgram
from rail.afterburner.utils.arrays import Array, check_model_consistency

type Tensor = Any
"""A Keras tensor in training, or a `SymbolicTensor` in inference. Both support + and −, broadcast over neighbours."""


class LayerBuilder(Protocol):
    """The layers available to an architecture. Calls of `add_dense` with the same name share their weights."""

    def add_dense(self, name: str, x: Tensor, units: int, activation: str = "linear", *, zeros: bool = False) -> Tensor:
        """Add a fully connected layer on the last axis, and return its output.

        Parameters
        ----------
        name
            The key of the layer's weights.
        x
            The input tensor.
        units
            The output width.
        activation
            "linear", "relu", "silu" or "selu".
        zeros
            Whether to initialize the kernel to zero for training.
        """

    def add_activation(self, x: Tensor, activation: str) -> Tensor:
        """Add an elementwise activation, and return its output.

        Parameters
        ----------
        x
            The input tensor.
        activation
            "relu", "silu" or "selu".
        """


type Architecture = Callable[..., Tensor]
"""A function from `LayerBuilder` and the input tensors to one output tensor."""


def add_dense_stack(layers: LayerBuilder, name: str, x: Tensor, widths: Sequence[int], activation: str) -> Tensor:
    """Add a sequence of dense layers, and return the output of the last.

    Parameters
    ----------
    layers
        The builder to add them to.
    name
        The prefix of the layer names, which are `{name}_0`, `{name}_1` and so on.
    x
        The input tensor.
    widths
        The number of units in each layer.
    activation
        The activation of every layer.
    """
    for depth, units in enumerate(widths):
        x = layers.add_dense(f"{name}_{depth}", x, units, activation)
    return x


def compute_softplus(x: Array) -> Array:
    """Return ln(1 + exp(x)), several times faster than `numpy.logaddexp`.

    Parameters
    ----------
    x
        An array of any shape.
    """
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


@dataclass(frozen=True)
class TrainedNetwork:
    """The parameters and loss history of one trained network.

    Attributes
    ----------
    kernels, biases
        The weight matrix, shape (inputs, units), and the biases, shape (units,), by layer name.
    loss_history
        The training and validation losses, shape (epochs, 2).
    """

    kernels: dict[str, Array]
    biases: dict[str, Array]
    loss_history: Array

    def predict(self, architecture: Architecture, *inputs: Array) -> Array:
        """Return the network's output. The result for a row is independent of the other rows in the batch.

        Parameters
        ----------
        architecture
            The function that defined the network in training.
        *inputs
            The input arrays, each of shape (rows, features) or (rows, neighbours or 1, features).
        """
        program = InferenceProgram(self.kernels, self.biases, inputs)
        return program.run(architecture(program, *program.read_inputs()))


@dataclass(frozen=True)
class InputScaler:
    """Standardises a network's inputs, and clips them to ±8 standard deviations to bound the effect of outliers."""

    means: Array
    scales: Array

    @classmethod
    def fit(cls, values: Array) -> "InputScaler":
        """Fit the mean and standard deviation of each feature.

        Parameters
        ----------
        values
            The training inputs, shape (..., features).
        """
        flat = values.reshape(-1, values.shape[-1]).astype(float)
        return cls(flat.mean(axis=0).astype(np.float32), np.maximum(flat.std(axis=0), 1e-4).astype(np.float32))

    def __call__(self, values: Array) -> Array:
        check_model_consistency(values.shape[-1] == len(self.means), "network inputs")
        scaled = values.astype(np.float32, copy=False) - self.means
        scaled /= self.scales
        return np.clip(scaled, -8, 8, out=scaled)


def predict_members(networks: Sequence[TrainedNetwork], architecture: Architecture, values: Array) -> list[Array]:
    """Return the output of each ensemble member.

    Parameters
    ----------
    networks
        The ensemble members.
    architecture
        The function that defined them in training.
    values
        The inputs, shape (rows, features).
    """
    column_major = np.asfortranarray(values)  # The kernel's layout, which avoids one copy per network.
    return [network.predict(architecture, column_major) for network in networks]


def average_member_outputs(outputs: Sequence[Array], member_mask: Array) -> Array:
    """Return each row's mean output over its selected ensemble members, or zero if none is selected.

    Parameters
    ----------
    outputs
        The output of each member, shape (rows, ...).
    member_mask
        The members to average for each row, such as its out-of-bag members, shape (rows, members).
    """
    member_weights = (member_mask / np.maximum(member_mask.sum(axis=1, keepdims=True), 1)).astype(outputs[0].dtype)
    return np.add.reduce([(output.T * weight).T for output, weight in zip(outputs, member_weights.T, strict=True)])
