"""Score the chain with few spectra, bright spectra or none, with a population that never saw the scored field."""

import argparse
import json
import logging
import shutil
import time

import numpy as np
import pandas as pd
from catalogues import FILTERS, get_data_directory, get_dataset, make_band_options, read_table, write_table
from claims import evaluate_claims
from pretrain_population import pretrain_population
from running import StageRunner, add_keep_argument, open_output_directory
from scoring import compute_calibration_error, compute_pdf_scores, print_table

import rail.afterburner as ab
from rail.afterburner.errors import InputError
from rail.afterburner.io.filters import get_rail_data_directory, load_filter

BRIGHT_LIMITS = {"vvds": 22, "zcosmos": 21, "hsc": 22, "des": 20, "dc2": 23}  # Faint galaxies are 1 mag beyond these.
FIELDS = {"vvds": "vvds", "zcosmos": "cosmos", "hsc": "cosmos", "des": "des", "vipers": "vipers", "jwst": "goods_south"}
OUTLIER_LIMIT = 0.02
SPECTRA_CASES = ("0", "300", "2800", "bright")
FIELD_PAIRS = {  # The files and the filter sets of the spectra and of the survey.
    "vvds_vipers": (("vvds", "vvds"), ("vipers_test", "vipers")),
    "vvds_zcosmos": (("vvds", "vvds"), ("zcosmos", "zcosmos")),
    "zcosmos_vvds": (("zcosmos", "zcosmos"), ("vvds_bright", "vvds")),
    "delve_des": (("delve", "des"), ("des", "des")),
    "jwst": (("jwst_train", "jwst"), ("jwst_test", "jwst")),
}


def split_catalogue(name):
    """Return the shuffled training and test rows of the set `name`."""
    if name in ("dc2", "hsc"):
        paths = get_dataset(name).train, get_dataset(name).test
    else:
        paths = (get_data_directory() / f"{name}.hdf5",)
    table = pd.concat(
        pd.DataFrame(read_table(path)).rename(columns=lambda c: c.removesuffix("_lsst")) for path in paths
    )
    table = table[table["mag_i"].between(10, 30) & table["redshift"].between(0.005, 3)].sample(frac=1, random_state=1)
    table = table[
        ["redshift", *(column for columns in make_band_options(FILTERS[name]).values() for column in columns)]
    ]
    test_row_count = 1990 if name == "vvds" else 3000
    return table[:-test_row_count], table[-test_row_count:]


def get_population(name, output_directory):
    """Return the option `population` for the set `name`, fitting a population without its field if necessary."""
    if name not in FIELDS:
        return "auto"
    path = output_directory / f"population_without_{FIELDS[name]}.npz"
    if not path.exists():
        pretrain_population(path, FIELDS[name])
    return str(path)


def score_model(path, spectra, survey, is_scored, options, outlier_limit=OUTLIER_LIMIT):
    """Train, and return the scores of the survey's rows `is_scored`. They are cached in `path`."""
    if not path.exists():
        photometry, truth, start = (
            survey.drop(columns="redshift"),
            survey["redshift"].to_numpy()[is_scored],
            time.time(),
        )
        try:
            model = ab.fit(spectra, photometry, progress=False, **options)
        except InputError as error:
            return {"refusal": str(error)}
        scores = {"seconds": time.time() - start}
        prediction = model.predict(photometry, progress=False)
        prediction.to_qp()[np.flatnonzero(is_scored)].write_to(str(path.with_suffix(".hdf5")))
        is_inlier = np.abs(prediction["zphot"][is_scored] - truth) < prediction.meta["boundary"] * (1 + truth)
        scores["calibration"] = compute_calibration_error(prediction["confidence"][is_scored], is_inlier)
        scores["support"] = np.mean(prediction.columns.get("spectroscopic_support", np.ones(len(survey)))[is_scored])
        scores |= score_claims(model, photometry, survey["redshift"].to_numpy(), outlier_limit)
        scores |= compute_pdf_scores(path.with_suffix(".hdf5"), truth)
        path.write_text(json.dumps({name: float(value) for name, value in scores.items()}))
    return json.loads(path.read_text())


def score_claims(model, photometry, truth, outlier_limit):
    """Return the result of `outlier_limit` and the RMS pull of the bins' means on a whole survey, unless withheld."""
    record = evaluate_claims(model, photometry, truth, outlier_limit)
    scores = {"pull": np.sqrt(np.mean(np.square(record["pulls"])))} if record["pulls"] else {}
    if record.get("selected"):
        scores |= {"kept": record["selected"] / len(truth), "kept_outliers": record["outliers"] / record["selected"]}
    return scores


def score_peer(method, name, spectra, survey, is_scored, output_directory):
    """Return the scores of BPZ, which uses no spectra, or of FlexZBoost."""
    from rail.estimation.algos.bpz_lite import BPZliteEstimator, BPZliteInformer
    from rail.estimation.algos.flexzboost import FlexZBoostEstimator, FlexZBoostInformer

    options = make_band_options(FILTERS[name])
    limits = {band: float(survey[band][survey[band] < 50].max()) for band in options["bands"]}
    options |= {"mag_limits": limits, "ref_band": "mag_i"}
    stage_classes = FlexZBoostInformer, FlexZBoostEstimator
    if method == "bpz":  # With `output_hdfn`, its informer writes the HDF-N prior and fits nothing.
        spectra, stage_classes = survey, (BPZliteInformer, BPZliteEstimator)
        options |= {"output_hdfn": True, "filter_list": list(FILTERS[name].values()), "zp_errors": [0.05] * len(limits)}
        options["bpz_ref_data_path"] = str(write_bpz_data(output_directory.parent / "bpz_data", options["filter_list"]))
    run_stage = StageRunner(output_directory, options)
    train, test = (
        write_table(output_directory / f"{label}.hdf5", {key: values.to_numpy() for key, values in table.items()})
        for label, table in (("train", spectra), ("test", survey[is_scored]))
    )
    _, pdfs = run_stage.run_estimator(method, *stage_classes, train, None, test)
    return compute_pdf_scores(pdfs, survey["redshift"].to_numpy()[is_scored])


def write_bpz_data(directory, filter_names):
    """Write BPZ's templates and the curves of `filter_names` to `directory`, and return it."""
    shutil.copytree(get_rail_data_directory() / "SED", directory / "SED", dirs_exist_ok=True)
    (directory / "FILTER").mkdir(exist_ok=True)
    for name, curve in zip(filter_names, map(load_filter, filter_names), strict=True):
        np.savetxt(directory / "FILTER" / f"{name}.res", np.column_stack([curve.wavelengths, curve.transmission]))
    return directory


def format_scores(scores):
    """Return the table cells of `scores`."""
    formats = {"CDE loss": ("cde_loss", ".2f"), "PIT KS": ("pit_ks", ".3f"), "NMAD": ("nmad", ".4f")}
    formats |= {"Outliers": ("outliers", ".1%"), "Calibration error": ("calibration", ".3f")}
    formats |= {"Spectra's weight": ("support", ".2f"), "Training (s)": ("seconds", ".0f")}
    formats |= {
        "Kept by the limit": ("kept", ".0%"),
        "Its outliers": ("kept_outliers", ".1%"),
        "RMS pull": ("pull", ".1f"),
    }
    missing = "refused" if "refusal" in scores else "–"
    return {label: format(scores[key], spec) if key in scores else missing for label, (key, spec) in formats.items()}


def run_split(name, case, method, output_directory, is_validation):
    """Return the scores of one method on the set `name`, with the spectra that `case` names."""
    spectra, survey = split_catalogue(name)
    if is_validation:
        spectra, survey = spectra[: -len(survey) * 2 // 3], spectra[-len(survey) * 2 // 3 :]
    is_scored = np.full(len(survey), True)
    if case == "bright":
        spectra = spectra[spectra["mag_i"] < BRIGHT_LIMITS[name]][:4000]
        is_scored = (survey["mag_i"] > BRIGHT_LIMITS[name] + 1).to_numpy()
    else:
        spectra = spectra[: int(case)]
    if method not in ("ours", "none"):
        return score_peer(method, name, spectra, survey, is_scored, output_directory / f"{name}_{case}")
    options = make_band_options(FILTERS[name]) | {"filters": list(FILTERS[name].values())}
    options["population"] = get_population(name, output_directory) if method == "ours" else "none"
    path = output_directory / f"{name}_{case}_{method}{'_validation' * is_validation}.json"
    return score_model(path, spectra if len(spectra) else None, survey, is_scored, options)


def run_field_pair(name, output_directory):
    """Return the scores with spectra from another field."""
    (spectra, spectra_filters), (survey, survey_filters) = (
        (pd.DataFrame(read_table(get_data_directory() / f"{stem}.hdf5")), filters)
        for stem, filters in FIELD_PAIRS[name]
    )
    bands = list(FILTERS[spectra_filters])
    options = make_band_options(bands) | {"population": get_population(survey_filters, output_directory)}
    options["filters"] = [FILTERS[spectra_filters][band] for band in bands]
    options["for_survey"] = {"filters": [FILTERS[survey_filters][band] for band in bands]}
    return score_model(output_directory / f"{name}.json", spectra, survey, np.full(len(survey), True), options)


def main():
    parser = add_keep_argument(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--sets", nargs="*", default=list(BRIGHT_LIMITS), choices=BRIGHT_LIMITS)
    parser.add_argument("--spectra", nargs="+", default=SPECTRA_CASES, help="numbers of spectra, or `bright`")
    parser.add_argument("--methods", nargs="+", default=["ours"], choices=("ours", "none", "flexzboost", "bpz"))
    parser.add_argument("--pairs", nargs="*", default=list(FIELD_PAIRS), choices=FIELD_PAIRS)
    parser.add_argument("--validation", action="store_true", help="score training rows, to choose between designs")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    with open_output_directory(arguments.keep) as directory:
        directory.mkdir(parents=True, exist_ok=True)
        rows = [
            {"Set": name, "Spectra": case, "Method": method}
            | format_scores(run_split(name, case, method, directory, arguments.validation))
            for name in arguments.sets
            for case in arguments.spectra
            for method in arguments.methods
            if method == "ours" or (method == "bpz") == (case == "0")
        ]
        print_table("Few or no spectra", rows)
        pair_rows = [{"Set": name} | format_scores(run_field_pair(name, directory)) for name in arguments.pairs]
        print_table("Spectra from another field", pair_rows)


if __name__ == "__main__":
    main()
