"""Models of a catalogue's flux errors, and the degradation of one catalogue to the depth of another."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.photometry.galaxies import NANOJANSKY_ZERO_POINT, POGSON_FACTOR, Galaxies
from rail.afterburner.utils.arrays import Array, check_model_consistency

ERROR_MODEL_FLUX_BIN_COUNT = 12
MIN_ERROR_MODEL_ROWS = 30  # A band with fewer detections has no error model.
ERROR_RATIO_RANGE_QUANTILES = (0.01, 0.99)
MIN_SIGNIFICANT_ERROR_RATIO = 1.15  # Below this ratio, adding noise loses more accuracy than the mismatch does.
MAX_RELATIVE_ERROR_ROWS = 2000
FLUX_RANK_WINDOW_FRACTION = 0.05  # The half-width of the flux-matching window, as a fraction of the rows.
MAX_DETECTION_THRESHOLD = 5.0  # In σ. No catalogue uses a higher detection threshold.

RANDOM_DEPTH_LOSS_RANGE = (0.0, 2.0)  # Magnitudes by which an unknown survey may be shallower.
RANDOM_DEPTH_BAND_SCATTER = 0.3  # The standard deviation of that loss between bands, in magnitudes.


def has_valid_error(galaxies: Galaxies) -> Array:
    """Return whether each flux is finite and has a positive, finite error, as (rows, bands).

    Parameters
    ----------
    galaxies
        The galaxies to test.
    """
    return np.isfinite(galaxies.flux) & (galaxies.flux_errors > 0) & (galaxies.flux_errors < np.inf)


@dataclass(frozen=True)
class FluxErrorModel:
    """The median flux error in each band: σ² = sky + shot × flux + floor × flux², in nJy.

    Attributes
    ----------
    variance_coefficients
        The coefficients sky, shot and floor, as (3, bands). They are NaN for a band without errors.
    error_ratio_range
        The `ERROR_RATIO_RANGE_QUANTILES` of the ratio of a galaxy's error to the median error, as (2, bands).
    """

    variance_coefficients: Array
    error_ratio_range: Array

    def __post_init__(self) -> None:
        check_model_consistency(
            len(self.variance_coefficients) == 3
            and self.error_ratio_range.shape == (2, self.variance_coefficients.shape[1]),
            "depths",
        )

    @classmethod
    def fit(cls, galaxies: Galaxies) -> Self:
        """Fit the error model to a catalogue's detections.

        Parameters
        ----------
        galaxies
            The catalogue. A band needs `MIN_ERROR_MODEL_ROWS` positive fluxes with valid errors.
        """
        band_count = galaxies.flux.shape[1]
        coefficients, error_ratio_range = np.full((3, band_count), np.nan), np.ones((2, band_count))
        for band, is_detected in enumerate((has_valid_error(galaxies) & (galaxies.flux > 0)).T):
            if np.count_nonzero(is_detected) >= MIN_ERROR_MODEL_ROWS:
                flux, errors = galaxies.flux[is_detected, band], galaxies.flux_errors[is_detected, band]
                coefficients[:, band] = _fit_variance_coefficients(flux, errors)
                error_ratio_range[:, band] = np.quantile(
                    errors / _evaluate_error_model(coefficients[:, band], flux), ERROR_RATIO_RANGE_QUANTILES
                )
        return cls(coefficients, error_ratio_range)

    def predict_median_errors(self, flux: Array) -> Array:
        """Predict the median flux errors in nJy, as (rows, bands).

        Parameters
        ----------
        flux
            Fluxes in nJy, as (rows, bands). Negative values are treated as 0.
        """
        return _evaluate_error_model(self.variance_coefficients, np.maximum(flux, 0))

    def compute_relative_errors(self, galaxies: Galaxies) -> Array:
        """Compute the ratio of each flux error to the median error at that flux, as (rows, bands).

        Parameters
        ----------
        galaxies
            The galaxies. A non-detection or an invalid error gives NaN.
        """
        return np.where(
            has_valid_error(galaxies) & (galaxies.flux > 0),
            galaxies.flux_errors / self.predict_median_errors(galaxies.flux),
            np.nan,
        )

    @property
    def limiting_magnitudes(self) -> Array:
        """The magnitude of a 5σ detection in each band."""
        sky, shot, floor = self.variance_coefficients
        quadratic_coefficient = np.maximum(1 / 25 - floor, 1e-3)
        with np.errstate(divide="ignore"):
            return NANOJANSKY_ZERO_POINT - POGSON_FACTOR * np.log(
                (shot + np.sqrt(shot**2 + 4 * quadratic_coefficient * sky)) / (2 * quadratic_coefficient)
            )

    def degrade_to_random_depths(self, galaxies: Galaxies, rng: np.random.Generator) -> Galaxies:
        """Return `galaxies` with the noise of a shallower survey, whose depth is drawn independently for each galaxy.

        Parameters
        ----------
        galaxies
            Galaxies at the depth that this model describes.
        rng
            The random generator for the depths, the detection thresholds and the noise.
        """
        shape = galaxies.flux.shape
        depth_loss = rng.uniform(*RANDOM_DEPTH_LOSS_RANGE, (len(galaxies), 1)) + rng.normal(
            0, RANDOM_DEPTH_BAND_SCATTER, shape
        )
        # A shorter exposure increases the sky and shot noise, but not the error floor.
        photon_variance = self.variance_coefficients[0] + self.variance_coefficients[1] * np.maximum(galaxies.flux, 0)
        errors = np.sqrt(
            galaxies.flux_errors**2 + photon_variance * np.expm1(2 * depth_loss.clip(min=0) / POGSON_FACTOR)
        )
        # Catalogues use a detection threshold of either 0 or 1σ.
        return _add_noise_to_match_errors(galaxies, errors, rng.integers(2, size=(len(galaxies), 1)), rng)


@dataclass(frozen=True)
class SurveyNoiseModel:
    """A survey's flux errors, and how they differ from a training set's.

    Attributes
    ----------
    error_model
        The survey's median errors.
    depth_change_signs
        For each band: 1 if the survey is shallower, −1 if it is deeper, and 0 if there is no significant difference.
    reference_fluxes, relative_errors
        For a subsample of the survey in ascending order of flux: the fluxes in the band `reference_band_index`, as
        (rows,), and the ratios of the errors to the median errors, as (rows, bands). These sample the joint variation
        of the depth in all bands.
    detection_thresholds
        For each band, the signal-to-noise ratio below which the survey reports a non-detection.
    """

    error_model: FluxErrorModel
    depth_change_signs: Array
    reference_band_index: int
    reference_fluxes: Array
    relative_errors: Array
    detection_thresholds: Array

    def __post_init__(self) -> None:
        check_model_consistency(
            self.relative_errors.shape == (len(self.reference_fluxes), len(self.depth_change_signs))
            and len(self.reference_fluxes),
            "depths",
        )

    @classmethod
    def fit(cls, survey: Galaxies, training: Galaxies, reference_band_index: int) -> Self:
        """Fit a survey's errors, and compare them with a training set's.

        Parameters
        ----------
        survey
            The survey, with rows in random order.
        training
            The training set.
        reference_band_index
            The band in which galaxies are matched by flux.
        """
        survey_model, training_model = FluxErrorModel.fit(survey), FluxErrorModel.fit(training)
        flux, has_error = np.nan_to_num(survey.flux), has_valid_error(survey)
        depth_change_signs, thresholds = np.zeros(flux.shape[1], np.int8), np.zeros(flux.shape[1])
        survey_ratios, training_ratios = (
            training_model.compute_relative_errors(survey),
            training_model.compute_relative_errors(_match_by_flux(training, survey, reference_band_index)),
        )
        for band in np.flatnonzero(
            np.isfinite(survey_model.variance_coefficients + training_model.variance_coefficients).all(axis=0)
        ):
            depth_change_signs[band] = _classify_depth_change(
                *(np.log(ratios[np.isfinite(ratios[:, band]), band]) for ratios in (survey_ratios, training_ratios))
            )
            is_detected = has_error[:, band] & (flux[:, band] > 0)
            if (survey.flux[:, band] == 0).any() and is_detected.any():
                thresholds[band] = np.quantile(flux[is_detected, band] / survey.flux_errors[is_detected, band], 0.002)

        sample_rows = np.argsort(flux[:MAX_RELATIVE_ERROR_ROWS, reference_band_index], kind="stable")
        relative_errors = np.nan_to_num(survey_model.compute_relative_errors(survey[sample_rows]), nan=1.0).astype(
            np.float32
        )
        return cls(
            survey_model,
            depth_change_signs,
            reference_band_index,
            flux[sample_rows, reference_band_index],
            relative_errors,
            thresholds.clip(max=MAX_DETECTION_THRESHOLD),
        )

    def select_bands(self, band_indices: Array) -> Self:
        """Return this noise model for a subset of the bands.

        Parameters
        ----------
        band_indices
            The bands to keep, in their new order.
        """
        return replace(
            self,
            error_model=FluxErrorModel(
                self.error_model.variance_coefficients[:, band_indices],
                self.error_model.error_ratio_range[:, band_indices],
            ),
            depth_change_signs=self.depth_change_signs[band_indices],
            reference_band_index=int(np.abs(band_indices - self.reference_band_index).argmin()),
            relative_errors=self.relative_errors[:, band_indices],
            detection_thresholds=self.detection_thresholds[band_indices],
        )

    @staticmethod
    def have_equal_depth(first: "SurveyNoiseModel | None", second: "SurveyNoiseModel | None") -> bool:
        """Test whether two surveys have the same depth, within `MIN_SIGNIFICANT_ERROR_RATIO` in the shallower bands.

        Parameters
        ----------
        first, second
            The surveys' noise models. None denotes a survey with the training set's depth.
        """
        if first is None or second is None:
            return not any(noise.depth_change_signs.any() for noise in (first, second) if noise)
        depth_differs = np.abs(
            first.error_model.limiting_magnitudes - second.error_model.limiting_magnitudes
        ) > POGSON_FACTOR * np.log(MIN_SIGNIFICANT_ERROR_RATIO)
        return bool(
            (first.depth_change_signs == second.depth_change_signs).all()
            and not (depth_differs & (first.depth_change_signs > 0)).any()
        )

    def degrade_photometry(self, galaxies: Galaxies, rng: np.random.Generator) -> Galaxies:
        """Return `galaxies` with the errors of survey galaxies of similar flux, and with the corresponding noise added.

        Parameters
        ----------
        galaxies
            Training galaxies. Only the bands in which the survey is shallower change.
        rng
            The random generator for the matching and the noise.
        """
        if not (self.depth_change_signs > 0).any():
            return galaxies
        flux_ranks = np.searchsorted(self.reference_fluxes, np.nan_to_num(galaxies.flux[:, self.reference_band_index]))
        half_window = max(round(FLUX_RANK_WINDOW_FRACTION * len(self.reference_fluxes)), 1)
        matched_rows = rng.integers(
            (flux_ranks - half_window).clip(min=0), (flux_ranks + half_window).clip(max=len(self.reference_fluxes))
        )
        errors = np.where(
            self.depth_change_signs > 0,
            self.error_model.predict_median_errors(galaxies.flux) * self.relative_errors[matched_rows],
            np.nan,
        )
        return _add_noise_to_match_errors(galaxies, errors, self.detection_thresholds, rng)


def _classify_depth_change(survey_log_ratios: Array, training_log_ratios: Array) -> int:
    """Return 1 if the survey's log error ratios significantly exceed the training set's, −1 if the reverse, else 0."""
    if min(len(survey_log_ratios), len(training_log_ratios)) < MIN_ERROR_MODEL_ROWS:
        return 0
    median_difference, upper_decile_difference = np.quantile(survey_log_ratios, (0.5, 0.9)) - np.quantile(
        training_log_ratios, (0.5, 0.9)
    )
    threshold = np.log(MIN_SIGNIFICANT_ERROR_RATIO) + 3 * training_log_ratios.std() / np.sqrt(
        min(len(survey_log_ratios), len(training_log_ratios))
    )
    # The upper decile detects a shallow region in a survey of non-uniform depth whose median is unchanged.
    return (
        1
        if median_difference > threshold or upper_decile_difference > 2 * threshold
        else -int(median_difference < -threshold)
    )


def _add_noise_to_match_errors(
    galaxies: Galaxies, target_errors: Array, thresholds: Array, rng: np.random.Generator
) -> Galaxies:
    """Add noise wherever `target_errors` exceed the current errors, and zero those fluxes below `thresholds` σ."""
    current_errors = np.where(has_valid_error(galaxies), galaxies.flux_errors, 0)
    needs_noise = target_errors > current_errors
    noise_std = np.sqrt(np.where(needs_noise, target_errors**2 - current_errors**2, 0))
    flux = galaxies.flux + noise_std * rng.standard_normal(noise_std.shape)
    flux[needs_noise & (flux < thresholds * target_errors)] = 0
    return replace(galaxies, flux=flux, flux_errors=np.where(needs_noise, target_errors, galaxies.flux_errors))


def _match_by_flux(training: Galaxies, survey: Galaxies, reference_band_index: int) -> Galaxies:
    """Return the training galaxy that is next in flux to each survey galaxy within the training set's flux range.

    If there are fewer than `MIN_ERROR_MODEL_ROWS` matches, return the whole training set.
    """
    order = np.argsort(np.nan_to_num(training.flux[:, reference_band_index]), kind="stable")
    flux_ranks = np.searchsorted(
        np.nan_to_num(training.flux[order, reference_band_index]), np.nan_to_num(survey.flux[:, reference_band_index])
    )
    is_in_range = (flux_ranks > 0) & (flux_ranks < len(order))
    return (
        training[order[flux_ranks[is_in_range]]] if np.count_nonzero(is_in_range) >= MIN_ERROR_MODEL_ROWS else training
    )


def _evaluate_error_model(coefficients: Array, flux: Array) -> Array:
    return np.sqrt(coefficients[0] + flux * (coefficients[1] + flux * coefficients[2]))


def _fit_variance_coefficients(flux: Array, errors: Array) -> Array:
    """Fit the variance coefficients to the median errors in flux bins, minimising the relative residuals."""
    from scipy.optimize import nnls

    bins = np.array_split(np.argsort(flux, kind="stable"), ERROR_MODEL_FLUX_BIN_COUNT)
    median_fluxes, variances = np.array([(np.median(flux[rows]), np.median(errors[rows]) ** 2) for rows in bins]).T
    design_matrix = median_fluxes[:, None] ** np.arange(3) / variances[:, None]
    column_norms = np.linalg.norm(design_matrix, axis=0) + 1e-300
    coefficients = nnls(design_matrix / column_norms, np.ones(ERROR_MODEL_FLUX_BIN_COUNT))[0] / column_norms
    coefficients[0] = max(coefficients[0], variances.min() / 100)  # The error at zero flux must be positive.
    return coefficients
