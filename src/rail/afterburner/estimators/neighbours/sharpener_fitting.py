"""Training of the Sharpener."""

from dataclasses import replace
from typing import Any

import numpy as np

from rail.afterburner.estimators.neighbours.options import FineGridOptions, SharpenerOptions
from rail.afterburner.estimators.neighbours.pairs import compute_median_search_radius
from rail.afterburner.estimators.neighbours.sharpener import (
    INCOMING_DENSITY_FLOOR,
    SharpenerPairEncoder,
    TrainedSharpener,
    build_sharpener_architecture,
    compute_peak_widths,
)
from rail.afterburner.estimators.neighbours.training_field import NeighbourTrainingField
from rail.afterburner.networks.inputs import build_colour_features
from rail.afterburner.networks.layers import InputScaler, Tensor
from rail.afterburner.networks.tasks import TrainingSchedule, TrainingTask
from rail.afterburner.networks.trainer import train_ensemble
from rail.afterburner.pdfs.calibration import PdfCalibrator
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.metrics import compute_loss_change_upper_bound
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.utils.threads import map_in_threads

# The networks are also trained on subsampled spectra, so that they generalise to lower surface densities.
# Each entry is (fraction of the spectra, fraction of the targets).
THINNING_FRACTIONS = ((1.0, 1.0), (1 / 3, 0.25), (1 / 10, 0.15), (1 / 40, 0.1))
NEIGHBOUR_WEIGHT_SCALE_CANDIDATES = (0.0, 0.5, 0.75, 1.0, 1.3)
SHARPENER_BATCH_SIZE = 64
MAX_VALIDATION_TARGETS = 6000


def fit_sharpener(training: TrainingSet, options: SharpenerOptions, grid: GridOptions) -> TrainedSharpener:
    """Train the Sharpener by maximum likelihood on a spectroscopic sample, with each target's spectrum excluded.

    Parameters
    ----------
    training
        The spectroscopic sample, with positions and incoming PDFs.
    options
        The pair, network and optimiser settings.
    grid
        The redshift grid options.
    """
    field = NeighbourTrainingField.from_training_set(training, options.max_targets, options.n_networks, options)
    identity_calibrator = PdfCalibrator.create_identity(training.redshift, grid, training.loss_weights)
    search_radius_arcsec = compute_median_search_radius(
        field.spectra_index.find_nearest(field.targets, options.n_neighbours)
    )
    features = build_colour_features(training.bands, triplets=False).append_extra_features(
        field.preprocessor.extra_feature_names
    )
    pair_encoder = SharpenerPairEncoder(
        features, identity_calibrator.grid, identity_calibrator.prior, search_radius_arcsec
    )
    thinned_examples = [
        _build_thinned_examples(field, pair_encoder, options, index) for index in range(len(THINNING_FRACTIONS))
    ]
    example_target_indices, inputs, *loss_arguments = (
        np.concatenate(parts) for parts in zip(*thinned_examples, strict=True)
    )
    scaler = InputScaler.fit(inputs[:: max(1, len(inputs) // 2000)])

    def build_batch(rows: Array, rng: np.random.Generator | None) -> tuple[list[Array], list[Array]]:
        return [scaler(inputs[rows])], [argument[rows] for argument in loss_arguments]

    task = TrainingTask(
        "pair",
        build_sharpener_architecture(options),
        _compute_mixture_loss,
        build_batch,
        training.loss_weights[field.target_indices][example_target_indices],
    )
    schedule = TrainingSchedule(
        options.epochs, SHARPENER_BATCH_SIZE, options.learning_rate, weight_decay=0.05, clip_norm=1.0
    )
    networks = train_ensemble(
        task,
        [schedule] * options.n_networks,
        field.in_bag_mask[example_target_indices],
        options.create_rng(RandomStream.SHARPENER_NETWORKS),
    )
    parts = (field.preprocessor, field.membership, training.provenance, options, grid, pair_encoder, scaler, networks)
    return _select_neighbour_weight_scale(TrainedSharpener(*parts, 0.0, {}, {}), field)


def _build_thinned_examples(
    field: NeighbourTrainingField, pair_encoder: SharpenerPairEncoder, options: SharpenerOptions, thinning_index: int
) -> list[Array]:
    """Return the target indices, network inputs and loss arguments for `THINNING_FRACTIONS[thinning_index]`."""
    rng, (spectra_fraction, target_fraction) = (
        options.create_rng(RandomStream.SHARPENER_THINNING, thinning_index),
        THINNING_FRACTIONS[thinning_index],
    )
    spectra = field.spectra_index.select_rows(
        rng.permutation(len(field.spectra_index))[: max(2, round(spectra_fraction * len(field.spectra_index)))]
    )
    rows = rng.permutation(len(field.target_indices))[: round(target_fraction * len(field.target_indices))]
    targets, pdfs, true_redshift = (
        field.targets[rows],
        field.training_set.pdfs[field.target_indices[rows]],
        field.target_redshift[rows],
    )
    pairs = spectra.find_nearest(targets, options.n_neighbours)
    inputs, base_log_weights = pair_encoder(targets, pdfs, spectra, pairs)
    return [
        rows,
        np.ascontiguousarray(inputs),
        base_log_weights,
        spectra.redshift[pairs.neighbour_indices],
        true_redshift,
        pdfs.pdf(true_redshift) + INCOMING_DENSITY_FLOOR,
    ]


def _compute_mixture_loss(
    ops: Any,
    output: Tensor,
    base_log_weights: Tensor,
    redshift: Tensor,
    true_redshift: Tensor,
    incoming_density: Tensor,
) -> Tensor:
    """Compute the negative log-likelihood of the mixture, in which the incoming PDF has weight 1."""
    weights, widths = (
        ops.exp(ops.minimum(base_log_weights + output[..., 0], 30)),
        compute_peak_widths(output, redshift, ops.softplus),
    )
    peak_densities = ops.exp(-0.5 * ops.square((true_redshift[:, None] - redshift) / widths)) / (
        widths * np.sqrt(2 * np.pi)
    )
    return ops.log1p(ops.sum(weights, axis=1)) - ops.log(incoming_density + ops.sum(weights * peak_densities, axis=1))


def _select_neighbour_weight_scale(model: TrainedSharpener, field: NeighbourTrainingField) -> TrainedSharpener:
    """Return `model` with the `neighbour_weight_scale` that minimises the held-out CDE loss plus one standard error."""
    validation_rows = slice(MAX_VALIDATION_TARGETS)
    targets, pdfs, true_redshift = (
        field.targets[validation_rows],
        field.training_set.pdfs[field.target_indices[validation_rows]],
        field.target_redshift[validation_rows],
    )
    grid_points = np.linspace(pdfs.grid[0], pdfs.grid[-1], FineGridOptions().n_points)

    def evaluate_scale(weight_scale: float) -> tuple[Array, dict[str, float]]:
        result = replace(model, neighbour_weight_scale=weight_scale).sharpen_pdfs(
            targets, pdfs, field.spectra_index, grid_points
        )
        return result.compute_cde_losses(true_redshift), result.compute_metrics(true_redshift)

    losses, scores = zip(*map_in_threads(evaluate_scale, NEIGHBOUR_WEIGHT_SCALE_CANDIDATES), strict=True)
    best_index = int(
        np.argmin([compute_loss_change_upper_bound(losses[0], candidate_losses) for candidate_losses in losses])
    )
    return replace(
        model,
        neighbour_weight_scale=NEIGHBOUR_WEIGHT_SCALE_CANDIDATES[best_index],
        incoming_scores=scores[0],
        sharpened_scores=scores[best_index],
    )
