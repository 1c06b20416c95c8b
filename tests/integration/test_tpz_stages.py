"""Training and prediction through `TPZInformer` and `TPZEstimator`."""

import numpy as np
import pytest
from helpers import (
    BAND_COLUMNS,
    DC2_TEST_PATH,
    DC2_TRAIN_PATH,
    ERROR_COLUMNS,
    assert_columns_equal,
    copy_rows,
    has_flag,
    make_quiet_stage,
    read_hdf5_table,
    replace_cells,
    to_gridded_pdfs,
)

from rail.afterburner.flags import Flag
from rail.afterburner.utils.metrics import compute_point_metrics
from rail.afterburner_stages import TPZEstimator, TPZInformer


def train_tpz(table, **options):
    return make_quiet_stage(TPZInformer, **{"n_trees": 20} | options).inform(table).data


def run_tpz(model, table, **options):
    return make_quiet_stage(TPZEstimator, model=model, **options).estimate(table).data


def test_estimate_with_default_options_writes_expected_columns(pz, survey):
    expected_columns = {
        "zmode",
        "zmean",
        "zmedian",
        "zsigma",
        "zconf",
        "id",
        "redshift",
        "object_id",
        "flags",
        "on_grid",
    }
    assert set(pz.ancil) == expected_columns
    np.testing.assert_array_equal(pz.ancil["object_id"], survey["id"])
    np.testing.assert_array_equal(pz.ancil["redshift"], survey["redshift"])
    np.testing.assert_allclose(pz.ancil["zmedian"][:50], pz[:50].median().ravel(), atol=0.005)


def test_estimate_on_training_rows_gives_out_of_bag_pdfs(tpz, train, train_pz, survey, pz):
    assert has_flag(train_pz.ancil["flags"], Flag.TRAINING_ROW).all()
    assert not has_flag(pz.ancil["flags"], Flag.TRAINING_ROW).any()
    out_of_bag_loss, survey_loss = (
        to_gridded_pdfs(ensemble).compute_metrics(table["redshift"])["cde_loss"]
        for ensemble, table in ((train_pz, train), (pz, survey))
    )
    assert out_of_bag_loss == pytest.approx(survey_loss, rel=0.12)
    assert out_of_bag_loss == pytest.approx(tpz.oob_errors["cde_loss"], rel=0.01)
    perturbed_train = train | {"mag_y_lsst": train["mag_y_lsst"] + 0.006, "id": -train["id"]}
    assert (
        to_gridded_pdfs(run_tpz(tpz, perturbed_train)).compute_metrics(train["redshift"])["cde_loss"]
        < 1.5 * out_of_bag_loss
    )


def test_feature_importances_with_one_informative_band_rank_it_first():
    rng = np.random.default_rng(0)
    table = {band: rng.uniform(20, 24, 1000) for band in "abc"}
    table["redshift"] = (table["b"] - 20) / 3
    model = train_tpz(table, bands=list("abc"), err_bands=[], colours=False, triplets=False)
    (top_feature, top_importance), *other_importances = model.feature_importances.items()
    assert top_feature == "b"
    assert top_importance > 5
    assert all(abs(value) < 1 for _, value in other_importances)


@pytest.mark.parametrize(
    ("options", "feature_count"),
    [
        ({"mode": "classification"}, 27),
        ({"preset": "paper"}, 15),
        ({"magnitudes": False, "mixed_colours": 0}, 9),
        ({"colours": False}, 10),
        ({"triplets": "false", "split_rows": 500}, 23),
        ({"bands": BAND_COLUMNS[1:4]}, 18),
    ],
)
def test_inform_with_option_variants_meets_nmad_limit(train, survey, options, feature_count):
    model = train_tpz(train, **options)
    assert len(model.features) == feature_count
    assert compute_point_metrics(run_tpz(model, survey).ancil["zmode"], survey["redshift"])["nmad"] < 0.08


def test_inform_with_one_band_gives_calibrated_pdfs(train, survey):
    model = train_tpz(train, bands=BAND_COLUMNS[3:4], err_bands=ERROR_COLUMNS[3:4])
    assert to_gridded_pdfs(run_tpz(model, survey)).compute_metrics(survey["redshift"])["pit_ks"] < 0.06


def test_inform_with_paper_preset_and_explicit_option_overrides_preset(train):
    options = train_tpz(copy_rows(train, slice(300)), preset="paper", min_leaf=7).options
    assert (options.min_leaf, options.feature_fraction, options.zconf_window) == (7, 0.5, "fixed")


def test_inform_with_positive_zmin_preserves_modes_on_grid(train, survey):
    full_grid_ancil = run_tpz(train_tpz(train), survey).ancil
    truncated_ancil = run_tpz(train_tpz(train, zmin=0.3, nzbins=271), survey).ancil
    is_on_grid = full_grid_ancil["zmode"] > 0.33
    np.testing.assert_allclose(truncated_ancil["zmode"][is_on_grid], full_grid_ancil["zmode"][is_on_grid], atol=1e-4)
    assert has_flag(truncated_ancil["flags"][full_grid_ancil["zmedian"] < 0.3], Flag.OFF_GRID).all()


def test_estimate_with_redshifts_above_zmax_has_no_excess_at_grid_edge(train, survey):
    pz = run_tpz(train_tpz(train, zmax=1.0, nzbins=101), survey)
    is_off_grid, stacked_pdf = survey["redshift"] > 1.2, pz.ancil["on_grid"] @ pz.objdata["yvals"]
    assert stacked_pdf[-1] < 1.3 * stacked_pdf[-10:-1].mean()
    assert has_flag(pz.ancil["flags"][is_off_grid], Flag.OFF_GRID).mean() > 0.97
    assert np.median(pz.ancil["zconf"][is_off_grid]) < 0.02


def test_estimate_with_custom_grid_uses_it_and_preserves_means(tpz, survey, pz):
    fine_grid_pz = run_tpz(tpz, survey, zmax=4.0, nzbins=801)
    np.testing.assert_allclose(np.ravel(fine_grid_pz.metadata["xvals"]), np.linspace(0, 4, 801))
    np.testing.assert_allclose(fine_grid_pz.ancil["zmean"], pz.ancil["zmean"], atol=0.01)


def test_inform_with_weight_column_downweights_corrupted_rows(train, survey):
    is_corrupted = np.arange(3000) % 2 == 0
    table = replace_cells(train, is_corrupted, redshift=2.9) | {"training_weight": np.where(is_corrupted, 0.01, 1)}
    weighted, unweighted = (
        run_tpz(train_tpz(table, same_field=True, **options), survey)
        for options in ({"weight_col": "training_weight"}, {})
    )
    assert np.median(weighted.ancil["zmean"]) < 1.1 < 1.5 < np.median(unweighted.ancil["zmean"])


def test_inform_with_missing_band_in_every_row_meets_nmad_limit(train, survey, pz):
    table = copy_rows(train, slice(None))
    for index, band in enumerate(BAND_COLUMNS):
        table[band][index::6] = np.nan  # No row is complete.
    assert (
        compute_point_metrics(run_tpz(train_tpz(table, n_trees=40), survey).ancil["zmode"], survey["redshift"])["nmad"]
        < 0.04
    )


def test_inform_with_other_row_order_and_thread_count_depends_only_on_seed(train, survey, monkeypatch):
    expected = run_tpz(train_tpz(train), survey)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert_columns_equal(expected, run_tpz(train_tpz(copy_rows(train, slice(None, None, -1))), survey))
    assert not np.array_equal(expected.ancil["zmean"], run_tpz(train_tpz(train, seed=1), survey).ancil["zmean"])


def test_tpz_on_dc2_meets_accuracy_limits():
    true_redshifts = read_hdf5_table(DC2_TEST_PATH)["redshift"]
    default_metrics, paper_metrics = (
        to_gridded_pdfs(run_tpz(train_tpz(DC2_TRAIN_PATH, n_trees=100, preset=preset), DC2_TEST_PATH)).compute_metrics(
            true_redshifts
        )
        for preset in ("default", "paper")
    )
    assert default_metrics["cde_loss"] < -8.2 < paper_metrics["cde_loss"] < -5
    assert default_metrics["pit_ks"] < 0.03


def test_zconf_with_paper_preset_uses_fixed_window(estimate, train, survey):
    output = estimate(
        survey, model=make_quiet_stage(TPZInformer, preset="paper", n_trees=10).inform(train), chunk_size=600
    )
    mean = output.ancil["zmean"][:, None]
    window_probability = np.diff(to_gridded_pdfs(output).cdf(mean + np.array([-0.02, 0.02]) * (1 + mean)))[:, 0]
    np.testing.assert_allclose(output.ancil["zconf"], window_probability * output.ancil["on_grid"], atol=1e-4)
