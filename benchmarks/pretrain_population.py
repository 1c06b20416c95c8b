"""Fit the galaxy population that ships with the package, or one that never sees a field.

AFTERBURNER_DATA=DIR python benchmarks/pretrain_population.py [--exclude FIELD --out FILE]
"""

import argparse
import functools
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from catalogues import CFHT_FILTERS, FILTERS, get_data_directory, make_band_options, read_table
from point_sources import (
    DESI_FILTERS,
    QUASAR_TRAINING_STRIDE,
    ZCOSMOS_STAR_FILTERS,
    read_desi_stars,
    read_sdss_quasars,
    read_vvds_stars,
    read_zcosmos_stars,
)

from rail.afterburner.io.filters import get_rail_data_directory, load_filter
from rail.afterburner.io.models import PRETRAINED_POPULATION_PATH, save_model
from rail.afterburner.io.settings import Settings
from rail.afterburner.io.training_reader import TrainingReader
from rail.afterburner.population.grids import CELL_WAVELENGTHS, LOG_WAVELENGTH_EDGES
from rail.afterburner.population.parameters import compute_dust_attenuation, initialize_population
from rail.afterburner.population.point_sources import initialize_quasars, initialize_stars
from rail.afterburner.population.pretrained import Population
from rail.afterburner.population.sample import ObservedCatalogue
from rail.afterburner.workflow.population_training import fit_population

STEP_COUNT, STAR_STEP_COUNT, QUASAR_STEP_COUNT = 3000, 700, 2000


class Source(NamedTuple):
    """A catalogue of the fit. The prior on its selection is wide if it is not simply limited in magnitude."""

    file_stems: tuple[str, ...]
    filters: dict[str, str]
    field: str
    effective_row_count: float
    selection_prior_scale: float


SOURCES = (
    Source(("vvds",), FILTERS["vvds"], "vvds", 2000, 1),
    Source(("zcosmos",), FILTERS["zcosmos"], "cosmos", 1400, 1),
    Source(("hsc_train", "hsc_test"), {"u": CFHT_FILTERS["u"]} | FILTERS["hsc"], "cosmos", 2000, 1),
    Source(("cosmos_high_redshift",), FILTERS["cosmos_high_redshift"], "cosmos", 600, 12),
    Source(("sdss_train", "sdss_test"), FILTERS["sdss"], "sdss", 700, 1),
    Source(("vipers_train", "vipers_test"), FILTERS["vipers"], "vipers", 1300, 6),
    Source(("des",), FILTERS["des"], "des", 1300, 6),
    Source(("jwst_train",), FILTERS["jwst"], "uds", 800, 3),
    Source(("jwst_test",), FILTERS["jwst"], "goods_south", 700, 3),
)
STAR_SOURCES = {
    "vvds": (read_vvds_stars, FILTERS["vvds"]),
    "cosmos": (read_zcosmos_stars, ZCOSMOS_STAR_FILTERS),
    "desi": (read_desi_stars, DESI_FILTERS),
}
# The centre and the half-widths in degrees of each small field. Other catalogues also have galaxies there.
FIELD_BOXES = {
    "vvds": ((36.65, -4.4), (0.6, 0.6)),
    "cosmos": ((150.1, 2.2), (1.5, 1.5)),
    "vipers": ((332.8, 1.6), (3.0, 1.0)),
    "goods_south": ((53.1, -27.8), (0.5, 0.5)),
}
# Each component starts from one of the COSMOS templates (Ilbert et al. 2009), by its index, with this E(B − V).
INITIAL_COMPONENTS = [
    *((index, 0.0) for index in (0, 2, 4, *range(6, 23))),
    *((index, 0.2) for index in (12, 15, 18, 21)),
    *((index, reddening) for index in (23, 25, 27, 29) for reddening in (0.0, 0.1, 0.2, 0.35)),
]


def create_initial_population():
    """Return the galaxies of the unfitted templates."""
    directory, continua = get_rail_data_directory() / "SED", []
    names = (directory / "COSMOS_seds.list").read_text().split()
    samples = np.exp(np.linspace(LOG_WAVELENGTH_EDGES[:-1], LOG_WAVELENGTH_EDGES[1:], 21)[1::2])
    for index, reddening in INITIAL_COMPONENTS:
        f_nu = samples**2 * np.interp(samples, *np.loadtxt(directory / names[index], usecols=(0, 1), unpack=True))
        continua.append(f_nu.mean(axis=0) * 10 ** (-0.4 * reddening * compute_dust_attenuation(CELL_WAVELENGTHS)))
    star_formation = np.interp([index for index, _ in INITIAL_COMPONENTS], (6, 29), (0, 1.15))
    return initialize_population(np.array(continua), star_formation)


def read_source(source, excluded_field):
    """Return the galaxies of `source` that are outside `excluded_field`."""
    table = pd.concat(pd.DataFrame(read_table(get_data_directory() / f"{stem}.hdf5")) for stem in source.file_stems)
    if "ra" in table and excluded_field in FIELD_BOXES:
        centre, half_widths = FIELD_BOXES[excluded_field]
        table = table[((table[["ra", "dec"]] - centre).abs() > half_widths).any(axis=1)]
    return read_catalogue(table.query("redshift > 0.005"), source.filters)


def read_catalogue(table, filter_names):
    """Return the objects of `table` as the likelihood reads them. Stars have their redshift set to 0."""
    options = make_band_options(filter_names) | {"correct_wrong_spectra": False}
    reader = TrainingReader(table, Settings(options))
    if (table["redshift"] > 0.005).any():
        training = reader.read()
        objects, redshift = training.galaxies, training.redshift
    else:
        chunk = reader.inputs.read_all_rows(reader.galaxy_reader.required_columns)
        objects, redshift = reader.galaxy_reader.decode_galaxies(chunk), np.zeros(len(table))
    return ObservedCatalogue.from_galaxies(objects, [load_filter(name) for name in filter_names.values()], redshift)


def pretrain_stars(excluded_field):
    """Fit the stars outside `excluded_field`."""
    catalogues = [
        read_catalogue(read_stars(), filters)
        for field, (read_stars, filters) in STAR_SOURCES.items()
        if field != excluded_field
    ]
    sources = [(catalogue, len(catalogue.sample), 1) for catalogue in catalogues]
    return fit_population(initialize_stars(), sources, 1.0, STAR_STEP_COUNT, np.random.default_rng(0))


@functools.cache
def pretrain_quasars():
    """Fit the quasars of SDSS, whose selection in colour depends strongly on redshift."""
    catalogue = read_catalogue(read_sdss_quasars()[::QUASAR_TRAINING_STRIDE], FILTERS["sdss"])
    sources = [(catalogue, len(catalogue.sample), 4)]
    return fit_population(initialize_quasars(), sources, 0.7, QUASAR_STEP_COUNT, np.random.default_rng(0))


def pretrain_population(path, excluded_field=None, step_count=STEP_COUNT):
    """Fit the population to every source outside `excluded_field`, and write it to `path`."""
    sources = [
        (read_source(source, excluded_field), source.effective_row_count, source.selection_prior_scale)
        for source in SOURCES
        if source.field != excluded_field
    ]
    galaxies = fit_population(create_initial_population(), sources, 1.0, step_count, np.random.default_rng(0))
    save_model(Population(galaxies, pretrain_stars(excluded_field), pretrain_quasars()), path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--exclude", choices=sorted({source.field for source in SOURCES} | {*STAR_SOURCES}), help="a field to leave out"
    )
    parser.add_argument("--out", type=Path, help="the file to write (default: the package's own)")
    parser.add_argument("--steps", type=int, default=STEP_COUNT)
    arguments = parser.parse_args()
    if arguments.exclude and not arguments.out:
        parser.error("--exclude needs --out")
    pretrain_population(arguments.out or PRETRAINED_POPULATION_PATH, arguments.exclude, arguments.steps)


if __name__ == "__main__":
    main()
