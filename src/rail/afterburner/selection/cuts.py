"""Confidence cuts on a whole catalogue, in constant memory."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.flags import UNUSABLE_FLAGS, Flag
from rail.afterburner.utils.arrays import Array, Columns, TableScan, take_rows
from rail.afterburner.utils.options import Options, option

RADIX_DIGIT_BITS = 16
SAMPLE_WEIGHT_COLUMN = "sample_weight"
"""The output column that holds a survey's `sample_weight_col`."""


@dataclass(frozen=True, kw_only=True)
class CutOptions(Options):
    """Options that set the `selected` column."""

    min_confidence: float | None = option(None, "Select the galaxies with at least this confidence.", within=(0, 1))
    keep_fraction: float | None = option(
        None, "Select this fraction of the whole catalogue, in order of decreasing confidence.", within=(0, 1)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        set_option_names = [
            option_field.name for option_field in fields(self) if getattr(self, option_field.name) is not None
        ]
        if len(set_option_names) > 1 and (self.min_confidence is not None or self.keep_fraction is not None):
            raise InputError(f"Options {' and '.join(set_option_names)} each choose the threshold. Set only one.")


def get_sample_weights(table: Columns) -> Array:
    """Return each row's sample weight for thresholds, bin edges and accuracy, in which a negative one counts as 0.

    Parameters
    ----------
    table
        Columns of an output table.
    """
    return get_signed_weights(table).clip(min=0)


def get_signed_weights(table: Columns) -> Array:
    """Return each row's weight in n(z), or 1 if the table has no `SAMPLE_WEIGHT_COLUMN`.

    Parameters
    ----------
    table
        Columns of an output table. A weight that includes a shear response may be negative.
    """
    return (
        table[SAMPLE_WEIGHT_COLUMN].astype(float)
        if SAMPLE_WEIGHT_COLUMN in table
        else np.ones(len(next(iter(table.values()))))
    )


@dataclass(frozen=True)
class ConfidenceCut:
    """A cut that selects the galaxies with a confidence above `threshold` and none of the `excluded_flags`.

    Attributes
    ----------
    tie_weight
        Galaxies exactly at the threshold are selected in row order, up to about this total weight.
    """

    threshold: float
    tie_weight: float = np.inf
    excluded_flags: Flag = UNUSABLE_FLAGS

    def find_ties(self, scores: Columns) -> Array:
        """Return the mask of the eligible rows whose confidence equals the threshold.

        Parameters
        ----------
        scores
            A table with `confidence` and `flags`.
        """
        return ~self.excluded_flags.is_set(scores["flags"]) & (scores["confidence"] == self.threshold)

    def select_rows(self, scores: Columns) -> Array:
        """Return the mask of the selected rows of a catalogue, or of its first chunk.

        Parameters
        ----------
        scores
            A table with `confidence`, `flags` and optional `sample_weight`.
        """
        tied_rows, weights = self._find_tied_rows(scores)
        is_selected = ~self.excluded_flags.is_set(scores["flags"]) & (scores["confidence"] > self.threshold)
        is_selected[tied_rows] = np.cumsum(weights) - weights / 2 < self.tie_weight
        return np.asarray(is_selected)

    def skip_rows(self, scores: Columns) -> Self:
        """Return the cut for the rows that follow a chunk, whose ties have used part of `tie_weight`.

        Parameters
        ----------
        scores
            The chunk, as for `select_rows`.
        """
        return replace(self, tie_weight=self.tie_weight - self._find_tied_rows(scores)[1].sum())

    def mark_chunks(self, chunks: Iterable[Columns]) -> Iterator[Columns]:
        """Yield each chunk of a catalogue with its `selected` column.

        Parameters
        ----------
        chunks
            The consecutive chunks, as for `select_rows`.
        """
        cut = self
        for scores in chunks:
            yield scores | {"selected": cut.select_rows(scores)}
            cut = cut.skip_rows(scores)

    def _find_tied_rows(self, scores: Columns) -> tuple[Array, Array]:
        """Return the indices of the rows of `find_ties`, and their sample weights."""
        rows = np.flatnonzero(self.find_ties(scores))
        return rows, get_sample_weights(take_rows(scores, rows))


def choose_cut(
    options: CutOptions, scan: TableScan, default_threshold: float, excluded_flags: Flag = UNUSABLE_FLAGS
) -> ConfidenceCut:
    """Return the cut that `options` specify for a catalogue.

    Parameters
    ----------
    options
        The cut options.
    scan
        Yields chunks of the catalogue's scores. It is called only for `keep_fraction`.
    default_threshold
        The threshold if neither `min_confidence` nor `keep_fraction` is set.
    excluded_flags
        The flags that exclude a row from the selection.
    """
    if options.keep_fraction is not None:
        total_weight = sum(get_sample_weights(scores) @ ~Flag.EXCLUDED.is_set(scores["flags"]) for scores in scan())
        return find_cut_for_total_weight(scan, options.keep_fraction * total_weight, excluded_flags)
    return ConfidenceCut(
        default_threshold if options.min_confidence is None else options.min_confidence, excluded_flags=excluded_flags
    )


def find_cut_for_total_weight(
    scan: TableScan, target_weight: float, excluded_flags: Flag = UNUSABLE_FLAGS
) -> ConfidenceCut:
    """Find the cut that selects a total weight of `target_weight`, to the nearest galaxy.

    This is a radix selection: non-negative floats sort like their bit patterns, so each pass determines
    `RADIX_DIGIT_BITS` more bits of the threshold.

    Parameters
    ----------
    scan
        Yields chunks of the catalogue's scores. It is called once per pass.
    target_weight
        The sum of the sample weights to select. If the eligible rows have less, all of them are selected.
    excluded_flags
        The flags that exclude a row from the selection.
    """
    if target_weight == 0:
        return ConfidenceCut(1.0, tie_weight=0)
    prefix = 0
    for shift in range(64 - RADIX_DIGIT_BITS, -1, -RADIX_DIGIT_BITS):
        histogram = np.zeros(2**RADIX_DIGIT_BITS)
        for scores in scan():
            leading_bits = np.abs(scores["confidence"], dtype=float).view(np.int64) >> shift
            rows = (leading_bits >> RADIX_DIGIT_BITS == prefix) & ~excluded_flags.is_set(scores["flags"])
            histogram += np.bincount(
                leading_bits[rows] & (2**RADIX_DIGIT_BITS - 1), get_sample_weights(scores)[rows], len(histogram)
            )
        suffix_sums = np.cumsum(histogram[::-1])[::-1]
        if suffix_sums[0] < target_weight * (1 - 1e-9):
            return ConfidenceCut(0.0, excluded_flags=excluded_flags)
        digit = int(np.flatnonzero(suffix_sums >= min(target_weight, suffix_sums[0]))[-1])
        target_weight -= suffix_sums[digit] - histogram[digit]
        prefix = prefix << RADIX_DIGIT_BITS | digit
    return ConfidenceCut(float(np.int64(prefix).view(float)), tie_weight=target_weight, excluded_flags=excluded_flags)
