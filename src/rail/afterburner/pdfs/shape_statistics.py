"""Shape statistics that detect whether PDFs come from a different estimator.

A fainter or noisier survey widens an estimator's PDFs, but PDFs of a given width keep their tail extent, peak height
and multimodality. The statistics are therefore compared at equal width.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.flags import Flag
from rail.afterburner.pdfs.density_kernels import ONE_SIGMA_LEVELS
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.utils.arrays import Array, check_model_consistency

SHAPE_STATISTIC_DESCRIPTIONS = (
    "the width of their 95% intervals",
    "the width of their 99% intervals",
    "the height of their peaks",
    "their multimodality",
)
SHAPE_TEST_SAMPLE_ROWS = 2000
MIN_SHAPE_TEST_ROWS = 200  # The median of fewer rows is too noisy to reject PDFs.
WIDTH_BIN_COUNT = 8
SHAPE_EXCLUDED_FLAGS = Flag.NOT_OBSERVED | Flag.NO_PHOTOMETRY | Flag.FAR_FROM_TRAINING | Flag.OFF_GRID | Flag.BAD_PDF
# Bounds on the shift of one estimator's median log statistic between fields: absolute, and in units of the
# statistic's scatter. A significant shift exceeds both.
MIN_LOG_SHAPE_SHIFT, MIN_STANDARDIZED_SHAPE_SHIFT = 0.12, 1.0


@dataclass(frozen=True)
class PdfShapeStatistics:
    """The distribution of the shape statistics of an estimator's PDFs.

    Attributes
    ----------
    log_width_edges
        Edges of `WIDTH_BIN_COUNT` bins in ln(σ / (1 + z)).
    medians
        Median logarithm of each statistic in `SHAPE_STATISTIC_DESCRIPTIONS`, shape (bins, statistics).
    scatters
        Half-width of the central 68% interval of each statistic's residuals from `medians`.
    """

    log_width_edges: Array
    medians: Array
    scatters: Array

    def __post_init__(self) -> None:
        check_model_consistency(
            self.medians.shape == (len(self.log_width_edges) - 1, *self.scatters.shape), "shapes of PDFs"
        )

    @classmethod
    def fit(cls, pdfs: Pdfs) -> Self | None:
        """Measure the shape statistics of an estimator.

        Parameters
        ----------
        pdfs
            Sample of its PDFs. Rows with `SHAPE_EXCLUDED_FLAGS` are ignored.

        Returns
        -------
        statistics
            None if fewer than `MIN_SHAPE_TEST_ROWS` rows remain, or if a width bin is empty.
        """
        log_widths, statistics = _compute_log_shape_statistics(pdfs)
        if len(log_widths) < MIN_SHAPE_TEST_ROWS:
            return None
        edges = np.quantile(log_widths, np.linspace(0.01, 0.99, WIDTH_BIN_COUNT + 1))
        bins = np.searchsorted(edges[1:-1], log_widths)
        if len(np.unique(bins)) < WIDTH_BIN_COUNT:
            return None
        medians = np.array([np.median(statistics[bins == index], axis=0) for index in range(WIDTH_BIN_COUNT)])
        low, high = np.quantile(statistics - medians[bins], ONE_SIGMA_LEVELS, axis=0)
        return cls(edges, medians, (high - low) / 2)

    def compute_normalized_shifts(self, pdfs: Pdfs) -> Array:
        """Return the absolute median shift of each log statistic, divided by its tolerance.

        Parameters
        ----------
        pdfs
            Sample of PDFs to compare with the fitted ones.

        Returns
        -------
        shifts
            Shape (statistics,). A value above 1 indicates a different estimator. All are 0 if fewer than
            `MIN_SHAPE_TEST_ROWS` rows without `SHAPE_EXCLUDED_FLAGS` are within `log_width_edges`.
        """
        log_widths, statistics = _compute_log_shape_statistics(pdfs)
        in_range = (log_widths >= self.log_width_edges[0]) & (log_widths <= self.log_width_edges[-1])
        if np.count_nonzero(in_range) < MIN_SHAPE_TEST_ROWS:
            return np.zeros(len(SHAPE_STATISTIC_DESCRIPTIONS))
        shifts = np.median(
            statistics[in_range] - self.medians[np.searchsorted(self.log_width_edges[1:-1], log_widths[in_range])],
            axis=0,
        )
        return np.abs(shifts) / np.maximum(MIN_LOG_SHAPE_SHIFT, MIN_STANDARDIZED_SHAPE_SHIFT * self.scatters)


def _compute_log_shape_statistics(pdfs: Pdfs) -> tuple[Array, Array]:
    """Return ln(σ / (1 + z)) and the log statistics, shape (rows, statistics), of rows without excluded flags."""
    pdfs = pdfs[~SHAPE_EXCLUDED_FLAGS.is_set(pdfs.flags)]
    q005, q025, q16, median, q84, q975, q995 = pdfs.compute_quantiles(
        (0.005, 0.025, ONE_SIGMA_LEVELS[0], 0.5, ONE_SIGMA_LEVELS[1], 0.975, 0.995)
    ).T
    sigma, peak = (q84 - q16) / 2, pdfs.density.max(axis=1)
    multimodality = np.abs(np.diff(pdfs.density, prepend=0, append=0)).sum(axis=1) / (2 * peak)
    statistics = [(q975 - q025) / sigma, (q995 - q005) / sigma, peak * sigma, multimodality]
    return np.log(sigma / (1 + median)), np.log(np.column_stack(statistics))
