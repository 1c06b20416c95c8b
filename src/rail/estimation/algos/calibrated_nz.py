"""Stages that estimate each tomographic bin's n(z), with uncertainties for use in a likelihood."""

from rail.core.data import QPHandle, TableHandle
from rail.estimation.summarizer import PZSummarizer

from rail.afterburner.adaptation.options import CorrectionOptions, InsistOptions
from rail.afterburner.io.positions import PositionOptions
from rail.afterburner.io.settings import SurveyColumnOptions
from rail.afterburner.io.training_reader import LabelOptions
from rail.afterburner.nz.options import NzOptions
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.stages.handles import ArrayModelHandle
from rail.afterburner.stages.summarizer import SUMMARIZER_OUTPUTS, Summarizer
from rail.afterburner.training.sample_variance import FieldOptions
from rail.afterburner.workflow.loading import resolve_model
from rail.afterburner.workflow.models import Model
from rail.afterburner.workflow.nz_calibration import ExternalCalibrationSpectra


class CalibratedNzSummarizer(Summarizer, PZSummarizer):
    """Stack each bin's PDFs, correct the stack with the model's held-out spectra, and draw n(z) realisations.

    The input `model` is the `Afterburner` or TPZ model that produced the PDFs.
    """

    name = "CalibratedNzSummarizer"
    interactive_function = "calibrated_nz_summarizer"
    option_groups = (
        NzOptions,
        FieldOptions,
        CorrectionOptions,
        SurveyColumnOptions,
        PositionOptions,
    )
    overriding_groups = (PhotometryOptions,)
    inputs = [("model", ArrayModelHandle), ("input", TableHandle), ("pz", QPHandle), ("bins", TableHandle)]
    optional_inputs = ("bins",)
    outputs = SUMMARIZER_OUTPUTS

    def load_calibration_source(self) -> Model:
        return resolve_model(self.get_input_source("model"), Model, self.name)


class AnyEstimatorNzSummarizer(Summarizer, PZSummarizer):
    """Estimate the calibrated n(z) for any estimator, from held-out spectra and the estimator's PDFs for them.

    If the NNC selected the survey sample, `spec_scores` holds the NNC's scores for those spectra.
    """

    name = "AnyEstimatorNzSummarizer"
    interactive_function = "any_estimator_nz_summarizer"
    option_groups = (
        NzOptions,
        FieldOptions,
        InsistOptions,
        SurveyColumnOptions,
        PositionOptions,
        PhotometryOptions,
        LabelOptions,
        GridOptions,
    )
    inputs = [
        ("input", TableHandle),
        ("pz", QPHandle),
        ("bins", TableHandle),
        ("spec", TableHandle),
        ("spec_pz", QPHandle),
        ("spec_scores", TableHandle),
    ]
    optional_inputs = ("bins", "spec_scores")
    outputs = SUMMARIZER_OUTPUTS

    def load_calibration_source(self) -> ExternalCalibrationSpectra:
        return ExternalCalibrationSpectra(
            self.get_input_source("spec"),
            self.get_input_source("spec_pz"),
            self.get_input_source("spec_scores"),
            self.settings,
        )
