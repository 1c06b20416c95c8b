"""The one driver of a survey's threshold, tomographic bins and n(z).

`summarize_survey` runs the three steps on any `ScoredSurvey`. The stages and `Prediction` call the same steps one at a
time, because their users can change the options between them.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Protocol

from rail.afterburner.adaptation.offset_fit import MIN_OFFSET_FIT_ROWS
from rail.afterburner.estimators.base import TrainedEstimator
from rail.afterburner.io.settings import Settings
from rail.afterburner.nz.estimator import DoublyRobustNzEstimator, NullNzEstimator
from rail.afterburner.nz.sufficient_statistics import NzStacker, NzSufficientStatistics, make_nz_grid
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.selection.accuracy import AccuracyOptions
from rail.afterburner.selection.bins import (
    SURVEY_BIN_COLUMN,
    BinAssignmentRule,
    BinOptions,
    check_no_bin_options,
    compute_bin_edges,
    make_survey_bin_edges,
)
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN, ConfidenceCut, CutOptions, choose_cut
from rail.afterburner.utils.arrays import Columns, TableScan
from rail.afterburner.utils.metrics import format_metrics
from rail.afterburner.utils.progress import log
from rail.afterburner.workflow.binned_sample import merge_nz_statistics
from rail.afterburner.workflow.domain_check import DomainCheckResult
from rail.afterburner.workflow.model_settings import create_pdf_encoder, get_cut_options
from rail.afterburner.workflow.nz_calibration import build_model_nz_estimator
from rail.afterburner.workflow.nz_result import Nz


class ScoredSurvey(Protocol):
    """A survey whose galaxies have been predicted, in files, partitions or memory."""

    def scan_scores(self) -> Iterator[Columns]:
        """Yield chunks of the `SCANNED_SCORE_COLUMNS` in the survey's row order. It is called several times."""

    def compute_nz_statistics(
        self, selection: "Selection", rule: BinAssignmentRule, stacker: NzStacker
    ) -> Iterable[NzSufficientStatistics]:
        """Apply the selection and the bins, and return the sufficient statistics of each part of the survey.

        Parameters
        ----------
        selection, rule
            The survey-wide confidence cut and bin assignment rule.
        stacker
            Computes the sufficient statistics.
        """


@dataclass(frozen=True)
class Selection:
    """A survey-wide confidence cut, and the `metadata` that records its threshold and expected accuracy."""

    cut: ConfidenceCut
    metadata: dict[str, float]


@dataclass(frozen=True)
class SurveySummary:
    """The results that depend on the whole survey."""

    selection: Selection
    rule: BinAssignmentRule
    estimator: DoublyRobustNzEstimator | NullNzEstimator
    nz: Nz


def summarize_survey(
    model: TrainedEstimator, survey: ScoredSurvey, sample: Galaxies, domain_check: DomainCheckResult, settings: Settings
) -> SurveySummary:
    """Choose a survey's threshold and bin edges, and estimate the n(z) of its bins.

    Parameters
    ----------
    model
        The model that scored the survey.
    survey
        The survey's scores.
    sample
        A random sample of the survey, from which the importance weights of the spectra are computed.
    domain_check
        The result of the domain check on the whole survey.
    settings
        The user's options.
    """
    selection = select_galaxies(model, survey.scan_scores, get_cut_options(model, settings), domain_check)
    marked_chunks = selection.cut.mark_chunks(survey.scan_scores())
    rule = fit_bin_rule(marked_chunks, settings.get_options(BinOptions), selection.metadata)
    grid = make_nz_grid(create_pdf_encoder(model, settings).grid_points)
    estimator = build_model_nz_estimator(model, sample, rule, grid, settings)
    nz = finalize_nz(estimator, survey.compute_nz_statistics(selection, rule, estimator.stacker))
    return SurveySummary(selection, rule, estimator, nz)


def select_galaxies(
    model: TrainedEstimator | None, scan: TableScan, options: CutOptions, domain_check: DomainCheckResult
) -> Selection:
    """Choose and log a survey's confidence cut. Ties at the threshold are selected in row order.

    Parameters
    ----------
    model
        The model that scored the survey, or None if the confidences are derived from another estimator's PDFs.
    scan
        Yields chunks of the survey's scores.
    options
        The options of the cut.
    domain_check
        The result of the domain check. With a domain shift, the metadata has no expected accuracy.
    """
    if model is None:
        cut = choose_cut(options, scan, 0.0)
        metadata = {"threshold": cut.threshold}
    elif domain_check.has_too_few_rows and isinstance(options, AccuracyOptions) and options.accuracy_limits:
        log.warning(
            "No galaxy is selected: an accuracy limit needs %d galaxies to check the zero points. Set zero_points, or "
            "set min_confidence to the threshold from a larger part of the survey.",
            MIN_OFFSET_FIT_ROWS,
        )
        cut, metadata = model.choose_cut(AccuracyOptions(keep_fraction=0.0), scan)
    else:
        cut, metadata = model.choose_cut(options, scan)
    metadata = domain_check.filter_accuracy_metadata(metadata)
    selected_count = row_count = 0
    for scores in cut.mark_chunks(scan()):
        selected_count += int(scores["selected"].sum())
        row_count += len(scores["selected"])
    log.info("Selected %s of %s galaxies: %s", f"{selected_count:,}", f"{row_count:,}", format_metrics(metadata))
    return Selection(cut, metadata)


def fit_bin_rule(
    chunks: Iterable[Columns],
    options: BinOptions,
    cut_metadata: Mapping[str, Any],
    zphot_col: str = "zphot",
    is_default_zphot: bool = True,
) -> BinAssignmentRule:
    """Compute the bin edges of a survey's selected galaxies, and return the rule that assigns galaxies to them.

    Parameters
    ----------
    chunks
        Chunks of `zphot`, `selected` and any of the `SURVEY_COLUMNS`. The survey's own bins have NaN edges.
    options, cut_metadata, zphot_col, is_default_zphot
        As for `BinAssignmentRule.from_options`.
    """
    chunks = iter(chunks)
    first_chunks = list(islice(chunks, 1))
    chunks = chain(first_chunks, chunks)
    if first_chunks and SURVEY_BIN_COLUMN in first_chunks[0]:
        check_no_bin_options(options)
        edges = make_survey_bin_edges(chunk[SURVEY_BIN_COLUMN] for chunk in chunks)
    else:
        selected_rows = (
            {name: chunk[name][chunk["selected"] != 0] for name in ("zphot", SAMPLE_WEIGHT_COLUMN) if name in chunk}
            for chunk in chunks
        )
        edges = compute_bin_edges(selected_rows, options)
    return BinAssignmentRule.from_options(options, edges, zphot_col, is_default_zphot, cut_metadata)


def finalize_nz(
    estimator: DoublyRobustNzEstimator | NullNzEstimator, statistics: Iterable[NzSufficientStatistics]
) -> Nz:
    """Merge the sufficient statistics of a survey's parts, and estimate its n(z).

    Parameters
    ----------
    estimator
        The n(z) estimator.
    statistics
        The statistics that `estimator.stacker` computed for each part. There must be at least one.
    """
    return Nz(**vars(estimator.estimate_nz(merge_nz_statistics(statistics))))
