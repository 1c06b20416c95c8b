"""Distilled models, through each interface."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import (
    SMALL_CHAIN_OPTIONS,
    assert_columns_equal,
    copy_rows,
    has_flag,
    make_quiet_stage,
    make_small_stage_flags,
    read_stage_output,
    run_pipeline_in_process,
    write_hdf5_table,
)
from simulation import BAND_OPTIONS, drop_redshifts, simulate_catalogue

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.estimators import distillation
from rail.afterburner.flags import Flag

STUDENT_OPTIONS = {"student_rows": 16_000, "student_epochs": 50}
BRIEF_STUDENT_OPTIONS = {"student_rows": 1000, "student_epochs": 1}
BRIEF_STUDENT_FLAGS = ("--distill=true", "--student-rows=1000", "--student-epochs=1")
BANDS, ERROR_BANDS = BAND_OPTIONS["bands"], BAND_OPTIONS["err_bands"]


@pytest.fixture(scope="module")
def spectra():
    return simulate_catalogue(4000, 1, depth_reduction=1.0, ra=30.0)


@pytest.fixture(scope="module")
def wide():
    """A shallower survey in another field, of which a tenth lacks the first band."""
    table = simulate_catalogue(20_000, 2, depth_reduction=1.5)
    table[BANDS[0]][::10] = np.nan
    return table


@pytest.fixture(scope="module")
def teacher(spectra, wide):
    return ab.fit(spectra, drop_redshifts(wide), **BAND_OPTIONS, **SMALL_CHAIN_OPTIONS)


@pytest.fixture(scope="module")
def distilled(teacher, wide):
    model = teacher.distill(drop_redshifts(wide), **STUDENT_OPTIONS)
    assert model.student is not None
    return model


@pytest.fixture
def accept_any_student(monkeypatch):
    """Disable the check, for tests that train a student for one epoch and concern only the interfaces."""
    monkeypatch.setattr(distillation, "CHECK_SCORE_RANGES", {})


def find_teacher_rows(distilled, table):
    """Return the mask of the rows whose result is exactly the teacher's."""
    first, second = (model.predict(table, insist=True) for model in (distilled, replace(distilled, student=None)))
    return (first["yvals"] == second["yvals"]).all(axis=1) & (first["confidence"] == second["confidence"])


def test_distilled_model_on_new_rows_keeps_accuracy_limit_flags_and_nz(teacher, distilled):
    table = simulate_catalogue(20_000, 3, depth_reduction=1.5)
    table[BANDS[0]][::10] = np.nan
    expected, result = (
        model.predict(table, max_outlier_rate=0.02, storage="mixture") for model in (teacher, distilled)
    )
    assert np.mean(result["zmean"] != expected["zmean"]) > 0.97
    np.testing.assert_array_equal(result["flags"], expected["flags"])
    scores, expected_scores = (each.get_pdfs().compute_metrics(table["redshift"]) for each in (result, expected))
    assert scores["cde_loss"] < 0.98 * expected_scores["cde_loss"]
    assert scores["pit_ks"] < expected_scores["pit_ks"] + 0.01
    assert result.evaluate()["outliers"] < 0.02
    assert result["selected"].mean() == pytest.approx(expected["selected"].mean(), abs=0.03)
    nz, expected_nz = result.nz(), expected.nz()
    errors, expected_errors = nz.mean - result.true_nz().mean, expected_nz.mean - expected.true_nz().mean
    assert (np.abs(errors - expected_errors) < nz.mean_error).all()


def test_distilled_model_sends_training_and_unfamiliar_rows_to_teacher(distilled, spectra, wide):
    rows = copy_rows(wide, slice(300))
    assert find_teacher_rows(distilled, rows).mean() < 0.03
    assert find_teacher_rows(distilled, copy_rows(spectra, slice(300))).all()
    assert has_flag(distilled.predict(copy_rows(spectra, slice(300)), insist=True)["flags"], Flag.TRAINING_ROW).all()
    is_changed = np.arange(300) < 30
    changes = (
        {BANDS[2]: np.where(is_changed, np.nan, rows[BANDS[2]])},
        {BANDS[2]: rows[BANDS[2]] - 3 * is_changed},
        {name: rows[name] * np.where(is_changed, 10, 1) for name in ERROR_BANDS},
    )
    for change in changes:
        assert find_teacher_rows(distilled, rows | change)[is_changed].all()


def test_distilled_model_result_depends_on_the_row_alone(distilled, wide):
    table, order = copy_rows(wide, slice(700)), np.random.default_rng(0).permutation(700)
    distilled.save("model.npz")
    result = distilled.predict(table, storage="mixture")
    shuffled = ab.load("model.npz").predict(copy_rows(table, order), storage="mixture", chunk_size=97)
    assert_columns_equal(shuffled.columns, copy_rows(result.columns, order))
    gridded = distilled.predict(table, nzbins=601)
    np.testing.assert_allclose(gridded["zmean"], result["zmean"], atol=2e-3)
    assert np.mean(gridded["confidence"] == result["confidence"]) > 0.97
    assert len(distilled.predict(copy_rows(table, slice(0)), storage="mixture").to_pandas()) == 0


def test_distill_with_failed_check_or_few_rows_returns_teacher_and_warns(teacher, wide, capsys):
    assert teacher.distill(wide, **BRIEF_STUDENT_OPTIONS).student is None
    assert "the student's cde_fraction is" in capsys.readouterr().err
    assert teacher.distill(copy_rows(wide, slice(100))).student is None
    assert "100 usable galaxies (minimum 1,000)" in capsys.readouterr().err
    with pytest.raises(ab.InputError, match="zero point"):
        teacher.distill(wide | {BANDS[1]: wide[BANDS[1]] + 0.3})


def test_student_is_dropped_for_another_survey_or_redshift_range(teacher, distilled, wide, capsys):
    assert distilled.adapt(drop_redshifts(wide)).student is distilled.student
    assert distilled.adapt(copy_rows(wide | {BANDS[1]: wide[BANDS[1]] + 0.1}, slice(3000))).student is None
    rows = copy_rows(wide, slice(200))
    assert_columns_equal(distilled.predict(rows, zmax=1.0).columns, teacher.predict(rows, zmax=1.0).columns)
    messages = capsys.readouterr().err
    assert "is discarded" in messages
    assert "another zmin or zmax" in messages


@pytest.mark.usefixtures("accept_any_student")
def test_distillation_through_each_interface_and_partitioning_gives_one_model(teacher, wide, command):
    lsdb = pytest.importorskip("lsdb")
    table = drop_redshifts(copy_rows(wide, slice(3000)))
    teacher.save("teacher.npz")
    Path("survey").mkdir()
    for index in range(3):
        write_hdf5_table(f"survey/{index}.hdf5", copy_rows(table, slice(2 - index, None, 3)))
    assert command("--models=teacher.npz", "--apply=survey", *BRIEF_STUDENT_FLAGS, with_report=False) == 0
    adapted, catalog = teacher.adapt(table), lsdb.from_dataframe(pd.DataFrame(table), partition_rows=1000)
    models = (
        ab.load("out"),
        make_quiet_stage(stages.ModelDistiller, model=adapted, **BRIEF_STUDENT_OPTIONS).distill(table).data,
        ab.summarize_catalog(teacher, catalog, distill=True, **BRIEF_STUDENT_OPTIONS).model,
    )
    expected = adapted.distill(table, **BRIEF_STUDENT_OPTIONS)
    assert expected.student.check_scores["student_fraction"] > 0.9
    for model in models:
        assert_columns_equal(model.predict(table).columns, expected.predict(table).columns)


def test_command_keeps_student_unless_distill_is_false_and_matches_under_mpi(distilled, wide, command, capsys):
    pytest.importorskip("mpi4py")
    distilled.save("model.npz")
    flags = ("--models=model.npz", "--apply", write_hdf5_table("survey.hdf5", wide), "--storage=mixture")
    assert command(*flags, with_report=False) == 0
    expected = distilled.predict(wide, storage="mixture").to_pandas()
    pd.testing.assert_frame_equal(pd.read_parquet("out/photoz.parquet"), expected, check_dtype=False)
    assert command(*flags, "--out=mpi", "--nprocess=2", with_report=False) == 0
    for name in ("pz.hdf5", "scores.hdf5", "bins.hdf5", "nz.hdf5"):
        assert_columns_equal(read_stage_output(f"mpi/{name}"), read_stage_output(f"out/{name}"))
    assert command(*flags, "--distill=false", with_report=False) == 0
    assert ab.load("out").student is None
    assert command(*flags, "--distill=often") == 1
    assert "must be auto, true or false" in capsys.readouterr().err


@pytest.mark.parametrize("survey_path", ["survey/0.hdf5", "survey"])
@pytest.mark.usefixtures("accept_any_student")
def test_command_for_large_survey_distils_and_writes_equivalent_pipeline(
    spectra, wide, command, monkeypatch, capsys, survey_path
):
    monkeypatch.setattr("rail.afterburner.workflow.distillation.MIN_AUTO_DISTILLATION_ROWS", 1500)
    Path("survey").mkdir()
    write_hdf5_table("survey/0.hdf5", copy_rows(wide, slice(1500)))
    flags = (
        *("--train", write_hdf5_table("train.hdf5", copy_rows(spectra, slice(800))), "--apply", survey_path),
        *("--bands", ",".join(BANDS), "--err-bands", ",".join(ERROR_BANDS), *BRIEF_STUDENT_FLAGS[1:]),
        *make_small_stage_flags("tpz_inform", "refiner_inform", "nnc_inform"),
    )
    for _ in range(2):
        assert command(*flags, with_report=False) == 0
    assert capsys.readouterr().err.count("Distilling the model") == 1
    assert ab.load("out").student.check_scores["student_fraction"] > 0.9
    Path("copy").mkdir()
    for path in (*Path("out").glob("*.yaml"), *Path("out").glob("apply*")):
        shutil.copy(path, "copy")
    monkeypatch.chdir("copy")
    run_pipeline_in_process("pipeline.yaml")
    table_path = "photoz/0.parquet" if survey_path == "survey" else "photoz.parquet"
    pd.testing.assert_frame_equal(pd.read_parquet(table_path), pd.read_parquet(f"../out/{table_path}"))
