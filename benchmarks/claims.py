"""Measure how often accuracy limits and n(z) errors are given, and how often they hold, on seeded random surveys."""

import argparse
import json
import logging
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from catalogues import write_table
from running import add_keep_argument, open_output_directory
from scoring import print_table
from sed_families import get_sed_families
from survey_cases import FILE_COLUMN, SURVEY_CASES, TRAINING_CASES, apply_random_cases, select_rows

import rail.afterburner as ab
from rail.afterburner.errors import InputError

TRAINING_ROW_COUNT, SURVEY_ROW_COUNT = 3000, 4000
ROUTES = ("fit", "adapt", "adapt", "adapt", "predict")  # One survey each, for every training set.
OUTLIER_LIMITS = (0.01, 0.02, 0.05)
QUIET_OPTIONS = {"progress": False}


def prepare_survey(table, directory):
    """Return the survey without its redshifts, as a table or a file list, and the table in the same row order."""
    file_indices = table.get(FILE_COLUMN)
    table = table if file_indices is None else select_rows(table, np.argsort(file_indices, kind="stable"))
    photometry = {name: values for name, values in table.items() if name not in ("redshift", FILE_COLUMN)}
    if file_indices is None:
        return photometry, table
    for index in np.unique(file_indices):
        write_table(directory / f"part{index}.hdf5", select_rows(photometry, table[FILE_COLUMN] == index))
    (directory / "survey.files").write_text("\n".join(path.name for path in sorted(directory.glob("*.hdf5"))))
    return directory / "survey.files", table


def evaluate_claims(model, survey, redshift, limit):
    """Return the outlier counts under `limit`, and the pulls of the bins' means. A withheld claim has its reason."""
    record = {}
    try:
        prediction = model.predict(survey, max_outlier_rate=limit, **QUIET_OPTIONS)
        is_outlier = np.abs(prediction["zphot"] - redshift) > 0.15 * (1 + redshift)
        selected = prediction["selected"]
        record |= {"selected": int(selected.sum()), "outliers": int((is_outlier & selected).sum())}
    except InputError as error:
        record["reason"] = str(error)
        prediction = model.predict(survey, **QUIET_OPTIONS)
    nz, bin_indices = prediction.nz(**QUIET_OPTIONS), prediction["tomo_bin_index"]
    return record | {
        "pulls": [
            float((nz.mean[index] - redshift[bin_indices == index].mean()) / nz.mean_error[index])
            for index in np.flatnonzero(np.isfinite(nz.mean_error))
        ]
    }


def run_training_set(seed, output_directory):
    """Draw one training set and a survey for each of the `ROUTES`, and return a record of each survey's claims."""
    path = output_directory / f"claims_{seed}.json"
    if path.exists():
        return json.loads(path.read_text())
    logging.disable(logging.WARNING)
    families, rng = get_sed_families(), np.random.default_rng(seed)
    family_name = list(families)[seed % len(families)]
    family, records = families[family_name], []
    spectra, *tables = family.draw_catalogues([TRAINING_ROW_COUNT, *[SURVEY_ROW_COUNT] * len(ROUTES)], seed)
    spectra, training_cases = apply_random_cases(spectra, TRAINING_CASES, family, rng)
    unadapted_model = ab.fit(spectra, **family.options, **QUIET_OPTIONS)
    for route, table in zip(ROUTES, tables, strict=True):
        table, survey_cases = apply_random_cases(table, SURVEY_CASES, family, rng)
        limit = float(rng.choice(OUTLIER_LIMITS))
        record = {"seed": seed, "family": family_name, "route": route, "cases": training_cases + survey_cases}
        record |= {"limit": limit, "rows": len(table["redshift"]), "selected": 0, "outliers": 0, "pulls": []}
        with tempfile.TemporaryDirectory() as directory:
            survey, table = prepare_survey(table, Path(directory))
            try:
                model = unadapted_model
                if route == "fit":
                    model = ab.fit(spectra, survey, **family.options, **QUIET_OPTIONS)
                elif route == "adapt":
                    model = model.adapt(survey, **QUIET_OPTIONS)
                record["has_model"] = True
                record |= evaluate_claims(model, survey, table["redshift"], limit)
            except InputError as error:
                record |= {"reason": str(error), "is_refused": True}
        records.append(record)
    path.write_text(json.dumps(records))
    return records


def is_exceeded(record):
    """Test whether a survey's outlier count exceeds its limit by more than two binomial errors."""
    expected_count = record["limit"] * record["selected"]
    return record["outliers"] > expected_count + 2 * np.sqrt(expected_count * (1 - record["limit"]))


def summarize_records(label, records):
    """Return the table row of a group of surveys."""
    granted = [record for record in records if record["selected"]]
    pulls = np.abs([pull for record in records for pull in record["pulls"]])
    return {
        "Surveys": label,
        "Count": len(records),
        "Limit granted": f"{len(granted) / len(records):.0%}",
        "Limit held": f"{1 - np.mean(list(map(is_exceeded, granted))):.0%}" if granted else "–",
        "Kept": f"{np.mean([record['selected'] / record['rows'] for record in granted]):.0%}" if granted else "–",
        "Bins with an error": f"{len(pulls) / (5 * len(records)):.0%}",
        "Within 1σ": f"{np.mean(pulls < 1):.0%}" if len(pulls) else "–",
        "Beyond 3σ": f"{np.mean(pulls > 3):.1%}" if len(pulls) else "–",
    }


def main():
    """Print the table of all surveys, and of those with each case, family and route."""
    parser = add_keep_argument(argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--training-sets", type=int, default=40, help=f"each has {len(ROUTES)} surveys")
    parser.add_argument("--processes", type=int, default=2)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.training_sets)
    with open_output_directory(arguments.keep) as directory, ProcessPoolExecutor(arguments.processes) as pool:
        directory.mkdir(parents=True, exist_ok=True)
        records = [record for part in pool.map(run_training_set, seeds, [directory] * len(seeds)) for record in part]
    groups = {"All": records, "Ideal": [record for record in records if not record["cases"]]}
    groups |= {
        name: [record for record in records if name in record["cases"]] for name in TRAINING_CASES | SURVEY_CASES
    }
    for key in ("family", "route"):
        groups |= {
            name: [other for other in records if other[key] == name]
            for name in sorted({record[key] for record in records})
        }
    print_table("Claims on random surveys", [summarize_records(*group) for group in groups.items() if group[1]])
    circular_count = sum(
        record["route"] != "predict" and record.get("has_model", False) and record.get("is_refused", False)
        for record in records
    )
    print(f"Surveys refused by the model that was fitted or adapted to them: {circular_count}")


if __name__ == "__main__":
    main()
