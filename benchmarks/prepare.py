"""Build the benchmarks' training and test sets from the public files that docs/accuracy.md lists.

AFTERBURNER_DATA=DIR python benchmarks/prepare.py

The public files go in `DIR/as_published`. Existing output files in DIR are not overwritten.
"""

import numpy as np
import pandas as pd
from astropy.table import Table
from catalogues import FILTERS, get_data_directory, get_dataset, make_band_options, read_table, write_table

SEED = 2027
WIDE_DEPTHS = {"u": 24.2, "g": 25.9, "r": 26.0, "i": 25.5, "z": 24.6, "y": 23.4}  # 5σ limiting magnitudes.
ZERO_POINT = 25


def map_photometry_columns(bands, get_magnitude_column, get_error_column):
    """Map the source columns `get_magnitude_column(band)` and `get_error_column(band)` to RAIL's names."""
    rail_columns = make_band_options(bands)
    source_columns = [get_column(band) for get_column in (get_magnitude_column, get_error_column) for band in bands]
    return dict(zip(source_columns, rail_columns["bands"] + rail_columns["err_bands"], strict=True))


def draw_spectroscopic_mask(magnitudes, limit, rng):
    """Draw a spectroscopic selection that is complete well brighter than `limit` and 3% complete well fainter."""
    return rng.random(len(magnitudes)) < 0.03 + 0.97 / (1 + np.exp((magnitudes - limit) / 0.3))


def prepare_hsc(source_directory):
    """Split the emulated HSC catalogue into a training set, a bright subset of it, and a test set."""
    table = pd.read_hdf(source_directory / "COSMOS2020_emu_hscOnly_CC_zinf3_noNaN.h5")
    table = table.rename(columns=map_photometry_columns("grizy", "mag_hsc_{}".format, "mag_err_hsc_{}".format))
    table, rng = table.assign(object_id=np.arange(len(table))), np.random.default_rng(SEED)
    is_training = rng.random(len(table)) < 0.6
    is_bright = is_training & draw_spectroscopic_mask(table["mag_i"].to_numpy(), 22.3, rng)
    return {"hsc_train": table[is_training], "hsc_test": table[~is_training], "hsc_bright_train": table[is_bright]}


def prepare_vipers(source_directory):
    """Split the secure redshifts of VIPERS W4 at the median RA."""
    options = make_band_options([*"ugriz", "Ks"])
    pairs = [name for pair in zip(options["bands"], options["err_bands"], strict=True) for name in pair]
    names = ["object_id", "ra", "dec", "selmag", "redshift", "zflg", "z_sed", *pairs]
    table = pd.DataFrame(np.loadtxt(source_directory / "W4_PHOT-SPEC_MATCH_PDR.txt"), columns=names).astype(
        {"object_id": int}
    )
    # The hundreds and tens digits of zflg encode the object type, and the units digit the redshift quality.
    flag = table["zflg"]
    table = table[(flag // 10).isin([0, 1, 2, 21]) & (flag % 10 > 2) & (table["redshift"] > 0)]
    is_east = table["ra"] >= table["ra"].median()
    return {"vipers_train": table[~is_east], "vipers_test": table[is_east]}


def prepare_sdss(source_directory):
    """Read the published training and test sets of the SDSS main galaxy sample."""
    names = {0: "redshift"} | map_photometry_columns(
        "ugriz", lambda band: 1 + "ugriz".index(band), lambda band: 10 + "ugriz".index(band)
    )
    splits = {
        split: np.loadtxt(source_directory / f"SDSS_MGS.{split}", usecols=list(names)) for split in ("train", "test")
    }
    table = pd.DataFrame(np.vstack(list(splits.values())), columns=list(names.values()))
    table["object_id"], training_count = table.index, len(splits["train"])
    return {"sdss_train": table[:training_count], "sdss_test": table[training_count:]}


def prepare_vvds(source_directory):
    """Select the secure redshifts of VVDS Deep, and their subset with i < 22.5."""
    table = pd.read_csv(source_directory / "vvds_deep_veryreliable.csv")
    table.columns = table.columns.str.removeprefix("ds_spectra.").str.lower()
    names = {"num": "object_id", "alpha": "ra", "delta": "dec", "z": "redshift"}
    names |= map_photometry_columns("ugriz", "mag_auto_{}".format, "magerr_auto_{}".format)
    table = table.query("zflags in [3, 4, 23, 24] and 0.01 <= z <= 3 and 0 <= mag_auto_i <= 50")
    table = table[list(names)].rename(columns=names)
    return {"vvds": table, "vvds_bright": table.query("mag_i < 22.5")}


def prepare_zcosmos(source_directory):
    """Select the secure redshifts of zCOSMOS-bright."""
    table = pd.read_csv(source_directory / "zcosmost_bright20k.csv")
    names = {"id_zcosmos": "object_id", "alpha": "ra", "delta": "dec", "zpec": "redshift"}
    names |= map_photometry_columns("ugriz", "{}_photzi25".format, "e{}_photzi25".format)
    table = table.query("3 <= cc < 5 and zpec > 0.002 and 0 <= r_photzi25 <= 50 and 0 <= i_photzi25 <= 22.5")
    return {"zcosmos": table[list(names)].rename(columns=names)}


def prepare_challenge(source_directory):
    """Convert the Roman-Rubin simulation to the format of DESC's data challenge."""
    source = pd.read_hdf(source_directory / "train_magszgalaxies_lsstroman_gold_hp10552_10k.h5").reset_index(drop=True)
    filters = {f"{band}_lsst": f"{band}_lsst" for band in "ugrizy"}
    filters |= {f"roman_wfi_f{number}": f"{band}_roman" for number, band in ((106, "Y"), (129, "J"), (158, "H"))}
    names = {f"mag_{source_name}": f"mag_{challenge_name}" for source_name, challenge_name in filters.items()}
    names |= {f"mag_err_{source_name}": f"mag_{challenge_name}_err" for source_name, challenge_name in filters.items()}
    table = source[["redshift", *names]].rename(columns=names).assign(object_id=source.index)
    is_training = np.random.default_rng(SEED).random(len(table)) < 0.7
    return {
        "challenge_training": table[is_training],
        "challenge_test": table[~is_training].drop(columns="redshift"),
        "challenge_truth": table[~is_training][["object_id", "redshift"]],
    }


def convert_flux_columns(source, columns_by_band, zero_point):
    """Return RAIL's magnitude columns for the flux columns of `source`, whose errors have the suffix `_err`."""
    columns = {}
    for band, name in columns_by_band.items():
        flux, errors = source[name], source[f"{name}_err"].where(lambda values: values > 0)
        magnitudes = (zero_point - 2.5 * np.log10(flux.where(flux > 0))).fillna(99)
        magnitude_errors = (1.0857 * errors / flux).where(flux > 0, zero_point - 2.5 * np.log10(errors))
        for prefix, values in (("mag", magnitudes), ("mag_err", magnitude_errors)):
            columns[f"{prefix}_{band}"] = values.where(flux.notna() & errors.notna()).astype("float32")
    return pd.DataFrame(columns)


def select_galaxies(table):
    """Number the rows of `table`, and drop the stars."""
    return table.assign(object_id=np.arange(len(table))).query("redshift > 0.002")


def prepare_decam(source_directory):
    """Read the DES and DELVE spectroscopic samples."""
    sources = {
        "des": (Table.read(source_directory / "valid.fits").to_pandas(), "MAG_{}", "MAG_ERR_{}"),
        "delve": (pd.read_csv(source_directory / "DELVE_DR2_test_flat_GRIZ.csv"), "MAG_AUTO_{}", "MAGERR_AUTO_{}"),
    }
    tables = {}
    for name, (source, *templates) in sources.items():
        columns = map_photometry_columns("griz", *(lambda band, t=t: t.format(band.upper()) for t in templates))
        columns |= {"Z": "redshift", "RA": "ra", "DEC": "dec"}
        tables[name] = select_galaxies(source[list(columns)].rename(columns=columns))
    return tables


def prepare_jwst(source_directory):
    """Split the JWST spectra by field: GOODS-S is the test set."""
    source = pd.read_csv(source_directory / "all_with_z_spec_filtered.ascii", sep=r"\s+")
    table = convert_flux_columns(source, {band: band for band in FILTERS["jwst"]}, 23.9)
    table = table.assign(redshift=source["zspec"], ra=source["ra"], dec=source["dec"])
    is_test = table["ra"].between(50, 60)
    return {"jwst_train": select_galaxies(table[~is_test]), "jwst_test": select_galaxies(table[is_test])}


def prepare_cosmos_high_redshift(source_directory):
    """Read the spectra with z > 2.5 of the COSMOS compilation."""
    paths = sorted(source_directory.glob("cosmos_specz_compilation_for_cigale_*"))
    if not paths:
        raise FileNotFoundError(source_directory / "cosmos_specz_compilation_for_cigale_*")
    source = pd.concat((Table.read(path, format="ascii").to_pandas() for path in paths), ignore_index=True)
    columns = {"u": "cfht.megacam.u", "y": "subaru.suprime.Y"} | {band: f"subaru.suprime.{band}" for band in "griz"}
    columns |= {f"vista_{band}": f"paranal.vircam.{band}" for band in ("Y", "J", "H", "Ks")}
    table = convert_flux_columns(source, columns, 16.4).assign(redshift=source["redshift"])
    return {"cosmos_high_redshift": select_galaxies(table)}


def degrade_to_depth(magnitudes, errors, depths, rng):
    """Return one band's magnitudes and errors at the 5σ `depths`; below 1σ they are 99 and the 1σ magnitude."""
    is_detected = (magnitudes >= 0) & (magnitudes <= 50)
    flux = np.where(is_detected, 10 ** (0.4 * (ZERO_POINT - magnitudes.astype(float))), 0)
    old_flux_errors = flux * errors.clip(0, 5) / 1.0857
    old_flux_errors[~is_detected] = np.median(old_flux_errors[is_detected])
    new_flux_errors = np.maximum(old_flux_errors, 10 ** (0.4 * (ZERO_POINT - depths)) / 5)
    flux += np.sqrt(new_flux_errors**2 - old_flux_errors**2) * rng.normal(size=len(flux))
    clipped_flux = np.maximum(flux, new_flux_errors)
    clipped_magnitudes = ZERO_POINT - 2.5 * np.log10(clipped_flux)
    return np.where(flux > new_flux_errors, clipped_magnitudes, 99), np.where(
        flux > new_flux_errors, 1.0857 * new_flux_errors / clipped_flux, clipped_magnitudes
    )


def prepare_dc2(_):
    """Derive a bright training set and a shallower test set from RAIL's DC2 sample."""
    dataset, rng = get_dataset("dc2"), np.random.default_rng(SEED)
    train, test = pd.DataFrame(read_table(dataset.train)), pd.DataFrame(read_table(dataset.test))
    bright, wide = train[draw_spectroscopic_mask(train["mag_i_lsst"], 23.5, rng)], test.copy()
    depths = np.array(list(WIDE_DEPTHS.values())) + rng.uniform(-0.5, 0.5, (len(test), 1))
    depths += rng.normal(0, 0.2, depths.shape)
    for band, error, band_depths in zip(dataset.options["bands"], dataset.options["err_bands"], depths.T, strict=True):
        wide[band], wide[error] = degrade_to_depth(test[band].to_numpy(), test[error].to_numpy(), band_depths, rng)
    return {"dc2_bright_train": bright, "dc2_wide_test": wide.query("mag_i_lsst < 24.5").astype(test.dtypes)}


def main():
    for prepare in (
        prepare_dc2,
        prepare_hsc,
        prepare_vipers,
        prepare_sdss,
        prepare_vvds,
        prepare_zcosmos,
        prepare_challenge,
        prepare_decam,
        prepare_jwst,
        prepare_cosmos_high_redshift,
    ):
        try:
            tables = prepare(get_data_directory() / "as_published")
        except FileNotFoundError as error:
            print(f"Skipped {prepare.__name__.removeprefix('prepare_')}: {error}")
            continue
        for name, table in tables.items():
            if not (path := get_data_directory() / f"{name}.hdf5").exists():
                columns = {column: values.to_numpy() for column, values in table.items()}
                print(
                    f"{write_table(path, columns, '' if prepare is prepare_challenge else 'photometry')}: "
                    f"{len(table):,} rows"
                )


if __name__ == "__main__":
    main()
