"""Evaluation of tomographic bins and their n(z) against true redshifts."""

from typing import Any

import numpy as np
from rail.core.data import DataHandle, Hdf5Handle, QPHandle, TableHandle

from rail.afterburner.cosmology.options import ForecastOptions
from rail.afterburner.io.settings import SurveyColumnOptions
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.stages.output_writers import write_table
from rail.afterburner.stages.stage import Stage
from rail.afterburner.utils.metrics import format_metrics
from rail.afterburner.utils.progress import log
from rail.afterburner.workflow.bin_scoring import TomographicBinScorer


class NzEvaluator(Stage):
    """Compute the metrics of DESC's n(z) challenge for the tomographic bins and any summarizer's n(z) of them."""

    name = "NzEvaluator"
    entrypoint_function = "evaluate"
    interactive_function = "nz_evaluator"
    option_groups = (SurveyColumnOptions, GridOptions, ForecastOptions)
    inputs = [("truth", TableHandle), ("bins", TableHandle), ("nz", QPHandle)]
    optional_inputs = ("bins", "nz")
    outputs = [("output", Hdf5Handle)]

    def evaluate(self, truth: Any, bins: Any = None, nz: Any = None, **kwargs: Any) -> DataHandle:
        """Evaluate the bins and their n(z) against the true redshifts.

        Parameters
        ----------
        truth : TableLike
            A catalogue with true redshifts, or its path.
        bins : TableLike
            Its bins, from TomographicBinner, a RAIL classifier or TXPipe. Omit them if bin_col is a column of truth.
        nz : qp.Ensemble
            One n(z) for each bin. If omitted, only the bins are evaluated.

        Returns
        -------
        Hdf5Handle
            One row, with a column for each metric.
        """
        return self.run_entry_point({"truth": truth, "bins": bins, "nz": nz}, kwargs)

    def prepare_task(self) -> TomographicBinScorer:
        return TomographicBinScorer(
            self.get_input_source("truth"),
            self.get_input_source("bins"),
            self.get_input_source("nz"),
            self.settings.to_survey_settings(),
        )

    def run_task(self, task: TomographicBinScorer) -> None:
        if self.rank == 0:
            metrics = task.compute_metrics()
            log.info("%s", format_metrics(metrics))
            write_table(self, "output", {name: np.array([value]) for name, value in metrics.items()})
