"""Model round trips, atomic output writes and compact PDF storage."""

import sys
from pathlib import Path

import numpy as np
import pytest
import qp
from helpers import (
    assert_columns_equal,
    copy_rows,
    make_quiet_stage,
    read_hdf5_table,
    run_subprocess,
    to_gridded_pdfs,
    write_hdf5_table,
)

from rail.afterburner.errors import InputError
from rail.afterburner.io.models import load_model, save_model
from rail.afterburner_stages import NNCClassifier, RefinerEstimator, TPZEstimator


def test_model_after_save_and_load_gives_equal_output_and_bytes(applier, survey):
    save_model(applier.model, "model.pkl")
    table = copy_rows(survey, slice(100))
    assert_columns_equal(applier(table), applier(table, model="model.pkl"))
    save_model(load_model("model.pkl"), "resaved.pkl")
    assert Path("resaved.pkl").read_bytes() == Path("model.pkl").read_bytes()
    assert repr(load_model("model.pkl")).startswith(f"{applier.model.kind} model, trained on 3,000 galaxies")


FAILURE_INJECTIONS = {
    "killed": """
write = OutputWriter.write
OutputWriter.write = lambda self, rows, columns: os.kill(os.getpid(), 9) if rows.start else write(self, rows, columns)
""",
    "disk full": """
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))
""",
}


@pytest.mark.parametrize("failure", FAILURE_INJECTIONS)
def test_estimator_with_failed_write_preserves_previous_output(tpz, survey, failure):
    save_model(tpz, "model.npz")
    write_hdf5_table("survey.hdf5", survey)
    previous_output = make_quiet_stage(TPZEstimator, model=tpz, output_mode="default", output="pz.hdf5").estimate(
        copy_rows(survey, slice(9))
    )
    previous_bytes = Path(previous_output.path).read_bytes()
    program = f"""
import os, resource, signal
from rail.afterburner.io.outputs import OutputWriter
from rail.estimation.algos.tpz import TPZEstimator
{FAILURE_INJECTIONS[failure]}
TPZEstimator.make_stage(model="model.npz", output="pz.hdf5", chunk_size=300).estimate("survey.hdf5")
"""
    result = run_subprocess(sys.executable, "-c", program, check=False)
    assert result.returncode == -9 if failure == "killed" else "File too large" in result.stderr
    assert Path("pz.hdf5").read_bytes() == previous_bytes
    assert Path("inprogress_pz.hdf5").exists() == (failure == "killed")


def test_estimator_with_input_path_as_output_raises_input_error(tpz, survey):
    write_hdf5_table("survey.hdf5", survey)
    with pytest.raises(InputError, match="is also the input"):
        make_quiet_stage(TPZEstimator, model=tpz, output_mode="default", output="survey.hdf5").estimate("survey.hdf5")
    assert_columns_equal(read_hdf5_table("survey.hdf5"), survey)


def test_estimator_with_compact_storage_meets_size_and_accuracy_limits(tpz, refiner, nnc, survey, pz, scores):
    large_survey = copy_rows(survey, np.arange(6000) % 1200)
    make_quiet_stage(TPZEstimator, model=tpz, storage="compact", output_mode="default", output="pz.hdf5").estimate(
        large_survey
    )
    assert Path("pz.hdf5").stat().st_size / 6000 <= 320
    compact = qp.read("pz.hdf5")[:1200]
    points = np.linspace(0, 3, 301)
    unpacked = qp.interp.create_ensemble(points, compact.pdf(points))
    for name, value in to_gridded_pdfs(pz).compute_metrics(survey["redshift"]).items():
        assert to_gridded_pdfs(unpacked).compute_metrics(survey["redshift"])[name] == pytest.approx(
            value, rel=0.02, abs=0.004
        )
    confidence = make_quiet_stage(NNCClassifier, model=nnc).classify(survey, compact).data["confidence"]
    assert np.abs(confidence - scores["confidence"]).mean() < 0.005
    refined = [
        make_quiet_stage(RefinerEstimator, model=refiner).estimate(survey, input_pdfs).data
        for input_pdfs in (compact, pz)
    ]
    assert np.abs(refined[0].ancil["zmean"] - refined[1].ancil["zmean"]).mean() < 0.002
