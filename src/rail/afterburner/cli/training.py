"""Train a job's models, or reuse those of an earlier run."""

import functools
import hashlib
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from rail.afterburner import __version__
from rail.afterburner.cli.options import JobOptions
from rail.afterburner.errors import InputError
from rail.afterburner.execution.output_directory import OutputDirectory, get_size_and_mtime
from rail.afterburner.execution.output_plan import filter_options_by_group, hash_values
from rail.afterburner.io.formats import find_catalogue_files
from rail.afterburner.io.models import compute_model_digest, load_model
from rail.afterburner.io.paths import CatalogueFiles, resolve_path
from rail.afterburner.io.settings import Settings
from rail.afterburner.io.training_reader import TrainingReader
from rail.afterburner.networks.worker import preload_worker
from rail.afterburner.training.validation import MIN_TRAINING_GALAXIES
from rail.afterburner.utils.progress import log
from rail.afterburner.workflow.in_memory import predict_in_memory
from rail.afterburner.workflow.loading import MODEL_FILE_NAME
from rail.afterburner.workflow.model_adaptation import adapt_model
from rail.afterburner.workflow.models import CHAIN_MODEL_CLASSES
from rail.afterburner.workflow.training import METHOD_DEFINITIONS, ChainTrainer
from rail.afterburner.workflow.training_adaptation import (
    ADAPTER_OPTION_GROUPS,
    AugmentOptions,
    TrainingSetAdapter,
    create_adapter,
)

NEIGHBOUR_MODEL_FILES = {"neznet": "neznet_model.npz", "sharpener": "sharpener_model.npz"}
TRAINING_MARKER_FILE = ".trained"  # Marks the models in a staging directory as complete.


class JobTraining:
    """The training phase of a job. The constructor validates the training catalogue and the survey.

    Parameters
    ----------
    spectra
        The path of the training catalogue, or None.
    survey
        The file or files of the survey to adapt to.
    neighbours
        Whether to train NezNet and the Sharpener too.
    options
        The job's options. The bands that the survey lacks are added to their `excluded_bands`.

    Attributes
    ----------
    bands
        The photometry options of the training catalogue.
    output_file_names
        The names of the files that training writes.
    """

    def __init__(
        self, spectra: Path | None, survey: Path | CatalogueFiles, neighbours: bool, options: JobOptions
    ) -> None:
        self._spectra = spectra
        self._survey = survey
        self._options = options
        self._neighbour_model_files = NEIGHBOUR_MODEL_FILES if neighbours else {}
        self._adapter = create_adapter(spectra, survey, options.get_stage_settings("adapt"))
        options.exclude_bands(self._adapter.photometry_options.excluded_bands)
        self._chain_settings = Settings({name: self._get_method_options(name) for name in CHAIN_MODEL_CLASSES})
        if self._adapter.has_too_few_spectra and neighbours:
            raise InputError(f"--neighbours needs {MIN_TRAINING_GALAXIES} or more spectra.")
        self._trainer = None if self._adapter.has_too_few_spectra else ChainTrainer(spectra, None, self._chain_settings)
        readers = [
            TrainingReader(spectra, options.get_stage_settings(f"{name}_inform"), on_sky=True)
            for name in self._neighbour_model_files
        ]
        self._passthrough_columns = [
            name for reader in readers for name in (*reader.label_columns, *reader.galaxy_reader.position_columns)
        ]
        self.bands = (self._trainer or self._adapter).photometry_options
        self.output_file_names = {MODEL_FILE_NAME, *self._neighbour_model_files.values()}

    @functools.cached_property
    def cache_key(self) -> str:
        """A hash of the package version, the training options and the contents of the training catalogue.

        The survey's paths, sizes and mtimes are included only with `augment: true` or a simulated training set.
        Whether a cached model is valid for the survey is tested separately.
        """
        file_digests = []
        spectra_files = self._spectra and (find_catalogue_files(self._spectra) or CatalogueFiles([self._spectra], ""))
        for path in spectra_files.paths if spectra_files else ():
            with path.open("rb") as file:
                file_digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        key_inputs = [self._get_method_options(name) for name in (*CHAIN_MODEL_CLASSES, *self._neighbour_model_files)]
        key_inputs.append(
            filter_options_by_group(ADAPTER_OPTION_GROUPS, self._options.get_stage_settings("adapt").user_options)
        )
        if fitter := self._adapter.population_fitter:
            file_digests.append(compute_model_digest((fitter.population, fitter.filters, fitter.survey_filters)))
        if self._trainer is None or self._options.get_stage_settings("adapt").get_options(AugmentOptions).augment:
            files = self._survey.paths if isinstance(self._survey, CatalogueFiles) else [self._survey]
            key_inputs.append({str(resolve_path(path)): get_size_and_mtime(path) for path in files})
        return hash_values(__version__, key_inputs, file_digests)

    def train_or_reuse_models(self, staging_directory: Path, workspace: OutputDirectory) -> None:
        """Stage the models, reusing an earlier run's if they have this `cache_key` and are valid for the survey.

        Parameters
        ----------
        staging_directory
            The directory that receives the models. It may hold those of an unfinished run.
        workspace
            The output directory, which may hold the models of a completed run.
        """
        expected_source = {"training": self.cache_key}
        if (staging_directory / TRAINING_MARKER_FILE).exists() and self._stage_model_if_current(
            staging_directory, staging_directory
        ):
            log.info("Using the models that an unfinished run trained")
        elif all(
            workspace.is_unmodified_output(file_name) and workspace.entries[file_name].source == expected_source
            for file_name in self.output_file_names
        ) and self._stage_model_if_current(workspace.path, staging_directory):
            log.info("Reusing the models in the output directory: the training set and options are unchanged")
            for name in self.output_file_names - {MODEL_FILE_NAME}:
                shutil.copyfile(workspace.path / name, staging_directory / name)
        else:
            (staging_directory / TRAINING_MARKER_FILE).unlink(missing_ok=True)
            self._train_models(staging_directory)
            (staging_directory / TRAINING_MARKER_FILE).touch()

    def _stage_model_if_current(self, model_directory: Path, staging_directory: Path) -> bool:
        """Stage the model in `model_directory`, and return True, if adapting to the survey leaves it unchanged."""
        model = load_model(model_directory / MODEL_FILE_NAME)
        if model.preprocessor.stored_sample is None:
            return False
        adapted_model = adapt_model(model, self._survey, self._options.get_stage_settings("adapt"))
        is_unchanged = compute_model_digest(adapted_model) == compute_model_digest(model)
        if is_unchanged:
            adapted_model.save(staging_directory / MODEL_FILE_NAME)
        return is_unchanged

    def _get_method_options(self, method: str) -> dict[str, Any]:
        return filter_options_by_group(
            METHOD_DEFINITIONS[method].option_groups, self._options.get_stage_settings(f"{method}_inform").user_options
        )

    def _train_models(self, staging_directory: Path) -> None:
        preload_worker()
        if self._trainer is None:
            model = ChainTrainer(self._adapter.build_table(), None, self._chain_settings).train_model()
            model.save(staging_directory / MODEL_FILE_NAME)
            return
        assert isinstance(self._adapter, TrainingSetAdapter)
        adapted_rows = self._adapter.adapt_rows()
        log.info("Training TPZ, the Refiner and the NNC")
        model = self._trainer.train_model(adapted_rows)
        model.save(staging_directory / MODEL_FILE_NAME)
        if not self._neighbour_model_files:
            return
        # The Sharpener trains on the chain's predictions for the adapted catalogue, as its stage does.
        spectra = self._adapter.build_table(adapted_rows, self._passthrough_columns)
        for name, file in self._neighbour_model_files.items():
            method, pz = METHOD_DEFINITIONS[name], None
            if method.takes_pdfs:  # The model returns out-of-sample PDFs for its training galaxies.
                read_settings = self._options.get_stage_settings("refiner_train").to_training_settings()
                pz = predict_in_memory(replace(model, nnc=None), spectra, read_settings, None, None).to_qp()
            method.prepare_training(spectra, self._options.get_stage_settings(f"{name}_inform"), pz).run().save(
                staging_directory / file
            )
