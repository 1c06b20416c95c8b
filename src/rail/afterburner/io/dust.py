"""Correct a catalogue's photometry for Galactic extinction.

A catalogue written with dereddened photometry has zeros in its E(B−V) column, so it is never corrected twice.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.zero_points import apply_magnitude_offsets
from rail.afterburner.errors import InputError
from rail.afterburner.io import rubin
from rail.afterburner.io.catalogue import Catalogue, to_floats
from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies
from rail.afterburner.photometry.measurements import NO_COLUMN, PhotometryOptions
from rail.afterburner.utils.arrays import Array, Columns, make_row_slices

MAX_EBV = 10.0  # Magnitudes. No galaxy is detectable at higher reddening, so a larger value is a sentinel.


@dataclass(frozen=True)
class ExtinctionCorrection:
    """The Galactic extinction correction of a catalogue.

    Attributes
    ----------
    ebv_column
        The name of the E(B−V) column.
    coefficients
        The extinction per unit E(B−V), shape (bands,).
    feature_columns
        The extra features that are Rubin fluxes or magnitudes, as {model name: catalogue column}.
    """

    ebv_column: str
    coefficients: Array
    feature_columns: dict[str, str]

    @classmethod
    def from_catalogue(
        cls,
        catalogue: Catalogue,
        options: PhotometryOptions,
        value_columns: Sequence[str | None],
        feature_columns: dict[str, str],
    ) -> Self | None:
        """Return the correction that a catalogue needs, or None if it needs none.

        Parameters
        ----------
        catalogue
            The table to correct.
        options
            The bands, `ebv_col` and `extinction`. If `ebv_col` is unset, only Rubin measurements that are not yet
            dereddened trigger a correction.
        value_columns
            The catalogue's column for each band, or None for an absent band.
        feature_columns
            The extra features, as {model name: catalogue column}.
        """
        column = options.ebv_col
        if column is None:
            rubin_columns = [name for name in value_columns if name and rubin.get_measurement_unit(name)]
            needs_dereddening = (
                rubin_columns
                and catalogue.has_column(rubin.EBV_COLUMN)
                and not rubin.is_dereddened(rubin_columns[0], catalogue)
            )
            column = rubin.EBV_COLUMN if needs_dereddening else NO_COLUMN
        if column == NO_COLUMN:
            return None
        catalogue.require_column(column, f"ebv_col, or set it to {NO_COLUMN} for photometry that is dereddened already")
        coefficients = []
        for band, name in zip(options.bands, value_columns, strict=True):
            coefficient = (options.extinction or {}).get(band, rubin.get_extinction_coefficient(name) if name else 0.0)
            if coefficient is None:
                raise InputError(
                    f"{catalogue.label} is to be dereddened by its column {column!r}, but the band {band!r} has no "
                    f"coefficient. Give one in extinction, or set ebv_col to {NO_COLUMN}."
                )
            coefficients.append(coefficient)
        return cls(
            column,
            np.array(coefficients),
            {key: name for key, name in feature_columns.items() if rubin.get_measurement_unit(name)},
        )

    def check_ebv_values(self, catalogue: Catalogue) -> None:
        """Raise `InputError` if no row has a valid E(B−V), since all the photometry would then be missing.

        Parameters
        ----------
        catalogue
            The table to check. An empty one passes.
        """
        chunks = catalogue.iter_chunks([self.ebv_column], make_row_slices(len(catalogue)))
        if len(catalogue) and not any((np.abs(to_floats(chunk[self.ebv_column])) < MAX_EBV).any() for chunk in chunks):
            raise InputError(
                f"Column {self.ebv_column!r} of {catalogue.label} has no usable E(B−V): every value is NaN, masked or "
                f"beyond {MAX_EBV:g} mag. Fill it, or set ebv_col to {NO_COLUMN} if the photometry is dereddened."
            )

    def deredden_galaxies(self, galaxies: Galaxies, columns: Columns) -> Galaxies:
        """Return `galaxies` corrected for extinction. A row with an invalid E(B−V) has every band missing.

        Parameters
        ----------
        galaxies
            The observed photometry and extra features.
        columns
            The same rows of the catalogue, including `ebv_column`.
        """
        ebv = to_floats(columns[self.ebv_column])
        ebv = np.where(np.abs(ebv) < MAX_EBV, ebv, np.nan)
        features = dict(galaxies.extra_features)
        for key, name in self.feature_columns.items():
            extinction, is_flux = (
                rubin.EXTINCTION_COEFFICIENTS[name[0]] * ebv,
                rubin.get_measurement_unit(name) != "mag",
            )
            features[key] = (
                features[key] * np.exp(extinction / POGSON_FACTOR) if is_flux else features[key] - extinction
            )
        return replace(apply_magnitude_offsets(galaxies, np.outer(ebv, self.coefficients)), extra_features=features)


def find_common_extinction_correction(
    files: Sequence[Catalogue],
    options: PhotometryOptions,
    value_columns: Sequence[str | None],
    feature_columns: dict[str, str],
) -> ExtinctionCorrection | None:
    """Return the extinction correction of a multi-file catalogue, or None if it needs none.

    Parameters
    ----------
    files
        The catalogue's files. `InputError` is raised if only some of them need a correction.
    options, value_columns, feature_columns
        As for `ExtinctionCorrection.from_catalogue`.
    """
    corrections = [ExtinctionCorrection.from_catalogue(file, options, value_columns, feature_columns) for file in files]
    labels = {correction is not None: file.label for correction, file in zip(corrections, files, strict=True)}
    if len(labels) > 1:
        raise InputError(
            f"{labels[True]} is dereddened by its column {rubin.EBV_COLUMN!r}, but {labels[False]} lacks that "
            "column or is dereddened already. Give every file the column, with zeros if it is dereddened, or set "
            f"ebv_col to {NO_COLUMN}."
        )
    return corrections[0]
