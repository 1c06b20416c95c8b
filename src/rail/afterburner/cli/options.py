"""Route the command's options to the stages of its pipeline and to the steps that it runs outside the pipeline."""

from collections.abc import Mapping, Sequence
from typing import Any

from rail import afterburner_stages as stages
from rail.afterburner.errors import InputError
from rail.afterburner.io.settings import RunOptions, Settings, SurveyColumnOptions
from rail.afterburner.pdfs.gridded import GridOptions, ZConfOptions
from rail.afterburner.pdfs.rail_columns import SummaryOptions
from rail.afterburner.selection.accuracy import AccuracyOptions
from rail.afterburner.selection.bins import BinOptions, check_no_bin_options
from rail.afterburner.stages.pipeline_steps import PipelineStep, is_training_step
from rail.afterburner.utils.options import validate_option_names
from rail.afterburner.workflow.cross_match import MatchOptions
from rail.afterburner.workflow.distillation import DistillOptions
from rail.afterburner.workflow.flat_table import OutputFormatOptions
from rail.afterburner.workflow.model_settings import SURVEY_INPUT_OPTION_GROUPS

FINAL_PDF_STAGES = ("refiner_apply", "sharpener_apply", "survey_apply")
# These options control the survey's outputs and selection, so they must not reach earlier stages.
STAGES_BY_OUTPUT_OPTION = {
    **dict.fromkeys(BinOptions.get_field_types(), ("bin", "write_report", "survey_apply")),
    **dict.fromkeys((*SummaryOptions.get_field_types(), "storage"), FINAL_PDF_STAGES),
    **dict.fromkeys(AccuracyOptions.get_field_types(), ("nnc_apply", "survey_apply")),
}
# With pretrained models, these reach only the final stages too: each model's input PDFs must match its training PDFs.
PRETRAINED_STAGES_BY_OPTION = dict.fromkeys(
    (*GridOptions.get_field_types(), *ZConfOptions.get_field_types()), FINAL_PDF_STAGES
)
MODEL_ADAPTATION_OPTIONS = ("zero_point_map", "match_depth", "match_colours")
RESERVED_OPTIONS = ("output_mode", "survey_dir", "prune", "reference", "randoms")
CHAIN_APPLY_STAGES = ("tpz_apply", "refiner_apply", "nnc_apply")
"""The stages that the chain model runs in a single pass."""
# The chain model passes these stages' PDFs to the next method internally, so they accept only `RunOptions`.
INTERMEDIATE_STAGES = ("tpz_train", "refiner_train", "tpz_apply")


class JobOptions:
    """A job's options, routed to its stages. An unknown, invalid or unused option raises `InputError`.

    Parameters
    ----------
    user_options
        Option values, keyed by `name` or `stage.name`.
    steps
        The stages of the job's pipeline.
    has_redshift_list
        Whether the job builds its training set by cross-matching a list of redshifts.

    Attributes
    ----------
    pipeline_config
        The ceci configuration, by block: "global" or a stage name.
    adaptation_options
        The options for adapting pretrained models to the survey, before any stage runs.
    match_options
        The options for the cross-match that builds the training set.
    distill_options
        The options that decide whether and how the model is distilled.
    output_options
        The output format options of a single-file job. The pipeline itself always writes every output.
    """

    def __init__(
        self, user_options: Mapping[str, Any], steps: Sequence[PipelineStep], has_redshift_list: bool = False
    ) -> None:
        stage_classes = {step.name: getattr(stages, step.classname) for step in steps}
        self._option_names_by_stage = {name: set(stage.config_options) for name, stage in stage_classes.items()}
        self._has_training_steps = any(map(is_training_step, steps))
        self._reads_spectra = self._has_training_steps or any("spec" in step.aliases for step in steps)
        survey_stages = tuple(step.name for step in steps if "apply" in step.aliases.values())
        self._stages_by_option = STAGES_BY_OUTPUT_OPTION | dict.fromkeys(
            SurveyColumnOptions.get_field_types(), survey_stages
        )
        self._stages_by_option |= {} if self._has_training_steps else PRETRAINED_STAGES_BY_OPTION

        self.pipeline_config: dict[str, dict[str, Any]] = {"global": {}}
        self.adaptation_options: dict[str, Any] = {}
        self.match_options: dict[str, Any] = {}
        self.output_options: dict[str, Any] = {}
        self.distill_options = {
            name: value for name, value in user_options.items() if name in DistillOptions.get_field_types()
        }
        DistillOptions(**self.distill_options)
        for key, value in user_options.items():
            section, _, name = key.rpartition(".")
            if key in self.distill_options and key != "seed":
                continue
            if not self._has_training_steps and section in ("", "adapt") and name in MODEL_ADAPTATION_OPTIONS:
                self.adaptation_options[name] = value
                continue
            if not section and name in MatchOptions.get_field_types() and has_redshift_list:
                self.match_options[name] = value
                continue
            if not section and name in OutputFormatOptions.get_field_types() and "survey_apply" not in stage_classes:
                self.output_options[name] = value
                continue
            for block in self._resolve_config_blocks(section, name):
                self.pipeline_config.setdefault(block, {})[name] = value
        if "survey_apply" in stage_classes:
            self.pipeline_config.setdefault("survey_apply", {})["survey_dir"] = "."
        if user_options.get("bin_col"):
            check_no_bin_options(BinOptions.from_mapping(user_options))
        for name, stage in stage_classes.items():
            stage.check_options(self.get_stage_settings(name))

    def get_stage_settings(self, *stage_names: str) -> Settings:
        """Return the merged settings of stages: the global options that they accept, then their blocks.

        Parameters
        ----------
        *stage_names
            The stages. If several set an option, the last takes precedence.
        """
        stage_options = {
            name: value
            for name, value in self.pipeline_config["global"].items()
            if any(name in self._option_names_by_stage[stage_name] for stage_name in stage_names)
        }
        for stage in stage_names:
            stage_options |= self.pipeline_config.get(stage, {})
        return Settings({name: value for name, value in stage_options.items() if value is not None})

    def exclude_bands(self, bands: Sequence[str]) -> None:
        """Set the option `excluded_bands` of every stage.

        Parameters
        ----------
        bands
            The names of the band columns. If there are none, the options are unchanged.
        """
        if bands:
            self.pipeline_config["global"]["excluded_bands"] = list(bands)

    def replace_selection(self, options: Mapping[str, Any]) -> None:
        """Set the threshold and the bin edges of the stages that select and bin, in place of any `n_bins`.

        Parameters
        ----------
        options
            The result of `find_best_options`.
        """
        for block in self.pipeline_config.values():
            block.pop("n_bins", None)
        for name, value in options.items():
            for block_name in self._resolve_config_blocks("", name):
                self.pipeline_config.setdefault(block_name, {})[name] = value

    def add_stage_config(self, step: PipelineStep, settings: Settings) -> None:
        """Configure a stage that was not among the job's steps.

        Parameters
        ----------
        step
            The stage.
        settings
            Options, of which it receives those that it accepts.
        """
        names = getattr(stages, step.classname).config_options
        self.pipeline_config[step.name] = {
            name: value for name, value in settings.user_options.items() if name in names
        }

    def _resolve_config_blocks(self, section: str, name: str) -> Sequence[str]:
        """Return the configuration blocks that receive option `name`. An empty `section` means any stage."""
        if section and section not in self._option_names_by_stage:
            raise InputError(f"This job has no stage {section!r}. It has {', '.join(self._option_names_by_stage)}.")
        candidate_stages = [section] if section else self._stages_by_option.get(name, self._option_names_by_stage)
        accepting_stages = [stage for stage in candidate_stages if name in self._option_names_by_stage.get(stage, ())]
        if not accepting_stages or name in RESERVED_OPTIONS or (name == "secure_if" and not self._reads_spectra):
            raise _build_unused_option_error(name, section, self._has_training_steps)
        if section in CHAIN_APPLY_STAGES and any(
            name in group.get_field_types() for group in SURVEY_INPUT_OPTION_GROUPS
        ):
            # Every stage must read the survey with the same options.
            return (*CHAIN_APPLY_STAGES, "summarize", "write_table", "write_report")
        if section in INTERMEDIATE_STAGES and name not in RunOptions.get_field_types():
            raise InputError(f"The model runs the stage {section} internally. Set {name} without a stage prefix.")
        return accepting_stages if section or name in self._stages_by_option else ["global"]


def _build_unused_option_error(name: str, section: str, has_training_steps: bool) -> InputError:
    if name in MatchOptions.get_field_types():
        return InputError(f"Option {name} has no effect without --redshifts. Leave it out.")
    validate_option_names(
        [name], {option for stage in stages.__all__ for option in getattr(stages, stage).config_options}
    )
    if name in RESERVED_OPTIONS:
        return InputError(f"Option {name} is reserved: the command sets it. See --out, --prune and --reference.")
    scope = (
        f"the stage {section}"
        if section
        else "this job"
        if has_training_steps
        else "a job with --models, which trains nothing"
    )
    return InputError(f"Option {name} has no effect on {scope}. Leave it out.")
