"""The distillation of a model for a survey, which implements `Afterburner.distill`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rail.afterburner.errors import InputError
from rail.afterburner.estimators.chain import TrainedChain
from rail.afterburner.estimators.distillation import MAX_CHECK_ROWS, find_failed_checks, fit_student
from rail.afterburner.estimators.student import StudentOptions
from rail.afterburner.io.galaxy_reader import open_inputs
from rail.afterburner.io.sampling import MAX_SURVEY_READ_ROWS, draw_bottom_k_sample, make_evenly_spaced_slices
from rail.afterburner.io.settings import Settings
from rail.afterburner.networks.worker import preload_worker
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.metrics import format_metrics
from rail.afterburner.utils.options import Options, option
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.workflow.model_settings import (
    SURVEY_INPUT_OPTION_GROUPS,
    apply_zero_point_settings,
    create_pdf_encoder,
    get_adaptation_options,
)
from rail.afterburner.workflow.task import PredictionTask

MIN_DISTILLATION_ROWS = 1000  # With fewer, the check of the student is too noisy.
MIN_AUTO_DISTILLATION_ROWS = 2_000_000  # From about here, the student saves more time than its training takes.
DISTILLATION_OPTION_GROUPS: tuple[type[Options], ...] = (StudentOptions, GridOptions, *SURVEY_INPUT_OPTION_GROUPS)


@dataclass(frozen=True, kw_only=True)
class DistillOptions(StudentOptions):
    """Whether a run distils its model."""

    distill: Any = option(
        "auto",
        f"true, false or `auto`, which distils for {MIN_AUTO_DISTILLATION_ROWS:,} rows or more. A student that fails "
        "its check is never used.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.distill != "auto" and not isinstance(self.distill, bool):
            raise InputError(f"Option distill must be auto, true or false, not {self.distill!r}.")

    def requests_student(self, row_count: int) -> bool:
        """Test whether a run trains a student for a model that has none.

        Parameters
        ----------
        row_count
            The number of rows in the survey.
        """
        return row_count >= MIN_AUTO_DISTILLATION_ROWS if self.distill == "auto" else bool(self.distill)


def distill_model[Chain: TrainedChain](model: Chain, survey: Any, settings: Settings) -> Chain:
    """Return `model` with a student for `survey`, or without one if the student fails its check.

    Parameters
    ----------
    model
        The teacher, which must pass the domain check on the survey.
    survey
        The survey catalogue, as a table or file.
    settings
        The user's options.
    """
    return distill_on_sample(model, lambda size: draw_distillation_sample(model, survey, settings, size), settings)


def apply_distill_option[Chain: TrainedChain](
    model: Chain, row_count: int, draw_sample: Callable[[int], Galaxies], settings: Settings
) -> Chain:
    """Return the model that a run applies, as `DistillOptions` specify. A student that still applies is kept.

    Parameters
    ----------
    model
        The model, adapted to the survey.
    row_count
        The number of rows in the survey.
    draw_sample, settings
        As for `distill_on_sample`.
    """
    options, student = settings.get_options(DistillOptions), model.student
    if (
        options.distill
        and student is not None
        and student.covers_grid(create_pdf_encoder(model, settings).grid_points)
        and student.options == settings.override_trained_options(StudentOptions, student.options)
    ):
        return model
    if not options.requests_student(row_count):
        return replace(model, student=None)
    return distill_on_sample(model, draw_sample, settings)


def distill_survey_if_large[Chain: TrainedChain](model: Chain, survey: Any, settings: Settings) -> Chain:
    """Call `apply_distill_option` for a survey that is a table or files.

    Parameters
    ----------
    model, survey, settings
        As for `distill_model`.
    """
    row_count = len(open_inputs(survey, settings.to_survey_settings(model.provenance.id_col)))
    return apply_distill_option(
        model, row_count, lambda size: draw_distillation_sample(model, survey, settings, size), settings
    )


def count_distillation_rows(settings: Settings) -> int:
    """Return the maximum number of survey galaxies that distillation samples.

    Parameters
    ----------
    settings
        The user's options.
    """
    return settings.get_options(StudentOptions).student_rows + MAX_CHECK_ROWS


def draw_distillation_sample(model: TrainedChain, survey: Any, settings: Settings, sample_size: int) -> Galaxies:
    """Check a survey against a model, and draw a sample of it with the sampling keys of `draw_survey_sample`.

    Parameters
    ----------
    model, survey, settings
        As for `distill_model`.
    sample_size
        The maximum number of galaxies.
    """
    reader, options = PredictionTask(model, survey, settings).reader, get_adaptation_options(model, settings)
    slices = make_evenly_spaced_slices(len(reader.inputs), max(MAX_SURVEY_READ_ROWS, sample_size))
    return replace(
        draw_bottom_k_sample(reader, slices, sample_size, options.create_rng(RandomStream.SURVEY_SAMPLE))[0], ids=None
    )


def distill_on_sample[Chain: TrainedChain](
    model: Chain, draw_sample: Callable[[int], Galaxies], settings: Settings
) -> Chain:
    """Return `model` with a student for a survey, or with a warning and without one.

    Parameters
    ----------
    model
        The teacher.
    draw_sample
        Returns a shuffled random sample of the survey, with at most the given number of galaxies.
    settings
        The user's options.
    """
    model, options, student = replace(model, student=None), settings.get_options(StudentOptions), None
    if len(sample := draw_sample(count_distillation_rows(settings))) < MIN_DISTILLATION_ROWS:
        reasons = [f"the survey has {len(sample):,} usable galaxies (minimum {MIN_DISTILLATION_ROWS:,})"]
    elif model.nnc is not None and model.nnc.regressor is not None:
        reasons = ["with the option regressor, the point estimate does not follow from the PDF"]
    else:
        preload_worker()
        log.info("Distilling the model on %s survey galaxies", f"{len(sample):,}")
        grid_points = settings.override_trained_options(GridOptions, model.refiner.grid).points
        student = fit_student(apply_zero_point_settings(model, settings), sample, grid_points, options)
        reasons = [f"the student's {failure}" for failure in find_failed_checks(student)]
    if reasons or student is None:
        log.warning("The model is not distilled, and keeps its own speed and results: %s.", "; ".join(reasons))
        return model
    log.info("The student passes its check: %s", format_metrics(student.check_scores))
    return replace(model, student=student)
