"""The Python API, the stages and the command give identical models and predictions."""

import dataclasses
import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import simulation
from helpers import (
    BAND_COLUMNS,
    SMALL_CHAIN_OPTIONS,
    assert_columns_equal,
    copy_rows,
    drop_columns,
    make_quiet_stage,
    read_stage_output,
    run_subprocess,
    to_column_dict,
    to_flux_table,
    write_hdf5_table,
)
from rail.interfaces import PZFactory

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.adaptation.class_prior import ClassPrior, FeatureLikelihood
from rail.afterburner.adaptation.colour_mixture import ColourMixture
from rail.afterburner.adaptation.colour_terms import ColourTerms
from rail.afterburner.adaptation.second_calibration import SecondCalibration
from rail.afterburner.adaptation.unrepresented_population import UnrepresentedPopulation
from rail.afterburner.adaptation.zero_points import FileOffsets, SkyPartitionTree
from rail.afterburner.estimators.refiner.population_blend import PopulationBlend
from rail.afterburner.estimators.refiner.support import SpectroscopicSupport
from rail.afterburner.estimators.student import BoundedMixtureHead, Student, StudentDomain, StudentEncoder
from rail.afterburner.io.filters import load_filter
from rail.afterburner.io.model_layout import MODEL_LAYOUT, get_layout_name
from rail.afterburner.io.models import load_population, serialize_model
from rail.afterburner.population.classifier import ObjectClassifier
from rail.afterburner.population.emulator import PopulationEmulator
from rail.afterburner.population.encoder import FluxEncoder
from rail.afterburner.population.spectral_fit import CalibratedPopulation
from rail.afterburner.training.stars import StarSample
from rail.afterburner.utils.options import Options

FAST_CHAIN_OPTIONS = SMALL_CHAIN_OPTIONS | {
    name: SMALL_CHAIN_OPTIONS[name] | {"epochs": 2} for name in ("refiner", "nnc")
}


def test_training_through_every_interface_gives_identical_model(
    chain, adapted, models, train, survey, command, monkeypatch
):
    expected = serialize_model(chain)
    assert serialize_model(ab.load(models)) == expected  # Trained by the three separate stages.
    assert (
        serialize_model(make_quiet_stage(stages.AfterburnerInformer, **SMALL_CHAIN_OPTIONS).inform(train).data)
        == expected
    )
    flags = [
        f"--set={method}_inform.{name}={value}"
        for method in ("tpz", "refiner", "nnc")
        for name, value in SMALL_CHAIN_OPTIONS[method].items()
    ] + ["--population=none"]
    monkeypatch.setenv("OMP_NUM_THREADS", "3")  # The model must not depend on the thread count.
    assert (
        command(
            "--train", write_hdf5_table("train.hdf5", train), "--apply", write_hdf5_table("survey.hdf5", survey), *flags
        )
        == 0
    )
    assert Path("out/model.npz").read_bytes() == serialize_model(adapted)
    informer = make_quiet_stage(stages.AfterburnerInformer, survey="survey.hdf5", **SMALL_CHAIN_OPTIONS)
    assert serialize_model(informer.inform(train).data) == serialize_model(adapted)


@pytest.mark.parametrize("options", [{"keep_fraction": 0.6}, {"max_outlier_rate": 0.02, "nzbins": 151}])
def test_prediction_through_every_interface_gives_identical_result(chain, survey, command, options):
    result = chain.predict(survey, **options)
    chain.save("model.pkl")
    assert_columns_equal(
        result.to_qp(),
        make_quiet_stage(stages.AfterburnerEstimator, model="model.pkl", **options).estimate(survey).data,
    )

    grid_options, selection_options = (
        drop_columns(options, "keep_fraction", "max_outlier_rate"),
        drop_columns(options, "nzbins"),
    )
    tpz_pz = make_quiet_stage(stages.TPZEstimator, model="model.pkl").estimate(survey).data
    pz = make_quiet_stage(stages.RefinerEstimator, model="model.pkl", **grid_options).estimate(survey, tpz_pz).data
    scores = make_quiet_stage(stages.NNCClassifier, model="model.pkl", **selection_options).classify(survey, pz).data
    assert_columns_equal(result.columns, to_column_dict(pz) | scores)

    Path("sky").mkdir()
    for file_index in range(3):
        pd.DataFrame(copy_rows(survey, slice(400 * file_index, 400 * (file_index + 1)))).to_parquet(
            f"sky/{file_index}.parquet"
        )
    flags = ["--models=model.pkl", *(f"--set={name}={value}" for name, value in options.items())]
    for input_path, suffixes in ((write_hdf5_table("survey.hdf5", survey), [""]), ("sky", ["/0", "/1", "/2"])):
        assert command("--apply", input_path, *flags) == 0
        parts = [
            read_stage_output(f"out/pz{suffix}.hdf5") | read_stage_output(f"out/scores{suffix}.hdf5")
            for suffix in suffixes
        ]
        assert_columns_equal(
            result.columns, {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        )
        bins = [read_stage_output(f"out/bins{suffix}.hdf5")["tomo_bin_index"] for suffix in suffixes]
        np.testing.assert_array_equal(result["tomo_bin_index"], np.concatenate(bins))


def test_predict_for_each_method_matches_stage(applier, survey):
    table = copy_rows(survey, slice(100))
    assert_columns_equal(applier.model.predict(table, **applier.inputs(table)).columns, applier(table))


def test_fit_with_single_method_matches_informer_stage(train, tpz, refiner):
    tpz_model = ab.fit(train, method="tpz", **SMALL_CHAIN_OPTIONS["tpz"])
    assert serialize_model(tpz_model) == serialize_model(tpz)
    assert serialize_model(
        ab.fit(train, method="refiner", pz=tpz_model.predict(train), **SMALL_CHAIN_OPTIONS["refiner"])
    ) == serialize_model(refiner)


def test_model_pickled_after_use_gives_same_output(applier, survey):
    table = copy_rows(survey, slice(50))
    assert_columns_equal(applier(table), applier(table, model=pickle.loads(pickle.dumps(applier.model))))


def test_predict_in_subprocess_imports_neither_ceci_nor_tensorflow(chain, prediction, survey):
    Path("job.pkl").write_bytes(pickle.dumps((chain, survey)))
    program = """
import pickle, sys
model, survey = pickle.load(open("job.pkl", "rb"))
model.predict(survey).to_pandas().to_parquet("result.parquet")
print(sorted({"ceci", "tensorflow", "keras", "rail.core"} & set(sys.modules)))
"""
    assert run_subprocess(sys.executable, "-c", program).stdout.strip() == "[]"
    pd.testing.assert_frame_equal(pd.read_parquet("result.parquet"), prediction.to_pandas())


def test_save_with_shared_training_set_stores_it_once(chain):
    chain.save("model.npz")
    with np.load("model.npz") as arrays:
        assert {name.split("/")[0] for name in arrays if "training_set/" in name} == {"tpz"}
    model = ab.load("model.npz")
    assert model.tpz.preprocessor is model.refiner.preprocessor is model.nnc.preprocessor


def test_model_layout_for_every_model_class_lists_all_fields(adapted, neznet, sharpener):
    def iter_dataclasses(value):
        if dataclasses.is_dataclass(value) and not isinstance(value, Options):
            yield value
            value = [getattr(value, field.name) for field in dataclasses.fields(value)]
        for item in value if isinstance(value, list | tuple) else ():
            yield from iter_dataclasses(item)

    with_stars = simulation.concatenate_catalogues(
        [simulation.add_size_and_noise_columns(simulation.simulate_catalogue(600, 1)), simulation.simulate_stars(60, 3)]
    )
    size_model = ab.fit(with_stars, extra_features=["size"], **simulation.BAND_OPTIONS, **FAST_CHAIN_OPTIONS)
    # An adapted catalogue stores its `StarSample` with the same layout.
    star_sample = StarSample(np.ones((1, 6)), np.ones((1, 6)), {}, np.ones(1), 0.1)
    colour_terms = ColourTerms(np.array([[0], [1]]), np.zeros((3, 1)), np.zeros((1, 6)))
    support = SpectroscopicSupport.fit(np.ones((1, 6)), 3)  # Only a Refiner behind another estimator has one.
    file_offsets = FileOffsets(np.ones(1, np.uint64), np.zeros((1, 6)))
    second_calibration = SecondCalibration(np.zeros(6), 0.1, 3, np.array([20.0, 25.0]), np.zeros(2))
    mixture, sky = ColourMixture(np.ones(1), np.zeros((1, 5)), np.eye(5)[None]), SkyPartitionTree.create_single_leaf()
    population = UnrepresentedPopulation(np.ones(6), mixture, np.ones(1), 0.1, sky, np.zeros(1), np.arange(6))
    pretrained = load_population("auto")
    calibrated = CalibratedPopulation(("g",), (load_filter("hsc_g"),), pretrained.parameters, 0.0, 0, False)
    classifier = ObjectClassifier(("g",), FluxEncoder(None), None, None)
    blend = PopulationBlend(PopulationEmulator(calibrated, *[None] * 6, classifier), support)
    class_parts = [
        ClassPrior(np.ones(1), np.ones((1, 3)), np.ones(3), np.zeros(1)),
        FeatureLikelihood(np.ones(1), np.ones((1, 2))),
    ]
    head, domain = BoundedMixtureHead(0.0, 3.0, np.zeros(6)), StudentDomain(None, np.zeros(1))
    student = Student(None, StudentEncoder(None, np.zeros(0)), None, None, head, domain, np.zeros(3), {})
    components = [star_sample, colour_terms, file_offsets, second_calibration, population, pretrained, blend, student]
    actual_fields = {
        get_layout_name(type(part)): {model_field.name for model_field in dataclasses.fields(part)}
        for part in iter_dataclasses([adapted, neznet, sharpener, size_model, *components, *class_parts])
    }
    assert actual_fields == {name: set(layout.values()) for name, layout in MODEL_LAYOUT.items()}


def test_chain_with_shuffled_redshifts_has_no_label_leakage(train):
    table = copy_rows(train, slice(800))
    table["redshift"] = np.random.default_rng(0).permutation(table["redshift"])
    result = ab.fit(table, **FAST_CHAIN_OPTIONS).predict(table)
    assert abs(np.corrcoef(result["z_mean"], table["redshift"])[0, 1]) < 0.15


def test_predict_with_negative_fluxes_preserves_fluxes_and_errors(chain, survey):
    table = to_flux_table(survey)
    galaxies, is_negative = chain.predict(table, unit="nJy").galaxies, table[BAND_COLUMNS[0]] < 0
    assert is_negative.any()
    np.testing.assert_allclose(galaxies.flux[:, 0], table[BAND_COLUMNS[0]])
    np.testing.assert_allclose(galaxies.flux_errors[is_negative, 0], table["mag_err_u_lsst"][is_negative])


@pytest.mark.parametrize("stage_class", [stages.TPZEstimator, stages.AfterburnerEstimator])
@pytest.mark.parametrize("from_file", [False, True])
def test_estimator_with_rubin_calling_sequence_matches_estimate(chain, survey, stage_class, from_file):
    chain.save("model.pkl")
    model = "model.pkl" if from_file else chain
    estimator = PZFactory.build_stage_instance(
        "pz", stage_class, model_path=model, input_path="dummy.in", output_mode="return"
    )
    estimator._initialize_run()
    chunks = [copy_rows(survey, rows) for rows in (slice(100), slice(100, 101), slice(101, 300))]
    results = [PZFactory.estimate_single_pz(estimator, chunk, len(chunk["id"])) for chunk in chunks]
    for chunk, result in zip(chunks, results, strict=True):
        assert_columns_equal(result, make_quiet_stage(stage_class, model=chain).estimate(chunk).data)
    assert [path.name for path in Path().iterdir()] == ["model.pkl"]


def test_informer_with_survey_and_augment_matches_fit(train, survey):
    bright_spectra = copy_rows(train, train["mag_i_lsst"] < 23.5)
    model = (
        make_quiet_stage(
            stages.AfterburnerInformer,
            survey=write_hdf5_table("survey.hdf5", survey),
            augment=True,
            **FAST_CHAIN_OPTIONS,
        )
        .inform(bright_spectra)
        .data
    )
    assert len(model.preprocessor.training_row_index) > len(bright_spectra["id"])
    assert serialize_model(model) == serialize_model(ab.fit(bright_spectra, survey, augment=True, **FAST_CHAIN_OPTIONS))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_tres": 5}, "nearest is 'n_trees'"),
        ({"nnc": {"n_trees": 5}}, "no option 'n_trees' of nnc"),
        ({"refiner": {"epochs": 0}}, "epochs must be from"),
        ({"augment": True}, "needs the survey"),
        ({"keep_real": False}, "no effect without augment"),
        ({"survey": {"g": np.ones(3)}}, "no column 'mag_u_lsst'"),
        ({"method": "nnc"}, "needs the input 'pz'"),
    ],
)
def test_fit_with_invalid_options_raises_input_error_before_training(train, options, message, capsys):
    with pytest.raises(ab.InputError, match=message):
        ab.fit(train, **options)
    assert capsys.readouterr().err == ""
