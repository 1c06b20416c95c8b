"""Training of the NNC."""

from typing import Any

import numpy as np

from rail.afterburner.estimators.nnc.model import TrainedNNC
from rail.afterburner.estimators.nnc.networks import (
    CandidateRedshifts,
    NetworkEnsemble,
    NNCInputs,
    build_nnc_architecture,
)
from rail.afterburner.estimators.nnc.options import NNCOptions
from rail.afterburner.estimators.nnc.star_classifier import StarGalaxyClassifier
from rail.afterburner.estimators.pdf_traits import get_incoming_pdf_traits
from rail.afterburner.networks.inputs import build_colour_features, compute_log_odds
from rail.afterburner.networks.layers import InputScaler, Tensor, average_member_outputs
from rail.afterburner.networks.logistic import fit_logistic_regression
from rail.afterburner.networks.tasks import (
    LossFunction,
    TrainingTask,
    compute_binary_cross_entropy,
    compute_mean_squared_error,
)
from rail.afterburner.networks.trainer import train_ensemble
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.photometry.locus import ImputedPhotometry
from rail.afterburner.selection.accuracy import ColourMagnitudeCells
from rail.afterburner.training.folds import draw_fold_mask
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.metrics import compute_scaled_error
from rail.afterburner.utils.random_streams import RandomStream

MAX_NNC_HELD_OUT_ROWS = 200_000
# The prior shrinks the calibration towards the PDF's inlier probability; only held-out data move it away.
CALIBRATION_PRIOR_SIGMAS = np.array([0.5, 1.0, 0.5])
# The Refiner's PDFs are already calibrated, so a wider prior only overfits when the effective sample size is small.
REFINED_CALIBRATION_PRIOR_SIGMAS = np.array([0.1, 0.2, 0.3])


def fit_nnc(training_set: TrainingSet, options: NNCOptions, grid: GridOptions) -> TrainedNNC:
    """Train and calibrate the NNC.

    Parameters
    ----------
    training_set
        The training galaxies, with PDFs that the upstream estimator predicted out of sample.
    options
        The options of the networks and their inputs.
    grid
        The redshift grid on which to evaluate input PDFs that have no grid of their own.
    """
    preprocessor = training_set.get_preprocessor(options)
    imputed = preprocessor.impute_missing_values(training_set.photometry, training_set.galaxies)
    features = build_colour_features(training_set.bands, options.triplets).append_extra_features(
        preprocessor.extra_feature_names
    )
    nnc_inputs = NNCInputs.from_pdfs(imputed, training_set.pdfs, features, options)
    # The classifier trains on corrected redshifts, so every galaxy must be held out from at least one regressor.
    held_out_fraction = max(options.validation_fraction, options.regressor / options.n_networks)
    in_bag_mask = draw_fold_mask(
        training_set.group_ids, options.n_networks, held_out_fraction, options.create_rng(RandomStream.NNC_FOLDS)
    )
    fitter = _EnsembleFitter(training_set, imputed, in_bag_mask, options)

    regressor = None
    if options.regressor:
        residuals = (nnc_inputs.zphot - training_set.redshift)[:, None]
        regressor = fitter.fit_ensemble(
            "regressor",
            nnc_inputs.feature_matrix,
            compute_mean_squared_error,
            [residuals],
            stream=RandomStream.NNC_REGRESSOR,
        )
    candidates = CandidateRedshifts.from_inputs(nnc_inputs, regressor, ~in_bag_mask, options)
    classifier, calibration_coefficients = fitter.fit_classifier(candidates)
    magnitudes = imputed.average_draws(imputed.magnitudes)[
        training_set.calibration_mask, training_set.bands.reference_index
    ]
    model = TrainedNNC(
        preprocessor=preprocessor,
        provenance=training_set.provenance,
        in_bag_mask=training_set.build_in_bag_mask(in_bag_mask),
        options=options,
        grid=grid,
        features=features,
        regressor=regressor,
        classifier=classifier,
        calibration_coefficients=calibration_coefficients,
        cells=ColourMagnitudeCells.fit(training_set.bands, imputed.magnitudes),
        held_out=None,
        held_out_diagnostics={},
        spectra_magnitudes=np.sort(magnitudes) if options.calibrate else None,
        star_classifier=StarGalaxyClassifier.fit(
            training_set, preprocessor, options.create_rng(RandomStream.STAR_CLASSIFIER)
        )
        if options.stars and preprocessor.classifier is None
        else None,
    )
    held_out_rows = np.flatnonzero(~in_bag_mask.all(axis=1) & training_set.calibration_mask)
    rows = held_out_rows[:MAX_NNC_HELD_OUT_ROWS]  # Rows are in hash order, so a prefix is a random sample.
    preprocessed = preprocessor.transform(training_set.galaxies[rows])
    return model.attach_held_out_scores(
        preprocessed, training_set.pdfs[rows], training_set.redshift[rows], training_set.calibration_weights[rows]
    )


class _EnsembleFitter:
    def __init__(
        self, training_set: TrainingSet, imputed: ImputedPhotometry, in_bag_mask: Array, options: NNCOptions
    ) -> None:
        self.training_set, self.imputed, self.in_bag_mask, self.options = training_set, imputed, in_bag_mask, options

    def fit_ensemble(
        self, name: str, feature_matrix: Array, loss: LossFunction, targets: list[Array], stream: int
    ) -> NetworkEnsemble:
        scaler = InputScaler.fit(feature_matrix)
        scaled_features = scaler(feature_matrix)

        def build_examples(rows: Array, rng: np.random.Generator | None) -> tuple[list[Array], list[Array]]:
            return [scaled_features[self.imputed.select_draw_indices(rows, rng)]], [target[rows] for target in targets]

        task = TrainingTask(
            name,
            build_nnc_architecture(self.options, targets[0].shape[1]),
            loss,
            build_examples,
            self.training_set.loss_weights,
        )
        schedules = [self.options.schedule] * self.options.n_networks
        return NetworkEnsemble(
            scaler, train_ensemble(task, schedules, self.in_bag_mask, self.options.create_rng(stream))
        )

    def fit_classifier(self, candidates: CandidateRedshifts) -> tuple[NetworkEnsemble, Array]:
        labels = (
            np.abs(compute_scaled_error(candidates.zphot, self.training_set.redshift[:, None])) < self.options.boundary
        )
        if not self.options.calibrate:
            uncalibrated_ensemble = self.fit_ensemble(
                "classifier",
                candidates.feature_matrix,
                compute_binary_cross_entropy,
                [labels],
                stream=RandomStream.NNC_CLASSIFIER,
            )
            return uncalibrated_ensemble, np.array([0.0, 0.0, 1.0])

        pdf_logits, weights = (
            compute_log_odds(candidates.pdf_probability),
            self.training_set.calibration_weights * self.training_set.calibration_mask,
        )
        prior_sigmas = (
            REFINED_CALIBRATION_PRIOR_SIGMAS
            if get_incoming_pdf_traits(self.training_set.provenance).has_calibrated_inlier_probability
            else CALIBRATION_PRIOR_SIGMAS
        )
        slope, intercept, _ = _fit_logistic_calibration(
            pdf_logits, np.zeros_like(pdf_logits), labels, weights, prior_sigmas
        )
        targets = [labels, slope * pdf_logits + intercept]
        ensemble = self.fit_ensemble(
            "classifier",
            candidates.feature_matrix,
            _compute_residual_cross_entropy,
            targets,
            stream=RandomStream.NNC_CLASSIFIER,
        )
        outputs = ensemble.predict_outputs(
            build_nnc_architecture(self.options, labels.shape[1]), candidates.feature_matrix
        )
        corrections = self.imputed.average_draws(
            average_member_outputs(outputs, self.imputed.repeat_per_draw(~self.in_bag_mask))
        )
        return ensemble, _fit_logistic_calibration(pdf_logits, corrections, labels, weights, prior_sigmas)


def _compute_residual_cross_entropy(ops: Any, correction: Tensor, labels: Tensor, base_logits: Tensor) -> Tensor:
    return compute_binary_cross_entropy(ops, base_logits + correction, labels)


def _fit_logistic_calibration(
    pdf_logits: Array, corrections: Array, labels: Array, weights: Array, prior_sigmas: Array
) -> Array:
    """Fit the logistic regression of `labels` on (`pdf_logits`, 1, `corrections`), each of shape (rows, candidates)."""
    terms = [pdf_logits.ravel(), np.ones(pdf_logits.size), corrections.ravel()]
    return fit_logistic_regression(terms, labels.ravel(), np.repeat(weights, labels.shape[1]), prior_sigmas)
