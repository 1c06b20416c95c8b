"""A 16-lane SIMD vector type for Numba kernels.

Numba vectorises loops over memory, but cannot keep accumulators in registers across a loop. This type maps to LLVM
vectors, which LLVM lowers for any processor. All lanes execute the same arithmetic, so a galaxy's result does not
depend on its lane. The intrinsics can be called only from kernels, and do not check bounds.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANE_COUNT = 16
type SimdVector = Any
"""A vector of `LANE_COUNT` numbers. Float32 vectors support + − × / with each other and with scalars."""

# Numba supplies an intrinsic's first argument (the typing context), so callers use a different signature.
_define_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = intrinsic


class SimdVectorType(types.Type):
    """The Numba type of `SimdVector`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(SimdVectorType)
class _SimdVectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: SimdVectorType) -> None:
        super().__init__(
            manager, vector_type, ir.VectorType(manager.lookup(vector_type.dtype).get_value_type(), LANE_COUNT)
        )


FLOAT32_VECTOR = SimdVectorType(types.float32)


def _emit_vector_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    element_pointer = builder.gep(context.make_array(array_type)(context, builder, array).data, [index])
    return builder.bitcast(element_pointer, context.get_value_type(SimdVectorType(array_type.dtype)).as_pointer())


def _emit_shuffle(builder: Any, first: Any, second: Any, lane_indices: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(ir.IntType(32), LANE_COUNT), lane_indices))


@_define_intrinsic
def load_vector(_: Any, array: Any, index: Any) -> Any:
    """Return `array.flat[index : index + LANE_COUNT]` as a vector.

    Parameters
    ----------
    array
        A C-contiguous array.
    index
        The flat index of the first element.
    """

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.load(_emit_vector_pointer(context, builder, array, *arguments), align=1)

    return (SimdVectorType(array.dtype)(array, types.intp), generate_code) if array.layout == "C" else None


@_define_intrinsic
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write a vector to `array.flat[index : index + LANE_COUNT]`.

    Parameters
    ----------
    array
        A C-contiguous array.
    index
        The flat index of the first element.
    vector
        The values, with the dtype of `array`.
    """

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        builder.store(arguments[2], _emit_vector_pointer(context, builder, array, *arguments[:2]), align=1)

    return (types.none(array, types.intp, SimdVectorType(array.dtype)), generate_code) if array.layout == "C" else None


@_define_intrinsic
def copy_transposed_block(
    _: Any, source: Any, source_row: Any, source_column: Any, target: Any, target_row: Any, target_column: Any
) -> Any:
    """Copy the transpose of a `LANE_COUNT` × `LANE_COUNT` block from one matrix to another.

    Parameters
    ----------
    source, target
        C-contiguous matrices with the same dtype.
    source_row, source_column, target_row, target_column
        The indices of the block's first element in each matrix.
    """

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        def emit_row_pointers(array_type: Any, array: Any, first_row: Any, first_column: Any) -> list[Any]:
            width = builder.extract_value(context.make_array(array_type)(context, builder, array).shape, 1)
            starts = (
                builder.add(builder.mul(builder.add(first_row, first_row.type(row_offset)), width), first_column)
                for row_offset in range(LANE_COUNT)
            )
            return [_emit_vector_pointer(context, builder, array_type, array, start) for start in starts]

        rows = [builder.load(address, align=1) for address in emit_row_pointers(source, *arguments[:3])]
        for block_size in (8, 4, 2, 1):  # Swap the off-diagonal blocks of this size.
            upper_indices = [
                LANE_COUNT + lane - block_size if lane & block_size else lane for lane in range(LANE_COUNT)
            ]
            lower_indices = [lane_index + block_size for lane_index in upper_indices]
            rows = [
                _emit_shuffle(
                    builder,
                    rows[index & ~block_size],
                    rows[index | block_size],
                    lower_indices if index & block_size else upper_indices,
                )
                for index in range(LANE_COUNT)
            ]
        for vector, address in zip(rows, emit_row_pointers(target, *arguments[3:]), strict=True):
            builder.store(vector, address, align=1)

    is_supported = (
        source.layout == target.layout == "C" and source.ndim == target.ndim == 2 and source.dtype == target.dtype
    )
    return (
        (types.none(source, types.intp, types.intp, target, types.intp, types.intp), generate_code)
        if is_supported
        else None
    )


def _build_vector_operation(emit_operation: Callable[..., Any], *operand_types: Any) -> Any:
    """Return the signature and code generator of a float32 vector operation that broadcasts scalar operands."""

    def generate_code(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        def to_vector(value: Any, value_type: Any) -> Any:
            if value_type == FLOAT32_VECTOR:
                return value
            undefined, scalar = (
                context.get_value_type(FLOAT32_VECTOR)(ir.Undefined),
                context.cast(builder, value, value_type, FLOAT32_VECTOR.dtype),
            )
            return _emit_shuffle(
                builder, builder.insert_element(undefined, scalar, ir.IntType(32)(0)), undefined, [0] * LANE_COUNT
            )

        return emit_operation(builder, *map(to_vector, arguments, operand_types))

    return FLOAT32_VECTOR(*operand_types), generate_code


def _create_llvm_emitter(intrinsic_name: str) -> Callable[..., Any]:
    def emit_operation(builder: Any, *operands: Any) -> Any:
        function_type = ir.FunctionType(operands[0].type, [value.type for value in operands])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, function_type, f"llvm.{intrinsic_name}.v{LANE_COUNT}f32"),
            operands,
        )

    return emit_operation


@_define_intrinsic
def broadcast_scalar(_: Any, scalar: Any) -> Any:
    """Return a float32 vector with the same value in every lane.

    Parameters
    ----------
    scalar
        The value.
    """
    return _build_vector_operation(lambda _, vector: vector, scalar)


@_define_intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Return a × b + c in each lane, fused where the processor supports it.

    Parameters
    ----------
    a, b, c
        Float32 vectors or scalars.
    """
    return _build_vector_operation(_create_llvm_emitter("fmuladd"), a, b, c)


@_define_intrinsic
def compute_sqrt(_: Any, a: Any) -> Any:
    """Return the square root of each lane.

    Parameters
    ----------
    a
        A float32 vector or a scalar.
    """
    return _build_vector_operation(_create_llvm_emitter("sqrt"), a)


@_define_intrinsic
def select_if_greater(_: Any, a: Any, b: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where a > b, and `if_false` in the others.

    Parameters
    ----------
    a, b
        The float32 vectors or scalars to compare. A comparison with NaN is false.
    if_true, if_false
        The float32 vectors or scalars to select from.
    """
    return _build_vector_operation(
        lambda builder, x, y, p, q: builder.select(builder.fcmp_ordered(">", x, y), p, q), a, b, if_true, if_false
    )


@_define_intrinsic
def select_maximum(_: Any, a: Any, b: Any) -> Any:
    """Return the maximum of a and b in each lane, or b if either is NaN.

    Parameters
    ----------
    a, b
        Float32 vectors or scalars.
    """
    return _build_vector_operation(lambda builder, x, y: builder.select(builder.fcmp_ordered(">", x, y), x, y), a, b)


@_define_intrinsic
def has_lane_below(_: Any, vector: Any, limit: Any) -> Any:
    """Return whether any lane of `vector` is less than `limit`.

    Parameters
    ----------
    vector
        A float32 vector.
    limit
        A float32 vector or a scalar.
    """

    def emit_operation(builder: Any, a: Any, b: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", a, b), ir.IntType(LANE_COUNT))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(vector, limit), _build_vector_operation(emit_operation, vector, limit)[1]


def _overload_operators(operators: tuple[Any, Any], emit_operation: Callable[..., Any]) -> None:
    apply_operation = _define_intrinsic(lambda _, a, b: _build_vector_operation(emit_operation, a, b))
    for python_operator in operators:
        overload(python_operator)(
            lambda a, b: (lambda a, b: apply_operation(a, b)) if FLOAT32_VECTOR in (a, b) else None
        )


_overload_operators((operator.add, operator.iadd), ir.IRBuilder.fadd)
_overload_operators((operator.sub, operator.isub), ir.IRBuilder.fsub)
_overload_operators((operator.mul, operator.imul), ir.IRBuilder.fmul)
_overload_operators((operator.truediv, operator.itruediv), ir.IRBuilder.fdiv)
