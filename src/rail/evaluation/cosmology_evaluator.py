"""Forecasts of cosmological constraints for each confidence threshold and number of bins."""

from typing import Any

from rail.core.data import DataHandle, Hdf5Handle, TableHandle

from rail.afterburner.cosmology.options import SearchOptions
from rail.afterburner.io.sampling import draw_survey_sample
from rail.afterburner.nz.options import NzOptions
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.stages.handles import ArrayModelHandle
from rail.afterburner.stages.output_writers import write_table
from rail.afterburner.stages.stage import Stage
from rail.afterburner.training.sample_variance import FieldOptions
from rail.afterburner.workflow.loading import resolve_model
from rail.afterburner.workflow.model_settings import SURVEY_INPUT_OPTION_GROUPS, get_adaptation_options
from rail.afterburner.workflow.models import Model
from rail.afterburner.workflow.nz_calibration import check_model_supports_nz
from rail.afterburner.workflow.selection_search import create_selection_search, find_best_options
from rail.afterburner.workflow.task import PredictionTask


class CosmologyEvaluator(Stage):
    """Forecast σ(S8) and the w0-wa figure of merit for each cut and number of bins, and find the best sample.

    It needs no true redshifts.
    """

    name = "CosmologyEvaluator"
    entrypoint_function = "evaluate"
    interactive_function = "cosmology_evaluator"
    option_groups = (SearchOptions, NzOptions, FieldOptions, *SURVEY_INPUT_OPTION_GROUPS)
    overriding_groups = (PhotometryOptions,)
    inputs = [("model", ArrayModelHandle), ("input", TableHandle)]
    outputs = [("output", Hdf5Handle)]

    def evaluate(self, input_data: Any, **kwargs: Any) -> DataHandle:
        """Forecast the constraints from a survey. The model, which is the chain or TPZ, is passed by keyword.

        Parameters
        ----------
        input_data : TableLike
            The survey's catalogue, or its path.

        Returns
        -------
        Hdf5Handle
            One row for each threshold and number of equal-count bins. The attributes best_min_confidence and
            best_bin_edges give the optimised sample.
        """
        return self.run_entry_point({"input": input_data}, kwargs)

    def prepare_task(self) -> PredictionTask:
        model = resolve_model(self.get_input_source("model"), Model, self.name)
        check_model_supports_nz(model)
        return PredictionTask(model, self.get_input_source("input"), self.settings)

    def run_task(self, task: PredictionTask) -> None:
        if self.rank == 0:
            sample = draw_survey_sample(task.reader, get_adaptation_options(task.model, self.settings))
            search = create_selection_search(task.model, sample, len(task), self.settings)
            best_options = {f"best_{name}": value for name, value in find_best_options(search, self.settings).items()}
            write_table(self, "output", search.compute_table(search.get_bin_counts()), **best_options)
