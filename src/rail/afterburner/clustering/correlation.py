"""Each bin's cross-correlation with the references in thin redshift slices, with jackknife resamples."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from rail.afterburner.clustering.pair_counts import AnnulusCentres, PairCounts
from rail.afterburner.errors import InputError
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.sphere import to_unit_vectors

CLUSTERING_SLICE_WIDTH = 0.02  # In ln(1 + z).
MIN_OVERLAP_REFERENCES, MIN_SLICE_CENTRES, MIN_SLICE_COUNT = 500, 20, 8
MIN_REGION_REFERENCES, MAX_JACKKNIFE_DEPTH = 30, 7  # There are up to 2⁷ regions.
REFERENCE_TREND_SLOPES, REFERENCE_SLOPE_PRIOR_WIDTH = np.linspace(-4, 6, 41), 2.0  # Of w_rr Δz against 1 + z.
REFERENCE_SCATTER = 0.5  # The prior on a slice's relative deviation from that power law.
MIN_REFERENCE_SIGNAL_TO_NOISE = 5.0


def compute_jackknife_covariance(resamples: Array) -> Array:
    """Compute the covariance of a statistic from its leave-one-out values, as (..., values, values).

    Parameters
    ----------
    resamples
        The values, as (..., values, regions).
    """
    deviations = resamples - resamples.mean(axis=-1, keepdims=True)
    return np.asarray(deviations @ deviations.mT * (1 - 1 / resamples.shape[-1]))


def find_usable_slices(centres: AnnulusCentres, indices: Array) -> tuple[Array, Array]:
    """Return each centre's redshift slice, and the slices with enough centres. Raise `InputError` if there are too few.

    Parameters
    ----------
    centres, indices
        The references and random points, and the indices of those that lie inside the survey.
    """
    is_reference = centres.is_reference[indices]
    slices = (np.log1p(centres.redshifts[indices]) / CLUSTERING_SLICE_WIDTH).astype(int)
    slice_counts = [
        np.bincount(slices[rows], minlength=slices.max(initial=0) + 1) for rows in (is_reference, ~is_reference)
    ]
    used_slices, reference_count = np.flatnonzero(np.minimum(*slice_counts) >= MIN_SLICE_CENTRES), is_reference.sum()
    if reference_count < MIN_OVERLAP_REFERENCES or len(used_slices) < MIN_SLICE_COUNT:
        raise InputError(
            f"The reference catalogue overlaps the survey too little: {reference_count:,} of its "
            f"{centres.is_reference.sum():,} galaxies (minimum {MIN_OVERLAP_REFERENCES}) and {(~is_reference).sum():,} "
            f"random points lie inside it. {len(used_slices)} redshift slices have {MIN_SLICE_CENTRES} "
            f"or more of each (minimum {MIN_SLICE_COUNT}). Check the positions and their units."
        )
    return slices, used_slices


@dataclass(frozen=True)
class CrossCorrelations:
    """The Davis-Peebles estimates w = DD / RD − 1, and the references' own clustering amplitude.

    The last axis of `correlations` and `reference_amplitudes` has the full sample, and then each leave-one-out sample.

    Attributes
    ----------
    slice_edges
        The lower and upper redshift of each slice that has enough centres, as (slices, 2).
    correlations
        w, as (bins, slices, 1 + regions).
    reference_amplitudes
        √(w_rr Δz), up to a constant factor, as (slices, 1 + regions).
    reference_count
        The number of references inside the survey.
    """

    slice_edges: Array
    correlations: Array
    reference_amplitudes: Array
    reference_count: int

    @classmethod
    def from_pair_counts(cls, centres: AnnulusCentres, counts: PairCounts) -> Self:
        """Compute the correlations. Raise `InputError` if too few references lie inside the survey.

        Parameters
        ----------
        centres, counts
            The references and random points, and the counts of the whole survey around them.
        """
        indices = counts.centre_indices
        is_reference, weights = centres.is_reference[indices], centres.weights[indices]
        slices, used_slices = find_usable_slices(centres, indices)
        regions = _assign_regions(to_unit_vectors(*centres.positions[indices].T), is_reference)

        def estimate_correlations(densities: Array) -> Array:
            sums = np.zeros((2, slices.max() + 1, regions.max() + 1, 1 + densities.shape[1]))
            np.add.at(
                sums,
                (is_reference.astype(int), slices, regions),
                np.column_stack([weights, weights[:, None] * densities]),
            )
            totals = sums[:, used_slices].sum(axis=2, keepdims=True)
            resamples = np.concatenate([totals, totals - sums[:, used_slices]], axis=2)
            with np.errstate(divide="ignore", invalid="ignore"):
                random_means, reference_means = resamples[..., 1:] / resamples[..., :1]
                return np.moveaxis(reference_means / random_means - 1, 2, 0)

        slice_edges = np.expm1(CLUSTERING_SLICE_WIDTH * (used_slices[:, None] + [0, 1]))
        autocorrelations = estimate_correlations(_count_reference_pairs(centres, indices, slices))[0]
        amplitudes = _smooth_reference_amplitudes(autocorrelations * np.diff(slice_edges), slice_edges.mean(axis=1))
        return cls(slice_edges, estimate_correlations(counts.densities), amplitudes, int(is_reference.sum()))


def _assign_regions(vectors: Array, is_reference: Array) -> Array:
    """Split the centres into compact regions with equal numbers of references, by repeated bisection."""
    regions = np.zeros(len(vectors), int)
    for depth in range(min(int(np.log2(is_reference.sum() / MIN_REGION_REFERENCES)), MAX_JACKKNIFE_DEPTH)):
        order = np.argsort(regions, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(regions[order])) + 1):
            reference_vectors = vectors[rows[is_reference[rows]]]
            if len(reference_vectors):
                axis = reference_vectors.std(axis=0).argmax()
                regions[rows] += 2**depth * (vectors[rows, axis] > np.median(reference_vectors[:, axis]))
    return np.unique(regions, return_inverse=True)[1]


def _count_reference_pairs(centres: AnnulusCentres, indices: Array, slices: Array) -> Array:
    """Count the references of each centre's own slice around it, as (centres, 1)."""
    densities = np.zeros((len(indices), 1))
    for slice_index in np.unique(slices):
        members = indices[slices == slice_index]
        rows = members[centres.is_reference[members]]
        counts = centres.count_pairs(centres.positions[rows], np.zeros(len(rows), int), centres.weights[rows], members)
        densities[np.searchsorted(indices, counts.centre_indices)] = counts.densities
    return densities


def _smooth_reference_amplitudes(amplitudes: Array, redshifts: Array) -> Array:
    """Shrink w_rr Δz, as (slices, 1 + regions), towards a power law in 1 + z, and return its square root.

    The result is 1 if the references' clustering is not detected.
    """
    is_measured = np.isfinite(amplitudes).all(axis=1) & (np.nan_to_num(amplitudes, posinf=0).std(axis=1) > 0)
    amplitudes = np.where(is_measured[:, None], amplitudes, 0)
    variances = np.where(is_measured, np.diag(compute_jackknife_covariance(amplitudes[:, 1:])), np.inf)
    if not is_measured.any():
        return np.ones(amplitudes.shape)
    # A slice with a low amplitude also has a low jackknife variance, so the weights include the intrinsic scatter.
    weights = 1 / (variances + (REFERENCE_SCATTER * np.median(amplitudes[is_measured, 0])) ** 2)
    trends = (1 + redshifts) ** REFERENCE_TREND_SLOPES[:, None]
    significances = (trends * weights) @ amplitudes[:, 0] / np.sqrt(trends**2 @ weights)
    best = (significances.clip(min=0) ** 2 - (REFERENCE_TREND_SLOPES / REFERENCE_SLOPE_PRIOR_WIDTH) ** 2).argmax()
    if significances[best] < MIN_REFERENCE_SIGNAL_TO_NOISE:
        return np.ones(amplitudes.shape)
    trend = trends[best] * significances[best] / np.sqrt(trends[best] ** 2 @ weights)
    shrinkage = 1 / (1 + variances / (REFERENCE_SCATTER * trend) ** 2)
    ratios = 1 + shrinkage[:, None] * (amplitudes / trend[:, None] - 1)
    return np.asarray(np.sqrt(ratios.clip(min=0.1) * (trend / np.median(trend))[:, None]))
