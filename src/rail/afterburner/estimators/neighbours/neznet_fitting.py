"""Training of NezNet."""

from dataclasses import replace
from typing import Any

import numpy as np

from rail.afterburner.estimators.neighbours.neznet import NezNetNodeEncoder, TrainedNezNet, build_neznet_architecture
from rail.afterburner.estimators.neighbours.options import NezNetOptions
from rail.afterburner.estimators.neighbours.pairs import compute_median_search_radius
from rail.afterburner.estimators.neighbours.training_field import NeighbourTrainingField
from rail.afterburner.networks.inputs import build_colour_features
from rail.afterburner.networks.layers import InputScaler, Tensor
from rail.afterburner.networks.tasks import TrainingSchedule, TrainingTask
from rail.afterburner.networks.trainer import train_ensemble
from rail.afterburner.photometry.features import build_difference_features
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.metrics import compute_roc_curve, is_physical_pair
from rail.afterburner.utils.random_streams import RandomStream

EARLY_STOPPING_EPOCHS = 10


def fit_neznet(training: TrainingSet, options: NezNetOptions) -> TrainedNezNet:
    """Train NezNet on the pairs within a spectroscopic sample, with each target's redshift masked.

    Parameters
    ----------
    training
        The spectroscopic sample, with positions.
    options
        The pair, network and optimiser settings.
    """
    field = NeighbourTrainingField.from_training_set(training, options.max_targets, options.n_networks, options)
    pairs = field.spectra_index.find_nearest(field.targets, options.n_neighbours)
    node_encoder = _fit_node_encoder(field, compute_median_search_radius(pairs), options)
    inputs = [np.ascontiguousarray(x) for x in node_encoder(field.targets, field.spectra_index, pairs, options)]
    magnitude_errors = training.photometry.errors[field.target_indices]
    labels = is_physical_pair(
        field.target_redshift[:, None], field.spectra_index.redshift[pairs.neighbour_indices], options.delta_z
    )

    def build_batch(rows: Array, rng: np.random.Generator | None) -> tuple[list[Array], list[Array]]:
        target, neighbours = (x[rows] for x in inputs)
        if rng is not None and options.scatter:
            noise = options.scatter * magnitude_errors[rows] * rng.standard_normal(magnitude_errors[rows].shape)
            noise = np.pad(noise, ((0, 0), (0, len(field.preprocessor.extra_feature_names))))
            target[:, 0, : len(node_encoder.features)] = node_encoder.encode_photometry(
                field.targets.magnitudes[rows] + noise
            )
        return [target, neighbours], [labels[rows], pairs.is_valid[rows]]

    schedule = TrainingSchedule(options.epochs, options.batch_size, options.learning_rate, weight_decay=0.02)
    if not options.anneal:
        schedule = replace(schedule, decay_steps=0, early_stopping_epochs=EARLY_STOPPING_EPOCHS, weight_decay=0.0)
    task = TrainingTask(
        "NezNet",
        build_neznet_architecture(options),
        _compute_pair_loss,
        build_batch,
        training.loss_weights[field.target_indices],
    )
    networks = train_ensemble(
        task, [schedule] * options.n_networks, field.in_bag_mask, options.create_rng(RandomStream.NEZNET_NETWORKS)
    )
    model = TrainedNezNet(
        field.preprocessor,
        field.membership,
        training.provenance,
        options,
        node_encoder,
        networks,
        0.0,
        np.empty(0),
        np.empty(0),
    )

    best_pairs = model.classify_targets(field.targets, field.spectra_index)
    is_physical = is_physical_pair(field.target_redshift, best_pairs["z_neighbour"], options.delta_z)
    # With labels of one class the ROC curve is undefined, so the threshold selects all targets or none.
    threshold = compute_roc_curve(best_pairs["confidence"], is_physical).optimal_threshold if is_physical.any() else 1.0
    return replace(
        model, threshold=threshold, held_out_confidence=best_pairs["confidence"], held_out_is_physical=is_physical
    )


def _fit_node_encoder(
    field: NeighbourTrainingField, search_radius_arcsec: float, options: NezNetOptions
) -> NezNetNodeEncoder:
    bands, magnitudes = field.training_set.bands, field.spectra_index.galaxies.magnitudes
    if options.colours:
        features = build_colour_features(bands, triplets=False).append_extra_features(
            field.preprocessor.extra_feature_names
        )
        return NezNetNodeEncoder(features, InputScaler.fit(features(magnitudes)), search_radius_arcsec)
    return NezNetNodeEncoder(
        build_difference_features(bands, 0).append_extra_features(field.preprocessor.extra_feature_names),
        InputScaler(magnitudes.min(axis=0), np.ptp(magnitudes, axis=0).clip(min=1e-4)),
        search_radius_arcsec,
    )


def _compute_pair_loss(ops: Any, logits: Tensor, labels: Tensor, is_valid: Tensor) -> Tensor:
    return ops.mean(is_valid * ops.binary_crossentropy(labels, logits[..., 0], from_logits=True), axis=-1)
