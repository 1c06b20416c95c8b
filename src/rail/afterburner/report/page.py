"""Render the report, a self-contained HTML file, from templates/report.html.

This module imports matplotlib and Jinja2, which are slow to load, so import it only to render a page.
"""

from dataclasses import replace
from functools import partial

import jinja2
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from rail.afterburner import __version__
from rail.afterburner.evaluation.curves import (
    ACCURACY_METRICS,
    COMPLETENESS_COLUMNS,
    CurveOptions,
    Curves,
    compute_accuracy_curves,
    compute_calibration_curves,
    compute_completeness_curves,
    get_optional_weights,
)
from rail.afterburner.evaluation.tomography import DEFAULT_AREA, TomographyOptions, compute_tomography_table
from rail.afterburner.report import plots
from rail.afterburner.report.accuracy_sample import AccuracySample, RedshiftSource
from rail.afterburner.report.adaptation import build_adaptation_section
from rail.afterburner.report.calibration_summary import describe_calibration
from rail.afterburner.report.cosmology import build_clustering_section, build_forecast_section
from rail.afterburner.report.elements import FigureSection, draw_panel_row
from rail.afterburner.report.nz import build_nz_section
from rail.afterburner.report.report_data import SurveyReportData
from rail.afterburner.report.summary import (
    ALL_GALAXIES_LABEL,
    build_summary_section,
    find_calibration_caveat,
    select_samples_by_cut,
)
from rail.afterburner.selection.cuts import get_sample_weights
from rail.afterburner.utils.arrays import Columns

REPORT_BOOTSTRAP_COUNT = 20  # Sufficient for a plotted error band.
ESTIMATE_CAPTIONS = {
    RedshiftSource.SURVEY: "",
    RedshiftSource.SURVEY_SUBSET: " Estimated from the true redshifts, or from PDFs where those are sparse.",
    RedshiftSource.HELD_OUT: " Estimated from weighted training galaxies, or from PDFs where they are sparse.",
}


def draw_redshift_figure(subsets: dict[str, Columns]) -> Figure:
    """Draw z_phot against z_true before and after each cut.

    Parameters
    ----------
    subsets
        The result of `select_samples_by_cut` for a table with at least one row.
    """
    galaxies = subsets[ALL_GALAXIES_LABEL]
    zmax = 1.05 * np.quantile(galaxies["redshift"], 0.999, weights=get_sample_weights(galaxies), method="inverted_cdf")
    return draw_panel_row(
        [
            partial(
                plots.plot_redshifts,
                redshift=subset["redshift"],
                zphot=subset["zphot"],
                title=label,
                zmax=float(zmax),
                weights=get_optional_weights(subset),
            )
            for label, subset in subsets.items()
        ]
    )


def _plot_accuracy_with_cut(ax: Axes, curves: Curves, quantity: str, selected_fraction: float) -> None:
    plots.plot_accuracy(ax, curves, quantity, with_legend=quantity == ACCURACY_METRICS[0])
    ax.axvline(selected_fraction, color=plots.GREY, linestyle=":", linewidth=1)


def _get_selected_fraction(sample: AccuracySample) -> float:
    return float(np.average(sample.survey["selected"], weights=get_sample_weights(sample.survey)))


def _build_accuracy_figures(sample: AccuracySample, subsets: dict[str, Columns]) -> list[FigureSection]:
    curves = compute_accuracy_curves(sample.galaxies, CurveOptions(n_bootstrap=REPORT_BOOTSTRAP_COUNT))
    selected_fraction = _get_selected_fraction(sample)
    panels = [
        partial(_plot_accuracy_with_cut, curves=curves, quantity=name, selected_fraction=selected_fraction)
        for name in ACCURACY_METRICS
    ]
    estimate_caption = ESTIMATE_CAPTIONS[sample.source]
    return [
        FigureSection.from_figure(
            "Before and after each cut",
            f"Galaxies beyond the dashed lines are outliers.{estimate_caption}",
            draw_redshift_figure(subsets),
        ),
        FigureSection.from_figure(
            "Where to cut",
            f"The accuracy of the highest-ranked galaxies, with bootstrap errors. The dotted line marks the "
            f"selected fraction.{estimate_caption}",
            draw_panel_row(panels),
        ),
    ]


def compute_survey_completeness(sample: AccuracySample) -> Curves:
    """Compute the selected fraction against each of the `COMPLETENESS_COLUMNS`, counted in the survey if possible.

    Parameters
    ----------
    sample
        The survey's galaxies, and the table that estimates their true redshifts.
    """
    survey_curves = compute_completeness_curves(sample.survey, ["zphot", "magnitude"])
    return Curves(survey_curves | compute_completeness_curves(sample.galaxies, ["redshift"]))


def _build_completeness_figure(sample: AccuracySample) -> FigureSection:
    curves = compute_survey_completeness(sample)
    caption = "The selection changes the distributions of redshift and magnitude."
    if sample.is_estimated:
        caption += " The left panel is an estimate, and the other two count the survey's own galaxies."
    panels = [partial(plots.plot_completeness, curves=curves, against=name) for name in COMPLETENESS_COLUMNS]
    return FigureSection.from_figure("What the cut keeps", caption, draw_panel_row(panels))


def _build_calibration_figure(report_data: SurveyReportData, sample: AccuracySample) -> FigureSection:
    title, galaxies = "Can the numbers be trusted?", sample.calibration_galaxies
    caption = describe_calibration(
        galaxies, sample.source is not RedshiftSource.HELD_OUT, find_calibration_caveat(report_data, sample)
    )
    if not len(galaxies["zphot"]):
        return FigureSection(title, caption, None)
    curves = compute_calibration_curves(galaxies)
    caption += (
        f" A redshift is right if |e| < {report_data.training.boundary:g}. Calibrated confidences and PDFs follow the "
        "dashed lines. On the left, a point's area shows its number of galaxies."
    )
    panels = [partial(plot, curves=curves) for plot in (plots.plot_reliability, plots.plot_pit)]
    return FigureSection.from_figure(title, caption, draw_panel_row(panels))


def _build_tomography_figure(sample: AccuracySample, options: TomographyOptions) -> FigureSection:
    options = replace(options, signal_to_noise=bool(options.signal_to_noise))
    table = compute_tomography_table(lambda: [sample.galaxies], options, sample.galaxy_count)
    panels = [partial(plots.plot_contamination, table=table, limit=options.max_contamination)]
    caption = (
        f"Bins of equal width. At most {options.max_contamination:.0%} of the galaxies may be in a wrong one (dashed "
        f"line).{ESTIMATE_CAPTIONS[sample.source]}"
    )
    for row in np.flatnonzero(table["best"])[:1]:
        panels.append(partial(plots.plot_signal_to_noise, table=table))
        count_description = "galaxies" if get_optional_weights(sample.survey) is None else "effective galaxies"
        caption += (
            f" For the survey's {sample.galaxy_count:,.0f} {count_description} on {options.area:,g} square degrees, "
            f"clustering is measured best with {table['n_bins'][row]} bins and a confidence from "
            f"{table['min_confidence'][row]:g} up."
        )
        if options.area == DEFAULT_AREA:
            caption += " That area is the default. Give the survey's own, as in --set area=100."
        caption += " The labels on the right are numbers of bins."
    return FigureSection.from_figure("How many bins", caption, draw_panel_row(panels))


def _build_survey_figures(
    report_data: SurveyReportData, sample: AccuracySample, subsets: dict[str, Columns], options: TomographyOptions
) -> list[FigureSection]:
    if not len(sample.galaxies["zphot"]):
        return []
    return [
        *_build_accuracy_figures(sample, subsets),
        _build_completeness_figure(sample),
        _build_calibration_figure(report_data, sample),
        _build_tomography_figure(sample, options),
    ]


def _build_model_figures(report_data: SurveyReportData) -> list[FigureSection]:
    training, sections = report_data.training, []
    pdf_panels = [
        partial(
            plots.plot_pdf,
            grid=report_data.grid,
            density=density,
            zphot=float(row["zphot"]),
            redshift=float(row["redshift"]),
            title=f"Confidence {row['confidence']:.3f}",
        )
        for density, row in report_data.example_pdfs
    ]
    if pdf_panels:
        caption = "From the highest confidence to the lowest."
        sections.append(FigureSection.from_figure("Sample PDFs", caption, draw_panel_row(pdf_panels)))

    bands, (blue_index, red_index) = training.bands.options.bands, training.bands.colour_band_indices
    axis_labels = bands[training.bands.reference_index], f"{bands[blue_index]} − {bands[red_index]}"
    coverage_panels = [
        partial(plots.plot_coverage, training=training.held_out, survey=report_data.sample, labels=axis_labels)
    ]
    if training.feature_importances:
        coverage_panels.append(partial(plots.plot_importances, importances=training.feature_importances))
    caption = "Redshifts are least reliable where the survey lies outside the training set's contours."
    sections.append(FigureSection.from_figure("Coverage and features", caption, draw_panel_row(coverage_panels)))

    loss_panels = [
        partial(plots.plot_training, networks=networks, title=name) for name, networks in training.networks.items()
    ]
    caption = "One pair of curves for each network."
    sections.append(FigureSection.from_figure("Training", caption, draw_panel_row(loss_panels)))
    return sections


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rail.afterburner.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.get_template("report.html")


def render_report(findings: SurveyReportData, options: TomographyOptions) -> str:
    """Render the report as an HTML document with embedded images.

    Parameters
    ----------
    findings
        The survey's galaxy counts, n(z) and sample, and the model's training data.
    options
        The options of the search for the best number of tomographic bins.
    """
    training, sample = findings.training, AccuracySample.from_report_data(findings)
    subsets = select_samples_by_cut(sample.galaxies)
    return _load_template().render(
        label=findings.label,
        summary=build_summary_section(findings, sample, subsets),
        adaptation=build_adaptation_section(training),
        nz=build_nz_section(findings.nz, None if sample.source is RedshiftSource.HELD_OUT else sample.labelled),
        clustering=None if findings.clustering is None else build_clustering_section(findings.clustering),
        forecast=findings.forecast
        and build_forecast_section(
            findings.forecast, findings.forecast_table, _get_selected_fraction(sample), len(findings.nz)
        ),
        figures=[*_build_survey_figures(findings, sample, subsets, options), *_build_model_figures(findings)],
        method_summaries=training.method_summaries,
        version=__version__,
    )
