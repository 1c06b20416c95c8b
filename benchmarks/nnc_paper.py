"""Reproduce the experiments of Broussard & Gawiser (2021), with every stage under `preset: paper`.

python benchmarks/nnc_paper.py SPEC DEEP --bands mag_g,mag_r,... --err-bands mag_err_g,mag_err_r,...

SPEC is a spectroscopic catalogue, and DEEP a fainter one whose redshifts are the ground truth.
"""

import argparse
import functools

import numpy as np
from labels import SCATTER, draw_many_band_labels
from scoring import compute_calibration_error, print_table

from rail import afterburner_stages as stages
from rail.afterburner.training.training_set import is_valid_redshift
from rail.afterburner.utils.arrays import take_rows
from rail.afterburner.utils.metrics import compute_scaled_error, select_top_fraction

IN_MEMORY_OPTIONS = {"output_mode": "return", "progress": False, "hdf5_groupname": ""}
KEEP_FRACTION = 1 / 3


class Experiment:
    """TPZ trained on one catalogue and applied to another, with the NNC trained on its out-of-bag PDFs."""

    def __init__(self, train, test, options):
        self.train, self.test, self.options = train, test, options
        model = stages.TPZInformer.make_stage(**options).inform(train)
        estimator = stages.TPZEstimator.make_stage(model=model, **IN_MEMORY_OPTIONS)
        self.train_pz, self.pz = estimator.estimate(train).data, estimator.estimate(test).data

    @functools.cache  # noqa: B019
    def run_nnc(self, **options):
        """Train the NNC with `options`, and return its scores for the test set."""
        model = stages.NNCInformer.make_stage(**self.options | options).inform(self.train, self.train_pz)
        return stages.NNCClassifier.make_stage(model=model, **IN_MEMORY_OPTIONS).classify(self.test, self.pz).data

    def score_selection(self, ranking, zphot=None, fraction=KEEP_FRACTION):
        """Format the paper's three metrics, with bootstrap errors, for the top `fraction` by `ranking`."""
        error = compute_scaled_error(self.pz.ancil["zmean"] if zphot is None else zphot, self.test["redshift"])

        def compute_metrics(indices):
            selected_errors = np.abs(error[indices][select_top_fraction(ranking[indices], fraction)])
            return 100 * np.mean(selected_errors > 0.15), 1.4826 * np.median(selected_errors), selected_errors.std()

        bootstrap_indices = np.random.default_rng(0).integers(len(error), size=(200, len(error)))
        values, standard_errors = (
            compute_metrics(slice(None)),
            np.std([compute_metrics(indices) for indices in bootstrap_indices], axis=0),
        )
        digits_by_metric = {"Outliers (%)": 2, "1.4826 median abs(e)": 4, "std abs(e)": 3}
        return {
            name: f"{value:.{digits}f} ± {standard_error:.{digits}f}"
            for (name, digits), value, standard_error in zip(
                digits_by_metric.items(), values, standard_errors, strict=True
            )
        }

    def score_nnc_selection(self, fraction=KEEP_FRACTION, **options):
        """Format the paper's metrics for the top `fraction` by NNC confidence."""
        scores = self.run_nnc(**options)
        return self.score_selection(scores["confidence"], scores["zphot"], fraction)


def load_catalogue(path):
    """Read the rows of the catalogue `path` that have a valid redshift."""
    table = stages.CatalogueConverter.make_stage(**IN_MEMORY_OPTIONS).create(path).data
    return take_rows(table, is_valid_redshift(table["redshift"]))


def split_table(table, fraction):
    """Split `table` at random into `fraction` of its rows and the remainder."""
    is_in_first = np.random.default_rng(0).random(len(table["redshift"])) < fraction
    return take_rows(table, is_in_first), take_rows(table, ~is_in_first)


def compare_rankings(cases):
    """Return a table row for each experiment in `cases` and each ranking."""
    rows = []
    for name, case in cases.items():
        ancil = case.pz.ancil
        cuts = {
            "none": case.score_selection(ancil["zconf"], fraction=1),
            "zsigma": case.score_selection(-ancil["zsigma"]),
            "zconf": case.score_selection(ancil["zconf"]),
            "NNC": case.score_nnc_selection(),
        }
        rows += [{"Case": name, "Best third by": label} | cells for label, cells in cuts.items()]
    return rows


def compare_many_band_training(train, test, options):
    """Return table rows for training on simulated many-band redshifts, scored against the spectroscopic ones."""
    labels = draw_many_band_labels(train["redshift"], np.random.default_rng(0))
    many_band = train | {"redshift": labels, "z_err": SCATTER * (1 + labels)}
    cases = {
        "Spectra": Experiment(train, test, options),
        "Many-band, taken as exact": Experiment(many_band, test, options),
        "Many-band, with `redshift_err_col`": Experiment(many_band, test, options | {"redshift_err_col": "z_err"}),
    }
    rows = []
    for name, case in cases.items():
        scores = case.run_nnc()
        is_inlier = np.abs(compute_scaled_error(scores["zphot"], test["redshift"])) < 0.1
        error = compute_calibration_error(scores["confidence"], is_inlier)
        rows.append({"Labels": name} | case.score_nnc_selection() | {"Calibration error": f"{error:.3f}"})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("spec", "deep"):
        parser.add_argument(name)
    for name in ("--bands", "--err-bands"):
        parser.add_argument(name, required=True)
    parser.add_argument("--ref-band", default="mag_i")
    parser.add_argument("--without-variants", action="store_true", help="skip the variants of Match→Deep")
    arguments = parser.parse_args()
    options = (
        IN_MEMORY_OPTIONS
        | {"preset": "paper"}
        | {name: getattr(arguments, name) for name in ("bands", "err_bands", "ref_band")}
    )
    spec, deep = load_catalogue(arguments.spec), load_catalogue(arguments.deep)
    matched = stages.SEDMatchCreator.make_stage(**options).sample(spec, deep).data
    pairs = {
        "Spec→Spec": split_table(spec, 0.8),
        "Spec→Deep": (spec, deep),
        "Deep→Deep": split_table(deep, 0.8),
        "Match→Deep": (matched, deep),
    }
    cases = {name: Experiment(*pair, options) for name, pair in pairs.items()}
    print_table("The four cases", compare_rankings(cases))
    print_table("Deep→Deep, with many-band labels", compare_many_band_training(*pairs["Deep→Deep"], options))

    if arguments.without_variants:
        return
    matched_case = cases["Match→Deep"]
    variants = {"As published": matched_case.score_nnc_selection()}
    variants["No triplets"] = Experiment(matched, deep, options | {"triplets": False}).score_nnc_selection()
    variants["With the regressor"] = matched_case.score_nnc_selection(regressor=True)
    for boundary in np.arange(4, 16) / 100:
        variants[f"Boundary {boundary:.2f}"] = matched_case.score_nnc_selection(
            **{} if boundary == 0.1 else {"boundary": boundary}
        )
    for fraction in (0.01, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8):
        subset = split_table(matched, fraction)[0]
        if len(np.unique(subset["source_id"])) >= 100:
            variants[f"{len(subset['redshift']):,} training rows"] = Experiment(
                subset, deep, options
            ).score_nnc_selection()
    print_table(
        "Match→Deep, the best third by the NNC", [{"Variant": name} | cells for name, cells in variants.items()]
    )


if __name__ == "__main__":
    main()
