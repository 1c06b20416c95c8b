"""The shipped YAML, the RailPipeline classes, and RAIL's built-in pipelines."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import qp
import yaml
from ceci.pipeline import Pipeline
from helpers import (
    REPOSITORY_ROOT,
    SMALL_OPTIONS_BY_STAGE,
    copy_rows,
    make_band_options,
    read_stage_output,
    run_pipeline_in_process,
    run_subprocess,
    write_hdf5_table,
)

from rail.afterburner.cli.ceci_files import write_yaml
from rail.afterburner.errors import InputError
from rail.afterburner.io.models import load_model
from rail.pipelines.estimation import afterburner as pipelines

PIPELINE_CLASSES = {
    "tpz_nnc": pipelines.TPZNNCPipeline,
    "afterburner": pipelines.AfterburnerPipeline,
    "any_estimator": pipelines.AnyEstimatorPipeline,
    "augmented": pipelines.AugmentedPipeline,
    "neighbours": pipelines.NeighboursPipeline,
    "population": pipelines.PopulationPipeline,
    "tomography": pipelines.AfterburnerTomographyPipeline,
}
SMALL_FLEXZBOOST_OPTIONS = {
    "nbump": 1,
    "nsharp": 1,
    "max_basis": 8,
    "regression_params": {"max_depth": 3, "objective": "reg:squarederror"},
}


def load_shipped_pipeline(name):
    if name == "any_estimator":
        pytest.importorskip("rail.flexzboost")
    return yaml.safe_load((REPOSITORY_ROOT / f"pipelines/{name}.yaml").read_text())


def test_pipeline_directory_has_one_yaml_per_class():
    assert {path.stem for path in (REPOSITORY_ROOT / "pipelines").glob("*.yaml")} == {*PIPELINE_CLASSES, "config"}


@pytest.mark.parametrize("name", PIPELINE_CLASSES)
def test_pipeline_class_with_defaults_matches_shipped_yaml(name):
    document = load_shipped_pipeline(name)
    class_stages = {stage.instance_name: (stage.name, stage.get_aliases()) for stage in PIPELINE_CLASSES[name]().stages}
    assert class_stages == {entry["name"]: (entry["classname"], entry["aliases"]) for entry in document["stages"]}
    assert document["inputs"] == PIPELINE_CLASSES[name].default_input_dict
    dry_run_pipeline = Pipeline.create(
        document | {"config": str(REPOSITORY_ROOT / document["config"]), "dry_run": True}
    )
    assert len(dry_run_pipeline.stages) == len(class_stages)


def test_pipeline_class_after_save_keeps_preset_and_model_bands(train):
    pipeline, bands = pipelines.TPZNNCPipeline(), {"bands": ["mag_g_lsst", "mag_r_lsst"], "preset": "paper"}
    inputs = dict.fromkeys(("train", "apply"), str(write_hdf5_table("train.hdf5", copy_rows(train, slice(300)))))
    config = {
        "adapt": SMALL_OPTIONS_BY_STAGE["adapt"],
        "tpz_inform": bands | SMALL_OPTIONS_BY_STAGE["tpz_inform"],
        "nnc_inform": SMALL_OPTIONS_BY_STAGE["nnc_inform"],
    }
    pipeline.initialize(inputs, {"output_dir": ".", "log_dir": ".", "resume": False}, config)
    pipeline.save("saved.yaml")
    run_pipeline_in_process("saved.yaml")
    model = load_model("tpz_model.npz")
    assert (model.options.min_leaf, len(model.bands)) == (30, 2)
    assert len(read_stage_output("scores.hdf5")["selected"]) == 300


def run_small_pipeline(name, train, survey, **config):
    position_columns = ("ra", "dec", "mock_position")
    tables = {"train": copy_rows(train, slice(1000)), "apply": survey}
    inputs = {
        tag: write_hdf5_table(
            f"{tag}.hdf5", {key: column for key, column in table.items() if key not in position_columns}
        )
        for tag, table in tables.items()
    }
    write_yaml(
        Path("config.yaml"),
        yaml.safe_load((REPOSITORY_ROOT / "pipelines/config.yaml").read_text()) | SMALL_OPTIONS_BY_STAGE | config,
    )
    write_yaml(
        Path("pipeline.yaml"),
        load_shipped_pipeline(name) | {"inputs": inputs, "config": "config.yaml", "output_dir": "."},
    )
    run_pipeline_in_process("pipeline.yaml")


def test_tomography_pipeline_on_dc2_gives_ordered_accurate_nz(train, survey):
    run_small_pipeline("tomography", train, survey, **{"global": {"signal_to_noise": False, "max_search_bins": 2}})
    medians = qp.read("nz.hdf5").median().ravel()
    assert len(medians) == 5
    assert (np.diff(medians) > 0).all()
    assert read_stage_output("nz_scores.hdf5")["rms_scaled_mean_error"] < 0.03
    assert b"reliability" in read_stage_output("selection.hdf5")["curve"]


def test_neighbours_pipeline_without_positions_uses_mock_positions(train, survey):
    run_small_pipeline("neighbours", train, survey)
    np.testing.assert_array_equal(qp.read("sharpened.hdf5").ancil["object_id"], survey["id"])
    assert np.isfinite(read_stage_output("neighbours.hdf5")["z_neighbour"]).all()


def test_any_estimator_pipeline_with_flexzboost_reduces_outliers_and_calibrates_nz(train, survey):
    run_small_pipeline("any_estimator", train, survey, peer_inform=SMALL_FLEXZBOOST_OPTIONS)
    scores = read_stage_output("scores.hdf5")
    is_outlier = np.abs(scores["zphot"] - survey["redshift"]) > 0.15 * (1 + survey["redshift"])
    assert is_outlier[scores["selected"]].mean() < 0.7 * is_outlier.mean()
    nz, bins = read_stage_output("nz.hdf5"), read_stage_output("bins.hdf5")["tomo_bin_index"]
    true_means = [survey["redshift"][bins == index].mean() for index in range(5)]
    assert (np.abs(nz["mean"] - true_means) < 3 * nz["mean_error"]).all()


def test_tpz_in_rail_pz_pipeline_writes_estimates_and_summary(train, survey):
    """Run in a subprocess, because `catalog_utils.apply_defaults` changes RAIL's shared defaults."""
    pytest.importorskip("rail.pipelines.estimation.pz_all")
    names = {"redshift": "redshift_true"}  # The column names of the catalog tag dc2.
    for band in "ugrizy":
        names[f"mag_{band}_lsst"] = f"mag_{band}_cModel_obj_dered"
        names[f"mag_err_{band}_lsst"] = f"magerr_{band}_cModel_obj"
    for file, table in (("train.hdf5", copy_rows(train, slice(500))), ("test.hdf5", survey)):
        write_hdf5_table(file, {names.get(name, name): column for name, column in table.items()}, "")
    program = """
from rail.pipelines.estimation.pz_all import PzPipeline
from rail.utils import catalog_utils
catalog_utils.apply_defaults("dc2")
tpz = {"Inform": "TPZInformer", "Estimate": "TPZEstimator", "Module": "rail.estimation.algos.tpz"}
pipeline = PzPipeline({"afterburner": tpz})
run_config = {"output_dir": ".", "log_dir": ".", "resume": False}
pipeline.initialize({"input_train": "train.hdf5", "input_test": "test.hdf5"}, run_config, None)
pipeline.save("pz.yaml")
"""
    run_subprocess(sys.executable, "-c", program)
    run_subprocess("ceci", "pz.yaml", "launcher.name=mini", "launcher.interval=0.2")
    np.testing.assert_array_equal(read_stage_output("output_estimate_afterburner.hdf5")["id"], survey["id"])
    assert list(Path().glob("summary_evaluate_afterburner*"))


@pytest.mark.parametrize("name", ["tpz", "afterburner"])
def test_rail_inform_and_estimate_pipelines_run_separately_match_model_prediction(name, train, survey):
    """pz-rail-projects builds `inform` and `estimate` separately, and derives the model's file name by convention."""
    pytest.importorskip("rail.pipelines.estimation.inform_all")
    write_hdf5_table("train.hdf5", copy_rows(train, slice(500)), "")
    write_hdf5_table("test.hdf5", survey, "")
    prefix = "TPZ" if name == "tpz" else "Afterburner"
    program = f"""
from rail.pipelines.estimation import estimate_all, inform_all
algorithms = dict(
    tested=dict(Inform="{prefix}Informer", Estimate="{prefix}Estimator", Module="rail.estimation.algos.{name}")
)
run_config = dict(output_dir=".", log_dir=".", resume=False)
for file, pipeline, inputs in (
    ("inform.yaml", inform_all.InformPipeline(algorithms), dict(input="train.hdf5")),
    (
        "estimate.yaml",
        estimate_all.EstimatePipeline(algorithms),
        dict(input="test.hdf5", model_tested="model_inform_tested.pkl"),
    ),
):
    pipeline.initialize(inputs, run_config, None)
    pipeline.save(file)
"""
    run_subprocess(sys.executable, "-c", program)
    for file in ("inform.yaml", "estimate.yaml"):
        run_subprocess("ceci", file, "launcher.name=mini", "launcher.interval=0.2")
    expected = load_model("model_inform_tested.pkl").predict(survey)
    np.testing.assert_array_equal(read_stage_output("output_estimate_tested.hdf5")["yvals"], expected["yvals"])


def test_any_estimator_pipeline_with_only_bands_suggests_sufficient_options(train, survey):
    def rename_bands(table):
        return {name.removesuffix("_lsst"): column for name, column in table.items()}

    tables, options = (
        (rename_bands(train), rename_bands(survey)),
        make_band_options("ugrizy") | {"forecast": False},
    )
    with pytest.raises(InputError, match="also need ref_band and mag_limits") as error_info:
        run_small_pipeline("any_estimator", *tables, peer_inform=SMALL_FLEXZBOOST_OPTIONS, **{"global": options})
    suggested_options = yaml.safe_load(str(error_info.value).split("\n", 1)[1])
    run_small_pipeline(
        "any_estimator", *tables, peer_inform=SMALL_FLEXZBOOST_OPTIONS, **{"global": options | suggested_options}
    )
    table = pd.read_parquet("photoz.parquet")
    np.testing.assert_array_equal(table["confidence"], read_stage_output("scores.hdf5")["confidence"])
    assert f"{table['selected'].sum():,}" in Path("report.html").read_text()
