"""The command's output directory: reruns lose no data and leave no stale output among the current ones."""

import errno
import json
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
from astropy.table import Table
from helpers import (
    REPOSITORY_ROOT,
    assert_columns_equal,
    copy_rows,
    drop_columns,
    make_quiet_stage,
    make_small_stage_flags,
    read_stage_output,
    run_subprocess,
    write_hdf5_table,
)

from rail.afterburner.errors import InputError
from rail.afterburner_stages import SurveyApplier

SMALL_STAGE_FLAGS = make_small_stage_flags("tpz_inform", "refiner_inform", "nnc_inform")
UNREACHABLE_LIMIT_FLAG = "--max-outlier-rate=0.00001"


def get_tile(table, tile_index):
    return copy_rows(table, slice(100 * tile_index, 100 * (tile_index + 1)))


def write_table(name, table):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Table(table).write(name, overwrite=True)


@pytest.fixture
def tile_files(survey):
    for tile_index in range(4):
        write_table(f"sky/t{tile_index}.fits", get_tile(survey, tile_index))


@pytest.fixture
def run_with_models(command, models, tile_files):
    return lambda *flags, apply="sky": command("--models", models, "--apply", apply, *flags, with_report=False)


def read_visible_files(directory="out"):
    """Return the bytes of each non-hidden file under `directory`, by relative path."""
    files = (path for path in Path(directory).rglob("*") if path.is_file() and "/." not in str(path))
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def list_product_files(product):
    return sorted(read_visible_files(f"out/{product}"))


def get_tile_outputs(files, *tile_indices):
    return [
        content for name, content in files.items() if name.endswith(tuple(f"t{index}.hdf5" for index in tile_indices))
    ]


def read_attribute_values(product, name):
    """Return the distinct values of the HDF5 attribute `name` in the files of `product`."""
    values = set()
    for path in Path("out", product).rglob("*.hdf5"):
        with h5py.File(path) as file:
            values.add(str(file.attrs[name]))
    return values


@pytest.mark.parametrize("subset_pattern", ["sky/t0.fits", "sky/t[01].fits"])
def test_rerun_with_fewer_files_deletes_no_output(run_with_models, subset_pattern, capsys):
    assert run_with_models() == 0
    before = read_visible_files()
    assert run_with_models(apply=subset_pattern) == 0
    after = read_visible_files()
    assert all(content in after.values() for content in get_tile_outputs(before, 2, 3))
    assert len(get_tile_outputs(before, 2, 3)) == 6
    assert (after["pz/t3.hdf5"], after["scores/t3.hdf5"]) == (before["pz/t3.hdf5"], before["scores/t3.hdf5"])
    assert after["superseded/1/bins/t3.hdf5"] == before["bins/t3.hdf5"]  # The bins' edges have changed.
    assert "bins/t3.hdf5" not in after
    assert "pz/t3.hdf5" in capsys.readouterr().err


def test_rerun_with_new_threshold_or_grid_supersedes_outputs_unless_pruning(run_with_models):
    assert run_with_models() == 0
    assert run_with_models("--min-confidence=0.5", apply="sky/t[01].fits") == 0
    assert read_attribute_values("scores", "threshold") == {"0.5"}
    assert len(read_attribute_values("bins", "bin_edges")) == 1
    assert len(list_product_files("pz")) == 4
    assert run_with_models("--nzbins=101", apply="sky/t[012].fits") == 0
    assert [read_stage_output(f"out/pz/{name}")["yvals"].shape[1] for name in list_product_files("pz")] == [101] * 3
    assert read_stage_output("out/superseded/2/pz/t3.hdf5")["yvals"].shape[1] == 301
    assert run_with_models("--nzbins=101", "--prune", apply="sky/t[01].fits") == 0
    assert (
        list_product_files("pz") == list_product_files("scores") == list_product_files("bins") == ["t0.hdf5", "t1.hdf5"]
    )
    assert not Path("out/superseded/3").exists()


def test_rerun_with_other_inputs_of_same_name_preserves_previous_outputs(run_with_models, survey):
    assert run_with_models() == 0
    before = read_visible_files()
    write_table("other/t0.fits", get_tile(survey, 7))
    assert run_with_models(apply="other") == 0
    assert read_visible_files()["superseded/1/pz/t0.hdf5"] == before["pz/t0.hdf5"]
    np.testing.assert_array_equal(read_stage_output("out/pz/t0.hdf5")["id"], get_tile(survey, 7)["id"])


@pytest.mark.parametrize("apply", ["sky", "sky/t0.fits"])
def test_rerun_with_invalid_input_leaves_outputs_unchanged(run_with_models, apply, capsys):
    assert run_with_models(apply=apply) == 0
    before = read_visible_files()
    assert run_with_models("--nzbins=101", UNREACHABLE_LIMIT_FLAG, apply=apply) == 1
    assert "No threshold meets the accuracy limit" in capsys.readouterr().err
    Path("sky/t0.fits").rename("elsewhere.fits")
    Path("sky/t0.fits").symlink_to("unmounted/t0.fits")
    assert run_with_models(apply=apply) == 1
    assert "sky/t0.fits" in capsys.readouterr().err
    assert read_visible_files() == before


@pytest.mark.parametrize("product", ["pz", "scores", "bins"])
def test_rerun_with_modified_output_neither_overwrites_nor_prunes_it(run_with_models, product, capsys):
    assert run_with_models() == 0
    with h5py.File(f"out/{product}/t3.hdf5", "r+") as file:
        file["user_data"] = [1]
    before = read_visible_files()
    assert run_with_models("--keep-fraction=0.3") == 1
    assert f"{product}/t3.hdf5 would be overwritten" in capsys.readouterr().err
    assert read_visible_files() == before
    assert run_with_models("--prune", apply="sky/t[01].fits") == 0
    assert before[f"{product}/t3.hdf5"] in read_visible_files().values()


def test_rerun_with_new_sibling_directory_keeps_output_names(run_with_models, survey, capsys):
    Path("all").mkdir()
    Path("sky").rename("all/north")
    assert run_with_models(apply="all") == 0
    before = read_visible_files("out/pz")
    write_table("all/south/t0.fits", get_tile(survey, 7))
    assert run_with_models(apply="all") == 0
    assert "4 of 5 files are done" in capsys.readouterr().err
    assert list_product_files("pz") == sorted([*before, "south/t0.hdf5"])
    assert read_visible_files("out/pz").items() >= before.items()
    assert not Path("out/superseded").exists()


def test_command_without_id_column_generates_unique_stable_ids(run_with_models, survey):
    def read_object_ids():
        return {
            name: read_stage_output(f"out/scores/{name}")["object_id"].tolist() for name in list_product_files("scores")
        }

    for tile_index in (1, 2):
        write_table(f"no_ids/t{tile_index}.fits", drop_columns(get_tile(survey, tile_index), "id"))
    assert run_with_models(apply="no_ids") == 0
    assert read_object_ids() == {"t1.hdf5": [*range(100)], "t2.hdf5": [*range(100, 200)]}
    write_table("no_ids/t0.fits", drop_columns(get_tile(survey, 0), "id"))
    assert run_with_models(apply="no_ids") == 0
    assert read_object_ids() == {"t0.hdf5": [*range(200, 300)], "t1.hdf5": [*range(100)], "t2.hdf5": [*range(100, 200)]}
    write_table("no_ids/t3.fits", get_tile(survey, 3))
    assert run_with_models(apply="no_ids") == 1


@pytest.mark.parametrize("flock", ["supported", "ENOSYS", "ENOLCK"])
def test_command_with_locked_output_directory_fails(run_with_models, flock, monkeypatch, capsys):
    def raise_flock_error(*arguments):
        raise OSError(getattr(errno, flock), "flock is not supported")

    if flock != "supported":
        monkeypatch.setattr("fcntl.flock", raise_flock_error)
    original_copyfile, exit_codes = shutil.copyfile, []

    def copy_after_concurrent_run(*arguments):
        """Start a second run when the first, which holds the lock, copies its models."""
        if not exit_codes:
            exit_codes.append(None)
            exit_codes[0] = run_with_models("--min-confidence=0.2")
        return original_copyfile(*arguments)

    monkeypatch.setattr("shutil.copyfile", copy_after_concurrent_run)
    assert (run_with_models(), exit_codes) == (0, [1])
    assert "Another process is writing into" in capsys.readouterr().err
    assert read_attribute_values("scores", "threshold") == {"0.9"}
    assert run_with_models() == 0


SIGKILL_PROGRAM = """
import os, shutil, sys
from rail.afterburner.cli.main import main
from rail.afterburner.io import galaxy_reader
original_move, original_open = shutil.move, galaxy_reader.open_catalogue
galaxy_reader.open_catalogue = lambda file, *arguments: (
    os.kill(os.getpid(), 9) if sys.argv[1] in str(file) else original_open(file, *arguments)
)
shutil.move = lambda source, destination: (
    os.kill(os.getpid(), 9) if sys.argv[1] in str(destination) else original_move(source, destination)
)
main(["run", "--out=out", "--set=forecast=false", *sys.argv[2:]])
"""


def test_command_after_sigkill_preserves_outputs_and_resumes(run_with_models, models, capsys):
    def run_until_killed(trigger_path):
        flags = ["--models", models, "--apply=sky", "--nzbins=101"]
        assert run_subprocess(sys.executable, "-c", SIGKILL_PROGRAM, trigger_path, *flags, check=False).returncode == -9

    assert run_with_models() == 0
    before = read_visible_files()
    run_until_killed("sky/t2.fits")
    assert read_visible_files() == before
    run_until_killed("out/scores/t1.hdf5")  # During the commit of the staged files.
    capsys.readouterr()
    assert run_with_models("--nzbins=101") == 0
    assert "4 of 4 files are done" in capsys.readouterr().err
    assert [read_stage_output(f"out/pz/{name}")["yvals"].shape[1] for name in list_product_files("pz")] == [101] * 4
    assert sorted(path.name for path in Path("out").glob(".*")) == [".rail-afterburner.json"]


def test_rerun_with_modified_file_in_training_list_retrains(command, tile_files, train, capsys):
    def run_and_detect_training():
        assert command("--train=spec.files", "--apply=sky", *SMALL_STAGE_FLAGS) == 0
        return "Training" in capsys.readouterr().err

    Path("spec.files").write_text("a.hdf5\nb.hdf5\n")
    write_hdf5_table("a.hdf5", copy_rows(train, slice(200)))
    write_hdf5_table("b.hdf5", copy_rows(train, slice(200, 400)))
    assert [run_and_detect_training(), run_and_detect_training()] == [True, False]
    before = read_visible_files()
    write_hdf5_table("b.hdf5", copy_rows(train, slice(400, 600)))
    assert run_and_detect_training()
    assert all(read_visible_files()[name] != before[name] for name in ("model.npz", "pz/t0.hdf5"))


@pytest.mark.parametrize("apply", ["sky", "sky/t0.fits"])
def test_command_with_unreachable_accuracy_limit_keeps_trained_models(command, tile_files, train, apply, capsys):
    flags = [
        "--train",
        write_hdf5_table("train.hdf5", copy_rows(train, slice(400))),
        "--apply",
        apply,
        *SMALL_STAGE_FLAGS,
    ]
    assert command(*flags, UNREACHABLE_LIMIT_FLAG) == 1
    assert read_visible_files() == {}
    staged_models_directory = capsys.readouterr().err.split("--models ")[-1].strip()
    assert command("--models", staged_models_directory, "--apply", apply, "--out=other") == 0
    assert command(*flags) == 0
    assert "Training" not in capsys.readouterr().err
    assert read_visible_files()["model.npz"] == read_visible_files("other")["model.npz"]


@pytest.mark.parametrize(
    "flag",
    [
        "--train=sky/t0.fits",
        "--preset=paper",
        "--set=n_trees=5",
        "--set=boundary=0.05",
        "--secure-if={flag: [1, 2]}",
        "--spec=sky/t0.fits",
        "--set=n_points=500",
        "--set=tpz_apply.keep_fraction=0.5",
    ],
)
def test_command_with_models_and_unused_option_fails(run_with_models, flag, capsys):
    assert run_with_models(flag, apply="sky/t0.fits") == 1
    assert "has no effect" in capsys.readouterr().err
    assert not Path("out").exists()


def test_command_with_mixed_directory_reads_gzip_and_logs_skipped_files(run_with_models, survey, capsys):
    Path("sky/t3.fits").unlink()
    write_table("sky/t3.fits.gz", get_tile(survey, 3))
    Path("sky/t4.fits.xz").write_bytes(b"")
    assert run_with_models() == 0
    assert list_product_files("pz") == [f"t{tile_index}.hdf5" for tile_index in range(4)]
    np.testing.assert_array_equal(read_stage_output("out/pz/t3.hdf5")["id"], get_tile(survey, 3)["id"])
    assert "Skipped paths that are not catalogue files of this survey: sky/t4.fits.xz" in capsys.readouterr().err


@pytest.mark.parametrize("apply", ["lake", "lake/**/*.parquet"])
def test_command_with_auxiliary_parquet_files_skips_them(run_with_models, survey, apply, capsys):
    auxiliary_files = ["_temporary/0/part.parquet", "_delta_log/0.checkpoint.parquet", "data_thumbnail.parquet"]
    for name in ("part.parquet", *auxiliary_files):
        Path("lake", name).parent.mkdir(parents=True, exist_ok=True)
        pd.DataFrame(get_tile(survey, 0)).to_parquet(f"lake/{name}")
    assert run_with_models(apply=apply) == 0
    assert list_product_files("pz") == ["part.hdf5"]
    log = capsys.readouterr().err
    assert all(name.split("/")[0] in log for name in auxiliary_files)


def test_command_with_symlinked_duplicate_input_fails(run_with_models, capsys):
    Path("sky/latest.fits").symlink_to("t3.fits")
    assert run_with_models() == 1
    assert "t3.fits is in the survey 2 times" in capsys.readouterr().err


def test_command_with_custom_grid_gives_same_outputs_for_file_and_directory(run_with_models, survey):
    write_table("one/t0.fits", get_tile(survey, 0))
    flags = ["--nzbins=21", "--set=zconf_width=0.05", "--set=calc_summary_stats=true"]
    assert run_with_models(*flags, apply="one") == run_with_models(*flags, "--out=single", apply="one/t0.fits") == 0
    for product in ("pz", "scores", "bins"):
        assert_columns_equal(read_stage_output(f"out/{product}/t0.hdf5"), read_stage_output(f"single/{product}.hdf5"))


def test_survey_applier_on_rerun_preserves_previous_outputs(command, models, tile_files):
    def apply_to_tiles(*tile_indices, **options):
        Path("sky.files").write_text("".join(f"sky/t{tile_index}.fits\n" for tile_index in tile_indices))
        files = {path.stem: path for path in models.iterdir()}
        make_quiet_stage(SurveyApplier, survey_dir="out", forecast=False, **files, **options).apply("sky.files")

    apply_to_tiles(0, 1)
    before = read_visible_files()
    with pytest.raises(InputError, match="No threshold"):
        apply_to_tiles(0, 1, nzbins=101, max_sigma=1e-4)
    assert read_visible_files() == before
    apply_to_tiles(0)
    assert all(content in read_visible_files().values() for content in get_tile_outputs(before, 1))


def test_command_with_format_1_directory_migrates_without_data_loss(run_with_models):
    for name in ("report.html", "pz/t0.hdf5", "scores/t0.hdf5", "bins/t0.hdf5", ".survey/entries/t0.hdf5.json"):
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).write_text(name)
    report_stat = Path("out/report.html").stat()
    manifest = {"files": {"report.html": [report_stat.st_size, report_stat.st_mtime_ns]}, "training": "0"}
    Path("out/.rail-afterburner.json").write_text(json.dumps(manifest))
    assert run_with_models() == 0
    assert len(list_product_files("pz")) == 4
    assert read_visible_files()["superseded/1/scores/t0.hdf5"] == b"scores/t0.hdf5"


def test_command_with_launcher_of_singleton_mpi_ranks_fails(run_with_models, capfd):
    pytest.importorskip("mpi4py")
    Path("launch").write_text('#!/bin/sh\nshift\n"$@" &\n"$@"\nstatus=$?\nwait\nexit $status\n')
    Path("launch").chmod(0o755)
    Path("site.yaml").write_text(f"site: {{name: local, mpi_command: {Path('launch').absolute()}}}")
    assert run_with_models("--nprocess=2", "--site=site.yaml") == 1
    assert "2 processes were started, but MPI gives each of them rank 0" in capfd.readouterr().err
    assert not Path("out").exists()


def test_command_with_slurm_site_passes_cpus_per_task(run_with_models, monkeypatch):
    pytest.importorskip("mpi4py")
    Path("site.yaml").write_text(
        (REPOSITORY_ROOT / "pipelines/sites/slurm.yaml").read_text().replace("process: 1", "process: 3")
    )
    Path("srun").write_text('#!/bin/sh\necho "$@" > "$0.called"\nexit 1\n')
    Path("srun").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    assert run_with_models("--nprocess=2", "--site=site.yaml") == 1
    assert Path("srun.called").read_text().startswith("-u --cpus-per-task=3 -n 2 ")


def test_command_with_write_failure_prints_one_line_error(models, survey):
    program = """
import resource, signal, sys
from rail.afterburner.cli.main import main
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (5_000_000, 5_000_000))
sys.exit(main(sys.argv[1:]))
"""
    large_catalogue = write_hdf5_table("large.hdf5", copy_rows(survey, np.arange(6000) % 1200))
    result = run_subprocess(
        sys.executable, "-c", program, "run", "--models", models, "--apply", large_catalogue, "--out=out", check=False
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("rail-afterburner: error: Cannot write")
    assert "File too large" in result.stderr
    assert not Path("out").exists()
