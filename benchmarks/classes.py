"""Score the classification of real stars and quasars, with a population that never saw the scored field."""

import argparse
import json
import logging

import numpy as np
import pandas as pd
from catalogues import FILTERS, get_data_directory, make_band_options, read_table
from claims import evaluate_claims
from few_spectra import format_scores, get_population, score_model
from point_sources import (
    DESI_FILTERS,
    QUASAR_TRAINING_STRIDE,
    read_desi_objects,
    read_sdss_quasars,
    read_vvds_stars,
    read_zcosmos_stars,
)
from running import add_keep_argument, open_output_directory
from scoring import print_table

import rail.afterburner as ab

OUTLIER_LIMIT = 0.02
CASES = {
    "zcosmos": "zcosmos with its stars, trained on vvds",
    "vvds": "vvds with its stars, without spectra",
    "desi": "DESI, trained on its galaxies",
    "desi_size": "The same, with `size_col`",
}


def read_galaxies(name):
    """Return the galaxies of the set `name`."""
    return pd.DataFrame(read_table(get_data_directory() / f"{name}.hdf5")).drop(columns="object_id")


def build_case(case, output_directory):
    """Return the spectra, the survey with its `spectral_type`, and the options of one of the `CASES`."""
    if case.startswith("desi"):
        survey = read_desi_objects()
        options = make_band_options(DESI_FILTERS) | {"filters": list(DESI_FILTERS.values())}
        return (
            survey.query("spectral_type == 'GALAXY'"),
            survey,
            options | {"size_col": "shape_r" if case == "desi_size" else None},
        )
    galaxies, stars = read_galaxies(case), {"vvds": read_vvds_stars, "zcosmos": read_zcosmos_stars}[case]()
    survey = pd.concat([galaxies.assign(spectral_type="GALAXY"), stars[galaxies.columns].assign(spectral_type="STAR")])
    options = make_band_options("ugriz") | {"filters": list(FILTERS["vvds"].values())}
    options["population"] = get_population(case, output_directory)
    if case == "vvds":
        return None, survey, options
    return read_galaxies("vvds"), survey, options | {"for_survey": {"filters": list(FILTERS[case].values())}}


def score_classes(case, output_directory):
    """Return the table cells of one of the `CASES`. They are cached in `output_directory`."""
    if not (path := output_directory / f"classes_{case}.json").exists():
        spectra, survey, options = build_case(case, output_directory)
        photometry, redshift = survey.drop(columns=["redshift", "spectral_type"]), survey["redshift"].to_numpy()
        model = ab.fit(spectra, photometry, progress=False, **options)
        prediction, cells = model.predict(photometry, progress=False), {}
        is_galaxy, is_quasar = ((survey["spectral_type"] == name).to_numpy() for name in ("GALAXY", "QSO"))
        for name, column, is_class in (
            ("Stars", "p_star", ~is_galaxy & ~is_quasar),
            ("Quasars", "p_quasar", is_quasar),
        ):
            is_found = prediction[column] > 0.5
            cells[f"{name} found"] = f"{is_found[is_class].mean():.0%} of {is_class.sum()}" if is_class.any() else "–"
            cells[f"Galaxies taken for {name.lower()}"] = f"{is_found[is_galaxy].mean():.1%}"
        is_outlier = np.abs(prediction["zphot"] - redshift) > 0.15 * (1 + redshift)
        cells["Quasars' outliers"] = f"{is_outlier[is_quasar].mean():.0%}" if is_quasar.any() else "–"
        claims = evaluate_claims(model, photometry, redshift, OUTLIER_LIMIT)
        cells["2% limit: galaxies kept, outliers"] = (
            f"{claims['selected'] / is_galaxy.sum():.0%}, {claims['outliers'] / claims['selected']:.1%}"
            if claims.get("selected")
            else "withheld"
        )
        cells["Bins with an error, RMS pull"] = (
            f"{len(claims['pulls'])}, {np.sqrt(np.mean(np.square(claims['pulls']))):.1f}" if claims["pulls"] else "0"
        )
        path.write_text(json.dumps(cells))
    return json.loads(path.read_text())


def score_quasar_survey(population, output_directory):
    """Return the scores of 10,000 SDSS quasars, with another 5% of the catalogue as spectra."""
    quasars = read_sdss_quasars()
    spectra = quasars[:: 5 * QUASAR_TRAINING_STRIDE]
    survey = quasars[quasars.index % QUASAR_TRAINING_STRIDE > 0].sample(10_000, random_state=0)
    options = make_band_options("ugriz") | {"filters": list(FILTERS["sdss"].values()), "population": population}
    path = output_directory / f"quasars_{population}.json"
    return score_model(path, spectra, survey, np.full(len(survey), True), options | {"zmax": 6, "nzbins": 601})


def main():
    parser = add_keep_argument(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--cases", nargs="*", default=list(CASES), choices=CASES)
    parser.add_argument("--quasars", nargs="*", default=["none", "auto"], help="values of population for SDSS quasars")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with open_output_directory(arguments.keep) as directory:
        directory.mkdir(parents=True, exist_ok=True)
        print_table(
            "Stars and quasars", [{"Survey": CASES[case]} | score_classes(case, directory) for case in arguments.cases]
        )
        rows = [
            {"Population": name} | format_scores(score_quasar_survey(name, directory)) for name in arguments.quasars
        ]
        print_table("SDSS quasars", rows)


if __name__ == "__main__":
    main()
