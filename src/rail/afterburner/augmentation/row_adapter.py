"""The degradation, weighting and augmentation of a training set for a survey."""

from dataclasses import replace

import numpy as np

from rail.afterburner.adaptation.class_prior import ClassEvaluator
from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.adaptation.sky_map_fit import fit_zero_point_map
from rail.afterburner.adaptation.survey_comparison import (
    SurveyComparison,
    TrainingDomain,
    classify_survey,
    compare_survey,
)
from rail.afterburner.augmentation.rows import AugmentedRows, compute_augmentation_weights
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.training.adapted_rows import AdaptedRows
from rail.afterburner.training.labels import TrainingLabels
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.random_streams import RandomStream


class RowAdapter:
    """Builds the `AdaptedRows` of a training set. The constructor homogenizes the zero points of its fields.

    Parameters
    ----------
    training
        The training set.
    survey
        A sample of the survey, in random order.
    options
        The adaptation options.
    """

    def __init__(self, training: TrainingSet, survey: Galaxies, options: AdaptationOptions) -> None:
        self.training = training
        self._survey = survey
        self._options = options
        self._field_fit = fit_zero_point_map(training.galaxies[training.calibration_mask], options)
        self.homogenized_galaxies = self._field_fit.homogenize_zero_points(training.galaxies)

    def compare_survey(self, generated_galaxies: Galaxies | None = None) -> SurveyComparison:
        """Compare the survey with the training set.

        Parameters
        ----------
        generated_galaxies
            Augmented galaxies that can prevent a rejection for lack of coverage, besides any in the training set.
        """
        return compare_survey(self._build_domain(generated_galaxies, None), self._survey, self._options)

    def classify_survey(
        self, comparison: SurveyComparison, generated_galaxies: Galaxies, evaluate_classes: ClassEvaluator
    ) -> SurveyComparison:
        """Return the comparison with the survey's classes, once a population is fitted.

        Parameters
        ----------
        comparison
            The result of `compare_survey`. It is repeated if it lacks coverage.
        generated_galaxies, evaluate_classes
            The population's simulated galaxies, and its classifier.
        """
        domain = self._build_domain(generated_galaxies, evaluate_classes)
        if comparison.lacks_coverage:
            return compare_survey(domain, self._survey, self._options)
        return classify_survey(domain, comparison, self._options)

    def _build_domain(
        self, generated_galaxies: Galaxies | None, evaluate_classes: ClassEvaluator | None
    ) -> TrainingDomain:
        mask, galaxies = self.training.calibration_mask, self.homogenized_galaxies
        augmented, stars = galaxies[~mask], self.training.stars
        if generated_galaxies is not None:
            augmented = Galaxies.concatenate_photometry([augmented, generated_galaxies])
        domain = TrainingDomain(self.training.bands.options.bands, galaxies[mask], augmented)
        return replace(domain, stars=stars.objects if stars else None, evaluate_classes=evaluate_classes)

    def adapt_rows(self, comparison: SurveyComparison) -> AdaptedRows:
        """Return the training rows with the survey's noise and their importance weights.

        Parameters
        ----------
        comparison
            The result of `compare_survey`.
        """
        training, create_rng, stars = self.training, self._options.create_rng, self.training.stars
        adaptation = replace(comparison.adaptation, field_zero_points=self._field_fit.zero_points)
        importance_weights = np.ones(len(training))
        importance_weights[training.calibration_mask] = comparison.importance_weights
        degraded = adaptation.degrade_photometry(self.homogenized_galaxies, create_rng(RandomStream.TRAINING_NOISE))
        if stars:
            degraded_stars = adaptation.degrade_photometry(stars.objects, create_rng(RandomStream.STAR_NOISE))
            stars = replace(stars, flux=degraded_stars.flux, flux_errors=degraded_stars.flux_errors)
        assert self.homogenized_galaxies.selection_labels is not None
        return AdaptedRows(
            galaxies=replace(degraded, unadapted_source=training.galaxies),
            labels=training.labels,
            catalogue_indices=training.catalogue_indices,
            group_ids=training.group_ids,
            augmentation_weights=self._compute_weights(training.group_ids, training.labels),
            importance_weights=importance_weights,
            selection_labels=self.homogenized_galaxies.selection_labels,
            adaptation=_record_augmented_count(adaptation, training.labels),
            band_names=training.bands.options.bands,
            stars=stars,
        )

    def append_rows(self, rows: AdaptedRows, generated: AugmentedRows, keep_original: bool = True) -> AdaptedRows:
        """Return `rows` followed by augmented rows with the survey's noise.

        Parameters
        ----------
        rows
            The result of `adapt_rows`.
        generated
            The augmented rows, on the homogenized zero points.
        keep_original
            If False, only the augmented rows are returned.
        """
        adaptation, kept = rows.adaptation, slice(None if keep_original else 0)
        # An augmented row has its donor's position, so it is stored with the zero points of its donor's field.
        donor_positions = self.homogenized_galaxies[generated.donor_indices].positions
        uncorrected = adaptation.field_zero_points.revert_correction(
            replace(generated.galaxies, positions=donor_positions)
        )
        degraded = adaptation.degrade_photometry(
            generated.galaxies, self._options.create_rng(RandomStream.AUGMENTED_ROW_NOISE)
        )
        source_indices = np.append(np.arange(len(rows.labels))[kept], generated.donor_indices)
        labels = TrainingLabels.concatenate_labels([rows.labels[kept], generated.labels])
        return replace(
            rows,
            galaxies=replace(
                Galaxies.concatenate_photometry([rows.galaxies[kept], degraded]),
                unadapted_source=Galaxies.concatenate_photometry([rows.galaxies.unadapted[kept], uncorrected]),
            ),
            labels=labels,
            catalogue_indices=rows.catalogue_indices[source_indices],
            group_ids=rows.group_ids[source_indices],
            augmentation_weights=self._compute_weights(rows.group_ids[source_indices], labels),
            importance_weights=np.append(rows.importance_weights[kept], np.ones(len(degraded))),
            selection_labels=rows.selection_labels[source_indices],
            adaptation=_record_augmented_count(adaptation, labels),
        )

    def _compute_weights(self, group_ids: Array, labels: TrainingLabels) -> Array:
        if self._options.preset == "paper" or not labels.is_observed.any():
            return np.ones(len(labels))
        return compute_augmentation_weights(group_ids, labels.is_observed)


def _record_augmented_count(adaptation: Adaptation, labels: TrainingLabels) -> Adaptation:
    """Return `adaptation` with the number of augmented `labels` in its diagnostics, if it has any."""
    if adaptation.diagnostics is None:
        return adaptation
    diagnostics = replace(adaptation.diagnostics, augmented_row_count=int((~labels.is_observed).sum()))
    return replace(adaptation, diagnostics=diagnostics)
