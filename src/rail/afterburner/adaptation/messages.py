"""Text descriptions of an adaptation, for the log and the report."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from rail.afterburner.adaptation.class_prior import QUASAR, SIZE_FEATURE, STAR, ClassPrior
from rail.afterburner.adaptation.colour_terms import ColourTerms
from rail.afterburner.adaptation.goodness_of_fit import ExcessNoise
from rail.afterburner.adaptation.offset_fit import MIN_OFFSET_FIT_ROWS
from rail.afterburner.adaptation.result import Adaptation, AdaptationDiagnostics
from rail.afterburner.adaptation.second_calibration import SecondCalibration
from rail.afterburner.adaptation.unrepresented_population import UnrepresentedPopulation
from rail.afterburner.adaptation.zero_points import SKY_LEAF_MARKER, FileOffsets, ZeroPoints
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.progress import log

INSIST_OPTION_HINT = "To continue with every galaxy flagged and no accuracy guarantee, set insist."
WARNING_TOPICS = ("No accuracy", "Rejected files", "Unrepresented objects", "Extra features")


def format_rejection_message(label: str, failure_reason: str) -> str:
    """Return the error message for a survey that the model cannot be applied to.

    Parameters
    ----------
    label
        The survey's name in messages.
    failure_reason
        The cause, as a clause without a final full stop.
    """
    return f"The model cannot be applied to {label}: {failure_reason}. {INSIST_OPTION_HINT}"


def format_offsets(offsets: Array, bands: Sequence[str]) -> str:
    """Format one offset for each band.

    Parameters
    ----------
    offsets
        In magnitudes, shape (bands,).
    bands
        The band names.
    """
    return ", ".join(f"{band} {offset:+.2f}" for band, offset in zip(bands, offsets, strict=True))


def describe_rejected_files(file_offsets: FileOffsets) -> str:
    """Describe a survey's rejected files, as a clause without a final full stop.

    Parameters
    ----------
    file_offsets
        The files that differ from the rest.
    """
    return (
        f"no zero points make {len(file_offsets.rejected_keys)} of the survey's files agree with the rest, which "
        "suggests swapped bands or wrong errors"
    )


def describe_second_calibration(second_calibration: SecondCalibration, bands: Sequence[str]) -> str:
    """Describe a survey's second calibration, as a clause without a final full stop.

    Parameters
    ----------
    second_calibration
        The second calibration.
    bands
        The band names.
    """
    bright_fraction, faint_fraction = expit(second_calibration.logit_range)
    trend = (
        ""
        if 0.25 < bright_fraction / faint_fraction < 4
        else f", mostly {'bright' if bright_fraction > faint_fraction else 'faint'} ones,"
    )
    return (
        f"{second_calibration.fraction:.0%} of its galaxies{trend} have other zero points than the rest, by "
        f"{format_offsets(second_calibration.offsets, bands)} mag"
    )


def describe_classes(prior: ClassPrior) -> str:
    """Return a clause on a survey's stars and quasars.

    Parameters
    ----------
    prior
        The survey's fractions.
    """
    evidence = "colours and sizes" if SIZE_FEATURE in prior.feature_likelihoods else "colours"
    return (
        f"{prior.mean_fractions[STAR]:.1%} of the survey's objects are stars and {prior.mean_fractions[QUASAR]:.1%} "
        f"are quasars, by their {evidence}"
    )


def describe_unrepresented_population(population: UnrepresentedPopulation) -> str:
    """Describe a survey's unrepresented objects, as a clause without a final full stop.

    Parameters
    ----------
    population
        The unrepresented population.
    """
    return (
        f"{population.fraction:.1%} of its objects have colours at which spectra are lacking, as stars do, or galaxies "
        "beyond the spectra's redshift range or colour selection"
    )


def log_adaptation(adaptation: Adaptation | None, bands: Sequence[str], is_simulated: bool = False) -> None:
    """Log the lines of `describe_adaptation`, those of the `WARNING_TOPICS` as warnings.

    Parameters
    ----------
    adaptation, bands, is_simulated
        As for `describe_adaptation`.
    """
    for line in describe_adaptation(adaptation, bands, is_simulated):
        (log.warning if line.startswith(WARNING_TOPICS) else log.info)("%s", line)


def describe_adaptation(adaptation: Adaptation | None, bands: Sequence[str], is_simulated: bool = False) -> list[str]:
    """Describe the measured differences from the training set and their corrections, with one line per topic.

    Parameters
    ----------
    adaptation
        The model's adaptation, or None if it has none.
    bands
        The band names.
    is_simulated
        Whether the training set is simulated for a survey, and so has its zero points, depth and magnitudes.
    """
    if adaptation is None:
        return ["The model is not adapted to any survey."]
    lines = (
        [f"No accuracy is guaranteed for this survey: {adaptation.failure_reason}."]
        if adaptation.failure_reason
        else []
    )
    diagnostics = adaptation.diagnostics
    if diagnostics is None and adaptation.offset_covariance is None and not adaptation.has_user_zero_points:
        return [f"The survey is not corrected: it is too small to measure (minimum {MIN_OFFSET_FIT_ROWS} galaxies)."]
    is_simulated &= adaptation.offset_covariance is None  # Otherwise the model is adapted to another survey.
    if adaptation.has_user_zero_points or not is_simulated:
        lines.append(f"Zero points: {_describe_zero_points(adaptation, bands)}")
    if adaptation.survey_zero_points.colour_terms is not None:
        lines.append(f"Colour terms: {_describe_colour_terms(adaptation.survey_zero_points.colour_terms, bands)}")
    for name, zero_points in (
        ("survey", adaptation.survey_zero_points),
        ("training set", adaptation.field_zero_points),
    ):
        if len(zero_points.sky_partition) > 1:
            lines.append(f"Across the sky: the {name} {_describe_sky_variation(zero_points)}")
    lines += _describe_subsample_corrections(adaptation, bands, is_simulated)
    if is_simulated:
        lines.append("Training set: it is simulated, with the survey's zero points, depth and magnitudes.")
    elif diagnostics is not None:
        lines += [f"Depth: {_describe_depth(adaptation, bands)}", f"Coverage: {_describe_coverage(diagnostics)}"]
    return lines


def _describe_subsample_corrections(adaptation: Adaptation, bands: Sequence[str], is_simulated: bool) -> list[str]:
    lines = []
    file_offsets = adaptation.survey_zero_points.file_offsets
    if file_offsets and (corrected_count := file_offsets.offsets.any(axis=1).sum()):
        lines.append(
            f"Files: {corrected_count} of the survey's files had other zero points than the rest, by up to "
            f"{np.abs(file_offsets.offsets).max():.3f} mag. These offsets are subtracted."
        )
    if file_offsets and len(file_offsets.rejected_keys):
        lines.append(
            f"Rejected files: {describe_rejected_files(file_offsets)}. Applying the model names and flags them."
        )
    if adaptation.second_calibration:
        treatment = "they count as scatter" if is_simulated else "the training galaxies get the same offsets at random"
        lines.append(
            f"Second calibration: {describe_second_calibration(adaptation.second_calibration, bands)}. No position or "
            f"file identifies them, so {treatment}."
        )
    if adaptation.class_prior:
        treatment = " Stars are in no bin, and in no measurement of the zero points." * adaptation.is_contaminated
        lines.append(f"Classes: {describe_classes(adaptation.class_prior)}.{treatment}")
    if adaptation.unrepresented_population:
        lines.append(
            f"Unrepresented objects: {describe_unrepresented_population(adaptation.unrepresented_population)}. Their "
            "confidence is lowered, and an accuracy limit excludes them."
        )
    if adaptation.ignored_features:
        lines.append(
            f"Extra features: {', '.join(adaptation.ignored_features)} cannot be used. In the survey the values are "
            "missing, or differ from the training set's at the same photometry. Check the unit and the definition."
        )
    return lines


def _describe_zero_points(adaptation: Adaptation, bands: Sequence[str]) -> str:
    offsets = adaptation.survey_zero_points.offsets[0]
    if adaptation.has_user_zero_points:
        band_values = ", ".join(f"{band} {offset:+.3f}" for band, offset in zip(bands, offsets, strict=True))
        return f"the given offsets are subtracted: {band_values}." if offsets.any() else "not corrected, as requested."
    if adaptation.offset_covariance is None:
        return "not corrected, because too few galaxies are well measured in both catalogues to fit the offsets."
    if not offsets.any():
        subject = "those of most of the survey" if adaptation.second_calibration else "the survey's"
        return f"{subject} agree with the training set's, to about {adaptation.offset_errors.max():.3f} mag."
    band_values = ", ".join(
        f"{band} {offset:+.3f} ± {error:.3f}" if error else f"{band} not measured"
        for band, offset, error in zip(bands, offsets, adaptation.offset_errors, strict=True)
    )
    return f"the survey is fainter than the training set by {band_values} mag. These offsets are subtracted."


def _describe_colour_terms(colour_terms: ColourTerms, bands: Sequence[str]) -> str:
    band_values = ", ".join(
        f"{band} {coefficient:+.2f}" for band, coefficient in zip(bands, colour_terms.slope_coefficients, strict=True)
    )
    return (
        "the survey's filters seem to differ from the training set's. A galaxy whose colours adjacent to a band are "
        f"1 mag redder than the median is fainter in that band by {band_values} mag. These terms are subtracted."
    )


def _describe_sky_variation(zero_points: ZeroPoints) -> str:
    is_leaf = zero_points.sky_partition.split_axes == SKY_LEAF_MARKER
    max_deviation = np.abs(zero_points.offsets[is_leaf] - zero_points.offsets[0]).max()
    return (
        f"is corrected in {len(zero_points.sky_partition)} patches, by up to {max_deviation:.3f} mag about its "
        f"mean, with a median error of {np.median(zero_points.errors[is_leaf]):.3f} mag."
    )


def _describe_depth(adaptation: Adaptation, bands: Sequence[str]) -> str:
    if adaptation.noise_model is None:
        return "not matched (see option match_depth)."
    shallower_bands, deeper_bands = (
        ", ".join(np.array(bands)[adaptation.noise_model.depth_change_signs == sign]) for sign in (1, -1)
    )
    sentences = [f"the survey is shallower in {shallower_bands}, so noise is added to the training set."] * bool(
        shallower_bands
    )
    sentences += [f"the survey is deeper in {deeper_bands}, which the model cannot exploit."] * bool(deeper_bands)
    sentences = sentences or ["the survey's reported errors are consistent with the training set's."]
    if (excess_noise := adaptation.excess_noise) != ExcessNoise():
        excess_description = (
            f"by {excess_noise.magnitude_floor:.3f} mag more"
            if excess_noise.magnitude_floor
            else f"{excess_noise.error_factor:.1f} times as much"
        )
        sentences.append(
            f"its colours scatter {excess_description} {'than' if excess_noise.magnitude_floor else 'as'} its errors "
            "predict, so this excess noise is added to the training set."
        )
    return " ".join([sentences[0], *(sentence[0].upper() + sentence[1:] for sentence in sentences[1:])])


def _describe_coverage(diagnostics: AdaptationDiagnostics) -> str:
    text = (
        f"{diagnostics.covered_fraction:.0%} of the survey is within the training support in magnitude and colour. "
        f"The importance-weighted spectra have an effective sample size of {diagnostics.effective_sample_size:,.0f}."
    )
    if diagnostics.augmented_row_count:
        text += (
            f" {diagnostics.augmented_row_count:,} augmented or simulated rows are added, and count in neither figure."
        )
    return text
