"""Detection of the training bands that a survey lacks altogether."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from rail.afterburner.errors import find_closest_names
from rail.afterburner.io import rubin
from rail.afterburner.io.catalogue import Catalogue
from rail.afterburner.io.formats import MultiFileCatalogue
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs
from rail.afterburner.io.sampling import MAX_SURVEY_READ_ROWS, make_evenly_spaced_slices
from rail.afterburner.io.settings import Settings, SurveyColumnOptions
from rail.afterburner.io.training_reader import TrainingReader
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.utils.arrays import Array

MIN_MISSPELLING_SIMILARITY = 0.8
MIN_PRESENT_BANDS = 2  # A survey with fewer of the training columns probably follows another naming convention.
NAME_TOKEN_PATTERN = re.compile(r"mag|flux|(?:(?!mag|flux)[a-z0-9])+")


def find_missing_bands(spectra_reader: TrainingReader, survey: Any, settings: Settings) -> list[str]:
    """Return the training bands that a survey has no column for, or has measured in no row.

    An absent column that may be misnamed raises `InputError`, as it does for any other reader. If the survey has
    measured no band, the result is empty.

    Parameters
    ----------
    spectra_reader
        The reader of the training catalogue.
    survey
        The survey catalogue, as a table or file.
    settings
        The run's options.
    """
    options, settings = spectra_reader.galaxy_reader.photometry_reader.options, settings.to_survey_settings()
    inputs = open_inputs(survey, settings, tag="survey")
    aliases = settings.get_options(SurveyColumnOptions).band_columns or {}
    absent_bands = _find_absent_bands(inputs.catalogue, spectra_reader.inputs.catalogue, options, aliases)
    reader = GalaxyReader(inputs, options, settings | {"band_columns": aliases | dict.fromkeys(absent_bands)})
    is_measured = compute_measured_band_mask(reader)
    return [band for band, is_kept in zip(options.bands, is_measured, strict=True) if is_measured.any() and not is_kept]


def _find_absent_bands(
    survey: Catalogue, spectra: Catalogue, options: PhotometryOptions, user_aliases: dict[str, str | None]
) -> list[str]:
    """Return the bands for which `survey` has no value column, no error column and no column of a similar name."""
    aliases = rubin.get_column_aliases(survey, options.bands, options.err_bands) | user_aliases
    files = survey.schema_representatives.values() if isinstance(survey, MultiFileCatalogue) else [survey]

    def is_present(name: str) -> bool:
        column = aliases.get(name, name)
        return column is not None and any(
            file.has_column(column) or file.has_column(column.partition("[")[0]) for file in files
        )

    if sum(map(is_present, options.bands)) < MIN_PRESENT_BANDS:
        return []
    unknown_columns = [
        name
        for file in files
        for name in file.column_names
        if not spectra.has_column(name) and name not in aliases.values()
    ]
    return [
        band
        for index, band in enumerate(options.bands)
        if band not in aliases
        and not any(map(is_present, (band, *options.err_bands[index : index + 1])))
        and not _has_similar_name(band, options.bands, unknown_columns)
    ]


def _has_similar_name(band: str, bands: Sequence[str], column_names: Sequence[str]) -> bool:
    """Test whether a column may be `band` misspelt, or names its filter, as `umag` does for `mag_u_lsst`."""

    def split_tokens(name: str) -> set[str]:
        return set(NAME_TOKEN_PATTERN.findall(name.lower()))

    filter_tokens = split_tokens(band) - set.intersection(*map(split_tokens, bands))
    return bool(find_closest_names(band, column_names, cutoff=MIN_MISSPELLING_SIMILARITY)) or any(
        filter_tokens & split_tokens(name) for name in column_names
    )


def compute_measured_band_mask(reader: GalaxyReader) -> Array:
    """Return whether each band has a measurement in any of up to `MAX_SURVEY_READ_ROWS` rows, shape (bands,).

    Parameters
    ----------
    reader
        The reader of the survey.
    """
    photometry_reader = reader.photometry_reader
    has_column = np.array([band is not None for band in photometry_reader.bands])
    is_measured = np.zeros_like(has_column)
    slices = make_evenly_spaced_slices(len(reader.inputs), MAX_SURVEY_READ_ROWS)
    for chunk in reader.inputs.iter_chunks(reader.required_columns, slices, with_pdfs=False):
        galaxies = reader.decode_galaxies(chunk)
        has_value = ~np.isnan(galaxies.flux)
        if np.isnan(photometry_reader.options.nondetect_val):  # An empty column then decodes as non-detections.
            has_value &= (galaxies.flux != 0) | np.isfinite(galaxies.flux_errors)
        is_measured |= has_value.any(axis=0)
        if is_measured[has_column].all():
            break
    return is_measured
