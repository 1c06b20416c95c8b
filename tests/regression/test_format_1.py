"""Backward compatibility with stored models and outputs of format 1."""

from dataclasses import replace

import h5py
import numpy as np
import pytest
import qp
from helpers import (
    REPOSITORY_ROOT,
    assert_columns_equal,
    copy_rows,
    make_quiet_stage,
    read_hdf5_table,
    read_stage_output,
    to_column_dict,
    write_hdf5_table,
)

from rail.afterburner import challenge, load
from rail.afterburner.io.models import load_model, save_model, serialize_model
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner_stages import TomographicBinner

FORMAT_1_DIRECTORY = REPOSITORY_ROOT / "tests/format_1"


def evaluate_cdfs(grid, density, z):
    return Pdfs.from_unnormalized(grid, density).cdf(np.tile(z, (len(density), 1)))


def compute_max_cdf_difference(ensemble):
    """Return the maximum absolute CDF difference between `ensemble` and the stored output, on its non-uniform grid."""
    with (
        np.load(FORMAT_1_DIRECTORY / "sharpener_expected.npz") as expected,
        h5py.File(FORMAT_1_DIRECTORY / "sharpened_pz.hdf5") as file,
    ):
        grid = file["meta/xvals"][0]
        expected_cdfs = evaluate_cdfs(grid, expected["yvals"], grid)
    return np.abs(
        evaluate_cdfs(np.ravel(ensemble.metadata["xvals"]), to_column_dict(ensemble)["yvals"], grid) - expected_cdfs
    ).max()


@pytest.fixture
def apply_stored_model(applier):
    applier.model, applier.tpz = (load_model(FORMAT_1_DIRECTORY / f"{name}.npz") for name in (applier.name, "tpz"))
    applier.train = read_hdf5_table(FORMAT_1_DIRECTORY / "galaxies.hdf5")
    return lambda **options: applier(copy_rows(applier.train, slice(12)), **options)


def test_applier_with_format_1_model_reproduces_stored_output(applier, apply_stored_model):
    """The format 1 files are never regenerated: a change that fails this test requires a migration."""
    output = to_column_dict(apply_stored_model())
    with np.load(FORMAT_1_DIRECTORY / f"{applier.name}_expected.npz") as expected:
        for name in set(expected.files) - ({"yvals"} if applier.name == "sharpener" else set()):
            np.testing.assert_allclose(output[name], expected[name], rtol=2e-3, atol=2e-3, err_msg=name)


@pytest.mark.parametrize("applier", ["sharpener"], indirect=True)
def test_sharpener_with_format_1_model_reproduces_stored_cdfs(applier, apply_stored_model):
    assert compute_max_cdf_difference(apply_stored_model(n_points=2401)) < 0.002
    perturbed_model = replace(applier.model, neighbour_weight_scale=0.9 * applier.model.neighbour_weight_scale)
    assert compute_max_cdf_difference(apply_stored_model(model=perturbed_model, n_points=2401)) > 0.004


@pytest.mark.parametrize("name", ["compact_pz", "sharpened_pz"])
def test_binner_with_stored_pdfs_on_nonuniform_grid_reproduces_zmean(name):
    path, galaxies = (
        FORMAT_1_DIRECTORY / f"{name}.hdf5",
        copy_rows(read_hdf5_table(FORMAT_1_DIRECTORY / "galaxies.hdf5"), slice(12)),
    )
    assert np.ptp(np.diff(np.ravel(qp.read(str(path)).metadata["xvals"]))) > 1e-3
    scores = {"object_id": galaxies["id"], "selected": np.ones(12, bool)}
    bins = make_quiet_stage(TomographicBinner, zphot_col="zmean").classify(path, scores).data
    np.testing.assert_allclose(bins["zphot"], read_stage_output(path)["zmean"], atol=2e-3)


def test_save_model_with_format_1_model_preserves_output(applier, apply_stored_model):
    save_model(applier.model, "resaved.npz")
    assert_columns_equal(apply_stored_model(), apply_stored_model(model="resaved.npz"))


def test_challenge_with_format_1_model_reproduces_stored_zmean():
    challenge.run_estimation_only(
        FORMAT_1_DIRECTORY / "challenge.pkl", FORMAT_1_DIRECTORY / "challenge_galaxies.hdf5", "pz.hdf5"
    )
    np.testing.assert_allclose(
        read_stage_output("pz.hdf5")["zmean"],
        read_stage_output(FORMAT_1_DIRECTORY / "challenge_pz.hdf5")["zmean"],
        atol=2e-3,
    )


def test_command_with_format_1_model_directory_reproduces_stored_scores(command):
    galaxies = write_hdf5_table(
        "galaxies.hdf5", copy_rows(read_hdf5_table(FORMAT_1_DIRECTORY / "galaxies.hdf5"), slice(12))
    )
    assert (
        command("--models", FORMAT_1_DIRECTORY / "run", "--apply", galaxies, "--keep-fraction=0.5", "--n-bins=2") == 0
    )
    actual, expected = read_stage_output("out/scores.hdf5"), read_stage_output(FORMAT_1_DIRECTORY / "run/scores.hdf5")
    for name in ("confidence", "zphot", "flags"):
        np.testing.assert_allclose(actual[name], expected[name], atol=2e-3)
    assert serialize_model(load("out")) == serialize_model(load(FORMAT_1_DIRECTORY / "run"))
