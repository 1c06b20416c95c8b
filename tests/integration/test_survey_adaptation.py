"""Models trained on one simulated field and applied to a survey with different zero points and depth."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    SMALL_CHAIN_OPTIONS,
    SMALL_NEZNET_OPTIONS,
    SMALL_REFINER_OPTIONS,
    assert_columns_equal,
    copy_rows,
    make_quiet_stage,
    make_small_stage_flags,
    read_stage_output,
    write_hdf5_table,
)
from simulation import BAND_OPTIONS, draw_overdensity_redshifts, drop_redshifts, simulate_catalogue

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner.io.models import compute_model_digest, serialize_model

OFFSETS = [0.1, -0.15, 0.0, 0.0, 0.08]
TRAINING_SET = simulate_catalogue(4000, 1, overdensity_redshifts=draw_overdensity_redshifts(1))
MATCHING_SURVEY = simulate_catalogue(4000, 2, overdensity_redshifts=draw_overdensity_redshifts(2), ra=30)
SHALLOW_SURVEY = simulate_catalogue(
    4000, 2, overdensity_redshifts=draw_overdensity_redshifts(2), ra=30, depth_reduction=1.5
)
SURVEY = simulate_catalogue(
    4000, 2, overdensity_redshifts=draw_overdensity_redshifts(2), ra=30, depth_reduction=1.0, offsets=OFFSETS
)
UNSHIFTED_SURVEY = simulate_catalogue(
    4000, 2, overdensity_redshifts=draw_overdensity_redshifts(2), ra=30, depth_reduction=1.0
)
SWAPPED_BANDS_SURVEY = MATCHING_SURVEY | {"mag_g": MATCHING_SURVEY["mag_r"], "mag_r": MATCHING_SURVEY["mag_g"]}
BAND_FLAGS = [f"--bands={','.join(BAND_OPTIONS['bands'])}", f"--err-bands={','.join(BAND_OPTIONS['err_bands'])}"]


@pytest.fixture(scope="module")
def unadapted_model():
    return ab.fit(TRAINING_SET, **BAND_OPTIONS, **SMALL_CHAIN_OPTIONS)


@pytest.fixture(scope="module")
def adapted_model():
    return ab.fit(TRAINING_SET, drop_redshifts(SURVEY), **BAND_OPTIONS, **SMALL_CHAIN_OPTIONS)


def compute_pdf_metrics(result, survey):
    return result.get_pdfs().compute_metrics(survey["redshift"])


def compute_outlier_rate(result, survey):
    return result.select(max_outlier_rate=0.02).evaluate(survey)["outliers"]


def compute_overdensity_ratio(result):
    """Return the mean density at the training field's overdensity redshifts, divided by that at z ± 0.025."""
    pdfs = result.get_pdfs()

    def sum_mean_densities(centres):
        return sum(pdfs.pdf(np.full(len(pdfs), centre)).mean() for centre in centres)

    return (
        2
        * sum_mean_densities(draw_overdensity_redshifts(1))
        / sum_mean_densities(np.append(draw_overdensity_redshifts(1) - 0.025, draw_overdensity_redshifts(1) + 0.025))
    )


def test_fit_without_same_field_removes_training_overdensities(unadapted_model):
    same_field_model = ab.fit(TRAINING_SET, **BAND_OPTIONS, same_field=True, with_nnc=False, **SMALL_CHAIN_OPTIONS)
    same_field_survey = simulate_catalogue(2000, 3, overdensity_redshifts=draw_overdensity_redshifts(1))
    for smoothed_model, unsmoothed_model in (
        (unadapted_model.tpz, same_field_model.tpz),
        (unadapted_model, same_field_model),
    ):
        smoothed_result, unsmoothed_result = (
            smoothed_model.predict(MATCHING_SURVEY),
            unsmoothed_model.predict(MATCHING_SURVEY),
        )
        assert compute_overdensity_ratio(smoothed_result) < 1.15 < 1.3 < compute_overdensity_ratio(unsmoothed_result)
        assert (
            compute_pdf_metrics(smoothed_result, MATCHING_SURVEY)["cde_loss"]
            < compute_pdf_metrics(unsmoothed_result, MATCHING_SURVEY)["cde_loss"]
        )
        assert (
            compute_pdf_metrics(unsmoothed_model.predict(same_field_survey), same_field_survey)["cde_loss"]
            < compute_pdf_metrics(smoothed_model.predict(same_field_survey), same_field_survey)["cde_loss"]
        )

    # The refiner also removes the overdensities from its input PDFs, even with blend=0.
    options = BAND_OPTIONS | SMALL_REFINER_OPTIONS | {"epochs": 1, "blend": 0.0}
    refiner = ab.fit(TRAINING_SET, method="refiner", pz=same_field_model.tpz.predict(TRAINING_SET), **options)
    assert (
        compute_overdensity_ratio(refiner.predict(MATCHING_SURVEY, same_field_model.tpz.predict(MATCHING_SURVEY)))
        < 1.15
    )


def test_adapted_model_on_shifted_shallow_survey_is_calibrated_and_meets_accuracy_limit(unadapted_model, adapted_model):
    reference_loss = compute_pdf_metrics(unadapted_model.predict(UNSHIFTED_SURVEY), SURVEY)["cde_loss"]
    assert compute_pdf_metrics(unadapted_model.predict(SURVEY, insist=True), SURVEY)["cde_loss"] > 0.75 * reference_loss
    for model in (adapted_model, unadapted_model.adapt(drop_redshifts(SURVEY))):
        result = model.predict(drop_redshifts(SURVEY))
        assert compute_pdf_metrics(result, SURVEY)["cde_loss"] < 0.96 * reference_loss
        assert compute_pdf_metrics(result, SURVEY)["pit_ks"] < 0.06
        assert compute_outlier_rate(result, SURVEY) < 0.024
        assert result.select(max_outlier_rate=0.02)["selected"].mean() > 0.5


def test_unadapted_model_on_shallow_survey_is_calibrated(unadapted_model):
    for model in (unadapted_model.tpz, unadapted_model):
        pit = model.predict(SHALLOW_SURVEY).get_pdfs().cdf(SHALLOW_SURVEY["redshift"])
        assert np.mean(np.abs(pit - 0.5) < 0.45) == pytest.approx(0.9, abs=0.05)
    result = unadapted_model.predict(SHALLOW_SURVEY)
    is_accurate = np.abs(result["z_best"] - SHALLOW_SURVEY["redshift"]) < 0.1 * (1 + SHALLOW_SURVEY["redshift"])
    assert result["confidence"].mean() == pytest.approx(is_accurate.mean(), abs=0.03)
    assert compute_outlier_rate(result, SHALLOW_SURVEY) < 0.024


def test_nnc_on_external_pdfs_of_shallow_survey_raises_input_error(unadapted_model):
    nnc = replace(
        unadapted_model.nnc,
        provenance=replace(unadapted_model.nnc.provenance, estimator_description=None, pdf_shape_statistics=None),
    )
    with pytest.raises(InputError, match="far shallower than the training set"):
        nnc.predict(SHALLOW_SURVEY, unadapted_model.predict(SHALLOW_SURVEY))
    with pytest.raises(InputError, match="another estimator's PDFs, which it cannot correct"):
        nnc.adapt(SURVEY)


def test_adapt_with_different_stage_seeds_recalibrates_on_held_out_rows():
    model = ab.fit(TRAINING_SET, **BAND_OPTIONS, **SMALL_CHAIN_OPTIONS | {"tpz": {"n_trees": 40, "seed": 5}})
    assert model.tpz.preprocessor is not model.refiner.preprocessor
    rows = np.arange(500)
    stored_galaxies = model.preprocessor.stored_sample.galaxies[rows]
    batch = model.preprocessor.transform(
        replace(stored_galaxies, is_corrected=True),
        model.preprocessor.stored_sample.training_row_indices[rows],
    )
    np.testing.assert_array_equal(
        batch.with_preprocessor(model.refiner.preprocessor).training_row_indices, batch.training_row_indices
    )
    assert compute_outlier_rate(model.adapt(drop_redshifts(SURVEY)).predict(SURVEY), SURVEY) < 0.024


def test_adapt_with_survey_redshifts_ignores_them_and_leaves_inputs_unchanged(unadapted_model):
    survey = copy_rows(SURVEY, slice(None))
    assert serialize_model(unadapted_model.adapt(survey)) == serialize_model(
        unadapted_model.adapt(drop_redshifts(SURVEY))
    )
    assert_columns_equal(survey, SURVEY)
    assert unadapted_model.adaptation is None


def test_predict_on_row_subset_matches_full_prediction(adapted_model):
    adapted_model.save("model.npz")
    full_result, rows = adapted_model.predict(SURVEY), np.arange(3999, 0, -80)
    subset_result = ab.load("model.npz").predict(copy_rows(SURVEY, rows), chunk_size=7)
    for name in ("yvals", "confidence", "flags"):
        np.testing.assert_array_equal(subset_result[name], full_result[name][rows])


def test_adapted_model_on_training_rows_flags_them_and_is_unbiased(adapted_model):
    result = adapted_model.predict(TRAINING_SET)
    assert Flag.TRAINING_ROW.is_set(result["flags"]).all()
    assert abs(result.evaluate()["bias"]) < 0.005


def test_adapt_to_equivalent_survey_leaves_model_unchanged(unadapted_model, adapted_model):
    assert adapted_model.adapt(SURVEY) is adapted_model
    second_survey = simulate_catalogue(
        3000, 5, overdensity_redshifts=draw_overdensity_redshifts(5), ra=31, depth_reduction=1.0, offsets=OFFSETS
    )
    assert (
        compute_model_digest(adapted_model.adapt(second_survey))
        == compute_model_digest(adapted_model.adapt(copy_rows(TRAINING_SET, slice(10))))
        == compute_model_digest(adapted_model)
    )
    assert compute_model_digest(unadapted_model.adapt(MATCHING_SURVEY)) == compute_model_digest(unadapted_model)
    assert not adapted_model.adapt(MATCHING_SURVEY).adaptation.survey_zero_points.offsets.any()


def test_predict_on_mismatched_survey_raises_input_error(unadapted_model, adapted_model):
    for model, survey in ((unadapted_model, SURVEY), (unadapted_model.tpz, SURVEY), (adapted_model, MATCHING_SURVEY)):
        with pytest.raises(InputError, match=r"zero points are off by .*mag_g [+-]0\.1[456].*model\.adapt"):
            model.predict(survey)
    with pytest.raises(InputError, match="mag_g and mag_r seem to be swapped"):
        make_quiet_stage(stages.AfterburnerEstimator, model=unadapted_model).estimate(SWAPPED_BANDS_SURVEY)
    with pytest.raises(InputError, match="colour scatter exceeds its stated errors"):
        unadapted_model.predict(simulate_catalogue(4000, 2, noise_factor=2.2))


def test_predict_with_small_offset_returns_pdfs_and_rejects_accuracy_limits(unadapted_model):
    survey = simulate_catalogue(4000, 2, offsets=[0, 0, 0.055, 0, 0])
    result = unadapted_model.predict(survey)
    assert not Flag.UNADAPTED.is_set(result["flags"]).any()
    for apply_accuracy_limit in (
        lambda: result.select(max_outlier_rate=0.05),
        lambda: unadapted_model.predict(survey, max_sigma=0.1),
    ):
        with pytest.raises(InputError, match=r"No accuracy can be guaranteed.*zero points"):
            apply_accuracy_limit()


def test_predict_with_domain_check_overridden_flags_all_rows_and_selects_none(unadapted_model):
    for result in (
        unadapted_model.predict(SWAPPED_BANDS_SURVEY, insist=True, max_outlier_rate=0.5),
        unadapted_model.adapt(SWAPPED_BANDS_SURVEY, insist=True).predict(SWAPPED_BANDS_SURVEY, max_outlier_rate=0.5),
        unadapted_model.predict(SURVEY, zero_points="none", max_outlier_rate=0.5),
    ):
        assert np.isfinite(result["yvals"]).all()
        assert Flag.UNADAPTED.is_set(result["flags"]).all()
        assert not result["selected"].any()
        assert "expected_outlier_rate" not in result.meta


def test_predict_with_explicit_zero_points_removes_offsets(unadapted_model):
    corrected, expected = (
        unadapted_model.predict(SURVEY, zero_points=OFFSETS),
        unadapted_model.predict(UNSHIFTED_SURVEY),
    )
    assert np.median(np.abs(corrected["z_mean"] - expected["z_mean"])) < 1e-3


def test_neznet_on_shifted_survey_uses_corrected_photometry():
    same_field_survey, shifted = (
        simulate_catalogue(1000, 3, overdensity_redshifts=draw_overdensity_redshifts(1), offsets=offsets)
        for offsets in (0.0, OFFSETS)
    )
    spectra = make_quiet_stage(stages.SurveyAdapter, **BAND_OPTIONS).adapt(TRAINING_SET, drop_redshifts(shifted)).data
    neznet = ab.fit(spectra, method="neznet", **BAND_OPTIONS, **SMALL_NEZNET_OPTIONS, max_targets=3000)
    corrected, expected = (
        neznet.predict(shifted, spec=TRAINING_SET),
        neznet.predict(same_field_survey, spec=TRAINING_SET, zero_points="none"),
    )
    uncorrected = neznet.predict(shifted, spec=TRAINING_SET, zero_points="none")
    assert (
        np.mean(corrected["neighbour_id"] == expected["neighbour_id"])
        > 0.9
        > np.mean(uncorrected["neighbour_id"] == expected["neighbour_id"])
    )


def test_survey_adapter_output_passes_offsets_to_corrector_and_splitter():
    adapter = make_quiet_stage(stages.SurveyAdapter, **BAND_OPTIONS, output_mode="default", output="adapted.hdf5")
    spectra = adapter.adapt(TRAINING_SET, drop_redshifts(SURVEY)).path
    corrected = make_quiet_stage(stages.SurveyCorrector, **BAND_OPTIONS).correct(spectra, SURVEY).data["photometry"]
    for band in BAND_OPTIONS["bands"]:
        np.testing.assert_allclose(corrected[band], UNSHIFTED_SURVEY[band], atol=0.012)
    afterburner_set = make_quiet_stage(stages.TrainingSplitter, **BAND_OPTIONS).split(spectra)["afterburner_set"].data
    model = ab.fit(
        afterburner_set,
        method="tpz",
        n_trees=10,
        bands=BAND_OPTIONS["bands"][1:],
        err_bands=BAND_OPTIONS["err_bands"][1:],
    )
    np.testing.assert_allclose(model.adaptation.survey_zero_points.offsets[0], OFFSETS[1:], atol=0.012)


def test_survey_adapter_augments_only_unrepresentative_training_set():
    spectra = simulate_catalogue(16_000, 1)
    bright_spectra = copy_rows(
        spectra, np.random.default_rng(0).random(16_000) < 10 ** (-0.9 * (spectra["mag_i"] - 21.5))
    )

    def count_augmented_rows(spectra, **options):
        table = (
            make_quiet_stage(stages.SurveyAdapter, **BAND_OPTIONS, **options)
            .adapt(spectra, drop_redshifts(MATCHING_SURVEY))
            .data
        )
        return table["photometry"]["adapted_is_copy"].sum()

    assert count_augmented_rows(bright_spectra) > 1000
    assert (
        count_augmented_rows(TRAINING_SET)
        == count_augmented_rows(bright_spectra, augment=False)
        == count_augmented_rows(bright_spectra, preset="paper")
        == 0
    )


def test_command_with_stored_model_adapts_and_reports_offsets(unadapted_model, command, capsys):
    unadapted_model.save("unadapted.npz")
    for file_index, rows in enumerate((slice(1500), slice(1500, None))):
        Path("sky").mkdir(exist_ok=True)
        write_hdf5_table(f"sky/{file_index}.hdf5", drop_redshifts(copy_rows(SURVEY, rows)))
    assert command("--models=unadapted.npz", "--apply", write_hdf5_table("survey.hdf5", drop_redshifts(SURVEY))) == 0
    assert "mag_g -0.1" in capsys.readouterr().err
    assert command("--models=unadapted.npz", "--apply=sky", "--out=files") == 0
    expected = make_quiet_stage(stages.ModelAdapter, model="unadapted.npz").adapt("survey.hdf5").data
    assert Path("out/model.npz").read_bytes() == Path("files/model.npz").read_bytes() == serialize_model(expected)
    np.testing.assert_array_equal(
        read_stage_output("files/pz/1.hdf5")["yvals"], read_stage_output("out/pz.hdf5")["yvals"][1500:]
    )
    report_html = Path("out/report.html").read_text()
    assert (
        report_html.index("Zero points:")
        < report_html.index("Colours before and after")
        < report_html.index("Where to cut")
    )


def test_command_retrains_only_for_different_survey_and_validates_before_training(command, capsys):
    flags = [
        "--train",
        write_hdf5_table("train.hdf5", TRAINING_SET),
        *BAND_FLAGS,
        *make_small_stage_flags("tpz_inform", "refiner_inform", "nnc_inform"),
    ]

    def run_and_detect_training(survey, expected_status=0):
        assert command(*flags, "--apply", write_hdf5_table("survey.hdf5", drop_redshifts(survey))) == expected_status
        return "Training" in capsys.readouterr().err

    assert not run_and_detect_training(SWAPPED_BANDS_SURVEY, expected_status=1)
    assert run_and_detect_training(SURVEY)
    assert not run_and_detect_training(copy_rows(SURVEY, slice(3000)))
    assert run_and_detect_training(MATCHING_SURVEY)


def test_nnc_confidence_at_faint_magnitudes_is_capped_by_spectrum_count():
    magnitude_limit, faintest_indices = np.quantile(TRAINING_SET["mag_i"], 0.6), np.argsort(TRAINING_SET["mag_i"])[-3:]
    spectra = copy_rows(
        TRAINING_SET, np.append(np.flatnonzero(TRAINING_SET["mag_i"] < magnitude_limit), faintest_indices)
    )
    model = ab.fit(
        spectra, drop_redshifts(MATCHING_SURVEY), **BAND_OPTIONS, **SMALL_CHAIN_OPTIONS, ref_band="mag_i", augment=True
    )
    uncapped_model = replace(model, nnc=replace(model.nnc, spectra_magnitudes=None))
    confidence, uncapped_confidence = (
        variant.predict(MATCHING_SURVEY)["confidence"] for variant in (model, uncapped_model)
    )
    is_beyond_limit = MATCHING_SURVEY["mag_i"] - 2 * MATCHING_SURVEY["mag_err_i"] > magnitude_limit + 0.3
    assert uncapped_confidence[is_beyond_limit].max() > 0.95
    assert confidence[is_beyond_limit].max() <= 1 - 1 / (3 + 2)
    is_bright = MATCHING_SURVEY["mag_i"] < magnitude_limit - 0.5
    np.testing.assert_allclose(confidence[is_bright], uncapped_confidence[is_bright], atol=0.002)
