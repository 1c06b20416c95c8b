"""Property-based round-trip tests of tables written by astropy, pandas and pyarrow."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from astropy import units
from astropy.io import fits
from astropy.table import MaskedColumn, QTable, Table
from helpers import BAND_COLUMNS, ERROR_COLUMNS, assert_predictions_close, make_quiet_stage
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import csv, parquet

from rail.afterburner_stages import CatalogueConverter

FAST_SETTINGS = settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
INTEGER_DTYPES = ("int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
ROW_COUNT = 7


def make_cell_strategy(dtype):
    """Return a strategy for values of `dtype`, excluding astropy's integer null sentinel (999999 cast to `dtype`)."""
    if dtype.startswith("float"):
        return st.floats(-1e6, 1e6, width=32)
    fill_value = np.array(999_999).astype(dtype)
    return st.integers(np.iinfo(dtype).min, np.iinfo(dtype).max).filter(lambda value: value != fill_value)


def make_column_strategy(values, **options):
    return st.lists(values, min_size=ROW_COUNT, max_size=ROW_COUNT, **options)


id_columns = st.one_of(
    *(
        make_column_strategy(make_cell_strategy(dtype), unique=True).map(
            lambda values, dtype=dtype: np.array(values, dtype)
        )
        for dtype in INTEGER_DTYPES
    ),
    make_column_strategy(st.from_regex(r"[0-9]{1,22}|[0-9]+\.[0-9]*0|[A-Z][A-Za-z0-9+.-]{3,20}", fullmatch=True)).map(
        np.array
    ),
)
masked_columns = st.sampled_from([*INTEGER_DTYPES, "float32", "float64"]).flatmap(
    lambda dtype: st.builds(
        np.ma.array,
        make_column_strategy(make_cell_strategy(dtype)),
        st.just(dtype),
        mask=make_column_strategy(st.booleans()),
    )
)
tables = st.fixed_dictionaries({"id": id_columns, "a": masked_columns, "b": masked_columns})


def to_arrow_table(table):
    return pa.table(
        {name: pa.array(np.asarray(column), mask=np.ma.getmaskarray(column)) for name, column in table.items()}
    )


def to_nullable_frame(table):
    return to_arrow_table(table).to_pandas(types_mapper=pd.ArrowDtype).convert_dtypes()


def to_numpy_frame(table):
    """Convert `table` to a frame with NaN in masked cells: pandas's HDF5 format has no nullable integers."""
    return pd.DataFrame(
        {
            name: column.astype(float).filled(np.nan) if np.ma.is_masked(column) else np.asarray(column)
            for name, column in table.items()
        }
    )


WRITERS = {
    "astropy.fits": lambda table, path: Table(table).write(path),
    "astropy masks.fits": lambda table, path: Table(table).write(path, serialize_method="data_mask"),
    "astropy.fits.gz": lambda table, path: Table(table).write(path),
    "astropy.hdf5": lambda table, path: Table(table).write(path, path="data", serialize_meta=True),
    "astropy bare.hdf5": lambda table, path: Table(table).write(path, path="data"),
    "astropy.parquet": lambda table, path: Table(table).write(path),
    "astropy.ecsv": lambda table, path: Table(table).write(path),
    "astropy.csv": lambda table, path: Table(table).write(path),
    "astropy.txt": lambda table, path: Table(table).write(path, format="ascii.basic"),
    "astropy comment.dat": lambda table, path: Table(table).write(path, format="ascii.commented_header"),
    "pandas.parquet": lambda table, path: to_nullable_frame(table).to_parquet(path),
    "pandas index.parquet": lambda table, path: to_nullable_frame(table).set_index("id").to_parquet(path),
    "pandas category.parquet": lambda table, path: to_nullable_frame(table).astype({"id": "category"}).to_parquet(path),
    "pandas.csv.gz": lambda table, path: to_nullable_frame(table).to_csv(path, index=False),
    "pandas.h5": lambda table, path: to_numpy_frame(table).to_hdf(path, key="frame"),
    "pandas index.h5": lambda table, path: to_numpy_frame(table).set_index("id").to_hdf(path, key="frame"),
    "pandas table.h5": lambda table, path: to_numpy_frame(table).to_hdf(
        path,
        key="frame",
        format="table",
        data_columns=["a"],
        index=False,  # PyTables cannot index uint64.
    ),
    "arrow.parquet": lambda table, path: parquet.write_table(to_arrow_table(table), path, row_group_size=2),
    "arrow.csv": lambda table, path: csv.write_csv(to_arrow_table(table), path),
}
IN_MEMORY_CONVERTERS = {
    "astropy": Table,
    "pandas": to_nullable_frame,
    "arrow": to_arrow_table,
    "lists": lambda table: {name: column.tolist() for name, column in table.items()},
}


def convert_catalogue(source):
    return make_quiet_stage(CatalogueConverter, chunk_size=3, hdf5_groupname="").create(source).data


def assert_output_matches_table(table, output):
    assert list(map(str, output["object_id"].tolist())) == list(map(str, table["id"].tolist()))
    for name in table.keys() - {"id"}:
        expected, actual = table[name], output[name]
        np.testing.assert_allclose(actual[~expected.mask].astype(float), expected.compressed().astype(float), rtol=2e-7)
        assert all(np.isnan(value) or value in (-99, 2**64 - 1) for value in actual[expected.mask].tolist())


def write_table_file(write, table, name):
    Path(name).unlink(missing_ok=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The writers warn about metadata that the format cannot store.
        write(table, name)
    return name


@pytest.mark.parametrize("name", WRITERS)
@FAST_SETTINGS
@given(tables)
def test_converter_with_generated_file_preserves_ids_and_masks(name, table):
    assert_output_matches_table(table, convert_catalogue(write_table_file(WRITERS[name], table, name)))


@pytest.mark.parametrize("table_type", IN_MEMORY_CONVERTERS)
@FAST_SETTINGS
@given(tables)
def test_converter_with_in_memory_table_preserves_ids_and_masks(table_type, table):
    assert_output_matches_table(table, convert_catalogue(IN_MEMORY_CONVERTERS[table_type](table)))


@FAST_SETTINGS
@given(
    st.sampled_from(["uint8", "int16", "int32"]).flatmap(
        lambda dtype: make_column_strategy(make_cell_strategy(dtype)).map(lambda values: np.array(values, dtype))
    ),
    st.sampled_from([1, 0.5, 0.001]),
    st.sampled_from([0, -3, 20.5]),
    st.booleans(),
)
def test_converter_with_scaled_fits_column_matches_astropy_and_masks_nulls(stored_values, scale, offset, has_null):
    Table({"id": np.arange(ROW_COUNT), "a": stored_values}).write("scaled.fits", overwrite=True)
    header_cards = {"TSCAL2": scale, "TZERO2": offset} | ({"TNULL2": int(stored_values[0])} if has_null else {})
    for key, value in header_cards.items():
        fits.setval("scaled.fits", key, value=value, ext=1)
    expected = np.ma.array(fits.getdata("scaled.fits")["a"], mask=(stored_values == stored_values[0]) & has_null)
    assert_output_matches_table({"id": np.arange(ROW_COUNT), "a": expected}, convert_catalogue("scaled.fits"))


def write_parquet_with_units(table, path):
    arrow_table = to_arrow_table({name: column.data for name, column in table.items()})
    fields = [field.with_metadata({"unit": str(table[field.name].unit)}) for field in arrow_table.schema]
    parquet.write_table(arrow_table.cast(pa.schema(fields)), path)


UNIT_WRITERS = {
    name: WRITERS[name] for name in ("astropy masks.fits", "astropy.hdf5", "astropy.parquet", "astropy.ecsv")
} | {
    "quantities.fits": lambda table, path: QTable(table).write(path),
    "quantities.parquet": lambda table, path: QTable(table).write(path),
    "arrow.parquet": write_parquet_with_units,
}
flux_units = st.sampled_from([units.nJy, units.uJy, units.mJy, units.Jy, units.Unit("1e-30 erg / (s cm2 Hz)")])


@pytest.mark.parametrize("name", UNIT_WRITERS)
@settings(FAST_SETTINGS, max_examples=5)
@given(
    st.lists(
        st.tuples(flux_units, flux_units, st.sampled_from([1, -2]), make_column_strategy(st.booleans())),
        min_size=6,
        max_size=6,
    )
)
def test_estimator_with_flux_units_and_masks_matches_magnitude_input(estimate, survey, name, bands):
    rows = np.flatnonzero(survey[BAND_COLUMNS[0]] < 50)[:ROW_COUNT]
    magnitudes, table = {}, Table()
    for band, error, (unit, error_unit, power, mask) in zip(BAND_COLUMNS, ERROR_COLUMNS, bands, strict=True):
        magnitudes |= {band: np.where(mask, -99, survey[band][rows]), error: survey[error][rows]}
        flux = (survey[band][rows].astype(float) * units.ABmag).to(unit)
        table[band] = MaskedColumn(flux.value, mask=mask, unit=unit)
        table[error] = (flux * magnitudes[error] * np.log(10) / 2.5).to(error_unit) ** power
    assert_predictions_close(estimate(write_table_file(UNIT_WRITERS[name], table, name)), estimate(magnitudes))
