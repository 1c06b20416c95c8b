"""The collection of the report's data from a run's outputs."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from rail.afterburner.adaptation.survey_comparison import MAX_SURVEY_COMPARISON_ROWS
from rail.afterburner.clustering.estimate import ClusteringEstimate
from rail.afterburner.cosmology.forecast import forecast_nz
from rail.afterburner.cosmology.options import SearchOptions
from rail.afterburner.cosmology.search import SelectionSearch
from rail.afterburner.errors import InputError
from rail.afterburner.evaluation.post_stratification import draw_pdf_redshifts
from rail.afterburner.evaluation.tomography import TomographyOptions
from rail.afterburner.io.galaxy_reader import GalaxyReader
from rail.afterburner.io.sampling import build_candidate_table, to_galaxies
from rail.afterburner.io.settings import Settings
from rail.afterburner.nz.estimator import DoublyRobustNzEstimator, NullNzEstimator
from rail.afterburner.nz.held_out import summarize_pdfs
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.report.report_data import SurveyReportData, TrainingReportData, count_selected_and_flagged
from rail.afterburner.selection.bins import BinAssignmentRule
from rail.afterburner.selection.cuts import get_sample_weights
from rail.afterburner.utils.arrays import Array, Columns, concatenate_rows, make_row_slices, take_rows
from rail.afterburner.utils.options import Options, option
from rail.afterburner.workflow.nz_result import Nz
from rail.afterburner.workflow.scored_sample import ScoredSample, open_bins

MAX_PLOTTED_GALAXIES = 100_000  # Measures an outlier rate of 1% with a standard error of 0.03%.
EXAMPLE_CONFIDENCE_QUANTILES = (0.95, 0.6, 0.25, 0.03)


@dataclass(frozen=True, kw_only=True)
class ReportOptions(Options):
    """The optional sections of the report."""

    forecast: bool = option(True, "Forecast the cosmological constraints in the report, which takes a few seconds.")


REPORT_OPTION_GROUPS: tuple[type[Options], ...] = (ReportOptions, TomographyOptions, SearchOptions)


def render_survey_report(
    report_data: SurveyReportData,
    sources: Sequence[ScoredSample],
    estimator: DoublyRobustNzEstimator | NullNzEstimator,
    settings: Settings,
) -> str:
    """Read a sample of about `MAX_PLOTTED_GALAXIES` galaxies at most, and render the report as an HTML page.

    Parameters
    ----------
    report_data
        The report's data, without the sample and the example PDFs.
    sources
        The scored catalogues. Each contributes to the sample in proportion to its row count.
    estimator
        The estimator of the survey's n(z), with which other cuts and bins are forecast.
    settings
        The source of the `REPORT_OPTION_GROUPS`.
    """
    from rail.afterburner.report.page import render_report  # matplotlib is slow to import.

    training, samples, row_count = report_data.training, [], 0
    sample_fraction = MAX_PLOTTED_GALAXIES / max(sum(map(len, sources)), 1)
    search_chunks: list[tuple[Columns, Pdfs, Columns]] = []
    search_stride = math.ceil(min(MAX_PLOTTED_GALAXIES, sum(map(len, sources)) or 1) / MAX_SURVEY_COMPARISON_ROWS)
    for source in sources:
        reader = GalaxyReader.create_with_optional_positions(source.inputs, training.bands.options, source.settings)
        truth_column = source.inputs.find_truth_column()
        column_names = [
            *reader.required_columns,
            *source.survey_columns.required_columns,
            *filter(None, [truth_column]),
        ]
        if truth_column:
            report_data = replace(report_data, has_redshift_column=True)
        max_row_count = math.ceil(sample_fraction * len(source))
        for chunk, pdfs, table in source.map_chunks(column_names, lambda *parts: parts, max_row_count):
            table = source.survey_columns.update_table(table, chunk.columns)
            table["drawn_redshift"], row_count = draw_pdf_redshifts(pdfs, row_count), row_count + len(pdfs)
            table |= report_data.rule.assign_rows(table, pdfs)
            galaxies = reader.decode_galaxies(chunk)
            search_chunks.append(_thin_chunk(galaxies, pdfs, table, search_stride))
            galaxies = training.preprocessor.zero_point_corrector.correct_zero_points(galaxies)
            table |= training.bands.compute_colour_magnitude(training.bands.clean_photometry(galaxies))
            redshift = chunk.columns[truth_column] if truth_column else np.full(len(pdfs), np.nan)
            samples.append(source.add_truth_diagnostics(table, pdfs, redshift))
            if not report_data.example_pdfs:
                report_data = replace(report_data, grid=pdfs.grid, example_pdfs=_select_examples(pdfs, samples[-1]))
    report_data = replace(report_data, sample=concatenate_rows(samples))
    if settings.get_options(ReportOptions).forecast and np.isfinite(report_data.nz.mean).any():
        report_data = _add_forecasts(report_data, estimator, search_chunks, settings.get_options(SearchOptions))
    return render_report(report_data, settings.get_options(TomographyOptions))


def _thin_chunk(galaxies: Galaxies, pdfs: Pdfs, table: Columns, stride: int) -> tuple[Columns, Pdfs, Columns]:
    """Return every `stride`-th usable galaxy of a chunk, as a candidate table, with its PDF and its scores."""
    rows = np.flatnonzero(galaxies.is_usable_detection)[::stride]
    return build_candidate_table(galaxies[rows], np.zeros(1, int)), pdfs[rows], take_rows(table, rows)


def _add_forecasts(
    report_data: SurveyReportData,
    estimator: DoublyRobustNzEstimator | NullNzEstimator,
    chunks: Sequence[tuple[Columns, Pdfs, Columns]],
    options: SearchOptions,
) -> SurveyReportData:
    """Return the report's data with the forecast from its n(z), and those for other cuts and numbers of bins."""
    report_data = replace(report_data, forecast=forecast_nz(report_data.nz, options))
    candidates, pdf_chunks, tables = zip(*chunks, strict=True)
    galaxies, table = to_galaxies(concatenate_rows(candidates)), concatenate_rows(tables)
    if not isinstance(estimator, DoublyRobustNzEstimator) or not get_sample_weights(table)[table["selected"]].any():
        return report_data
    pdfs = Pdfs.from_chunks(pdf_chunks, len(galaxies))
    row_count = report_data.galaxy_counts["galaxies"]
    search = SelectionSearch(estimator, galaxies, pdfs, summarize_pdfs(pdfs, table), row_count, options)
    bin_counts = search.get_bin_counts()
    return replace(report_data, forecast_table=search.compute_table(bin_counts[1:] or bin_counts))


def _select_examples(pdfs: Pdfs, table: Columns) -> list[tuple[Array, Columns]]:
    """Return the density and the table row of the galaxies at the `EXAMPLE_CONFIDENCE_QUANTILES`."""
    if not len(pdfs):
        return []
    order = np.argsort(table["confidence"], kind="stable")
    indices = dict.fromkeys(order[int(quantile * len(order))] for quantile in EXAMPLE_CONFIDENCE_QUANTILES)
    return [(pdfs.density[row].copy(), take_rows(table, row)) for row in indices]


class CatalogueReport:
    """The report on a single catalogue.

    Parameters
    ----------
    training
        The report's data on the trained chain.
    catalogue, pz, scores, bins
        The catalogue and its PDFs, NNC scores and tomographic bins. Each is a file or an in-memory object.
    settings
        The options for reading the catalogue and rendering the report.
    """

    def __init__(
        self, training: TrainingReportData, catalogue: Any, pz: Any, scores: Any, bins: Any, settings: Settings
    ) -> None:
        settings.check_photometry_compatibility(training.bands.options)
        self._sample = sample = ScoredSample(catalogue, pz, scores, settings.to_survey_settings(training.id_col))
        if "threshold" not in sample.scores.meta:
            raise InputError(
                f"{sample.scores.label} records no threshold in its metadata. Give the unmodified output of "
                "NNCClassifier."
            )
        self._training_report_data = training
        self.rule = BinAssignmentRule.from_metadata({**sample.scores.meta, **open_bins(bins).meta})

    def render_html(
        self, estimator: DoublyRobustNzEstimator | NullNzEstimator, nz: Nz, clustering: ClusteringEstimate | None = None
    ) -> str:
        """Count the catalogue's galaxies, read a sample of them, and render the report as an HTML page.

        Parameters
        ----------
        estimator, nz
            The n(z) estimator of the catalogue's bins, and its estimate.
        clustering
            The bins' clustering redshifts, or None.
        """
        sample, galaxy_counts = self._sample, Counter[str]()
        row_slices, survey_columns = make_row_slices(len(sample)), sample.survey_columns
        chunks = sample.inputs.iter_chunks(survey_columns.required_columns, row_slices, with_pdfs=False)
        for chunk, scores in zip(chunks, sample.scores.iter_chunks(["flags", "selected"], row_slices), strict=True):
            galaxy_counts.update(count_selected_and_flagged(survey_columns.update_table(scores, chunk.columns)))
        label = f"Catalogue: {Path(sample.inputs.catalogue.label).resolve().name}"
        report_data = SurveyReportData(
            label,
            self._training_report_data,
            dict(sample.scores.meta),
            self.rule,
            galaxy_counts,
            nz,
            clustering=clustering,
        )
        return render_survey_report(report_data, [sample], estimator, sample.settings)
