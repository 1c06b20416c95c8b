"""Clustering redshifts through Python, the stage and the command, on clustered mocks."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import copy_rows, drop_columns, get_data_path_or_skip, make_quiet_stage, read_hdf5_table, write_hdf5_table
from simulation import draw_clustered_positions

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.evaluation.bin_metrics import TrueRedshiftStatistics
from rail.afterburner.nz.correction import shift_to_means

GRID, FIELD_SIDE, MEAN_ERROR = np.linspace(0, 3, 301), 4.0, 0.01


def make_references(row_count, side=FIELD_SIDE, max_redshift=1.8):
    redshift = np.expm1(np.random.default_rng(1).uniform(0.05, np.log1p(max_redshift), row_count))
    return draw_clustered_positions(redshift, 1, 0, side, 0.8) | {"redshift": redshift}


@pytest.fixture(scope="module")
def references():
    return make_references(30_000)


@pytest.fixture(scope="module")
def mock():
    """A flat table with three bins, and their true n(z) with errors of `MEAN_ERROR`."""
    rng = np.random.default_rng(0)
    bin_indices = rng.integers(3, size=120_000)
    redshift = rng.normal(np.array([0.45, 0.75, 1.05])[bin_indices], 0.08)
    table = draw_clustered_positions(redshift, 0, 0, FIELD_SIDE, 0.6) | {"tomo_bin_index": bin_indices}
    edges = np.array([0, 0.6, 0.9, 3])
    density = TrueRedshiftStatistics.from_chunks([table | {"redshift": redshift}], edges, GRID).density
    counts = {"n_objects": np.bincount(bin_indices), "weight": np.ones(3), "effective_fraction": np.full(3, 1 / 3)}
    realizations = np.repeat(density[:, None], 50, axis=1)
    return table, ab.Nz(GRID, density, realizations, edges, {"spectra": MEAN_ERROR**2 * np.eye(3)}, counts, [])


@pytest.mark.parametrize("has_randoms", [False, True])
def test_estimate_clustering_nz_with_true_nz_agrees_and_lowers_errors(mock, references, has_randoms):
    table, nz = mock
    randoms = draw_clustered_positions(np.ones(200_000), 2, 0, FIELD_SIDE, 0.0) if has_randoms else None
    result = ab.estimate_clustering_nz(table, references, randoms, nz)
    assert result.is_consistent
    assert (np.abs(result.mean - nz.mean) < 2.5 * result.mean_error).all()
    assert (result.mean_error < 0.015).all()
    assert (result.constrained_nz.mean_error < np.minimum(MEAN_ERROR, result.mean_error)).all()
    np.testing.assert_allclose(result.density @ np.diff(result.slice_edges)[:, 0], 1, atol=0.1)


def test_estimate_clustering_nz_with_mean_five_sigma_off_rejects_and_corrects_it(mock, references):
    table, nz = mock
    biased = replace(nz, density=shift_to_means(GRID, nz.density, nz.mean - [0, 0, 5 * MEAN_ERROR]))
    result = ab.estimate_clustering_nz(table, references, nz=biased)
    assert result.is_consistent is False
    assert "disagree" in repr(result)
    assert (np.abs(result.constrained_nz.mean - nz.mean) < 2 * result.constrained_nz.mean_error).all()
    assert abs(result.constrained_nz.mean[2] - nz.mean[2]) < 2 * MEAN_ERROR


def test_estimate_clustering_nz_with_references_below_a_bin_gives_nan_and_reason(mock):
    table, nz = mock
    result = ab.estimate_clustering_nz(table, make_references(15_000, max_redshift=0.95), nz=nz)
    assert np.isnan(result.mean).tolist() == [False, False, True]
    assert result.problems[0].startswith("Bin 2: no clustering estimate")
    assert result.constrained_nz.mean_error[2] == pytest.approx(MEAN_ERROR)


def test_clustering_through_files_stage_and_lsdb_gives_one_result(mock, references):
    lsdb = pytest.importorskip("lsdb")
    table, nz = mock
    expected = ab.estimate_clustering_nz(table, references, nz=nz)
    Path("photoz").mkdir()
    for index, rows in enumerate(np.array_split(np.argsort(table["ra"]), 3)):
        pandas.DataFrame(copy_rows(table, rows)).to_parquet(f"photoz/{index}.parquet")
    catalog = lsdb.from_dataframe(
        pandas.DataFrame(table), highest_order=5, partition_rows=40_000, margin_threshold=None
    )
    assert len(catalog.get_healpix_pixels()) > 1
    nz.write("nz")
    stage = make_quiet_stage(stages.ClusteringNzSummarizer, output_mode="default")
    outputs = stage.summarize("photoz", "nz/nz.hdf5", write_hdf5_table("references.hdf5", references))
    for result in (ab.estimate_clustering_nz(catalog, references, nz="nz"), stage.clustering):
        np.testing.assert_allclose(result.mean, expected.mean, atol=1e-6)
    np.testing.assert_allclose(read_hdf5_table(outputs["clustering"].path)["mean"], expected.mean, atol=1e-6)
    stored = ab.Nz.read(outputs["single_NZ"].path)
    np.testing.assert_allclose(stored.covariance, expected.constrained_nz.covariance, atol=1e-9)


def test_estimate_clustering_nz_with_unparsable_reference_positions_counts_them(mock, references, capsys):
    dec = np.where(np.arange(30_000) < 12, "(2.5)", references["dec"].astype(str))
    ab.estimate_clustering_nz(mock[0], references | {"dec": dec})
    assert "Left out 12 rows of" in capsys.readouterr().err


def test_estimate_clustering_nz_with_bad_input_raises_input_error(mock, references, sharpener, survey, pz, train):
    table, nz = mock
    with pytest.raises(ab.InputError, match="overlaps the survey too little: 0 of its 30,000"):
        ab.estimate_clustering_nz(table, references | {"ra": references["ra"] + 20})
    with pytest.raises(ab.InputError, match="reference_redshift_col"):
        ab.estimate_clustering_nz(table, drop_columns(references, "redshift"))
    with pytest.raises(ab.InputError, match="ra_col"):
        ab.estimate_clustering_nz(drop_columns(table, "ra"), references)
    with pytest.raises(ab.InputError, match=r"has 4 bins, but its n\(z\) has 3"):
        ab.estimate_clustering_nz(table | {"tomo_bin_index": table["tomo_bin_index"] + 1}, references, nz=nz)
    sharpened = sharpener.predict(survey, pz, train)
    bins = make_quiet_stage(stages.TomographicBinner).classify(sharpened.to_qp()).data
    writer = make_quiet_stage(stages.PhotozTableWriter, output_mode="default")
    for source in (sharpened, writer.tabulate(survey, sharpened.to_qp(), bins=bins).path):
        with pytest.raises(ab.InputError, match="Sharpener's"):
            ab.estimate_clustering_nz(source, references)


@pytest.mark.parametrize("survey_path", ["survey/0.hdf5", "survey"])
def test_command_with_reference_writes_clustering_and_constrained_nz(command, adapted, survey, survey_path, capsys):
    adapted.save("model.npz")
    table = copy_rows(drop_columns(survey, "id", "mock_position"), np.tile(np.arange(1200), 4))
    table |= draw_clustered_positions(table["redshift"].clip(0.05), 0, 0, 0.5, 0.9)
    Path("survey").mkdir()
    write_hdf5_table("survey/0.hdf5", table)
    references = make_references(4000, 0.5, 2.5)
    flags = ["--models=model.npz", "--apply", survey_path, "--n-bins=2", "--reference=references.hdf5"]
    write_hdf5_table("references.hdf5", references | {"dec": references["dec"] + 5})
    assert command(*flags) == 1
    assert "overlaps the survey too little" in capsys.readouterr().err
    write_hdf5_table("references.hdf5", references)
    assert command(*flags) == 0
    flat_table = "out/photoz" if survey_path == "survey" else "out/photoz.parquet"
    expected = ab.estimate_clustering_nz(flat_table, references, nz="out")
    assert np.isfinite(expected.mean).any()
    np.testing.assert_allclose(read_hdf5_table("out/clustering.hdf5")["mean"], expected.mean, atol=1e-5)
    np.testing.assert_allclose(ab.Nz.read("out/nz_constrained.hdf5").mean, expected.constrained_nz.mean, atol=1e-5)
    assert "<h2>Clustering redshifts</h2>" in Path("out/report.html").read_text("utf-8")


def test_estimate_clustering_nz_on_cosmos_agrees_with_30_band_redshifts():
    table = pandas.read_parquet(get_data_path_or_skip("as_published/COSMOS_iband_2009_subcols.parquet"))
    table = table[table["zp_best"].between(0.2, 0.95, "left")]
    table["bin"] = np.digitize(table["zp_best"], (0.45, 0.7))
    reference = get_data_path_or_skip("as_published/zCOSMOS_BRIGHT_v3.5_spec_FLAG34_FLAG134.parquet")
    result = ab.estimate_clustering_nz(table, reference, reference_redshift_col="z", bin_col="bin")
    assert (np.abs(result.mean - table.groupby("bin")["zp_best"].mean()) < 3 * result.mean_error).all()
    assert (result.mean_error < 0.06).all()
