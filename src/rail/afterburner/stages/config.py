"""Conversion between the option dataclasses and ceci's configuration."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import MISSING, Field, dataclass, fields
from typing import Any, get_origin

import yaml
from ceci.config import StageParameter
from ceci.pipeline.templates import read_and_apply_template
from ceci.stage import PipelineStage
from rail.core.common_params import SHARED_PARAMS

from rail.afterburner.errors import find_closest_names
from rail.afterburner.stages.rubin_task import RUBIN_TASK_OPTIONS
from rail.afterburner.utils.options import Options, option, validate_option_names

# Keys that ceci, rail.interactive and Rubin's pipeline add to a stage's options.
FRAMEWORK_OPTIONS = frozenset(
    {"name", "config", "stage_name", "aliases", "mpi", "pdb", "cprofile", "memmon", "trace", "force_exact", "nprocess"}
    | {"input_path", *RUBIN_TASK_OPTIONS}
)
POSITION_OPTION_NAMES = frozenset({"ra_col", "dec_col"})  # Accepted by every stage, like SHARED_PARAMS.


@dataclass(frozen=True, kw_only=True)
class OutputOptions(Options):
    """The destination of a stage's output."""

    output_mode: str = option(
        "default", "`return` keeps the output in memory and writes no file.", choices=("default", "return")
    )


class _SharedParameter(StageParameter):
    """A proxy for one of RAIL's shared options.

    A copy would not reflect later catalog tags, and ceci cannot parse `SHARED_PARAMS` as a command-line flag.
    """

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, attribute: str) -> Any:
        return getattr(SHARED_PARAMS.get(vars(self).get("name")), attribute)


def build_ceci_parameters(groups: Iterable[type[Options]]) -> dict[str, Any]:
    """Return the ceci parameter of each option, by name. RAIL's shared options follow its catalog tags.

    Parameters
    ----------
    groups
        The option dataclasses. An option whose default differs between groups gets the default None.
    """
    parameters: dict[str, Any] = {}
    for group in groups:
        for field in fields(group):
            name = field.name
            parameter = _SharedParameter(name) if name in SHARED_PARAMS else _build_stage_parameter(field, group)
            if name not in SHARED_PARAMS and parameters.get(name, parameter).default != parameter.default:
                parameter = StageParameter(
                    parameter.dtype, None, required=False, msg="Applies to each method that has this option."
                )
            parameters[name] = parameter
    return parameters


def _build_stage_parameter(field: Field[Any], group: type[Options]) -> StageParameter:
    field_type = group.get_field_types()[field.name]
    default: Any = field.default
    paper_default, help_text = field.metadata["paper"], field.metadata["doc"]
    if paper_default is not MISSING:
        # A saved pipeline stores every default explicitly, and a stored value would override the preset.
        default, help_text = None, f"{help_text} Unset: {default}, or {paper_default} with preset paper."
    if field_type is Any:
        return StageParameter(None, default, required=False, msg=help_text)
    if get_origin(field_type) is tuple:
        return StageParameter(list, None if default is None else list(default), required=False, msg=help_text)
    return StageParameter(get_origin(field_type) or field_type, default, required=False, msg=help_text)


def read_config_blocks(args: Mapping[str, Any]) -> dict[str, Any]:
    """Return the blocks of the pipeline configuration, keyed by `global` and by stage name.

    Parameters
    ----------
    args
        The stage's constructor arguments. `args["config"]` is a dictionary, the path of a YAML file, or None.
    """
    config = args["config"]
    if config is not None and not isinstance(config, dict):
        config = yaml.safe_load(read_and_apply_template(config))
    return dict(config or {})


def collect_user_options(args: Mapping[str, Any], section: str) -> tuple[dict[str, Any], set[str]]:
    """Collect the options that the user set, before ceci casts their values.

    Parameters
    ----------
    args
        The stage's constructor arguments. They override the stage's block, which overrides the `global` block.
    section
        The name of the stage's block in the configuration.

    Returns
    -------
    options
        The values that are not None, by option name.
    global_names
        The option names in the `global` block.
    """
    blocks = read_config_blocks(args)
    global_options, stage_options = (blocks.get(block) or {} for block in ("global", section))
    layers = (global_options, stage_options, args)
    return {name: value for layer in layers for name, value in layer.items() if value is not None}, set(global_options)


def validate_stage_option_names(
    names: Iterable[str], global_names: set[str], stage_option_names: Collection[str], allowed_names: set[str]
) -> None:
    """Raise `InputError` for an option name that neither the stage nor the framework reads.

    Parameters
    ----------
    names
        The option names that the user set.
    global_names
        The names in the `global` block, which may be intended for another stage. One is rejected only if no
        registered stage declares it and it closely matches one of `stage_option_names`.
    stage_option_names
        The options that the stage declares.
    allowed_names
        Other accepted names, such as input and output tags.
    """
    for name in (
        set(names)
        - set(stage_option_names)
        - allowed_names
        - FRAMEWORK_OPTIONS
        - POSITION_OPTION_NAMES
        - set(SHARED_PARAMS.keys())
    ):
        if name in global_names:
            is_other_stage_option = any(
                name in stage.config_options for stage, _ in PipelineStage.pipeline_stages.values()
            )
            if is_other_stage_option or not find_closest_names(name, stage_option_names, cutoff=0.85):
                continue
        validate_option_names([name], stage_option_names)
