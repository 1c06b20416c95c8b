"""Measure the forecast, the optimised sample, the n(z) of bins made elsewhere, and the choice of spectra.

python benchmarks/cosmology.py [SECTION ...] [--keep DIR]
"""

import time
from dataclasses import replace

import numpy as np
from another_field import drop_redshifts, load_or_fit_model
from catalogues import get_dataset, read_table
from cosmology_helpers import compute_plain_forecast
from nz import compute_rms
from rail.estimation.algos.equal_count import EqualCountClassifier
from rail.estimation.algos.uniform_binning import UniformBinningClassifier
from running import run_sections
from scoring import print_table
from sklearn.ensemble import RandomForestClassifier

import rail.afterburner as ab
from rail.afterburner_stages import CalibratedNzSummarizer

SURVEY = {"area": 12_300, "number_density": 10}
DATASET_NAMES = ("dc2", "dc2_wide", "dc2_bright", "vvds_vipers", "vvds_zcosmos", "zcosmos_vvds")
TARGET_COUNT, TARGET_TRIAL_COUNT = 200, 4
SMALL_MODEL = {"population": "none", "refiner": {"n_networks": 3, "weight_decays": [0.08]}, "nnc": {"n_networks": 3}}


def predict_dataset(name, output_directory, **options):
    """Return the test table of the dataset `name`, and its prediction by the cached model."""
    table = read_table(get_dataset(name).test)
    return table, load_or_fit_model(name, output_directory).predict(drop_redshifts(table), progress=False, **options)


def benchmark_forecast(output_directory):
    """Print the forecast beside a plain one from pyccl's `angular_cl`."""
    rows = []
    for name in ("dc2", "vvds_zcosmos"):
        nz = predict_dataset(name, output_directory, keep_fraction=0.75)[1].nz(progress=False)
        for probes in ("lensing", "clustering", "both"):
            start = time.perf_counter()
            forecast = nz.forecast(probes=probes, **SURVEY)
            seconds = time.perf_counter() - start
            sigma_s8, merit = compute_plain_forecast(
                nz.grid, nz.density, 10 * nz.effective_fractions, nz.covariance, SURVEY["area"], probes
            )
            rows.append(
                {
                    "Set": name,
                    "Probes": probes,
                    "σ(S₈)": f"{forecast.sigma_s8:.4f} ({forecast.sigma_s8 / sigma_s8 - 1:+.1%})",
                    "Figure of merit": f"{forecast.figure_of_merit:.3g} ({forecast.figure_of_merit / merit - 1:+.1%})",
                    "Time": f"{seconds:.2f} s",
                }
            )
    print_table("The forecast, and its difference from a plain one", rows)


def benchmark_optimization(output_directory):
    """Print the figure of merit from the true redshifts, with the stated error of n(z) and without it."""
    rows = []
    for name in DATASET_NAMES:
        table, result = predict_dataset(name, output_directory, keep_fraction=0.75)
        start = time.perf_counter()
        best = result.optimize_selection(progress=False, **SURVEY)
        row = {"Set": name, "Time": f"{time.perf_counter() - start:.1f} s"}
        samples = {
            "Five equal-count bins, 75%": result,
            "The same, all galaxies": result.select(min_confidence=0),
            "Optimised, five bins": result.optimize_selection(n_bins=5, progress=False, **SURVEY),
            "Optimised": best,
        }
        for label, sample in samples.items():
            truth = sample.true_nz(table["redshift"])
            forecast = replace(truth, covariances=sample.nz(progress=False).covariances).forecast(**SURVEY)
            row[label] = f"{forecast.figure_of_merit:.0f} / {forecast.figure_of_merit_statistical:.0f}"
        rows.append(row | {"Kept, bins": f"{best['selected'].mean():.0%}, {len(best.bin_edges) - 1}"})
    print_table("The optimised sample", rows)


def make_foreign_bins(name, table, result):
    """Return bins made elsewhere, by their description: a column of indices, or a RAIL classifier's output."""
    dataset = get_dataset(name)
    bands, train = dataset.options["bands"], read_table(dataset.train)
    colour = table[bands[2]].clip(max=30) - table[bands[4]].clip(max=30)

    def build_features(catalogue):
        magnitudes = np.column_stack([catalogue[band] for band in bands]).clip(10, 30)
        return np.nan_to_num(np.column_stack([magnitudes, np.diff(magnitudes)]))

    edges = np.quantile(table["redshift"], (0.25, 0.5, 0.75))
    forest = RandomForestClassifier(50, min_samples_leaf=3, random_state=0)
    forest.fit(build_features(train), np.digitize(train["redshift"], edges))
    classifiers = {
        "EqualCountClassifier": EqualCountClassifier.make_stage(output_mode="return"),
        "UniformBinningClassifier": UniformBinningClassifier.make_stage(
            output_mode="return", zmin=0.2, zmax=1.0, n_tom_bins=4, chunk_size=10**6
        ),
    }
    return {label: stage.classify(result.to_qp()).data for label, stage in classifiers.items()} | {
        "Colour": {"tomo_bin_index": np.digitize(colour, np.nanquantile(colour, (0.25, 0.5, 0.75)))},
        "A random forest": {"tomo_bin_index": forest.predict(build_features(table))},
        "True redshift": {"tomo_bin_index": np.digitize(table["redshift"], edges)},
    }


def benchmark_foreign_bins(output_directory):
    """Print the RMS pull of the means of bins made elsewhere, and in brackets the bins that have an error."""
    rows, all_pulls = [], {}
    for name in DATASET_NAMES:
        (table, result), row = predict_dataset(name, output_directory, min_confidence=0), {"Set": name}
        for label, bins in make_foreign_bins(name, table, result).items():
            stage = CalibratedNzSummarizer.make_stage(model=result.model, output_mode="return", logging_level=40)
            stage.summarize(drop_redshifts(table), result.to_qp(), bins)
            is_usable, indices = result["selected"], np.ravel(bins["tomo_bin_index"])
            means = [table["redshift"][is_usable & (indices == index)].mean() for index in range(len(stage.nz))]
            pulls = ((stage.nz.mean - means) / stage.nz.mean_error)[np.isfinite(stage.nz.mean_error)]
            all_pulls.setdefault(label, []).extend(pulls)
            row[label] = f"{compute_rms(pulls) if len(pulls) else np.nan:.2f} ({len(pulls)} of {len(means)})"
        rows.append(row)
    rows.append(
        {"Set": "All"} | {label: f"{compute_rms(pulls):.2f} ({len(pulls)})" for label, pulls in all_pulls.items()}
    )
    print_table("Bins made elsewhere", rows)


def benchmark_targets(output_directory):
    """Retrain with chosen or random targets, and print the largest `mean_error` and the RMS pull."""
    rows = []
    for name, spectra_count in (("dc2", 1000), ("dc2_bright", 3005), ("vvds_zcosmos", 1000)):
        dataset = get_dataset(name)
        train, table = read_table(dataset.train), read_table(dataset.test)
        names = ["redshift", *dataset.options["bands"], *dataset.options["err_bands"]]
        if name == "vvds_zcosmos":  # The new spectra have the survey's photometry, so the old ones must too.
            is_training = np.arange(len(table["redshift"])) % 5 == 0
            train, table = ({key: table[key][mask] for key in names} for mask in (is_training, ~is_training))
        survey, results = {key: table[key] for key in names[1:]}, {}

        def fit_and_score(
            spectra, label, seed, survey=survey, truth=table["redshift"], results=results, dataset=dataset
        ):
            model = ab.fit(spectra, survey, seed=seed, progress=False, **dataset.options, **SMALL_MODEL)
            result = model.predict(survey, keep_fraction=0.9, progress=False)
            nz = result.nz(progress=False)
            pulls = (nz.mean - result.true_nz(truth).mean) / nz.mean_error
            results.setdefault(label, []).append((nz.mean_error.max(), np.mean(pulls**2)))
            return model

        for seed in range(TARGET_TRIAL_COUNT):
            rng = np.random.default_rng(seed)
            spectra_rows = rng.permutation(len(train["redshift"]))[:spectra_count]
            spectra = {key: train[key][spectra_rows] for key in names}
            model = fit_and_score(spectra, "Before", seed)
            targets = model.select_targets(survey, target_count=TARGET_COUNT, keep_fraction=0.9, progress=False)
            results.setdefault("Forecast", []).append((targets.forecast_mean_error.max(), np.nan))
            random_rows = rng.permutation(len(table["redshift"]))[:TARGET_COUNT]
            for label, target_rows in (("Random", random_rows), ("Chosen", targets["object_id"])):
                fit_and_score({key: np.append(spectra[key], table[key][target_rows]) for key in names}, label, seed)
        means = {label: np.mean(values, axis=0) for label, values in results.items()}
        cells = {
            label: f"{error:.4f} ({np.sqrt(square):.2f})".removesuffix(" (nan)")
            for label, (error, square) in means.items()
        }
        gain = (means["Before"][0] - means["Chosen"][0]) / (means["Before"][0] - means["Random"][0])
        rows.append({"Set": name, "Spectra": spectra_count} | cells | {"Ratio of reductions": f"{gain:.1f}"})
    print_table(f"The largest mean_error (and the RMS pull) with {TARGET_COUNT} more spectra", rows)


SECTIONS = {
    "forecast": benchmark_forecast,
    "optimize": benchmark_optimization,
    "bins": benchmark_foreign_bins,
    "targets": benchmark_targets,
}

if __name__ == "__main__":
    run_sections(SECTIONS, __doc__)
