"""Accuracy limits and n(z) errors where a survey or a training set is too small, or misdescribed, to be measured."""

import numpy as np
import pandas as pd
import pytest
from claim_helpers import add_r_offset, assert_limit_holds, assert_nz_errors_hold, load_dc2_survey, predict_with_limit
from helpers import ERROR_COLUMNS, SMALL_CHAIN_OPTIONS, copy_rows
from simulation import BAND_OPTIONS, add_size_and_noise_columns, simulate_catalogue

import rail.afterburner as ab
from rail.afterburner.errors import InputError


@pytest.mark.parametrize("row_count", [40, 119, 130])
def test_small_survey_with_offset_is_refused_until_adapted(chain, row_count):
    table = add_r_offset(load_dc2_survey(row_count), 0.3)
    with pytest.raises(InputError, match=r"zero points are off by .*mag_r_lsst \+0\.[23]"):
        predict_with_limit(chain, table)
    prediction = predict_with_limit(chain.adapt(table), table)
    assert_limit_holds(prediction, table["redshift"], 0.6)
    # One outlier would dominate a bin of 20 galaxies, so the cut is strict.
    assert_nz_errors_hold(prediction.select(keep_fraction=0.6).bin(n_bins=2), table["redshift"])


def test_limit_on_clean_survey_of_300_rows_keeps_as_many_as_in_a_large_survey(chain):
    table = load_dc2_survey(3000)
    expected_fraction = predict_with_limit(chain, table)["selected"][:300].mean()
    small_table = copy_rows(table, np.arange(300))
    assert_limit_holds(predict_with_limit(chain, small_table), small_table["redshift"], 0.95 * expected_fraction)


def test_claims_on_ten_rows_are_withheld_unless_zero_points_are_given(chain, caplog):
    table = load_dc2_survey(10)
    assert not predict_with_limit(chain, table)["selected"].any()
    assert "an accuracy limit needs 20 galaxies" in caplog.text
    prediction = chain.predict(table, n_bins=1)
    assert "expected_outlier_rate" not in prediction.meta
    assert "too small to measure" in prediction.nz().problems[0]
    assert chain.predict(table, max_outlier_rate=0.05, zero_points="none")["selected"].any()


def test_predict_catalog_on_small_partitions_refuses_only_an_offset(chain):
    lsdb = pytest.importorskip("lsdb")
    positions = dict(zip(("ra", "dec"), np.random.default_rng(0).uniform(0, 1, (2, 800)), strict=True))

    def predict_partitions(table):
        catalog = lsdb.from_dataframe(
            pd.DataFrame(table | positions), partition_rows=60, highest_order=10, margin_threshold=None
        )
        assert catalog.npartitions > 15
        return ab.predict_catalog(chain, catalog).compute(progress_bar=False)

    assert predict_partitions(load_dc2_survey(800))["selected"].mean() > 0.6
    with pytest.raises(RuntimeError, match="zero points are off"):  # LSDB wraps the InputError.
        predict_partitions(add_r_offset(load_dc2_survey(800), 0.3))


def test_nz_from_100_spectra_has_zero_point_error_that_covers_an_offset(train):
    table = add_r_offset(load_dc2_survey(2000), 0.1)
    model = ab.fit(copy_rows(train, np.arange(100)), table, **SMALL_CHAIN_OPTIONS)
    nz = assert_nz_errors_hold(model.predict(table, min_confidence=0.7, n_bins=2), table["redshift"])
    assert (nz.to_pandas()["error_zero_points"] > 0.003).all()


@pytest.mark.parametrize("method_name", ["predict", "adapt"])
def test_errors_in_centimagnitudes_are_refused_with_their_cause(chain, method_name):
    table = load_dc2_survey(500)
    with pytest.raises(InputError, match=r"stated errors are \d+ times the scatter .* too large"):
        getattr(chain, method_name)(table | {name: 100 * table[name] for name in ERROR_COLUMNS})


FEATURE_OPTIONS = BAND_OPTIONS | SMALL_CHAIN_OPTIONS | {"extra_features": ["size"]}


@pytest.fixture(scope="module")
def sized_spectra():
    return add_size_and_noise_columns(simulate_catalogue(2000, 1, depth_reduction=1.5))


@pytest.fixture(scope="module")
def size_model(sized_spectra):
    return ab.fit(sized_spectra, **FEATURE_OPTIONS)


def simulate_sized_survey(size_factor):
    table = add_size_and_noise_columns(simulate_catalogue(2000, 2, depth_reduction=1.5))
    return table | {"size": size_factor * table["size"]}


@pytest.mark.parametrize("size_factor", [1.0, np.nan])
def test_nz_with_feature_unchanged_or_all_missing_has_errors_that_hold(size_model, size_factor):
    table = simulate_sized_survey(size_factor)
    assert_nz_errors_hold(size_model.predict(table), table["redshift"])


@pytest.mark.parametrize("size_factor", [1.3, 2.0])
def test_rescaled_feature_is_refused_until_adaptation_ignores_it(size_model, size_factor):
    table = simulate_sized_survey(size_factor)
    with pytest.raises(InputError, match="extra feature 'size' differs"):
        size_model.predict(table)
    model = size_model.adapt(table)
    assert model.adaptation.ignored_features == ("size",)
    assert_nz_errors_hold(model.predict(table), table["redshift"])


def test_fit_with_rescaled_feature_trains_without_it(sized_spectra, caplog):
    table = simulate_sized_survey(1.3)
    model = ab.fit(sized_spectra, table, **FEATURE_OPTIONS)
    assert "size cannot be used" in caplog.text
    assert not model.preprocessor.extra_feature_names
    assert_nz_errors_hold(model.predict(table), table["redshift"])
