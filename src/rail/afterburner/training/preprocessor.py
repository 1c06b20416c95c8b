"""The preprocessing state that a model stores from its training set, and its application to other galaxies."""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.class_prior import QUASAR, STAR
from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.adaptation.survey_comparison import TrainingDomain
from rail.afterburner.adaptation.thresholds import MAX_UNREPRESENTED_PROBABILITY
from rail.afterburner.flags import Flag
from rail.afterburner.identity.duplicate_matcher import GalaxyFingerprints
from rail.afterburner.identity.membership import TrainingRowIndex
from rail.afterburner.photometry.bands import Bands, Photometry, compute_fingerprints
from rail.afterburner.photometry.extra_features import ExtraFeatureTransformer
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.locus import ImputedPhotometry, LocusMixture
from rail.afterburner.population.classifier import ObjectClassifier
from rail.afterburner.training.excess_noise import TrainingNoiseModel
from rail.afterburner.training.stored_sample import StoredTrainingSample
from rail.afterburner.training.zero_point_corrector import ZeroPointCorrector
from rail.afterburner.utils.arrays import Array, Columns, check_model_consistency

CLASS_COLUMNS = ("p_star", "p_quasar")


@dataclass(frozen=True, eq=False)
class Preprocessor:
    """The bands, colour locus and row index of a training set. The methods of a chain share one instance.

    Attributes
    ----------
    noise_model, stored_sample
        None in a model of format 1, which therefore cannot be compared with a survey.
    adaptation
        The adaptation to the target survey, or None if the model is not adapted.
    extra_features
        The transformer of the extra features that passed feature selection, or None if there are none.
    classifier
        The population's classifier of stars and quasars, or None.
    """

    bands: Bands
    locus: LocusMixture
    training_row_index: TrainingRowIndex
    noise_model: TrainingNoiseModel | None = None
    stored_sample: StoredTrainingSample | None = None
    adaptation: Adaptation | None = None
    extra_features: ExtraFeatureTransformer | None = None
    classifier: ObjectClassifier | None = None

    def __post_init__(self) -> None:
        if self.stored_sample is not None:
            check_model_consistency(
                (self.stored_sample.training_row_indices < len(self.training_row_index)).all(), "training galaxies"
            )

    @property
    def extra_feature_names(self) -> tuple[str, ...]:
        """The names of the extra features that follow the magnitudes in `ImputedPhotometry.inputs`."""
        return self.extra_features.names if self.extra_features else ()

    def impute_missing_values(self, photometry: Photometry, galaxies: Galaxies) -> ImputedPhotometry:
        """Impute the missing magnitudes, and append the imputed extra features.

        Parameters
        ----------
        photometry
            The cleaned photometry of `galaxies`.
        galaxies
            The source of the extra features.
        """
        return self._append_extra_features(self.locus.impute_photometry(photometry), galaxies)

    def _append_extra_features(self, imputed: ImputedPhotometry, galaxies: Galaxies) -> ImputedPhotometry:
        return self.extra_features.append_features(imputed, galaxies.extra_features) if self.extra_features else imputed

    def restrict_training_rows(self, training_row_index: TrainingRowIndex) -> Self:
        """Return a copy for a model whose members were trained on a subset of the training rows.

        Parameters
        ----------
        training_row_index
            The index of that subset.
        """
        if self.stored_sample is None:
            return replace(self, training_row_index=training_row_index)
        stored_row_indices = training_row_index.find_indices_by_hash(
            self.training_row_index.magnitude_hashes[self.stored_sample.training_row_indices]
        )
        return replace(
            self,
            training_row_index=training_row_index,
            stored_sample=replace(self.stored_sample, training_row_indices=stored_row_indices),
        )

    @property
    def zero_point_corrector(self) -> ZeroPointCorrector:
        """The correction of any galaxies to the training set's zero points."""
        return ZeroPointCorrector(self.adaptation, self.training_row_index)

    def get_training_domain(self) -> TrainingDomain:
        """Return the stored training galaxies and their adaptation, for comparison with a survey."""
        stored = self.stored_sample
        assert stored is not None
        return TrainingDomain(
            self.bands.options.bands,
            stored.galaxies,
            stored.augmented_galaxies,
            self.adaptation,
            stored.importance_weights,
            stored.stars.objects if stored.stars else None,
            functools.partial(self.classifier.evaluate_classes, self.bands.options.bands) if self.classifier else None,
        )

    def transform(self, galaxies: Galaxies, training_row_indices: Array | None = None) -> "PreprocessedBatch":
        """Correct, flag, impute and denoise galaxies for any method that shares this preprocessor.

        Parameters
        ----------
        galaxies
            The galaxies to predict for.
        training_row_indices
            Each galaxy's index in `training_row_index`, or −1. By default they are looked up by fingerprint.
        """
        if self.adaptation is not None and (ignored_names := self.adaptation.ignored_features):
            features = {name: values for name, values in galaxies.extra_features.items() if name not in ignored_names}
            galaxies = replace(galaxies, extra_features=features)
        fingerprints = compute_fingerprints(galaxies)
        row_indices = (
            self.training_row_index.find_indices(fingerprints) if training_row_indices is None else training_row_indices
        )
        is_training_row = self._find_exact_matches(fingerprints, row_indices)
        corrected = unclipped = self.zero_point_corrector.correct_zero_points(galaxies, is_training_row)
        excess_noise_weight = np.zeros(len(row_indices), np.float32)
        population = self.adaptation and self.adaptation.unrepresented_population
        unrepresented_probability = (
            population.compute_probabilities(corrected) if population else np.zeros(len(galaxies))
        )
        is_unrepresented = unrepresented_probability > MAX_UNREPRESENTED_PROBABILITY
        flags, class_probabilities = self.bands.compute_flags(galaxies), None
        if self.classifier and (prior := self.adaptation and self.adaptation.class_prior):
            evidence = self.classifier.evaluate_classes(self.bands.options.bands, corrected)
            class_probabilities = prior.compute_probabilities(evidence)
            is_unrepresented |= prior.compute_contamination(class_probabilities) > MAX_UNREPRESENTED_PROBABILITY
            is_star = class_probabilities[:, STAR] > 0.5
            flags, is_unrepresented = flags | Flag.STAR.to_bitmask(is_star), is_unrepresented & ~is_star
        flags |= Flag.UNREPRESENTED.to_bitmask(is_unrepresented)
        if self.noise_model is not None:
            survey_noise_model = self.adaptation and self.adaptation.noise_model
            corrected, excess_noise_weight = self.noise_model.clip_errors_and_score_noise(
                corrected, survey_noise_model.depth_change_signs < 0 if survey_noise_model else np.array(False)
            )
        photometry = Photometry(*self.bands.compute_asinh_magnitudes(corrected), flags, fingerprints)
        imputed = denoised = self.locus.impute_photometry(photometry)
        if self.noise_model is not None and len(noisy_rows := np.flatnonzero(excess_noise_weight)):
            denoised = self.locus.denoise_photometry(
                imputed, noisy_rows, *self.noise_model.compute_excess_variance(corrected[noisy_rows], self.bands)
            )
            imputed = replace(imputed, in_distribution_weight=denoised.in_distribution_weight, flags=denoised.flags)
        imputed, denoised = (
            self._append_extra_features(imputed, galaxies),
            self._append_extra_features(denoised, galaxies),
        )
        return PreprocessedBatch(
            galaxies,
            unclipped,
            self,
            photometry,
            imputed,
            denoised,
            excess_noise_weight,
            row_indices,
            unrepresented_probability,
            class_probabilities,
        )

    def _find_exact_matches(self, fingerprints: GalaxyFingerprints, row_indices: Array) -> Array:
        """Return a mask of the galaxies whose magnitude hash equals that of their matched training row."""
        is_exact = row_indices >= 0
        is_exact[is_exact] = (
            fingerprints[is_exact].magnitude_hashes == self.training_row_index.magnitude_hashes[row_indices[is_exact]]
        )
        return is_exact


@dataclass(frozen=True)
class PreprocessedBatch:
    """The result of `Preprocessor.transform`.

    Attributes
    ----------
    galaxies, corrected
        The galaxies as given, and on the training set's zero points.
    photometry, imputed
        The photometry on the training set's zero points, before and after imputation.
    denoised
        `imputed` for methods that do not use errors: a galaxy with excess noise has draws of its denoised magnitudes.
    excess_noise_weight
        From 0 for a galaxy with the training set's noise level to 1 for one that is far noisier.
    training_row_indices
        Each galaxy's index in the preprocessor's `training_row_index`, or −1 if it is not a training row.
    unrepresented_probability
        The probability that each object belongs to the adaptation's `UnrepresentedPopulation`.
    class_probabilities
        Those of being a galaxy, a star and a quasar, shape (rows, classes). None without a population.
    """

    galaxies: Galaxies
    corrected: Galaxies
    preprocessor: Preprocessor
    photometry: Photometry
    imputed: ImputedPhotometry
    denoised: ImputedPhotometry
    excess_noise_weight: Array
    training_row_indices: Array
    unrepresented_probability: Array
    class_probabilities: Array | None

    @property
    def class_columns(self) -> Columns:
        """The `CLASS_COLUMNS`, or none without a population."""
        if self.class_probabilities is None:
            return {}
        return dict(zip(CLASS_COLUMNS, self.class_probabilities.T[[STAR, QUASAR]], strict=True))

    @property
    def flags(self) -> Array:
        """Each galaxy's photometry flags, and `Flag.TRAINING_ROW`."""
        return self.imputed.flags | Flag.TRAINING_ROW.to_bitmask(self.training_row_indices >= 0)

    @property
    def magnitude_hashes(self) -> Array:
        """The hash of each galaxy's magnitudes. A training row has the hash that was stored in training."""
        training_hashes = self.preprocessor.training_row_index.magnitude_hashes[self.training_row_indices]
        return np.where(self.training_row_indices >= 0, training_hashes, self.photometry.fingerprints.magnitude_hashes)

    def with_preprocessor(self, preprocessor: Preprocessor) -> "Self | PreprocessedBatch":
        """Return the same galaxies transformed by another preprocessor.

        Parameters
        ----------
        preprocessor
            The preprocessor to apply. If it is this batch's, the batch itself is returned.
        """
        if preprocessor is self.preprocessor:
            return self
        if not self.galaxies.is_corrected:
            return preprocessor.transform(self.galaxies)
        # Stored training galaxies cannot be matched by photometry, so map their indices between the two row indexes.
        mapped_indices = np.where(
            self.training_row_indices >= 0,
            preprocessor.training_row_index.find_indices_by_hash(
                self.preprocessor.training_row_index.magnitude_hashes[self.training_row_indices]
            ),
            -1,
        )
        return preprocessor.transform(
            self.galaxies,
            np.maximum(mapped_indices, preprocessor.training_row_index.find_indices(self.photometry.fingerprints)),
        )
