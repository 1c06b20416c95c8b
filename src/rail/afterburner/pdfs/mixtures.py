"""PDFs that are mixtures of Gaussians in redshift. Their summary statistics need no grid."""

import functools
import math
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from rail.afterburner.pdfs import mixture_kernels
from rail.afterburner.pdfs.density_kernels import ONE_SIGMA_LEVELS
from rail.afterburner.pdfs.gaussians import add_gaussians
from rail.afterburner.pdfs.gridded import Pdfs, ZConfOptions
from rail.afterburner.utils.arrays import Array, Columns, check_model_consistency

MIXTURE_COLUMNS = ("weights", "means", "stds")  # The data of qp's mixmod.
MIXTURE_COMPONENT_COUNT = 6
MIN_SIGMAS_FROM_RANGE_END = 3.0  # At most 0.14% of a component then lies beyond an end of the redshift range.
# In ln(1 + z). The loss 1 − exp(−e² / 2s²) with this s approximates that of `compute_min_risk_redshifts`.
GAUSSIAN_LOSS_SCALE = 0.02
ZSIGMA_LEVELS = (ONE_SIGMA_LEVELS[0], 0.5, ONE_SIGMA_LEVELS[1])


@dataclass(frozen=True, init=False)
class MixturePdfs(Pdfs):
    """Gaussian mixtures that lie within the range of `grid`, on which `density` is evaluated when it is first read.

    Attributes
    ----------
    components
        The weights, means and standard deviations, shape (3, components, rows).
    """

    components: Array

    def __init__(self, grid: Array, on_grid_probability: Array, flags: Array, components: Array) -> None:
        check_model_consistency(components.shape[::2] == (3, len(flags)), "mixture components")
        vars(self).update(grid=grid, on_grid_probability=on_grid_probability, flags=flags, components=components)

    def _evaluate_on_grid(self) -> Array:
        density, component_count = np.zeros((len(self), len(self.grid)), np.float32), self.components.shape[1]
        gaussians = self.components.transpose(0, 2, 1).reshape(3, -1)
        add_gaussians(density, self.grid, gaussians, component_count * np.arange(len(self) + 1))
        return Pdfs.from_unnormalized(self.grid, density).density

    density: ClassVar[Array] = functools.cached_property(_evaluate_on_grid)  # type: ignore[misc, assignment]

    def __len__(self) -> int:
        return len(self.flags)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(self.grid, self.on_grid_probability[rows], self.flags[rows], self.components[..., rows])

    @classmethod
    def from_columns(cls, grid: Array, columns: Columns) -> Self:
        """Decode stored mixtures, without flags.

        Parameters
        ----------
        grid
            Increasing redshifts, shape (points,).
        columns
            The `MIXTURE_COLUMNS`, each of shape (rows, components).
        """
        components = np.array([columns[name].T for name in MIXTURE_COLUMNS], np.float32)
        row_count = components.shape[2]
        return cls(grid, np.ones(row_count, np.float32), np.zeros(row_count, np.int32), components)

    def to_columns(self) -> Columns:
        """Return the `MIXTURE_COLUMNS`, each of shape (rows, components)."""
        return dict(zip(MIXTURE_COLUMNS, np.ascontiguousarray(self.components.transpose(0, 2, 1)), strict=True))

    def cdf(self, z: Array) -> Array:
        check_model_consistency(len(z) == len(self), "PDFs and redshifts")
        redshifts = mixture_kernels.pad_rows(z.reshape(len(z), math.prod(z.shape[1:])).T)
        cdfs = mixture_kernels.evaluate_cdfs(self._padded_components, redshifts)[:, : len(self)].T.reshape(z.shape)
        return np.where(z <= self.grid[0], 0.0, np.where(z >= self.grid[-1], 1.0, cdfs.astype(float).clip(max=1)))

    def compute_quantiles(self, levels: tuple[float, ...]) -> Array:
        quantiles = mixture_kernels.find_quantiles(self._padded_components, np.array(levels, np.float32))
        return quantiles[:, : len(self)].T.clip(*self.grid[[0, -1]].tolist())

    def compute_bin_probabilities(self, edges: Array) -> Array:
        return np.diff(self.cdf(np.broadcast_to(edges, (len(self), len(edges))))).clip(min=0).astype(np.float32)

    def compute_modes(self) -> Array:
        return mixture_kernels.find_modes(self._padded_components)[: len(self)]

    def compute_min_risk_redshifts(self) -> Array:
        """Return the redshift of minimum risk under a Gaussian loss, which is the mode of the smoothed mixture."""
        weights, means, sigmas = self._padded_components
        smoothed_sigmas = np.sqrt(sigmas**2 + (GAUSSIAN_LOSS_SCALE * (1 + means)) ** 2)
        return mixture_kernels.find_modes(np.array([weights * (1 + means), means, smoothed_sigmas]))[: len(self)]

    def compute_means(self) -> Array:
        """Return each mixture's mean redshift."""
        return np.asarray(sum(self.components[0] * self.components[1]))

    def compute_summaries(self, options: ZConfOptions) -> Columns:
        (low, zmedian, high), zmean = self.compute_quantiles(ZSIGMA_LEVELS).T, self.compute_means()
        zsigma = (high - low) / 2
        half_widths = (zsigma if options.zconf_window == "zsigma" else options.zconf_width) * (1 + zmean)
        lower_cdf, upper_cdf = self.cdf(np.array([zmean - half_widths, zmean + half_widths]).T).T
        zconf = (upper_cdf - lower_cdf).astype(np.float32).clip(min=0) * self.on_grid_probability
        return {"zmode": self.compute_modes(), "zmean": zmean, "zmedian": zmedian, "zsigma": zsigma, "zconf": zconf}

    @functools.cached_property
    def _padded_components(self) -> Array:
        return mixture_kernels.pad_rows(self.components)
