"""The package neither depends on nor changes the global state of the user's process."""

import logging
import multiprocessing
import os
import sys
from pathlib import Path

import pytest
from helpers import SMALL_REFINER_OPTIONS, SUBPROCESS_ENVIRONMENT, copy_rows, run_subprocess, write_hdf5_table

import rail.afterburner as ab
from rail.afterburner.io.models import serialize_model
from rail.afterburner.networks import worker

OPTIONS = {"n_trees": 5, "refiner": SMALL_REFINER_OPTIONS | {"epochs": 2}, "with_nnc": False, "progress": False}


@pytest.fixture(scope="module")
def spectra(train):
    return copy_rows(train, slice(300))


@pytest.fixture(scope="module")
def expected_model(spectra):
    return serialize_model(ab.fit(spectra, **OPTIONS))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16", "float64"])
def test_fit_under_keras_policy_gives_same_model(spectra, expected_model, policy):
    import keras

    keras.config.set_dtype_policy(policy)
    try:
        assert serialize_model(ab.fit(spectra, **OPTIONS)) == expected_model
        assert keras.config.dtype_policy().name == policy
    finally:
        keras.config.set_dtype_policy("float32")


def test_fit_with_other_keras_configuration_gives_same_model_and_changes_nothing(spectra, expected_model):
    write_hdf5_table("spectra.hdf5", spectra)
    Path("keras.json").write_text('{"backend": "torch", "floatx": "float64"}')
    program = f"""
import logging, os, sys
import rail.afterburner as ab, sklearn
environment = dict(os.environ)
ab.fit("spectra.hdf5", **{OPTIONS}).save("model.npz")
assert not {{"tensorflow", "keras"}} & set(sys.modules)
assert dict(os.environ) == environment
logger = logging.getLogger("rail.afterburner")
assert (logger.level, logger.handlers, logging.root.handlers) == (0, [], [])
"""
    configuration = {"KERAS_BACKEND": "jax", "KERAS_HOME": str(Path.cwd()), "TF_USE_LEGACY_KERAS": "1"}
    run_subprocess(sys.executable, "-c", program, env=SUBPROCESS_ENVIRONMENT | configuration)
    assert Path("model.npz").read_bytes() == expected_model


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
def test_worker_with_gpu_in_environment_sees_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    process = worker._start_worker()
    try:
        assert b"CUDA_VISIBLE_DEVICES=-1" in Path(f"/proc/{process.pid}/environ").read_bytes().split(b"\0")
    finally:
        worker._stop_worker(process)


def test_fit_after_worker_is_killed_starts_new_worker(spectra, expected_model):
    for process in worker._idle_workers:
        process.kill()
        process.wait()
    assert serialize_model(ab.fit(spectra, **OPTIONS)) == expected_model


def test_fit_with_diverging_network_raises_input_error(spectra):
    with pytest.raises(ab.InputError, match=r"diverged.*learning_rate"):
        ab.fit(spectra, **OPTIONS | {"refiner": SMALL_REFINER_OPTIONS | {"weight_decays": [10], "learning_rate": 1}})


def count_idle_workers(_):
    return len(worker._idle_workers)


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_fork_after_fit_shares_no_worker(spectra):
    worker.preload_worker()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(count_idle_workers, [0]) == [0]


@pytest.mark.parametrize("destination", ["stderr", "stdout", "file"])
def test_predict_with_root_handler_shows_each_message_once(tpz, survey, capsys, monkeypatch, destination):
    handler = logging.FileHandler("log") if destination == "file" else logging.StreamHandler(getattr(sys, destination))
    monkeypatch.setattr(logging.root, "handlers", [handler])
    tpz.predict(copy_rows(survey, slice(10)))
    handler.close()
    assert "".join(capsys.readouterr()).count("10 of 10 galaxies") == 1
    if destination == "file":
        assert Path("log").read_text().count("10 of 10 galaxies") == 1


def test_kernel_cache_after_change_in_other_file_is_recompiled():
    sources = {
        "constants.py": "SCALE = 2\n",
        "helper.py": """
from rail.afterburner.kernels.compilation import compile_inline
@compile_inline
def shift(x): return x + 1
""",
        "unrelated.py": "",
        "main.py": """
import unrelated
from constants import SCALE
from helper import shift
from rail.afterburner.kernels.compilation import compile_kernel
@compile_kernel
def transform(x): return SCALE * shift(x)
print(transform(10), len(transform.stats.cache_hits))
""",
    }

    def run_with_edit(name, old, new):
        sources[name] = sources[name].replace(old, new)
        for file_name, source in sources.items():
            Path(file_name).write_text(source)
        return run_subprocess(sys.executable, "-B", "main.py", env=os.environ).stdout.split()

    assert run_with_edit("unrelated.py", "", "") == ["22", "0"]
    assert run_with_edit("unrelated.py", "", "x = 1") == ["22", "1"]
    assert run_with_edit("helper.py", "+ 1", "+ 5") == ["30", "0"]
    assert run_with_edit("constants.py", "2", "3") == ["45", "0"]
