"""A training set that is simulated from the galaxy population, for a survey with too few spectra or none."""

from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from rail.afterburner.adaptation.messages import log_adaptation
from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.adaptation.sky_map_fit import fit_zero_point_map
from rail.afterburner.adaptation.survey_comparison import TrainingDomain, compare_survey
from rail.afterburner.errors import InputError
from rail.afterburner.io.adapted_table import build_adapted_table
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs
from rail.afterburner.io.missing_bands import compute_measured_band_mask
from rail.afterburner.io.outputs import AnnotatedTable
from rail.afterburner.io.photometry_reader import resolve_training_photometry_options
from rail.afterburner.io.sampling import draw_adaptation_sample
from rail.afterburner.io.settings import Settings
from rail.afterburner.photometry.bands import Bands
from rail.afterburner.training.adapted_rows import AdaptedRows
from rail.afterburner.training.labels import TrainingLabels, TrainingRows
from rail.afterburner.utils.arrays import Columns, take_rows
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.workflow.population_fitting import PopulationFitter, PopulationMisfitError, check_size_column

SIMULATED_TRAINING_ROW_COUNT = 5000
OPTIONS_REQUIRING_SPECTRA = {"band_columns", "for_survey", "secure_if", "weight_col", "redshift_err_col", "augment"}


def simulate_training_rows(
    fitter: PopulationFitter,
    survey_reader: GalaxyReader,
    spectra: TrainingRows | None,
    options: AdaptationOptions,
    row_count: int = SIMULATED_TRAINING_ROW_COUNT,
) -> AdaptedRows:
    """Fit the population to a survey, and draw training rows with that survey's photometry.

    Parameters
    ----------
    fitter
        The population and the filters.
    survey_reader
        The reader of the survey.
    spectra
        Spectra that are too few to train on, but still inform the population, or None.
    options
        The adaptation options.
    row_count
        The number of rows.
    """
    survey = draw_adaptation_sample(survey_reader, options)
    adaptation = Adaptation.create_unmeasured(len(fitter.bands), options.get_user_offsets(fitter.bands))
    if not adaptation.has_user_zero_points and len(survey):
        adaptation = replace(adaptation, survey_zero_points=fit_zero_point_map(survey, options).zero_points)
    try:
        fitted = fitter.fit_survey(survey, adaptation, spectra)
    except PopulationMisfitError as error:
        raise InputError(
            f"The galaxy population does not fit {survey_reader.inputs.catalogue.label}: {error}."
        ) from None
    galaxies, redshift = fitted.draw_galaxies(row_count, options.create_rng(RandomStream.POPULATION_ROWS))
    # The rows have the survey's zero points and noise already, so only its parts remain to be measured.
    domain = TrainingDomain(fitter.bands, galaxies, evaluate_classes=fitted.evaluate_classes)
    comparison = compare_survey(domain, survey, options, fit_global_shift=False)
    emulator = fitted.train_emulator(comparison.adaptation.class_prior)
    log_adaptation(comparison.adaptation, fitter.bands, is_simulated=True)
    return AdaptedRows(
        galaxies=galaxies,
        labels=TrainingLabels.from_redshifts(redshift, is_augmented=True),
        catalogue_indices=np.zeros(row_count, int),
        group_ids=np.arange(row_count),
        augmentation_weights=np.ones(row_count),
        importance_weights=comparison.importance_weights,
        selection_labels=np.zeros(row_count, np.int8),
        adaptation=comparison.adaptation,
        band_names=fitter.bands,
        population_emulator=emulator,
    )


def build_simulated_table(
    rows: AdaptedRows, reader: GalaxyReader, settings: Settings, columns: Columns
) -> AnnotatedTable:
    """Build the adapted table of simulated rows.

    Parameters
    ----------
    rows
        The result of `simulate_training_rows`.
    reader, settings
        The reader of the catalogue whose layout the table has, and its options.
    columns
        The columns of one spectrum, which every row copies so that the training options apply to it. It may be empty.
    """
    row_count, id_column = len(rows.labels), reader.inputs.id_column
    columns = take_rows(columns, np.zeros(row_count, int)) | ({id_column: np.arange(row_count)} if id_column else {})
    columns |= {name: np.full(row_count, np.nan) for name in reader.position_columns}
    return build_adapted_table(
        rows, columns, reader, Bands.fit(rows.galaxies, reader.photometry_reader.options), settings
    )


class SurveySimulator:
    """The simulation of a training set from a survey's photometry alone. The constructor validates the inputs.

    Parameters
    ----------
    survey
        The survey catalogue, as a table or file. Its redshifts are not read.
    settings
        The run's options.
    row_count
        The number of rows to simulate.

    Attributes
    ----------
    photometry_options
        The options of the bands. Their `excluded_bands` include those that the survey has measured in no row.
    population_fitter
        The population and the filters.
    """

    has_too_few_spectra = True

    def __init__(self, survey: Any, settings: Settings, row_count: int = SIMULATED_TRAINING_ROW_COUNT) -> None:
        for name in settings.user_options.keys() & OPTIONS_REQUIRING_SPECTRA:
            raise InputError(f"Option {name} has no effect without spectra. Leave it out.")
        inputs = open_inputs(survey, settings, tag="survey")

        def open_reader(band_settings: Settings) -> GalaxyReader:
            photometry_options = resolve_training_photometry_options(inputs.catalogue, band_settings)
            return GalaxyReader.create_with_optional_positions(inputs, photometry_options, band_settings)

        self._reader = open_reader(settings)
        is_measured, bands = compute_measured_band_mask(self._reader), self._reader.photometry_reader.options.bands
        if is_measured.any() and (missing_bands := np.array(bands)[~is_measured].tolist()):
            log.warning("The survey has no measurement in %s. Training excludes these bands.", ", ".join(missing_bands))
            settings = settings.exclude_bands(missing_bands)
            self._reader = open_reader(settings)
        self._settings, self._row_count = settings, row_count
        self.photometry_options = self._reader.photometry_reader.options
        if (fitter := PopulationFitter.from_settings(self.photometry_options.bands, settings)) is None:
            raise InputError(
                "Without spectra, the redshifts come from the galaxy population. Give the option filters, with one "
                "filter for each band, and do not set population to none."
            )
        check_size_column(self._reader, fitter)
        self.population_fitter = fitter

    def build_table(self) -> AnnotatedTable:
        """Fit the population, and return the adapted table of simulated rows."""
        options = self._settings.get_options(AdaptationOptions)
        with threadpool_limits(1):
            rows = simulate_training_rows(self.population_fitter, self._reader, None, options, self._row_count)
        return build_simulated_table(rows, self._reader, self._settings, {})
