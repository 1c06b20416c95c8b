"""The submissions to DESC's two data challenges, on a simulation with their schema."""

import functools
from pathlib import Path

import numpy as np
import pytest
import qp
import tables_io
from helpers import SMALL_REFINER_OPTIONS, drop_columns, replace_cells, write_hdf5_table
from simulation import BAND_NAMES, drop_redshifts, simulate_challenge_fields

from rail.afterburner import challenge, nz_challenge

TASK_KEY = "taskset_2_cardinal_1yr"


@pytest.fixture(scope="module")
def submission(tmp_path_factory):
    """A directory with the models and outputs of task set 2, and the wide field with its true redshifts."""
    directory, (deep_fields, wide_field) = tmp_path_factory.mktemp("entry"), simulate_challenge_fields(600, 5000)
    wide_field = replace_cells(wide_field, 7, **{f"mag_{name}_lsst": np.nan for name in BAND_NAMES})
    deep_fields[4] = drop_columns(deep_fields[4], "mag_u_lsst", "mag_u_lsst_err")
    files = [write_hdf5_table(directory / f"ddf_{index}.hdf5", field, "") for index, field in enumerate(deep_fields)]
    outputs = [directory / name for name in ("nz.hdf5", "bhat.hdf5", "samples.hdf5")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nz_challenge, "train_model", functools.partial(nz_challenge.train_model, **SMALL_REFINER_OPTIONS))
        wfd_file = write_hdf5_table(directory / "wfd.hdf5", drop_redshifts(wide_field), "")
        nz_challenge.run_taskset_2_training_and_estimation(TASK_KEY, wfd_file, directory / "models", files, *outputs)
    return directory, wide_field


def read_and_validate_submission(nz_file, bhat_file, wide_field):
    """Return the n(z) and the bin indices, after asserting every check of the challenge's validator."""
    nz, bhat = qp.read(str(nz_file)), tables_io.read(str(bhat_file))
    assert nz.npdf == 5
    np.testing.assert_array_equal(bhat["object_id"], wide_field["object_id"])
    assert np.flatnonzero(bhat["tomo_bin_index"] < 0).tolist() == [7]
    assert bhat["tomo_bin_index"][7] == -1
    np.testing.assert_array_equal(nz.ancil["n_objects"], np.bincount(bhat["tomo_bin_index"] + 1)[1:])
    return nz, bhat["tomo_bin_index"]


def test_nz_challenge_training_and_estimation_writes_accurate_bins_nz_and_samples(submission):
    directory, wide_field = submission
    nz, bins = read_and_validate_submission(directory / "nz.hdf5", directory / "bhat.hdf5", wide_field)
    assert np.mean(bins == np.digitize(wide_field["redshift"], [0.42, 0.64, 0.87, 1.2])) > 0.6
    true_means = [wide_field["redshift"][bins == index].mean() for index in range(5)]
    assert (np.abs(nz.mean().ravel() - true_means) < 3 * nz.ancil["mean_error"]).all()
    samples = qp.read(str(directory / "samples.hdf5"))
    np.testing.assert_array_equal(samples.ancil["bin_idx"], np.repeat(np.arange(5), 100))
    np.testing.assert_array_equal(samples.ancil["i_realization"], np.tile(np.arange(100), 5))


@pytest.mark.parametrize("task_set", [1, 2, 3])
def test_nz_challenge_estimation_only_writes_valid_submission(submission, task_set):
    directory, wide_field = submission
    run_task_set = getattr(nz_challenge, f"run_taskset_{task_set}_estimation_only")
    run_task_set(TASK_KEY, str(directory / "wfd.hdf5"), str(directory / "models"), "nz.hdf5", "bhat.hdf5", None)
    nz, bins = read_and_validate_submission("nz.hdf5", "bhat.hdf5", wide_field)
    if task_set == 1:
        assert np.mean(bins == np.digitize(wide_field["redshift"], [0.32, 0.47, 0.61, 0.78])) > 0.6
    else:
        np.testing.assert_array_equal(nz.ancil["mean"], qp.read(str(directory / "nz.hdf5")).ancil["mean"])


def test_challenge_model_classifies_no_object_as_a_star(submission):
    directory, _ = submission
    model = challenge.load_adapted_model(directory / "models" / f"{TASK_KEY}.pkl", directory / "wfd.hdf5")
    result = model.predict(directory / "wfd.hdf5", insist=True)
    assert "spectroscopic_support" in result.columns
    assert "p_star" not in result.columns


def test_nz_challenge_task_set_3_without_model_uses_task_set_2_model(submission):
    directory, _ = submission
    key = TASK_KEY.replace("taskset_2", "taskset_3")
    nz_challenge.run_taskset_3_estimation_only(
        key, str(directory / "wfd.hdf5"), str(directory / "models"), "nz.hdf5", "bhat.hdf5", "samples.hdf5"
    )
    np.testing.assert_array_equal(*(qp.read(str(path / "samples.hdf5")).ancil["mean"] for path in (directory, Path())))


@pytest.fixture(scope="module")
def photo_z_model(submission):
    directory, _ = submission
    challenge.train_model(directory / "ddf_0.hdf5", directory / "model.pkl", **SMALL_REFINER_OPTIONS)
    return directory / "model.pkl"


def assert_valid_photo_z_submission(path, wide_field):
    ancil = qp.read(path).ancil
    np.testing.assert_array_equal(ancil["object_id"], wide_field["object_id"])
    assert np.median(np.abs(ancil["zmode"] - wide_field["redshift"]) / (1 + wide_field["redshift"])) < 0.06


@pytest.mark.parametrize("task_set", [1, 2, 3, 4])
def test_photo_z_challenge_for_each_task_set_writes_valid_submission(submission, photo_z_model, task_set, monkeypatch):
    directory, wide_field = submission
    getattr(challenge, f"run_taskset_{task_set}_estimation_only")(photo_z_model, directory / "wfd.hdf5", "pz.hdf5")
    assert_valid_photo_z_submission("pz.hdf5", wide_field)

    if task_set > 1:  # Train only for task set 1; the others reuse `photo_z_model`.
        monkeypatch.setattr(
            challenge,
            "_train_from_file",
            lambda *_: challenge.load_adapted_model(photo_z_model, directory / "wfd.hdf5"),
        )
    else:
        original_fit = challenge.fit_challenge_model
        monkeypatch.setattr(
            challenge, "fit_challenge_model", lambda *arguments: original_fit(*arguments[:-1], SMALL_REFINER_OPTIONS)
        )
    run_task_set = getattr(challenge, f"run_taskset_{task_set}_training_and_estimation")
    run_task_set(directory / "ddf_0.hdf5", directory / "wfd.hdf5", "trained.hdf5")
    assert_valid_photo_z_submission("trained.hdf5", wide_field)
