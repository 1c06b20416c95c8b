"""A binary search for unsorted queries, on which NumPy's loses most of its time to mispredicted branches."""

import numpy as np

from rail.afterburner.kernels.compilation import compile_exact_kernel
from rail.afterburner.utils.arrays import Array

QUERIES_PER_BLOCK = 64  # They are searched in step, so that their memory accesses overlap.


def count_values_below(sorted_values: Array, queries: Array, inclusive: bool = False) -> Array:
    """Return `np.searchsorted(sorted_values, queries)`, except that a NaN query gives 0.

    Parameters
    ----------
    sorted_values, queries
        One-dimensional arrays. The first ascends.
    inclusive
        Whether to count the values that equal a query, as `side="right"` does.
    """
    counts = np.zeros(len(queries), np.int64)
    if len(sorted_values):
        _search_blocks(np.require(sorted_values, float, ("C", "W")), np.array(queries, float), inclusive, counts)
    return counts


@compile_exact_kernel
def _search_blocks(values: Array, queries: Array, inclusive: bool, counts: Array) -> None:
    for start in range(0, len(queries), QUERIES_PER_BLOCK):
        block, firsts = queries[start : start + QUERIES_PER_BLOCK], counts[start : start + QUERIES_PER_BLOCK]
        candidate_count = len(values) + 1
        while candidate_count > 1:
            half = candidate_count // 2
            for index in range(len(block)):
                value = values[np.uint64(firsts[index] + half - 1)]
                firsts[index] += half * ((value < block[index]) | (inclusive & (value == block[index])))
            candidate_count -= half
