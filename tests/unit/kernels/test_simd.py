"""SIMD vector operations, compared with NumPy."""

import numba
import numpy as np
import pytest

from rail.afterburner.kernels import simd
from rail.afterburner.kernels.simd import LANE_COUNT

LEFT_OPERAND, RIGHT_OPERAND = np.random.default_rng(0).uniform(1, 2, (2, LANE_COUNT + 3)).astype(np.float32)


@pytest.mark.parametrize(
    ("operation", "expected"),
    [
        (lambda a, b: (a + b) * 2 - 1 / a, lambda a, b: (a + b) * 2 - 1 / a),
        (lambda a, b: simd.multiply_add(a, b, 3), lambda a, b: a * b + 3),
        (lambda a, b: simd.compute_sqrt(a) / simd.broadcast_scalar(4), lambda a, b: np.sqrt(a) / 4),
        (lambda a, b: simd.select_if_greater(a, b, a - b, 0), lambda a, b: np.where(a > b, a - b, 0)),
        (lambda a, b: simd.select_maximum(a, b), np.maximum),
        (lambda a, b: simd.select_maximum(a * np.nan, b), lambda a, b: b),
    ],
)
def test_vector_arithmetic_at_unaligned_offset_matches_numpy_and_writes_only_its_lanes(operation, expected):
    operation = numba.njit(operation)

    @numba.njit
    def apply_operation(a, b, result):
        simd.store_vector(result, 1, operation(simd.load_vector(a, 3), simd.load_vector(b, 0)))

    result = np.full(LANE_COUNT + 2, -7, np.float32)
    apply_operation(LEFT_OPERAND, RIGHT_OPERAND, result)
    np.testing.assert_allclose(result, [-7, *expected(LEFT_OPERAND[3:], RIGHT_OPERAND[:LANE_COUNT]), -7], rtol=1e-6)


def test_has_lane_below_with_one_zero_in_any_lane_detects_it():
    has_lane_below = numba.njit(lambda values, limit: simd.has_lane_below(simd.load_vector(values, 0), limit))
    for values in 1 - np.eye(LANE_COUNT, dtype=np.float32):
        assert (has_lane_below(values, 0.5), has_lane_below(values, 0.0)) == (True, False)


@pytest.mark.parametrize("dtype", [np.float32, np.uint8])
def test_copy_transposed_block_at_offset_writes_only_transposed_block(dtype):
    source, target = np.random.default_rng(0).integers(1, 200, (20, 23)).astype(dtype), np.zeros((19, 18), dtype)
    numba.njit(lambda source, target: simd.copy_transposed_block(source, 2, 5, target, 3, 1))(source, target)
    np.testing.assert_array_equal(target[3:, 1:17], source[2:18, 5:21].T)
    assert np.count_nonzero(target) == LANE_COUNT**2


def test_load_vector_with_non_contiguous_array_raises_typing_error():
    with pytest.raises(numba.TypingError):
        numba.njit(lambda values: simd.has_lane_below(simd.load_vector(values, 0), 0))(
            np.ones(2 * LANE_COUNT, np.float32)[::2]
        )
