"""The search for the confidence threshold and the bin edges that give the best forecast."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np

from rail.afterburner.cosmology.forecast import FORECAST_METRICS, Forecast, forecast_bins
from rail.afterburner.cosmology.options import SearchOptions
from rail.afterburner.errors import InputError
from rail.afterburner.nz.estimator import DoublyRobustNzEstimator
from rail.afterburner.nz.held_out import get_selection_scores
from rail.afterburner.pdfs.gridded import Pdfs, compute_cell_edges
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.selection.bins import assign_bins
from rail.afterburner.selection.cuts import get_sample_weights
from rail.afterburner.utils.arrays import Array, Columns

SEARCH_KEEP_FRACTIONS = (1.0, 0.95, 0.9, 0.8, 0.7, 0.5)
TABULATED_BIN_COUNTS = (1, 2, 3, 5, 7, 10, 15)
SEARCH_SLICE_COUNT = 100  # Bin edges lie on the edges of these slices of photometric redshift.
UNIFORM_SLICE_FRACTION = 0.3  # Their spacing blends equal counts with this fraction of equal widths in ln(1 + z).
EDGE_STEPS = (8, 4, 2)  # In slices.
MIN_BIN_SLICES = 4  # The forecast takes the shape of n(z) as known, and would overrate a thinner bin.
MIN_BIN_FRACTION = 0.03  # A smaller bin in a tail can consist mostly of objects that the spectra do not represent.
MAX_SWEEPS_PER_STEP = 3
MIN_CUT_GAIN = 1.02  # The estimated n(z) errors are noisy, so a smaller gain does not justify excluding galaxies.


@dataclass(frozen=True)
class Candidate:
    """A confidence threshold and bins, with their forecast.

    Attributes
    ----------
    tier
        The index of the threshold in `SelectionSearch.thresholds`.
    boundaries
        The indices of the bin edges in `SelectionSearch.slice_edges`.
    forecast
        The forecast, or None if no bin has an n(z).
    merit
        The objective, which is larger for a better candidate.
    """

    tier: int
    boundaries: tuple[int, ...]
    forecast: Forecast | None
    merit: float


class SelectionSearch:
    """Forecasts for many thresholds and bins, from one pass over a sample of the survey.

    The sample's statistics are summed once, for each tier of confidence and each thin slice of photometric redshift.
    A candidate's bins are unions of these. Their n(z) are the stacked PDFs, with the estimator's full error.

    Parameters
    ----------
    estimator
        The survey's n(z) estimator. Its own threshold and bins are not used.
    sample, pdfs, table
        A random sample of the survey, its PDFs, and its result of `summarize_pdfs`.
    survey_row_count
        The number of rows of the whole survey.
    options
        The objective, and the survey for which it is forecast.

    Attributes
    ----------
    thresholds, kept_fractions
        The ascending confidence thresholds, and the weighted fraction of the sample that passes each.
    slice_edges
        The photometric redshifts at which a bin may begin or end.
    """

    def __init__(
        self,
        estimator: DoublyRobustNzEstimator,
        sample: Galaxies,
        pdfs: Pdfs,
        table: Columns,
        survey_row_count: int,
        options: SearchOptions,
    ) -> None:
        confidence, zphot = get_selection_scores(table, estimator.rule)
        weights, is_usable = get_sample_weights(table), (confidence >= 0) & np.isfinite(zphot)
        if not weights[is_usable].any():
            raise InputError("There is no forecast, because no usable galaxy has a positive weight.")
        levels = 1 - np.array(SEARCH_KEEP_FRACTIONS[1:])
        quantiles = np.quantile(confidence[is_usable], levels, weights=weights[is_usable], method="inverted_cdf")
        self.thresholds = np.unique(np.append(0.0, quantiles))
        self.kept_fractions = (confidence >= self.thresholds[:, None]) @ weights / weights.sum()
        self.slice_edges = _choose_slice_edges(zphot[is_usable], weights[is_usable], pdfs.grid)
        self._options, self._slice_count = options, len(self.slice_edges) - 1

        tiers, slices = self._locate_rows(table, estimator)
        stacker = replace(estimator.stacker, bin_count=len(self.thresholds) * self._slice_count)
        indices = np.where((tiers >= 0) & (slices >= 0), tiers * self._slice_count + slices, -1)
        statistics = stacker.compute_statistics(sample, pdfs, table | {"tomo_bin_index": indices})
        self._statistics = statistics.scale_counts(survey_row_count / len(sample))
        self._held_out_tiers, self._held_out_slices = self._locate_rows(estimator.held_out.table, estimator)
        held_out = estimator.held_out.assign_bins(self._held_out_tiers).cache_slopes()
        self._estimator = replace(estimator, held_out=held_out, learned_assignment=None)
        self._candidates: dict[tuple[int, tuple[int, ...]], Candidate] = {}

    def compute_table(self, bin_counts: Sequence[int]) -> Columns:
        """Forecast bins of equal counts for each threshold and bin count.

        Parameters
        ----------
        bin_counts
            The numbers of bins.

        Returns
        -------
        Columns
            `min_confidence`, `kept_fraction`, `n_bins` and the `FORECAST_METRICS`, which are NaN if no bin has an n(z).
        """
        tiers, counts = np.transpose(list(product(range(len(self.thresholds)), bin_counts)))
        forecasts = [self._evaluate_equal_counts(*pair).forecast for pair in zip(tiers, counts, strict=True)]
        table = {
            "min_confidence": self.thresholds[tiers],
            "kept_fraction": self.kept_fractions[tiers],
            "n_bins": counts,
        }
        return table | {
            name: np.array([getattr(forecast, name, np.nan) for forecast in forecasts]) for name in FORECAST_METRICS
        }

    def get_bin_counts(self) -> list[int]:
        """Return the numbers of bins to try, up to `max_search_bins`."""
        max_count = self._options.max_search_bins
        return [*(count for count in TABULATED_BIN_COUNTS if count < max_count), max_count]

    def find_best_candidate(self, bin_counts: Sequence[int]) -> Candidate:
        """Optimise the edges with every galaxy kept, and again for the best cut if that promises a gain.

        Parameters
        ----------
        bin_counts
            The numbers of bins to try.
        """
        tiers = range(len(self.thresholds))
        uncut = self._refine_edges(_select_best([self._evaluate_equal_counts(0, count) for count in bin_counts]))
        cut_candidates = [self._evaluate_equal_counts(*pair) for pair in product(tiers[1:], bin_counts)]
        best = _select_best([*(self._evaluate(tier, uncut.boundaries) for tier in tiers), *cut_candidates])
        best = self._refine_edges(best)
        if best.forecast is None:
            raise InputError(
                "No selection has a forecast, because the spectra calibrate no bin. Add spectra, or select brighter "
                "galaxies with usable_if."
            )
        return best if best.merit > MIN_CUT_GAIN * uncut.merit else uncut

    def _refine_edges(self, best: Candidate) -> Candidate:
        """Move one interior edge at a time, by ever smaller steps, for as long as that improves the objective."""
        fractions = self._compute_cumulative_fractions(best.tier)
        for step in EDGE_STEPS:
            for _ in range(MAX_SWEEPS_PER_STEP):
                start = best
                for index, direction in product(range(1, len(best.boundaries) - 1), (-1, 1)):
                    boundaries = list(best.boundaries)
                    boundaries[index] += direction * step
                    moved = boundaries[index - 1 : index + 2]
                    if min(np.diff(moved)) >= MIN_BIN_SLICES and min(np.diff(fractions[moved])) >= MIN_BIN_FRACTION:
                        best = _select_best([best, self._evaluate(best.tier, tuple(boundaries))])
                if best is start:
                    break
        return best

    def _compute_cumulative_fractions(self, tier: int) -> Array:
        """Return the weighted fraction of the selected galaxies below each of the `slice_edges`."""
        slice_weights = self._statistics.weight_sums.reshape(-1, self._slice_count)[tier:].sum(axis=0).clip(min=0)
        return np.append(0, np.cumsum(slice_weights)) / (slice_weights.sum() or 1)

    def _evaluate_equal_counts(self, tier: int, bin_count: int) -> Candidate:
        levels = np.arange(1, bin_count)[:, None] / bin_count
        interior = np.abs(self._compute_cumulative_fractions(tier) - levels).argmin(axis=1)
        return self._evaluate(tier, tuple(np.unique([0, *interior, self._slice_count]).tolist()))

    def _evaluate(self, tier: int, boundaries: tuple[int, ...]) -> Candidate:
        if (tier, boundaries) not in self._candidates:
            forecast = self._compute_forecast(tier, boundaries)
            is_s8 = self._options.objective == "sigma_s8"
            merit = 0.0 if forecast is None else 1 / forecast.sigma_s8 if is_s8 else forecast.figure_of_merit
            self._candidates[tier, boundaries] = Candidate(tier, boundaries, forecast, merit)
        return self._candidates[tier, boundaries]

    def _compute_forecast(self, tier: int, boundaries: tuple[int, ...]) -> Forecast | None:
        tiers, slices = np.indices((len(self.thresholds), self._slice_count)).reshape(2, -1)
        membership = [(tiers >= tier) & (slices >= low) & (slices < high) for low, high in pairwise(boundaries)]
        statistics = self._statistics.merge_bins(np.array(membership))
        held_out_bins = np.searchsorted(boundaries, self._held_out_slices, "right") - 1
        held_out = self._estimator.held_out.assign_bins(np.where(self._held_out_tiers >= tier, held_out_bins, -1))
        calibration = replace(self._estimator, held_out=held_out).calibrate_bins(statistics)
        # A bin without an error is omitted, so that the search avoids it, unless no bin can have one.
        is_used = calibration.has_nz & (np.isfinite(np.diag(calibration.covariance)) | self._has_no_errors)
        if not is_used.any():
            return None
        grid = self._estimator.stacker.grid
        return forecast_bins(
            grid,
            calibration.stacked_masses[is_used] / np.diff(compute_cell_edges(grid)),
            statistics.summarize_counts()["effective_fraction"][is_used],
            calibration.covariance[np.ix_(is_used, is_used)],
            self._options,
        )

    @property
    def _has_no_errors(self) -> bool:
        return bool(self._estimator.failure_reason or self._statistics.unadapted_counts.any())

    def _locate_rows(self, table: Columns, estimator: DoublyRobustNzEstimator) -> tuple[Array, Array]:
        """Return each row's tier and slice, which are negative for a row that no candidate selects."""
        confidence, zphot = get_selection_scores(table, estimator.rule)
        return np.searchsorted(self.thresholds, confidence, "right") - 1, assign_bins(zphot, self.slice_edges)


def _select_best(candidates: Sequence[Candidate]) -> Candidate:
    return max(candidates, key=lambda candidate: candidate.merit)


def _choose_slice_edges(zphot: Array, weights: Array, grid: Array) -> Array:
    """Return edges to three decimals that cover the grid, and resolve both the peak and the tails of `zphot`."""
    order = np.argsort(zphot)
    zphot, count_fractions = zphot[order].astype(float).clip(min=0), np.cumsum(weights[order]) / weights.sum()
    low, high = np.log1p(np.interp((0.002, 0.998), count_fractions, zphot))
    width_fractions = ((np.log1p(zphot) - low) / max(high - low, 1e-6)).clip(0, 1)
    fractions = (1 - UNIFORM_SLICE_FRACTION) * count_fractions + UNIFORM_SLICE_FRACTION * width_fractions
    interior = np.interp(np.arange(1, SEARCH_SLICE_COUNT) / SEARCH_SLICE_COUNT, fractions, zphot)
    return np.unique(np.round([0.0, *interior, max(grid[-1], zphot[-1] + 0.001)], 3))
