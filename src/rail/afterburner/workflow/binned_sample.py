"""Chunked accumulation of the n(z) sufficient statistics from a catalogue, its PDFs and its bins."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.flags import UNUSABLE_FLAGS, Flag
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs, validate_survey_columns
from rail.afterburner.io.inputs import AlignedInputs, InputChunk
from rail.afterburner.io.sampling import (
    MAX_SURVEY_READ_ROWS,
    build_candidate_table,
    compute_sample_size,
    draw_sampling_seed,
    select_bottom_k,
    to_galaxies,
)
from rail.afterburner.io.settings import Settings, SurveyColumnOptions
from rail.afterburner.nz.held_out import summarize_pdfs
from rail.afterburner.nz.sufficient_statistics import NzStacker, NzSufficientStatistics, make_nz_grid
from rail.afterburner.pdfs.gridded import GridOptions, Pdfs
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.selection.bins import SURVEY_BIN_COLUMN, UNASSIGNED_BIN_INDEX
from rail.afterburner.utils.arrays import Columns
from rail.afterburner.utils.threads import map_in_threads
from rail.afterburner.workflow.bin_table import BinTable
from rail.afterburner.workflow.scored_sample import make_pdf_slices, subsample_slices

# If PDFs are not stored, this many are recomputed for the shape of n(z). Its mean uses all rows.
NZ_SHAPE_SAMPLE_ROWS = 100_000


def make_shape_sample_slices(row_count: int, total_row_count: int, chunk_slices: list[slice]) -> list[slice]:
    """Return the row slices of one catalogue's proportional part of the `NZ_SHAPE_SAMPLE_ROWS` subsample.

    Parameters
    ----------
    row_count
        The number of rows in the catalogue.
    total_row_count
        The number of rows in the whole survey.
    chunk_slices
        The catalogue's chunks, which bound the size of the returned slices.
    """
    return subsample_slices(
        row_count, math.ceil(NZ_SHAPE_SAMPLE_ROWS * row_count / max(total_row_count, 1)), chunk_slices
    )


def merge_nz_statistics(statistics: Iterable[NzSufficientStatistics]) -> NzSufficientStatistics:
    """Sum the sufficient statistics of several chunks.

    Parameters
    ----------
    statistics
        The statistics of at least one chunk.
    """
    return functools.reduce(operator.add, statistics)


class BinnedSample:
    """A catalogue, its PDFs and its bin assignments, validated against each other.

    Parameters
    ----------
    catalogue, pz, bins
        The three inputs, each a file or in memory. `bins` is as for `BinTable`.
    bands
        The photometry options for reading `catalogue`.
    settings
        The user's options.
    total_row_count
        The number of rows in the whole survey, if `catalogue` is only a part of it.

    Attributes
    ----------
    grid
        The redshift grid of the n(z).
    chunk_slices
        The row slices of the chunks.
    """

    def __init__(
        self,
        catalogue: Any,
        pz: Any,
        bins: Any,
        bands: PhotometryOptions,
        settings: Settings,
        total_row_count: int | None = None,
    ) -> None:
        inputs = open_inputs(catalogue, settings, pz)
        assert inputs.ensemble is not None
        self.ensemble = inputs.ensemble
        self.reader = GalaxyReader.create_with_optional_positions(inputs, bands, settings)
        self.bins = BinTable(bins, inputs, settings.get_options(SurveyColumnOptions).bin_col)
        if bins is not None and self.bins.has_ids:
            AlignedInputs(self.bins.catalogue, self.ensemble, CatalogueOptions())
        self._total_row_count = total_row_count or len(inputs)
        validate_survey_columns(inputs.catalogue, settings | {"bin_col": None})
        self._grid_points = settings.get_options(GridOptions).points
        self.grid = make_nz_grid(self._grid_points if self.ensemble.grid is None else self.ensemble.grid)
        self.chunk_slices = make_pdf_slices(self.ensemble, self._grid_points)

    def compute_statistics(
        self, stacker: NzStacker, chunk_slices: Sequence[slice] | None = None
    ) -> NzSufficientStatistics:
        """Compute the n(z) sufficient statistics. The catalogue's sample weights override those in the bin table.

        Parameters
        ----------
        stacker
            The stacker that computes the statistics of each chunk.
        chunk_slices
            The chunks to include. If None, all chunks.
        """
        chunk_slices = self.chunk_slices if chunk_slices is None else chunk_slices or [slice(0, 0)]

        def compute_chunk_statistics(item: tuple[InputChunk, Columns]) -> NzSufficientStatistics:
            return stacker.compute_statistics(*self._decode_chunk(*item))

        def stack_chunk_pdfs(item: tuple[InputChunk, Columns]) -> NzSufficientStatistics:
            return stacker.stack_pdfs(*self._decode_chunk(*item)[1:])  # type: ignore[arg-type]

        if self.ensemble.is_stored:
            return merge_nz_statistics(
                map_in_threads(compute_chunk_statistics, self._iterate_chunks(chunk_slices, with_pdfs=True))
            )
        shape_sample_slices = make_shape_sample_slices(len(self.ensemble), self._total_row_count, self.chunk_slices)
        return merge_nz_statistics(
            map_in_threads(compute_chunk_statistics, self._iterate_chunks(chunk_slices, False))
        ) + merge_nz_statistics(map_in_threads(stack_chunk_pdfs, self._iterate_chunks(shape_sample_slices, True)))

    def draw_binned_sample(self, options: AdaptationOptions, with_summaries: bool) -> Galaxies:
        """Draw the sample of `draw_survey_sample`, with each galaxy's bin among its `survey_columns`.

        Parameters
        ----------
        options
            The adaptation options, which give the random seed.
        with_summaries
            Whether those columns also include the result of `summarize_pdfs`.
        """
        row_count, seed = len(self.ensemble), draw_sampling_seed(options)
        sample_size, candidates = compute_sample_size(row_count, bool(self.reader.position_columns)), list[Columns]()
        slices = subsample_slices(row_count, MAX_SURVEY_READ_ROWS, self.chunk_slices)
        for item in self._iterate_chunks(slices, with_summaries or not self.bins.is_native):
            galaxies, pdfs, table = self._decode_chunk(*item)
            columns = galaxies.survey_columns | {SURVEY_BIN_COLUMN: table["tomo_bin_index"]}
            columns |= summarize_pdfs(pdfs, {}) if with_summaries and pdfs is not None else {}
            table = build_candidate_table(replace(galaxies, survey_columns=columns), seed)
            candidates = [select_bottom_k([*candidates, table], sample_size)]
        return to_galaxies(candidates[0])

    def _decode_chunk(self, chunk: InputChunk, table: Columns) -> tuple[Galaxies, Pdfs | None, Columns]:
        """Decode a chunk. The catalogue's weights replace the table's, and an unusable galaxy is in no bin."""
        galaxies = self.reader.decode_galaxies(chunk)
        pdfs = self.ensemble.decode(chunk.stored_pdfs, self._grid_points) if chunk.stored_pdfs else None
        flags = table["flags"].astype(np.int32) | (0 if pdfs is None else pdfs.flags)
        if not self.bins.is_native:
            flags |= 0 if galaxies.usable_mask is None else Flag.EXCLUDED.to_bitmask(~galaxies.usable_mask)
            bin_indices = np.where(UNUSABLE_FLAGS.is_set(flags), UNASSIGNED_BIN_INDEX, table["tomo_bin_index"])
            table = table | {"tomo_bin_index": bin_indices}
        return galaxies, pdfs, table | galaxies.survey_columns | {"flags": flags}

    def _iterate_chunks(self, chunk_slices: Sequence[slice], with_pdfs: bool) -> Iterator[tuple[InputChunk, Columns]]:
        """Yield each input chunk with its bin columns, and with `zmean` if the PDFs are neither stored nor read."""
        chunks = self.reader.inputs.iter_chunks(self.reader.required_columns, chunk_slices, with_pdfs)
        mean_chunks = self.ensemble.ancil.iter_chunks(
            [] if with_pdfs or self.ensemble.is_stored else ["zmean"], chunk_slices
        )
        for chunk, table, mean_columns in zip(chunks, self.bins.iter_chunks(chunk_slices), mean_chunks, strict=True):
            yield chunk, table | mean_columns
