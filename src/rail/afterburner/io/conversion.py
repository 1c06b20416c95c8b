"""Convert a catalogue to RAIL's layout."""

from dataclasses import replace
from typing import Any

import numpy as np

from rail.afterburner.io.adapted_catalogue import read_adaptation
from rail.afterburner.io.formats import FILE_INDEX_COLUMN
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs
from rail.afterburner.io.inputs import InputChunk, fill_masked_values
from rail.afterburner.io.outputs import OutputWriter
from rail.afterburner.io.photometry_reader import resolve_training_photometry_options
from rail.afterburner.io.settings import Settings, SurveyColumnOptions
from rail.afterburner.io.streaming import RowTask
from rail.afterburner.photometry.galaxies import NANOJANSKY_ZERO_POINT
from rail.afterburner.photometry.measurements import encode_photometry
from rail.afterburner.utils.arrays import Columns


class CatalogueConversionTask(RowTask):
    """A task that copies a catalogue's numeric columns and ids, and renames its bands according to `band_columns`.

    Parameters
    ----------
    source
        The catalogue, as a file or an in-memory table.
    settings
        The stage's options.
    """

    def __init__(self, source: Any, settings: Settings) -> None:
        inputs = open_inputs(source, settings.to_survey_settings())
        self._column_aliases = settings.get_options(SurveyColumnOptions).band_columns or {}
        source_columns = list(filter(None, self._column_aliases.values()))
        for name in source_columns:
            inputs.catalogue.require_column(name, "band_columns")
        super().__init__(inputs, settings, [*inputs.list_scalar_columns(), *source_columns])

    def process_chunk(self, chunk: InputChunk) -> Columns:
        columns, missing_band = fill_masked_values(chunk.columns), np.full(len(chunk.ids), -99.0)
        return columns | {
            name: columns[source_name] if source_name else missing_band
            for name, source_name in self._column_aliases.items()
        }

    def finalize_output(self, output: OutputWriter) -> None:
        input_units = self.inputs.get_units([name for name in self.required_columns if name != FILE_INDEX_COLUMN])
        output.units = {name: unit for name, unit in input_units.items() if name not in self._column_aliases}
        output.units |= {
            name: input_units[source_name]
            for name, source_name in self._column_aliases.items()
            if source_name in input_units
        }


class PhotometryCorrectionTask(CatalogueConversionTask):
    """A catalogue conversion that also removes Galactic extinction and the survey's zero-point offsets.

    Parameters
    ----------
    source
        The survey catalogue, as a file or an in-memory table.
    spec
        The adapted training catalogue, which records the zero-point offsets.
    settings
        The stage's options.
    """

    def __init__(self, source: Any, spec: Any, settings: Settings) -> None:
        super().__init__(source, settings)
        training_settings = settings.to_training_settings()
        inputs = open_inputs(spec, training_settings, tag="spec")
        training_reader = GalaxyReader(
            inputs, resolve_training_photometry_options(inputs.catalogue, training_settings), training_settings
        )
        self._zero_points = read_adaptation(
            training_reader.inputs.catalogue, training_reader.photometry_reader.options.bands
        ).survey_zero_points
        self._reader = GalaxyReader.create_with_optional_positions(
            self.inputs, training_reader.photometry_reader.options, settings.to_survey_settings()
        )
        self.required_columns += self._reader.required_columns
        self._column_aliases = self._reader.photometry_reader.column_aliases

    def process_chunk(self, chunk: InputChunk) -> Columns:
        galaxies, reader = (
            self._zero_points.correct_photometry(self._reader.decode_galaxies(chunk)),
            self._reader.photometry_reader,
        )
        columns = {name: values for name, values in chunk.columns.items() if name != FILE_INDEX_COLUMN}
        for index, band in enumerate(reader.bands):
            if band is not None and (
                reader.has_extinction_correction or band.flag_columns or self._zero_points.corrected_band_mask[index]
            ):
                flux, errors = galaxies.flux[:, [index]], galaxies.flux_errors[:, [index]]
                for name, values in encode_photometry(
                    flux, errors, NANOJANSKY_ZERO_POINT, [band], reader.options
                ).items():
                    dtype = np.result_type(columns[name], np.float32)
                    is_replaced = (flux[:, 0] > 0) & np.isfinite(values)
                    if band.flag_columns and name == band.value_column:  # Other estimators ignore flag columns.
                        is_replaced |= np.isnan(flux[:, 0])
                    columns[name] = np.ma.where(is_replaced, values, columns[name]).astype(dtype)
        columns |= reader.build_auxiliary_columns(galaxies)
        return super().process_chunk(replace(chunk, columns=columns))
