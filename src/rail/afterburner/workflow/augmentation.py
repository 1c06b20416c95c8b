"""Augmentation of a spectroscopic catalogue by SED matching to a survey."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rail.afterburner.augmentation.matching import SED_FLUX_ZERO_POINT, SedMatcher
from rail.afterburner.augmentation.options import SEDMatchOptions
from rail.afterburner.augmentation.target_count import check_target_count, count_targets
from rail.afterburner.errors import InputError
from rail.afterburner.io.adapted_catalogue import encode_star_attributes
from rail.afterburner.io.adapted_table import get_band_units
from rail.afterburner.io.formats import FILE_INDEX_COLUMN
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs
from rail.afterburner.io.ids import concatenate_ids
from rail.afterburner.io.inputs import SOURCE_ID_COLUMN, fill_masked_values
from rail.afterburner.io.outputs import AnnotatedTable
from rail.afterburner.io.sampling import draw_bottom_k_sample
from rail.afterburner.io.settings import Settings
from rail.afterburner.io.training_reader import TrainingReader
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.measurements import decode_photometry, encode_photometry
from rail.afterburner.utils.arrays import Array, Columns, concatenate_rows, make_row_slices, take_rows
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.utils.threads import map_in_threads


class TrainingSetAugmenter:
    """Builder of an augmented training set. The constructor opens and validates the inputs.

    Parameters
    ----------
    spec
        The spectroscopic catalogue of donor galaxies, as a table or file.
    survey
        The catalogue of target galaxies, as a table or file. It needs no redshifts.
    settings
        The run's options.
    carried_columns
        Additional donor columns to copy to the output, or None for all numeric columns.
    """

    def __init__(self, spec: Any, survey: Any, settings: Settings, carried_columns: Sequence[str] | None = ()) -> None:
        self._options = options = settings.get_options(SEDMatchOptions)
        spectra = TrainingReader(spec, settings, tag="spec")
        self._photometry_reader = spectra.galaxy_reader.photometry_reader
        self._redshift_col = spectra.inputs.options.redshift_col
        self._units = get_band_units(spectra.galaxy_reader, settings)
        spectra.inputs.get_units(self._photometry_reader.options.columns)  # Raises if the files' units differ.
        self._training, self._stored_columns = spectra.read_with_columns(carried_columns)

        survey_settings = settings.to_survey_settings()
        self._targets = open_inputs(survey, survey_settings)
        self._target_reader = GalaxyReader(self._targets, self._photometry_reader.options, survey_settings)
        self._target_count = count_targets(options, len(self._training), len(self._targets))
        check_target_count(self._target_count)

    def build_table(self) -> AnnotatedTable:
        """Return the observed rows (if `keep_real`) followed by the augmented rows, in the column format of `spec`."""
        row_slices = make_row_slices(len(self._targets))
        targets, target_ids = draw_bottom_k_sample(
            self._target_reader,
            row_slices,
            self._target_count,
            self._options.create_rng(RandomStream.SED_MATCH_TARGETS),
            in_order=True,
        )
        if not len(targets):
            raise InputError(f"{self._targets.catalogue.label} has no galaxy with a detected band to match.")
        matcher, observed_rows = SedMatcher(self._training, targets, self._options), self._build_observed_rows()

        def build_augmented_rows(row_indices: Array) -> Columns:
            matches, bands = matcher.match_targets(row_indices), list(filter(None, self._photometry_reader.bands))
            photometry = encode_photometry(
                matches.flux, matches.flux_errors, SED_FLUX_ZERO_POINT, bands, self._photometry_reader.options
            )
            table = {name: values.astype(observed_rows[name].dtype) for name, values in photometry.items()}
            # Augmented rows are already dereddened, and must not inherit extra features such as the donor's size.
            auxiliary_columns = self._photometry_reader.build_auxiliary_columns(
                Galaxies(matches.flux, matches.flux_errors)
            )
            table |= {name: values.astype(observed_rows[name].dtype) for name, values in auxiliary_columns.items()}
            table |= {self._redshift_col: matches.redshift, "augmented": np.ones(len(row_indices), bool)}
            return self._add_flag_column(
                table
                | {name: observed_rows[name][matches.donor_indices] for name in observed_rows if name not in table}
            )

        observed_indices = np.argsort(self._training.catalogue_indices)[: None if self._options.keep_real else 0]
        table = AnnotatedTable(
            concatenate_rows(
                [
                    self._add_flag_column(take_rows(observed_rows, observed_indices)),
                    *map_in_threads(build_augmented_rows, matcher.split_target_indices()),
                ]
            )
        )
        all_ids = concatenate_ids(
            [self._stored_columns["object_id"][observed_indices], target_ids[matcher.target_indices]]
        )
        table.update(dict.fromkeys(["object_id", self._training.provenance.id_col or "object_id"], all_ids))
        table.meta, table.units = (
            encode_star_attributes(self._training.stars, self._photometry_reader.options.bands),
            self._units,
        )
        log.info(
            "Generated %s augmented rows and kept %s observed rows",
            f"{len(matcher.target_indices):,}",
            f"{len(observed_indices):,}",
        )
        return table

    def _add_flag_column(self, table: Columns) -> Columns:
        return table | {
            "flags": self._training.bands.compute_flags(
                decode_photometry(table, self._photometry_reader.bands, self._photometry_reader.options)
            )
        }

    def _build_observed_rows(self) -> Columns:
        """Return the donors' columns without `object_id`, with their source ids and the `augmented` mask."""
        ids = self._stored_columns["object_id"]
        columns = fill_masked_values(
            {
                name: values
                for name, values in self._stored_columns.items()
                if name not in (FILE_INDEX_COLUMN, "object_id")
            }
        )
        for name in (*self._photometry_reader.options.columns, *self._photometry_reader.options.extra_features):
            columns[name] = columns[name].astype(np.result_type(columns[name], np.float32))
        source_ids = self._stored_columns.get(SOURCE_ID_COLUMN, ids)
        if np.ma.is_masked(source_ids):  # Each donor needs a source id, which its augmented rows inherit.
            source_ids = ids
        return columns | {SOURCE_ID_COLUMN: source_ids, "augmented": columns.get("augmented", np.zeros(len(ids))) != 0}
