"""Handling of valid, missing and invalid input values by the applier and informer stages."""

import copy

import numpy as np
import pytest
import qp
from helpers import (
    BAND_COLUMNS,
    ERROR_COLUMNS,
    assert_columns_equal,
    copy_rows,
    has_flag,
    make_quiet_stage,
    replace_cells,
    to_column_dict,
    to_gridded_pdfs,
)
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rail import afterburner_stages as stages
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag

ALL_ROWS = slice(None)


@pytest.fixture
def small_survey(survey):
    return copy_rows(survey, slice(150))


@pytest.fixture(scope="module")
def baseline_cache():
    return {}


@pytest.fixture
def baseline_output(applier, small_survey, baseline_cache):
    """The stage's output for `small_survey`, cached per applier."""
    if applier.name not in baseline_cache:
        baseline_cache[applier.name] = to_column_dict(applier(small_survey))
    return copy.deepcopy(baseline_cache[applier.name])


def test_applier_with_other_chunk_size_thread_count_or_row_order_gives_equal_output(applier, small_survey, monkeypatch):
    table = replace_cells(small_survey, slice(None, None, 7), mag_r_lsst=np.nan)
    expected = to_column_dict(applier(table))
    for thread_count, chunk_size in (("1", 149), ("3", 11)):
        monkeypatch.setenv("OMP_NUM_THREADS", thread_count)
        assert_columns_equal(expected, applier(table, chunk_size=chunk_size))
    order = np.random.default_rng(0).permutation(150)
    assert_columns_equal(copy_rows(expected, order), applier(copy_rows(table, order)))


@pytest.mark.parametrize("row_count", [0, 1])
@pytest.mark.parametrize("mode", ["return", "default"])
def test_applier_with_zero_or_one_row_matches_baseline(applier, small_survey, baseline_output, row_count, mode):
    output = to_column_dict(applier(copy_rows(small_survey, slice(row_count)), output_mode=mode))
    assert_columns_equal(output, copy_rows(baseline_output, slice(row_count)))
    if mode == "default" and applier.gives_pdfs:
        assert qp.read(f"output_{applier.stage_class.name}.hdf5").npdf == row_count


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(
            st.integers(0, 19),
            st.sampled_from(BAND_COLUMNS + ERROR_COLUMNS),
            st.floats(10, 34) | st.sampled_from([np.nan, np.inf, -np.inf, 99, -99, 0, 1e-30, 59]),
        ),
        min_size=10,
        max_size=40,
        unique_by=lambda cell: (cell[1], cell[2] > 34),
    ),
    st.sampled_from([1e30, -1.0]),
)
def test_applier_with_arbitrary_cell_values_gives_valid_output(applier, survey, cells, invalid_error):
    table = replace_cells(copy_rows(survey, slice(20)), 0, mag_err_g_lsst=invalid_error)
    for row, name, value in cells:
        table[name][row] = value
    output = applier(table)
    if applier.gives_pdfs:
        density = to_column_dict(output)["yvals"]
        assert np.isfinite(density).all()
        assert (density >= 0).all()
        np.testing.assert_allclose(np.trapezoid(density, np.ravel(output.metadata["xvals"])), 1, atol=1e-4)
    else:
        assert ((output["confidence"] >= 0) & (output["confidence"] <= 1)).all()


@pytest.mark.parametrize(
    ("flag", "sentinels"), [(Flag.NON_DETECTION, [99, 99.99, np.inf]), (Flag.NOT_OBSERVED, [-99, -99.9, np.nan])]
)
def test_applier_with_equivalent_sentinels_gives_equal_output(applier, small_survey, flag, sentinels):
    first_output, *other_outputs = (
        applier(replace_cells(small_survey, ALL_ROWS, mag_u_lsst=sentinel)) for sentinel in sentinels
    )
    assert has_flag(to_column_dict(first_output)["flags"], flag).all()
    for other in other_outputs:
        assert_columns_equal(first_output, other)


def test_applier_with_masked_cells_treats_them_as_unobserved(applier, small_survey):
    masked = small_survey | {"mag_g_lsst": np.ma.array(small_survey["mag_g_lsst"], mask=np.arange(150) < 40)}
    assert_columns_equal(applier(masked), applier(replace_cells(small_survey, slice(40), mag_g_lsst=-99)))


def test_applier_with_unobserved_band_stays_accurate_with_higher_uncertainty(applier, survey):
    complete_output, incomplete_output = (
        to_column_dict(applier(table)) for table in (survey, replace_cells(survey, ALL_ROWS, mag_r_lsst=-99))
    )
    name = next(name for name in ("zmedian", "zphot", "z_neighbour") if name in complete_output)
    assert np.median(np.abs(incomplete_output[name] - survey["redshift"]) / (1 + survey["redshift"])) < 0.06
    if applier.gives_pdfs:
        assert incomplete_output["zsigma"].mean() > 1.05 * complete_output["zsigma"].mean()
    elif applier.name == "nnc":
        assert incomplete_output["confidence"].mean() < complete_output["confidence"].mean()


def test_applier_without_usable_band_flags_row_and_returns_prior_or_zero_confidence(applier, small_survey, train):
    table = replace_cells(small_survey, 0, **dict.fromkeys(BAND_COLUMNS, -99))
    table = replace_cells(table, 1, **dict.fromkeys(BAND_COLUMNS, 99))
    output = applier(table, **{} if applier.gives_pdfs else {"keep_fraction": 1.0})
    np.testing.assert_array_equal(has_flag(to_column_dict(output)["flags"], Flag.NO_PHOTOMETRY), np.arange(150) < 2)
    if applier.gives_pdfs:
        levels = (0.16, 0.5, 0.84)
        np.testing.assert_allclose(
            to_gridded_pdfs(output).compute_quantiles(levels)[:2],
            [np.quantile(train["redshift"], levels)] * 2,
            atol=0.04,
        )
    else:
        np.testing.assert_array_equal(output["confidence"][:2], 0)
        np.testing.assert_array_equal(output["selected"], np.arange(150) >= 2)


@pytest.mark.parametrize("error", [0, -1, np.nan, 300])
def test_applier_with_invalid_errors_flags_rows_and_keeps_redshifts_close(
    applier, small_survey, baseline_output, error
):
    output = to_column_dict(applier(replace_cells(small_survey, ALL_ROWS, mag_err_i_lsst=error)))
    assert has_flag(output["flags"], Flag.BAD_ERROR).all()
    name = next(name for name in ("zmedian", "zphot", "z_neighbour") if name in baseline_output)
    assert np.median(np.abs(output[name] - baseline_output[name])) < 0.04


def test_applier_with_swapped_bands_raises_input_error_or_flags_rows(applier, small_survey, pz):
    swapped = small_survey | {"mag_g_lsst": small_survey["mag_z_lsst"], "mag_z_lsst": small_survey["mag_g_lsst"]}
    with pytest.raises(InputError, match="swapped"):
        applier(swapped, pz[:150])
    output = to_column_dict(applier(copy_rows(swapped, slice(100)), insist=True))
    is_far_from_training = has_flag(output["flags"], Flag.FAR_FROM_TRAINING)
    assert is_far_from_training.mean() > 0.75
    assert output["zconf" if applier.gives_pdfs else "confidence"][is_far_from_training].max() < 0.5


def test_applier_with_fluxes_as_magnitudes_raises_input_error(applier, small_survey, pz):
    fluxes = small_survey | {band: 10 ** (0.4 * (31.4 - small_survey[band])) for band in BAND_COLUMNS}
    with pytest.raises(InputError, match=r"'mag_u_lsst' of the input table does not look like.*set unit"):
        applier(fluxes, pz[:150])


def test_applier_with_band_options_accepts_reordering_and_rejects_conflicts(applier, small_survey, baseline_output, pz):
    assert_columns_equal(
        baseline_output, applier(small_survey, bands=BAND_COLUMNS[::-1], err_bands=ERROR_COLUMNS[::-1])
    )
    conflicting_options = {"bands": BAND_COLUMNS[1:], "err_bands": ERROR_COLUMNS[::-1], "ref_band": BAND_COLUMNS[0]}
    for name, value in conflicting_options.items():
        with pytest.raises(InputError, match=f"Option {name} is .* but the model was trained with"):
            applier(small_survey, pz[:150], **{name: value})


def test_applier_with_uppercase_and_extra_columns_matches_baseline(applier, small_survey, baseline_output):
    extra_columns = {"name": np.array(["a"] * 150), "spectrum": np.zeros((150, 3))}
    assert_columns_equal(
        baseline_output, applier({name.upper(): column for name, column in small_survey.items()} | extra_columns)
    )


def test_applier_with_missing_column_suggests_names_without_side_effects(applier, small_survey, pz, tmp_path):
    small_survey["mag_i_lsts"] = small_survey.pop("mag_i_lsst")
    original_table = copy.deepcopy(small_survey)
    with pytest.raises(InputError, match=r"no column 'mag_i_lsst'. The nearest are 'mag_i_lsts'.*Check bands"):
        applier(small_survey, pz[:150], output_mode="default")
    assert_columns_equal(small_survey, original_table)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ids", [np.arange(150) + 2**62, np.array([f"gal-é{'x' * index}" for index in range(150)])])
def test_applier_with_large_or_unicode_ids_preserves_them(applier, small_survey, ids):
    for mode in ("return", "default"):
        output = applier(small_survey | {"id": ids}, chunk_size=40, output_mode=mode)
        np.testing.assert_array_equal(to_column_dict(output)["object_id"], ids)


def test_applier_without_ids_uses_row_indices_unless_id_col_is_set(applier, small_survey, pz):
    del small_survey["id"]
    np.testing.assert_array_equal(to_column_dict(applier(small_survey))["object_id"], np.arange(150))
    with pytest.raises(InputError, match=r"no column 'galaxy'.*Check id_col"):
        applier(small_survey, pz[:150], id_col="galaxy")


@pytest.mark.parametrize("applier", ["refiner", "nnc", "sharpener"], indirect=True)
def test_applier_with_misaligned_pdfs_raises_input_error(applier, small_survey, pz):
    with pytest.raises(InputError, match=r"150 rows, but the pz ensemble has 149 PDFs"):
        applier(small_survey, pz[:149])
    with pytest.raises(InputError, match=r"ids .* differ from row 148"):
        applier(copy_rows(small_survey, [*range(148), 149, 148]), pz[:150])


@pytest.mark.parametrize("applier", ["refiner", "nnc", "sharpener"], indirect=True)
def test_applier_with_empty_input_pdfs_sets_bad_pdf_flag(applier, small_survey, pz):
    density = pz.objdata["yvals"][:150].copy()
    density[0], density[1] = 0, np.nan
    output = to_column_dict(
        applier(small_survey, qp.interp.create_ensemble(np.linspace(0, 3, 301), density, norm=False, warn=False))
    )
    np.testing.assert_array_equal(has_flag(output["flags"], Flag.BAD_PDF), np.arange(150) < 2)
    if not applier.gives_pdfs:
        assert not output["confidence"][:2].any()
        assert not output["selected"][:2].any()


def test_nnc_with_redshifts_beyond_grid_flags_rows_and_lowers_confidence(tpz, nnc, survey):
    pz = make_quiet_stage(stages.TPZEstimator, model=tpz, zmax=1.0, nzbins=101).estimate(survey)
    scores, is_beyond_grid = (
        make_quiet_stage(stages.NNCClassifier, model=nnc).classify(survey, pz).data,
        survey["redshift"] > 1.2,
    )
    assert has_flag(scores["flags"][is_beyond_grid], Flag.OFF_GRID).mean() > 0.97
    assert np.median(scores["confidence"][is_beyond_grid]) < 0.05


def test_applier_with_wrong_model_kind_raises_input_error(applier, small_survey, pz, tpz, nnc):
    wrong_model = nnc if applier.name == "tpz" else tpz
    with pytest.raises(
        InputError, match=f"needs a model from {applier.model.kind}Informer.* a {wrong_model.kind} model"
    ):
        applier(small_survey, pz[:150], model=wrong_model)


def test_informer_with_invalid_redshifts_drops_rows_and_logs_count(train, small_survey, capsys):
    valid_table = copy_rows(train, slice(3, 500))
    corrupted_table = replace_cells(copy_rows(train, slice(500)), slice(3), redshift=[np.nan, -1, 9.9999])
    models = [make_quiet_stage(stages.TPZInformer, n_trees=5).inform(table) for table in (valid_table, corrupted_table)]
    assert "Dropped training rows: 3 with a redshift" in capsys.readouterr().err
    assert_columns_equal(
        *(make_quiet_stage(stages.TPZEstimator, model=model).estimate(small_survey).data for model in models)
    )


@pytest.mark.parametrize("name", ["TPZ", "Refiner", "NNC", "NezNet", "Sharpener"])
def test_informer_with_invalid_training_table_raises_input_error(name, train, train_pz):
    informer = make_quiet_stage(getattr(stages, f"{name}Informer"))
    pz = {"pz": train_pz} if "pz" in informer.input_tags() else {}
    invalid_tables_by_message = {
        "Only 10 rows of 3,000 can be trained on": replace_cells(train, slice(10, None), redshift=np.nan),
        "No training galaxy is detected in 'mag_u_lsst'": replace_cells(train, ALL_ROWS, mag_u_lsst=-99),
        "no column 'redshift'.*Check redshift_col": {
            column_name: column for column_name, column in train.items() if column_name != "redshift"
        },
        "does not look like": train | {"mag_y_lsst": 10 ** (0.4 * (23.9 - train["mag_y_lsst"]))},
    }
    for message, table in invalid_tables_by_message.items():
        with pytest.raises(InputError, match=message):
            informer.inform(table, **pz)
