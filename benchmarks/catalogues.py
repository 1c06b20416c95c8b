"""Locate, read and resample the benchmark catalogues in the directory AFTERBURNER_DATA."""

import importlib
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import h5py
import numpy as np
from rail.utils.path_utils import find_rail_file

sys.path.append(str(Path(__file__).parents[1] / "tests"))
simulation = importlib.import_module("simulation")  # Simulated surveys with known clustering and offsets.

DATASET_NAMES = ("dc2", "hsc", "hsc_bright", "vipers", "sdss")
CROSS_FIELD_DATASETS = ("vvds_vipers", "vvds_zcosmos", "zcosmos_vvds", "vipers", "dc2_wide", "dc2_bright")
OBSERVED_FIELD_PAIRS = {
    "vvds_vipers": ("vvds", "vipers_test"),
    "vvds_zcosmos": ("vvds", "zcosmos"),
    "zcosmos_vvds": ("zcosmos", "vvds_bright"),
}
CFHT_FILTERS = {
    band: f"cfht_megacam_{band}s_{number}" for band, number in zip("ugriz", (9301, 9401, 9601, 9701, 9801), strict=True)
}
HSC_FILTERS = {band: f"hsc_{band}" for band in "grizy"}
NIRCAM_BANDS = ("f090w", "f115w", "f150w", "f200w", "f277w", "f356w", "f410m", "f444w")
FILTERS = {  # By set and band. No library has Suprime-Cam's g, so zcosmos has HSC's.
    "vvds": CFHT_FILTERS,
    "vipers": CFHT_FILTERS | {"Ks": "cfht_wircam_Ks_8302"},
    "zcosmos": {"u": CFHT_FILTERS["u"], "g": "hsc_g"} | {band: f"subaru_suprimecam_{band}p" for band in "riz"},
    "hsc": HSC_FILTERS,
    "cosmos_high_redshift": {"u": CFHT_FILTERS["u"], **HSC_FILTERS}
    | {f"vista_{band}": f"vista_vircam_{band}" for band in ("Y", "J", "H", "Ks")},
    "sdss": {band: f"sdss_{band}0" for band in "ugriz"},
    "des": {band: f"decam_{band}" for band in "griz"},
    "jwst": {band: f"acs_wfc_{band}" for band in ("f435w", "f606w", "f814w")}
    | {band: f"jwst_{band}" for band in NIRCAM_BANDS},
    "dc2": {band: f"DC2LSST_{band}" for band in "ugrizy"},
}


@dataclass(frozen=True)
class Dataset:
    """A training file, a test file, and the stage options that describe their columns."""

    train: Path
    test: Path
    options: dict

    def get_peer_options(self):
        """Return the options for RAIL's other estimators, with the faintest training magnitudes as `mag_limits`."""
        options, table = self.options, read_table(self.train)
        if "mag_i_lsst" in options["bands"]:
            return {}
        limits = {band: float(table[band][table[band] < 50].max()) for band in options["bands"]}
        errors = dict(zip(options["bands"], options["err_bands"], strict=True)) | {"redshift": None}
        return options | {"mag_limits": limits, "err_dict": errors, "ref_band": "mag_i"}


def get_data_directory():
    """Return the directory that AFTERBURNER_DATA names, or exit if it is unset."""
    if "AFTERBURNER_DATA" not in os.environ:
        raise SystemExit("Set AFTERBURNER_DATA to the directory that holds the benchmark catalogues.")
    return Path(os.environ["AFTERBURNER_DATA"]).resolve()


def make_band_options(names, suffix=""):
    """Return the options `bands` and `err_bands` for the filters `names`."""
    return {
        "bands": [f"mag_{name}{suffix}" for name in names],
        "err_bands": [f"mag_err_{name}{suffix}" for name in names],
    }


def get_dataset(name):
    """Return the dataset called `name`."""
    if name == "dc2":
        files = (f"examples_data/testdata/test_dc2_{split}_9816.hdf5" for split in ("training", "validation"))
        return Dataset(*(Path(find_rail_file(file)) for file in files), make_band_options("ugrizy", "_lsst"))
    if name == "dc2_wide":
        return replace(get_dataset("dc2"), test=get_data_directory() / "dc2_wide_test.hdf5")
    if name == "dc2_bright":
        return replace(get_dataset("dc2"), train=get_data_directory() / "dc2_bright_train.hdf5")
    if name in OBSERVED_FIELD_PAIRS:
        return Dataset(
            *(get_data_directory() / f"{stem}.hdf5" for stem in OBSERVED_FIELD_PAIRS[name]), make_band_options("ugriz")
        )
    options = {
        "hsc": make_band_options("grizy"),
        "vipers": make_band_options([*"ugriz", "Ks"]),
        "sdss": make_band_options("ugriz") | {"zmax": 0.5, "nzbins": 251},
    }
    base_name = name.removesuffix("_bright")
    return Dataset(
        get_data_directory() / f"{name}_train.hdf5", get_data_directory() / f"{base_name}_test.hdf5", options[base_name]
    )


def read_table(path):
    """Read the columns of an HDF5 file, from its group "photometry" if it has one."""
    with h5py.File(path) as file:
        return {name: column[:] for name, column in file.get("photometry", file).items()}


def write_table(path, table, group="photometry"):
    """Write the columns of `table` to `group` in an HDF5 file, and return `path`."""
    with h5py.File(path, "w") as file:
        for name, column in table.items():
            file[f"{group}/{name}"] = column
    return path


def resample_table(table, options, row_count, seed):
    """Draw `row_count` galaxies from `table` with replacement, and perturb them by their errors."""
    rng = np.random.default_rng(seed)
    indices = rng.integers(len(table["redshift"]), size=row_count)
    resampled = {
        "object_id": np.arange(row_count),
        "redshift": table["redshift"][indices] * rng.normal(1, 0.003, row_count),
    }
    for band, error in zip(options["bands"], options["err_bands"], strict=True):
        magnitudes, resampled[error] = table[band][indices], table[error][indices]
        noise = np.hypot(resampled[error].clip(max=0.5), 0.02) * rng.normal(size=row_count)
        resampled[band] = np.where(magnitudes < 50, magnitudes + noise, magnitudes).astype(magnitudes.dtype)
    return resampled
