"""Galaxies that have both a spectrum and a many-band redshift, which measure the errors of the second kind."""

from dataclasses import dataclass, replace

import numpy as np

from rail.afterburner.identity.duplicate_matcher import MISSING_ID_KEY
from rail.afterburner.identity.repeat_observations import (
    MAX_REPEAT_REDUCED_CHI_SQUARED,
    MAX_REPEAT_SEPARATION_ARCSEC,
    MIN_CONFIRMED_PAIR_FRACTION,
    PIPELINE_MAGNITUDE_SCATTER,
    compute_reduced_chi_squared,
)
from rail.afterburner.photometry.bands import compute_fingerprints
from rail.afterburner.training.labels import LabelSource, TrainingRows
from rail.afterburner.training.training_set import is_valid_redshift
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.sphere import RADIANS_PER_ARCSEC, to_unit_vectors


@dataclass(frozen=True)
class LabelPairs:
    """The many-band labels of galaxies with spectra. Each array has shape (pairs,).

    Attributes
    ----------
    catalogue_indices
        The rows of the many-band labels.
    differences, errors
        Those labels minus the spectroscopic redshifts, and their stated errors, both in ln(1 + z).
    """

    catalogue_indices: Array
    differences: Array
    errors: Array


def resolve_label_pairs(rows: TrainingRows) -> tuple[TrainingRows, LabelPairs]:
    """Return `rows` with each paired many-band label replaced by its galaxy's spectrum, and the pairs.

    Parameters
    ----------
    rows
        The rows of a training catalogue, with their stated labels.
    """
    labels = rows.labels
    is_valid = is_valid_redshift(labels.redshift) & rows.galaxies.has_detection
    many_band, spectra = _find_pairs(
        rows,
        np.flatnonzero(is_valid & labels.is_many_band),
        np.flatnonzero(is_valid & (labels.sources == LabelSource.SPECTRUM)),
    ).T
    stated_redshift = labels.redshift[many_band]
    differences = np.log1p(stated_redshift) - np.log1p(labels.redshift[spectra])
    pairs = LabelPairs(many_band, differences, labels.errors[many_band] / (1 + stated_redshift))
    indices = np.arange(len(labels))
    indices[many_band] = spectra
    return replace(rows, labels=replace(labels[indices], measured_redshift=labels.measured_redshift)), pairs


def _find_pairs(rows: TrainingRows, many_band: Array, spectra: Array) -> Array:
    """Match the rows `many_band` to the rows `spectra` by photometry, id or position, shape (pairs, 2)."""
    from scipy.spatial import KDTree

    if not (len(many_band) and len(spectra)):
        return np.empty((0, 2), int)
    fingerprints, positions = compute_fingerprints(rows.galaxies), rows.galaxies.positions

    def match_keys(keys: Array, queries: Array) -> Array:
        ordered = spectra[np.argsort(keys[spectra], kind="stable")]
        matches = ordered[np.searchsorted(keys[ordered], keys[queries]).clip(max=len(ordered) - 1)]
        return np.column_stack([queries, matches])[keys[matches] == keys[queries]]

    candidates = [
        match_keys(fingerprints.magnitude_hashes, many_band),
        match_keys(fingerprints.id_keys, many_band[fingerprints.id_keys[many_band] != MISSING_ID_KEY]),
    ]
    if positions is not None:
        has_position = np.isfinite(positions).all(axis=1) & positions.any(axis=1)
        queries, targets = many_band[has_position[many_band]], spectra[has_position[spectra]]
        targets = targets[np.unique(positions[targets] @ [1, 1j], return_index=True)[1]]
        distances, nearest = KDTree(to_unit_vectors(*positions[targets].T)).query(
            to_unit_vectors(*positions[queries].T),
            distance_upper_bound=MAX_REPEAT_SEPARATION_ARCSEC * RADIANS_PER_ARCSEC,
        )
        candidates.append(np.column_stack([queries[distances < np.inf], targets[nearest[distances < np.inf]]]))
    confirmed = []
    for pairs in candidates:  # Two catalogues may number their rows alike, so most matches must agree in photometry.
        chi_squared = compute_reduced_chi_squared(fingerprints, pairs, PIPELINE_MAGNITUDE_SCATTER)
        is_confirmed = chi_squared <= MAX_REPEAT_REDUCED_CHI_SQUARED
        confirmed.append(pairs[is_confirmed & (is_confirmed.sum() > MIN_CONFIRMED_PAIR_FRACTION * len(pairs))])
    pairs = np.vstack(confirmed)
    return pairs[np.unique(pairs[:, 0], return_index=True)[1]]
