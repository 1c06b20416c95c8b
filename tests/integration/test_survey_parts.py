"""Accuracy limits and n(z) errors on a survey whose rows, files or fields differ from each other."""

import numpy as np
import pandas as pd
import pytest
from claim_helpers import (
    OUTLIER_LIMIT,
    add_r_offset,
    assert_limit_holds,
    assert_nz_errors_hold,
    load_dc2_survey,
    predict_with_limit,
)
from helpers import (
    BAND_COLUMNS,
    ERROR_COLUMNS,
    SMALL_CHAIN_OPTIONS,
    copy_rows,
    drop_columns,
    has_flag,
    make_quiet_stage,
    write_hdf5_table,
)

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag

ROW_COUNT = 3000
IS_SECOND_PART = np.arange(ROW_COUNT) >= 2100


def write_files(directory, tables):
    directory.mkdir()
    for index, table in enumerate(tables):
        write_hdf5_table(directory / f"{index}.hdf5", table)
    (directory / "survey.files").write_text("".join(f"{index}.hdf5\n" for index in range(len(tables))))
    return directory / "survey.files"


def write_two_files(directory, table):
    """Write the two parts of `table` to one file each in `directory`, without redshifts, and return a file list."""
    photometry = drop_columns(table, "redshift")
    return write_files(directory, [copy_rows(photometry, rows) for rows in (~IS_SECOND_PART, IS_SECOND_PART)])


def swap_g_and_r(table, rows):
    return table | {
        f"{prefix}_{first}_lsst": np.where(rows, table[f"{prefix}_{second}_lsst"], table[f"{prefix}_{first}_lsst"])
        for prefix in ("mag", "mag_err")
        for first, second in ("gr", "rg")
    }


def add_two_fields(table):
    offsets = np.random.default_rng(0).random((2, ROW_COUNT))
    return table | {"ra": 150 + 30 * IS_SECOND_PART + offsets[0], "dec": offsets[1]}


@pytest.mark.parametrize("offset", [0.1, 0.3])
def test_adapt_with_offset_in_unlabelled_rows_gives_valid_limit_and_nz_errors(chain, offset):
    table = add_r_offset(load_dc2_survey(ROW_COUNT), offset, IS_SECOND_PART)
    chain.adapt(table).save("model.npz")
    model = ab.load("model.npz")
    second = model.adaptation.second_calibration
    assert second.fraction == pytest.approx(0.3, abs=0.08)
    assert second.offsets == pytest.approx(np.eye(6)[2] * offset, abs=0.05)
    prediction = predict_with_limit(model, table, limit=0.04)
    assert_limit_holds(prediction, table["redshift"], 0.3, limit=0.04)
    assert_nz_errors_hold(prediction, table["redshift"])


def test_fit_with_offset_in_unlabelled_rows_learns_both_calibrations(train):
    table = add_r_offset(load_dc2_survey(ROW_COUNT), 0.3, IS_SECOND_PART)
    prediction = predict_with_limit(ab.fit(train, table, **SMALL_CHAIN_OPTIONS), table)
    assert_limit_holds(prediction, table["redshift"], 0.5)
    assert_limit_holds(prediction, table["redshift"], 0.4, IS_SECOND_PART)


def test_predict_with_offset_in_unlabelled_rows_names_the_part(chain):
    with pytest.raises(InputError, match=r"\d\d% of its galaxies have other zero points .*mag_r_lsst \+0\.(3|2[789])"):
        chain.predict(add_r_offset(load_dc2_survey(ROW_COUNT), 0.3, IS_SECOND_PART))


def test_predict_with_offset_in_unlabelled_rows_and_user_zero_points_flags_every_row(chain):
    model = chain.adapt(load_dc2_survey(ROW_COUNT), zero_points=[0, 0, 0.001, 0, 0, 0])
    prediction = model.predict(add_r_offset(load_dc2_survey(ROW_COUNT), 0.3, IS_SECOND_PART))
    assert has_flag(prediction["flags"], Flag.UNADAPTED).all()


def test_adapt_with_offset_in_smaller_file_corrects_that_file(chain, tmp_path):
    table = add_r_offset(load_dc2_survey(ROW_COUNT), 0.3, IS_SECOND_PART)
    file_list = write_two_files(tmp_path / "survey", table)
    chain.adapt(file_list).save("model.npz")
    model = ab.load("model.npz")
    assert model.adaptation.survey_zero_points.file_offsets.offsets[0] == pytest.approx(np.eye(6)[2] * 0.3, abs=0.03)
    prediction = model.predict(file_list, max_outlier_rate=OUTLIER_LIMIT)
    assert_limit_holds(prediction, table["redshift"], 0.85, IS_SECOND_PART)
    assert_nz_errors_hold(prediction, table["redshift"])
    with pytest.raises(InputError, match="other zero points"):  # As one table, its rows have no file to correct.
        predict_with_limit(model, table)


@pytest.mark.parametrize("is_adapted", [False, True])
def test_predict_with_swapped_bands_in_smaller_file_flags_only_that_file(chain, tmp_path, caplog, is_adapted):
    table = swap_g_and_r(load_dc2_survey(ROW_COUNT), IS_SECOND_PART)
    file_list = write_two_files(tmp_path / "survey", table)
    prediction = (chain.adapt(file_list) if is_adapted else chain).predict(file_list, max_outlier_rate=OUTLIER_LIMIT)
    assert "1.hdf5 is flagged" in caplog.text
    assert "mag_g_lsst and mag_r_lsst seem to be swapped" in caplog.text
    assert (has_flag(prediction["flags"], Flag.UNADAPTED) == IS_SECOND_PART).all()
    assert not prediction["confidence"][IS_SECOND_PART].any()
    assert_limit_holds(prediction, table["redshift"], 0.85, ~IS_SECOND_PART)
    assert_nz_errors_hold(prediction, table["redshift"])


def test_predict_with_offset_in_smaller_file_flags_only_that_file(chain, tmp_path):
    table = add_r_offset(load_dc2_survey(ROW_COUNT), 0.3, IS_SECOND_PART)
    prediction = chain.predict(write_two_files(tmp_path / "survey", table), max_outlier_rate=OUTLIER_LIMIT)
    assert (has_flag(prediction["flags"], Flag.UNADAPTED) == IS_SECOND_PART).all()
    assert_nz_errors_hold(prediction, table["redshift"])


def test_command_with_swapped_bands_in_smaller_file_selects_none_of_it(chain, command, tmp_path):
    chain.save("model.npz")
    file_list = write_two_files(tmp_path / "survey", swap_g_and_r(load_dc2_survey(ROW_COUNT), IS_SECOND_PART))
    assert command("--models=model.npz", f"--apply={file_list}", "--max-outlier-rate=0.02", with_report=False) == 0
    assert pd.read_parquet("out/photoz/0.parquet")["selected"].mean() > 0.85
    assert not pd.read_parquet("out/photoz/1.parquet")["selected"].any()


def test_limit_with_offset_in_one_field_is_withheld_until_adapted(chain):
    table = add_two_fields(add_r_offset(load_dc2_survey(ROW_COUNT), 0.15, IS_SECOND_PART))
    with pytest.raises(InputError, match="zero points vary across the sky"):
        predict_with_limit(chain, table)
    assert_nz_errors_hold(chain.predict(table), table["redshift"])
    assert_limit_holds(predict_with_limit(chain.adapt(table), table), table["redshift"], 0.8, IS_SECOND_PART)


def test_adapt_with_swapped_bands_in_one_field_flags_that_field(chain):
    table = add_two_fields(swap_g_and_r(load_dc2_survey(ROW_COUNT), IS_SECOND_PART))
    prediction = predict_with_limit(chain.adapt(table), table)
    assert not prediction["selected"][IS_SECOND_PART].any()
    assert_limit_holds(prediction, table["redshift"], 0.5, ~IS_SECOND_PART)


@pytest.mark.parametrize("adapt_options", [{"zero_points": "none"}, {}])
def test_adapted_model_with_measured_offsets_disabled_flags_every_row(chain, adapt_options):
    table = add_r_offset(load_dc2_survey(1000), 0.3)
    prediction = chain.adapt(table, **adapt_options).predict(table, zero_points="none", max_outlier_rate=OUTLIER_LIMIT)
    assert has_flag(prediction["flags"], Flag.UNADAPTED).all()
    assert not prediction["selected"].any()


def test_adapt_to_files_in_separate_fields_also_corrects_them_as_one_table(chain, tmp_path):
    table = add_two_fields(add_r_offset(load_dc2_survey(ROW_COUNT), 0.2, IS_SECOND_PART))
    model = chain.adapt(write_two_files(tmp_path / "survey", table))
    assert_limit_holds(predict_with_limit(model, table), table["redshift"], 0.8, IS_SECOND_PART)


def test_adapt_with_offset_in_file_that_lacks_a_band_corrects_that_file(chain, tmp_path):
    table = add_r_offset(load_dc2_survey(ROW_COUNT), 0.15, IS_SECOND_PART)
    table["mag_y_lsst"] = np.where(IS_SECOND_PART, np.nan, table["mag_y_lsst"])
    file_list = write_two_files(tmp_path / "survey", table)
    assert (has_flag(chain.predict(file_list)["flags"], Flag.UNADAPTED) == IS_SECOND_PART).all()
    prediction = chain.adapt(file_list).predict(file_list, max_outlier_rate=OUTLIER_LIMIT)
    assert_limit_holds(prediction, table["redshift"], 0.7, IS_SECOND_PART)


def test_adapt_with_offset_in_two_percent_file_corrects_that_file(chain, tmp_path):
    table = load_dc2_survey(10_000)
    tables = [copy_rows(table, slice(9800)), add_r_offset(copy_rows(table, slice(9800, None)), 0.15)]
    file_list = write_files(tmp_path / "survey", tables)
    assert not has_flag(chain.adapt(file_list).predict(file_list)["flags"], Flag.UNADAPTED).any()


def test_predict_with_more_shallow_files_than_are_compared_flags_none(chain, tmp_path, monkeypatch):
    monkeypatch.setattr("rail.afterburner.adaptation.file_comparison.MAX_FULL_FILE_COMPARISONS", 1)
    rng, tables = (
        np.random.default_rng(0),
        [copy_rows(load_dc2_survey(2800), slice(start, None, 7)) for start in range(7)],
    )
    for table in tables[:3]:
        for band, error in zip(BAND_COLUMNS, ERROR_COLUMNS, strict=True):
            added_errors = 2.3 * table[error] * (table[error] < 0.15)
            table[band], table[error] = table[band] + rng.normal(0, added_errors), np.hypot(table[error], added_errors)
    assert not has_flag(chain.predict(write_files(tmp_path / "survey", tables))["flags"], Flag.UNADAPTED).any()


def test_corrector_on_two_files_writes_their_corrected_rows(train, tmp_path):
    table = add_r_offset(load_dc2_survey(ROW_COUNT), 0.3, IS_SECOND_PART)
    file_list = str(write_two_files(tmp_path / "survey", table))
    spectra = make_quiet_stage(stages.SurveyAdapter, augment=False).adapt(train, file_list).data
    corrected = make_quiet_stage(stages.SurveyCorrector).correct(spectra, file_list).data["photometry"]
    assert set(corrected) - set(table) <= {"object_id"}
    residuals = corrected["mag_r_lsst"] - load_dc2_survey(ROW_COUNT)["mag_r_lsst"]
    assert abs(np.median(residuals[IS_SECOND_PART])) < 0.03


def test_predict_on_copies_of_one_row_gives_identical_results(chain):
    assert len(set(chain.predict(copy_rows(load_dc2_survey(1), np.zeros(30, int)))["zphot"])) == 1
