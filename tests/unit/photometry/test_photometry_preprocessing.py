"""Decoding, cleaning, colour features, locus imputation and hashing of magnitudes."""

import numpy as np
import pytest
from helpers import make_galaxies_from_magnitudes
from scipy import stats

from rail.afterburner.flags import Flag
from rail.afterburner.identity.hashing import hash_rows
from rail.afterburner.photometry.bands import Bands
from rail.afterburner.photometry.features import build_difference_features
from rail.afterburner.photometry.locus import IMPUTATION_DRAW_COUNT, LocusMixture
from rail.afterburner.photometry.measurements import (
    ZERO_POINTS_BY_UNIT,
    BandColumns,
    PhotometryOptions,
    decode_photometry,
)

OPTIONS = PhotometryOptions(bands=("g", "r", "i"), err_bands=("eg", "er", "ei"), mag_limits=dict.fromkeys("gri", 28.0))
COVARIANCE = np.array([[1, 0.9, 0.8], [0.9, 1, 0.95], [0.8, 0.95, 1]])


@pytest.fixture(scope="module")
def galaxies():
    magnitudes = np.random.default_rng(0).multivariate_normal([21, 20, 19], COVARIANCE, 6000)
    return make_galaxies_from_magnitudes(magnitudes, np.full_like(magnitudes, 0.05))


def clean_magnitudes(galaxies, rows):
    rows = np.array(rows, float)
    return Bands.fit(galaxies, OPTIONS).clean_photometry(make_galaxies_from_magnitudes(rows, np.full_like(rows, 0.05)))


def decode_band(values, errors, unit="mag", **options):
    options = PhotometryOptions(bands=("a",), err_bands=("b",), **options)
    band = BandColumns("a", "b", ZERO_POINTS_BY_UNIT.get(unit), is_inverse_variance=options.inverse_variance)
    result = decode_photometry({"a": np.ma.asanyarray(values, float), "b": np.array(errors, float)}, [band], options)
    return result.magnitudes[:, 0], result.errors[:, 0]


def test_decode_photometry_with_sentinel_values_returns_inf_or_nan():
    non_detection_values, unobserved_values = [99, 99.99, np.inf, 50], [-99, -99.9, np.nan, -np.inf, 0, 1e20, 30]
    magnitudes, _ = decode_band(
        [24, *non_detection_values, *unobserved_values], [0.1] * 12, nondetect_val=50, nonobserved_val=30
    )
    np.testing.assert_array_equal(magnitudes, [24] + [np.inf] * 4 + [np.nan] * 7)
    masked = np.ma.array([np.nan, 22, -99], mask=[False, True, False])
    np.testing.assert_array_equal(decode_band(masked, [0.1] * 3, nondetect_val=np.nan)[0], [np.inf, np.nan, np.nan])


@pytest.mark.parametrize(("unit", "flux"), [("nJy", 3630.78), ("uJy", 3.63078), ("nanomaggy", 1), ("cgs", 3.63078e-29)])
def test_decode_photometry_with_flux_unit_returns_ab_magnitudes(unit, flux):
    magnitudes, errors = decode_band([flux, 0, -flux, np.nan], [flux / 10] * 4, unit)
    np.testing.assert_allclose(magnitudes, [22.5, np.inf, np.inf, np.nan], atol=1e-5)
    assert errors[0] == pytest.approx(0.10857, abs=1e-5)


def test_decode_photometry_keeps_flux_of_99_and_treats_zero_inverse_variance_as_unobserved():
    magnitudes, errors = decode_band([99, 0], [4, 0], "nanomaggy", inverse_variance=True)
    np.testing.assert_allclose(magnitudes, [22.5 - 2.5 * np.log10(99), np.nan])
    assert errors[0] == pytest.approx(1.0857 * 0.5 / 99, rel=1e-4)


def test_clean_photometry_with_non_detection_ranks_it_fainter_than_detections(galaxies):
    photometry = clean_magnitudes(galaxies, [[20, 20, 20], [27, 20, 20], [31, 20, 20], [np.inf, 20, 20]])
    assert photometry.magnitudes[0, 0] == pytest.approx(20, abs=1e-5)
    assert (np.diff(photometry.magnitudes[:, 0]) > 0).all()
    assert photometry.magnitudes[3, 0] == 28
    np.testing.assert_array_equal(photometry.flags, [0, 0, 0, Flag.NON_DETECTION])


def test_build_difference_features_of_orders_1_and_2_returns_colours_and_triplets(galaxies):
    bands = Bands.fit(galaxies, OPTIONS)
    features = build_difference_features(bands, 1) + build_difference_features(bands, 2)
    assert features.names == ("g - r", "r - i", "(g - r) - (r - i)")
    np.testing.assert_array_equal(features(np.array([[23.0, 22.0, 21.75]])), [[1, 0.25, 0.75]])


def test_impute_photometry_with_missing_band_draws_from_conditional_distribution(galaxies):
    locus = LocusMixture.fit(galaxies.magnitudes, np.random.default_rng(0))
    imputed = locus.impute_photometry(clean_magnitudes(galaxies, [[21, 20, 19], [22, np.nan, 19.8]]))
    np.testing.assert_array_equal(imputed.draw_offsets, [0, 1, 1 + IMPUTATION_DRAW_COUNT])
    gain = np.linalg.solve(COVARIANCE[::2, ::2], COVARIANCE[1, ::2])
    draws = imputed.magnitudes[1:]
    assert draws[:, 1].mean() == pytest.approx(20 + gain @ [1, 0.8], abs=0.06)
    assert draws[:, 1].std() == pytest.approx(np.sqrt(1 - gain @ COVARIANCE[1, ::2]), rel=0.25)
    np.testing.assert_allclose(draws[:, [0, 2]], [[22, 19.8]] * IMPUTATION_DRAW_COUNT, atol=1e-3)


def test_locus_log_density_matches_scipy(galaxies):
    locus, points = LocusMixture.fit(galaxies.magnitudes, np.random.default_rng(0)), galaxies.magnitudes[:20]
    components = zip(locus.weights, locus.means, locus.covariances, strict=True)
    expected = np.max(
        [
            np.log(weight) + stats.multivariate_normal(mean, covariance).logpdf(points)
            for weight, mean, covariance in components
        ],
        axis=0,
    )
    np.testing.assert_allclose(locus.compute_log_density(points) - 1.5 * np.log(2 * np.pi), expected)


def test_impute_photometry_with_outlying_rows_flags_far_from_training(galaxies):
    locus = LocusMixture.fit(galaxies.magnitudes, np.random.default_rng(0))
    imputed = locus.impute_photometry(clean_magnitudes(galaxies, [[21, 20, 19], [21, 22, 19], [27, 26, 25]]))
    np.testing.assert_array_equal(imputed.flags, [0, Flag.FAR_FROM_TRAINING, Flag.FAR_FROM_TRAINING])
    np.testing.assert_allclose(imputed.in_distribution_weight, [1, 0, 0], atol=0.01)


def test_hash_rows_distinguishes_rows_at_single_precision(galaxies):
    values = galaxies.magnitudes
    assert len(set(hash_rows(values)) | set(hash_rows(values[:, ::-1]))) == 2 * len(values)
    np.testing.assert_array_equal(hash_rows(values), hash_rows(values.astype(np.float32)))
