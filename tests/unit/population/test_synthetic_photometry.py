"""Filter curves, and the photometry of SEDs through them."""

from pathlib import Path

import numpy as np
import pytest
from sedpy.observate import Filter

from rail.afterburner.errors import InputError
from rail.afterburner.io.filters import find_filter_names, get_rail_data_directory, load_filter
from rail.afterburner.io.models import PRETRAINED_POPULATION_PATH
from rail.afterburner.io.settings import Settings
from rail.afterburner.population.filters import compute_igm_transmission, compute_response
from rail.afterburner.population.grids import IS_LINE, LINE_WAVELENGTHS, LOG_WAVELENGTH_EDGES

FILTER_NAMES = [
    "sdss_u0",
    "hsc_g",
    "decam_r",
    "cfht_megacam_is_9701",
    "lsst_baseline_y",
    "vista_vircam_Ks",
    "jwst_f444w",
]
SPEED_OF_LIGHT, AB_ZERO_POINT = 2.998e18, -48.6  # In Å/s, and for erg/s/cm²/Hz.
WAVELENGTHS = np.exp(np.linspace(LOG_WAVELENGTH_EDGES[0], LOG_WAVELENGTH_EDGES[-1], 60_000))


def assert_magnitudes_match_sedpy(sed, f_nu, redshift):
    observed = WAVELENGTHS * (1 + redshift)
    expected = [Filter(name).ab_mag(observed, f_nu * SPEED_OF_LIGHT / observed**2) for name in FILTER_NAMES]
    fluxes = sed @ compute_response(list(map(load_filter, FILTER_NAMES)), np.log1p([redshift]))[:, 0]
    np.testing.assert_allclose(AB_ZERO_POINT - 2.5 * np.log10(fluxes), expected, atol=0.005)


@pytest.mark.parametrize("redshift", [0.05, 0.43, 1.1])
@pytest.mark.parametrize("template", ["Ell4_A_0", "Sc_A_1", "SB6_A_0"])
def test_template_magnitudes_match_sedpy(template, redshift):
    wavelengths, f_lambda = np.loadtxt(get_rail_data_directory() / "SED" / f"{template}.sed", unpack=True)[:2]
    f_nu = np.interp(WAVELENGTHS, wavelengths, f_lambda) * WAVELENGTHS**2
    cells = np.searchsorted(LOG_WAVELENGTH_EDGES[1:-1], np.log(WAVELENGTHS))
    sed = np.append(np.bincount(cells, f_nu) / np.bincount(cells), np.zeros(IS_LINE.sum()))
    assert_magnitudes_match_sedpy(sed, f_nu, redshift)


def test_emission_line_magnitudes_match_sedpy():
    def build_line(wavelength, flux):
        profile = np.exp(-0.5 * (np.log(WAVELENGTHS / wavelength) / 0.0005) ** 2) / (0.0005 * np.sqrt(2 * np.pi))
        return flux * wavelength / 5008.2 * profile

    sed = np.append(np.ones((~IS_LINE).sum()), 0.1 * (LINE_WAVELENGTHS == 5008.2))
    assert_magnitudes_match_sedpy(sed, 1 + build_line(5008.2, 0.1) + build_line(4960.3, 0.034), 0.5)


def test_igm_absorbs_only_blueward_of_lyman_alpha_and_fully_at_redshift_seven():
    transmission = compute_igm_transmission(np.array([1100.0, 1300.0]), np.log1p([3.0, 7.0]))
    np.testing.assert_allclose(transmission, [[0.735, 1], [0.034, 1]], atol=0.005)


@pytest.mark.parametrize(
    ("header", "separator", "newline", "encoding", "step"),
    [
        ("", " ", "\n", "utf-8", 1),
        ("# λ T\n", "\t", "\r\n", "utf-8", -1),
        ("wavelength,T\n", ",", "\n", "utf-8-sig", 1),
    ],
)
def test_filter_file_gives_the_library_curve(header, separator, newline, encoding, step):
    expected = load_filter("hsc_r")
    rows = zip(expected.wavelengths[::step], expected.transmission[::step], strict=True)
    Path("r.dat").write_text(header + "".join(f"{x}{separator}{y}\n" for x, y in rows), encoding, newline=newline)
    np.testing.assert_allclose(compute_response([load_filter("r.dat")]), compute_response([expected]), atol=1e-7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("400 0\n500 1\n600 0\n", "Give its wavelengths in Å"),
        ("4000 0\n5000 0\n", "finite transmissions"),
        ("4000 nan\n5000 1\n", "finite transmissions"),
        ("4000\n5000\n", "a filter curve"),
        ("4000,5\t0,4\n5000,5\t0,6\n", "a filter curve"),
    ],
)
def test_invalid_filter_file_is_rejected_with_its_cause(text, message):
    Path("g.dat").write_text(text)
    with pytest.raises(InputError, match=message):
        load_filter("g.dat")


def test_unknown_filter_name_is_rejected_with_a_suggestion():
    with pytest.raises(InputError, match="closest names are DECam_g"):
        load_filter("decam-g")


@pytest.mark.parametrize(
    ("bands", "filters", "expected"),
    [
        (["mag_u_lsst", "mag_J_roman"], None, ["DC2LSST_u", "roman_wfi_f129"]),
        (["g_gaap1p0Flux", "r_cModelMag"], None, ["lsstcam_g", "lsstcam_r"]),
        (["g", "r"], None, None),
        (["mag_g_lsst", "J"], None, None),
        (["mag_g_lsst", "J"], {"J": "euclid_J"}, ["DC2LSST_g", "euclid_J"]),
        (["g", "r"], "hsc_g, hsc_r", ["hsc_g", "hsc_r"]),
    ],
)
def test_filters_are_known_only_from_the_option_or_an_instrument_name(bands, filters, expected):
    assert find_filter_names(bands, filters, Settings({})) == expected


@pytest.mark.parametrize(
    ("filters", "message"),
    [(["hsc_g"], "2 bands but 1 filters"), ({"g": "hsc_g"}, "no filter for the band r"), ({"x": "hsc_g"}, "names 'x'")],
)
def test_filters_that_do_not_match_the_bands_are_rejected(filters, message):
    with pytest.raises(InputError, match=message):
        find_filter_names(["g", "r"], filters, Settings({}))


def test_pretrained_population_is_under_one_megabyte():
    assert PRETRAINED_POPULATION_PATH.stat().st_size < 1e6
