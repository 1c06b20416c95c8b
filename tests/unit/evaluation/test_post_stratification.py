"""Post-stratification of reference galaxies to a survey."""

import numpy as np
import pytest

from rail.afterburner.evaluation import post_stratification
from rail.afterburner.evaluation.post_stratification import (
    draw_pdf_redshifts,
    estimate_outlier_rate_error,
    post_stratify,
)
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.utils.metrics import compute_pit_ks_distance, compute_point_metrics


def make_galaxies(cells, outlier_mask):
    constants = {"zphot": 1.0, "confidence": 0.93, "zsigma": 0.1, "zconf": 0.5, "selected": True, "flags": 0}
    table = {name: np.full(len(cells), value) for name, value in constants.items()}
    return table | {"cell": cells, "redshift": np.where(outlier_mask, 2.0, 1.0)}


def compute_outlier_rate(sample):
    return compute_point_metrics(sample["zphot"], sample["redshift"], sample["sample_weight"])["outliers"]


def test_draw_pdf_redshifts_in_single_row_chunks_has_uniform_pit():
    grid = np.linspace(0, 3, 301)
    pdfs = Pdfs.from_unnormalized(grid, np.exp(-50 * (grid - np.linspace(0.5, 2, 500)[:, None]) ** 2))
    draws = np.concatenate([draw_pdf_redshifts(pdfs[row : row + 1], row) for row in range(500)])
    assert compute_pit_ks_distance(pdfs.cdf(draws)) < 0.01


@pytest.mark.parametrize("max_draws", [10_000, 200])
def test_post_stratify_with_empty_cell_uses_pdf_draws(max_draws, monkeypatch):
    monkeypatch.setattr(post_stratification, "MAX_PDF_DRAWS", max_draws)
    reference = make_galaxies(np.repeat([0, 1], 99), np.arange(198) < 99)
    survey_cells = np.repeat([0, 1, 2], [100, 700, 200])
    reference_weights, sample = post_stratify(reference, make_galaxies(survey_cells, np.arange(1000) >= 950))
    np.testing.assert_allclose(reference_weights, np.repeat([1.0, 7.0], 99))
    assert sample["sample_weight"].sum() == pytest.approx(1000)
    assert sample["sample_weight"][sample["is_extrapolated"]].sum() == pytest.approx(200, abs=1)
    assert compute_outlier_rate(sample) == pytest.approx((99 + 50) / 1000, abs=0.001)
    assert estimate_outlier_rate_error(sample, 1000) > 0.05


def test_estimate_outlier_rate_error_under_covariate_shift_matches_scatter():
    rng, rates, pulls = np.random.default_rng(0), np.array([0.01, 0.05, 0.2]), []
    for _ in range(300):
        reference_cells, survey_cells = rng.choice(3, 2000, p=[0.8, 0.15, 0.05]), rng.choice(3, 500, p=[0.2, 0.3, 0.5])
        reference, survey, draws = (
            make_galaxies(cells, rng.random(len(cells)) < rates[cells])
            for cells in (reference_cells, survey_cells, survey_cells)
        )
        sample = post_stratify(reference, draws)[1]
        difference = compute_outlier_rate(sample) - np.mean(survey["redshift"] > 1)
        pulls.append(difference / estimate_outlier_rate_error(sample, 500))
    assert np.mean(pulls) == pytest.approx(0, abs=0.2)
    assert np.std(pulls) == pytest.approx(1, abs=0.15)


def test_estimate_outlier_rate_error_with_photometric_shift_reaches_near_outlier_rate():
    sample = make_galaxies(np.zeros(10_000, int), np.zeros(10_000, bool)) | {"is_extrapolated": np.zeros(10_000, bool)}
    sample["zphot"][:300] = 1.24  # |e| = 0.12.
    assert estimate_outlier_rate_error(sample, 10_000) < 0.001
    assert 1.645 * estimate_outlier_rate_error(sample, 10_000, 0.0, True) == pytest.approx(0.03, rel=0.01)
