"""The blocked binary search, against NumPy's."""

import numpy as np
import pytest

from rail.afterburner.kernels.search import count_values_below


@pytest.mark.parametrize("value_count", [0, 1, 2, 7, 900])
@pytest.mark.parametrize("side", ["left", "right"])
def test_count_values_below_with_ties_matches_searchsorted(value_count, side):
    rng = np.random.default_rng(value_count)
    values = np.sort(rng.integers(0, 50, value_count)).astype(np.float32)
    queries = np.append(rng.integers(-4, 104, 200) / 2, (-np.inf, np.inf))
    expected = np.searchsorted(values, queries, side)
    np.testing.assert_array_equal(count_values_below(values, queries, inclusive=side == "right"), expected)
