"""Star rejection on a real DESI sample."""

import numpy as np
from helpers import SMALL_CHAIN_OPTIONS, get_data_path_or_skip

import rail.afterburner as ab


def test_predict_on_desi_sample_rejects_stars():
    path = get_data_path_or_skip("as_published/desi_dr1_in_lsst_dp1_fields_random_sample.parquet")
    bands = ("G", "R", "Z", "W1", "W2")
    options = {"bands": [f"FLUX_{band}" for band in bands], "err_bands": [f"FLUX_IVAR_{band}" for band in bands]}
    options |= {"unit": "nanomaggy", "inverse_variance": True, "redshift_col": "Z", "secure_if": {"ZWARN": [0, 0]}}
    result = ab.fit(path, **options, **SMALL_CHAIN_OPTIONS | {"tpz": {"n_trees": 30}}, progress=False).predict(
        path, redshift_col="Z"
    )
    assert result["selected"][np.abs(result["redshift"]) < 0.002].sum() <= 2
    assert result["selected"].sum() > 50
