"""Score training on many-band labels and on wrong spectra, against the same training set with its true redshifts."""

import argparse
import json
import logging

import numpy as np
import pandas as pd
from catalogues import get_dataset, read_table
from few_spectra import format_scores, score_model
from running import add_keep_argument, open_output_directory
from scoring import print_table

SCATTER, BIAS, OUTLIER_RATE, MAGNITUDE_LIMIT = 0.02, 0.01, 0.04, 23
SPECTRUM_FRACTION, WRONG_SPECTRA_RATE = 0.05, 0.03
CASES = {
    "exact": "True redshifts",
    "ignored": "Many-band labels, taken as exact",
    "many_band": "Many-band labels",
    "mixed": "One in twenty is a spectrum instead",
    "paired": "One in twenty has a spectrum too",
    "wrong_ignored": "3% wrong spectra, taken as right",
    "wrong": "3% wrong spectra",
}


def draw_many_band_labels(redshift, rng):
    """Return labels with the scatter, the bias and the outliers of many-band redshifts."""
    labels = np.abs(redshift + (1 + redshift) * rng.normal(BIAS, SCATTER, len(redshift)))
    return np.where(rng.random(len(redshift)) < OUTLIER_RATE, rng.uniform(0.01, 3, len(redshift)), labels)


def build_training_set(table, magnitudes, case, rng):
    """Return the catalogues and the options of one of the `CASES`."""
    redshift = table["redshift"].to_numpy()
    if case == "exact":
        return table, {}
    if case.startswith("wrong"):
        labels = np.where(rng.random(len(table)) < WRONG_SPECTRA_RATE, rng.permutation(redshift), redshift)
        return table.assign(redshift=labels), {"correct_wrong_spectra": False} if case == "wrong_ignored" else {}
    labels, is_faint = draw_many_band_labels(redshift, rng), magnitudes > MAGNITUDE_LIMIT
    has_spectrum = ~is_faint | ((rng.random(len(table)) < SPECTRUM_FRACTION) & (case in ("mixed", "paired")))
    many_band = table.assign(redshift=labels, z_err=SCATTER * (1 + labels))[
        is_faint if case == "paired" else ~has_spectrum
    ]
    options = {"correct_wrong_spectra": False} if case == "ignored" else {"redshift_err_col": "z_err"}
    return [table[has_spectrum], many_band], options


def main():
    parser = add_keep_argument(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--sets", nargs="+", default=["dc2"])
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--options", type=json.loads, default={}, help="further options of fit, as JSON")
    parser.add_argument("--validation", action="store_true", help="score training rows, to choose between designs")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = []
    with open_output_directory(arguments.keep) as directory:
        directory.mkdir(parents=True, exist_ok=True)
        for name in arguments.sets:
            dataset = get_dataset(name)
            train, survey = (pd.DataFrame(read_table(path)) for path in (dataset.train, dataset.test))
            if arguments.validation:
                train, survey = train.drop(train.index[::3]), train[::3]
            magnitudes = train["mag_i_lsst" if name.startswith("dc2") else "mag_i"].to_numpy()
            for case in arguments.cases:
                spectra, options = build_training_set(train, magnitudes, case, np.random.default_rng(0))
                options |= dataset.options | arguments.options
                path = directory / f"{name}_{case}.json"
                scores = score_model(path, spectra, survey, np.full(len(survey), True), options, outlier_limit=0.01)
                rows.append({"Set": name, "Labels": CASES[case]} | format_scores(scores))
    print_table("Labels with errors", rows)


if __name__ == "__main__":
    main()
