"""The radial kernels and matter power of Limber's approximation, in thin redshift shells.

Distinct shells are uncorrelated, so the spectrum of tracers i and j is Σₛ Wᵢₛ Wⱼₛ Pₛ(ℓ). Each kernel W is linear in the
n(z), and pyccl is needed only once for each cosmology.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from rail.afterburner.utils.arrays import Array

FIDUCIAL_COSMOLOGY = {"Omega_m": 0.315, "sigma8": 0.83, "w0": -1.0, "wa": 0.0, "h": 0.67, "n_s": 0.96, "Omega_b": 0.045}
DERIVATIVE_STEPS = {"Omega_m": 0.005, "sigma8": 0.01, "w0": 0.05, "wa": 0.1, "h": 0.01, "n_s": 0.01, "Omega_b": 0.002}
ALIGNMENT_NORMALIZATION = 0.01388  # C₁ ρ_crit of the non-linear alignment model.
GALAXY_BIAS_SLOPE = 0.84  # The fiducial galaxy bias is 1 + 0.84 z.
FORECAST_SHELL_EDGES = np.expm1(np.arange(0, 1.8001, 0.005))  # To z = 5. The last shell holds all higher redshifts.


@dataclass(frozen=True)
class LimberKernels:
    """The quantities that convert the fraction of a bin in each shell to angular power spectra.

    Attributes
    ----------
    distances
        The comoving distance of each shell's centre in Mpc, as (shells,).
    power
        P((ℓ + ½) / χ, z) Δχ / χ², as (multipoles, shells).
    clustering, alignment
        The kernel of the galaxy counts and of unit intrinsic alignments in each shell, per unit fraction, as (shells,).
    lensing
        The lensing kernel, as (source shells, lens shells).
    """

    distances: Array
    power: Array
    clustering: Array
    alignment: Array
    lensing: Array

    @classmethod
    def compute_kernels(cls, parameters: Mapping[str, float], multipoles: Array, shell_edges: Array) -> Self:
        """Compute the kernels of a flat cosmology, with pyccl's Eisenstein-Hu transfer function and halofit.

        Parameters
        ----------
        parameters
            A value for each name in `FIDUCIAL_COSMOLOGY`.
        multipoles
            The values of ℓ, as (multipoles,).
        shell_edges
            The redshift edges, as (shells + 1,).
        """
        import pyccl

        omega_m, redshifts = parameters["Omega_m"], (shell_edges[1:] + shell_edges[:-1]) / 2
        cosmology = pyccl.Cosmology(
            **{name: value for name, value in parameters.items() if name != "Omega_m"},
            Omega_c=omega_m - parameters["Omega_b"],
            transfer_function="eisenstein_hu",
        )
        scale_factors = 1 / (1 + redshifts)
        distances = cosmology.comoving_radial_distance(scale_factors)
        depths = np.diff(cosmology.comoving_radial_distance(1 / (1 + shell_edges)))
        compute_power = cosmology.get_nonlin_power()
        power = [compute_power((multipoles + 0.5) / chi, a) for chi, a in zip(distances, scale_factors, strict=True)]
        hubble_constant = parameters["h"] / pyccl.physical_constants.CLIGHT_HMPC  # H₀ / c, in 1 / Mpc.
        efficiency = (1 - distances / distances[:, None]).clip(min=0)
        return cls(
            distances=distances,
            power=np.transpose(power) * depths / distances**2,
            clustering=(1 + GALAXY_BIAS_SLOPE * redshifts) / depths,
            alignment=-ALIGNMENT_NORMALIZATION * omega_m / cosmology.growth_factor(scale_factors) / depths,
            lensing=1.5 * omega_m * hubble_constant**2 * distances / scale_factors * efficiency,
        )


@functools.lru_cache(4)
def compute_kernels_and_derivatives(multipoles: tuple[float, ...]) -> tuple[LimberKernels, list[LimberKernels]]:
    """Compute the fiducial kernels in the `FORECAST_SHELL_EDGES`, and their derivative by each parameter.

    Parameters
    ----------
    multipoles
        The values of ℓ.
    """

    def compute_shifted_kernels(**steps: float) -> LimberKernels:
        parameters = {name: value + steps.get(name, 0) for name, value in FIDUCIAL_COSMOLOGY.items()}
        return LimberKernels.compute_kernels(parameters, np.array(multipoles), FORECAST_SHELL_EDGES)

    def compute_central_difference(name: str) -> LimberKernels:
        step = DERIVATIVE_STEPS[name]
        upper, lower = (compute_shifted_kernels(**{name: sign * step}) for sign in (1, -1))
        return LimberKernels(
            *((getattr(upper, field.name) - getattr(lower, field.name)) / (2 * step) for field in fields(upper))
        )

    return compute_shifted_kernels(), list(map(compute_central_difference, FIDUCIAL_COSMOLOGY))
