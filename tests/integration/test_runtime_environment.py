"""Stages and the command with an unwritable cache, no file locking, concurrent writers and user logging."""

import errno
import logging
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import (
    SUBPROCESS_ENVIRONMENT,
    assert_columns_equal,
    copy_rows,
    make_quiet_stage,
    read_stage_output,
    run_subprocess,
    write_hdf5_table,
)

from rail import afterburner_stages as stages
from rail.afterburner.errors import InputError
from rail.afterburner.io.models import save_model


def test_command_with_unwritable_numba_cache_succeeds():
    """NUMBA_CACHE_DIR is the only cache location, and cannot be created because its parent is a regular file."""
    Path("file").touch()
    unwritable_cache_environment = {
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
        "NUMBA_CACHE_DIR": "file/cache",
    }
    program = """
import numpy, numba
from rail.afterburner.cli.main import main
from rail.afterburner.pdfs.gridded import Pdfs
try:
    numba.njit(cache=True)(main)
except RuntimeError:
    print(Pdfs.from_unnormalized(numpy.array([0, 2]), numpy.ones((1, 2))).density[0, 0])
main(["--version"])
"""
    assert (
        run_subprocess(
            sys.executable, "-c", program, env=SUBPROCESS_ENVIRONMENT | unwritable_cache_environment
        ).stdout.split()[0]
        == "0.5"
    )


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, 524])
def test_command_without_flock_support_opens_hdf5_files(command, models, survey, monkeypatch, error_number):
    write_hdf5_table("survey.hdf5", copy_rows(survey, slice(50)))

    class FileWithoutFlock(h5py.File):
        def __init__(self, name, *arguments, **options):
            if isinstance(name, str | Path) and options.get("locking") is not False:
                raise OSError(
                    error_number, f"Unable to synchronously open file (unable to lock file, errno = {error_number})"
                )
            super().__init__(name, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr("h5py.File", FileWithoutFlock)
        assert command("--models", models, "--apply=survey.hdf5") == 0
    np.testing.assert_array_equal(read_stage_output("out/scores.hdf5")["object_id"], survey["id"][:50])


def test_estimate_with_concurrent_writer_of_same_output_raises_input_error(tpz, survey, pz, monkeypatch):
    save_model(tpz, "model.npz")
    original_create_dataset, write_attempts = h5py.Group.create_dataset, []

    def create_dataset_after_second_write(*arguments, **options):
        if not write_attempts:
            write_attempts.append(None)
            with pytest.raises(InputError, match=r"Another process is writing .*pz\.hdf5"):
                make_quiet_stage(stages.TPZEstimator, model=tpz, output_mode="default", output="pz.hdf5").estimate(
                    copy_rows(survey, [0])
                )
        return original_create_dataset(*arguments, **options)

    monkeypatch.setattr("h5py.Group.create_dataset", create_dataset_after_second_write)
    make_quiet_stage(stages.TPZEstimator, model=tpz, output_mode="default", output="pz.hdf5").estimate(survey)
    assert_columns_equal(read_stage_output("pz.hdf5"), pz)
    assert sorted(path.name for path in Path().iterdir()) == ["model.npz", "pz.hdf5"]


def test_estimate_with_user_log_handler_preserves_handlers_and_level(estimate, survey):
    logger, handler, messages = logging.getLogger("rail.afterburner"), logging.Handler(), []
    handler.emit = lambda record: messages.append((record.getMessage(), logger.level))
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        estimate(copy_rows(survey, slice(5)))
        assert (logger.handlers, logger.level) == ([handler], logging.DEBUG)
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    assert [(message[:15], level) for message, level in messages] == [("5 of 5 galaxies", logging.DEBUG)]


def test_estimate_with_error_logging_level_prints_nothing(estimate, survey, capsys):
    estimate(copy_rows(survey, slice(5)), progress=True, logging_level=logging.ERROR)
    assert capsys.readouterr().err == ""
