"""The clustering estimate of every bin, the test of its agreement with a photometric n(z), and their combination."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy.special import chdtrc

from rail.afterburner.clustering.correlation import CrossCorrelations, compute_jackknife_covariance
from rail.afterburner.clustering.fit import BinFit, fit_bin
from rail.afterburner.nz.correction import draw_shifted_realizations, shift_to_means
from rail.afterburner.nz.result import NzEstimate
from rail.afterburner.utils.arrays import Array, Columns

if TYPE_CHECKING:
    import pandas

MIN_AGREEMENT_P_VALUE = 0.05
# The prior on the shape of n(z) if the photometric one passes the test, and if it fails or cannot be tested.
NARROW_SHAPE_PRIOR_WIDTH, WIDE_SHAPE_PRIOR_WIDTH = 0.15, 0.7
BIAS_SLOPE_CORRELATION = 0.5  # Between bins.
FLAT_PRIOR_VARIANCE = 100.0  # Of the mean of a bin that has no photometric error.


@dataclass(frozen=True, eq=False, repr=False)
class ClusteringEstimate:
    """Each bin's clustering redshifts. A bin without an estimate holds NaN.

    Attributes
    ----------
    slice_edges
        The lower and upper redshift of each slice of the references, as (slices, 2).
    density, density_covariance
        The measured n(z) in the slices, as (bins, slices), and its jackknife covariance, as (bins, slices, slices).
    mean, covariance
        The mean redshifts, and their covariance from the jackknife, the bias evolution and the unconstrained shape.
    p_value
        The p-value of the differences from the photometric means, or NaN if no bin has both errors.
    grid, fitted_density
        The redshift grid, and the fitted n(z) on it, as (bins, points).
    photometric_nz
        The n(z) that is tested, or None.
    reference_count
        The number of references inside the survey.
    problems
        Warning messages, such as why a bin has no estimate.
    """

    slice_edges: Array
    density: Array
    density_covariance: Array
    mean: Array
    covariance: Array
    p_value: float
    grid: Array
    fitted_density: Array
    photometric_nz: NzEstimate | None
    reference_count: int
    problems: list[str]

    @classmethod
    def from_correlations(cls, correlations: CrossCorrelations, nz: NzEstimate | None) -> Self:
        """Fit each bin and test `nz`. Unless it passes, fit again with more freedom in the shapes.

        Parameters
        ----------
        correlations
            The measurements.
        nz
            The photometric n(z) of the same bins, whose shapes are the templates, or None.
        """
        estimate = cls._fit_bins(correlations, nz, NARROW_SHAPE_PRIOR_WIDTH)
        if estimate.is_consistent:
            return estimate
        return replace(cls._fit_bins(correlations, nz, WIDE_SHAPE_PRIOR_WIDTH), p_value=estimate.p_value)

    @classmethod
    def _fit_bins(cls, correlations: CrossCorrelations, nz: NzEstimate | None, shape_width: float) -> Self:
        bin_count, slice_count, resample_count = correlations.correlations.shape
        grid = np.linspace(0, max(3, 1.5 * correlations.slice_edges[-1, 1]), 301) if nz is None else nz.grid
        missing_fit = BinFit(
            np.full((slice_count, resample_count), np.nan),
            np.nan * grid,
            np.full(resample_count, np.nan),
            np.nan,
            np.nan,
            np.nan,
        )
        results = [
            fit_bin(
                correlations,
                index,
                grid,
                None if nz is None or np.isnan(nz.mean[index]) else nz.density[index],
                shape_width,
            )
            for index in range(bin_count)
        ]
        fits = [missing_fit if isinstance(result, str) else result for result in results]
        slice_densities, fitted_density, means, slope_errors, nuisance_errors, shape_errors = (
            np.array([getattr(fit, name) for fit in fits]) for name in vars(missing_fit)
        )
        covariance = compute_jackknife_covariance(means[:, 1:]) + BIAS_SLOPE_CORRELATION * np.outer(
            slope_errors, slope_errors
        )
        covariance += np.diag((1 - BIAS_SLOPE_CORRELATION) * slope_errors**2 + nuisance_errors**2)
        # The test omits the error from the shape, which its null hypothesis gives.
        p_value = np.nan if nz is None else _compute_p_value(means[:, 0] - nz.mean, covariance + nz.covariance)
        return cls(
            correlations.slice_edges,
            slice_densities[..., 0],
            compute_jackknife_covariance(slice_densities[..., 1:]),
            means[:, 0],
            covariance + np.diag(shape_errors**2),
            p_value,
            grid,
            fitted_density,
            nz,
            correlations.reference_count,
            [
                f"Bin {index}: no clustering estimate, because {result}."
                for index, result in enumerate(results)
                if isinstance(result, str)
            ],
        )

    def __len__(self) -> int:
        return len(self.mean)

    def __repr__(self) -> str:
        table = self.to_pandas().to_string(float_format="{:.4f}".format)
        return "\n".join([table, self.describe_agreement(), *self.problems])

    @property
    def mean_error(self) -> Array:
        """The standard error of each mean."""
        return np.sqrt(np.diag(self.covariance))

    @property
    def is_consistent(self) -> bool | None:
        """Whether `p_value` is at least `MIN_AGREEMENT_P_VALUE`, or None if there is no test."""
        return None if np.isnan(self.p_value) else self.p_value >= MIN_AGREEMENT_P_VALUE

    def describe_agreement(self) -> str:
        """Return a sentence that gives the result of the test."""
        if self.is_consistent is None:
            return "No bin has both a clustering estimate and a photometric error, so their agreement is not tested."
        if self.is_consistent:
            return f"The clustering and photometric mean redshifts agree (p = {self.p_value:.2g})."
        return (
            f"The clustering and photometric mean redshifts disagree (p = {self.p_value:.1g}). The spectra may be "
            "incomplete at some redshifts. Use the constrained n(z), which then follows the clustering estimate."
        )

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a table of each bin's clustering mean and any photometric mean, with their errors."""
        import pandas

        return pandas.DataFrame(self._build_summary_table()).rename_axis("bin")

    def constrain_nz(self, rng: np.random.Generator) -> NzEstimate:
        """Return the photometric n(z), updated by the clustering means.

        If the two disagree, each photometric variance is first increased by the largest squared difference, and the
        shapes are those of the clustering fit.

        Parameters
        ----------
        rng
            The random generator of the realisations.
        """
        nz = self.photometric_nz
        assert nz is not None
        is_measured, has_error = np.isfinite(self.mean), np.isfinite(nz.mean_error)
        prior_means = np.where(np.isnan(nz.mean), self.mean, nz.mean)
        differences, has_failed = np.nan_to_num(self.mean - prior_means), self.is_consistent is False
        excess = np.diag(np.where(has_error, has_failed * np.max(differences**2), FLAT_PRIOR_VARIANCE))
        prior, noise = np.nan_to_num(nz.covariance) + excess, np.nan_to_num(self.covariance)
        gain, measured = np.zeros_like(prior), np.ix_(is_measured, is_measured)
        gain[:, is_measured] = np.linalg.solve((prior + noise)[measured], prior[is_measured]).T
        remainder, mask = np.eye(len(nz)) - gain, np.where(is_measured | has_error, 1, np.nan)
        covariances = {name: remainder @ np.nan_to_num(part) @ remainder.T for name, part in nz.covariances.items()}
        covariances["clustering"] = gain @ noise @ gain.T + remainder @ excess @ remainder.T
        covariances = {name: part * np.outer(mask, mask) for name, part in covariances.items()}
        uses_fit = is_measured & (has_failed | ~has_error)
        shapes = np.where(uses_fit[:, None], self.fitted_density, nz.density)
        density = shift_to_means(nz.grid, shapes, prior_means + gain @ differences)
        total, count = np.asarray(sum(covariances.values())), nz.realizations.shape[1]
        return replace(
            nz,
            density=density,
            realizations=draw_shifted_realizations(nz.grid, density, total, rng, count),
            covariances=covariances,
            problems=[*(() if np.isfinite(mask).all() else nz.problems), *self.problems, self.describe_agreement()],
        )

    def _build_summary_table(self) -> Columns:
        table, nz = {"mean": self.mean, "mean_error": self.mean_error}, self.photometric_nz
        if nz is None:
            return table
        pulls = (self.mean - nz.mean) / np.hypot(self.mean_error, nz.mean_error)
        return table | {"photometric_mean": nz.mean, "photometric_mean_error": nz.mean_error, "pull": pulls}


def _compute_p_value(differences: Array, covariance: Array) -> float:
    """Return the smaller p-value of the χ² and of the most discrepant bin, with Bonferroni's factors."""
    if not (rows := np.isfinite(differences + np.diag(covariance))).any():
        return np.nan
    precision, differences = np.linalg.inv(covariance[np.ix_(rows, rows)]), differences[rows]
    max_square = np.max((precision @ differences) ** 2 / np.diag(precision))
    p_values = chdtrc(rows.sum(), differences @ precision @ differences), rows.sum() * chdtrc(1, max_square)
    return float(min(2 * min(p_values), 1))
