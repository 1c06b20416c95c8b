"""NezNet: the probability that a galaxy and its angular neighbour are at the same redshift (Tosone et al. 2023)."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from rail.afterburner.estimators.base import PredictionBatch
from rail.afterburner.estimators.neighbours.model import TrainedNeighbourMethod
from rail.afterburner.estimators.neighbours.options import NezNetOptions
from rail.afterburner.estimators.neighbours.pairs import (
    NeighbourPairs,
    SkyGalaxies,
    SpectroscopicNeighbourIndex,
    compute_companion_counts,
    flag_far_from_spectra,
    stack_pair_inputs,
)
from rail.afterburner.flags import UNUSABLE_FLAGS, Flag
from rail.afterburner.networks.layers import (
    Architecture,
    InputScaler,
    LayerBuilder,
    Tensor,
    TrainedNetwork,
    add_dense_stack,
)
from rail.afterburner.photometry.features import LinearFeatures
from rail.afterburner.selection.cuts import ConfidenceCut, CutOptions, choose_cut
from rail.afterburner.utils.arrays import Array, Columns, TableScan
from rail.afterburner.utils.metrics import compute_roc_curve

ANGULAR_INPUT_NAMES = {"none": (), "separation": ("separation",), "offsets": ("RA offset", "Dec offset")}
NEZNET_COMPANION_BANDWIDTHS = (0.005, 0.05)


def build_neznet_architecture(options: NezNetOptions) -> Architecture:
    """Build the network that maps a target node and its neighbour nodes to pair logits.

    The nodes have shapes (targets, 1, inputs) and (targets, neighbours, inputs).

    Parameters
    ----------
    options
        The `architecture` and the layer widths, `units` and `target_layers`.
    """

    def compute_pair_logits(layers: LayerBuilder, target: Tensor, neighbours: Tensor) -> Tensor:
        nodes = [layers.add_dense("node", node, options.units, "relu") for node in (target, neighbours)]
        if options.target_layers:
            # The target's redshift is the main unknown, and these layers are cheap: they run per target, not per pair.
            target_hidden = add_dense_stack(layers, "target", target, options.target_layers, "silu")
            nodes[0] = nodes[0] + layers.add_dense("summary", target_hidden, options.units)
        target_message, neighbour_message = (layers.add_dense("own", node, options.units) for node in nodes)
        if options.architecture == "edge_conv":
            # h(xᵢ, xⱼ − xᵢ) as (A xᵢ − B xᵢ) + B xⱼ, so that the target's term is computed once.
            target_projection, neighbour_projection = (
                layers.add_dense("difference", node, options.units) for node in nodes
            )
            target_message, neighbour_message = (
                target_message - target_projection + neighbour_projection,
                neighbour_message - neighbour_projection + target_projection,
            )
        pooled = layers.add_activation(target_message, "relu") + layers.add_activation(neighbour_message, "relu")
        return layers.add_dense("output", layers.add_dense("pair", pooled, options.units, "relu"), 1)

    return compute_pair_logits


@dataclass(frozen=True, eq=False)
class NezNetNodeEncoder:
    """Encodes the target node and the neighbour node of each pair.

    Attributes
    ----------
    search_radius_arcsec
        The median separation of the farthest neighbour in training. Angular inputs are divided by it.
    """

    features: LinearFeatures
    scaler: InputScaler
    search_radius_arcsec: float

    def get_input_names(self, options: NezNetOptions) -> tuple[str, ...]:
        """Return the name of each node input.

        Parameters
        ----------
        options
            The `angular_input` and `clustering` settings, which add inputs.
        """
        companion_names = tuple(
            f"companions within {bandwidth}" for bandwidth in NEZNET_COMPANION_BANDWIDTHS if options.clustering
        )
        return (*self.features.names, "redshift", *ANGULAR_INPUT_NAMES[options.angular_input], *companion_names)

    def __call__(
        self, targets: SkyGalaxies, spectra: SpectroscopicNeighbourIndex, pairs: NeighbourPairs, options: NezNetOptions
    ) -> list[Array]:
        """Encode the nodes. A target node has its photometry, and zeros for the inputs that only neighbours have.

        Parameters
        ----------
        targets, spectra, pairs
            The target galaxies, the spectroscopic sample, and each target's neighbours in it.
        options
            The `angular_input` and `clustering` settings, which add inputs.

        Returns
        -------
        nodes
            The target nodes, shape (targets, 1, inputs), and the neighbour nodes, shape (targets, neighbours, inputs).
        """
        pair_inputs = [spectra.redshift[pairs.neighbour_indices]]
        if options.angular_input != "none":
            angles = (
                [pairs.separation]
                if options.angular_input == "separation"
                else spectra.compute_tangent_offsets(targets, pairs)
            )
            pair_inputs += [(angle / self.search_radius_arcsec).clip(-2, 2) for angle in angles]
        if options.clustering:
            pair_inputs += [
                np.log1p(count)
                for count in compute_companion_counts(spectra, pairs, NEZNET_COMPANION_BANDWIDTHS, pairs.is_valid)
            ]
        target_node = np.pad(self.encode_photometry(targets.magnitudes), ((0, 0), (0, len(pair_inputs))))
        return [
            target_node[:, None],
            stack_pair_inputs([*spectra.gather_features(self.encode_photometry, pairs), *pair_inputs]),
        ]

    def encode_photometry(self, magnitudes: Array) -> Array:
        """Return the scaled photometric features, shape (rows, features).

        Parameters
        ----------
        magnitudes
            The magnitudes followed by any extra features, as in `SkyGalaxies.magnitudes`.
        """
        return self.scaler(self.features(magnitudes))


@dataclass(frozen=True, repr=False, eq=False)
class TrainedNezNet(TrainedNeighbourMethod):
    """The NezNet ensemble and its confidence threshold.

    Attributes
    ----------
    threshold
        The optimal threshold of the ROC curve of the held-out training targets.
    held_out_confidence, held_out_is_physical
        The probability of each training target's most probable pair, and whether that pair is physical.
    """

    kind = "NezNet"

    options: NezNetOptions
    node_encoder: NezNetNodeEncoder
    networks: tuple[TrainedNetwork, ...]
    threshold: float
    held_out_confidence: Array
    held_out_is_physical: Array

    def predict_batch(self, batch: PredictionBatch) -> Columns:
        return self.classify_targets(SkyGalaxies.from_galaxies(batch.galaxies, self.preprocessor), batch.spectra_index)

    def choose_cut(self, options: CutOptions, scan: TableScan) -> tuple[ConfidenceCut, dict[str, float]]:
        cut = choose_cut(options, scan, self.threshold, UNUSABLE_FLAGS | Flag.BAD_POSITION)
        return cut, {"threshold": cut.threshold, "delta_z": self.options.delta_z}

    def predict_pair_probabilities(
        self, targets: SkyGalaxies, spectra: SpectroscopicNeighbourIndex
    ) -> tuple[NeighbourPairs, Array, Array]:
        """Predict the probability that each pair is physical, averaging the logits of out-of-bag networks.

        Parameters
        ----------
        targets, spectra
            The target galaxies, and the spectroscopic sample to search for neighbours.

        Returns
        -------
        pairs
            Each target's neighbours.
        probabilities
            Shape (targets, neighbours). 0 for an invalid pair.
        training_flags
            `Flag.TRAINING_ROW` for the targets that are training rows, shape (targets,).
        """
        pairs = spectra.find_nearest(targets, self.options.n_neighbours)
        out_of_bag_mask, training_flags = self.get_out_of_bag_mask_and_flags(targets)
        out_of_bag_mask &= np.cumsum(out_of_bag_mask, axis=1) <= self.options.n_averaged
        inputs = self.node_encoder(targets, spectra, pairs, self.options)
        logit_sum = np.zeros(pairs.neighbour_indices.shape)
        for network, is_out_of_bag in zip(self.networks, out_of_bag_mask.T, strict=True):
            if not is_out_of_bag.any():
                continue
            rows = slice(None) if is_out_of_bag.all() else is_out_of_bag
            logit_sum[rows] += network.predict(build_neznet_architecture(self.options), *(x[rows] for x in inputs))[
                ..., 0
            ]
        return pairs, expit(logit_sum / out_of_bag_mask.sum(axis=1, keepdims=True)) * pairs.is_valid, training_flags

    def classify_targets(self, targets: SkyGalaxies, spectra: SpectroscopicNeighbourIndex) -> Columns:
        """Return the output columns for each target's most probable pair.

        A target without a pair, or without photometry, has confidence 0.

        Parameters
        ----------
        targets, spectra
            The target galaxies, and the spectroscopic sample to search for neighbours.
        """
        pairs, probabilities, training_flags = self.predict_pair_probabilities(targets, spectra)
        best_pair = np.arange(len(targets)), probabilities.argmax(axis=1)
        has_pair = pairs.is_valid[best_pair] & ~Flag.NO_PHOTOMETRY.is_set(targets.flags)
        neighbour_indices, missing_id = (
            pairs.neighbour_indices[best_pair],
            b"" if spectra.ids.dtype.kind == "S" else np.array(-1).astype(spectra.ids.dtype),
        )
        flags = (
            targets.flags
            | flag_far_from_spectra(targets, pairs, self.node_encoder.search_radius_arcsec)
            | training_flags
        )
        return {
            "confidence": probabilities[best_pair] * targets.in_distribution_weight,
            "z_neighbour": np.where(has_pair, spectra.redshift[neighbour_indices], np.float32(np.nan)),
            "neighbour_id": np.where(has_pair, spectra.ids[neighbour_indices], missing_id),
            "separation": np.where(has_pair, pairs.separation[best_pair], np.float32(np.nan)),
            "flags": flags,
        }

    def format_summary_lines(self) -> list[str]:
        roc = compute_roc_curve(self.held_out_confidence, self.held_out_is_physical)
        return [
            f"{self.options.n_neighbours} neighbours within about {self.node_encoder.search_radius_arcsec:.0f} arcsec, "
            f"Δz {self.options.delta_z}",
            f"held out: AUC {roc.auc:.3f}, threshold {self.threshold:.3f}, "
            f"which keeps {np.mean(self.held_out_confidence >= self.threshold):.0%}",
        ]
