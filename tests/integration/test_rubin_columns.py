"""Rubin's columns: their names, dereddening, flags, stars and extra features."""

import numpy as np
import pytest
from helpers import (
    SMALL_NEZNET_OPTIONS,
    SMALL_NNC_OPTIONS,
    SMALL_REFINER_OPTIONS,
    SMALL_SHARPENER_OPTIONS,
    copy_rows,
    drop_columns,
    has_flag,
    make_quiet_stage,
    replace_cells,
)
from simulation import (
    BAND_NAMES,
    BAND_OPTIONS,
    add_size_and_noise_columns,
    concatenate_catalogues,
    drop_redshifts,
    simulate_catalogue,
    simulate_stars,
    to_rubin_schema,
)

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.flags import Flag

TPZ_OPTIONS = {"method": "tpz", "n_trees": 30, "progress": False}
CHAIN_OPTIONS = {"tpz": {"n_trees": 30}, "refiner": SMALL_REFINER_OPTIONS, "nnc": SMALL_NNC_OPTIONS, "progress": False}
EBV = np.random.default_rng(0).uniform(0, 0.2, 2000)


@pytest.fixture(scope="module")
def spectra():
    return add_size_and_noise_columns(simulate_catalogue(2000, 1, depth_reduction=1.0))


@pytest.fixture(scope="module")
def wide_survey():
    return add_size_and_noise_columns(simulate_catalogue(2000, 2, depth_reduction=1.0))


@pytest.fixture(scope="module")
def rubin_model(spectra):
    return ab.fit(to_rubin_schema(spectra), **TPZ_OPTIONS)


@pytest.fixture(scope="module")
def dust_free_prediction(rubin_model, wide_survey):
    return rubin_model.predict(to_rubin_schema(wide_survey))


def assert_mean_redshifts_close(actual, expected):
    """Compare the 99th percentile of the `zmean` differences, since rounding can change a galaxy's leaf."""
    assert np.quantile(np.abs(actual["zmean"] - expected["zmean"]), 0.99) < 1e-3


def test_fit_with_rubin_column_names_needs_no_options(
    rubin_model, spectra, wide_survey, dust_free_prediction, tpz, survey
):
    assert rubin_model.bands.options.bands == tuple(f"{name}_gaap1p0Flux" for name in BAND_NAMES)
    magnitude_prediction = ab.fit(spectra, **BAND_OPTIONS, **TPZ_OPTIONS).predict(wide_survey)
    assert dust_free_prediction.evaluate()["cde_loss"] == pytest.approx(
        magnitude_prediction.evaluate()["cde_loss"], rel=0.03
    )
    assert list(dust_free_prediction.to_pandas())[:3] == ["objectId", "coord_ra", "coord_dec"]

    rubin_names = {
        f"mag_{infix}{band}_lsst": f"{band}_gaap1p0Mag{suffix}"
        for band in "ugrizy"
        for infix, suffix in (("", ""), ("err_", "Err"))
    }
    renamed = {rubin_names.get(name, name): column for name, column in survey.items()}
    np.testing.assert_array_equal(tpz.predict(renamed)["yvals"], tpz.predict(survey)["yvals"])


def test_predict_with_ebv_column_dereddens_by_default(rubin_model, wide_survey, dust_free_prediction):
    reddened = to_rubin_schema(wide_survey, EBV)
    assert_mean_redshifts_close(rubin_model.predict(reddened), dust_free_prediction)
    with pytest.raises(ab.InputError, match="zero points"):
        rubin_model.predict(reddened, ebv_col="none")
    assert has_flag(rubin_model.predict(replace_cells(reddened, 3, ebv=np.nan))["flags"][3], Flag.NO_PHOTOMETRY)


def test_predict_with_non_rubin_columns_dereddens_only_with_options(spectra, wide_survey):
    coefficients = [4.0, 3.0, 2.0, 1.5, 1.0]
    reddened = wide_survey | {"EBV": EBV}
    for band, coefficient in zip(BAND_OPTIONS["bands"], coefficients, strict=True):
        reddened[band] = np.where(wide_survey[band] < 50, wide_survey[band] + coefficient * EBV, 99)
    magnitude_model = ab.fit(spectra, **BAND_OPTIONS, **TPZ_OPTIONS)
    actual, expected = (
        magnitude_model.predict(reddened, ebv_col="EBV", extinction=coefficients),
        magnitude_model.predict(wide_survey),
    )
    assert np.median(np.abs(actual["zmean"] - expected["zmean"])) < 1e-4
    assert_mean_redshifts_close(magnitude_model.predict(wide_survey | {"ebv": EBV}), expected)
    with pytest.raises(ab.InputError, match="'mag_u' has no coefficient"):
        magnitude_model.predict(reddened, ebv_col="EBV")


def test_predict_with_dereddened_input_does_not_deredden_again(rubin_model, spectra, wide_survey, dust_free_prediction):
    reddened_spectra, survey = to_rubin_schema(spectra, EBV), to_rubin_schema(wide_survey, EBV)
    adapted = make_quiet_stage(stages.SurveyAdapter).adapt(reddened_spectra, drop_redshifts(survey)).data
    table = adapted["photometry"]
    assert not table["ebv"].any()
    row_indices, is_observed = table["objectId"] - spectra["object_id"][0], ~table["adapted_is_copy"]
    np.testing.assert_allclose(
        table["i_gaap1p0Flux"][is_observed], to_rubin_schema(spectra)["i_gaap1p0Flux"][row_indices][is_observed]
    )
    assert_mean_redshifts_close(
        rubin_model.predict(make_quiet_stage(stages.SurveyCorrector).correct(adapted, survey).data),
        dust_free_prediction,
    )
    augmented = (
        make_quiet_stage(stages.SEDMatchCreator, fill_gaps=False, n_samples=50)
        .sample(reddened_spectra, survey)
        .data["photometry"]
    )
    np.testing.assert_array_equal(augmented["ebv"], [*EBV, *[0] * 50])

    magnitude_options = {"band_columns": {}, "unit": "mag"}
    for band in BAND_NAMES:  # RAIL's tools deredden Rubin's magnitudes in place, and leave the fluxes and ebv.
        survey |= {
            f"{band}_gaap1p0Mag": wide_survey[f"mag_{band}"],
            f"{band}_gaap1p0MagErr": wide_survey[f"mag_err_{band}"],
        }
        magnitude_options["band_columns"] |= {
            f"{band}_gaap1p0Flux{suffix}": f"{band}_gaap1p0Mag{suffix}" for suffix in ("", "Err")
        }
    assert_mean_redshifts_close(rubin_model.predict(survey, **magnitude_options), dust_free_prediction)


def test_predict_with_flagged_band_treats_it_as_not_observed(rubin_model, wide_survey):
    table = to_rubin_schema(wide_survey)
    expected = rubin_model.predict(replace_cells(table, 5, g_gaap1p0Flux=np.nan))
    flagged = replace_cells(table, 5, g_gaap1p0Flux=1e7, g_gaapFlux_flag=True)
    np.testing.assert_array_equal(rubin_model.predict(flagged)["yvals"], expected["yvals"])
    custom_flag_table = drop_columns(flagged, "g_gaapFlux_flag") | {"bad": 4 * flagged["g_gaapFlux_flag"]}
    result = rubin_model.predict(custom_flag_table, flag_bands=["none", "bad", "none", "none", "none"])
    assert np.flatnonzero(has_flag(result["flags"], Flag.NOT_OBSERVED)).tolist() == [5]


def test_usable_if_with_failing_rows_excludes_them_from_adaptation_selection_and_nz(adapted, chain, survey):
    """Half of the rows have a 0.4 mag offset in g, which would bias the zero points unless they are excluded."""
    corrupted = replace_cells(survey, slice(None), mag_g_lsst=survey["mag_g_lsst"] + 0.4, id=-1 - np.arange(1200))
    mixed = concatenate_catalogues([survey | {"good": np.ones(1200, bool)}, corrupted | {"good": np.zeros(1200, bool)}])
    filter_options = {"usable_if": {"good": [1, 1]}}
    assert chain.adapt(mixed, **filter_options).adaptation.diagnostics.digest == adapted.adaptation.diagnostics.digest
    actual, expected = (
        adapted.predict(mixed, keep_fraction=0.75, **filter_options),
        adapted.predict(survey, keep_fraction=0.75),
    )
    np.testing.assert_array_equal(actual["selected"], [*expected["selected"], *[False] * 1200])
    assert has_flag(actual["flags"][1200:], Flag.EXCLUDED).all()
    assert not actual["confidence"][1200:].any()
    np.testing.assert_allclose(actual.nz().mean, expected.nz().mean, atol=1e-9)
    with pytest.raises(ab.InputError, match=r"no column 'god'.*usable_if"):
        adapted.predict(mixed, usable_if={"god": [1, 1]})


@pytest.fixture(scope="module")
def size_model(spectra, wide_survey):
    """A chain trained with `size` and `noise` as extra features, on a catalogue that includes stars."""
    spectra_with_missing_sizes = replace_cells(spectra, slice(None, None, 10), size=np.nan)
    return ab.fit(
        concatenate_catalogues([spectra_with_missing_sizes, simulate_stars(150, 3)]),
        drop_redshifts(wide_survey),
        extra_features=["size", "noise"],
        **BAND_OPTIONS,
        **CHAIN_OPTIONS,
    )


def test_star_classifier_on_stars_and_galaxies_lowers_only_star_confidence(size_model, wide_survey):
    assert size_model.predict(simulate_stars(100, 4))["selected"].mean() < 0.03
    without_star_classifier = ab.Afterburner(
        size_model.tpz, size_model.refiner, size_model.nnc.__class__(**vars(size_model.nnc) | {"star_classifier": None})
    )
    assert (
        np.mean(
            without_star_classifier.predict(wide_survey)["confidence"] - size_model.predict(wide_survey)["confidence"]
        )
        < 0.01
    )


def test_fit_with_zero_redshift_sentinels_trains_no_star_classifier(spectra, rubin_model, capsys):
    with_sentinels = to_rubin_schema(replace_cells(spectra, spectra["mag_i"] + spectra["noise"] > 24.4, redshift=0.0))
    nnc = ab.fit(with_sentinels, method="nnc", pz=rubin_model.predict(with_sentinels), **SMALL_NNC_OPTIONS)
    assert nnc.star_classifier is None
    assert "do not look like stars" in capsys.readouterr().err


def test_fit_with_extra_features_uses_size_and_ignores_noise(spectra, wide_survey):
    baseline = ab.fit(spectra, **BAND_OPTIONS, **TPZ_OPTIONS).predict(wide_survey)
    noise_prediction = ab.fit(spectra, extra_features=["noise"], **BAND_OPTIONS, **TPZ_OPTIONS).predict(wide_survey)
    np.testing.assert_array_equal(noise_prediction["yvals"], baseline["yvals"])
    model_with_size = ab.fit(spectra, extra_features=["size"], **BAND_OPTIONS, **TPZ_OPTIONS)
    baseline_metrics, size_metrics = baseline.evaluate(), model_with_size.predict(wide_survey).evaluate()
    assert size_metrics["cde_loss"] < 1.05 * baseline_metrics["cde_loss"]
    assert size_metrics["outliers"] < 0.7 * baseline_metrics["outliers"]
    assert "size" in model_with_size.feature_importances


def test_predict_with_missing_extra_feature_gives_wider_calibrated_pdfs(size_model, wide_survey, tmp_path):
    size_model.save("model.npz")
    with_size = ab.load("model.npz").predict(wide_survey, min_confidence=0)
    np.testing.assert_array_equal(with_size["confidence"], size_model.predict(wide_survey, chunk_size=77)["confidence"])
    assert size_model.preprocessor.extra_feature_names == ("size",)
    without_size = size_model.predict(drop_columns(wide_survey, "size"), min_confidence=0, band_columns={"size": None})
    np.testing.assert_array_equal(
        size_model.predict(replace_cells(wide_survey, slice(None), size=-99.0))["yvals"], without_size["yvals"]
    )
    assert np.median(without_size["zsigma"] / with_size["zsigma"]) > 1.2
    assert max(with_size.evaluate()["pit_ks"], without_size.evaluate()["pit_ks"]) < 0.06
    nz = with_size.nz()
    true_means = [wide_survey["redshift"][with_size["tomo_bin_index"] == index].mean() for index in range(5)]
    assert (np.abs(nz.mean - true_means) < 3 * nz.mean_error).all()


def test_predict_with_absent_or_rescaled_extra_feature_raises_input_error(size_model, wide_survey):
    with pytest.raises(ab.InputError, match=r"no column 'size'.*extra_features"):
        size_model.predict(drop_columns(wide_survey, "size"))
    with pytest.raises(ab.InputError, match=r"extra feature 'size'.*unit"):
        size_model.predict(wide_survey | {"size": 5 * wide_survey["size"]})


@pytest.mark.parametrize("method", ["neznet", "sharpener"])
def test_neighbour_method_with_extra_feature_uses_it(method, size_model, spectra, wide_survey):
    targets, method_options = (
        copy_rows(wide_survey, slice(100)),
        {"neznet": SMALL_NEZNET_OPTIONS, "sharpener": SMALL_SHARPENER_OPTIONS}[method],
    )
    pdf_inputs = [{"pz": size_model.predict(table)} if method == "sharpener" else {} for table in (spectra, targets)]
    trained = ab.fit(spectra, method=method, extra_features=["size"], **pdf_inputs[0], **BAND_OPTIONS, **method_options)
    results = [
        trained.predict(table, spec=spectra, **pdf_inputs[1])
        for table in (targets, targets | {"size": targets["size"][::-1]})
    ]
    if method == "neznet":
        errors = [np.abs(result["z_neighbour"] - targets["redshift"]).mean() for result in results]
        assert errors[0] < 0.8 * errors[1]
    else:
        assert trained.pair_encoder.features.names[-1] == "size"
        assert np.isfinite(results[0]["yvals"]).all()
