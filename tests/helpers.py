"""Constants, helper functions and assertions shared by the tests."""

import os
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from ceci.pipeline import Pipeline
from rail.utils.path_utils import find_rail_file

from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies, to_flux

REPOSITORY_ROOT = Path(__file__).parents[1]
DC2_TRAIN_PATH, DC2_TEST_PATH = (
    Path(find_rail_file(f"examples_data/testdata/test_dc2_{part}_9816.hdf5")) for part in ("training", "validation")
)
BAND_COLUMNS = [f"mag_{band}_lsst" for band in "ugrizy"]
ERROR_COLUMNS = [f"mag_err_{band}_lsst" for band in "ugrizy"]
SMALL_REFINER_OPTIONS = {"n_networks": 3, "hidden_layers": [32, 32], "epochs": 30, "weight_decays": [0.05]}
SMALL_NNC_OPTIONS = {"n_networks": 3, "hidden_layers": [16], "epochs": 5, "validation_fraction": 1 / 3}
SMALL_NEZNET_OPTIONS = {"n_networks": 2, "epochs": 5, "n_neighbours": 20}
SMALL_SHARPENER_OPTIONS = {"n_networks": 2, "epochs": 6, "n_neighbours": 20, "hidden_layers": [16]}
SPECTRA_ONLY = {"population": "none"}  # The population takes half a minute to fit, and has tests of its own.
SMALL_CHAIN_OPTIONS = SPECTRA_ONLY | {
    "tpz": {"n_trees": 40},
    "refiner": SMALL_REFINER_OPTIONS,
    "nnc": SMALL_NNC_OPTIONS,
}
SMALL_FIELD_OPTIONS = {"field_size": 0.5, "groups_per_shell": 1, "group_radius": 15}
SMALL_OPTIONS_BY_STAGE = {
    "adapt": SPECTRA_ONLY,
    "tpz_inform": {"n_trees": 10},
    "refiner_inform": SMALL_REFINER_OPTIONS | {"epochs": 3},
    "nnc_inform": SMALL_NNC_OPTIONS | {"epochs": 1},
    "neznet_inform": SMALL_NEZNET_OPTIONS | {"epochs": 1},
    "sharpener_inform": SMALL_SHARPENER_OPTIONS | {"epochs": 1},
}
SUBPROCESS_ENVIRONMENT = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


def run_subprocess(*command, check=True, **options):
    """Run `command` with this Python environment on PATH. If `check` is true, assert that its exit code is 0."""
    options = {"env": SUBPROCESS_ENVIRONMENT, "timeout": 240} | options
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def get_data_path_or_skip(name):
    """Return the path of the catalogue `name` in AFTERBURNER_DATA, or skip the test if that variable is unset."""
    if "AFTERBURNER_DATA" not in os.environ:
        pytest.skip("AFTERBURNER_DATA is unset")
    return Path(os.environ["AFTERBURNER_DATA"]) / name


def make_small_stage_flags(*names):
    """Return the `--set` flags that apply `SMALL_OPTIONS_BY_STAGE` to the training stages in `names`."""
    names = ("adapt", *names) if "tpz_inform" in names else names
    return [f"--set={stage}.{name}={value}" for stage in names for name, value in SMALL_OPTIONS_BY_STAGE[stage].items()]


def make_band_options(names):
    return {"bands": [f"mag_{name}" for name in names], "err_bands": [f"mag_err_{name}" for name in names]}


def make_quiet_stage(stage_class, **options):
    """Create a `stage_class` stage that by default logs no progress, writes no output file and fits no population."""
    defaults = SPECTRA_ONLY if stage_class.name in ("SurveyAdapter", "AfterburnerInformer") else {}
    return stage_class.make_stage(**{"output_mode": "return", "progress": False} | defaults | options)


def read_hdf5_table(path, group="photometry"):
    with h5py.File(path) as file:
        return {name: column[:] for name, column in file.get(group, file).items()}


def read_stage_output(path):
    """Read the table or ensemble at `path` without decoding it, in the layout of `to_column_dict`."""
    with h5py.File(path) as file:
        groups = [file["data"], file["ancil"]] if "ancil" in file else [file]
        return {name: column[:] for group in groups for name, column in group.items()}


def write_hdf5_table(path, table, group="photometry"):
    with h5py.File(path, "w") as file:
        for name, column in table.items():
            file[f"{group}/{name}"] = column
    return path


def copy_rows(table, rows):
    """Return a copy of the `rows` of `table`."""
    return {name: np.array(column[rows]) for name, column in table.items()}


def drop_columns(table, *names):
    return {name: column for name, column in table.items() if name not in names}


def to_flux_table(table, zero_point=31.4):
    """Return a copy of `table` with the bands and errors as fluxes. The default `zero_point` gives nJy."""
    table = dict(table)
    for band, error in zip(BAND_COLUMNS, ERROR_COLUMNS, strict=True):
        is_detected, flux = table[band] < 50, 10 ** (0.4 * (zero_point - table[band].astype(float)))
        table[band] = np.where(is_detected, flux, -1e-3 * np.median(flux))
        table[error] = np.where(is_detected, flux * table[error] * np.log(10) / 2.5, np.median(flux))
    return table


def replace_cells(table, rows, **values):
    """Return a copy of `table` with `rows` of each column named in `values` set to its value."""
    table = copy_rows(table, slice(None))
    for name, value in values.items():
        table[name][rows] = value
    return table


def to_column_dict(output):
    """Return a table's columns, or an ensemble's densities and ancillary data, as one dict."""
    if isinstance(output, dict):
        return dict(output)
    return {"yvals": np.atleast_2d(output.objdata["yvals"])} | dict(output.ancil or {})


def to_gridded_pdfs(ensemble):
    return Pdfs.from_unnormalized(np.ravel(ensemble.metadata["xvals"]), to_column_dict(ensemble)["yvals"])


def assert_columns_equal(first, second, ignore=()):
    first, second = to_column_dict(first), to_column_dict(second)
    assert set(first) - set(ignore) == set(second) - set(ignore)
    for name in set(first) - set(ignore):
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)


def assert_predictions_close(first, second):
    """Assert equal flags, and `zmean` or `confidence` within 0.01, which allows for rounding in unit conversion."""
    first, second = to_column_dict(first), to_column_dict(second)
    np.testing.assert_array_equal(first["flags"], second["flags"])
    name = next(name for name in ("zmean", "confidence") if name in first)
    np.testing.assert_allclose(first[name], second[name], atol=0.01)


def has_flag(flags, flag):
    return (np.asarray(flags) & flag) != 0


def run_pipeline_in_process(file, *overrides):
    """Run the pipeline in `file` in this process, in ceci's stage order. A subprocess per stage would take minutes."""
    pipeline = Pipeline.create(Pipeline.build_config(str(file), overrides) | {"log_dir": "."})
    for planned_stage in pipeline.stages:
        paths = pipeline.stage_input_paths(planned_stage) | planned_stage.find_outputs(".")
        files = {
            tag: paths[planned_stage.get_aliased_tag(tag)]
            for tag in (*planned_stage.input_tags(), *planned_stage.output_tags())
        }
        stage = type(planned_stage)(files | {"name": planned_stage.instance_name, "config": pipeline.stages_config})
        stage.validate()
        stage.run()
        stage.finalize()


def make_galaxies_from_magnitudes(magnitudes, errors):
    """Build `Galaxies` from AB `magnitudes` and `errors`: +inf is a non-detection, and NaN an unobserved band."""
    flux = to_flux(magnitudes)
    return Galaxies(flux, np.where(flux > 0, errors * flux / POGSON_FACTOR, np.nan))
