"""n(z) bias correction, uncertainties, output files, and consistency across interfaces."""

import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import qp
import sacc
import yaml
from helpers import (
    copy_rows,
    drop_columns,
    make_quiet_stage,
    read_stage_output,
    run_subprocess,
    write_hdf5_table,
)
from scipy.stats import norm
from simulation import BAND_OPTIONS, drop_redshifts, simulate_catalogue

import rail.afterburner as ab
from rail import afterburner_stages as stages

GRID = np.linspace(0, 3, 301)
NZ_FILE_NAMES = ("nz.hdf5", "nz_samples.hdf5", "nz.sacc", "nz_txpipe.hdf5")


def compute_bin_means(values, bins, weights=None):
    rows = bins >= 0
    weights = np.ones(len(bins)) if weights is None else weights
    return np.bincount(bins[rows], (weights * values)[rows]) / np.bincount(bins[rows], weights[rows])


def simulate_pdfs(table, bias=0.0, outlier_fraction=0.0):
    """Return Gaussian PDFs centred on the true redshift plus `bias` and noise.

    The true redshift in `table` is then increased by 1 for a fraction `outlier_fraction` of the rows.
    """
    rng = np.random.default_rng(int(table["object_id"][0]))
    centres = table["redshift"] + bias + rng.normal(0, 0.04, len(table["redshift"]))
    table["redshift"] = table["redshift"] + (rng.random(len(centres)) < outlier_fraction)
    return qp.interp.create_ensemble(GRID, norm.pdf(GRID, centres[:, None], 0.04) + 1e-30)


def estimate_nz_from_simulated_pdfs(
    spectra, survey, bias=0.0, outlier_fraction=0.0, edges=(0.3, 0.6, 0.9, 1.3), **options
):
    """Return the n(z) of `survey`, the per-bin means of its stacked PDFs, and the per-bin true means."""
    spectra, survey = dict(spectra), dict(survey)
    spec_pz, pz = simulate_pdfs(spectra, bias, outlier_fraction), simulate_pdfs(survey, bias, outlier_fraction)
    bins = make_quiet_stage(stages.TomographicBinner, bin_edges=list(edges)).classify(pz).data
    summarizer = make_quiet_stage(stages.AnyEstimatorNzSummarizer, **BAND_OPTIONS, **options)
    summarizer.summarize(drop_redshifts(survey), pz, bins, spec=spectra, spec_pz=spec_pz)
    bin_indices = bins["tomo_bin_index"]
    return (
        summarizer.nz,
        compute_bin_means(pz.objdata["yvals"] @ GRID * 0.01, bin_indices),
        compute_bin_means(survey["redshift"], bin_indices),
    )


@pytest.fixture(scope="module")
def spectra():
    return simulate_catalogue(4000, 1)


@pytest.fixture(scope="module")
def wide_survey():
    return simulate_catalogue(8000, 2)


def test_nz_with_biased_estimator_corrects_means(spectra, wide_survey):
    nz, stacked_means, true_means = estimate_nz_from_simulated_pdfs(spectra, wide_survey, bias=0.04)
    assert (stacked_means - true_means > 0.025).all()
    assert (np.abs(nz.mean - true_means) < 3 * nz.mean_error).all()
    assert (nz.mean_error < 0.004).all()
    np.testing.assert_allclose(nz.mean, stacked_means + nz.bin_statistics["correction"], atol=1e-4)
    assert (nz.density >= 0).all()
    assert (nz.realizations >= 0).all()
    np.testing.assert_allclose(np.trapezoid(nz.realizations, GRID), 1, atol=1e-5)


def test_nz_with_outliers_missing_from_pdfs_recovers_their_fraction(spectra, wide_survey):
    nz, _, true_means = estimate_nz_from_simulated_pdfs(spectra, wide_survey, outlier_fraction=0.1)
    assert np.trapezoid(nz.density[0] * (GRID > 1.1), GRID) == pytest.approx(0.1, abs=0.03)
    assert (np.abs(nz.mean - true_means) < 3 * nz.mean_error).all()


def test_nz_realizations_match_reported_covariance(spectra, wide_survey):
    nz, _, _ = estimate_nz_from_simulated_pdfs(spectra, wide_survey, n_realizations=1000, zero_point_error=0.01)
    means = np.trapezoid(nz.realizations * GRID, GRID)
    np.testing.assert_allclose(np.cov(means), nz.covariance, atol=0.15 * np.diag(nz.covariance).max())
    np.testing.assert_allclose(means.mean(axis=1), nz.mean, atol=0.15 * nz.mean_error.max())


def test_nz_error_components_scale_with_their_sources(spectra, wide_survey):
    def compute_error_components(spectra, survey, **options):
        nz, _, _ = estimate_nz_from_simulated_pdfs(spectra, survey, **options)
        return {name: np.sqrt(np.diag(covariance).mean()) for name, covariance in nz.covariances.items()}

    baseline_errors = compute_error_components(spectra, wide_survey, zero_point_error=0.005)
    assert compute_error_components(copy_rows(spectra, slice(1000)), wide_survey)["spectra"] == pytest.approx(
        2 * baseline_errors["spectra"], rel=0.25
    )
    small_survey_errors = compute_error_components(spectra, copy_rows(wide_survey, slice(2000)), zero_point_error=0.01)
    assert small_survey_errors["survey"] == pytest.approx(2 * baseline_errors["survey"], rel=0.25)
    assert small_survey_errors["zero_points"] == pytest.approx(2 * baseline_errors["zero_points"], rel=0.1)
    clustered = simulate_catalogue(4000, 1, rms_overdensity=0.8)
    assert compute_error_components(clustered, wide_survey)["fields"] > max(
        3 * baseline_errors["fields"], baseline_errors["spectra"]
    )
    assert compute_error_components(clustered, wide_survey, same_field=True)["fields"] == 0


def test_nz_zero_point_error_matches_finite_difference_of_predictions(adapted, survey):
    """The `zero_points` error component matches the shift of the bin means under offsets of ±0.01 mag per band."""
    result, mean_shifts = adapted.predict(survey, keep_fraction=0.75), []
    for band in adapted.bands.options.bands:
        shifted_means = [adapted.predict(survey, zero_points={band: step})["zmean"] for step in (-0.01, 0.01)]
        mean_shifts.append(compute_bin_means((shifted_means[1] - shifted_means[0]) / 2, result["tomo_bin_index"]))
    errors = np.sqrt(np.diag(result.nz(zero_point_error=0.01).covariances["zero_points"]))
    ratios = errors / np.linalg.norm(mean_shifts, axis=0)
    np.testing.assert_allclose(ratios[1:], 1, atol=0.4)
    # The local linear fits of the lowest-redshift galaxies extend into the next bin, where the slopes are steeper.
    assert 1 < ratios[0] < 2.2


def test_nz_with_unadapted_model_corrects_small_zero_point_offsets(spectra):
    model, offset_survey = (
        ab.fit(spectra, method="tpz", n_trees=40, **BAND_OPTIONS),
        simulate_catalogue(8000, 3, offsets=[0, 0, 0.025, 0, 0]),
    )
    result = model.predict(drop_redshifts(offset_survey)).bin(n_bins=3)
    nz, true_means = result.nz(), compute_bin_means(offset_survey["redshift"], result["tomo_bin_index"])
    stacked_means = compute_bin_means(result["zmean"], result["tomo_bin_index"])
    assert np.abs(nz.mean - true_means).max() < 0.6 * np.abs(stacked_means - true_means).max()
    assert (np.abs(nz.mean - true_means) < 3 * nz.mean_error).all()


def test_any_estimator_summarizer_with_depth_mismatch_raises_input_error_unless_insist(spectra):
    shallow_survey = simulate_catalogue(3000, 4, depth_reduction=1.2)
    with pytest.raises(ab.InputError, match=r"zero points or depth.*SurveyAdapter"):
        estimate_nz_from_simulated_pdfs(spectra, shallow_survey)
    nz, _, _ = estimate_nz_from_simulated_pdfs(spectra, shallow_survey, insist=True)
    assert np.isfinite(nz.mean).all()
    assert np.isnan(nz.mean_error).all()


def test_nz_with_empty_or_uncovered_bin_has_nan_density(spectra, wide_survey):
    # The colours are unrelated to the redshifts, so that the spectra lack a bin but no kind of object.
    spectra = spectra | {"redshift": np.random.default_rng(0).permutation(spectra["redshift"])}
    low_redshift_spectra = copy_rows(spectra, spectra["redshift"] < 1.1)
    nz, _, _ = estimate_nz_from_simulated_pdfs(low_redshift_spectra, wide_survey, edges=(0.3, 0.8, 1.3, 2.9, 2.99))
    assert np.isfinite(nz.mean_error).tolist() == np.isfinite(nz.density).any(axis=1).tolist() == [1, 1, 0, 0]
    assert nz.n_objects[2] > 100
    assert nz.problems[0].startswith("Bin 2: no n(z), because the spectra are insufficient")
    assert nz.problems[1].startswith("Bin 3: no n(z), because no galaxy has a positive weight")
    nz.write(".")
    stored = sacc.Sacc.load_fits("nz.sacc")
    assert list(stored.tracers) == stored.tracer_uncertainties["nz_shift"].tracer_names == ["source_0", "source_1"]
    assert np.isnan(read_stage_output("nz_samples.hdf5")["yvals"][200:]).all()


def test_nz_with_redshifts_outside_grid_reports_problem(adapted, survey):
    nz = adapted.predict(survey, zmax=1.3, nzbins=131, min_confidence=0).bin(n_bins=3).nz()
    assert nz.bin_statistics["off_grid"][-1] > 0.1
    assert "Widen the grid" in nz.problems[-1]


@pytest.fixture(scope="module")
def result(adapted, survey):
    return adapted.predict(survey, keep_fraction=0.75)


@pytest.fixture(scope="module")
def nz(result):
    return result.nz()


def assert_stored_nz_matches(path, nz):
    stored = read_stage_output(path)
    np.testing.assert_array_equal(stored["n_objects"], nz.n_objects)
    np.testing.assert_allclose(stored["yvals"], nz.density, atol=1e-7)
    np.testing.assert_allclose(
        [stored[f"mean_covariance_{index}"] for index in range(len(nz))], nz.covariance, atol=1e-12
    )


def test_nz_means_match_true_means_within_errors(nz, result, survey):
    assert (np.abs(nz.mean - compute_bin_means(survey["redshift"], result["tomo_bin_index"])) < 3 * nz.mean_error).all()
    assert nz.n_objects.sum() == 900
    assert "mean_error" in repr(nz)


def test_nz_write_produces_files_readable_by_qp_sacc_and_txpipe(nz):
    nz.write("out")
    single_nz, samples = qp.read("out/nz.hdf5"), qp.read("out/nz_samples.hdf5")
    np.testing.assert_allclose(single_nz.mean().ravel(), single_nz.ancil["mean"], atol=1e-4)
    np.testing.assert_array_equal(single_nz.ancil["mean_error"], nz.mean_error)
    np.testing.assert_allclose(samples[207].pdf(GRID).ravel(), nz.realizations[2, 7], rtol=1e-4, atol=1e-9)
    assert (samples.npdf, samples.ancil["bin_idx"][207], samples.ancil["i_realization"][207]) == (500, 2, 7)

    stored = sacc.Sacc.load_fits("out/nz.sacc")
    np.testing.assert_array_equal(stored.tracers["source_3"].nz, nz.density[3])
    factor = stored.tracer_uncertainties["nz_shift"].linear_transformation
    np.testing.assert_allclose(factor @ factor.T, nz.covariance, atol=1e-12)

    with h5py.File("out/nz_txpipe.hdf5") as file:
        tables = {name: {key: values[:] for key, values in group.items()} for name, group in file["qp"].items()}
        np.testing.assert_array_equal(file["meta/xvals"][0], GRID)
    combined_density = np.average(nz.density, axis=0, weights=nz.n_objects)
    np.testing.assert_allclose(qp.from_tables(tables).pdf(GRID), [*nz.density, combined_density], atol=1e-9)


def test_nz_from_model_stage_and_command_is_equal(adapted, survey, nz, result, command):
    adapted.nz(drop_columns(survey, "redshift"), keep_fraction=0.75, chunk_size=77).write("model")
    assert_stored_nz_matches("model/nz.hdf5", nz)
    bins = make_quiet_stage(stages.TomographicBinner).classify(result.to_qp()).data
    handles = make_quiet_stage(stages.CalibratedNzSummarizer, model=adapted).summarize(survey, result.to_qp(), bins)
    np.testing.assert_allclose(handles["single_NZ"].data.ancil["mean"], nz.mean, atol=1e-9)
    np.testing.assert_allclose(handles["output"].data.objdata["yvals"], np.vstack(nz.realizations), atol=1e-5)

    adapted.save("model.npz")
    assert (
        command("--models=model.npz", "--apply", write_hdf5_table("survey.hdf5", survey), "--keep-fraction=0.75") == 0
    )
    assert_stored_nz_matches("out/nz.hdf5", nz)
    page = Path("out/report.html").read_text()
    assert f"<td>{nz.mean[2]:.4f}</td>" in page
    assert "0.001 (1 + z) in year 10" in page

    Path("parts").mkdir()
    for name, rows in (("a", slice(700, None)), ("b", slice(1)), ("c", slice(1, 700))):
        pd.DataFrame(copy_rows(survey, rows)).to_parquet(f"parts/{name}.pq")
    assert command("--models=model.npz", "--apply=parts", "--keep-fraction=0.75") == 0
    assert_stored_nz_matches("out/nz.hdf5", nz)
    assert all(Path("out", name).exists() for name in NZ_FILE_NAMES)


def test_nz_summarizer_through_rail_interactive_returns_outputs_without_writing_files(
    adapted, survey, result, nz, tmp_path
):
    from rail.interactive.estimation.algos import calibrated_nz

    bins = make_quiet_stage(stages.TomographicBinner).classify(result.to_qp()).data
    outputs = calibrated_nz.calibrated_nz_summarizer(input_data=survey, pz=result.to_qp(), bins=bins, model=adapted)
    np.testing.assert_allclose(outputs["single_NZ"].ancil["mean"], nz.mean, atol=1e-9)
    assert len(outputs["sacc"].tracers) == 5
    assert not list(tmp_path.iterdir())


def test_nz_summarizer_under_mpi_matches_serial_result(adapted, survey):
    pytest.importorskip("mpi4py")
    adapted.save("model.npz")
    options = {"nzbins": 6001, "keep_fraction": 0.75}  # With 6001 grid points, the PDFs span three chunks.
    adapted.predict(survey, **options).to_qp().write_to("pz.hdf5")
    stages.TomographicBinner.make_stage(name="bins").classify("pz.hdf5")
    Path("config.yaml").write_text(yaml.safe_dump({"global": {}}))
    files = {
        "model": "model.npz",
        "input": write_hdf5_table("in.hdf5", survey),
        "pz": "pz.hdf5",
        "bins": "output_bins.hdf5",
    }
    files |= dict(zip(("single_NZ", "output", "sacc", "txpipe"), NZ_FILE_NAMES, strict=True)) | {
        "config": "config.yaml"
    }
    stage_class_path = "rail.estimation.algos.calibrated_nz.CalibratedNzSummarizer"
    run_subprocess(
        "mpiexec",
        "-n",
        2,
        sys.executable,
        "-m",
        "ceci",
        stage_class_path,
        "--mpi",
        *(f"--{tag}={path}" for tag, path in files.items()),
    )
    expected = adapted.predict(survey, **options).nz()
    assert_stored_nz_matches("nz.hdf5", expected)


def test_nz_with_incompatible_inputs_raises_input_error(adapted, tpz, refiner, survey, result, pz, train, neznet):
    bins = make_quiet_stage(stages.TomographicBinner).classify(result.to_qp()).data

    def run_summarizer(model, pz, bins):
        make_quiet_stage(stages.CalibratedNzSummarizer, model=model).summarize(survey, pz, bins)

    with pytest.raises(ab.InputError, match="another estimator"):
        run_summarizer(adapted, pz, bins)
    with pytest.raises(ab.InputError, match="Refiner model alone"):
        run_summarizer(refiner, result.to_qp(), bins)
    with pytest.raises(ab.InputError, match="need the same selection"):
        run_summarizer(replace(adapted, nnc=None), result.to_qp(), bins)
    with pytest.raises(ab.InputError, match="no column 'tomo_bin_index'"):
        run_summarizer(adapted, result.to_qp(), drop_columns(bins, "tomo_bin_index"))
    scores = make_quiet_stage(stages.NezNetClassifier, model=neznet).classify(survey, spec=train).data
    with pytest.raises(ab.InputError, match="cannot be repeated"):
        run_summarizer(tpz, pz, make_quiet_stage(stages.TomographicBinner).classify(pz, scores).data)
    with pytest.raises(ab.InputError, match="no model"):
        ab.Prediction.from_qp(pz).nz()


def test_any_estimator_nz_with_swapped_bands_in_one_file_has_no_errors(spectra, wide_survey):
    is_swapped = np.arange(len(wide_survey["redshift"])) >= 0.85 * len(wide_survey["redshift"])
    swapped = wide_survey | {"mag_g": wide_survey["mag_z"], "mag_z": wide_survey["mag_g"]}
    write_hdf5_table("0.hdf5", copy_rows(wide_survey, ~is_swapped))
    write_hdf5_table("1.hdf5", copy_rows(swapped, is_swapped))
    Path("survey.files").write_text("0.hdf5\n1.hdf5\n")
    spectra = dict(spectra)
    spec_pz, pz = simulate_pdfs(spectra, 0.0, 0.0), simulate_pdfs(dict(wide_survey), 0.0, 0.0)
    bins = make_quiet_stage(stages.TomographicBinner, n_bins=2).classify(pz).data
    summarizer = make_quiet_stage(stages.AnyEstimatorNzSummarizer, **BAND_OPTIONS)
    summarizer.summarize("survey.files", pz, bins, spec=spectra, spec_pz=spec_pz)
    assert np.isnan(summarizer.nz.mean_error).all()
    assert "1 of the survey's files" in summarizer.nz.problems[0]
