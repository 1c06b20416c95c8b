"""The fit of one bin's n(z), amplitude and bias evolution to its cross-correlations.

The model is w(z) / √(w_rr Δz) = A n(z) (1 + z)^γ + offsets. n(z) is a shifted template plus smooth shape changes.
About the best shift the model is linear with Gaussian priors, so the mean redshift is a linear function of the data.
"""

from dataclasses import dataclass

import numpy as np

from rail.afterburner.clustering.correlation import CrossCorrelations, compute_jackknife_covariance
from rail.afterburner.clustering.pair_counts import compute_angular_diameter_distances
from rail.afterburner.nz.correction import compute_mean_and_std, shift_to_means
from rail.afterburner.nz.result import compute_interval_masses
from rail.afterburner.pdfs.gridded import compute_cell_edges
from rail.afterburner.utils.arrays import Array

TEMPLATE_SHIFTS = np.linspace(-0.15, 0.15, 61)  # In units of 1 + z.
GAUSSIAN_TEMPLATE_WIDTHS = (0.02, 0.035, 0.06, 0.1, 0.16)  # In ln(1 + z), for bins without a photometric n(z).
BIAS_SLOPE_PRIOR_WIDTH = 1.0  # Of γ.
SHARED_EVOLUTION_PRIOR_WIDTH = 0.3  # Of the power of the references' amplitude that the bin's bias also follows.
VARIANCE_SMOOTHING_KERNEL = (1, 2, 1, 2, 1)
SHIFT_PRIOR_WIDTH = 0.1
SHAPE_MODE_SPACING, SHAPE_ENVELOPE_WIDTH = 0.04, 0.1  # In ln(1 + z).
MIN_CLUSTERING_SIGNAL_TO_NOISE, MIN_COVERED_FRACTION = 3.5, 0.8


@dataclass(frozen=True)
class BinFit:
    """The clustering estimate of one bin.

    Attributes
    ----------
    slice_densities
        The measured n(z) in each slice, as (slices, 1 + regions), for the full and the leave-one-out samples.
    density
        The fitted n(z) on the grid, as (points,).
    means
        Its mean redshift, as (1 + regions,).
    bias_slope_error
        The signed change of the mean for one prior width of γ.
    nuisance_error, shape_error
        The errors of the mean from the other nuisance terms, and from the changes of shape that are not constrained.
    """

    slice_densities: Array
    density: Array
    means: Array
    bias_slope_error: float
    nuisance_error: float
    shape_error: float


def fit_bin(
    correlations: CrossCorrelations, bin_index: int, grid: Array, template: Array | None, shape_width: float
) -> BinFit | str:
    """Fit one bin, and return the fit, or the reason why there is none.

    Parameters
    ----------
    correlations, bin_index
        The measurements, and the bin to fit.
    grid, template
        The redshift grid, and the bin's photometric n(z) on it. If None, the best Gaussian is the template.
    shape_width
        The prior width of the changes of shape, relative to the mean of the template and its smoothed version.
    """
    data = correlations.correlations[bin_index] / correlations.reference_amplitudes
    is_used = np.isfinite(data).all(axis=1)
    data, edges = np.where(is_used[:, None], data, 0), correlations.slice_edges
    variances = np.diag(compute_jackknife_covariance(data[:, 1:]))
    # A slice that fluctuates upwards also has a larger jackknife variance, so its weight uses its neighbours' too.
    is_used = variances > 0
    smoothed, counts = (np.convolve(values, VARIANCE_SMOOTHING_KERNEL, "same") for values in (variances, is_used))
    weights = np.divide(counts, smoothed, np.zeros(len(data)), where=is_used)
    if np.count_nonzero(weights) < len(weights) / 2:
        return "too few of its galaxies lie among the references"

    def average_over_slices(densities: Array) -> Array:
        return np.asarray(compute_interval_masses(grid, densities, edges.ravel())[:, ::2] / np.diff(edges)[:, 0])

    # Without randoms, w is relative to its mean over the references at the same angle, which scales with the distance.
    distances = compute_angular_diameter_distances(edges.mean(axis=1))
    offsets = np.array([np.ones(len(edges)), distances / distances.mean()]) / correlations.reference_amplitudes[:, 0]
    templates = _build_templates(grid, template)
    templates = templates[average_over_slices(templates) @ np.diff(edges)[:, 0] > MIN_COVERED_FRACTION / 2]
    if not len(templates):
        return "it lies outside the references' redshift range"
    best, amplitude, significance = _find_best_template(average_over_slices(templates), offsets, data[:, 0], weights)
    density = templates[best]
    if (covered := float(average_over_slices(density[None])[0] @ np.diff(edges)[:, 0])) < MIN_COVERED_FRACTION:
        return f"the references' redshift range covers {covered:.0%} of it (minimum {MIN_COVERED_FRACTION:.0%})"
    if significance < MIN_CLUSTERING_SIGNAL_TO_NOISE:
        return f"its signal-to-noise is {max(significance, 0):.1f} (minimum {MIN_CLUSTERING_SIGNAL_TO_NOISE:g})"

    cell_widths = np.diff(compute_cell_edges(grid))
    mean = float(compute_mean_and_std(density * cell_widths, grid)[0])
    # Each mode has unit prior variance. Those of the nuisance terms change the data but not n(z).
    tilt = BIAS_SLOPE_PRIOR_WIDTH * np.log((1 + grid) / (1 + mean)) * density
    slice_density, slice_tilt = average_over_slices(np.array([density, tilt]))
    log_amplitudes = np.log(correlations.reference_amplitudes[:, 0])
    shared_evolution = slice_density * (log_amplitudes - np.average(log_amplitudes, weights=slice_density))
    nuisance_basis = np.vstack(
        [density.max() * offsets, slice_density, slice_tilt, SHARED_EVOLUTION_PRIOR_WIDTH * shared_evolution]
    )
    residuals, weights = data / amplitude - slice_density[:, None], weights * amplitude**2
    modes = _build_density_modes(grid, density, shape_width)
    basis = np.vstack([nuisance_basis, average_over_slices(modes)])
    mean_changes = np.append(np.zeros(len(nuisance_basis)), modes @ ((grid - mean) * cell_widths))
    gain = np.linalg.solve((basis * weights) @ basis.T + np.eye(len(basis)), basis * weights)
    coefficients = gain @ residuals
    residual_changes = mean_changes @ gain @ basis.T - mean_changes
    fitted, means = (density + coefficients[5:, 0] @ modes).clip(min=0), mean + mean_changes @ coefficients
    total = 1 + coefficients[2] + (modes @ cell_widths) @ coefficients[5:]
    return BinFit(
        np.where(is_used[:, None], data / amplitude - basis[:2].T @ coefficients[:2], np.nan) / total,
        shift_to_means(grid, fitted[None], means[:1])[0],
        means,
        float(residual_changes[3]),
        float(np.linalg.norm(residual_changes[[0, 1, 2, 4]])),
        float(np.linalg.norm(residual_changes[5:])),
    )


def _build_templates(grid: Array, template: Array | None) -> Array:
    """Return the normalised shifts of `template`, or else Gaussians in ln(1 + z), as (templates, points)."""
    cell_widths, log_grid = np.diff(compute_cell_edges(grid)), np.log1p(grid)
    if template is None:
        centres = np.arange(0.01, log_grid[-1], 0.01)[:, None]
        templates = np.vstack(
            [np.exp(-(((log_grid - centres) / width) ** 2) / 2) for width in GAUSSIAN_TEMPLATE_WIDTHS]
        )
    else:
        shifts = TEMPLATE_SHIFTS * (1 + compute_mean_and_std(template * cell_widths, grid)[0])
        templates = np.array([np.interp(grid - shift, grid, template, 0, 0) for shift in shifts])
    templates = templates[templates.any(axis=1)]
    return np.asarray(templates / (templates @ cell_widths)[:, None])


def _find_best_template(templates: Array, offsets: Array, data: Array, weights: Array) -> tuple[int, float, float]:
    """Return the index, amplitude and signal-to-noise of the best of the (templates, slices), with free `offsets`."""
    scales = np.sqrt(weights)
    orthonormal_offsets = np.linalg.qr((offsets * scales).T)[0]
    projected = templates * scales - (templates * scales) @ orthonormal_offsets @ orthonormal_offsets.T
    norms = np.maximum(np.linalg.norm(projected, axis=1), 1e-300)
    significances = projected @ (data * scales) / norms
    best = int(significances.argmax())
    return best, float(significances[best] / norms[best]), float(significances[best])


def _build_density_modes(grid: Array, density: Array, shape_width: float) -> Array:
    """Return the changes of `density` by one prior width of a shift and of each local bump, as (modes, points)."""
    log_grid, cell_widths = np.log1p(grid), np.diff(compute_cell_edges(grid))
    kernel = np.exp(-((np.subtract.outer(log_grid, log_grid) / SHAPE_ENVELOPE_WIDTH) ** 2) / 2)
    envelope = (density + (density * cell_widths / (kernel @ cell_widths)) @ kernel) / 2
    centres = np.arange(0, log_grid[-1] + SHAPE_MODE_SPACING, SHAPE_MODE_SPACING)[:, None]
    bumps = np.exp(-(((log_grid - centres) / SHAPE_MODE_SPACING) ** 2))
    return np.vstack([-SHIFT_PRIOR_WIDTH * np.gradient(density, grid), shape_width * envelope * bumps])
