"""Create the catalogues, models and upstream outputs that the stages are timed on, in the working directory."""

import functools
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from astropy.table import Table
from catalogues import get_data_directory, get_dataset, read_table, resample_table, write_table
from timing import get_stage_class, measure_command, run_stage

from rail.afterburner.workflow.mock_positions import MockOptions, generate_mock_positions

SPECTRA_COUNT = 100_000
CHAIN = ("TPZ", "Refiner", "NNC")
METHODS = (*CHAIN, "NezNet", "Sharpener")
OTHER_STAGES = {
    "TomographicBinner": {},
    "SEDMatchCreator": {},
    "ClusteredMockCreator": {"ra_col": "mock_ra", "dec_col": "mock_dec"},
    "CatalogueConverter": {},
    "TrainingSplitter": {},
    "SelectionEvaluator": {},
    "TomographyEvaluator": {},
    "ReportWriter": {},
}
CLASSIFIERS = ("NNC", "NezNet")
WRITERS = {
    "hdf5": write_table,
    "pq": lambda path, table: pd.DataFrame(table).to_parquet(path),
    "fits": lambda path, table: Table(table).write(path),
}


@functools.cache
def load_source_tables(n_bands):
    """Return the training table, the test table and the band options of the dataset with `n_bands` bands."""
    if n_bands != 9:
        dataset = get_dataset({5: "hsc", 6: "dc2"}[n_bands])
        return read_table(dataset.train), read_table(dataset.test), dataset.options
    bands = [*(f"mag_{band}_lsst" for band in "ugrizy"), *(f"mag_{band}_roman" for band in "YJH")]
    table = read_table(get_data_directory() / "challenge_training.hdf5")
    return table, table, {"bands": bands, "err_bands": [f"{band}_err" for band in bands], "nondetect_val": np.nan}


def ensure_catalogue(row_count, n_bands=6, suffix="hdf5", training=False):
    """Return the path of a resampled catalogue of `row_count` rows, or for None of the original training set."""
    path = Path(f"{'train' if training else 'survey'}_{n_bands}_{row_count}.{suffix}")
    if not path.exists():
        train, test, options = load_source_tables(n_bands)
        table = (
            dict(train)
            if row_count is None
            else resample_table(train if training else test, options, row_count, int(training))
        )
        hashes = np.random.default_rng(int(training)).integers(2**63, size=len(table["redshift"]), dtype=np.uint64)
        mock_options = MockOptions(field_size=4, groups_per_shell=60)
        table["ra"], table["dec"] = generate_mock_positions(table["redshift"], hashes, mock_options)
        WRITERS[suffix](path, table)
    return path


def _prepare_inputs(name, method, table, n_bands, training_rows):
    """Return the input files of the stage `name`: TPZ's PDFs if it produces PDFs, and otherwise the Refiner's."""
    upstream_stages = {
        "pz": "TPZ" if method in ("Refiner", "Sharpener") else "Refiner",
        "scores": "NNC",
        "bins": "TomographicBinner",
    }
    models = {"model": method} | {f"{chain_method.lower()}_model": chain_method for chain_method in CHAIN}

    def prepare_input(tag):
        if tag in upstream_stages:
            return ensure_output(upstream_stages[tag], table, n_bands, training_rows)
        if tag in models:
            return ensure_model(models[tag], n_bands, training_rows)
        return ensure_catalogue(SPECTRA_COUNT, n_bands, training=True) if tag == "spec" else table

    return {tag: prepare_input(tag) for tag in get_stage_class(name).input_tags()}


def measure_training(method, n_bands=6, row_count=None, suffix="hdf5", interface="ceci"):
    """Train a model, and return the cost."""
    name, table = f"{method}Informer", ensure_catalogue(row_count, n_bands, suffix, training=True)
    files = _prepare_inputs(name, method, table, n_bands, row_count) | {
        "model": f"{method}_{n_bands}_{row_count}.model"
    }
    return run_stage(name, files, load_source_tables(n_bands)[2], interface)


def ensure_model(method, n_bands=6, row_count=None):
    """Return the path of the model of `method`, training it if the file does not exist."""
    path = Path(f"{method}_{n_bands}_{row_count}.model")
    if not path.exists():
        measure_training(method, n_bands, row_count)
    return path


def ensure_output(method, table, n_bands=6, training_rows=None):
    """Return the path of the output of `method` for `table`, running the stage if the file does not exist."""
    path = Path(f"{method}_{training_rows}_of_{table.stem}.hdf5")
    if not path.exists():
        measure_stage(method, table, n_bands, training_rows, output_path=path)
    return path


def measure_stage(method, table, n_bands=6, training_rows=None, options=None, output_path=None, **run_options):
    """Run the prediction stage of `method`, or one of `OTHER_STAGES`, on `table`, and return the cost."""
    name = method if method in OTHER_STAGES else method + ("Classifier" if method in CLASSIFIERS else "Estimator")
    if name in ("SEDMatchCreator", "SelectionEvaluator"):
        options = load_source_tables(n_bands)[2] | (options or {})
    outputs = {
        tag: output_path or f"scratch_{tag}.{handle_class.suffix}"
        for tag, handle_class in get_stage_class(name).outputs
    }
    files = _prepare_inputs(name, method, table, n_bands, training_rows) | outputs
    return run_stage(name, files, OTHER_STAGES.get(method, {}) | (options or {}), **run_options)


def measure_predict(table, model=None, storage="full"):
    """Load a model (default: the chain) in a new process, call `predict` on `table`, and return the cost."""
    program = "import sys, rail.afterburner as ab; ab.load(sys.argv[1]).predict(sys.argv[2], storage=sys.argv[3])"
    return measure_command(sys.executable, "-c", program, model or ensure_model("Afterburner"), table, storage)


def ensure_survey_models(row_count):
    """Return the paths of the chain trained for a survey of `row_count` rows with the population, and distilled."""
    teacher, distilled, survey = Path("teacher.model"), Path("distilled.model"), ensure_catalogue(row_count)
    if not teacher.exists():
        files = {"input": ensure_catalogue(None, training=True), "model": teacher}
        run_stage("AfterburnerInformer", files, load_source_tables(6)[2] | {"survey": str(survey)})
    if not distilled.exists():
        run_stage("ModelDistiller", {"model": teacher, "input": survey, "output": distilled})
    return teacher, distilled


def measure_cli(*arguments, threads=None):
    """Run `rail-afterburner run` with an empty output directory, and return the cost."""
    shutil.rmtree("run", ignore_errors=True)
    return measure_command("rail-afterburner", "run", "--out", "run", *arguments, threads=threads)


def write_partitioned_catalogue(row_count, file_count):
    """Write a catalogue as `file_count` Parquet files, and return their directory."""
    directory = Path(f"survey_{row_count}_in_{file_count}")
    directory.mkdir(exist_ok=True)
    table = pd.DataFrame(read_table(ensure_catalogue(row_count)))
    for index in range(file_count):
        table[index::file_count].to_parquet(directory / f"{index}.parquet", index=False)
    return directory


def ensure_hats_catalogue(row_count):
    """Return the path of a HATS collection with a margin, in partitions of up to 150,000 rows."""
    import lsdb

    directory = Path(f"hats_{row_count}")
    if not directory.exists():
        table = pd.DataFrame(read_table(ensure_catalogue(row_count)))
        catalog = lsdb.from_dataframe(table, catalog_name="objects", partition_rows=150_000, highest_order=9)
        catalog.write_catalog(directory, progress_bar=False)
    return directory


PREDICT_CATALOG_PROGRAM = """
import pathlib, sys
PANDAS_WRITE_OPTIONS = {"compression": "snappy"}
import rail.afterburner as ab
if __name__ == "__main__":
    model, root, worker_count = ab.load(sys.argv[1]), pathlib.Path(sys.argv[2]), int(sys.argv[3])
    if worker_count:
        import distributed, lsdb
        with distributed.Client(n_workers=worker_count, threads_per_worker=1, dashboard_address=None):
            table = ab.predict_catalog(model, lsdb.open_catalog(root))
            table.write_catalog("photoz", overwrite=True, as_collection=False, write_table_kwargs=PANDAS_WRITE_OPTIONS)
    else:
        for file in root.glob("objects/dataset/*/*/*.parquet"):
            model.predict(file).to_pandas().to_parquet("photoz.parquet")
"""


def measure_predict_catalog(row_count, worker_count, model=None):
    """Time writing a HATS catalogue's flat table through LSDB, or file by file if `worker_count` is 0."""
    Path("through_lsdb.py").write_text(PREDICT_CATALOG_PROGRAM)
    return measure_command(
        sys.executable,
        "through_lsdb.py",
        model or ensure_model("Afterburner"),
        ensure_hats_catalogue(row_count),
        worker_count,
        threads=1,
    )


FEATURE_STATEMENTS = {
    "adapt": "model.adapt(survey)",
    "n(z)": "model.nz(survey)",
    "table": "model.predict(survey).to_pandas().to_parquet('photoz.parquet')",
}
LSDB_PROGRAM = """
import sys, distributed, lsdb, rail.afterburner as ab
if __name__ == "__main__":
    with distributed.Client(n_workers=2, threads_per_worker=1, dashboard_address=None):
        model, catalog = sys.argv[1], lsdb.open_catalog(sys.argv[2])
        {statement}
"""


def measure_lsdb_statement(statement, model, row_count):
    """Return the cost of `statement` on two Dask workers. It may use `model`, and the `catalog` of `row_count` rows."""
    Path("lsdb_statement.py").write_text(LSDB_PROGRAM.format(statement=statement))
    return measure_command(sys.executable, "lsdb_statement.py", model, ensure_hats_catalogue(row_count))


def measure_feature(name, row_count, interface):
    """Return the cost of adaptation, n(z) or the flat table; only the stages get precomputed PDFs and bins."""
    table, chain = ensure_catalogue(row_count), ensure_model("Afterburner")
    if interface == "Python":
        program = "import sys, rail.afterburner as ab; model, survey = ab.load(sys.argv[1]), sys.argv[2]; "
        return measure_command(sys.executable, "-c", program + FEATURE_STATEMENTS[name], chain, table)
    if interface == "LSDB":
        return measure_lsdb_statement("ab.summarize_catalog(model, catalog)", chain, row_count)
    pz, bins = ensure_output("Afterburner", table), Path(f"bins_of_{table.stem}.hdf5")
    if not bins.exists():
        run_stage("TomographicBinner", {"pz": pz, "scores": None, "output": bins})
    binned_inputs = {"input": table, "pz": pz, "bins": bins}
    nz_outputs = {"single_NZ": "nz.hdf5", "sacc": "nz.sacc", "txpipe": "nz_txpipe.hdf5", "output": "nz_samples.hdf5"}
    stages = {
        "adapt": ("ModelAdapter", {"model": chain, "input": table, "output": "adapted.model"}),
        "n(z)": ("CalibratedNzSummarizer", {"model": chain} | binned_inputs | nz_outputs),
        "table": ("PhotozTableWriter", binned_inputs | {"scores": None, "output": "photoz.parquet"}),
    }
    return run_stage(*stages[name], interface=interface)
