"""Tomographic bins in photometric redshift."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from rail.afterburner.errors import InputError
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN, get_sample_weights
from rail.afterburner.utils.arrays import Array, Columns
from rail.afterburner.utils.options import Options, option

UNASSIGNED_BIN_INDEX = -99
SURVEY_BIN_COLUMN = "survey_bin_index"
"""The output column that holds a survey's `bin_col`."""
SURVEY_COLUMNS = (SAMPLE_WEIGHT_COLUMN, SURVEY_BIN_COLUMN)
MAX_TOMOGRAPHIC_BINS = 200
BIN_EDGE_RESOLUTION, MAX_BIN_EDGE = 1e-4, 20.0


class BinEdges(np.ndarray):
    """The edges of existing bins, with the options that assigned galaxies to them.

    Passed as `bin_edges`, it reproduces those bins. Copies, slices and pickles retain `assignment_options`. Arithmetic
    and conversion to a list return plain numbers.

    Attributes
    ----------
    assignment_options
        The values of `bin_by` and, in assignment by probability, `min_bin_probability`.
    """

    assignment_options: Mapping[str, Any]

    def __array_finalize__(self, source: Any) -> None:
        self.assignment_options = getattr(source, "assignment_options", {})

    def __array_wrap__(self, array: Array, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else np.asarray(array)

    def __reduce__(self) -> tuple[Any, ...]:
        return create_bin_edges, (self.tolist(), self.assignment_options)


def create_bin_edges(edges: ArrayLike, assignment_options: Mapping[str, Any]) -> BinEdges:
    """Create `BinEdges` from a copy of `edges`.

    Parameters
    ----------
    edges
        The redshift edges, as (bins + 1,).
    assignment_options
        As for `BinEdges`.
    """
    bin_edges = np.array(edges, float).view(BinEdges)
    bin_edges.assignment_options = assignment_options
    return bin_edges


@dataclass(frozen=True, kw_only=True)
class PointOptions(Options):
    """Options that choose a galaxy's point estimate of redshift."""

    zphot_col: str | None = option(
        None,
        "A column of the scores, or zmode, zmean or zmedian of the PDFs. Unset: the scores' zphot or z_neighbour.",
    )


@dataclass(frozen=True, kw_only=True)
class BinRangeOptions(Options):
    """Options that set the redshift range of the tomographic bins."""

    bin_zmin: float | None = option(None, "Lower edge of the first bin. Unset: the sample's.", within=(0, MAX_BIN_EDGE))
    bin_zmax: float | None = option(None, "Upper edge of the last bin. Unset: the sample's.", within=(0, MAX_BIN_EDGE))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bin_zmax is not None and self.bin_zmax <= (self.bin_zmin or 0):
            raise InputError(f"Option bin_zmax ({self.bin_zmax}) must be above bin_zmin ({self.bin_zmin or 0}).")


@dataclass(frozen=True, kw_only=True)
class BinOptions(BinRangeOptions):
    """Options that divide the selected galaxies into tomographic bins."""

    n_bins: int = option(5, "Number of bins.", within=(1, MAX_TOMOGRAPHIC_BINS))
    binning: str = option("equal_count", "How the bin edges are spaced.", choices=("equal_count", "equal_width"))
    bin_edges: tuple[float, ...] | None = option(
        None, "Explicit bin edges, instead of n_bins and binning.", within=(0, MAX_BIN_EDGE)
    )
    bin_by: str | None = option(
        None,
        "Assign a galaxy to its most probable bin, or to that of its zphot. Unset: the most probable if "
        "bin_edges is given and zphot_col is not, but the bin_edges of a result keep that result's rule.",
        choices=("probability", "zphot"),
    )
    min_bin_probability: float = option(
        0.0, "Exclude galaxies whose most probable bin has a probability below this.", within=(0, 1)
    )

    def __post_init__(self) -> None:
        if isinstance(self.bin_edges, BinEdges) and self.bin_by is None and not self.min_bin_probability:
            for name, value in self.bin_edges.assignment_options.items():
                object.__setattr__(self, name, value)
        super().__post_init__()
        edges = self.bin_edges
        if (self.min_bin_probability or self.bin_by == "probability") and (edges is None or self.bin_by == "zphot"):
            raise InputError("Options min_bin_probability and bin_by probability need bin_edges, and not bin_by zphot.")
        if edges is not None and not (2 <= len(edges) <= MAX_TOMOGRAPHIC_BINS + 1 and (np.diff(edges) > 0).all()):
            raise InputError(
                f"Option bin_edges must be 2 to {MAX_TOMOGRAPHIC_BINS + 1} increasing redshifts, not {list(edges)}."
            )


@dataclass(frozen=True)
class BinAssignmentRule:
    """The rule that assigns galaxies to bins, with all that is needed to apply it to held-out training galaxies.

    Attributes
    ----------
    edges
        The redshift edges, as (bins + 1,). `from_options` and `from_metadata` create them as `BinEdges`. They are NaN
        for the survey's own bins.
    min_bin_probability
        The minimum probability with which a galaxy is assigned to its most probable bin. None if it is assigned by the
        point estimate in `zphot_col`.
    threshold
        The confidence threshold of the selection, or None if it is unknown.
    is_selected_by_nnc
        Whether that confidence is the NNC's, rather than computed from the PDFs.
    """

    edges: Array
    min_bin_probability: float | None = None
    zphot_col: str = "zphot"
    threshold: float | None = None
    is_selected_by_nnc: bool = False

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def has_edges(self) -> bool:
        """Whether the bins are intervals of photometric redshift, rather than the survey's own."""
        return not np.isnan(self.edges[0])

    @property
    def is_repeatable(self) -> bool:
        """Whether the selection and the bins can be applied to other galaxies."""
        return self.has_edges and self.threshold is not None

    @classmethod
    def from_options(
        cls, options: BinOptions, edges: Array, zphot_col: str, is_default_zphot: bool, cut_metadata: Mapping[str, Any]
    ) -> Self:
        """Build the rule for a selected sample.

        Parameters
        ----------
        options
            The binning options.
        edges
            The redshift edges, as (bins + 1,).
        zphot_col
            The column of the point estimate.
        is_default_zphot
            Whether `zphot_col` is the default point estimate of the PDFs. Only then does `bin_edges` alone imply
            assignment by probability.
        cut_metadata
            The attributes that record the selection, such as `threshold`.
        """
        is_requested = options.bin_by == "probability" or options.min_bin_probability > 0
        by_probability = is_requested or (options.bin_by is None and options.bin_edges is not None and is_default_zphot)
        bin_metadata = {"bin_edges": edges, "zphot_col": zphot_col}
        return cls.from_metadata(
            {**cut_metadata, **bin_metadata}
            | ({"min_bin_probability": options.min_bin_probability} if by_probability else {})
        )

    @classmethod
    def from_metadata(cls, meta: Mapping[str, Any]) -> Self:
        """Read the rule from a table's attributes.

        Parameters
        ----------
        meta
            The attributes, including `bin_edges`. A `threshold` with a `delta_z` is NezNet's. It does not apply to
            other galaxies, and is ignored. So is NaN, which marks a cut of the user's own.
        """
        threshold = None if "delta_z" in meta else meta.get("threshold")
        threshold = None if threshold is None or np.isnan(threshold) else threshold
        is_selected_by_nnc = bool(meta.get("selected_by_nnc", "boundary" in meta))
        min_bin_probability = meta.get("min_bin_probability")
        edges = create_bin_edges(meta["bin_edges"], _get_assignment_options(min_bin_probability))
        return cls(edges, min_bin_probability, meta.get("zphot_col", "zphot"), threshold, is_selected_by_nnc)

    @property
    def metadata(self) -> dict[str, Any]:
        """The table attributes that `from_metadata` reads."""
        meta = {"bin_edges": self.edges, "zphot_col": self.zphot_col, "selected_by_nnc": self.is_selected_by_nnc}
        optional_meta = {"min_bin_probability": self.min_bin_probability, "threshold": self.threshold}
        return meta | {name: value for name, value in optional_meta.items() if value is not None}

    @property
    def option_values(self) -> dict[str, Any]:
        """The values of `BinOptions` that assign other galaxies to the same bins."""
        if not self.has_edges:
            return {}
        return {"bin_edges": self.edges.tolist()} | _get_assignment_options(self.min_bin_probability)

    def assign_rows(self, table: Columns, pdfs: Pdfs | None) -> Columns:
        """Assign the selected rows of a score table to their own bins if it has them, and else by `assign_galaxies`.

        Parameters
        ----------
        table
            The columns `zphot` and `selected`, and optionally `SURVEY_BIN_COLUMN`.
        pdfs
            As for `assign_galaxies`.
        """
        if SURVEY_BIN_COLUMN in table:
            bin_indices = np.where(table["selected"], table[SURVEY_BIN_COLUMN], UNASSIGNED_BIN_INDEX)
            return {"tomo_bin_index": bin_indices.astype(np.int32)}
        return self.assign_galaxies(table["zphot"], table["selected"] != 0, pdfs)

    def assign_galaxies(self, zphot: Array, selected: Array, pdfs: Pdfs | None) -> Columns:
        """Assign galaxies to bins.

        In assignment by probability, the redshifts below the first edge and those above the last count as two more
        bins. A galaxy that is most probably in either is unassigned.

        Parameters
        ----------
        zphot
            The point estimates, as (galaxies,).
        selected
            The mask of selected galaxies, as (galaxies,). The others are unassigned.
        pdfs
            The galaxies' PDFs. They may be None if `min_bin_probability` is.

        Returns
        -------
        Columns
            `tomo_bin_index` and, in assignment by probability, `bin_probability`.
        """
        if self.min_bin_probability is None:
            return {"tomo_bin_index": assign_bins(np.where(selected, zphot, np.nan), self.edges)}
        assert pdfs is not None
        edge_cdf = pdfs.cdf(np.tile(self.edges, (len(pdfs), 1))) * pdfs.on_grid_probability[:, None]
        edge_cdf[:, self.edges >= MAX_BIN_EDGE] = 1  # Such a bin includes the off-grid probability.
        bin_probabilities = np.diff(edge_cdf, prepend=0, append=1)
        index, probability = (
            bin_probabilities.argmax(axis=1) - 1,
            bin_probabilities[:, 1:-1].max(axis=1).clip(0, 1).astype(np.float32),
        )
        is_assigned = selected & (index >= 0) & (index < len(self)) & (probability >= self.min_bin_probability)
        return {
            "tomo_bin_index": np.where(is_assigned, index, UNASSIGNED_BIN_INDEX).astype(np.int32),
            "bin_probability": probability,
        }


def _get_assignment_options(min_bin_probability: float | None) -> dict[str, Any]:
    if min_bin_probability is None:
        return {"bin_by": "zphot"}
    return {"bin_by": "probability", "min_bin_probability": min_bin_probability}


def compute_bin_edges(chunks: Iterable[Columns], options: BinOptions) -> Array:
    """Compute the bin edges, as (bins + 1,), to within `BIN_EDGE_RESOLUTION` and in constant memory.

    Parameters
    ----------
    chunks
        Chunks of the selected galaxies' `zphot` and optional `sample_weight`.
    options
        The binning options. If they set `bin_edges`, `chunks` is not read.
    """
    if options.bin_edges is not None:
        return np.array(options.bin_edges)
    low, high = options.bin_zmin or 0.0, options.bin_zmax or MAX_BIN_EDGE
    counts = np.zeros(round(MAX_BIN_EDGE / BIN_EDGE_RESOLUTION) + 1)
    for chunk in chunks:
        is_in_range = (chunk["zphot"] >= low) & (chunk["zphot"] <= high)
        histogram_indices = (chunk["zphot"][is_in_range].astype(float) / BIN_EDGE_RESOLUTION).astype(int)
        counts += np.bincount(histogram_indices, get_sample_weights(chunk)[is_in_range], len(counts))
    if not counts.any():
        return np.linspace(low, high, options.n_bins + 1)
    occupied_indices = np.flatnonzero(counts)
    low = occupied_indices[0] * BIN_EDGE_RESOLUTION if options.bin_zmin is None else low
    high = (occupied_indices[-1] + 1) * BIN_EDGE_RESOLUTION if options.bin_zmax is None else high
    if options.binning == "equal_width":
        return np.linspace(low, high, options.n_bins + 1)
    quantile_levels = np.arange(1, options.n_bins) / options.n_bins
    interior_edges = (np.searchsorted(np.cumsum(counts), quantile_levels * counts.sum()) + 1) * BIN_EDGE_RESOLUTION
    return np.concatenate([[low], interior_edges.clip(low, high), [high]])


def assign_bins(zphot: Array, edges: Array) -> Array:
    """Return each redshift's zero-based bin index, or `UNASSIGNED_BIN_INDEX` if it is in no bin.

    Parameters
    ----------
    zphot
        The point estimates, as (galaxies,).
    edges
        The redshift edges, as (bins + 1,). A bin includes its lower edge, and the last also its upper edge.
    """
    index = np.minimum(np.searchsorted(edges, zphot, side="right"), len(edges) - 1) - 1
    return np.where((zphot >= edges[0]) & (zphot <= edges[-1]), index, UNASSIGNED_BIN_INDEX).astype(np.int32)


def to_bin_indices(column: Array, label: str) -> Array:
    """Convert a column of zero-based bin indices to int32. Negative and missing values become `UNASSIGNED_BIN_INDEX`.

    Parameters
    ----------
    column
        The values as floats, with NaN for a missing one.
    label
        The column's description in messages.
    """
    is_assigned = column >= 0
    if (is_invalid := is_assigned & ((column != np.round(column)) | (column >= MAX_TOMOGRAPHIC_BINS))).any():
        raise InputError(
            f"{label} holds {column[is_invalid][0]:g}, expected a bin index from 0 to {MAX_TOMOGRAPHIC_BINS - 1}, or a "
            "negative or missing value for an unassigned galaxy."
        )
    return np.where(is_assigned, column, UNASSIGNED_BIN_INDEX).astype(np.int32)


def make_survey_bin_edges(bin_index_chunks: Iterable[Array]) -> Array:
    """Return the NaN edges that stand for a survey's own bins, as (bins + 1,).

    Parameters
    ----------
    bin_index_chunks
        The chunks of the survey's bin indices.
    """
    return np.full(max((int(indices.max(initial=0)) for indices in bin_index_chunks), default=0) + 2, np.nan)


def check_no_bin_options(options: BinOptions) -> None:
    """Raise `InputError` if any binning option is set, for a survey that has its own bins.

    Parameters
    ----------
    options
        The binning options.
    """
    for name in (name for name, default in vars(BinOptions()).items() if getattr(options, name) != default):
        raise InputError(f"Option {name} has no effect with bin_col, which replaces our bins. Set only one of them.")
