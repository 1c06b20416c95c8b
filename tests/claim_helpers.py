"""Assertions that an accuracy limit or an n(z) error holds, and the DC2 surveys that they are tested on."""

import functools

import numpy as np
from helpers import DC2_TEST_PATH, copy_rows, drop_columns, read_hdf5_table

OUTLIER_LIMIT = 0.02


@functools.cache
def _read_shuffled_survey():
    table = read_hdf5_table(DC2_TEST_PATH)
    return copy_rows(table, np.random.default_rng(1).permutation(len(table["id"])))


def load_dc2_survey(row_count):
    """Return `row_count` random rows of the DC2 test catalogue, which has no positions."""
    return copy_rows(_read_shuffled_survey(), np.arange(row_count))


def add_r_offset(table, offset, rows=True):
    """Return `table` with `offset` added to the detected r magnitudes of `rows`, which is a mask."""
    magnitudes = table["mag_r_lsst"]
    return table | {"mag_r_lsst": np.where(rows & (magnitudes < 50), magnitudes + offset, magnitudes)}


def predict_with_limit(model, table, limit=OUTLIER_LIMIT):
    """Predict `table` without its redshifts, under an accuracy limit."""
    return model.predict(drop_columns(table, "redshift"), max_outlier_rate=limit)


def assert_limit_holds(prediction, redshift, min_kept_fraction, rows=slice(None), limit=OUTLIER_LIMIT):
    """Assert that the selected `rows` exceed `limit` by under two binomial errors, and are not too few."""
    selected = prediction["selected"][rows]
    outlier_count = (np.abs(prediction["zphot"] - redshift) > 0.15 * (1 + redshift))[rows][selected].sum()
    assert selected.mean() >= min_kept_fraction, selected.mean()
    assert outlier_count <= limit * selected.sum() + 2 * np.sqrt(limit * selected.sum())


def assert_nz_errors_hold(prediction, redshift):
    """Assert that every bin has an error, and that its mean is within 3.5 errors of the true mean. Return the n(z)."""
    nz = prediction.nz()
    true_means = [redshift[prediction["tomo_bin_index"] == index].mean() for index in range(len(nz))]
    pulls = (nz.mean - true_means) / nz.mean_error
    assert (np.abs(pulls) < 3.5).all(), pulls
    return nz
