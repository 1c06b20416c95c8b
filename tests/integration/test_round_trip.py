"""Ids and carried columns keep their values through every input format and every output format."""

import warnings
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from astropy.io import fits
from astropy.table import Table
from helpers import BAND_COLUMNS, ERROR_COLUMNS, copy_rows, make_quiet_stage
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from pyarrow import csv, parquet

import rail.afterburner as ab
from rail.afterburner_stages import PhotozTableWriter

ROW_COUNT = 6
OUTPUT_FORMATS = ("parquet", "fits", "hdf5")


def generate_column(values, dtype, **options):
    return st.lists(values, min_size=ROW_COUNT, max_size=ROW_COUNT, **options).map(lambda cells: pa.array(cells, dtype))


def generate_integers(dtype):
    """astropy's own FITS writer takes 999999 for a null, so an input file cannot hold it."""
    limits, fill_value = np.iinfo(dtype), np.array(999_999).astype(dtype)
    return st.integers(limits.min, limits.max).filter(lambda value: value != fill_value)


TEXT = st.from_regex(r"0[0-9]{1,21}|gal[0-9]{1,3}|J[0-9]{2}[+,\"][A-Za-z0-9 ]{0,8}[a-z]", fullmatch=True)
ID_COLUMNS = st.one_of(
    generate_column(TEXT, "string", unique=True),
    *(generate_column(generate_integers(dtype), dtype, unique=True) for dtype in ("int32", "int64", "uint64")),
)
GENERATED_COLUMNS = st.fixed_dictionaries(
    {
        "id": ID_COLUMNS,
        "label": generate_column(st.none() | TEXT, "string"),
        "is_primary": generate_column(st.none() | st.booleans(), "bool"),
        "count": st.sampled_from(["uint8", "int16", "uint32", "int64", "uint64"]).flatmap(
            lambda dtype: generate_column(st.none() | st.just(99) | generate_integers(dtype), dtype)
        ),
        "size": generate_column(st.none() | st.floats(-1e9, 1e9, allow_subnormal=False), "float64"),
    }
)


def convert_to_astropy(table):
    columns = {}
    for name, column in zip(table.column_names, table.columns, strict=True):
        filler = {pa.string(): "", pa.bool_(): False}.get(column.type, 0)
        values = column.fill_null(filler).to_numpy()
        values = values.astype(str) if column.type == pa.string() else values
        columns[name] = np.ma.array(values, mask=column.is_null().to_numpy()) if column.null_count else values
    return Table(columns)


def convert_to_objects(table):
    return pd.DataFrame({name: pd.Series(cells, dtype=object) for name, cells in table.to_pydict().items()})


def write_file_list(table, path):
    for index, rows in enumerate((table[:2], table[2:])):
        parquet.write_table(rows, f"part{index}.parquet")
    Path(path).write_text("part0.parquet\npart1.parquet\n")


INPUT_WRITERS = {
    "survey.parquet": parquet.write_table,
    "survey.csv": csv.write_csv,
    "survey.files": write_file_list,
    "survey.fits": lambda table, path: convert_to_astropy(table).write(path, serialize_method="data_mask"),
    "survey.hdf5": lambda table, path: convert_to_astropy(table).write(path, path="data", serialize_meta=True),
    "survey.ecsv": lambda table, path: convert_to_astropy(table).write(path),
    "survey.txt": lambda table, path: convert_to_astropy(table).write(path, format="ascii.basic"),
    "pandas.h5": lambda table, path: convert_to_objects(table).to_hdf(path, key="survey/objects"),
}
IN_MEMORY_CONVERTERS = {
    "arrow": lambda table: table,
    "astropy": convert_to_astropy,
    "pandas": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "lists": lambda table: table.to_pydict(),
}


def read_table(path):
    """Read a flat table with its format's own library, as lists in which a null is None."""
    if path.endswith("parquet"):
        columns = parquet.read_table(path).to_pydict()
    elif path.endswith("fits"):
        table = Table.read(path)
        columns = {name: table[name].tolist() for name in table.colnames}
    else:
        with h5py.File(path) as file:
            columns = {
                name: np.ma.array(file[name][:], mask=file.get(f"{name}.mask", False)).tolist()
                for name in file
                if not name.endswith(".mask")
            }
    return {name: [normalize_cell(cell) for cell in cells] for name, cells in columns.items()}


def normalize_cell(cell):
    cell = cell.decode() if isinstance(cell, bytes) else cell
    return None if cell == "" or cell != cell else cell


@pytest.fixture(scope="module")
def photometry(survey):
    return {name: survey[name][:ROW_COUNT].astype(float) for name in (*BAND_COLUMNS, *ERROR_COLUMNS)}


def write_flat_table(source, model, path, carry_columns):
    options = {"carry_columns": carry_columns, "output_mode": "default", "output": path, "chunk_size": 2}
    make_quiet_stage(PhotozTableWriter, **options).tabulate(source, model.predict(source, chunk_size=2).to_qp())
    return read_table(path)


@pytest.mark.parametrize("input_name", [*INPUT_WRITERS, *IN_MEMORY_CONVERTERS])
@settings(max_examples=6, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(GENERATED_COLUMNS)
def test_flat_table_in_every_format_joins_back_to_input(tpz, photometry, input_name, columns):
    table = pa.table(columns | photometry)
    if input_name in INPUT_WRITERS:
        Path(source := input_name).unlink(missing_ok=True)
        with warnings.catch_warnings(action="ignore"):
            INPUT_WRITERS[input_name](table, input_name)
    else:
        source = IN_MEMORY_CONVERTERS[input_name](table)
    expected = {row["id"]: row for row in table.select(list(columns)).to_pylist()}
    for output_format in OUTPUT_FORMATS:
        written = write_flat_table(source, tpz, f"table.{output_format}", sorted(columns.keys() - {"id"}))
        rows = [dict(zip(columns, cells, strict=True)) for cells in zip(*map(written.get, columns), strict=True)]
        assert {row["id"]: row for row in rows} == expected, output_format


@pytest.fixture
def run_command(command, chain, survey):
    """Run the command on 300 galaxies with more `columns`, and return its exit status."""
    chain.save("model.npz")

    def run(columns, *flags):
        parquet.write_table(pa.table(copy_rows(survey, slice(300)) | columns), "survey.parquet")
        return command("--models=model.npz", "--apply=survey.parquet", *flags)

    return run


def test_command_with_text_ids_writes_them_unpadded(run_command):
    ids, names = [f"gal{index}" for index in range(300)], ["größe", "x"] * 150
    assert run_command({"id": ids, "name": names}, "--carry-columns=name") == 0
    table = pd.read_parquet("out/photoz.parquet")
    assert (table["id"].tolist(), table["name"].tolist()) == (ids, names)


def test_command_with_null_boolean_writes_fits_null(run_command):
    flags = [True, None, False] * 100
    assert run_command({"is_primary": flags}, "--carry-columns=is_primary", "--table-format=fits") == 0
    assert read_table("out/photoz.fits")["is_primary"] == flags


@pytest.mark.parametrize(
    ("columns", "carried"),
    [
        ({"größe": np.ones(300)}, "größe"),
        ({"name": ["a"] * 299 + ["größe "]}, "name"),
        ({"id": ["größe "] * 300}, "ra"),
    ],
)
def test_command_with_text_that_fits_cannot_hold_is_refused_before_work(run_command, capsys, columns, carried):
    assert run_command(columns, f"--carry-columns={carried}", "--table-format=fits") == 1
    message = capsys.readouterr().err
    assert "größe" in message
    assert "table_format" in message
    assert "Applying" not in message


def test_flat_table_with_timestamps_keeps_them(tpz, photometry):
    times = pd.date_range("2025-01-01", periods=ROW_COUNT, freq="37s", unit="ns")
    source = pd.DataFrame(photometry | {"observed": times})
    assert write_flat_table(source, tpz, "table.parquet", ["observed"])["observed"] == list(times)
    for path in ("table.fits", "table.hdf5"):
        assert list(pd.to_datetime(write_flat_table(source, tpz, path, ["observed"])["observed"])) == list(times)


def test_flat_table_from_fits_logical_null_keeps_null(tpz, photometry):
    logical = fits.Column("is_primary", "L", array=np.array([b"T", b"\0", b"F"] * 2))
    numbers = [fits.Column(name, "D", array=values) for name, values in photometry.items()]
    fits.BinTableHDU.from_columns([logical, *numbers]).writeto("survey.fits")
    assert (
        write_flat_table("survey.fits", tpz, "table.parquet", ["is_primary"])["is_primary"] == [True, None, False] * 2
    )


def test_predict_with_ids_that_are_not_utf8_is_refused(tpz, photometry):
    with pytest.raises(ab.InputError, match=r"'id'.*not UTF-8"):
        tpz.predict(photometry | {"id": np.array(["größe".encode("latin-1")] * ROW_COUNT)})


@pytest.mark.parametrize("survey_path", ["{}.parquet", "{}"])
def test_command_with_second_survey_moves_first_results_aside(command, chain, survey, survey_path):
    chain.save("model.npz")
    for name, rows in (("north", slice(300)), ("south", slice(300, 600))):
        Path(name).mkdir()
        for path in (f"{name}.parquet", f"{name}/{name}.parquet"):
            pd.DataFrame(copy_rows(survey, rows)).to_parquet(path)
    assert command("--models=model.npz", "--apply", survey_path.format("north")) == 0
    north_files = {path.relative_to("out"): path.read_bytes() for path in Path("out").rglob("[!.]*.*")}
    assert command("--models=model.npz", "--apply", survey_path.format("south")) == 0
    assert {Path("nz.hdf5"), Path("report.html")} < set(north_files)
    for path, contents in north_files.items():
        # The outputs of one file among many stay in place while their model and threshold are current.
        stays = path.stem == "north" and Path("out", path).exists()
        assert Path("out" if stays else "out/superseded/1", path).read_bytes() == contents
    assert command("--models=model.npz", "--apply", survey_path.format("south")) == 0
    assert not Path("out/superseded/2").exists()
