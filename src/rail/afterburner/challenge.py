"""An entry to the DESC photo-z data challenge: TPZ and the Refiner, with training set augmentation.

The four task sets share one method. It detects whether the training set is representative, augments it where it is not,
and detects the rows that have only a many-band redshift.
"""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rail.afterburner.io.catalogue import CatalogueOptions, to_floats
from rail.afterburner.io.formats import open_catalogue
from rail.afterburner.io.settings import Settings
from rail.afterburner.training.training_set import is_valid_redshift
from rail.afterburner.utils.arrays import Columns, take_rows
from rail.afterburner.utils.progress import enable_stage_logging
from rail.afterburner.workflow.distillation import distill_survey_if_large
from rail.afterburner.workflow.loading import resolve_model
from rail.afterburner.workflow.model_adaptation import adapt_model
from rail.afterburner.workflow.models import Afterburner
from rail.afterburner.workflow.task import PredictionTask
from rail.afterburner.workflow.training import fit

type FilePath = str | os.PathLike[str]

CHALLENGE_BANDS = (*(f"mag_{band}_lsst" for band in "ugrizy"), *(f"mag_{band}_roman" for band in "YJH"))
MANY_BAND_ERROR = 0.02  # Divided by 1 + z. The files state none, so this is the prior of `redshift_err_col`.
MAX_LABEL_PAIR_COUNT = 2000  # Galaxies with both kinds of label, which rescale that error and measure the bias.
CHALLENGE_CATALOGUE_OPTIONS: dict[str, Any] = {"hdf5_groupname": "", "redshift_col": "redshift"}
CHALLENGE_SETTINGS = Settings(CHALLENGE_CATALOGUE_OPTIONS | {"insist": True})


def train_model(
    train_file: FilePath, model_file: FilePath, test_file: FilePath | None = None, **refiner_options: Any
) -> None:
    """Train and save the model that the `run_estimation_only` functions take.

    Parameters
    ----------
    train_file
        A training catalogue in the challenge's format.
    model_file
        The path of the saved model. The file is not a pickle, regardless of its suffix.
    test_file
        The test catalogue, if known. The model is adapted to its photometry.
    **refiner_options
        Options for the Refiner's training, such as `epochs`.
    """
    _train_from_file(train_file, test_file, refiner_options).save(model_file)


def run_estimation_only(model_file: FilePath, test_file: FilePath, output_file: FilePath) -> None:
    """Adapt a saved model to a test catalogue, and write the catalogue's PDFs.

    Parameters
    ----------
    model_file
        A model saved by `train_model`.
    test_file
        The test catalogue.
    output_file
        The qp file to write.
    """
    _write_pdfs(load_adapted_model(model_file, test_file), test_file, output_file)


def load_adapted_model(model_file: FilePath, test_file: FilePath) -> Afterburner:
    """Load a model and, if it stores its training sample, adapt it to a test catalogue.

    Parameters
    ----------
    model_file
        A model saved by `train_model`.
    test_file
        The test catalogue.
    """
    model = resolve_model(model_file, Afterburner, "The challenge")
    with enable_stage_logging("challenge", progress=True):
        return model if model.preprocessor.stored_sample is None else adapt_model(model, test_file, CHALLENGE_SETTINGS)


def run_training_and_estimation(train_file: FilePath, test_file: FilePath, output_file: FilePath) -> None:
    """Train a model, and write the PDFs of a test catalogue.

    Parameters
    ----------
    train_file, test_file
        The training and test catalogues.
    output_file
        The qp file to write.
    """
    _write_pdfs(_train_from_file(train_file, test_file, {}), test_file, output_file)


run_taskset_1_estimation_only = run_taskset_2_estimation_only = run_estimation_only
run_taskset_3_estimation_only = run_taskset_4_estimation_only = run_estimation_only
run_taskset_1_training_and_estimation = run_taskset_2_training_and_estimation = run_training_and_estimation
run_taskset_3_training_and_estimation = run_taskset_4_training_and_estimation = run_training_and_estimation


def read_training_table(train_file: FilePath, extra_columns: Sequence[str] = ()) -> tuple[Columns, list[str]]:
    """Read a training catalogue, using many-band redshifts for the rows without a spectroscopic one.

    Parameters
    ----------
    train_file
        A training catalogue in the challenge's format.
    extra_columns
        Additional columns to read, if they exist.

    Returns
    -------
    table
        A row for each label, with its `redshift_err`. Some galaxies with both kinds of label have two rows.
    bands
        The bands that have at least one finite magnitude.
    """
    catalogue = open_catalogue(train_file, CatalogueOptions(hdf5_groupname=""))
    bands = [band for band in CHALLENGE_BANDS if catalogue.has_column(band)] or list(CHALLENGE_BANDS)
    optional_columns = [name for name in (*extra_columns, "redshift_manyband") if catalogue.has_column(name)]
    table = catalogue.read(
        [*bands, *(f"{band}_err" for band in bands), "redshift", *optional_columns], text_columns=["object_id"]
    )
    has_spectroscopic_redshift = is_valid_redshift(to_floats(table["redshift"]))
    many_band_redshift = to_floats(table.pop("redshift_manyband", np.full(len(has_spectroscopic_redshift), np.nan)))
    paired_rows = np.flatnonzero(has_spectroscopic_redshift & is_valid_redshift(many_band_redshift))
    paired_rows = paired_rows[:: len(paired_rows) // MAX_LABEL_PAIR_COUNT + 1]
    rows = np.append(np.arange(len(many_band_redshift)), paired_rows)
    is_spectrum, table = np.pad(has_spectroscopic_redshift, (0, len(paired_rows))), take_rows(table, rows)
    table["redshift"] = np.where(is_spectrum, table["redshift"], many_band_redshift[rows])
    table["redshift_err"] = np.where(is_spectrum, 0.0, MANY_BAND_ERROR * (1 + table["redshift"]))
    return table, [band for band in bands if np.isfinite(table[band]).any()]


def _train_from_file(train_file: FilePath, test_file: FilePath | None, refiner_options: dict[str, Any]) -> Afterburner:
    return fit_challenge_model(*read_training_table(train_file, ["object_id"]), test_file, refiner_options)


def fit_challenge_model(
    table: Columns, bands: list[str], test_file: FilePath | None, refiner_options: dict[str, Any]
) -> Afterburner:
    """Train TPZ and the Refiner with the challenge's options.

    Parameters
    ----------
    table, bands
        The results of `read_training_table`.
    test_file
        The catalogue to which the model is adapted, or None for no adaptation.
    refiner_options
        Options for the Refiner's training, such as `epochs`.
    """
    options: dict[str, Any] = CHALLENGE_CATALOGUE_OPTIONS | {
        "bands": bands,
        "err_bands": [f"{band}_err" for band in bands],
    }
    options |= {"nondetect_val": np.nan, "redshift_err_col": "redshift_err", "zmin": 0.0, "zmax": 3.0, "nzbins": 301}
    if test_file is not None:  # An entry must estimate every galaxy, even outside the training support.
        options |= {"augment": True, "insist": True}
    model = fit(table, test_file, with_nnc=False, refiner=refiner_options, **options)
    # The challenges have only galaxies, so an object that is classified as a star would lose its bin for no gain.
    adaptation = model.preprocessor.adaptation and replace(model.preprocessor.adaptation, class_prior=None)
    return model.replace_preprocessor(replace(model.preprocessor, classifier=None, adaptation=adaptation))


def _write_pdfs(model: Afterburner, test_file: FilePath, output_file: FilePath) -> None:
    with enable_stage_logging("challenge", progress=True):
        model = distill_survey_if_large(model, test_file, CHALLENGE_SETTINGS)
        PredictionTask(model, test_file, CHALLENGE_SETTINGS).write(Path(output_file))
