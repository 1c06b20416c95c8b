"""Fitting the global zero-point offsets of one catalogue against mixture models of another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.adaptation.colour_mixture import ColourMixture, to_magnitude_colour_points
from rail.afterburner.adaptation.efficient_scores import ColourShift
from rail.afterburner.adaptation.noise_model import has_valid_error
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.threads import map_in_threads

MIN_OFFSET_FIT_ROWS = 20  # With fewer rows, only the prior constrains the offsets.
WELL_CONSTRAINED_ROW_COUNT = 120  # From this size a sample also constrains its own scatter and its coverage.
MAX_OFFSET_FIT_ROWS = 10_000  # With more rows, the systematic error from population differences dominates.
MAX_CURVATURE_ROWS = 3000
MAX_OFFSET_FIT_ELEMENTS = 400_000  # Limit on rows * bands², to which memory and time are proportional.
MIN_OFFSET_FIT_SIGNAL_TO_NOISE = 4.0
SELECTION_EDGE_QUANTILE = 0.005  # The quantile that defines a catalogue's limit in a magnitude or colour.
MIN_WELL_MEASURED_FRACTION = 0.15  # Bands are dropped until this fraction passes the flux limits of all that remain.
# Selection by colour or redshift samples each component non-uniformly, which mimics an offset. The resulting variance
# is this fraction of the per-galaxy variance, times the squared total variation distance between the component weights.
SELECTION_VARIANCE_FRACTION = 0.01
MIN_DISTANCE_REDUCTION = 0.2  # In mean log Mahalanobis distance. `OffsetFit.improves_fit` scales it.
SHIFT_SIGNIFICANCE_LEVEL = 1e-3
# A component is underrepresented in a catalogue if its weight there is below this multiple of its baseline weight.
UNDERREPRESENTED_WEIGHT_RATIO = 0.4


@dataclass(frozen=True)
class CommonSelection:
    """The selection applied to both catalogues: flux limits in each band, and a magnitude range that both cover.

    Attributes
    ----------
    band_indices
        The bands that are compared.
    min_flux
        The flux limit in each of `band_indices`.
    reference_band_index
        The index, within `band_indices`, of the band that measures brightness.
    magnitude_range
        The minimum and maximum magnitude in that band.
    total_band_count
        The number of bands in the catalogues, including those that are not compared.
    """

    band_indices: Array
    min_flux: Array
    reference_band_index: int
    magnitude_range: Array
    total_band_count: int

    @classmethod
    def from_catalogues(cls, training: Galaxies, survey: Galaxies, reference_band_index: int) -> Self | None:
        """Find the common selection of two catalogues.

        Parameters
        ----------
        training, survey
            The catalogues, with the same bands.
        reference_band_index
            The band that measures brightness. If it is dropped, the nearest remaining band replaces it.

        Returns
        -------
        None if fewer than two bands remain, or fewer than `MIN_OFFSET_FIT_ROWS` rows of either catalogue.
        """
        min_flux = MIN_OFFSET_FIT_SIGNAL_TO_NOISE * np.maximum(
            estimate_faint_flux_errors(training), estimate_faint_flux_errors(survey)
        )
        detection_masks = [galaxies.flux > min_flux for galaxies in (training, survey)]
        bands = list(range(len(min_flux)))

        def has_enough_rows(is_detected: Array) -> bool:
            min_rows = max(
                MIN_WELL_MEASURED_FRACTION * len(is_detected),
                min(1.2 * WELL_CONSTRAINED_ROW_COUNT, len(is_detected) / 2),
            )
            return bool(np.count_nonzero(is_detected[:, bands].all(axis=1)) >= min_rows)

        while len(bands) > 1 and not all(map(has_enough_rows, detection_masks)):
            bands.remove(
                min(bands, key=lambda band: min(is_detected[:, band].mean() for is_detected in detection_masks))
            )
        if len(bands) < 2:
            return None
        # Either catalogue may have a magnitude limit in any band, beyond which the other's rows have no counterparts.
        for galaxies, is_detected in zip((training, survey), detection_masks, strict=True):
            row_mask = is_detected[:, bands].all(axis=1)
            min_flux[bands] = np.maximum(
                min_flux[bands], np.quantile(galaxies.flux[row_mask][:, bands], SELECTION_EDGE_QUANTILE, axis=0)
            )
        nearest_index = int(np.abs(np.array(bands) - reference_band_index).argmin())
        magnitude_ranges = np.array(
            [
                np.quantile(
                    galaxies.magnitudes[is_detected[:, bands].all(axis=1), bands[nearest_index]],
                    (SELECTION_EDGE_QUANTILE, 1 - SELECTION_EDGE_QUANTILE),
                )
                for galaxies, is_detected in zip((training, survey), detection_masks, strict=True)
            ]
        )
        selection = cls(
            np.array(bands),
            min_flux[bands],
            nearest_index,
            np.array([magnitude_ranges[:, 0].max(), magnitude_ranges[:, 1].min()]),
            len(min_flux),
        )
        return (
            selection
            if min(len(selection.select_indices(training)), len(selection.select_indices(survey)))
            >= MIN_OFFSET_FIT_ROWS
            else None
        )

    @property
    def max_fit_rows(self) -> int:
        """The maximum number of rows in one fit."""
        return min(
            MAX_OFFSET_FIT_ROWS,
            max(MAX_OFFSET_FIT_ELEMENTS // len(self.band_indices) ** 2, 4 * WELL_CONSTRAINED_ROW_COUNT),
        )

    @property
    def excluded_fraction(self) -> float:
        """The fraction of galaxies that colour cuts exclude, which is 0 for a selection without cuts."""
        return 0.0

    def select_indices(self, galaxies: Galaxies) -> Array:
        """Return the indices of the rows that pass the selection.

        Parameters
        ----------
        galaxies
            A catalogue with `total_band_count` bands.
        """
        magnitudes = galaxies.magnitudes[:, self.band_indices[self.reference_band_index]]
        is_in_range = (magnitudes >= self.magnitude_range[0]) & (magnitudes <= self.magnitude_range[1])
        return np.flatnonzero(is_in_range & (galaxies.flux[:, self.band_indices] > self.min_flux).all(axis=1))

    def compute_points(self, galaxies: Galaxies) -> Array:
        """Compute magnitude-colour points, shape (rows, selected bands), centred on the middle of `magnitude_range`.

        Parameters
        ----------
        galaxies
            Rows that are detected in all of `band_indices`.
        """
        return to_magnitude_colour_points(
            galaxies.magnitudes[:, self.band_indices] - self.magnitude_range.mean(), self.reference_band_index
        )

    def select_fit_sample(self, galaxies: Galaxies) -> Galaxies:
        """Return the first `max_fit_rows` rows that pass the selection.

        Parameters
        ----------
        galaxies
            A catalogue in random row order.
        """
        return galaxies[self.select_indices(galaxies)[: self.max_fit_rows]]

    def to_band_offsets(self, colour_offsets: Array) -> Array:
        """Convert colour offsets to band offsets, shape (`total_band_count`,), with 0 for bands that are not compared.

        Colours do not constrain an offset common to all bands, so the median offset is set to 0.

        Parameters
        ----------
        colour_offsets
            The offsets of the colours of adjacent `band_indices`, in magnitudes.
        """
        offsets, relative_offsets = np.zeros(self.total_band_count), -np.append(0, np.cumsum(colour_offsets))
        offsets[self.band_indices] = relative_offsets - np.median(relative_offsets)
        return offsets

    def to_band_covariance(self, colour_covariance: Array) -> Array:
        """Convert the covariance of colour offsets to the covariance of band offsets about their mean.

        Parameters
        ----------
        colour_covariance
            In mag², shape (colours, colours).

        Returns
        -------
        Shape (`total_band_count`, `total_band_count`), with 0 for bands that are not compared.
        """
        cumulative_sum = np.tril(np.ones((len(self.band_indices), len(colour_covariance))), -1)
        to_bands = np.zeros((self.total_band_count, len(colour_covariance)))
        to_bands[self.band_indices] = cumulative_sum - cumulative_sum.mean(axis=0)
        return np.asarray(to_bands @ colour_covariance @ to_bands.T)


@dataclass(frozen=True)
class OffsetFit:
    """The colour offsets of a survey, fitted against mixture models of a training set.

    Attributes
    ----------
    colour_offsets, covariance
        Survey minus training, in magnitudes, and their covariance. Shapes (colours,) and (colours, colours).
    fisher_information
        The Fisher information of the offsets per galaxy.
    total_variation_distance
        The distance between the two catalogues' component weights, from 0 to 1, inflated if there are colour cuts.
    corrected_survey_points
        The survey's magnitude-colour points with `colour_offsets` subtracted.
    unmatched_training_fraction
        The fraction of the training set in components that are underrepresented in the survey.
    mixtures, held_out_galaxies
        The mixture of each fold, and the training galaxies that were held out of it.
    """

    common_selection: CommonSelection
    colour_offsets: Array
    covariance: Array
    fisher_information: Array
    total_variation_distance: float
    corrected_survey_points: Array
    unmatched_training_fraction: float
    mixtures: tuple[ColourMixture, ...]
    held_out_galaxies: tuple[Galaxies, ...]

    @classmethod
    def fit(
        cls, training: Galaxies, survey: Galaxies, selection: CommonSelection, rngs: Sequence[np.random.Generator]
    ) -> Self:
        """Fit several mixtures to the training set, and take the median of the survey's offsets against them.

        The offsets that the training set itself gets against each mixture are subtracted as a baseline.

        Parameters
        ----------
        training, survey
            The catalogues, in random row order and with matched noise.
        selection
            The selection applied to both.
        rngs
            One generator per mixture.
        """
        training_sample, n_fits = selection.select_fit_sample(training), len(rngs)
        training_points, survey_points = (
            selection.compute_points(training_sample),
            selection.compute_points(selection.select_fit_sample(survey)),
        )
        folds = np.arange(len(training_points)) % max(n_fits, 4)
        # A start at zero fails for offsets of tenths of a magnitude, and one at the difference of the medians fails for
        # different populations, so both are tried.
        initial_offsets = (0.0, (np.median(survey_points, axis=0) - np.median(training_points, axis=0))[1:])

        def fit_fold(task: tuple[int, np.random.Generator]) -> tuple[ColourMixture, ColourShift, ColourShift]:
            mixture = ColourMixture.fit(training_points[folds != task[0]], task[1])
            trials = (
                mixture.fit_shift(survey_points[: 10 * WELL_CONSTRAINED_ROW_COUNT], start) for start in initial_offsets
            )
            best_trial = max(trials, key=lambda trial: trial.mean_log_likelihood)
            return (
                mixture,
                mixture.fit_shift(survey_points, best_trial.colour_offsets),
                mixture.fit_shift(training_points),
            )

        mixtures, shifts, baselines = zip(*map_in_threads(fit_fold, enumerate(rngs)), strict=True)
        pairs = list(zip(shifts, baselines, strict=True))
        fold_offsets = np.array([shift.colour_offsets - baseline.colour_offsets for shift, baseline in pairs])
        total_variation = np.mean(
            [np.abs(shift.component_weights - baseline.component_weights).sum() / 2 for shift, baseline in pairs]
        )
        # Colour cuts conceal part of any selection that is not by colour.
        total_variation = min(total_variation * (1 + selection.excluded_fraction), 1)
        # A small survey cannot measure its own information, which is then taken to be the training set's.
        is_small = len(survey_points) < min(WELL_CONSTRAINED_ROW_COUNT, len(training_points))
        points, sample_shifts = (training_points, baselines) if is_small else (survey_points, shifts)
        information = np.mean([shift.fisher_information for shift in sample_shifts], axis=0)
        per_galaxy_covariance = mixtures[0].compute_sandwich_covariance(points[:MAX_CURVATURE_ROWS], sample_shifts[0])
        # A mixture of few components cannot show that the populations differ, so the distance has a prior.
        squared_distance = total_variation**2 + (2 / len(mixtures[0].weights)) ** 2
        covariance = per_galaxy_covariance * (
            1 / len(training_points) + 1 / len(survey_points) + SELECTION_VARIANCE_FRACTION * squared_distance
        )
        covariance += np.diag(fold_offsets.var(axis=0))
        unmatched_fraction = np.mean(
            [
                baseline.component_weights
                @ (1 - shift.component_weights / baseline.component_weights / UNDERREPRESENTED_WEIGHT_RATIO).clip(min=0)
                for shift, baseline in pairs
            ]
        )
        held_out = tuple(training_sample[folds == fold] for fold in range(n_fits))
        colour_offsets = np.median(fold_offsets, axis=0)
        corrected_points = survey_points - np.append(0, colour_offsets)
        return cls(
            selection,
            colour_offsets,
            covariance,
            information,
            float(total_variation),
            corrected_points,
            float(unmatched_fraction),
            mixtures,
            held_out,
        )

    def improves_fit(self, colour_offsets: Array) -> bool:
        """Test whether subtracting `colour_offsets` sufficiently lowers the survey's mean log Mahalanobis distance.

        A survey that occupies part of the locus can gain likelihood from an offset along it, with almost no reduction
        in distance. The required reduction is therefore `MIN_DISTANCE_REDUCTION` * t² / (1 - t²), where t is
        `total_variation_distance`.

        Parameters
        ----------
        colour_offsets
            Survey minus training, in magnitudes, shape (colours,).
        """
        corrected_points = self.corrected_survey_points[:MAX_CURVATURE_ROWS]
        uncorrected_points = corrected_points + np.append(0, colour_offsets)
        distance_reduction = np.mean(
            [
                mixture.compute_log_mahalanobis_distances(uncorrected_points).mean()
                - mixture.compute_log_mahalanobis_distances(corrected_points).mean()
                for mixture in self.mixtures
            ]
        )
        return bool(
            distance_reduction * (1 - self.total_variation_distance**2)
            > MIN_DISTANCE_REDUCTION * self.total_variation_distance**2
        )


def find_selection_band(galaxies: Galaxies) -> int:
    """Return the index of the band with the sharpest faint limit, which is the best measure of brightness.

    Parameters
    ----------
    galaxies
        A catalogue, of which the first `MAX_OFFSET_FIT_ROWS` rows are used.
    """
    magnitudes = galaxies[:MAX_OFFSET_FIT_ROWS].magnitudes
    quantiles = np.quantile(np.nan_to_num(magnitudes, nan=99.0, posinf=99.0), (0.7, 0.99), axis=0)
    return int(
        np.argmin(
            np.where(quantiles[1] < 99, quantiles[1] - quantiles[0], 99 + np.mean(~np.isfinite(magnitudes), axis=0))
        )
    )


def estimate_faint_flux_errors(galaxies: Galaxies) -> Array:
    """Estimate each band's flux error for faint galaxies, as the 30th percentile of its valid errors.

    Parameters
    ----------
    galaxies
        A catalogue. A band without valid errors gets 0.
    """
    is_valid = has_valid_error(galaxies)
    return np.array(
        [
            np.quantile(errors[row_mask], 0.3) if row_mask.any() else 0
            for errors, row_mask in zip(galaxies.flux_errors.T, is_valid.T, strict=True)
        ]
    )
