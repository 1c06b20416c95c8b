"""Fitting a survey's zero-point offsets in both directions, with noise matching, colour cuts and colour terms."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.colour_cuts import add_colour_cuts
from rail.afterburner.adaptation.colour_term_fit import ColourTermFit
from rail.afterburner.adaptation.colour_terms import ColourTerms
from rail.afterburner.adaptation.goodness_of_fit import ExcessNoise, GoodnessOfFit
from rail.afterburner.adaptation.noise_model import SurveyNoiseModel
from rail.afterburner.adaptation.offset_fit import CommonSelection, OffsetFit
from rail.afterburner.adaptation.offset_prior import OffsetPosterior
from rail.afterburner.adaptation.zero_points import ZeroPoints, apply_magnitude_offsets
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.threads import run_concurrently

FINAL_FIT_COUNT = 3  # The median of three fits is robust to one that diverges.
# Colour cuts bias the offsets towards those at which the cuts were detected. Further iterations gain little.
COLOUR_CUT_ITERATIONS = 3
# A smaller survey cannot constrain a mixture, and its colour terms could be an artefact of its selection.
MIN_REVERSE_FIT_ROWS = 600
# χ² per galaxy between the two directions. Above it one has diverged, and the one with the better fit is used.
MAX_FORWARD_REVERSE_CHI_SQUARED = 2.0
# The difference in `OffsetFit.unmatched_training_fraction` beyond which one direction gets all the weight.
DIRECTION_BLEND_WIDTH = 0.08


@dataclass(frozen=True)
class NoiseMatchedPair:
    """Two catalogues with matched noise, and their common selection. `band_offsets` are subtracted from the survey."""

    training: Galaxies
    survey: Galaxies
    band_offsets: Array
    selection: CommonSelection

    @classmethod
    def from_catalogues(
        cls,
        training: Galaxies,
        survey: Galaxies,
        reference_band_index: int,
        excess_noise: ExcessNoise,
        rng: np.random.Generator,
        band_offsets: Array,
        detect_cuts: bool,
    ) -> Self | None:
        """Subtract `band_offsets` from the survey and match the noise. Return None if there is no common selection."""
        matched_survey = ZeroPoints.from_uniform_offsets(band_offsets).correct_photometry(survey)
        matched_training = excess_noise.add_noise(
            SurveyNoiseModel.fit(matched_survey, training, reference_band_index).degrade_photometry(training, rng), rng
        )
        # The survey is degraded in the bands where it is deeper than the training set.
        matched_survey = SurveyNoiseModel.fit(training, matched_survey, reference_band_index).degrade_photometry(
            matched_survey, rng
        )
        selection = CommonSelection.from_catalogues(matched_training, matched_survey, reference_band_index)
        if selection is not None and detect_cuts:
            selection = add_colour_cuts(selection, matched_training, matched_survey)
        return None if selection is None else cls(matched_training, matched_survey, band_offsets, selection)


@dataclass(frozen=True)
class SymmetricOffsetFit:
    """A survey's colour offsets from a training set, combined from fits in both directions.

    Galaxies outside the support of the other catalogue's mixture bias the offsets. Each catalogue is therefore fitted
    against the other, and the direction that uses the mixture of the broader population gets the larger weight.

    Attributes
    ----------
    colour_offsets, covariance
        Survey minus training, in magnitudes, and their covariance. Shapes (colours,) and (colours, colours).
    forward_fit
        The fit of the survey against the training set's mixtures.
    reverse_fit
        The fit of the training set against the survey's mixtures, or None unless it has the larger weight.
    reverse_excess_log_distance
        `GoodnessOfFit.excess_log_distance` of the reverse fit, or None if the survey is too small for that fit.
    colour_terms, colour_term_chi_squared
        The colour terms that were subtracted from the survey first, and their `ColourTermFit.chi_squared_per_galaxy`.
    """

    colour_offsets: Array
    covariance: Array
    forward_fit: OffsetFit
    reverse_fit: OffsetFit | None
    reverse_excess_log_distance: float | None
    colour_terms: ColourTerms | None = None
    colour_term_chi_squared: float = 0.0

    @classmethod
    def fit(
        cls,
        training: Galaxies,
        survey: Galaxies,
        reference_band_index: int,
        excess_noise: ExcessNoise,
        rng: np.random.Generator,
        initial_offsets: Array | None = None,
        detect_cuts: bool = True,
    ) -> Self | None:
        """Fit the offsets, alternating with noise matching and the detection of colour cuts.

        Parameters
        ----------
        training, survey
            The catalogues, in random row order.
        reference_band_index
            The band that measures brightness.
        excess_noise
            The survey's noise beyond its stated errors, which is added to the training set.
        rng
            Draws the noise and initialises the mixtures.
        initial_offsets
            Approximate band offsets in magnitudes, shape (bands,). Noise matching needs them, so if they are None, a
            preliminary fit estimates them.
        detect_cuts
            Whether to detect the colour cuts of either catalogue and apply them to both.

        Returns
        -------
        None if the catalogues have too few well-measured galaxies in a common selection.
        """
        build_pair = functools.partial(
            NoiseMatchedPair.from_catalogues,
            training,
            survey,
            reference_band_index,
            excess_noise,
            rng,
            detect_cuts=detect_cuts,
        )
        result = None
        if initial_offsets is None:
            if (pair := build_pair(np.zeros(survey.flux.shape[1]))) is None:
                return None
            result = cls._fit_pair(pair, FINAL_FIT_COUNT if pair.selection.excluded_fraction else 1, rng)
            if pair.selection.excluded_fraction and not result.is_significant:  # The cuts explain the difference.
                return result
            initial_offsets = result.band_offsets
        for remaining_iterations in reversed(range(COLOUR_CUT_ITERATIONS)):
            if (pair := build_pair(initial_offsets)) is None:
                break
            if not (pair.selection.excluded_fraction and remaining_iterations):
                return cls._fit_pair(pair, FINAL_FIT_COUNT, rng)
            result = cls._fit_pair(pair, 1, rng)
            initial_offsets = result.band_offsets
        return result

    @classmethod
    def _fit_pair(cls, pair: NoiseMatchedPair, n_fits: int, rng: np.random.Generator) -> Self:
        """Fit the residual offsets of `pair`, and add those that were already subtracted from its survey."""
        residual_fit = cls._fit_both_directions(pair.training, pair.survey, pair.selection, n_fits, rng)
        return replace(
            residual_fit,
            colour_offsets=residual_fit.colour_offsets - np.diff(pair.band_offsets[pair.selection.band_indices]),
        )

    @classmethod
    def _fit_both_directions(
        cls, training: Galaxies, survey: Galaxies, selection: CommonSelection, n_fits: int, rng: np.random.Generator
    ) -> Self:
        """Return the weighted mean of the forward and reverse fits, each of which uses `n_fits` mixtures."""
        fit_forward = functools.partial(OffsetFit.fit, training, survey, selection, rng.spawn(n_fits))
        if len(selection.select_indices(survey)) < MIN_REVERSE_FIT_ROWS:
            forward = fit_forward()
            return cls(forward.colour_offsets, forward.covariance, forward, None, None)
        fit_reverse = functools.partial(OffsetFit.fit, survey, training, selection, rng.spawn(n_fits))
        forward, reverse = run_concurrently(fit_forward, fit_reverse)
        reverse_goodness = GoodnessOfFit(
            reverse,
            ZeroPoints.from_uniform_offsets(selection.to_band_offsets(reverse.colour_offsets)).correct_photometry(
                training
            ),
            rng,
        )
        forward_weight = float(
            np.clip(
                0.5
                + 0.5
                * (forward.unmatched_training_fraction - reverse.unmatched_training_fraction)
                / DIRECTION_BLEND_WIDTH,
                0,
                1,
            )
        )
        discrepancy = forward.colour_offsets + reverse.colour_offsets
        if discrepancy @ forward.fisher_information @ discrepancy > MAX_FORWARD_REVERSE_CHI_SQUARED:
            forward_goodness = GoodnessOfFit(
                forward,
                ZeroPoints.from_uniform_offsets(selection.to_band_offsets(forward.colour_offsets)).correct_photometry(
                    survey
                ),
                rng,
            )
            forward_weight = float(forward_goodness.excess_log_distance < reverse_goodness.excess_log_distance)
        colour_offsets = forward_weight * forward.colour_offsets - (1 - forward_weight) * reverse.colour_offsets
        covariance = forward_weight * forward.covariance + (1 - forward_weight) * reverse.covariance
        return cls(
            colour_offsets,
            covariance,
            forward,
            reverse if forward_weight < 0.5 else None,
            reverse_goodness.excess_log_distance,
        )

    @property
    def band_offsets(self) -> Array:
        """The offset of each band in magnitudes, survey minus training."""
        return self.forward_fit.common_selection.to_band_offsets(self.colour_offsets)

    def refit_with_colour_terms(
        self,
        training: Galaxies,
        survey: Galaxies,
        reference_band_index: int,
        excess_noise: ExcessNoise,
        rng: np.random.Generator,
    ) -> Self:
        """Fit colour terms, subtract them from the survey, and fit the offsets again.

        Parameters
        ----------
        training, survey, reference_band_index, excess_noise, rng
            As for `fit`.

        Returns
        -------
        The new fit, whose covariance includes the error of the colour terms. It is `self` if the samples are too small,
        the terms are not significant, or the new fit fails or selects other bands.
        """
        if (
            min(len(self.forward_fit.corrected_survey_points), sum(map(len, self.forward_fit.held_out_galaxies)))
            < MIN_REVERSE_FIT_ROWS
        ):
            return self
        term_fit, selection = (
            ColourTermFit.from_offset_fit(self.reverse_fit or self.forward_fit),
            self.forward_fit.common_selection,
        )
        if not term_fit.chi_squared_per_galaxy:
            return self
        # Colour terms are small, so to first order the reverse direction only changes their sign.
        slope_coefficients = -term_fit.slope_coefficients if self.reverse_fit else term_fit.slope_coefficients
        selected_survey = survey[
            selection.select_indices(ZeroPoints.from_uniform_offsets(self.band_offsets).correct_photometry(survey))
        ]
        colour_terms = ColourTerms.from_slope_coefficients(slope_coefficients, selection.band_indices, selected_survey)
        refit = self.fit(
            training,
            apply_magnitude_offsets(survey, colour_terms.evaluate_offsets(survey)),
            reference_band_index,
            excess_noise,
            rng,
            self.band_offsets,
        )
        if refit is None or not np.array_equal(refit.forward_fit.common_selection.band_indices, selection.band_indices):
            return self
        covariance = refit.covariance + term_fit.compute_colour_covariance(self.forward_fit.corrected_survey_points)
        return replace(
            refit,
            covariance=covariance,
            colour_terms=colour_terms,
            colour_term_chi_squared=term_fit.chi_squared_per_galaxy,
        )

    @property
    def is_significant(self) -> bool:
        """Whether the offsets are more probably non-zero than zero."""
        return bool(OffsetPosterior.from_measurement(self.colour_offsets, self.covariance).colour_offsets.any())

    @functools.cached_property
    def posterior(self) -> OffsetPosterior:
        """The offsets to subtract, which are 0 if sampling error or a population difference can explain them."""
        posterior = OffsetPosterior.from_measurement(self.colour_offsets, self.covariance)
        if not posterior.colour_offsets.any():
            return posterior
        fit, sign = (self.reverse_fit, -1) if self.reverse_fit else (self.forward_fit, 1)
        return posterior if fit.improves_fit(sign * self.colour_offsets) else posterior.drop_offsets()

    @property
    def posterior_band_offsets(self) -> Array:
        """The offset of each band under `posterior`, in magnitudes, survey minus training."""
        return self.forward_fit.common_selection.to_band_offsets(self.posterior.colour_offsets) + 0.0

    @property
    def chi_squared_per_galaxy(self) -> float:
        """The χ² per galaxy of the offsets of `posterior`.

        Near 1, the offsets are as large as the error with which one galaxy measures them, and redshifts are biased.
        """
        offsets = self.posterior.colour_offsets
        return float(offsets @ self.forward_fit.fisher_information @ offsets)
