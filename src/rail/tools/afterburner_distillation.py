"""The stage that distils a model for a survey."""

from typing import Any

from rail.core.data import DataHandle, TableHandle

from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.stages.handles import ArrayModelHandle
from rail.afterburner.stages.output_writers import write_model
from rail.afterburner.stages.stage import Stage
from rail.afterburner.workflow.distillation import DISTILLATION_OPTION_GROUPS, distill_model
from rail.afterburner.workflow.loading import resolve_model
from rail.afterburner.workflow.models import Afterburner


class ModelDistiller(Stage):
    """Train one small network to imitate the chain on a survey. AfterburnerEstimator applies the result.

    If the network fails its check against the chain, the output is the chain alone.
    """

    name = "ModelDistiller"
    entrypoint_function = "distill"
    interactive_function = "model_distiller"
    option_groups = DISTILLATION_OPTION_GROUPS
    overriding_groups = (PhotometryOptions, GridOptions)
    inputs = [("model", ArrayModelHandle), ("input", TableHandle)]
    outputs = [("output", ArrayModelHandle)]

    def distill(self, input_data: Any, **kwargs: Any) -> DataHandle:
        """Distil the model, which is passed by keyword.

        Parameters
        ----------
        input_data : TableLike
            The survey's catalogue, or its path.

        Returns
        -------
        ModelHandle
            The distilled model.
        """
        return self.run_entry_point({"input": input_data}, kwargs)

    def prepare_task(self) -> Afterburner:
        model: Afterburner = resolve_model(self.get_input_source("model"), Afterburner, self.name)
        return model

    def run_task(self, task: Afterburner) -> None:
        if self.rank == 0:
            write_model(self, "output", distill_model(task, self.get_input_source("input"), self.settings))
