"""Models and outputs of release 0.2.0 open and give their stored results.

The files in `tests/format_2` are never generated again: a change that fails here needs a migration. They come from
`simulation.simulate`, with a survey that is shallower and has an offset in g, and every model is adapted to it.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import qp
import sacc
from helpers import REPOSITORY_ROOT, read_stage_output

import rail.afterburner as ab

FIXTURES = REPOSITORY_ROOT / "tests/format_2"
SURVEY, SPECTRA, RUN = FIXTURES / "survey.hdf5", FIXTURES / "spectra.hdf5", FIXTURES / "run"
RUN_OPTIONS = {"keep_fraction": 0.75, "n_bins": 3}
PDF_SOURCES = {"refiner": "tpz", "nnc": "refiner", "sharpener": "refiner"}
TOLERANCE = {"rtol": 2e-3, "atol": 2e-3}


def predict_with_fixture(method):
    inputs = {"pz": predict_with_fixture(PDF_SOURCES[method])} if method in PDF_SOURCES else {}
    inputs |= {"spec": SPECTRA} if method in ("neznet", "sharpener") else {}
    return ab.load(FIXTURES / f"{method}.npz").predict(SURVEY, **inputs)


@pytest.mark.parametrize("method", ["tpz", "refiner", "nnc", "neznet", "sharpener"])
def test_predict_format_2_model_gives_stored_columns(method):
    prediction = predict_with_fixture(method)
    assert prediction.model.adaptation.survey_zero_points.offsets[0, 1] == pytest.approx(0.2089, abs=1e-4)
    with np.load(FIXTURES / f"{method}_expected.npz") as expected:
        for name in expected.files:
            tolerance = TOLERANCE if expected[name].dtype.kind == "f" else {"rtol": 0}
            np.testing.assert_allclose(prediction[name][:20], expected[name], **tolerance, err_msg=name)


def assert_equals_stored_table(table):
    """Assert that `table` is the stored one, with the class columns, which a model of format 2 cannot fill."""
    assert table[["p_star", "p_quasar"]].isna().all(axis=None)
    expected = pd.read_parquet(RUN / "photoz.parquet")
    pd.testing.assert_frame_equal(table.drop(columns=["p_star", "p_quasar"]), expected, **TOLERANCE)


def test_predict_format_2_chain_gives_stored_table_and_nz():
    ab.load(RUN).save("saved_again.npz")
    expected_nz = read_stage_output(RUN / "nz.hdf5")
    for path in (RUN, "saved_again.npz"):
        prediction = ab.load(path).predict(SURVEY, **RUN_OPTIONS)
        assert_equals_stored_table(prediction.to_pandas())
        nz = prediction.nz(n_realizations=10)
        np.testing.assert_allclose(nz.density, expected_nz["yvals"], **TOLERANCE)
        np.testing.assert_allclose(nz.covariance, expected_nz["mean_covariance"], rtol=0.01, atol=1e-7)


def test_read_stored_outputs_gives_consistent_values():
    table = pd.read_parquet(RUN / "photoz.parquet")
    np.testing.assert_allclose(ab.Prediction.from_qp(RUN / "pz.hdf5")["z_mean"], table["z_mean"], atol=1e-4)
    nz = qp.read(str(RUN / "nz.hdf5"))
    np.testing.assert_array_equal(nz.ancil["n_objects"], np.bincount(table["tomo_bin_index"][table["selected"]]))
    assert qp.read(str(RUN / "nz_samples.hdf5")).npdf == 30
    tracer = sacc.Sacc.load_fits(str(RUN / "nz.sacc")).tracers["source_1"]
    np.testing.assert_allclose(tracer.nz, read_stage_output(RUN / "nz.hdf5")["yvals"][1])


def test_run_into_stored_output_directory_keeps_earlier_results(command):
    shutil.copytree(RUN, "out")
    for name, entry in json.loads(Path("out/.rail-afterburner.json").read_text())["files"].items():
        if Path("out", name).exists():  # Git does not store modification times.
            os.utime(Path("out", name), ns=(entry["stamp"][1],) * 2)
    assert command("--models=out", "--apply", SURVEY, "--keep-fraction=0.75", "--n-bins=3") == 0
    assert_equals_stored_table(pd.read_parquet("out/photoz.parquet"))
