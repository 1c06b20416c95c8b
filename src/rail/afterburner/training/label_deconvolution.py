"""The replacement of noisy or wrong labels with draws of the true redshifts, on which any method can then train.

Networks learn p(ζ | photometry) under a likelihood that includes each label's error and the chance that it is wrong,
with ζ = ln(1 + z). Each label's ζ is then drawn from its out-of-fold posterior. docs/methods.md has the model.
"""

from dataclasses import astuple, dataclass, replace
from typing import Self

import numpy as np
from threadpoolctl import threadpool_limits

from rail.afterburner.networks.layers import InputScaler, predict_members
from rail.afterburner.networks.mixture_density import (
    ERROR_JITTER,
    MixtureDensityHead,
    build_mixture_architecture,
    build_schedule,
)
from rail.afterburner.networks.tasks import TrainingTask
from rail.afterburner.networks.trainer import train_ensemble
from rail.afterburner.pdfs.calibration import LogRedshiftGrid
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.photometry.features import compute_median_magnitudes, fit_principal_colours, impute_median_colours
from rail.afterburner.training.folds import draw_fold_mask
from rail.afterburner.training.label_bias import LabelBias, estimate_propensities
from rail.afterburner.training.label_noise import (
    WRONG_LABEL_DISTANCE,
    LabelNoise,
    WrongLabelRate,
    build_wrong_label_sample,
    summarize_neighbours,
)
from rail.afterburner.training.label_pairs import LabelPairs
from rail.afterburner.training.labels import TrainingLabels
from rail.afterburner.training.stars import MAX_STELLAR_REDSHIFT
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.training.validation import MIN_TRAINING_GALAXIES
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.progress import log

FOLD_COUNT, HIDDEN_LAYERS, GAUSSIAN_COUNT = 5, (60,) * 4, 6
LEARNING_RATE, WEIGHT_DECAY, PHOTOMETRY_JITTER = 0.005, 0.04, 0.5
UNOBSERVED_MAGNITUDE_ERROR = 3.0
WRONG_LABEL_BANDWIDTH, WRONG_LABEL_BIN_WIDTH = 0.08, 0.01  # In ζ.
MIN_WRONG_FRACTION = 1e-4
WIDTH_FLOOR_UNIT = 0.01  # In ζ.
MAX_RESIDUAL_SIGMAS = 3.5  # A label beyond this does not measure the bias.


@dataclass(frozen=True)
class _LabelLikelihood:
    """Each row's label `zeta` with its `errors`, its `wrong_fractions`, and the density of wrong labels there."""

    zeta: Array
    errors: Array
    wrong_fractions: Array
    wrong_densities: Array

    @classmethod
    def from_labels(cls, zeta: Array, errors: Array, wrong_fractions: Array) -> Self:
        from scipy.ndimage import gaussian_filter1d

        sample_bins, bins = (
            (values / WRONG_LABEL_BIN_WIDTH).astype(int) for values in (build_wrong_label_sample(zeta), zeta)
        )
        masses = np.bincount(sample_bins, minlength=bins.max() + 1) / len(sample_bins)
        densities = gaussian_filter1d(masses, WRONG_LABEL_BANDWIDTH / WRONG_LABEL_BIN_WIDTH) / WRONG_LABEL_BIN_WIDTH
        return cls(zeta, errors, wrong_fractions.clip(min=MIN_WRONG_FRACTION), densities[bins].clip(min=0.01))

    @property
    def wrong_odds(self) -> Array:
        """The term that wrong labels add to the density of a right one."""
        return np.asarray(self.wrong_fractions / (1 - self.wrong_fractions) * self.wrong_densities)

    def compute_densities(self, gaussians: Array) -> Array:
        """Compute each label's density under each Gaussian, and in a last column under the wrong labels."""
        weights, means, widths = gaussians
        variances = widths**2 + self.errors[:, None] ** 2
        densities = (
            weights * np.exp(-((self.zeta[:, None] - means) ** 2) / (2 * variances)) / np.sqrt(2 * np.pi * variances)
        )
        return np.column_stack([densities, self.wrong_odds])

    def calibrate_widths(self, gaussians: Array) -> Array:
        """Return `gaussians` with the factor and the floor of the widths that maximise the held-out likelihood."""
        from scipy.optimize import minimize

        def rescale_widths(parameters: Array) -> Array:
            return np.array([*gaussians[:2], np.hypot(parameters[0] * gaussians[2], WIDTH_FLOOR_UNIT * parameters[1])])

        def compute_loss(parameters: Array) -> float:
            return -float(np.log(self.compute_densities(rescale_widths(parameters)).sum(axis=1)).mean())

        return rescale_widths(minimize(compute_loss, (1.0, 0.5), bounds=[(0.7, 2.0), (0.05, 5.0)]).x)

    def draw_true_zeta(self, gaussians: Array, removed_fractions: Array, rng: np.random.Generator) -> Array:
        """Draw each true ζ. An outlying label is discarded in proportion to `removed_fractions`, and otherwise kept."""

        def draw_indices(weights: Array) -> Array:
            sums = weights.cumsum(axis=1)
            return np.asarray((sums[:, :-1] < sums[:, -1:] * rng.random((len(weights), 1))).sum(axis=1))

        components = draw_indices(self.compute_densities(gaussians))
        is_outlier = components == GAUSSIAN_COUNT
        is_wrong = is_outlier & (rng.random(len(components)) < removed_fractions / self.wrong_fractions)
        components = np.where(is_outlier, draw_indices(gaussians[0]), components)
        _, means, widths = gaussians[:, np.arange(len(components)), components]
        label_weights = np.where(is_outlier, ~is_wrong, widths**2 / (widths**2 + self.errors**2))
        noise = widths * np.sqrt(1 - label_weights) * rng.standard_normal(len(means))
        return np.asarray(label_weights * self.zeta + (1 - label_weights) * means + noise)


def deconvolve_labels(
    training: TrainingSet, pairs: LabelPairs, corrects_spectra: bool, rng: np.random.Generator
) -> TrainingSet:
    """Return `training` with its labels replaced by draws of the true redshifts, or unchanged if they are secure.

    Parameters
    ----------
    training
        The training set, with the labels of `resolve_label_pairs`.
    pairs
        The galaxies that have both kinds of label.
    corrects_spectra
        Whether spectroscopic redshifts may be wrong too.
    rng
        The random generator.
    """
    labels, rows = training.labels, np.flatnonzero(training.labels.is_observed)
    distinct_rows = np.flatnonzero(labels.is_observed & training.calibration_mask)
    if len(distinct_rows) < MIN_TRAINING_GALAXIES or not (corrects_spectra or labels.is_many_band.any()):
        return training
    magnitudes = training.photometry.magnitudes
    magnitudes = impute_median_colours(magnitudes, compute_median_magnitudes(magnitudes))
    with threadpool_limits(1):
        medians, spreads = summarize_neighbours(magnitudes[distinct_rows], np.log1p(labels.redshift[distinct_rows]))
        noise = LabelNoise.fit(labels[distinct_rows[: len(medians)]], medians, spreads, pairs)
        if not (corrects_spectra and noise.spectra.is_excessive):
            noise = replace(noise, spectra=WrongLabelRate(noise.spectra.total, 0.0, 0.0))
        if not (noise.spectra.removed or labels.is_many_band.any()):
            return training
        columns = np.array([labels.redshift, labels.errors, labels.systematic_errors])
        columns[:, rows] = _draw_labels(training, rows, magnitudes[rows], noise, pairs, rng)
    return replace(
        training, labels=replace(labels, redshift=columns[0], errors=columns[1], systematic_errors=columns[2])
    )


def _draw_labels(
    training: TrainingSet,
    rows: Array,
    magnitudes: Array,
    noise: LabelNoise,
    pairs: LabelPairs,
    rng: np.random.Generator,
) -> Array:
    """Return the drawn redshifts of the observed `rows`, their errors and their systematic errors, shape (3, rows)."""
    labels = training.labels[rows]
    is_many_band, zeta = labels.is_many_band, np.log1p(labels.redshift)
    wrong_fractions = np.where(is_many_band, noise.many_band.total, noise.spectra.total)
    errors = noise.error_scale * labels.errors / (1 + labels.redshift)
    likelihood = _LabelLikelihood.from_labels(zeta, errors, wrong_fractions)
    gaussians, bias_errors = _predict_out_of_fold(training, rows, magnitudes, likelihood, rng), np.zeros(len(rows))
    noise = _remeasure_wrong_rates(noise, labels, gaussians, training.calibration_mask[rows], pairs)
    wrong_fractions, fraction_errors, removed_fractions = np.where(
        is_many_band[:, None], astuple(noise.many_band), astuple(noise.spectra)
    ).T
    likelihood = _LabelLikelihood.from_labels(zeta, errors, wrong_fractions)
    if is_many_band.any():
        order = np.argsort(training.catalogue_indices[rows])
        is_kept = np.isin(pairs.catalogue_indices, training.catalogue_indices[rows])
        pairs = LabelPairs(*(values[is_kept] for values in vars(pairs).values()))
        pair_rows = order[np.searchsorted(training.catalogue_indices[rows], pairs.catalogue_indices, sorter=order)]
        propensities = estimate_propensities(np.column_stack([magnitudes, np.diff(magnitudes)]), is_many_band, rng)
        bias = LabelBias.create_prior(
            np.sum(gaussians[0] * gaussians[1], axis=1), magnitudes[:, training.bands.reference_index], is_many_band
        ).add_pairs(pairs, pair_rows, noise.error_scale)
        residuals, weights = _compute_residuals(zeta, gaussians, float(np.median(errors[is_many_band])))
        bias = bias.add_unpaired_rows(residuals, weights * training.calibration_mask[rows], is_many_band, propensities)
        likelihood, bias_errors = replace(likelihood, zeta=zeta - is_many_band * bias.means), is_many_band * bias.errors
        gaussians[1] -= (propensities * bias.means)[:, None]
        log.info(
            "Labels: %s are many-band, and %s more have a spectrum too. Their bias is %+.4f ± %.4f (1 + z), their "
            "errors are multiplied by %.2f, and %.1f%% are treated as wrong",
            *(f"{is_many_band.sum():,}", f"{len(pair_rows):,}", bias.means[is_many_band].mean()),
            *(bias.errors[is_many_band].mean(), noise.error_scale, 100 * noise.many_band.removed),
        )
    if noise.spectra.removed:
        log.warning(
            "%.1f%% ± %.1f%% of the spectroscopic redshifts are unrelated to their photometry, and %.1f%% are treated "
            "as wrong. If they are right, set correct_wrong_spectra to false.",
            *(100 * noise.spectra.total, 100 * noise.spectra.error, 100 * noise.spectra.removed),
        )
    true_zeta = likelihood.draw_true_zeta(likelihood.calibrate_widths(gaussians), removed_fractions, rng)
    redshift = np.where(
        true_zeta == zeta, labels.redshift, np.expm1(np.abs(true_zeta)).clip(min=2 * MAX_STELLAR_REDSHIFT)
    )
    # Discarding too many outliers, or too few, moves a sample's mean relative to that of the wrong labels.
    fraction_errors = np.where(removed_fractions > 0, wrong_fractions - removed_fractions, fraction_errors)
    outlier_errors = fraction_errors * (np.expm1(build_wrong_label_sample(zeta)).mean() - redshift)
    return np.array([redshift, errors * (1 + redshift), np.hypot(bias_errors * (1 + redshift), outlier_errors)])


def _remeasure_wrong_rates(
    noise: LabelNoise, labels: TrainingLabels, gaussians: Array, is_distinct: Array, pairs: LabelPairs
) -> LabelNoise:
    """Lower the rates to those against the networks, which make fewer errors of their own than the neighbours do."""
    weights, means, widths = gaussians[:, is_distinct]
    centres = np.sum(weights * means, axis=1)
    spreads = np.sqrt(np.sum(weights * (widths**2 + (means - centres[:, None]) ** 2), axis=1))
    measured = LabelNoise.fit(labels[is_distinct], centres, spreads, pairs)
    spectra, many_band = (
        min(rates, key=lambda rate: rate.removed)
        for rates in ((noise.spectra, measured.spectra), (noise.many_band, measured.many_band))
    )
    return replace(noise, spectra=spectra, many_band=many_band)


def _compute_residuals(zeta: Array, gaussians: Array, typical_error: float) -> tuple[Array, Array]:
    """Return each label minus the centre of its main peak, and a weight that does not depend on its kind."""
    weights, means, widths = gaussians
    variances = widths**2 + typical_error**2
    peaks = np.take_along_axis(means, np.argmax(weights / np.sqrt(variances), axis=1)[:, None], axis=1)
    weights = weights / np.sqrt(variances) * (np.abs(means - peaks) < WRONG_LABEL_DISTANCE / 2)
    centres = np.average(means, axis=1, weights=weights)
    variances = np.average(variances + (means - centres[:, None]) ** 2, axis=1, weights=weights)
    return zeta - centres, ((zeta - centres) ** 2 < MAX_RESIDUAL_SIGMAS**2 * variances) / variances


def _predict_out_of_fold(
    training: TrainingSet, rows: Array, magnitudes: Array, likelihood: _LabelLikelihood, rng: np.random.Generator
) -> Array:
    """Train the networks, and return the weights, means and widths of the true ζ, shape (3, rows, Gaussians)."""
    photometry, colours = training.photometry[rows], fit_principal_colours(magnitudes)
    is_unobserved = np.isnan(photometry.magnitudes)
    log_errors = np.log(np.where(is_unobserved, UNOBSERVED_MAGNITUDE_ERROR, photometry.errors))
    jitter_scales = PHOTOMETRY_JITTER * np.where(is_unobserved, 0, photometry.errors)

    def encode_rows(indices: Array, jitter_rng: np.random.Generator | None) -> Array:
        values, errors = magnitudes[indices], log_errors[indices]
        if jitter_rng is not None:
            values = values + jitter_scales[indices] * jitter_rng.standard_normal(values.shape, np.float32)
            errors = errors + ERROR_JITTER * jitter_rng.standard_normal(values.shape, np.float32)
        return np.column_stack([values.mean(axis=1), np.diff(values), colours(values), errors]).astype(np.float32)

    inputs = encode_rows(np.arange(len(rows)), None)
    scaler, redshift = InputScaler.fit(inputs), training.redshift[rows]
    head = MixtureDensityHead.fit(redshift, GAUSSIAN_COUNT, LogRedshiftGrid.from_redshifts(redshift, GridOptions()))
    targets = np.array([likelihood.zeta, likelihood.errors, np.log(likelihood.wrong_odds)])[..., None]

    def build_examples(indices: Array, jitter_rng: np.random.Generator | None) -> tuple[list[Array], list[Array]]:
        return [scaler(encode_rows(indices, jitter_rng))], list(targets[:, indices])

    architecture = build_mixture_architecture(HIDDEN_LAYERS, GAUSSIAN_COUNT)
    task = TrainingTask(
        "label", architecture, head.compute_noisy_label_loss, build_examples, training.loss_weights[rows]
    )
    in_bag_mask = draw_fold_mask(training.group_ids[rows], FOLD_COUNT, 1 / FOLD_COUNT, rng)
    networks = train_ensemble(
        task, [build_schedule(len(rows), LEARNING_RATE, WEIGHT_DECAY)] * FOLD_COUNT, in_bag_mask, rng
    )
    outputs = np.array(predict_members(networks, architecture, scaler(inputs)))
    return head.decode_components(outputs[in_bag_mask.argmin(axis=1), np.arange(len(rows))]).astype(float)
