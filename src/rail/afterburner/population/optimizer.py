"""The maximum a posteriori fit of a population to catalogues. Only the training process imports this module."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import tensorflow as tf
from scipy.special import softmax

from rail.afterburner.population.grids import ZETA_NODES
from rail.afterburner.population.likelihood import ALTERNATE_NODES, compute_gradients, compute_log_joint
from rail.afterburner.population.parameters import Parameters
from rail.afterburner.population.sample import FluxRatioSample, ObservedCatalogue

UNLABELLED_BATCH_SIZE, REDSHIFT_DRAW_COUNT = 128, 3  # Galaxies without redshifts, and the draws for each.
GRADIENT_BATCH_SIZE = REDSHIFT_DRAW_COUNT * UNLABELLED_BATCH_SIZE
ADAM_DECAY_RATES = (0.8, 0.99)


@dataclass(frozen=True)
class ParameterBlock:
    """Parameters with independent Gaussian priors, of means `prior_means` and widths `scale` × `prior_sigmas`.

    A parameter that is absent from `prior_sigmas` is fixed. `deviations` are the current values, in prior widths.
    """

    prior_means: Parameters
    prior_sigmas: Mapping[str, float]
    scale: float = 1.0
    deviations: Parameters | None = None

    @property
    def values(self) -> Parameters:
        """The current value of each parameter."""
        return self.prior_means | {
            name: (self.prior_means[name] + self.scale * self.prior_sigmas[name] * deviation).astype(np.float32)
            for name, deviation in (self.deviations or {}).items()
        }

    def rescale_prior(self, scale: float) -> "ParameterBlock":
        """Return this block with the same values and another prior.

        Parameters
        ----------
        scale
            The new factor of `prior_sigmas`.
        """
        deviations = {name: values * self.scale / scale for name, values in (self.deviations or {}).items()}
        return replace(self, scale=scale, deviations=deviations)


@dataclass(frozen=True)
class LikelihoodTerm:
    """One catalogue's term of the likelihood.

    Attributes
    ----------
    catalogue
        Its galaxies, either all with redshifts or all without.
    block_names
        The blocks of its population, calibration and selection.
    effective_row_count
        The weight of its mean log-likelihood against the priors.
    """

    catalogue: ObservedCatalogue
    block_names: Sequence[str]
    effective_row_count: float

    def gather_parameters(self, blocks: Mapping[str, ParameterBlock]) -> Parameters:
        """Return this catalogue's parameters. Those of one name in several blocks are summed.

        Parameters
        ----------
        blocks
            The parameters by block name.
        """
        parameters: Parameters = {}
        for key in self.block_names:
            parameters |= {name: values + parameters.get(name, 0) for name, values in blocks[key].values.items()}
        return parameters


def maximize_posterior(
    blocks: Mapping[str, ParameterBlock],
    terms: Sequence[LikelihoodTerm],
    step_count: int,
    learning_rate: float,
    rng: np.random.Generator,
    is_one_term_per_step: bool = False,
) -> dict[str, ParameterBlock]:
    """Run Adam with a cosine schedule, and return the fitted blocks.

    Parameters
    ----------
    blocks
        The parameters by block name.
    terms
        The catalogues.
    step_count, learning_rate
        The number of steps, and the initial step size in prior widths.
    rng
        Draws the batches.
    is_one_term_per_step
        Whether each step uses one catalogue, drawn by its weight, instead of all.
    """
    deviations = {
        key: {
            name: (block.deviations or {}).get(name, np.zeros_like(block.prior_means[name])).copy()
            for name in block.prior_sigmas
        }
        for key, block in blocks.items()
    }
    blocks = {key: replace(block, deviations=deviations[key]) for key, block in blocks.items()}
    moments = {(key, name): np.zeros((2, *values.shape)) for key in blocks for name, values in deviations[key].items()}
    weights = np.array([term.effective_row_count for term in terms])
    responses = [tf.constant(term.catalogue.response) for term in terms]
    for step in range(1, step_count + 1):
        gradients = {(key, name): deviations[key][name].astype(float) for key, name in moments}  # Those of the priors.
        step_weights = weights.sum() * rng.multinomial(1, weights / weights.sum()) if is_one_term_per_step else weights
        for index in np.flatnonzero(step_weights).tolist():
            parameters = terms[index].gather_parameters(blocks)
            batch = _draw_batch(terms[index].catalogue.sample, parameters, responses[index], rng)
            term_gradients = compute_gradients(parameters, responses[index], batch)
            for key in terms[index].block_names:
                for name, sigma in blocks[key].prior_sigmas.items():
                    gradients[key, name] += step_weights[index] * blocks[key].scale * sigma * term_gradients[name]
        step_size = learning_rate * (1 + np.cos(np.pi * (step - 0.5) / step_count)) / 2
        for (key, name), gradient in gradients.items():
            estimates = []
            for power, (moment, decay) in enumerate(zip(moments[key, name], ADAM_DECAY_RATES, strict=True), 1):
                moment += (1 - decay) * (gradient**power - moment)
                estimates.append(moment / (1 - decay**step))
            deviations[key][name] -= step_size * estimates[0] / (np.sqrt(estimates[1]) + 1e-6)
    return dict(blocks)


def _draw_batch(
    sample: FluxRatioSample, parameters: Parameters, response: tf.Tensor, rng: np.random.Generator
) -> FluxRatioSample:
    """Draw rows with redshifts. Unknown redshifts are drawn from their posteriors.

    By Fisher's identity, the gradient at those draws is an unbiased estimate of the marginal likelihood's.
    """
    if np.isfinite(sample.zeta[0]):
        return sample[np.resize(rng.permutation(len(sample)), GRADIENT_BATCH_SIZE)]
    batch = sample[np.resize(rng.permutation(len(sample)), UNLABELLED_BATCH_SIZE)]
    cdfs = softmax(compute_log_joint(parameters, response, batch, [ALTERNATE_NODES[rng.integers(2)]]), axis=1).cumsum(
        axis=1
    )
    levels = (np.arange(REDSHIFT_DRAW_COUNT)[:, None] + rng.random(len(batch))) / REDSHIFT_DRAW_COUNT
    nodes = (cdfs[:, :-1] < levels[..., None]).sum(axis=2)
    return replace(batch[np.tile(np.arange(len(batch)), REDSHIFT_DRAW_COUNT)], zeta=ZETA_NODES[nodes.ravel()])
