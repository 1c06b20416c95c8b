"""Stages that write the HTML report on the Refiner and the NNC, downstream of TPZ or another estimator."""

from typing import Any

from rail.core.data import DataHandle, QPHandle, TableHandle

from rail.afterburner.adaptation.options import CorrectionOptions
from rail.afterburner.io.positions import PositionOptions
from rail.afterburner.io.settings import SurveyColumnOptions
from rail.afterburner.nz.options import NzOptions
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.report.report_data import describe_chain, describe_training
from rail.afterburner.stages.applier import load_chain
from rail.afterburner.stages.handles import ArrayModelHandle, HtmlHandle
from rail.afterburner.stages.output_writers import write_report
from rail.afterburner.stages.stage import Stage
from rail.afterburner.training.sample_variance import FieldOptions
from rail.afterburner.workflow.loading import resolve_model
from rail.afterburner.workflow.model_settings import apply_zero_point_settings
from rail.afterburner.workflow.models import CHAIN_MODEL_CLASSES, Afterburner
from rail.afterburner.workflow.nz_calibration import ExternalCalibrationSpectra
from rail.afterburner.workflow.nz_summary import NzSummaryTask
from rail.afterburner.workflow.reporting import REPORT_OPTION_GROUPS, CatalogueReport
from rail.estimation.algos.calibrated_nz import AnyEstimatorNzSummarizer


class _ReportStage(Stage):
    """A stage that renders the `CatalogueReport` and `NzSummaryTask` from a subclass's `prepare_task` as HTML."""

    entrypoint_function = "report"

    def report(self, input_data: Any, **kwargs: Any) -> DataHandle:
        """Write the report. The other inputs are passed by keyword.

        Parameters
        ----------
        input_data : TableLike
            The catalogue that the models were applied to, or its path.

        Returns
        -------
        HtmlHandle
            The HTML report.
        """
        return self.run_entry_point({"input": input_data}, kwargs)

    def run_task(self, task: tuple[CatalogueReport, NzSummaryTask]) -> None:
        report, nz_task = task
        if self.rank == 0:
            estimator = nz_task.build_nz_estimator()
            write_report(self, report.render_html(estimator, nz_task.estimate_nz(estimator)))


class ReportWriter(_ReportStage):
    """Write report.html: the number of selected galaxies, their accuracy, and diagnostic plots."""

    name = "ReportWriter"
    interactive_function = "report_writer"
    option_groups = (
        *REPORT_OPTION_GROUPS,
        SurveyColumnOptions,
        PositionOptions,
        CorrectionOptions,
        NzOptions,
        FieldOptions,
    )
    overriding_groups = (PhotometryOptions,)
    inputs = [
        ("input", TableHandle),
        ("pz", QPHandle),
        ("scores", TableHandle),
        ("bins", TableHandle),
        ("tpz_model", ArrayModelHandle),
        ("refiner_model", ArrayModelHandle),
        ("nnc_model", ArrayModelHandle),
    ]
    optional_inputs = ("scores",)
    outputs = [("report", HtmlHandle)]

    def prepare_task(self) -> tuple[CatalogueReport, NzSummaryTask]:
        model = apply_zero_point_settings(load_chain(self, Afterburner), self.settings)
        catalogue, pz, scores, bins = map(self.get_input_source, ("input", "pz", "scores", "bins"))
        report = CatalogueReport(describe_chain(model), catalogue, pz, scores, bins, self.settings)
        return report, NzSummaryTask(model, catalogue, pz, bins, self.settings, report.rule)


class AnyEstimatorReportWriter(_ReportStage):
    """Write report.html for the Refiner and the NNC downstream of another estimator.

    `spec`, `spec_pz` and `spec_scores` are the inputs of `AnyEstimatorNzSummarizer`.
    """

    name = "AnyEstimatorReportWriter"
    interactive_function = "any_estimator_report_writer"
    option_groups = (*REPORT_OPTION_GROUPS, *AnyEstimatorNzSummarizer.option_groups)
    inputs = [
        *(entry for entry in ReportWriter.inputs if entry[0] != "tpz_model"),
        ("spec", TableHandle),
        ("spec_pz", QPHandle),
        ("spec_scores", TableHandle),
    ]
    outputs = ReportWriter.outputs

    def prepare_task(self) -> tuple[CatalogueReport, NzSummaryTask]:
        refiner, nnc = (
            resolve_model(self.get_input_source(f"{name}_model"), CHAIN_MODEL_CLASSES[name], self.name)
            for name in ("refiner", "nnc")
        )
        catalogue, pz, scores, bins = map(self.get_input_source, ("input", "pz", "scores", "bins"))
        report = CatalogueReport(describe_training(None, refiner, nnc), catalogue, pz, scores, bins, self.settings)
        spectra = ExternalCalibrationSpectra(
            self.get_input_source("spec"),
            self.get_input_source("spec_pz"),
            self.get_input_source("spec_scores"),
            self.settings,
        )
        return report, NzSummaryTask(spectra, catalogue, pz, bins, self.settings, report.rule)
