"""Training of the chain or a single method from tables or files."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from threadpoolctl import threadpool_limits

from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.augmentation.options import SEDMatchOptions
from rail.afterburner.errors import InputError
from rail.afterburner.estimators.chain import predict_training_pdfs
from rail.afterburner.estimators.neighbours.neznet_fitting import fit_neznet
from rail.afterburner.estimators.neighbours.options import NezNetOptions, SharpenerOptions
from rail.afterburner.estimators.neighbours.sharpener_fitting import fit_sharpener
from rail.afterburner.estimators.nnc.fitting import fit_nnc
from rail.afterburner.estimators.nnc.options import NNCOptions
from rail.afterburner.estimators.refiner.fitting import fit_refiner
from rail.afterburner.estimators.refiner.options import RefinerOptions
from rail.afterburner.estimators.tpz.fitting import fit_tpz
from rail.afterburner.estimators.tpz.options import TPZOptions
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.positions import PositionOptions
from rail.afterburner.io.settings import RunOptions, Settings
from rail.afterburner.io.training_reader import LabelOptions, TrainingReader
from rail.afterburner.networks.worker import preload_worker
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.population.options import PopulationOptions
from rail.afterburner.training.adapted_rows import AdaptedRows
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.options import Options, option, validate_option_names
from rail.afterburner.utils.progress import enable_stage_logging, log
from rail.afterburner.workflow.model_settings import apply_zero_point_settings
from rail.afterburner.workflow.models import (
    CHAIN_MODEL_CLASSES,
    Afterburner,
    Model,
    NezNetModel,
    NNCModel,
    RefinerModel,
    SharpenerModel,
    TPZModel,
)
from rail.afterburner.workflow.result import Prediction
from rail.afterburner.workflow.simulated_training import SurveySimulator
from rail.afterburner.workflow.training_adaptation import (
    ADAPTER_OPTION_GROUPS,
    AugmentOptions,
    TrainingSetAdapter,
    create_adapter,
)

TRAINING_SET_OPTION_GROUPS: tuple[type[Options], ...] = (PhotometryOptions, LabelOptions, CatalogueOptions)
"""The option classes that determine which training rows are used and how they are read."""


@dataclass(frozen=True)
class MethodDefinition:
    """The training function of one method, with its options and required inputs.

    Attributes
    ----------
    options_class
        The class of the method's options.
    fit_function
        Called with the training set, the method's options and the `GridOptions`. Returns the trained estimator.
    model_class
        The class of the model that users get.
    takes_pdfs, requires_positions
        Whether training requires input PDFs, and sky positions.
    """

    options_class: type[Options]
    fit_function: Callable[..., Any]
    model_class: type[Model]
    takes_pdfs: bool = False
    requires_positions: bool = False

    @property
    def option_groups(self) -> tuple[type[Options], ...]:
        """All option classes that the method's training reads."""
        return (self.options_class, *TRAINING_SET_OPTION_GROUPS, GridOptions, PositionOptions)

    def prepare_training(self, spectra: Any, settings: Settings, pz: Any = None) -> "MethodTrainer":
        """Read and validate the inputs, and return a trainer for them.

        Parameters
        ----------
        spectra
            The spectroscopic catalogue, as a table or file.
        settings
            The run's options.
        pz
            The PDFs of `spectra` if `takes_pdfs` is set, and otherwise None.
        """
        if self.takes_pdfs != (pz is not None):
            raise InputError(f"This method {'needs the' if self.takes_pdfs else 'takes no'} input 'pz'.")
        settings.get_options(self.options_class)
        return MethodTrainer(self, TrainingReader(spectra, settings, pz, self.requires_positions).read(), settings)

    def train_model(self, training: TrainingSet, settings: Settings) -> Any:
        """Train and return the method's model.

        Native thread pools are limited to one thread, because several library calls run concurrently.

        Parameters
        ----------
        training
            The training set, with PDFs if `takes_pdfs` is set.
        settings
            The run's options.
        """
        grid = settings.resolve_training_grid(
            training.grid_redshifts, training.pdfs.grid[-1] if self.takes_pdfs else 0.0
        )
        if grid != settings.get_options(GridOptions):
            log.info("zmax is unset, so the grid follows the inputs: %d points to z = %g", grid.nzbins, grid.zmax)
        with threadpool_limits(1):
            estimator = self.fit_function(training, settings.get_options(self.options_class), grid)
        log.info("%s", estimator)
        return self.model_class.from_estimator(estimator)


@dataclass(frozen=True)
class MethodTrainer:
    """One method with its loaded training set and settings."""

    method: MethodDefinition
    training_set: TrainingSet
    settings: Settings

    def run(self) -> Any:
        """Train and return the model."""
        return self.method.train_model(self.training_set, self.settings)


METHOD_DEFINITIONS = {
    "tpz": MethodDefinition(TPZOptions, fit_tpz, TPZModel),
    "refiner": MethodDefinition(RefinerOptions, fit_refiner, RefinerModel, takes_pdfs=True),
    "nnc": MethodDefinition(NNCOptions, fit_nnc, NNCModel, takes_pdfs=True),
    "neznet": MethodDefinition(
        NezNetOptions, lambda training, options, _: fit_neznet(training, options), NezNetModel, requires_positions=True
    ),
    "sharpener": MethodDefinition(
        SharpenerOptions, fit_sharpener, SharpenerModel, takes_pdfs=True, requires_positions=True
    ),
}


@dataclass(frozen=True, kw_only=True)
class ChainOptions(Options):
    """Options for training the chain. Any other option applies to each method that has an option of that name."""

    tpz: dict[str, Any] | None = option(None, "Options for TPZ alone, such as {n_trees: 200}.")
    refiner: dict[str, Any] | None = option(None, "Options for the Refiner alone.")
    nnc: dict[str, Any] | None = option(None, "Options for the NNC alone, such as {boundary: 0.05}.")
    with_nnc: bool = option(
        True, "Train the NNC. Without it the model gives only PDFs, and supports no accuracy limit."
    )


CHAIN_OPTION_GROUPS: tuple[type[Options], ...] = (
    ChainOptions,
    *(METHOD_DEFINITIONS[name].options_class for name in CHAIN_MODEL_CLASSES),
    *ADAPTER_OPTION_GROUPS,
    *TRAINING_SET_OPTION_GROUPS,
    GridOptions,
)


OPTIONS_REQUIRING_SURVEY = {"augment", "insist", "zero_point_map", "match_depth", "match_colours"}


class ChainTrainer:
    """Trainer of the chain. The constructor validates the options and inputs before any training.

    Parameters
    ----------
    spectra
        The spectroscopic catalogue, as a table or file, or None to use the galaxy population alone.
    survey
        The catalogue to adapt to, as a table or file, or None.
    settings
        The run's options.
    """

    def __init__(self, spectra: Any, survey: Any, settings: Settings) -> None:
        options = settings.get_options(ChainOptions)
        self._settings_by_method: dict[str, Settings] = {}
        for name in CHAIN_MODEL_CLASSES if options.with_nnc else ("tpz", "refiner"):
            method, overrides = METHOD_DEFINITIONS[name], getattr(options, name) or {}
            validate_option_names(
                overrides,
                [option_name for group in method.option_groups for option_name in group.get_field_types()],
                f" of {name}",
            )
            self._settings_by_method[name] = settings | overrides
            for group in method.option_groups:
                self._settings_by_method[name].get_options(group)
        if (
            len(
                {
                    method_settings.get_options(PhotometryOptions).bands
                    for method_settings in self._settings_by_method.values()
                }
            )
            > 1
        ):
            raise InputError("The methods of one chain must have the same bands. Set bands for all of them.")
        if survey is None and spectra is None:
            raise InputError("Give spectra, a survey with its filters, or both.")
        population_options = settings.get_options(PopulationOptions)
        if survey is None and population_options.population != "none":
            # A population that the user asks for is fitted to the spectra's own photometry.
            survey = None if population_options.filters is None and population_options.population == "auto" else spectra
        if survey is None:
            for name in sorted(settings.user_options.keys() & OPTIONS_REQUIRING_SURVEY):
                if settings.user_options[name] != getattr(AdaptationOptions(), name, False):
                    raise InputError(f"Option {name} needs the survey to adapt to. Give it as survey.")

        self._chain_settings = settings
        self._adapter: TrainingSetAdapter | SurveySimulator | None = None
        if survey is None:
            self._open_readers(spectra)
            self.photometry_options = self._readers["tpz"].galaxy_reader.photometry_reader.options
            settings.get_options(AdaptationOptions).get_user_offsets(self.photometry_options.bands)
            return
        self._adapter = create_adapter(spectra, survey, settings)
        self.photometry_options = self._adapter.photometry_options
        self._settings_by_method = {
            name: method_settings.exclude_bands(self.photometry_options.excluded_bands)
            for name, method_settings in self._settings_by_method.items()
        }
        if not self._adapter.has_too_few_spectra:
            self._open_readers(spectra)

    def _open_readers(self, spectra: Any) -> None:
        # Methods with equal reader options share one reader, and so one training set and its preprocessor.
        self._readers: dict[str, TrainingReader] = {}
        readers_by_key: dict[str, TrainingReader] = {}
        for name, method_settings in self._settings_by_method.items():
            key = repr([method_settings.get_options(group) for group in TRAINING_SET_OPTION_GROUPS])
            if key not in readers_by_key:
                readers_by_key[key] = TrainingReader(spectra, method_settings)
            self._readers[name] = readers_by_key[key]

    def run(self) -> Afterburner:
        """Adapt the spectra to the survey, if there is one, and train the chain on them."""
        preload_worker()
        if self._adapter is None:
            return apply_zero_point_settings(self.train_model(), self._chain_settings)
        if isinstance(self._adapter, TrainingSetAdapter) and not self._adapter.has_too_few_spectra:
            return self.train_model(self._adapter.adapt_rows())
        self._open_readers(self._adapter.build_table())
        return self.train_model()

    def train_model(self, adapted_rows: AdaptedRows | None = None) -> Afterburner:
        """Train each method of the chain on the out-of-bag PDFs of the preceding method.

        Parameters
        ----------
        adapted_rows
            The constructor's `spectra` adapted to a survey, or None to train on them as they are.
        """
        models: dict[str, Any] = dict.fromkeys(CHAIN_MODEL_CLASSES)
        read_training_set = functools.lru_cache(maxsize=1)(lambda reader: reader.read(adapted_rows))
        for name, settings in self._settings_by_method.items():
            training = read_training_set(self._readers[name])
            models[name] = METHOD_DEFINITIONS[name].train_model(
                attach_training_pdfs(training, models["tpz"], models["refiner"]), settings
            )
        return Afterburner(**models)


def attach_training_pdfs(training: TrainingSet, tpz: Any, refiner: Any) -> TrainingSet:
    """Return `training` with the PDFs of the last trained estimator, or unchanged if `tpz` is None.

    Parameters
    ----------
    training
        The training set.
    tpz, refiner
        The trained models, each None if it is not trained yet.
    """
    if tpz is None:
        return training
    return training.with_pdfs(predict_training_pdfs(training.galaxies, tpz, refiner), (refiner or tpz).estimator_name)


def fit(spectra: Any = None, survey: Any = None, *, method: str | None = None, pz: Any = None, **options: Any) -> Any:
    """Train TPZ, the Refiner and the NNC as one `Afterburner`, or train a single method.

    Parameters
    ----------
    spectra
        A table with photometry and redshifts, or its file path. It is optional if the survey's `filters` are known.
    survey
        The target catalogue, as a table or file. Its zero points, depth and colour distribution are measured before
        training, and the model is adapted to them. Bands that it lacks are excluded. Its redshifts are never read.
    method
        One of tpz, refiner, nnc, neznet and sharpener, to train only that method.
    pz
        For `method` refiner, nnc or sharpener: the PDFs of `spectra`, as a `Prediction`, a qp ensemble or its file.
        They must come from TPZ, the Refiner, or an estimator that was not trained on `spectra`.
    **options
        The options of `AfterburnerInformer`, or of the single method's informer, such as `bands`, `err_bands` and
        `preset`. For the chain, `tpz`, `refiner` and `nnc` each take a dict of options for that method only.

    Returns
    -------
    Afterburner or Model
        A model with `predict` and `save`.
    """
    validate_option_names(filter(None, [method]), METHOD_DEFINITIONS, " for method")
    if method is not None and spectra is None:
        raise InputError("One method alone needs spectra.")
    if (method is None and pz is not None) or (method is not None and survey is not None):
        raise InputError("The chain takes a survey, and makes its own PDFs. One method alone takes pz, and no survey.")
    settings = Settings.from_keywords(
        options, (*(METHOD_DEFINITIONS[method].option_groups if method else CHAIN_OPTION_GROUPS), RunOptions)
    )
    if method is None and (survey is None or settings.get_options(AugmentOptions).augment is False):
        for name in (
            settings.user_options.keys()
            & SEDMatchOptions.get_field_types().keys() - TPZOptions.get_field_types().keys()
        ):
            raise InputError(f"Option {name} has no effect without augmentation for a survey.")
    run_options = settings.get_options(RunOptions)
    with enable_stage_logging("fit", run_options.progress, run_options.logging_level):
        if method is None:
            return ChainTrainer(spectra, survey, settings).run()
        return (
            METHOD_DEFINITIONS[method]
            .prepare_training(spectra, settings, pz.to_qp() if isinstance(pz, Prediction) else pz)
            .run()
        )
