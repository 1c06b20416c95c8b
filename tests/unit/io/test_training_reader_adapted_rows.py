"""`TrainingReader` with adapted rows in memory, against the same rows as an adapted table."""

import numpy as np
import pytest
from simulation import BAND_OPTIONS, drop_redshifts, simulate_catalogue

from rail.afterburner.io.settings import Settings
from rail.afterburner.io.training_reader import TrainingReader
from rail.afterburner.workflow.training_adaptation import TrainingSetAdapter

SPECTRA = simulate_catalogue(600, 1)
SPECTRA |= {"other_redshift": 1.1 * SPECTRA["redshift"], "quality": np.arange(600) % 4}


@pytest.fixture(scope="module")
def adapted_rows_and_table():
    survey = drop_redshifts(simulate_catalogue(600, 2, depth_reduction=1.0))
    adapter = TrainingSetAdapter(SPECTRA, survey, Settings(BAND_OPTIONS | {"augment": False}))
    rows = adapter.adapt_rows()
    return rows, adapter.build_table(rows)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"redshift_col": "other_redshift"},
        {"secure_if": {"quality": [1, 3]}},
        {"weight_col": "quality"},
        {name: columns[1:] for name, columns in BAND_OPTIONS.items()},
    ],
)
def test_read_with_other_options_than_adapter_matches_adapted_table(adapted_rows_and_table, options):
    (rows, table), settings = adapted_rows_and_table, Settings(BAND_OPTIONS | options)
    actual, expected = TrainingReader(SPECTRA, settings).read(rows), TrainingReader(table, settings).read()
    for name in ("redshift", "weights", "importance_weights", "group_ids"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name), err_msg=name)
    np.testing.assert_array_equal(actual.galaxies.flux, expected.galaxies.flux)
