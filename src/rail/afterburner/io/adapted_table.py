"""The table of an adapted training set, in the columns and units of the catalogue that it derives from."""

import numpy as np

from rail.afterburner.io import adapted_catalogue
from rail.afterburner.io.formats import FILE_INDEX_COLUMN, MultiFileCatalogue
from rail.afterburner.io.galaxy_reader import GalaxyReader
from rail.afterburner.io.inputs import fill_masked_values
from rail.afterburner.io.outputs import AnnotatedTable
from rail.afterburner.io.photometry_reader import get_column_unit
from rail.afterburner.io.settings import UNIT_OPTIONS, Settings
from rail.afterburner.io.units import is_unit_stated
from rail.afterburner.photometry.bands import Bands
from rail.afterburner.photometry.galaxies import NANOJANSKY_ZERO_POINT
from rail.afterburner.photometry.measurements import encode_photometry
from rail.afterburner.training.adapted_rows import AdaptedRows
from rail.afterburner.utils.arrays import Columns


def build_adapted_table(
    rows: AdaptedRows, source_columns: Columns, reader: GalaxyReader, bands: Bands, settings: Settings
) -> AnnotatedTable:
    """Build the table that other stages and other estimators train on.

    Parameters
    ----------
    rows
        The adapted rows.
    source_columns
        For each row, the columns to copy from its original or its donor.
    reader
        The reader of the catalogue whose layout the table has.
    bands
        The depths that replace invalid errors.
    settings
        The options with which that catalogue is read.
    """
    table = AnnotatedTable(fill_masked_values({k: v for k, v in source_columns.items() if k != FILE_INDEX_COLUMN}))
    photometry_reader, band_names = reader.photometry_reader, reader.photometry_reader.options.bands
    # Other estimators read the adapted photometry from the original band columns.
    flux, errors = bands.compute_scaled_fluxes(rows.galaxies, NANOJANSKY_ZERO_POINT)
    band_columns = encode_photometry(
        flux, errors, NANOJANSKY_ZERO_POINT, list(filter(None, photometry_reader.bands)), photometry_reader.options
    )
    for name, values in band_columns.items():
        table[name] = values.astype(np.result_type(table.get(name, values), np.float32))
    # Other estimators may read the excluded bands too. SurveyCorrector marks them in the survey in the same way.
    table |= {name: np.full(len(rows.labels), -99.0) for name in photometry_reader.excluded_columns}
    table |= photometry_reader.build_auxiliary_columns(rows.galaxies)
    table[reader.inputs.options.redshift_col] = rows.labels.redshift
    table |= adapted_catalogue.to_label_columns(rows) | adapted_catalogue.to_flux_columns(rows.galaxies, band_names)
    table.units = get_band_units(reader, settings)
    table.meta = adapted_catalogue.encode_adaptation_attributes(rows.adaptation, band_names, len(reader.inputs))
    table.meta |= adapted_catalogue.encode_star_attributes(rows.stars, band_names)
    table.meta |= adapted_catalogue.encode_excluded_bands(photometry_reader.options.excluded_bands)
    table.meta |= adapted_catalogue.encode_population_attributes(rows.population_emulator)
    return table


def get_band_units(reader: GalaxyReader, settings: Settings) -> dict[str, str]:
    """Return the units of the band and error columns, as in a catalogue or its first file.

    Parameters
    ----------
    reader, settings
        The catalogue's reader, and its options.
    """
    catalogue, units = reader.inputs.catalogue, {}
    catalogue = catalogue.first_file if isinstance(catalogue, MultiFileCatalogue) else catalogue
    is_unit_set = settings.user_options.keys() & set(UNIT_OPTIONS)
    for band in filter(None, reader.photometry_reader.bands):
        stated_unit = catalogue.get_unit(band.value_column)
        units[band.value_column] = (
            stated_unit if is_unit_stated(stated_unit) and not is_unit_set else str(get_column_unit(band))
        )
        if band.error_column and catalogue.get_unit(band.error_column) not in ("", stated_unit):
            units[band.error_column] = catalogue.get_unit(band.error_column)
    return units
