"""Training for a survey that lacks some of the training bands."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import (
    BAND_COLUMNS,
    ERROR_COLUMNS,
    SMALL_OPTIONS_BY_STAGE,
    assert_columns_equal,
    copy_rows,
    drop_columns,
    has_flag,
    make_quiet_stage,
    make_small_stage_flags,
    read_stage_output,
    replace_cells,
    to_flux_table,
    write_hdf5_table,
)

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.flags import Flag

U_BAND, U_ERROR = BAND_COLUMNS[0], ERROR_COLUMNS[0]
FAST_OPTIONS = {name: SMALL_OPTIONS_BY_STAGE[f"{name}_inform"] for name in ("tpz", "refiner", "nnc")} | {
    "augment": False,
    "population": "none",
}
ALL_BAND_OPTIONS = {"bands": BAND_COLUMNS, "err_bands": ERROR_COLUMNS}


@pytest.fixture(scope="module")
def spectra(train):
    return copy_rows(train, slice(600))


def adapt_spectra(spectra, survey, **options):
    return make_quiet_stage(stages.SurveyAdapter, augment=False, **options).adapt(spectra, survey).data


def test_fit_with_absent_band_equals_fit_without_that_band(spectra, survey, capsys):
    survey = drop_columns(survey, U_BAND, U_ERROR)
    model = ab.fit(spectra, survey, **FAST_OPTIONS)
    assert f"no measurement in {U_BAND}" in capsys.readouterr().err
    model.save("model.npz")
    expected = ab.fit(spectra, survey, bands=BAND_COLUMNS[1:], **FAST_OPTIONS).predict(survey).columns
    for options in ({}, ALL_BAND_OPTIONS):
        assert_columns_equal(ab.load("model.npz").predict(survey, **options).columns, expected)


@pytest.mark.parametrize(
    ("value", "options"),
    [
        (None, {}),
        (None, {"band_columns": {U_BAND: None, U_ERROR: None}}),
        (-99, ALL_BAND_OPTIONS | {"ref_band": U_BAND, "unit": ["mag"] * 6, "mag_limits": {U_BAND: 27}}),
        (np.nan, {"unit": dict.fromkeys(BAND_COLUMNS, "mag"), "flag_bands": ["none"] * 6}),
        (np.nan, {"nondetect_val": np.nan}),
    ],
)
def test_informer_after_adapter_with_missing_band_predicts_with_same_options(spectra, survey, value, options):
    survey = drop_columns(survey, U_BAND, U_ERROR)
    if value is not None:
        survey |= dict.fromkeys((U_BAND, U_ERROR), np.full(len(survey["id"]), value, float))
    adapted = adapt_spectra(spectra, survey, **options)
    model = ab.fit(adapted, method="tpz", n_trees=5, **drop_columns(options, "band_columns"))
    assert model.bands.options.bands == tuple(BAND_COLUMNS[1:])
    assert not has_flag(model.predict(survey, **options)["flags"], Flag.NOT_OBSERVED).any()


def test_adapter_with_rubin_columns_and_absent_band_accepts_per_band_lists(spectra, survey):
    names = {column: f"{column.split('_')[-2]}_gaap1p0Flux" for column in BAND_COLUMNS}
    names |= {column: f"{column.split('_')[-2]}_gaap1p0FluxErr" for column in ERROR_COLUMNS}
    spectra, survey = (
        {names.get(name, name): values for name, values in to_flux_table(table).items()} for table in (spectra, survey)
    )
    survey, options = drop_columns(survey, names[U_BAND], names[U_ERROR]), {"extinction": [5, 4, 3, 2, 1.5, 1]}
    model = ab.fit(adapt_spectra(spectra, survey, **options), method="tpz", n_trees=2, **options)
    assert model.bands.options.extinction["g_gaap1p0Flux"] == 4
    assert not has_flag(model.predict(survey, **options)["flags"], Flag.NOT_OBSERVED).any()


def test_adapter_with_band_measured_in_one_row_keeps_it(spectra, survey):
    survey = replace_cells(survey, slice(-1), **{U_BAND: -99})
    model = ab.fit(adapt_spectra(spectra, survey, insist=True), method="tpz", n_trees=2)
    assert model.bands.options.bands == tuple(BAND_COLUMNS)


@pytest.mark.parametrize(
    "new_names",
    [("mag_u_lsts", U_ERROR), ("mag_v_lsst", "mag_err_v_lsst"), ("umag", "e_umag"), ("U", "dU"), ("x", U_ERROR)],
)
def test_fit_with_misnamed_survey_column_raises_input_error(spectra, survey, new_names):
    renamed = drop_columns(survey, U_BAND, U_ERROR) | dict(
        zip(new_names, (survey[U_BAND], survey[U_ERROR]), strict=True)
    )
    with pytest.raises(ab.InputError, match=rf"no column '{U_BAND}'.*band_columns"):
        ab.fit(spectra, renamed)


def test_excluded_bands_with_unknown_or_trained_band_raises_input_error(spectra, survey, tpz):
    with pytest.raises(ab.InputError, match=r"no column 'mag_q'.*excluded_bands"):
        ab.fit(spectra, excluded_bands=["mag_q"])
    with pytest.raises(ab.InputError, match="Option excluded_bands is"):
        tpz.predict(survey, excluded_bands=[U_BAND])


def test_corrector_with_absent_band_marks_it_as_in_adapted_catalogue(spectra, survey):
    survey = drop_columns(survey, U_BAND, U_ERROR)
    adapted = adapt_spectra(spectra, survey)
    corrected = make_quiet_stage(stages.SurveyCorrector).correct(adapted, survey).data
    for table in (adapted, corrected):
        assert all((table["photometry"][name] == -99).all() for name in (U_BAND, U_ERROR))


def test_command_with_absent_band_excludes_it_and_retrains_when_present(command, spectra, survey):
    flags = [f"--train={write_hdf5_table('train.hdf5', spectra)}", f"--bands={','.join(BAND_COLUMNS)}"]
    flags += ["--zero-points=[0,0,0,0,0,0]", *make_small_stage_flags("tpz_inform", "refiner_inform", "nnc_inform")]
    assert command(*flags, f"--apply={write_hdf5_table('no_u.hdf5', drop_columns(survey, U_BAND, U_ERROR))}") == 0
    assert yaml.safe_load(Path("out/config.yaml").read_text())["global"]["excluded_bands"] == [U_BAND]
    assert not has_flag(read_stage_output("out/pz.hdf5")["flags"], Flag.NOT_OBSERVED).any()
    assert command(*flags, f"--apply={write_hdf5_table('all.hdf5', survey)}") == 0
    assert ab.load("out").bands.options.bands == tuple(BAND_COLUMNS)
