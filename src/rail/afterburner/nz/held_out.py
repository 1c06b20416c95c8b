"""Training galaxies with out-of-sample PDFs, processed by the survey's adaptation, selection and binning."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.flags import UNUSABLE_FLAGS
from rail.afterburner.nz.sufficient_statistics import OUT_OF_SUPPORT_CELL, NzStacker, regrid_densities
from rail.afterburner.pdfs.gridded import Pdfs, ZConfOptions, compute_cell_edges
from rail.afterburner.pdfs.storage import PDF_COLUMNS
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.selection.bins import UNASSIGNED_BIN_INDEX, BinAssignmentRule
from rail.afterburner.selection.pdf_scores import compute_scores_from_pdfs
from rail.afterburner.training.training_set import truncate_weights
from rail.afterburner.utils.arrays import Array, Columns, concatenate_rows

SLOPE_NEIGHBOUR_COUNT = 50  # Neighbours in each local linear regression of redshift on magnitudes.
MAX_SLOPE_ROWS_PER_BIN = 400
MAX_CACHED_SLOPE_ROWS = 4000
MAX_SLOPE_REFERENCE_ROWS = 10_000  # Rows in the neighbour search.
SLOPE_RIDGE_MAGNITUDES = 0.005  # The slope is shrunk to 0 along directions in which the neighbours vary by less.


def summarize_pdfs(pdfs: Pdfs, table: Columns) -> Columns:
    """Return a table without its densities, and with the PDFs' summaries, `flags` and `pdf_confidence`.

    Parameters
    ----------
    pdfs
        The PDFs. `pdf_confidence` is the confidence that they alone give.
    table
        The galaxies' other columns, which override the summaries and flags of `pdfs`.
    """
    table = {name: values for name, values in table.items() if name not in PDF_COLUMNS}
    table = pdfs.compute_summaries(ZConfOptions()) | {"flags": pdfs.flags} | table
    return table | {"pdf_confidence": compute_scores_from_pdfs(pdfs, table["zmode"])["confidence"]}


def build_galaxy_table(galaxies: Galaxies, table: Columns, stacker: NzStacker) -> Columns:
    """Return the columns by which galaxies are selected, binned and weighted.

    Parameters
    ----------
    galaxies
        Their photometry, on the model's zero points.
    table
        The result of `summarize_pdfs`.
    stacker
        The stacker that defines the colour-magnitude cells.

    Returns
    -------
    Columns
        `table`, with `magnitudes`, `cell`, and `features`: each band's signal-to-noise and any extra features.
    """
    magnitudes = stacker.compute_imputed_magnitudes(galaxies)
    extra_features = [
        galaxies.extra_features.get(name, np.full(len(galaxies), np.nan))
        for name in stacker.bands.options.extra_features
    ]
    with np.errstate(all="ignore"):
        features = np.column_stack([galaxies.flux / galaxies.flux_errors, *extra_features]).astype(np.float32)
    return table | {
        "magnitudes": magnitudes,
        "features": np.where(np.isfinite(features), features, np.nan),
        "cell": stacker.assign_cells(magnitudes, table["flags"]),
    }


def get_selection_scores(table: Columns, rule: BinAssignmentRule) -> tuple[Array, Array]:
    """Return the confidence and the point estimate to which a rule applies. Unusable galaxies have confidence −1.

    Parameters
    ----------
    table
        The result of `summarize_pdfs`.
    rule
        The survey's selection and binning.
    """
    if not rule.is_selected_by_nnc:
        table = table | {"confidence": table["pdf_confidence"], "zphot": table["zmode"]}
    if "confidence" not in table or rule.zphot_col not in table:
        raise InputError(
            "The bins were selected by the NNC, so the training galaxies need the same selection, but they have no NNC "
            "scores. Pass the whole chain as the model, or the NNC's scores of the spectra as spec_scores."
        )
    return np.where(UNUSABLE_FLAGS.is_set(table["flags"]), -1, table["confidence"]), table[rule.zphot_col]


def bin_held_out_chunk(
    galaxies: Galaxies, pdfs: Pdfs, table: Columns, rule: BinAssignmentRule, stacker: NzStacker
) -> tuple[Columns, Array]:
    """Select and bin one chunk of held-out galaxies, for `BinnedHeldOutSample.from_chunks`.

    Parameters
    ----------
    galaxies
        Their photometry, on the model's zero points and with the survey's noise.
    pdfs
        Their out-of-sample PDFs.
    table
        Their columns `redshift`, `weight` and `galaxy`, their `label_uncertainties` if they have any, and their NNC
        scores if `rule` selects by the NNC.
    rule
        The survey's selection and binning. Unless it `is_repeatable`, no galaxy is assigned to a bin yet.
    stacker
        The stacker that defines the colour-magnitude cells and the redshift grid.

    Returns
    -------
    tuple
        The result of `build_galaxy_table` with `label_uncertainties`, `selected`, `bin` and `residual`, which is the
        true redshift minus the PDF's mean; and the densities, as (rows, points).
    """
    table = build_galaxy_table(galaxies, summarize_pdfs(pdfs, table), stacker)
    selected, bin_indices = np.zeros(len(pdfs), bool), np.full(len(pdfs), UNASSIGNED_BIN_INDEX)
    if rule.is_repeatable:
        confidence, zphot = get_selection_scores(table, rule)
        selected = confidence >= rule.threshold
        bin_indices = rule.assign_galaxies(zphot, selected, pdfs)["tomo_bin_index"]
    density, grid = regrid_densities(pdfs, stacker.grid), stacker.grid
    mean_redshifts = density @ (grid * np.diff(compute_cell_edges(grid))).astype(np.float32)
    return {"label_uncertainties": np.zeros((len(pdfs), 2), np.float32)} | table | {
        "selected": selected,
        "bin": bin_indices,
        "residual": table["redshift"].astype(float) - mean_redshifts,
    }, density


@dataclass(frozen=True)
class CalibrationSample:
    """One bin's held-out galaxies with redshifts on the grid, importance-weighted to the bin's survey photometry.

    Attributes
    ----------
    galaxy_indices
        An index that all rows of one galaxy share. Each row has an independent draw of the survey's noise.
    row_indices
        The rows' indices in the `BinnedHeldOutSample`.
    redshift, residuals
        The true redshifts, and their differences from the means of the out-of-sample PDFs, each as (rows,).
    truncated_weights, untruncated_weights
        Each sums to 1. The correction uses the first, which limit the weight of any one galaxy. Its error uses the
        second, and so accounts for what the truncation leaves uncorrected.
    covered_fraction
        The fraction of the bin's survey weight that is in cells with held-out galaxies.
    off_grid_fraction, off_grid_mean_shift
        The fraction of the bin with redshifts outside the grid, and the change in its mean if they were included.
    label_scatter, label_systematic_error
        The errors of the bin's mean from the labels' scatter, and from their bias and outliers.
    """

    galaxy_indices: Array
    row_indices: Array
    redshift: Array
    residuals: Array
    truncated_weights: Array
    untruncated_weights: Array
    covered_fraction: float
    off_grid_fraction: float
    off_grid_mean_shift: float
    label_scatter: float = 0.0
    label_systematic_error: float = 0.0

    @property
    def effective_sample_size(self) -> float:
        """The Kish effective sample size of the untruncated weights, summed per galaxy."""
        return (
            float(1 / np.square(np.bincount(self.galaxy_indices, self.untruncated_weights)).sum())
            if len(self.truncated_weights)
            else 0.0
        )

    @property
    def mean_correction(self) -> float:
        """The weighted mean residual, which is added to the mean of the stacked PDFs."""
        return float(self.truncated_weights @ self.residuals)

    @property
    def centred_residuals(self) -> Array:
        """The residuals minus `mean_correction`."""
        return self.residuals - self.mean_correction


@dataclass(frozen=True)
class BinnedHeldOutSample:
    """The held-out rows.

    Attributes
    ----------
    table, density
        The result of `bin_held_out_chunk` for all rows.
    galaxy_redshifts
        The true redshift of each distinct galaxy.
    """

    table: Columns
    density: Array
    galaxy_redshifts: Array

    @classmethod
    def from_chunks(cls, chunks: Iterable[tuple[Columns, Array]]) -> Self:
        """Concatenate chunks of held-out galaxies.

        Parameters
        ----------
        chunks
            The results of `bin_held_out_chunk`.
        """
        tables, density = zip(*chunks, strict=True)
        table = concatenate_rows(tables)
        return cls(table, np.concatenate(density), table["redshift"][np.unique(table["galaxy"], return_index=True)[1]])

    def assign_bins(self, bin_indices: Array) -> Self:
        """Return the same rows in other bins.

        Parameters
        ----------
        bin_indices
            Each row's bin, or a negative value if it is not selected.
        """
        return replace(self, table=self.table | {"bin": bin_indices, "selected": bin_indices >= 0})

    def cache_slopes(self) -> Self:
        """Return this sample with the slopes of its first selected rows, for repeated use with other bins."""
        slopes = np.full(self.table["magnitudes"].shape, np.nan)
        rows = np.flatnonzero(self.table["selected"])[:MAX_CACHED_SLOPE_ROWS]
        slopes[rows] = self._fit_local_slopes(rows)
        return replace(self, table=self.table | {"slopes": slopes})

    def build_calibration_sample(self, bin_index: int, cell_weights: Array, grid: Array) -> CalibrationSample:
        """Select one bin's held-out galaxies, and weight them to the survey.

        Parameters
        ----------
        bin_index
            The index of the tomographic bin.
        cell_weights
            The survey's total weight in each colour-magnitude cell of that bin, as (cells,).
        grid
            The redshifts of n(z), as (points,).
        """
        table, cell_weights = self.table, cell_weights.clip(min=0)  # Signed weights can sum below 0 in a sparse cell.
        rows = np.flatnonzero(table["bin"] == bin_index)
        cells = table["cell"][rows]
        rows = rows[(cells != OUT_OF_SUPPORT_CELL) & (cell_weights[cells] > 0) & (table["weight"][rows] > 0)]
        bin_table = {
            name: table[name][rows] for name in ("redshift", "cell", "weight", "galaxy", "label_uncertainties")
        }
        redshift = bin_table["redshift"].astype(float)
        on_grid = (redshift >= grid[0]) & (redshift <= grid[-1])
        if not on_grid.any():
            empty = np.empty(0)
            return CalibrationSample(empty.astype(int), empty.astype(int), empty, empty, empty, empty, 0.0, 0.0, 0.0)
        held_out_cell_weights = np.bincount(bin_table["cell"], bin_table["weight"], OUT_OF_SUPPORT_CELL + 1)
        # A pseudocount of one galaxy per cell bounds the importance weights in nearly empty cells.
        mean_galaxy_weight = held_out_cell_weights.sum() / len(np.unique(bin_table["galaxy"]))
        weights = bin_table["weight"] * (cell_weights / (held_out_cell_weights + mean_galaxy_weight))[bin_table["cell"]]
        weights /= weights.sum()

        on_grid_weights = weights[on_grid] / weights[on_grid].sum()
        galaxy_labels = np.unique(bin_table["galaxy"][on_grid], return_inverse=True)[1]
        galaxy_weights = np.bincount(galaxy_labels, on_grid_weights)
        truncated_weights = on_grid_weights * (truncate_weights(galaxy_weights) / galaxy_weights)[galaxy_labels]
        errors, systematic_errors = on_grid_weights * bin_table["label_uncertainties"][on_grid].T
        return CalibrationSample(
            label_scatter=float(np.linalg.norm(np.bincount(galaxy_labels, errors))),
            label_systematic_error=float(systematic_errors.sum()),
            galaxy_indices=bin_table["galaxy"][on_grid],
            redshift=redshift[on_grid],
            row_indices=rows[on_grid],
            residuals=table["residual"][rows[on_grid]],
            truncated_weights=truncated_weights / truncated_weights.sum(),
            untruncated_weights=on_grid_weights,
            covered_fraction=float(cell_weights[held_out_cell_weights > 0].sum() / cell_weights.sum()),
            off_grid_fraction=float(weights[~on_grid].sum()),
            off_grid_mean_shift=float(weights @ redshift - on_grid_weights @ redshift[on_grid]),
        )

    def estimate_zero_point_jacobian(self, bin_count: int) -> Array:
        """Estimate the derivative of each bin's mean estimated redshift by each band's magnitude, as (bins, bands).

        Each galaxy's gradient comes from a local linear regression on its selected neighbours, so the photo-z estimator
        is not needed.

        Parameters
        ----------
        bin_count
            The number of tomographic bins.
        """
        table = self.table
        is_cached = "slopes" in table
        candidates = np.flatnonzero(np.isfinite(table["slopes"][:, 0]) if is_cached else table["selected"])
        candidates = candidates[:MAX_SLOPE_REFERENCE_ROWS]
        rows = np.concatenate(
            [candidates[table["bin"][candidates] == index][:MAX_SLOPE_ROWS_PER_BIN] for index in range(bin_count)]
        )
        slopes = table["slopes"][rows] if is_cached else self._fit_local_slopes(rows)
        weights = (table["bin"][rows] == np.arange(bin_count)[:, None]) * (table["weight"][rows].astype(float) + 1e-12)
        return np.asarray(weights @ slopes / weights.sum(axis=1, keepdims=True).clip(min=1e-300))

    def _fit_local_slopes(self, rows: Array) -> Array:
        """Regress the mean redshift on the magnitudes of each row's selected neighbours, as (rows, bands)."""
        from scipy.spatial import KDTree

        magnitudes, mean_redshifts = self.table["magnitudes"].astype(float), self.table["zmean"].astype(float)
        if not len(rows):
            return magnitudes[:0]
        # The mean magnitude is downweighted because colours are more informative about redshift.
        points = np.column_stack([magnitudes.mean(axis=1) / 2, np.diff(magnitudes)])
        reference_rows = np.flatnonzero(self.table["selected"])[:MAX_SLOPE_REFERENCE_ROWS]
        neighbour_count = min(SLOPE_NEIGHBOUR_COUNT, len(reference_rows))
        neighbours = reference_rows[
            KDTree(points[reference_rows]).query(points[rows], np.arange(neighbour_count) + 1)[1]
        ]
        centred = magnitudes[neighbours] - magnitudes[neighbours].mean(axis=1, keepdims=True)
        ridge = neighbour_count * SLOPE_RIDGE_MAGNITUDES**2 * np.eye(magnitudes.shape[1])
        return np.linalg.solve(centred.mT @ centred + ridge, centred.mT @ mean_redshifts[neighbours][..., None])[..., 0]
