"""Training of TPZ."""

import logging
from dataclasses import replace
from itertools import groupby

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.estimators.tpz.forest import DecisionForest
from rail.afterburner.estimators.tpz.model import TrainedTPZ, get_tree_photometry
from rail.afterburner.estimators.tpz.options import TPZOptions
from rail.afterburner.estimators.tpz.tree_builder import compute_split_targets, grow_tree
from rail.afterburner.pdfs import calibrator_selection
from rail.afterburner.pdfs.calibration import LogRedshiftGrid, PdfCalibrator
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.photometry import features as feature_sets
from rail.afterburner.photometry.bands import Bands
from rail.afterburner.photometry.features import LinearFeatures
from rail.afterburner.photometry.locus import ImputedPhotometry
from rail.afterburner.training.folds import draw_bootstrap_counts
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.metrics import compute_point_metrics, compute_scaled_error
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.utils.threads import map_in_threads

MAX_ROWS_TIMES_TREES = 1_000_000_000
MAX_PERMUTATION_IMPORTANCE_ROWS = 4000
SMOOTHING_FACTOR_CANDIDATES = (0.1, 0.15, 0.22, 0.33, 0.5, 0.75)  # In units of the NMAD of the out-of-bag medians.

log = logging.getLogger(__name__)


def fit_tpz(training_set: TrainingSet, options: TPZOptions, grid: GridOptions) -> TrainedTPZ:
    """Grow a forest, then select its smoothing and calibration on out-of-bag predictions.

    Parameters
    ----------
    training_set
        The training galaxies, with their redshifts and weights.
    options
        The options of the forest and its calibration.
    grid
        The redshift grid of the output PDFs.
    """
    if len(training_set) * options.n_trees > MAX_ROWS_TIMES_TREES:
        raise InputError(
            f"{len(training_set):,} training rows times {options.n_trees} trees is past the limit of "
            f"{MAX_ROWS_TIMES_TREES:,}. Lower n_trees, or train on fewer rows."
        )
    preprocessor = training_set.get_preprocessor(options)
    log.info("Growing %d trees on %s rows", options.n_trees, f"{len(training_set):,}")
    forest_fit = _ForestFit(training_set.correct_sample_variance(options), options, grid)
    features, trees, identity_calibrator, held_out = (
        forest_fit.features,
        forest_fit.trees,
        forest_fit.identity_calibrator,
        forest_fit.held_out,
    )
    validation_photometry, out_of_bag_mask, redshift = (
        forest_fit.validation_photometry,
        forest_fit.out_of_bag_mask,
        held_out.redshift,
    )

    log.info("Calibrating out of bag")
    grid_points = calibrator_selection.build_tuning_grid(identity_calibrator, grid.points)
    calibrator = _select_calibrator(held_out, identity_calibrator, grid_points, options)
    pdfs = held_out.compute_pdfs(calibrator, grid_points)

    importance_rows = np.arange(min(len(redshift), MAX_PERMUTATION_IMPORTANCE_ROWS))
    feature_matrix = features(validation_photometry.inputs[validation_photometry.select_draw_indices(importance_rows)])
    importances = _compute_permutation_importances(
        trees,
        feature_matrix,
        out_of_bag_mask[importance_rows],
        redshift[importance_rows],
        identity_calibrator.grid,
        options.create_rng(RandomStream.TPZ_PERMUTATION_IMPORTANCE),
    )
    return TrainedTPZ(
        preprocessor=preprocessor,
        provenance=training_set.provenance,
        in_bag_mask=training_set.build_in_bag_mask(forest_fit.in_bag_counts > 0),
        options=options,
        grid=grid,
        features=features,
        forest=trees,
        calibrator=calibrator,
        oob_errors=pdfs.compute_metrics(redshift) | compute_point_metrics(pdfs.compute_modes(), redshift),
        feature_importances={features.names[index]: float(importances[index]) for index in np.argsort(-importances)},
    )


def compute_out_of_bag_losses(training_set: TrainingSet, options: TPZOptions) -> tuple[Array, Array]:
    """Grow an uncalibrated forest and compute its out-of-bag CDE losses.

    Parameters
    ----------
    training_set
        The training galaxies. Augmented rows are trained on but not scored.
    options
        The options of the forest.

    Returns
    -------
    losses, weights
        The CDE loss and the calibration weight (to the survey) of each galaxy in a random subsample of the observed
        galaxies, shape (rows,).
    """
    grid = GridOptions()
    forest_fit = _ForestFit(training_set.correct_sample_variance(options), options, grid)
    held_out, grid_points = (
        forest_fit.held_out,
        calibrator_selection.build_tuning_grid(forest_fit.identity_calibrator, grid.points),
    )
    calibrator = _select_calibrator(
        held_out, forest_fit.identity_calibrator, grid_points, replace(options, calibrate=False)
    )
    return held_out.compute_pdfs(calibrator, grid_points).compute_cde_losses(held_out.redshift), held_out.weights


class _ForestFit:
    """A forest grown on a training set, with out-of-bag predictions for a subsample of the observed galaxies.

    Attributes
    ----------
    in_bag_counts
        The bootstrap multiplicity of each training row, shape (training rows, trees).
    validation_photometry
        The photometry of the subsample.
    out_of_bag_mask
        True where a tree was not trained on a galaxy of the subsample, shape (rows, trees).
    held_out
        The out-of-bag redshift histograms of the subsample.
    """

    def __init__(self, training_set: TrainingSet, options: TPZOptions, grid: GridOptions) -> None:
        preprocessor = training_set.get_preprocessor(options)
        imputed = preprocessor.impute_missing_values(training_set.photometry, training_set.galaxies)
        self.features = _build_features(training_set.bands, imputed.magnitudes, options).append_extra_features(
            preprocessor.extra_feature_names
        )
        self.identity_calibrator = PdfCalibrator.create_identity(training_set.redshift, grid, training_set.loss_weights)
        self.in_bag_counts = draw_bootstrap_counts(
            training_set.group_ids, options.n_trees, options.create_rng(RandomStream.TPZ_BOOTSTRAP)
        )
        self.trees = _grow_forest(
            training_set, imputed, self.features, self.in_bag_counts, self.identity_calibrator.grid, options
        )

        rows = options.create_rng(RandomStream.TPZ_CALIBRATION_ROWS).permutation(
            np.flatnonzero(training_set.calibration_mask)
        )[: calibrator_selection.MAX_CALIBRATOR_TUNING_ROWS]
        self.validation_photometry = get_tree_photometry(preprocessor.transform(training_set.galaxies[rows]), options)
        self.out_of_bag_mask = self.in_bag_counts[rows] == 0
        feature_matrix, all_rows = self.features(self.validation_photometry.inputs), np.arange(len(rows))
        histograms = self.trees.compute_histograms(
            feature_matrix, self.validation_photometry.draw_offsets, all_rows, self.out_of_bag_mask, options.pool_leaves
        )
        self.held_out = calibrator_selection.HeldOutProbabilities(
            histograms, training_set.redshift[rows], training_set.calibration_weights[rows]
        )


def _build_features(bands: Bands, magnitudes: Array, options: TPZOptions) -> LinearFeatures:
    features = feature_sets.build_empty_features(bands)
    for order, is_enabled in enumerate((options.magnitudes, options.colours, options.triplets)):
        if is_enabled:
            features += feature_sets.build_difference_features(bands, order)
    if options.colours and len(bands) > 2:
        axes = feature_sets.fit_principal_colours(magnitudes).weights
        if options.magnitudes:
            mean_magnitude_axis = np.full(len(bands), 0.5 / len(bands) / max(magnitudes.mean(axis=1).std(), 0.01))
            axes = np.column_stack([axes, mean_magnitude_axis])
        names = tuple(f"mixed colour {index + 1}" for index in range(options.mixed_colours))
        features += LinearFeatures(
            names, axes @ options.create_rng(RandomStream.TPZ_OBLIQUE_FEATURES).normal(size=(axes.shape[1], len(names)))
        )
    if not features:
        raise InputError(f"{len(bands)} bands give no features with these options. Set magnitudes to true.")
    return features


def _grow_forest(
    training_set: TrainingSet,
    imputed: ImputedPhotometry,
    features: LinearFeatures,
    in_bag_counts: Array,
    grid: LogRedshiftGrid,
    options: TPZOptions,
) -> DecisionForest:
    targets = compute_split_targets(training_set.redshift, options)

    def get_copy_index(tree_index: int) -> int:
        return tree_index * min(options.n_random, options.n_trees) // options.n_trees

    def build_perturbed_features(copy_index: int) -> Array:
        rng = options.create_rng(RandomStream.TPZ_PERTURBED_COPY, copy_index)
        all_rows = np.arange(len(training_set))
        magnitudes, errors = imputed.fill_missing_magnitudes(
            all_rows, *training_set.bands.compute_asinh_magnitudes(training_set.resample_noise(all_rows, rng)), rng
        )
        noise_scale = options.scatter if copy_index and training_set.bands.options.err_bands else 0
        magnitudes = magnitudes + noise_scale * errors * rng.normal(size=errors.shape)
        return features(imputed.append_extra_features(magnitudes, imputed.select_draw_indices(all_rows, rng)))

    def grow_one_tree(task: tuple[int, Array]) -> DecisionForest:
        tree_index, feature_matrix = task
        rng = options.create_rng(RandomStream.TPZ_TREE, tree_index)
        # Augmented rows from a few donors can outnumber the observed galaxies in a leaf. Trees grown with and
        # without them make different errors, so the forest has both.
        uses_augmented_rows = int((tree_index + 1) * options.augmented_share) > int(
            tree_index * options.augmented_share
        )
        is_eligible = training_set.labels.is_observed | training_set.calibration_mask | uses_augmented_rows
        # One observation per galaxy, so that `min_leaf` counts galaxies.
        row_counts = in_bag_counts[:, tree_index] * (
            is_eligible & training_set.repeat_index.select_observations(tree_index)
        )
        return grow_tree(
            feature_matrix, targets, training_set.redshift, row_counts, training_set.weights, grid, options, rng
        )

    tasks = (
        (tree_index, feature_matrix)
        for copy_index, tree_indices in groupby(range(options.n_trees), get_copy_index)
        for feature_matrix in [build_perturbed_features(copy_index)]
        for tree_index in tree_indices
    )
    return DecisionForest.concatenate_forests(list(map_in_threads(grow_one_tree, tasks)))


def _select_calibrator(
    held_out: calibrator_selection.HeldOutProbabilities,
    identity_calibrator: PdfCalibrator,
    grid_points: Array,
    options: TPZOptions,
) -> PdfCalibrator:
    if options.smoothing is not None:
        bandwidths = [options.smoothing]
    else:
        medians = held_out.compute_pdfs(identity_calibrator, grid_points).compute_quantiles((0.5,))[:, 0]
        nmad = compute_point_metrics(medians, held_out.redshift)["nmad"]
        bandwidths = [min(nmad * factor, 0.5) for factor in SMOOTHING_FACTOR_CANDIDATES]
    return held_out.select_calibrator(
        identity_calibrator, grid_points, bandwidths, range(4 if options.calibrate else 0)
    )


def _compute_permutation_importances(
    trees: DecisionForest,
    features: Array,
    out_of_bag_mask: Array,
    redshift: Array,
    grid: LogRedshiftGrid,
    rng: np.random.Generator,
) -> Array:
    """Compute the relative increase in the mean |e| of the out-of-bag leaf means when each feature is permuted."""
    leaf_sizes = np.diff(trees.leaf_sample_offsets)
    cumulative_redshifts = np.concatenate(
        [[0], np.cumsum(grid.redshifts.astype(np.float32)[trees.leaf_sample_grid_indices], dtype=float)]
    )
    leaf_means = np.diff(cumulative_redshifts[trees.leaf_sample_offsets]) / np.maximum(leaf_sizes, 1)
    permutation = rng.permutation(len(features))

    def compute_mean_error(feature_index: int | None) -> float:
        permuted_features = features.copy()
        if feature_index is not None:
            permuted_features[:, feature_index] = features[permutation, feature_index]
        leaves = trees.find_leaf_indices(permuted_features, np.arange(len(permuted_features) + 1))
        is_included = out_of_bag_mask.T & (leaf_sizes[leaves] > 0)
        zphot = (leaf_means[leaves] * is_included).sum(axis=0) / np.maximum(is_included.sum(axis=0), 1)
        return float(np.abs(compute_scaled_error(zphot, redshift)).mean())

    return (
        np.array(list(map_in_threads(compute_mean_error, range(features.shape[1]))))
        / max(compute_mean_error(None), 1e-12)
        - 1
    )
