"""Measure the speed and memory of every stage and of the peer estimators in one run, as Markdown tables.

python benchmarks/speed.py [SECTION ...] [--rows 1000000] [--keep DIR]

Rates are measured from file to file, with the time of a 100-row run subtracted. Large catalogues are observed
galaxies resampled with replacement and perturbed by their errors.
"""

import argparse
import contextlib
import functools
import tempfile
from dataclasses import dataclass
from statistics import median

from catalogues import read_table
from plain_versions import measure_blocked_matching_rate, measure_keras_neznet_rate
from running import add_keep_argument, open_output_directory
from scoring import print_table
from timing import Cost, measure_command, run_stage
from workloads import (
    CHAIN,
    FEATURE_STATEMENTS,
    METHODS,
    OTHER_STAGES,
    SPECTRA_COUNT,
    WRITERS,
    ensure_catalogue,
    ensure_hats_catalogue,
    ensure_model,
    load_source_tables,
    measure_cli,
    measure_feature,
    measure_predict,
    measure_predict_catalog,
    measure_stage,
    measure_training,
    write_partitioned_catalogue,
)

from rail.afterburner.io.models import load_model

STARTUP_ROWS, TRAINING_ROWS = 100, 100_000
PEER_ROWS = {"TPZlite": 2000, "FlexZBoost": 40_000, "KNearNeigh": 60_000, "GPz": 500_000}
FAST_PEERS = ("GPz", "KNearNeigh")
STAGES = (*METHODS, *OTHER_STAGES)
PYTHON_INTERFACES = ("stage object", "rail.interactive")
CATALOGUE_FORMATS = {
    "5 bands, Parquet": {"n_bands": 5, "suffix": "pq"},
    "9 bands, FITS": {"n_bands": 9, "suffix": "fits"},
}
REPEAT_COUNT = 3  # For measurements that are compared with a peer's.
MIN_NET_SECONDS = 0.2  # Approximate run-to-run variation of the start-up time.


@dataclass(frozen=True)
class Throughput:
    """The costs of a run on `STARTUP_ROWS` rows and of one on `row_count` rows."""

    row_count: int
    startup_cost: Cost
    full_cost: Cost

    @property
    def rate(self):
        """Rows per second, excluding the start-up time."""
        return (self.row_count - STARTUP_ROWS) / max(
            self.full_cost.seconds - self.startup_cost.seconds, MIN_NET_SECONDS
        )

    def __str__(self):
        bound = "> " if self.full_cost.seconds - self.startup_cost.seconds < MIN_NET_SECONDS else ""
        return f"{bound}{float(f'{self.rate:.3g}'):,.0f}"

    def format_cells(self, peer_rate=None):
        """Return the table cells, with the rate relative to `peer_rate` (default: that of the fastest peer)."""
        rate_cells = {
            "Galaxies/s": str(self),
            "× fastest peer": f"{float(f'{self.rate / (peer_rate or measure_fastest_peer_rate()):.3g}'):g}",
        }
        return rate_cells | {
            "100 rows": f"{self.startup_cost.seconds:.1f} s",
            "Peak memory": f"{self.full_cost.megabytes:.0f} MB",
        }

    def format_summary(self):
        """Format the rate, the start-up time and the peak memory as one cell."""
        return f"{self}/s, {self.startup_cost.seconds:.1f} s, {self.full_cost.megabytes:.0f} MB"


def aggregate_costs(costs):
    """Return the median time and the maximum memory of `costs`."""
    return Cost(median(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


def measure_repeatedly(run, repeat_count):
    """Call `run` `repeat_count` times, and return the aggregated cost."""
    return aggregate_costs([run() for _ in range(repeat_count)])


def measure_interleaved(runs, sizes, repeat_count=REPEAT_COUNT):
    """Return each run's aggregated cost at each size, interleaving them so that load changes affect all equally."""
    rounds = [{name: [run(size) for size in sizes] for name, run in runs.items()} for _ in range(repeat_count)]
    return {name: list(map(aggregate_costs, zip(*(costs[name] for costs in rounds), strict=True))) for name in runs}


@functools.cache
def measure_cost(method, row_count, n_bands=6, suffix="hdf5", repeat_count=1, options=(), **run_options):
    """Return the cached cost of applying `method` to `row_count` rows."""
    table = ensure_catalogue(row_count, n_bands, suffix)
    return measure_repeatedly(
        lambda: measure_stage(method, table, n_bands, options=dict(options), **run_options), repeat_count
    )


def measure_throughput(method, row_count, **run_options):
    """Return the throughput of `method` on `row_count` rows."""
    return Throughput(
        row_count, measure_cost(method, STARTUP_ROWS, **run_options), measure_cost(method, row_count, **run_options)
    )


def measure_peer_throughput(peer):
    """Return the throughput of `peer` on its number of rows in `PEER_ROWS`."""
    return measure_throughput(peer, PEER_ROWS[peer], repeat_count=REPEAT_COUNT if peer in FAST_PEERS else 1)


def measure_fastest_peer_rate():
    """Return the rows per second of the fastest peer."""
    return max(measure_peer_throughput(peer).rate for peer in PEER_ROWS)


def warm_kernel_cache(sections):
    """Compile the kernels that `sections` need, if they are not cached yet."""
    is_chain_only = sections and set(sections) <= {"one_model", "adapting", "hats", "features", "first_run"}
    for method in ("Afterburner",) if is_chain_only else STAGES:
        measure_stage(method, ensure_catalogue(10_000))


def benchmark_stages(row_count):
    """Print the throughput of each peer and each stage."""
    table = {peer: measure_peer_throughput(peer) for peer in PEER_ROWS}
    table |= {method: measure_throughput(method, row_count, repeat_count=REPEAT_COUNT) for method in CHAIN}
    table["TPZ trained on 100,000"] = measure_throughput(
        "TPZ", row_count, repeat_count=REPEAT_COUNT, training_rows=TRAINING_ROWS
    )
    table["TPZ, compact storage"] = measure_throughput(
        "TPZ", row_count, repeat_count=REPEAT_COUNT, options=(("storage", "compact"),)
    )
    table |= {method: measure_throughput(method, row_count) for method in STAGES if method not in CHAIN}
    print_table("Applying", [{"Stage": name} | throughput.format_cells() for name, throughput in table.items()])


def benchmark_chain(row_count):
    """Print the throughput of the chain through each interface, and of the fast peers."""

    def measure_separate_stages(count):
        costs = [measure_stage(method, ensure_catalogue(count)) for method in CHAIN]
        return Cost(sum(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))

    surveys = {"one file": ensure_catalogue, "10 Parquet files": lambda count: write_partitioned_catalogue(count, 10)}
    runs = {
        "`predict`": lambda count: measure_predict(ensure_catalogue(count)),
        "`AfterburnerEstimator`, ceci": lambda count: measure_stage("Afterburner", ensure_catalogue(count)),
        **{
            f"The same, {interface}": lambda count, interface=interface: measure_stage(
                "Afterburner", ensure_catalogue(count), interface=interface
            )
            for interface in PYTHON_INTERFACES
        },
        **{
            f"The command, {name}": lambda count, make_survey=make_survey: measure_cli(
                "--models", ensure_model("Afterburner"), "--apply", make_survey(count)
            )
            for name, make_survey in surveys.items()
        },
        "The same, 2 ranks": lambda count: measure_cli(
            "--models", ensure_model("Afterburner"), "--apply", write_partitioned_catalogue(count, 10), "--nprocess", 2
        ),
    }
    runs["The three stages in turn, ceci"] = measure_separate_stages
    for peer in FAST_PEERS:
        runs[peer] = lambda count, peer=peer: measure_stage(peer, ensure_catalogue(min(count, PEER_ROWS[peer])))
    table = {
        name: Throughput(PEER_ROWS.get(name, row_count), *costs)
        for name, costs in measure_interleaved(runs, (STARTUP_ROWS, row_count)).items()
    }
    peer_rate = max(table[peer].rate for peer in FAST_PEERS)
    print_table("One model", [{"Interface": name} | result.format_cells(peer_rate) for name, result in table.items()])
    print(
        f"\nA trivial RAIL stage, TrainZ, takes "
        f"{measure_cost('TrainZ', STARTUP_ROWS, repeat_count=REPEAT_COUNT).seconds:.1f} s for 100 rows."
    )


def benchmark_baselines(row_count):
    """Print the rates of SED matching and NezNet against their baseline implementations."""
    spectra, targets = read_table(ensure_catalogue(SPECTRA_COUNT, training=True)), read_table(ensure_catalogue(50_000))
    blocked_rate = measure_blocked_matching_rate(targets, spectra, load_source_tables(6)[2]["bands"])
    table = {
        f"SED matching, {label}": (
            measure_throughput("SEDMatchCreator", row_count, options=(option,)).rate,
            blocked_rate,
        )
        for label, option in (("preset paper", ("preset", "paper")), ("default, every target", ("fill_gaps", False)))
    }
    table["NezNet"] = (
        measure_throughput("NezNet", row_count).rate,
        measure_keras_neznet_rate(load_model(ensure_model("NezNet")), targets, spectra),
    )
    cells = [
        {
            "Work": name,
            "Ours/s": f"{stage_rate:,.0f}",
            "Plain/s": f"{baseline_rate:,.0f}",
            "Ratio": f"{stage_rate / baseline_rate:.1f}",
        }
        for name, (stage_rate, baseline_rate) in table.items()
    ]
    print_table("Against the plain versions", cells)


def benchmark_mpi(row_count):
    """Print each method's rate on one and on two MPI ranks."""
    table = []
    for method in METHODS:
        count, repeat_count = (row_count, REPEAT_COUNT) if method == "TPZ" else (row_count // 2, 1)
        one_rank, two_ranks = (
            measure_throughput(method, count, repeat_count=repeat_count, ranks=ranks, threads=1) for ranks in (1, 2)
        )
        table.append(
            {
                "Stage": method,
                "One rank/s": one_rank,
                "Two ranks/s": two_ranks,
                "Ratio": f"{two_ranks.rate / one_rank.rate:.2f}",
            }
        )
    print_table("MPI, one thread for each rank", table)


def benchmark_interfaces(row_count):
    """Print each stage's throughput through the Python interfaces."""
    table = [
        {"Stage": method}
        | {
            interface: measure_throughput(method, row_count, interface=interface).format_summary()
            for interface in PYTHON_INTERFACES
        }
        for method in STAGES
    ]
    print_table("In Python: rate, time for 100 rows, peak memory", table)


def benchmark_bands(row_count):
    """Print the throughput for other band counts and file formats."""
    table = [
        {"Stage": method}
        | {
            name: measure_throughput(method, row_count, **catalogue_format).format_summary()
            for name, catalogue_format in CATALOGUE_FORMATS.items()
        }
        for method in (*METHODS, "SEDMatchCreator")
    ]
    print_table("Bands: rate, time for 100 rows, peak memory", table)


def benchmark_scaling(row_count):
    """Print how the rate and the peak memory change with the row count, for each file format."""

    def format_scaling(method, suffix):
        small, large = (measure_throughput(method, count, suffix=suffix) for count in (row_count // 5, 2 * row_count))
        return f"{small} → {large}/s, {small.full_cost.megabytes:.0f} → {large.full_cost.megabytes:.0f} MB"

    # The binner reads no catalogue, so the file format does not affect it.
    table = [
        {"Stage": method}
        | {
            suffix: format_scaling(method, suffix) if suffix == "hdf5" or method != "TomographicBinner" else ""
            for suffix in WRITERS
        }
        for method in STAGES
    ]
    print_table(f"From {row_count // 5:,} to {2 * row_count:,} rows", table)


def benchmark_small_training(row_count):
    """Print the training times on 100 galaxies and on the original training sets."""
    cases = {
        interface: {"row_count": STARTUP_ROWS, "interface": interface} for interface in ("ceci", *PYTHON_INTERFACES)
    }
    cases |= {"6 bands, HDF5": {}} | CATALOGUE_FORMATS
    table = [
        {"Informer": method}
        | {name: f"{measure_training(method, **case).seconds:.0f} s" for name, case in cases.items()}
        for method in METHODS
    ]
    print_table("Training on 100 galaxies by interface, and on the real sets through ceci", table)
    command_cost = measure_cli(
        "--train", ensure_catalogue(STARTUP_ROWS, training=True), "--apply", ensure_catalogue(STARTUP_ROWS)
    )
    print(f"\nThe command trains on 100 galaxies and applies to 100 in {command_cost.seconds:.0f} s.")


def benchmark_training(row_count):
    """Print the time, peak memory and model size of training on large catalogues."""

    def format_cell(method, count):
        cost, model_megabytes = (
            measure_training(method, row_count=count),
            ensure_model(method, row_count=count).stat().st_size / 1e6,
        )
        return f"{cost.seconds:.0f} s, {cost.megabytes:.0f} MB, {model_megabytes:.1f} MB"

    table = [
        {"Informer": method}
        | {
            f"{count:,}": format_cell(method, count) if count == TRAINING_ROWS or method in METHODS else ""
            for count in (TRAINING_ROWS, row_count)
        }
        for method in ("TPZlite", "FlexZBoost", *METHODS)
    ]
    print_table("Training: time, peak memory, model size", table)


def benchmark_adaptation(row_count):
    """Time adapted training against FlexZBoost, and `ModelAdapter` against prediction at several survey sizes."""
    spectra = ensure_catalogue(TRAINING_ROWS, training=True)
    options = load_source_tables(6)[2] | {"survey": str(ensure_catalogue(row_count))}
    chain_seconds = run_stage("AfterburnerInformer", {"input": spectra, "model": "adapted.model"}, options).seconds
    flexzboost_seconds = measure_training("FlexZBoost", row_count=TRAINING_ROWS).seconds
    print(
        f"\nTraining on {TRAINING_ROWS:,}, adapted to {row_count:,}: {chain_seconds:.0f} s, "
        f"{chain_seconds / flexzboost_seconds:.2f} of FlexZBoost's time."
    )

    def time_adaptation(count, **options):
        files = {"model": ensure_model("Afterburner"), "input": ensure_catalogue(count), "output": "adapted.model"}
        return measure_repeatedly(lambda: run_stage("ModelAdapter", files, options), REPEAT_COUNT).seconds

    table = []
    for count in (row_count // 10, row_count, 4 * row_count):
        uniform_seconds, map_seconds = time_adaptation(count, zero_point_map=False), time_adaptation(count)
        prediction_seconds = (
            measure_cost("Afterburner", count).seconds - measure_cost("Afterburner", STARTUP_ROWS).seconds
        )
        cells = (f"{uniform_seconds:.1f} s", f"{map_seconds - uniform_seconds:.1f} s", f"{prediction_seconds:.1f} s")
        table.append({"Rows": f"{count:,}"} | dict(zip(("ModelAdapter", "A map adds", "Applying"), cells, strict=True)))
    print_table("Adapting", table)


def benchmark_hats(row_count):
    """Time HATS input on one and two workers, against the same partitions read as Parquet files."""

    def run_command(count, *flags, subdirectory="objects", threads=None):
        return measure_cli(
            "--models",
            ensure_model("Afterburner"),
            "--apply",
            ensure_hats_catalogue(count) / subdirectory,
            *flags,
            threads=threads,
        )

    parquet_options = {"subdirectory": "objects/dataset", "threads": 1}
    runs = {
        "The command, plain Parquet, one thread": lambda count: run_command(count, **parquet_options),
        "The command, HATS, one worker": lambda count: run_command(count, "--workers=1", threads=1),
        "The command, HATS, two workers": lambda count: run_command(count, "--workers=2"),
        "The same, `--without-pdfs`": lambda count: run_command(count, "--workers=2", "--without-pdfs"),
        "`predict` on each plain Parquet file, one thread": lambda count: measure_predict_catalog(count, 0),
        "`predict_catalog`, one worker": lambda count: measure_predict_catalog(count, 1),
        "`predict_catalog`, two workers": lambda count: measure_predict_catalog(count, 2),
    }
    quarter_rows = row_count // 4
    cells = [
        {
            "Interface": name,
            "Rate, time for 100 rows, peak memory": Throughput(row_count, startup_cost, full_cost).format_summary(),
            "Rate beyond the first quarter": (
                f"{(row_count - quarter_rows) / (full_cost.seconds - quarter_cost.seconds):,.0f}"
            ),
            "Peak memory on a quarter": f"{quarter_cost.megabytes:.0f} MB",
        }
        for name, (startup_cost, quarter_cost, full_cost) in measure_interleaved(
            runs, (STARTUP_ROWS, quarter_rows, row_count)
        ).items()
    ]
    print_table(f"{row_count:,} rows of HATS", cells)


def benchmark_features(row_count):
    """Print the time for 100 and for `row_count` rows, and the peak memory, of adaptation, n(z) and the table."""

    def format_cell(name, interface):
        if interface == "LSDB" and name != "n(z)":  # summarize_catalog also adapts; benchmark_hats times the table.
            return ""
        startup_cost, full_cost = (measure_feature(name, count, interface) for count in (STARTUP_ROWS, row_count))
        return f"{startup_cost.seconds:.1f} s, {full_cost.seconds:.1f} s, {full_cost.megabytes:.0f} MB"

    table = [
        {"Work": name}
        | {interface: format_cell(name, interface) for interface in ("Python", "ceci", *PYTHON_INTERFACES, "LSDB")}
        for name in FEATURE_STATEMENTS
    ]
    print_table(f"Time for 100 rows and for {row_count:,}, peak memory", table)


def benchmark_first_run(row_count):
    """Time training on DC2 against FlexZBoost, and the demo with a cold and a warm kernel cache."""
    chain_seconds, flexzboost_seconds = (
        measure_repeatedly(lambda: measure_training("Afterburner"), REPEAT_COUNT).seconds,
        measure_training("FlexZBoost").seconds,
    )
    print(
        f"\nTraining the chain on DC2: {chain_seconds:.1f} s, "
        f"{chain_seconds / flexzboost_seconds:.2f} of FlexZBoost's time."
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        demo = ("env", f"NUMBA_CACHE_DIR={temporary_directory}/kernels", "rail-afterburner", "demo", "--out")
        cold_seconds, warm_seconds = (
            measure_command(*demo, f"{temporary_directory}/{index}").seconds for index in range(2)
        )
    print(f"The demo: {cold_seconds:.0f} s the first time, and then {warm_seconds:.0f} s.")


SECTIONS = {
    "applying": benchmark_stages,
    "one_model": benchmark_chain,
    "plain": benchmark_baselines,
    "mpi": benchmark_mpi,
    "growth": benchmark_scaling,
    "interfaces": benchmark_interfaces,
    "small_training": benchmark_small_training,
    "bands": benchmark_bands,
    "training": benchmark_training,
    "adapting": benchmark_adaptation,
    "hats": benchmark_hats,
    "features": benchmark_features,
    "first_run": benchmark_first_run,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--rows", type=int, default=1_000_000)
    arguments = add_keep_argument(parser).parse_args()
    with open_output_directory(arguments.keep) as output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(output_directory):
            warm_kernel_cache(arguments.sections)
            for name in arguments.sections or SECTIONS:
                SECTIONS[name](arguments.rows)


if __name__ == "__main__":
    main()
