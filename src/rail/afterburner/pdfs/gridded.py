"""PDFs tabulated on a shared grid, and their summary statistics."""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner.kernels.compilation import compile_kernel
from rail.afterburner.pdfs import density_kernels
from rail.afterburner.pdfs.interval_lookup import IntervalLookupTable, build_interval_lookup_table
from rail.afterburner.pdfs.rebinning import build_integration_matrix, multiply_rows
from rail.afterburner.utils.arrays import Array, Columns, check_model_consistency
from rail.afterburner.utils.metrics import compute_pit_ks_distance
from rail.afterburner.utils.options import Options, option

MAX_GRID_POINTS = 20_001
MAX_REDSHIFT = 9.0  # From here on, a redshift column may hold placeholders, such as 9.9999.
MAX_GRID_REDSHIFT = 20.0
MAX_OFF_GRID_PROBABILITY = 0.05


@dataclass(frozen=True, kw_only=True)
class GridOptions(Options):
    """The redshifts at which PDFs are written."""

    zmin: float = option(0.0, "First redshift of the grid.", within=(0, MAX_GRID_REDSHIFT))
    zmax: float = option(
        3.0,
        "Last redshift of the grid. Unset: extended to cover the training redshifts.",
        within=(0, MAX_GRID_REDSHIFT),
    )
    nzbins: int = option(301, "Number of grid points.", within=(3, MAX_GRID_POINTS))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.zmax <= self.zmin:
            raise InputError(f"Option zmax ({self.zmax}) must be above zmin ({self.zmin}).")

    @property
    def points(self) -> Array:
        """The redshifts of the grid points."""
        return np.linspace(self.zmin, self.zmax, self.nzbins)


@dataclass(frozen=True, kw_only=True)
class ZConfOptions(Options):
    """The window of zconf, the probability within zmean ± w (1 + zmean)."""

    zconf_window: str = option(
        "fixed", "Whether w is `zconf_width` or each PDF's own zsigma.", choices=("fixed", "zsigma")
    )
    zconf_width: float = option(0.02, "w in zconf, the probability within zmean ± w (1 + zmean).", within=(1e-4, 1))


def compute_off_grid_flags(on_grid_probability: Array) -> Array:
    """Return bitmasks with OFF_GRID set where the off-grid probability exceeds `MAX_OFF_GRID_PROBABILITY`.

    Parameters
    ----------
    on_grid_probability
        Probability that each galaxy's redshift is within the grid.
    """
    return Flag.OFF_GRID.to_bitmask(on_grid_probability < 1 - MAX_OFF_GRID_PROBABILITY)


def compute_cell_edges(grid: Array) -> Array:
    """Return the edges of the cell around each grid point. The cell widths are the trapezoid weights.

    Parameters
    ----------
    grid
        Increasing grid points. The first and last are also the outer edges.
    """
    return np.concatenate([grid[:1], (grid[1:] + grid[:-1]) / 2, grid[-1:]])


@dataclass(frozen=True)
class Pdfs:
    """Normalised piecewise-linear densities on a shared grid.

    Attributes
    ----------
    grid
        Increasing redshifts, shape (points,).
    density
        Shape (rows, points).
    on_grid_probability
        Probability that each redshift is within the grid.
    flags
        `Flag` bitmask of each row.
    """

    grid: Array
    density: Array
    on_grid_probability: Array
    flags: Array

    def __post_init__(self) -> None:
        check_model_consistency(len(self.grid) >= 2 and self.density.shape == (len(self.flags), len(self.grid)), "PDFs")

    def __len__(self) -> int:
        return len(self.density)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(self.grid, self.density[rows], self.on_grid_probability[rows], self.flags[rows])

    @classmethod
    def from_unnormalized(cls, grid: Array, values: Array) -> Self:
        """Normalise the densities of any estimator.

        Parameters
        ----------
        grid
            Increasing redshifts, shape (points,).
        values
            Unnormalised densities, shape (rows, points). Negative values are set to 0. A row with a zero or non-finite
            integral becomes uniform and is flagged BAD_PDF.
        """
        grid = np.ascontiguousarray(grid, float)
        check_model_consistency(values.ndim == 2 and values.shape[1] == len(grid), "PDFs")
        density, widths = np.empty(values.shape, np.float32), np.diff(compute_cell_edges(grid)).astype(np.float32)
        is_invalid = _normalise_rows(np.ascontiguousarray(values, np.float32), widths, density)
        density[is_invalid] = 1 / widths.sum()
        return cls(grid, density, np.ones(len(values), np.float32), Flag.BAD_PDF.to_bitmask(is_invalid))

    @classmethod
    def from_chunks(cls, chunks: Iterable[Self], row_count: int) -> Self:
        """Concatenate chunks of PDFs, without retaining a chunk after it is copied.

        Parameters
        ----------
        chunks
            At least one chunk, all on the same grid.
        row_count
            Total number of rows in `chunks`.
        """
        result, start = None, 0
        for chunk in chunks:
            if result is None:
                columns = (
                    np.empty((row_count, *array.shape[1:]), array.dtype)
                    for array in (chunk.density, chunk.on_grid_probability, chunk.flags)
                )
                result = cls(chunk.grid, *columns)
            rows, start = slice(start, start + len(chunk)), start + len(chunk)
            result.density[rows], result.on_grid_probability[rows], result.flags[rows] = (
                chunk.density,
                chunk.on_grid_probability,
                chunk.flags,
            )
        assert result is not None
        return result

    def cdf(self, z: Array) -> Array:
        """Evaluate each row's CDF at that row of `z`.

        Parameters
        ----------
        z
            Redshifts, shape (rows,) or (rows, k).
        """
        return density_kernels.evaluate_cdfs(
            self._lookup_table, self._contiguous_density, self._reshape_redshifts(z)
        ).reshape(z.shape)

    def pdf(self, z: Array) -> Array:
        """Evaluate each row's density at that row of `z`.

        Parameters
        ----------
        z
            Redshifts, shape (rows,) or (rows, k).
        """
        return density_kernels.evaluate_densities(
            self._lookup_table, self._contiguous_density, self._reshape_redshifts(z)
        ).reshape(z.shape)

    def compute_quantiles(self, levels: tuple[float, ...]) -> Array:
        """Return the quantiles of each PDF, shape (rows, levels).

        Parameters
        ----------
        levels
            Cumulative probabilities, from 0 to 1.
        """
        return density_kernels.compute_quantiles(self._lookup_table, self._contiguous_density, np.array(levels, float))

    def compute_bin_probabilities(self, edges: Array) -> Array:
        """Return each row's probability in each redshift bin, shape (rows, bins).

        Parameters
        ----------
        edges
            Increasing bin edges, shape (bins + 1,).
        """
        return multiply_rows(build_integration_matrix(self.grid, edges), self._contiguous_density)

    def compute_modes(self) -> Array:
        """Return the redshift of each row's maximum, interpolated between grid points."""
        return density_kernels.interpolate_modes(
            self._lookup_table, self._contiguous_density, self.density.argmax(axis=1)
        )

    def compute_inlier_probability(self, zphot: Array, boundary: float | Array) -> Array:
        """Return the probability that |zphot − z| / (1 + z) < `boundary`. Off-grid redshifts count as outliers.

        Parameters
        ----------
        zphot
            Point estimates: shape (rows,), (rows, k) for k estimates, or (rows, 1) for several boundaries.
        boundary
            Outlier threshold: a scalar, or shape (k,).
        """
        limits = np.stack([(1 + zphot) / (1 + np.float64(sign) * boundary) - 1 for sign in (1, -1)], axis=-1)
        return (np.diff(self.cdf(limits))[..., 0].T * self.on_grid_probability).T

    def compute_summaries(self, options: ZConfOptions) -> Columns:
        """Return the columns zmode, zmean, zmedian, zsigma and zconf.

        Parameters
        ----------
        options
            Window of zconf.
        """
        width = 0.0 if options.zconf_window == "zsigma" else options.zconf_width
        zmode, zmean, zmedian, zsigma, window_probability = density_kernels.compute_summary_statistics(
            self._lookup_table, self._contiguous_density, width
        )
        return {
            "zmode": zmode,
            "zmean": zmean,
            "zmedian": zmedian,
            "zsigma": zsigma,
            "zconf": window_probability * self.on_grid_probability,
        }

    def compute_cde_losses(self, ztrue: Array) -> Array:
        """Return each row's ∫p² dz − 2 p(z_true), whose mean is the conditional density estimation (CDE) loss.

        Parameters
        ----------
        ztrue
            True redshifts, shape (rows,).
        """
        return density_kernels.integrate_squared_densities(
            self._contiguous_density, np.diff(self.grid).astype(np.float32)
        ) - 2 * self.pdf(ztrue)

    def compute_diagnostics(self, ztrue: Array) -> Columns:
        """Return the columns `pit` (probability integral transform) and `cde_loss`.

        Parameters
        ----------
        ztrue
            True redshifts, shape (rows,).
        """
        return {"pit": self.cdf(ztrue), "cde_loss": self.compute_cde_losses(ztrue)}

    def compute_metrics(self, ztrue: Array, weights: Array | None = None) -> dict[str, float]:
        """Return the mean `cde_loss`, and `pit_ks`, the Kolmogorov-Smirnov distance of the PIT from uniform.

        Parameters
        ----------
        ztrue
            True redshifts, shape (rows,).
        weights
            Each row's weight, or None for equal weights.
        """
        losses = self.compute_cde_losses(ztrue)
        return {
            "cde_loss": float(losses.mean() if weights is None else np.average(losses, weights=weights)),
            "pit_ks": compute_pit_ks_distance(self.cdf(ztrue), weights),
        }

    @functools.cached_property
    def _lookup_table(self) -> IntervalLookupTable:
        return build_interval_lookup_table(self.grid)

    @property
    def _contiguous_density(self) -> Array:
        return np.ascontiguousarray(self.density, np.float32)

    def _reshape_redshifts(self, z: Array) -> Array:
        check_model_consistency(len(z) == len(self), "PDFs and redshifts")
        return np.ascontiguousarray(z, float).reshape(len(z), math.prod(z.shape[1:]))


@compile_kernel
def _normalise_rows(values: Array, widths: Array, density: Array) -> Array:
    """Fill `density`, and return the mask of rows with a zero or non-finite integral, whose density is undefined."""
    is_invalid = np.empty(len(values), np.bool_)
    for row in range(len(values)):
        total = np.float32(0)
        for point in range(len(widths)):
            total += (np.float32(0) if values[row, point] < 0 else values[row, point]) * widths[point]
        is_invalid[row] = not 1e-30 < total < 1e30
        scale = np.float32(1) / total
        for point in range(len(widths)):
            density[row, point] = np.float32(0) if values[row, point] < 0 else values[row, point] * scale
    return is_invalid
