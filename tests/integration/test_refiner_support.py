"""The Refiner behind another estimator, for galaxies beyond its spectra."""

from dataclasses import replace

import numpy as np
import pytest
import qp
from helpers import (
    BAND_COLUMNS,
    SMALL_NNC_OPTIONS,
    SMALL_REFINER_OPTIONS,
    assert_columns_equal,
    copy_rows,
    has_flag,
    make_quiet_stage,
    to_gridded_pdfs,
)

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.estimators.refiner.support import FULL_SUPPORT_COUNT, SpectroscopicSupport
from rail.afterburner.flags import Flag

I_BAND = BAND_COLUMNS[3]
SPECTRA_LIMIT = 23.0


def make_template_pdfs(table):
    """Return Gaussian PDFs with a scatter of 0.05 (1 + z) at any magnitude, as from a template-fitting code."""
    grid, widths = np.linspace(0, 3, 301), 0.05 * (1 + table["redshift"])
    centres = table["redshift"] + widths * np.random.default_rng(0).normal(size=len(widths))
    return qp.interp.create_ensemble(grid, np.exp(-0.5 * ((grid - centres[:, None]) / widths[:, None]) ** 2) + 1e-12)


def refine_survey(model, survey, **options):
    return model.predict(survey, pz=make_template_pdfs(survey), insist=True, **options)


@pytest.fixture(scope="module")
def spectra(train):
    return copy_rows(train, train[I_BAND] < SPECTRA_LIMIT)


@pytest.fixture(scope="module")
def bright_refiner(spectra):
    return ab.fit(spectra, method="refiner", pz=make_template_pdfs(spectra), **SMALL_REFINER_OPTIONS)


@pytest.mark.parametrize("grid_options", [{}, {"zmax": 4.0, "nzbins": 601}])
def test_refiner_beyond_its_spectra_returns_flagged_incoming_pdfs(bright_refiner, spectra, survey, grid_options):
    prediction, is_faint = refine_survey(bright_refiner, survey, **grid_options), survey[I_BAND] > SPECTRA_LIMIT + 1
    assert (survey["redshift"][is_faint] > spectra["redshift"].max() + 0.2).any()
    refined, incoming = (to_gridded_pdfs(pz)[is_faint] for pz in (prediction.to_qp(), make_template_pdfs(survey)))
    levels = (0.16, 0.5, 0.84)
    np.testing.assert_allclose(refined.compute_quantiles(levels), incoming.compute_quantiles(levels), atol=0.005)
    assert has_flag(prediction["flags"][is_faint], Flag.FAR_FROM_TRAINING).all()


def test_refiner_within_its_spectra_improves_incoming_pdfs(bright_refiner, survey):
    refined_loss, incoming_loss = (
        to_gridded_pdfs(pz).compute_cde_losses(survey["redshift"])[survey[I_BAND] < SPECTRA_LIMIT].mean()
        for pz in (refine_survey(bright_refiner, survey).to_qp(), make_template_pdfs(survey))
    )
    assert refined_loss < 1.3 * incoming_loss < 0


def test_refiner_with_augmented_rows_does_not_count_them_as_support(spectra, survey):
    augmented = make_quiet_stage(stages.SEDMatchCreator, n_samples=1000).sample(spectra, survey).data["photometry"]
    model = ab.fit(augmented, method="refiner", pz=make_template_pdfs(augmented), **SMALL_REFINER_OPTIONS)
    assert model.provenance.augmented_row_count > 500
    is_faint = survey[I_BAND] > SPECTRA_LIMIT + 1
    refined, incoming = (
        to_gridded_pdfs(pz)[is_faint] for pz in (refine_survey(model, survey).to_qp(), make_template_pdfs(survey))
    )
    np.testing.assert_allclose(refined.compute_quantiles((0.5,)), incoming.compute_quantiles((0.5,)), atol=0.005)


def test_nnc_beyond_refiner_spectra_gives_confidence_of_at_most_half(bright_refiner, spectra, survey):
    nnc = ab.fit(spectra, method="nnc", pz=refine_survey(bright_refiner, spectra), **SMALL_NNC_OPTIONS)
    scores = nnc.predict(survey, pz=refine_survey(bright_refiner, survey), insist=True)
    assert scores["confidence"][survey[I_BAND] > SPECTRA_LIMIT + 1].max() <= 0.5


def test_refiner_after_saving_and_with_other_chunks_gives_identical_pdfs(bright_refiner, survey):
    bright_refiner.save("model.npz")
    reloaded = refine_survey(ab.load("model.npz"), survey, chunk_size=77)
    assert_columns_equal(reloaded.columns, refine_survey(bright_refiner, survey).columns)


def test_compute_weights_with_any_photometry_equals_direct_kernel_sum(bright_refiner):
    support, stored = bright_refiner.support, bright_refiner.preprocessor.stored_sample.galaxies
    dimmed = replace(stored, flux=stored.flux * np.linspace(0.2, 0.9, len(stored))[:, None])
    preprocessed = bright_refiner.preprocessor.transform(dimmed)
    points = preprocessed.denoised.average_draws(preprocessed.denoised.magnitudes) @ support.projection
    counts = ((1 - np.square(points[:, None] - support.points).sum(axis=2)).clip(min=0) ** 2).sum(axis=1)
    fractions = (counts / FULL_SUPPORT_COUNT).clip(max=1)
    assert ((fractions > 0.1) & (fractions < 0.9)).sum() > 20
    np.testing.assert_allclose(support.compute_weights(preprocessed), fractions**2 * (3 - 2 * fractions), atol=1e-4)
    assert not SpectroscopicSupport.fit(np.empty((0, 6)), 3).compute_weights(preprocessed).any()
