"""The error components of n(z), which docs/methods.md derives.

Each component is a set of independent standard normal variates. A variate either perturbs the weights of some held-out
galaxies, and thereby the correction, or shifts whole bins. The covariance and the realisations are both computed from
this representation.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.nz.held_out import CalibrationSample
from rail.afterburner.training.sample_variance import compute_nz_bandwidth, smooth_counts
from rail.afterburner.utils.arrays import Array

NZ_ERROR_COMPONENTS = ("spectra", "fields", "zero_points", "labels", "assignment", "survey")
REDSHIFT_SLICE_WIDTH = 0.01  # In ln(1 + z): 30 Mpc/h or more, so that neighbouring slices are nearly independent.
SLICE_VARIANCE_BANDWIDTH = 0.3  # In ln(1 + z). The slices' variance depends on their volume, so it varies slowly.
# A survey with fewer rows than the training set is assumed to cover a smaller area, by at most this factor.
MAX_FIELD_SIZE_RATIO = 4.0


def compute_slice_indices(redshift: Array) -> Array:
    """Return the index of each redshift's slice, of width `REDSHIFT_SLICE_WIDTH` in ln(1 + z).

    Parameters
    ----------
    redshift
        The redshifts.
    """
    return (np.log1p(redshift) / REDSHIFT_SLICE_WIDTH).astype(int)


def estimate_overdensity_variances(redshift: Array) -> Array:
    """Estimate the variance of the overdensity in each slice of the combined training fields, in excess of shot noise.

    More or wider fields lower the estimate automatically, so no positions are needed. A bin's mean is sensitive to
    structure as wide as its PDFs, so the variance is measured on the largest scales that are separable from the true
    n(z).

    Parameters
    ----------
    redshift
        The true redshift of each distinct training galaxy.
    """
    from scipy.ndimage import gaussian_filter1d

    counts = np.bincount(compute_slice_indices(redshift)).astype(float)
    bandwidth = max(compute_nz_bandwidth(float(np.log1p(redshift).std())) / REDSHIFT_SLICE_WIDTH, 1)
    expected_counts = smooth_counts(counts, bandwidth)
    # The impulse response of subtracting `smooth_counts` and then filtering. Its sum of squares is the fraction of
    # the white-noise variance that remains.
    unit_impulse = np.eye(1, 201, 100)[0]
    impulse_response = gaussian_filter1d(
        unit_impulse
        - 2 * gaussian_filter1d(unit_impulse, bandwidth)
        + gaussian_filter1d(gaussian_filter1d(unit_impulse, bandwidth), bandwidth),
        bandwidth / 2,
    )
    excess_variance = (
        gaussian_filter1d(counts - expected_counts, bandwidth / 2) ** 2 / (impulse_response @ impulse_response)
        - expected_counts
    )
    return np.asarray(
        gaussian_filter1d(excess_variance, SLICE_VARIANCE_BANDWIDTH / REDSHIFT_SLICE_WIDTH).clip(min=0)
        / (gaussian_filter1d(expected_counts**2, SLICE_VARIANCE_BANDWIDTH / REDSHIFT_SLICE_WIDTH) + 1e-12)
    )


@dataclass(frozen=True)
class WeightPerturbation:
    """A set of standard normal variates that perturb the weights of the calibration samples.

    Attributes
    ----------
    error_component
        One of `NZ_ERROR_COMPONENTS`.
    group_indices, amplitudes
        One array per bin, as (calibration rows,). A row's weight changes by its amplitude times its group's variate.
    """

    error_component: str
    group_indices: list[Array]
    amplitudes: list[Array]

    @property
    def variate_count(self) -> int:
        """The number of independent variates."""
        return max(int(groups.max(initial=0)) for groups in self.group_indices) + 1

    def compute_covariance(self, residuals: list[Array]) -> Array:
        """Compute the covariance of the bins' mean redshifts, as (bins, bins).

        Parameters
        ----------
        residuals
            Each bin's `CalibrationSample.centred_residuals`.
        """
        from scipy import sparse

        bin_indices = np.repeat(np.arange(len(residuals)), list(map(len, residuals)))
        mean_changes = np.concatenate(self.amplitudes) * np.concatenate(residuals)
        response = sparse.csr_array(
            (mean_changes, (bin_indices, np.concatenate(self.group_indices))), (len(residuals), self.variate_count)
        )
        return np.asarray((response @ response.T).toarray())


@dataclass(frozen=True)
class NzErrorModel:
    """The variates of all error components.

    Attributes
    ----------
    shift_responses
        For some components, the redshift shift of each bin per unit of each variate, as (bins, variates).
    """

    weight_perturbations: list[WeightPerturbation]
    shift_responses: dict[str, Array]

    @classmethod
    def from_calibration_samples(
        cls,
        calibration_samples: list[CalibrationSample],
        effective_survey_counts: Array,
        overdensity_variances: Array,
        field_size_ratio: float,
        shift_responses: dict[str, Array],
    ) -> Self:
        """Build the error model of all bins.

        Parameters
        ----------
        calibration_samples
            The calibration sample of each bin.
        effective_survey_counts
            The survey's effective sample size in each bin, as (bins,).
        overdensity_variances
            The overdensity variance of the training fields in each redshift slice, as (slices,).
        field_size_ratio
            The size of the training fields divided by the survey's. It is capped at `MAX_FIELD_SIZE_RATIO`.
        shift_responses
            For some components, the redshift shift of each bin per unit of each variate, as (bins, variates).
        """
        weights, slices = (
            [sample.untruncated_weights for sample in calibration_samples],
            [compute_slice_indices(sample.redshift) for sample in calibration_samples],
        )
        field_amplitudes = [
            values * np.sqrt(overdensity_variances[slice_indices])
            for values, slice_indices in zip(weights, slices, strict=True)
        ]
        row_offsets = np.cumsum([0, *map(len, weights)])
        rows = [np.arange(start, start + len(values)) for start, values in zip(row_offsets, weights, strict=False)]
        shot_noise_amplitudes = [
            np.sqrt(values / max(count, 1)) for values, count in zip(weights, effective_survey_counts, strict=True)
        ]
        weight_perturbations = [
            WeightPerturbation("spectra", [sample.galaxy_indices for sample in calibration_samples], weights),
            WeightPerturbation("fields", slices, field_amplitudes),
            WeightPerturbation("survey", rows, shot_noise_amplitudes),
            WeightPerturbation(
                "survey",
                slices,
                [values * np.sqrt(min(field_size_ratio, MAX_FIELD_SIZE_RATIO)) for values in field_amplitudes],
            ),
        ]
        return cls(weight_perturbations, shift_responses)

    def compute_covariances(self, residuals: list[Array]) -> dict[str, Array]:
        """Compute the covariance of the bins' mean redshifts for each of the `NZ_ERROR_COMPONENTS`, as (bins, bins).

        Parameters
        ----------
        residuals
            Each bin's `CalibrationSample.centred_residuals`.
        """
        covariances = {component: np.zeros((len(residuals), len(residuals))) for component in NZ_ERROR_COMPONENTS}
        for perturbation in self.weight_perturbations:
            covariances[perturbation.error_component] += perturbation.compute_covariance(residuals)
        for component, response in self.shift_responses.items():
            covariances[component] += response @ response.T
        return covariances

    def draw_perturbations(self, draw_count: int, rng: np.random.Generator) -> tuple[list[Array], Array]:
        """Draw random perturbations of the weights and of the bins' redshifts.

        Parameters
        ----------
        draw_count
            The number of draws.
        rng
            The random generator.

        Returns
        -------
        tuple
            Each bin's weight changes, as (draws, calibration rows), and the redshift shifts, as (bins, draws).
        """
        weight_changes = [np.zeros((draw_count, len(groups))) for groups in self.weight_perturbations[0].group_indices]
        for perturbation in self.weight_perturbations:
            variates = rng.standard_normal((draw_count, perturbation.variate_count), np.float32)
            for bin_changes, groups, amplitudes in zip(
                weight_changes, perturbation.group_indices, perturbation.amplitudes, strict=True
            ):
                bin_changes += variates[:, groups] * amplitudes
        response = np.hstack(list(self.shift_responses.values()))
        return weight_changes, response @ rng.standard_normal((response.shape[1], draw_count))
