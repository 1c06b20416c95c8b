"""Training sets that contain several observations of each galaxy."""

import numpy as np
import pytest
from helpers import (
    BAND_COLUMNS,
    ERROR_COLUMNS,
    SMALL_CHAIN_OPTIONS,
    assert_columns_equal,
    copy_rows,
    drop_columns,
    make_quiet_stage,
)

import rail.afterburner as ab
from rail import afterburner_stages as stages

GALAXY_COUNT = 800


def repeat_spectra(train, copy_count):
    """Return `copy_count` observations of each galaxy at one position, with distinct ids and 0.3σ of noise."""
    rng, table = np.random.default_rng(0), copy_rows(train, np.tile(np.arange(GALAXY_COUNT), copy_count))
    for band, error in zip(BAND_COLUMNS, ERROR_COLUMNS, strict=True):
        noise = 0.3 * table[error].clip(max=1) * rng.normal(size=len(table[band]))
        table[band] = np.where(table[band] < 50, table[band] + noise, table[band])
    positions = {name: np.tile(rng.uniform(10, 20, GALAXY_COUNT), copy_count) for name in ("ra", "dec")}
    return table | positions | {"id": np.arange(GALAXY_COUNT * copy_count)}


@pytest.mark.parametrize("is_adapted", [False, True])
def test_fit_with_repeated_spectra_counts_each_galaxy_once(train, survey, is_adapted):
    table, options = repeat_spectra(train, 3), SMALL_CHAIN_OPTIONS | {"progress": False}
    model = ab.fit(table, survey, augment=False, **options) if is_adapted else ab.fit(table, **options)
    stored_sample, held_out = model.preprocessor.stored_sample, model.nnc.held_out
    assert len(stored_sample.redshift) == len(held_out.redshift) == len(model.nnc.spectra_magnitudes) == GALAXY_COUNT
    assert not len(stored_sample.augmented_flux)
    assert 0.7 * GALAXY_COUNT < held_out.weights.sum() < 1.001 * GALAXY_COUNT
    assert f"trained on {GALAXY_COUNT} galaxies" in repr(model)


@pytest.mark.parametrize("dropped_columns", [(), ("ra", "dec")])
def test_tpz_with_repeated_spectra_has_out_of_bag_nmad_of_distinct_spectra(train, dropped_columns):
    distinct, repeated = (
        ab.fit(drop_columns(repeat_spectra(train, count), *dropped_columns), method="tpz", n_trees=60, progress=False)
        for count in (1, 3)
    )
    assert repeated.oob_errors["nmad"] == pytest.approx(distinct.oob_errors["nmad"], rel=0.15)


@pytest.mark.parametrize("prefix", ["", "other_"])
def test_splitter_with_repeated_spectra_keeps_them_together(train, prefix):
    table = {prefix * (name in BAND_COLUMNS) + name: values for name, values in repeat_spectra(train, 2).items()}
    halves = [half.data["photometry"]["ra"] for half in make_quiet_stage(stages.TrainingSplitter).split(table).values()]
    assert len(halves[0]) == len(halves[1]) == GALAXY_COUNT
    assert not set(halves[0]) & set(halves[1])


def test_repr_with_augmented_rows_counts_them_separately(train, survey):
    spectra = repeat_spectra(train, 1)
    augmented = make_quiet_stage(stages.SEDMatchCreator, n_samples=300, fill_gaps=False).sample(spectra, survey).data
    model = ab.fit(augmented, method="tpz", n_trees=2, progress=False)
    assert f"trained on {GALAXY_COUNT} observed galaxies and 300 augmented rows" in repr(model)


def test_neznet_with_repeated_spectra_counts_each_neighbour_once(neznet, train, survey):
    repeated = copy_rows(train, np.tile(np.arange(len(train["id"])), 2))
    assert_columns_equal(*(neznet.predict(survey, spec=spec).columns for spec in (train, repeated)))


def test_fit_with_distinct_galaxies_beyond_depth_counts_each(train):
    table = repeat_spectra(train, 1)
    table["redshift"][:10] = np.linspace(2, 2.9, 10)
    for band in BAND_COLUMNS:
        table[band][:10] = np.linspace(30, 30.5, 10)
    model = ab.fit(table, method="tpz", n_trees=2, mag_limits=dict.fromkeys(BAND_COLUMNS, 28.0))
    assert len(model.preprocessor.stored_sample.redshift) == GALAXY_COUNT
