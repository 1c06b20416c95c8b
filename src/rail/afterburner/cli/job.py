"""The arguments of the `run` command."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rail.afterburner.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Job:
    """The arguments of `rail-afterburner run`.

    Attributes
    ----------
    training_catalogues
        `--train`: catalogues with redshifts, or the photometry to match to `redshift_list`. Without any
        spectra, the training set is simulated.
    survey_catalogue
        `--apply`: a file, a directory, a glob pattern or a HATS catalogue.
    output_directory
        `--out`: the directory for the outputs.
    redshift_list
        `--redshifts`: a list of spectra to cross-match to `training_catalogues`, or else to the survey.
    model_path
        `--models`: a model file or an earlier run's output directory, which replaces training.
    augment
        `--augment`: whether to augment the training set without validating the gain.
    neighbours, field_spectra
        `--neighbours` and `--spec`: whether to run NezNet and the Sharpener, and the spectra that they use.
    process_count, site_file
        `--nprocess` and `--site`: the number of MPI processes, and the ceci site configuration that launches them.
    worker_count, scheduler_address
        `--workers` and `--scheduler`: the number of local Dask workers, or an existing Dask scheduler.
    optimize_selection
        `--optimize-selection`: whether to choose the threshold and the bin edges that give the best forecast.
    reference_catalogue, random_catalogue
        `--reference` and `--randoms`: the catalogues for clustering redshifts.
    prune
        `--prune`: whether to delete earlier outputs that this run does not produce.
    settings
        Option values, keyed by `name` or `stage.name`.
    """

    training_catalogues: Sequence[str] | None
    survey_catalogue: str
    output_directory: Path
    redshift_list: str | None = None
    model_path: Path | None = None
    augment: bool = False
    neighbours: bool = False
    field_spectra: str | None = None
    process_count: int = 1
    site_file: Path | None = None
    worker_count: int | None = None
    scheduler_address: str | None = None
    optimize_selection: bool = False
    reference_catalogue: str | None = None
    random_catalogue: str | None = None
    prune: bool = False
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def has_spectra(self) -> bool:
        """Whether the job has a training catalogue or a list of redshifts."""
        return bool(self.training_catalogues or self.redshift_list)

    def __post_init__(self) -> None:
        if self.redshift_list and self.model_path:
            raise InputError("--redshifts has no effect with --models, which trains nothing. Give only one of them.")
        if self.model_path and self.training_catalogues and (self.field_spectra or not self.neighbours):
            raise InputError("--train has no effect with --models, which trains nothing. Give only one of them.")
        if self.model_path and self.augment:
            raise InputError("--augment changes the training, so it cannot be combined with --models.")
        if self.neighbours and self.model_path and not (self.field_spectra or self.has_spectra):
            raise InputError("--neighbours with --models needs --spec, the spectra of the field.")
        if not (self.has_spectra or self.model_path) and (self.neighbours or self.augment):
            raise InputError("--neighbours and --augment need spectra to train on. Give --train or --redshifts.")
        if self.random_catalogue and not self.reference_catalogue:
            raise InputError("--randoms has no effect without --reference.")
        if self.field_spectra and not self.neighbours:
            raise InputError("--spec has no effect without --neighbours.")
        if self.process_count < 1 or (self.process_count > 1 and not importlib.util.find_spec("mpi4py")):
            raise InputError("--nprocess must be 1, or more with the extra `mpi` and an MPI library installed.")
        if (self.process_count > 1) + (self.worker_count is not None) + (self.scheduler_address is not None) > 1:
            raise InputError("--nprocess, --workers and --scheduler are mutually exclusive. Give only one.")
        if self.worker_count is not None and self.worker_count < 1:
            raise InputError(f"--workers must be 1 or more, not {self.worker_count}.")
