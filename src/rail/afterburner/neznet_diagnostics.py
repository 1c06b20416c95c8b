"""The NezNet paper's diagnostics. Catalogues here are dicts of arrays with `redshift`, `ra` and `dec`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from rail.afterburner.estimators.neighbours.neznet import build_neznet_architecture
from rail.afterburner.io.settings import Settings
from rail.afterburner.utils.arrays import Array, Columns, take_rows
from rail.afterburner.utils.metrics import (
    RocCurve,
    compute_point_metrics,
    compute_roc_curve,
    is_physical_pair,
    select_top_fraction,
)
from rail.afterburner.workflow.models import NezNetModel
from rail.afterburner.workflow.task import PredictionTask
from rail.afterburner.workflow.training import fit

MAX_GRADIENT_TARGETS = 500
FINITE_DIFFERENCE_STEP = 0.01


@dataclass(frozen=True)
class NezNetTrial:
    """A leave-one-out evaluation of a model on a field that serves as its own spectroscopic sample.

    Attributes
    ----------
    scores
        The model's output columns, with one row for each target.
    redshift
        The targets' true redshifts.
    """

    model: NezNetModel
    scores: Columns
    redshift: Array

    @property
    def roc(self) -> RocCurve:
        """The ROC curve for classifying each target's highest-scoring pair as physical."""
        is_physical = is_physical_pair(self.redshift, self.scores["z_neighbour"], self.model.options.delta_z)
        return compute_roc_curve(self.scores["confidence"], is_physical)

    def accuracy(self, zphot: Array | None = None, keep: float | None = None) -> dict[str, float]:
        """Compute the paper's point metrics on the retained targets.

        Parameters
        ----------
        zphot
            The point estimates, of shape (n_targets,). If None, the redshift of each target's best neighbour.
        keep
            The fraction of targets to retain, in descending order of confidence. If None, the `selected` targets.
        """
        rows = (
            np.flatnonzero(self.scores["selected"])
            if keep is None
            else select_top_fraction(self.scores["confidence"], keep)
        )
        estimate, truth = (self.scores["z_neighbour"] if zphot is None else zphot)[rows], self.redshift[rows]
        scores, offsets = compute_point_metrics(estimate, truth), estimate - truth
        paper_metrics = {
            "kept": len(rows) / len(self.redshift),
            "bias": offsets.mean(),
            "absolute_bias": np.abs(offsets).mean(),
        }
        return {name: float(value) for name, value in (scores | paper_metrics).items()}


def trial(train: Columns, test: Columns, **options: Any) -> NezNetTrial:
    """Train NezNet on one field, and evaluate it on another.

    Parameters
    ----------
    train, test
        The catalogues of the training field and the test field.
    **options
        Options of `NezNetInformer`.
    """
    model = fit(train, method="neznet", **{"progress": False} | options)
    return NezNetTrial(model, model.predict(test, spec=test, progress=False).columns, test["redshift"])


def scan(train: Columns, test: Columns, name: str, values: Iterable[Any], **options: Any) -> dict[Any, NezNetTrial]:
    """Run one trial for each value of an option, and return the trials by value.

    Parameters
    ----------
    train, test
        The catalogues of the training field and the test field.
    name
        The option to vary, such as `delta_z` or `n_neighbours`.
    values
        Its values.
    **options
        The other options of `NezNetInformer`.
    """
    return {value: trial(train, test, **options | {name: value}) for value in values}


def thinned(catalogue: Columns, share: float, rng: np.random.Generator) -> Columns:
    """Return a random subsample of a catalogue, which simulates sparser spectroscopy of the same field.

    Parameters
    ----------
    catalogue
        The field's catalogue.
    share
        The probability of retaining each galaxy.
    rng
        The random number generator.
    """
    return take_rows(catalogue, rng.random(len(catalogue["redshift"])) < share)


def shuffled(catalogue: Columns, rng: np.random.Generator) -> Columns:
    """Return a catalogue with its positions randomly permuted, as a control without clustering in redshift.

    Parameters
    ----------
    catalogue
        The field's catalogue.
    rng
        The random number generator.
    """
    permutation = rng.permutation(len(catalogue["redshift"]))
    return catalogue | {name: catalogue[name][permutation] for name in ("ra", "dec")}


def input_gradients(model: NezNetModel, field: Columns) -> dict[str, float]:
    """Compute the mean |∂ probability / ∂ input| over pairs, by central differences.

    Parameters
    ----------
    model
        The trained model.
    field
        The catalogue that supplies the neighbours and up to `MAX_GRADIENT_TARGETS` targets.

    Returns
    -------
    dict
        The mean for each input, with keys "target <input>" and "neighbour <input>".
    """
    spectra: Any = PredictionTask(model, field, Settings({}), spec=field).spectra_index
    targets = spectra.galaxies[:MAX_GRADIENT_TARGETS]
    pairs = spectra.find_nearest(targets, model.options.n_neighbours)
    inputs, names = (
        model.node_encoder(targets, spectra, pairs, model.options),
        model.node_encoder.get_input_names(model.options),
    )

    def predict_perturbed_probability(node_index: int, input_index: int, step: float) -> Array:
        perturbed_inputs = [values.copy() for values in inputs]
        perturbed_inputs[node_index][..., input_index] += step
        return expit(
            np.mean(
                [
                    network.predict(build_neznet_architecture(model.options), *perturbed_inputs)
                    for network in model.networks
                ],
                0,
            )
        )

    gradients = {}
    for node_index, (role, input_count) in enumerate(
        (("target", len(model.node_encoder.features)), ("neighbour", len(names)))
    ):
        for input_index, name in enumerate(names[:input_count]):
            central_difference = predict_perturbed_probability(
                node_index, input_index, FINITE_DIFFERENCE_STEP
            ) - predict_perturbed_probability(node_index, input_index, -FINITE_DIFFERENCE_STEP)
            gradients[f"{role} {name}"] = float(
                np.abs(central_difference[pairs.is_valid]).mean() / (2 * FINITE_DIFFERENCE_STEP)
            )
    return gradients
