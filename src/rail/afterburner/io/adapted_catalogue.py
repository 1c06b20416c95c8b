"""The extra columns and attributes of a training catalogue that is adapted to a survey.

Its band columns hold the adapted photometry, for any estimator to read. This package's estimators read the extra
columns instead, which also hold the measured photometry. A model uses that to identify its training galaxies and to
draw new noise realisations.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

import numpy as np

from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.errors import InputError
from rail.afterburner.io.catalogue import Catalogue
from rail.afterburner.io.models import deserialize_component, serialize_component
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.population.emulator import PopulationEmulator
from rail.afterburner.training.adapted_rows import AdaptedRows
from rail.afterburner.training.labels import TrainingLabels, TrainingRows
from rail.afterburner.training.stars import StarSample
from rail.afterburner.utils.arrays import Array, Columns, iterate_slices

GROUP_COLUMN, IS_AUGMENTED_COLUMN, AUGMENTATION_WEIGHT_COLUMN, SURVEY_WEIGHT_COLUMN, SELECTION_COLUMN = (
    ADAPTED_LABEL_COLUMNS
) = tuple(f"adapted_{name}" for name in ("group", "is_copy", "weight", "survey_weight", "selection"))
"""Each row's galaxy group, whether it is augmented, its augmentation weight, its importance weight for the survey, and
its entry in `Galaxies.selection_labels`."""

LABEL_ERROR_COLUMNS = ("adapted_redshift_error", "adapted_redshift_systematic_error")
"""The columns of `TrainingLabels.uncertainties`. They are absent if every label is exact."""

FLUX_COLUMN_PREFIXES = ("adapted_flux", "adapted_flux_error", "measured_flux", "measured_flux_error")  # In nJy.
ADAPTATION_ATTRIBUTE = "afterburner_adaptation"
ROW_COUNT_ATTRIBUTE = f"{ADAPTATION_ATTRIBUTE}_rows"
BANDS_ATTRIBUTE = f"{ADAPTATION_ATTRIBUTE}_bands"
EXCLUDED_BANDS_ATTRIBUTE = f"{ADAPTATION_ATTRIBUTE}_excluded_bands"
STARS_ATTRIBUTE = f"{ADAPTATION_ATTRIBUTE}_stars"
POPULATION_ATTRIBUTE = f"{ADAPTATION_ATTRIBUTE}_population"
MAX_ATTRIBUTE_BYTES = 60_000  # An HDF5 attribute is limited to 64 kB.


def is_adapted(catalogue: Catalogue) -> bool:
    """Return whether a catalogue is an adapted training set.

    Parameters
    ----------
    catalogue
        The catalogue to test for the `GROUP_COLUMN`.
    """
    return catalogue.has_column(GROUP_COLUMN)


def get_flux_column_names(bands: Sequence[str]) -> list[str]:
    """Return the flux column names, ordered by `FLUX_COLUMN_PREFIXES` and then by band.

    Parameters
    ----------
    bands
        The names of the band columns.
    """
    return [f"{prefix}_{re.sub(r'[^A-Za-z0-9_+-]', '_', band)}" for prefix in FLUX_COLUMN_PREFIXES for band in bands]


def to_flux_columns(galaxies: Galaxies, bands: Sequence[str]) -> Columns:
    """Return the adapted and the measured fluxes and errors as columns, in nJy.

    Parameters
    ----------
    galaxies
        The adapted galaxies.
    bands
        The names of their band columns, in order.
    """
    measured = galaxies.unadapted
    values = np.vstack(
        [array.T for array in (galaxies.flux, galaxies.flux_errors, measured.flux, measured.flux_errors)]
    )
    return dict(zip(get_flux_column_names(bands), values, strict=True))


def read_galaxies(columns: Columns, bands: Sequence[str]) -> Galaxies:
    """Read adapted galaxies from the columns that `to_flux_columns` returns.

    Parameters
    ----------
    columns
        The catalogue's columns. Masked values become NaN.
    bands
        The names of the band columns to read.
    """
    values = np.array([np.ma.filled(columns[name], np.nan) for name in get_flux_column_names(bands)], float)
    flux, errors, measured_flux, measured_errors = (array.T for array in np.split(values, len(FLUX_COLUMN_PREFIXES)))
    return Galaxies(flux, errors, unadapted_source=Galaxies(measured_flux, measured_errors), is_corrected=True)


def encode_adaptation_attributes(adaptation: Adaptation, bands: Sequence[str], row_count: int) -> dict[str, Any]:
    """Encode an adaptation as table attributes.

    Parameters
    ----------
    adaptation
        The adaptation to store.
    bands
        The names of its band columns, in order.
    row_count
        The number of rows in the original training catalogue.
    """
    return {ROW_COUNT_ATTRIBUTE: row_count, BANDS_ATTRIBUTE: json.dumps(list(bands))} | _encode_chunked_attributes(
        adaptation, ADAPTATION_ATTRIBUTE
    )


def encode_star_attributes(stars: StarSample | None, bands: Sequence[str]) -> dict[str, Any]:
    """Encode a training file's stars as table attributes. Other estimators would train on them if they were rows.

    Parameters
    ----------
    stars
        The stars, or None for no attributes.
    bands
        The names of their band columns, in order.
    """
    return (
        {}
        if stars is None
        else {BANDS_ATTRIBUTE: json.dumps(list(bands))} | _encode_chunked_attributes(stars, STARS_ATTRIBUTE)
    )


def encode_population_attributes(emulator: PopulationEmulator | None) -> dict[str, Any]:
    """Encode the population's emulator as table attributes.

    Parameters
    ----------
    emulator
        The emulator, or None for no attributes.
    """
    return {} if emulator is None else _encode_chunked_attributes(emulator, POPULATION_ATTRIBUTE)


def read_population_emulator(catalogue: Catalogue) -> PopulationEmulator | None:
    """Read the emulator that `encode_population_attributes` stored, if any.

    Parameters
    ----------
    catalogue
        A training catalogue.
    """
    return _decode_chunked_attributes(catalogue, POPULATION_ATTRIBUTE, PopulationEmulator)


def select_adaptation_attributes(meta: Mapping[str, Any]) -> dict[str, Any]:
    """Return the attributes that came from this module's `encode_` functions.

    Parameters
    ----------
    meta
        All attributes of a catalogue.
    """
    return {name: meta[name] for name in meta if name.startswith(ADAPTATION_ATTRIBUTE)}


def read_adaptation(catalogue: Catalogue, bands: Sequence[str]) -> Adaptation:
    """Read the adaptation from a catalogue's attributes, or raise `InputError` if there is none.

    Parameters
    ----------
    catalogue
        An adapted catalogue.
    bands
        The bands to select, in order. They must be among the stored bands.
    """
    adaptation = _decode_chunked_attributes(catalogue, ADAPTATION_ATTRIBUTE, Adaptation)
    if adaptation is None:
        raise InputError(f"{catalogue.label} holds no adaptation. Give the output of SurveyAdapter unmodified.")
    stored_bands = json.loads(catalogue.meta[BANDS_ATTRIBUTE])
    return (
        adaptation
        if stored_bands == list(bands)
        else adaptation.select_bands(np.array([stored_bands.index(band) for band in bands]))
    )


def encode_excluded_bands(bands: Sequence[str]) -> dict[str, Any]:
    """Encode the bands that the adaptation left out as a table attribute, if there are any.

    Parameters
    ----------
    bands
        The names of their columns.
    """
    return {EXCLUDED_BANDS_ATTRIBUTE: json.dumps(list(bands))} if bands else {}


def read_excluded_bands(catalogue: Catalogue) -> list[str]:
    """Read the band names that `encode_excluded_bands` stored.

    Parameters
    ----------
    catalogue
        A training catalogue, which need not be adapted.
    """
    return list(json.loads(catalogue.meta.get(EXCLUDED_BANDS_ATTRIBUTE, "[]")))


def read_stars(catalogue: Catalogue, bands: Sequence[str]) -> StarSample | None:
    """Read the stars from a catalogue's attributes. Return None if there are none, or if they lack one of `bands`.

    Parameters
    ----------
    catalogue
        A training catalogue.
    bands
        The bands to select, in order.
    """
    stars = _decode_chunked_attributes(catalogue, STARS_ATTRIBUTE, StarSample)
    if stars is None or not set(bands) <= set(stored_bands := json.loads(catalogue.meta[BANDS_ATTRIBUTE])):
        return None
    band_indices = [stored_bands.index(band) for band in bands]
    return replace(stars, flux=stars.flux[:, band_indices], flux_errors=stars.flux_errors[:, band_indices])


def _encode_chunked_attributes(component: Any, prefix: str) -> dict[str, Array]:
    """Serialize `component` into numbered attributes of at most `MAX_ATTRIBUTE_BYTES` each."""
    contents = np.frombuffer(serialize_component(component), np.uint8)
    return {
        f"{prefix}_{index}": contents[byte_range]
        for index, byte_range in enumerate(iterate_slices(len(contents), MAX_ATTRIBUTE_BYTES))
    }


def _decode_chunked_attributes[Component](
    catalogue: Catalogue, prefix: str, component_type: type[Component]
) -> Component | None:
    """Deserialize the output of `_encode_chunked_attributes`, or return None if the attributes are absent."""
    names = takewhile(catalogue.meta.__contains__, (f"{prefix}_{index}" for index in count()))
    chunks = [catalogue.meta[name] for name in names]
    return deserialize_component(np.concatenate(chunks).tobytes(), component_type) if chunks else None


def to_label_columns(rows: AdaptedRows) -> Columns:
    """Return the `ADAPTED_LABEL_COLUMNS`, and any `LABEL_ERROR_COLUMNS`.

    Parameters
    ----------
    rows
        The adapted rows.
    """
    weights = rows.augmentation_weights, rows.importance_weights
    values = rows.group_ids, ~rows.labels.is_observed, *weights, rows.selection_labels
    columns = dict(zip(ADAPTED_LABEL_COLUMNS, values, strict=True))
    if rows.labels.uncertainties is None:
        return columns
    return columns | dict(zip(LABEL_ERROR_COLUMNS, (rows.labels.errors, rows.labels.systematic_errors), strict=True))


def read_training_rows(galaxies: Galaxies, redshift: Array, columns: Columns, adaptation: Adaptation) -> TrainingRows:
    """Combine an adapted catalogue's galaxies with the columns that `to_label_columns` returns.

    Parameters
    ----------
    galaxies, redshift
        The adapted galaxies and their redshifts, shape (rows,).
    columns
        The catalogue's columns.
    adaptation
        The catalogue's adaptation.
    """
    galaxies = replace(
        galaxies,
        weights=columns[AUGMENTATION_WEIGHT_COLUMN] * (1 if galaxies.weights is None else galaxies.weights),
        selection_labels=np.ma.filled(columns[SELECTION_COLUMN], 0).astype(np.int8),
    )
    errors, systematic_errors = (columns.get(name, np.zeros(len(redshift))) for name in LABEL_ERROR_COLUMNS)
    labels = TrainingLabels.from_redshifts(redshift, columns[IS_AUGMENTED_COLUMN], errors)
    labels = replace(labels, errors=errors, systematic_errors=systematic_errors)
    return TrainingRows(galaxies, labels, columns[GROUP_COLUMN], adaptation, columns[SURVEY_WEIGHT_COLUMN])
