"""The student: one small network that imitates the chain on one survey."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import expit

from rail.afterburner.flags import Flag
from rail.afterburner.networks.inputs import compute_log_odds
from rail.afterburner.networks.layers import InputScaler, LayerBuilder, Tensor, TrainedNetwork, add_dense_stack
from rail.afterburner.pdfs.mixtures import MIN_SIGMAS_FROM_RANGE_END, MIXTURE_COMPONENT_COUNT, MixturePdfs
from rail.afterburner.photometry.features import LinearFeatures
from rail.afterburner.photometry.locus import LocusMixture
from rail.afterburner.training.preprocessor import PreprocessedBatch
from rail.afterburner.utils.arrays import Array, check_model_consistency
from rail.afterburner.utils.options import SeedOptions, option

STUDENT_HIDDEN_LAYERS = (60, 60, 60, 60)  # Multiples of the inference kernel's block size.
# The logits that follow the mixture's parameters in the network's output.
SCALAR_OUTPUT_COUNT = 3
INLIER_OUTPUT, ON_GRID_OUTPUT, SUPPORT_OUTPUT = range(-SCALAR_OUTPUT_COUNT, 0)
SCALAR_OUTPUT_OFFSETS = np.array([3, 9, 0], np.float32)  # Typical values of those logits, for an output of zeros.
MIN_STUDENT_ON_GRID_PROBABILITY = 0.99  # Below it, the teacher decides whether a row has the flag OFF_GRID.
# Limits on a component's width, as fractions of the redshift range. qp's quantiles lose accuracy with wider ones.
MIN_RELATIVE_SIGMA, MAX_RELATIVE_SIGMA = 0.0012, 0.15
MEAN_OUTPUT_SCALE, INITIAL_RELATIVE_SIGMA, MAX_MIXTURE_LOGIT = 0.5, 0.04, 15.0


@dataclass(frozen=True, kw_only=True)
class StudentOptions(SeedOptions):
    """The training of a distilled model's network."""

    student_rows: int = option(
        140_000, "The number of survey rows, and copies of them, that the teacher labels.", within=(1000, 2_000_000)
    )
    student_epochs: int = option(25, "The number of passes over those rows.", within=(1, 1000))


def build_student_network(layers: LayerBuilder, x: Tensor) -> Tensor:
    """Build the network that maps a galaxy's features to its mixture's parameters and its scalar outputs.

    Parameters
    ----------
    layers, x
        The builder that creates or supplies the layers, and the scaled features.
    """
    hidden = add_dense_stack(layers, "hidden", x, STUDENT_HIDDEN_LAYERS, "silu")
    return layers.add_dense("output", hidden, 3 * MIXTURE_COMPONENT_COUNT + SCALAR_OUTPUT_COUNT, zeros=True)


@dataclass(frozen=True)
class BoundedMixtureHead:
    """The decoder of a network's output into Gaussians in redshift that lie between `zmin` and `zmax`.

    Attributes
    ----------
    initial_logits
        The position of each mean in ln(1 + z) for an output of zeros, as the logit of a fraction of the range.
    """

    zmin: float
    zmax: float
    initial_logits: Array

    @classmethod
    def fit(cls, redshifts: Array, zmin: float, zmax: float) -> Self:
        """Start the means at evenly spaced quantiles.

        Parameters
        ----------
        redshifts
            Draws from the teacher's PDFs, of any shape.
        zmin, zmax
            The range of those PDFs.
        """
        quantiles = np.quantile(redshifts, (np.arange(MIXTURE_COMPONENT_COUNT) + 0.5) / MIXTURE_COMPONENT_COUNT)
        fractions = np.log((1 + quantiles) / (1 + zmin)) / np.log((1 + zmax) / (1 + zmin))
        return cls(zmin, zmax, compute_log_odds(fractions).astype(np.float32))

    def decode_components(self, ops: Any, output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the unnormalised weights, the means and the standard deviations, each as (components, rows).

        Parameters
        ----------
        ops
            NumPy, or the tensor operations of the training backend.
        output
            The transposed network output, shape (outputs, rows).
        """
        count, span = MIXTURE_COMPONENT_COUNT, self.zmax - self.zmin
        output = ops.clip(output[: 3 * count], -MAX_MIXTURE_LOGIT, MAX_MIXTURE_LOGIT)
        mean_odds = ops.exp(-MEAN_OUTPUT_SCALE * output[count : 2 * count] - self.initial_logits[:, None])
        log_span = float(np.log((1 + self.zmax) / (1 + self.zmin)))
        means = (1 + self.zmin) * ops.exp(log_span / (1 + mean_odds)) - 1
        free_sigmas = span * (INITIAL_RELATIVE_SIGMA * ops.exp(output[2 * count :]) + MIN_RELATIVE_SIGMA)
        distances = ops.minimum(means - self.zmin, self.zmax - means) / MIN_SIGMAS_FROM_RANGE_END
        max_sigmas = ops.clip(distances, 1e-5, span * MAX_RELATIVE_SIGMA)
        return ops.exp(output[:count]), means, max_sigmas / ops.sqrt(1 + ops.square(max_sigmas / free_sigmas))


class StudentInputs(NamedTuple):
    """The preprocessed photometry of some galaxies, with one row for each.

    Attributes
    ----------
    measurements
        The magnitudes, averaged over any imputations, and then the extra features.
    log_errors, is_unobserved
        The logarithms of the magnitude errors, and the mask of the unobserved bands, each of shape (rows, bands).
    weights
        The weights by which the teacher mixes its PDFs, shape (rows, weights).
    """

    measurements: Array
    log_errors: Array
    is_unobserved: Array
    weights: Array

    @classmethod
    def from_preprocessed(cls, preprocessed: PreprocessedBatch) -> Self:
        """Extract the inputs.

        Parameters
        ----------
        preprocessed
            The result of the teacher's preprocessor.
        """
        imputed, photometry = preprocessed.imputed, preprocessed.photometry
        weights = [imputed.in_distribution_weight, preprocessed.excess_noise_weight]
        weights += [np.sqrt(preprocessed.class_columns["p_quasar"])] if preprocessed.class_columns else []
        return cls(
            imputed.average_draws(imputed.inputs),
            np.log(photometry.errors),
            np.isnan(photometry.magnitudes),
            np.array(weights).T,
        )

    def compute_band_patterns(self) -> Array:
        """Return an integer for each row, whose bits are its unobserved bands."""
        return np.asarray(sum(mask.astype(np.int64) << index for index, mask in enumerate(self.is_unobserved.T)))

    def stack_continuous_values(self) -> Array:
        """Return the `measurements` and `log_errors` as one matrix."""
        return np.vstack([self.measurements.T, self.log_errors.T]).T


@dataclass(frozen=True)
class StudentDomain:
    """The distribution of the rows that a student was trained on.

    Attributes
    ----------
    locus
        A Gaussian mixture of their measurements and errors.
    band_patterns
        The frequent results of `StudentInputs.compute_band_patterns`.
    """

    locus: LocusMixture
    band_patterns: Array

    def contains_rows(self, inputs: StudentInputs) -> Array:
        """Return a mask of the rows that are within the distribution.

        Parameters
        ----------
        inputs
            The galaxies to test.
        """
        is_dense = self.locus.compute_log_density(inputs.stack_continuous_values()) >= self.locus.log_density_threshold
        return np.asarray(is_dense & (inputs.compute_band_patterns() == self.band_patterns[:, None]).any(axis=0))


@dataclass(frozen=True)
class StudentEncoder:
    """The encoder of `StudentInputs` into unscaled network inputs.

    Attributes
    ----------
    features
        The linear features of the measurements.
    incomplete_band_indices
        The bands whose absence is an input.
    """

    features: LinearFeatures
    incomplete_band_indices: Array

    def encode_inputs(self, inputs: StudentInputs) -> Array:
        """Return the feature matrix in column-major order, shape (rows, features).

        Parameters
        ----------
        inputs
            The galaxies to encode.
        """
        is_unobserved = inputs.is_unobserved.T[self.incomplete_band_indices]
        blocks = [self.features(inputs.measurements).T, inputs.log_errors.T, is_unobserved, inputs.weights.T]
        return np.concatenate(blocks, out=np.empty((sum(map(len, blocks)), len(inputs.weights)), np.float32)).T


class StudentOutput(NamedTuple):
    """A student's predictions, with one row for each galaxy.

    Attributes
    ----------
    inlier_logits
        The logit of the teacher's inlier probability, before calibration.
    spectroscopic_support
        The spectra's weight in the teacher's PDF.
    is_valid
        Whether the prediction may replace the teacher's.
    """

    pdfs: MixturePdfs
    inlier_logits: Array
    spectroscopic_support: Array
    is_valid: Array


@dataclass(frozen=True)
class Student:
    """A network that was trained on a chain's outputs for one survey.

    Attributes
    ----------
    calibration_coefficients
        The logit of the confidence is the dot product of these with the result of `stack_confidence_terms`.
    check_scores
        Its agreement with the teacher on other rows of the survey, by name.
    """

    options: StudentOptions
    encoder: StudentEncoder
    scaler: InputScaler
    network: TrainedNetwork
    mixture_head: BoundedMixtureHead
    domain: StudentDomain
    calibration_coefficients: Array
    check_scores: dict[str, float]

    def __post_init__(self) -> None:
        shapes = (self.calibration_coefficients.shape, self.mixture_head.initial_logits.shape)
        check_model_consistency(shapes == ((3,), (MIXTURE_COMPONENT_COUNT,)), "student")

    def covers_grid(self, grid_points: Array) -> bool:
        """Test whether a grid has the redshift range that the student was trained for.

        Parameters
        ----------
        grid_points
            Increasing redshifts.
        """
        return bool(grid_points[0] == self.mixture_head.zmin and grid_points[-1] == self.mixture_head.zmax)

    def predict_outputs(self, preprocessed: PreprocessedBatch, grid_points: Array) -> StudentOutput:
        """Evaluate the network. A training galaxy's result is not valid, because the teacher's members have seen it.

        Parameters
        ----------
        preprocessed
            The result of the teacher's preprocessor.
        grid_points
            A grid for which `covers_grid` holds.
        """
        inputs, flags = StudentInputs.from_preprocessed(preprocessed), preprocessed.flags
        output = self.network.predict(build_student_network, self.scaler(self.encoder.encode_inputs(inputs)))
        output = np.ascontiguousarray(output.T)
        output[-SCALAR_OUTPUT_COUNT:] += SCALAR_OUTPUT_OFFSETS[:, None]
        components = np.array(self.mixture_head.decode_components(np, output))
        components[0] /= sum(components[0])
        on_grid_probability = expit(output[ON_GRID_OUTPUT])
        is_valid = self.domain.contains_rows(inputs) & (on_grid_probability >= MIN_STUDENT_ON_GRID_PROBABILITY)
        is_valid &= ~(Flag.TRAINING_ROW | Flag.NO_PHOTOMETRY).is_set(flags)
        pdfs = MixturePdfs(grid_points, on_grid_probability, flags, components)
        return StudentOutput(pdfs, output[INLIER_OUTPUT], expit(output[SUPPORT_OUTPUT]), is_valid)

    def compute_inlier_probability(self, output: StudentOutput, zphot: Array, boundary: float) -> Array:
        """Compute the calibrated probability that each point estimate is an inlier.

        Parameters
        ----------
        output, zphot, boundary
            As for `stack_confidence_terms`.
        """
        terms = stack_confidence_terms(output, zphot, boundary)
        return np.asarray(expit(sum(self.calibration_coefficients[:, None] * terms)))


def stack_confidence_terms(output: StudentOutput, zphot: Array, boundary: float) -> Array:
    """Return the network's logit, 1, and the logit of the mixture's own inlier probability, shape (3, rows).

    Parameters
    ----------
    output
        The student's predictions.
    zphot, boundary
        The point estimates, and the scaled error beyond which they are outliers.
    """
    mixture_logits = compute_log_odds(output.pdfs.compute_inlier_probability(zphot, boundary).clip(0, 1))
    return np.array([output.inlier_logits, np.ones(len(zphot)), mixture_logits])
