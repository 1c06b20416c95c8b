"""The constraints on S₈ and on dark energy that tomographic bins give, with and without the error of their n(z)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from rail.afterburner.cosmology.fisher import FisherAnalysis, TomographicSample
from rail.afterburner.cosmology.limber import FIDUCIAL_COSMOLOGY
from rail.afterburner.cosmology.options import DEFAULT_NUMBER_DENSITY, ForecastOptions
from rail.afterburner.errors import InputError
from rail.afterburner.nz.result import NzEstimate
from rail.afterburner.utils.arrays import Array

COSMOLOGY_PRIOR_WIDTHS = {
    "Omega_m": 0.2,
    "sigma8": 0.14,
    "w0": 0.8,
    "wa": 2.0,
    "h": 0.063,
    "n_s": 0.08,
    "Omega_b": 0.006,
}
ALIGNMENT_PRIOR_WIDTH = 3.0  # Of both the amplitude and the slope.
BIAS_PRIOR_WIDTH = 1.0  # Relative to the fiducial bias.
UNKNOWN_SHIFT_PRIOR_WIDTH = 0.5  # For a bin whose n(z) has no error. The spectra alone then constrain its shift.
DARK_ENERGY_INDICES = [list(FIDUCIAL_COSMOLOGY).index(name) for name in ("w0", "wa")]
FORECAST_METRICS = ("sigma_s8", "sigma_s8_statistical", "figure_of_merit", "figure_of_merit_statistical")


@dataclass(frozen=True, repr=False)
class Forecast:
    """A Fisher forecast. The S₈ results are for flat ΛCDM, and the others for flat w₀wₐCDM.

    Attributes
    ----------
    sigma_s8, sigma_s8_statistical
        The marginal error of S₈ = σ₈ √(Ω_m / 0.3), with the error of n(z) and without it.
    figure_of_merit, figure_of_merit_statistical
        1 / √det Cov(w₀, wₐ), with the error of n(z) and without it.
    sigma_w0, sigma_wa
        The marginal errors, with the error of n(z).
    options
        The survey and the analysis, with the `number_density` that was used.
    problems
        Warning messages, such as which bins are omitted.
    s8_bias, w0_bias, wa_bias
        The inferred minus the true value, if the data come from the n(z) given as `truth`. NaN without one.
    w0_wa_bias_sigma
        The Mahalanobis length of the bias in the w₀–wₐ plane.
    """

    sigma_s8: float
    sigma_s8_statistical: float
    figure_of_merit: float
    figure_of_merit_statistical: float
    sigma_w0: float
    sigma_wa: float
    options: ForecastOptions
    problems: Sequence[str] = ()
    s8_bias: float = np.nan
    w0_bias: float = np.nan
    wa_bias: float = np.nan
    w0_wa_bias_sigma: float = np.nan

    def __repr__(self) -> str:
        lines = [
            f"Forecast for {self.describe_survey()}",
            f"σ(S8) = {self.sigma_s8:.4f}, or {self.sigma_s8_statistical:.4f} without the error of n(z)",
            f"w0-wa figure of merit = {self.figure_of_merit:.3g}, or {self.figure_of_merit_statistical:.3g} without it",
        ]
        if np.isfinite(self.s8_bias):
            lines.append(
                f"Bias: {self.s8_bias:+.4f} in S8 ({self.s8_bias / self.sigma_s8:+.2f}σ), and "
                f"{self.w0_wa_bias_sigma:.2f}σ in the w0-wa plane"
            )
        return "\n  ".join([*lines, *self.problems])

    def describe_survey(self) -> str:
        """Return a phrase that names the probes, the area and the number density."""
        options = self.options
        probes = "lensing and clustering" if options.probes == "both" else options.probes
        return (
            f"{probes} on {options.area:,g} deg², with {options.number_density:g} galaxies per arcmin² before the cut"
        )


def forecast_nz(nz: NzEstimate, options: ForecastOptions, true_nz: tuple[Array, Array] | None = None) -> Forecast:
    """Forecast the constraints from the bins that have an n(z).

    Parameters
    ----------
    nz
        The bins' n(z), with the covariance of their means.
    options
        The survey and the analysis. An unset `number_density` is that of `nz`, or else `DEFAULT_NUMBER_DENSITY`.
    true_nz
        The grid and the densities of the n(z) from which the data come, as (points,) and (bins, points), or None.
    """
    if true_nz is not None and len(true_nz[1]) != len(nz):
        raise InputError(f"The truth has {len(true_nz[1])} n(z), expected one for each of the {len(nz)} bins.")
    if np.isnan(nz.effective_fractions).any():
        raise InputError(
            "This n(z) does not record its bins' effective_fraction, which sets their noise. Estimate it again."
        )
    has_nz = np.isfinite(nz.density).all(axis=1) & (nz.effective_fractions > 0)
    if not has_nz.any():
        raise InputError(f"There is no forecast, because no bin has an n(z). {' '.join(nz.problems)}")
    problems = [
        *(f"Bin {index} has no n(z), and is omitted." for index in np.flatnonzero(~has_nz)),
        *(
            f"Bin {index} has no n(z) error, so its shift is a free parameter."
            for index in np.flatnonzero(has_nz & np.isnan(nz.mean_error))
        ),
    ]
    forecast = forecast_bins(
        nz.grid,
        nz.density[has_nz],
        nz.effective_fractions[has_nz],
        nz.covariance[np.ix_(has_nz, has_nz)],
        replace(options, number_density=options.number_density or nz.number_density),
        true_nz and (true_nz[0], true_nz[1][has_nz]),
    )
    return replace(forecast, problems=problems)


def forecast_bins(
    grid: Array,
    density: Array,
    effective_fractions: Array,
    shift_covariance: Array,
    options: ForecastOptions,
    true_nz: tuple[Array, Array] | None = None,
) -> Forecast:
    """Forecast the constraints from tomographic bins.

    Parameters
    ----------
    grid, density
        The redshift grid, as (points,), and each bin's n(z), as (bins, points).
    effective_fractions
        Each bin's effective number of galaxies over the survey's number before any selection, as (bins,).
    shift_covariance
        The covariance of the bins' mean redshifts, as (bins, bins). A bin with NaN has a free shift.
    options, true_nz
        As for `forecast_nz`.
    """
    number_density = options.number_density or DEFAULT_NUMBER_DENSITY
    sample = TomographicSample(grid, density, number_density * effective_fractions)
    analysis = FisherAnalysis(sample, options)
    fisher_matrix, prior = analysis.compute_fisher_matrix(), _build_prior_covariance(shift_covariance)
    indices = np.arange(len(prior))
    is_shift, is_dark_energy = indices >= len(prior) - len(density), np.isin(indices, DARK_ENERGY_INDICES)
    lcdm, lcdm_statistical, dark_energy, dark_energy_statistical = (
        _compute_posterior_covariance(fisher_matrix, prior, is_fixed)
        for is_fixed in (is_dark_energy, is_dark_energy | is_shift, np.zeros_like(is_shift), is_shift)
    )
    s8_gradient, plane = _compute_s8_gradient(len(prior)), np.ix_(DARK_ENERGY_INDICES, DARK_ENERGY_INDICES)
    forecast = Forecast(
        sigma_s8=float(np.sqrt(s8_gradient @ lcdm @ s8_gradient)),
        sigma_s8_statistical=float(np.sqrt(s8_gradient @ lcdm_statistical @ s8_gradient)),
        figure_of_merit=float(np.linalg.det(dark_energy[plane]) ** -0.5),
        figure_of_merit_statistical=float(np.linalg.det(dark_energy_statistical[plane]) ** -0.5),
        sigma_w0=float(np.sqrt(dark_energy[plane][0, 0])),
        sigma_wa=float(np.sqrt(dark_energy[plane][1, 1])),
        options=replace(options, number_density=number_density),
    )
    if true_nz is None or not (np.isfinite(true_nz[1]).all() and true_nz[1].any(axis=1).all()):
        return forecast
    score = analysis.compute_score(TomographicSample(*true_nz, sample.number_densities))
    bias = (dark_energy @ score)[DARK_ENERGY_INDICES]
    return replace(
        forecast,
        s8_bias=float(s8_gradient @ lcdm @ score),
        w0_bias=float(bias[0]),
        wa_bias=float(bias[1]),
        w0_wa_bias_sigma=float(np.sqrt(bias @ np.linalg.solve(dark_energy[plane], bias))),
    )


def _build_prior_covariance(shift_covariance: Array) -> Array:
    widths = [
        *COSMOLOGY_PRIOR_WIDTHS.values(),
        *[ALIGNMENT_PRIOR_WIDTH] * 2,
        *[BIAS_PRIOR_WIDTH] * len(shift_covariance),
    ]
    unknown_variances = np.isnan(np.diag(shift_covariance)) * UNKNOWN_SHIFT_PRIOR_WIDTH**2
    shift_prior = np.nan_to_num(shift_covariance) + np.diag(unknown_variances)
    return np.asarray(block_diag(np.diag(np.square(widths)), shift_prior))


def _compute_posterior_covariance(fisher_matrix: Array, prior: Array, is_fixed: Array) -> Array:
    """Compute (F + P⁻¹)⁻¹ as (1 + P F)⁻¹ P, which also holds for the singular prior of fixed parameters."""
    prior = prior * np.outer(~is_fixed, ~is_fixed)
    return np.linalg.solve(np.eye(len(prior)) + prior @ fisher_matrix, prior)


def _compute_s8_gradient(parameter_count: int) -> Array:
    omega_m, sigma8 = FIDUCIAL_COSMOLOGY["Omega_m"], FIDUCIAL_COSMOLOGY["sigma8"]
    return np.pad(np.sqrt(omega_m / 0.3) * np.array([sigma8 / (2 * omega_m), 1]), (0, parameter_count - 2))
