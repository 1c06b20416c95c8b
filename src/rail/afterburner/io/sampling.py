"""Uniform bottom-k sampling of a survey, in constant memory and bounded time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from rail.afterburner.adaptation import sky_map_fit, survey_comparison
from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.identity.hashing import draw_uniform_from_hashes, hash_rows
from rail.afterburner.io.galaxy_reader import GalaxyReader
from rail.afterburner.io.inputs import InputChunk
from rail.afterburner.io.positions import report_missing_positions
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import (
    Array,
    Columns,
    concatenate_rows,
    find_bottom_k_indices,
    make_row_slices,
    take_rows,
)
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.utils.threads import map_in_threads

SURVEY_SAMPLE_BLOCK_COUNT = 200
TABLE_ATTRIBUTES = ("extra_features", "survey_columns")  # Their columns are stored as "<attribute>:<name>".
SURVEY_ROWS_PER_MAP_SAMPLE_ROW = 10  # Fitting a map then takes a small fraction of the prediction time.
MIN_ROWS_PER_DECODE = 5000  # For fewer rows, the fixed overhead dominates the decoding time.
MAX_SURVEY_READ_ROWS = 1_000_000  # Up to this row count, the sample does not depend on the row order.


def make_evenly_spaced_slices(
    row_count: int, max_rows: int, block_count: int = SURVEY_SAMPLE_BLOCK_COUNT
) -> list[slice]:
    """Return slices that cover all rows, or `max_rows` of them in evenly spaced blocks if there are more.

    Files are often sorted by position or by redshift, so their first rows are not a representative sample.

    Parameters
    ----------
    row_count
        The number of rows in the catalogue.
    max_rows
        The maximum number of rows to cover.
    block_count
        The number of blocks, if not all rows are covered.
    """
    if row_count <= max_rows:
        return make_row_slices(row_count)
    block_size = max_rows // block_count
    return [
        slice(start, start + block_size)
        for start in np.linspace(0, row_count - block_size, block_count).astype(int).tolist()
    ]


def build_candidate_table(galaxies: Galaxies, seed: Array, max_key: float = 1.0, **extra_columns: Array) -> Columns:
    """Build the table of usable galaxies that are candidates for a sample.

    Its column `sampling_key` is a uniform variate in (0, 1) from a hash of the galaxy's magnitudes.

    Parameters
    ----------
    galaxies
        The galaxies to sample.
    seed
        A random integer that seeds the sampling keys, as (1,).
    max_key
        Galaxies with a larger sampling key are omitted.
    **extra_columns
        Additional columns, each as (galaxies,).
    """
    table = {"sampling_key": draw_uniform_from_hashes(hash_rows(galaxies.magnitudes), seed)[:, 0]} | extra_columns
    table |= {"flux": galaxies.flux, "errors": galaxies.flux_errors}
    for attribute in TABLE_ATTRIBUTES:
        table |= {f"{attribute}:{name}": values for name, values in getattr(galaxies, attribute).items()}
    table |= {
        name: values for name in ("positions", "file_keys", "sizes") if (values := getattr(galaxies, name)) is not None
    }
    return take_rows(table, np.flatnonzero(galaxies.is_usable_detection & (table["sampling_key"] <= max_key)))


def select_bottom_k(tables: Sequence[Columns], sample_size: int) -> Columns:
    """Return the rows with the smallest sampling keys, in ascending order of key.

    Parameters
    ----------
    tables
        Tables from `build_candidate_table`.
    sample_size
        The maximum number of rows.
    """
    candidates = concatenate_rows(tables)
    return take_rows(candidates, find_bottom_k_indices(candidates["sampling_key"], sample_size))


def to_galaxies(table: Columns, ids: Array | None = None) -> Galaxies:
    """Convert a candidate table to `Galaxies`.

    Parameters
    ----------
    table
        A table from `build_candidate_table` or `select_bottom_k`.
    ids
        The galaxies' ids, as (rows,), or None.
    """
    features, survey_columns = (
        {name.partition(":")[2]: values for name, values in table.items() if name.startswith(f"{attribute}:")}
        for attribute in TABLE_ATTRIBUTES
    )
    return Galaxies(
        table["flux"],
        table["errors"],
        ids,
        table.get("positions"),
        extra_features=features,
        file_keys=table.get("file_keys"),
        sizes=table.get("sizes"),
        survey_columns=survey_columns,
    )


def draw_bottom_k_sample(
    reader: GalaxyReader,
    slices: Sequence[slice],
    sample_size: int,
    rng: np.random.Generator,
    in_order: bool = False,
    is_candidate: Callable[[Galaxies], Array] | None = None,
) -> tuple[Galaxies, Array]:
    """Draw a uniform sample of a catalogue's usable galaxies.

    The rows with the smallest sampling keys are selected, so the sample does not depend on the row order. The memory
    used is little more than the sample's.

    Parameters
    ----------
    reader
        The reader of the catalogue.
    slices
        The row ranges to sample from, in ascending order.
    sample_size
        The maximum number of galaxies.
    rng
        The random generator that seeds the sampling keys.
    in_order
        Whether to return the galaxies in row order, rather than shuffled.
    is_candidate
        A function that returns the mask of the galaxies to sample from. If None, all usable galaxies.

    Returns
    -------
    tuple
        The galaxies, and their ids, which are row numbers if the catalogue has no id column.
    """
    seed = rng.integers(2**63, size=1)
    candidate_tables: list[Columns] = []
    candidate_count, max_key = 0, 1.0

    def decode_candidates(chunk: InputChunk) -> Columns:
        rows = np.arange(chunk.rows.start, chunk.rows.stop)
        galaxies = reader.decode_galaxies(chunk)
        if is_candidate is not None:
            galaxies = replace(galaxies, usable_mask=galaxies.is_usable_detection & is_candidate(galaxies))
        return build_candidate_table(galaxies, seed, max_key, id=chunk.ids, row=rows)

    for table in map_in_threads(
        decode_candidates, _coalesce_chunks(reader.inputs.iter_chunks(reader.required_columns, slices, with_pdfs=False))
    ):
        candidate_tables.append(table)
        candidate_count += len(table["id"])
        if candidate_count > 1.2 * sample_size:
            candidate_tables, candidate_count = [select_bottom_k(candidate_tables, sample_size)], sample_size
            max_key = candidate_tables[0]["sampling_key"].max()
    sample = select_bottom_k(candidate_tables, sample_size)
    if in_order:
        sample = take_rows(sample, np.argsort(sample["row"]))
    return to_galaxies(sample, sample["id"] if reader.inputs.id_column else None), sample["id"]


def _coalesce_chunks(chunks: Iterator[InputChunk]) -> Iterator[InputChunk]:
    """Yield `chunks` with the small ones concatenated. The `rows` of such a chunk preserve only the row order."""
    for first_chunk in chunks:
        group, row_count = [first_chunk], len(first_chunk.ids)
        while row_count < MIN_ROWS_PER_DECODE and (chunk := next(chunks, None)) is not None:
            group.append(chunk)
            row_count += len(chunk.ids)
        if len(group) == 1:
            yield first_chunk
        else:
            rows, ids = (
                slice(first_chunk.rows.start, first_chunk.rows.start + row_count),
                np.concatenate([member.ids for member in group]),
            )
            yield InputChunk(rows, ids, concatenate_rows([member.columns for member in group]), {})


def draw_survey_sample(reader: GalaxyReader, options: AdaptationOptions) -> Galaxies:
    """Draw the sample on which a survey's photometry is measured.

    Parameters
    ----------
    reader
        The reader of the survey. With positions, the sample may be larger, for the zero-point map.
    options
        The adaptation options, which give the random seed.
    """
    reader.check_extinction()
    sample_size = compute_sample_size(len(reader.inputs), bool(reader.position_columns))
    return draw_bottom_k_sample(
        reader,
        make_evenly_spaced_slices(len(reader.inputs), MAX_SURVEY_READ_ROWS),
        sample_size,
        options.create_rng(RandomStream.SURVEY_SAMPLE),
    )[0]


def draw_adaptation_sample(reader: GalaxyReader, options: AdaptationOptions) -> Galaxies:
    """Draw the survey sample that a model is adapted to, and report if a zero-point map lacks positions.

    Parameters
    ----------
    reader
        The reader of the survey.
    options
        The adaptation options.
    """
    if options.zero_point_map and options.zero_points == "auto":
        report_missing_positions(reader.inputs.catalogue, "One set of zero points serves the whole survey.")
    return draw_survey_sample(reader, options)


def draw_in_memory_sample(survey: Galaxies, options: AdaptationOptions) -> Galaxies:
    """Draw the same sample as `draw_survey_sample`, from galaxies in memory.

    Parameters
    ----------
    survey
        All galaxies of the survey.
    options
        The adaptation options, which give the random seed.
    """
    tables = [
        build_candidate_table(survey[rows], draw_sampling_seed(options))
        for rows in make_evenly_spaced_slices(len(survey), MAX_SURVEY_READ_ROWS)
    ]
    return to_galaxies(select_bottom_k(tables, compute_sample_size(len(survey), survey.positions is not None)))


def draw_sampling_seed(options: AdaptationOptions) -> Array:
    """Draw the seed of a survey sample's sampling keys, as (1,).

    Parameters
    ----------
    options
        The adaptation options, which give the random seed.
    """
    return options.create_rng(RandomStream.SURVEY_SAMPLE).integers(2**63, size=1)


def compute_sample_size(row_count: int, has_positions: bool) -> int:
    """Compute the maximum number of galaxies in a survey's sample.

    Parameters
    ----------
    row_count
        The number of rows in the survey.
    has_positions
        Whether the survey has sky positions. A zero-point map uses more galaxies than the other measurements.
    """
    return max(
        min(row_count // SURVEY_ROWS_PER_MAP_SAMPLE_ROW, sky_map_fit.MAX_SKY_MAP_ROWS) if has_positions else 0,
        survey_comparison.MAX_SURVEY_COMPARISON_ROWS,
    )
