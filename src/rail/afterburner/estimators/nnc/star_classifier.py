"""Star-galaxy classification, trained on the stars in the training file."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import expit

from rail.afterburner.networks.inputs import build_colour_features
from rail.afterburner.networks.layers import InputScaler, LayerBuilder, Tensor, TrainedNetwork, add_dense_stack
from rail.afterburner.networks.tasks import TrainingSchedule, TrainingTask, compute_binary_cross_entropy
from rail.afterburner.networks.trainer import train_ensemble
from rail.afterburner.photometry.extra_features import ExtraFeatureTransformer
from rail.afterburner.photometry.features import LinearFeatures
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.locus import ImputedPhotometry
from rail.afterburner.training.preprocessor import PreprocessedBatch, Preprocessor
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.metrics import compute_roc_curve
from rail.afterburner.utils.progress import log

STAR_CLASSIFIER_FOLD_COUNT = 4
STAR_CLASSIFIER_HIDDEN_LAYERS = (32, 32)
MAX_STAR_CLASSIFIER_GALAXIES = 10_000
STAR_CLASSIFIER_STEP_COUNT, STAR_CLASSIFIER_BATCH_SIZE = 1500, 128
# AUC at fixed magnitude. Failed spectra with a placeholder redshift of 0 score below it, so are not treated as stars.
MIN_STAR_CLASSIFIER_AUC = 0.85
AUC_MAGNITUDE_BIN_COUNT = 5


def build_star_network(layers: LayerBuilder, x: Tensor) -> Tensor:
    """Build the network that maps an object's features to the logit that it is a star.

    Parameters
    ----------
    layers
        The builder that creates or supplies the layers.
    x
        The scaled features, shape (rows, features).
    """
    return layers.add_dense("output", add_dense_stack(layers, "hidden", x, STAR_CLASSIFIER_HIDDEN_LAYERS, "silu"), 1)


@dataclass(frozen=True)
class StarGalaxyClassifier:
    """A cross-fitted classifier with one network per fold.

    The hash of an object's magnitudes determines its fold, so no object is scored by a network that was trained on it.

    Attributes
    ----------
    extra_features
        The transformer of all extra features, including those that are uninformative about redshift.
    """

    features: LinearFeatures
    extra_features: ExtraFeatureTransformer | None
    scaler: InputScaler
    networks: tuple[TrainedNetwork, ...]

    @classmethod
    def fit(cls, training_set: TrainingSet, preprocessor: Preprocessor, rng: np.random.Generator) -> Self | None:
        """Train the classifier.

        Parameters
        ----------
        training_set
            The training galaxies and stars.
        preprocessor
            Supplies the bands and the colour locus for imputation.
        rng
            The generator for fitting the extra features and training the networks.

        Returns
        -------
        classifier
            None if the training file has no stars, or if the AUC is below `MIN_STAR_CLASSIFIER_AUC`.
        """
        if (stars := training_set.stars) is None:
            return None
        rows = np.flatnonzero(training_set.calibration_mask)[:MAX_STAR_CLASSIFIER_GALAXIES]
        objects = Galaxies.concatenate_photometry([stars.objects, training_set.galaxies[rows]])
        hashes = np.append(stars.magnitude_hashes, training_set.photometry.fingerprints.magnitude_hashes[rows])
        is_star = np.arange(len(objects)) < len(stars.magnitude_hashes)
        imputed = preprocessor.locus.impute_photometry(preprocessor.bands.clean_photometry(objects))
        extra_transformer = ExtraFeatureTransformer.fit(
            objects.extra_features, imputed.average_draws(imputed.magnitudes), rng
        )
        imputed = extra_transformer.append_features(imputed, objects.extra_features) if extra_transformer else imputed
        features = build_colour_features(preprocessor.bands).append_extra_features(
            extra_transformer.names if extra_transformer else ()
        )
        scaler = InputScaler.fit(features(imputed.inputs))

        def build_examples(batch_rows: Array, rng: np.random.Generator | None) -> tuple[list[Array], list[Array]]:
            return [scaler(features(imputed.inputs[imputed.select_draw_indices(batch_rows, rng)]))], [
                is_star[batch_rows, None]
            ]

        weights = np.where(is_star, stars.star_to_galaxy_ratio * len(rows) / len(stars.magnitude_hashes), 1.0)
        task = TrainingTask(
            "star", build_star_network, compute_binary_cross_entropy, build_examples, weights / weights.mean()
        )
        schedule = TrainingSchedule(
            -(-STAR_CLASSIFIER_STEP_COUNT * STAR_CLASSIFIER_BATCH_SIZE // len(objects)),
            STAR_CLASSIFIER_BATCH_SIZE,
            0.01,
            weight_decay=0.05,
        )
        in_bag_mask = _assign_folds(hashes)[:, None] != np.arange(STAR_CLASSIFIER_FOLD_COUNT)
        classifier = cls(
            features,
            extra_transformer,
            scaler,
            train_ensemble(task, [schedule] * STAR_CLASSIFIER_FOLD_COUNT, in_bag_mask, rng),
        )

        magnitudes = imputed.average_draws(imputed.magnitudes)[:, preprocessor.bands.reference_index]
        auc = _compute_magnitude_binned_auc(classifier._predict_out_of_fold(imputed, hashes), is_star, magnitudes)
        if auc < MIN_STAR_CLASSIFIER_AUC:
            log.warning("The rows at redshift 0 do not look like stars (AUC %.2f), so no star classifier is used.", auc)
            return None
        log.info("Trained the star classifier on %s stars (AUC %.3f)", f"{len(stars.magnitude_hashes):,}", auc)
        return classifier

    def predict_star_probability(self, preprocessed: PreprocessedBatch) -> Array:
        """Predict the probability that each object is a star, with the training file's star fraction as prior.

        Parameters
        ----------
        preprocessed
            The preprocessed photometry of the objects.
        """
        imputed = preprocessed.imputed
        if self.extra_features is not None:
            imputed = self.extra_features.append_features(imputed, preprocessed.galaxies.extra_features)
        # Galaxies with excess noise scatter onto the stellar locus more often than the training galaxies do.
        return self._predict_out_of_fold(imputed, preprocessed.magnitude_hashes) * (
            1 - preprocessed.excess_noise_weight
        )

    def _predict_out_of_fold(self, imputed: ImputedPhotometry, hashes: Array) -> Array:
        scaled_features = self.scaler(self.features(imputed.inputs if self.extra_features else imputed.magnitudes))
        folds, logits = imputed.repeat_per_draw(_assign_folds(hashes)), np.zeros(len(scaled_features))
        for fold in np.unique(folds):
            logits[folds == fold] = self.networks[fold].predict(build_star_network, scaled_features[folds == fold])[
                :, 0
            ]
        return imputed.average_draws(expit(logits))


def _assign_folds(hashes: Array) -> Array:
    return (hashes % np.uint64(STAR_CLASSIFIER_FOLD_COUNT)).astype(int)


def _compute_magnitude_binned_auc(probability: Array, is_star: Array, magnitudes: Array) -> float:
    """Compute the mean area under the ROC curve over magnitude bins that hold equal numbers of stars."""
    bin_indices = np.searchsorted(
        np.quantile(magnitudes[is_star], np.arange(1, AUC_MAGNITUDE_BIN_COUNT) / AUC_MAGNITUDE_BIN_COUNT), magnitudes
    )
    two_class_bin_masks = [
        bin_indices == index
        for index in range(AUC_MAGNITUDE_BIN_COUNT)
        if len(np.unique(is_star[bin_indices == index])) == 2
    ]
    return (
        float(
            np.mean(
                [compute_roc_curve(probability[bin_mask], is_star[bin_mask]).auc for bin_mask in two_class_bin_masks]
            )
        )
        if two_class_bin_masks
        else 1.0
    )
