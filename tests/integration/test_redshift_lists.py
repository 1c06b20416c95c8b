"""Building a training set by cross-matching a photometric catalogue with a redshift list."""

import numpy as np
import pandas as pd
import pytest
from helpers import copy_rows, make_small_stage_flags, read_hdf5_table
from simulation import drop_redshifts, simulate_catalogue, to_rubin_schema

import rail.afterburner as ab

ARCSEC = 1 / 3600


@pytest.fixture(scope="module")
def objects():
    """A catalogue of 1000 objects that spans RA 0. The last row is 0.5 arcsec from row 1."""
    table = simulate_catalogue(1000, 1, ra=-0.5)
    table["ra"] %= 360
    table["ra"][-1], table["dec"][-1] = table["ra"][1], table["dec"][1] + 0.5 * ARCSEC
    return to_rubin_schema(table)


def make_redshift_list(objects, rows, redshift):
    positions = {"RA": objects["coord_ra"][rows], "DEC": objects["coord_dec"][rows] + 0.2 * ARCSEC}
    return positions | {"redshift": np.array(redshift), "objectId": objects["objectId"][rows]}


def test_match_redshifts_by_position_reports_outcome_of_each_spectrum(objects, capsys):
    spectra = make_redshift_list(
        objects, [0, 1, 2, 2, 2, 3, 3, 4, 5, 5, 6], [0.1, 0.2, 0.303, 0.3, 0.301, 0.4, 0.9, 0.5, 0.6, 1.6, 0]
    )
    spectra["DEC"][7] += 2 * ARCSEC
    spectra["quality"] = np.array([4] * 9 + [1, 4])
    matches = ab.match_redshifts(drop_redshifts(objects), spectra, secure_if={"quality": [3, 4]})
    assert matches.to_pandas()["outcome"].tolist() == [
        *("matched", "ambiguous", "repeated", "repeated", "matched", "conflicting", "conflicting", "unmatched"),
        *("matched", "insecure", "matched"),
    ]
    assert matches.table["redshift"].tolist() == [0.1, 0.301, 0.6, 0]
    for name in ("objectId", "g_gaap1p0Flux", "coord_ra"):
        np.testing.assert_array_equal(matches.table[name], objects[name][[0, 2, 5, 6]])
    assert matches.outcomes["separation"][0] == pytest.approx(0.2, abs=1e-4)
    assert "Of 11 spectra, 4 matched, 2 repeat" in capsys.readouterr().err
    assert len(ab.match_redshifts(drop_redshifts(objects), spectra, match_radius=3).table["redshift"]) == 4


def test_match_redshifts_by_integer_or_string_id_matches_exactly(objects):
    large_id_objects = drop_redshifts(objects) | {"objectId": 2**62 + np.arange(1000)}
    ids = 2**62 + np.array([7, 8, 5000])
    for column in (ids, ids.astype(str)):
        matches = ab.match_redshifts(large_id_objects, {"objectId": column, "redshift": [0.7, 0.8, 0.9]})
        assert matches.outcomes["object_row"].tolist() == [7, 8, -1]
    list_with_other_id_column = {"id": ids, "redshift": [0.7, 0.8, 0.9]}
    with pytest.raises(ab.InputError, match="neither positions nor"):
        ab.match_redshifts(large_id_objects, list_with_other_id_column)
    assert (
        len(
            ab.match_redshifts(large_id_objects, list_with_other_id_column, for_redshifts={"id_col": "id"}).table[
                "redshift"
            ]
        )
        == 2
    )
    with pytest.raises(ab.InputError, match="3 match no object"):
        ab.match_redshifts(drop_redshifts(objects), list_with_other_id_column, match_by="id")


def test_command_with_redshift_list_trains_on_matched_objects(objects, command, capsys):
    pd.DataFrame(drop_redshifts(objects)).to_parquet("objects.pq")
    rows = np.arange(400)
    pd.DataFrame(make_redshift_list(objects, rows, objects["redshift"][rows])).to_csv("spectra.csv", index=False)
    flags = (
        "--apply=objects.pq",
        "--redshifts=spectra.csv",
        *make_small_stage_flags("tpz_inform", "refiner_inform", "nnc_inform"),
    )
    assert command(*flags) == 0
    assert pd.read_parquet("out/matches.parquet")["outcome"].value_counts().to_dict() == {
        "matched": 399,
        "ambiguous": 1,
    }
    np.testing.assert_allclose(
        read_hdf5_table("out/training.hdf5")["redshift"], np.delete(objects["redshift"][rows], 1)
    )
    table, true_redshifts = (
        pd.read_parquet("out/photoz.parquet")[400:],
        copy_rows(objects, slice(400, None))["redshift"],
    )
    assert np.median(np.abs(table["z_best"] - true_redshifts) / (1 + true_redshifts)) < 0.04
    assert command(*flags) == 0
    assert "Reusing the models in the output directory" in capsys.readouterr().err
    assert command("--models=out", "--apply=objects.pq", "--match-radius=2") == 1
    assert "without --redshifts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [("ra,dec,redshift\n12:30:00,1,0.5\n", "'ra'.*must hold numbers"), ("ra;dec;redshift\n1;1;0.5\n", "for_redshifts")],
)
def test_match_redshifts_with_malformed_list_raises_input_error_with_cause(objects, tmp_path, text, message):
    (tmp_path / "list.csv").write_text(text)
    with pytest.raises(ab.InputError, match=message):
        ab.match_redshifts(drop_redshifts(objects), tmp_path / "list.csv")
