"""Infer the band, unit, failure flags and extinction state of Rubin's columns from their naming convention."""

import re
from collections.abc import Sequence

import numpy as np

from rail.afterburner.io.catalogue import Catalogue, to_floats
from rail.afterburner.photometry.galaxies import NANOJANSKY_ZERO_POINT

# The extinction in magnitudes per unit E(B−V).
EXTINCTION_COEFFICIENTS = dict(zip("ugrizy", (4.81, 3.64, 2.70, 2.06, 1.58, 1.31), strict=True))
EBV_COLUMN = "ebv"
MEASUREMENT_PATTERN = re.compile(r"(?P<band>[ugrizy])_(?P<method>(?:free_)?[a-z][A-Za-z0-9]*?)(?P<quantity>Flux|Mag)")
RAIL_BAND_PATTERN = re.compile(r"mag_(?P<band>[ugrizy])_lsst")
# In order of preference. GAaP photometry is PSF-matched.
PREFERRED_COLOUR_MEASUREMENTS = ("gaap1p0Flux", "gaap1p0Mag", "cModelFlux", "cModelMag")
DEREDDENING_CHECK_ROWS = 1000


def find_band_columns(catalogue: Catalogue) -> list[str]:
    """Return the preferred Rubin columns for colours, from blue to red.

    Parameters
    ----------
    catalogue
        The table to search. The result is empty unless it has one measurement and its errors in at least 3 bands.
    """
    for measurement in PREFERRED_COLOUR_MEASUREMENTS:
        names = [f"{band}_{measurement}" for band in EXTINCTION_COEFFICIENTS]
        if (
            len(
                available := [
                    name for name in names if catalogue.has_column(name) and catalogue.has_column(f"{name}Err")
                ]
            )
            > 2
        ):
            return available
    return []


def get_column_aliases(catalogue: Catalogue, bands: Sequence[str], err_bands: Sequence[str]) -> dict[str, str | None]:
    """Map RAIL's LSST column names to a catalogue's native Rubin columns.

    Parameters
    ----------
    catalogue
        The table to search. The result is empty if it has any of `bands`.
    bands, err_bands
        The model's value and error columns, such as `mag_g_lsst` and `mag_err_g_lsst`.
    """
    rubin_columns = (
        {} if any(map(catalogue.has_column, bands)) else {name[0]: name for name in find_band_columns(catalogue)}
    )
    aliases: dict[str, str | None] = {}
    for band, error in zip(bands, err_bands, strict=False):
        if (match := RAIL_BAND_PATTERN.fullmatch(band)) and match["band"] in rubin_columns:
            aliases |= {band: rubin_columns[match["band"]], error: f"{rubin_columns[match['band']]}Err"}
    return aliases


def get_measurement_unit(name: str) -> str | None:
    """Return the unit of a Rubin measurement, "nJy" or "mag", or None for any other column.

    Parameters
    ----------
    name
        The column name.
    """
    match = MEASUREMENT_PATTERN.fullmatch(name)
    return match and {"Flux": "nJy", "Mag": "mag"}[match["quantity"]]


def get_extinction_coefficient(name: str) -> float | None:
    """Return the extinction per unit E(B−V) of a Rubin measurement or RAIL LSST band, or None for any other column.

    Parameters
    ----------
    name
        The column name.
    """
    match = MEASUREMENT_PATTERN.fullmatch(name) or RAIL_BAND_PATTERN.fullmatch(name)
    return EXTINCTION_COEFFICIENTS[match["band"]] if match else None


def find_flag_columns(name: str, catalogue: Catalogue) -> tuple[str, ...]:
    """Return the flag columns that are true where a Rubin measurement failed.

    In Rubin's schemas, all GAaP apertures share `{band}_gaapFlux_flag`, and cModel has `{band}_cModel_flag`.

    Parameters
    ----------
    name
        The measurement's column name.
    catalogue
        The table to search.
    """
    if not (match := MEASUREMENT_PATTERN.fullmatch(name)):
        return ()
    stem = f"{match['band']}_{match['method']}"
    candidates = [f"{stem}Flux_flag", f"{stem}_flag"]
    if match["method"].startswith("gaap"):
        candidates += [f"{match['band']}_gaapFlux_flag", f"{stem}Flux_flag_bigPsf"]
    return tuple(dict.fromkeys(filter(catalogue.has_column, candidates)))


def is_dereddened(name: str, catalogue: Catalogue) -> bool:
    """Test whether Rubin magnitudes were dereddened in place, as RAIL's tools do, by comparing them with the fluxes.

    Parameters
    ----------
    name
        The magnitude column. The result is False for any other column, or if its flux column is absent.
    catalogue
        The table, which must have `EBV_COLUMN`.
    """
    flux_column = f"{name.removesuffix('Mag')}Flux"
    if get_measurement_unit(name) != "mag" or not catalogue.has_column(flux_column):
        return False
    magnitudes, fluxes, ebv = map(
        to_floats, catalogue.read([name, flux_column, EBV_COLUMN], DEREDDENING_CHECK_ROWS).values()
    )
    with np.errstate(all="ignore"):
        removed_fraction = (NANOJANSKY_ZERO_POINT - 2.5 * np.log10(fluxes) - magnitudes) / (
            EXTINCTION_COEFFICIENTS[name[0]] * ebv
        )
    finite_fractions = removed_fraction[np.isfinite(removed_fraction)]
    return bool(len(finite_fractions) and np.median(finite_fractions) > 0.5)
