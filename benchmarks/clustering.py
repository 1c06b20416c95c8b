"""Measure the clustering redshifts on mocks and on COSMOS, and time their pair counts against TreeCorr's.

python benchmarks/clustering.py [SECTION ...] [--keep DIR]
"""

import time

import numpy as np
import pandas
import treecorr
from catalogues import get_data_directory, simulation
from nz import compute_rms
from running import run_sections
from scoring import print_table

import rail.afterburner as ab
from rail.afterburner.clustering.pair_counts import compute_angular_diameter_distances

MOCK_COUNT, SURVEY_ROWS, REFERENCE_ROWS, FIELD_SIDE = 20, 400_000, 100_000, 8.0
SMALL_MODEL = {"refiner": {"n_networks": 3, "weight_decays": [0.08]}, "nnc": {"n_networks": 3}, "progress": False}
SUCCESS_RATES = {  # The probability of a secure spectrum, as a function of redshift.
    "None": lambda redshift: np.ones(len(redshift)),
    "10% succeed beyond z = 0.9": lambda redshift: np.where(redshift > 0.9, 0.1, 1),
    "10% succeed at 0.55 < z < 0.7": lambda redshift: np.where((redshift > 0.55) & (redshift < 0.7), 0.1, 1),
}


def simulate_references(row_count, field_seed):
    """Return references from z = 0.03 to 2, whose bias jumps at z = 0.8, and their randoms."""
    rng = np.random.default_rng(field_seed + 1000)
    redshift = np.expm1(rng.uniform(0.03, np.log(3), row_count))
    positions = simulation.draw_clustered_positions(
        redshift, 1, field_seed, FIELD_SIDE, np.where(redshift < 0.8, 0.7, 0.45)
    )
    randoms = simulation.draw_clustered_positions(np.ones(3 * row_count), 2, field_seed, FIELD_SIDE, 0.0)
    return positions | {"redshift": redshift}, randoms


def benchmark_mocks(output_directory):
    """Print how often clustering rejects the n(z), and the pulls, with and without redshift-dependent failures."""
    rows = []
    for label, get_success_rate in SUCCESS_RATES.items():
        results = {"yes": [], "no": []}
        for seed in range(MOCK_COUNT):
            rng = np.random.default_rng(seed)
            if seed % 10 == 0:  # A new model and survey. The fields in between differ in their structure alone.
                spectra = simulation.simulate_catalogue(8000, seed + 1, depth_reduction=1.0)
                spectra = pandas.DataFrame(spectra)[rng.random(8000) < get_success_rate(spectra["redshift"])]
                survey = pandas.DataFrame(simulation.simulate_catalogue(SURVEY_ROWS, seed + 2, depth_reduction=1.0))
                redshift, photometry = survey["redshift"].to_numpy(), survey.drop(columns=["redshift", "ra", "dec"])
                model = ab.fit(spectra, zero_points="none", **simulation.BAND_OPTIONS, **SMALL_MODEL)
                result = model.predict(photometry, keep_fraction=0.9, insist=True, progress=False)
                nz, truth = result.nz(zero_point_error=0, logging_level=40), result.true_nz(redshift).mean
            clustered_fractions = 0.4 * ((1 + redshift) / 1.7) ** rng.normal(0.3, 0.7)
            table = simulation.draw_clustered_positions(redshift, 0, seed, FIELD_SIDE, clustered_fractions)
            table["tomo_bin_index"] = result["tomo_bin_index"]
            references, randoms = simulate_references(REFERENCE_ROWS, seed)
            for has_randoms, values in results.items():
                estimate = ab.estimate_clustering_nz(
                    table, references, randoms if has_randoms == "yes" else None, nz, logging_level=40
                )
                pulls = [(each.mean - truth) / each.mean_error for each in (nz, estimate, estimate.constrained_nz)]
                worst = np.nanargmax(np.abs(pulls[0]))
                values.append(
                    (
                        estimate.is_consistent is False,
                        *(abs(each[worst]) for each in pulls[::2]),
                        np.nanmean(pulls[1] ** 2),
                        np.nanmean(estimate.mean_error),
                    )
                )
        for has_randoms, values in results.items():
            is_rejected, before, after, squares, errors = np.transpose(values)
            rows.append(
                {
                    "Failures": label,
                    "Randoms": has_randoms,
                    "Worst bin's pull": f"{before.mean():.1f}",
                    "Rejected": f"{is_rejected.mean():.0%}",
                    "That bin within 2σ afterwards": f"{np.mean(after < 2):.0%}",
                    "Clustering: error": f"{errors.mean():.4f}",
                    "Clustering: RMS pull": f"{np.sqrt(squares.mean()):.2f}",
                }
            )
    print_table(f"{MOCK_COUNT} clustered mocks each", rows)


def benchmark_cosmos(output_directory):
    """Print the clustering means of bins of COSMOS's 30-band redshifts, with zCOSMOS as the reference."""
    directory, edges = get_data_directory() / "as_published", (0.2, 0.45, 0.7, 0.95)
    table = pandas.read_parquet(directory / "COSMOS_iband_2009_subcols.parquet")
    table = table[table["zp_best"].between(edges[0], edges[-1], "left")]
    table["tomo_bin_index"] = np.digitize(table["zp_best"], edges) - 1
    reference = directory / "zCOSMOS_BRIGHT_v3.5_spec_FLAG34_FLAG134.parquet"
    estimate = ab.estimate_clustering_nz(table, reference, reference_redshift_col="z")
    means = table.groupby("tomo_bin_index")["zp_best"].mean().to_numpy()
    rows = [
        {
            "Bin": f"{edges[index]}–{edges[index + 1]}",
            "30-band mean": f"{means[index]:.3f}",
            "Clustering": f"{estimate.mean[index]:.3f} ± {estimate.mean_error[index]:.3f}",
        }
        for index in range(len(means))
    ]
    print_table(f"COSMOS: RMS pull {compute_rms((estimate.mean - means) / estimate.mean_error):.2f}", rows)


def count_pairs_with_treecorr(table, references, randoms):
    """Count each bin's pairs with the references and the randoms, in one pass each.

    This is a lower bound on TreeCorr's time: it has one angular range, for z = 1, and neither slices nor a jackknife.
    """

    def build_catalogue(columns, rows=slice(None)):
        return treecorr.Catalog(ra=columns["ra"][rows], dec=columns["dec"][rows], ra_units="deg", dec_units="deg")

    angle, centres = 1 / compute_angular_diameter_distances(1.0), list(map(build_catalogue, (references, randoms)))
    for index in range(5):
        galaxies = build_catalogue(table, table["tomo_bin_index"] == index)
        for catalogue in centres:
            treecorr.NNCorrelation(min_sep=angle / 10, max_sep=angle, nbins=5, sep_units="rad").process(
                catalogue, galaxies
            )


def benchmark_speed(output_directory):
    """Time the whole estimate for a million galaxies and 50,000 references, and TreeCorr's pair counts alone."""
    redshift = np.random.default_rng(0).gamma(7, 0.1, 1_000_000).clip(max=2.5)
    table = simulation.draw_clustered_positions(redshift, 0, 0, FIELD_SIDE)
    table["tomo_bin_index"] = np.digitize(redshift, np.quantile(redshift, (0.2, 0.4, 0.6, 0.8)))
    references, randoms = simulate_references(50_000, 0)
    seconds = {}
    for label, function in (("Ours", ab.estimate_clustering_nz), ("TreeCorr", count_pairs_with_treecorr)) * 2:
        start = time.perf_counter()
        function(table, references, randoms)
        seconds[label] = f"{time.perf_counter() - start:.1f} s"
    print_table("A million galaxies, 50,000 references and 150,000 randoms", [seconds])


SECTIONS = {"mocks": benchmark_mocks, "cosmos": benchmark_cosmos, "speed": benchmark_speed}

if __name__ == "__main__":
    run_sections(SECTIONS, __doc__)
