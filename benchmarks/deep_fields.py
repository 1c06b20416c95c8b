"""Score training sets from deep fields: with bands that the survey lacks, and with 3D-HST's many-band redshifts."""

import argparse
import logging

import numpy as np
import pandas as pd
from astropy.table import Table
from catalogues import CFHT_FILTERS, get_data_directory, read_table, write_table
from point_sources import get_published_path
from running import add_keep_argument, open_output_directory
from scoring import compute_pdf_scores, print_table

import rail.afterburner as ab
from rail.afterburner import challenge


def score_deep_bands(output_directory):
    """Return table rows for the challenge's entry on an LSST-only survey, trained with and without Roman's bands."""
    train, test, truth = (
        read_table(get_data_directory() / f"challenge_{name}.hdf5") for name in ("training", "test", "truth")
    )

    def write_columns(name, table, has_roman_bands):
        columns = {key: values for key, values in table.items() if has_roman_bands or "roman" not in key}
        return write_table(output_directory / f"{name}.hdf5", columns, group="")

    rows = []
    for name, has_roman_bands in (("ugrizy", False), ("ugrizyYJH", True)):
        path = output_directory / f"{name}_pz.hdf5"
        files = write_columns(name, train, has_roman_bands), write_columns("test", test, False)
        challenge.run_taskset_1_training_and_estimation(*files, path)
        rows.append(
            {"Training bands": name, "CDE loss": f"{compute_pdf_scores(path, truth['redshift'])['cde_loss']:.2f}"}
        )
    return rows


def score_aegis():
    """Return table rows for the published AEGIS files, trained in ugriz and predicted out of sample."""
    photometry, redshifts = (
        Table.read(get_published_path(f"AEGIS_td_new_supp.{suffix}"), format="ascii").to_pandas()
        for suffix in ("cat", "dat")
    )
    redshifts["z_err"] = (redshifts["z_best_u68"] - redshifts["z_best_l68"]) / 2
    table = pd.merge(photometry, redshifts[["phot_id", "z_best", "z_err"]], left_on="id", right_on="phot_id")
    options = {
        name: [f"{prefix}_{band}_aegis" for band in "ugriz"] for name, prefix in (("bands", "f"), ("err_bands", "e"))
    }
    options |= {"flux_zero_point": 25, "redshift_col": "z_best", "filters": list(CFHT_FILTERS.values())}
    rows, rng = [], np.random.default_rng(0)
    for name, error_col in (("Taken as exact", None), ("With `redshift_err_col`", "z_err")):
        prediction = ab.fit(table, redshift_err_col=error_col, progress=False, **options).predict(table, progress=False)
        columns = prediction.to_pandas()
        # The PDF of the true redshift, convolved with a label's error, predicts that label.
        noisy_labels = table["z_best"].to_numpy() + table["z_err"].to_numpy() * rng.standard_normal((200, len(table)))
        levels = prediction.get_pdfs().cdf(noisy_labels.T).mean(axis=1)
        rows.append(
            {
                "Labels": name,
                "Median 68% width": f"{np.median(columns['z_err68_high'] - columns['z_err68_low']):.2f}",
                "Labels within 68%": f"{np.mean(np.abs(levels - 0.5) < 0.34):.0%}",
                "Median error_labels": f"{prediction.nz(progress=False).to_pandas()['error_labels'].median():.3f}",
            }
        )
    return rows


def main():
    arguments = add_keep_argument(argparse.ArgumentParser(description=__doc__)).parse_args()
    logging.disable(logging.WARNING)
    print_table("3D-HST", score_aegis())
    with open_output_directory(arguments.keep) as directory:
        directory.mkdir(parents=True, exist_ok=True)
        print_table("Bands that only the training set has", score_deep_bands(directory))


if __name__ == "__main__":
    main()
