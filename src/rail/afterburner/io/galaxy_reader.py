"""Read a catalogue as `Galaxies`."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io import adapted_catalogue
from rail.afterburner.io.catalogue import TYPE_SAMPLE_ROWS, Catalogue, CatalogueOptions, to_floats
from rail.afterburner.io.ensembles import open_ensemble
from rail.afterburner.io.formats import FILE_INDEX_COLUMN, MultiFileCatalogue, open_catalogue
from rail.afterburner.io.inputs import AlignedInputs, InputChunk
from rail.afterburner.io.paths import parse_path, resolve_path
from rail.afterburner.io.photometry_reader import PhotometryReader
from rail.afterburner.io.positions import (
    check_position_columns,
    get_position_columns,
    select_position_columns,
    stack_positions,
)
from rail.afterburner.io.row_filters import apply_row_filter
from rail.afterburner.io.settings import Settings, SurveyColumnOptions
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.selection.bins import SURVEY_BIN_COLUMN, to_bin_indices
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN
from rail.afterburner.utils.arrays import Array, Columns, make_row_slices
from rail.afterburner.utils.progress import log

EXTENDEDNESS_COLUMNS = ("refExtendedness", "i_extendedness", "extendedness")  # Rubin's: 0 for a point source, else 1.
WEIGHT_SENTINELS = np.array([-99, -99.9, -99.99, -999, -9999, -99999], np.float32)


def open_inputs(source: Any, settings: Settings, pz: Any = None, tag: str = "input") -> AlignedInputs:
    """Open a catalogue and its PDFs, if any.

    Parameters
    ----------
    source
        The catalogue, as a file or an in-memory table.
    settings
        The stage's options.
    pz
        The PDFs, as a file or an in-memory ensemble, or None.
    tag
        The name of the catalogue in error messages.
    """
    options = settings.get_options(CatalogueOptions)
    catalogue = open_catalogue(source, options, tag)
    select_position_columns(catalogue, settings)
    usable_if = settings.get_options(SurveyColumnOptions).usable_if or ()
    return AlignedInputs(catalogue, None if pz is None else open_ensemble(pz), options, usable_if)


def validate_survey_columns(catalogue: Catalogue, settings: Settings) -> list[str]:
    """Validate the columns that `sample_weight_col` and `bin_col` name, and return their names.

    Parameters
    ----------
    catalogue
        The survey catalogue.
    settings
        The stage's options.
    """
    options = settings.get_options(SurveyColumnOptions)
    if options.bin_col:
        catalogue.require_column(options.bin_col, "bin_col")
        for chunk in catalogue.iter_chunks([options.bin_col], make_row_slices(len(catalogue))):
            to_bin_indices(to_floats(chunk[options.bin_col]), f"Column {options.bin_col!r} of {catalogue.label}")
    if options.sample_weight_col:
        _validate_weights(catalogue, options.sample_weight_col)
    return [name for name in (options.sample_weight_col, options.bin_col) if name]


def _validate_weights(catalogue: Catalogue, name: str) -> None:
    catalogue.require_column(name, "sample_weight_col")
    has_weight = not len(catalogue)
    for chunk in catalogue.iter_chunks([name], make_row_slices(len(catalogue))):
        weights = to_weights(chunk[name])
        has_weight |= bool((weights > 0).any())
        if (is_invalid := np.isin(weights, WEIGHT_SENTINELS) | np.isinf(weights)).any():
            raise InputError(
                f"The sample_weight_col of {catalogue.label} holds {weights[is_invalid][0]:g}, which is infinite or a "
                f"placeholder for a missing value. Use 0 or NaN in column {name!r} to exclude a galaxy."
            )
    if not has_weight:
        log.warning("%s: every weight in column %r is zero, negative or missing.", catalogue.label, name)


def decode_survey_columns(columns: Columns, options: SurveyColumnOptions) -> Columns:
    """Return a chunk's sample weights and bin indices, if it has them, under their names in the outputs.

    Parameters
    ----------
    columns
        The chunk's catalogue columns.
    options
        Gives `sample_weight_col` and `bin_col`.
    """
    decoded = {}
    if options.sample_weight_col in columns:
        decoded[SAMPLE_WEIGHT_COLUMN] = to_weights(columns[options.sample_weight_col])
    if options.bin_col in columns:
        decoded[SURVEY_BIN_COLUMN] = to_bin_indices(to_floats(columns[options.bin_col]), f"Column {options.bin_col!r}")
    return decoded


def to_weights(column: Array) -> Array:
    """Convert a column to float32 weights, so that their sums barely depend on the order of summation.

    Parameters
    ----------
    column
        The stored weights. Masked and NaN values become 0.
    """
    with np.errstate(over="ignore"):
        weights = to_floats(column).astype(np.float32)
    return np.where(np.isnan(weights), np.float32(0), weights)


class GalaxyReader:
    """A decoder of catalogue chunks into `Galaxies`.

    Parameters
    ----------
    inputs
        The catalogue and any input PDFs.
    bands
        The bands, and their format in the training set.
    settings
        The stage's options.
    positions
        The names of the RA and Dec columns, or empty to read no positions.

    Attributes
    ----------
    is_adapted
        Whether SurveyAdapter wrote the catalogue, whose flux columns are then read directly.
    required_columns
        The columns that `decode_galaxies` needs.
    file_labels, file_keys
        The name of each of the catalogue's files, and its value of `Galaxies.file_keys`.
    """

    def __init__(
        self, inputs: AlignedInputs, bands: PhotometryOptions, settings: Settings, positions: Sequence[str] = ()
    ) -> None:
        self.inputs = inputs
        self.photometry_reader = PhotometryReader(inputs.catalogue, bands, settings.user_options)
        self.position_columns = positions
        self.is_adapted = adapted_catalogue.is_adapted(inputs.catalogue)
        photometry_columns = (
            adapted_catalogue.get_flux_column_names(bands.bands)
            if self.is_adapted
            else self.photometry_reader.required_columns
        )
        for name in photometry_columns if self.is_adapted else ():
            inputs.catalogue.require_column(name, "that SurveyAdapter had these bands")
        self._survey_options = survey_options = settings.get_options(SurveyColumnOptions)
        self._row_filter = survey_options.usable_if or {}
        for name in self._row_filter:
            inputs.catalogue.require_column(name, "usable_if")
        if names := list(self._row_filter):  # Type-check the conditions before processing starts.
            apply_row_filter("usable_if", self._row_filter, inputs.catalogue.read(names, TYPE_SAMPLE_ROWS, names))
        self.required_columns = [
            *photometry_columns,
            *positions,
            *self._row_filter,
            *(bands.extra_features if self.is_adapted else ()),
        ]
        catalogue = inputs.catalogue
        size_columns = EXTENDEDNESS_COLUMNS if bands.size_col is None else {bands.size_col} - {"none"}
        self._size_col = None if self.is_adapted else next(filter(catalogue.has_column, size_columns), None)
        self.required_columns += [self._size_col] if self._size_col else []
        survey_columns = filter(None, [survey_options.sample_weight_col, survey_options.bin_col])
        self.required_columns += filter(catalogue.has_column, survey_columns)
        self.file_labels = (
            list(map(str, catalogue.paths)) if isinstance(catalogue, MultiFileCatalogue) else [catalogue.label]
        )
        self.file_keys = np.array(list(map(_compute_file_key, self.file_labels)), np.uint64)
        if len(self.file_keys) > 1 and FILE_INDEX_COLUMN not in self.required_columns:
            self.required_columns.append(FILE_INDEX_COLUMN)

    @classmethod
    def create_with_required_positions(
        cls, inputs: AlignedInputs, bands: PhotometryOptions, settings: Settings
    ) -> Self:
        """Create a reader of photometry and positions. Raise `InputError` if the catalogue has no positions.

        Parameters
        ----------
        inputs, bands, settings
            As for the constructor.
        """
        return cls(inputs, bands, settings, check_position_columns(inputs.catalogue, settings))

    @classmethod
    def create_with_optional_positions(
        cls, inputs: AlignedInputs, bands: PhotometryOptions, settings: Settings
    ) -> Self:
        """Create a reader of photometry, and of positions if the catalogue has them.

        Parameters
        ----------
        inputs, bands, settings
            As for the constructor.
        """
        return cls(inputs, bands, settings, get_position_columns(inputs.catalogue, settings))

    def check_extinction(self) -> None:
        """Raise `InputError` if the catalogue must be dereddened but no row has a valid E(B−V)."""
        if not self.is_adapted:
            self.photometry_reader.check_extinction(self.inputs.catalogue)

    def decode_galaxies(self, chunk: InputChunk) -> Galaxies:
        """Decode the galaxies of a chunk.

        Parameters
        ----------
        chunk
            Input rows that include `required_columns`.
        """
        positions = (
            stack_positions(*(chunk.columns[name] for name in self.position_columns)) if self.position_columns else None
        )
        ids = chunk.ids if self.inputs.id_column else None
        if self.is_adapted:
            galaxies = adapted_catalogue.read_galaxies(chunk.columns, self.photometry_reader.options.bands)
            names = self.photometry_reader.options.extra_features
            galaxies = replace(galaxies, extra_features={name: to_floats(chunk.columns[name]) for name in names})
        else:
            galaxies = self.photometry_reader.decode_photometry(chunk.columns)
        usable_mask = apply_row_filter("usable_if", self._row_filter, chunk.columns) if self._row_filter else None
        file_keys = self.file_keys[chunk.columns.get(FILE_INDEX_COLUMN, np.zeros(len(galaxies), int))]
        sizes = to_floats(chunk.columns[self._size_col]) if self._size_col else None
        return replace(
            galaxies,
            ids=ids,
            positions=positions,
            usable_mask=usable_mask,
            file_keys=file_keys,
            sizes=sizes,
            survey_columns=decode_survey_columns(chunk.columns, self._survey_options),
        )


def _compute_file_key(label: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(str(resolve_path(parse_path(label))))).digest()[:8])
