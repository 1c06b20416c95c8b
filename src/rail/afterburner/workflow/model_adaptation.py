"""Adaptation of a trained model to another survey without retraining."""

from dataclasses import replace
from typing import Any

import numpy as np

from rail.afterburner.adaptation.messages import format_rejection_message, log_adaptation
from rail.afterburner.adaptation.offset_fit import MIN_OFFSET_FIT_ROWS
from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.adaptation.survey_comparison import SurveyComparison, compare_survey
from rail.afterburner.errors import InputError
from rail.afterburner.estimators.base import TrainedEstimator
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs
from rail.afterburner.io.sampling import draw_adaptation_sample
from rail.afterburner.io.settings import Settings
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.workflow.domain_check import get_noise_failure_reason
from rail.afterburner.workflow.model_settings import get_adaptation_options


def adapt_model[Adapted: TrainedEstimator](model: Adapted, survey: Any, settings: Settings) -> Adapted:
    """Return `model` adapted to `survey`. This implements `Model.adapt`.

    Parameters
    ----------
    model
        The trained model.
    survey
        The survey catalogue, as a table or file.
    settings
        The run's options.
    """
    sample, label = draw_model_adaptation_sample(model, survey, settings)
    return adapt_to_sample(model, sample, settings, label)


def draw_model_adaptation_sample(model: TrainedEstimator, survey: Any, settings: Settings) -> tuple[Galaxies, str]:
    """Return the adaptation sample of `survey` in the model's bands, and the survey's name in messages.

    Parameters
    ----------
    model, survey, settings
        As for `adapt_model`.
    """
    settings.check_photometry_compatibility(model.bands.options)
    survey_settings = settings.to_survey_settings(model.provenance.id_col)
    reader = GalaxyReader.create_with_optional_positions(
        open_inputs(survey, survey_settings, tag="survey"), model.bands.options, survey_settings
    )
    return draw_adaptation_sample(reader, get_adaptation_options(model, settings)), reader.inputs.catalogue.label


def adapt_to_sample[Adapted: TrainedEstimator](
    model: Adapted, sample: Galaxies, settings: Settings, label: str
) -> Adapted:
    """Return `model` adapted to a sample of a survey.

    Parameters
    ----------
    model
        The trained model.
    sample
        The sample from `draw_model_adaptation_sample`.
    settings
        The run's options.
    label
        The survey's name in messages.
    """
    options = get_adaptation_options(model, settings)
    if model.preprocessor.stored_sample is None:
        raise InputError(
            "This model is of format 1, and stores no training galaxies, which adaptation requires. Train it again."
        )
    if model.requires_pdfs and model.provenance.estimator_description is None:
        raise InputError(
            f"This {model.kind} model reads another estimator's PDFs, which it cannot correct. Train both on the "
            "output of SurveyAdapter, as pipelines/any_estimator.yaml does."
        )
    comparison = compare_survey(model.preprocessor.get_training_domain(), sample, options)
    if comparison.shift_estimate is not None:
        model = _update_adaptation(model, comparison, options)
    elif len(sample) < MIN_OFFSET_FIT_ROWS:
        log.info("The survey is too small to measure, so the model is unchanged")
        model = model.apply_user_offsets(options.get_user_offsets(model.bands.options.bands))
    if model.adaptation and model.adaptation.failure_reason and not options.insist:
        raise InputError(format_rejection_message(label, model.adaptation.failure_reason))
    log_adaptation(model.adaptation, model.bands.options.bands, model.provenance.is_population_only)
    return model


def _update_adaptation[Adapted: TrainedEstimator](
    model: Adapted, comparison: SurveyComparison, options: AdaptationOptions
) -> Adapted:
    """Return `model` with the adaptation that `comparison` measured, recalibrating it if necessary."""
    preprocessor, previous, sample = model.preprocessor, comparison.applied, comparison.survey
    stored_sample = preprocessor.stored_sample
    adaptation = replace(comparison.adaptation, field_zero_points=previous.field_zero_points)
    assert stored_sample is not None
    assert adaptation.diagnostics is not None
    diagnostics = replace(
        adaptation.diagnostics,
        augmented_row_count=previous.diagnostics.augmented_row_count if previous.diagnostics else 0,
    )
    failure_reason = adaptation.failure_reason or get_noise_failure_reason(
        model, adaptation.survey_zero_points.correct_photometry(sample)
    )
    adaptation = replace(adaptation, diagnostics=diagnostics, failure_reason=failure_reason)
    comparison = replace(comparison, adaptation=adaptation)
    if comparison.is_photometry_unchanged and comparison.is_population_unchanged and comparison.are_weights_unchanged:
        log.info("The survey is within the tolerances of the current adaptation, so the model is unchanged")
        # Only reported values change, so the cached results of earlier runs remain valid.
        reported_adaptation = (
            previous
            if previous.get_effective_adaptation()
            else replace(previous, offset_covariance=adaptation.offset_covariance, noise_model=adaptation.noise_model)
        )
        diagnostics = replace(diagnostics, residual_offsets=comparison.residual_offsets)
        return model.replace_preprocessor(
            replace(preprocessor, adaptation=replace(reported_adaptation, diagnostics=diagnostics))
        )
    if getattr(model, "student", None):
        log.warning("The student was trained for another survey, and is discarded. Distil the adapted model again.")
    stored_sample = replace(stored_sample, importance_weights=comparison.importance_weights.astype(np.float32))
    return model.replace_preprocessor(
        replace(preprocessor, stored_sample=stored_sample, adaptation=adaptation)
    ).recalibrate_model(options.create_rng(RandomStream.RECALIBRATION_NOISE))
