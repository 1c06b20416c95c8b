"""Estimators of n(z) from a survey's sufficient statistics and held-out spectra."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.zero_points import ZeroPoints
from rail.afterburner.nz.correction import DoublyRobustCorrection, compute_mean_and_std
from rail.afterburner.nz.held_out import BinnedHeldOutSample, CalibrationSample, build_galaxy_table
from rail.afterburner.nz.learned_assignment import LearnedAssignment, learn_assignment
from rail.afterburner.nz.options import NzOptions
from rail.afterburner.nz.result import NzEstimate
from rail.afterburner.nz.sufficient_statistics import NzStacker, NzSufficientStatistics
from rail.afterburner.nz.uncertainty import NzErrorModel, estimate_overdensity_variances
from rail.afterburner.pdfs.gridded import compute_cell_edges
from rail.afterburner.photometry.bands import Bands
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.selection.bins import BinAssignmentRule
from rail.afterburner.selection.redshift_edge import RedshiftEdge
from rail.afterburner.utils.arrays import Array, Columns, iterate_slices
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.random_streams import RandomStream

MIN_BIN_COVERED_FRACTION = 0.5
MIN_BIN_EFFECTIVE_SAMPLE_SIZE = 10  # A smaller sample cannot estimate its own variance.
UNREPRESENTED_PRIOR_MEAN_QUANTILE = 0.85  # The prior extends from z = 0 to twice this quantile of the spectra.
MAX_PRIOR_VARIANCE_FRACTION = 0.8  # If that prior gives more of a mean's variance, its error is not a measurement.
LABEL_ERROR_CORRELATION = 0.75  # Between bins. The prior on the labels' bias has about this correlation.
EMPTY_BIN_PROBLEM = "no n(z), because no galaxy has a positive weight. Check the bin edges and the cut"
REALIZATIONS_PER_BATCH = 50  # Their weights take 40 MB for 100,000 calibration rows.


@dataclass(frozen=True)
class BinCalibration:
    """The part of an n(z) estimate that does not need the calibration sample's PDFs, and so is fast to repeat.

    Attributes
    ----------
    samples
        Each bin's calibration sample.
    stacked_masses
        Each bin's stacked PDFs as probability masses that sum to 1, as (bins, points).
    covariances
        As for `NzEstimate`.
    has_nz
        Whether each bin gets an n(z).
    problems
        For each bin, why it has no uncertainty, and possibly no n(z), or None if it has both.
    """

    samples: list[CalibrationSample]
    stacked_masses: Array
    error_model: NzErrorModel
    covariances: dict[str, Array]
    has_nz: Array
    problems: list[str | None]

    @property
    def covariance(self) -> Array:
        """The total covariance of the mean redshifts, as (bins, bins)."""
        return np.asarray(sum(self.covariances.values()))


@dataclass(frozen=True)
class DoublyRobustNzEstimator:
    """A doubly robust n(z) estimator: stacked PDFs, corrected by importance-weighted held-out residuals.

    Attributes
    ----------
    rule
        The rule that assigns galaxies to bins.
    stacker
        Computes the survey's sufficient statistics.
    held_out
        The held-out training galaxies, in the same bins.
    zero_point_covariance
        The covariance of the survey's zero-point offsets, in mag², as (bands, bands).
    same_field
        Whether the survey shares the training field's large-scale structure, so that there is no sample variance.
    insist
        Whether bins that the spectra do not cover still get an n(z), though without an uncertainty.
    failure_reason
        Why no bin has an uncertainty, or None.
    has_second_calibration
        Whether part of the survey has other zero points, with which galaxies at higher redshift can be confused.
    estimator_name
        The estimator of the PDFs, if it is known.
    learned_assignment
        For bins that `rule` cannot repeat, the result of learning them from the survey. Otherwise None.
    """

    rule: BinAssignmentRule
    stacker: NzStacker
    held_out: BinnedHeldOutSample
    zero_point_covariance: Array
    options: NzOptions
    same_field: bool = False
    insist: bool = False
    failure_reason: str | None = None
    has_second_calibration: bool = False
    estimator_name: str | None = None
    learned_assignment: LearnedAssignment | None = None

    def learn_bins(self, sample: Galaxies, table: Columns) -> Self:
        """Return this estimator with its held-out galaxies in bins that are learned from a sample of the survey.

        Parameters
        ----------
        sample
            A random sample of the survey, with uncorrected photometry.
        table
            Its result of `summarize_pdfs`, with `tomo_bin_index`.
        """
        table = build_galaxy_table(self.stacker.zero_points.correct_photometry(sample), table, self.stacker)
        rng = self.options.create_rng(RandomStream.BIN_ASSIGNMENT)
        assignment = learn_assignment(table, table["tomo_bin_index"], len(self.rule), self.held_out.table, rng)
        return replace(self, held_out=self.held_out.assign_bins(assignment.bin_indices), learned_assignment=assignment)

    def estimate_nz(self, statistics: NzSufficientStatistics) -> NzEstimate:
        """Estimate each bin's calibrated n(z) and its uncertainty, and log the means and any problems.

        Parameters
        ----------
        statistics
            The survey's sufficient statistics, from `stacker`.
        """
        grid, calibration = self.stacker.grid, self.calibrate_bins(statistics)
        samples, bandwidth = (
            calibration.samples,
            DoublyRobustCorrection.compute_bandwidth(self.held_out.galaxy_redshifts),
        )
        means = statistics.weighted_redshift_sums / np.where(statistics.weight_sums > 0, statistics.weight_sums, 1)
        corrections = [
            DoublyRobustCorrection(grid, stack, mean, sample, self.held_out.density[sample.row_indices], bandwidth)
            for stack, mean, sample in zip(calibration.stacked_masses, means, samples, strict=True)
        ]
        density = np.vstack(
            [
                correction.compute_densities(np.zeros((1, len(sample.redshift))), np.zeros(1))
                for correction, sample in zip(corrections, samples, strict=True)
            ]
        )
        realizations = self._draw_realizations(corrections, calibration.error_model)
        density[~calibration.has_nz] = realizations[~calibration.has_nz] = np.nan
        bin_statistics = statistics.summarize_counts() | {
            "correction": np.where(calibration.has_nz, [sample.mean_correction for sample in samples], np.nan),
            "effective_spectra": np.array([sample.effective_sample_size for sample in samples]),
            "covered": np.array([sample.covered_fraction for sample in samples]),
            "off_grid": np.array([sample.off_grid_fraction for sample in samples]),
        }
        problems = _format_problems(calibration.problems)
        problems += _format_off_grid_warnings(samples, np.sqrt(np.diag(calibration.covariance)))
        return _log_nz(
            NzEstimate(
                grid,
                density,
                realizations,
                self.rule.edges,
                calibration.covariances,
                bin_statistics,
                problems,
                self.options.number_density,
                self.estimator_name,
            )
        )

    def calibrate_bins(self, statistics: NzSufficientStatistics) -> BinCalibration:
        """Weight each bin's calibration sample to the survey, and compute the covariance of the mean redshifts.

        Parameters
        ----------
        statistics
            The survey's sufficient statistics, from `stacker`.
        """
        grid = self.stacker.grid
        samples = [
            self.held_out.build_calibration_sample(index, cell_weights, grid)
            for index, cell_weights in enumerate(statistics.cell_weights)
        ]
        # An empty bin gets a uniform placeholder stack. Signed weights can make a stack negative in its tails.
        is_empty = ~(statistics.stacked_density > 0).any(axis=1) | (statistics.weight_sums <= 0)
        stacks = statistics.stacked_density.clip(min=0) * np.diff(compute_cell_edges(grid)) + is_empty[:, None]
        stacks /= stacks.sum(axis=1, keepdims=True)
        unrepresented_shifts = np.where(is_empty, 0, self._compute_unrepresented_shifts(statistics))
        error_model = self._build_error_model(statistics, samples, stacks, unrepresented_shifts)
        covariances = error_model.compute_covariances([sample.centred_residuals for sample in samples])
        max_prior_variances = MAX_PRIOR_VARIANCE_FRACTION * sum(map(np.diag, covariances.values()))
        is_contaminated = unrepresented_shifts**2 > max_prior_variances
        is_ambiguous = np.diag(covariances["assignment"]) > max_prior_variances
        problems = [
            EMPTY_BIN_PROBLEM
            if is_empty[index]
            else self._diagnose_bin(statistics, index, sample, is_contaminated[index], is_ambiguous[index])
            for index, sample in enumerate(samples)
        ]
        has_problem = np.array([problem is not None for problem in problems])
        for covariance in covariances.values():
            covariance[has_problem] = covariance[:, has_problem] = np.nan
        has_nz = ~is_empty & [self.insist or _is_covered(sample) for sample in samples]
        return BinCalibration(samples, stacks, error_model, covariances, has_nz, problems)

    def _build_error_model(
        self,
        statistics: NzSufficientStatistics,
        calibration_samples: list[CalibrationSample],
        stacks: Array,
        unrepresented_shifts: Array,
    ) -> NzErrorModel:
        # Outside the spectra's support, the PDFs may share a bias as large as the bin's width.
        uncovered_shifts = (
            1 - np.array([sample.covered_fraction for sample in calibration_samples])
        ) * compute_mean_and_std(stacks, self.stacker.grid)[1]
        eigenvalues, eigenvectors = np.linalg.eigh(self.zero_point_covariance)
        label_scatters, label_errors = np.array(
            [(sample.label_scatter, sample.label_systematic_error) for sample in calibration_samples]
        ).T
        independent_label_errors = np.hypot(label_scatters, np.sqrt(1 - LABEL_ERROR_CORRELATION) * label_errors)
        shift_responses = {
            "spectra": np.column_stack([np.diag(uncovered_shifts), unrepresented_shifts]),
            "zero_points": self.held_out.estimate_zero_point_jacobian(len(stacks))
            @ eigenvectors
            * np.sqrt(eigenvalues.clip(min=0)),
        }
        if independent_label_errors.any():
            common_label_errors = np.sqrt(LABEL_ERROR_CORRELATION) * label_errors
            shift_responses["labels"] = np.column_stack([np.diag(independent_label_errors), common_label_errors])
        if self.learned_assignment is not None and not self.options.bins_from_photometry:
            shift_responses["assignment"] = self.learned_assignment.shift_responses
        redshifts = self.held_out.galaxy_redshifts
        overdensity_variances = estimate_overdensity_variances(redshifts) * (not self.same_field)
        return NzErrorModel.from_calibration_samples(
            calibration_samples,
            statistics.effective_counts,
            overdensity_variances,
            len(redshifts) / max(statistics.row_count, 1),
            shift_responses,
        )

    def _compute_unrepresented_shifts(self, statistics: NzSufficientStatistics) -> Array:
        """Compute the RMS shift of each bin's mean by unrepresented objects, whose redshifts have a uniform prior."""
        weight_sums = np.where(statistics.weight_sums > 0, statistics.weight_sums, 1)
        prior_mean = np.quantile(self.held_out.galaxy_redshifts, UNREPRESENTED_PRIOR_MEAN_QUANTILE)
        means, edge = statistics.weighted_redshift_sums / weight_sums, self._find_redshift_edge(statistics)
        distances = np.hypot(means - prior_mean, prior_mean / np.sqrt(3))
        # Undetected galaxies beyond the edge pass the cut as those near it do. They may be in their bins, or in any.
        near_edge_bins = self.held_out.table["bin"][self.held_out.table["redshift"] >= edge.window_start]
        near_edge_fractions = (near_edge_bins[:, None] == np.arange(len(means))).mean(axis=0)
        bin_fractions = (self.held_out.table["bin"][:, None] == np.arange(len(means))).mean(axis=0).clip(min=1e-6)
        undetected_shifts = edge.undetected_fraction * np.maximum(
            near_edge_fractions / bin_fractions * (edge.mean_redshift_beyond - means),
            near_edge_fractions.sum() / bin_fractions.sum() * distances,
        )
        return np.asarray(np.maximum(statistics.unrepresented_weights / weight_sums * distances, undetected_shifts))

    def _find_redshift_edge(self, statistics: NzSufficientStatistics) -> RedshiftEdge:
        survey_row_count = 0 if self.has_second_calibration else statistics.row_count
        return RedshiftEdge.from_redshifts(self.held_out.galaxy_redshifts, survey_row_count)

    def _draw_realizations(self, corrections: list[DoublyRobustCorrection], error_model: NzErrorModel) -> Array:
        rng = np.random.default_rng(self.options.seed)
        realizations = np.empty((len(corrections), self.options.n_realizations, len(self.stacker.grid)), np.float32)
        for batch in iterate_slices(self.options.n_realizations, REALIZATIONS_PER_BATCH):
            weight_changes, shifts = error_model.draw_perturbations(batch.stop - batch.start, rng)
            for index, correction in enumerate(corrections):
                realizations[index, batch] = correction.compute_densities(weight_changes[index], shifts[index])
        return realizations

    def _diagnose_bin(
        self,
        statistics: NzSufficientStatistics,
        bin_index: int,
        sample: CalibrationSample,
        is_contaminated: bool,
        is_ambiguous: bool,
    ) -> str | None:
        """Return why the bin has no uncertainty, and possibly no n(z), or None if it has both."""
        if not _is_covered(sample):
            return (
                f"{'no uncertainty' if self.insist else 'no n(z)'}, because the spectra are insufficient. They cover "
                f"{sample.covered_fraction:.0%} of the bin (minimum {MIN_BIN_COVERED_FRACTION:.0%}); effective sample "
                f"size {sample.effective_sample_size:.0f} (minimum {MIN_BIN_EFFECTIVE_SAMPLE_SIZE}). "
                "Use wider bins, a brighter cut or more spectra"
            )
        if self.failure_reason or statistics.unadapted_counts[bin_index]:
            return f"no uncertainty, because {self.failure_reason or 'the model is not adapted to this survey'}"
        if is_ambiguous and self.learned_assignment is not None:
            return (
                f"no uncertainty, because the model's bands and features predict the bin of only "
                f"{self.learned_assignment.accuracy:.0%} of the galaxies, so the spectra cannot be selected as they "
                "were. Add the columns that the selection uses to extra_features or, if they carry no further "
                "redshift information, set bins_from_photometry"
            )
        if is_contaminated:
            if (edge := self._find_redshift_edge(statistics)).is_truncated:
                return f"no uncertainty, because {edge.describe_edge()}, and the bin may hold galaxies beyond that"
            return (
                "no uncertainty, because the survey has objects of a kind that the spectra lack, such as stars or "
                "galaxies beyond the spectra's redshift range, and some may be in the bin. Exclude them with "
                "usable_if, or add spectra of them"
            )
        return None


@dataclass(frozen=True)
class NullNzEstimator:
    """A substitute for `DoublyRobustNzEstimator` if there are no held-out galaxies. It gives only the bins' counts.

    Attributes
    ----------
    failure_reason
        The message that says why there is no n(z).
    """

    rule: BinAssignmentRule
    stacker: NzStacker
    options: NzOptions
    failure_reason: str

    @classmethod
    def from_bands(
        cls, rule: BinAssignmentRule, grid: Array, bands: Bands, options: NzOptions, failure_reason: str
    ) -> Self:
        """Build an estimator whose stacker has placeholder photometric cells.

        Parameters
        ----------
        rule
            The rule that assigns galaxies to bins.
        grid
            The redshift grid, as (points,).
        bands
            The model's bands.
        options
            The n(z) options, which give the number of realisations.
        failure_reason
            The message that says why there is no n(z).
        """
        placeholder_galaxies = Galaxies(np.ones((1, len(bands))), np.ones((1, len(bands))))
        stacker = NzStacker.fit(
            len(rule), grid, bands, ZeroPoints.from_uniform_offsets(np.zeros(len(bands))), placeholder_galaxies
        )
        return cls(rule, stacker, options, failure_reason)

    def estimate_nz(self, statistics: NzSufficientStatistics) -> NzEstimate:
        """Return the bins' counts with NaN for every n(z), and log `failure_reason`.

        Parameters
        ----------
        statistics
            The survey's sufficient statistics, from `stacker`.
        """
        grid, realization_count = self.stacker.grid, self.options.n_realizations
        counts = statistics.summarize_counts()
        return _log_nz(NzEstimate.from_counts(grid, self.rule.edges, counts, realization_count, self.failure_reason))


def _log_nz(nz: NzEstimate) -> NzEstimate:
    """Log the mean redshifts and the problems of `nz`, and return it."""
    if np.isfinite(nz.mean).any():
        means = (
            f"{mean:.4f} ± {error:.4f}".removesuffix(" ± nan")
            for mean, error in zip(nz.mean, nz.mean_error, strict=True)
        )
        log.info("Mean redshifts: %s", ", ".join(means))
    for problem in nz.problems:
        log.warning("%s", problem)
    return nz


def _is_covered(sample: CalibrationSample) -> bool:
    return (
        sample.covered_fraction >= MIN_BIN_COVERED_FRACTION
        and sample.effective_sample_size >= MIN_BIN_EFFECTIVE_SAMPLE_SIZE
    )


def _format_problems(problems: list[str | None]) -> list[str]:
    """Format one message for each distinct problem, naming the bins that have it."""
    bins_by_problem = {
        text: [str(index) for index, problem in enumerate(problems) if problem == text] for text in problems if text
    }
    return [
        f"Bin{'s' * (len(bin_indices) > 1)} {', '.join(bin_indices)}: {text}."
        for text, bin_indices in bins_by_problem.items()
    ]


def _format_off_grid_warnings(calibration_samples: list[CalibrationSample], mean_errors: Array) -> list[str]:
    """Return a warning for each bin whose off-grid galaxies would shift its mean by more than its error."""
    return [
        f"Bin {index}: {sample.off_grid_fraction:.1%} of its galaxies lie off the redshift grid, and would shift "
        f"its mean by {sample.off_grid_mean_shift:+.4f}. The n(z) excludes them. Widen the grid with zmin and zmax."
        for index, sample in enumerate(calibration_samples)
        if abs(sample.off_grid_mean_shift) > mean_errors[index]
    ]
