"""Measure the zero points of colour- or redshift-selected galaxies, as the survey and as a second training field.

python benchmarks/colour_cuts.py

Each subset of a test set is measured unchanged, and with 0.1 mag added to one band.
"""

import itertools

import numpy as np
from another_field import apply_magnitude_offsets, drop_redshifts
from catalogues import get_dataset, read_table, simulation
from scoring import print_table

from rail.afterburner.io.adapted_catalogue import read_adaptation
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.formats import open_catalogue
from rail.afterburner.io.settings import Settings
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.workflow.training_adaptation import TrainingSetAdapter

FAST_OPTIONS = {"augment": False, "match_colours": False, "insist": True, "population": "none"}


def iterate_selection_masks(table, bands):
    """Yield masks of 10% and 25% of `table`: both tails of several colours, and the highest redshifts."""
    magnitudes = np.array([table[band] for band in bands[-5:]])
    colour_coefficients = [
        (1, -1, 0, 0, 0),
        (0, 1, -1, 0, 0),
        (0, 0, 1, -1, 0),
        (0, 1, 0, 0, -1),
        (0, -0.5, 1.5, -1, 0),
    ]
    for values in (
        *(sign * np.dot(coefficients, magnitudes) for coefficients in colour_coefficients for sign in (1, -1)),
        table["redshift"],
    ):
        yield from (values > np.quantile(values, 1 - fraction) for fraction in (0.1, 0.25))


def assign_positions(table, ra, rng):
    """Return `table` with uniform random positions in a square degree that starts at `ra` (degrees)."""
    return table | {"ra": ra + rng.random(len(table["redshift"])), "dec": rng.random(len(table["redshift"]))}


def estimate_adaptation(spectra, table, settings):
    """Return the adaptation of the training set `spectra` to the survey `table`."""
    catalogue = TrainingSetAdapter(spectra, drop_redshifts(table), settings).build_table()
    return read_adaptation(open_catalogue(catalogue, CatalogueOptions()), settings.get_options(PhotometryOptions).bands)


def main():
    rows = []
    for name in ("dc2", "hsc", "sdss"):
        dataset, rng = get_dataset(name), np.random.default_rng(0)
        bands, settings = (
            dataset.options["bands"],
            Settings({key: dataset.options[key] for key in ("bands", "err_bands")} | FAST_OPTIONS),
        )
        columns = ["redshift", *bands, *dataset.options["err_bands"]]
        spectra, table = (
            assign_positions({column: read_table(path)[column] for column in columns}, ra, rng)
            for path, ra in ((dataset.train, 0), (dataset.test, 90))
        )
        errors = {"survey": ([], []), "field": ([], [])}
        for mask, is_shifted in itertools.product(iterate_selection_masks(table, bands), (False, True)):
            true_offsets = 0.1 * is_shifted * (np.arange(len(bands)) == rng.integers(len(bands)))
            subset = {key: column[mask] for key, column in apply_magnitude_offsets(table, bands, true_offsets).items()}
            as_survey = estimate_adaptation(spectra, subset, settings)
            as_field = estimate_adaptation(
                simulation.concatenate_catalogues([spectra, subset]), spectra, settings
            ).field_zero_points
            first_offsets, second_offsets = as_field.offsets[
                as_field.sky_partition.find_leaf_indices(np.array([[0.5, 0.5], [90.5, 0.5]]))
            ]
            for kind, estimated in (
                ("survey", as_survey.survey_zero_points.offsets[0]),
                ("field", second_offsets - first_offsets),
            ):
                errors[kind][is_shifted].append(np.abs(np.diff(estimated - true_offsets)).max())
        rows.append({"Set": name})
        for kind, (without_offset, with_offset) in errors.items():
            rows[-1][f"As the {kind}: false offsets"] = f"{np.count_nonzero(without_offset)} of {len(without_offset)}"
            rows[-1][f"As the {kind}: mean error"] = f"{np.mean(with_offset):.3f}"
    print_table("Galaxies selected by colour or redshift", rows)


if __name__ == "__main__":
    main()
