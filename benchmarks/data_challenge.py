"""Compare the data challenge entry with FlexZBoost, on a simulation in the challenge's format."""

import argparse
import time

import numpy as np
import qp
from catalogues import get_data_directory, read_table, resample_table, write_table
from rail.estimation.algos.flexzboost import FlexZBoostEstimator, FlexZBoostInformer
from running import StageRunner, add_keep_argument, open_output_directory
from scoring import compute_pdf_scores, compute_point_scores, print_table

from rail.afterburner import challenge

BAND_OPTIONS = {
    "bands": list(challenge.CHALLENGE_BANDS),
    "err_bands": [f"{band}_err" for band in challenge.CHALLENGE_BANDS],
}


def score_method(training_label, method, path, truth):
    """Return the table row of PDF and mode scores for the qp file `path`."""
    pdf_metrics, zmode = compute_pdf_scores(path, truth), qp.read(str(path)).mode(np.linspace(0, 3, 301)).ravel()
    point_metrics = compute_point_scores(zmode, truth)
    return {
        "Training set": training_label,
        "Method": method,
        "CDE loss": f"{pdf_metrics['cde_loss']:.2f}",
        "Bias": f"{point_metrics['bias']:.4f}",
        "NMAD": f"{point_metrics['nmad']:.4f}",
        "Beyond 0.2": f"{np.mean(np.abs(zmode - truth) > 0.2 * (1 + truth)):.2%}",
        "PIT KS": f"{pdf_metrics['pit_ks']:.3f}",
    }


def main():
    parser = add_keep_argument(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--rows", type=int, default=100_000, help="size of the timed training set, or 0 for none")
    arguments = parser.parse_args()
    train, test = (
        read_table(get_data_directory() / "challenge_training.hdf5"),
        get_data_directory() / "challenge_test.hdf5",
    )
    truth, rows = read_table(get_data_directory() / "challenge_truth.hdf5")["redshift"], []
    limits = {band: float(np.nanmax(train[band])) for band in challenge.CHALLENGE_BANDS}
    selection_probability = 0.03 + 0.97 / (1 + np.exp((train["mag_i_lsst"] - 23.5) / 0.3))
    subsets = {
        "whole": slice(None),
        "thinned": np.random.default_rng(0).random(len(selection_probability)) < selection_probability,
    }
    with open_output_directory(arguments.keep) as output_directory:
        peer_runner = StageRunner(
            output_directory, BAND_OPTIONS | {"mag_limits": limits, "nondetect_val": np.nan, "hdf5_groupname": ""}
        )
        for name, subset in subsets.items():
            file = write_table(
                output_directory / f"{name}.hdf5", {key: column[subset] for key, column in train.items()}, group=""
            )
            if not (output_directory / f"{name}_pz.hdf5").exists():
                challenge.run_taskset_2_training_and_estimation(file, test, output_directory / f"{name}_pz.hdf5")
            peer_pdfs = peer_runner.run_estimator(
                f"{name}_peer", FlexZBoostInformer, FlexZBoostEstimator, file, None, test
            )[1]
            rows += [
                score_method(name, "Ours", output_directory / f"{name}_pz.hdf5", truth),
                score_method(name, "FlexZBoost", peer_pdfs, truth),
            ]
        print_table("Data challenge layout", rows)
        if arguments.rows:
            file, start_time = (
                write_table(
                    output_directory / "large.hdf5", resample_table(train, BAND_OPTIONS, arguments.rows, 0), group=""
                ),
                time.perf_counter(),
            )
            challenge.train_model(file, output_directory / "model.pkl", test)
            size_ratio = (output_directory / "model.pkl").stat().st_size / file.stat().st_size
            print(
                f"\n{arguments.rows:,} rows: {time.perf_counter() - start_time:.0f} s, "
                f"{size_ratio:.1f} times the file size."
            )


if __name__ == "__main__":
    main()
