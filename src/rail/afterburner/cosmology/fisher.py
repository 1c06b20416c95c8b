"""The Fisher matrix of tomographic lensing and clustering spectra, with a Gaussian covariance."""

import functools
from dataclasses import dataclass

import numpy as np

from rail.afterburner.cosmology.limber import (
    FIDUCIAL_COSMOLOGY,
    FORECAST_SHELL_EDGES,
    LimberKernels,
    compute_kernels_and_derivatives,
)
from rail.afterburner.cosmology.options import ForecastOptions
from rail.afterburner.nz.result import compute_interval_masses
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.sphere import FULL_SKY_SQUARE_DEGREES

MIN_MULTIPOLE, FORECAST_BAND_COUNT = 20, 24
ARCMIN2_PER_STERADIAN = (180 * 60 / np.pi) ** 2
ALIGNMENT_PIVOT_REDSHIFT = 0.62  # The alignments are A ((1 + z) / 1.62)^η, with A = 1 and η = 0.
SHIFT_STEP = 0.005  # Of the central difference by a bin's redshift shift.
SHELL_REDSHIFTS = (FORECAST_SHELL_EDGES[1:] + FORECAST_SHELL_EDGES[:-1]) / 2


@dataclass(frozen=True)
class TomographicSample:
    """The bins whose galaxies serve both as lensing sources and as clustering tracers.

    Attributes
    ----------
    grid, density
        The redshift grid, as (points,), and each bin's n(z), as (bins, points).
    number_densities
        Each bin's effective number of galaxies per square arcminute, as (bins,).
    """

    grid: Array
    density: Array
    number_densities: Array

    def compute_shell_fractions(self, shift: float = 0.0) -> Array:
        """Compute the fraction of each bin in each of the forecast's shells, as (bins, shells).

        Parameters
        ----------
        shift
            The redshift that is added to every galaxy.
        """
        masses = compute_interval_masses(self.grid, self.density, np.append(FORECAST_SHELL_EDGES[:-1], np.inf) - shift)
        return np.asarray(masses / masses.sum(axis=1, keepdims=True))


class FisherAnalysis:
    """The likelihood of one sample's spectra, linearised about the fiducial model.

    The parameters are those of `FIDUCIAL_COSMOLOGY`, the amplitude and slope of the alignments, each bin's relative
    galaxy bias, and each bin's redshift shift, in that order.

    Parameters
    ----------
    sample
        The tomographic bins.
    options
        The survey and the scale cuts.
    """

    def __init__(self, sample: TomographicSample, options: ForecastOptions) -> None:
        self._sample, self._options = sample, options
        self._band_edges = np.geomspace(MIN_MULTIPOLE, options.max_multipole, FORECAST_BAND_COUNT + 1)
        multipoles = np.sqrt(self._band_edges[1:] * self._band_edges[:-1])
        self._kernels, self._kernel_derivatives = compute_kernels_and_derivatives(tuple(multipoles))
        self._fractions = sample.compute_shell_fractions()
        self._tracers = _build_tracer_kernels(self._kernels, self._fractions)
        self._spectra = self._compute_spectra(self._tracers)
        self._band_indices, self._mode_counts, self._inverse_covariances = self._invert_observed_spectra()

    def compute_fisher_matrix(self) -> Array:
        """Compute Σ modes Tr[C⁻¹ ∂C C⁻¹ ∂C] / 2 without priors, as (parameters, parameters)."""
        return self._contract(self._whitened_derivatives, self._whitened_derivatives)

    def compute_score(self, true_sample: TomographicSample) -> Array:
        """Compute the gradient of the log likelihood if the data come from other n(z), as (parameters,).

        Parameters
        ----------
        true_sample
            The same bins with their true n(z).
        """
        true_tracers = _build_tracer_kernels(self._kernels, true_sample.compute_shell_fractions())
        residuals = self._compute_spectra(true_tracers) - self._spectra
        return self._contract(self._whitened_derivatives, self._whiten(residuals[None]))[:, 0]

    def _compute_spectra(self, tracers: Array) -> Array:
        return np.asarray((tracers * self._kernels.power[:, None]) @ tracers.T)

    def _invert_observed_spectra(self) -> tuple[Array, Array, Array]:
        """Split the bands at each bin's scale cut. Return their band indices, mode counts and inverses of C + N.

        The rows and columns of the tracers that are not used in a band are zero.
        """
        options, bin_count = self._options, len(self._fractions)
        mean_distances = np.interp(self._fractions @ SHELL_REDSHIFTS, SHELL_REDSHIFTS, self._kernels.distances)
        max_multipoles = np.concatenate(
            [
                np.full(bin_count, options.max_multipole * (options.probes != "clustering")),
                options.max_wavenumber * mean_distances * (options.probes != "lensing"),
            ]
        )
        edges = np.union1d(self._band_edges, max_multipoles.clip(self._band_edges[0], self._band_edges[-1]))
        centres = (edges[1:] + edges[:-1]) / 2
        band_indices, is_used = np.searchsorted(self._band_edges, centres) - 1, centres[:, None] < max_multipoles
        shot_noise = 1 / (self._sample.number_densities * ARCMIN2_PER_STERADIAN)
        observed = self._spectra[band_indices] + np.diag(np.append(options.shape_noise**2 * shot_noise, shot_noise))
        mask = is_used[:, None] & is_used[:, :, None]
        inverses = np.linalg.inv(np.where(mask | np.eye(2 * bin_count, dtype=bool), observed, 0)) * mask
        return band_indices, np.diff(edges**2) * options.area / FULL_SKY_SQUARE_DEGREES, inverses

    @functools.cached_property
    def _whitened_derivatives(self) -> Array:
        """C⁻¹ ∂C, as (parameters, split bands, tracers, tracers)."""
        tracers, changes = self._tracers, self._compute_tracer_derivatives()
        weighted_tracers = tracers * self._kernels.power[:, None]
        derivatives = np.tensordot(changes, weighted_tracers, (2, 2)).swapaxes(1, 2)
        derivatives = derivatives + derivatives.mT
        power_derivatives = np.array([kernels.power for kernels in self._kernel_derivatives])
        derivatives[: len(FIDUCIAL_COSMOLOGY)] += np.tensordot(power_derivatives, tracers * tracers[:, None], (2, 2))
        return self._whiten(derivatives)

    def _compute_tracer_derivatives(self) -> Array:
        """Compute the derivatives of the tracers' kernels, as (parameters, tracers, shells)."""
        sample, kernels, bin_count = self._sample, self._kernels, len(self._fractions)
        cosmology = [_build_tracer_kernels(derivative, self._fractions) for derivative in self._kernel_derivatives]
        alignment = np.pad(self._fractions * kernels.alignment, ((0, bin_count), (0, 0)))
        alignment_slope = alignment * np.log((1 + SHELL_REDSHIFTS) / (1 + ALIGNMENT_PIVOT_REDSHIFT))
        bias = np.eye(bin_count, 2 * bin_count, bin_count)[..., None] * self._tracers
        fraction_changes = sample.compute_shell_fractions(SHIFT_STEP) - sample.compute_shell_fractions(-SHIFT_STEP)
        shifts = np.tile(np.eye(bin_count), 2)[..., None] * _build_tracer_kernels(kernels, fraction_changes)
        return np.concatenate([cosmology, [alignment, alignment_slope], bias, shifts / (2 * SHIFT_STEP)])

    def _whiten(self, spectra: Array) -> Array:
        return np.asarray(self._inverse_covariances @ spectra[:, self._band_indices])

    def _contract(self, first: Array, second: Array) -> Array:
        weighted = first * self._mode_counts[:, None, None] / 2
        return np.asarray(weighted.reshape(len(first), -1) @ second.mT.reshape(len(second), -1).T)


def _build_tracer_kernels(kernels: LimberKernels, fractions: Array) -> Array:
    """Return the kernels of each bin's shear, followed by those of its galaxy counts, as (2 × bins, shells)."""
    return np.vstack([fractions @ kernels.lensing + fractions * kernels.alignment, fractions * kernels.clustering])
