"""Training weights and filters, the matching of training rows, label leakage and degenerate training sets."""

import numpy as np
import pytest
import qp
from helpers import (
    BAND_COLUMNS,
    ERROR_COLUMNS,
    SMALL_NNC_OPTIONS,
    SMALL_REFINER_OPTIONS,
    assert_columns_equal,
    copy_rows,
    drop_columns,
    has_flag,
    make_quiet_stage,
    replace_cells,
    to_column_dict,
    to_flux_table,
    to_gridded_pdfs,
)

from rail import afterburner_stages as stages
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag

REDSHIFT_GRID = np.linspace(0, 3, 301)


def fit_tpz(table, **options):
    return make_quiet_stage(stages.TPZInformer, **{"n_trees": 20} | options).inform(table).data


def round_photometry(table, decimals):
    return table | {name: table[name].astype(float).round(decimals) for name in (*BAND_COLUMNS, *ERROR_COLUMNS)}


def concatenate_tables(*tables):
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def is_training_row(output):
    return has_flag(to_column_dict(output)["flags"], Flag.TRAINING_ROW)


def make_gaussian_ensemble(centres, widths):
    return qp.interp.create_ensemble(
        REDSHIFT_GRID, np.exp(-0.5 * ((REDSHIFT_GRID - centres[:, None]) / widths[:, None]) ** 2) + 1e-12
    )


@pytest.mark.parametrize("weight", [30, 1000, 1e6])
def test_tpz_with_one_extreme_weight_keeps_accuracy(estimate, train, survey, weight):
    table = copy_rows(train, slice(2000)) | {"weight": np.append(weight, np.ones(1999))}
    unweighted, weighted = (
        to_gridded_pdfs(estimate(survey, model=fit_tpz(table, n_trees=40, **options), chunk_size=600)).compute_metrics(
            survey["redshift"]
        )
        for options in ({}, {"weight_col": "weight"})
    )
    assert weighted["cde_loss"] < 0.95 * unweighted["cde_loss"] < 0
    assert weighted["pit_ks"] < unweighted["pit_ks"] + 0.02


@pytest.mark.parametrize("pool_leaves", [False, True])
def test_tpz_with_weights_gives_pdfs_proportional_to_weights(estimate, pool_leaves):
    """With one uninformative band and `min_leaf` above the row count, each PDF is the weighted n(z)."""
    rng = np.random.default_rng(0)
    table = {"a": rng.uniform(20, 24, 2000), "redshift": rng.normal(np.tile([0.5, 1.5], 1000), 0.02)}
    table["weight"] = np.tile([3.0, 1.0], 1000)
    options = {"min_leaf": 5000, "calibrate": False, "smoothing": 0.01, "pool_leaves": pool_leaves, "n_trees": 100}
    model = fit_tpz(table, bands=["a"], err_bands=[], weight_col="weight", same_field=True, **options)
    assert estimate({"a": np.array([22.0, 23.0])}, model=model).cdf(1.0) == pytest.approx(0.75, abs=0.004)


def test_tpz_with_rescaled_weights_gives_identical_pdfs(estimate, train, survey):
    table, weights = copy_rows(train, slice(500)), 2.0 ** np.random.default_rng(0).integers(4, size=500)
    models = (fit_tpz(table | {"weight": weights * scale}, weight_col="weight") for scale in (2**-30, 2**30))
    assert_columns_equal(*(estimate(copy_rows(survey, slice(50)), model=model) for model in models))


def test_informer_with_stars_drops_and_counts_them(estimate, train, survey, capsys):
    table = copy_rows(train, slice(1000))
    table_with_stars = replace_cells(table, slice(500), redshift=np.resize([0, 0.0004, -0.0003], 500))
    model_with_stars, model_without_stars = fit_tpz(table_with_stars), fit_tpz(copy_rows(table, slice(500, None)))
    assert "500 redshifts below min_redshift, 0.002" in capsys.readouterr().err
    assert_columns_equal(estimate(survey, model=model_with_stars), estimate(survey, model=model_without_stars))
    assert "trained on 834 galaxies" in repr(fit_tpz(table_with_stars, min_redshift=0))


def test_evaluator_and_neznet_with_stars_exclude_them(survey, pz, scores, neznet, train):
    def compute_curves(redshift):
        truth = replace_cells(survey, slice(600), redshift=redshift)
        return make_quiet_stage(stages.SelectionEvaluator, n_bootstrap=2).evaluate(truth, pz, scores).data

    assert_columns_equal(compute_curves(0), compute_curves(np.nan))
    spec = replace_cells(train, slice(1500), redshift=0)
    assert make_quiet_stage(stages.NezNetClassifier, model=neznet).classify(survey, spec).data["z_neighbour"].min() > 0


@pytest.mark.parametrize("decimals", [4, 3])
def test_applier_with_rounded_training_rows_without_ids_flags_them(applier, train, decimals):
    assert is_training_row(applier(drop_columns(round_photometry(copy_rows(train, slice(300)), decimals), "id"))).all()


def test_tpz_with_rounded_training_rows_predicts_out_of_bag(estimate, train, train_pz):
    out_of_bag_loss = to_gridded_pdfs(train_pz).compute_metrics(train["redshift"])["cde_loss"]
    fluxes = round_photometry(to_flux_table(train, 23.9), 4)
    for output in (estimate(round_photometry(train, 4), chunk_size=999), estimate(fluxes, unit="uJy", chunk_size=999)):
        assert to_gridded_pdfs(output).compute_metrics(train["redshift"])["cde_loss"] == pytest.approx(
            out_of_bag_loss, rel=0.01
        )


def test_applier_with_offset_training_rows_matches_them_by_id(applier, train):
    table = copy_rows(train, slice(300))
    corrected = table | {
        band: np.where(table[band] < 50, table[band] - 0.04 * band_index, 99)
        for band_index, band in enumerate(BAND_COLUMNS)
    }
    assert is_training_row(applier(corrected)).all()
    assert is_training_row(applier(round_photometry(corrected, 4))).mean() > 0.9
    assert is_training_row(applier(table, band_columns={BAND_COLUMNS[0]: None})).all()


@pytest.mark.parametrize("n_bands", [3, 6])
def test_tpz_with_row_number_ids_in_both_catalogues_has_no_false_matches(estimate, train, survey, n_bands):
    for make_ids in (
        np.arange,
        lambda row_count: np.argsort(np.argsort((train if row_count > 1200 else survey)[BAND_COLUMNS[3]])),
    ):
        model = fit_tpz(round_photometry(train, 3) | {"id": make_ids(3000)}, n_trees=2, bands=BAND_COLUMNS[-n_bands:])
        assert not is_training_row(
            estimate(round_photometry(survey, 3) | {"id": make_ids(1200)}, model=model, chunk_size=600)
        ).any()


def test_tpz_trained_on_augmented_rows_does_not_flag_their_targets(estimate, train, survey):
    augmented = make_quiet_stage(stages.SEDMatchCreator, preset="paper").sample(train, survey).data
    assert is_training_row(estimate(survey, model=fit_tpz(augmented, n_trees=2), chunk_size=600)).mean() < 0.003


def test_bagging_and_splitting_with_rounded_duplicates_keep_them_together(train):
    original = drop_columns(copy_rows(train, slice(1500)), "id")
    duplicated = concatenate_tables(original, round_photometry(original, 4))
    assert fit_tpz(duplicated).oob_errors["nmad"] == pytest.approx(fit_tpz(original).oob_errors["nmad"], rel=0.2)
    for table in (
        duplicated,
        {f"other_{name}" if name in BAND_COLUMNS else name: duplicated[name] for name in duplicated},
    ):
        halves = [
            half.data["photometry"]["redshift"]
            for half in make_quiet_stage(stages.TrainingSplitter).split(table).values()
        ]
        assert len(halves[0]) == len(halves[1]) == 1500
        assert not set(halves[0]) & set(halves[1])


def test_bagging_with_repeated_measurements_keeps_them_together(train):
    original = copy_rows(train, slice(1500))
    remeasured = original | {
        band: original[band] + np.random.default_rng(0).normal(0, 0.01, 1500) for band in BAND_COLUMNS[1:5]
    }
    assert fit_tpz(concatenate_tables(original, remeasured)).oob_errors["nmad"] == pytest.approx(
        fit_tpz(original).oob_errors["nmad"], rel=0.2
    )


def test_secure_if_after_splitting_or_augmentation_is_enforced(train, survey):
    table, secure_options = (
        copy_rows(train, slice(900)) | {"quality": np.arange(900) % 3},
        {"secure_if": {"quality": [1, 2]}},
    )
    halves = [
        half.data["photometry"]
        for half in make_quiet_stage(stages.TrainingSplitter, **secure_options).split(table).values()
    ]
    assert sorted(np.concatenate([half["id"] for half in halves])) == sorted(table["id"][table["quality"] > 0])
    assert "trained on 600 galaxies" in repr(fit_tpz(table | {"augmented": np.zeros(900)}, **secure_options))
    for options in (secure_options, {}):
        augmented = make_quiet_stage(stages.SEDMatchCreator, n_samples=300, **options).sample(table, survey).data
        if options:
            assert "trained on 600 observed galaxies and 300 augmented rows" in repr(
                fit_tpz(augmented, **secure_options)
            )
        else:
            with pytest.raises(InputError, match=r"no column 'quality'.*Check secure_if"):
                fit_tpz(augmented, **secure_options)


@pytest.mark.parametrize("name", ["NNC", "Refiner", "Sharpener"])
def test_informer_with_in_sample_pdfs_raises_input_error(train, name):
    leaked_pz = make_gaussian_ensemble(
        train["redshift"] + np.random.default_rng(0).normal(0, 0.008, 3000), np.full(3000, 0.03)
    )
    with pytest.raises(InputError, match=r"appears to have been trained on these galaxies.*TrainingSplitter"):
        make_quiet_stage(getattr(stages, f"{name}Informer")).inform(train, leaked_pz)


def test_nnc_informer_with_in_sample_knn_pdfs_raises_input_error(train):
    knn, stage_options = (
        pytest.importorskip("rail.estimation.algos.k_nearneigh"),
        {"hdf5_groupname": "", "output_mode": "return"},
    )
    table = copy_rows(train, slice(1000))
    knn_model = knn.KNearNeighInformer.make_stage(**stage_options, ngrid_sigma=2, nneigh_min=5, nneigh_max=5).inform(
        copy_rows(table, slice(None))
    )
    leaked_pz = (
        knn.KNearNeighEstimator.make_stage(model=knn_model, **stage_options)
        .estimate(copy_rows(table, slice(None)))
        .data
    )
    with pytest.raises(InputError, match="appears to have been trained on these galaxies"):
        make_quiet_stage(stages.NNCInformer).inform(table, leaked_pz)


def test_nnc_informer_with_wide_or_accurate_out_of_sample_pdfs_succeeds(train, train_pz):
    accurate_redshifts = train["redshift"] + np.random.default_rng(0).normal(0, 0.015, 3000)
    for pz in (
        make_gaussian_ensemble(train_pz.ancil["zmedian"], np.full(3000, 0.4)),
        make_gaussian_ensemble(accurate_redshifts, np.full(3000, 0.015)),
    ):
        model = make_quiet_stage(stages.NNCInformer, **SMALL_NNC_OPTIONS | {"epochs": 1}).inform(train, pz).data
        assert "trained on 3,000 galaxies" in repr(model)


@pytest.mark.parametrize(
    ("redshift", "message"),
    [
        (np.full(3000, 0.5), "3,000 of the 3,000 training redshifts are 0.5"),
        (np.resize([0.2, 0.4, 0.9], 3000), "only 3 values"),
        (np.linspace(0.301, 0.309, 3000), "The central 90% of the training redshifts lie from 0.3014 to 0.3086"),
    ],
)
def test_informer_with_degenerate_redshifts_raises_input_error(train, redshift, message):
    with pytest.raises(InputError, match=message):
        fit_tpz(train | {"redshift": redshift})


@pytest.mark.parametrize("start", [0, 50, 100])
def test_accuracy_limit_with_fifty_training_rows_raises_input_error(estimate, train, survey, start):
    table = copy_rows(train, slice(start, start + 50))
    tpz_model = fit_tpz(table)
    model = (
        make_quiet_stage(stages.NNCInformer, **SMALL_NNC_OPTIONS).inform(table, estimate(table, model=tpz_model)).data
    )
    with pytest.raises(InputError, match="accuracy limit"):
        make_quiet_stage(stages.NNCClassifier, model=model, max_outlier_rate=0.01).classify(
            survey, estimate(survey, model=tpz_model)
        )


@pytest.mark.parametrize("applier", ["refiner", "nnc", "sharpener"], indirect=True)
def test_applier_with_pdfs_of_other_estimator_raises_input_error(applier, refiner, survey, pz):
    refined_handle = make_quiet_stage(stages.RefinerEstimator, model=refiner, output_mode="default").estimate(
        survey, pz
    )
    for refined in (refined_handle.path, refined_handle.data):
        with pytest.raises(InputError, match="their estimator is Refiner, expected TPZ"):
            applier(survey, refined)
    with pytest.raises(InputError, match=r"from another estimator.*at equal width, they differ"):
        applier(survey, make_gaussian_ensemble(pz.ancil["zmode"], pz.ancil["zsigma"]))


@pytest.mark.parametrize("applier", ["nnc"], indirect=True)
def test_nnc_with_same_estimator_on_fainter_galaxies_accepts_pdfs(applier, survey, pz):
    is_faint = survey[BAND_COLUMNS[3]] > 24
    unlabelled = qp.interp.create_ensemble(REDSHIFT_GRID, pz.objdata["yvals"][is_faint])
    np.testing.assert_allclose(
        applier(copy_rows(survey, is_faint), unlabelled)["zphot"], applier(survey)["zphot"][is_faint], atol=1e-4
    )


@pytest.mark.parametrize("applier", ["tpz", "refiner", "nnc"], indirect=True)
def test_applier_with_shuffled_or_absent_survey_redshifts_gives_same_output(applier, survey, train):
    table = concatenate_tables(survey, copy_rows(train, slice(100)))
    shuffled = table | {"redshift": np.random.default_rng(0).permutation(table["redshift"])}
    options = {} if applier.gives_pdfs else {"max_outlier_rate": 0.02}
    expected, shuffled_output, unlabelled_output = (
        applier(variant, **options) for variant in (table, shuffled, drop_columns(table, "redshift"))
    )
    assert_columns_equal(expected, shuffled_output, ignore=["redshift"])
    assert_columns_equal(expected, unlabelled_output, ignore=["redshift"])
    if not applier.gives_pdfs:
        assert expected.meta == shuffled_output.meta


def test_neznet_with_thousands_of_coincident_spectra_raises_input_error(train, survey, neznet):
    coincident_spectra = replace_cells(train, slice(None), ra=0.0, dec=0.0)
    with pytest.raises(InputError, match="3,000 spectra have the same position"):
        make_quiet_stage(stages.NezNetInformer).inform(coincident_spectra)
    with pytest.raises(InputError, match="3,000 spectra have the same position"):
        make_quiet_stage(stages.NezNetClassifier, model=neznet).classify(survey, coincident_spectra)


def test_refiner_with_one_extreme_weight_keeps_accuracy(train, train_pz, survey, pz, refiner):
    table = train | {"weight": np.append(1000, np.ones(2999))}
    model = (
        make_quiet_stage(stages.RefinerInformer, **SMALL_REFINER_OPTIONS, weight_col="weight")
        .inform(table, train_pz)
        .data
    )
    weighted, unweighted = (
        to_gridded_pdfs(
            make_quiet_stage(stages.RefinerEstimator, model=refiner_model).estimate(survey, pz).data
        ).compute_metrics(survey["redshift"])
        for refiner_model in (model, refiner)
    )
    assert weighted["cde_loss"] < 0.95 * unweighted["cde_loss"] < 0
