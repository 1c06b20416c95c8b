"""Ordinary catalogues give the results of a clean one: units, row filters, nested keys, placeholders and URLs."""

import functools
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
from astropy.table import Table
from helpers import (
    BAND_COLUMNS,
    ERROR_COLUMNS,
    assert_predictions_close,
    copy_rows,
    drop_columns,
    has_flag,
    make_small_stage_flags,
    replace_cells,
    to_flux_table,
    write_hdf5_table,
)
from simulation import drop_redshifts, simulate_catalogue, to_rubin_schema

import rail.afterburner as ab
from rail.afterburner.flags import Flag

TPZ = {"method": "tpz", "n_trees": 10, "progress": False}
SMALL_MODEL_FLAGS = make_small_stage_flags("tpz_inform", "refiner_inform", "nnc_inform")


@pytest.fixture(scope="module")
def galaxies(survey):
    """Detected in every band, so that a flux and a magnitude hold the same information."""
    return copy_rows(survey, np.flatnonzero(np.max([survey[band] for band in BAND_COLUMNS], axis=0) < 50)[:300])


def convert_bands(table, zero_points):
    """Convert each band to fluxes with its zero point. None leaves it in magnitudes."""
    for band, error, zero_point in zip(BAND_COLUMNS, ERROR_COLUMNS, zero_points, strict=True):
        if zero_point is not None:
            fluxes = to_flux_table(table, zero_point)
            table = table | {band: fluxes[band], error: fluxes[error]}
    return table


UNIT_CASES = [
    ([25] * 6, {"flux_zero_point": 25}),
    ([30] * 6, {"flux_zero_point": 30}),
    ([25, 26, 27, 28, 29, 30], {"flux_zero_point": [25, 26, 27, 28, 29, 30]}),
    ([None] * 4 + [23.9, 31.4], {"unit": ["mag"] * 4 + ["uJy", "nJy"]}),
    ([None] * 4 + [23.9, 25], {"unit": ["mag"] * 4 + ["uJy", "flux"], "flux_zero_point": 25}),
    ([None] * 5 + [25], {"flux_zero_point": {BAND_COLUMNS[5]: 25}}),
]


@pytest.mark.parametrize(("zero_points", "options"), UNIT_CASES)
def test_predict_with_units_by_band_matches_magnitudes(tpz, galaxies, zero_points, options):
    fluxes, expected = convert_bands(galaxies, zero_points), tpz.predict(galaxies).columns
    assert_predictions_close(tpz.predict(fluxes, **options).columns, expected)
    assert_predictions_close(tpz.predict(fluxes, for_survey=options).columns, expected)


@pytest.mark.parametrize(("zero_points", "options"), UNIT_CASES[1:5])
def test_saved_model_remembers_units_by_band(train, galaxies, zero_points, options):
    ab.fit(convert_bands(copy_rows(train, slice(500)), zero_points), **options, **TPZ).save("model.npz")
    model = ab.load("model.npz")
    assert_predictions_close(
        model.predict(convert_bands(galaxies, zero_points)).columns, model.predict(galaxies, unit="mag").columns
    )


def test_predict_with_bands_in_other_order_reads_units_in_that_order(tpz, galaxies):
    fluxes = convert_bands(galaxies, [25] + [None] * 5)
    prediction = tpz.predict(fluxes, bands=BAND_COLUMNS[::-1], flux_zero_point=[None] * 5 + [25])
    assert_predictions_close(prediction.columns, tpz.predict(galaxies).columns)


def test_command_with_flux_zero_point_finds_no_offset(command, train, galaxies):
    write_hdf5_table("train.hdf5", convert_bands(train, [30] * 6))
    write_hdf5_table("survey.hdf5", convert_bands(galaxies, [None] * 3 + [23.9] * 3))
    units = ("--flux-zero-point=30", "--for-survey={unit: [mag, mag, mag, uJy, uJy, uJy]}")
    assert command("--train=train.hdf5", "--apply=survey.hdf5", *units, *SMALL_MODEL_FLAGS) == 0
    assert np.abs(ab.load("out").adaptation.survey_zero_points.offsets).max() < 0.05
    errors = (pd.read_parquet("out/photoz.parquet")["z_best"] - galaxies["redshift"]) / (1 + galaxies["redshift"])
    assert np.median(np.abs(errors)) < 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "set flux_zero_point to the AB magnitude of a flux of 1"),
        ({"unit": "nJy", "flux_zero_point": 30}, "contradict each other"),
        ({"unit": "flux"}, "flux_zero_point must be set"),
        ({"unit": ["mag", "nJy"]}, "has 2 values, but there are 6 bands"),
        ({"flux_zero_point": {"g": 25}}, "names 'g', which is not among"),
        ({"flux_zero_point": np.nan}, "flux_zero_point must be from"),
    ],
)
def test_predict_with_wrong_units_is_refused(tpz, galaxies, options, message):
    with pytest.raises(ab.InputError, match=message):
        tpz.predict(convert_bands(galaxies, [30] * 6), **options)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_predict_with_largest_float_treats_band_as_not_observed(tpz, galaxies, dtype):
    table = galaxies | {name: galaxies[name].astype(dtype) for name in (BAND_COLUMNS[4], ERROR_COLUMNS[4])}
    prediction = tpz.predict(
        replace_cells(table, 0, **dict.fromkeys((BAND_COLUMNS[4], ERROR_COLUMNS[4]), np.finfo(dtype).max))
    )
    assert prediction["flags"][0] == Flag.NOT_OBSERVED
    np.testing.assert_array_equal(
        prediction["yvals"], tpz.predict(replace_cells(table, 0, **{BAND_COLUMNS[4]: -99}))["yvals"]
    )


def add_filter_columns(table):
    """Every third row fails each of the `ROW_FILTERS`."""
    fails = np.arange(len(table["id"])) % 3 == 0
    spectype = np.where(fails, np.resize(["STAR", None], len(fails)), np.resize(["GALAXY", "ELG"], len(fails)))
    return pd.DataFrame(table | {"SPECTYPE": spectype, "is_secure": ~fails}), fails


ROW_FILTERS = [{"SPECTYPE": ["GALAXY", "ELG"]}, {"is_secure": [True]}, {"is_secure": True}, {"is_secure": [1, 1]}]


@pytest.mark.parametrize("row_filter", ROW_FILTERS)
def test_row_filter_on_text_or_booleans_keeps_matching_rows(tpz, galaxies, row_filter):
    frame, fails = add_filter_columns(galaxies)
    frame.to_csv("galaxies.csv", index=False)
    Table.from_pandas(frame).write("galaxies.fits")
    for source in (frame, "galaxies.csv", "galaxies.fits"):
        np.testing.assert_array_equal(
            has_flag(tpz.predict(source, usable_if=row_filter)["flags"], Flag.EXCLUDED), fails
        )
        model = ab.fit(source, secure_if=row_filter, **TPZ)
        np.testing.assert_array_equal(has_flag(model.predict(source)["flags"], Flag.TRAINING_ROW), ~fails)


def test_command_with_text_filters_trains_on_matching_spectra(command, survey):
    frame, fails = add_filter_columns(survey)
    frame.drop(columns="redshift").to_parquet("survey.parquet")
    frame[["id", "redshift", "SPECTYPE"]].to_csv("spectra.csv", index=False)
    filters = [f"--{name}-if={{SPECTYPE: [GALAXY, ELG]}}" for name in ("secure", "usable")]
    assert command("--apply=survey.parquet", "--redshifts=spectra.csv", *filters, *SMALL_MODEL_FLAGS) == 0
    np.testing.assert_array_equal(pd.read_parquet("out/matches.parquet")["outcome"] == "insecure", fails)
    np.testing.assert_array_equal(has_flag(pd.read_parquet("out/photoz.parquet")["flags"], Flag.EXCLUDED), fails)


@pytest.mark.parametrize(
    ("row_filter", "message"),
    [
        ({"redshift": [2, 0]}, r"reversed range \[2, 0\].*\[0, 2\]"),
        ({"SPECTYPE": [0, 1]}, "holds values such as.*Give the accepted text values"),
        ({"is_secure": ["GALAXY"]}, "holds values such as.*Give ranges"),
    ],
)
def test_row_filter_that_cannot_match_is_refused(tpz, galaxies, row_filter, message):
    frame, _ = add_filter_columns(galaxies)
    with pytest.raises(ab.InputError, match=message):
        tpz.predict(frame, usable_if=row_filter)
    with pytest.raises(ab.InputError, match=message):
        ab.fit(frame, secure_if=row_filter, **TPZ)


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_predict_with_nested_pandas_key_reads_frame(tpz, galaxies, layout):
    pd.DataFrame(galaxies).to_hdf("nested.h5", key="survey/dr1/objects", format=layout)
    np.testing.assert_array_equal(tpz.predict("nested.h5")["yvals"], tpz.predict(galaxies)["yvals"])
    pd.DataFrame(galaxies).to_hdf("nested.h5", key="survey/dr2/objects", format=layout)
    with pytest.raises(ab.InputError, match="one of survey/dr1, survey/dr2"):
        tpz.predict("nested.h5")
    assert len(tpz.predict("nested.h5", hdf5_groupname="survey/dr2")) == 300


def test_survey_with_text_redshift_is_predicted_and_not_scored(command, chain, galaxies, capsys):
    pd.DataFrame(galaxies | {"redshift": "unknown"}).to_csv("survey.csv", index=False)
    prediction = chain.predict("survey.csv")
    assert "'redshift' of survey.csv does not hold numbers" in capsys.readouterr().err
    assert "redshift" not in prediction.columns
    np.testing.assert_allclose(prediction["z_mean"], chain.predict(galaxies)["z_mean"], atol=0.01)
    chain.save("model.npz")
    assert command("--models=model.npz", "--apply=survey.csv") == 0
    assert len(pd.read_parquet("out/photoz.parquet")) == 300


def test_predict_with_absent_band_names_remedy(tpz, galaxies):
    table = drop_columns(galaxies, BAND_COLUMNS[0], ERROR_COLUMNS[0])
    with pytest.raises(ab.InputError, match=r"no column 'mag_u_lsst'.*band_columns.*\{mag_u_lsst: null\}"):
        tpz.predict(table)
    assert has_flag(tpz.predict(table, band_columns={BAND_COLUMNS[0]: None})["flags"], Flag.NOT_OBSERVED).all()


@pytest.mark.parametrize("row", [1200, -1201, 0.5])
def test_explain_with_row_out_of_range_is_refused(prediction, row):
    with pytest.raises(ab.InputError, match="index from 0 to 1199"):
        prediction.explain(row=row)


@pytest.fixture(scope="module")
def rubin_model():
    return ab.fit(to_rubin_schema(simulate_catalogue(1000, 1)), **TPZ)


def test_catalogue_with_all_nan_ebv_is_refused(rubin_model):
    table = to_rubin_schema(simulate_catalogue(300, 2)) | {"ebv": np.full(300, np.nan)}
    for call in (rubin_model.predict, rubin_model.adapt, functools.partial(ab.fit, **TPZ)):
        with pytest.raises(ab.InputError, match=r"'ebv'.*no usable E.*ebv_col to none"):
            call(table)


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_file_list_with_ebv_in_one_file_is_refused_in_any_order(rubin_model, order):
    pd.DataFrame(to_rubin_schema(drop_redshifts(simulate_catalogue(300, 2)))).to_parquet("a.parquet")
    pd.DataFrame(to_rubin_schema(drop_redshifts(simulate_catalogue(300, 3)), np.full(300, 0.1))).to_parquet("b.parquet")
    Path("survey.files").write_text("".join(f"{name}.parquet\n" for name in order))
    with pytest.raises(ab.InputError, match=r"b.parquet is dereddened by its column 'ebv', but a.parquet lacks"):
        rubin_model.adapt("survey.files")


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_file_list_with_flags_in_one_file_uses_them_in_any_order(rubin_model, order):
    table = to_rubin_schema(simulate_catalogue(50, 2))
    pd.DataFrame(drop_columns(table, "g_gaapFlux_flag", "redshift")).to_parquet("a.parquet")
    pd.DataFrame(replace_cells(table, 5, g_gaapFlux_flag=True)).to_parquet("b.parquet")
    Path("survey.files").write_text("".join(f"{name}.parquet\n" for name in order))
    prediction = rubin_model.predict("survey.files")
    assert np.flatnonzero(has_flag(prediction["flags"], Flag.NOT_OBSERVED)).tolist() == [50 * order.index("b") + 5]
    assert np.isfinite(prediction["redshift"]).sum() == 50


FILE_WRITERS = {
    "survey.parquet": lambda table, path: pd.DataFrame(table).to_parquet(path),
    "survey.csv.gz": lambda table, path: pd.DataFrame(table).to_csv(path, index=False),
    "survey.fits": lambda table, path: Table(table).write(path),
    "survey.hdf5": lambda table, path: write_hdf5_table(path, table),
}


@pytest.mark.parametrize("name", FILE_WRITERS)
def test_predict_with_url_matches_local_file(tpz, galaxies, name):
    FILE_WRITERS[name](galaxies, name)
    fsspec.filesystem("memory").put(name, f"/catalogues/{name}")
    for url in (f"memory://catalogues/{name}", Path(name).absolute().as_uri()):
        np.testing.assert_array_equal(tpz.predict(url)["yvals"], tpz.predict(name)["yvals"])


@pytest.mark.parametrize(("url", "message"), [("memory://absent.fits", "no file"), ("unknown://a.fits", "URL")])
def test_predict_with_unreadable_url_is_refused(tpz, url, message):
    with pytest.raises(ab.InputError, match=message):
        tpz.predict(url)


def test_command_with_http_urls_trains_and_predicts(command, train, galaxies, http_root):
    pd.DataFrame(copy_rows(train, slice(500))).to_csv("train.csv", index=False)
    pd.DataFrame(galaxies).to_parquet("survey.parquet")
    assert command(f"--train={http_root}/train.csv", f"--apply={http_root}/survey.parquet", *SMALL_MODEL_FLAGS) == 0
    expected = ab.load("out").predict("survey.parquet").to_pandas()
    pd.testing.assert_frame_equal(pd.read_parquet("out/photoz.parquet"), expected)
