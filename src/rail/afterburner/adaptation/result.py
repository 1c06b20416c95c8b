"""The result of adapting to a survey, which is stored with the model."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.class_prior import ClassPrior
from rail.afterburner.adaptation.fast_shift_test import FastShiftTest
from rail.afterburner.adaptation.goodness_of_fit import ExcessNoise
from rail.afterburner.adaptation.noise_model import SurveyNoiseModel
from rail.afterburner.adaptation.second_calibration import SecondCalibration
from rail.afterburner.adaptation.unrepresented_population import UnrepresentedPopulation
from rail.afterburner.adaptation.zero_points import ZeroPoints
from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies
from rail.afterburner.utils.arrays import Array


@dataclass(frozen=True)
class AdaptationDiagnostics:
    """Statistics of a survey that the log and the report show in addition to its correction.

    Attributes
    ----------
    row_count, digest
        The number of survey galaxies that were measured, and a hash of their photometry and the options.
    covered_fraction
        The fraction of them that is within the training support in magnitude and colour.
    effective_sample_size
        The effective sample size of the importance-weighted training set.
    limiting_magnitudes
        The 5σ depth of each band in the training set and in the survey, as (2, bands).
    colour_edges, colour_counts
        Histograms of the adjacent colours, as (colours, edges) and (3, colours, bins), for the weighted training set,
        the uncorrected survey and the corrected survey.
    augmented_row_count
        The number of rows that augmentation added to the training set.
    residual_offsets
        The survey's offsets after the model's correction, in magnitudes, if they were too small to justify updating the
        model.
    sample_digest, sample_seed
        The result of `compute_sample_digest`, and the seed of the sample. They identify the survey under any options.
    shift_test
        The shift test of the corrected survey, which any part of that survey passes.
    """

    row_count: int
    digest: str
    covered_fraction: float
    effective_sample_size: float
    limiting_magnitudes: Array
    colour_edges: Array
    colour_counts: Array
    augmented_row_count: int = 0
    residual_offsets: Array | None = None
    sample_digest: str = ""
    sample_seed: int = 0
    shift_test: FastShiftTest | None = None


@dataclass(frozen=True, eq=False)
class Adaptation:
    """The correction of a survey's photometry, and the degradation that matches the training galaxies to it.

    Attributes
    ----------
    survey_zero_points, field_zero_points
        The zero points of the survey, and those of the training fields relative to each other.
    has_user_zero_points
        Whether the user specified the survey's zero points, which are then never overridden.
    offset_covariance
        The covariance of the survey's global offsets, as (bands, bands). None if they were not measured.
    relative_offset_error
        The RMS error of the global offsets, divided by the error of an estimate from a single galaxy.
    noise_model, excess_noise
        The survey's reported errors, if its depth is matched, and its noise in excess of them.
    diagnostics
        None if no survey was measured.
    failure_reason
        Why no accuracy is guaranteed for this survey, which was accepted only because of the option `insist`.
    second_calibration
        The offsets of a part of the survey that cannot be corrected, which `degrade_photometry` reproduces.
    unrepresented_population
        The survey's objects of a kind that the spectra lack, whose confidence is lowered.
    ignored_features
        The extra features that the survey lacks or measures differently, which are treated as missing.
    class_prior
        The survey's fractions of stars and quasars, if the model has a population.
    """

    survey_zero_points: ZeroPoints
    field_zero_points: ZeroPoints
    has_user_zero_points: bool = False
    offset_covariance: Array | None = None
    relative_offset_error: float = 0.0
    noise_model: SurveyNoiseModel | None = None
    excess_noise: ExcessNoise = field(default_factory=ExcessNoise)
    diagnostics: AdaptationDiagnostics | None = None
    failure_reason: str | None = None
    second_calibration: SecondCalibration | None = None
    unrepresented_population: UnrepresentedPopulation | None = None
    ignored_features: tuple[str, ...] = ()
    class_prior: ClassPrior | None = None

    @classmethod
    def create_unmeasured(cls, band_count: int, offsets: Array | None = None) -> Self:
        """Create an adaptation that applies only the user's offsets, if any.

        Parameters
        ----------
        band_count
            The number of bands.
        offsets
            The user's offsets in magnitudes (survey minus training), as (bands,), or None.
        """
        zero_offsets = ZeroPoints.from_uniform_offsets(np.zeros(band_count))
        return (
            cls(zero_offsets, zero_offsets)
            if offsets is None
            else cls(ZeroPoints.from_uniform_offsets(offsets), zero_offsets, has_user_zero_points=True)
        )

    @property
    def has_correction(self) -> bool:
        """Whether any galaxy's photometry is changed, in the survey or in a training field."""
        return bool(
            self.survey_zero_points.corrected_band_mask.any() or self.field_zero_points.corrected_band_mask.any()
        )

    @property
    def has_added_noise(self) -> bool:
        """Whether `degrade_photometry` changes the photometry."""
        is_shallower = self.noise_model is not None and (self.noise_model.depth_change_signs > 0).any()
        has_random_offsets = self.relative_offset_error or self.second_calibration
        return bool(is_shallower or self.excess_noise != ExcessNoise() or has_random_offsets)

    @property
    def has_photometric_shift(self) -> bool:
        """Whether the survey's objects or their photometry differ systematically from the training set's, or may."""
        return bool(
            self.survey_zero_points.offsets[0].any()
            or self.survey_zero_points.colour_terms
            or self.excess_noise != ExcessNoise()
            or self.relative_offset_error
            or self.second_calibration
            or self.unrepresented_population
            or self.is_contaminated
        )

    @property
    def is_contaminated(self) -> bool:
        """Whether the survey has a significant number of stars, or of quasars that the training set lacks."""
        return self.class_prior is not None and self.class_prior.is_contaminated

    @property
    def has_subsample_corrections(self) -> bool:
        """Whether some of the survey's files, objects or extra features are treated differently from the rest."""
        subpopulation = self.second_calibration or self.unrepresented_population or self.is_contaminated
        return bool(self.survey_zero_points.file_offsets or subpopulation or self.ignored_features)

    @property
    def offset_errors(self) -> Array:
        """The standard errors of the survey's global offsets in magnitudes, or 0 for a band that was not measured."""
        return (
            np.zeros(self.survey_zero_points.offsets.shape[1])
            if self.offset_covariance is None
            else np.sqrt(np.diag(self.offset_covariance))
        )

    def select_bands(self, band_indices: Array) -> Self:
        """Return this adaptation for a subset or permutation of the bands, without its diagnostics.

        Parameters
        ----------
        band_indices
            The bands to keep, in their new order.
        """
        return replace(
            self,
            survey_zero_points=self.survey_zero_points.select_bands(band_indices),
            field_zero_points=self.field_zero_points.select_bands(band_indices),
            offset_covariance=None
            if self.offset_covariance is None
            else self.offset_covariance[np.ix_(band_indices, band_indices)],
            noise_model=self.noise_model and self.noise_model.select_bands(band_indices),
            diagnostics=None,
            second_calibration=self.second_calibration and self.second_calibration.select_bands(band_indices),
            unrepresented_population=self.unrepresented_population
            and self.unrepresented_population.select_bands(band_indices),
        )

    def compute_residual_offsets(self, applied_adaptation: "Adaptation", survey: Galaxies) -> Array:
        """Compute the offsets in magnitudes that remain after another adaptation's correction, as (rows, bands).

        Parameters
        ----------
        applied_adaptation
            The adaptation whose offsets are subtracted from this one's.
        survey
            The uncorrected galaxies.
        """
        applied_offsets = applied_adaptation.survey_zero_points.evaluate_offsets(survey)
        return np.asarray(self.survey_zero_points.evaluate_offsets(survey) - applied_offsets)

    def apply_user_offsets(self, offsets: Array | None) -> Self:
        """Return this adaptation with the user's zero points for the survey.

        Parameters
        ----------
        offsets
            The survey's magnitudes minus the training set's, shape (bands,). None returns the adaptation unchanged.
        """
        if offsets is None:
            return self
        zero_points = self.create_unmeasured(len(offsets), offsets).survey_zero_points
        return replace(self, survey_zero_points=zero_points, has_user_zero_points=True)

    def get_effective_adaptation(self) -> "Adaptation | None":
        """Return this adaptation without its diagnostics, or None if it affects no result."""
        has_depth_change = self.noise_model is not None and self.noise_model.depth_change_signs.any()
        corrects_photometry = self.has_correction or self.has_user_zero_points
        affects_rows = self.unrepresented_population or self.class_prior or self.ignored_features or self.failure_reason
        return (
            replace(self, diagnostics=None)
            if corrects_photometry or has_depth_change or self.has_added_noise or affects_rows
            else None
        )

    def degrade_photometry(self, galaxies: Galaxies, rng: np.random.Generator) -> Galaxies:
        """Return training galaxies with the survey's noise.

        Each galaxy also gets an independent offset drawn from `offset_covariance`, so the calibration and the accuracy
        limits are marginalised over the zero-point error.

        Parameters
        ----------
        galaxies
            Training galaxies, corrected to the fields' common zero points.
        rng
            The random generator for the noise.
        """
        if self.noise_model is not None:
            galaxies = self.noise_model.degrade_photometry(galaxies, rng)
        galaxies = self.excess_noise.add_noise(galaxies, rng)
        if self.second_calibration is not None:
            galaxies = self.second_calibration.add_offsets(galaxies, rng)
        if self.offset_covariance is not None and self.relative_offset_error:
            eigenvalues, eigenvectors = np.linalg.eigh(self.offset_covariance)
            offsets = rng.standard_normal(galaxies.flux.shape) @ (eigenvectors * np.sqrt(eigenvalues.clip(min=0))).T
            galaxies = replace(galaxies, flux=galaxies.flux * np.exp(offsets / POGSON_FACTOR))
        return galaxies
