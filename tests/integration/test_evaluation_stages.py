"""The binner, evaluator and report stages, including comparisons with RAIL and qp."""

import re
from html.parser import HTMLParser

import numpy as np
import pytest
import qp
from helpers import copy_rows, make_quiet_stage, replace_cells, write_hdf5_table
from rail.estimation.algos.naive_stack import NaiveStackMaskedSummarizer
from rail.estimation.algos.point_est_hist import PointEstHistMaskedSummarizer
from rail.estimation.algos.true_nz import TrueNZHistogrammer
from rail.evaluation.dist_to_point_evaluator import DistToPointEvaluator
from rail.evaluation.metrics.cdeloss import CDELoss
from rail.evaluation.point_to_point_evaluator import PointToPointEvaluator

from rail import afterburner_stages as stages
from rail.afterburner.errors import InputError
from rail.afterburner.evaluation.curves import Curves
from rail.afterburner.utils.metrics import compute_point_metrics, select_top_fraction


def assign_bins(pz, scores, **options):
    return make_quiet_stage(stages.TomographicBinner, **options).classify(pz, scores)


@pytest.fixture(scope="module")
def curves(survey, pz, scores):
    return Curves.from_table(make_quiet_stage(stages.SelectionEvaluator).evaluate(survey, pz, scores).data)


def test_binner_with_chunked_input_produces_equal_counts(pz, scores):
    bins = assign_bins(pz, scores, n_bins=4, chunk_size=101).data["tomo_bin_index"]
    np.testing.assert_array_equal(bins == -99, ~scores["selected"])
    assert np.ptp(np.bincount(bins[bins >= 0])) <= 3
    assert (np.diff(bins[scores["selected"]][np.argsort(scores["zphot"][scores["selected"]])]) >= 0).all()


def test_binner_with_equal_width_or_explicit_edges_assigns_expected_bins(pz, scores):
    equal_width_bins = assign_bins(pz, scores, binning="equal_width", n_bins=2, bin_zmin=0.25, bin_zmax=1.25).data
    np.testing.assert_allclose(equal_width_bins.meta["bin_edges"], [0.25, 0.75, 1.25])
    mode_bins, zmode = assign_bins(pz, scores, bin_edges=[0.25, 0.75, 1.25], zphot_col="zmode").data, pz.ancil["zmode"]
    for table, zphot in ((equal_width_bins, scores["zphot"]), (mode_bins, zmode)):
        expected = np.where(scores["selected"] & (zphot >= 0.25) & (zphot <= 1.25), zphot >= 0.75, -99)
        np.testing.assert_array_equal(table["tomo_bin_index"], expected)


def test_binner_with_no_selected_galaxies_assigns_no_bin(pz, scores):
    assert (assign_bins(pz, replace_cells(scores, slice(None), selected=False)).data["tomo_bin_index"] == -99).all()


def test_binner_output_is_readable_by_rail_summarizers(tpz, survey, scores):
    pz = make_quiet_stage(stages.TPZEstimator, model=tpz, output_mode="default").estimate(survey)
    bins = assign_bins(pz, scores, output_mode="default")
    true_redshifts = survey["redshift"][bins.data["tomo_bin_index"] == 2]
    files = {"tomography_bins": bins.path, "selected_bin": 2, "chunk_size": 500}
    true_nz = TrueNZHistogrammer.make_stage(name="true", input=write_hdf5_table("survey.hdf5", survey), **files)
    true_nz.run()
    assert true_nz.get_data("true_NZ").ancil["n_total"] == len(true_redshifts)
    for summarizer in (NaiveStackMaskedSummarizer, PointEstHistMaskedSummarizer):
        summary = summarizer.make_stage(name=summarizer.name, input=pz.path, n_samples=2, **files)
        summary.run()
        assert np.ravel(summary.get_data("single_NZ").median())[0] == pytest.approx(np.median(true_redshifts), abs=0.03)


def test_selection_evaluator_pit_and_cde_loss_match_qp_and_rail(curves, survey, pz):
    ensemble, true_redshifts = (
        qp.interp.create_ensemble(np.linspace(0, 3, 301), pz.objdata["yvals"]),
        survey["redshift"],
    )
    expected_loss = CDELoss(ensemble, np.linspace(0, 3, 1501), true_redshifts).evaluate().statistic
    assert curves["cde_loss", ""].value[0] == pytest.approx(expected_loss, rel=0.005)
    expected_pit = np.histogram(ensemble.cdf(true_redshifts[:, None]), 20, (0, 1), density=True)[0]
    np.testing.assert_allclose(curves["pit", ""].value, expected_pit, atol=0.12)


def test_rail_evaluators_with_tpz_pdfs_match_point_metrics(survey, pz):
    options = {"output_mode": "return", "force_exact": True}
    point_evaluator = PointToPointEvaluator.make_stage(
        metrics=["point_bias", "point_stats_sigma_mad"],
        point_estimate_key="zmode",
        reference_dictionary_key="redshift",
        **options,
    )
    summary, point_metrics = (
        point_evaluator.evaluate(pz, {"photometry": survey})["summary"].data,
        compute_point_metrics(pz.ancil["zmode"], survey["redshift"]),
    )
    assert summary["point_bias"][0] == pytest.approx(point_metrics["bias"], abs=1e-6)
    assert summary["point_stats_sigma_mad"][0] == pytest.approx(point_metrics["nmad"], rel=1e-3)
    loss_evaluator = DistToPointEvaluator.make_stage(
        metrics=["cdeloss"], reference_dictionary_key="redshift", **options
    )
    assert loss_evaluator.evaluate(pz, {"photometry": survey})["summary"].data["cdeloss"][0] < -6


def test_selection_evaluator_curves_match_directly_computed_metrics(curves, survey, pz, scores):
    for ranking, rank in (
        ("confidence", scores["confidence"]),
        ("zsigma", -pz.ancil["zsigma"]),
        ("zconf", pz.ancil["zconf"]),
    ):
        selected_rows = select_top_fraction(rank, 0.75)
        for name, value in compute_point_metrics(
            scores["zphot"][selected_rows], survey["redshift"][selected_rows]
        ).items():
            assert curves[name, ranking].value[14] == pytest.approx(value)
    outlier_rate = curves["outliers", "confidence"]
    assert outlier_rate.error[-1] == pytest.approx(
        np.sqrt(outlier_rate.value[-1] * (1 - outlier_rate.value[-1]) / 1200), rel=0.3
    )
    selected_fractions = curves["kept_by_magnitude", ""].value
    assert selected_fractions[:8].mean() > selected_fractions[-1] + 0.2
    assert curves["reliability", ""].value[-1] == pytest.approx(curves["reliability", ""].x[-1], abs=0.015)
    assert curves["count_by_confidence", ""].value[-1] == np.count_nonzero(scores["confidence"] >= 0.9)


def test_selection_evaluator_with_neznet_scores_uses_neighbour_label(neznet, train, survey, pz):
    scores = make_quiet_stage(stages.NezNetClassifier, model=neznet).classify(survey, train).data
    curves = Curves.from_table(
        make_quiet_stage(stages.SelectionEvaluator, n_bootstrap=2).evaluate(survey, pz, scores).data
    )
    is_correct = np.abs(scores["z_neighbour"] - survey["redshift"]) < neznet.options.delta_z * (
        1 + scores["z_neighbour"]
    )
    assert curves["reliability", ""].value[-1] == pytest.approx(is_correct[scores["confidence"] >= 0.9].mean())


@pytest.mark.parametrize("stage_name", ["SelectionEvaluator", "TomographyEvaluator"])
def test_evaluator_with_mismatched_scores_raises_input_error(stage_name, survey, pz, scores):
    for message, mismatched_scores in (
        ("has 1,199 rows", copy_rows(scores, slice(1, None))),
        ("differ", copy_rows(scores, slice(None, None, -1))),
    ):
        with pytest.raises(InputError, match=message):
            make_quiet_stage(getattr(stages, stage_name)).evaluate(survey, pz, mismatched_scores)


def test_tomography_evaluator_reports_contamination_and_best_binning(survey, pz, scores):
    options = {"bin_zmin": 0, "bin_zmax": 3, "cuts": [0, 0.9]}
    table = make_quiet_stage(stages.TomographyEvaluator, **options).evaluate(survey, pz, scores).data
    is_misassigned = np.floor(scores["zphot"] / 0.25) != np.floor(survey["redshift"] / 0.25)
    np.testing.assert_allclose(
        table["contamination"][table["n_bins"] == 12],
        [is_misassigned.mean(), is_misassigned[scores["selected"]].mean()],
    )
    most_bins_rows = copy_rows(table, table["most_bins"])
    assert (most_bins_rows["contamination"] <= 0.3).all()
    assert most_bins_rows["n_bins"][0] < most_bins_rows["n_bins"][1]
    assert table.meta["best_signal_to_noise"] == most_bins_rows["signal_to_noise"].max() > 0


class StartTagCollector(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.start_tags = []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.start_tags.append((tag, dict(attrs)))


@pytest.mark.parametrize("has_redshifts", [True, False])
def test_report_writer_produces_self_contained_page_with_summary_first(
    tpz, refiner, nnc, survey, pz, scores, has_redshifts
):
    table = survey if has_redshifts else {name: column for name, column in survey.items() if name != "redshift"}
    inputs = {"pz": pz, "scores": scores, "bins": assign_bins(pz, scores), "tpz_model": tpz, "refiner_model": refiner}
    path = write_hdf5_table("<script>x.hdf5", table)
    page = make_quiet_stage(stages.ReportWriter, nnc_model=nnc, forecast=False, **inputs).report(path).data
    selected = scores["selected"]
    assert f"{selected.sum():,} of 1,200 galaxies" in page[:2500]
    assert ("has no true redshifts" in page) != has_redshifts
    if has_redshifts:
        assert (
            f"{compute_point_metrics(scores['zphot'][selected], survey['redshift'][selected])['outliers']:.2%} outliers"
            in page
        )
    tags = StartTagCollector(page).start_tags
    assert "&lt;script&gt;x.hdf5" in page
    assert not {"script", "link", "a"} & {tag for tag, _ in tags}
    assert [bool(re.match("data:image/png", attrs["src"])) for tag, attrs in tags if tag == "img"] == [True] * 9
