"""The Fisher forecast, against pyccl and against its expected scalings."""

import numpy as np
import pytest
from cosmology_helpers import compute_plain_forecast
from scipy.stats import norm

from rail.afterburner.cosmology.forecast import forecast_bins
from rail.afterburner.cosmology.options import ForecastOptions

GRID, FRACTIONS = np.linspace(0, 3, 301), np.array([0.45, 0.35])
COVARIANCE = 0.004**2 * np.array([[1, 0.5], [0.5, 2]])


def make_densities(shift=0.0):
    return norm.pdf(GRID, np.array([[0.5], [1.0]]) + shift, [[0.12], [0.2]])


def run_forecast(covariance=COVARIANCE, true_nz=None, **options):
    return forecast_bins(GRID, make_densities(), FRACTIONS, covariance, ForecastOptions(**options), true_nz)


def test_forecast_bins_matches_plain_forecast_from_angular_cl():
    sigma_s8, figure_of_merit = compute_plain_forecast(GRID, make_densities(), 10 * FRACTIONS, COVARIANCE, 12_300)
    forecast = run_forecast()
    assert forecast.sigma_s8 == pytest.approx(sigma_s8, rel=0.02)
    assert forecast.figure_of_merit == pytest.approx(figure_of_merit, rel=0.02)


def test_forecast_bins_with_exact_nz_equals_statistical_forecast():
    forecast, exact = run_forecast(), run_forecast(np.zeros((2, 2)))
    assert exact.sigma_s8 == pytest.approx(forecast.sigma_s8_statistical)
    assert exact.figure_of_merit == pytest.approx(forecast.figure_of_merit_statistical)
    assert forecast.sigma_s8_statistical < forecast.sigma_s8 < run_forecast(np.full((2, 2), np.nan)).sigma_s8


def test_forecast_bins_with_more_data_is_more_precise():
    both = run_forecast().figure_of_merit
    assert both > max(run_forecast(probes=probes).figure_of_merit for probes in ("lensing", "clustering"))
    assert run_forecast(area=5000).figure_of_merit < both < run_forecast(number_density=27).figure_of_merit


def test_forecast_bins_with_true_galaxies_further_away_overestimates_s8():
    biases = [
        run_forecast(true_nz=(GRID, make_densities(shift)), probes="lensing").s8_bias for shift in (0, 0.01, 0.02)
    ]
    assert biases[0] == 0
    assert 0.002 < biases[1] < 0.015
    assert biases[2] == pytest.approx(2 * biases[1], rel=0.05)
