"""The models that users hold: trained estimators that also read catalogues and write files."""

import io
import os
import tempfile
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from rail.afterburner.errors import InputError
from rail.afterburner.estimators.base import TrainedEstimator
from rail.afterburner.estimators.chain import TrainedChain
from rail.afterburner.estimators.neighbours.neznet import TrainedNezNet
from rail.afterburner.estimators.neighbours.sharpener import TrainedSharpener
from rail.afterburner.estimators.nnc.model import TrainedNNC
from rail.afterburner.estimators.refiner.model import TrainedRefiner
from rail.afterburner.estimators.tpz.model import TrainedTPZ
from rail.afterburner.io.model_layout import MODEL_FORMAT
from rail.afterburner.io.models import compute_model_digest, load_model, save_model, serialize_model
from rail.afterburner.io.outputs import write_atomically
from rail.afterburner.io.settings import RunOptions, Settings
from rail.afterburner.nz.options import NzOptions
from rail.afterburner.selection.bins import BinOptions
from rail.afterburner.training.sample_variance import FieldOptions
from rail.afterburner.utils.options import Options
from rail.afterburner.workflow.distillation import DISTILLATION_OPTION_GROUPS, distill_model
from rail.afterburner.workflow.in_memory import predict_in_memory
from rail.afterburner.workflow.model_adaptation import adapt_model
from rail.afterburner.workflow.model_settings import (
    MODEL_ADAPTATION_OPTION_GROUPS,
    enter_run_context,
    get_prediction_option_groups,
)
from rail.afterburner.workflow.nz_calibration import check_model_supports_nz
from rail.afterburner.workflow.nz_result import Nz
from rail.afterburner.workflow.nz_summary import estimate_survey_nz
from rail.afterburner.workflow.result import Prediction
from rail.afterburner.workflow.target_selection import SpectroscopicTargets, TargetOptions, select_targets
from rail.afterburner.workflow.task import PredictionTask


class Model(TrainedEstimator):
    """The base class of every model that `fit`, `load` and the informers return."""

    @classmethod
    def from_estimator(cls, estimator: Any) -> Self:
        """Return the model that has the state of a trained estimator.

        Parameters
        ----------
        estimator
            An instance of the dataclass that this class extends.
        """
        return cls(**{attribute.name: getattr(estimator, attribute.name) for attribute in fields(estimator)})

    def predict(self, survey: Any, pz: Any = None, spec: Any = None, **options: Any) -> Prediction:
        """Apply the model to a catalogue. The whole result is held in memory.

        Parameters
        ----------
        survey
            A table with the model's bands, or the path of its file.
        pz
            For the Refiner, the NNC and the Sharpener: the survey's PDFs from the estimator whose PDFs the model was
            trained on, as a `Prediction`, a qp ensemble or its file.
        spec
            For NezNet and the Sharpener: a table or file of the spectra in the survey's field.
        **options
            The options of the model's prediction stage, such as `max_outlier_rate`, `band_columns` or `nzbins`, and the
            tomographic binning options.
        """
        option_groups: list[type[Options]] = [
            *get_prediction_option_groups(type(self)),
            self.cut_options_class,
            BinOptions,
            RunOptions,
        ]
        return predict_in_memory(self, survey, Settings.from_keywords(options, option_groups), pz, spec)

    def adapt(self, survey: Any, **options: Any) -> Self:
        """Return a copy of this model adapted to a survey, without retraining.

        The survey's zero points are measured and corrected. The chain also recalibrates its PDFs and its accuracy
        estimates on training galaxies with the survey's noise and importance weights. Adaptation during training is
        more accurate for a survey that is much shallower, or is noisier than its reported errors.

        Parameters
        ----------
        survey
            A table with the model's bands, or the path of its file. Its redshifts are never read.
        **options
            The options of `ModelAdapter`, such as `zero_points`, `insist` or `band_columns`.
        """
        settings = Settings.from_keywords(options, (*MODEL_ADAPTATION_OPTION_GROUPS, RunOptions))
        with enter_run_context("adapt", settings):
            return adapt_model(self, survey, settings)

    def nz(self, survey: Any, **options: Any) -> Nz:
        """Estimate the calibrated n(z) of a survey's tomographic bins, with its uncertainties.

        Memory use is independent of the survey size: the PDFs are written to a temporary file and then discarded.
        `predict(survey).nz()` retains them in memory.

        Parameters
        ----------
        survey
            A table with the model's bands, or the path of its file. Its redshifts are never read.
        **options
            The options of `predict` and of `Prediction.nz`.
        """
        settings = Settings.from_keywords(options, self._get_nz_option_groups())
        with tempfile.TemporaryDirectory() as temporary_directory, enter_run_context("n(z)", settings):
            return estimate_survey_nz(Path(temporary_directory), self, survey, settings)[0]

    def select_targets(self, survey: Any, **options: Any) -> SpectroscopicTargets:
        """Rank a survey's galaxies by how much their spectra would lower the errors of n(z), and forecast those errors.

        Parameters
        ----------
        survey
            A table with the model's bands, or the path of its file. Its redshifts are never read.
        **options
            `target_count` and `magnitude_limit`, and the options of `nz`, which define the sample and its bins.
        """
        check_model_supports_nz(self)
        settings = Settings.from_keywords(options, [*self._get_nz_option_groups(), TargetOptions])
        with enter_run_context("targets", settings):
            return select_targets(PredictionTask(self, survey, settings), settings)

    def _get_nz_option_groups(self) -> list[type[Options]]:
        nz_groups = (BinOptions, NzOptions, FieldOptions, RunOptions)
        return [*get_prediction_option_groups(type(self)), self.cut_options_class, *nz_groups]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model atomically to one file of arrays and JSON.

        Parameters
        ----------
        path
            The file to write. Its suffix does not affect the format.
        """
        with write_atomically(Path(path)) as temporary_path:
            save_model(self, temporary_path)

    def export_rail_model(self, path: str | os.PathLike[str]) -> None:
        """Write the model as a pickle for `rail.core.model.Model.read`, as Rubin's Butler requires.

        Parameters
        ----------
        path
            The file to write. Unpickling it calls `load_model` on the bytes that `save` would write.
        """
        from rail.core.model import Model as RailModel

        with write_atomically(Path(path)) as temporary_path:
            RailModel.dump(self, str(temporary_path), f"{self.kind}Informer", MODEL_FORMAT)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the model as its file's bytes. Exported models name `load_model`, so it must keep its module."""
        return load_model, (io.BytesIO(serialize_model(self)),)


class TPZModel(TrainedTPZ, Model):
    """TPZ, a forest of decision trees that gives each galaxy a PDF."""


class RefinerModel(TrainedRefiner, Model):
    """The Refiner, an ensemble of mixture density networks that improves any estimator's PDFs."""


class NNCModel(TrainedNNC, Model):
    """The NNC, an ensemble of classifiers that gives each point estimate a confidence."""


class NezNetModel(TrainedNezNet, Model):
    """NezNet, which takes a galaxy's redshift from a spectroscopic neighbour on the sky."""


class SharpenerModel(TrainedSharpener, Model):
    """The Sharpener, which multiplies a PDF by the redshift distribution of the spectroscopic neighbours."""


CHAIN_MODEL_CLASSES: dict[str, type[Model]] = {"tpz": TPZModel, "refiner": RefinerModel, "nnc": NNCModel}


@dataclass(frozen=True, repr=False, eq=False)
class Afterburner(TrainedChain, Model):
    """The full chain, which gives each galaxy a refined PDF and a confidence.

    Train one with `fit`, or read one from a file with `load`.

    Attributes
    ----------
    tpz, refiner, nnc
        The component models, each with its own `predict` method. `nnc` is None in a model that was trained for PDFs
        only.
    student
        The network that `distill` trained, with its `check_scores`, or None.
    """

    tpz: TPZModel
    refiner: RefinerModel
    nnc: NNCModel | None

    def distill(self, survey: Any, **options: Any) -> Self:
        """Return a much faster copy of this model for one survey, in which a small network imitates the chain.

        The network is checked against the chain on other rows. If it falls short, a warning is logged, and the copy
        has no `student`. `adapt` discards the student if it changes the model.

        Parameters
        ----------
        survey
            A table with the model's bands, or the path of its file. Its redshifts are never read.
        **options
            The options of `ModelDistiller`, such as `seed`, `zmax` or `band_columns`.
        """
        settings = Settings.from_keywords(options, (*DISTILLATION_OPTION_GROUPS, RunOptions))
        with enter_run_context("distill", settings):
            return distill_model(self, survey, settings)

    @classmethod
    def from_models(cls, tpz: TPZModel, refiner: RefinerModel, nnc: NNCModel) -> Self:
        """Build the chain from three models that were trained in sequence, for example by their stages.

        Parameters
        ----------
        tpz, refiner, nnc
            The component models. All must use the same bands, and each must have been trained on the PDFs of its
            predecessor.
        """
        for upstream, downstream in ((tpz, refiner), (refiner, nnc)):
            if downstream.bands.options.bands != tpz.bands.options.bands:
                raise InputError(
                    f"The {downstream.kind} model has other bands ({', '.join(downstream.bands.options.bands)}) than "
                    f"the TPZ model ({', '.join(tpz.bands.options.bands)}). Apply each model with its own stage."
                )
            if downstream.provenance.estimator_description not in (None, upstream.estimator_name):
                raise InputError(
                    f"The {downstream.kind} model was trained on the {downstream.provenance.estimator_description}'s "
                    f"PDFs, but would receive another estimator's: the {upstream.estimator_name}'s. "
                    "Pass the models of one chain."
                )
        tpz_preprocessor_digest = compute_model_digest(tpz.preprocessor)

        def share_preprocessor(model: Any) -> Any:
            is_duplicate = (
                model.preprocessor is not tpz.preprocessor
                and compute_model_digest(model.preprocessor) == tpz_preprocessor_digest
            )
            return replace(model, preprocessor=tpz.preprocessor) if is_duplicate else model

        return cls(tpz, share_preprocessor(refiner), share_preprocessor(nnc))
