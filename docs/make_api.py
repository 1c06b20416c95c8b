"""Generate docs/api.md from the docstrings: python docs/make_api.py"""

import inspect
import re
import textwrap
from pathlib import Path

import rail.afterburner as ab
from rail.afterburner.workflow.models import Model

INTRODUCTION = """# API reference

<!-- Written by docs/make_api.py. -->

The public names of `rail.afterburner`. [Python](python.md) shows them in use, and [stages and options](reference.md)
lists every `**options`.
"""
MEMBERS_BY_CLASS = {
    ab.Afterburner: "predict adapt nz select_targets save export_rail_model",
    ab.Prediction: "from_qp to_pandas to_qp select bin optimize_selection bin_edges nz true_nz "
    "evaluate evaluate_bins true_redshifts explain",
    ab.Nz: "read forecast n_objects mean mean_error covariance width band "
    "to_pandas to_qp realizations_to_qp to_sacc write",
    ab.ClusteringNz: "to_pandas write",
    ab.SpectroscopicTargets: "to_pandas",
}


def format_docstring(documented):
    """Return the NumPy-style docstring of `documented` as Markdown, with each section as a list."""
    description, *sections = re.split(r"^(\w+)\n-{3,}\n", inspect.getdoc(documented), flags=re.MULTILINE)
    lines = [description.strip(), ""]
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        lines += [f"*{title}*", ""]
        for names, text in re.findall(r"^(\S.*)\n((?: +.*\n?)+)", body, flags=re.MULTILINE):
            lines.append(f"- `{names}`: {' '.join(textwrap.dedent(text).split())}")
        lines.append("")
    return "\n".join(lines)


def format_signature(function):
    """Return the parameter list of `function` without annotations or `self`, or nothing for a property."""
    if isinstance(function, property):
        return ""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


def render_function(name, function):
    """Return the Markdown section of a function, method or property."""
    return f"### `{name}{format_signature(function)}`\n\n{format_docstring(function)}"


def render_api():
    """Return the text of docs/api.md."""
    public_objects = {name: getattr(ab, name) for name in ab.__all__}
    sections = [INTRODUCTION, "## Functions\n"]
    sections += [render_function(name, value) for name, value in public_objects.items() if inspect.isfunction(value)]
    for name, public_class in public_objects.items():
        if not inspect.isclass(public_class):
            continue
        # `Nz` inherits its attributes from the class that documents them.
        documented = public_class.__base__ if public_class is ab.Nz else public_class
        sections.append(f"## {name}\n\n{format_docstring(documented)}")
        if issubclass(public_class, Model):
            sections.append("A model of one method has the same methods.\n")
        for member in MEMBERS_BY_CLASS.get(public_class, "").split():
            sections.append(render_function(f"{name}.{member}", getattr(public_class, member)))
    return "\n".join(sections)


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(render_api(), "utf-8")
