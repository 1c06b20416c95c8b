"""Galaxy populations with different SEDs, from which the random surveys of claims.py are drawn."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from catalogues import get_dataset, make_band_options, read_table, simulation
from rail.utils.path_utils import find_rail_file

REDSHIFT_GRID = np.linspace(0, 3, 301)
WAVELENGTHS = np.geomspace(3000, 11_000, 600)  # Ångströms, in the observed frame.
CWW_TEMPLATES = ("El_B2004a", "Sbc_B2004a", "Scd_B2004a", "Im_B2004a", "SB3_B2004a", "SB2_B2004a", "ssp_25Myr_z008")
EFFECTIVE_WAVELENGTHS = {"u": 3650, "g": 4800, "r": 6200, "i": 7550, "z": 8800, "y": 9750}


@dataclass(frozen=True)
class SedFamily:
    """A population's band letters, and `draw_catalogues(row_counts, seed)`, which returns disjoint catalogues."""

    band_letters: str
    draw_catalogues: Callable

    @property
    def options(self):
        """The options `bands` and `err_bands`."""
        return make_band_options(self.band_letters)


def read_rail_data(name):
    """Read the two columns of a template or filter file of pz-rail-base."""
    return np.loadtxt(find_rail_file(f"examples_data/estimation_data/data/{name}"), usecols=(0, 1)).T


@functools.cache
def compute_template_magnitudes(template_names, filter_names):
    """Compute AB magnitudes up to a constant, with shape (2, templates, redshifts, bands): without and with dust."""
    responses = np.array([np.interp(WAVELENGTHS, *read_rail_data(f"FILTER/{name}.res"), 0, 0) for name in filter_names])
    rest_wavelengths = WAVELENGTHS / (1 + REDSHIFT_GRID[:, None])
    flux = np.array([np.interp(rest_wavelengths, *read_rail_data(f"SED/{name}.sed")) for name in template_names])
    flux *= WAVELENGTHS**2 * np.where(rest_wavelengths < 1216, np.exp(-0.0036 * (WAVELENGTHS / 1216) ** 3.46), 1)
    attenuation = 10 ** (-0.4 * (rest_wavelengths / 5500) ** -0.7)  # One magnitude in V.
    band_flux = np.array([flux, flux * attenuation]) @ (responses / responses.sum(axis=1, keepdims=True)).T
    return -2.5 * np.log10(band_flux / band_flux.max(axis=-1, keepdims=True) + 1e-4)


def draw_template_catalogue(row_count, rng, template_names, filter_names):
    """Draw galaxies whose SEDs interpolate between adjacent templates, with random dust."""
    letters = [name[-1] for name in filter_names]
    i_magnitudes = 24.3 - rng.exponential(1.2, row_count).clip(max=6)
    redshift = rng.gamma(5, 0.16 * 1.15 ** (i_magnitudes - 23)).clip(0.02, 2.9)
    positions = (len(template_names) - 1) * rng.beta(0.6 + redshift, 1.0) * (1 - 1e-9)
    indices, fractions = positions.astype(int), (positions % 1)[:, None]
    table = compute_template_magnitudes(template_names, filter_names)
    rows = np.rint(redshift / REDSHIFT_GRID[1]).astype(int)
    dust_free, dusty = (1 - fractions) * table[:, indices, rows] + fractions * table[:, indices + 1, rows]
    magnitudes = dust_free + rng.exponential(0.25, (row_count, 1)) * (dusty - dust_free)
    magnitudes += (i_magnitudes - magnitudes[:, letters.index("i")])[:, None] + rng.normal(0, 0.02, magnitudes.shape)
    one_sigma_depths = np.array([{"u": 27.5, "z": 27.6, "y": 26.8}.get(letter, 28.4) for letter in letters])
    return {"redshift": redshift} | observe_magnitudes(magnitudes, one_sigma_depths, letters, rng)


def observe_magnitudes(magnitudes, one_sigma_depths, letters, rng):
    """Return the band and error columns of true `magnitudes`, with sky noise and a floor of 1%."""
    flux = 10 ** (-0.4 * (magnitudes - one_sigma_depths))
    errors = np.hypot(1, 0.01 * flux)
    flux = flux + errors * rng.standard_normal(flux.shape)
    observed = np.where(flux > 1, one_sigma_depths - 2.5 * np.log10(flux.clip(min=1)), 99.0)
    magnitude_errors = np.where(flux > 1, 1.0857 * errors / flux.clip(min=1), one_sigma_depths)
    options = make_band_options(letters)
    return dict(zip([*options["bands"], *options["err_bands"]], [*observed.T, *magnitude_errors.T], strict=True))


def estimate_depths(table, letters):
    """Estimate each band's 1σ depth from the faintest quarter of its detections."""
    depths = []
    for letter in letters:
        magnitudes, errors = (
            table[name][table[f"mag_{letter}"] < 50] for name in (f"mag_{letter}", f"mag_err_{letter}")
        )
        is_faint = magnitudes > np.quantile(magnitudes, 0.75)
        depths.append(np.median((magnitudes - 2.5 * np.log10(errors / 1.0857))[is_faint]))
    return np.array(depths)


def draw_stars(row_count, galaxies, letters, rng):
    """Draw blackbodies from 2,800 to 7,000 K, with the depth of `galaxies` and slightly brighter magnitudes."""
    wavelengths = np.array([EFFECTIVE_WAVELENGTHS[letter] for letter in letters])
    temperatures = 1 / rng.uniform(1 / 7000, 1 / 2800, (row_count, 1))
    magnitudes = 2.5 * np.log10(wavelengths**3.0 * np.expm1(1.4388e8 / (wavelengths * temperatures)))
    i_magnitudes = rng.choice(galaxies["mag_i"][galaxies["mag_i"] < 50], row_count) - rng.exponential(0.7, row_count)
    magnitudes += (i_magnitudes - magnitudes[:, letters.index("i")])[:, None] + rng.normal(0, 0.02, magnitudes.shape)
    photometry = observe_magnitudes(magnitudes, estimate_depths(galaxies, letters), letters, rng)
    return {"redshift": np.zeros(row_count)} | photometry


def draw_break_catalogues(row_counts, seed):
    """Draw from the tests' simulation, whose SEDs are a 4000 Å break on a power law."""
    tables = [simulation.simulate_catalogue(count, 100 * seed + index) for index, count in enumerate(row_counts)]
    return [{name: table[name] for name in table if name.startswith(("mag_", "redshift"))} for table in tables]


def draw_dc2_catalogues(row_counts, seed):
    """Split the DC2 catalogues at random."""
    dataset = get_dataset("dc2")
    table = simulation.concatenate_catalogues([read_table(dataset.train), read_table(dataset.test)])
    table = {name.removesuffix("_lsst"): values.astype(float) for name, values in table.items() if name != "id"}
    order = np.random.default_rng(seed).permutation(len(table["redshift"]))
    parts = np.split(order, np.cumsum(row_counts))[:-1]
    return [{name: values[rows] for name, values in table.items()} for rows in parts]


def make_template_family(template_names, camera, letters):
    """Return the family of the given templates, in a camera's filters."""
    filter_names = tuple(f"{camera}_{letter}" for letter in letters)

    def draw_catalogues(row_counts, seed):
        rng = np.random.default_rng(seed)
        return [draw_template_catalogue(count, rng, template_names, filter_names) for count in row_counts]

    return SedFamily(letters, draw_catalogues)


def get_sed_families():
    """Return the families by name."""
    cosmos_list = Path(find_rail_file("examples_data/estimation_data/data/SED/COSMOS_seds.list"))
    cosmos_templates = tuple(name.removesuffix(".sed") for name in cosmos_list.read_text().split())
    return {
        "4000 Å break": SedFamily("ugriz", draw_break_catalogues),
        "COSMOS templates": make_template_family(cosmos_templates, "DC2LSST", "ugrizy"),
        "CWW templates": make_template_family(CWW_TEMPLATES, "hsc", "grizy"),
        "DC2": SedFamily("ugrizy", draw_dc2_catalogues),
    }
