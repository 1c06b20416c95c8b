"""The user's settings, resolved against a trained model's own options."""

import contextlib
from collections.abc import Iterator

import numpy as np
from threadpoolctl import threadpool_limits

from rail.afterburner.adaptation.options import AdaptationOptions, CorrectionOptions
from rail.afterburner.estimators.base import TrainedEstimator
from rail.afterburner.estimators.neighbours.options import FineGridOptions
from rail.afterburner.io.band_exclusion import remove_untrained_bands
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.positions import PositionOptions
from rail.afterburner.io.settings import RunOptions, Settings, SurveyColumnOptions
from rail.afterburner.pdfs.encoder import PdfColumnEncoder
from rail.afterburner.pdfs.gridded import GridOptions, ZConfOptions
from rail.afterburner.pdfs.rail_columns import SummaryOptions
from rail.afterburner.pdfs.storage import StorageOptions
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.selection.cuts import CutOptions
from rail.afterburner.utils.options import Options
from rail.afterburner.utils.progress import enable_stage_logging

SURVEY_INPUT_OPTION_GROUPS: tuple[type[Options], ...] = (
    PhotometryOptions,
    SurveyColumnOptions,
    CatalogueOptions,
    PositionOptions,
    CorrectionOptions,
)
"""The option groups for reading a survey, common to all models."""
MODEL_ADAPTATION_OPTION_GROUPS: tuple[type[Options], ...] = (AdaptationOptions, *SURVEY_INPUT_OPTION_GROUPS)
"""The option groups for adapting a trained model."""
PDF_OUTPUT_OPTION_GROUPS: tuple[type[Options], ...] = (GridOptions, ZConfOptions, StorageOptions, SummaryOptions)
"""The option groups for an estimator's output PDFs."""
MODEL_DEFAULT_OPTION_GROUPS: tuple[type[Options], ...] = (PhotometryOptions, GridOptions, ZConfOptions)
"""The option groups whose defaults come from the trained model instead of from RAIL."""


def get_prediction_option_groups(model_class: type[TrainedEstimator]) -> tuple[type[Options], ...]:
    """Return the option groups that control reading a survey and writing a model's output.

    Parameters
    ----------
    model_class
        The class of the model.
    """
    pdf_groups = PDF_OUTPUT_OPTION_GROUPS if model_class.produces_pdfs else ()
    return (*SURVEY_INPUT_OPTION_GROUPS, *pdf_groups, *model_class.extra_option_groups)


def get_adaptation_options(model: TrainedEstimator, settings: Settings) -> AdaptationOptions:
    """Return the adaptation options.

    Parameters
    ----------
    model
        The model, whose preset gives the defaults.
    settings
        The user's options, which override the preset.
    """
    user_options = remove_untrained_bands(settings.user_options, model.bands.options)
    return AdaptationOptions.from_mapping({"preset": model.preset, **user_options})


def get_cut_options(model: TrainedEstimator, settings: Settings) -> CutOptions:
    """Return the options of the confidence cut. Unless one is set, a survey with its own bins keeps every galaxy.

    Parameters
    ----------
    model
        The model, which gives the class of the options.
    settings
        The user's options.
    """
    options = settings.get_options(model.cut_options_class)
    if settings.user_options.get("bin_col") and options == model.cut_options_class():
        return model.cut_options_class(min_confidence=0.0)
    return options


def apply_zero_point_settings[Estimator: TrainedEstimator](model: Estimator, settings: Settings) -> Estimator:
    """Return a model with the user's zero-point offsets for the survey.

    Parameters
    ----------
    model
        The trained model.
    settings
        The user's options. If `zero_points` is unset or `auto`, the model is returned unchanged.
    """
    if "zero_points" not in settings.user_options:
        return model
    return model.apply_user_offsets(get_adaptation_options(model, settings).get_user_offsets(model.bands.options.bands))


def create_pdf_encoder(model: TrainedEstimator, settings: Settings) -> PdfColumnEncoder:
    """Create the encoder of a model's output PDFs.

    Parameters
    ----------
    model
        A model that `produces_pdfs`. Its redshift grid and zConf window are the defaults.
    settings
        The user's options.
    """
    grid_options, zconf_options = model.get_output_defaults()
    storage_options = settings.get_options(StorageOptions)
    grid_points = storage_options.get_output_grid(settings.override_trained_options(GridOptions, grid_options))
    if FineGridOptions in model.extra_option_groups:
        grid_points = np.linspace(grid_points[0], grid_points[-1], settings.get_options(FineGridOptions).n_points)
        if storage_options.storage == "mixture":  # These PDFs have more peaks than a mixture has components.
            storage_options = StorageOptions(storage="compact")
    return PdfColumnEncoder(
        grid_points,
        storage_options,
        settings.override_trained_options(ZConfOptions, zconf_options),
        settings.get_options(SummaryOptions),
    )


@contextlib.contextmanager
def enter_run_context(task_name: str, settings: Settings) -> Iterator[None]:
    """Log as the `RunOptions` specify, and limit native libraries to one thread, since our threads call them.

    Parameters
    ----------
    task_name
        The prefix of the log messages.
    settings
        The user's options.
    """
    options = settings.get_options(RunOptions)
    with enable_stage_logging(task_name, options.progress, options.logging_level), threadpool_limits(1):
        yield
