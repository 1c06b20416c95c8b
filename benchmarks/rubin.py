"""Measure the gain from extra features and from the stars in a training file.

python benchmarks/rubin.py
"""

import numpy as np
import pandas as pd
from catalogues import get_data_directory, simulation
from scoring import print_table

import rail.afterburner as ab

DESI_BANDS = ("G", "R", "Z", "W1", "W2")


def benchmark_extra_features():
    """Print the scores with a simulated size (12% scatter, falling with redshift) on another, shallower field."""
    spectra = simulation.add_size_and_noise_columns(
        simulation.simulate_catalogue(8000, 1, rms_overdensity=0.6, depth_reduction=0.5)
    )
    survey = simulation.add_size_and_noise_columns(
        simulation.simulate_catalogue(10_000, 2, rms_overdensity=0.6, depth_reduction=1.0)
    )
    with_missing_sizes = survey | {"size": np.where(survey["noise"] < 0.5, np.nan, survey["size"])}
    rows = []
    for feature_names, surveys in (
        ((), {"None": survey}),
        (("noise",), {"Noise": survey}),
        (("size",), {"A size": survey, "A size, missing for half of the survey": with_missing_sizes}),
    ):
        model = ab.fit(
            spectra,
            simulation.drop_redshifts(survey),
            extra_features=feature_names,
            progress=False,
            **simulation.BAND_OPTIONS,
        )
        for label, table in surveys.items():
            scores = model.predict(table, min_confidence=0, progress=False).evaluate()
            cells = {"CDE loss": f"{scores['cde_loss']:.2f}", "PIT KS": f"{scores['pit_ks']:.3f}"}
            rows.append(
                {"Extra feature": label}
                | cells
                | {"NMAD": f"{scores['nmad']:.4f}", "Outliers": f"{scores['outliers']:.2%}"}
            )
    print_table("Extra features", rows)


def benchmark_stars():
    """Print how many stars and galaxies of the training file are selected, from out-of-sample predictions."""
    table = pd.read_parquet(get_data_directory() / "as_published/desi_dr1_in_lsst_dp1_fields_random_sample.parquet")
    options = {"bands": [f"FLUX_{b}" for b in DESI_BANDS], "err_bands": [f"FLUX_IVAR_{b}" for b in DESI_BANDS]}
    options |= {"unit": "nanomaggy", "inverse_variance": True, "redshift_col": "Z", "secure_if": {"ZWARN": [0, 0]}}
    masks_by_type = {
        spectral_type: (table["SPECTYPE"] == spectral_type) & (table["ZWARN"] == 0)
        for spectral_type in ("STAR", "GALAXY")
    }
    rows = []
    for uses_stars in (False, True):
        selected = ab.fit(table, stars=uses_stars, progress=False, **options).predict(table, progress=False)["selected"]
        rows.append(
            {"stars": uses_stars}
            | {
                spectral_type: f"{selected[mask].sum()} of {mask.sum()}"
                for spectral_type, mask in masks_by_type.items()
            }
        )
    print_table("Selected on the DESI sample", rows)


if __name__ == "__main__":
    benchmark_extra_features()
    benchmark_stars()
