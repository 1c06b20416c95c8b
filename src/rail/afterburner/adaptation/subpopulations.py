"""The joint estimate of a survey's photometric shift, its second calibration and its unrepresented objects."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.noise_model import SurveyNoiseModel
from rail.afterburner.adaptation.offset_fit import WELL_CONSTRAINED_ROW_COUNT, find_selection_band
from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.adaptation.photometric_shift import PhotometricShiftEstimate
from rail.afterburner.adaptation.second_calibration import SecondCalibration
from rail.afterburner.adaptation.unrepresented_population import UnrepresentedPopulation
from rail.afterburner.adaptation.zero_points import ZeroPoints
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.random_streams import RandomStream

type ShiftEstimator = Callable[[Galaxies, Galaxies], PhotometricShiftEstimate]


@dataclass(frozen=True)
class SurveyComposition:
    """The shift of a survey's main population, and the parts of the survey that differ from that population."""

    shift_estimate: PhotometricShiftEstimate
    second_calibration: SecondCalibration | None = None
    unrepresented_population: UnrepresentedPopulation | None = None

    @classmethod
    def fit(
        cls,
        training: Galaxies,
        stars: Galaxies | None,
        survey: Galaxies,
        estimate_shift: ShiftEstimator,
        options: AdaptationOptions,
    ) -> Self:
        """Fit the three terms in turn. Either subpopulation biases the shift, which is then estimated again.

        Parameters
        ----------
        training, survey
            The catalogues, in random row order and with spatially uniform zero points.
        stars
            The training file's stars, which represent the survey's, or None.
        estimate_shift
            Estimates the shift of its second argument from its first.
        options
            The adaptation options. With `preset: paper`, only the shift is estimated.
        """
        composition = cls(estimate_shift(training, survey))
        is_input_error = composition.shift_estimate.is_input_error
        if is_input_error or options.preset == "paper":
            return composition
        rng = options.create_rng(RandomStream.SUBPOPULATION_FIT)
        composition = composition._refit_second_calibration(training, survey, estimate_shift, rng)
        if (population := composition._find_unrepresented(training, stars, survey, rng)) is None:
            return composition
        represented = survey[population.draw_represented_rows(composition._correct_photometry(survey), rng)]
        if len(represented) >= WELL_CONSTRAINED_ROW_COUNT:
            refit = cls(estimate_shift(training, represented))
            refit = refit._refit_second_calibration(training, represented, estimate_shift, rng)
            covered_fraction = refit.shift_estimate.covered_fraction * len(represented) / len(survey)
            # Without a population under the new shift, only the first shift has explained the whole survey.
            if refitted_population := refit._find_unrepresented(training, stars, survey, rng):
                estimate = replace(refit.shift_estimate, covered_fraction=covered_fraction)
                return cls(estimate, refit.second_calibration, refitted_population)
        return replace(composition, unrepresented_population=population)

    def _correct_photometry(self, survey: Galaxies) -> Galaxies:
        estimate = self.shift_estimate
        return ZeroPoints.from_uniform_offsets(estimate.band_offsets, estimate.colour_terms).correct_photometry(survey)

    def _refit_second_calibration(
        self, training: Galaxies, survey: Galaxies, estimate_shift: ShiftEstimator, rng: np.random.Generator
    ) -> Self:
        second = SecondCalibration.fit(training, self._correct_photometry(survey), find_selection_band(training), rng)
        return self if second is None else type(self)(estimate_shift(second.add_offsets(training, rng), survey), second)

    def _find_unrepresented(
        self, training: Galaxies, stars: Galaxies | None, survey: Galaxies, rng: np.random.Generator
    ) -> UnrepresentedPopulation | None:
        corrected, band_index = self._correct_photometry(survey), find_selection_band(training)
        noise_model = SurveyNoiseModel.fit(corrected, training, band_index)
        if stars:
            training = Galaxies.concatenate_photometry([training, stars])[rng.permutation(len(training) + len(stars))]
        training = self.shift_estimate.excess_noise.add_noise(noise_model.degrade_photometry(training, rng), rng)
        if self.second_calibration is not None:
            training = self.second_calibration.add_offsets(training, rng)
        return UnrepresentedPopulation.fit(training, corrected, band_index, rng)
