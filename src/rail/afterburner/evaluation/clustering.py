"""The signal-to-noise of angular clustering in tomographic bins."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.cosmology.limber import FIDUCIAL_COSMOLOGY, LimberKernels
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.sphere import FULL_SKY_SQUARE_DEGREES

REDSHIFT_SHELL_COUNT = 100
SLICES_PER_SHELL = 4
MULTIPOLE_BAND_COUNT = 60


@dataclass(frozen=True)
class ShellPowerSpectra:
    """The angular auto power spectra of thin redshift shells.

    In the Limber approximation distinct shells are uncorrelated, so the spectra of any n(z) are weighted sums of these.

    Attributes
    ----------
    redshift_edges
        The shell edges, shape (shells + 1,).
    power_spectra
        The spectrum of each shell, shape (multipole bands, shells).
    mode_counts
        The number of modes in each multipole band.
    """

    redshift_edges: Array
    power_spectra: Array
    mode_counts: Array

    @classmethod
    def compute_limber_spectra(cls, zmax: float, ell_max: int) -> Self:
        """Compute number-count spectra with the fiducial galaxy bias and cosmology, which are the NNC paper's.

        Parameters
        ----------
        zmax
            The upper edge of the last shell. The first starts at z = 0.
        ell_max
            The exclusive upper limit of the multipoles, which start at ℓ = 2.
        """
        band_edges = np.unique(np.geomspace(2, ell_max, MULTIPOLE_BAND_COUNT + 1).round())
        multipoles, edges = (band_edges[1:] + band_edges[:-1] - 1) / 2, np.linspace(0, zmax, REDSHIFT_SHELL_COUNT + 1)
        slice_edges = np.linspace(0, zmax, REDSHIFT_SHELL_COUNT * SLICES_PER_SHELL + 1)
        kernels = LimberKernels.compute_kernels(FIDUCIAL_COSMOLOGY, multipoles, slice_edges)
        slice_spectra = kernels.power * (kernels.clustering / SLICES_PER_SHELL) ** 2
        spectra = slice_spectra.reshape(len(multipoles), REDSHIFT_SHELL_COUNT, SLICES_PER_SHELL).sum(axis=2)
        return cls(edges, spectra, np.diff(band_edges**2))  # The sum of 2ℓ + 1 over each band.

    def compute_binned_spectra(self, galaxy_counts: Array) -> tuple[Array, Array]:
        """Compute the auto and cross power spectra of the non-empty tomographic bins.

        Parameters
        ----------
        galaxy_counts
            The number of galaxies, shape (bins, shells).

        Returns
        -------
        spectra, counts
            The spectra, shape (multipole bands, non-empty bins, non-empty bins), and each such bin's galaxy count.
        """
        counts = galaxy_counts[galaxy_counts.any(axis=1)]
        shell_fractions = counts / counts.sum(axis=1, keepdims=True)
        return np.einsum("is,js,ls->lij", shell_fractions, shell_fractions, self.power_spectra), counts.sum(axis=1)


def compute_signal_to_noise(spectra: Array, galaxy_counts: Array, mode_counts: Array, area: float) -> float:
    """Return the signal-to-noise √(Cᵀ Cov⁻¹ C) for a Gaussian covariance with shot noise.

    Over all pairs of bins, its square equals Σ modes · f_sky / 2 · Tr[(C (C + N)⁻¹)²], which avoids forming Cov.

    Parameters
    ----------
    spectra
        The power spectra C, shape (multipole bands, bins, bins).
    galaxy_counts
        The number of galaxies in each bin.
    mode_counts
        The number of modes in each multipole band.
    area
        The sky area in square degrees.
    """
    shot_noise = np.diag(area * (np.pi / 180) ** 2 / galaxy_counts)
    ratio = np.linalg.solve(spectra + shot_noise, spectra)
    return float(np.sqrt(area / FULL_SKY_SQUARE_DEGREES / 2 * mode_counts @ np.einsum("lij,lji->l", ratio, ratio)))
