"""Accuracy limits and refusals on real pairs of catalogues. Requires AFTERBURNER_DATA."""

import numpy as np
import pandas as pd
import pytest
from astropy.table import Table, vstack
from claim_helpers import assert_limit_holds, predict_with_limit
from helpers import SMALL_CHAIN_OPTIONS, copy_rows, get_data_path_or_skip, has_flag, make_band_options, read_hdf5_table
from simulation import concatenate_catalogues

import rail.afterburner as ab
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag

JWST_BANDS = ("f435w", "f606w", "f814w", "f090w", "f115w", "f150w", "f200w", "f277w", "f356w", "f410m", "f444w")


def read_catalogue(name, row_count=None):
    table = read_hdf5_table(get_data_path_or_skip(f"{name}.hdf5"))
    return copy_rows(table, np.random.default_rng(0).permutation(len(table["redshift"]))[:row_count])


def read_zcosmos_stars():
    table = pd.read_csv(get_data_path_or_skip("as_published/zcosmost_bright20k.csv"))
    table = table[(table["zpec"].abs() < 0.002) & table["cc"].between(2, 5) & table["r_photzi25"].between(0, 50)]
    names = {"id_zcosmos": "object_id", "alpha": "ra", "delta": "dec"}
    names |= {
        f"{prefix}{band}_photzi25": f"{name}_{band}"
        for band in "ugriz"
        for prefix, name in (("", "mag"), ("e", "mag_err"))
    }
    return {name: table[column].to_numpy() for column, name in names.items()} | {"redshift": np.zeros(len(table))}


@pytest.fixture(scope="module")
def vvds_model():
    return ab.fit(read_catalogue("vvds"), **make_band_options("ugriz"), **SMALL_CHAIN_OPTIONS)


@pytest.mark.parametrize("star_fraction", [0.1, 0.3])
def test_limit_with_stars_in_zcosmos_holds_and_nz_errors_are_withheld(vvds_model, star_fraction):
    stars = read_zcosmos_stars()
    galaxies = read_catalogue("zcosmos", round(len(stars["ra"]) * (1 / star_fraction - 1)))
    table = concatenate_catalogues([stars, galaxies])
    prediction = predict_with_limit(vvds_model.adapt(table), table, limit=0.03)
    assert_limit_holds(prediction, table["redshift"], 0.25, limit=0.03)
    assert has_flag(prediction["flags"], Flag.UNREPRESENTED)[table["redshift"] == 0].mean() > 0.5
    nz = prediction.nz()
    assert np.isnan(nz.mean_error[-1])
    assert "such as stars" in " ".join(nz.problems)


@pytest.mark.parametrize(
    ("spectra_name", "survey_name", "bands"), [("delve", "des", "griz"), ("jwst_train", "jwst_test", JWST_BANDS)]
)
def test_fit_for_real_survey_gives_model_that_accepts_it_and_its_parts(spectra_name, survey_name, bands):
    survey = read_catalogue(survey_name, 3000)
    model = ab.fit(read_catalogue(spectra_name), survey, **make_band_options(bands), **SMALL_CHAIN_OPTIONS)
    for table in (survey, copy_rows(survey, np.arange(1000))):
        assert not has_flag(model.predict(table)["flags"], Flag.UNADAPTED).any()


def test_fit_on_sdss_spectra_that_are_too_bright_names_the_coverage():
    directory = get_data_path_or_skip("as_published/sdss_dr8")
    objects = vstack([Table.read(path) for path in sorted(directory.glob("dr8_test_galaxies_*"))])
    objects.rename_columns(objects.colnames, [name.lower() for name in objects.colnames])
    survey = {name: np.array(objects[name], float) for name in ("ra", "dec")}
    for index, band in enumerate("ugriz"):
        survey |= {f"mag{infix}_{band}": np.array(objects[f"mag{infix}"][:, index], float) for infix in ("", "_err")}
    redshifts = Table.read(directory / "test_dr8_spec.fit")
    redshifts = {name: np.array(redshifts[name], float) for name in ("ra", "dec", "z")}
    spectra = ab.match_redshifts(survey, redshifts | {"redshift": redshifts["z"]}, **make_band_options("ugriz")).table
    with pytest.raises(InputError, match=r"the training set covers only \d+%.* mag fainter"):
        ab.fit(spectra, survey, **make_band_options("ugriz"), augment=False)
