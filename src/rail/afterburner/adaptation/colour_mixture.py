"""A Student-t mixture model of the galaxy locus in magnitude and colour, and the fit of colour offsets against it.

Two catalogues contain different galaxy populations, so their mean colours do not constrain their zero points. The locus
is thin, however, and an offset perpendicular to it is identifiable for any population. Each offset fit therefore treats
the component weights as nuisance parameters.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.efficient_scores import ColourShift, EfficientScores
from rail.afterburner.utils.arrays import Array

STUDENT_T_DEGREES_OF_FREEDOM = 8.0  # Heavy tails make the offsets robust to stars and blends.
MAX_COLOUR_MIXTURE_COMPONENTS = 48
MIN_COMPONENT_ROWS_PER_DIMENSION = 8  # Limits the component count for small samples.
MIXTURE_EM_ITERATIONS = 25
COVARIANCE_PRIOR_COUNT = 5.0  # Pseudo-count of the pooled scale matrix, which keeps small components non-singular.
MIN_COLOUR_COMPONENT_SCALE = 0.003  # Magnitudes.
WEIGHT_PSEUDO_COUNT = 0.05
MAX_SHIFT_ITERATIONS = 15
SHIFT_CONVERGENCE_TOLERANCE = 5e-4  # Magnitudes.
CURVATURE_DIFFERENCE_STEP = 0.4  # Finite-difference step for the Hessian, in units of the per-galaxy standard error.
MIN_LIKELIHOOD_CURVATURE = 0.1  # Floor on the Hessian's eigenvalues in those units. Smaller ones are mostly noise.
WEIGHT_EM_ITERATIONS = 6  # Expectation-maximisation (EM) iterations on the component weights, per Newton step.


def to_magnitude_colour_points(magnitudes: Array, reference_band_index: int) -> Array:
    """Convert magnitudes to points of the same shape: the reference magnitude, then the colours of adjacent bands.

    Parameters
    ----------
    magnitudes
        Shape (rows, bands).
    reference_band_index
        The band whose magnitude is the first coordinate.
    """
    return np.column_stack([magnitudes[:, reference_band_index], -np.diff(magnitudes)])


@dataclass(frozen=True)
class ColourMixture:
    """A mixture of multivariate Student-t distributions in the space of `to_magnitude_colour_points`.

    Attributes
    ----------
    weights, means
        Shapes (components,) and (components, dimensions).
    precisions
        The inverse scale matrices, shape (components, dimensions, dimensions).
    """

    weights: Array
    means: Array
    precisions: Array

    @classmethod
    def fit(cls, points: Array, rng: np.random.Generator) -> Self:
        """Fit a mixture by expectation-maximisation.

        scikit-learn's mixture is not used because it has no heavy tails and takes a second to import.

        Parameters
        ----------
        points
            Magnitude-colour points, shape (rows, dimensions).
        rng
            Selects the initial means.
        """
        n_rows, n_dimensions = points.shape
        n_components = int(
            np.clip(n_rows // (MIN_COMPONENT_ROWS_PER_DIMENSION * n_dimensions), 1, MAX_COLOUR_MIXTURE_COMPONENTS)
        )
        return cls.from_random_points(points, n_components, rng).fit_samples([points], MIXTURE_EM_ITERATIONS)

    @classmethod
    def from_random_points(cls, points: Array, component_count: int, rng: np.random.Generator) -> Self:
        """Create the initial mixture of an EM fit.

        Parameters
        ----------
        points, rng
            As for `fit`.
        component_count
            The number of components.
        """
        initial_precision = np.diag(20 / (points.var(axis=0) + MIN_COLOUR_COMPONENT_SCALE**2))
        return cls(
            np.full(component_count, 1 / component_count),
            rng.choice(points, component_count, False),
            np.tile(initial_precision, (component_count, 1, 1)),
        )

    def fit_samples(
        self, samples: Sequence[Array], iterations: int, prior_count: float = COVARIANCE_PRIOR_COUNT
    ) -> Self:
        """Run EM from this mixture, on samples that share their components but have separate weights.

        Parameters
        ----------
        samples
            Each sample's points, shape (rows, dimensions). The result has the weights of the first.
        iterations
            The number of EM iterations.
        prior_count
            The pseudo-count of the pooled scale matrix in each component's.
        """
        mixture, n_dimensions, n_rows = self, self.means.shape[1], sum(map(len, samples))
        features, weights = list(map(_build_quadratic_features, samples)), [self.weights] * len(samples)
        for _ in range(iterations):
            counts, feature_sums = np.zeros(len(self.weights)), np.zeros((len(self.weights), features[0].shape[1]))
            for index, sample_features in enumerate(features):
                responsibilities, robust_weights, _ = mixture._compute_responsibilities(
                    mixture._compute_squared_distances(sample_features), weights[index]
                )
                sample_counts = responsibilities.sum(axis=0, dtype=float)
                weights[index] = (sample_counts + 0.1) / len(sample_features)
                counts += sample_counts
                feature_sums += robust_weights.astype(float).T @ sample_features
            product_sums, point_sums, weight_sums = np.split(feature_sums, [n_dimensions**2, -1], axis=1)
            means = point_sums / (weight_sums + 1e-12)
            scatter_matrices = product_sums - weight_sums * _compute_outer_products(means)
            scatter_matrices += prior_count * scatter_matrices.sum(axis=0) / n_rows
            scales = (scatter_matrices / (counts + prior_count)[:, None]).reshape(-1, n_dimensions, n_dimensions)
            precisions = np.linalg.inv(scales + MIN_COLOUR_COMPONENT_SCALE**2 * np.eye(n_dimensions))
            mixture = type(self)(weights[0], means, precisions)
        return mixture

    def fit_shift(
        self, points: Array, initial_offsets: Array | float = 0.0, steps: int = MAX_SHIFT_ITERATIONS
    ) -> ColourShift:
        """Fit the colour offsets of a sample by maximum likelihood, with free component weights.

        Parameters
        ----------
        points
            Magnitude-colour points, shape (rows, dimensions).
        initial_offsets
            The starting colour offsets in magnitudes: a scalar, or shape (colours,).
        steps
            The maximum number of Newton steps.
        """
        offsets, weights = initial_offsets + np.zeros(points.shape[1] - 1), self.weights
        for _ in range(steps):
            current = self._compute_offset_scores(points, offsets, weights)
            step = current.compute_newton_step(offsets)
            offsets, weights = offsets + step, current.component_weights
            if np.abs(step).max() < SHIFT_CONVERGENCE_TOLERANCE:
                break
        return ColourShift(weights, current.scores, current.mean_log_likelihood, current.gradient, offsets)

    def fit_offsets_by_em(self, points: Array, initial_offsets: Array | float, iterations: int) -> tuple[Array, float]:
        """Fit colour offsets by EM, which converges more slowly than `fit_shift` but is stable for a few rows.

        Parameters
        ----------
        points, initial_offsets
            As for `fit_shift`.
        iterations
            The number of EM iterations.

        Returns
        -------
        tuple
            The offsets in magnitudes, shape (colours,), and the mean log Mahalanobis distance that they leave.
        """
        offsets, mixture = initial_offsets + np.zeros(points.shape[1] - 1), self
        for _ in range(iterations):
            responsibilities, robust_weights, _ = mixture.run_e_step(points - np.append(0, offsets))
            offsets = self.solve_offsets(points, robust_weights)
            mixture = mixture.with_counts(responsibilities.sum(axis=0))
        return offsets, float(self.compute_log_mahalanobis_distances(points - np.append(0, offsets)).mean())

    def run_e_step(self, points: Array) -> tuple[Array, Array, Array]:
        """Return the responsibilities and robust weights, each (rows, components), and each row's log-density.

        Parameters
        ----------
        points
            Shape (rows, dimensions).
        """
        distances = self._compute_squared_distances(_build_quadratic_features(points))
        return self._compute_responsibilities(distances, self.weights)

    def solve_offsets(self, points: Array, robust_weights: Array) -> Array:
        """Run the M-step for the colour offsets of a sample, and return them in magnitudes, shape (colours,).

        Parameters
        ----------
        points
            Magnitude-colour points without any offsets subtracted, shape (rows, dimensions).
        robust_weights
            From `run_e_step`, shape (rows, components).
        """
        weight_sums = robust_weights.sum(axis=0, dtype=float) + 1e-9
        residual_sums = robust_weights.T @ points - weight_sums[:, None] * self.means
        return np.linalg.solve(
            np.einsum("k,kij->ij", weight_sums, self.precisions[:, 1:, 1:]),
            np.einsum("kij,kj->i", self.precisions[:, 1:], residual_sums),
        )

    def with_counts(self, counts: Array) -> Self:
        """Return this mixture with weights proportional to `counts` plus `WEIGHT_PSEUDO_COUNT`.

        Parameters
        ----------
        counts
            The expected number of points in each component.
        """
        return replace(self, weights=(counts + WEIGHT_PSEUDO_COUNT) / (counts + WEIGHT_PSEUDO_COUNT).sum())

    @property
    def colour_precision(self) -> Array:
        """The mean precision of the colours, which bounds the Fisher information of their offsets per galaxy."""
        return np.einsum("k,kij->ij", self.weights / self.weights.sum(), self.precisions[:, 1:, 1:])

    def inflate_scales(self, factor: float) -> Self:
        """Return this mixture with the conditional scatter of its colours multiplied by `factor`.

        Parameters
        ----------
        factor
            The ratio of the standard deviations at fixed magnitude.
        """
        scales = np.linalg.inv(self.precisions)
        scales[:, 1:, 1:] += (factor**2 - 1) * np.linalg.inv(self.precisions[:, 1:, 1:])
        return replace(self, precisions=np.linalg.inv(scales))

    def compute_sandwich_covariance(self, points: Array, shift: ColourShift) -> Array:
        """Compute the per-galaxy covariance of fitted colour offsets by the sandwich formula (White 1982).

        A sample that occupies only part of the locus constrains offsets along it less than its scores imply. The
        Hessian of the profile likelihood is therefore also estimated, by central differences of the gradient.

        Parameters
        ----------
        points
            Magnitude-colour points without the offsets subtracted, shape (rows, dimensions).
        shift
            The result of `fit_shift` for the sample.

        Returns
        -------
        The covariance in mag², shape (colours, colours). Divide it by the sample size.
        """
        # Each row is a step of one per-galaxy standard error.
        unit_steps = np.linalg.inv(np.linalg.cholesky(shift.fisher_information))

        def compute_gradient(step: Array) -> Array:
            return self._compute_offset_scores(
                points,
                shift.colour_offsets + CURVATURE_DIFFERENCE_STEP * step,
                shift.component_weights,
                5 * WEIGHT_EM_ITERATIONS,
            ).gradient

        whitened_hessian = (
            np.array([compute_gradient(-step) - compute_gradient(step) for step in unit_steps])
            @ unit_steps.T
            / (2 * CURVATURE_DIFFERENCE_STEP)
        )
        curvatures, eigenvectors = np.linalg.eigh((whitened_hessian + whitened_hessian.T) / 2)
        covariance_factor = unit_steps.T @ eigenvectors / curvatures.clip(MIN_LIKELIHOOD_CURVATURE, 1)
        return np.asarray(covariance_factor @ covariance_factor.T)

    def compute_log_mahalanobis_distances(self, points: Array) -> Array:
        """Compute the logarithm of each point's responsibility-weighted mean squared Mahalanobis distance.

        Parameters
        ----------
        points
            Magnitude-colour points, shape (rows, dimensions).
        """
        distances = self._compute_squared_distances(_build_quadratic_features(points))
        return np.log(
            (self._compute_responsibilities(distances, self.weights)[0] * distances).sum(axis=1, dtype=float) + 1e-3
        )

    def compute_efficient_scores(
        self, points: Array, initial_weights: Array, jacobian: Array, em_iterations: int = WEIGHT_EM_ITERATIONS
    ) -> EfficientScores:
        """Refit the component weights to a sample, and compute its efficient scores.

        Parameters
        ----------
        points
            Magnitude-colour points with the current displacement subtracted, shape (rows, dimensions).
        initial_weights
            The starting component weights, shape (components,).
        jacobian
            The derivatives of the components' mean colours with respect to the parameters, shape
            (components, parameters, colours), or (parameters, colours) if they are equal for all components.
        em_iterations
            The number of EM iterations on the weights.
        """
        responsibilities, robust_weights, log_densities = self._compute_responsibilities(
            self._compute_squared_distances(_build_quadratic_features(points)), initial_weights
        )
        weight_ratios: Array = np.ones(len(initial_weights), np.float32)  # Single precision suffices, and is faster.
        expected_counts = (len(points) * initial_weights).astype(np.float32)
        for _ in range(em_iterations):
            weight_ratios = (
                weight_ratios * (responsibilities.T @ (1 / (responsibilities @ weight_ratios))) + WEIGHT_PSEUDO_COUNT
            ) / expected_counts
        likelihood_ratios = responsibilities @ weight_ratios
        responsibility_ratios = weight_ratios / likelihood_ratios[:, None]
        responsibilities *= responsibility_ratios
        robust_weights *= responsibility_ratios

        # The score of x is the sum over components k of robust_weight_k * jacobian_k @ precision_k @ (x - mean_k).
        precision_jacobian = (jacobian @ self.precisions[:, 1:]).astype(np.float32)
        projected_means = np.einsum("kpj,kj->kp", precision_jacobian, self.means).astype(np.float32)
        row_jacobians = (robust_weights @ precision_jacobian.reshape(len(initial_weights), -1)).reshape(
            len(points), *precision_jacobian.shape[1:]
        )
        raw_scores = (
            np.einsum("npj,nj->np", row_jacobians, points.astype(np.float32)) - robust_weights @ projected_means
        )
        # Ridge regression on the responsibilities projects out the scores of the component weights.
        ridge = max(0.1, 100 / len(points))  # A few rows would otherwise be fitted exactly, and leave no scores.
        coefficients = np.linalg.solve(
            responsibilities.T @ responsibilities + ridge * np.eye(len(initial_weights)),
            responsibilities.T @ raw_scores,
        )
        scores = (raw_scores - responsibilities @ coefficients.astype(np.float32)).astype(float)
        mean_log_likelihood = float(np.mean(log_densities + np.log(likelihood_ratios), dtype=float))
        return EfficientScores(
            initial_weights * weight_ratios, scores, mean_log_likelihood, raw_scores.mean(axis=0, dtype=float)
        )

    def _compute_offset_scores(
        self, points: Array, colour_offsets: Array, weights: Array, em_iterations: int = WEIGHT_EM_ITERATIONS
    ) -> EfficientScores:
        return self.compute_efficient_scores(
            points - np.append(0, colour_offsets), weights, np.eye(len(colour_offsets)), em_iterations
        )

    @property
    def _precision_weighted_means(self) -> Array:
        return np.einsum("kij,kj->ki", self.precisions, self.means)

    def _compute_squared_distances(self, features: Array) -> Array:
        """Compute squared Mahalanobis distances, shape (rows, components), which are linear in quadratic `features`."""
        weighted_means = self._precision_weighted_means
        flat_precisions = self.precisions.reshape(len(self.means), -1)
        coefficients = np.column_stack(
            [flat_precisions, -2 * weighted_means, (weighted_means * self.means).sum(axis=1)]
        )
        distances = (features @ coefficients.T).astype(np.float32)
        return np.maximum(distances, 0, out=distances)

    def _compute_responsibilities(self, squared_distances: Array, weights: Array) -> tuple[Array, Array, Array]:
        """Run the E-step for the component `weights`.

        Returns
        -------
        responsibilities
            Shape (rows, components).
        robust_weights
            The responsibilities times the Student-t weights (dof + dimensions) / (dof + squared distance).
        log_densities
            The log-density of each row, up to a constant.
        """
        exponent = np.float32(STUDENT_T_DEGREES_OF_FREEDOM + self.means.shape[1])
        log_normalisations = (np.log(weights) + np.linalg.slogdet(self.precisions)[1] / 2).astype(np.float32)
        denominators = np.float32(STUDENT_T_DEGREES_OF_FREEDOM) + squared_distances
        # The remaining operations are in place, because these arrays dominate the time to measure a survey.
        log_joint = np.log(denominators)
        log_joint *= -exponent / 2
        log_joint += log_normalisations
        row_maxima = log_joint.max(axis=1, keepdims=True)
        log_joint -= row_maxima
        # The floor avoids subnormal numbers, which are slow to compute with.
        responsibilities = np.exp(np.maximum(log_joint, -30, out=log_joint), out=log_joint)
        row_sums = responsibilities.sum(axis=1, keepdims=True)
        responsibilities /= row_sums
        robust_weights = np.divide(exponent, denominators, out=denominators)
        robust_weights *= responsibilities
        return responsibilities, robust_weights, (row_maxima + np.log(row_sums))[:, 0]


def _compute_outer_products(points: Array) -> Array:
    """Compute each point's flattened outer product with itself, shape (rows, dimensions²)."""
    columns = np.ascontiguousarray(points.T)  # NumPy is slow along a short last axis.
    return (columns[:, None] * columns).reshape(-1, len(points)).T


def _build_quadratic_features(points: Array) -> Array:
    """Return, for each point, the pairwise products of its coordinates, the coordinates, and 1."""
    return np.vstack([_compute_outer_products(points).T, points.T, np.ones(len(points))]).T
