"""Conversion of an estimator's raw probabilities to calibrated PDFs on any grid.

Estimators use a working grid that is uniform in ln(1 + z) and spans every training redshift. The output grid therefore
does not bias redshifts, no probability accumulates at its edges, and the off-grid probability is known.
"""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import sparse

from rail.afterburner.kernels.compilation import compile_exact_kernel
from rail.afterburner.kernels.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast_scalar,
    compute_sqrt,
    load_vector,
    multiply_add,
    select_if_greater,
    select_maximum,
    store_vector,
)
from rail.afterburner.kernels.tiles import allocate_tile, read_tile, write_tile
from rail.afterburner.pdfs.gridded import GridOptions, Pdfs, compute_cell_edges, compute_off_grid_flags
from rail.afterburner.pdfs.rebinning import CsrArrays, build_integration_matrix, multiply_tile, to_csr_arrays
from rail.afterburner.utils.arrays import Array, check_model_consistency

MIN_LOG_GRID_NODES, MAX_LOG_GRID_NODES = 320, 4096
LOG_GRID_MARGIN = 0.05
PIT_COEFFICIENT_COUNT = 9


@dataclass(frozen=True)
class LogRedshiftGrid:
    """The working grid: `size` nodes at ln(1 + z) = 0, `log_step`, 2 `log_step` and so on."""

    log_step: float
    size: int

    def __post_init__(self) -> None:
        check_model_consistency(self.log_step > 0 and 2 <= self.size <= MAX_LOG_GRID_NODES, "working grid")

    @classmethod
    def from_redshifts(cls, redshifts: Array, output_grid: GridOptions) -> Self:
        """Build a working grid that spans the training redshifts.

        Parameters
        ----------
        redshifts
            Training redshifts.
        output_grid
            Grid whose resolution is matched at the median redshift, subject to `MIN_LOG_GRID_NODES` and
            `MAX_LOG_GRID_NODES`.
        """
        span = float(np.log1p(redshifts.max())) + LOG_GRID_MARGIN
        step = (output_grid.zmax - output_grid.zmin) / (output_grid.nzbins - 1) / (1 + np.median(redshifts))
        size = int(np.clip(span / step, MIN_LOG_GRID_NODES, MAX_LOG_GRID_NODES))
        return cls(span / (size - 1), size)

    @property
    def redshifts(self) -> Array:
        """The redshift of each node."""
        return np.expm1(self.log_step * np.arange(self.size))

    @property
    def edges(self) -> Array:
        """The redshifts of the cell edges: the midpoints between nodes in ln(1 + z), and the two end nodes."""
        return np.expm1(compute_cell_edges(self.log_step * np.arange(self.size)))

    def find_nearest_nodes(self, redshifts: Array) -> Array:
        """Return the index of the node nearest to each redshift in ln(1 + z).

        Parameters
        ----------
        redshifts
            Redshifts within the range of the grid.
        """
        return np.rint(np.log1p(redshifts) / self.log_step).astype(np.uint16)


@dataclass(frozen=True)
class PdfCalibrator:
    """Smooths, sharpens and recalibrates probabilities on a working grid, in that order.

    Attributes
    ----------
    prior
        The training n(z) as probability masses on `grid`: the PDF of a galaxy without informative photometry.
    smoothing_bandwidth
        Standard deviation of the Gaussian smoothing kernel, in ln(1 + z).
    sharpening
        The probabilities are raised to the power 1 + sharpening / 4.
    pit_density_coefficients
        Density of the held-out probability integral transform (PIT), as a polynomial in 2 PIT − 1 in ascending order.
        Multiplying the PDFs by it makes the PIT uniform.
    """

    grid: LogRedshiftGrid
    prior: Array
    smoothing_bandwidth: float
    sharpening: int
    pit_density_coefficients: Array

    def __post_init__(self) -> None:
        check_model_consistency(
            self.prior.shape == (self.grid.size,) and self.pit_density_coefficients.shape == (PIT_COEFFICIENT_COUNT,),
            "calibration",
        )
        check_model_consistency(0 <= self.smoothing_bandwidth <= 1 and 0 <= self.sharpening <= 8, "calibration")

    @classmethod
    def create_identity(cls, redshifts: Array, output_grid: GridOptions, weights: Array | None = None) -> Self:
        """Create a calibrator without smoothing, sharpening or PIT correction.

        Parameters
        ----------
        redshifts
            Training redshifts, which determine the working grid and the prior.
        output_grid
            Grid whose resolution the working grid matches.
        weights
            Sample weights of `redshifts`. None means equal weights.
        """
        from scipy.ndimage import gaussian_filter1d

        grid = LogRedshiftGrid.from_redshifts(redshifts, output_grid)
        counts = np.bincount(grid.find_nearest_nodes(redshifts), weights, grid.size).astype(float)
        bandwidth = max(np.log1p(redshifts).std() * len(redshifts) ** -0.2, grid.log_step)
        prior = gaussian_filter1d(counts, bandwidth / grid.log_step)
        return cls(grid, (prior / prior.sum()).astype(np.float32), 0.0, 0, np.eye(PIT_COEFFICIENT_COUNT)[0])

    def compute_pdfs(self, raw_probabilities: Array, mixing_weights: Array, points: Array) -> Pdfs:
        """Calibrate raw probabilities, mix them with the prior and resample them to an output grid.

        Parameters
        ----------
        raw_probabilities
            Unnormalised probability masses on the working grid, shape (rows, nodes).
        mixing_weights
            Weight of each row's calibrated PDF, from 0 to 1. The prior has the remaining weight.
        points
            Redshifts of the output grid.
        """
        check_model_consistency(raw_probabilities.shape == (len(mixing_weights), self.grid.size), "probabilities")
        density = np.empty((len(raw_probabilities), len(points)), np.float32)
        padded_weights, on_grid = np.zeros((2, len(raw_probabilities) + LANE_COUNT), np.float32)
        padded_weights[: len(raw_probabilities)] = mixing_weights
        parameters = self._compute_smoothing_taps(), self.sharpening, self.pit_density_coefficients.astype(np.float32)
        resampling = _build_resampling(self.grid, points.astype(float).tobytes())
        _calibrate_rows(
            np.ascontiguousarray(raw_probabilities, np.float32),
            padded_weights,
            self.prior,
            parameters,
            resampling,
            density,
            on_grid,
        )
        on_grid = on_grid[: len(raw_probabilities)]
        return Pdfs(points, density, on_grid, compute_off_grid_flags(on_grid))

    def fit_pit_correction(self, pit: Array, weights: Array) -> Self:
        """Return a copy whose PIT correction is fitted to held-out galaxies.

        Parameters
        ----------
        pit
            PIT values of their uncorrected PDFs, shape (rows,).
        weights
            Their sample weights.
        """
        from scipy.stats import beta

        # A mixture of beta densities is smooth and positive, even for a few hundred galaxies. It is fitted by
        # expectation-maximisation, with uniform pseudo-counts that shrink small samples towards no correction.
        counts, edges = np.histogram(pit, 200, (0, 1), weights=weights)
        centres = (edges[1:] + edges[:-1]) / 2
        orders = np.arange(PIT_COEFFICIENT_COUNT)
        basis = beta.pdf(centres[:, None], orders + 1, PIT_COEFFICIENT_COUNT - orders)
        counts = (counts + 0.5) / (counts + 0.5).sum()
        mixture_weights = np.full(PIT_COEFFICIENT_COUNT, 1 / PIT_COEFFICIENT_COUNT)
        for _ in range(300):
            mixture_weights *= (counts / (basis @ mixture_weights)) @ basis
        coefficients = np.polynomial.polynomial.polyfit(
            2 * centres - 1, basis @ mixture_weights, PIT_COEFFICIENT_COUNT - 1
        )
        return replace(self, pit_density_coefficients=coefficients)

    def drop_pit_correction(self) -> Self:
        """Return a copy without the PIT correction."""
        return replace(self, pit_density_coefficients=np.eye(PIT_COEFFICIENT_COUNT)[0])

    def _compute_smoothing_taps(self) -> Array:
        """Return the unnormalised Gaussian filter coefficients, truncated at 3.5σ."""
        sigma = max(self.smoothing_bandwidth / self.grid.log_step, 1e-3)
        radius = int(3.5 * sigma + 0.5)
        return np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2).astype(np.float32)


@functools.lru_cache(maxsize=8)
def _build_resampling(grid: LogRedshiftGrid, point_bytes: bytes) -> tuple[CsrArrays, Array, Array]:
    """Build the arrays that resample from `grid` to the output points, given as float64 bytes for the cache key.

    They are the matrix from masses to densities, the fraction of each node's mass that is on the output grid, and the
    widths of the output cells.
    """
    edges = compute_cell_edges(np.frombuffer(point_bytes))
    widths = np.diff(edges)
    integration_matrix = build_integration_matrix(np.arange(grid.size), np.log1p(edges) / grid.log_step)
    # Cell averaging and linear interpolation both broaden a peak. Subtracting an eighth of the second difference
    # cancels both, to second order in the grid step.
    coefficients = np.pad(np.full(len(widths) - 2, 1 / 8), 1)
    deconvolution = sparse.diags_array(
        [-coefficients[1:], 1 + 2 * coefficients, -coefficients[:-1]], offsets=[-1, 0, 1]
    )
    density_matrix = to_csr_arrays(deconvolution @ sparse.diags_array(1 / widths) @ integration_matrix)
    return density_matrix, integration_matrix.sum(axis=0).astype(np.float32), widths.astype(np.float32)


@compile_exact_kernel
def _calibrate_rows(
    raw_probabilities: Array,
    mixing_weights: Array,
    prior: Array,
    parameters: tuple[Array, int, Array],
    resampling: tuple[CsrArrays, Array, Array],
    density: Array,
    on_grid: Array,
) -> None:
    """Fill `density` and `on_grid`. `mixing_weights` and `on_grid` must be padded to the end of the last tile."""
    taps, sharpening, pit_density = parameters
    density_matrix, on_grid_fractions, widths = resampling
    padded, values = allocate_tile(len(prior) + len(taps) - 1), allocate_tile(len(widths))
    mass = padded[: len(prior)]  # Aliasing is safe: smoothing never reads an element that it has overwritten.
    for start in range(0, len(raw_probabilities), LANE_COUNT):
        padded[: len(taps) // 2] = 0
        read_tile(raw_probabilities, start, padded[len(taps) // 2 :])
        total = _smooth_and_sharpen(padded, taps, sharpening, mass)
        total = _apply_pit_correction(mass, total, pit_density)
        on_grid_mass, total = _mix_with_prior(mass, total, load_vector(mixing_weights, start), prior, on_grid_fractions)
        store_vector(
            on_grid, start, select_if_greater(on_grid_mass, 1e-9, on_grid_mass / select_maximum(total, on_grid_mass), 0)
        )
        multiply_tile(density_matrix, mass, values)
        _normalise_tile(values, widths, on_grid_mass)
        write_tile(values, density, start)


@compile_exact_kernel
def _smooth_and_sharpen(padded: Array, taps: Array, sharpening: int, mass: Array) -> SimdVector:
    """Fill `mass` with `padded` convolved with `taps` and raised to 1 + `sharpening` / 4, and return its sum."""
    total = broadcast_scalar(0)
    for node in range(len(mass)):
        value = broadcast_scalar(0)
        for offset in range(len(taps)):
            value = multiply_add(load_vector(padded, (node + offset) * LANE_COUNT), taps[offset], value)
        if sharpening:
            fourth_root = compute_sqrt(compute_sqrt(value))
            for _ in range(sharpening):
                value *= fourth_root
        store_vector(mass, node * LANE_COUNT, value)
        total += value
    return total


@compile_exact_kernel
def _apply_pit_correction(mass: Array, total: SimdVector, pit_density: Array) -> SimdVector:
    """Multiply `mass`, whose sum is `total`, by the PIT density in place, and return the new sum."""
    scale, cumulative, corrected_total = 1 / select_maximum(total, 1e-30), broadcast_scalar(0), broadcast_scalar(0)
    for node in range(len(mass)):
        value = load_vector(mass, node * LANE_COUNT)
        centred_pit = multiply_add(multiply_add(cumulative, 2, value), scale, -1)
        cumulative += value
        factor = broadcast_scalar(pit_density[PIT_COEFFICIENT_COUNT - 1])
        for order in range(PIT_COEFFICIENT_COUNT - 2, -1, -1):
            factor = multiply_add(factor, centred_pit, pit_density[order])
        value *= select_maximum(factor, 0)
        store_vector(mass, node * LANE_COUNT, value)
        corrected_total += value
    return corrected_total


@compile_exact_kernel
def _mix_with_prior(
    mass: Array, total: SimdVector, mixing_weight: SimdVector, prior: Array, on_grid_fractions: Array
) -> tuple[SimdVector, SimdVector]:
    """Mix the prior into `mass` in place, and return the mass on the output grid and the total mass."""
    mass_scale, prior_weight = (
        select_if_greater(total, 1e-30, mixing_weight / total, 0),
        select_if_greater(total, 1e-30, 1 - mixing_weight, 1),
    )
    on_grid_mass = total_mass = broadcast_scalar(0)
    for node in range(len(mass)):
        value = multiply_add(mass_scale, load_vector(mass, node * LANE_COUNT), prior_weight * prior[node])
        store_vector(mass, node * LANE_COUNT, value)
        on_grid_mass = multiply_add(value, on_grid_fractions[node], on_grid_mass)
        total_mass = multiply_add(value, 1 if 0 < node < len(mass) - 1 else 0.5, total_mass)
    return on_grid_mass, total_mass


@compile_exact_kernel
def _normalise_tile(values: Array, widths: Array, on_grid_mass: SimdVector) -> None:
    """Scale each PDF to unit area in place. A PDF without mass on the output grid becomes uniform."""
    area, span = broadcast_scalar(0), np.float32(0)
    for point in range(len(widths)):
        area = multiply_add(load_vector(values, point * LANE_COUNT), widths[point], area)
        span += widths[point]
    scale, uniform_density = (
        select_if_greater(on_grid_mass, 1e-9, 1 / area, 0),
        select_if_greater(on_grid_mass, 1e-9, 0, 1 / span),
    )
    for point in range(len(widths)):
        store_vector(
            values, point * LANE_COUNT, multiply_add(load_vector(values, point * LANE_COUNT), scale, uniform_density)
        )
