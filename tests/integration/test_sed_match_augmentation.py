"""`SEDMatchCreator`, and training on its output."""

import numpy as np
import pytest
from helpers import (
    BAND_COLUMNS,
    ERROR_COLUMNS,
    SMALL_NNC_OPTIONS,
    SMALL_REFINER_OPTIONS,
    assert_columns_equal,
    copy_rows,
    has_flag,
    make_galaxies_from_magnitudes,
    make_quiet_stage,
    replace_cells,
    to_gridded_pdfs,
)
from rail.estimation.algos.train_z import TrainZInformer

from rail import afterburner_stages as stages
from rail.afterburner.flags import Flag


def augment_training_set(spectra, targets, **options):
    return make_quiet_stage(stages.SEDMatchCreator, **options).sample(spectra, targets).data["photometry"]


def compute_fluxes_and_errors(table):
    flux = 10 ** (-0.4 * (np.column_stack([table[band] for band in BAND_COLUMNS]).astype(float) - 25))
    return flux, flux * np.column_stack([table[name] for name in ERROR_COLUMNS]) * np.log(10) / 2.5


def select_detected_rows(table):
    return copy_rows(table, np.all([table[band] < 50 for band in BAND_COLUMNS], axis=0))


@pytest.fixture(scope="module")
def bright_spectra(train):
    selection_probability = 0.05 + 0.95 / (1 + np.exp((train["mag_i_lsst"] - 23.8) / 0.2))
    return copy_rows(train, np.random.default_rng(0).random(3000) < selection_probability)


def test_sed_match_with_paper_preset_matches_brute_force(bright_spectra, survey):
    spectra, targets = select_detected_rows(bright_spectra), select_detected_rows(survey)
    augmented = augment_training_set(spectra, targets, preset="paper")
    (donor, donor_error), (target, target_error) = (
        compute_fluxes_and_errors(spectra),
        compute_fluxes_and_errors(targets),
    )
    donor_norm, target_norm = np.linalg.norm(donor, axis=1), np.linalg.norm(target, axis=1)
    donor_indices = (target @ (donor / donor_norm[:, None]).T).argmax(axis=1)
    np.testing.assert_array_equal(augmented["source_id"], spectra["id"][donor_indices])
    np.testing.assert_array_equal(augmented["redshift"], spectra["redshift"][donor_indices])
    np.testing.assert_array_equal(augmented["object_id"], targets["id"])
    assert augmented["augmented"].all()

    scale = (target_norm / donor_norm[donor_indices])[:, None]
    added_sigma = np.sqrt((target_error**2 - (scale * donor_error[donor_indices]) ** 2).clip(min=0))
    flux, error = compute_fluxes_and_errors(augmented)
    is_detected = flux > 1e-20
    np.testing.assert_allclose(error[is_detected], target_error[is_detected], rtol=1e-4)
    np.testing.assert_allclose(flux[added_sigma == 0], (scale * donor[donor_indices])[added_sigma == 0], rtol=1e-4)
    is_noisy = (added_sigma > 0.005 * flux) & (scale * donor[donor_indices] > 4 * added_sigma)
    normalized_residuals = (flux - scale * donor[donor_indices])[is_noisy] / added_sigma[is_noisy]
    assert (normalized_residuals.mean(), normalized_residuals.std()) == pytest.approx((0, 1), abs=0.05)
    assert has_flag(augmented["flags"][~is_detected.all(axis=1)], Flag.NON_DETECTION).all()


def test_sed_match_by_default_keeps_observed_rows_and_adds_faint_rows(bright_spectra, survey):
    table = augment_training_set(bright_spectra, survey)
    observed_rows = copy_rows(table, ~table["augmented"])
    for name in (*BAND_COLUMNS, *ERROR_COLUMNS, "redshift"):
        np.testing.assert_array_equal(observed_rows[name], bright_spectra[name])
    assert np.quantile(table["mag_i_lsst"][table["augmented"]], 0.05) > 23.3
    uncorrected_table = augment_training_set(bright_spectra, survey, correct_redshifts=False)
    true_mean = survey["redshift"][survey["mag_i_lsst"] > 24].mean()
    corrected_bias, uncorrected_bias = (
        abs(output["redshift"][output["mag_i_lsst"] > 24].mean() - true_mean) for output in (table, uncorrected_table)
    )
    assert corrected_bias < uncorrected_bias


def test_sed_match_with_representative_training_set_adds_no_rows(train, survey):
    assert not augment_training_set(train, survey)["augmented"].any()


def test_sed_match_with_invalid_target_redshifts_ignores_them(bright_spectra, survey):
    assert_columns_equal(
        augment_training_set(bright_spectra, survey),
        augment_training_set(bright_spectra, survey | {"redshift": np.array(["unreadable"] * 1200)}),
    )


def test_sed_match_subsample_is_unbiased_and_independent_of_row_order(bright_spectra, survey, monkeypatch):
    monkeypatch.setattr("rail.afterburner.utils.arrays.SCAN_ROWS_PER_CHUNK", 50)
    sorted_survey = copy_rows(survey, np.argsort(survey["mag_i_lsst"]))
    first, second = (
        augment_training_set(bright_spectra, table, n_samples=200, keep_real=False) for table in (survey, sorted_survey)
    )
    assert len(first["redshift"]) == 200
    assert_columns_equal(*(copy_rows(table, np.argsort(table["object_id"])) for table in (first, second)))
    assert np.median(second["mag_i_lsst"]) == pytest.approx(np.median(survey["mag_i_lsst"]), abs=0.2)


@pytest.mark.parametrize("preset", ["default", "paper"])
def test_sed_match_with_missing_values_and_non_detections_propagates_missing_bands(bright_spectra, survey, preset):
    spectra = replace_cells(
        replace_cells(bright_spectra, slice(None, None, 3), mag_y_lsst=np.nan), slice(None, None, 5), mag_u_lsst=99
    )
    targets = replace_cells(
        replace_cells(survey, slice(100), mag_g_lsst=-99), 1199, **dict.fromkeys(BAND_COLUMNS, np.nan)
    )
    augmented = augment_training_set(spectra, targets, preset=preset, n_samples=1200, keep_real=False)
    assert len(augmented["redshift"]) == 1199
    np.testing.assert_array_equal(augmented["mag_g_lsst"] == -99, np.arange(1199) < 100)
    np.testing.assert_array_equal(augmented["mag_y_lsst"] == -99, np.isin(augmented["source_id"], spectra["id"][::3]))
    assert np.median(np.abs(augmented["mag_i_lsst"] - survey["mag_i_lsst"][:1199])) < 0.1
    assert all(np.isfinite(augmented[name]).all() for name in BAND_COLUMNS + ERROR_COLUMNS)


def test_sed_match_with_flux_input_preserves_units(bright_spectra, survey):
    def convert_to_nanomaggies(table):
        flux, error = (values.T / 10 for values in compute_fluxes_and_errors(select_detected_rows(table)))
        return (
            select_detected_rows(table)
            | dict(zip(BAND_COLUMNS, flux, strict=True))
            | dict(zip(ERROR_COLUMNS, error**-2, strict=True))
        )

    augmented = augment_training_set(
        convert_to_nanomaggies(bright_spectra),
        convert_to_nanomaggies(survey),
        preset="paper",
        unit="nanomaggy",
        inverse_variance=True,
    )
    np.testing.assert_allclose(augmented[ERROR_COLUMNS[3]], convert_to_nanomaggies(survey)[ERROR_COLUMNS[3]], rtol=1e-6)
    assert np.median(augmented[BAND_COLUMNS[3]] / convert_to_nanomaggies(survey)[BAND_COLUMNS[3]]) == pytest.approx(
        1, abs=0.02
    )


def test_training_on_augmented_rows_groups_by_source_id_and_avoids_leakage(train, survey):
    spectra = copy_rows(train, slice(400))
    table = augment_training_set(spectra, train, preset="paper")
    tpz = make_quiet_stage(stages.TPZInformer, n_trees=30).inform(table).data
    pz = make_quiet_stage(stages.TPZEstimator, model=tpz).estimate(table).data
    test_set_loss = to_gridded_pdfs(
        make_quiet_stage(stages.TPZEstimator, model=tpz).estimate(survey).data
    ).compute_metrics(survey["redshift"])["cde_loss"]
    ungrouped_model = (
        make_quiet_stage(stages.TPZInformer, n_trees=30)
        .inform({name: column for name, column in table.items() if name not in ("source_id", "ra", "dec")})
        .data
    )
    assert tpz.oob_errors["cde_loss"] > 1.3 * test_set_loss
    assert ungrouped_model.oob_errors["cde_loss"] < 3 * test_set_loss

    magnitudes = np.column_stack([table[band] for band in BAND_COLUMNS])
    fingerprints = tpz.bands.clean_photometry(
        make_galaxies_from_magnitudes(np.where(magnitudes == 99, np.inf, magnitudes), magnitudes)
    ).fingerprints
    refiner = make_quiet_stage(stages.RefinerInformer, **SMALL_REFINER_OPTIONS | {"epochs": 1}).inform(table, pz).data
    nnc = make_quiet_stage(stages.NNCInformer, **SMALL_NNC_OPTIONS | {"epochs": 1}).inform(table, pz).data
    for model in (tpz, refiner, nnc):
        training_row_indices = model.preprocessor.training_row_index.find_indices(fingerprints)
        out_of_bag_mask = model.in_bag_mask.get_out_of_bag_mask(training_row_indices)
        assert (training_row_indices >= 0).all()
        assert len(np.unique(np.column_stack([table["source_id"], out_of_bag_mask]), axis=0)) == len(
            set(table["source_id"])
        )


def test_rail_informer_on_sed_match_output_gives_same_model_from_memory_and_file(bright_spectra, survey):
    handle = make_quiet_stage(stages.SEDMatchCreator, output_mode="default").sample(bright_spectra, survey)
    in_memory_model = TrainZInformer.make_stage(name="a").inform(handle.data).data
    file_informer = TrainZInformer.make_stage(name="b", input=handle.path)
    file_informer.run()
    np.testing.assert_array_equal(in_memory_model.pdf, file_informer.model.pdf)
    assert 0.3 < in_memory_model.zmode < 1.5
