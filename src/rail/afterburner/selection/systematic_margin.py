"""What a model's adaptation to a survey adds to its accuracy limits."""

from collections.abc import Sequence

from rail.afterburner.adaptation.messages import describe_second_calibration, describe_unrepresented_population
from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.selection.accuracy import NO_SYSTEMATIC_MARGIN, HeldOutScores, SystematicMargin

UNMEASURED_RELATIVE_RATE_ERROR = 0.5  # If the zero points could not be measured. Real fields differ by a factor of two.


def compute_systematic_margin(
    adaptation: Adaptation | None, held_out: HeldOutScores, boundary: float
) -> SystematicMargin:
    """Compute the margin for a survey whose photometry differs from the training set's, or could not be measured.

    Parameters
    ----------
    adaptation
        The model's adaptation, or None.
    held_out
        The model's held-out scores.
    boundary
        The scaled error |e| that defines the confidence.
    """
    if adaptation is None:
        return NO_SYSTEMATIC_MARGIN
    is_unmeasured = adaptation.offset_covariance is None and not adaptation.has_user_zero_points
    if not (adaptation.has_photometric_shift or is_unmeasured):
        return NO_SYSTEMATIC_MARGIN
    return SystematicMargin(
        UNMEASURED_RELATIVE_RATE_ERROR if is_unmeasured else adaptation.relative_offset_error,
        held_out.compute_near_outlier_ratio(boundary),
        adaptation.unrepresented_population is not None,
        adaptation.second_calibration is not None,
    )


def describe_limiting_parts(adaptation: Adaptation | None, bands: Sequence[str]) -> str:
    """Return sentences, each with a leading space, on the parts of a survey that make a limit harder to meet.

    Parameters
    ----------
    adaptation
        The model's adaptation, or None.
    bands
        The band names.
    """
    sentences = ""
    if adaptation and adaptation.unrepresented_population:
        sentences += (
            f" In this survey, {describe_unrepresented_population(adaptation.unrepresented_population)}, and more "
            "must lie among the galaxies. Exclude them with usable_if, or add spectra of them."
        )
    if adaptation and adaptation.second_calibration:
        description = describe_second_calibration(adaptation.second_calibration, bands)
        sentences += f" In this survey, {description}. Give those rows as a separate file, or give positions."
    return sentences
