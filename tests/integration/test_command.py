"""End-to-end tests of `rail-afterburner run`."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from helpers import (
    BAND_COLUMNS,
    ERROR_COLUMNS,
    REPOSITORY_ROOT,
    assert_columns_equal,
    copy_rows,
    make_small_stage_flags,
    read_stage_output,
    run_subprocess,
    write_hdf5_table,
)

import rail.afterburner as ab
from rail.afterburner.cli.demo import format_accuracy_table
from rail.afterburner.cli.main import main

SPECIAL_COLUMN_NAME = "{{ <b>$g_{$"


FAST_RUN_FLAGS = [*make_small_stage_flags("tpz_inform", "refiner_inform", "nnc_inform"), "--set=forecast=false"]


def rename_g_band(table):
    return {SPECIAL_COLUMN_NAME if name == BAND_COLUMNS[1] else name: column for name, column in table.items()}


@pytest.fixture(scope="module")
def first_run(tmp_path_factory, train, survey):
    """A run with special characters in paths and a column name, and without the virtual environment on PATH."""
    directory = tmp_path_factory.mktemp("run") / "my $HOME data"
    directory.mkdir()
    pd.DataFrame(rename_g_band(copy_rows(train, slice(800)))).to_csv(directory / "spectra; 1.csv", index=False)
    pd.DataFrame(rename_g_band(survey)).to_parquet(directory / "the survey.pq")
    bands = ["--bands", ",".join(rename_g_band(dict.fromkeys(BAND_COLUMNS))), "--err-bands", ",".join(ERROR_COLUMNS)]
    files = ["--train", "spectra; 1.csv", "--apply", "the survey.pq", "--out", "out put"]
    script = Path(sys.executable).with_name("rail-afterburner")
    options = [*bands, "--keep-fraction=0.5", "--n-bins=3", *FAST_RUN_FLAGS]
    result = run_subprocess(script, "run", *files, *options, cwd=directory, env=os.environ | {"PATH": "/usr/bin:/bin"})
    return directory, result, options


@pytest.fixture
def rerun(first_run):
    """A function that runs the command with the models of `first_run` and the output directory `out`."""
    directory = first_run[0]

    def run_command(*options, apply=directory / "the survey.pq"):
        fixed_flags = ["--models", str(directory / "out put"), "--out", "out", "--set=forecast=false"]
        return main(["run", "--apply", str(apply), *fixed_flags, *options])

    return run_command


def test_command_with_special_characters_in_names_writes_expected_outputs(first_run, survey):
    directory, result, _ = first_run
    output_directory = directory / "out put"
    assert result.stdout.strip() == f"Report: {output_directory / 'report.html'}"
    assert "Selected 600 of 1,200 galaxies" in result.stderr
    np.testing.assert_array_equal(read_stage_output(output_directory / "pz.hdf5")["object_id"], survey["id"])
    assert read_stage_output(output_directory / "scores.hdf5")["selected"].sum() == 600
    assert set(read_stage_output(output_directory / "bins.hdf5")["tomo_bin_index"]) == {-99, 0, 1, 2}
    assert SPECIAL_COLUMN_NAME in yaml.safe_load((output_directory / "config.yaml").read_text())["global"]["bands"]
    assert "{{ &lt;b&gt;$g_{$" in (output_directory / "report.html").read_text()
    assert "best 75% by confidence        900" in format_accuracy_table(output_directory)


def test_ceci_with_generated_yaml_reproduces_outputs(first_run):
    shutil.copytree(first_run[0] / "out put", "copy", symlinks=True)
    output_paths = [Path("copy", name) for name in ("pz.hdf5", "scores.hdf5", "bins.hdf5", "nz.hdf5", "report.html")]
    for path in output_paths:
        path.unlink()
    run_subprocess("ceci", "pipeline.yaml", cwd="copy")
    for path in output_paths[:-1]:
        assert_columns_equal(read_stage_output(path), read_stage_output(first_run[0] / "out put" / path.name))
    assert "600 of 1,200 galaxies" in output_paths[-1].read_text()


def test_command_with_one_file_under_mpi_matches_serial_run(rerun, first_run, capsys):
    pytest.importorskip("mpi4py")
    assert rerun("--keep-fraction=0.5", "--n-bins=3", "--nprocess=2") == 0
    for name in ("pz.hdf5", "scores.hdf5", "bins.hdf5"):
        assert_columns_equal(read_stage_output(f"out/{name}"), read_stage_output(first_run[0] / "out put" / name))
    assert "Selected 600 of 1,200" in capsys.readouterr().err


def test_rerun_in_same_directory_overwrites_only_unmodified_outputs(rerun, first_run, survey, capsys):
    assert rerun("--keep-fraction=0.5") == 0
    assert_columns_equal(read_stage_output("out/scores.hdf5"), read_stage_output(first_run[0] / "out put/scores.hdf5"))
    Path("out/notes.txt").write_text("user notes")
    assert (
        rerun("--keep-fraction=0.2", apply=write_hdf5_table("fewer.hdf5", rename_g_band(copy_rows(survey, slice(100)))))
        == 0
    )
    assert read_stage_output("out/scores.hdf5")["selected"].sum() == 20
    assert not list(Path("out").glob("apply_input*"))

    before = Path("out/pz.hdf5").read_bytes()
    assert rerun("--max-sigma=0.0001") == 1
    Path("out/report.html").write_text("edited")
    assert rerun() == 1
    assert "report.html would be overwritten" in capsys.readouterr().err
    assert Path("out/pz.hdf5").read_bytes() == before
    assert [Path("out", name).read_text() for name in ("notes.txt", "report.html")] == ["user notes", "edited"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--apply=missing.hdf5"], "There is no file missing.hdf5"),
        (["--apply=other.hdf5"], "other.hdf5 has no column 'mag_u_lsst'"),
        (["--apply=none/*.pq"], "no catalogue files"),
        (["--redshift-col=z"], "has no column 'z'"),
        (["--keep-fraction=75"], "keep_fraction must be from 0 to 1"),
        (["--set=n_tres=5"], "The nearest is 'n_trees'"),
        (["--set=tpz.n_trees=5"], "no stage 'tpz'"),
        (["--set=tpz_apply.nzbins=50"], "The model runs the stage tpz_apply internally"),
        (["--catalog-tag=comcam"], "'com_cam'"),
        (["--models=."], "--train has no effect with --models"),
        (["--neighbours", "--set=ra_col=alpha"], "no column 'alpha'"),
        (["--out=train.hdf5"], "is a file"),
    ],
)
def test_command_with_invalid_argument_prints_one_line_error_and_writes_nothing(train, options, message, capsys):
    write_hdf5_table("train.hdf5", train)
    write_hdf5_table("other.hdf5", {"g": np.ones(3)})
    assert main(["run", "--train=train.hdf5", "--apply=train.hdf5", "--out=out", *options]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("rail-afterburner: error: ")
    assert message in line
    assert not Path("out").exists()


def test_command_with_augment_and_neighbours_writes_their_outputs(train, survey):
    bright_sample = copy_rows(train, (train["mag_i_lsst"] < 23.5) | (np.arange(3000) < 200))
    files = [
        f"--train={write_hdf5_table('train.hdf5', bright_sample)}",
        f"--apply={write_hdf5_table('survey.hdf5', survey)}",
        "--out=out",
    ]
    assert (
        main(
            [
                "run",
                *files,
                "--augment",
                "--neighbours",
                *FAST_RUN_FLAGS,
                *make_small_stage_flags("neznet_inform", "sharpener_inform"),
            ]
        )
        == 0
    )
    assert read_stage_output("out/sharpened.hdf5")["yvals"].shape == (1200, 1450)
    assert np.isin(read_stage_output("out/neighbours.hdf5")["neighbour_id"], bright_sample["id"]).all()
    assert ab.load("out").adaptation.diagnostics.augmented_row_count > 300


@pytest.fixture
def partition_names(survey):
    names = ["order=1/pixel=0", "order=1/pixel=1", "order=2/pixel=0"]
    for name, rows in zip(names, (slice(500), slice(500, 500), slice(500, None)), strict=True):
        Path("sky", name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(rename_g_band(copy_rows(survey, rows))).to_parquet(f"sky/{name}.parquet")
    return names


def concatenate_outputs(product, names):
    parts = [read_stage_output(f"out/{product}/{name}.hdf5") for name in names]
    return {column: np.concatenate([part[column] for part in parts]) for column in parts[0]}


def test_command_with_many_files_under_mpi_matches_serial_single_file_run(
    rerun, first_run, partition_names, monkeypatch
):
    pytest.importorskip("mpi4py")
    Path("srun").write_text('#!/bin/sh\necho "$@" > "$0.called"\nshift 2\nexec mpiexec "$@"\n')  # A stub of srun.
    Path("srun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    site = f"--site={REPOSITORY_ROOT / 'pipelines/sites/slurm.yaml'}"
    assert rerun("--keep-fraction=0.5", "--n-bins=3", "--nprocess=2", site, apply="sky") == 0
    assert Path("srun.called").read_text().startswith("-u --cpus-per-task=1 -n 2 ")
    for product in ("pz", "scores", "bins"):
        assert_columns_equal(
            concatenate_outputs(product, partition_names), read_stage_output(first_run[0] / f"out put/{product}.hdf5")
        )
    assert "600 of 1,200 galaxies" in Path("out/report.html").read_text()


def test_rerun_on_survey_recomputes_only_missing_or_stale_outputs(first_run, partition_names, survey, capsys):
    directory, _, options = first_run

    def run_command(*extra_flags):
        assert (
            main(
                [
                    "run",
                    "--train",
                    str(directory / "spectra; 1.csv"),
                    "--apply=sky/*/*.parquet",
                    "--out=out",
                    *options,
                    *extra_flags,
                ]
            )
            == 0
        )
        return capsys.readouterr().err

    assert "0 of 3 files are done" in run_command()
    Path(f"out/pz/{partition_names[0]}.hdf5").unlink()  # Simulate an interrupted run.
    log = run_command("--keep-fraction=0.25")
    assert "2 of 3 files are done" in log
    assert "Training" not in log
    assert concatenate_outputs("scores", partition_names)["selected"].sum() == 300

    Path(f"sky/{partition_names[1]}.parquet").unlink()
    pd.DataFrame(rename_g_band(copy_rows(survey, slice(7)))).to_parquet(f"sky/{partition_names[2]}.parquet")
    assert "1 of 2 files are done" in run_command()
    assert len(read_stage_output(f"out/scores/{partition_names[2]}.hdf5")["selected"]) == 7
    assert not Path(f"out/scores/{partition_names[1]}.hdf5").exists()


@pytest.mark.parametrize(
    ("subcommand", "expected_text"),
    [([], "{demo,run}"), (["demo"], "(default: afterburner_demo)"), (["run"], "90% of the output size")],
)
def test_command_with_help_flag_prints_description_of_options(subcommand, expected_text, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*subcommand, "--help"])
    assert expected_text in " ".join(capsys.readouterr().out.split())
