"""The default redshift grid of a training set that extends beyond it."""

from pathlib import Path

import numpy as np
import pytest
import yaml
from helpers import (
    REPOSITORY_ROOT,
    SMALL_CHAIN_OPTIONS,
    SMALL_OPTIONS_BY_STAGE,
    SPECTRA_ONLY,
    copy_rows,
    make_quiet_stage,
    read_stage_output,
    replace_cells,
    run_pipeline_in_process,
    write_hdf5_table,
)

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.training.training_set import is_valid_redshift


def shift_redshifts(table):
    """Return `table` with redshifts from 2.2 to at most 4.6, half of which are beyond 3."""
    return table | {"redshift": np.minimum(table["redshift"] + 2.2, 4.6)}


def test_fit_with_redshifts_beyond_default_zmax_predicts_them(train, survey):
    survey = shift_redshifts(survey)
    model = ab.fit(shift_redshifts(copy_rows(train, slice(1500))), **SMALL_CHAIN_OPTIONS)
    assert {method.grid for method in model.component_models} == {GridOptions(zmax=5.0, nzbins=501)}
    prediction, is_beyond = model.predict(survey, min_confidence=0), survey["redshift"] > 3.1
    assert np.median(np.abs(prediction["zphot"] - survey["redshift"])[is_beyond]) < 0.1
    binned = prediction.bin(n_bins=2)
    expected_mean = survey["redshift"][binned["tomo_bin_index"] == 1].mean()
    assert binned.nz().mean[1] == pytest.approx(expected_mean, abs=0.05)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"zmax": 3.0}, GridOptions()),
        ({"zmax": 4.0, "nzbins": 101}, GridOptions(zmax=4.0, nzbins=101)),
        ({"nzbins": 201}, GridOptions(zmax=5.0, nzbins=201)),
    ],
)
def test_informer_with_explicit_grid_options_honours_them(train, options, expected):
    assert (
        make_quiet_stage(stages.TPZInformer, n_trees=2, **options).inform(shift_redshifts(train)).data.grid == expected
    )


def test_fit_with_few_redshifts_beyond_zmax_keeps_default_grid(train):
    assert ab.fit(replace_cells(train, slice(5), redshift=4.0), method="tpz", n_trees=2).grid == GridOptions()


def test_refiner_with_wider_incoming_grid_follows_it(train, tpz):
    pz = tpz.predict(train, zmax=4.0, nzbins=201)
    model = ab.fit(train, method="refiner", pz=pz, **SMALL_OPTIONS_BY_STAGE["refiner_inform"])
    assert model.grid == GridOptions(zmax=4.0, nzbins=401)


def test_pipeline_with_redshifts_beyond_default_zmax_predicts_them(train, survey):
    write_hdf5_table("train.hdf5", shift_redshifts(copy_rows(train, slice(600))))
    write_hdf5_table("survey.hdf5", survey)
    Path("config.yaml").write_text(
        yaml.safe_dump(SMALL_OPTIONS_BY_STAGE | {"adapt": SPECTRA_ONLY | {"augment": False}})
    )
    overrides = "config=config.yaml", "output_dir=.", "inputs.train=train.hdf5", "inputs.apply=survey.hdf5"
    run_pipeline_in_process(REPOSITORY_ROOT / "pipelines/afterburner.yaml", *overrides)
    assert np.mean(read_stage_output("scores.hdf5")["zphot"] > 3) == pytest.approx(
        np.mean(shift_redshifts(survey)["redshift"] > 3), abs=0.1
    )


def test_get_config_dict_without_user_grid_omits_grid_options():
    assert not make_quiet_stage(stages.TPZInformer).get_config_dict().keys() & {"zmax", "nzbins"}
    assert make_quiet_stage(stages.TPZInformer, zmax=3.0).get_config_dict()["zmax"] == 3.0


@pytest.mark.parametrize("dtype", [np.float32, float])
def test_is_valid_redshift_above_9_rejects_only_placeholders(dtype):
    assert is_valid_redshift(np.array([0, 1, 8.99, 9.11, 10.603, 13.2], dtype)).all()
    assert not is_valid_redshift(np.array([9, 9.9, 9.99, 9.999, 9.9999, 10, 15.1, 99, -1, np.nan, np.inf], dtype)).any()


def test_fit_with_magnitudes_as_redshifts_raises_input_error(train):
    with pytest.raises(ab.InputError, match=r"implausible.*redshift_col"):
        ab.fit(train | {"redshift": train["mag_i_lsst"] - 9.5})
