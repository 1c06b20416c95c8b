"""Stages that adapt a training set or trained models to a survey."""

from typing import Any

from rail.core.data import DataHandle, Hdf5Handle, TableHandle

from rail.afterburner.io.conversion import PhotometryCorrectionTask
from rail.afterburner.io.settings import SurveyColumnOptions
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.stages.applier import load_chain
from rail.afterburner.stages.handles import ArrayModelHandle
from rail.afterburner.stages.output_writers import write_model, write_rows, write_table
from rail.afterburner.stages.stage import Stage
from rail.afterburner.workflow.loading import resolve_model
from rail.afterburner.workflow.model_adaptation import adapt_model
from rail.afterburner.workflow.model_settings import MODEL_ADAPTATION_OPTION_GROUPS
from rail.afterburner.workflow.models import Afterburner, Model
from rail.afterburner.workflow.training_adaptation import ADAPTER_OPTION_GROUPS, TrainingSetAdapter


class SurveyAdapter(Stage):
    """Measure a survey's zero points, depth and colours, and write a training catalogue that is adapted to them.

    This package's informers store the adaptation in models trained on it. The survey's redshifts are never read.
    """

    name = "SurveyAdapter"
    entrypoint_function = "adapt"
    interactive_function = "survey_adapter"
    option_groups = ADAPTER_OPTION_GROUPS
    inputs = [("spec", TableHandle), ("input", TableHandle)]
    outputs = [("output", Hdf5Handle)]

    def adapt(self, spec: Any, input_data: Any, **kwargs: Any) -> DataHandle:
        """Adapt the training set.

        Parameters
        ----------
        spec : TableLike
            A catalogue with photometry and redshifts, or its path.
        input_data : TableLike
            The survey's catalogue, or its path.

        Returns
        -------
        Hdf5Handle
            The usable rows of spec, degraded to the survey's noise level and with importance weights.
        """
        return self.run_entry_point({"spec": spec, "input": input_data}, kwargs)

    def prepare_task(self) -> TrainingSetAdapter:
        return TrainingSetAdapter(self.get_input_source("spec"), self.get_input_source("input"), self.settings)

    def run_task(self, task: TrainingSetAdapter) -> None:
        if self.rank == 0:
            table = task.build_table()
            write_table(self, "output", table, table.units, **table.meta)


class SurveyCorrector(Stage):
    """Write a survey in CatalogueConverter's format, with corrected zero points, for another RAIL estimator."""

    name = "SurveyCorrector"
    entrypoint_function = "correct"
    interactive_function = "survey_corrector"
    option_groups = (PhotometryOptions, SurveyColumnOptions)
    inputs = [("spec", TableHandle), ("input", TableHandle)]
    outputs = [("output", Hdf5Handle)]

    def correct(self, spec: Any, input_data: Any, **kwargs: Any) -> DataHandle:
        """Write the catalogue with corrected zero points.

        Parameters
        ----------
        spec : TableLike
            The output of SurveyAdapter, or its path.
        input_data : TableLike
            The survey's catalogue, or its path.

        Returns
        -------
        Hdf5Handle
            Its numeric columns and ids.
        """
        return self.run_entry_point({"spec": spec, "input": input_data}, kwargs)

    def prepare_task(self) -> PhotometryCorrectionTask:
        return PhotometryCorrectionTask(self.get_input_source("input"), self.get_input_source("spec"), self.settings)

    def run_task(self, task: PhotometryCorrectionTask) -> None:
        write_rows(self, task, as_catalogue=True)


class ModelAssembler(Stage):
    """Combine TPZ, Refiner and NNC models into one model, equivalent to the output of AfterburnerInformer."""

    name = "ModelAssembler"
    entrypoint_function = "assemble"
    interactive_function = "model_assembler"
    inputs = [("tpz_model", ArrayModelHandle), ("refiner_model", ArrayModelHandle), ("nnc_model", ArrayModelHandle)]
    outputs = [("model", ArrayModelHandle)]

    def assemble(self, tpz_model: Any, refiner_model: Any, nnc_model: Any, **kwargs: Any) -> DataHandle:
        """Combine the models.

        Parameters
        ----------
        tpz_model : Any
            A model from TPZInformer, or its path.
        refiner_model : Any
            The Refiner trained on the PDFs of `tpz_model`.
        nnc_model : Any
            The NNC trained on the PDFs of `refiner_model`.

        Returns
        -------
        ModelHandle
            The combined model.
        """
        return self.run_entry_point(
            {"tpz_model": tpz_model, "refiner_model": refiner_model, "nnc_model": nnc_model}, kwargs
        )

    def prepare_task(self) -> Afterburner:
        return load_chain(self)

    def run_task(self, task: Afterburner) -> None:
        if self.rank == 0:
            write_model(self, "model", task)


class ModelAdapter(Stage):
    """Adapt a trained model to a survey, without retraining."""

    name = "ModelAdapter"
    entrypoint_function = "adapt"
    interactive_function = "model_adapter"
    option_groups = MODEL_ADAPTATION_OPTION_GROUPS
    overriding_groups = (PhotometryOptions,)
    inputs = [("model", ArrayModelHandle), ("input", TableHandle)]
    outputs = [("output", ArrayModelHandle)]

    def adapt(self, input_data: Any, **kwargs: Any) -> DataHandle:
        """Adapt the model, which is passed by keyword.

        Parameters
        ----------
        input_data : TableLike
            The survey's catalogue, or its path.

        Returns
        -------
        ModelHandle
            The adapted model.
        """
        return self.run_entry_point({"input": input_data}, kwargs)

    def prepare_task(self) -> Model:
        return resolve_model(self.get_input_source("model"), Model, self.name)

    def run_task(self, task: Model) -> None:
        if self.rank == 0:
            write_model(self, "output", adapt_model(task, self.get_input_source("input"), self.settings))
