"""The calls of Rubin's `meas_photoz_base` (`estimate_photoz_task.py`), and the flag columns of its schemas."""

import numpy as np
import pytest
import qp
from ceci.config import StageParameter
from helpers import BAND_COLUMNS, ERROR_COLUMNS, assert_predictions_close, copy_rows, has_flag, replace_cells
from rail.core.model import Model
from rail.interfaces import PZFactory
from simulation import simulate_catalogue, to_rubin_schema

import rail.afterburner as ab
from rail.afterburner.flags import Flag
from rail.afterburner.io.models import serialize_model
from rail.afterburner_stages import AfterburnerEstimator, TPZEstimator

EXTINCTION = {"u": 4.81, "g": 3.64, "r": 2.70, "i": 2.06, "z": 1.58, "y": 1.31}


def make_task_config(stage_class, bands="ugrizy", **overrides):
    """Build what the task passes to a stage: the defaults of the stage's options, and then the task's own."""
    parameters = {
        name: value for name, value in stage_class.config_options.items() if isinstance(value, StageParameter)
    }
    config = {
        name: value.default for name, value in parameters.items() if value.dtype in (bool, int, float, str, list, dict)
    }
    config |= {
        "deredden": True,
        "band_ref": "i",
        "bands_to_convert": list(bands),
        "flux_column_template": "{band}_gaap1p0Flux",
        "flux_err_column_template": "{band}_gaap1p0FluxErr",
        "mag_template": "{band}_gaap1p0Mag",
        "mag_err_template": "{band}_gaap1p0MagErr",
        "band_a_env": {band: EXTINCTION[band] for band in bands},
        "nondetect_val": np.nan,
        "bands": [f"{band}_gaap1p0Mag" for band in bands],
        "err_bands": [f"{band}_gaap1p0MagErr" for band in bands],
        "ref_band": "i_gaap1p0Mag",
        "mag_limits": {f"{band}_gaap1p0Mag": 26.0 for band in bands},
        "output_mode": "return",
    }
    return config | overrides


def run_task(stage_class, model, magnitudes, errors, config):
    """Estimate in chunks that hold dereddened magnitudes, the original `ebv`, the id column and no fluxes."""
    row_count = len(magnitudes[0])
    table = {"ebv": np.full(row_count, 0.1)} | ({config["id_col"]: np.arange(row_count)} if config["id_col"] else {})
    for band, values, band_errors in zip("ugrizy", magnitudes, errors, strict=False):
        if band in config["bands_to_convert"]:
            table[f"{band}_gaap1p0Mag"] = np.where(values < 50, values, np.nan)
            table[f"{band}_gaap1p0MagErr"] = np.where(values < 50, band_errors, np.nan)
    model.export_rail_model("model.pickle")
    estimator = PZFactory.build_stage_instance(
        "afterburner", stage_class, model_path=Model.read("model.pickle").data, input_path="dummy.in", **config
    )
    estimator._initialize_run()
    chunks = [copy_rows(table, slice(start, start + 100)) for start in range(0, row_count, 100)]
    return qp.concatenate([PZFactory.estimate_single_pz(estimator, chunk, len(chunk["ebv"])) for chunk in chunks])


@pytest.mark.parametrize("stage_class", [TPZEstimator, AfterburnerEstimator])
@pytest.mark.parametrize(("bands", "id_col"), [("ugrizy", "objectId"), ("griz", "")])
def test_task_with_rail_band_names_matches_predict(chain, survey, stage_class, bands, id_col):
    table = copy_rows(survey, slice(201))
    table |= {
        error: np.where(table[band] < 50, table[error], np.nan)
        for band, error in zip(BAND_COLUMNS, ERROR_COLUMNS, strict=True)
    }
    config = make_task_config(stage_class, bands, id_col=id_col)
    ensemble = run_task(
        stage_class, chain, [table[name] for name in BAND_COLUMNS], [table[name] for name in ERROR_COLUMNS], config
    )
    absent = {f"mag_{band}_lsst": None for band in "ugrizy" if band not in bands}
    expected = (chain if stage_class is AfterburnerEstimator else chain.tpz).predict(table, band_columns=absent)
    for name in expected.columns.keys() & {"zmean", "flags", "confidence"}:
        np.testing.assert_array_equal(ensemble.ancil[name].ravel(), expected[name], err_msg=name)


@pytest.fixture(scope="module")
def flux_model():
    return ab.fit(to_rubin_schema(simulate_catalogue(1000, 1), np.full(1000, 0.05)), method="tpz", n_trees=10)


def test_task_with_model_of_dusty_fluxes_removes_dust_once(flux_model):
    table = simulate_catalogue(200, 2, magnitude_limit=22.0)
    table = copy_rows(table, table["mag_u"] < 50)
    photometry = ([table[f"{prefix}_{band}"] for band in "ugriz"] for prefix in ("mag", "mag_err"))
    ensemble = run_task(TPZEstimator, flux_model, *photometry, make_task_config(TPZEstimator))
    ancil = {name: values.ravel() for name, values in ensemble.ancil.items()}
    assert_predictions_close(ancil, flux_model.predict(to_rubin_schema(table)).columns)


def test_exported_model_opens_in_rail_and_in_our_loader(chain):
    chain.export_rail_model("model.pickle")
    exported = Model.read("model.pickle")
    assert exported.creation_class_name == "AfterburnerInformer"
    assert serialize_model(exported.data) == serialize_model(ab.load("model.pickle")) == serialize_model(chain)


@pytest.mark.parametrize("flag_column", ["g_gaapFlux_flag", "g_gaap1p0Flux_flag_bigPsf"])
def test_predict_with_gaap_flag_treats_band_as_not_observed(flux_model, flag_column):
    table = to_rubin_schema(simulate_catalogue(50, 2))
    prediction = flux_model.predict(table | {flag_column: np.arange(50) == 5})
    assert np.flatnonzero(has_flag(prediction["flags"], Flag.NOT_OBSERVED)).tolist() == [5]
    np.testing.assert_array_equal(
        prediction["yvals"], flux_model.predict(replace_cells(table, 5, g_gaap1p0Flux=np.nan))["yvals"]
    )
