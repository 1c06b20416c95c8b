"""ceci, stage objects, rail.interactive and MPI give the same results."""

import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import qp
import yaml
from astropy.table import Table
from helpers import (
    REPOSITORY_ROOT,
    SMALL_NNC_OPTIONS,
    SPECTRA_ONLY,
    assert_columns_equal,
    copy_rows,
    make_quiet_stage,
    read_hdf5_table,
    read_stage_output,
    run_subprocess,
    to_column_dict,
    write_hdf5_table,
)

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.io.models import save_model
from rail.afterburner.stages.output_writers import CHUNKS_PER_WRITE
from rail.afterburner_stages import CatalogueConverter


def prepare_stage_command(applier, table, **options):
    """Write the inputs of `applier` to files, and return the Python arguments that run its stage through ceci."""
    save_model(applier.model, "model.npz")
    files = {"model": "model.npz", "input": write_hdf5_table("input.hdf5", table), "output": "output.hdf5"}
    for tag, value in applier.inputs(table).items():
        files[tag] = f"{tag}.hdf5"
        value.write_to(files[tag]) if tag == "pz" else write_hdf5_table(files[tag], value)
    name = f"{applier.stage_class.__module__}.{applier.stage_class.name}"
    return ["-m", "ceci", name, *(f"--{key}={value}" for key, value in (files | options).items())]


def test_shipped_pipeline_through_ceci_matches_python_api(train, survey):
    config = {"tpz_inform": {"n_trees": 40}, "nnc_inform": SMALL_NNC_OPTIONS, "nnc_apply": {"keep_fraction": 0.5}}
    Path("config.yaml").write_text(yaml.safe_dump(config | {"global": {"chunk_size": 333}, "adapt": SPECTRA_ONLY}))
    files = [
        f"inputs.{tag}={write_hdf5_table(f'{tag}.hdf5', table)}" for tag, table in (("train", train), ("apply", survey))
    ]
    run_subprocess("ceci", REPOSITORY_ROOT / "pipelines/tpz_nnc.yaml", "config=config.yaml", *files)
    adapted = make_quiet_stage(stages.SurveyAdapter).adapt(train, survey).data
    tpz = ab.fit(adapted, method="tpz", n_trees=40)
    pz, nnc = tpz.predict(survey).to_qp(), ab.fit(adapted, method="nnc", pz=tpz.predict(adapted), **SMALL_NNC_OPTIONS)
    assert_columns_equal(read_stage_output("outputs/tpz_nnc/pz.hdf5"), pz)
    expected = make_quiet_stage(stages.NNCClassifier, model=nnc, keep_fraction=0.5).classify(survey, pz).data
    assert_columns_equal(read_stage_output("outputs/tpz_nnc/scores.hdf5"), expected)
    assert qp.read("outputs/tpz_nnc/pz.hdf5").npdf == 1200


def test_interactive_applier_in_memory_matches_stage_and_writes_no_file(applier, survey, tmp_path):
    import rail.interactive

    table, stage_class = copy_rows(survey, slice(100)), applier.stage_class
    function = getattr(getattr(rail.interactive.estimation.algos, applier.name), stage_class.interactive_function)
    assert_columns_equal(
        function(input_data=table, model=applier.model, **applier.inputs(table))["output"], applier(table)
    )
    assert not list(tmp_path.iterdir())


def test_interactive_informer_in_memory_matches_stage_and_writes_no_file(train, survey, pz, tmp_path):
    from rail.interactive.estimation.algos import tpz

    model = tpz.tpz_informer(training_data=train, n_trees=40)["model"]
    assert_columns_equal(tpz.tpz_estimator(input_data=survey, model=model)["output"], pz)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("peers", ["with", "without"])
def test_rail_import_with_or_without_peers_finds_all_stages_without_tensorflow(peers):
    program = f"""
import functools, sys
if {peers == "without"}:
    sys.modules.update(dict.fromkeys(["rail.rail_tpz", "rail.flexzboost", "rail.sklearn", "rail.bpz"]))
import rail.interactive, rail.stages
for name in {stages.__all__}:
    stage_class = getattr(rail.stages, name)
    path = [*stage_class.__module__.split(".")[1:], stage_class.interactive_function]
    assert "Parameters" in functools.reduce(getattr, path, rail.interactive).__doc__
print(hasattr(rail.stages, "KNearNeighEstimator"), "tensorflow" in sys.modules)
"""
    if peers == "with":
        pytest.importorskip("rail.sklearn")
    assert run_subprocess(sys.executable, "-c", program).stdout.split()[-2:] == [str(peers == "with"), "False"]


@pytest.mark.parametrize("mode", ["return", "default"])
def test_estimator_called_twice_returns_independent_outputs(tpz, survey, pz, mode):
    estimator = make_quiet_stage(stages.TPZEstimator, model=tpz, output_mode=mode)
    first, second = estimator.estimate(survey), estimator.estimate(copy_rows(survey, slice(5)))
    assert_columns_equal(first.data, pz)
    assert_columns_equal(second.data, copy_rows(to_column_dict(pz), slice(5)))


def test_estimator_with_progress_enabled_logs_row_count(tpz, survey, capsys):
    make_quiet_stage(stages.TPZEstimator, model=tpz, progress=True).estimate(survey)
    assert "[TPZEstimator] 1,200 of 1,200 galaxies" in capsys.readouterr().err


def run_under_mpi(rank_count, *arguments, **options):
    pytest.importorskip("mpi4py")
    return run_subprocess("mpiexec", "-n", rank_count, sys.executable, *arguments, "--mpi", **options)


def test_applier_under_mpi_matches_serial_run(applier, survey):
    table, options = copy_rows(survey, slice(301)), {} if applier.gives_pdfs else {"keep_fraction": 0.4}
    run_under_mpi(2, *prepare_stage_command(applier, table, chunk_size=50, **options))
    assert_columns_equal(read_stage_output("output.hdf5"), applier(table, **options))


@pytest.mark.parametrize("applier", ["tpz"], indirect=True)
def test_applier_with_unequal_write_counts_of_ranks_matches_serial_run(applier, survey):
    table = copy_rows(survey, slice(10 * (2 * 3 * CHUNKS_PER_WRITE + 1)))
    run_under_mpi(3, *prepare_stage_command(applier, table, chunk_size=10))
    assert_columns_equal(read_stage_output("output.hdf5"), applier(table))


@pytest.mark.parametrize("applier", ["tpz"], indirect=True)
def test_applier_with_more_ranks_than_rows_matches_serial_run(applier, survey):
    run_under_mpi(3, *prepare_stage_command(applier, copy_rows(survey, slice(2))))
    assert_columns_equal(read_stage_output("output.hdf5"), applier(copy_rows(survey, slice(2))))


@pytest.mark.parametrize("applier", ["tpz"], indirect=True)
def test_applier_with_one_failing_rank_aborts_job(applier, survey):
    Path("failing.py").write_text("""
from ceci.stage import PipelineStage
from mpi4py import MPI
from rail.estimation.algos.tpz import TPZModel
original_predict = TPZModel.predict_batch
TPZModel.predict_batch = lambda *arguments: 1 / 0 if MPI.COMM_WORLD.rank == 1 else original_predict(*arguments)
PipelineStage.main()
""")
    result = run_under_mpi(
        2, "failing.py", *prepare_stage_command(applier, survey, chunk_size=100)[2:], check=False, timeout=60
    )
    assert result.returncode != 0
    assert "ZeroDivisionError" in result.stderr
    assert not Path("output.hdf5").exists()


def test_catalogue_converter_under_mpi_handles_string_ids_and_special_column_names(survey):
    table = survey | {"id": np.array([f"galaxy {row}" for row in range(1200)], "S")}
    Table(table | {"u/g": table["mag_u_lsst"]}, units={"u/g": "mag"}).write("survey.fits")
    arguments = ["-m", "ceci", "rail.tools.afterburner_catalogues.CatalogueConverter", "--input=survey.fits"]
    run_under_mpi(3, *arguments, "--output=parallel.hdf5", "--chunk_size=200")
    make_quiet_stage(CatalogueConverter, output_mode="default", output="serial.hdf5").create("survey.fits")
    assert_columns_equal(read_hdf5_table("parallel.hdf5"), read_hdf5_table("serial.hdf5"))
    with h5py.File("parallel.hdf5") as file:
        assert file["photometry/u_g"].attrs["unit"] == "mag"
        assert file["photometry/id"][-1] == b"galaxy 1199"


@pytest.mark.parametrize("applier", ["tpz"], indirect=True)
def test_estimator_in_return_mode_under_mpi_returns_all_rows_on_rank_0(applier, survey):
    save_model(applier.model, "model.npz")
    write_hdf5_table("survey.hdf5", survey)
    Path("returning.py").write_text("""
from mpi4py import MPI
from rail.estimation.algos.tpz import TPZEstimator
stage = TPZEstimator.make_stage(model="model.npz", output_mode="return", chunk_size=100)
stage.setup_mpi(MPI.COMM_WORLD)
pz = stage.estimate("survey.hdf5")
if stage.rank == 0:
    pz.data.write_to("returned.hdf5")
""")
    run_under_mpi(2, "returning.py", timeout=60)
    np.testing.assert_array_equal(read_stage_output("returned.hdf5")["zmean"], applier(survey).ancil["zmean"])


def test_informer_under_mpi_writes_same_model_as_serial_run(train, tpz):
    save_model(tpz, "serial.npz")
    files = [f"--input={write_hdf5_table('train.hdf5', train)}", "--model=parallel.npz"]
    run_under_mpi(2, "-m", "ceci", "rail.estimation.algos.tpz.TPZInformer", *files, "--n_trees=40")
    assert Path("parallel.npz").read_bytes() == Path("serial.npz").read_bytes()
