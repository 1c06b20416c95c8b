"""Generate docs/reference.md from the code: python docs/make_reference.py"""

from dataclasses import MISSING, fields
from pathlib import Path

from rail.core.common_params import SHARED_PARAMS

from rail import afterburner_stages

INTRODUCTION = """# Stages and options

<!-- Written by docs/make_reference.py. -->

A stage takes the options of each group that is listed for it, and accepts RAIL's other shared options without using
them. *RAIL's* marks a default that follows RAIL's catalog tags. Applying stages take the photometry, the grid and
zconf from their model unless told otherwise. In `rail.interactive`, a stage is the function of its module that is
named below, and its `input` is the keyword `input_data`, or `training_data` for an informer.
"""


def format_value(value):
    """Format an option's value as Markdown."""
    return "unset" if value is None else f"`{list(value) if isinstance(value, tuple) else value}`"


def render_stage_section(stage):
    """Return the Markdown section of the stage class `stage`."""
    tags = [", ".join(f"`{tag}`" for tag in tag_list) for tag_list in (stage.input_tags(), stage.output_tags())]
    groups = ", ".join(
        f"[{group.__name__}](#{group.__name__.lower()})" for group in dict.fromkeys(stage.get_all_option_groups())
    )
    summary = stage.__doc__.split("\n")[0]
    entry_points = f"`.{stage.entrypoint_function}()`, `{stage.interactive_function}`"
    return (
        f"### {stage.name}\n\n{summary}\n\n"
        f"- `{stage.__module__}`: {entry_points}\n- {tags[0]} → {tags[1]}\n- {groups}\n"
    )


def render_option_row(option_field):
    """Return the Markdown table row of the dataclass field `option_field`."""
    metadata = option_field.metadata
    allowed = ", ".join(metadata["choices"]) or (
        " to ".join(f"{bound:,.10g}" for bound in metadata["within"]) if metadata["within"] else ""
    )
    default = "*RAIL's*" if option_field.name in SHARED_PARAMS else format_value(option_field.default)
    paper_default = "" if metadata["paper"] is MISSING else format_value(metadata["paper"])
    cells = [f"`{option_field.name}`", default, paper_default, allowed, metadata["doc"]]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def render_group_section(group):
    """Return the Markdown section of the options class `group`."""
    header = "| Option | Default | `preset: paper` | Allowed | Meaning |\n|---|---|---|---|---|"
    return "\n".join(
        [
            f"### {group.__name__}\n",
            group.__doc__.split("\n")[0],
            "",
            header,
            *map(render_option_row, fields(group)),
            "",
        ]
    )


def render_reference():
    """Return the text of docs/reference.md."""
    stages = [getattr(afterburner_stages, name) for name in afterburner_stages.__all__]
    groups = sorted(
        {group for stage in stages for group in stage.get_all_option_groups()}, key=lambda group: group.__name__
    )
    return "\n".join(
        [
            INTRODUCTION,
            "## Stages\n",
            *map(render_stage_section, stages),
            "## Options\n",
            *map(render_group_section, groups),
        ]
    )


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render_reference(), "utf-8")
