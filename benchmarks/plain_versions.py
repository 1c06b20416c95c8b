"""Baseline implementations, with standard libraries, that the neighbour and matching stages are timed against."""

import time

import numpy as np
from sklearn.neighbors import BallTree


def measure_keras_neznet_rate(model, targets, spec):
    """Return the targets per second of a haversine BallTree and Keras `predict`, excluding I/O and features."""
    from rail.afterburner.estimators.neighbours.neznet import build_neznet_architecture
    from rail.afterburner.networks.backend import build_keras_model

    neighbour_count, feature_count = model.options.n_neighbours, len(model.node_encoder.get_input_names(model.options))
    rng = np.random.default_rng(0)
    nodes = [rng.normal(size=(len(table["ra"]), feature_count)).astype(np.float32) for table in (targets, spec)]
    network, _ = build_keras_model(
        build_neznet_architecture(model.options), [nodes[0][:1, None], nodes[1][None, :neighbour_count]]
    )
    tree = BallTree(np.radians(np.column_stack([spec["dec"], spec["ra"]])), metric="haversine")

    def predict_rows(rows):
        neighbour_indices = tree.query(
            np.radians(np.column_stack([targets["dec"][rows], targets["ra"][rows]])), neighbour_count + 1
        )[1]
        for _ in range(min(model.options.n_averaged, model.options.n_networks)):
            network.predict([nodes[0][rows, None], nodes[1][neighbour_indices[:, 1:]]], batch_size=1024, verbose=0)

    predict_rows(slice(2048))
    start_time = time.perf_counter()
    predict_rows(slice(None))
    return len(targets["ra"]) / (time.perf_counter() - start_time)


def measure_blocked_matching_rate(targets, donors, bands):
    """Return the targets per second of a blocked matrix product that maximizes the cosine similarity of fluxes."""
    fluxes = (10 ** (-0.4 * (np.column_stack([table[band] for band in bands]) - 25)) for table in (targets, donors))
    target_vectors, donor_vectors = (
        (flux / np.linalg.norm(flux, axis=1, keepdims=True)).astype(np.float32) for flux in fluxes
    )
    start_time = time.perf_counter()
    for start in range(0, len(target_vectors), 50):
        (target_vectors[start : start + 50] @ donor_vectors.T).argmax(axis=1)
    return len(target_vectors) / (time.perf_counter() - start_time)
