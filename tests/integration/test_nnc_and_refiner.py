"""The NNC and Refiner stages, on PDFs from TPZ and from other estimators, in each qp parameterisation."""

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
    replace_cells,
    to_gridded_pdfs,
)
from sklearn.metrics import roc_auc_score

from rail.afterburner.flags import Flag
from rail.afterburner.io.ensembles import EnsembleReader
from rail.afterburner.utils.metrics import compute_scaled_error
from rail.afterburner_stages import (
    NNCClassifier,
    NNCInformer,
    RefinerEstimator,
    RefinerInformer,
    TPZEstimator,
    TrainingSplitter,
)

GRID = np.linspace(0, 3, 301)


def run_nnc(model, table, pz, **options):
    return make_quiet_stage(NNCClassifier, model=model, **options).classify(table, pz).data


def run_refiner(model, table, pz):
    return make_quiet_stage(RefinerEstimator, model=model).estimate(table, pz).data


def is_inlier(scores, table, boundary=0.1):
    return np.abs(compute_scaled_error(scores["zphot"], table["redshift"])) < boundary


def compute_cde_loss(pz, table):
    reader = EnsembleReader(pz)
    return reader.decode(reader.read(slice(None)), GRID).compute_metrics(table["redshift"])["cde_loss"]


def convert_ensemble(pz, parameterisation):
    pdfs, levels = to_gridded_pdfs(pz), np.linspace(0.01, 0.99, 50)
    if parameterisation == "hist":
        return qp.hist.create_ensemble(GRID[::2], pdfs.compute_bin_probabilities(GRID[::2]))
    if parameterisation == "quant":
        return qp.quant.create_ensemble(levels, pdfs.compute_quantiles(tuple(levels)))
    if parameterisation == "norm":
        return qp.stats.norm.create_ensemble(
            {"loc": pz.ancil["zmedian"][:, None], "scale": pz.ancil["zsigma"][:, None]}
        )
    means = pdfs.compute_quantiles((1 / 6, 0.5, 5 / 6))
    return qp.mixmod.create_ensemble(means, 0.03 * (1 + means), np.full_like(means, 1 / 3))


def test_nnc_confidence_on_survey_is_calibrated_and_ranks_as_well_as_pdf(scores, survey, pz):
    inlier_mask, pdf_probability = (
        is_inlier(scores, survey),
        to_gridded_pdfs(pz).compute_inlier_probability(scores["zphot"], 0.1),
    )
    bin_indices = np.minimum(scores["confidence"] * 5, 4).astype(int)
    assert np.abs(np.bincount(bin_indices, scores["confidence"] - inlier_mask)).sum() / len(bin_indices) < 0.025
    assert roc_auc_score(inlier_mask, scores["confidence"]) > roc_auc_score(inlier_mask, pdf_probability) - 0.01 > 0.85
    np.testing.assert_array_equal(scores["selected"], scores["confidence"] >= 0.9)


@pytest.mark.parametrize("parameterisation", ["hist", "quant", "mixmod", "norm"])
def test_ensemble_reader_with_any_parameterisation_matches_qp(pz, parameterisation):
    ensemble = convert_ensemble(pz, parameterisation)[:100]
    ensemble.write_to("pz.hdf5")
    in_memory, on_disk = (EnsembleReader(source) for source in (ensemble, "pz.hdf5"))
    pdfs = in_memory.decode(in_memory.read(slice(100)), GRID)
    np.testing.assert_allclose(on_disk.decode(on_disk.read(slice(100)), GRID).density, pdfs.density, atol=1e-3)
    has_positive_support = ensemble.ppf(0.001).ravel() > 0
    np.testing.assert_allclose(
        pdfs.compute_quantiles((0.4,))[has_positive_support],
        ensemble.ppf(0.4).reshape(-1, 1)[has_positive_support],
        atol=0.02,
    )


@pytest.mark.parametrize("parameterisation", ["hist", "quant", "mixmod"])
def test_nnc_with_any_parameterisation_ranks_inliers_above_outliers(train, train_pz, survey, pz, parameterisation):
    model = (
        make_quiet_stage(NNCInformer, **SMALL_NNC_OPTIONS)
        .inform(train, convert_ensemble(train_pz, parameterisation))
        .data
    )
    scores = run_nnc(model, survey, convert_ensemble(pz, parameterisation))
    assert roc_auc_score(is_inlier(scores, survey), scores["confidence"]) > 0.85


def test_nnc_and_refiner_with_knn_pdfs_meet_accuracy_limits(train, survey):
    knn = pytest.importorskip("rail.estimation.algos.k_nearneigh")
    splits = make_quiet_stage(TrainingSplitter).split(train)
    estimator_set, afterburner_set = (splits[tag].data["photometry"] for tag in ("estimator_set", "afterburner_set"))
    assert sorted([*estimator_set["id"], *afterburner_set["id"]]) == sorted(train["id"])
    common_options = {"hdf5_groupname": "", "output_mode": "return"}
    knn_model = knn.KNearNeighInformer.make_stage(**common_options, ngrid_sigma=2, nneigh_min=5, nneigh_max=5).inform(
        estimator_set
    )
    held_out_pz, pz = (
        knn.KNearNeighEstimator.make_stage(model=knn_model, **common_options)
        .estimate(copy_rows(table, slice(None)))
        .data
        for table in (afterburner_set, survey)
    )
    scores = run_nnc(
        make_quiet_stage(NNCInformer, **SMALL_NNC_OPTIONS).inform(afterburner_set, held_out_pz).data, survey, pz
    )
    assert roc_auc_score(is_inlier(scores, survey), scores["confidence"]) > 0.8
    refiner = make_quiet_stage(RefinerInformer, **SMALL_REFINER_OPTIONS).inform(afterburner_set, held_out_pz).data
    assert compute_cde_loss(run_refiner(refiner, survey, pz), survey) < 1.05 * compute_cde_loss(pz, survey) < 0


def test_nnc_with_paper_preset_has_published_architecture(train, train_pz, survey, pz):
    model = make_quiet_stage(NNCInformer, preset="paper", epochs=15).inform(train, train_pz).data
    shapes = [kernel.shape for kernel in model.classifier.networks[0].kernels.values()]
    assert shapes == [(1 + 5 + 4 + 3, 100), (100, 200), (200, 100), (100, 50), (50, 1)]
    assert len(model.classifier.networks) == 5
    scores = run_nnc(model, survey, pz)
    np.testing.assert_allclose(scores["zphot"], pz.ancil["zmean"], atol=1e-5)
    assert roc_auc_score(is_inlier(scores, survey), scores["confidence"]) > 0.85


def test_nnc_with_custom_boundary_gives_calibrated_confidence(train, train_pz, survey, pz):
    scores = run_nnc(
        make_quiet_stage(NNCInformer, **SMALL_NNC_OPTIONS, boundary=0.02).inform(train, train_pz).data, survey, pz
    )
    assert scores["confidence"].mean() == pytest.approx(is_inlier(scores, survey, 0.02).mean(), abs=0.04)
    assert scores["confidence"].mean() < 0.7


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_nnc_regressor_with_biased_pdfs_corrects_bias(train, train_pz, survey, pz, preset):
    biased_ensembles = [
        qp.interp.create_ensemble(GRID + 0.25, ensemble.objdata["yvals"]) for ensemble in (train_pz, pz)
    ]
    options = SMALL_NNC_OPTIONS | {"regressor": True, "preset": preset, "epochs": 30, "batch_size": 128}
    model = make_quiet_stage(NNCInformer, **options).inform(train, biased_ensembles[0]).data
    assert model.classifier.networks[0].kernels["output"].shape[1] == 2
    assert is_inlier(run_nnc(model, survey, biased_ensembles[1]), survey).mean() > 0.75
    assert is_inlier({"zphot": pz.ancil["zmean"] + 0.25}, survey).mean() < 0.4


def test_nnc_with_single_class_labels_gives_high_confidence(train, train_pz, survey, pz):
    inliers_only = train | {"redshift": train_pz.ancil["zmean"]}
    model = (
        make_quiet_stage(NNCInformer, **SMALL_NNC_OPTIONS, point_estimate="zmean").inform(inliers_only, train_pz).data
    )
    assert np.median(run_nnc(model, survey, pz)["confidence"]) > 0.99


def test_refiner_on_survey_lowers_cde_loss_and_predicts_training_rows_out_of_fold(refiner, train, train_pz, survey, pz):
    refined, out_of_fold = run_refiner(refiner, survey, pz), run_refiner(refiner, train, train_pz)
    assert set(refined.ancil) == set(pz.ancil)
    assert compute_cde_loss(refined, survey) < compute_cde_loss(pz, survey)
    assert has_flag(out_of_fold.ancil["flags"], Flag.TRAINING_ROW).all()
    assert compute_cde_loss(out_of_fold, train) == pytest.approx(refiner.refined_scores["cde_loss"], rel=0.01)
    assert compute_cde_loss(out_of_fold, train) == pytest.approx(compute_cde_loss(refined, survey), rel=0.12)


def test_refiner_with_300_training_rows_does_not_degrade_cde_loss(train, train_pz, survey, pz):
    model = make_quiet_stage(RefinerInformer, n_networks=3).inform(copy_rows(train, slice(300)), train_pz[:300]).data
    assert compute_cde_loss(run_refiner(model, survey, pz), survey) < 0.99 * compute_cde_loss(pz, survey)


def test_refiner_with_missing_bands_widens_input_pdfs(refiner, survey, pz):
    incomplete_survey = replace_cells(survey, slice(None), mag_r_lsst=-99, mag_i_lsst=-99)
    complete_sigma, incomplete_sigma = (
        run_refiner(refiner, table, pz).ancil["zsigma"] for table in (survey, incomplete_survey)
    )
    assert np.median(incomplete_sigma / complete_sigma) > 1.3


def test_refiner_with_out_of_distribution_colours_gives_wide_pdfs(refiner, tpz, survey, pz):
    shifted_survey = survey | {BAND_COLUMNS[2]: survey[BAND_COLUMNS[2]] - 4}
    for input_pz in (pz, make_quiet_stage(TPZEstimator, model=tpz).estimate(shifted_survey, insist=True).data):
        assert (
            make_quiet_stage(RefinerEstimator, model=refiner, insist=True)
            .estimate(shifted_survey, input_pz)
            .data.ancil["zsigma"]
            .min()
            > 0.3
        )


@pytest.mark.parametrize(
    ("informer", "options"), [(NNCInformer, SMALL_NNC_OPTIONS), (RefinerInformer, SMALL_REFINER_OPTIONS)]
)
def test_inform_with_same_seed_gives_identical_predictions(
    informer, options, nnc, refiner, train, train_pz, survey, pz, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    retrained_model = make_quiet_stage(informer, **options).inform(train, train_pz).data
    apply_model, original_model = (run_nnc, nnc) if informer is NNCInformer else (run_refiner, refiner)
    assert_columns_equal(apply_model(original_model, survey, pz), apply_model(retrained_model, survey, pz))


def test_nnc_with_colour_dependent_outliers_detects_them_through_networks(train, survey):
    """All PDFs have the same shape, but 60% of blue galaxies are outliers. Only the networks use the photometry."""

    def inject_outliers(table, seed):
        rng, colour = np.random.default_rng(seed), table["mag_g_lsst"] - table["mag_r_lsst"]
        zphot = rng.uniform(0.5, 1.5, len(colour))
        is_outlier = rng.random(len(colour)) < np.where(colour < np.median(colour), 0.6, 0.02)
        grid = np.linspace(0, 3, 301)
        pz = qp.interp.create_ensemble(xvals=grid, yvals=np.exp(-0.5 * ((grid - zphot[:, None]) / 0.05) ** 2))
        return table | {"redshift": rng.normal(zphot, 0.05) + is_outlier}, pz, is_outlier

    model = make_quiet_stage(NNCInformer).inform(*inject_outliers(train, 0)[:2]).data
    table, pz, is_outlier = inject_outliers(survey, 1)

    def compute_roc_auc(model):
        return roc_auc_score(
            ~is_outlier, make_quiet_stage(NNCClassifier, model=model).classify(table, pz).data["confidence"]
        )

    assert compute_roc_auc(model) > 0.75
    assert compute_roc_auc(replace(model, calibration_coefficients=model.calibration_coefficients * [1, 1, 0])) < 0.6
