"""The population's likelihood, as the training process evaluates it."""

import numpy as np

from rail.afterburner.io.filters import load_filter
from rail.afterburner.io.models import load_population
from rail.afterburner.networks import worker
from rail.afterburner.population.filters import compute_response
from rail.afterburner.population.parameters import initialize_calibration, initialize_selection
from rail.afterburner.population.sample import FluxRatioSample


def compute_gradients(bands):
    rng, population = np.random.default_rng(0), load_population("auto").parameters
    ratios = rng.uniform(0.7, 1.3, (64, len(bands))).astype(np.float32)
    sample = FluxRatioSample(np.full(64, 22, np.float32), ratios, ratios / 10, rng.uniform(0.2, 0.8, 64), np.arange(64))
    arguments = {
        "parameters": population | initialize_calibration(len(bands)) | initialize_selection(population),
        "response": compute_response([load_filter(f"lsstcam_{band}") for band in bands]),
        "sample": sample,
    }
    return worker.call_in_worker("rail.afterburner.population.likelihood:compute_gradients", arguments, {})


def test_gradients_do_not_depend_on_earlier_catalogues_of_the_process():
    worker._stop_idle_workers()
    expected = compute_gradients("griz")
    worker._stop_idle_workers()
    compute_gradients("gri")
    np.testing.assert_equal(compute_gradients("griz"), expected)
    assert expected["zero_point"].any()
