"""The NezNet, Sharpener and mock position stages, and the NezNet diagnostics."""

import numpy as np
import pytest
from helpers import (
    SMALL_FIELD_OPTIONS,
    SMALL_NEZNET_OPTIONS,
    SMALL_SHARPENER_OPTIONS,
    assert_columns_equal,
    copy_rows,
    has_flag,
    make_quiet_stage,
    replace_cells,
    to_column_dict,
    to_gridded_pdfs,
)

from rail import afterburner_stages as stages
from rail.afterburner import neznet_diagnostics as diagnostics
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner.utils.metrics import compute_point_metrics

parametrize_neighbour_stages = pytest.mark.parametrize("applier", ["neznet", "sharpener"], indirect=True)


@parametrize_neighbour_stages
def test_neighbour_stage_with_changed_target_redshift_gives_same_output_for_target(applier, survey):
    """`table` is both the target catalogue and the spectroscopic sample, so the redshift changes in both."""
    for row in (0, 17):
        outputs = []
        for table in (survey, replace_cells(survey, row, redshift=survey["redshift"][row] + 0.4)):
            applier.train = table
            outputs.append(to_column_dict(applier(table)))
        assert_columns_equal(*(copy_rows(output, [row]) for output in outputs), ignore=["redshift"])
        assert any(
            (outputs[0][name] != outputs[1][name]).any() for name in ("zmean", "confidence") if name in outputs[0]
        )


@parametrize_neighbour_stages
def test_neighbour_stage_with_nan_or_distant_positions_flags_rows(applier, survey, pz):
    table = replace_cells(replace_cells(survey, 0, ra=np.nan), slice(1, 50), dec=40.0)
    output = applier(table)
    flags = to_column_dict(output)["flags"]
    np.testing.assert_array_equal(has_flag(flags, Flag.BAD_POSITION), np.arange(1200) == 0)
    np.testing.assert_array_equal(np.flatnonzero(has_flag(flags, Flag.FAR_FROM_SPECTRA)), np.arange(1, 50))
    if applier.gives_pdfs:
        quantile_levels = (0.1, 0.5, 0.9)
        np.testing.assert_allclose(
            to_gridded_pdfs(output).compute_quantiles(quantile_levels)[:50],
            to_gridded_pdfs(pz).compute_quantiles(quantile_levels)[:50],
            atol=1e-3,
        )
    else:
        assert (output["confidence"][0], output["selected"][0], output["neighbour_id"][0]) == (0, False, -1)
        assert np.isnan(output["z_neighbour"][0])


@parametrize_neighbour_stages
def test_neighbour_stage_with_position_out_of_range_raises_input_error(applier, survey):
    with pytest.raises(InputError, match="dec_col of the input table holds -99"):
        applier(replace_cells(survey, 1100, dec=-99))


@parametrize_neighbour_stages
def test_neighbour_stage_with_fewer_spectra_than_neighbours_needs_one_valid_spectrum(applier, survey, train, pz):
    applier.train = copy_rows(train, slice(3))
    output = applier(survey)
    if applier.gives_pdfs:
        assert (
            to_gridded_pdfs(output).compute_metrics(survey["redshift"])["cde_loss"]
            < 0.97 * to_gridded_pdfs(pz).compute_metrics(survey["redshift"])["cde_loss"]
        )
    else:
        assert set(output["neighbour_id"]) <= set(train["id"][:3])
    applier.train = replace_cells(applier.train, slice(None), redshift=np.nan)
    with pytest.raises(InputError, match="No spectroscopic galaxy"):
        applier(survey)


def test_neznet_classifier_on_survey_reduces_outliers_and_estimates_redshift(neznet, train, survey, pz):
    scores, true_redshift = (
        make_quiet_stage(stages.NezNetClassifier, model=neznet).classify(survey, train).data,
        survey["redshift"],
    )
    is_selected = scores["selected"]
    np.testing.assert_array_equal(is_selected, scores["confidence"] >= neznet.threshold)
    baseline_outlier_rate = compute_point_metrics(pz.ancil["zmean"], true_redshift)["outliers"]
    assert (
        compute_point_metrics(pz.ancil["zmean"][is_selected], true_redshift[is_selected])["outliers"]
        < 0.75 * baseline_outlier_rate
    )
    assert compute_point_metrics(scores["z_neighbour"][is_selected], true_redshift[is_selected])["nmad"] < 0.02
    redshift_by_id = dict(zip(train["id"], train["redshift"], strict=True))
    np.testing.assert_allclose(
        scores["z_neighbour"], [redshift_by_id[neighbour_id] for neighbour_id in scores["neighbour_id"]], rtol=1e-6
    )


def test_sharpener_with_and_without_clustering_improves_only_clustered_pdfs(sharpener, train, train_pz, survey, pz):
    def compute_cde_loss(model, targets, spec):
        sharpened = make_quiet_stage(stages.SharpenerEstimator, model=model).estimate(targets, pz, spec).data
        np.testing.assert_allclose(np.ravel(sharpened.metadata["xvals"]), np.linspace(0, 3, 1450))
        return to_gridded_pdfs(sharpened).compute_metrics(survey["redshift"])["cde_loss"]

    input_loss = to_gridded_pdfs(pz).compute_metrics(survey["redshift"])["cde_loss"]
    assert compute_cde_loss(sharpener, survey, train) < 4 * input_loss
    assert compute_cde_loss(sharpener, survey, copy_rows(train, slice(None, None, 30))) < input_loss
    shuffled_train = diagnostics.shuffled(train, np.random.default_rng(0))
    model = make_quiet_stage(stages.SharpenerInformer, **SMALL_SHARPENER_OPTIONS).inform(shuffled_train, train_pz).data
    assert compute_cde_loss(
        model, diagnostics.shuffled(survey, np.random.default_rng(1)), shuffled_train
    ) == pytest.approx(input_loss, rel=0.03)


def test_neznet_diagnostics_on_published_variants_show_predictive_power(train, survey):
    options = SMALL_NEZNET_OPTIONS | {"preset": "paper", "learning_rate": 0.01}
    trials = diagnostics.scan(train, survey, "angular_input", ["none", "offsets"], **options)
    trials["deep set"] = diagnostics.trial(
        train, survey, **options, architecture="deep_set", angular_input="separation"
    )
    assert [len(trial.model.networks[0].kernels["node"]) for trial in trials.values()] == [7, 9, 8]
    for trial in trials.values():
        assert trial.roc.auc > 0.6
        assert trial.accuracy(keep=0.5)["outliers"] < trial.accuracy(keep=1.0)["outliers"]
    gradients = diagnostics.input_gradients(trials["offsets"].model, survey)
    assert gradients["neighbour redshift"] > gradients["neighbour RA offset"] > 0
    assert len(diagnostics.thinned(train, 0.25, np.random.default_rng(0))["ra"]) == pytest.approx(750, abs=70)


def test_clustered_mock_creator_on_catalogue_labels_positions_and_never_overwrites_them(survey):
    without_positions = {name: column for name, column in survey.items() if name not in ("ra", "dec", "mock_position")}
    mock = (
        make_quiet_stage(stages.ClusteredMockCreator, **SMALL_FIELD_OPTIONS, chunk_size=77)
        .sample(without_positions)
        .data["photometry"]
    )
    assert mock["mock_position"].all()
    assert mock.meta["positions"] == "mock"
    np.testing.assert_array_equal(mock["ra"], survey["ra"])
    with pytest.raises(InputError, match="has 'ra' already"):
        make_quiet_stage(stages.ClusteredMockCreator).sample(survey)
