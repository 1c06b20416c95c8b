"""Interpretation of masks, nulls, units, sentinel values and column names in input tables."""

import bz2
import gzip
import pickle
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import yaml
from astropy.io import fits
from astropy.table import MaskedColumn, Table
from helpers import (
    BAND_COLUMNS,
    ERROR_COLUMNS,
    REPOSITORY_ROOT,
    SMALL_OPTIONS_BY_STAGE,
    assert_columns_equal,
    assert_predictions_close,
    copy_rows,
    drop_columns,
    has_flag,
    make_quiet_stage,
    make_small_stage_flags,
    read_stage_output,
    replace_cells,
    run_pipeline_in_process,
    to_flux_table,
    write_hdf5_table,
)

from rail.afterburner import load
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner_stages import CatalogueConverter, SEDMatchCreator, TPZInformer

ALL_ROWS = slice(None)
ASTROPY_WRITERS = {
    "table.parquet": {},
    "table.hdf5": {"path": "data", "serialize_meta": True},
    "table.fits": {"serialize_method": "data_mask"},
    "table.ecsv": {},
}


@pytest.fixture
def table(survey):
    return {
        name: survey[name][:60].astype(int if name == "id" else float) for name in (*BAND_COLUMNS, *ERROR_COLUMNS, "id")
    }


def attach_units(table, band_unit, error_unit=None):
    table = Table(table)
    for band, error in zip(BAND_COLUMNS, ERROR_COLUMNS, strict=True):
        table[band].unit, table[error].unit = band_unit, band_unit if error_unit is None else error_unit
    return table


def transform_columns(table, names, transform):
    return table | {name: transform(table[name]) for name in names}


@pytest.mark.parametrize("name", ASTROPY_WRITERS)
def test_stages_with_astropy_masks_treat_bands_and_redshifts_as_missing(estimate, train, table, name):
    training_table, redshift_mask = Table(copy_rows(train, slice(300))), np.arange(300) % 3 == 0
    training_table["redshift"] = MaskedColumn(
        np.where(redshift_mask, 2.5, training_table["redshift"]), mask=redshift_mask
    )
    training_table[BAND_COLUMNS[1]] = MaskedColumn(training_table[BAND_COLUMNS[1]], mask=np.arange(300) % 7 == 0)
    training_table.write(name, **ASTROPY_WRITERS[name])
    from_file, in_memory = (
        make_quiet_stage(TPZInformer, n_trees=3).inform(source).data for source in (name, training_table)
    )
    assert repr(from_file).startswith("TPZ model, trained on 200 galaxies")
    assert_columns_equal(estimate(table, model=from_file), estimate(table, model=in_memory))
    np.testing.assert_array_equal(has_flag(estimate(name).ancil["flags"], Flag.NOT_OBSERVED), np.arange(300) % 7 == 0)


@pytest.mark.parametrize(("scale", "offset"), [(0.001, 0), (0.001, 20), (1, 5)])
def test_estimator_with_null_in_scaled_fits_column_treats_band_as_unobserved(estimate, table, scale, offset):
    stored_values = np.rint((table[BAND_COLUMNS[3]] - offset) / scale).astype(np.int16)
    stored_values[:5] = 32767
    hdu = fits.table_to_hdu(Table({BAND_COLUMNS[3]: stored_values} | drop_columns(table, BAND_COLUMNS[3])))
    hdu.writeto("scaled.fits")
    for key, value in {"TSCAL1": scale, "TZERO1": offset, "TNULL1": 32767}.items():
        fits.setval("scaled.fits", key, value=value, ext=1)
    expected_table = replace_cells(
        table | {BAND_COLUMNS[3]: stored_values * float(scale) + offset}, slice(5), **{BAND_COLUMNS[3]: -99}
    )
    # With a scale of 1 the magnitudes are integers, which the domain check refuses.
    assert_columns_equal(estimate("scaled.fits", insist=True), estimate(expected_table, insist=True))


def test_estimator_with_blanks_and_nulls_in_ascii_fits_table_reads_nan(estimate, table):
    table = {name: column.round(4) for name, column in drop_columns(table, "id").items()}
    table["redshift"] = np.append([7.777, 8.888], np.ones(58))
    fits_columns = [
        fits.Column(name, "F9.4", array=column, null="8.8880", ascii=True) for name, column in table.items()
    ]
    fits.TableHDU.from_columns(fits_columns).writeto("text.fits")
    Path("text.fits").write_bytes(Path("text.fits").read_bytes().replace(b"7.7770", b"      "))
    assert_columns_equal(estimate("text.fits"), estimate(replace_cells(table, slice(2), redshift=np.nan)))


@pytest.mark.parametrize("name", ASTROPY_WRITERS)
def test_estimator_with_astropy_file_units_overrides_model_unit(estimate, train, table, name):
    model = (
        make_quiet_stage(TPZInformer, n_trees=5, unit="nJy").inform(to_flux_table(copy_rows(train, slice(500)))).data
    )
    expected = estimate(to_flux_table(table), model=model)
    for source in (attach_units(to_flux_table(table, 23.9), "uJy"), attach_units(table, "mag")):
        source.write(name, **ASTROPY_WRITERS[name], overwrite=True)
        assert_predictions_close(estimate(name, model=model), expected)


@pytest.mark.parametrize(
    ("unit", "zero_point"),
    [
        ("microJy", 23.9),
        ("muJy", 23.9),
        ("njy", 31.4),
        ("nanomaggies", 22.5),
        ("mJy", 16.4),
        ("1e-32 W / (m2 Hz)", 23.9),
        ("10**-7 Jy", 26.4),
        ("erg/s/cm2/Hz", -48.6),
    ],
)
def test_estimator_with_flux_unit_alias_matches_njy_input(estimate, table, unit, zero_point):
    with h5py.File(write_hdf5_table("flux.hdf5", to_flux_table(table, zero_point)), "r+") as file:
        for name in (*BAND_COLUMNS, *ERROR_COLUMNS):
            file["photometry"][name].attrs["unit"] = np.bytes_(unit)
    assert_predictions_close(estimate("flux.hdf5"), estimate(to_flux_table(table), unit="nJy"))


@pytest.mark.parametrize("unit", ["AB", "AB mag", "mag(AB)", "ABmag", "Magnitudes"])
def test_estimator_with_magnitude_unit_alias_matches_mag_option(estimate, train, table, unit):
    model = (
        make_quiet_stage(TPZInformer, n_trees=5, unit="nJy").inform(to_flux_table(copy_rows(train, slice(300)))).data
    )
    assert_columns_equal(estimate(attach_units(table, unit, ""), model=model), estimate(table, model=model, unit="mag"))


@pytest.mark.parametrize("applier", ["refiner"], indirect=True)  # The refiner uses the error columns.
def test_refiner_with_separate_error_unit_converts_errors(applier, table):
    flux = to_flux_table(table, 22.5)
    cases = [
        (table, attach_units(transform_columns(table, ERROR_COLUMNS, lambda error: 1000 * error), "mag", "mmag")),
        *(
            (
                attach_units(flux, "nanomaggy"),
                attach_units(transform_columns(flux, ERROR_COLUMNS, lambda error: error**-2), "nanomaggy", unit),
            )
            for unit in ("nanomaggy^-2", "1/nanomaggies**2", "nmgy-2")
        ),
        (
            attach_units(flux, "uJy"),
            attach_units(transform_columns(flux, ERROR_COLUMNS, lambda error: 1000 * error), "uJy", "nJy"),
        ),
    ]
    for reference_table, converted_table in cases:
        assert_predictions_close(applier(converted_table), applier(reference_table))


@pytest.mark.parametrize("unit", ["ADU", "mag(Vega)", "Vega mag", "mag / arcsec2", "erg / (s cm2 Angstrom)"])
def test_estimator_with_unknown_unit_raises_input_error_unless_overridden(estimate, table, unit):
    annotated_table = attach_units(table, unit)
    with pytest.raises(InputError, match="which is not a recognised unit of AB magnitude") as exception_info:
        estimate(annotated_table)
    assert str(annotated_table[BAND_COLUMNS[0]].unit) in str(exception_info.value)
    assert_columns_equal(estimate(annotated_table, unit="mag"), estimate(table))


def test_estimator_with_magnitudes_as_fluxes_raises_input_error(estimate, table):
    with pytest.raises(InputError, match="read as fluxes, but look like magnitudes"):
        estimate(table, unit="nJy")


def test_file_list_with_mixed_units_is_accepted_by_estimator_and_rejected_by_converter(estimate, table):
    parts = [(to_flux_table(table), "nJy"), (to_flux_table(table, 23.9), "uJy"), (table, "mag")]
    for index, (values, unit) in enumerate(parts):
        attach_units(copy_rows(values, slice(20 * index, 20 * index + 20)), unit).write(f"{index}.fits")
    Path("mixed.files").write_text("0.fits\n1.fits\n2.fits\n")
    assert_predictions_close(estimate("mixed.files"), estimate(table))
    with pytest.raises(InputError, match="in several units"):
        make_quiet_stage(CatalogueConverter).create("mixed.files")


@pytest.mark.parametrize(
    ("flux", "error"), [(0, -99), (0, np.inf), (0, np.nan), (0, 0), (-100, -100), (-999, -999), (-9999, -9999)]
)
def test_estimator_with_sentinel_flux_sets_not_observed_flag(estimate, table, flux, error):
    sentinel_table = replace_cells(to_flux_table(table), ALL_ROWS, **{BAND_COLUMNS[2]: flux, ERROR_COLUMNS[2]: error})
    output = estimate(sentinel_table, unit="nJy")
    assert has_flag(output.ancil["flags"], Flag.NOT_OBSERVED).all()
    assert_columns_equal(
        output, estimate(replace_cells(sentinel_table, ALL_ROWS, **{BAND_COLUMNS[2]: np.nan}), unit="nJy")
    )


def test_estimator_with_zero_flux_and_valid_error_sets_non_detection_flag(estimate, table):
    flags = estimate(
        replace_cells(to_flux_table(table), ALL_ROWS, **{BAND_COLUMNS[0]: 0, ERROR_COLUMNS[0]: 50}), unit="nJy"
    ).ancil["flags"]
    assert has_flag(flags, Flag.NON_DETECTION).all()
    assert not has_flag(flags, Flag.NOT_OBSERVED).any()


def test_estimator_with_numbered_header_reads_full_column_names(estimate, table):
    extended_table = {f"{BAND_COLUMNS[1]}+": table[BAND_COLUMNS[1]] - 0.5} | table
    header = "".join(f"# {number:2} {name}\n" for number, name in enumerate(extended_table, start=1))
    Path("numbered.cat").write_text(header + pd.DataFrame(extended_table).to_csv(sep=" ", header=False, index=False))
    assert_columns_equal(estimate("numbered.cat"), estimate(table))


@pytest.mark.parametrize("header_prefix", ["", "#", "# "])
def test_estimator_with_csv_comment_lines_skips_them(estimate, table, header_prefix):
    text = pd.DataFrame(table).to_csv(index=False)
    Path("table.csv").write_text(f"# exported today, by a script\n#\n{header_prefix}{text}# the end\n")
    assert_columns_equal(estimate("table.csv"), estimate(table))


@pytest.mark.parametrize("name", ["table.csv", "table.fits", "table.ecsv"])
@pytest.mark.parametrize(("suffix", "compression_module"), [(".gz", gzip), (".bz2", bz2)])
def test_estimator_with_compressed_file_matches_in_memory_table(estimate, table, name, suffix, compression_module):
    Table(table).write(name)
    Path(name + suffix).write_bytes(compression_module.compress(Path(name).read_bytes()))
    assert_columns_equal(estimate(name + suffix), estimate(table))


def test_estimator_with_ecsv_content_in_csv_file_reads_units(estimate, table):
    attach_units(to_flux_table(table), "nJy").write("table.csv", format="ascii.ecsv", delimiter=",")
    assert_predictions_close(estimate("table.csv"), estimate(table))


@pytest.mark.parametrize("name", ["table.csv", "table.txt", "table.ecsv"])
@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_estimator_with_non_utf8_file_raises_input_error(estimate, table, name, encoding):
    Path(name).write_text("# Größe\n" + pd.DataFrame(table).to_csv(index=False), encoding)
    with pytest.raises(InputError, match=f"The encoding of {name} is not UTF-8"):
        estimate(name)


def test_estimator_with_multiple_fits_tables_reads_table_selected_by_fits_table(estimate, table):
    hdus = [fits.table_to_hdu(Table(columns)) for columns in ({"Field Header Card": ["END"]}, table)]
    hdus[0].name, hdus[1].name = "LDAC_IMHEAD", "LDAC_OBJECTS"
    fits.HDUList([fits.PrimaryHDU(), *hdus]).writeto("ldac.fits")
    for options in ({}, {"fits_table": "OBJECTS"}):
        with pytest.raises(InputError, match=r"1 \(LDAC_IMHEAD\), 2 \(LDAC_OBJECTS\)") as exception_info:
            estimate("ldac.fits", **options)
        assert "fits_table" in str(exception_info.value)
    for table_selector in ("ldac_objects", 2):
        assert_columns_equal(estimate("ldac.fits", fits_table=table_selector), estimate(table))


SURVEY_COLUMN_NAMES = {name: f"custom_{name}" for name in (*BAND_COLUMNS[1:], *ERROR_COLUMNS[1:])} | {
    BAND_COLUMNS[0]: None
}


def to_survey_schema(table):
    """Convert `table` to nJy under `SURVEY_COLUMN_NAMES`, with no u band and the sentinel −1 in 9 rows of y."""
    fluxes = drop_columns(to_flux_table(table), BAND_COLUMNS[0], ERROR_COLUMNS[0])
    fluxes[BAND_COLUMNS[5]][:9] = -1
    return {SURVEY_COLUMN_NAMES.get(name, name): column for name, column in fluxes.items()}


def to_standard_schema(table):
    return replace_cells(replace_cells(table, ALL_ROWS, **{BAND_COLUMNS[0]: -99}), slice(9), **{BAND_COLUMNS[5]: -99})


def test_applier_with_custom_survey_schema_matches_standard_schema(applier, survey):
    table = copy_rows(survey, slice(60))
    survey_options = {"band_columns": SURVEY_COLUMN_NAMES, "for_survey": {"unit": "nJy", "nonobserved_val": -1}}
    assert_predictions_close(applier(to_survey_schema(table), **survey_options), applier(to_standard_schema(table)))


def test_estimator_with_custom_survey_schema_requires_valid_band_columns(estimate, table):
    survey_table = to_survey_schema(table)
    for options in ({}, {"bands": [SURVEY_COLUMN_NAMES[band] for band in BAND_COLUMNS[1:]], "err_bands": []}):
        with pytest.raises(InputError, match="band_columns"):
            estimate(survey_table, **options)
    assert_predictions_close(
        estimate(survey_table, band_columns=SURVEY_COLUMN_NAMES, unit="nJy", nonobserved_val=-1),
        estimate(to_standard_schema(table)),
    )
    with pytest.raises(InputError, match="band_columns names 'u', which is not among"):
        estimate(survey_table, band_columns={"u": None})


def test_sed_match_with_custom_survey_schema_outputs_training_schema(train, table):
    survey_options = {"band_columns": SURVEY_COLUMN_NAMES, "for_survey": {"unit": "nJy", "nonobserved_val": -1}}
    matched_table = (
        make_quiet_stage(SEDMatchCreator, preset="paper", **survey_options)
        .sample(train, to_survey_schema(table))
        .data["photometry"]
    )
    assert (matched_table[BAND_COLUMNS[0]] == -99).all()
    assert np.median(np.abs(matched_table[BAND_COLUMNS[3]] - table[BAND_COLUMNS[3]])) < 0.1


def test_command_and_pipeline_with_survey_options_apply_them_to_survey_only(command, estimate, train, table):
    files = {
        "train": write_hdf5_table("train.hdf5", copy_rows(train, slice(400))),
        "apply": write_hdf5_table("survey.hdf5", to_survey_schema(table)),
    }
    survey_options = {"band_columns": SURVEY_COLUMN_NAMES, "for_survey": {"unit": "nJy", "nonobserved_val": -1}}
    flags = [f"--{name.replace('_', '-')}={yaml.safe_dump(value)}" for name, value in survey_options.items()]
    flags += [f"--{tag}={file}" for tag, file in files.items()]
    assert command(*flags, *make_small_stage_flags("tpz_inform", "refiner_inform", "nnc_inform")) == 0
    assert_predictions_close(read_stage_output("out/pz.hdf5"), load("out").predict(to_standard_schema(table)).columns)

    Path("config.yaml").write_text(yaml.safe_dump(SMALL_OPTIONS_BY_STAGE | {"global": survey_options}))
    inputs = (f"inputs.{tag}={file}" for tag, file in files.items())
    run_pipeline_in_process(REPOSITORY_ROOT / "pipelines/tpz_nnc.yaml", "config=config.yaml", "output_dir=.", *inputs)
    assert_predictions_close(read_stage_output("pz.hdf5"), estimate(to_standard_schema(table), model="out/model.npz"))
    expected = estimate("adapted.hdf5", model="out/model.npz")
    assert_columns_equal(read_stage_output("tpz_train_pz.hdf5"), expected)


class UnpicklingProbe:
    """Creates the file `ran` when unpickled."""

    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


@pytest.mark.parametrize("layout", ["fixed", "table"])
def test_estimator_with_pickle_in_pandas_hdf5_never_unpickles_it(estimate, table, layout):
    frame, pickled_probe = (
        pd.DataFrame(table | {"id": [f"g{row}" for row in range(60)]}),
        pickle.dumps(UnpicklingProbe(), 0),
    )
    frame.to_hdf("frame.h5", key="frame", format=layout)
    with h5py.File("frame.h5", "r+") as file:
        for node in (file, file["frame"], *file["frame"].values()):
            node.attrs["note"] = np.bytes_(pickled_probe)
    assert_columns_equal(estimate("frame.h5"), estimate(frame))
    if layout == "table":
        with h5py.File("frame.h5", "r+") as file:
            file["frame"].attrs["values_cols"] = np.bytes_(pickled_probe)
        with pytest.raises(InputError, match="to_parquet"):
            estimate("frame.h5")
    else:
        frame.assign(note=[UnpicklingProbe()] * 60).to_hdf("frame.h5", key="frame", mode="w")
        assert_columns_equal(estimate("frame.h5"), estimate(frame))
    assert not Path("ran").exists()
