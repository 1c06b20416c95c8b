"""The fit of the galaxy population to a survey and its spectra, and the training of its emulator."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rail.afterburner.adaptation.class_prior import QUASAR, STAR, ClassEvaluator, ClassPrior
from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.adaptation.thresholds import MIN_UNREPRESENTED_FRACTION
from rail.afterburner.adaptation.zero_points import ZeroPoints
from rail.afterburner.errors import InputError
from rail.afterburner.io.filters import find_filter_names, load_filter
from rail.afterburner.io.galaxy_reader import GalaxyReader
from rail.afterburner.io.models import load_population
from rail.afterburner.io.settings import Settings, SurveyColumnOptions
from rail.afterburner.networks.worker import call_in_worker
from rail.afterburner.photometry.bands import compute_fingerprints
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.population.classifier import ObjectClassifier
from rail.afterburner.population.emulator import PopulationEmulator
from rail.afterburner.population.emulator_training import fit_classifier, fit_emulator
from rail.afterburner.population.filters import FilterCurve, compute_response
from rail.afterburner.population.options import PopulationOptions
from rail.afterburner.population.parameters import Parameters, reorder_calibration
from rail.afterburner.population.point_sources import apply_survey_calibration
from rail.afterburner.population.pretrained import Population
from rail.afterburner.population.sample import ObservedCatalogue, fill_flux_errors
from rail.afterburner.population.simulation import GalaxySimulator, SurveyObservations
from rail.afterburner.population.spectral_fit import CalibratedPopulation
from rail.afterburner.population.survey_fit import FOLD_COUNT, SurveyFit, list_alternative_filters
from rail.afterburner.training.labels import TrainingRows
from rail.afterburner.training.stars import MAX_STELLAR_REDSHIFT
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.utils.threads import get_thread_count

MIN_POPULATION_BANDS, MIN_POPULATION_SURVEY_ROWS = 3, 50
MAX_POPULATION_FIT_ROWS = 30_000  # Per catalogue.
# The prior RMS difference in magnitudes between the zero points of the corrected survey and of the spectra.
MATCHED_ZERO_POINT_DIFFERENCE, SHIFTED_ZERO_POINT_DIFFERENCE = 0.002, 0.02
CLASSIFIER_EXAMPLE_FRACTION, MIN_OTHER_EXAMPLE_FRACTION = 0.25, 0.05  # Of the option `simulated_galaxies`.
MIN_CLASSIFIER_EXAMPLE_COUNT, MIN_FITTED_STAR_COUNT = 100_000, 30
FILTERS_HINT = "With the option filters, a galaxy population model supplements the spectra"


class PopulationMisfitError(InputError):
    """The population does not describe a survey."""


@dataclass(frozen=True)
class FittedPopulation:
    """The population that is fitted to one survey, with what is needed to train its emulator.

    Attributes
    ----------
    simulators
        Those of the survey's main class, as for `fit_emulator`. It is the quasars if `is_quasar_survey`.
    other_simulator
        That of the quasars, or of the galaxies if `is_quasar_survey`.
    observations, unobserved_mask
        The survey's noise, and the unobserved bands of its sample.
    """

    population: CalibratedPopulation
    simulators: list[GalaxySimulator]
    other_simulator: GalaxySimulator
    is_quasar_survey: bool
    classifier: ObjectClassifier
    observations: SurveyObservations
    unobserved_mask: Array
    fold_hashes: tuple[Array, ...]
    options: PopulationOptions

    @property
    def evaluate_classes(self) -> ClassEvaluator:
        """The classifier, for objects in the population's bands."""
        return functools.partial(self.classifier.evaluate_classes, self.population.bands)

    def train_emulator(self, class_prior: ClassPrior | None) -> PopulationEmulator:
        """Train the networks that give the PDFs of galaxies and of quasars.

        Parameters
        ----------
        class_prior
            The survey's fractions, which set the effort spent on quasars and their part of the redshift grid.
        """
        log.info("For this survey, %s", self.population.describe_fit())
        rng, example_count = self.options.create_rng(RandomStream.POPULATION_EMULATOR), self.options.simulated_galaxies
        fraction = float(class_prior.mean_fractions[QUASAR]) if class_prior else 0.0
        survey = self.observations.error_model, self.unobserved_mask
        main = fit_emulator(self.population, self.simulators, *survey, self.fold_hashes, example_count, rng)
        other_count = math.ceil(example_count * max(MIN_OTHER_EXAMPLE_FRACTION, np.sqrt(min(fraction, 1 - fraction))))
        other = fit_emulator(self.population, [self.other_simulator], *survey, (), other_count, rng)
        galaxies, quasars = (other, main) if self.is_quasar_survey else (main, other)
        quasar_redshifts = quasars.redshift_sample[: int(fraction * len(quasars.redshift_sample))]
        redshift_sample = np.append(quasar_redshifts, galaxies.redshift_sample[len(quasar_redshifts) :])
        return replace(galaxies, redshift_sample=redshift_sample, classifier=self.classifier, quasars=quasars)

    def draw_galaxies(self, row_count: int, rng: np.random.Generator) -> tuple[Galaxies, Array]:
        """Return simulated galaxies with the survey's noise, on the training set's zero points, and their redshifts.

        Parameters
        ----------
        row_count
            The number of galaxies.
        rng
            The random generator.
        """
        galaxies, zeta = self.simulators[0].draw_galaxies(row_count, rng)
        return galaxies, np.expm1(zeta).clip(min=2 * MAX_STELLAR_REDSHIFT)


@dataclass(frozen=True)
class PopulationFitter:
    """The pre-trained `population`, with the filters of the spectra and of the survey.

    Attributes
    ----------
    is_requested
        Whether the user set `filters` or `population`, so that a population that does not fit is an error.
    """

    population: Population
    bands: tuple[str, ...]
    filters: tuple[FilterCurve, ...]
    survey_filters: tuple[FilterCurve, ...] | None
    options: PopulationOptions
    is_requested: bool

    @classmethod
    def from_settings(cls, bands: tuple[str, ...], settings: Settings) -> Self | None:
        """Load the population and the filters. Return None if it is disabled, or the filters are unknown.

        Parameters
        ----------
        bands
            The names of the band columns.
        settings
            The run's options.
        """
        options = settings.get_options(PopulationOptions)
        if options.population == "none":
            return None
        survey_filters = (settings.get_options(SurveyColumnOptions).for_survey or {}).get("filters")
        if survey_filters is not None:
            survey_filters = (settings | {"filters": survey_filters}).get_options(PopulationOptions).filters
        names = find_filter_names(bands, options.filters, settings)
        is_requested = options.filters is not None or survey_filters is not None or options.population != "auto"
        if names is None or len(bands) < MIN_POPULATION_BANDS:
            if is_requested:
                raise InputError(f"The population needs the option filters, and {MIN_POPULATION_BANDS} or more bands.")
            log.info("The filters are unknown. %s, which helps most where they are few or bright", FILTERS_HINT)
            return None
        survey_names = names if survey_filters is None else find_filter_names(bands, survey_filters, settings)
        filters = tuple(map(load_filter, names))
        survey_curves = None if survey_names == names else tuple(map(load_filter, survey_names or ()))
        return cls(load_population(options.population), bands, filters, survey_curves, options, is_requested)

    def fit_survey(self, survey: Galaxies, adaptation: Adaptation, spectra: TrainingRows | None) -> FittedPopulation:
        """Fit the population and train its classifier, or raise `PopulationMisfitError`.

        Parameters
        ----------
        survey
            The survey's uncorrected sample, in random order.
        adaptation
            Its correction to the spectra's zero points, and its unrepresented objects.
        spectra
            Observed galaxies on their common zero points, or None. Rows with one of their `source_ids` share a fold.
        """
        log.info("Fitting the galaxy population")
        has_own_filters = self.survey_filters is not None or adaptation.survey_zero_points.colour_terms is not None
        objects, correction = self._prepare_survey(survey, adaptation, has_own_filters)
        survey = objects[self._draw_represented_rows(survey[: len(objects)], adaptation)]
        filters, rng = self.survey_filters or self.filters, self.options.create_rng(RandomStream.POPULATION_FIT)
        catalogue = ObservedCatalogue.from_galaxies(survey, filters)
        if len(catalogue.sample) < MIN_POPULATION_SURVEY_ROWS:
            raise PopulationMisfitError(
                f"only {len(catalogue.sample)} of its galaxies are well detected (minimum {MIN_POPULATION_SURVEY_ROWS})"
            )
        labelled, fold_indices, fold_hashes = self._prepare_spectra(
            spectra, None if has_own_filters else catalogue.band_order
        )
        is_shifted = adaptation.has_photometric_shift or adaptation.offset_covariance is None
        difference = SHIFTED_ZERO_POINT_DIFFERENCE if is_shifted else MATCHED_ZERO_POINT_DIFFERENCE
        arguments: dict[str, Any] = {"pretrained": self.population, "survey": catalogue, "spectra": labelled}
        arguments |= {
            "fold_indices": fold_indices,
            "zero_point_difference": None if has_own_filters else difference,
        }
        alternatives = list_alternative_filters(filters)
        arguments["alternative_responses"] = [
            compute_response([curves[index] for index in catalogue.band_order]) for curves in alternatives.values()
        ]
        arguments |= {"rng": rng, "thread_count": get_thread_count()}
        fit: SurveyFit = call_in_worker("rail.afterburner.population.fitting:fit_to_survey", arguments, {})
        if reason := fit.find_failure_reason(self.bands, list(alternatives), catalogue.band_order):
            raise PopulationMisfitError(reason)

        parameters, band_indices = fit.parameters, np.argsort(catalogue.band_order)
        other_class = self.population.parameters if fit.is_quasar_survey else self.population.quasars
        other_parameters = apply_survey_calibration(other_class, parameters)
        calibrated = CalibratedPopulation(
            self.bands,
            filters,
            reorder_calibration(other_parameters if fit.is_quasar_survey else parameters, band_indices),
            fit.prior_scale,
            len(fold_indices) if fit.fold_parameters else 0,
            has_own_filters,
        )
        observations = SurveyObservations.fit(survey, catalogue, correction)
        simulators = [GalaxySimulator(values, catalogue, observations) for values in (parameters, *fit.fold_parameters)]
        other = GalaxySimulator(other_parameters, catalogue, observations)
        galaxies, quasars = (other, simulators[0]) if fit.is_quasar_survey else (simulators[0], other)
        unobserved_mask, options = np.isnan(objects.flux), self.options

        def train_classifier(stars: Parameters) -> ObjectClassifier:
            return fit_classifier(
                self.bands,
                [galaxies, GalaxySimulator(stars, catalogue, observations), quasars],
                observations.error_model,
                unobserved_mask,
                max(math.ceil(CLASSIFIER_EXAMPLE_FRACTION * options.simulated_galaxies), MIN_CLASSIFIER_EXAMPLE_COUNT),
                options.create_rng(RandomStream.OBJECT_CLASSES),
            )

        stars = apply_survey_calibration(self.population.stars, parameters)
        classifier = train_classifier(stars)
        evidence = classifier.evaluate_classes(self.bands, correction.correct_photometry(objects))
        probabilities = ClassPrior.fit(evidence).compute_probabilities(evidence)[:, STAR]
        is_star = (probabilities > 0.5) & (rng.random(len(objects)) < probabilities)
        if is_star.sum() >= max(MIN_FITTED_STAR_COUNT, MIN_UNREPRESENTED_FRACTION * len(objects)):
            classifier = train_classifier(
                _fit_stellar_locus(stars, objects[is_star], filters, catalogue.band_order, rng)
            )
        fold_hashes = fold_hashes if fit.fold_parameters else ()
        return FittedPopulation(
            calibrated,
            simulators,
            other,
            fit.is_quasar_survey,
            classifier,
            observations,
            unobserved_mask,
            fold_hashes,
            options,
        )

    def _draw_represented_rows(self, survey: Galaxies, adaptation: Adaptation) -> Array | slice:
        """Return the rows that are not of a kind which the spectra lack. The others would bias the zero points."""
        if (unrepresented := adaptation.unrepresented_population) is None:
            return slice(None)
        rng = self.options.create_rng(RandomStream.POPULATION_FIT, 1)
        return unrepresented.draw_represented_rows(adaptation.survey_zero_points.correct_photometry(survey), rng)

    def _prepare_survey(
        self, survey: Galaxies, adaptation: Adaptation, has_own_filters: bool
    ) -> tuple[Galaxies, ZeroPoints]:
        """Return the sample to which the filters apply, and the rest of its correction to the spectra's zero points."""
        survey, zero_points = survey[:MAX_POPULATION_FIT_ROWS], adaptation.survey_zero_points
        if not has_own_filters:
            return zero_points.correct_photometry(survey), ZeroPoints.from_uniform_offsets(np.zeros(len(self.bands)))
        relative = replace(zero_points, offsets=zero_points.offsets - zero_points.offsets[0], colour_terms=None)
        correction = ZeroPoints.from_uniform_offsets(zero_points.offsets[0], zero_points.colour_terms)
        return relative.correct_photometry(survey), correction

    def _prepare_spectra(
        self, spectra: TrainingRows | None, band_order: Array | None
    ) -> tuple[ObservedCatalogue | None, Array, tuple[Array, ...]]:
        """Return the spectra that the likelihood can use, their folds, and the magnitude hashes of each fold."""
        if spectra is None or len(spectra.labels) < FOLD_COUNT:
            return None, np.empty(0, int), ()
        hashes = compute_fingerprints(spectra.galaxies).magnitude_hashes
        groups = np.unique(hashes if spectra.source_ids is None else spectra.source_ids, return_inverse=True)[1]
        fold_indices = (
            self.options.create_rng(RandomStream.POPULATION_FOLDS).permutation(groups.max() + 1)[groups] % FOLD_COUNT
        )
        rows = np.argsort(hashes)[:MAX_POPULATION_FIT_ROWS]
        catalogue = ObservedCatalogue.from_galaxies(
            spectra.galaxies[rows],
            self.filters,
            spectra.labels.redshift[rows],
            band_order,
        )
        fitted_folds = fold_indices[rows][catalogue.sample.row_indices]
        if len(np.unique(fitted_folds)) < FOLD_COUNT:
            return None, np.empty(0, int), ()
        return catalogue, fitted_folds, tuple(np.unique(hashes[fold_indices == index]) for index in range(FOLD_COUNT))


def _fit_stellar_locus(
    parameters: Parameters, stars: Galaxies, filters: Sequence[FilterCurve], band_order: Array, rng: np.random.Generator
) -> Parameters:
    """Fit the stars' `parameters` to a survey's `stars`. Their calibration is in `band_order`, before and after."""
    # Stars may saturate in the survey's reference band, so theirs is the one in which most are well measured.
    indices = np.argsort(-np.sum(stars.flux > 10 * fill_flux_errors(stars), axis=0)[band_order], kind="stable")
    catalogue = ObservedCatalogue.from_galaxies(stars, filters, np.zeros(len(stars)), band_order[indices])
    if not len(catalogue.sample):
        return parameters
    arguments = {"parameters": reorder_calibration(parameters, indices), "stars": catalogue, "rng": rng}
    fitted = call_in_worker("rail.afterburner.population.fitting:fit_to_stars", arguments, {})
    return reorder_calibration(fitted, np.argsort(indices))


def check_size_column(survey_reader: GalaxyReader, fitter: PopulationFitter | None) -> None:
    """Raise `InputError` if the option `size_col` is set, but the survey lacks it or no population is used.

    Parameters
    ----------
    survey_reader, fitter
        The reader of the survey, and the population or None.
    """
    if (name := survey_reader.photometry_reader.options.size_col) in (None, "none"):
        return
    if fitter is None:
        raise InputError("Option size_col needs the population, whose classes it separates. Give the option filters.")
    survey_reader.inputs.catalogue.require_column(str(name), "size_col")
