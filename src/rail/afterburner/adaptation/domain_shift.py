"""The severity of a photometric shift that a model leaves uncorrected."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rail.afterburner.adaptation.messages import (
    describe_classes,
    describe_second_calibration,
    describe_unrepresented_population,
    format_offsets,
)
from rail.afterburner.adaptation.photometric_shift import PhotometricShiftEstimate
from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.adaptation.thresholds import (
    MAX_UNREPRESENTED_GROWTH,
    MIN_UNREPRESENTED_FRACTION,
    MODERATE_CHI_SQUARED_PER_GALAXY,
    MODERATE_COLOUR_OFFSET,
    MODERATE_EXCESS_NOISE,
    SEVERE_CHI_SQUARED_PER_GALAXY,
    SEVERE_COLOUR_OFFSET,
    SEVERE_EXCESS_NOISE,
)

ADAPT_MODEL_HINT = "Adapt the model to it, with model.adapt or ModelAdapter, or pass it as survey when training"


@dataclass(frozen=True)
class DomainShift:
    """A detected difference between a catalogue and a model's domain.

    Attributes
    ----------
    cause
        Its description for messages, without a final full stop.
    is_severe
        Whether it is severe rather than moderate.
    is_photometric_shift
        Whether its cause is zero-point offsets, of all rows or of a part, or colour terms.
    """

    cause: str
    is_severe: bool = True
    is_photometric_shift: bool = False

    @property
    def accuracy_error_message(self) -> str:
        return f"No accuracy can be guaranteed for this catalogue: {self.cause}."


def classify_shift(
    estimate: PhotometricShiftEstimate, band_names: Sequence[str], has_user_zero_points: bool
) -> DomainShift | None:
    """Return the most severe shift in `estimate`, or None if all are within the moderate thresholds.

    Parameters
    ----------
    estimate
        The shift that remains after the model's correction.
    band_names
        The name of each band.
    has_user_zero_points
        Whether the user specified the zero points. A photometric shift is then reported only if it is severe.
    """
    offset_text = format_offsets(estimate.band_offsets, band_names)
    causes = [f"its zero points are off by {offset_text} mag"] * bool(estimate.band_offsets.any())
    causes += ["it has colour terms, which suggests that its filters differ from the training set's"] * bool(
        estimate.colour_terms
    )
    shift_cause = f"{', and '.join(causes)}. {ADAPT_MODEL_HINT}"
    noise_cause = (
        f"its colour scatter exceeds its stated errors: error factor {estimate.excess_noise.error_factor:.2f} "
        f"(limit {MODERATE_EXCESS_NOISE.error_factor}), noise floor {estimate.excess_noise.magnitude_floor:.3f} mag "
        f"(limit {MODERATE_EXCESS_NOISE.magnitude_floor}). Check err_bands. {ADAPT_MODEL_HINT}"
    )
    max_colour_offset = np.abs(np.diff(estimate.band_offsets)).max(initial=0)
    if estimate.failure_reason:
        return DomainShift(estimate.failure_reason)
    if estimate.chi_squared_per_galaxy > SEVERE_CHI_SQUARED_PER_GALAXY or max_colour_offset > SEVERE_COLOUR_OFFSET:
        return DomainShift(shift_cause, is_photometric_shift=True)
    if estimate.excess_noise.exceeds_limit(MODERATE_EXCESS_NOISE):
        return DomainShift(noise_cause, is_severe=estimate.excess_noise.exceeds_limit(SEVERE_EXCESS_NOISE))
    is_moderate = (
        estimate.chi_squared_per_galaxy > MODERATE_CHI_SQUARED_PER_GALAXY or max_colour_offset > MODERATE_COLOUR_OFFSET
    )
    return DomainShift(shift_cause, is_severe=False) if is_moderate and not has_user_zero_points else None


def classify_subpopulations(
    residual: Adaptation, applied: Adaptation | None, band_names: Sequence[str]
) -> DomainShift | None:
    """Return the shift of a part of a survey that a model does not allow for, or None.

    Parameters
    ----------
    residual
        The adaptation that the survey would need after the model's own.
    applied
        The model's own adaptation, or None.
    band_names
        The name of each band.
    """
    if second_calibration := residual.second_calibration:
        cause = f"{describe_second_calibration(second_calibration, band_names)}. {ADAPT_MODEL_HINT}"
        rms_offset = np.sqrt(second_calibration.fraction) * np.abs(np.diff(second_calibration.offsets)).max()
        return DomainShift(cause, is_severe=bool(rms_offset > SEVERE_COLOUR_OFFSET), is_photometric_shift=True)
    zero_points = residual.survey_zero_points
    regional_offsets = np.abs(zero_points.offsets - zero_points.offsets[0])
    if (regional_offsets - 3 * zero_points.errors).max() > SEVERE_COLOUR_OFFSET:
        cause = f"its zero points vary across the sky, by up to {regional_offsets.max():.2f} mag. {ADAPT_MODEL_HINT}"
        return DomainShift(cause, is_severe=False)
    prior, known_prior = residual.class_prior, applied and applied.class_prior
    if prior and known_prior:
        contamination, known = (part.compute_contamination(part.mean_fractions) for part in (prior, known_prior))
        if contamination > MAX_UNREPRESENTED_GROWTH * known + 2 * MIN_UNREPRESENTED_FRACTION:
            return DomainShift(f"{describe_classes(prior)}. {ADAPT_MODEL_HINT}", is_severe=False)
    known_population = applied and applied.unrepresented_population
    population = residual.unrepresented_population
    # Two fits to one population differ, so only a clearly larger one is new.
    if population and population.fraction > MAX_UNREPRESENTED_GROWTH * (
        known_population.fraction if known_population else 0
    ):
        return DomainShift(f"{describe_unrepresented_population(population)}. {ADAPT_MODEL_HINT}", is_severe=False)
    return None
