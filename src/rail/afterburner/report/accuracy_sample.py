"""The choice and weighting of the galaxies from which the report computes a survey's accuracy."""

import enum
from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.evaluation.curves import select_rows_with_redshifts
from rail.afterburner.evaluation.post_stratification import estimate_outlier_rate_error, post_stratify
from rail.afterburner.flags import Flag
from rail.afterburner.report.report_data import SurveyReportData
from rail.afterburner.selection.accuracy import EXCLUDED_FLAGS
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN, get_sample_weights
from rail.afterburner.utils.arrays import Columns, take_rows
from rail.afterburner.utils.metrics import compute_effective_sample_size, compute_scaled_error

MIN_REPORT_TRUE_REDSHIFTS = 100
MIN_COMPLETE_REDSHIFT_FRACTION = 0.9  # A smaller subset with true redshifts is weighted to the survey.


class RedshiftSource(enum.Enum):
    """The origin of the true redshifts in an `AccuracySample`."""

    SURVEY = enum.auto()
    SURVEY_SUBSET = enum.auto()
    HELD_OUT = enum.auto()


@dataclass(frozen=True)
class AccuracySample:
    """Weighted tables that represent a survey. They omit the rows that fail `usable_if`.

    Attributes
    ----------
    survey
        The sampled survey galaxies that have a point estimate and a positive weight.
    labelled
        The rows of `survey` with a true redshift.
    galaxies
        The table from which accuracy is computed: `labelled`, or else the sample from `post_stratify`.
    calibration_galaxies
        The rows of `galaxies` whose redshifts are true, with `right`, `pit` and `cde_loss`. It may be empty.
    galaxy_count
        The effective number of galaxies in the whole survey.
    unrepresented_fraction
        The weighted fraction of `survey` that has one of the `EXCLUDED_FLAGS`, or no held-out spectrum in its cell.
    photometric_shift
        The model's adaptation, if the estimates are from training galaxies whose photometry differs from the survey's.
    """

    source: RedshiftSource
    survey: Columns
    labelled: Columns
    galaxies: Columns
    calibration_galaxies: Columns
    galaxy_count: float
    unrepresented_fraction: float
    photometric_shift: Adaptation | None = None

    @classmethod
    def from_report_data(cls, report_data: SurveyReportData) -> Self:
        """Use the survey's true redshifts if there are `MIN_REPORT_TRUE_REDSHIFTS`, and else the held-out spectra.

        Parameters
        ----------
        report_data
            The report's data, with its sample of the survey.
        """
        sample, held_out = report_data.sample, _build_held_out_table(report_data)
        if "cell" not in sample:
            sample, held_out = (table | {"cell": np.zeros(len(table["zphot"]), int)} for table in (sample, held_out))
        is_scorable = np.isfinite(sample["zphot"]) & ~Flag.EXCLUDED.is_set(sample["flags"])
        survey = take_rows(sample, is_scorable & (get_sample_weights(sample) > 0))
        labelled, weights = select_rows_with_redshifts(survey), get_sample_weights(survey)
        sampled_fraction = len(sample["zphot"]) / max(report_data.galaxy_counts["galaxies"], 1)
        galaxy_count = compute_effective_sample_size(weights) / (sampled_fraction or 1)
        is_unrepresented = EXCLUDED_FLAGS.is_set(survey["flags"]) | ~np.isin(survey["cell"], held_out["cell"])
        unrepresented_fraction = float(weights[is_unrepresented].sum() / (weights.sum() or 1))

        shift, adaptation = None, report_data.training.preprocessor.adaptation
        if len(labelled["zphot"]) < MIN_REPORT_TRUE_REDSHIFTS:
            source, reference = RedshiftSource.HELD_OUT, held_out
            if adaptation is not None and adaptation.has_photometric_shift:
                shift = adaptation
        elif get_sample_weights(labelled).sum() < MIN_COMPLETE_REDSHIFT_FRACTION * weights.sum():
            source, reference = RedshiftSource.SURVEY_SUBSET, labelled
        else:
            source = RedshiftSource.SURVEY
            return cls(source, survey, labelled, labelled, labelled, galaxy_count, unrepresented_fraction)
        reference_weights, galaxies = post_stratify(reference, survey | {"redshift": survey["drawn_redshift"]})
        calibration_galaxies = take_rows(reference | {SAMPLE_WEIGHT_COLUMN: reference_weights}, reference_weights > 0)
        return cls(
            source,
            survey,
            labelled,
            galaxies,
            calibration_galaxies,
            galaxy_count,
            unrepresented_fraction,
            shift,
        )

    @property
    def is_estimated(self) -> bool:
        """Whether `galaxies` is post-stratified, rather than the survey itself."""
        return self.source is not RedshiftSource.SURVEY

    def estimate_outlier_rate_error(self, subset: Columns) -> float:
        """Estimate the standard error of an estimated outlier rate.

        Parameters
        ----------
        subset
            The rows of `galaxies` that the rate is computed from.
        """
        fraction = get_sample_weights(subset).sum() / (get_sample_weights(self.galaxies).sum() or 1)
        shift = self.photometric_shift
        relative_error = 0.0 if shift is None else shift.relative_offset_error
        return estimate_outlier_rate_error(subset, fraction * self.galaxy_count, relative_error, shift is not None)


def _build_held_out_table(report_data: SurveyReportData) -> Columns:
    """Return the held-out training galaxies, with the survey's cut applied."""
    table = dict(report_data.training.held_out)
    table["selected"] = table["confidence"] >= report_data.selection_metadata["threshold"]
    table["right"] = np.abs(compute_scaled_error(table["zphot"], table["redshift"])) < report_data.training.boundary
    table["flags"] = np.zeros(len(table["zphot"]), np.int32)
    return select_rows_with_redshifts(table)
