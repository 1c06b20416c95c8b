"""The report describes the survey, with or without its true redshifts."""

import html
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import DC2_TEST_PATH, copy_rows, make_quiet_stage, read_hdf5_table

from rail import afterburner_stages as stages
from rail.afterburner.evaluation import tomography
from rail.afterburner.flags import Flag
from rail.afterburner.report import plots
from rail.afterburner.report.nz import build_nz_section
from rail.afterburner.utils.metrics import compute_point_metrics

CALIBRATION_HEADING = "<h2>Can the numbers be trusted?</h2>\n<p>"


def drop_redshifts(table):
    return {name: column for name, column in table.items() if name != "redshift"}


def read_table_row(page, label):
    return re.findall("<td>(.*?)</td>", re.search(f"<tr><td>{label}.*</tr>", page)[0])[1:]


def read_estimated_rate(page, label):
    return [float(value) / 100 for value in re.findall(r"([\d.]+)%", read_table_row(page, label)[1])]


@pytest.fixture
def write_report(tpz, refiner, nnc, pz, scores, monkeypatch):
    """A function that returns the page for a catalogue with the rows of `survey`. No image is rasterised."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)

    def render_page(table, scores=scores, **options):
        inputs = {"pz": pz, "scores": scores, "tpz_model": tpz, "refiner_model": refiner, "nnc_model": nnc}
        inputs["bins"] = make_quiet_stage(stages.TomographicBinner).classify(pz, scores)
        options = {"forecast": False} | options
        return html.unescape(make_quiet_stage(stages.ReportWriter, **inputs, **options).report(table).data)

    return render_page


def replace_scores(scores, **columns):
    """Return a copy of the stage output `scores` with other `columns` and the same metadata."""
    table = type(scores)(scores | columns)
    table.meta = scores.meta
    return table


def test_report_without_redshifts_estimates_rates_of_weighted_survey(
    write_report, survey, scores, tpz, nnc, monkeypatch
):
    plotted_curves = {}
    monkeypatch.setattr(plots, "plot_completeness", lambda ax, curves, **options: plotted_curves.update(curves))
    is_faint = survey["mag_i_lsst"] > 24.8
    page = write_report(drop_redshifts(survey) | {"w": is_faint * 2.0}, sample_weight_col="w")

    assert "This catalogue has no true redshifts." in page
    for label, rows in (("All galaxies", is_faint), ("Selected by", is_faint & scores["selected"])):
        rate, error = read_estimated_rate(page, label)
        true_rate = compute_point_metrics(scores["zphot"][rows], survey["redshift"][rows])["outliers"]
        assert abs(rate - true_rate) < 2 * error < 0.06
    # The NMAD of so few galaxies has a sampling error of 8%, so the estimate is compared with their parent sample's.
    parent = read_hdf5_table(DC2_TEST_PATH)
    parent = copy_rows(parent, parent["mag_i_lsst"] > 24.8)
    parent_pz = make_quiet_stage(stages.TPZEstimator, model=tpz).estimate(parent).data
    parent_scores = make_quiet_stage(stages.NNCClassifier, model=nnc).classify(parent, parent_pz).data
    true_nmad = compute_point_metrics(parent_scores["zphot"], parent["redshift"])["nmad"]
    assert float(read_table_row(page, "All galaxies")[2]) == pytest.approx(true_nmad, rel=0.1)
    assert compute_point_metrics(nnc.held_out.zphot, nnc.held_out.redshift)["nmad"] < 0.75 * true_nmad
    completeness = plotted_curves["kept_by_magnitude", ""]
    assert completeness.x.min() > 24.8
    assert completeness.value.mean() == pytest.approx(scores["selected"][is_faint].mean(), abs=0.03)


def test_report_with_bright_redshift_subset_weights_it_to_survey(write_report, survey, scores):
    has_redshift = (survey["mag_i_lsst"] < 23.5) | (np.arange(1200) % 4 == 0)
    page = write_report(survey | {"redshift": np.where(has_redshift, survey["redshift"], np.nan)})
    assert f"Only {has_redshift.sum():,} of 1,200 galaxies have a true redshift." in page
    subset_nmad, survey_nmad = (
        compute_point_metrics(scores["zphot"][rows], survey["redshift"][rows])["nmad"]
        for rows in (has_redshift, slice(None))
    )
    assert abs(float(read_table_row(page, "All galaxies")[2]) - survey_nmad) < abs(subset_nmad - survey_nmad)


def test_report_with_few_redshifts_states_their_count(write_report, survey):
    page = write_report(survey | {"redshift": np.where(np.arange(1200) < 40, survey["redshift"], np.nan)})
    assert "too few true redshifts: 40 among 1,200 galaxies (minimum 100)" in page


@pytest.mark.parametrize(("flagged_count", "has_redshifts"), [(480, False), (480, True), (1200, False)])
def test_report_with_unrepresented_galaxies_reports_unverified_calibration(
    write_report, survey, scores, flagged_count, has_redshifts
):
    flags = Flag.FAR_FROM_TRAINING.to_bitmask(np.arange(1200) < flagged_count)
    page = write_report(survey if has_redshifts else drop_redshifts(survey), replace_scores(scores, flags=flags))
    assessment = page.split(CALIBRATION_HEADING)[1].split("</p>")[0]
    assert f"{flagged_count / 1200:.0%} of the survey has no spectra like it" in assessment
    assert not re.search(r"\byes\b", assessment, re.IGNORECASE)


def test_report_bin_count_section_uses_survey_count_and_area(write_report, survey, monkeypatch):
    counts_and_areas = []
    monkeypatch.setattr("rail.afterburner.workflow.reporting.MAX_PLOTTED_GALAXIES", 600)
    monkeypatch.setattr(
        tomography,
        "compute_signal_to_noise",
        lambda spectra, counts, mode_counts, area: counts_and_areas.append((counts.sum(), area)) or 1.0,
    )
    page = write_report(drop_redshifts(survey), signal_to_noise=True, area=0.25, cuts=[0])
    assert "the survey's 1,200 galaxies on 0.25 square degrees" in page
    assert counts_and_areas == [(pytest.approx(1200), 0.25)]


def test_report_with_usable_if_omits_failing_rows(write_report, survey, scores):
    is_usable = np.arange(1200) % 3 > 0
    page = write_report(survey | {"primary": is_usable}, usable_if={"primary": True})
    assert f"{(scores['selected'] & is_usable).sum():,} of 1,200 galaxies" in page
    metrics = compute_point_metrics(scores["zphot"][is_usable], survey["redshift"][is_usable])
    assert read_table_row(page, "All galaxies")[:2] == ["800", f"{metrics['outliers']:.2%}"]


def test_report_with_no_usable_rows_omits_accuracy_figures(write_report, survey):
    page = write_report(survey | {"primary": np.zeros(1200, bool)}, usable_if={"primary": True})
    assert read_table_row(page, "All galaxies") == ["0", "–", "–", "–", "–"]
    assert "Where to cut" not in page


def test_nz_section_errors_equal_those_of_result(prediction):
    nz = prediction.nz()
    table = build_nz_section(nz, None).mean_table
    columns = dict(zip(table.header, zip(*table.rows, strict=True), strict=True))
    scaled_errors = nz.mean_error / (1 + nz.mean)
    expected = {
        "Error": nz.mean_error,
        "Spectra": nz.to_pandas()["error_spectra"],
        "Error / (1\xa0+\xa0z)": scaled_errors,
    }
    for heading, values in expected.items():
        assert columns[heading] == tuple(f"{value:.4f}" for value in values)
    assert columns["Year 1"] == tuple("met" if error <= 0.002 else "not met" for error in scaled_errors)


@pytest.mark.parametrize("survey_path", ["parts", "parts/all.pq"])
def test_command_with_area_reports_survey_count_and_area(command, adapted, survey, survey_path):
    adapted.save("model.npz")
    Path("parts").mkdir()
    pd.DataFrame(drop_redshifts(survey)).to_parquet("parts/all.pq")
    assert command("--models=model.npz", "--apply", survey_path, "--set=area=0.25", "--set=signal_to_noise=true") == 0
    assert "1,200 galaxies on 0.25 square degrees" in Path("out/report.html").read_text()
