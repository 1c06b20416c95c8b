"""An entry to DESC's n(z) data challenge: TPZ and the Refiner, each galaxy's most probable bin, and calibrated n(z).

The three task sets share one method. Task set 1 has different bin edges. The parameter names are those of the
challenge's interface.
"""

import functools
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from rail.afterburner.challenge import (
    CHALLENGE_BANDS,
    CHALLENGE_SETTINGS,
    FilePath,
    fit_challenge_model,
    load_adapted_model,
    read_training_table,
)
from rail.afterburner.errors import InputError
from rail.afterburner.io.hdf5 import open_hdf5
from rail.afterburner.io.outputs import open_output, write_atomically
from rail.afterburner.selection.bins import MAX_BIN_EDGE
from rail.afterburner.utils.arrays import Columns, concatenate_rows, make_row_slices
from rail.afterburner.utils.progress import enable_stage_logging
from rail.afterburner.workflow.distillation import distill_survey_if_large
from rail.afterburner.workflow.models import Afterburner
from rail.afterburner.workflow.nz_summary import estimate_survey_nz

# The challenge's last edge is 2.5, but its scoring assigns every higher redshift to the last bin.
BIN_OPTIONS_BY_TASK_SET: dict[int, dict[str, Any]] = {
    1: {"bin_edges": (0, 0.32, 0.47, 0.61, 0.78, MAX_BIN_EDGE)},
    2: {"bin_edges": (0, 0.42, 0.64, 0.87, 1.2, MAX_BIN_EDGE)},
}
BIN_OPTIONS_BY_TASK_SET[3] = BIN_OPTIONS_BY_TASK_SET[2]
CHALLENGE_UNASSIGNED_BIN = -1
UNOBSERVED_MAGNITUDE = -99.0


def train_model(
    key: str,
    ddf_files: Sequence[FilePath],
    models_dir: FilePath,
    wfd_file: FilePath | None = None,
    **refiner_options: Any,
) -> Afterburner:
    """Train one model on all deep fields, save it for the `run_estimation_only` functions, and return it.

    Parameters
    ----------
    key
        The scenario, such as `taskset_1_cardinal_1yr`.
    ddf_files
        The deep fields' catalogues, with redshifts.
    models_dir
        The directory in which the model is saved as `<key>.pkl`.
    wfd_file
        The wide field's catalogue. If given, the model is adapted to it.
    **refiner_options
        Options for the Refiner's training, such as `epochs`.
    """
    if isinstance(ddf_files, str | Path) or not len(ddf_files):
        raise InputError("ddf_files must be a list of the deep fields' files.")
    fields = [read_training_table(file, ["ra", "dec"]) for file in ddf_files]
    bands = [band for band in CHALLENGE_BANDS if any(band in field_bands for _, field_bands in fields)]
    model = fit_challenge_model(
        concatenate_rows([_fill_missing_columns(table, field_bands, bands) for table, field_bands in fields]),
        bands,
        wfd_file,
        refiner_options,
    )
    model.save(_get_model_path(key, models_dir))
    return model


def run_estimation_only(
    task_set: int,
    key: str,
    wfd_file: FilePath,
    models_dir: FilePath,
    output_nz_estimate_file: FilePath,
    output_bhat_file: FilePath,
    output_nz_samples_file: FilePath | None = None,
) -> None:
    """Adapt a saved model to the wide field, and write the field's bin assignments and n(z).

    Task set 3 has the same catalogues as task set 2, and falls back to its model if `<key>.pkl` does not exist.

    Parameters
    ----------
    task_set
        The task set's number: 1, 2 or 3.
    key
        The scenario, such as `taskset_1_cardinal_1yr`.
    wfd_file
        The wide field's catalogue.
    models_dir
        The directory of the model file `<key>.pkl`.
    output_nz_estimate_file, output_bhat_file, output_nz_samples_file
        The output paths of the n(z), the bin assignments and the n(z) realisations. The last may be None.
    """
    model_file = _get_model_path(key, models_dir)
    if task_set == 3 and not model_file.exists():
        model_file = _get_model_path(key.replace("taskset_3", "taskset_2"), models_dir)
    model = load_adapted_model(model_file, wfd_file)
    _write_bins_and_nz(model, task_set, wfd_file, output_nz_estimate_file, output_bhat_file, output_nz_samples_file)


def run_training_and_estimation(
    task_set: int,
    key: str,
    wfd_file: FilePath,
    models_dir: FilePath,
    ddf_files: Sequence[FilePath],
    output_nz_estimate_file: FilePath,
    output_bhat_file: FilePath,
    output_nz_samples_file: FilePath | None = None,
) -> None:
    """Train and save a model, and write the wide field's bin assignments and n(z).

    Parameters
    ----------
    task_set
        The task set's number: 1, 2 or 3.
    key
        The scenario, such as `taskset_1_cardinal_1yr`.
    wfd_file
        The wide field's catalogue.
    models_dir
        The directory of the model file `<key>.pkl`.
    ddf_files
        The deep fields' catalogues, with redshifts.
    output_nz_estimate_file, output_bhat_file, output_nz_samples_file
        The output paths of the n(z), the bin assignments and the n(z) realisations. The last may be None.
    """
    model = train_model(key, ddf_files, models_dir, wfd_file)
    _write_bins_and_nz(model, task_set, wfd_file, output_nz_estimate_file, output_bhat_file, output_nz_samples_file)


run_taskset_1_estimation_only = functools.partial(run_estimation_only, 1)
run_taskset_2_estimation_only = functools.partial(run_estimation_only, 2)
run_taskset_3_estimation_only = functools.partial(run_estimation_only, 3)
run_taskset_1_training_and_estimation = functools.partial(run_training_and_estimation, 1)
run_taskset_2_training_and_estimation = functools.partial(run_training_and_estimation, 2)
run_taskset_3_training_and_estimation = functools.partial(run_training_and_estimation, 3)


def _get_model_path(key: str, models_dir: FilePath) -> Path:
    return Path(models_dir) / f"{key}.pkl"


def _fill_missing_columns(table: Columns, field_bands: Sequence[str], bands: Sequence[str]) -> Columns:
    """Return one field's training columns, with placeholders for those that it lacks.

    The `bands` that are not in `field_bands` are `UNOBSERVED_MAGNITUDE`, and missing positions are NaN.
    """
    row_count = len(table["redshift"])
    columns = {name: table.get(name, np.full(row_count, np.nan)) for name in ("redshift", "redshift_err", "ra", "dec")}
    for band in bands:
        columns |= {
            name: table[name] if band in field_bands else np.full(row_count, UNOBSERVED_MAGNITUDE)
            for name in (band, f"{band}_err")
        }
    return columns


def _write_bins_and_nz(
    model: Afterburner,
    task_set: int,
    wfd_file: FilePath,
    nz_file: FilePath,
    bhat_file: FilePath,
    samples_file: FilePath | None,
) -> None:
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        enable_stage_logging("challenge", progress=True),
        threadpool_limits(1),
    ):
        model = distill_survey_if_large(model, wfd_file, CHALLENGE_SETTINGS)
        nz, bins_file = estimate_survey_nz(
            Path(temporary_directory), model, wfd_file, CHALLENGE_SETTINGS | BIN_OPTIONS_BY_TASK_SET[task_set]
        )
        with (
            open_hdf5(bins_file) as bins,
            write_atomically(Path(bhat_file)) as temporary_path,
            open_output(temporary_path, len(bins["object_id"])) as bhat,
        ):
            for rows in make_row_slices(bhat.row_count):
                bin_indices = np.maximum(bins["tomo_bin_index"][rows], CHALLENGE_UNASSIGNED_BIN)
                bhat.write(rows, {"object_id": bins["object_id"][rows], "tomo_bin_index": bin_indices})
    for tag, file in (("single_NZ", nz_file), ("output", samples_file)):
        if file is not None:
            with write_atomically(Path(file)) as temporary_path:
                nz.write_file(tag, temporary_path)
