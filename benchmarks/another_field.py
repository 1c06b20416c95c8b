"""Measure accuracy on a field other than the training set's, with peer estimators and an ablation of the adaptation.

python benchmarks/another_field.py [SECTION ...] [--sets vvds_zcosmos] [--keep DIR]
"""

import argparse
import importlib

import numpy as np
from accuracy import PEERS
from catalogues import CROSS_FIELD_DATASETS, get_data_directory, get_dataset, make_band_options, read_table
from running import StageRunner, add_keep_argument, format_pdf_scores, format_selection_scores, open_output_directory
from scoring import compute_calibration_error, print_table

import rail.afterburner as ab
from rail.afterburner.errors import InputError

SAME_FIELD_DATASETS = ("dc2", "hsc", "hsc_bright")
FIELD_TRIPLES = (
    ("vvds", "vipers_train", "zcosmos"),
    ("vvds", "zcosmos", "vipers_test"),
    ("zcosmos", "vipers_train", "vvds_bright"),
    ("vvds", "vipers_train", "vipers_test"),
)
ABLATIONS = {
    "Structure kept": {"same_field": True},
    "No zero points": {"zero_points": "none"},
    "No map": {"zero_point_map": False},
    "No depth": {"match_depth": False},
    "No weights": {"match_colours": False},
    "No copies": {"augment": False},
}
VEGA_OFFSETS = {"u": -0.66, "g": 0.09, "r": -0.15, "i": -0.37, "z": -0.52, "y": -0.55}  # Vega minus AB magnitudes.


def drop_redshifts(table):
    """Return `table` without its redshift column."""
    return {name: column for name, column in table.items() if name != "redshift"}


def load_or_fit_model(name, output_directory, label="default", adapt_to_survey=True, **options):
    """Return the cached chain for the dataset `name`, fitted without the survey's redshifts."""
    dataset, path = get_dataset(name), output_directory / name / f"{label}.npz"
    if not path.exists():
        target = drop_redshifts(read_table(dataset.test)) if adapt_to_survey else None
        ab.fit(dataset.train, target, progress=False, **dataset.options, **options).save(path)
    return ab.load(path)


def predict_and_score(model, table, output_directory):
    """Return the prediction of `model` for `table`, and the formatted scores of its PDFs."""
    result = model.predict(drop_redshifts(table), progress=False)
    result.to_qp().write_to(str(output_directory / "pz.hdf5"))
    return result, format_pdf_scores(output_directory / "pz.hdf5", table["redshift"])


def format_calibration_error(result, truth):
    """Format the expected calibration error of the confidence in `result`."""
    return f"{compute_calibration_error(result['confidence'], np.abs(result['zphot'] - truth) < 0.1 * (1 + truth)):.3f}"


def score_accuracy_limit(scores, truth, limit):
    """Compare a selection's outlier rate with `limit`, and its size with the largest that meets `limit`."""
    is_outlier = np.abs(scores["zphot"] - truth) > 0.15 * (1 + truth)
    cumulative_rate = np.cumsum(is_outlier[np.argsort(-scores["confidence"], kind="stable")]) / np.arange(
        1, len(truth) + 1
    )
    selected_count = scores["selected"].sum()
    return {
        "Asked": f"{limit:.0%}",
        "Outliers": (
            f"{is_outlier[scores['selected']].mean():.2%} ± {np.sqrt(limit * (1 - limit) / selected_count):.2%}"
        ),
        "Kept": f"{selected_count / len(truth):.0%}",
        "The most that could be kept": f"{(np.flatnonzero(cumulative_rate <= limit)[-1] + 1) / len(truth):.0%}",
    }


def benchmark_afterburner(names, output_directory):
    """Print the scores of the adapted chain, and the outlier rates that `max_outlier_rate` achieves."""
    rows, limit_rows = [], []
    for name in (*names, *SAME_FIELD_DATASETS):
        table = read_table(get_dataset(name).test)
        truth = table["redshift"]
        result, scores = predict_and_score(load_or_fit_model(name, output_directory), table, output_directory)
        selection_cell = format_selection_scores(result["zphot"], truth, result["confidence"])
        rows.append(
            {"Set": name}
            | scores
            | {"Calibration error": format_calibration_error(result, truth), "Best 75%": selection_cell}
        )
        for limit in (0.01, 0.02):
            limit_rows.append({"Set": name} | score_accuracy_limit(result.select(max_outlier_rate=limit), truth, limit))
    print_table("With the survey in view", rows)
    print_table("max_outlier_rate", limit_rows)


def benchmark_same_field(names, output_directory):
    """Print the PDF scores with `same_field=True` on the datasets that are split from one field."""
    rows = []
    for name in SAME_FIELD_DATASETS[:2]:
        model = load_or_fit_model(name, output_directory, "same_field", same_field=True, with_nnc=False)
        rows.append({"Set": name} | predict_and_score(model, read_table(get_dataset(name).test), output_directory)[1])
    print_table("same_field", rows)


def benchmark_peers(names, output_directory):
    """Print the PDF scores of KNN and FlexZBoost."""
    rows = []
    for name in names:
        dataset = get_dataset(name)
        runner = StageRunner(output_directory / dataset.train.stem, dataset.get_peer_options())
        for peer in ("KNN", "FlexZBoost"):
            module, *class_names = PEERS[peer]
            informer, estimator = (
                getattr(importlib.import_module(f"rail.estimation.algos.{module}"), class_name)
                for class_name in class_names
            )
            model = runner(informer, f"{peer}_model", input=dataset.train)
            pdfs = runner(estimator, f"{peer}_{name}", model=model, input=dataset.test)
            rows.append({"Set": name, "Method": peer} | format_pdf_scores(pdfs, read_table(dataset.test)["redshift"]))
    print_table("The peers", rows)


def benchmark_ablations(names, output_directory):
    """Print the CDE loss and PIT KS distance for each ablation, or a dash if the step is inactive on that dataset."""
    rows = []
    for name in names:
        table, adaptation = read_table(get_dataset(name).test), load_or_fit_model(name, output_directory).adaptation
        has_zero_point_map = (
            len(adaptation.survey_zero_points.sky_partition) > 1 or len(adaptation.field_zero_points.sky_partition) > 1
        )
        active_steps = [
            True,
            adaptation.has_correction,
            has_zero_point_map,
            adaptation.noise_model.depth_change_signs.any(),
            True,
            adaptation.diagnostics.augmented_row_count,
        ]
        row = {"Set": name}
        for (label, options), is_active in zip(ABLATIONS.items(), active_steps, strict=True):
            row[label] = "–"
            if is_active:
                _, scores = predict_and_score(
                    load_or_fit_model(name, output_directory, label, with_nnc=False, **options), table, output_directory
                )
                row[label] = f"{scores['CDE loss']}, {scores['PIT KS']}"
        rows.append(row)
    print_table("With one part off", rows)


def add_flux_noise(table, options, get_noise_rms, update_errors):
    """Add flux noise of RMS `get_noise_rms(flux_errors)` to `table`, and to its errors if `update_errors`."""
    rng, table = np.random.default_rng(0), dict(table)
    for band, error in zip(options["bands"], options["err_bands"], strict=True):
        is_detected, flux = (table[band] > 0) & (table[band] < 50), 10 ** (-0.4 * table[band].astype(float).clip(0, 99))
        errors = np.where(
            is_detected, flux * table[error] / 1.0857, 10 ** (-0.4 * table[error].astype(float).clip(20, 99))
        )
        noise_rms = get_noise_rms(errors)
        flux, errors = flux + noise_rms * rng.normal(size=len(flux)), np.hypot(errors, noise_rms * update_errors)
        with np.errstate(invalid="ignore"):
            table[band] = np.where(table[band] < 0, -99, np.where(flux > 0, -2.5 * np.log10(flux), 99))
        table[error] = np.where(flux > 0, 1.0857 * errors / flux, -2.5 * np.log10(errors))
    return table


def benchmark_unadapted_models(names, output_directory):
    """Print the scores on perturbed surveys of models trained without a survey, before and after `adapt`."""
    rows = []
    for name in SAME_FIELD_DATASETS[:2]:
        dataset = get_dataset(name)
        table, (first_band, second_band) = read_table(dataset.test), dataset.options["bands"][-4:-2]
        model, truth = load_or_fit_model(name, output_directory, "unseen", adapt_to_survey=False), table["redshift"]
        perturbed_surveys = {
            "1.5 mag shallower": add_flux_noise(
                table, dataset.options, lambda errors: np.quantile(errors, 0.2) * (10**1.2 - 1) ** 0.5, 1
            ),
            "0.05 mag off in one band": table | {first_band: table[first_band] + 0.05},
            "Three times the stated noise": add_flux_noise(table, dataset.options, lambda errors: errors * 8**0.5, 0),
            "Two bands swapped": table | {first_band: table[second_band], second_band: table[first_band]},
        }
        for label, perturbed in perturbed_surveys.items():
            row = {"Set": name, "Survey": label}
            for mode in ("As it is", "Adapted"):
                try:
                    applied_model = (
                        model.adapt(drop_redshifts(perturbed), progress=False) if mode == "Adapted" else model
                    )
                    result, scores = predict_and_score(applied_model, perturbed, output_directory)
                    outlier_rate = result.select(max_outlier_rate=0.02).evaluate(truth)["outliers"]
                    row[mode] = (
                        f"{scores['CDE loss']}, {scores['PIT KS']}, "
                        f"{format_calibration_error(result, truth)}, {outlier_rate:.2%}"
                    )
                except InputError:
                    row[mode] = "refused"
            rows.append(row)
        _, tpz_scores = predict_and_score(model.tpz, perturbed_surveys["1.5 mag shallower"], output_directory)
        print(f"\nTPZ alone on {name}, 1.5 mag shallower: {tpz_scores}")
    print_table("No survey in view: CDE loss, PIT KS, calibration error, outliers for 2%", rows)


def apply_magnitude_offsets(table, bands, offsets):
    """Return `table` with `offsets` (magnitudes, one per band) added to its detections."""
    return table | {
        band: table[band] + offset * (np.abs(table[band]) < 50) for band, offset in zip(bands, offsets, strict=True)
    }


def benchmark_offsets(names, output_directory):
    """Print the maximum colour error of the estimated zero-point offsets, with and without injected offsets."""
    rows = []
    for name in SAME_FIELD_DATASETS[:2]:
        dataset, model = get_dataset(name), load_or_fit_model(name, output_directory, "unseen", adapt_to_survey=False)
        table, bands, rng = read_table(dataset.test), dataset.options["bands"], np.random.default_rng(0)

        def compute_max_error(subset, true_offsets, model=model, table=table, bands=bands):
            shifted = apply_magnitude_offsets(table, bands, true_offsets)
            adaptation = model.adapt(
                {key: column[subset] for key, column in drop_redshifts(shifted).items()}, progress=False
            ).adaptation
            return np.abs(np.diff((adaptation.survey_zero_points.offsets[0] if adaptation else 0) - true_offsets)).max()

        colour, redshift, magnitude = table[bands[-5]] - table[bands[-3]], table["redshift"], table[bands[-3]]
        subsets = [
            colour > np.quantile(colour, 0.75),
            colour < np.quantile(colour, 0.25),
            magnitude < np.quantile(magnitude, 0.2),
        ]
        subsets += [np.abs(redshift - centre) < 0.1 for centre in (0.3, 0.7, 1.1)] + [
            rng.permutation(len(redshift))[:100]
        ]
        cells = {
            "Up to 0.3 mag, worst of 5": max(
                compute_max_error(..., rng.uniform(-0.3, 0.3, len(bands))) for _ in range(5)
            ),
            "Vega": compute_max_error(..., np.array([VEGA_OFFSETS[band[4]] for band in bands])),
            "None, worst of 7 parts": max(compute_max_error(subset, np.zeros(len(bands))) for subset in subsets),
        }
        rows.append({"Set": name} | {label: f"{value:.3f}" for label, value in cells.items()})
    print_table("The error of the offsets, in magnitudes of colour", rows)


def apply_colour_terms(table, bands, terms):
    """Return `table` with `terms` times the median-subtracted spectral slope added to each band's magnitudes."""
    magnitudes = np.array([np.where(np.abs(table[band]) < 50, table[band], np.nan) for band in bands])
    slopes = -np.gradient(magnitudes, axis=0)
    changes = terms[:, None] * np.nan_to_num(slopes - np.nanmedian(slopes, axis=1, keepdims=True))
    return table | {band: table[band] + change for band, change in zip(bands, changes, strict=True)}


def benchmark_colour_terms(names, output_directory):
    """Print the mean CDE loss over five surveys with random colour terms."""
    rows = []
    for name in SAME_FIELD_DATASETS[:2]:
        dataset, model = get_dataset(name), load_or_fit_model(name, output_directory, "unseen", adapt_to_survey=False)
        table, bands, rng = read_table(dataset.test), dataset.options["bands"], np.random.default_rng(0)
        losses = []
        for _ in range(5):
            perturbed = apply_colour_terms(table, bands, rng.normal(0, 0.07, len(bands)))
            adapted = model.adapt(drop_redshifts(perturbed), progress=False)
            offsets_only = model.adapt(
                drop_redshifts(perturbed),
                zero_points=list(adapted.adaptation.survey_zero_points.offsets[0]),
                progress=False,
            )
            trials = ((model, table), (offsets_only, perturbed), (adapted, perturbed))
            losses.append([float(predict_and_score(*trial, output_directory)[1]["CDE loss"]) for trial in trials])
        labels = ("Without terms", "Offsets alone", "Offsets and terms")
        rows.append(
            {"Set": name} | {label: f"{loss:.2f}" for label, loss in zip(labels, np.mean(losses, axis=0), strict=True)}
        )
    print_table("Colour terms of 0.07, as an RMS", rows)


def benchmark_two_fields(names, output_directory):
    """Print the PDF scores with two observed fields as the training set and a third as the survey."""
    rows, options = [], make_band_options("ugriz")
    for first, second, third in FIELD_TRIPLES:
        *fields, table = (read_table(get_data_directory() / f"{name}.hdf5") for name in (first, second, third))
        columns = ["redshift", "ra", "dec", *options["bands"], *options["err_bands"]]
        spectra = {name: np.concatenate([field[name] for field in fields]) for name in columns}
        model = ab.fit(spectra, drop_redshifts(table), progress=False, with_nnc=False, **options)
        rows.append({"Set": f"{first} and {second} → {third}"} | predict_and_score(model, table, output_directory)[1])
    print_table("Spectra from two fields", rows)


SECTIONS = {
    "ours": benchmark_afterburner,
    "two_fields": benchmark_two_fields,
    "same_field": benchmark_same_field,
    "unseen": benchmark_unadapted_models,
    "offsets": benchmark_offsets,
    "colour_terms": benchmark_colour_terms,
    "parts": benchmark_ablations,
    "peers": benchmark_peers,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--sets", nargs="+", choices=CROSS_FIELD_DATASETS, default=CROSS_FIELD_DATASETS)
    arguments = add_keep_argument(parser).parse_args()
    with open_output_directory(arguments.keep) as output_directory:
        for name in arguments.sections or SECTIONS:
            SECTIONS[name](arguments.sets, output_directory)


if __name__ == "__main__":
    main()
