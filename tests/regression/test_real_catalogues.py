"""Published files in their original formats, and accuracy on real galaxies. Requires AFTERBURNER_DATA."""

import functools

import numpy as np
import pytest
import qp
import yaml
from helpers import (
    REPOSITORY_ROOT,
    SMALL_REFINER_OPTIONS,
    copy_rows,
    get_data_path_or_skip,
    has_flag,
    make_band_options,
    make_quiet_stage,
    read_hdf5_table,
    replace_cells,
    to_gridded_pdfs,
    write_hdf5_table,
)
from rail.utils.path_utils import find_rail_file

from rail import afterburner_stages as stages
from rail.afterburner import challenge
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner.io.galaxy_reader import open_inputs
from rail.afterburner.io.photometry_reader import PhotometryReader
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.utils.metrics import compute_point_metrics


def read_documented_options():
    """Return the YAML blocks of docs/catalogues.md, keyed by the file name in each block's first line."""
    blocks = (REPOSITORY_ROOT / "docs/catalogues.md").read_text().split("```yaml\n# ")[1:]
    return {block.split()[0]: yaml.safe_load(block.split("\n", 1)[1].split("```")[0]) for block in blocks}


# Upper limits on the out-of-bag NMAD, far below the values that shifted or misread columns give.
MAX_NMAD_BY_FILE = {
    "W4_PHOT-SPEC_MATCH_PDR.txt": 0.045,
    "COSMOS2020_emu_hscOnly_CC_zinf3_noNaN.h5": 0.025,
    "train_magszgalaxies_lsstroman_gold_hp10552_10k.h5": 0.025,
    "SDSS_MGS.train": 0.02,
    "SDSS_MGS.test": 0.02,
    "Cosmos2015.fit": 0.2,
    "COSMOS_first100specz.fits": 0.15,
    "gst_tests_small.fits": 0.03,
    "desi_dr1_in_lsst_dp1_fields_random_sample.parquet": 0.15,
}


@pytest.mark.parametrize("name", MAX_NMAD_BY_FILE)
def test_tpz_on_published_file_with_documented_options_meets_nmad_limit(name):
    path, options = (
        get_data_path_or_skip(f"as_published/{name}"),
        read_documented_options()[name.replace(".test", ".train")],
    )
    model = make_quiet_stage(stages.TPZInformer, n_trees=20, **options).inform(path).data
    assert model.oob_errors["nmad"] < MAX_NMAD_BY_FILE[name]
    assert 14 < np.median(model.locus.means) < 27
    flags = make_quiet_stage(stages.TPZEstimator, model=model, **options).estimate(path).data.ancil["flags"]
    assert has_flag(flags, Flag.TRAINING_ROW).sum() >= len(model.preprocessor.training_row_index)


def test_sdss_file_without_column_names_raises_input_error():
    options = {
        name: value for name, value in read_documented_options()["SDSS_MGS.train"].items() if name != "column_names"
    }
    with pytest.raises(InputError, match="one name for each of its 19 columns"):
        make_quiet_stage(stages.TPZInformer, **options).inform(get_data_path_or_skip("as_published/SDSS_MGS.train"))


def test_photometry_reader_on_rubin_fluxes_returns_ab_magnitudes():
    path = find_rail_file("examples_data/testdata/rubin_dm_dc2_example.pq")
    informer = make_quiet_stage(stages.TPZInformer, input=path, **read_documented_options()["rubin_dm_dc2_example.pq"])
    catalogue = open_inputs(path, informer.settings).catalogue
    reader = PhotometryReader(
        catalogue, informer.settings.get_options(PhotometryOptions), informer.settings.user_options
    )
    table = catalogue.read(reader.options.columns)
    flux, magnitudes = table[reader.options.bands[0]], reader.decode_photometry(table).magnitudes[:, 0]
    np.testing.assert_allclose(magnitudes[flux > 0], 31.4 - 2.5 * np.log10(flux[flux > 0]))
    assert (flux < 0).any()
    assert (magnitudes[flux < 0] == np.inf).all()
    assert open_inputs(path, informer.settings).id_column == "objectId"


@functools.cache
def train_hsc_model(bands):
    return (
        make_quiet_stage(stages.TPZInformer, **make_band_options(bands))
        .inform(get_data_path_or_skip("hsc_train.hdf5"))
        .data
    )


@pytest.mark.parametrize("band", "grizy")
def test_tpz_with_band_missing_from_survey_is_calibrated_and_accurate(band):
    survey = copy_rows(read_hdf5_table(get_data_path_or_skip("hsc_test.hdf5")), slice(None, None, 5))
    survey = replace_cells(survey, slice(None), **{f"mag_{band}": -99})
    models = train_hsc_model("grizy"), train_hsc_model("grizy".replace(band, ""))
    imputed_pz, reduced_model_pz = (
        make_quiet_stage(stages.TPZEstimator, model=model).estimate(survey).data for model in models
    )
    assert to_gridded_pdfs(imputed_pz).compute_metrics(survey["redshift"])["pit_ks"] <= 0.08
    outlier_rates = [
        compute_point_metrics(pz.ancil["zmode"], survey["redshift"])["outliers"]
        for pz in (imputed_pz, reduced_model_pz)
    ]
    assert outlier_rates[0] <= 1.5 * outlier_rates[1]


def test_challenge_entry_with_many_band_labels_meets_nmad_limit():
    train, test_path = (
        copy_rows(read_hdf5_table(get_data_path_or_skip("challenge_training.hdf5")), slice(3000)),
        get_data_path_or_skip("challenge_test.hdf5"),
    )
    is_faint = train["mag_i_lsst"] > 23.5
    train["redshift_manyband"] = np.where(
        is_faint, train["redshift"] + np.random.default_rng(0).normal(0, 0.02, 3000), np.nan
    )
    challenge.train_model(
        write_hdf5_table("train.hdf5", replace_cells(train, is_faint, redshift=np.nan), ""),
        "model.pkl",
        test_path,
        **SMALL_REFINER_OPTIONS,
    )
    challenge.run_taskset_3_estimation_only("model.pkl", test_path, "pz.hdf5")
    pz, truth = qp.read("pz.hdf5"), read_hdf5_table(get_data_path_or_skip("challenge_truth.hdf5"))
    np.testing.assert_array_equal(pz.ancil["object_id"], truth["object_id"])
    assert compute_point_metrics(pz.ancil["zmode"], truth["redshift"])["nmad"] < 0.03
