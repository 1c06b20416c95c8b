"""The flat output table, and the command with `--without-pdfs`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tables_io
from astropy.table import Table
from helpers import copy_rows, make_quiet_stage, read_stage_output

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.workflow import binned_sample


@pytest.fixture
def run_command(command, adapted, survey):
    adapted.save("model.npz")
    frame = pd.DataFrame(survey | {"tract": np.arange(1200) // 7, "field": ["COSMOS", "ECDFS é", None] * 400})
    frame.to_parquet("survey.pq")
    Path("parts").mkdir()
    frame[:500].to_parquet("parts/a.pq")
    frame[500:].to_parquet("parts/b.pq")
    return lambda *flags, apply="survey.pq": command(
        "--models=model.npz", "--apply", apply, "--keep-fraction=0.75", *flags
    )


@pytest.fixture(scope="module")
def expected(adapted, survey):
    return adapted.predict(survey, keep_fraction=0.75)


def test_command_by_default_writes_table_equal_to_to_pandas(run_command, expected):
    assert run_command() == 0
    table = pd.read_parquet("out/photoz.parquet")
    pd.testing.assert_frame_equal(table, expected.to_pandas())
    assert list(table)[:7] == ["id", "ra", "dec", "z_mode", "z_mean", "z_median", "z_best"]
    assert len(Table.read("out/photoz.parquet")) == 1200
    assert run_command(apply="parts") == 0
    pd.testing.assert_frame_equal(pd.read_parquet("out/photoz"), table)


@pytest.mark.parametrize("table_format", ["parquet", "fits", "hdf5"])
def test_command_with_prefix_and_carry_columns_writes_them_in_each_format(run_command, expected, table_format):
    assert run_command("--table-prefix=ab_", "--carry-columns=TRACT,field", "--table-format", table_format) == 0
    table_path = f"out/photoz.{table_format}"
    table = pd.read_parquet(table_path) if table_format == "parquet" else tables_io.read(table_path)
    np.testing.assert_array_equal(table["ab_z_err95_high"], expected["z_err95_high"])
    np.testing.assert_array_equal(table["ab_selected"], expected["selected"])
    assert table["tract"][14] == 2
    assert np.asarray(table["field"])[1] in ("ECDFS é", "ECDFS é".encode())
    if table_format == "parquet":
        assert table["field"].isna().sum() == 400


@pytest.mark.parametrize(
    ("flag", "message"), [("--carry-columns=trakt", "carry_columns"), ("--carry-columns=confidence", "table_prefix")]
)
def test_command_with_invalid_carry_columns_fails_before_prediction(run_command, survey, flag, message, capsys):
    pd.DataFrame(survey | {"confidence": 1}).to_parquet("survey.pq")
    assert run_command(flag) == 1
    stderr = capsys.readouterr().err
    assert message in stderr
    assert "Applying" not in stderr


@pytest.mark.parametrize("apply", ["survey.pq", "parts"])
@pytest.mark.parametrize("bin_options", [{}, {"bin_edges": [0.2, 0.7, 1.0, 2.0]}])
def test_command_without_pdfs_writes_same_table_and_nz(run_command, expected, apply, bin_options, monkeypatch):
    monkeypatch.setattr(binned_sample, "NZ_SHAPE_SAMPLE_ROWS", 600)
    assert run_command("--without-pdfs", *(["--bin-edges=0.2,0.7,1,2"] if bin_options else []), apply=apply) == 0
    assert not list(Path("out").glob("pz*"))
    result = expected.bin(**bin_options)
    pd.testing.assert_frame_equal(pd.read_parquet(next(Path("out").glob("photoz*"))), result.to_pandas())
    nz, stored = result.nz(), read_stage_output("out/nz.hdf5")
    np.testing.assert_allclose(stored["mean"], nz.mean, atol=1e-5)
    np.testing.assert_allclose(stored["mean_error"], nz.mean_error, rtol=0.05)
    # The shape of each bin's n(z) is estimated from about 90 PDFs.
    assert 0 < np.abs(np.cumsum(stored["yvals"] - nz.density, axis=1)).max() * 0.01 < 0.15


def test_command_with_changed_table_prefix_reuses_completed_pdfs(run_command, capsys):
    assert run_command(apply="parts") == 0
    assert run_command("--table-prefix=ab_", apply="parts") == 0
    assert "2 of 2 files are done already" in capsys.readouterr().err
    assert "ab_z_best" in pd.read_parquet("out/photoz")


def test_table_writer_with_external_pdfs_matches_prediction_from_qp(survey, pz):
    table = make_quiet_stage(stages.PhotozTableWriter).tabulate(survey, pz).data
    expected = ab.Prediction.from_qp(pz)
    for name in ("z_best", "z_err68_low", "confidence"):
        np.testing.assert_allclose(table[name], expected[name], atol=1e-5)
    with pytest.raises(ab.InputError, match="1,200 PDFs"):
        make_quiet_stage(stages.PhotozTableWriter).tabulate(copy_rows(survey, slice(5)), pz)
