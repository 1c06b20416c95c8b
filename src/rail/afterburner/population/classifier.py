"""A network that gives the population's likelihood of being a galaxy, a star or a quasar."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rail.afterburner.adaptation.class_prior import CLASS_COUNT, SIZE_FEATURE, ClassEvidence
from rail.afterburner.networks.layers import (
    InputScaler,
    LayerBuilder,
    Tensor,
    TrainedNetwork,
    add_dense_stack,
    predict_members,
)
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.population.encoder import FluxEncoder, select_bands

CLASSIFIER_HIDDEN_LAYERS = (48, 32, 32)
CLASS_TRAINING_FRACTIONS = (0.6, 0.2, 0.2)  # Of the simulated objects. They are divided out of the result.


def build_class_network(layers: LayerBuilder, x: Tensor) -> Tensor:
    """Build the network that maps an object's features to the logit of each class.

    Parameters
    ----------
    layers, x
        The builder that creates or supplies the layers, and the scaled features.
    """
    return layers.add_dense(
        "output", add_dense_stack(layers, "hidden", x, CLASSIFIER_HIDDEN_LAYERS, "silu"), CLASS_COUNT
    )


@dataclass(frozen=True)
class ObjectClassifier:
    """A network trained on the three classes, simulated in `bands` with the magnitudes and the noise of one survey."""

    bands: tuple[str, ...]
    encoder: FluxEncoder
    scaler: InputScaler
    network: TrainedNetwork

    def evaluate_classes(self, bands: Sequence[str], objects: Galaxies) -> ClassEvidence:
        """Compute the evidence for each object's class.

        Parameters
        ----------
        bands, objects
            The names of the bands, and objects on the training set's zero points.
        """
        inputs = self.encoder.encode_galaxies(select_bands(objects, bands, self.bands), np.zeros(len(objects)))
        (logits,) = predict_members([self.network], build_class_network, self.scaler(inputs))
        features = {"has_unobserved_band": np.isnan(objects.flux).any(axis=1).astype(float)}  # Stars saturate first.
        features |= {} if objects.sizes is None else {SIZE_FEATURE: objects.sizes}
        return ClassEvidence(logits - np.log(CLASS_TRAINING_FRACTIONS), inputs[:, 0], features)
