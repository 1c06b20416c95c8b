"""`storage: mixture`, as qp, RAIL's summarizers and our stages read it."""

import numpy as np
import pytest
import qp
from helpers import assert_columns_equal, make_quiet_stage, read_stage_output
from rail.estimation.algos.naive_stack import NaiveStackSummarizer

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.io.ensembles import EnsembleReader


@pytest.fixture(scope="module")
def result(adapted, survey):
    return adapted.predict(survey, storage="mixture", keep_fraction=0.75)


def test_estimator_with_mixture_storage_writes_mixmod_that_qp_reads(adapted, survey, result):
    stage = stages.AfterburnerEstimator.make_stage(model=adapted, storage="mixture", keep_fraction=0.75, chunk_size=77)
    path = stage.estimate(survey).path
    stored, ensemble = read_stage_output(path), qp.read(path)
    assert_columns_equal(stored, result.columns)
    assert sum(values.nbytes for values in stored.values()) <= 160 * len(result)
    assert ensemble.metadata["pdf_name"] == [b"mixmod"]
    assert ensemble.cdf(0.0).max() < 0.0014
    np.testing.assert_allclose(ensemble.cdf(stored["zmedian"][:, None]), 0.5, atol=1e-3)
    # qp 1.2's mean, std and rvs raise an error for every mixmod ensemble.
    np.testing.assert_allclose(ensemble.moment_partial(1, (0, 3), 0.002).ravel(), stored["zmean"], atol=0.005)
    assert np.mean(np.abs(ensemble.mode(np.linspace(0, 3, 1501)).ravel() - stored["zmode"]) < 0.005) > 0.98
    np.testing.assert_allclose(ensemble.ppf(0.5).ravel(), stored["zmedian"], atol=0.01)
    stack = NaiveStackSummarizer.make_stage(nsamples=2, output_mode="return")
    stack.summarize(ensemble)
    assert stack.get_data("single_NZ").mean() == pytest.approx(stored["zmean"].mean(), abs=0.006)


def test_prediction_with_mixture_storage_matches_full_storage(adapted, survey, result):
    full, edges = adapted.predict(survey, keep_fraction=0.75), [0.2, 0.6, 0.9, 1.2, 2.0]
    np.testing.assert_allclose(result["zmean"], full["zmean"], atol=1e-3)
    assert result.evaluate()["cde_loss"] == pytest.approx(full.evaluate()["cde_loss"], rel=0.02)
    first, second = (each.bin(bin_edges=edges).to_pandas() for each in (result, full))
    for name in ("z_best", "z_err68_low", "z_err95_high", "confidence", "bin_probability"):
        assert np.nanmedian(np.abs(first[name] - second[name])) < 0.006, name
    nz, full_nz = (each.bin(bin_edges=edges).nz() for each in (result, full))
    assert (np.abs(nz.mean - full_nz.mean) < full_nz.mean_error).all()


def test_stages_on_mixtures_match_prediction_with_and_without_attributes(adapted, survey, result):
    ensemble = result.to_qp()
    refined = stages.RefinerEstimator.make_stage(model=adapted, storage="mixture")
    refined_path = refined.estimate(survey, adapted.tpz.predict(survey).to_qp()).path
    scores = make_quiet_stage(stages.NNCClassifier, model=adapted).classify(survey, refined_path).data
    np.testing.assert_array_equal(scores["confidence"], result["confidence"])
    ensemble.write_to("rewritten.hdf5")  # qp drops the attribute that holds the grid.
    for source in (ensemble, "rewritten.hdf5"):
        bins = make_quiet_stage(stages.TomographicBinner).classify(source).data
        stage = make_quiet_stage(stages.CalibratedNzSummarizer, model=adapted)
        stage.summarize(survey, source, bins)
        np.testing.assert_allclose(stage.nz.mean, result.nz().mean, atol=1e-3)
        np.testing.assert_allclose(ab.Prediction.from_qp(source)["zmean"], result["zmean"], atol=2e-3)


def test_mixtures_near_zero_redshift_keep_their_grid_and_stay_positive(train, survey):
    low_train = train | {"redshift": train["redshift"] ** 2 / 20}
    model = ab.fit(low_train, method="tpz", n_trees=10, zmax=0.5, nzbins=251)
    full, mixture = (model.predict(survey, storage=storage) for storage in ("full", "mixture"))
    assert np.quantile(full["zmean"], 0.1) < 0.015
    assert mixture.to_qp().cdf(0.0).max() < 0.0014
    np.testing.assert_allclose(mixture["zmean"], full["zmean"], atol=5e-4)
    np.testing.assert_array_equal(EnsembleReader(mixture.to_qp()).grid, full.grid)


def test_sharpener_with_mixture_storage_writes_compact_pdfs(sharpener, survey, pz, train):
    assert "ypacked" in sharpener.predict(survey, pz=pz, spec=train, storage="mixture").columns
