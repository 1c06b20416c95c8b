"""Readers that load a whole spectroscopic catalogue for training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.identity.duplicate_matcher import GalaxyFingerprints, compute_id_keys
from rail.afterburner.io import adapted_catalogue
from rail.afterburner.io.catalogue import Catalogue, to_floats
from rail.afterburner.io.formats import FILE_INDEX_COLUMN, MultiFileCatalogue
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs
from rail.afterburner.io.inputs import SOURCE_ID_COLUMN, AlignedInputs, InputChunk, fill_masked_values
from rail.afterburner.io.photometry_reader import resolve_training_photometry_options
from rail.afterburner.io.positions import get_position_columns, stack_positions
from rail.afterburner.io.settings import Settings
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.training.adapted_rows import AdaptedRows
from rail.afterburner.training.grouping import label_observed_galaxies
from rail.afterburner.training.label_deconvolution import deconvolve_labels
from rail.afterburner.training.label_pairs import LabelPairs, resolve_label_pairs
from rail.afterburner.training.labels import LabelSource, TrainingLabels, TrainingRows
from rail.afterburner.training.leakage import check_label_leakage
from rail.afterburner.training.provenance import TrainingProvenance
from rail.afterburner.training.stars import MAX_STELLAR_REDSHIFT, StarSample
from rail.afterburner.training.training_set import TrainingSet, is_valid_redshift
from rail.afterburner.utils.arrays import Array, Columns, take_rows
from rail.afterburner.utils.options import MethodOptions, Options, option
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.random_streams import RandomStream


@dataclass(frozen=True, kw_only=True)
class LabelOptions(Options):
    """Options for the errors and the weights of the training labels."""

    redshift_err_col: str | None = option(
        None,
        "A column of each label's 1σ error in z, which is 0 for a spectrum. Of several catalogues, those without it "
        "are spectra. Unset: labels are exact.",
    )
    correct_wrong_spectra: bool | None = option(
        None,
        "Treat spectroscopic redshifts as wrong if far too many are unrelated to their photometry. Unset: true, "
        "except with preset paper.",
    )
    weight_col: str | None = option(None, "A column of weights for the training rows. Unset: equal weights.")


class TrainingReader:
    """A reader of a catalogue with redshifts, whose columns are validated on construction.

    Parameters
    ----------
    source, pz
        The catalogue and, for an afterburner, its PDFs. Each is a file or is in memory.
    settings
        The stage's options.
    on_sky
        Whether the galaxies must have sky positions.
    tag
        The name of an in-memory table in error messages.
    """

    def __init__(
        self, source: Any, settings: Settings, pz: Any = None, on_sky: bool = False, tag: str = "input"
    ) -> None:
        self._settings = settings = settings.to_training_settings()
        self.inputs = inputs = open_inputs(source, settings, pz, tag)
        self.galaxy_reader = (
            GalaxyReader.create_with_required_positions if on_sky else GalaxyReader.create_with_optional_positions
        )(inputs, resolve_training_photometry_options(inputs.catalogue, settings), settings)
        self.galaxy_reader.check_extinction()
        self._weight_col = settings.get_options(LabelOptions).weight_col
        label_options = [
            *inputs.options.label_columns,
            *([("weight_col", self._weight_col)] if self._weight_col else []),
        ]
        for option_name, name in label_options:
            inputs.catalogue.require_column(name, option_name)
        self._error_col = None if self.galaxy_reader.is_adapted else settings.get_options(LabelOptions).redshift_err_col
        if self._error_col and not inputs.catalogue.has_column(self._error_col):
            inputs.catalogue.require_column(self._error_col, "redshift_err_col")
        # Without a `source_id` column, a column `augmented` does not come from SED matching.
        self._augmentation_columns = (
            [*filter(inputs.catalogue.has_column, (SOURCE_ID_COLUMN, "augmented"))]
            if inputs.catalogue.has_column(SOURCE_ID_COLUMN)
            else []
        )
        self._requires_positions = on_sky
        self._adaptation = None
        if self.galaxy_reader.is_adapted:
            self._adaptation = adapted_catalogue.read_adaptation(
                inputs.catalogue, self.galaxy_reader.photometry_reader.options.bands
            )
            self._augmentation_columns = [
                *adapted_catalogue.ADAPTED_LABEL_COLUMNS,
                *filter(inputs.catalogue.has_column, adapted_catalogue.LABEL_ERROR_COLUMNS),
            ]
        self.label_columns = [name for _, name in label_options]
        self._required_columns = [
            *self.galaxy_reader.required_columns,
            *self.label_columns,
            *self._augmentation_columns,
        ]

    def read(self, adapted_rows: AdaptedRows | None = None) -> TrainingSet:
        """Read the rows that are valid for training.

        Parameters
        ----------
        adapted_rows
            This catalogue's rows adapted to a survey, which then replace its photometry.
        """
        return self._build_training_set(self.inputs.read_all_rows(self._required_columns), adapted_rows)

    def read_valid_rows(self) -> tuple[TrainingRows, Columns]:
        """Read the rows that have a valid redshift, however few they are, with all their scalar columns."""
        chunk = self.inputs.read_all_rows([*self._required_columns, *self.inputs.list_scalar_columns()])
        rows = self._decode_rows(chunk)
        indices = np.flatnonzero(is_valid_redshift(rows.labels.redshift) & rows.galaxies.has_detection)
        return rows[indices], take_rows(chunk.columns, indices)

    def read_with_columns(self, extra_columns: Sequence[str] | None = ()) -> tuple[TrainingSet, Columns]:
        """Read the training set together with its catalogue columns.

        Parameters
        ----------
        extra_columns
            The columns to read besides those that training needs. None means all scalar numeric columns.

        Returns
        -------
        tuple
            The training set and, row for row, all columns that were read, as stored, with `object_id`.
        """
        chunk = self.inputs.read_all_rows(
            [*self._required_columns, *(self.inputs.list_scalar_columns() if extra_columns is None else extra_columns)]
        )
        training_set = self._build_training_set(chunk)
        columns = chunk.columns | {"object_id": chunk.ids}
        if self._error_col:  # It is masked in a file of spectra.
            name = self.inputs.catalogue.resolve_column_name(self._error_col)
            columns[name] = np.ma.filled(self.inputs.catalogue.read([name])[name], 0)
        return training_set, take_rows(columns, training_set.catalogue_indices)

    def _read_stars(self, objects: Galaxies, redshift: Array) -> StarSample | None:
        """Return the stars in the catalogue's attributes, or else the rows near z = 0 that are not trained on."""
        catalogue = self.inputs.catalogue
        if stored_stars := adapted_catalogue.read_stars(catalogue, self.galaxy_reader.photometry_reader.options.bands):
            return stored_stars
        is_star = (
            np.abs(catalogue.read_secure_redshifts(self.inputs.options)) < MAX_STELLAR_REDSHIFT
        ) & ~is_valid_redshift(redshift)
        return StarSample.from_objects(objects, is_star, int(is_valid_redshift(redshift).sum()))

    def _decode_rows(self, chunk: InputChunk) -> TrainingRows:
        galaxies, columns = self.galaxy_reader.decode_galaxies(chunk), chunk.columns
        if self._weight_col:
            galaxies = replace(galaxies, weights=to_floats(columns[self._weight_col]))
        redshift = self.inputs.catalogue.read_training_redshifts(self.inputs.options)
        if self._adaptation is not None:
            return adapted_catalogue.read_training_rows(galaxies, redshift, columns, self._adaptation)
        columns = {name: columns[name] for name in self._augmentation_columns}
        errors = read_label_errors(self.inputs.catalogue, self._error_col, redshift) if self._error_col else 0.0
        labels = TrainingLabels.from_redshifts(redshift, columns.get("augmented", False), errors)
        return TrainingRows(galaxies, labels, columns.get(SOURCE_ID_COLUMN))

    def _build_training_set(self, chunk: InputChunk, adapted_rows: AdaptedRows | None = None) -> TrainingSet:
        inputs, ensemble, rows = self.inputs, self.inputs.ensemble, self._decode_rows(chunk)
        photometry_options = self.galaxy_reader.photometry_reader.options
        redshift = rows.labels.redshift
        grid_points = self._settings.resolve_training_grid(redshift[is_valid_redshift(redshift)]).points
        pdfs = None if ensemble is None else ensemble.decode(chunk.stored_pdfs, grid_points)
        chunk.stored_pdfs.clear()  # The PDFs dominate the memory use, and are about to be copied.
        pairs = None
        if adapted_rows is None:
            if self._adaptation is None and not self._requires_positions:
                rows, pairs = resolve_label_pairs(rows)
            stars = self._read_stars(rows.galaxies, rows.labels.redshift)
            emulator = adapted_catalogue.read_population_emulator(inputs.catalogue)
        else:
            emulator = adapted_rows.population_emulator
            adapted_rows = adapted_rows.select_bands(photometry_options.bands)
            sources, stars = rows[adapted_rows.catalogue_indices], adapted_rows.stars
            rows = adapted_rows.to_training_rows(sources.galaxies)
            # This reader's `redshift_col` and `secure_if` may differ from the adapter's.
            is_changed = rows.labels.is_observed & (sources.labels.redshift != rows.labels.measured_redshift)
            redshift = np.where(is_changed, sources.labels.redshift, rows.labels.redshift)
            rows = replace(rows, labels=replace(rows.labels, redshift=redshift))
            rows = rows[is_valid_redshift(sources.labels.redshift)]
        # An augmented row duplicates its donor's position, and a many-band label does not resolve structure.
        if self._requires_positions and (rows.labels.sources != LabelSource.SPECTRUM).any():
            observed_indices = np.flatnonzero(rows.labels.sources == LabelSource.SPECTRUM)
            rows, pdfs = rows[observed_indices], None if pdfs is None else pdfs[observed_indices]
        row_count = len(inputs)
        if self._adaptation is not None:
            row_count = int(inputs.catalogue.meta[adapted_catalogue.ROW_COUNT_ATTRIBUTE])
        provenance = TrainingProvenance(
            row_count,
            inputs.id_column if inputs.id_column in inputs.options.explicit_id_columns else None,
            has_population=emulator is not None,
        )
        training_set = TrainingSet.from_rows(rows, photometry_options, provenance, pdfs)
        training_set = replace(training_set, stars=stars, population_emulator=emulator)
        if pairs is not None:
            training_set = self._deconvolve_labels(training_set, pairs)
        if ensemble is None:
            return training_set
        if not ensemble.is_native:  # Native estimators predict their training rows out of bag.
            check_label_leakage(training_set, ensemble.label)
        return training_set.with_pdfs(training_set.pdfs, ensemble.estimator_name)

    def _deconvolve_labels(self, training_set: TrainingSet, pairs: LabelPairs) -> TrainingSet:
        options = self._settings.get_options(MethodOptions)
        corrects_spectra = self._settings.get_options(LabelOptions).correct_wrong_spectra
        corrects_spectra = options.preset != "paper" if corrects_spectra is None else corrects_spectra
        return deconvolve_labels(training_set, pairs, corrects_spectra, options.create_rng(RandomStream.LABEL_DRAWS))


def read_label_errors(catalogue: Catalogue, name: str, redshift: Array) -> Array:
    """Read each label's error, or raise `InputError` if that of a valid redshift is negative or missing.

    Parameters
    ----------
    catalogue
        The training catalogue. If it has several files, those without the column have errors of 0.
    name
        The option `redshift_err_col`.
    redshift
        The labels.
    """
    is_multi_file = isinstance(catalogue, MultiFileCatalogue)
    columns = catalogue.read([name, *[FILE_INDEX_COLUMN] * is_multi_file])
    errors = to_floats(columns[name])
    if isinstance(catalogue, MultiFileCatalogue):
        lacking = [index for index, file in catalogue.schema_representatives.items() if not file.has_column(name)]
        errors[np.isin(catalogue.representative_indices[columns[FILE_INDEX_COLUMN]], lacking)] = 0
    if len(rows := np.flatnonzero(is_valid_redshift(redshift) & ~((errors >= 0) & (errors < np.inf)))):
        raise InputError(
            f"Column {name!r} of {catalogue.label} has {len(rows):,} errors that are negative, infinite or missing, "
            f"such as {errors[rows[0]]:g} in row {rows[0]:,}. Give a spectrum the error 0, or drop the rows with "
            "secure_if."
        )
    return errors


class SecureRedshiftRows:
    """The rows of a catalogue that have a secure redshift.

    Parameters
    ----------
    source
        The catalogue, as a file or in memory.
    settings
        The stage's options.

    Attributes
    ----------
    columns, units
        The scalar columns with masked values filled, and their units.
    group_labels
        Arrays of labels, each as (rows,). Rows that share a label in any array belong to one galaxy.
    meta
        The catalogue's attributes that store an adaptation or stars.
    """

    def __init__(self, source: Any, settings: Settings) -> None:
        inputs = open_inputs(source, settings)
        redshift, chunk = (
            inputs.catalogue.read_training_redshifts(inputs.options),
            inputs.read_all_rows(inputs.list_scalar_columns()),
        )
        is_secure = is_valid_redshift(redshift)
        rows = slice(None) if is_secure.all() else np.flatnonzero(is_secure)
        if not is_secure.all():
            log.warning("Dropped %s rows without a secure redshift.", f"{np.count_nonzero(~is_secure):,}")
        self.columns = fill_masked_values(take_rows(chunk.columns, rows))
        self.units = inputs.get_units(chunk.columns)
        galaxies = _read_identifying_columns(inputs, settings.to_training_settings())[rows]
        measured = galaxies.unadapted
        fingerprints = GalaxyFingerprints(
            measured.magnitudes, measured.errors, compute_id_keys(galaxies.ids, len(galaxies))
        )
        is_augmented = self.columns.get("augmented", False) if SOURCE_ID_COLUMN in self.columns else False
        labels = TrainingLabels.from_redshifts(
            redshift[rows], self.columns.get(adapted_catalogue.IS_AUGMENTED_COLUMN, is_augmented)
        )
        self.group_labels = [label_observed_galaxies(fingerprints, labels, galaxies.positions)]
        self.group_labels += [
            chunk.columns[name][rows]
            for name in (SOURCE_ID_COLUMN, adapted_catalogue.GROUP_COLUMN)
            if name in chunk.columns
        ]
        self.meta = adapted_catalogue.select_adaptation_attributes(inputs.catalogue.meta)


def _read_identifying_columns(inputs: AlignedInputs, settings: Settings) -> Galaxies:
    """Read a catalogue's ids, positions and photometry. The result has no bands if `settings` do not describe them."""
    try:
        options = resolve_training_photometry_options(inputs.catalogue, settings)
        reader = GalaxyReader.create_with_optional_positions(inputs, options, settings)
    except InputError:  # Splitting a catalogue does not require the option `bands`.
        position_columns = get_position_columns(inputs.catalogue, settings)
        chunk, no_bands = (
            inputs.read_all_rows([*position_columns, inputs.options.redshift_col]),
            np.empty((len(inputs), 0)),
        )
        positions = stack_positions(*(chunk.columns[name] for name in position_columns)) if position_columns else None
        return Galaxies(no_bands, no_bands, chunk.ids if inputs.id_column else None, positions)
    return reader.decode_galaxies(inputs.read_all_rows(reader.required_columns))
