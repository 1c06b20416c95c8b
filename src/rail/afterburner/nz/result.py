"""The n(z) of a survey's tomographic bins."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from rail.afterburner.nz.correction import compute_mean_and_std
from rail.afterburner.nz.uncertainty import NZ_ERROR_COMPONENTS
from rail.afterburner.pdfs.gridded import compute_cell_edges
from rail.afterburner.utils.arrays import Array, Columns

if TYPE_CHECKING:
    import pandas

DESC_MEAN_ERROR_LIMITS = {"year 1": 0.002, "year 10": 0.001}
"""DESC's limits on the error of a source bin's mean redshift, divided by 1 + z."""


def compute_interval_masses(grid: Array, density: Array, edges: Array) -> Array:
    """Integrate densities that are constant in each cell of their grid, as (rows, intervals).

    Parameters
    ----------
    grid, density
        The redshift grid, as (points,), and the densities, as (rows, points).
    edges
        The edges of the intervals, as (intervals + 1,). They may lie beyond the grid.
    """
    cell_edges = compute_cell_edges(grid)
    cumulative = np.cumsum(np.pad(density * np.diff(cell_edges), ((0, 0), (1, 0))), axis=1)
    return np.diff([np.interp(edges, cell_edges, row) for row in cumulative])


@dataclass(frozen=True, eq=False, repr=False)
class NzEstimate:
    """Each tomographic bin's redshift distribution, with its uncertainty. A bin without an estimate holds NaN.

    Attributes
    ----------
    grid, density
        The redshift grid, as (points,), and each bin's normalised n(z) on it, as (bins, points).
    realizations
        Equally probable n(z), as (bins, realisations, points). Those with the same index are one joint draw.
    edges
        The bin edges, as (bins + 1,). They are NaN for bins that are not intervals of photometric redshift.
    covariances
        The covariance of the mean redshifts, as (bins, bins), from each error component: `spectra`, `fields`,
        `zero_points`, `labels`, `assignment` and `survey`.
    bin_statistics
        Additional columns of `to_pandas`, each as (bins,).
    problems
        Warning messages, such as why a bin has no n(z) or no uncertainty.
    number_density
        The option of that name, or None.
    estimator_name
        The estimator of the PDFs, if it is known.
    """

    grid: Array
    density: Array
    realizations: Array
    edges: Array
    covariances: dict[str, Array]
    bin_statistics: Columns
    problems: list[str]
    number_density: float | None = None
    estimator_name: str | None = None

    def __len__(self) -> int:
        return len(self.density)

    def __repr__(self) -> str:
        components = [f"error_{name}" for name, covariance in self.covariances.items() if np.nansum(covariance)]
        table = self.to_pandas()[["n_objects", "mean", "mean_error", *components, "width"]]
        return "\n".join([table.to_string(float_format="{:.4f}".format), *self.problems])

    @classmethod
    def from_counts(
        cls, grid: Array, edges: Array, counts: Columns, realization_count: int, failure_reason: str
    ) -> Self:
        """Build a result that has only the bins' counts, and NaN for every n(z).

        Parameters
        ----------
        grid
            The redshift grid, as (points,).
        edges
            The bin edges, as (bins + 1,).
        counts
            The result of `NzSufficientStatistics.summarize_counts`.
        realization_count
            The number of realisations.
        failure_reason
            The message that says why there is no n(z).
        """
        missing_values = np.full(len(edges) - 1, np.nan)
        bin_statistics = counts | dict.fromkeys(
            ("correction", "effective_spectra", "covered", "off_grid"), missing_values
        )
        density, covariances = (
            np.outer(missing_values, grid),
            dict.fromkeys(NZ_ERROR_COMPONENTS, np.outer(missing_values, missing_values)),
        )
        return cls(
            grid,
            density,
            np.repeat(density[:, None], realization_count, axis=1),
            edges,
            covariances,
            bin_statistics,
            [failure_reason],
        )

    @property
    def n_objects(self) -> Array:
        """The number of galaxies in each bin."""
        return self.bin_statistics["n_objects"]

    @property
    def effective_fractions(self) -> Array:
        """Each bin's effective number of galaxies, (Σv)² / Σv², over the survey's number before any selection."""
        return self.bin_statistics["effective_fraction"]

    @property
    def mean(self) -> Array:
        """Each bin's mean redshift."""
        return self._compute_moments(self.density)[0]

    @property
    def width(self) -> Array:
        """The standard deviation of each bin's redshifts."""
        return self._compute_moments(self.density)[1]

    @property
    def covariance(self) -> Array:
        """The total covariance of the mean redshifts, as (bins, bins)."""
        return np.asarray(sum(self.covariances.values()))

    @property
    def mean_error(self) -> Array:
        """The standard error of each mean. It is not divided by 1 + z."""
        return np.sqrt(np.diag(self.covariance))

    def band(self) -> Array:
        """Return the 16th and 84th percentiles of the realisations, as (2, bins, points)."""
        return np.asarray(np.quantile(self.realizations, (0.16, 0.84), axis=1))

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a table with one row per bin and the columns that docs/nz.md lists."""
        import pandas

        return pandas.DataFrame(self._build_summary_table()).rename_axis("bin")

    def _compute_moments(self, density: Array) -> tuple[Array, Array]:
        return compute_mean_and_std(density * np.diff(compute_cell_edges(self.grid)), self.grid)

    def _build_summary_table(self) -> Columns:
        table = {"z_low": self.edges[:-1], "z_high": self.edges[1:], "n_objects": self.n_objects}
        table |= {"mean": self.mean, "mean_error": self.mean_error}
        table |= {f"error_{name}": np.sqrt(np.diag(covariance)) for name, covariance in self.covariances.items()}
        return table | {"width": self.width} | self.bin_statistics
