"""Validation of stage options from keywords, YAML files, global configuration and catalog tags."""

from pathlib import Path

import numpy as np
import pytest
from helpers import BAND_COLUMNS, ERROR_COLUMNS, copy_rows, make_quiet_stage
from rail.core.common_params import SHARED_PARAMS
from rail.utils import catalog_utils

from rail import afterburner_stages as stages
from rail.afterburner.errors import InputError
from rail.afterburner.estimators.tpz.options import TPZOptions
from rail.afterburner.photometry.measurements import PhotometryOptions


@pytest.mark.parametrize(
    ("stage_name", "options", "message"),
    [
        ("TPZInformer", {"ntrees": 5}, "no option 'ntrees'. The nearest is 'n_trees'"),
        ("TPZInformer", {"config": {"TPZInformer": {"min_lef": 5}}}, "The nearest is 'min_leaf'"),
        ("TPZInformer", {"config": {"global": {"presett": "paper"}}}, "The nearest is 'preset'"),
        ("TPZInformer", {"preset": "papre"}, "Try 'paper'"),
        ("TPZInformer", {"n_trees": 10**6}, "n_trees must be from 2 to 2,000"),
        ("TPZInformer", {"n_trees": 2.5}, "n_trees must be an integer"),
        ("TPZInformer", {"triplets": "no"}, "triplets must be true or false"),
        ("TPZInformer", {"nzbins": 10**9}, "nzbins must be from 3 to 20,001"),
        ("TPZInformer", {"zmin": 3, "zmax": 1}, "must be above zmin"),
        ("TPZInformer", {"bands": ["g", "r"]}, "needs err_bands"),
        ("TPZInformer", {"bands": [f"b{n}" for n in range(65)], "err_bands": []}, "from 1 to 64 columns"),
        ("TPZInformer", {"ref_band": "mag_i"}, "ref_band is 'mag_i', which is not among"),
        ("TPZInformer", {"mag_limits": {"u": 27}}, "mag_limits names none of the bands"),
        ("NezNetInformer", {"n_neighbours": 10**4}, "from 1 to 500"),
        ("NNCClassifier", {"keep_fraction": 75}, "keep_fraction must be from 0 to 1"),
        ("TomographicBinner", {"bin_edges": [1, 0.5]}, "increasing"),
    ],
)
def test_make_stage_with_invalid_option_raises_input_error(stage_name, options, message):
    with pytest.raises(InputError, match=message):
        make_quiet_stage(getattr(stages, stage_name), **options)


def test_inform_with_misspelled_option_raises_input_error(train):
    with pytest.raises(InputError, match="The nearest is 'seed'"):
        make_quiet_stage(stages.TPZInformer).inform(train, sead=3)


def test_inform_above_rows_times_trees_limit_raises_input_error(train, monkeypatch):
    monkeypatch.setattr("rail.afterburner.estimators.tpz.fitting.MAX_ROWS_TIMES_TREES", 10_000)
    with pytest.raises(InputError, match="3,000 training rows times 100 trees is past the limit"):
        make_quiet_stage(stages.TPZInformer).inform(train)


@pytest.mark.parametrize("stage_name", stages.__all__)
def test_make_stage_with_shared_global_config_applies_zmax(stage_name):
    global_config = {"bands": BAND_COLUMNS, "zmax": 2.0, "preset": "paper", "n_trees": 7, "bumpmin": 0.02, "dz": 0.1}
    assert make_quiet_stage(getattr(stages, stage_name), config={"global": global_config}).config.zmax == 2.0


def test_make_stage_with_yaml_strings_parses_declared_types():
    Path("config.yaml").write_text("TPZInformer: {triplets: 'false', scatter: 1e-1, bands: 'mag_r_lsst,mag_g_lsst'}")
    informer = make_quiet_stage(stages.TPZInformer, config="config.yaml")
    assert (informer.settings.get_options(TPZOptions).triplets, informer.settings.get_options(TPZOptions).scatter) == (
        False,
        0.1,
    )
    assert informer.settings.get_options(PhotometryOptions).err_bands == (ERROR_COLUMNS[2], ERROR_COLUMNS[1])


def test_stage_options_after_config_assignment_use_new_value():
    informer = make_quiet_stage(stages.TPZInformer, preset="paper")
    informer.config.min_leaf = 9
    assert (
        informer.settings.get_options(TPZOptions).min_leaf,
        informer.settings.get_options(TPZOptions).thresholds,
    ) == (9, "best")


def test_stage_defaults_with_catalog_tag_use_its_columns(train):
    original_defaults = dict(SHARED_PARAMS.items())
    try:
        catalog_utils.apply_defaults("com_cam")
        renamed_columns = dict(
            zip(BAND_COLUMNS + ERROR_COLUMNS, SHARED_PARAMS["bands"] + SHARED_PARAMS["err_bands"], strict=True)
        )
        table = {renamed_columns.get(name, name): column for name, column in copy_rows(train, slice(300)).items()}
        model = make_quiet_stage(stages.TPZInformer, n_trees=3).inform(table).data
    finally:
        for name, value in original_defaults.items():
            SHARED_PARAMS.get(name).set_default(value)
    assert model.bands.options.columns == tuple(renamed_columns.values()) != (*BAND_COLUMNS, *ERROR_COLUMNS)
    assert np.isnan(model.bands.options.nondetect_val)
    assert make_quiet_stage(stages.TPZEstimator, model=model).estimate(table).data.npdf == 300


@pytest.mark.parametrize("stage_name", stages.__all__)
def test_config_options_of_each_stage_equal_option_group_fields(stage_name):
    stage_class = getattr(stages, stage_name)
    assert set(stage_class.config_options) == {
        option_name for group in stage_class.get_all_option_groups() for option_name in group.get_field_types()
    }
