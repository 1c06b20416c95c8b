"""Every supported catalogue format gives identical results, and malformed input raises an `InputError`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from astropy import units
from astropy.table import QTable, Table
from helpers import (
    BAND_COLUMNS,
    ERROR_COLUMNS,
    assert_columns_equal,
    copy_rows,
    make_quiet_stage,
    replace_cells,
    write_hdf5_table,
)
from pyarrow import parquet

from rail.afterburner.errors import InputError
from rail.afterburner_stages import CatalogueConverter, TPZEstimator, TPZInformer


@pytest.fixture
def table(survey):
    rows = replace_cells(copy_rows(survey, slice(60)), [3, 40], mag_g_lsst=np.nan)
    return {name: rows[name].astype(float) for name in (*BAND_COLUMNS, *ERROR_COLUMNS, "redshift")} | {
        "id": rows["id"] + 2**60
    }


def format_csv(table, **options):
    return pd.DataFrame(table).to_csv(index=False, **options)


TABLE_CONVERTERS = {
    "nested dict": lambda table: {"photometry": table},
    "lists": lambda table: {name: column.tolist() for name, column in table.items()},
    "DataFrame": lambda table: pd.DataFrame(table, index=np.arange(60)[::-1] * 2),
    "indexed by id": lambda table: pd.DataFrame(table).set_index("id"),
    "nullable": lambda table: pd.DataFrame(table).convert_dtypes(),
    "astropy": Table,
    "arrow": pa.table,
    "records": lambda table: pd.DataFrame(table).to_records(index=False),
}
FILE_WRITERS = {
    "grouped.hdf5": lambda table, path: write_hdf5_table(path, table),
    "flat.hdf5": lambda table, path: write_hdf5_table(path, table, ""),
    "other group.h5": lambda table, path: write_hdf5_table(path, table, "galaxies"),
    "astropy.hdf5": lambda table, path: Table(table).write(path, path="data"),
    "pandas.h5": lambda table, path: pd.DataFrame(table).to_hdf(path, key="frame"),
    "pandas table.h5": lambda table, path: pd.DataFrame(table).to_hdf(path, key="frame", format="table"),
    "pandas.pq": lambda table, path: pd.DataFrame(table).to_parquet(path),
    "row groups.parquet": lambda table, path: parquet.write_table(pa.table(table), path, row_group_size=7),
    "table.fits": lambda table, path: Table(table).write(path),
    "TABLE.FIT": lambda table, path: Table(table).write(path, format="fits"),
    "table.ecsv": lambda table, path: Table(table).write(path),
    "empty cells.csv": lambda table, path: path.write_text(format_csv(table)),
    "windows.csv": lambda table, path: path.write_bytes(
        b"\xef\xbb\xbf" + format_csv(table, lineterminator="\r\n\r\n").encode()
    ),
    "blank rows.csv": lambda table, path: path.write_text(
        "# " + format_csv(table) + "  \n" + "," * (len(table) - 1) + "\n"
    ),
    "table.tsv": lambda table, path: path.write_text(format_csv(table, sep="\t")),
    "header.txt": lambda table, path: path.write_text(format_csv(table, sep=" ", na_rep="nan")),
    "comment.dat": lambda table, path: path.write_text("# " + format_csv(table, sep="\t", na_rep="nan") + "\n\n"),
}


@pytest.mark.parametrize("table_type", TABLE_CONVERTERS)
def test_estimate_with_each_in_memory_table_type_matches_dict_input(estimate, table, table_type):
    assert_columns_equal(estimate(table), estimate(TABLE_CONVERTERS[table_type](table)))


@pytest.mark.parametrize("name", FILE_WRITERS)
def test_estimate_with_each_file_format_matches_dict_input(estimate, table, name):
    FILE_WRITERS[name](table, Path(name))
    assert_columns_equal(estimate(table), estimate(Path(name)))
    FILE_WRITERS[name](copy_rows(table, slice(0)), Path(f"empty {name}"))
    if "pandas table" not in name:  # pandas stores no dataset for an empty frame with format="table".
        assert estimate(f"empty {name}").npdf == 0


@pytest.mark.parametrize("block_bytes", [1, 2000])
def test_estimate_with_chunks_crossing_fits_blocks_matches_dict_input(estimate, table, monkeypatch, block_bytes):
    monkeypatch.setattr("rail.afterburner.io.fits.FITS_BLOCK_BYTES", block_bytes)
    Table(table).write("table.fits")
    assert_columns_equal(estimate(table), estimate("table.fits"))


def test_estimate_with_file_list_matches_single_table(estimate, table):
    for index, rows in enumerate((slice(10), slice(10, 10), slice(10, 50), slice(50, 60))):
        pd.DataFrame(copy_rows(table, rows)).to_parquet(f"{index}.pq")
    Path("all.files").write_text("0.pq\n1.pq\n2.pq\n3.pq\n")
    assert_columns_equal(estimate(table), estimate("all.files"))


def test_estimate_with_nonstandard_text_file_requires_format_options(estimate, table):
    Path("semicolons.csv").write_text(format_csv(table, sep=";"))
    with pytest.raises(InputError, match="read as a single column: for a text file, check separator"):
        estimate("semicolons.csv")
    assert_columns_equal(estimate(table), estimate("semicolons.csv", separator=";"))
    Path("headerless.train").write_text("# A title\n" + format_csv(table, sep=" ", header=False, na_rep="nan"))
    with pytest.raises(InputError, match="Set file_format"):
        estimate("headerless.train")
    assert_columns_equal(estimate(table), estimate("headerless.train", file_format="text", column_names=list(table)))


@pytest.mark.parametrize(("name", "separator"), [("short.csv", ","), ("short.txt", " ")])
def test_estimate_with_header_missing_one_name_raises_input_error(estimate, table, name, separator):
    header, rows = format_csv(table, sep=separator, na_rep="nan").split("\n", 1)
    Path(name).write_text(f"{header.rsplit(separator, 1)[0]}\n{rows}")
    with pytest.raises(InputError, match=f"{name}.*column_names"):
        estimate(name)


def test_estimate_with_malformed_table_raises_input_error_naming_cause(estimate, table):
    write_hdf5_table("complete.hdf5", table)
    Path("truncated.hdf5").write_bytes(Path("complete.hdf5").read_bytes()[:3000])
    sources_by_message = {
        "Cannot read truncated.hdf5": "truncated.hdf5",
        "There is no file missing.fits": "missing.fits",
        "'mag_r_lsst' of the input table has 59 rows": table | {"mag_r_lsst": table["mag_r_lsst"][1:]},
        "'mag_r_lsst' of the input table must hold numbers": table | {"mag_r_lsst": np.array(["24,1"] * 60)},
        "'mag_r_lsst' of the input table holds vectors": table | {"mag_r_lsst": np.ones((60, 2))},
        "several columns that match": {name.replace("mag_r", "MAG_R"): column for name, column in table.items()}
        | {"Mag_R_lsst": table["id"]},
        "'id' of the input table has empty cells": pa.table(table | {"id": [None] + ["a"] * 59}),
        "Set hdf5_groupname to one of a, b": {"a": table, "b": table},
    }
    for message, source in sources_by_message.items():
        with pytest.raises(InputError, match=message):
            estimate(source)


def test_estimate_with_flux_units_in_table_uses_them_before_and_after_conversion(estimate, table):
    fluxes = QTable(table)
    for band, error in zip(BAND_COLUMNS, ERROR_COLUMNS, strict=True):
        fluxes[band] = np.where(table[band] == 99, -0.01, 10 ** (0.4 * (23.9 - table[band]))) * units.uJy
        fluxes[error] = np.abs(fluxes[band]) * table[error] / 1.0857
    fluxes.write("fluxes.fits")
    converted = make_quiet_stage(CatalogueConverter, output_mode="default").create("fluxes.fits")
    for source in (fluxes, "fluxes.fits", converted.path, converted.data):
        np.testing.assert_allclose(estimate(source).ancil["zmean"], estimate(table).ancil["zmean"], atol=0.01)


def test_estimate_with_nan_as_nondetect_val_is_equal_across_formats(train, table):
    model = make_quiet_stage(TPZInformer, n_trees=5, nondetect_val=np.nan).inform(train)
    expected = make_quiet_stage(TPZEstimator, model=model).estimate(replace_cells(table, [3, 40], mag_g_lsst=99)).data
    for name in ("pandas.pq", "table.fits", "empty cells.csv"):
        FILE_WRITERS[name](table, Path(name))
        assert_columns_equal(expected, make_quiet_stage(TPZEstimator, model=model).estimate(name).data)
    assert_columns_equal(expected, make_quiet_stage(TPZEstimator, model=model).estimate(Table.read("table.fits")).data)


def test_inform_with_bands_differing_only_in_case_requires_distinct_columns(train):
    table = {"y": train[BAND_COLUMNS[4]], "Y": train[BAND_COLUMNS[5]], "redshift": train["redshift"]}
    informer = make_quiet_stage(TPZInformer, bands=["y", "Y"], err_bands=[], n_trees=2)
    assert informer.inform(table).data.features.names == ("y", "Y", "y - Y")
    del table["Y"]
    with pytest.raises(InputError, match="one column for two of y, Y"):
        informer.inform(table)
