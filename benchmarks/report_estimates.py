"""Compare the outlier rates that the report estimates without true redshifts with the survey's own, as Markdown.

python benchmarks/report_estimates.py [--sets dc2 hsc] [--keep DIR]
"""

import argparse
import re

import numpy as np
from catalogues import CROSS_FIELD_DATASETS, DATASET_NAMES, get_dataset, read_table, write_table
from running import add_keep_argument, open_output_directory
from scoring import print_table

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.report.summary import ALL_GALAXIES_LABEL, SELECTED_GALAXIES_LABEL
from rail.afterburner.utils.metrics import compute_scaled_error, is_outlier

ALL_DATASETS = tuple(dict.fromkeys((*CROSS_FIELD_DATASETS, *DATASET_NAMES)))


def make_stage(stage_class, **options):
    """Create a stage that keeps its output in memory."""
    return stage_class.make_stage(name=stage_class.name, output_mode="return", progress=False, **options)


def measure_estimates(name, output_directory):
    """Return one set's table row: the true and the reported outlier rates in per cent, before and after the cut."""
    dataset, model_path = get_dataset(name), output_directory / f"{name}.npz"
    survey = read_table(dataset.test)
    redshift = survey.pop("redshift")
    survey_path = str(write_table(output_directory / f"{name}_survey.hdf5", survey))
    if not model_path.exists():
        ab.fit(dataset.train, survey_path, **dataset.options).save(model_path)
    model = ab.load(model_path)
    pz = model.predict(survey_path).to_qp()
    scores = make_stage(stages.NNCClassifier, model=model.nnc).classify(survey_path, pz).data
    inputs = {"pz": pz, "scores": scores, "bins": make_stage(stages.TomographicBinner).classify(pz, scores)}
    models = {f"{method}_model": getattr(model, method) for method in ("tpz", "refiner", "nnc")}
    page = make_stage(stages.ReportWriter, forecast=False, **inputs, **models).report(survey_path).data

    outlier_mask, row = is_outlier(compute_scaled_error(scores["zphot"], redshift)), {"Set": name}
    for heading, label, rows in (
        ("All", ALL_GALAXIES_LABEL, slice(None)),
        ("Selected", SELECTED_GALAXIES_LABEL, scores["selected"]),
    ):
        row[f"{heading}: true"] = f"{100 * np.mean(outlier_mask[rows]):.2f}"
        row[f"{heading}: report"] = re.search(f"<td>{label}</td><td>.*?</td><td>(.*?)</td>", page)[1].replace("%", "")
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sets", nargs="+", choices=ALL_DATASETS, default=ALL_DATASETS)
    arguments = add_keep_argument(parser).parse_args()
    with open_output_directory(arguments.keep) as output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        print_table("Outlier rates", [measure_estimates(name, output_directory) for name in arguments.sets])


if __name__ == "__main__":
    main()
