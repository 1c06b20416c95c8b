"""Training of the Refiner."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.noise_model import FluxErrorModel
from rail.afterburner.estimators.pdf_traits import get_incoming_pdf_traits
from rail.afterburner.estimators.refiner.model import (
    MixtureDensityEnsemble,
    RefinerInputEncoder,
    TrainedRefiner,
    blend_masses,
    build_photometry_inputs,
    compute_incoming_masses,
    compute_incoming_weight,
)
from rail.afterburner.estimators.refiner.options import RefinerOptions
from rail.afterburner.estimators.refiner.population_blend import PopulationBlend
from rail.afterburner.estimators.refiner.support import SpectroscopicSupport
from rail.afterburner.networks.inputs import build_colour_features, compute_pdf_shape_features
from rail.afterburner.networks.layers import InputScaler
from rail.afterburner.networks.mixture_density import ERROR_JITTER, MixtureDensityHead
from rail.afterburner.networks.tasks import TrainingTask
from rail.afterburner.networks.trainer import train_ensemble
from rail.afterburner.pdfs import calibrator_selection
from rail.afterburner.pdfs.calibration import PIT_COEFFICIENT_COUNT, PdfCalibrator
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.photometry.features import fit_principal_colours
from rail.afterburner.photometry.locus import ImputedPhotometry
from rail.afterburner.training.folds import draw_fold_mask
from rail.afterburner.training.preprocessor import PreprocessedBatch
from rail.afterburner.training.stored_sample import MAX_TRAINING_SUBSAMPLE_ROWS
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.metrics import compute_loss_change_upper_bound
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.utils.threads import map_in_threads

BLEND_WEIGHT_CANDIDATES = (0.0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.9, 1.0)
# Exact errors, extra features and PDF shapes would let a network memorize individual galaxies, so they are jittered.
EXTRA_FEATURE_JITTER = 0.1
PDF_SHAPE_JITTER = 0.7
PDF_SHAPE_DROPOUT_RATE = 0.4
# Replaces PDF_SHAPE_DROPOUT_RATE if adaptation adds noise: a new noise draw is more informative than the incoming PDF.
NOISE_RESAMPLING_FRACTION = 0.8
DEPTH_AUGMENTATION_FRACTION = 0.2  # Fraction of all examples degraded to simulate an unknown, shallower survey.


def fit_refiner(training_set: TrainingSet, options: RefinerOptions, grid: GridOptions) -> TrainedRefiner:
    """Train the networks by K-fold cross-validation, then select the blend weight and calibration out of fold.

    Parameters
    ----------
    training_set
        The training galaxies, with PDFs that the upstream estimator predicted out of sample.
    options
        The options of the networks and the blend.
    grid
        The redshift grid of the output PDFs.
    """
    if training_set.provenance.is_population_only:
        options = replace(options, epochs=1)  # Without spectra, the networks get no weight against the population.
    preprocessor = training_set.get_preprocessor(options)
    sample_variance = None if options.same_field else training_set.sample_variance
    training_set = training_set.correct_sample_variance(options)
    imputed = preprocessor.impute_missing_values(training_set.photometry, training_set.galaxies)
    identity_calibrator = _create_identity_calibrator(training_set, grid)
    sample_variance_correction = (
        None
        if sample_variance is None
        else sample_variance.compute_nz_correction_factors(
            training_set.pdfs[: calibrator_selection.MAX_CALIBRATOR_TUNING_ROWS], identity_calibrator.grid
        )
    )
    in_bag_mask = draw_fold_mask(
        training_set.group_ids,
        options.n_networks,
        1 / options.n_networks,
        options.create_rng(RandomStream.REFINER_FOLDS),
    )
    mixture_head = MixtureDensityHead.fit(training_set.redshift, options.component_count, identity_calibrator.grid)
    ensemble = MixtureDensityEnsemble(_fit_encoder(training_set, imputed, options), mixture_head, ())
    task = _build_training_task(training_set, imputed, ensemble, options)
    grid_points, shuffled_rows = (
        calibrator_selection.build_tuning_grid(identity_calibrator, grid.points),
        options.create_rng(RandomStream.REFINER_CALIBRATION_ROWS).permutation(
            np.flatnonzero(training_set.calibration_mask)
        ),
    )

    def predict_held_out(candidate_ensemble: MixtureDensityEnsemble, fold_mask: Array) -> _BlendSelector:
        rows = shuffled_rows[~fold_mask[shuffled_rows].all(axis=1)][: calibrator_selection.MAX_CALIBRATOR_TUNING_ROWS]
        return _BlendSelector.predict_out_of_sample(
            training_set,
            rows,
            candidate_ensemble,
            ~fold_mask[rows],
            sample_variance_correction,
            identity_calibrator,
            grid_points,
            options,
        )

    schedules = [options.build_schedule(len(training_set), decay) for decay in options.weight_decays]
    trial_networks = train_ensemble(
        task,
        schedules,
        in_bag_mask[:, [0] * len(schedules)],
        options.create_rng(RandomStream.REFINER_HYPERPARAMETER_TRIALS),
    )
    trials = [
        predict_held_out(replace(ensemble, networks=(network,)), in_bag_mask[:, :1]) for network in trial_networks
    ]
    losses = [trial.compute_best_blend_losses() for trial in trials]
    # Use the one-standard-error rule, because the loss on a single fold is noisy.
    best_index = int(
        np.argmin(
            [compute_loss_change_upper_bound(losses[0], trial_losses, trials[0].weights) for trial_losses in losses]
        )
    )
    remaining_networks = train_ensemble(
        task,
        [schedules[best_index]] * (options.n_networks - 1),
        in_bag_mask[:, 1:],
        options.create_rng(RandomStream.REFINER_NETWORKS),
    )
    ensemble = replace(ensemble, networks=(trial_networks[best_index], *remaining_networks))

    blend_selector = predict_held_out(ensemble, in_bag_mask)
    blend_weight, calibrator = blend_selector.select_blend_and_calibrator(
        BLEND_WEIGHT_CANDIDATES if options.blend is None else (options.blend,)
    )
    incoming, refined = blend_selector.blend_held_out_masses(0), blend_selector.blend_held_out_masses(blend_weight)
    population_blend = None
    if training_set.population_emulator is not None:
        population_blend = PopulationBlend(training_set.population_emulator, _fit_support(training_set, imputed))
        population_blend, refined, calibrator = blend_selector.add_population(
            population_blend, blend_weight, has_spectra=not training_set.provenance.is_calibrated_on_augmented_rows
        )
    is_fallback = get_incoming_pdf_traits(training_set.provenance).is_fallback_beyond_spectra
    model = TrainedRefiner(
        preprocessor=preprocessor,
        provenance=training_set.provenance,
        in_bag_mask=training_set.build_in_bag_mask(in_bag_mask),
        options=options,
        grid=grid,
        density_ensemble=ensemble,
        blend_weight=blend_weight,
        calibrator=calibrator,
        incoming_scores=incoming.compute_pdfs(identity_calibrator, grid_points).compute_metrics(incoming.redshift),
        refined_scores=refined.compute_pdfs(calibrator, grid_points).compute_metrics(refined.redshift),
        sample_variance_correction=sample_variance_correction,
        support=_fit_support(training_set, imputed) if is_fallback and population_blend is None else None,
        population_blend=population_blend,
    )
    if model.support is None:
        return model
    # The scores must include the galaxies that keep their incoming PDFs.
    rows = shuffled_rows[: calibrator_selection.MAX_CALIBRATOR_TUNING_ROWS]
    pdfs = model.refine_pdfs(preprocessor.transform(training_set.galaxies[rows]), training_set.pdfs[rows], grid_points)
    return replace(model, refined_scores=pdfs.compute_metrics(training_set.redshift[rows]))


def _create_identity_calibrator(training_set: TrainingSet, grid: GridOptions) -> PdfCalibrator:
    """Create a calibrator whose working grid spans the training redshifts, and those that any population expects."""
    emulator = training_set.population_emulator
    redshift = np.append(training_set.redshift, emulator.redshift_sample if emulator else [])
    weights = np.append(training_set.loss_weights, np.ones(len(redshift) - len(training_set)))
    return PdfCalibrator.create_identity(redshift, grid, weights)


def _fit_support(training_set: TrainingSet, imputed: ImputedPhotometry) -> SpectroscopicSupport:
    """Fit the support of the observed galaxies. Augmented rows are no evidence that a correction is right."""
    rows = np.flatnonzero(training_set.calibration_mask & training_set.labels.is_observed)
    return SpectroscopicSupport.fit(imputed.average_draws(imputed.magnitudes)[rows], training_set.bands.reference_index)


def _fit_encoder(training_set: TrainingSet, imputed: ImputedPhotometry, options: RefinerOptions) -> RefinerInputEncoder:
    features = build_colour_features(training_set.bands, triplets=False) + fit_principal_colours(imputed.magnitudes)
    features = features.append_extra_features(training_set.get_preprocessor(options).extra_feature_names)
    photometry_inputs = build_photometry_inputs(features, options.errors, imputed.inputs, imputed.errors)
    pdf_traits = get_incoming_pdf_traits(training_set.provenance)
    uses_pdf_shape = pdf_traits.has_informative_shape if options.pdf_shape is None else options.pdf_shape
    shape_scaler = (
        InputScaler.fit(compute_pdf_shape_features(training_set.pdfs, training_set.pdfs.compute_modes()))
        if uses_pdf_shape
        else None
    )
    return RefinerInputEncoder(features, options.errors, InputScaler.fit(photometry_inputs), shape_scaler)


def _build_training_task(
    training_set: TrainingSet, imputed: ImputedPhotometry, ensemble: MixtureDensityEnsemble, options: RefinerOptions
) -> TrainingTask:
    all_shapes, targets = (
        ensemble.encoder.encode_pdf_shapes(training_set.pdfs),
        np.log1p(training_set.redshift)[:, None],
    )
    flux_error_model = FluxErrorModel.fit(training_set.galaxies[:MAX_TRAINING_SUBSAMPLE_ROWS])
    resampled_fraction = (
        NOISE_RESAMPLING_FRACTION
        if training_set.adaptation and training_set.adaptation.has_added_noise
        else PDF_SHAPE_DROPOUT_RATE
    )

    def build_examples(rows: Array, rng: np.random.Generator | None) -> tuple[list[Array], list[Array]]:
        draw_indices = imputed.select_draw_indices(rows, rng)
        magnitudes, errors, shapes = imputed.magnitudes[draw_indices], imputed.errors[draw_indices], all_shapes[rows]
        if rng is not None:
            # The incoming PDF derives from one noise realization. Paired with another it would act as a second
            # measurement, so its shape features are zeroed in the resampled rows.
            resampled_indices = np.flatnonzero(rng.random(len(rows)) < resampled_fraction)
            resampled = training_set.resample_noise(rows[resampled_indices], rng)
            magnitudes[resampled_indices], errors[resampled_indices] = imputed.fill_missing_magnitudes(
                rows[resampled_indices], *training_set.bands.compute_asinh_magnitudes(resampled), rng
            )
            degraded_indices = resampled_indices[: round(DEPTH_AUGMENTATION_FRACTION * len(rows))]
            resampled = flux_error_model.degrade_to_random_depths(resampled[: len(degraded_indices)], rng)
            magnitudes[degraded_indices], errors[degraded_indices] = imputed.fill_missing_magnitudes(
                rows[degraded_indices], *training_set.bands.compute_asinh_magnitudes(resampled), rng
            )
            magnitudes += options.scatter * errors * rng.standard_normal(errors.shape, np.float32)
            errors *= np.exp(ERROR_JITTER * rng.standard_normal(errors.shape, np.float32))
            shapes[:, :-1] += PDF_SHAPE_JITTER * rng.standard_normal(shapes[:, :-1].shape, np.float32)
            shapes[resampled_indices] = 0
        inputs = imputed.append_extra_features(magnitudes, draw_indices)
        if rng is not None and len(imputed.extra_features):
            extra_features = inputs[:, magnitudes.shape[1] :]
            extra_features += EXTRA_FEATURE_JITTER * rng.standard_normal(extra_features.shape, np.float32)
        return [ensemble.encoder(inputs, errors, shapes)], [targets[rows]]

    return TrainingTask(
        "density",
        options.architecture,
        ensemble.mixture_head.compute_loss,
        build_examples,
        training_set.loss_weights,
    )


@dataclass(frozen=True)
class _BlendSelector:
    """The network and incoming probability masses of held-out galaxies, on which the blend is selected."""

    preprocessed: PreprocessedBatch
    network_masses: Array
    incoming_masses: Array
    incoming_weight: Array
    redshift: Array
    weights: Array
    identity_calibrator: PdfCalibrator
    grid_points: Array

    @classmethod
    def predict_out_of_sample(
        cls,
        training_set: TrainingSet,
        rows: Array,
        ensemble: MixtureDensityEnsemble,
        out_of_bag_mask: Array,
        sample_variance_correction: Array | None,
        identity_calibrator: PdfCalibrator,
        grid_points: Array,
        options: RefinerOptions,
    ) -> Self:
        preprocessed, pdfs = (
            training_set.get_preprocessor(options).transform(training_set.galaxies[rows]),
            training_set.pdfs[rows],
        )
        network_masses = ensemble.predict_masses(preprocessed, pdfs, out_of_bag_mask, identity_calibrator.grid, options)
        incoming_masses, incoming_weight = (
            compute_incoming_masses(pdfs, identity_calibrator.grid, sample_variance_correction),
            compute_incoming_weight(preprocessed, pdfs),
        )
        return cls(
            preprocessed,
            network_masses,
            incoming_masses,
            incoming_weight,
            training_set.redshift[rows],
            training_set.calibration_weights[rows],
            identity_calibrator,
            grid_points,
        )

    def blend_held_out_masses(self, blend_weight: float) -> calibrator_selection.HeldOutProbabilities:
        return calibrator_selection.HeldOutProbabilities(
            blend_masses(self.network_masses, self.incoming_masses, self.incoming_weight, blend_weight),
            self.redshift,
            self.weights,
        )

    def add_population(
        self, population_blend: PopulationBlend, blend_weight: float, has_spectra: bool
    ) -> tuple[PopulationBlend, calibrator_selection.HeldOutProbabilities, PdfCalibrator]:
        """Select the spectra's weight against the population, and calibrate the mixture if there are spectra."""
        grid = self.identity_calibrator.grid
        masses = blend_masses(self.network_masses, self.incoming_masses, self.incoming_weight, blend_weight)
        if has_spectra:
            population_blend = population_blend.select_weights(
                self.preprocessed, masses, grid, self.redshift, self.weights
            )
        population_blend.mix_masses(self.preprocessed, masses, grid)
        mixed = replace(self, network_masses=masses, incoming_masses=masses)
        calibrator = mixed.select_blend_and_calibrator((1.0,))[1] if has_spectra else self.identity_calibrator
        return population_blend, mixed.blend_held_out_masses(1.0), calibrator

    def compute_best_blend_losses(self) -> Array:
        """Compute each galaxy's CDE loss at the best blend weight, without calibration."""
        losses_per_blend = (
            self.blend_held_out_masses(blend_weight)
            .compute_pdfs(self.identity_calibrator, self.grid_points)
            .compute_cde_losses(self.redshift)
            for blend_weight in BLEND_WEIGHT_CANDIDATES
        )
        return min(losses_per_blend, key=self.weights.dot)

    def select_blend_and_calibrator(self, blend_weights: tuple[float, ...]) -> tuple[float, PdfCalibrator]:
        """Select the blend weight and calibrator by the one-standard-error rule against the incoming PDFs.

        Parameters
        ----------
        blend_weights
            The candidate weights of the networks. With 0 among them, the incoming PDFs are themselves a candidate.
        """
        baseline_losses = (
            self.blend_held_out_masses(0)
            .compute_pdfs(self.identity_calibrator, self.grid_points)
            .compute_cde_losses(self.redshift)
        )

        def evaluate_candidate(candidate: tuple[float, int | None]) -> tuple[float, float, PdfCalibrator]:
            blend_weight, sharpening = candidate
            held_out, calibrator, coefficient_count = (
                self.blend_held_out_masses(blend_weight),
                self.identity_calibrator,
                0,
            )
            if sharpening is not None:
                _, calibrator = held_out.evaluate_calibrator(
                    replace(calibrator, sharpening=sharpening), self.grid_points, calibrate=True
                )
                coefficient_count = PIT_COEFFICIENT_COUNT - 1
            candidate_losses = held_out.compute_pdfs(calibrator, self.grid_points).compute_cde_losses(self.redshift)
            # The in-sample loss of a calibration is optimistic by about |loss| / n per fitted coefficient.
            optimism_penalty = coefficient_count * abs(candidate_losses.mean()) / len(candidate_losses)
            return (
                compute_loss_change_upper_bound(baseline_losses, candidate_losses, self.weights) + optimism_penalty,
                blend_weight,
                calibrator,
            )

        candidates = [(blend_weight, sharpening) for blend_weight in blend_weights for sharpening in (None, 0, 1)]
        _, blend_weight, calibrator = min(map_in_threads(evaluate_candidate, candidates), key=lambda result: result[0])
        return blend_weight, calibrator
