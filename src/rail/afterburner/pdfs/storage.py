"""The storage formats of PDFs."""

from dataclasses import dataclass

import numpy as np

from rail.afterburner.pdfs.gridded import GridOptions, Pdfs, compute_cell_edges
from rail.afterburner.pdfs.mixtures import MIXTURE_COLUMNS
from rail.afterburner.utils.arrays import Array, Columns, iterate_slices
from rail.afterburner.utils.options import Options, option

PACKED_LOG_FLOOR = -4.5
MAX_COMPACT_GRID_POINTS = 256
PACKING_ROWS_PER_CHUNK = 200
DENSITY_FLOOR = np.float32(1e-6)  # Negligible, but keeps every PDF non-zero and qp's rounded values positive.
MAX_SPIKE_SIGMA_GRID_STEPS = 0.445  # A PDF that is non-zero at a single point has a zsigma of 0.437 grid steps.
# Peak density times grid step. Below this, no PDF has 68% of its probability within ± MAX_SPIKE_SIGMA_GRID_STEPS.
MIN_SPIKE_PROBABILITY = 0.75
SPIKE_BROADENING_FRACTION = np.float32(0.05)  # Gives a variance well above single-precision rounding error.
PDF_COLUMNS = ("yvals", "ypacked", "ymax", *MIXTURE_COLUMNS)


@dataclass(frozen=True, kw_only=True)
class StorageOptions(Options):
    """The storage format of PDFs."""

    storage: str = option(
        "full",
        "`compact` stores one byte for each of at most 256 grid points, as qp's packed_interp. `mixture` stores six "
        "Gaussians, as qp's mixmod.",
        choices=("full", "compact", "mixture"),
    )

    def get_output_grid(self, grid: GridOptions) -> Array:
        """Return the redshifts at which PDFs are written. They are uniformly spaced, as qp's moments assume.

        Parameters
        ----------
        grid
            Requested grid. Compact storage limits it to `MAX_COMPACT_GRID_POINTS` points.
        """
        if self.storage != "compact" or grid.nzbins <= MAX_COMPACT_GRID_POINTS:
            return grid.points
        return np.linspace(grid.zmin, grid.zmax, MAX_COMPACT_GRID_POINTS)

    def taper_endpoints(self, pdfs: Pdfs) -> None:
        """Reduce each density to nearly zero at the ends of the grid, and renormalise it.

        qp's moments give the two endpoints twice the weight that its normalisation does, so a PDF that the grid
        truncates would get a biased mean and a negative variance. A point at z = 0 does not contribute to a moment, so
        it is unchanged except in compact storage, which qp renormalises.

        Parameters
        ----------
        pdfs
            PDFs to modify in place.
        """
        density, widths = pdfs.density, np.diff(compute_cell_edges(pdfs.grid)).astype(np.float32)
        inward_steps = {-1: -1} | ({0: 1} if pdfs.grid[0] > 0 or self.storage == "compact" else {})
        endpoint_mass = np.zeros(len(density), np.float32)
        for end, step in inward_steps.items():
            endpoint_mass += density[:, end] * widths[end]
            density[:, end + step] = np.maximum(density[:, end + step], DENSITY_FLOOR * density[:, end])
            density[:, end] = np.minimum(density[:, end], DENSITY_FLOOR * density[:, end + step])
        rows = np.flatnonzero(endpoint_mass > DENSITY_FLOOR)
        density[rows] /= (density[rows] * widths).sum(axis=1, keepdims=True)

    def encode_densities(self, density: Array) -> Columns:
        """Return the column `yvals` for full storage, or `ypacked` and `ymax` for compact storage.

        Parameters
        ----------
        density
            Densities, shape (rows, points).
        """
        if self.storage == "full":
            return {"yvals": density}
        peaks = density.max(axis=1, keepdims=True)
        packed = np.empty(density.shape, np.uint8)
        for rows in iterate_slices(len(density), PACKING_ROWS_PER_CHUNK):
            relative_density = np.maximum(density[rows] / peaks[rows], np.float32(10**PACKED_LOG_FLOOR))
            packed[rows] = np.log(relative_density) * np.float32(-255 / PACKED_LOG_FLOOR / np.log(10)) + np.float32(
                255.5
            )
        return {"ypacked": packed, "ymax": peaks}


def unpack_densities(packed: Array, log_floor: float = PACKED_LOG_FLOOR) -> Array:
    """Decode compact densities, relative to each row's maximum.

    Parameters
    ----------
    packed
        Logarithmically quantised densities as uint8, shape (rows, points). Code 0 decodes to zero.
    log_floor
        log10 of the relative density at the lower end of the quantisation range.
    """
    levels = 10 ** (log_floor * (1 - np.arange(256) / 255))
    return np.append(0, levels[1:]).astype(np.float32)[packed]


def broaden_spikes(pdfs: Pdfs, zsigma: Array) -> bool:
    """Move some density from each single-point PDF to the adjacent grid points, and return whether there was any.

    qp computes a variance of zero for such a PDF, or a negative one by rounding, and then returns NaN as its width.

    Parameters
    ----------
    pdfs
        PDFs on a uniform grid, modified in place.
    zsigma
        Half-width of each PDF's central 68% interval.
    """
    rows = np.flatnonzero(zsigma < MAX_SPIKE_SIGMA_GRID_STEPS * (pdfs.grid[1] - pdfs.grid[0]))
    peak_indices = pdfs.density[rows].argmax(axis=1)
    for side in (-1, 1):
        is_interior = (peak_indices + side > 0) & (peak_indices + side < len(pdfs.grid) - 1)
        transferred = SPIKE_BROADENING_FRACTION * pdfs.density[rows[is_interior], peak_indices[is_interior]]
        pdfs.density[rows[is_interior], peak_indices[is_interior]] -= transferred
        pdfs.density[rows[is_interior], peak_indices[is_interior] + side] += transferred
    return bool(len(rows))
