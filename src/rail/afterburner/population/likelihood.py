"""The population's likelihood, compiled by TensorFlow. Only the training process imports this module."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from scipy.special import logsumexp
from tensorflow.experimental import numpy as tnp

from rail.afterburner.networks.layers import Tensor
from rail.afterburner.population.grids import LOG_ZETA_WIDTHS, ZETA_NODES, find_interpolation_nodes
from rail.afterburner.population.model import PopulationGrid, compute_log_counts, evaluate_population
from rail.afterburner.population.parameters import DEGREES_OF_FREEDOM, FACTOR_COUNT, Parameters
from rail.afterburner.population.sample import MAGNITUDE_RANGE, FluxRatioSample
from rail.afterburner.utils.arrays import Array, iterate_slices

ALTERNATE_NODES = (slice(0, None, 2), slice(1, None, 2))
POSTERIOR_BATCH_SIZE = 16  # The arrays of a batch fit in the processor's cache.
NORMALIZATION_MAGNITUDES = np.arange(MAGNITUDE_RANGE[0], MAGNITUDE_RANGE[1] + 0.1, 0.5, dtype=np.float32)
NORMALIZATION_NODE_STRIDE = 3
# A row whose likelihood is this far below a typical one's, such as a star or a wrong redshift, has no influence.
OUTLIER_LOG_LIKELIHOOD_DEFICIT = 14.0


def _compute_flux_log_likelihood(
    parameters: Parameters, flux_ratios: Tensor, ratios: Tensor, errors: Tensor, contract: Callable[..., Tensor]
) -> Tensor:
    """Compute the Student-t log density of each row's flux ratios, up to a constant, for each model.

    The amplitude and the factors are integrated analytically, so the cost is linear in the number of bands.
    `contract` sums the product of its arguments, of shapes (rows, bands) and (..., bands), over the bands.
    """
    is_observed = tf.cast(errors > 0, tf.float32)
    variances = tf.square(errors * tf.exp(parameters["log_error_scale"]))
    variances += tf.square(ratios * tf.exp(parameters["log_floor"])) + (1 - is_observed)
    weights, columns = is_observed / variances, tf.unstack(flux_ratios, FACTOR_COUNT + 1, axis=-2)
    chi_squared = tf.reduce_sum(weights * ratios**2, axis=1, keepdims=True)
    # The Cholesky factorisation of the normal equations, unrolled so that it is elementwise in the rows and models.
    lower: list[list[Tensor]] = []
    projections: list[Tensor] = []
    determinant_root = 1.0
    for index, column in enumerate(columns):
        row: list[Tensor] = []
        for previous_row, previous_column in zip(lower, columns, strict=False):
            overlap = contract(weights, column * previous_column) - sum(map(tf.multiply, row, previous_row))
            row.append(overlap / previous_row[-1])
        pivot = tf.nn.relu(contract(weights, column**2) - sum(map(tf.square, row)))
        row.append(tf.sqrt(pivot + (1.0 if index else 1e-6)))  # The amplitude has a flat prior.
        projections.append((contract(weights * ratios, column) - sum(map(tf.multiply, row, projections))) / row[-1])
        chi_squared -= tf.square(projections[-1])
        determinant_root *= row[-1]
        lower.append(row)
    dimensions = tf.reduce_sum(is_observed, axis=1, keepdims=True) - 1
    return (
        -0.5 * tf.reduce_sum(is_observed * tf.math.log(variances), axis=1, keepdims=True)
        - tf.math.log(determinant_root)
        - (DEGREES_OF_FREEDOM + dimensions) / 2 * tf.math.log1p(tf.nn.relu(chi_squared) / DEGREES_OF_FREEDOM)
    )


def _compute_log_normalization(grid: PopulationGrid, magnitudes: Tensor) -> Tensor:
    """Compute the log of the counts at each magnitude, summed over the redshifts and the components."""
    nodes = slice(1, None, NORMALIZATION_NODE_STRIDE)
    log_counts = compute_log_counts(tnp, grid.count_coefficients[nodes], NORMALIZATION_MAGNITUDES[:, None, None])
    log_widths = LOG_ZETA_WIDTHS[nodes, None] + np.float32(np.log(NORMALIZATION_NODE_STRIDE))
    log_totals = tf.reduce_logsumexp(log_counts + log_widths, axis=(1, 2))
    distances = tf.abs(magnitudes[:, None] - NORMALIZATION_MAGNITUDES) / np.diff(NORMALIZATION_MAGNITUDES[:2])
    return tf.linalg.matvec(tf.nn.relu(1 - distances), log_totals)


@tf.function(autograph=False)
def _compute_gradients(
    parameters: Parameters, response: Tensor, photometry: tuple[Tensor, ...], nodes: tuple[Tensor, ...], weights: Tensor
) -> Parameters:
    magnitudes, ratios, errors = photometry
    grid, (indices, fractions) = evaluate_population(tnp, parameters, response), nodes

    def interpolate_nodes(values: Tensor) -> Tensor:
        below, above = tf.gather(values, indices), tf.gather(values, indices + 1)
        return below + (above - below) * tf.reshape(fractions, [-1, *[1] * (len(values.shape) - 1)])

    log_joint = compute_log_counts(tnp, interpolate_nodes(grid.count_coefficients), magnitudes[:, None])
    log_joint += _compute_flux_log_likelihood(
        parameters, interpolate_nodes(grid.flux_ratios), ratios, errors, functools.partial(tf.einsum, "nb,nkb->nk")
    )
    log_likelihoods = tf.reduce_logsumexp(log_joint, axis=1) - _compute_log_normalization(grid, magnitudes)
    # A row's attainable likelihood depends on its errors and on the size of its ratios.
    scales = tf.where(errors > 0, tf.sqrt(errors**2 + (0.1 * ratios) ** 2), 1.0)[:, 1:]
    outlier_levels = -tf.reduce_sum(tf.math.log(scales), axis=1) - OUTLIER_LOG_LIKELIHOOD_DEFICIT
    loss = -tf.reduce_sum(weights * tnp.logaddexp(log_likelihoods, outlier_levels))
    gradients = tf.gradients(loss, list(parameters.values()), unconnected_gradients="zero")
    return dict(zip(parameters, gradients, strict=True))


@tf.function(autograph=False)
def _evaluate_grid(parameters: Parameters, response: Tensor) -> PopulationGrid:
    return evaluate_population(tnp, parameters, response)


@tf.function(autograph=False)
def _compute_grid_log_joint(noise: Parameters, grid: PopulationGrid, photometry: tuple[Tensor, ...]) -> Tensor:
    """Compute ln of the counts times the likelihood, summed over the components, shape (rows, nodes of `grid`)."""
    magnitudes, ratios, errors = photometry
    flux_ratios, coefficients = (tf.reshape(values, [-1, *values.shape[2:]]) for values in grid)
    log_joint = compute_log_counts(tnp, coefficients, magnitudes[:, None]) + _compute_flux_log_likelihood(
        noise, flux_ratios, ratios, errors, functools.partial(tf.matmul, transpose_b=True)
    )
    return tf.reduce_logsumexp(tf.reshape(log_joint, [-1, *grid.flux_ratios.shape[:2]]), axis=2)


def _get_photometry(sample: FluxRatioSample) -> tuple[Array, ...]:
    return sample.magnitudes, sample.ratios, sample.ratio_errors


def compute_gradients(parameters: Parameters, response: Any, sample: FluxRatioSample) -> Parameters:
    """Compute the gradient of the mean of −ln p(ζ, flux ratios | magnitude).

    Parameters
    ----------
    parameters, response
        As for `evaluate_population`.
    sample
        Galaxies with redshifts.
    """
    weights = np.full(len(sample), 1 / len(sample), np.float32)
    gradients = _compute_gradients(
        parameters, response, _get_photometry(sample), find_interpolation_nodes(sample.zeta), weights
    )
    return {name: np.nan_to_num(gradient.numpy(), posinf=0, neginf=0) for name, gradient in gradients.items()}


def compute_log_joint(
    parameters: Parameters, response: Any, sample: FluxRatioSample, node_slices: Sequence[slice] = ALTERNATE_NODES
) -> Array:
    """Compute ln p(redshift node, flux ratios | magnitude), shape (rows, nodes).

    Parameters
    ----------
    parameters, response
        As for `evaluate_population`.
    sample
        The galaxies. Their redshifts are not read.
    node_slices
        The nodes to evaluate. The others get −inf.
    """
    grid, log_joint = _evaluate_grid(parameters, response), np.full((len(sample), len(ZETA_NODES)), -np.inf, np.float32)
    noise = {name: parameters[name] for name in ("log_floor", "log_error_scale")}
    for nodes in node_slices:
        subgrid = PopulationGrid(*(values[nodes] for values in grid))
        for rows in iterate_slices(len(sample), POSTERIOR_BATCH_SIZE):
            indices = np.arange(len(sample))[rows]
            batch = _get_photometry(sample[np.resize(indices, POSTERIOR_BATCH_SIZE)])  # One shape is traced.
            log_joint[rows, nodes] = _compute_grid_log_joint(noise, subgrid, batch).numpy()[: len(indices)]
    return np.asarray(
        log_joint + LOG_ZETA_WIDTHS - _compute_log_normalization(grid, sample.magnitudes).numpy()[:, None]
    )


def compute_log_marginal(parameters: Parameters, response: Any, sample: FluxRatioSample) -> Array:
    """Compute ln p(flux ratios | magnitude), shape (rows,), on half of the nodes, or on one for stars.

    Parameters
    ----------
    parameters, response, sample
        As for `compute_log_joint`.
    """
    nodes = ALTERNATE_NODES[0] if "m_star" in parameters else slice(1)
    log_node_fraction = logsumexp(LOG_ZETA_WIDTHS[nodes]) - logsumexp(LOG_ZETA_WIDTHS)
    return np.asarray(logsumexp(compute_log_joint(parameters, response, sample, [nodes]), axis=1) - log_node_fraction)
