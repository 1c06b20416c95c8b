"""Read the public stars and quasars, with RAIL's column names."""

import numpy as np
import pandas as pd
from catalogues import CFHT_FILTERS, FILTERS, get_data_directory
from prepare import convert_flux_columns, map_photometry_columns

DESI_FILTERS = {band: f"decam_{band}" for band in "grz"} | {"w1": "wise_w1", "w2": "wise_w2"}
# Subaru's i saturates on most zCOSMOS stars, so they are also fitted in CFHT's, and in the near infrared.
ZCOSMOS_STAR_FILTERS = FILTERS["zcosmos"] | {"ic": CFHT_FILTERS["i"], "j": "ukirt_wfcam_J", "k": "cfht_wircam_Ks_8302"}
QUASAR_TRAINING_STRIDE = 4  # The population is fitted to every fourth SDSS quasar, and scored on others.


def get_published_path(name):
    """Return the path of the public file `name`."""
    return get_data_directory() / "as_published" / name


def read_vvds_stars():
    """Return the secure stars of VVDS-Deep."""
    table = pd.read_csv(get_published_path("vvds_deep_veryreliable.csv"))
    table.columns = table.columns.str.removeprefix("ds_spectra.").str.lower()
    names = map_photometry_columns("ugriz", "mag_auto_{}".format, "magerr_auto_{}".format)
    names |= {"alpha": "ra", "delta": "dec", "z": "redshift"}
    return table.query("z < 0.002 and 0 <= mag_auto_i <= 50")[list(names)].rename(columns=names)


def read_zcosmos_stars():
    """Return the secure stars of zCOSMOS-bright."""
    table = pd.read_csv(get_published_path("zcosmost_bright20k.csv"))
    names = map_photometry_columns(ZCOSMOS_STAR_FILTERS, "{}_photzi25".format, "e{}_photzi25".format)
    names |= {"alpha": "ra", "delta": "dec", "zpec": "redshift"}
    return table.query("3 <= cc < 5 and abs(zpec) < 0.002 and 0 <= r_photzi25 <= 50")[list(names)].rename(columns=names)


def read_desi_objects():
    """Return the secure objects of the DESI sample, with their `spectral_type` and their radius `shape_r`."""
    table = pd.read_parquet(get_published_path("desi_dr1_in_lsst_dp1_fields_random_sample.parquet"))
    table = table.query("ZWARN == 0 and FLUX_IVAR_R > 0").reset_index(drop=True)
    for band in map(str.upper, DESI_FILTERS):
        table[f"FLUX_{band}_err"] = table[f"FLUX_IVAR_{band}"].where(lambda values: values > 0) ** -0.5
    photometry = convert_flux_columns(table, {band: f"FLUX_{band.upper()}" for band in DESI_FILTERS}, 22.5)
    return photometry.assign(redshift=table["Z"], spectral_type=table["SPECTYPE"], shape_r=table["SHAPE_R"])


def read_desi_stars():
    """Return the secure stars of the DESI sample."""
    return read_desi_objects().query("spectral_type == 'STAR'").drop(columns=["spectral_type", "shape_r"])


def read_sdss_quasars():
    """Return the SDSS quasars that are measured in every band."""
    table = pd.read_csv(get_published_path("SDSS_QSO.tab.gz"), sep=r"\s+")
    names = map_photometry_columns("ugriz", "{}_mag".format, "sig_{}_mag".format) | {"z": "redshift"}
    table = table[list(names)].rename(columns=names)
    return table[np.all(table > 0, axis=1)].reset_index(drop=True)
