"""Inference without TensorFlow: an architecture is traced into instructions, which one kernel executes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from rail.afterburner.networks import interpreter
from rail.afterburner.utils.arrays import Array, check_model_consistency


@dataclass(frozen=True)
class SymbolicTensor:
    """A tensor of an `InferenceProgram`, stored in `width` memory slots from `first_slot`.

    It is recomputed for each neighbour if `is_per_neighbour`, and otherwise once per row.
    """

    program: "InferenceProgram"
    first_slot: int
    width: int
    is_per_neighbour: bool

    def __add__(self, other: "SymbolicTensor") -> "SymbolicTensor":
        return self.program.add_binary_operation(interpreter.OP_ADD, self, other)

    def __sub__(self, other: "SymbolicTensor") -> "SymbolicTensor":
        return self.program.add_binary_operation(interpreter.OP_SUBTRACT, self, other)


class InferenceProgram:
    """The inference implementation of `LayerBuilder`.

    Parameters
    ----------
    kernels, biases
        The trained parameters, by layer name.
    arrays
        The inputs, each of shape (rows, features) or (rows, neighbours or 1, features).
    """

    def __init__(self, kernels: Mapping[str, Array], biases: Mapping[str, Array], arrays: Sequence[Array]) -> None:
        self._kernels, self._biases, self._shape = kernels, biases, np.broadcast_shapes(*(a.shape[:-1] for a in arrays))
        self._arrays = [np.asarray(array if array.ndim == 3 else array[:, None], np.float32) for array in arrays]
        check_model_consistency(all(len(array) == self._shape[0] for array in arrays), "network inputs")
        self._instructions: list[tuple[int, ...]] = []
        self._weights = [np.empty(0, np.float32)]
        self._slot_count = 0

    def read_inputs(self) -> list[SymbolicTensor]:
        """Add a read instruction for each input array, and return the resulting tensors."""
        shapes = enumerate(array.shape for array in self._arrays)
        return [
            self._append_instruction(interpreter.OP_READ, shape[2], shape[1] > 1, first_operand=index)
            for index, shape in shapes
        ]

    def add_dense(
        self, name: str, x: SymbolicTensor, units: int, activation: str = "linear", *, zeros: bool = False
    ) -> SymbolicTensor:
        check_model_consistency(
            name in self._kernels and self._kernels[name].shape == (x.width, units), "network weights"
        )
        check_model_consistency(self._biases[name].shape == (units,), "network weights")
        offset = sum(map(len, self._weights))
        self._weights.append(interpreter.pack_weights(self._kernels[name], self._biases[name]))
        y = self._append_instruction(interpreter.OP_DENSE, units, x.is_per_neighbour, x.first_slot, offset, x.width)
        if activation != "linear":
            self._instructions.append(
                (
                    interpreter.ACTIVATION_OPCODES[activation],
                    y.is_per_neighbour,
                    y.first_slot,
                    units,
                    y.first_slot,
                    0,
                    0,
                )
            )
        return y

    def add_activation(self, x: SymbolicTensor, activation: str) -> SymbolicTensor:
        return self._append_instruction(
            interpreter.ACTIVATION_OPCODES[activation], x.width, x.is_per_neighbour, x.first_slot
        )

    def add_binary_operation(self, opcode: int, a: SymbolicTensor, b: SymbolicTensor) -> SymbolicTensor:
        """Add an elementwise binary operation, and return its output.

        Parameters
        ----------
        opcode
            `OP_ADD` or `OP_SUBTRACT`.
        a, b
            The operands, of equal width.
        """
        check_model_consistency(a.width == b.width, "network weights")
        return self._append_instruction(
            opcode, a.width, a.is_per_neighbour or b.is_per_neighbour, a.first_slot, b.first_slot
        )

    def run(self, output: SymbolicTensor) -> Array:
        """Execute the program and return the values of a tensor, shape (rows, width) or (rows, neighbours, width).

        Parameters
        ----------
        output
            The tensor to evaluate.
        """
        result = np.empty((self._shape[0], max(array.shape[1] for array in self._arrays), output.width), np.float32)
        # Numba can index only a homogeneous tuple, so every array is made C-contiguous, with the feature axis first.
        arrays = tuple(np.ascontiguousarray(np.moveaxis(array, 2, 0)) for array in self._arrays)
        interpreter.execute_instructions(
            np.array(self._instructions),
            np.concatenate(self._weights),
            self._slot_count,
            arrays,
            output.first_slot,
            result,
        )
        return result.reshape(*self._shape, output.width)

    def _append_instruction(
        self,
        opcode: int,
        width: int,
        is_per_neighbour: bool,
        first_operand: int,
        second_operand: int = 0,
        input_count: int = 0,
    ) -> SymbolicTensor:
        result = SymbolicTensor(self, self._slot_count, width, is_per_neighbour)
        self._slot_count += -(-width // interpreter.UNITS_PER_BLOCK) * interpreter.UNITS_PER_BLOCK
        self._instructions.append(
            (opcode, is_per_neighbour, result.first_slot, width, first_operand, second_operand, input_count)
        )
        return result
