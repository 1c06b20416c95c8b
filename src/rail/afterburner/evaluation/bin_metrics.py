"""The metrics of DESC's n(z) data challenge, which compare tomographic bins and their n(z) with true redshifts."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import rel_entr

from rail.afterburner.errors import InputError
from rail.afterburner.nz.correction import compute_mean_and_std
from rail.afterburner.pdfs.gridded import compute_cell_edges
from rail.afterburner.pdfs.rebinning import build_integration_matrix
from rail.afterburner.selection.cuts import get_signed_weights
from rail.afterburner.utils.arrays import Array, Columns

NZ_HISTOGRAM_BIN_COUNT = 150  # For the KL divergence, as in the challenge.
KL_PROBABILITY_FLOOR = 1e-12  # Keeps the divergence finite where an n(z) is zero.


@dataclass(frozen=True)
class TrueRedshiftStatistics:
    """Weighted counts of the galaxies that have a true redshift.

    Attributes
    ----------
    grid
        The redshift grid of the n(z), as (points,).
    confusion_matrix
        The weights, as (assigned bins, true bins). The first and the last true bin are open-ended.
    redshift_histograms
        Each bin's true redshifts in equal intervals over the range of `grid`, as (bins, intervals).
    moment_sums
        Each bin's weighted sums of 1, z and z², as (3, bins). They include redshifts off the grid.
    unassigned_weights
        The weight of the unassigned galaxies in each true bin, as (bins,).
    edges
        The bin edges, as (bins + 1,). If they are NaN, there are no true bins.
    all_histogram
        The histogram of all true redshifts, including those of unassigned galaxies, as (intervals,).
    """

    grid: Array
    confusion_matrix: Array
    redshift_histograms: Array
    moment_sums: Array
    unassigned_weights: Array
    edges: Array
    all_histogram: Array

    @classmethod
    def from_chunks(cls, chunks: Iterable[Columns], edges: Array, grid: Array) -> Self:
        """Accumulate the statistics of a catalogue.

        Parameters
        ----------
        chunks
            Chunks of `tomo_bin_index`, the true `redshift` (NaN if unknown) and optional `sample_weight`.
        edges
            The bin edges, as (bins + 1,).
        grid
            The redshift grid of the n(z), as (points,).
        """
        bin_count, unassigned_weights = len(edges) - 1, np.zeros(len(edges) - 1)
        confusion_matrix, histograms, moment_sums = (
            np.zeros((bin_count, bin_count)),
            np.zeros((bin_count, NZ_HISTOGRAM_BIN_COUNT)),
            np.zeros((3, bin_count)),
        )
        all_histogram = np.zeros(NZ_HISTOGRAM_BIN_COUNT)
        for chunk in chunks:
            has_redshift, is_assigned = np.isfinite(chunk["redshift"]), chunk["tomo_bin_index"] >= 0
            true_bins = np.digitize(chunk["redshift"], np.nan_to_num(edges[1:-1]))
            unassigned_weights += np.bincount(
                true_bins[has_redshift & ~is_assigned],
                get_signed_weights(chunk)[has_redshift & ~is_assigned],
                bin_count,
            )
            all_histogram += np.histogram(
                chunk["redshift"][has_redshift],
                NZ_HISTOGRAM_BIN_COUNT,
                (grid[0], grid[-1]),
                weights=get_signed_weights(chunk)[has_redshift],
            )[0]
            rows = has_redshift & is_assigned
            bin_indices, redshift, weights = (
                chunk["tomo_bin_index"][rows],
                chunk["redshift"][rows],
                get_signed_weights(chunk)[rows],
            )
            np.add.at(confusion_matrix, (bin_indices, true_bins[rows]), weights)
            extent = [(0, bin_count), (grid[0], grid[-1])]
            histograms += np.histogram2d(bin_indices, redshift, histograms.shape, extent, weights=weights)[0]
            moment_sums += [
                np.bincount(bin_indices, weights * redshift.astype(float) ** power, bin_count) for power in range(3)
            ]
        if not moment_sums[0].any():
            raise InputError("No galaxy in a bin has a true redshift.")
        return cls(grid, confusion_matrix, histograms, moment_sums, unassigned_weights, edges, all_histogram)

    @property
    def mean_redshifts(self) -> Array:
        """Each bin's true mean redshift, or NaN."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self.moment_sums[1] / self.moment_sums[0])

    @property
    def density(self) -> Array:
        """Each bin's true n(z) on `grid`, from its histogram, as (bins, points). It is NaN for an empty bin."""
        edges = compute_cell_edges(self.grid)
        histogram_edges = np.linspace(self.grid[0], self.grid[-1], NZ_HISTOGRAM_BIN_COUNT + 1)
        cumulative = np.cumsum(np.pad(self.redshift_histograms.clip(min=0), ((0, 0), (1, 0))), axis=1)
        with np.errstate(invalid="ignore"):
            masses = np.diff([np.interp(edges, histogram_edges, row) for row in cumulative]) / cumulative[:, -1:]
        return np.asarray(masses / np.diff(edges))

    def compute_assignment_metrics(self) -> dict[str, float]:
        """Compute the challenge's metrics of the bin assignment.

        Unassigned galaxies have a separate label, which counts as incorrect. The mutual information is between the
        label and the true bin, in bits. Bins without edges have only `assigned`.
        """
        joint = np.vstack([self.confusion_matrix, self.unassigned_weights]).clip(min=0)
        joint /= joint.sum()
        assigned_marginal, true_marginal, accuracy = joint.sum(axis=1), joint.sum(axis=0), float(np.trace(joint))
        if np.isnan(self.edges[0]):
            return {"assigned": float(1 - assigned_marginal[-1])}
        chance_agreement = float(assigned_marginal[:-1] @ true_marginal)
        return {
            "assigned": float(1 - assigned_marginal[-1]),
            "accuracy": accuracy,
            "balanced_accuracy": float(np.mean(np.diag(joint)[true_marginal > 0] / true_marginal[true_marginal > 0])),
            "cohens_kappa": (accuracy - chance_agreement) / (1 - chance_agreement) if chance_agreement < 1 else 1.0,
            "mutual_information": float(rel_entr(joint, np.outer(assigned_marginal, true_marginal)).sum() / np.log(2)),
        }

    def compute_nz_metrics(self, density: Array) -> dict[str, float]:
        """Compare each bin's n(z) with its true redshifts, over the bins that have both.

        Parameters
        ----------
        density
            The estimated n(z) on `grid`, as (bins, points). NaN for a bin that has none.

        Returns
        -------
        dict
            `kl_divergence` in bits per galaxy, `rms_mean_error`, `rms_width_error`, and `rms_scaled_mean_error`, for
            which each error is divided by 1 + z.
        """
        bin_indices = np.flatnonzero(self.redshift_histograms.any(axis=1) & np.isfinite(density).all(axis=1))
        if not len(bin_indices):
            return dict.fromkeys(
                ("kl_divergence", "rms_mean_error", "rms_width_error", "rms_scaled_mean_error"), np.nan
            )
        histogram_edges = np.linspace(self.grid[0], self.grid[-1], NZ_HISTOGRAM_BIN_COUNT + 1)
        predicted_masses, counts = (
            density[bin_indices] @ build_integration_matrix(self.grid, histogram_edges).T,
            self.redshift_histograms[bin_indices].clip(min=0),
        )
        predicted_masses = (predicted_masses / predicted_masses.sum(axis=1, keepdims=True)).clip(
            min=KL_PROBABILITY_FLOOR
        )
        divergence = (
            rel_entr(counts, predicted_masses * counts.sum(axis=1, keepdims=True)).sum() / counts.sum() / np.log(2)
        )
        means, widths = compute_mean_and_std(density[bin_indices] * np.diff(compute_cell_edges(self.grid)), self.grid)
        true_means = self.mean_redshifts[bin_indices]
        true_widths = np.sqrt(
            (self.moment_sums[2, bin_indices] / self.moment_sums[0, bin_indices] - true_means**2).clip(min=0)
        )
        errors = {"mean": means - true_means, "width": widths - true_widths}
        errors["scaled_mean"] = errors["mean"] / (1 + true_means)
        return {"kl_divergence": float(divergence)} | {
            f"rms_{name}_error": float(np.sqrt(np.mean(values**2))) for name, values in errors.items()
        }
