"""Extension of the default redshift grid to the range of a training set."""

import math
from dataclasses import replace

import numpy as np

from rail.afterburner.pdfs.calibration import LOG_GRID_MARGIN
from rail.afterburner.pdfs.gridded import MAX_GRID_POINTS, MAX_GRID_REDSHIFT, GridOptions
from rail.afterburner.utils.arrays import Array

# The grid is unchanged if no more than this fraction, or this number, of the training redshifts lie beyond it.
NEGLIGIBLE_OFF_GRID_FRACTION, NEGLIGIBLE_OFF_GRID_COUNT = 0.002, 2
EXTENDED_ZMAX_RESOLUTION = 0.5


def extend_grid(grid: GridOptions, redshift: Array, incoming_zmax: float = 0.0) -> GridOptions:
    """Return `grid` with further points of the same spacing, to cover the training redshifts and the incoming PDFs.

    Parameters
    ----------
    grid
        The default grid.
    redshift
        The valid training redshifts, shape (rows,).
    incoming_zmax
        The last redshift of the incoming PDFs' grid, or 0 if there are none.
    """
    zmax = incoming_zmax
    if np.count_nonzero(redshift > grid.zmax) > max(
        NEGLIGIBLE_OFF_GRID_FRACTION * len(redshift), NEGLIGIBLE_OFF_GRID_COUNT
    ):
        working_zmax = np.expm1(np.log1p(redshift.max()) + LOG_GRID_MARGIN)
        zmax = max(zmax, EXTENDED_ZMAX_RESOLUTION * math.ceil(working_zmax / EXTENDED_ZMAX_RESOLUTION))
    step = (grid.zmax - grid.zmin) / (grid.nzbins - 1)
    step_count = min(round((zmax - grid.zmin) / step), MAX_GRID_POINTS - 1)
    if step_count < grid.nzbins:
        return grid
    return replace(grid, zmax=min(round(grid.zmin + step * step_count, 9), MAX_GRID_REDSHIFT), nzbins=step_count + 1)
