"""HATS catalogues through the command and through LSDB, on a Dask `LocalCluster`."""

import importlib
import os
import shutil
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import read_stage_output

import rail.afterburner as ab
from rail.afterburner.io.formats import find_catalogue_files

lsdb = pytest.importorskip("lsdb")
distributed = pytest.importorskip("distributed")

CUT_OPTIONS = {"keep_fraction": 0.75}


@pytest.fixture(scope="module")
def survey_frame(survey):
    sky_offsets = np.random.default_rng(0).uniform(0, 1, (2, 1200))
    return pd.DataFrame(survey | {"ra": 150 + sky_offsets[0], "dec": 2 + sky_offsets[1]})


@pytest.fixture(scope="module")
def hats_root(survey_frame, tmp_path_factory):
    """The root directory of a HATS collection whose margin duplicates more than 200 rows."""
    directory = tmp_path_factory.mktemp("hats") / "objects"
    catalog = lsdb.from_dataframe(
        survey_frame, catalog_name="objects", partition_rows=400, highest_order=9, margin_threshold=200
    )
    catalog.write_catalog(directory, progress_bar=False)
    assert len(catalog.margin.compute(progress_bar=False)) > 200
    assert catalog.npartitions > 5
    return directory


@pytest.fixture(scope="module")
def model(chain, survey_frame):
    return chain.adapt(survey_frame)


@pytest.fixture(scope="module")
def expected(model, survey_frame):
    return model.predict(survey_frame, **CUT_OPTIONS)


@pytest.fixture(scope="module")
def cluster():
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None) as cluster:
        yield cluster


def assert_same_rows(table, expected):
    table, expected = (frame.sort_values("id") for frame in (table, expected.to_pandas()))
    assert list(table) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(table[name].to_numpy(), expected[name], err_msg=name)


def test_command_with_hats_input_writes_catalogue_with_same_rows(command, chain, hats_root, expected):
    chain.save("model.npz")
    assert command("--models=model.npz", "--apply", hats_root, "--keep-fraction=0.75", "--workers=2") == 0
    objects, photoz = lsdb.open_catalog(hats_root), lsdb.open_catalog("out/photoz")
    assert photoz.get_healpix_pixels() == objects.get_healpix_pixels()
    assert len(photoz) == 1200
    assert_same_rows(photoz.compute(), expected)
    np.testing.assert_allclose(read_stage_output("out/nz.hdf5")["yvals"], expected.nz().density, atol=1e-7)
    photoz_with_objects = photoz.join(
        objects, left_on="id", right_on="id", suffixes=("_pz", ""), suffix_method="all_columns"
    ).compute()
    assert len(photoz_with_objects) == 1200
    np.testing.assert_array_equal(photoz_with_objects["ra_pz"], photoz_with_objects["ra"])
    assert importlib.import_module("hats.io.validation").is_valid_collection(Path("out/photoz"), strict=True)
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        joined = objects.join(photoz, left_on="id", right_on="id", suffixes=("", "_pz"), suffix_method="all_columns")
    assert len(joined.compute()) == 1200
    assert photoz.margin.get_healpix_pixels() == objects.margin.get_healpix_pixels()
    assert sorted(photoz.margin.compute()["id"]) == sorted(objects.margin.compute()["id"])


def test_command_with_killed_dask_worker_gives_same_results(command, model, hats_root, expected, cluster):
    model.save("model.npz")
    killed_pids = []

    def kill_worker_after_first_partition(client):
        deadline = time.monotonic() + 120
        while not list(Path("out").glob(".*/finished/*.scores.hdf5")) and time.monotonic() < deadline:
            time.sleep(0.002)
        killed_pids.append(next(iter(pids.values())))
        os.kill(killed_pids[0], 9)

    with distributed.Client(cluster, set_as_default=False) as client:
        pids = client.run(os.getpid)
        kill_thread = threading.Thread(target=kill_worker_after_first_partition, args=[client])
        kill_thread.start()
        assert (
            command(
                "--models=model.npz",
                "--apply",
                hats_root,
                "--keep-fraction=0.75",
                "--scheduler",
                cluster.scheduler_address,
            )
            == 0
        )
        assert killed_pids
        kill_thread.join()
        client.wait_for_workers(2)
        assert killed_pids[0] not in client.run(os.getpid).values()
    assert_same_rows(lsdb.open_catalog("out/photoz").compute(), expected)
    np.testing.assert_allclose(read_stage_output("out/nz.hdf5")["mean"], expected.nz().mean, atol=1e-9)


def test_predict_catalog_before_compute_reads_no_partition(model, hats_root, survey_frame):
    shutil.copytree(hats_root, "copy")
    catalog, options = lsdb.open_catalog("copy"), {"min_confidence": 0.8, "bin_edges": [0.2, 0.7, 1.0, 2.0]}
    Path("copy").rename("moved")
    lazy_catalog = ab.predict_catalog(model, catalog, **options)
    Path("moved").rename("copy")
    assert_same_rows(lazy_catalog.compute(), model.predict(survey_frame, **options))
    lazy_catalog.write_catalog("written")
    assert "z_best" in lsdb.open_catalog("written").margin.compute()
    with pytest.raises(ab.InputError, match="summarize_catalog"):
        ab.predict_catalog(model, catalog, **CUT_OPTIONS)


def test_summarize_catalog_with_ties_at_threshold_keeps_exact_fraction_in_table_margin_and_nz(chain, survey_frame):
    # Repeated photometry gives 40 distinct confidences, each shared by 30 rows that lie in several partitions.
    frame = survey_frame.iloc[np.arange(1200) % 40].assign(
        **{name: survey_frame[name].to_numpy() for name in ("id", "ra", "dec")}
    )
    catalog = lsdb.from_dataframe(frame, partition_rows=400, highest_order=9, margin_threshold=200)
    options = {"keep_fraction": 0.51, "bin_edges": [0, 20], "zero_points": "none", "insist": True}
    summary = ab.summarize_catalog(chain, catalog, **options)
    table, margin = summary.catalog.compute(), summary.catalog.margin.compute()
    assert set(table["selected"][table["confidence"] == summary.meta["threshold"]]) == {False, True}
    assert table["selected"].sum() == summary.nz.n_objects.sum() == 612
    np.testing.assert_array_equal(margin["selected"], table.set_index("id")["selected"][margin["id"]])


@pytest.mark.parametrize("on_cluster", [False, True])
def test_summarize_catalog_with_or_without_cluster_matches_in_memory_prediction(
    chain, hats_root, expected, cluster, on_cluster
):
    with distributed.Client(cluster, set_as_default=on_cluster) as client:
        with distributed.get_task_stream(client) as tasks:
            summary = ab.summarize_catalog(chain, lsdb.open_catalog(hats_root), **CUT_OPTIONS)
        assert_same_rows(summary.catalog.compute(), expected)
        assert bool(tasks.data) == on_cluster
    assert summary.model.adaptation.diagnostics.digest == expected.model.adaptation.diagnostics.digest
    assert summary.meta["threshold"] == expected.meta["threshold"]
    np.testing.assert_array_equal(summary.bin_edges, expected.bin_edges)
    np.testing.assert_allclose(summary.nz.density, expected.nz().density, atol=1e-3)


def test_predict_catalog_on_cluster_stores_model_in_one_task(model, hats_root, cluster):
    import cloudpickle

    with distributed.Client(cluster):
        lazy_catalog = ab.predict_catalog(model, lsdb.open_catalog(hats_root))
        task_sizes = sorted(len(cloudpickle.dumps(task)) for task in dict(lazy_catalog.to_delayed()[0].dask).values())
    assert sum(task_sizes[:-1]) < len(cloudpickle.dumps(model)) / 5 < task_sizes[-1]


def test_lazy_catalogue_after_client_restarts_or_closes_still_computes(model, hats_root, survey_frame):
    options = {"bin_edges": [0.2, 0.7, 1.0, 2.0]}
    expected = model.predict(survey_frame, **options)
    with distributed.Client(n_workers=1, dashboard_address=None) as client:
        lazy_catalog = ab.predict_catalog(model, lsdb.open_catalog(hats_root), **options)
        summary = ab.summarize_catalog(model, lsdb.open_catalog(hats_root), **options)
        client.restart()
        assert_same_rows(lazy_catalog.compute(), expected)
    assert_same_rows(lazy_catalog.compute(), expected)
    assert_same_rows(summary.catalog.compute(), expected)


def test_predict_catalog_changes_malloc_only_in_dask_worker_processes(model, hats_root, cluster):
    def count_allocator_calls():
        from rail.afterburner.utils.allocator import configure_allocator

        return configure_allocator.cache_info().currsize

    lazy_catalog = ab.predict_catalog(model, lsdb.open_catalog(hats_root))
    lazy_catalog.compute()
    with distributed.Client(processes=False, dashboard_address=None):
        lazy_catalog.compute()
    assert count_allocator_calls() == 0
    with distributed.Client(cluster) as client:
        lazy_catalog.compute()
        assert any(client.run(count_allocator_calls).values())


def test_summarize_catalog_with_default_columns_loads_required_columns(model, survey_frame, expected):
    catalog = lsdb.from_dataframe(survey_frame, catalog_name="objects", partition_rows=400, margin_threshold=20)
    catalog.write_catalog("objects", default_columns=["ra", "dec", "redshift"], progress_bar=False)
    summary = ab.summarize_catalog(model, lsdb.open_catalog("objects"), **CUT_OPTIONS)
    assert_same_rows(summary.catalog.compute(), expected)
    assert summary.catalog.margin is not None
    with pytest.raises(ab.InputError, match=r"not loaded. Give lsdb.open_catalog columns=\[.*'mag_u_lsst'"):
        ab.predict_catalog(model, lsdb.open_catalog("objects").query("redshift < 1"))


def test_catalogue_at_http_url_is_read_by_predict_and_command(command, model, survey_frame, http_root, cluster):
    catalog = lsdb.from_dataframe(survey_frame[:300], catalog_name="objects", margin_threshold=None)
    catalog.write_catalog("objects", progress_bar=False)
    expected = model.predict("objects")
    assert_same_rows(model.predict(f"{http_root}/objects").to_pandas(), expected)
    model.save("model.npz")
    flags = ("--models=model.npz", f"--apply={http_root}/objects", "--scheduler", cluster.scheduler_address)
    assert command(*flags) == 0
    assert_same_rows(lsdb.open_catalog("out/photoz").compute(), ab.load("out").predict("objects"))


def test_fit_and_command_with_hats_collection_exclude_margin_rows(command, model, hats_root, survey_frame):
    trained_model = ab.fit(hats_root, method="tpz", n_trees=5)
    np.testing.assert_array_equal(
        trained_model.predict(survey_frame)["yvals"],
        ab.fit(survey_frame, method="tpz", n_trees=5).predict(survey_frame)["yvals"],
    )
    model.save("model.npz")
    assert command("--models=model.npz", "--apply", f"{hats_root}/**/*.parquet") == 0
    assert sum(len(pd.read_parquet(file)) for file in Path("out/photoz").rglob("*.parquet")) == 1200


def test_command_with_invalid_hats_input_fails_before_prediction(command, model, hats_root, capsys, monkeypatch):
    def run_failing_command(*flags, apply="copy"):
        assert command("--models=model.npz", "--apply", apply, *flags) == 1
        stderr = capsys.readouterr().err
        assert "Applying" not in stderr
        return stderr

    model.save("model.npz")
    shutil.copytree(hats_root, "copy")
    assert "no column 'g'" in run_failing_command("--band-columns={mag_g_lsst: g}")
    assert "must be parquet" in run_failing_command("--table-format=fits")
    assert "margin catalogue" in run_failing_command(apply=next(Path("copy").glob("*arcs")))
    last_partition = find_catalogue_files("copy").paths[-1]
    last_partition.write_bytes(last_partition.read_bytes()[:-100])
    assert f"Cannot read {last_partition}" in run_failing_command()
    last_partition.unlink()
    assert f"{last_partition}, which is missing" in run_failing_command()
    monkeypatch.setitem(sys.modules, "hats", None)
    assert "pip install '.[lsdb]'" in run_failing_command()


def test_prediction_with_unloaded_columns_or_wrong_input_type_raises_input_error(model, hats_root, survey_frame):
    with pytest.raises(ab.InputError, match=r"mag_u_lsst.*not loaded"):
        ab.predict_catalog(model, lsdb.open_catalog(hats_root, columns=["id", "ra", "dec"]))
    with pytest.raises(ab.InputError, match="lazy LSDB catalogue"):
        model.predict(lsdb.open_catalog(hats_root))
    with pytest.raises(ab.InputError, match="not a DataFrame"):
        ab.predict_catalog(model, survey_frame)
