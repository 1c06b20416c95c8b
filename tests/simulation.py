"""Simulated surveys with known large-scale structure, zero points and depth."""

import numpy as np

BAND_NAMES = "ugriz"
BAND_OPTIONS = {
    "bands": [f"mag_{name}" for name in BAND_NAMES],
    "err_bands": [f"mag_err_{name}" for name in BAND_NAMES],
}
LOG_WAVELENGTHS = np.log([3600, 4800, 6200, 7600, 9000])
ONE_SIGMA_DEPTH = 27.0  # The magnitude of a 1σ flux.


def draw_overdensity_redshifts(seed):
    """Draw the redshifts of the 14 overdensities of one field."""
    return np.random.default_rng(seed).uniform(0.15, 1.2, 14)


def simulate_catalogue(
    size,
    seed,
    *,
    overdensity_redshifts=None,
    rms_overdensity=0.0,
    offsets=0.0,
    terms=0.0,
    depth_reduction=0.0,
    noise_factor=1.0,
    ra=150.0,
    magnitude_limit=24.0,
):
    """Simulate `size` galaxies in one square degree, with a 4000 Å break that is stronger in redder galaxies.

    Parameters
    ----------
    size
        The number of rows.
    seed
        The random seed. Object ids start at `10**6 * seed`.
    overdensity_redshifts
        Redshifts of overdensities. A galaxy within 0.06 of one is moved to it with probability 0.6, which preserves
        the counts on large scales.
    rms_overdensity
        The RMS overdensity of a lognormal density in bins of 0.005 in ln(1 + z), which changes those counts.
    offsets
        Zero-point offsets in magnitudes, or a function of `ra` and `dec` that returns them.
    terms
        Colour-term coefficients: each band is shifted by `terms` times the SED's slope, in magnitudes per band.
    depth_reduction
        The depth reduction relative to `ONE_SIGMA_DEPTH`, in magnitudes.
    noise_factor
        The ratio of the actual noise to the reported errors.
    ra
        The minimum right ascension, in degrees.
    magnitude_limit
        The limit on the noiseless i-band magnitude.
    """
    rng = np.random.default_rng(seed)
    i_magnitude = magnitude_limit - rng.exponential(1.1, size * (20 if rms_overdensity else 1)).clip(max=5)
    redshift = rng.gamma(7, 0.1 * 1.12 ** (i_magnitude - 23)).clip(0.03, 2.5)
    if rms_overdensity:
        density = rng.lognormal(0, np.sqrt(np.log1p(rms_overdensity**2)), 300)[(np.log1p(redshift) / 0.005).astype(int)]
        rows = rng.choice(len(redshift), size, replace=False, p=density / density.sum())
        i_magnitude, redshift = i_magnitude[rows], redshift[rows]
    if overdensity_redshifts is not None:
        nearest_overdensity = overdensity_redshifts[np.abs(redshift[:, None] - overdensity_redshifts).argmin(axis=1)]
        is_in_overdensity = (rng.random(size) < 0.6) & (np.abs(nearest_overdensity - redshift) < 0.06)
        redshift = np.where(is_in_overdensity, nearest_overdensity + rng.normal(0, 0.001, size), redshift)
    age, log_rest_wavelength = rng.beta(0.8, 1.2, (size, 1)), LOG_WAVELENGTHS - np.log(4000 * (1 + redshift[:, None]))
    sed_magnitudes = -(0.25 + 0.6 * age) * np.tanh(log_rest_wavelength / 0.1) - 2.0 * age**2 * np.minimum(
        log_rest_wavelength, 0.3
    )
    sed_magnitudes -= terms * np.gradient(sed_magnitudes, axis=1)
    positions = {"ra": ra + rng.random(size), "dec": rng.random(size)}
    offsets = offsets(**positions) if callable(offsets) else np.asarray(offsets)

    flux = 10 ** (
        -0.4
        * (
            i_magnitude[:, None]
            + sed_magnitudes
            - sed_magnitudes[:, [3]]
            + rng.normal(0, 0.015, sed_magnitudes.shape)
            - ONE_SIGMA_DEPTH
        )
    )
    errors = np.hypot(10 ** (0.4 * np.reshape(depth_reduction, (-1, 1))), 0.01 * flux)
    flux = flux + noise_factor * errors * rng.standard_normal(flux.shape)
    with np.errstate(invalid="ignore"):
        magnitudes = np.where(flux > 0, ONE_SIGMA_DEPTH - 2.5 * np.log10(flux) + offsets, 99)
    errors = np.where(flux > 0, 1.0857 * errors / flux, ONE_SIGMA_DEPTH - 2.5 * np.log10(errors))
    photometry = zip([*BAND_OPTIONS["bands"], *BAND_OPTIONS["err_bands"]], [*magnitudes.T, *errors.T], strict=True)
    return {"object_id": 10**6 * seed + np.arange(size), "redshift": redshift} | positions | dict(photometry)


def drop_redshifts(survey):
    """Return `survey` without its `redshift` column."""
    return {name: column for name, column in survey.items() if name != "redshift"}


def concatenate_catalogues(tables):
    """Concatenate the rows of `tables` into one catalogue."""
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def to_challenge_schema(table):
    """Convert `table` to the column names of DESC's data challenges, with NaN for a non-detection."""
    renamed = {name: column for name, column in table.items() if not name.startswith("mag_")}
    for name in BAND_NAMES:
        is_detected = table[f"mag_{name}"] < 50
        renamed[f"mag_{name}_lsst"] = np.where(is_detected, table[f"mag_{name}"], np.nan)
        renamed[f"mag_{name}_lsst_err"] = table[f"mag_err_{name}"]
    return renamed


def simulate_challenge_fields(field_rows, wide_rows):
    """Simulate five deep, clustered fields, four of them limited to magnitude 23, and a shallower wide field."""
    magnitude_limits = (24.0, 23.0, 23.0, 23.0, 23.0)
    deep_fields = [
        simulate_catalogue(field_rows, seed, rms_overdensity=0.6, ra=40.0 * seed, magnitude_limit=limit)
        for seed, limit in enumerate(magnitude_limits, 1)
    ]
    wide_field = simulate_catalogue(wide_rows, 9, depth_reduction=1.0)
    del wide_field["ra"], wide_field["dec"]
    return list(map(to_challenge_schema, deep_fields)), to_challenge_schema(wide_field)


def to_rubin_schema(table, ebv=None):
    """Convert `table` to Rubin's schema: GAaP fluxes in nJy with flags, and extinction applied if `ebv` is given."""
    rubin_table = {"objectId": table["object_id"], "coord_ra": table["ra"], "coord_dec": table["dec"]}
    rubin_table |= {
        name: column for name, column in table.items() if not name.startswith(("mag_", "object_id", "ra", "dec"))
    }
    for name, extinction in zip(BAND_NAMES, (4.81, 3.64, 2.70, 2.06, 1.58), strict=True):
        magnitudes, errors = table[f"mag_{name}"], table[f"mag_err_{name}"]
        flux = np.where(magnitudes < 50, 10 ** (0.4 * (31.4 - magnitudes)), 0)
        errors = np.where(magnitudes < 50, flux * errors * np.log(10) / 2.5, 10 ** (0.4 * (31.4 - errors)))
        transmission = 1 if ebv is None else 10 ** (-0.4 * extinction * ebv)
        rubin_table[f"{name}_gaap1p0Flux"], rubin_table[f"{name}_gaap1p0FluxErr"] = (
            flux * transmission,
            errors * transmission,
        )
        rubin_table[f"{name}_gaapFlux_flag"] = np.zeros(len(flux), bool)
    return rubin_table if ebv is None else rubin_table | {"ebv": ebv}


def add_size_and_noise_columns(table):
    """Return `table` with a `size` column that decreases with redshift, and a uniform random `noise` column."""
    rng, row_count = np.random.default_rng(int(table["object_id"][0]) + 1), len(table["redshift"])
    return table | {
        "size": rng.lognormal(0, 0.12, row_count) / (0.2 + table["redshift"]),
        "noise": rng.random(row_count),
    }


def simulate_stars(size, seed):
    """Simulate point sources with galaxy colours, so that only the `size` column distinguishes them."""
    table = add_size_and_noise_columns(simulate_catalogue(size, seed, depth_reduction=1.0))
    return table | {"redshift": np.random.default_rng(seed).normal(0, 3e-4, size), "size": 0.05 * table["noise"]}


def draw_clustered_positions(redshift, seed, field_seed, side=5.0, clustered_fraction=0.5, ra=150.0):
    """Return `ra` and `dec` in a square field of `side` degrees, whose groups have a radius of 0.4 Mpc.

    Catalogues with one `field_seed` share their groups, of which there are 0.003 per square Mpc in each 0.002 of
    ln(1 + z). `clustered_fraction`, a number or an array, is the probability of being in one, and acts as galaxy bias.
    """
    rng, shells = np.random.default_rng([seed, field_seed]), (np.log1p(redshift) / 0.002).astype(int)
    shell_log_redshifts = 0.002 * (shells + 0.5)
    field_sizes = np.radians(side) * 4475 * shell_log_redshifts * np.exp(-0.8 * shell_log_redshifts)  # In Mpc.
    group_positions = np.random.default_rng(field_seed).random((1000, round(5 * side**2), 2))
    members = group_positions[shells, rng.integers(np.ceil(0.003 * field_sizes**2).astype(int))]
    radii = 0.4 / field_sizes
    members = members + radii[:, None] * rng.standard_normal(members.shape)
    is_member = rng.random(len(redshift)) < clustered_fraction
    x, y = side * (np.where(is_member[:, None], members, rng.random(members.shape)) % 1).T
    return {"ra": (ra + x) % 360, "dec": y - side / 2}
