"""Time the population, distillation and cosmology features through each interface, on few rows and on a million.

python benchmarks/feature_speed.py [--keep DIR]
"""

import contextlib
import sys
from pathlib import Path

from running import run_sections
from scoring import print_table
from timing import measure_command, run_stage
from workloads import ensure_catalogue, ensure_survey_models, load_source_tables, measure_cli, measure_lsdb_statement

ROW_COUNTS, MODEL_ROW_COUNT, REFERENCE_ROWS = (100, 1_000_000), 2_000_000, 50_000
STAGE_INTERFACES = ("ceci", "stage object", "rail.interactive")
PYTHON_PROGRAM = "import sys, rail.afterburner as ab; model, survey, reference = ab.load(sys.argv[1]), *sys.argv[2:]; "
PYTHON_STATEMENTS = {
    "Training without spectra": "ab.fit(survey=survey)",
    "Distillation": "model.distill(survey)",
    "The best sample": "model.predict(survey).optimize_selection()",
    "Clustering redshifts": "ab.estimate_clustering_nz('table.parquet', reference, nz='nz')",
    "`select_targets`": "model.select_targets(survey, target_count=50)",
}
LSDB_STATEMENTS = {
    "Distillation": "ab.summarize_catalog(model, catalog, distill=True)",
    "The best sample": "ab.summarize_catalog(model, catalog, optimize_selection=True)",
    "Clustering redshifts": "ab.estimate_clustering_nz(lsdb.open_catalog('table_hats'), '{reference}', nz='nz')",
}
CLUSTERING_INPUT_STATEMENT = (
    "import lsdb; result = model.predict(survey); result.nz().write('nz'); table = result.to_pandas(); "
    "table.to_parquet('table.parquet'); "
    "lsdb.from_dataframe(table, partition_rows=150_000, highest_order=9).write_catalog('table_hats')"
)


def list_stages(model, survey, reference):
    """Return the stage of each feature that has one, with its files by tag and its options."""
    model_files = {"model": model, "input": survey}
    clustering_files = {"input": "table.parquet", "nz": "nz/nz.hdf5", "reference": reference, "randoms": None}
    clustering_outputs = {"clustering": "c.hdf5", "single_NZ": "n.hdf5", "sacc": "n.sacc", "output": "samples.hdf5"}
    return {
        "Training without spectra": (
            "PopulationCreator",
            {"input": survey, "output": "simulated.hdf5"},
            load_source_tables(6)[2],
        ),
        "Distillation": ("ModelDistiller", model_files | {"output": "scratch.model"}, {}),
        "The best sample": ("CosmologyEvaluator", model_files | {"output": "forecasts.hdf5"}, {}),
        "Clustering redshifts": ("ClusteringNzSummarizer", clustering_files | clustering_outputs, {}),
    }


def measure_feature_interfaces(name, model, row_count, reference):
    """Return the cost of one feature through each interface, or None for an interface that lacks it."""
    inputs = model, ensure_catalogue(row_count), reference
    costs = {"Python": measure_command(sys.executable, "-c", PYTHON_PROGRAM + PYTHON_STATEMENTS[name], *inputs)}
    stage = list_stages(*inputs).get(name)
    costs |= {interface: stage and run_stage(*stage, interface) for interface in STAGE_INTERFACES}
    flags = {
        "Training without spectra": [],
        "Distillation": ["--models", model, "--distill=true"],
        "The best sample": ["--models", model, "--optimize-selection"],
        "Clustering redshifts": ["--models", model, "--reference", reference],
    }.get(name)
    costs["Command"] = None if flags is None else measure_cli("--apply", inputs[1], *flags)
    statement = LSDB_STATEMENTS.get(name)
    costs["LSDB"] = statement and measure_lsdb_statement(statement.format(reference=reference), model, row_count)
    return costs


def benchmark_features(output_directory):
    """Print the wall time of each feature, including start-up. Clustering needs more than 100 rows."""
    with contextlib.chdir(output_directory):
        teacher, distilled = ensure_survey_models(MODEL_ROW_COUNT)
        reference, rows = ensure_catalogue(REFERENCE_ROWS, training=True), []
        if not Path("table_hats").exists():
            inputs = distilled, ensure_catalogue(ROW_COUNTS[1]), reference
            measure_command(sys.executable, "-c", PYTHON_PROGRAM + CLUSTERING_INPUT_STATEMENT, *inputs)
        for name in PYTHON_STATEMENTS:
            for row_count in ROW_COUNTS[name == "Clustering redshifts" :]:
                costs = measure_feature_interfaces(name, teacher, row_count, reference)
                cells = {interface: f"{cost.seconds:.1f} s" if cost else "" for interface, cost in costs.items()}
                rows.append({"Task": name, "Rows": f"{row_count:,}"} | cells)
                print(*rows[-1].values(), sep=", ", file=sys.stderr)
    print_table("Features", rows)


if __name__ == "__main__":
    run_sections({"features": benchmark_features}, __doc__)
