"""Compatibility of the stages' inputs and outputs with qp, RAIL's summary columns and FlexZBoost."""

import sys

import numpy as np
import pytest
import qp
from helpers import (
    assert_columns_equal,
    copy_rows,
    read_stage_output,
    run_subprocess,
    to_column_dict,
    to_gridded_pdfs,
    write_hdf5_table,
)
from scipy.optimize import minimize_scalar

from rail.afterburner.errors import InputError

parametrize_estimators = pytest.mark.parametrize("applier", ["tpz", "refiner", "sharpener"], indirect=True)


@parametrize_estimators
@pytest.mark.parametrize("storage", ["full", "compact"])
@pytest.mark.parametrize("grid", [{}, {"nzbins": 21}, {"zmin": 0.5, "zmax": 1.0, "nzbins": 101}])
def test_estimator_output_read_by_qp_matches_stored_statistics(applier, survey, pz, storage, grid):
    options = {"storage": storage, "calc_summary_stats": True, "output_mode": "default", "output": "pz.hdf5"}
    in_memory = applier(copy_rows(survey, slice(150)), pz[:150], **options, **grid)
    stored_columns = read_stage_output("pz.hdf5")
    for ensemble in (in_memory, qp.read("pz.hdf5")):
        grid_points = np.ravel(ensemble.metadata["xvals"])
        np.testing.assert_allclose(np.diff(grid_points), grid_points[1] - grid_points[0])
        np.testing.assert_allclose(ensemble.mean().ravel(), stored_columns["zmean"], atol=0.006)
        density = ensemble.pdf(grid_points)
        variance = np.trapezoid(density * (grid_points - ensemble.mean().reshape(-1, 1)) ** 2, grid_points)
        np.testing.assert_allclose(ensemble.std().ravel(), np.sqrt(variance), rtol=0.01, atol=0.001)
        np.testing.assert_allclose(np.trapezoid(density, grid_points), 1, atol=0.01)
        if storage == "full":  # 8-bit quantisation truncates the low-density tails.
            np.testing.assert_allclose(ensemble.std().ravel(), stored_columns["z_std"], rtol=0.01, atol=0.001)
            # qp interpolates the CDF linearly between grid points.
            np.testing.assert_allclose(
                ensemble.median().ravel(), stored_columns["zmedian"], atol=(grid_points[1] - grid_points[0]) / 4
            )


@parametrize_estimators
def test_estimator_with_summary_options_writes_rail_summary_columns(applier, survey):
    summary_options = {"calculated_point_estimates": ["zmode", "zbest"], "calc_summary_stats": True}
    output = applier(copy_rows(survey, slice(40)), **summary_options)
    ancil, grid = output.ancil, np.ravel(output.metadata["xvals"])
    for name, level in {"z_q2p5": 0.025, "z_q16": 0.16, "z_median": 0.5, "z_q84": 0.84, "z_97p5": 0.975}.items():
        np.testing.assert_allclose(to_gridded_pdfs(output).cdf(ancil[name]), level, atol=1e-3)
    assert_columns_equal({"a": ancil["z_mode"], "b": ancil["z_mean"]}, {"a": ancil["zmode"], "b": ancil["zmean"]})
    for density, zbest in zip(to_column_dict(output)["yvals"], ancil["zbest"], strict=True):

        def compute_risk(z, density=density):
            return np.trapezoid(density * (1 - 1 / (1 + ((z - grid) / (1 + grid) / 0.15) ** 2)), grid)

        coarse_minimum = min(np.linspace(0, 3, 61), key=compute_risk)
        assert zbest == pytest.approx(
            minimize_scalar(compute_risk, bounds=(coarse_minimum - 0.05, coarse_minimum + 0.05)).x, abs=0.002
        )
    with pytest.raises(InputError, match="Try 'zbest'"):
        applier(survey, calculated_point_estimates=["z_best"])


def test_binner_in_new_process_reads_flexzboost_file(train, survey):
    flexzboost, table = pytest.importorskip("rail.estimation.algos.flexzboost"), copy_rows(survey, slice(30))
    small_options = {
        "nbump": 1,
        "nsharp": 1,
        "max_basis": 8,
        "regression_params": {"max_depth": 2},
        "hdf5_groupname": "",
    }
    model = flexzboost.FlexZBoostInformer.make_stage(**small_options).inform(copy_rows(train, slice(300)))
    estimator = flexzboost.FlexZBoostEstimator.make_stage(
        model=model, hdf5_groupname="", qp_representation="flexzboost"
    )
    flexzboost_pz = estimator.estimate(copy_rows(table, slice(None))).data
    flexzboost_pz.write_to("pz.hdf5")
    write_hdf5_table("scores.hdf5", {"selected": np.ones(30, bool)}, "")
    stage_path = "rail.estimation.algos.tomographic_binner.TomographicBinner"
    file_flags = ["--pz=pz.hdf5", "--scores=scores.hdf5", "--output=bins.hdf5"]
    run_subprocess(sys.executable, "-m", "ceci", stage_path, *file_flags, "--zphot_col=zmedian")
    grid = np.linspace(0, 3, 301)
    medians = to_gridded_pdfs(qp.interp.create_ensemble(grid, flexzboost_pz.pdf(grid))).compute_quantiles((0.5,))[:, 0]
    np.testing.assert_allclose(read_stage_output("bins.hdf5")["zphot"], medians, atol=0.015)
