"""The base class of the stages that apply a model."""

from collections.abc import Callable
from typing import Any, ClassVar

from rail.core.data import DataHandle

from rail.afterburner.errors import InputError
from rail.afterburner.io.adapted_catalogue import is_adapted
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs
from rail.afterburner.io.outputs import open_output
from rail.afterburner.io.settings import RunOptions, Settings, SurveyColumnOptions
from rail.afterburner.stages.output_writers import write_rows
from rail.afterburner.stages.rubin_task import RUBIN_TASK_OPTIONS, translate_task_config
from rail.afterburner.stages.stage import Stage
from rail.afterburner.utils.options import Options
from rail.afterburner.utils.progress import enable_stage_logging
from rail.afterburner.workflow.loading import resolve_model
from rail.afterburner.workflow.model_settings import MODEL_DEFAULT_OPTION_GROUPS, get_prediction_option_groups
from rail.afterburner.workflow.models import CHAIN_MODEL_CLASSES, Afterburner, Model, NNCModel
from rail.afterburner.workflow.task import PredictionTask


class Applier(Stage):
    """A stage that applies a model and exposes that model's options.

    Attributes
    ----------
    model_class
        The expected type of the input `model`.
    """

    model_class: ClassVar[type[Model]]
    model: Any

    def __init_subclass__(cls, **kwargs: Any) -> None:
        groups: tuple[type[Options], ...] = get_prediction_option_groups(cls.model_class)
        cls.option_groups = (*cls.option_groups, *groups)
        cls.overriding_groups = tuple(group for group in groups if group in MODEL_DEFAULT_OPTION_GROUPS)
        super().__init_subclass__(**kwargs)

    def prepare_task(self) -> PredictionTask:
        self.model = resolve_model(self.get_input_source("model"), self.model_class, self.name)
        return self._create_prediction_task(self.get_input_source("input"))

    def run_task(self, task: PredictionTask) -> None:
        write_rows(self, task)

    def _process_chunk(self, start: int, end: int, data: Any, first: bool) -> None:
        """Process one in-memory table (a RAIL hook). Rubin's pipeline calls this repeatedly, so the model is cached."""
        if self.model is None:
            self.model = resolve_model(self.get_input_source("model"), self.model_class, self.name)
        with enable_stage_logging(self.instance_name, False, self.settings.get_options(RunOptions).logging_level):
            task = self._create_prediction_task(data)
            with open_output(None, len(task), task.grid) as output:
                task.run(output)
        self.register_output("output", output.get_contents())
        self._output_handle = self.get_handle("output")

    def _create_prediction_task(self, catalogue: Any) -> PredictionTask:
        settings = self.settings
        if RUBIN_TASK_OPTIONS & self._user_options.keys() - self.global_option_names:
            settings = translate_task_config(settings, self._user_options, self.model.bands.options)
        global_survey_options = (
            self.global_option_names & settings.user_options.keys() & SurveyColumnOptions.get_field_types().keys()
        )
        if global_survey_options and _is_training_set(catalogue, self.model, settings.to_training_settings()):
            # The `global` block configures the stages on both catalogues, but its survey options do not apply here.
            settings = settings.to_training_settings()
        extra_inputs = {tag: self.get_input_source(tag) for tag in ("pz", "spec") if tag in self.input_tags()}
        return PredictionTask(self.model, catalogue, settings, **extra_inputs)


def estimate_from_photometry(self: Applier, input_data: Any, **kwargs: Any) -> DataHandle:
    """Estimate redshift PDFs.

    Parameters
    ----------
    input_data : TableLike
        A catalogue with the model's bands, or its path.

    Returns
    -------
    QPHandle
        One PDF for each row, with its summaries and flags as ancillary data.
    """
    return self.run_entry_point({"input": input_data}, kwargs)


def load_chain(stage: Stage, combine: Callable[..., Afterburner] = Afterburner.from_models) -> Afterburner:
    """Load the TPZ, Refiner and NNC models as one chain.

    Parameters
    ----------
    stage
        A stage with the inputs `tpz_model`, `refiner_model` and `nnc_model`. All three may be one `Afterburner`
        model or its path, which then keeps any student.
    combine
        Builds the chain from three separate models.
    """
    sources = [stage.get_input_source(f"{name}_model") for name in CHAIN_MODEL_CLASSES]
    if all(source is sources[0] or (isinstance(source, str) and source == sources[0]) for source in sources):
        chain: Afterburner = resolve_model(sources[0], Afterburner, stage.name)
        resolve_model(chain, NNCModel, stage.name)
        return chain
    return combine(
        *(
            resolve_model(source, model_class, stage.name)
            for source, model_class in zip(sources, CHAIN_MODEL_CLASSES.values(), strict=True)
        )
    )


def _is_training_set(catalogue: Any, model: Model, settings: Settings) -> bool:
    """Test whether `catalogue` is an adapted training catalogue or has the same rows as the training set of `model`."""
    settings = settings.to_survey_settings(model.provenance.id_col)
    try:
        inputs = open_inputs(catalogue, settings)
        if is_adapted(inputs.catalogue):
            return True
        if len(inputs) != model.provenance.row_count:
            return False
        reader = GalaxyReader(inputs, model.bands.options, settings)
    except InputError:  # The catalogue does not have the training set's schema.
        return False
    training_row_index, galaxies = (
        model.preprocessor.training_row_index,
        reader.decode_galaxies(inputs.read_all_rows(reader.required_columns)),
    )
    return bool(
        (training_row_index.find_indices(model.bands.clean_photometry(galaxies).fingerprints) >= 0).sum()
        >= len(training_row_index)
    )
