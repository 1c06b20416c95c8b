"""Time a distilled model through each interface, with its teacher, GPz and KNN in the same run.

python benchmarks/distilled_speed.py [SECTION ...] [--keep DIR]

Every model is trained on DC2. Ours are trained for the survey, with the population.
"""

import contextlib
import functools
from pathlib import Path

from running import run_sections
from scoring import print_table
from speed import FAST_PEERS, PEER_ROWS, PYTHON_INTERFACES, STARTUP_ROWS, Throughput, measure_interleaved
from timing import run_stage
from workloads import (
    ensure_catalogue,
    ensure_survey_models,
    measure_cli,
    measure_predict,
    measure_predict_catalog,
    measure_stage,
)

ROW_COUNT, COMMAND_ROW_COUNT = 2_000_000, 10_000_000
OUTPUT_PATH = Path("distilled_pz.hdf5")


def apply_model(model, row_count, storage="mixture", **run_options):
    """Run `AfterburnerEstimator`, and return the cost."""
    files = {"model": model, "input": ensure_catalogue(row_count), "output": OUTPUT_PATH}
    return run_stage("AfterburnerEstimator", files, {"storage": storage}, **run_options)


def apply_peer(peer, row_count):
    """Run a peer's estimator on at most its `PEER_ROWS`, and return the cost."""
    return measure_stage(peer, ensure_catalogue(min(row_count, PEER_ROWS[peer])))


def print_comparison(title, runs, row_count, row_counts=None):
    """Time `runs` and the fast peers, interleaved, and print each rate as a multiple of the peers'."""
    runs = runs | {peer: functools.partial(apply_peer, peer) for peer in FAST_PEERS}
    row_counts = PEER_ROWS | (row_counts or {})
    runs = {
        name: lambda count, name=name, run=run: run(min(count, row_counts.get(name, count)))
        for name, run in runs.items()
    }
    table = {
        name: Throughput(row_counts.get(name, row_count), *costs)
        for name, costs in measure_interleaved(runs, (STARTUP_ROWS, row_count)).items()
    }
    rows = [
        {"Work": name, "Galaxies/s": result}
        | {f"× {peer}": f"{result.rate / table[peer].rate:.3g}" for peer in FAST_PEERS}
        | {"100 rows": f"{result.startup_cost.seconds:.1f} s", "Peak memory": f"{result.full_cost.megabytes:.0f} MB"}
        for name, result in table.items()
    ]
    print_table(title, rows)


def benchmark_interfaces():
    """Print the throughput of the distilled model through each interface."""
    teacher, distilled = ensure_survey_models(ROW_COUNT)
    apply_model(distilled, ROW_COUNT // 10)  # This also compiles the kernels.
    print(f"A mixture file has {OUTPUT_PATH.stat().st_size / (ROW_COUNT // 10):.0f} bytes for each galaxy.")
    runs = {
        "Mixtures, ceci": functools.partial(apply_model, distilled),
        **{
            f"The same, {interface}": functools.partial(apply_model, distilled, interface=interface)
            for interface in PYTHON_INTERFACES
        },
        "The same, `predict`": lambda count: measure_predict(ensure_catalogue(count), distilled, "mixture"),
        "Gridded PDFs, ceci": functools.partial(apply_model, distilled, storage="full"),
        "The teacher, ceci": functools.partial(apply_model, teacher, storage="full"),
    }
    print_comparison("A distilled model", runs, ROW_COUNT, {"The teacher, ceci": ROW_COUNT // 4})


def benchmark_command():
    """Print the throughput of the command, which adapts and distils the teacher, and writes every output."""
    teacher = ensure_survey_models(ROW_COUNT)[0]

    def run_command(count):
        return measure_cli("--models", teacher, "--apply", ensure_catalogue(count), "--storage=mixture")

    print_comparison(f"{COMMAND_ROW_COUNT:,} rows", {"The command": run_command}, COMMAND_ROW_COUNT)


def benchmark_parallelism():
    """Print the rates on one and two single-threaded MPI ranks and Dask workers, and the growth of the memory."""
    distilled = ensure_survey_models(ROW_COUNT)[1]
    runs = {
        "MPI": lambda ranks, count: apply_model(distilled, count, ranks=ranks, threads=1),
        "LSDB": lambda workers, count: measure_predict_catalog(count, workers, distilled),
    }
    rows = []
    for name, run in runs.items():
        runs_by_count = {count: functools.partial(run, count) for count in (1, 2)}
        costs = measure_interleaved(runs_by_count, (STARTUP_ROWS, ROW_COUNT))
        one, two = (Throughput(ROW_COUNT, *costs[count]) for count in (1, 2))
        rows.append({"Interface": name, "One": one, "Two": two, "Ratio": f"{two.rate / one.rate:.2f}"})
    print_table("Galaxies/s on one and two processes", rows)
    megabytes = (apply_model(distilled, count).megabytes for count in (ROW_COUNT // 10, ROW_COUNT))
    print("\nPeak memory on a tenth of the rows, and on all: {:.0f} and {:.0f} MB.".format(*megabytes))


def run_in_directory(section, output_directory):
    """Run `section` with `output_directory` as the working directory."""
    with contextlib.chdir(output_directory):
        section()


SECTIONS = {"interfaces": benchmark_interfaces, "command": benchmark_command, "parallel": benchmark_parallelism}

if __name__ == "__main__":
    run_sections({name: functools.partial(run_in_directory, section) for name, section in SECTIONS.items()}, __doc__)
