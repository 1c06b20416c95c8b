"""The opening section of the report: the selection, its accuracy and the flags."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rail.afterburner.evaluation.curves import compute_ranking_scores, get_optional_weights
from rail.afterburner.flags import FLAG_DESCRIPTIONS, Flag
from rail.afterburner.report.accuracy_sample import MIN_REPORT_TRUE_REDSHIFTS, AccuracySample, RedshiftSource
from rail.afterburner.report.elements import EmphasisedSentence, Table, format_number
from rail.afterburner.report.report_data import SurveyReportData
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN
from rail.afterburner.training.provenance import AUGMENTED_CALIBRATION_REASON
from rail.afterburner.utils.arrays import Columns, take_rows
from rail.afterburner.utils.metrics import compute_point_metrics, select_top_fraction

ALL_GALAXIES_LABEL, SELECTED_GALAXIES_LABEL = "All galaxies", "Selected by confidence"
RANKING_LABELS = {"zsigma": "As many by zsigma", "zconf": "As many by zconf"}
MIN_REPORTED_UNREPRESENTED_FRACTION = 0.01
MAX_TRUSTED_UNREPRESENTED_FRACTION = 0.1
PHOTOMETRY_MISMATCH_CAVEAT = (
    " The survey's photometry differs systematically from the training set's, so the true rate may be half or twice "
    "that. max_outlier_rate allows for this."
)
UNADAPTED_WARNING = "The model is not adapted to this survey. Its confidences may be far too high."


@dataclass(frozen=True)
class SummarySection:
    """The opening section of the report.

    Attributes
    ----------
    headline
        The number of selected galaxies and, if it can be computed, their accuracy.
    expected_accuracy
        The expected accuracy that the selection records, or None if it records none.
    warnings
        How the accuracy is estimated, and why it or the confidences may not apply to the survey.
    accuracy_table
        The point metrics before and after each cut.
    accuracy_legend
        The definitions of that table's rows and columns.
    flag_table
        The galaxy count of each flag that is set on any galaxy.
    """

    headline: Sequence[EmphasisedSentence]
    expected_accuracy: str | None
    warnings: Sequence[str]
    accuracy_table: Table
    accuracy_legend: str
    flag_table: Table


def select_samples_by_cut(galaxies: Columns) -> dict[str, Columns]:
    """Select the samples that the report compares.

    Parameters
    ----------
    galaxies
        A table with `zsigma`, `zconf`, `selected` and optional `sample_weight`.

    Returns
    -------
    The rows of four samples, by label: all galaxies, the best by `zsigma` and by `zconf` at the selected fraction, and
    the selected galaxies.
    """
    weights, selected = get_optional_weights(galaxies), galaxies["selected"]
    selected_fraction = float(np.average(selected, weights=weights)) if len(selected) else 0.0
    samples = {ALL_GALAXIES_LABEL: galaxies}
    for ranking, label in RANKING_LABELS.items():
        rows = select_top_fraction(compute_ranking_scores(galaxies, ranking), selected_fraction, weights)
        samples[label] = take_rows(galaxies, rows)
    return samples | {SELECTED_GALAXIES_LABEL: take_rows(galaxies, selected)}


def find_calibration_caveat(report_data: SurveyReportData, sample: AccuracySample) -> str | None:
    """Return the clause that says why a passed calibration test does not hold for the whole survey, or None.

    Parameters
    ----------
    report_data
        The report's data.
    sample
        The galaxies that the calibration is tested on.
    """
    if sample.unrepresented_fraction > MAX_TRUSTED_UNREPRESENTED_FRACTION:
        return f"{sample.unrepresented_fraction:.0%} of the survey has no spectra like it"
    return _find_domain_caveat(report_data) if sample.source is RedshiftSource.HELD_OUT else None


def _find_domain_caveat(report_data: SurveyReportData) -> str | None:
    if report_data.training.is_calibrated_on_augmented_rows:
        return AUGMENTED_CALIBRATION_REASON
    if "expected_outlier_rate" not in report_data.selection_metadata:  # The domain check withholds it.
        return "the survey's photometry differs from that which the model is adapted to"
    return None


def build_summary_section(
    report_data: SurveyReportData, sample: AccuracySample, subsets: dict[str, Columns]
) -> SummarySection:
    """Build the opening section.

    Parameters
    ----------
    report_data
        The report's data.
    sample
        The galaxies from which accuracy is computed.
    subsets
        The result of `select_samples_by_cut` for `sample.galaxies`.
    """
    counts = report_data.galaxy_counts
    cells = {label: _format_metrics(sample, subset) for label, subset in subsets.items()}
    headline = [
        EmphasisedSentence(
            "",
            f"{counts['selected']:,} of {counts['galaxies']:,} galaxies "
            f"({counts['selected'] / max(counts['galaxies'], 1):.1%}) are selected",
            f", at a confidence of {report_data.selection_metadata['threshold']:.3f} or more.",
        )
    ]
    if len(subsets[SELECTED_GALAXIES_LABEL]["zphot"]):
        before_cut, after_cut = cells[ALL_GALAXIES_LABEL], cells[SELECTED_GALAXIES_LABEL]
        headline.append(
            EmphasisedSentence(
                "They have an estimated " if sample.is_estimated else "They have ",
                f"{after_cut['Outliers']} outliers and an NMAD of {after_cut['NMAD']}",
                f", against {before_cut['Outliers']} and {before_cut['NMAD']} before the cut.",
            )
        )
    row_counts = {label: len(subset["zphot"]) for label, subset in subsets.items()}
    if sample.is_estimated:
        row_counts = dict.fromkeys(subsets, counts["selected"])
        row_counts[ALL_GALAXIES_LABEL] = counts["galaxies"] - counts[str(Flag.EXCLUDED.name)]
    accuracy_table = Table(
        ["Sample", "Galaxies" if sample.is_estimated else "Scored galaxies", *cells[ALL_GALAXIES_LABEL]],
        [[label, f"{row_counts[label]:,}", *cells[label].values()] for label in subsets],
    )
    flag_rows = [
        [description, str(flag.value), f"{flagged_count:,}"]
        for flag, description in FLAG_DESCRIPTIONS.items()
        if (flagged_count := counts[str(flag.name)])
    ]
    return SummarySection(
        headline=headline,
        expected_accuracy=_describe_expected_accuracy(report_data),
        warnings=_collect_warnings(report_data, sample),
        accuracy_table=accuracy_table,
        accuracy_legend=_describe_accuracy_table(sample),
        flag_table=Table(["Flagged", "Bit", "Galaxies"], flag_rows),
    )


def _format_metrics(sample: AccuracySample, subset: Columns) -> dict[str, str]:
    """Return the formatted point metrics of `subset`, by column heading."""
    metrics = compute_point_metrics(subset["zphot"], subset["redshift"], get_optional_weights(subset))
    outlier_rate = format_number(metrics["outliers"], ".2%")
    if sample.is_estimated and len(subset["zphot"]):
        outlier_rate += f" ± {sample.estimate_outlier_rate_error(subset):.2%}"
    headings = {"nmad": "NMAD", "sigma": "σ", "bias": "Bias"}
    return {"Outliers": outlier_rate} | {heading: format_number(metrics[name]) for name, heading in headings.items()}


def _describe_accuracy_table(sample: AccuracySample) -> str:
    text = (
        "The metrics are of e = (z_phot − z_true) / (1 + z_true), and an outlier has |e| > 0.15. The middle rows are "
        "the standard cuts on a PDF's width (zsigma) and on its probability near its mean (zconf)."
    )
    if SAMPLE_WEIGHT_COLUMN in sample.survey:
        text += " All metrics and plotted fractions use the survey's sample weights."
    return text


def _describe_expected_accuracy(report_data: SurveyReportData) -> str | None:
    metadata, adaptation = report_data.selection_metadata, report_data.training.preprocessor.adaptation
    if not np.isfinite(metadata.get("expected_outlier_rate", np.nan)):
        return None
    caveat = PHOTOMETRY_MISMATCH_CAVEAT if adaptation and adaptation.has_photometric_shift else ""
    return (
        "The log gives a separate estimate, from the confidences, on which accuracy limits are based: "
        f"{metadata['expected_outlier_rate']:.2%} outliers and σ = {metadata['expected_sigma']:.4f} after the cut."
        f"{caveat}"
    )


def _collect_warnings(report_data: SurveyReportData, sample: AccuracySample) -> list[str]:
    warnings = [UNADAPTED_WARNING] if report_data.galaxy_counts[str(Flag.UNADAPTED.name)] else []
    if sample.is_estimated:
        warnings.append(_describe_estimate(report_data, sample))
    if sample.source is RedshiftSource.HELD_OUT and (caveat := _find_domain_caveat(report_data)):
        warnings.append(f"The true accuracy may be far worse than these estimates and their errors: {caveat}.")
    if sample.unrepresented_fraction >= MIN_REPORTED_UNREPRESENTED_FRACTION:
        text = f"{sample.unrepresented_fraction:.0%} of the survey has no spectra like it in the training set."
        if sample.source is RedshiftSource.HELD_OUT:
            text += " For these galaxies the estimates rely on their own PDFs, which no true redshift has tested."
        warnings.append(text)
    return warnings


def _describe_estimate(report_data: SurveyReportData, sample: AccuracySample) -> str:
    labelled_count, survey_count = len(sample.labelled["zphot"]), len(sample.survey["zphot"])
    is_subsampled = len(report_data.sample["zphot"]) < report_data.galaxy_counts["galaxies"]
    scope = f"{survey_count:,} sampled galaxies" if is_subsampled else f"{survey_count:,} galaxies"
    reference = "held-out training galaxies"
    error_scope = ", and includes a margin for the survey's different photometry" if sample.photometric_shift else ""
    if sample.source is RedshiftSource.SURVEY_SUBSET:
        reason, reference = f"Only {labelled_count:,} of {scope} have a true redshift.", "these"
    elif labelled_count:
        reason = (
            f"This catalogue has too few true redshifts: {labelled_count:,} among {scope} "
            f"(minimum {MIN_REPORT_TRUE_REDSHIFTS})."
        )
    elif is_subsampled and report_data.has_redshift_column:
        reason = f"There are no true redshifts among {scope}."
    else:
        reason = "This catalogue has no true redshifts."
    return (
        f"{reason} Every accuracy is estimated from {reference}, weighted to the survey's magnitudes, colours and "
        f"confidences. Each ± is one standard error{error_scope}."
    )
