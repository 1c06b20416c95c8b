"""A survey's sufficient statistics for n(z), which are additive across chunks, files and ranks."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.class_prior import ClassEvaluator, ClassPrior
from rail.afterburner.adaptation.unrepresented_population import UNDETECTED_FRACTION_RATIO, UnrepresentedPopulation
from rail.afterburner.adaptation.zero_points import ZeroPoints
from rail.afterburner.flags import Flag
from rail.afterburner.kernels.compilation import compile_exact_kernel
from rail.afterburner.pdfs.gridded import Pdfs, compute_cell_edges
from rail.afterburner.photometry.bands import Bands
from rail.afterburner.photometry.features import compute_median_magnitudes, impute_median_colours
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.selection.accuracy import PHOTOMETRIC_CELL_COUNT, ColourMagnitudeCells
from rail.afterburner.selection.cuts import get_signed_weights
from rail.afterburner.utils.arrays import Array, Columns, check_model_consistency, iterate_slices

MAX_NZ_GRID_POINTS = 601  # Finer PDFs are downsampled, because every held-out galaxy's PDF is kept in memory.
STACK_ROWS_PER_BLOCK = 500  # The densities of a block, which mixtures compute on demand, fit in the processor's cache.
# The cell of galaxies that are fainter than the spectra, or have the flag FAR_FROM_TRAINING.
OUT_OF_SUPPORT_CELL = PHOTOMETRIC_CELL_COUNT
# The training support ends at this quantile of the spectra's magnitudes, plus this margin in magnitudes.
FAINT_LIMIT_QUANTILE, FAINT_LIMIT_MARGIN = 0.999, 0.2


def make_nz_grid(pdf_grid: Array) -> Array:
    """Return the redshift grid of n(z): `pdf_grid`, or a uniform grid of `MAX_NZ_GRID_POINTS` if it has more points.

    Parameters
    ----------
    pdf_grid
        The redshifts at which the PDFs are tabulated.
    """
    return (
        pdf_grid if len(pdf_grid) <= MAX_NZ_GRID_POINTS else np.linspace(pdf_grid[0], pdf_grid[-1], MAX_NZ_GRID_POINTS)
    )


def regrid_densities(pdfs: Pdfs, grid: Array) -> Array:
    """Return the densities of `pdfs` on `grid`, as (rows, points).

    Parameters
    ----------
    pdfs
        The PDFs. If their grid differs, they are averaged over the cells of `grid` and renormalised.
    grid
        The target redshifts, as (points,).
    """
    if np.array_equal(pdfs.grid, grid):
        return pdfs.density
    edges = compute_cell_edges(grid)
    return Pdfs.from_unnormalized(grid, pdfs.compute_bin_probabilities(edges) / np.diff(edges)).density


def count_binned_galaxies(table: Columns, bin_count: int) -> Columns:
    """Return each bin's `n_objects`, `weight` and `effective_fraction`.

    Parameters
    ----------
    table
        The whole survey's `tomo_bin_index`, `flags` and optionally `sample_weight`.
    bin_count
        The number of bins.
    """
    rows = table["tomo_bin_index"] >= 0
    bin_indices, weights = table["tomo_bin_index"][rows], get_signed_weights(table)[rows]
    object_counts, weight_sums, square_sums = (
        np.bincount(bin_indices, v, bin_count) for v in (None, weights, weights**2)
    )
    return _tabulate_counts(object_counts, weight_sums, square_sums, int((~Flag.EXCLUDED.is_set(table["flags"])).sum()))


def _compute_effective_counts(weight_sums: Array, square_sums: Array) -> Array:
    return np.asarray(weight_sums.clip(min=0) ** 2 / np.maximum(square_sums, 1e-300))


def _tabulate_counts(object_counts: Array, weight_sums: Array, square_sums: Array, usable_count: int) -> Columns:
    effective_fractions = _compute_effective_counts(weight_sums, square_sums) / max(usable_count, 1)
    return {"n_objects": object_counts, "weight": weight_sums, "effective_fraction": effective_fractions}


@dataclass(frozen=True)
class NzSufficientStatistics:
    """Sums over the galaxies of each bin, whose sample weights are v.

    Attributes
    ----------
    stacked_density
        Σ v p(z), as (bins, points). Its normalisation is not used, so it may come from a subsample.
    weighted_redshift_sums
        Σ v times the mean of p(z), as (bins,).
    cell_weights
        Σ v in each colour-magnitude cell, as (bins, cells).
    object_counts, squared_weight_sums, unadapted_counts
        Σ 1, Σ v², and the number of galaxies with the flag UNADAPTED, each as (bins,).
    unrepresented_weights
        Σ v times the probability of belonging to the survey's unrepresented population, as (bins,).
    row_count
        The number of survey galaxies, including those in no bin.
    excluded_count
        The number of them that fail `usable_if`.
    """

    stacked_density: Array
    weighted_redshift_sums: Array
    cell_weights: Array
    object_counts: Array
    squared_weight_sums: Array
    unadapted_counts: Array
    unrepresented_weights: Array
    row_count: int
    excluded_count: int = 0

    def __add__(self, other: "NzSufficientStatistics") -> Self:
        return type(self)(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    @property
    def weight_sums(self) -> Array:
        """Each bin's Σ v."""
        return np.asarray(self.cell_weights.sum(axis=1))

    @property
    def effective_counts(self) -> Array:
        """Each bin's (Σ v)² / Σ v², or 0 if its total weight is not positive."""
        return _compute_effective_counts(self.weight_sums, self.squared_weight_sums)

    def summarize_counts(self) -> Columns:
        """Return each bin's `n_objects`, `weight` and `effective_fraction`."""
        usable_count = self.row_count - self.excluded_count
        return _tabulate_counts(self.object_counts, self.weight_sums, self.squared_weight_sums, usable_count)

    def merge_bins(self, membership: Array) -> Self:
        """Return the statistics of unions of these bins.

        Parameters
        ----------
        membership
            Whether each of these bins is part of each union, as (unions, bins).
        """
        sums = {name: values for name, values in vars(self).items() if isinstance(values, np.ndarray)}
        return replace(self, **{name: membership.astype(values.dtype) @ values for name, values in sums.items()})

    def scale_counts(self, factor: float) -> Self:
        """Return the statistics of a survey that has `factor` times as many galaxies as this sample of it.

        Parameters
        ----------
        factor
            The inverse of the sampled fraction.
        """
        return type(self)(*(values * factor for values in vars(self).values()))


@dataclass(frozen=True)
class NzStacker:
    """Computes a survey's `NzSufficientStatistics`, on `grid` and in the colour-magnitude `cells` of the spectra.

    Attributes
    ----------
    zero_points
        The survey's zero points, which are corrected before cells are assigned.
    median_magnitudes
        The spectra's median magnitude in each band, for imputing missing values.
    faint_magnitude_limit
        The faint limit of the training support in the reference band.
    unrepresented_population
        The survey's objects of a kind that the spectra lack, or None.
    class_prior, evaluate_classes
        The survey's fractions of stars and quasars and their classifier, or None.
    """

    bin_count: int
    grid: Array
    bands: Bands
    zero_points: ZeroPoints
    cells: ColourMagnitudeCells
    median_magnitudes: Array
    faint_magnitude_limit: float
    unrepresented_population: UnrepresentedPopulation | None
    class_prior: ClassPrior | None = None
    evaluate_classes: ClassEvaluator | None = None

    @classmethod
    def fit(
        cls,
        bin_count: int,
        grid: Array,
        bands: Bands,
        zero_points: ZeroPoints,
        spectra: Galaxies,
        unrepresented_population: UnrepresentedPopulation | None = None,
    ) -> Self:
        """Fit the colour-magnitude cells and the faint limit to the spectra.

        Parameters
        ----------
        bin_count
            The number of tomographic bins.
        grid
            The redshifts of n(z), as (points,).
        bands
            The bands, which define the asinh magnitudes and the reference band.
        zero_points
            The survey's zero points.
        spectra
            Training galaxies, degraded to the survey's noise.
        unrepresented_population
            The value of that attribute.
        """
        magnitudes = bands.compute_asinh_magnitudes(spectra)[0]
        median_magnitudes = compute_median_magnitudes(magnitudes)
        magnitudes = impute_median_colours(magnitudes, median_magnitudes)
        faint_limit = (
            float(np.quantile(magnitudes[:, bands.reference_index], FAINT_LIMIT_QUANTILE)) + FAINT_LIMIT_MARGIN
        )
        return cls(
            bin_count,
            grid,
            bands,
            zero_points,
            ColourMagnitudeCells.fit(bands, magnitudes),
            median_magnitudes,
            faint_limit,
            unrepresented_population,
        )

    def compute_imputed_magnitudes(self, galaxies: Galaxies) -> Array:
        """Compute asinh magnitudes with missing values imputed from the median colours, as (rows, bands).

        Parameters
        ----------
        galaxies
            Galaxies whose zero points are already corrected.
        """
        return impute_median_colours(self.bands.compute_asinh_magnitudes(galaxies)[0], self.median_magnitudes)

    def assign_cells(self, magnitudes: Array, flags: Array) -> Array:
        """Return each galaxy's cell index, or `OUT_OF_SUPPORT_CELL`.

        Parameters
        ----------
        magnitudes
            The result of `compute_imputed_magnitudes`, as (rows, bands).
        flags
            Each galaxy's `Flag` bits, as (rows,).
        """
        is_out_of_support = (
            magnitudes[:, self.bands.reference_index] > self.faint_magnitude_limit
        ) | Flag.FAR_FROM_TRAINING.is_set(flags)
        return np.where(is_out_of_support, OUT_OF_SUPPORT_CELL, self.cells(magnitudes)).astype(int)

    def compute_statistics(self, galaxies: Galaxies, pdfs: Pdfs | None, table: Columns) -> NzSufficientStatistics:
        """Compute the statistics of one chunk.

        Parameters
        ----------
        galaxies
            The chunk's uncorrected photometry.
        pdfs
            Its PDFs. If None, `stacked_density` is zero, and the result of `stack_pdfs` must be added.
        table
            Its columns `tomo_bin_index`, `flags` and optionally `sample_weight`, and `zmean` if `pdfs` is None.
        """
        rows, bin_indices, weights = self._select_binned_rows(table)
        if pdfs is None:
            stack = np.zeros((self.bin_count, len(self.grid)))
            redshift_sums = np.bincount(bin_indices, weights * table["zmean"][rows], self.bin_count)
        else:
            stack = self.stack_pdfs(pdfs, table).stacked_density
            redshift_sums = stack @ (self.grid * np.diff(compute_cell_edges(self.grid)))
        flags = table["flags"][rows]
        corrected, population = self.zero_points.correct_photometry(galaxies[rows]), self.unrepresented_population
        cells = self.assign_cells(self.compute_imputed_magnitudes(corrected), flags)
        # The undetected ones may all fall in one bin, so each bin allows for more than the average over the survey.
        unrepresented_weights = weights * (
            population.compute_probabilities(corrected) + UNDETECTED_FRACTION_RATIO * population.fraction
            if population
            else 0
        )
        if self.class_prior and self.class_prior.is_contaminated and self.evaluate_classes:
            probabilities = self.class_prior.compute_probabilities(self.evaluate_classes(corrected))
            unrepresented_weights = unrepresented_weights + weights * self.class_prior.compute_contamination(
                probabilities
            )
        cell_weights = np.bincount(
            bin_indices * (OUT_OF_SUPPORT_CELL + 1) + cells, weights, self.bin_count * (OUT_OF_SUPPORT_CELL + 1)
        )
        return NzSufficientStatistics(
            stacked_density=stack,
            weighted_redshift_sums=redshift_sums,
            cell_weights=cell_weights.reshape(self.bin_count, -1),
            object_counts=np.bincount(bin_indices, minlength=self.bin_count),
            squared_weight_sums=np.bincount(bin_indices, weights**2, self.bin_count),
            unadapted_counts=np.bincount(bin_indices[Flag.UNADAPTED.is_set(flags)], minlength=self.bin_count),
            unrepresented_weights=np.bincount(bin_indices, unrepresented_weights, self.bin_count),
            row_count=len(galaxies),
            excluded_count=int(Flag.EXCLUDED.is_set(table["flags"]).sum()),
        )

    def stack_pdfs(self, pdfs: Pdfs, table: Columns) -> NzSufficientStatistics:
        """Compute the `stacked_density` of one chunk. All other statistics are zero.

        Parameters
        ----------
        pdfs
            The chunk's PDFs.
        table
            Its columns `tomo_bin_index` and optionally `sample_weight`.
        """
        check_model_consistency(len(pdfs) == len(table["tomo_bin_index"]), "bins")
        stack, zeros = np.zeros((self.bin_count, len(self.grid))), np.zeros(self.bin_count, int)
        rows, bin_indices, weights = self._select_binned_rows(table)
        for block in iterate_slices(len(rows), STACK_ROWS_PER_BLOCK):
            density = np.ascontiguousarray(regrid_densities(pdfs[rows[block]], self.grid), np.float32)
            _accumulate_densities(stack, density, bin_indices[block], weights[block])
        return NzSufficientStatistics(
            stack, zeros, np.zeros((self.bin_count, OUT_OF_SUPPORT_CELL + 1)), zeros, zeros, zeros, zeros, 0
        )

    def _select_binned_rows(self, table: Columns) -> tuple[Array, Array, Array]:
        """Return the indices of the rows that are in a bin, with their bin indices and sample weights."""
        check_model_consistency(table["tomo_bin_index"].max(initial=0) < self.bin_count, "bins")
        rows = np.flatnonzero(table["tomo_bin_index"] >= 0)
        return rows, table["tomo_bin_index"][rows].astype(int), get_signed_weights(table)[rows]


@compile_exact_kernel
def _accumulate_densities(stack: Array, density: Array, bin_indices: Array, weights: Array) -> None:
    # The sums are in double precision, so that the row order affects only the last digits.
    for index in range(len(density)):
        total, values, weight = stack[bin_indices[index]], density[index], weights[index]
        for point in range(len(total)):
            total[point] += weight * values[point]
