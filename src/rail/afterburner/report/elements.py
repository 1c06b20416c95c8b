"""The sentences, tables and figures that the report's template renders. Their strings are unescaped text, not HTML."""

import base64
import io
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

from matplotlib.axes import Axes
from matplotlib.figure import Figure


@dataclass(frozen=True)
class EmphasisedSentence:
    """The concatenation of `prefix`, `emphasis` and `suffix`, with `emphasis` in bold."""

    prefix: str
    emphasis: str
    suffix: str


@dataclass(frozen=True)
class Table:
    """The column headings and the rows of formatted cells of a table."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]


@dataclass(frozen=True)
class FigureSection:
    """A heading, a caption and a base64-encoded PNG image, which is None if there is nothing to plot."""

    title: str
    caption: str
    png_base64: str | None

    @classmethod
    def from_figure(cls, title: str, caption: str, figure: Figure) -> Self:
        """Create a section by rasterising `figure`.

        Parameters
        ----------
        title
            The heading, which is also the image's alternative text.
        caption
            The paragraph above the image.
        figure
            The figure to encode.
        """
        buffer = io.BytesIO()
        figure.savefig(buffer, format="png", dpi=110)
        return cls(title, caption, base64.b64encode(buffer.getvalue()).decode())


def format_number(value: float, format_spec: str = ".4f") -> str:
    """Format a table cell, with a dash for a missing value.

    Parameters
    ----------
    value
        The number, or NaN.
    format_spec
        The format specification of a finite `value`.
    """
    return format(value, "z" + format_spec) if math.isfinite(value) else "–"


def draw_panel_row(panels: Sequence[Callable[[Axes], None]]) -> Figure:
    """Draw a figure with one row of panels.

    Parameters
    ----------
    panels
        One function per panel, from left to right, that draws on the given Axes.
    """
    figure = Figure((12.5, 3.5), layout="constrained")
    for draw_panel, ax in zip(panels, figure.subplots(1, len(panels), squeeze=False)[0], strict=True):
        draw_panel(ax)
    return figure
