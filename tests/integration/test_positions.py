"""Positions under their usual names and units, and lists of spectra that are matched by them or by id."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from astropy.table import Table
from helpers import copy_rows, drop_columns, has_flag, make_quiet_stage, replace_cells
from simulation import BAND_OPTIONS, drop_redshifts, simulate_catalogue

import rail.afterburner as ab
from rail.afterburner.flags import Flag
from rail.afterburner_stages import CatalogueConverter


def rename_positions(table, ra_name, dec_name):
    return drop_columns(table, "ra", "dec") | {ra_name: table["ra"], dec_name: table["dec"]}


@pytest.fixture(scope="module")
def patchy_survey():
    """The eastern half has an offset in r, which only a map of zero points corrects."""
    return drop_redshifts(simulate_catalogue(8000, 2, offsets=lambda ra, dec: np.outer(ra > 150.5, [0, 0, 0.3, 0, 0])))


@pytest.fixture(scope="module")
def unadapted_model():
    return ab.fit(simulate_catalogue(3000, 1), method="tpz", n_trees=10, **BAND_OPTIONS)


@pytest.fixture(scope="module")
def mapped_model(unadapted_model, patchy_survey):
    model = unadapted_model.adapt(patchy_survey)
    assert len(model.adaptation.survey_zero_points.sky_partition) > 1
    return model


@pytest.mark.parametrize("names", [("ALPHA_J2000", "DELTA_J2000"), ("RAJ2000", "DEJ2000"), ("RA_ICRS", "DE_ICRS")])
def test_predict_with_usual_position_names_uses_zero_point_map(mapped_model, patchy_survey, names):
    prediction = mapped_model.predict(rename_positions(patchy_survey, *names))
    np.testing.assert_array_equal(prediction["yvals"], mapped_model.predict(patchy_survey)["yvals"])
    np.testing.assert_array_equal(prediction[names[0]], patchy_survey["ra"])


@pytest.mark.parametrize("cell", ["--", "unknown", ""])
def test_adapt_with_one_unreadable_position_flags_only_that_row(unadapted_model, mapped_model, patchy_survey, cell):
    frame = pd.DataFrame(patchy_survey).astype({"ra": object})
    frame.loc[0, "ra"] = cell
    frame.to_csv("survey.csv", index=False)
    assert len(unadapted_model.adapt("survey.csv").adaptation.survey_zero_points.sky_partition) > 1
    prediction = mapped_model.predict("survey.csv")
    assert np.flatnonzero(has_flag(prediction["flags"], Flag.BAD_POSITION)).tolist() == [0]
    np.testing.assert_array_equal(prediction["yvals"][1:], mapped_model.predict(patchy_survey)["yvals"][1:])
    converted = make_quiet_stage(CatalogueConverter, hdf5_groupname="").create("survey.csv").data
    np.testing.assert_array_equal(converted["ra"], [np.nan, *patchy_survey["ra"][1:]])


def test_predict_without_map_flags_missing_position_and_keeps_confidence(chain, survey, prediction):
    result = chain.predict(replace_cells(survey, 3, ra=np.nan))
    assert np.flatnonzero(has_flag(result["flags"], Flag.BAD_POSITION)).tolist() == [3]
    np.testing.assert_array_equal(result["confidence"], prediction["confidence"])
    np.testing.assert_array_equal(result["selected"], prediction["selected"])


def test_run_without_positions_reports_it(unadapted_model, mapped_model, patchy_survey, capsys):
    west = copy_rows(patchy_survey, patchy_survey["ra"] < 150.5)
    unadapted_model.adapt(drop_columns(west, "ra", "dec"))
    assert "No positions were found in the survey table" in capsys.readouterr().err
    unadapted_model.predict(rename_positions(west, "ra_stack", "dec_stack"), progress=False)
    assert "It has 'ra_stack', 'dec_stack'. Name their columns with ra_col" in capsys.readouterr().err
    mapped_model.predict(drop_columns(patchy_survey, "ra", "dec"), progress=False, insist=True)
    assert "map of zero points is replaced by its mean" in capsys.readouterr().err


@pytest.fixture(scope="module")
def objects():
    return drop_columns(simulate_catalogue(300, 1), "object_id") | {"id": np.arange(300)}


def match_rows(objects, spectra, **options):
    return ab.match_redshifts(objects, spectra, **BAND_OPTIONS, **options).outcomes["object_row"].tolist()


@pytest.mark.parametrize(("unit", "degrees"), [("rad", 180 / np.pi), ("h", 15), ("arcsec", 1 / 3600)])
@pytest.mark.parametrize("suffix", ["fits", "ecsv", "parquet"])
def test_positions_with_stated_unit_are_converted(unadapted_model, objects, unit, degrees, suffix):
    table = Table(
        drop_redshifts(objects) | {name: objects[name] / degrees for name in ("ra", "dec")},
        units={"ra": unit, "dec": unit},
    )
    table.write(path := f"objects.{suffix}")
    spectra = {name: objects[name][[7, 3]] for name in ("ra", "dec", "redshift")}
    assert match_rows(path, spectra) == [7, 3]
    np.testing.assert_allclose(unadapted_model.predict(path)["ra"], objects["ra"])


def test_positions_with_unit_that_is_no_angle_are_refused(unadapted_model, objects):
    with pytest.raises(ab.InputError, match=r"'ra'.*'pix'.*unit of angle"):
        unadapted_model.predict(Table(objects, units={"ra": "pix", "dec": "pix"}))


def test_file_list_with_differing_position_columns_reads_each_file(mapped_model, patchy_survey):
    parts = [copy_rows(patchy_survey, rows) for rows in (slice(10), slice(10, 4000), slice(4000, None))]
    parts[0], parts[1] = drop_columns(parts[0], "ra", "dec"), rename_positions(parts[1], "RAJ2000", "DEJ2000")
    for index, part in enumerate(parts):
        pd.DataFrame(part).to_parquet(f"{index}.parquet")
    Path("survey.files").write_text("0.parquet\n1.parquet\n2.parquet\n")
    prediction = mapped_model.predict("survey.files")
    assert np.flatnonzero(has_flag(prediction["flags"], Flag.BAD_POSITION)).tolist() == list(range(10))
    np.testing.assert_array_equal(prediction["yvals"][10:], mapped_model.predict(patchy_survey)["yvals"][10:])


def test_match_with_row_number_ids_uses_position_or_is_refused(objects):
    rows = [9, 4, 250]
    spectra = {name: objects[name][rows] for name in ("ra", "dec", "redshift")} | {"id": np.arange(3)}
    assert match_rows(drop_redshifts(objects), rename_positions(spectra, "RAJ2000", "DEJ2000")) == rows
    for names, message in ((("ra_spec", "dec_spec"), "It has 'ra_spec'"), (("x", "y"), "only numbers its rows")):
        with pytest.raises(ab.InputError, match=f"{message}.*match_by: id"):
            match_rows(drop_redshifts(objects), rename_positions(spectra, *names))
    unknown = rename_positions(spectra, "x", "y")
    assert match_rows(drop_redshifts(objects), unknown, for_redshifts={"ra_col": "x", "dec_col": "y"}) == rows
    assert match_rows(drop_redshifts(objects), unknown, match_by="id") == [0, 1, 2]


@pytest.mark.parametrize(("object_dtype", "list_dtype"), [("int64", "uint64"), ("uint64", "int64"), ("uint64", "U")])
def test_match_with_large_ids_of_two_types_is_exact(objects, object_dtype, list_dtype):
    ids, rows = 6 * 10**17 + np.arange(300), list(range(299, 0, -3))
    spectra = {"id": ids[rows].astype(list_dtype), "redshift": objects["redshift"][rows]}
    assert match_rows(drop_redshifts(objects) | {"id": ids.astype(object_dtype)}, spectra) == rows


@pytest.mark.parametrize(("first_id", "dtype"), [(6 * 10**17, "float64"), (2 * 10**7, "float32")])
def test_match_with_rounded_float_ids_is_refused(objects, first_id, dtype):
    ids = first_id + np.arange(300)
    for object_ids, list_ids in ((ids, ids.astype(dtype)), (ids.astype(dtype), ids)):
        with pytest.raises(ab.InputError, match=f"holds ids as {dtype}.*rounds integers"):
            match_rows(drop_redshifts(objects) | {"id": object_ids}, {"id": list_ids, "redshift": objects["redshift"]})


def test_match_with_exact_float_ids_succeeds(objects):
    spectra = pd.DataFrame({"id": [8.0, 5.0], "redshift": [0.5, 0.6]})
    spectra.to_csv("spectra.csv", index=False)
    assert match_rows(drop_redshifts(objects), spectra) == match_rows(drop_redshifts(objects), "spectra.csv") == [8, 5]
