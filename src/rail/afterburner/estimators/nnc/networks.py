"""The NNC's networks, and their inputs."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.estimators.nnc.options import NNCOptions
from rail.afterburner.networks.inputs import compute_pdf_shape_features
from rail.afterburner.networks.layers import (
    Architecture,
    InputScaler,
    LayerBuilder,
    Tensor,
    TrainedNetwork,
    add_dense_stack,
    average_member_outputs,
    predict_members,
)
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.pdfs.point_estimates import compute_min_risk_redshifts
from rail.afterburner.photometry.features import LinearFeatures
from rail.afterburner.photometry.locus import ImputedPhotometry
from rail.afterburner.utils.arrays import Array


def build_nnc_architecture(options: NNCOptions, output_count: int) -> Architecture:
    """Build the network architecture that the classifier and the regressor share.

    Parameters
    ----------
    options
        The hidden layers and the activation. With `calibrate`, the output layer is initialized to zero.
    output_count
        The number of output logits or redshift corrections.
    """

    def build_network(layers: LayerBuilder, x: Tensor) -> Tensor:
        hidden = add_dense_stack(layers, "hidden", x, options.hidden_layers, options.activation)
        return layers.add_dense("output", hidden, output_count, zeros=options.calibrate)

    return build_network


@dataclass(frozen=True)
class NNCInputs:
    """The inputs of the networks for a batch of galaxies.

    Attributes
    ----------
    zphot
        The point estimate of each galaxy, shape (galaxies,).
    feature_matrix
        The unscaled features, with one row per draw of the photometry.
    """

    imputed: ImputedPhotometry
    pdfs: Pdfs
    zphot: Array
    feature_matrix: Array

    @classmethod
    def from_pdfs(cls, imputed: ImputedPhotometry, pdfs: Pdfs, features: LinearFeatures, options: NNCOptions) -> Self:
        """Build the inputs. The summaries are computed from the PDFs, so that any estimator's PDFs can be used.

        Parameters
        ----------
        imputed
            The imputed photometry of the galaxies.
        pdfs
            The input PDFs, one per galaxy.
        features
            The photometric features to compute.
        options
            The choice of point estimate and optional features.
        """
        summaries = pdfs.compute_summaries(options)
        zphot = (
            compute_min_risk_redshifts(pdfs, summaries)
            if options.point_estimate == "best"
            else summaries[options.point_estimate]
        )
        pdf_features = [summaries[name] for name in ("zmean", "zsigma", "zconf")]
        if options.pdf_shape:
            pdf_features.append(compute_pdf_shape_features(pdfs, zphot))
        feature_blocks = [features(imputed.inputs), imputed.repeat_per_draw(np.column_stack(pdf_features))]
        if options.errors:
            feature_blocks.append(np.log(imputed.errors))
        return cls(imputed, pdfs, zphot.astype(np.float32), np.hstack(feature_blocks, dtype=np.float32))


@dataclass(frozen=True)
class NetworkEnsemble:
    """Networks that share one input scaler."""

    scaler: InputScaler
    networks: tuple[TrainedNetwork, ...]

    def predict_outputs(self, architecture: Architecture, feature_matrix: Array) -> list[Array]:
        """Return the output of each network, shape (rows, outputs).

        Parameters
        ----------
        architecture
            The architecture that the networks were trained with.
        feature_matrix
            The unscaled features, shape (rows, features).
        """
        return predict_members(self.networks, architecture, self.scaler(feature_matrix))


@dataclass(frozen=True)
class CandidateRedshifts:
    """The point estimates that the classifier scores.

    Attributes
    ----------
    zphot
        The candidates, shape (galaxies, 1), or (galaxies, 2) with a regressor.
    pdf_probability
        The inlier probability of each candidate under the input PDF, with the shape of `zphot`.
    feature_matrix
        The classifier's unscaled features, with one row per draw of the photometry.
    """

    zphot: Array
    pdf_probability: Array
    feature_matrix: Array

    @classmethod
    def from_inputs(
        cls, nnc_inputs: NNCInputs, regressor: NetworkEnsemble | None, out_of_bag_mask: Array, options: NNCOptions
    ) -> Self:
        """Build the candidates: the PDF's point estimate and, with a regressor, the corrected estimate.

        Parameters
        ----------
        nnc_inputs
            The features, PDFs and point estimates of the galaxies.
        regressor
            The ensemble that predicts the residual zphot − z, or None.
        out_of_bag_mask
            True where a network was not trained on a galaxy, shape (galaxies, networks).
        options
            The architecture and the outlier `boundary`.
        """
        imputed, zphot, feature_matrix = nnc_inputs.imputed, nnc_inputs.zphot[:, None], nnc_inputs.feature_matrix
        if regressor is not None:
            residuals = average_member_outputs(
                regressor.predict_outputs(build_nnc_architecture(options, 1), feature_matrix),
                imputed.repeat_per_draw(out_of_bag_mask),
            )
            corrected = (zphot - imputed.average_draws(residuals)).clip(min=0)
            zphot, feature_matrix = (
                np.hstack([zphot, corrected]),
                np.hstack([feature_matrix, imputed.repeat_per_draw(corrected)]),
            )
        return cls(zphot, nnc_inputs.pdfs.compute_inlier_probability(zphot, options.boundary), feature_matrix)
