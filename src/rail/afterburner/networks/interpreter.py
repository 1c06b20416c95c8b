"""The inference kernel, which executes a network's instructions on `LANE_COUNT` galaxies at a time in the L1 cache.

BLAS is not used because its rounding depends on the row index, which would make results depend on the chunk size.

An instruction is (opcode, is per neighbour, result slot, width, first operand, second operand, input count). Operands
are memory slots, except that the first of `OP_READ` is an input array index and the second of `OP_DENSE` is an offset
into the weights.
"""

import numpy as np

from rail.afterburner.kernels.compilation import compile_exact_kernel, compile_inline
from rail.afterburner.kernels.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    load_vector,
    multiply_add,
    select_if_greater,
    select_maximum,
    store_vector,
)
from rail.afterburner.kernels.tiles import allocate_tile
from rail.afterburner.utils.arrays import Array

OP_READ, OP_DENSE, OP_ADD, OP_SUBTRACT, OP_RELU, OP_SILU, OP_SELU = range(7)
ACTIVATION_OPCODES = {"relu": OP_RELU, "silu": OP_SILU, "selu": OP_SELU}
UNITS_PER_BLOCK = 6  # The number of accumulators held in registers. More would spill on AVX2.
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
TANH_NUMERATOR = np.array([1, 2145, 675675, 64324260, 1964187225, 13749310575], np.float32)
TANH_DENOMINATOR = np.array([66, 45045, 7567560, 413513100, 6547290750, 13749310575], np.float32)


def pack_weights(kernel: Array, biases: Array) -> Array:
    """Return a dense layer's parameters as a flat float32 array in the order in which the interpreter reads them.

    Each zero-padded block of `UNITS_PER_BLOCK` units holds their biases, followed by their weights for each input.

    Parameters
    ----------
    kernel
        The weight matrix, shape (inputs, units).
    biases
        The biases, shape (units,).
    """
    table = np.zeros((len(kernel) + 1, -(-len(biases) // UNITS_PER_BLOCK) * UNITS_PER_BLOCK), np.float32)
    table[0, : len(biases)], table[1:, : len(biases)] = biases, kernel
    return table.reshape(len(table), -1, UNITS_PER_BLOCK).swapaxes(0, 1).ravel()


@compile_exact_kernel
def execute_instructions(
    instructions: Array, weights: Array, slot_count: int, inputs: tuple[Array, ...], output_slot: int, result: Array
) -> None:
    """Evaluate a network for every row and neighbour.

    Parameters
    ----------
    instructions
        Shape (instructions, 7), in the format that the module docstring describes.
    weights
        The concatenated results of `pack_weights`.
    slot_count
        The number of memory slots. Each holds one activation of `LANE_COUNT` galaxies.
    inputs
        The input arrays, each of shape (features, rows, neighbours or 1).
    output_slot
        The first slot of the output tensor.
    result
        The array to fill, shape (rows, neighbours, outputs).
    """
    memory = allocate_tile(slot_count)
    for first_row in range(0, len(result), LANE_COUNT):
        lane_count = min(len(result) - first_row, LANE_COUNT)
        for neighbour in range(result.shape[1]):
            for index in range(len(instructions)):
                opcode, result_slot, width = instructions[index, 0], instructions[index, 2], instructions[index, 3]
                first_operand, second_operand = instructions[index, 4], instructions[index, 5]
                if neighbour and not instructions[index, 1]:
                    continue
                if opcode == OP_READ:
                    _read_input(inputs[first_operand], neighbour, first_row, memory, result_slot)
                elif opcode == OP_DENSE:
                    _apply_dense(
                        weights, second_operand, memory, first_operand, instructions[index, 6], result_slot, width
                    )
                else:
                    _apply_elementwise(opcode, memory, first_operand, second_operand, result_slot, width)
            for lane in range(lane_count):
                for unit in range(result.shape[2]):
                    result[np.uint64(first_row + lane), neighbour, unit] = memory[np.uint64(output_slot + unit), lane]


@compile_inline
def _read_input(array: Array, neighbour: int, first_row: int, memory: Array, result_slot: int) -> None:
    for index in range(len(array)):
        for lane in range(min(array.shape[1] - first_row, LANE_COUNT)):
            memory[np.uint64(result_slot + index), lane] = array[
                index, np.uint64(first_row + lane), np.uint64(neighbour)
            ]


@compile_inline
def _load_weight_block(weights: Array, weight_index: np.uint64) -> tuple[np.float32, ...]:
    """Return `UNITS_PER_BLOCK` consecutive weights. Unsigned indices avoid Numba's negative-index check."""
    first_half = weights[weight_index], weights[weight_index + np.uint64(1)], weights[weight_index + np.uint64(2)]
    return (
        *first_half,
        weights[weight_index + np.uint64(3)],
        weights[weight_index + np.uint64(4)],
        weights[weight_index + np.uint64(5)],
    )


@compile_exact_kernel
def _apply_dense(
    weights: Array, weight_offset: int, memory: Array, source_slot: int, input_count: int, result_slot: int, width: int
) -> None:
    weight_index = np.uint64(weight_offset)
    for unit in range(result_slot, result_slot + width, UNITS_PER_BLOCK):
        biases = _load_weight_block(weights, weight_index)
        a, b, c = broadcast_scalar(biases[0]), broadcast_scalar(biases[1]), broadcast_scalar(biases[2])
        d, e, f = broadcast_scalar(biases[3]), broadcast_scalar(biases[4]), broadcast_scalar(biases[5])
        weight_index += np.uint64(UNITS_PER_BLOCK)
        for index in range(input_count):
            x, w = load_vector(memory, (source_slot + index) * LANE_COUNT), _load_weight_block(weights, weight_index)
            a, b, c = multiply_add(x, w[0], a), multiply_add(x, w[1], b), multiply_add(x, w[2], c)
            d, e, f = multiply_add(x, w[3], d), multiply_add(x, w[4], e), multiply_add(x, w[5], f)
            weight_index += np.uint64(UNITS_PER_BLOCK)
        for index, accumulator in enumerate((a, b, c, d, e, f)):
            store_vector(memory, (unit + index) * LANE_COUNT, accumulator)


@compile_exact_kernel
def _apply_elementwise(
    opcode: int, memory: Array, first_slot: int, second_slot: int, result_slot: int, width: int
) -> None:
    for unit in range(width):
        x = load_vector(memory, (first_slot + unit) * LANE_COUNT)
        if opcode == OP_RELU:
            x = select_maximum(x, 0)
        elif opcode == OP_ADD:
            x += load_vector(memory, (second_slot + unit) * LANE_COUNT)
        elif opcode == OP_SUBTRACT:
            x -= load_vector(memory, (second_slot + unit) * LANE_COUNT)
        elif opcode == OP_SILU:
            x = multiply_add(x * 0.5, _compute_tanh(x * 0.5), x * 0.5)
        else:
            tanh = _compute_tanh(x * 0.5)
            x = SELU_SCALE * select_if_greater(x, 0, x, 2 * SELU_ALPHA * tanh / (1 - tanh))
        store_vector(memory, (result_slot + unit) * LANE_COUNT, x)


@compile_exact_kernel
def _compute_tanh(value: SimdVector) -> SimdVector:
    """Approximate tanh to single precision with Lambert's continued fraction."""
    x = select_if_greater(value, 9, 9, select_maximum(value, -9))
    square, numerator, denominator = x * x, broadcast_scalar(TANH_NUMERATOR[0]), broadcast_scalar(TANH_DENOMINATOR[0])
    for term in range(1, 6):
        numerator = multiply_add(numerator, square, TANH_NUMERATOR[term])
        denominator = multiply_add(denominator, square, TANH_DENOMINATOR[term])
    ratio = x * numerator / denominator
    return select_if_greater(ratio, 1, 1, select_maximum(ratio, -1))
