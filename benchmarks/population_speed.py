"""Time training and prediction on DC2 with and without the population, beside FlexZBoost."""

import argparse
import contextlib
import functools
import sys

from catalogues import get_dataset
from running import add_keep_argument, open_output_directory
from scoring import print_table
from speed import STARTUP_ROWS, Throughput, measure_interleaved
from timing import measure_command
from workloads import ensure_catalogue, measure_predict, measure_training

FIT_PROGRAM = (
    "import sys, rail.afterburner as ab; "
    "ab.fit(sys.argv[1] or None, sys.argv[2], population=sys.argv[3]).save(sys.argv[4])"
)
# Whether each case has spectra, its option `population`, and its model file.
CASES = {
    "`population: none`": (True, "none", "spectra_only.npz"),
    "Spectra and the population": (True, "auto", "combined.npz"),
    "No spectra": (False, "auto", "population_only.npz"),
}
PEER = "FlexZBoost"


def train_case(name, row_count):
    """Train one of the `CASES` for a survey of `row_count` rows, and return the cost."""
    has_spectra, population, model_path = CASES[name]
    spectra = get_dataset("dc2").train if has_spectra else ""
    return measure_command(
        sys.executable, "-c", FIT_PROGRAM, spectra, ensure_catalogue(row_count), population, model_path
    )


def predict_case(name, row_count):
    """Apply the model of one of the `CASES` to `row_count` rows, and return the cost."""
    return measure_predict(ensure_catalogue(row_count), CASES[name][2])


def main():
    parser = add_keep_argument(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--rows", type=int, default=500_000)
    arguments = parser.parse_args()
    with open_output_directory(arguments.keep) as output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        with contextlib.chdir(output_directory):
            runs = {name: functools.partial(train_case, name) for name in CASES}
            training_costs = measure_interleaved(runs | {PEER: lambda _: measure_training(PEER)}, [arguments.rows])
            runs = {name: functools.partial(predict_case, name) for name in CASES}
            prediction_costs = measure_interleaved(runs, (STARTUP_ROWS, arguments.rows))
    seconds = {name: costs[0].seconds for name, costs in training_costs.items()}
    rows = [
        {
            "Model": name,
            "Training": f"{seconds[name]:.0f} s",
            f"× {PEER}'s": f"{seconds[name] / seconds[PEER]:.2f}",
            "`predict`: galaxies/s": Throughput(arguments.rows, *costs),
        }
        for name, costs in prediction_costs.items()
    ]
    print_table(f"{PEER} trains in {seconds[PEER]:.0f} s", rows)


if __name__ == "__main__":
    main()
