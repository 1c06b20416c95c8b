"""The ways in which the random training sets and surveys of claims.py depart from the ideal.

Each function takes a catalogue, its `SedFamily` and a generator, and returns the changed catalogue.
"""

import numpy as np
from catalogues import simulation
from sed_families import draw_stars, estimate_depths

FILE_COLUMN = "file_index"


def select_rows(table, rows):
    """Return the given rows of `table`."""
    return {name: values[rows] for name, values in table.items()}


def add_offsets(table, family, offsets):
    """Add `offsets` in magnitudes, broadcastable to (rows, bands), to the detections."""
    bands = family.options["bands"]
    offsets = np.broadcast_to(offsets, (len(table["redshift"]), len(bands)))
    return table | {
        band: table[band] + offset * (table[band] < 50) for band, offset in zip(bands, offsets.T, strict=True)
    }


def draw_offsets(family, rng):
    """Draw either 0.05 to 0.3 mag in one band, or an RMS of 0.05 mag in every band."""
    band_count = len(family.band_letters)
    if rng.random() < 0.5:
        return rng.normal(0, 0.05, band_count)
    return np.eye(band_count)[rng.integers(band_count)] * rng.choice([-1, 1]) * rng.uniform(0.05, 0.3)


def draw_part(table, rng):
    """Draw a mask of 5% to 40% of the rows."""
    return rng.random(len(table["redshift"])) < rng.uniform(0.05, 0.4)


def truncate_redshifts(table, family, rng):
    """Drop the highest 5% to 30% of the redshifts."""
    return select_rows(table, table["redshift"] < np.quantile(table["redshift"], rng.uniform(0.7, 0.95)))


def keep_bright_rows(table, family, rng):
    """Keep the brightest 25% to 60%."""
    return select_rows(table, table["mag_i"] < np.quantile(table["mag_i"], rng.uniform(0.25, 0.6)))


def keep_few_spectra(table, family, rng):
    """Keep 100 to 500 rows."""
    return select_rows(table, slice(rng.integers(100, 500)))


def repeat_spectra(table, family, rng):
    """Repeat half of the rows at the same positions, with 0.3σ of noise, in place of the other half."""
    table = select_rows(table, slice(len(table["redshift"]) // 2))
    row_count = len(table["redshift"])
    table |= {"ra": 40 + rng.random(row_count), "dec": rng.random(row_count)}
    errors = np.column_stack([table[name] for name in family.options["err_bands"]]).clip(max=1)
    repeats = add_offsets(table, family, 0.3 * errors * rng.standard_normal(errors.shape))
    return simulation.concatenate_catalogues([table, repeats])


def add_stars(table, family, rng):
    """Replace 3% to 30% of the rows by stars."""
    star_count = int(rng.uniform(0.03, 0.3) * len(table["redshift"]))
    stars = draw_stars(star_count, table, family.band_letters, rng)
    combined = simulation.concatenate_catalogues([stars, select_rows(table, slice(star_count, None))])
    return select_rows(combined, rng.permutation(len(table["redshift"])))


def reduce_depth(table, family, rng):
    """Add the noise of a survey that is 0.3 to 1.2 mag shallower."""
    depths, depth_loss, table = estimate_depths(table, family.band_letters), rng.uniform(0.3, 1.2), dict(table)
    for band, error, depth in zip(family.options["bands"], family.options["err_bands"], depths, strict=True):
        flux = np.where(table[band] < 50, 10 ** (-0.4 * (table[band] - depth)), 0)
        added_noise = np.sqrt(10 ** (0.8 * depth_loss) - 1)
        noise = np.hypot(np.where(flux > 0, flux * table[error] / 1.0857, 1), added_noise)
        flux = flux + added_noise * rng.standard_normal(len(flux))
        table[band] = np.where(flux > noise, depth - 2.5 * np.log10(np.maximum(flux, noise)), 99.0)
        table[error] = np.where(flux > noise, 1.0857 * noise / np.maximum(flux, noise), depth - 2.5 * np.log10(noise))
    return table


def offset_all_rows(table, family, rng):
    """Add one set of offsets to the whole survey."""
    return add_offsets(table, family, draw_offsets(family, rng))


def offset_random_rows(table, family, rng):
    """Add offsets to rows that nothing identifies."""
    return add_offsets(table, family, np.outer(draw_part(table, rng), draw_offsets(family, rng)))


def offset_one_field(table, family, rng):
    """Split the survey into two fields, and add offsets to the smaller."""
    is_offset = draw_part(table, rng)
    positions = {"ra": 150 + 20 * is_offset + rng.random(len(is_offset)), "dec": rng.random(len(is_offset))}
    return add_offsets(table, family, np.outer(is_offset, draw_offsets(family, rng))) | positions


def corrupt_one_file(table, family, rng):
    """Split the survey into two files. The smaller has offsets, or g and r swapped."""
    is_corrupted = draw_part(table, rng)
    table = table | {FILE_COLUMN: is_corrupted.astype(int)}
    if rng.random() < 0.6:
        return add_offsets(table, family, np.outer(is_corrupted, draw_offsets(family, rng)))
    return table | {
        f"{prefix}{first}": np.where(is_corrupted, table[f"{prefix}{second}"], table[f"{prefix}{first}"])
        for prefix in ("mag_", "mag_err_")
        for first, second in ("gr", "rg")
    }


def inflate_errors(table, family, rng):
    """State the errors in centimagnitudes."""
    pairs = zip(family.options["bands"], family.options["err_bands"], strict=True)
    return table | {error: table[error] * np.where(table[band] < 50, 100, 1) for band, error in pairs}


def keep_few_rows(table, family, rng):
    """Keep 60 to 300 rows."""
    return select_rows(table, slice(rng.integers(60, 300)))


# Each case's function and probability. The cases are drawn independently, and applied in this order.
TRAINING_CASES = {
    "Spectra end in redshift": (truncate_redshifts, 0.15),
    "Bright spectra": (keep_bright_rows, 0.12),
    "Few spectra": (keep_few_spectra, 0.1),
    "Repeated spectra": (repeat_spectra, 0.12),
}
SURVEY_CASES = {
    "Stars": (add_stars, 0.15),
    "Shallower": (reduce_depth, 0.2),
    "Offsets": (offset_all_rows, 0.3),
    "Offsets in some rows": (offset_random_rows, 0.15),
    "Offsets in one field": (offset_one_field, 0.12),
    "One wrong file": (corrupt_one_file, 0.12),
    "Errors × 100": (inflate_errors, 0.02),
    "Under 300 rows": (keep_few_rows, 0.15),
}


def apply_random_cases(table, cases, family, rng):
    """Return `table` changed by a random subset of `cases`, and the names of that subset."""
    names = [name for name, (_, probability) in cases.items() if rng.random() < probability]
    for name in names:
        table = cases[name][0](table, family, rng)
    return table, names
