"""Preservation of object ids and row order from input to output."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from astropy.io import fits
from astropy.table import Table
from helpers import (
    BAND_COLUMNS,
    ERROR_COLUMNS,
    assert_columns_equal,
    copy_rows,
    drop_columns,
    has_flag,
    make_quiet_stage,
    make_small_stage_flags,
    read_hdf5_table,
    read_stage_output,
    to_column_dict,
    write_hdf5_table,
)
from rail.core.common_params import SHARED_PARAMS
from rail.utils import catalog_utils

from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner_stages import CatalogueConverter, SEDMatchCreator, TPZInformer, TrainingSplitter


@pytest.fixture
def photometry(survey):
    return {name: survey[name][:60] for name in (*BAND_COLUMNS, *ERROR_COLUMNS)}


def rename_id_column(name, table):
    return drop_columns(table, "id") | {name: table["id"]}


def test_applier_with_rubin_id_column_detects_it_by_default(applier, survey):
    table = copy_rows(survey, slice(50))
    np.testing.assert_array_equal(
        to_column_dict(applier(rename_id_column("objectId", table)))["object_id"], table["id"]
    )


@pytest.mark.parametrize("option", ["id_col", "object_id_col"])
def test_estimator_with_id_option_from_training_reads_same_id_column(estimate, train, survey, option):
    model = make_quiet_stage(TPZInformer, n_trees=2, **{option: "TARGETID"}).inform(
        rename_id_column("TARGETID", copy_rows(train, slice(99)))
    )
    table_with_row_indices = rename_id_column("TARGETID", survey) | {"id": np.arange(1200)}
    for output in (
        estimate(table_with_row_indices, model=model),
        estimate(survey, model=model),
        estimate(table_with_row_indices, **{option: "TARGETID"}),
    ):
        np.testing.assert_array_equal(output.ancil["object_id"], survey["id"])


@pytest.fixture
def rename_to_dc2(monkeypatch):
    """Yield a function that renames columns for catalog tag dc2 (ids in objectId_obj). Restore RAIL's defaults."""
    original_defaults = dict(SHARED_PARAMS.items())
    monkeypatch.setattr("rail.utils.catalog_tag.CatalogTag._active_tag", None)
    names = {"redshift": "redshift_true", "id": "objectId_obj"}
    names |= {f"mag_{band}_lsst": f"mag_{band}_cModel_obj_dered" for band in "ugrizy"}
    names |= {f"mag_err_{band}_lsst": f"magerr_{band}_cModel_obj" for band in "ugrizy"}
    yield lambda table: {names.get(name, name): column for name, column in table.items()}
    for name, value in original_defaults.items():
        SHARED_PARAMS.get(name).set_default(value)


def test_estimator_with_catalog_tag_reads_id_column_of_tag(estimate, rename_to_dc2, photometry, survey):
    catalog_utils.apply_defaults("dc2")
    np.testing.assert_array_equal(
        estimate(photometry | {"objectId_obj": survey["id"][:60]}).ancil["id"], survey["id"][:60]
    )


def test_command_with_catalog_tag_augmentation_and_saved_models_preserves_ids(command, rename_to_dc2, train, survey):
    write_hdf5_table("train.hdf5", rename_to_dc2(copy_rows(train, train["mag_i_lsst"] < 23.5)))
    write_hdf5_table("survey.hdf5", rename_to_dc2(survey))
    small_stage_flags = make_small_stage_flags("tpz_inform", "refiner_inform", "nnc_inform")
    assert (
        command("--train=train.hdf5", "--apply=survey.hdf5", "--catalog-tag=dc2", "--augment", *small_stage_flags) == 0
    )
    catalog_utils.apply_defaults("com_cam")
    assert command("--models=out", "--apply=survey.hdf5", "--out=again") == 0
    for name in ("out/pz", "again/pz", "again/scores", "again/bins"):
        np.testing.assert_array_equal(read_stage_output(f"{name}.hdf5")["object_id"], survey["id"])


TEXT_IDS = {
    "exceeds int64": [str(10_400_000_000_000_000_001 + row) for row in range(60)],
    "exceeds uint64": [str(2**70 + row) for row in range(60)],
    "leading zeros": [f"{row:03}" for row in range(60)],
    "decimals": [f"9813.{row + 1}" for row in range(60)],
    "large integers with nan": [*(str(2**60 + row) for row in range(59)), "nan"],
    "literals of other types": ["1e5", "true", "NA", "2027-01-02", "0x10", "+7", *map(str, range(54))],
}


@pytest.mark.parametrize("id_format", TEXT_IDS)
@pytest.mark.parametrize(("name", "separator"), [("ids.csv", ","), ("ids.txt", " ")])
def test_estimator_with_ids_in_text_file_preserves_them_verbatim(estimate, photometry, id_format, name, separator):
    pd.DataFrame(photometry | {"ID": TEXT_IDS[id_format]}).to_csv(name, sep=separator, index=False)
    assert [str(object_id) for object_id in estimate(name).ancil["object_id"]] == TEXT_IDS[id_format]


def test_estimator_with_pandas_range_index_reads_it_as_ids(estimate, photometry):
    frame = pd.DataFrame(photometry, index=pd.RangeIndex(500, 620, 2, name="id"))
    frame.to_parquet("indexed.parquet")
    np.testing.assert_array_equal(estimate("indexed.parquet").ancil["object_id"], np.arange(500, 620, 2))


@pytest.mark.parametrize("cell", ["", "nan"])
def test_estimator_with_empty_row_and_no_ids_preserves_row_indices(estimate, photometry, cell):
    lines = pd.DataFrame(photometry).astype(float).to_csv(index=False).splitlines()
    Path("empty_row.csv").write_text("\n".join([*lines[:11], "", ",".join([cell] * 12), *lines[11:]]))
    output = to_column_dict(estimate("empty_row.csv"))
    np.testing.assert_array_equal(np.flatnonzero(has_flag(output["flags"], Flag.NO_PHOTOMETRY)), [10])
    assert_columns_equal(copy_rows(output, np.arange(61) != 10), estimate(photometry), ignore=["object_id"])


def test_converter_with_wider_dtype_in_later_chunk_preserves_values(photometry):
    names = [f"g{row}" for row in range(60)]
    counts = pd.array([*range(59), None], "UInt16")
    pd.DataFrame(photometry | {"source_id": names, "visits": counts}).to_parquet("table.pq")
    for mode in ("return", "default"):
        table = (
            make_quiet_stage(CatalogueConverter, chunk_size=10, output_mode=mode).create("table.pq").data["photometry"]
        )
        assert table["source_id"].tolist() == names
        assert table["visits"].tolist() == [*range(59), -99]


def test_estimator_with_padded_fits_ids_strips_padding(estimate, photometry):
    names = [f"g{row}" for row in range(60)]
    Table(photometry | {"id": [name.ljust(8, "?") for name in names]}).write("table.fits")
    with fits.open("table.fits") as file:
        start = file[1].fileinfo()["datLoc"]
    content = Path("table.fits").read_bytes()
    for name in names:
        content = content[:start] + content[start:].replace(name.ljust(8, "?").encode(), name.ljust(8).encode())
    Path("table.fits").write_bytes(content)
    assert estimate("table.fits").ancil["object_id"].tolist() == names


@pytest.mark.parametrize(
    "second_ids", [np.arange(30, dtype=np.uint64) + 2**63, np.array([f"g{index}" for index in range(30)])]
)
def test_estimator_with_mixed_id_dtypes_across_files_preserves_ids(estimate, photometry, second_ids):
    first_ids = np.arange(30) + 2**62
    for name, rows, ids in (("a.pq", slice(30), first_ids), ("b.pq", slice(30, 60), second_ids)):
        pd.DataFrame(copy_rows(photometry, rows) | {"id": ids}).to_parquet(name)
    Path("both.files").write_text("a.pq\nb.pq\n")
    assert list(map(str, estimate("both.files").ancil["object_id"])) == [*map(str, first_ids), *map(str, second_ids)]


def test_estimator_with_ids_in_only_one_file_raises_input_error(estimate, photometry):
    write_hdf5_table("a.hdf5", photometry)
    write_hdf5_table("b.hdf5", photometry | {"id": np.arange(60)})
    Path("both.files").write_text("a.hdf5\nb.hdf5\n")
    with pytest.raises(InputError, match=r"a\.hdf5 has no ids, but b\.hdf5 has its ids in 'id'"):
        estimate("both.files")


def test_sed_match_and_splitter_with_64_bit_ids_preserve_them(train, survey):
    training_table = copy_rows(train, slice(300)) | {"id": np.arange(300) + 2**62}
    targets = survey | {"id": np.arange(1200, dtype=np.uint64) + 2**63}
    handle = make_quiet_stage(SEDMatchCreator, fill_gaps=False, output_mode="default").sample(training_table, targets)
    matched_table = read_hdf5_table(handle.path)
    assert matched_table["object_id"].tolist() == [*training_table["id"].tolist(), *targets["id"].tolist()]
    splits = make_quiet_stage(TrainingSplitter).split(handle.path).values()
    assert (
        sorted(object_id for split in splits for object_id in split.data["photometry"]["object_id"])
        == matched_table["object_id"].tolist()
    )
