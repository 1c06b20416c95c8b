"""The report's section on the adaptation to a survey: zero points, depths and colours."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rail.afterburner.adaptation.messages import describe_adaptation
from rail.afterburner.adaptation.result import AdaptationDiagnostics
from rail.afterburner.adaptation.zero_points import SKY_LEAF_MARKER, ZeroPoints
from rail.afterburner.report.elements import FigureSection, Table
from rail.afterburner.report.plots import BLUE, GREY, ORANGE, escape_mathtext
from rail.afterburner.report.report_data import TrainingReportData

MAX_PANELS_PER_ROW = 6
MAX_PANELS = 18


@dataclass(frozen=True)
class AdaptationSection:
    """The report's section on how the survey differs from the training set.

    Attributes
    ----------
    descriptions
        Each measured difference and its correction.
    band_table
        Each band's zero-point offset and depths, or None if the adaptation has no diagnostics.
    figures
        The colour histograms and the zero-point maps, where they apply.
    """

    descriptions: Sequence[str]
    band_table: Table | None = None
    figures: Sequence[FigureSection] = ()


def build_adaptation_section(training: TrainingReportData) -> AdaptationSection:
    """Build the section on how the survey differs from the training set.

    Parameters
    ----------
    training
        The model's adaptation, bands and population.
    """
    adaptation, bands = training.preprocessor.adaptation, training.bands.options.bands
    is_simulated = bool(training.population_description and training.is_calibrated_on_augmented_rows)
    descriptions = describe_adaptation(adaptation, bands, is_simulated)
    if training.population_description:
        descriptions.append(f"Galaxy population: {training.population_description}.")
    if adaptation is None or adaptation.diagnostics is None:
        return AdaptationSection(descriptions)
    rows = []
    for band, offset, offset_error, *limiting_magnitudes in zip(
        bands,
        adaptation.survey_zero_points.offsets[0],
        adaptation.offset_errors,
        *adaptation.diagnostics.limiting_magnitudes,
        strict=True,
    ):
        depths = (f"{magnitude:.1f}" if np.isfinite(magnitude) else "–" for magnitude in limiting_magnitudes)
        rows.append([band, f"{offset:+.3f}", f"{offset_error:.3f}" if offset_error else "–", *depths])
    band_table = Table(["Band", "Offset (mag)", "Offset error", "5σ depth: training set", "5σ depth: survey"], rows)

    figures = []
    if len(bands) > 1:
        caption = "The training set has the survey's noise, and is weighted to it."
        figure = draw_colour_histograms(adaptation.diagnostics, bands)
        figures.append(FigureSection.from_figure("Colours before and after", caption, figure))
    for name, zero_points in (
        ("survey", adaptation.survey_zero_points),
        ("training set", adaptation.field_zero_points),
    ):
        if len(zero_points.sky_partition) > 1:
            caption = "The offsets that are subtracted in each patch, besides the mean. Patches also span empty sky."
            figure = draw_zero_point_maps(zero_points, bands)
            figures.append(FigureSection.from_figure(f"Zero points across the {name}", caption, figure))
    return AdaptationSection(descriptions, band_table, figures)


def _create_panel_grid(panel_count: int, row_height: float) -> tuple[Figure, list[Axes]]:
    """Create a figure with `panel_count` panels, at most `MAX_PANELS`, in rows of `row_height` inches."""
    panel_count = min(panel_count, MAX_PANELS)
    column_count = min(panel_count, MAX_PANELS_PER_ROW)
    row_count = -(-panel_count // column_count)
    figure = Figure((12.5, row_height * row_count), layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)]


def draw_colour_histograms(diagnostics: AdaptationDiagnostics, bands: Sequence[str]) -> Figure:
    """Draw each adjacent-band colour in the training set, and in the survey before and after its correction.

    Parameters
    ----------
    diagnostics
        The adaptation's diagnostics, which hold the histograms.
    bands
        The band names, at least two.
    """
    figure, panels = _create_panel_grid(len(bands) - 1, 2.8)
    for index, ax in enumerate(panels):
        counts, edges = diagnostics.colour_counts[:, index], diagnostics.colour_edges[index]
        training, uncorrected, corrected = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-30)
        ax.stairs(training, edges, fill=True, color=GREY, alpha=0.35, label="Training set")
        ax.stairs(uncorrected, edges, color=ORANGE, linestyle="--", label="Survey as read", zorder=3)
        ax.stairs(corrected, edges, color=BLUE, label="Survey, corrected")
        ax.set(xlabel=escape_mathtext(f"{bands[index]} − {bands[index + 1]}"), yticks=[])
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def draw_zero_point_maps(zero_points: ZeroPoints, bands: Sequence[str]) -> Figure:
    """Draw a sky map of each band's zero-point offsets relative to their mean.

    Parameters
    ----------
    zero_points
        The sky partition and its offsets, in magnitudes.
    bands
        The band names.
    """
    is_leaf = zero_points.sky_partition.split_axes == SKY_LEAF_MARKER
    local_offsets = zero_points.offsets[is_leaf] - zero_points.offsets[0]
    boxes = zero_points.sky_partition.compute_bounding_boxes()[is_leaf]
    corners = np.stack([boxes[:, [0, 1, 1, 0], 0], boxes[:, [0, 0, 1, 1], 1]], axis=-1)
    norm = CenteredNorm(0, max(np.abs(local_offsets).max(), 0.01))
    figure, panels = _create_panel_grid(len(bands), 2.8)
    for index, ax in enumerate(panels):
        polygons = PolyCollection(
            list(corners), array=local_offsets[:, index], cmap="RdBu_r", norm=norm, edgecolors=GREY, linewidths=0.3
        )
        ax.add_collection(polygons)
        (west, south), (east, north) = zero_points.sky_partition.bounds
        ax.set(xlim=(east, west), ylim=(south, north), xlabel="RA", ylabel="" if index % MAX_PANELS_PER_ROW else "Dec")
        ax.set_title(escape_mathtext(bands[index]), fontsize="medium")
        ax.xaxis.set_major_locator(MaxNLocator(3))
        ax.tick_params(labelleft=index % MAX_PANELS_PER_ROW == 0)
    figure.colorbar(polygons, ax=panels, label="Fainter by (mag)")
    return figure
