"""Adaptation of a spectroscopic training catalogue to a survey."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from rail.afterburner.adaptation.messages import format_rejection_message, log_adaptation
from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.adaptation.survey_comparison import SurveyComparison
from rail.afterburner.augmentation.options import SEDMatchOptions
from rail.afterburner.augmentation.row_adapter import RowAdapter
from rail.afterburner.augmentation.rows import AugmentedRows
from rail.afterburner.augmentation.simulated_rows import select_simulated_rows
from rail.afterburner.augmentation.target_count import check_target_count
from rail.afterburner.errors import InputError
from rail.afterburner.estimators.tpz.augmentation_trial import MIN_AUGMENTATION_RATIO, is_augmentation_beneficial
from rail.afterburner.io import adapted_catalogue
from rail.afterburner.io.adapted_table import build_adapted_table
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs
from rail.afterburner.io.missing_bands import find_missing_bands
from rail.afterburner.io.outputs import AnnotatedTable
from rail.afterburner.io.positions import PositionOptions, find_unrecognized_positions, report_missing_positions
from rail.afterburner.io.sampling import draw_adaptation_sample, draw_bottom_k_sample
from rail.afterburner.io.settings import Settings, SurveyColumnOptions
from rail.afterburner.io.training_reader import LabelOptions, TrainingReader
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.population.options import PopulationOptions
from rail.afterburner.training.adapted_rows import AdaptedRows
from rail.afterburner.training.labels import TrainingRows
from rail.afterburner.training.training_set import TrainingSet, is_valid_redshift
from rail.afterburner.training.validation import MIN_TRAINING_GALAXIES
from rail.afterburner.utils.arrays import make_row_slices, take_rows
from rail.afterburner.utils.options import Options, option
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.workflow.population_fitting import (
    FILTERS_HINT,
    FittedPopulation,
    PopulationFitter,
    PopulationMisfitError,
    check_size_column,
)
from rail.afterburner.workflow.simulated_training import (
    SIMULATED_TRAINING_ROW_COUNT,
    SurveySimulator,
    build_simulated_table,
    simulate_training_rows,
)


@dataclass(frozen=True, kw_only=True)
class AugmentOptions(Options):
    """The option that enables augmentation of the training set."""

    augment: bool | None = option(
        None,
        "Add SED-matched rows where the spectra under-represent the survey. Unset: only if that improves a trial "
        "forest or the spectra cover under half of the survey, and never with preset paper. With a population, "
        "unset adds its simulated rows instead.",
    )


ADAPTER_OPTION_GROUPS: tuple[type[Options], ...] = (
    AdaptationOptions,
    AugmentOptions,
    PopulationOptions,
    SEDMatchOptions,
    PhotometryOptions,
    LabelOptions,
    PositionOptions,
    SurveyColumnOptions,
    CatalogueOptions,
)


class TrainingSetAdapter:
    """The adaptation of a training catalogue to a survey. The constructor opens and validates the inputs.

    Parameters
    ----------
    spectra
        The spectroscopic catalogue, as a table or file.
    survey
        The survey catalogue, as a table or file. Its redshifts are not read.
    settings
        The run's options.

    Attributes
    ----------
    photometry_options
        The options of the adapted bands. Their `excluded_bands` include those that the survey lacks.
    population_fitter
        The population and the filters, or None if no population is used.
    """

    def __init__(self, spectra: Any, survey: Any, settings: Settings) -> None:
        self._augment_option = settings.get_options(AugmentOptions).augment
        self._match_options = settings.get_options(SEDMatchOptions)
        self._spectra_reader = TrainingReader(spectra, settings, tag="spec")
        if adapted_catalogue.is_adapted(self._spectra_reader.inputs.catalogue):
            raise InputError(
                f"{self._spectra_reader.inputs.catalogue.label} is adapted already. Give the original spectra."
            )
        if missing_bands := find_missing_bands(self._spectra_reader, survey, settings):
            log.warning("The survey has no measurement in %s. Training excludes these bands.", ", ".join(missing_bands))
            settings = settings.exclude_bands(missing_bands)
            self._spectra_reader = TrainingReader(spectra, settings, tag="spec")
        self._options = settings.get_options(AdaptationOptions)
        self.photometry_options = self._spectra_reader.galaxy_reader.photometry_reader.options
        self._options.get_user_offsets(self.photometry_options.bands)
        survey_settings = settings.to_survey_settings()
        self._survey_reader = GalaxyReader.create_with_optional_positions(
            open_inputs(survey, survey_settings, tag="survey"), self.photometry_options, survey_settings
        )
        self._settings = settings
        self.population_fitter = PopulationFitter.from_settings(self.photometry_options.bands, settings)
        check_size_column(self._survey_reader, self.population_fitter)

    @functools.cached_property
    def has_too_few_spectra(self) -> bool:
        """Whether the spectra are too few to train on, so that `build_table` simulates the training set instead."""
        reader = self._spectra_reader
        return self.population_fitter is not None and (
            is_valid_redshift(reader.inputs.catalogue.read_training_redshifts(reader.inputs.options)).sum()
            < MIN_TRAINING_GALAXIES
        )

    @functools.cached_property
    def _survey_sample(self) -> Galaxies:
        return draw_adaptation_sample(self._survey_reader, self._options)

    def adapt_rows(self) -> AdaptedRows:
        """Measure the survey, and return the degraded, weighted and possibly augmented training rows."""
        return self._adapt_training_set(self._spectra_reader.read())

    def build_table(
        self, rows: AdaptedRows | None = None, carried_columns: Sequence[str] | None = None
    ) -> AnnotatedTable:
        """Build the adapted training catalogue, for a file or another stage.

        Parameters
        ----------
        rows
            The result of `adapt_rows`. If None, it is computed here.
        carried_columns
            Additional columns of the spectra to copy to the table, or None for all numeric columns.
        """
        if self.has_too_few_spectra:
            return self._build_simulated_table()
        reader = self._spectra_reader
        training, stored_columns = reader.read_with_columns(carried_columns)
        rows = rows or self._adapt_training_set(training)
        if reader.inputs.id_column != "object_id":
            del stored_columns["object_id"]
        order = np.argsort(training.catalogue_indices)
        source_indices = order[np.searchsorted(training.catalogue_indices, rows.catalogue_indices, sorter=order)]
        source_columns = take_rows(stored_columns, source_indices)
        return build_adapted_table(rows, source_columns, reader.galaxy_reader, training.bands, self._settings)

    def _build_simulated_table(self) -> AnnotatedTable:
        assert self.population_fitter is not None
        spectra, columns = self._spectra_reader.read_valid_rows()
        if not len(spectra.labels):
            raise InputError(
                f"{self._spectra_reader.inputs.catalogue.label} has no valid redshift. Check redshift_col and "
                "secure_if, or give no spectra."
            )
        with threadpool_limits(1):
            rows = simulate_training_rows(self.population_fitter, self._survey_reader, spectra, self._options)
        return build_simulated_table(rows, self._spectra_reader.galaxy_reader, self._settings, columns)

    def _adapt_training_set(self, training: TrainingSet) -> AdaptedRows:
        options, catalogue = self._options, self._spectra_reader.inputs.catalogue
        if options.zero_point_map and find_unrecognized_positions(catalogue):
            report_missing_positions(catalogue, "The spectra are treated as one field.")
        with threadpool_limits(1):
            adapter = RowAdapter(training, self._survey_sample, options)
            comparison = adapter.compare_survey()
            population = self._fit_population(adapter, comparison)
            if population is None:
                rows = self._adapt_with_sed_matching(adapter, comparison)
            else:
                rows = self._adapt_with_population(adapter, comparison, population)
        log_adaptation(rows.adaptation, self.photometry_options.bands)
        return rows

    def _check_comparison(self, comparison: SurveyComparison) -> None:
        if (failure_reason := comparison.adaptation.failure_reason) and not self._options.insist:
            message = format_rejection_message(self._survey_reader.inputs.catalogue.label, failure_reason)
            lacks_population = comparison.lacks_coverage and self.population_fitter is None
            raise InputError(f"{message} {FILTERS_HINT}." if lacks_population else message)

    def _fit_population(self, adapter: RowAdapter, comparison: SurveyComparison) -> FittedPopulation | None:
        """Return the fitted population, or None if there is none or if the default one does not fit."""
        fitter, training = self.population_fitter, adapter.training
        is_recoverable = comparison.lacks_coverage and self._augment_option is not False
        if fitter is None or (comparison.adaptation.failure_reason and not is_recoverable):
            return None
        is_observed = training.labels.is_observed
        galaxies = replace(adapter.homogenized_galaxies, unadapted_source=training.galaxies)
        spectra = TrainingRows(galaxies, training.labels, training.group_ids)[np.flatnonzero(is_observed)]
        try:
            return fitter.fit_survey(self._survey_sample, comparison.adaptation, spectra)
        except PopulationMisfitError as error:
            message = f"The galaxy population does not fit {self._survey_reader.inputs.catalogue.label}: {error}."
            if fitter.is_requested:
                raise InputError(f"{message} Or set population to none.") from None
            log.warning("%s Only the spectra are used.", message)
            return None

    def _adapt_with_population(
        self, adapter: RowAdapter, comparison: SurveyComparison, population: FittedPopulation
    ) -> AdaptedRows:
        """Return the adapted rows, with simulated rows where the spectra are sparse."""
        rng = self._options.create_rng(RandomStream.POPULATION_ROWS)
        galaxies, redshift = population.draw_galaxies(SIMULATED_TRAINING_ROW_COUNT, rng)
        classified = adapter.classify_survey(comparison, galaxies, population.evaluate_classes)
        is_unchanged = replace(classified, applied=comparison.adaptation).are_zero_points_unchanged
        if classified.adaptation.is_contaminated and not is_unchanged:  # Stars biased the first zero points.
            population = self._fit_population(adapter, classified) or population
            galaxies, redshift = population.draw_galaxies(SIMULATED_TRAINING_ROW_COUNT, rng)
        self._check_comparison(classified)
        emulator = population.train_emulator(classified.adaptation.class_prior)
        rows = replace(adapter.adapt_rows(classified), population_emulator=emulator)
        if self._augment_option is False:
            return rows
        if self._augment_option and (matched_rows := self._generate_rows(adapter, rows.adaptation)):
            return adapter.append_rows(rows, matched_rows, self._match_options.keep_real)
        simulated_rows = select_simulated_rows(adapter.training, galaxies, redshift, rng)
        return adapter.append_rows(rows, simulated_rows) if len(simulated_rows.labels) else rows

    def _adapt_with_sed_matching(self, adapter: RowAdapter, comparison: SurveyComparison) -> AdaptedRows:
        """Return the adapted rows, with SED-matched rows if they are requested, are needed or help."""
        is_trial_requested = self._augment_option is None and self._options.preset != "paper"
        must_augment = bool(self._augment_option)
        if comparison.lacks_coverage and (must_augment or is_trial_requested):
            trial_rows = self._generate_rows(adapter, comparison.adaptation)
            comparison = adapter.compare_survey(trial_rows.galaxies) if trial_rows else comparison
            must_augment |= not comparison.adaptation.failure_reason
        self._check_comparison(comparison)
        rows = adapter.adapt_rows(comparison)
        is_measured = rows.adaptation.diagnostics is not None and not rows.adaptation.failure_reason
        if must_augment and (generated_rows := self._generate_rows(adapter, rows.adaptation)):
            return adapter.append_rows(rows, generated_rows, self._match_options.keep_real)
        if is_trial_requested and is_measured and adapter.training.labels.is_observed.all():
            return self._augment_if_beneficial(adapter, rows)
        return rows

    def _augment_if_beneficial(self, adapter: RowAdapter, rows: AdaptedRows) -> AdaptedRows:
        """Return `rows` with augmented rows if `is_augmentation_beneficial`, and otherwise unchanged."""
        generated_rows = self._generate_rows(adapter, rows.adaptation)
        if generated_rows is None or len(generated_rows.labels) < MIN_AUGMENTATION_RATIO * len(rows.labels):
            return rows
        combined_rows, training = adapter.append_rows(rows, generated_rows), adapter.training
        source_indices = np.append(np.arange(len(training)), generated_rows.donor_indices)
        sources = replace(combined_rows.galaxies, weights=training.weights[source_indices])
        trial_set = TrainingSet.from_rows(
            combined_rows.to_training_rows(sources), self.photometry_options, training.provenance
        )
        return combined_rows if is_augmentation_beneficial(trial_set, self._options.seed) else rows

    def _generate_rows(self, adapter: RowAdapter, adaptation: Adaptation) -> AugmentedRows | None:
        """Match the homogenized training galaxies to the corrected survey."""
        targets, options, reader = self._survey_sample, self._match_options, self._survey_reader
        # The adaptation sample suffices to fill the gaps. Only a larger explicit request reads the survey again.
        requested_count = options.n_samples or (0 if options.fill_gaps else len(reader.inputs))
        check_target_count(requested_count)
        if requested_count > len(targets):
            rng = options.create_rng(RandomStream.SED_MATCH_TARGETS)
            targets, _ = draw_bottom_k_sample(reader, make_row_slices(len(reader.inputs)), requested_count, rng)
        if not len(targets):
            raise InputError(f"{reader.inputs.catalogue.label} has no galaxy with a detected band to match.")
        donors = replace(adapter.training, galaxies=adapter.homogenized_galaxies)
        return AugmentedRows.generate_rows(donors, adaptation.survey_zero_points.correct_photometry(targets), options)


def create_adapter(spectra: Any, survey: Any, settings: Settings) -> TrainingSetAdapter | SurveySimulator:
    """Return the builder of a survey's training set.

    Parameters
    ----------
    spectra, survey, settings
        As for `TrainingSetAdapter`. If `spectra` is None, the training set is simulated.
    """
    return SurveySimulator(survey, settings) if spectra is None else TrainingSetAdapter(spectra, survey, settings)
