"""Cross-matching of a photometric catalogue with a redshift list to build a training set."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io.catalogue import CatalogueOptions, to_floats
from rail.afterburner.io.formats import FILE_INDEX_COLUMN
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs
from rail.afterburner.io.ids import make_join_keys
from rail.afterburner.io.inputs import AlignedInputs, fill_masked_values
from rail.afterburner.io.outputs import AnnotatedTable
from rail.afterburner.io.photometry_reader import resolve_training_photometry_options
from rail.afterburner.io.positions import (
    PositionOptions,
    check_position_columns,
    describe_missing_positions,
    find_unrecognized_positions,
    get_position_columns,
)
from rail.afterburner.io.settings import RunOptions, Settings
from rail.afterburner.io.training_reader import LabelOptions
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.training.stars import MAX_STELLAR_REDSHIFT
from rail.afterburner.training.training_set import is_valid_redshift
from rail.afterburner.utils.arrays import Array, Columns, concatenate_rows, iterate_slices, make_row_slices, take_rows
from rail.afterburner.utils.options import Options, option, validate_option_names
from rail.afterburner.utils.progress import enable_stage_logging, log
from rail.afterburner.utils.sphere import RADIANS_PER_ARCSEC, to_unit_vectors

if TYPE_CHECKING:
    import pandas

MATCH_OUTCOME_DESCRIPTIONS = {
    "matched": "matched",
    "repeated": "repeat a galaxy's redshift",
    "insecure": "have no secure redshift",
    "unmatched": "match no object",
    "ambiguous": "match several objects",
    "conflicting": "disagree about one object",
}
"""The possible match outcomes of a spectrum, with their descriptions for the log."""
REDSHIFT_AGREEMENT_TOLERANCE = 0.005  # In ln(1 + z). Two correct redshifts of one galaxy differ by less.
FLOAT_FORMATTED_ID_PATTERN = re.compile(rb"-?\d+(\.0+|(\.\d+)?[eE]\+\d+)")
PHOTOMETRY_ROWS_PER_BLOCK = 20_000  # Only the blocks that contain a match are read in full.


@dataclass(frozen=True, kw_only=True)
class MatchOptions(Options):
    """Options for cross-matching a redshift list with a photometric catalogue."""

    match_by: str | None = option(
        None, "The join key. Unset: position, or id if either table has no positions.", choices=("position", "id")
    )
    match_radius: float = option(1.0, "The maximum separation of a match, in arcseconds.", within=(1e-3, 60))
    for_redshifts: dict[str, Any] | None = option(
        None, "Options for the redshift list only, such as {id_col: TARGETID, ra_col: RAJ2000, dec_col: DEJ2000}."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_option_names(
            self.for_redshifts or {},
            (*CatalogueOptions.get_field_types(), *PositionOptions.get_field_types()),
            " in for_redshifts",
        )


CROSS_MATCH_OPTION_GROUPS = (MatchOptions, PhotometryOptions, LabelOptions, CatalogueOptions, PositionOptions)


@dataclass(frozen=True, repr=False)
class CrossMatchResult:
    """A cross-matched training set and the match outcome of each spectrum.

    Attributes
    ----------
    table
        The matched objects' ids, positions and photometry, with one redshift each.
    outcomes
        For each `row` of the redshift list: its `redshift` and `outcome`, the number of `objects` that it matches, and
        the `object_row` and `separation` in arcseconds of the nearest.
    """

    table: AnnotatedTable
    outcomes: Columns

    def __repr__(self) -> str:
        counts = {
            description: np.count_nonzero(self.outcomes["outcome"] == name)
            for name, description in MATCH_OUTCOME_DESCRIPTIONS.items()
        }
        summary = ", ".join(f"{count:,} {description}" for description, count in counts.items() if count)
        return f"Of {len(self.outcomes['row']):,} spectra, {summary or 'none matched'}"

    def to_pandas(self) -> "pandas.DataFrame":
        """Return `outcomes` as a data frame."""
        import pandas

        return pandas.DataFrame(self.outcomes)


def match_redshifts(photometry: Any, redshifts: Any, **options: Any) -> CrossMatchResult:
    """Build a training set by cross-matching a photometric catalogue with a redshift list.

    Parameters
    ----------
    photometry, redshifts
        Tables or files. The photometry is streamed, so it may be a whole survey, including a HATS catalogue.
    **options
        `match_by`, `match_radius`, `for_redshifts`, and the options with which `fit` reads its spectra. `redshift_col`
        and `secure_if` name columns of the redshift list.

    Returns
    -------
    CrossMatchResult
        The match outcomes, and the `table` to pass to `fit`.
    """
    settings = Settings.from_keywords(options, (*CROSS_MATCH_OPTION_GROUPS, RunOptions))
    run_options = settings.get_options(RunOptions)
    with enable_stage_logging("match", run_options.progress, run_options.logging_level):
        return cross_match_catalogues(photometry, redshifts, settings)


def cross_match_catalogues(photometry: Any, redshifts: Any, settings: Settings) -> CrossMatchResult:
    """Cross-match a photometric catalogue with a redshift list, given parsed options.

    Parameters
    ----------
    photometry, redshifts
        As for `match_redshifts`.
    settings
        The run's options.
    """
    options, objects = settings.get_options(MatchOptions), open_inputs(photometry, settings, tag="photometry")
    reader = GalaxyReader.create_with_optional_positions(
        objects, resolve_training_photometry_options(objects.catalogue, settings), settings
    )
    # The photometry's file layout options do not apply to the redshift list.
    shared_options = {
        name: settings.user_options[name] for name in ("redshift_col", "secure_if") if name in settings.user_options
    }
    list_settings = Settings(
        shared_options | {"object_id_col": objects.id_column} | (options.for_redshifts or {}), settings.rail_defaults
    )
    try:
        spectra = open_inputs(redshifts, list_settings, tag="redshifts")
        redshift = spectra.catalogue.read_secure_redshifts(spectra.options)
    except InputError as error:
        raise InputError(f"{error} Options for reading the redshift list go in for_redshifts.") from error

    has_positions = reader.position_columns and get_position_columns(spectra.catalogue, list_settings)
    if options.match_by == "position" or (options.match_by is None and has_positions):
        pairs = _find_pairs_by_position(objects, settings, spectra, list_settings, options.match_radius)
    else:
        if options.match_by is None and "id_col" not in list_settings.user_options:
            _check_implicit_id_match(objects, spectra)
        pairs = _find_pairs_by_id(objects, spectra)
    outcomes = _classify_matches(pairs, redshift)
    matched_indices = np.flatnonzero(outcomes["outcome"] == "matched")
    matched_indices = matched_indices[np.argsort(outcomes["object_row"][matched_indices])]

    label_options = settings.get_options(LabelOptions)
    label_columns = list(filter(None, [label_options.weight_col, label_options.redshift_err_col]))
    filter_columns = list(settings.get_options(CatalogueOptions).secure_if or ())
    list_columns = [*filter_columns, *filter(spectra.catalogue.has_column, label_columns)]
    photometry_columns = [*reader.required_columns, *(name for name in label_columns if name not in list_columns)]
    table = AnnotatedTable(
        _read_rows(
            objects,
            [name for name in photometry_columns if name != FILE_INDEX_COLUMN],
            outcomes["object_row"][matched_indices],
        )
    )
    table |= take_rows(
        fill_masked_values(spectra.catalogue.read(list_columns, text_columns=filter_columns)), matched_indices
    )
    table[objects.options.redshift_col] = redshift[matched_indices]
    table.meta, table.units = {}, objects.get_units(reader.photometry_reader.options.columns)
    result = CrossMatchResult(table, outcomes)
    if not len(matched_indices):
        raise InputError(f"{result}. Check the positions or ids of {spectra.catalogue.label}, and match_radius.")
    (log.info if len(matched_indices) == len(redshift) else log.warning)("%s.", result)
    return result


def _find_pairs_by_position(
    objects: AlignedInputs, settings: Settings, spectra: AlignedInputs, list_settings: Settings, radius: float
) -> Columns:
    """Return the `spectrum` and `object` row indices and `separation` of all pairs within `radius` arcseconds."""
    from scipy.spatial import KDTree

    spectrum_vectors = to_unit_vectors(
        *spectra.catalogue.read(check_position_columns(spectra.catalogue, list_settings)).values()
    )
    spectrum_indices = np.flatnonzero(np.isfinite(spectrum_vectors).all(axis=1))
    tree, row_slices, pairs = KDTree(spectrum_vectors[spectrum_indices]), make_row_slices(len(objects)), []
    chunks = objects.catalogue.iter_chunks(check_position_columns(objects.catalogue, settings), row_slices)
    for row_slice, positions in zip(row_slices, chunks, strict=True):
        object_vectors = to_unit_vectors(*map(to_floats, positions.values()))
        candidate_indices = np.flatnonzero(np.isfinite(object_vectors).all(axis=1))
        candidate_indices = candidate_indices[
            np.isfinite(
                tree.query(object_vectors[candidate_indices], distance_upper_bound=radius * RADIANS_PER_ARCSEC)[0]
            )
        ]
        distances = tree.sparse_distance_matrix(
            KDTree(object_vectors[candidate_indices]), radius * RADIANS_PER_ARCSEC, output_type="ndarray"
        )
        pairs.append(
            {
                "spectrum": spectrum_indices[distances["i"]],
                "object": row_slice.start + candidate_indices[distances["j"]],
                "separation": distances["v"] / RADIANS_PER_ARCSEC,
            }
        )
    return concatenate_rows(pairs)


def _check_implicit_id_match(objects: AlignedInputs, spectra: AlignedInputs) -> None:
    """Raise `InputError` if the fallback to matching by id may replace an intended match by position."""
    remedy = "Options for the redshift list go in for_redshifts. To match by id, set match_by: id."
    catalogues = objects.catalogue, spectra.catalogue
    if all(catalogue.position_columns or find_unrecognized_positions(catalogue) for catalogue in catalogues):
        cause = next(
            describe_missing_positions(catalogue) for catalogue in catalogues if not catalogue.position_columns
        )
        raise InputError(f"{cause} {remedy}")
    if not (objects.id_column and spectra.id_column and objects.id_column.lower() == spectra.id_column.lower()):
        raise _make_no_shared_key_error(objects, spectra)
    other_column_count = len(spectra.catalogue.column_names) - len(spectra.options.label_columns) - 1
    if other_column_count >= 2 and _are_ids_row_numbers(spectra):  # Two such columns may be positions.
        cause = next(
            describe_missing_positions(catalogue) for catalogue in catalogues if not catalogue.position_columns
        )
        raise InputError(
            f"Column {spectra.id_column!r} of {spectra.catalogue.label} only numbers its rows, so it may not identify "
            f"the objects of {objects.catalogue.label}. {cause} {remedy}"
        )


def _are_ids_row_numbers(inputs: AlignedInputs) -> bool:
    """Test whether the ids are a permutation of the 0-based or 1-based row numbers."""
    ids = np.sort(inputs.read_all_rows([]).ids)
    return ids.dtype.kind != "S" and any(np.array_equal(ids, start + np.arange(len(ids))) for start in (0, 1))


def _make_no_shared_key_error(objects: AlignedInputs, spectra: AlignedInputs) -> InputError:
    return InputError(
        f"{spectra.catalogue.label} and {objects.catalogue.label} share neither positions nor a column of ids. "
        "Name the redshift list's columns in for_redshifts, as {ra_col: …, dec_col: …} or {id_col: …}."
    )


def _find_pairs_by_id(objects: AlignedInputs, spectra: AlignedInputs) -> Columns:
    """Return the `spectrum` and `object` row indices of all pairs with equal ids, with NaN as `separation`."""
    import pandas

    if not (objects.id_column and spectra.id_column):
        raise _make_no_shared_key_error(objects, spectra)
    ids = spectra.read_all_rows([]).ids
    if (
        ids.dtype.kind == "S"
        and objects.id_dtype.kind != "S"
        and all(map(FLOAT_FORMATTED_ID_PATTERN.fullmatch, ids.tolist()))
    ):
        ids = ids.astype(float)  # pandas writes an integer column as floats once it has had a missing value.
    list_label, object_label = (
        f"Column {inputs.id_column!r} of {inputs.catalogue.label}" for inputs in (spectra, objects)
    )
    spectrum_keys = pandas.DataFrame(
        {"id": make_join_keys(ids, objects.id_dtype, list_label), "spectrum": np.arange(len(ids))}
    )
    pairs = []
    for chunk in objects.iter_chunks([], make_row_slices(len(objects))):
        keys = make_join_keys(chunk.ids, ids.dtype, object_label)
        object_keys = pandas.DataFrame({"id": keys, "object": np.arange(chunk.rows.start, chunk.rows.stop)})
        chunk_pairs = spectrum_keys.merge(object_keys, on="id")
        pairs.append({name: chunk_pairs[name].to_numpy() for name in ("spectrum", "object")})
    all_pairs = concatenate_rows(pairs)
    return all_pairs | {"separation": np.full(len(all_pairs["object"]), np.nan)}


def _classify_matches(pairs: Columns, redshift: Array) -> Columns:
    """Return `CrossMatchResult.outcomes`. Of several consistent spectra of one object, the lower median is kept."""
    import pandas

    spectrum_count, farthest_first = len(redshift), np.argsort(-pairs["separation"], kind="stable")
    nearest_object, separation = np.full(spectrum_count, -1), np.full(spectrum_count, np.nan)
    nearest_object[pairs["spectrum"][farthest_first]] = pairs["object"][farthest_first]
    separation[pairs["spectrum"][farthest_first]] = pairs["separation"][farthest_first]
    match_counts = np.bincount(pairs["spectrum"], minlength=spectrum_count)
    is_secure = (np.abs(redshift) < MAX_STELLAR_REDSHIFT) | is_valid_redshift(redshift)
    outcome = np.select(
        [~is_secure, match_counts == 0, match_counts > 1], ["insecure", "unmatched", "ambiguous"], "conflicting"
    )

    unique_match_indices = np.flatnonzero(is_secure & (match_counts == 1))
    unique_match_indices = unique_match_indices[np.argsort(redshift[unique_match_indices], kind="stable")]
    log_redshift_by_object = pandas.Series(np.log1p(redshift[unique_match_indices])).groupby(
        nearest_object[unique_match_indices]
    )
    is_consistent = (
        log_redshift_by_object.transform("max") - log_redshift_by_object.transform("min") < REDSHIFT_AGREEMENT_TOLERANCE
    ).to_numpy()
    is_median = (log_redshift_by_object.cumcount() == (log_redshift_by_object.transform("size") - 1) // 2).to_numpy()
    outcome[unique_match_indices[is_consistent]] = np.where(is_median[is_consistent], "matched", "repeated")
    match_columns = {"objects": match_counts, "object_row": nearest_object, "separation": separation}
    return {"row": np.arange(spectrum_count), "redshift": redshift, "outcome": outcome} | match_columns


def _read_rows(objects: AlignedInputs, column_names: list[str], row_indices: Array) -> Columns:
    """Read the id and the columns `column_names` at the ascending `row_indices`."""
    blocks = list(iterate_slices(len(objects), PHOTOMETRY_ROWS_PER_BLOCK))
    row_slices = [blocks[index] for index in np.unique(row_indices // PHOTOMETRY_ROWS_PER_BLOCK)] or [slice(0, 0)]
    tables = []
    for chunk in objects.iter_chunks(column_names, row_slices):
        local_indices = (
            row_indices[slice(*np.searchsorted(row_indices, (chunk.rows.start, chunk.rows.stop)))] - chunk.rows.start
        )
        tables.append(take_rows(({} if objects.id_column else {"object_id": chunk.ids}) | chunk.columns, local_indices))
    table = concatenate_rows(tables)
    # Boolean columns are filled with False, because the fill value −99 would convert to True.
    return {
        name: np.ma.filled(values, False) if values.dtype == bool else fill_masked_values({name: values})[name]
        for name, values in table.items()
    }
