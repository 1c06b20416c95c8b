"""Measure the effect of augmentation, and of a band that only the survey lacks."""

import argparse

import numpy as np
import qp
from catalogues import get_dataset, read_table, write_table
from running import StageRunner, add_keep_argument, format_pdf_scores, open_output_directory
from scoring import compute_pdf_scores, print_table

from rail import afterburner_stages as stages


def write_pdf_subset(path, mask):
    """Write the rows in `mask` of the qp file `path` to a new file, and return its path."""
    subset_path = path.with_name(f"{path.stem}_part.hdf5")
    qp.read(str(path))[np.flatnonzero(mask)].write_to(str(subset_path))
    return subset_path


def benchmark_augmentation(output_directory, name):
    """Return table rows of TPZ's scores at i > 23, with and without SED matching."""
    dataset = get_dataset(name)
    runner, test = StageRunner(output_directory / name, dataset.options), read_table(dataset.test)
    truth, is_faint = test["redshift"], test["mag_i"] > 23
    training_paths = {"none": dataset.train}
    for preset in ("default", "paper") if name == "hsc_bright" else ("default",):
        training_paths[preset] = runner(
            stages.SEDMatchCreator, f"{preset}_matched", spec=dataset.train, input=dataset.test, preset=preset
        )
    rows = []
    for preset, prefix in (
        (("default", "tpz"), ("paper", "paper_tpz")) if name == "hsc_bright" else (("default", "tpz"),)
    ):
        for label, train in training_paths.items():
            pz = runner.run_tpz(prefix if label == "none" else f"{prefix}_{label}", train, dataset.test, preset=preset)[
                1
            ]
            rows.append(
                {"Set": name, "TPZ": preset, "Augmentation": label}
                | format_pdf_scores(write_pdf_subset(pz, is_faint), truth[is_faint])
            )
    return rows


def benchmark_missing_bands(output_directory):
    """Return table rows of the scores with each HSC band in turn missing from the survey."""
    dataset, rows = get_dataset("hsc"), []
    runner, test = StageRunner(output_directory / "hsc", dataset.options), read_table(dataset.test)
    subsample = {name: column[::5] for name, column in test.items()}
    refined = runner.run_refiner(
        "refined", dataset.train, dataset.test, runner.run_tpz("tpz", dataset.train, dataset.test)
    )
    for band in "grizy":
        masked_path = write_table(
            runner.output_directory / f"no_{band}.hdf5",
            subsample | {f"mag_{band}": np.full(len(subsample["redshift"]), -99.0)},
        )
        tpz_pdfs = runner(
            stages.TPZEstimator, f"tpz_no_{band}", model=runner.output_directory / "tpz_model.npz", input=masked_path
        )
        model = refined[1].with_name("refined_model.npz")
        refined_pdfs = runner(
            stages.RefinerEstimator, f"refined_no_{band}", model=model, input=masked_path, pz=tpz_pdfs
        )
        remaining_bands = {key: [name for name in names if name[-1] != band] for key, names in dataset.options.items()}
        retrained_pdfs = StageRunner(runner.output_directory, remaining_bands).run_tpz(
            f"tpz_without_{band}", dataset.train, masked_path
        )[1]
        scores = {
            label: compute_pdf_scores(path, subsample["redshift"])
            for label, path in (
                ("TPZ", tpz_pdfs),
                ("Refined", refined_pdfs),
                ("TPZ trained without it", retrained_pdfs),
            )
        }
        rows.append(
            {"Band": band}
            | {label: f"{metrics['pit_ks']:.3f}, {metrics['outliers']:.1%}" for label, metrics in scores.items()}
        )
    return rows


def main():
    with open_output_directory(
        add_keep_argument(argparse.ArgumentParser(description=__doc__)).parse_args().keep
    ) as output_directory:
        print_table(
            "Augmentation, i > 23",
            benchmark_augmentation(output_directory, "hsc_bright") + benchmark_augmentation(output_directory, "hsc"),
        )
        print_table(
            "A band missing from a fifth of hsc's test rows: PIT KS, outliers",
            benchmark_missing_bands(output_directory),
        )


if __name__ == "__main__":
    main()
