"""The `bin_edges` of a result reproduce its bins."""

import pickle

import numpy as np
import pytest
from helpers import make_quiet_stage

from rail import afterburner_stages as stages

FIXED_EDGES = [0.2, 0.6, 0.9, 1.2, 2.0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"binning": "equal_width", "n_bins": 8},
        {"bin_edges": FIXED_EDGES},
        {"bin_edges": FIXED_EDGES, "bin_by": "zphot"},
        {"bin_edges": FIXED_EDGES, "min_bin_probability": 0.7},
    ],
)
def test_bin_with_edges_of_result_reproduces_its_bins(prediction, options):
    first = prediction.bin(**options)
    for edges in (first.bin_edges, pickle.loads(pickle.dumps(first.bin_edges))):
        np.testing.assert_array_equal(prediction.bin(bin_edges=edges)["tomo_bin_index"], first["tomo_bin_index"])


def test_predict_and_binner_with_edges_of_result_reproduce_its_bins(chain, survey, prediction):
    second = chain.predict(survey, min_confidence=prediction.meta["threshold"], bin_edges=prediction.bin_edges)
    bins = make_quiet_stage(stages.TomographicBinner, bin_edges=prediction.bin_edges).classify(prediction.to_qp()).data
    for result in (second, bins):
        np.testing.assert_array_equal(result["tomo_bin_index"], prediction["tomo_bin_index"])


def test_bin_with_plain_edges_or_explicit_rule_assigns_by_probability(prediction):
    plain = prediction.bin(bin_edges=prediction.bin_edges.tolist())
    explicit = prediction.bin(bin_edges=prediction.bin_edges, bin_by="probability")
    np.testing.assert_array_equal(plain["tomo_bin_index"], explicit["tomo_bin_index"])
    assert (plain["tomo_bin_index"] != prediction["tomo_bin_index"]).any()


def test_bin_edges_arithmetic_returns_plain_values(prediction):
    assert type(prediction.bin_edges + 1) is np.ndarray
    assert type(prediction.bin_edges.max()) is np.float64
