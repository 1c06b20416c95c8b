"""Bin contamination and clustering signal-to-noise as functions of the confidence threshold and the bin count."""

import functools
from dataclasses import dataclass

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.evaluation.clustering import ShellPowerSpectra, compute_signal_to_noise
from rail.afterburner.selection.bins import (
    MAX_TOMOGRAPHIC_BINS,
    UNASSIGNED_BIN_INDEX,
    BinOptions,
    BinRangeOptions,
    assign_bins,
    compute_bin_edges,
)
from rail.afterburner.selection.cuts import get_sample_weights
from rail.afterburner.utils.arrays import Array, Columns, TableScan
from rail.afterburner.utils.options import option
from rail.afterburner.utils.sphere import FULL_SKY_SQUARE_DEGREES
from rail.afterburner.utils.threads import map_in_threads

DEFAULT_AREA = 2.0


@dataclass(frozen=True, kw_only=True)
class TomographyOptions(BinRangeOptions):
    """The confidence thresholds and bin counts to evaluate. The bins have equal widths."""

    cuts: tuple[float, ...] = option(
        (0.0, 0.3, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.995),
        "Confidence thresholds to evaluate.",
        within=(0, 1),
    )
    max_bins: int = option(40, "Maximum number of bins to evaluate.", within=(1, MAX_TOMOGRAPHIC_BINS))
    max_contamination: float = option(0.3, "Maximum fraction of galaxies assigned to the wrong bin.", within=(0, 1))
    signal_to_noise: bool | None = option(
        None, "Compute the clustering signal-to-noise. Unset: TomographyEvaluator does, and the report does not."
    )
    area: float = option(
        DEFAULT_AREA,
        "The sky area that the catalogue covers, in square degrees.",
        within=(1e-6, FULL_SKY_SQUARE_DEGREES),
    )
    ell_max: int = option(2000, "Exclusive upper limit of the multipoles, which start at ℓ = 2.", within=(3, 100_000))

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.cuts:
            raise InputError("Option cuts needs at least one value.")


@dataclass(frozen=True)
class _TomographyGrid:
    """The confidence thresholds (`cuts`) to evaluate, and the redshift range of the bins."""

    cuts: Array
    zmin: float
    zmax: float

    def compute_selection_masks(self, chunk: Columns) -> Array:
        """Return the mask of galaxies that pass each cut and lie in the redshift range, shape (cuts, galaxies)."""
        return (
            (chunk["confidence"] >= self.cuts[:, None]) & (chunk["zphot"] >= self.zmin) & (chunk["zphot"] <= self.zmax)
        )

    def assign_uniform_bins(self, redshift: Array, bin_count: int) -> Array:
        """Return the result of `assign_bins` for equal-width bins, without the search that would dominate run time."""
        index = np.minimum((redshift - self.zmin) * (bin_count / (self.zmax - self.zmin)), bin_count - 1)
        return np.where((redshift >= self.zmin) & (redshift <= self.zmax), index, UNASSIGNED_BIN_INDEX).astype(np.int32)

    def sum_misassigned_weights(self, chunk: Columns, selected_weights: Array, bin_count: int) -> Array:
        """Sum `selected_weights`, shape (cuts, galaxies), over the galaxies whose true redshift is in another bin."""
        is_misassigned = self.assign_uniform_bins(chunk["zphot"], bin_count) != self.assign_uniform_bins(
            chunk["redshift"], bin_count
        )
        return np.einsum("cg,g->c", selected_weights, is_misassigned.astype(float))

    def sum_weights_by_bin_and_shell(self, chunk: Columns, bin_counts: Array, shells: ShellPowerSpectra) -> Array:
        """Return Σw and Σw², shape (2, cuts, bins, shells), where `bin_counts` has the bin count of each cut."""
        sums = np.zeros((2, len(self.cuts), bin_counts.max(), len(shells.redshift_edges) - 1))
        selection_masks, weights = self.compute_selection_masks(chunk), get_sample_weights(chunk)
        shell_indices = assign_bins(chunk["redshift"].clip(min=0), shells.redshift_edges)
        for cut_index in np.flatnonzero(bin_counts):
            rows = selection_masks[cut_index]
            indices = self.assign_uniform_bins(chunk["zphot"][rows], bin_counts[cut_index]), shell_indices[rows]
            np.add.at(sums[0, cut_index], indices, weights[rows])
            np.add.at(sums[1, cut_index], indices, weights[rows] ** 2)
        return sums


def _compute_effective_counts(weight_sums: Array, square_sums: Array) -> Array:
    """Rescale `weight_sums`, shape (..., bins, shells), so that each bin sums to its effective count (Σw)² / Σw²."""
    bin_sums, bin_square_sums = weight_sums.sum(axis=-1, keepdims=True), square_sums.sum(axis=-1, keepdims=True)
    return np.asarray(weight_sums * bin_sums / np.where(bin_square_sums > 0, bin_square_sums, 1))


def compute_tomography_table(scan: TableScan, options: TomographyOptions, galaxy_count: float | None = None) -> Columns:
    """Compute the contamination and retained fraction for each confidence threshold and bin count.

    Parameters
    ----------
    scan
        Returns the chunks of a table with the columns `redshift`, `zphot`, `confidence` and optional
        `sample_weight`. It is called repeatedly.
    options
        The thresholds, bin counts and survey parameters.
    galaxy_count
        The effective number of galaxies in `area`, if the table is only a sample of them. It sets the shot noise. If
        None, each bin has the effective sample size of its rows.

    Returns
    -------
    table
        One row for each threshold and bin count. `most_bins` marks each threshold's largest bin count within
        `max_contamination`. Only those rows have a `signal_to_noise`, and `best` marks its maximum.
    """
    range_options = BinOptions(n_bins=1, bin_zmin=options.bin_zmin, bin_zmax=options.bin_zmax)
    grid = _TomographyGrid(
        np.array(options.cuts), *compute_bin_edges(({"zphot": chunk["zphot"]} for chunk in scan()), range_options)
    )
    cuts, bin_counts = grid.cuts, np.arange(1, options.max_bins + 1)
    selected_sums, misassigned_sums = np.zeros((len(cuts), 1)), np.zeros((len(cuts), len(bin_counts)))
    total_weight, max_redshift = 0.0, 0.01
    for chunk in scan():
        weights = get_sample_weights(chunk)
        selected_weights = grid.compute_selection_masks(chunk) * weights
        total_weight, max_redshift = total_weight + weights.sum(), float(chunk["redshift"].max(initial=max_redshift))
        selected_sums += selected_weights.sum(axis=1, keepdims=True)
        sum_misassigned = functools.partial(grid.sum_misassigned_weights, chunk, selected_weights)
        misassigned_sums += np.column_stack(list(map_in_threads(sum_misassigned, bin_counts)))
    with np.errstate(invalid="ignore"):
        contamination = misassigned_sums / selected_sums
    max_bin_counts = np.where(contamination <= options.max_contamination, bin_counts, 0).max(axis=1)

    signal_to_noise = np.full(contamination.shape, np.nan)
    if options.signal_to_noise is not False:
        shells = ShellPowerSpectra.compute_limber_spectra(max_redshift, options.ell_max)
        weight_sums, square_sums = functools.reduce(
            np.add, (grid.sum_weights_by_bin_and_shell(chunk, max_bin_counts, shells) for chunk in scan())
        )
        if galaxy_count is None:
            galaxy_counts = _compute_effective_counts(weight_sums, square_sums)
        else:
            galaxy_counts = weight_sums * galaxy_count / total_weight
        for cut_index in np.flatnonzero(max_bin_counts):
            signal_to_noise[cut_index, max_bin_counts[cut_index] - 1] = compute_signal_to_noise(
                *shells.compute_binned_spectra(galaxy_counts[cut_index]), shells.mode_counts, options.area
            )
    table = {
        "min_confidence": cuts[:, None],
        "n_bins": bin_counts,
        "kept_fraction": selected_sums / total_weight,
        "contamination": contamination,
        "most_bins": bin_counts == max_bin_counts[:, None],
        "signal_to_noise": signal_to_noise,
        "best": signal_to_noise == np.fmax.reduce(signal_to_noise, axis=None),
    }
    return {name: np.broadcast_to(values, signal_to_noise.shape).ravel() for name, values in table.items()}
