"""Compare binned n(z) with RAIL's summarizers, test the coverage of its errors, and run the n(z) challenge entry.

python benchmarks/nz.py [SECTION ...] [--surveys 30] [--keep DIR]
"""

import argparse
import contextlib
import sys

import numpy as np
import qp
from another_field import drop_redshifts, load_or_fit_model
from catalogues import get_dataset, read_table, simulation, write_table
from rail.estimation.algos.naive_stack import NaiveStackMaskedSummarizer
from rail.estimation.algos.nz_dir import NZDirInformer, NZDirSummarizer
from running import StageRunner, add_keep_argument, open_output_directory
from scoring import compute_calibration_error, print_table
from timing import measure_command, run_stage

import rail.afterburner as ab
from rail.afterburner.io.outputs import AnnotatedTable
from rail.afterburner.selection.bins import assign_bins
from rail.afterburner_stages import NzEvaluator

DATASET_NAMES = ("dc2", "dc2_wide", "dc2_bright", "vvds_vipers", "vvds_zcosmos", "zcosmos_vvds")
CHALLENGE_BIN_EDGES = {"Task set 1": (0, 0.32, 0.47, 0.61, 0.78, 2.5), "Task set 2": (0, 0.42, 0.64, 0.87, 1.2, 2.5)}
BIN_COUNT, KEEP_FRACTION = 5, 0.75


def compute_rms(values):
    """Return the root mean square of `values`."""
    return float(np.sqrt(np.mean(np.square(values))))


def compute_true_means(truth, bin_indices):
    """Return the mean true redshift of each tomographic bin."""
    return np.array([truth[bin_indices == index].mean() for index in range(BIN_COUNT)])


def read_mean_redshifts(path):
    """Return the mean redshift of each distribution in the qp file `path`."""
    grid = np.linspace(0, 3, 3001)
    density = np.atleast_2d(qp.read(str(path)).pdf(grid))
    return density @ grid / density.sum(axis=1)


def run_naive_stack(result, output_directory):
    """Return each bin's mean redshift from RAIL's naive stack of the PDFs in `result`."""
    result.to_qp().write_to(str(output_directory / "pz.hdf5"))
    bins_path = write_table(output_directory / "bins.hdf5", {"tomo_bin_index": result["tomo_bin_index"]}, "")
    options = {
        "selected_bin": 0,
        "n_tomo_bins": BIN_COUNT,
        "n_samples": 2,
        "single_NZ": output_directory / "stack.hdf5",
    }
    (output_directory / "stack_samples.hdf5").unlink(missing_ok=True)
    StageRunner(output_directory, {})(
        NaiveStackMaskedSummarizer,
        "stack_samples",
        input=output_directory / "pz.hdf5",
        tomography_bins=bins_path,
        **options,
    )
    return read_mean_redshifts(output_directory / "stack.hdf5")


def run_nz_dir(dataset, table, bin_indices, output_directory):
    """Return each bin's mean redshift from RAIL's NZDir, which reads the uncorrected magnitudes."""
    runner, means = StageRunner(output_directory, {"usecols": dataset.options["bands"]}), []
    model = runner(NZDirInformer, "dir_model", input=dataset.train)
    for index in range(BIN_COUNT):
        bin_path = write_table(
            output_directory / "rows.hdf5", {name: column[bin_indices == index] for name, column in table.items()}
        )
        (output_directory / "dir_samples.hdf5").unlink(missing_ok=True)
        runner(
            NZDirSummarizer,
            "dir_samples",
            model=model,
            input=bin_path,
            single_NZ=output_directory / "dir.hdf5",
            n_samples=2,
        )
        means.append(read_mean_redshifts(output_directory / "dir.hdf5")[0])
    return np.array(means)


def benchmark_mean_redshifts(arguments, output_directory):
    """Print the RMS over the bins of the error of the mean redshift, divided by 1 + z."""
    rows, biases, z_scores = [], [], []
    for name in DATASET_NAMES:
        dataset = get_dataset(name)
        table = read_table(dataset.test)
        result = load_or_fit_model(name, output_directory).predict(
            drop_redshifts(table), keep_fraction=KEEP_FRACTION, progress=False
        )
        nz, bin_indices = result.nz(progress=False), result["tomo_bin_index"]
        true_means = compute_true_means(table["redshift"], bin_indices)
        means = {"Ours": nz.mean, "Naive stack": run_naive_stack(result, output_directory / name)}
        means["NZDir"] = run_nz_dir(dataset, drop_redshifts(table), bin_indices, output_directory / name)
        biases.append([compute_rms((estimate - true_means) / (1 + true_means)) for estimate in means.values()])
        z_scores.append((nz.mean - true_means) / nz.mean_error)
        error_cells = {
            "Our stated error": f"{compute_rms(nz.mean_error / (1 + true_means)):.4f}",
            "Error over it": f"{compute_rms(z_scores[-1]):.2f}",
        }
        rows.append({"Set": name} | dict(zip(means, map("{:.4f}".format, biases[-1]), strict=True)) | error_cells)
    cells = ["Mean", *map("{:.4f}".format, np.mean(biases, axis=0)), "", f"{compute_rms(z_scores):.2f}"]
    print_table("The bins' means", [*rows, dict(zip(rows[0], cells, strict=True))])


def benchmark_bin_assignment(arguments, output_directory):
    """Print the fraction of all galaxies assigned to their true bin, by point estimate and by probability."""
    rows = []
    for name in DATASET_NAMES:
        table, row, errors = read_table(get_dataset(name).test), {"Set": name}, []
        result = load_or_fit_model(name, output_directory).predict(
            drop_redshifts(table), min_confidence=0, progress=False
        )
        for label, edges in CHALLENGE_BIN_EDGES.items():
            true_bins = assign_bins(table["redshift"], np.array(edges))
            binnings = [result.bin(bin_edges=edges, bin_by=criterion) for criterion in ("zphot", "probability")]
            correct_masks = [(binned["tomo_bin_index"] == true_bins) & (true_bins >= 0) for binned in binnings]
            row[label] = " → ".join(f"{mask.mean():.2%}" for mask in correct_masks)
            errors.append(compute_calibration_error(binnings[1]["bin_probability"], correct_masks[1]))
        rows.append(row | {"Calibration error": f"{max(errors):.3f}"})
    print_table("Galaxies in their true bin", rows)


def benchmark_coverage(arguments, output_directory):
    """Print the 68% coverage on surveys of four clustered, offset, shallower fields, training on a fifth field."""
    z_scores = []
    for survey_index in range(arguments.surveys):
        rng, seeds = np.random.default_rng(survey_index), 100 + 5 * survey_index + np.arange(5)
        survey_options = {"offsets": rng.normal(0, 0.04, 5), "depth_reduction": rng.uniform(0.3, 1.2)}
        fields = [
            simulation.simulate_catalogue(
                3000, seed, rms_overdensity=0.6, ra=10.0 * field_index, **survey_options if field_index else {}
            )
            for field_index, seed in enumerate(seeds)
        ]
        wide = simulation.concatenate_catalogues(fields[1:])
        small_network_options = {
            "refiner": {"n_networks": 3, "hidden_layers": [64, 64], "weight_decays": [0.08]},
            "nnc": {"n_networks": 3},
        }
        model = ab.fit(
            fields[0], drop_redshifts(wide), progress=False, **simulation.BAND_OPTIONS, **small_network_options
        )
        result = model.predict(drop_redshifts(wide), keep_fraction=KEEP_FRACTION, progress=False)
        nz = result.nz(progress=False)
        z_scores.append((nz.mean - compute_true_means(wide["redshift"], result["tomo_bin_index"])) / nz.mean_error)
        print(survey_index, z_scores[-1].round(2), nz.mean_error.round(4), file=sys.stderr)
    coverage = np.mean(np.abs(z_scores) < 1)
    print(
        f"\nOver {len(z_scores)} simulated surveys, 68% intervals cover {coverage:.0%}. "
        f"Error over stated: {compute_rms(z_scores):.2f}."
    )


def benchmark_challenge(arguments, output_directory):
    """Time and score the entry for task set 2 at the challenge's size, against FlexZBoost's training time."""
    deep, wide = simulation.simulate_challenge_fields(20_000, 1_000_000)
    with contextlib.chdir(output_directory):
        files = [str(write_table(f"ddf_{index}.hdf5", field, "")) for index, field in enumerate(deep)]
        write_table("wfd.hdf5", drop_redshifts(wide), "")
        call = (
            f"run_taskset_2_training_and_estimation('key', 'wfd.hdf5', '.', {files}, 'nz.hdf5', 'bhat.hdf5', 's.hdf5')"
        )
        entry_cost = measure_command(sys.executable, "-c", f"from rail.afterburner.nz_challenge import *; {call}")
        bands = [f"mag_{name}_lsst" for name in simulation.BAND_NAMES]
        options = {"bands": bands, "err_bands": [f"{band}_err" for band in bands], "nondetect_val": np.nan}
        options["mag_limits"] = dict.fromkeys(bands, simulation.ONE_SIGMA_DEPTH)
        training_path = write_table("fields.hdf5", simulation.concatenate_catalogues(deep))
        flexzboost_cost = run_stage("FlexZBoostInformer", {"input": training_path, "model": "flexzboost.pkl"}, options)
        print(f"\nThe entry takes {entry_cost.seconds:.0f} s and {entry_cost.megabytes:.0f} MB.", end=" ")
        print(f"That is {entry_cost.seconds / flexzboost_cost.seconds:.2f} of FlexZBoost's training.")

        binned = AnnotatedTable(read_table("bhat.hdf5"))
        binned.meta = {"bin_edges": np.array(CHALLENGE_BIN_EDGES["Task set 2"])}
        scores = NzEvaluator.make_stage(output_mode="return").evaluate(wide, binned, "nz.hdf5").data
        reported_errors = qp.read("nz.hdf5").ancil["mean_error"]
    print_table("Its scores", [{name: f"{values[0]:.4f}" for name, values in scores.items()}])
    print(f"\nIts stated error, as an RMS over the bins: {compute_rms(reported_errors):.4f}")


SECTIONS = {
    "real": benchmark_mean_redshifts,
    "bins": benchmark_bin_assignment,
    "coverage": benchmark_coverage,
    "challenge": benchmark_challenge,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--surveys", type=int, default=30, help="simulated surveys for the coverage")
    arguments = add_keep_argument(parser).parse_args()
    with open_output_directory(arguments.keep) as output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        for name in arguments.sections or SECTIONS:
            SECTIONS[name](arguments, output_directory)


if __name__ == "__main__":
    main()
