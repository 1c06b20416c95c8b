"""The comparison of each file of a survey with the other files."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rail.afterburner.adaptation.domain_shift import classify_shift
from rail.afterburner.adaptation.fast_shift_test import SMALL_SAMPLE_EM_ITERATIONS, FastShiftTest
from rail.afterburner.adaptation.offset_fit import MIN_OFFSET_FIT_ROWS
from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.adaptation.photometric_shift import PhotometricShiftEstimate
from rail.afterburner.adaptation.zero_points import FileOffsets
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.utils.arrays import Array

FILE_SCREENING_ROWS = 400
MIN_UNSCREENED_FILE_ROWS = 3 * MIN_OFFSET_FIT_ROWS
MAX_FULL_FILE_COMPARISONS = 16  # Each takes up to a second.
MAX_FILE_COMPARISON_ROWS = 5000


def compare_files(
    survey: Galaxies, shift_test: FastShiftTest, band_names: Sequence[str], row_weights: Array | None = None
) -> dict[int, PhotometricShiftEstimate | None]:
    """Screen every file against the median file, and compare those that deviate with all that do not.

    Parameters
    ----------
    survey
        A sample with `file_keys`, in random row order. A file with under `MIN_OFFSET_FIT_ROWS` rows is not screened.
    shift_test
        Supplies the locus on which the files are measured.
    band_names
        The name of each band.
    row_weights
        The number of catalogue rows that each row stands for, if the sample is not uniform.

    Returns
    -------
    dict
        By file key, the shift of each file that deviates or cannot be screened. Only `MAX_FULL_FILE_COMPARISONS` are
        compared, from the most deviant. If the last of these differs, the other deviant files are included as None.
    """
    assert survey.file_keys is not None
    keys, file_indices = np.unique(survey.file_keys, return_inverse=True)
    selection, row_counts = shift_test.common_selection, np.bincount(file_indices)
    rows = selection.select_indices(survey)
    selected_counts = np.bincount(file_indices[rows], minlength=len(keys))
    points = selection.compute_points(survey[rows[np.argsort(file_indices[rows], kind="stable")]])
    point_groups = np.split(points, np.cumsum(selected_counts)[:-1])
    screened_indices = np.flatnonzero(selected_counts >= MIN_OFFSET_FIT_ROWS)
    if not len(screened_indices):
        return {}
    deviant_order = _rank_deviant_files(
        shift_test,
        [point_groups[index][:FILE_SCREENING_ROWS] for index in screened_indices],
        np.bincount(file_indices, row_weights)[screened_indices],
    )
    deviant_indices = screened_indices[deviant_order].tolist()
    # Such a file lacks a band, or has other magnitudes than the training set.
    is_unscreened = (selected_counts < MIN_OFFSET_FIT_ROWS) & (row_counts >= MIN_UNSCREENED_FILE_ROWS)
    candidate_indices = [*deviant_indices, *np.flatnonzero(is_unscreened).tolist()]

    survey, options = replace(survey, positions=None), AdaptationOptions(zero_points="none")  # No colour terms.
    reference = survey[np.flatnonzero(~np.isin(file_indices, candidate_indices))[:MAX_FILE_COMPARISON_ROWS]]
    estimates: dict[int, PhotometricShiftEstimate | None] = {}
    for index in candidate_indices[:MAX_FULL_FILE_COMPARISONS]:
        file_rows = survey[np.flatnonzero(file_indices == index)[:MAX_FILE_COMPARISON_ROWS]]
        estimate = PhotometricShiftEstimate.from_catalogues(
            reference, file_rows, band_names, options, requires_coverage=False
        )
        estimates[int(keys[index])] = estimate
    remaining_keys = keys[deviant_indices[MAX_FULL_FILE_COMPARISONS:]].tolist()
    if remaining_keys and classify_shift(estimate, band_names, has_user_zero_points=False):
        estimates |= dict.fromkeys(remaining_keys)
    return estimates


def fit_file_offsets(survey: Galaxies, shift_test: FastShiftTest, band_names: Sequence[str]) -> FileOffsets | None:
    """Return the files that have offsets or are rejected, or None if there is none.

    Parameters
    ----------
    survey, shift_test, band_names
        As for `compare_files`.
    """
    offsets_by_key = {
        key: estimate.band_offsets * (estimate.failure_reason is None)
        for key, estimate in sorted(compare_files(survey, shift_test, band_names).items())
        if estimate and (estimate.failure_reason or estimate.band_offsets.any())
    }
    if not offsets_by_key:
        return None
    return FileOffsets(np.array(list(offsets_by_key), np.uint64), np.array(list(offsets_by_key.values())))


def _rank_deviant_files(shift_test: FastShiftTest, point_groups: list[Array], file_weights: Array) -> Array:
    """Return the indices of files whose offsets or scatter differ from the weighted median's, most deviant first."""
    mixture, row_counts = shift_test.mixture, np.array(list(map(len, point_groups)))
    statistics = np.array(
        [np.append(*mixture.fit_offsets_by_em(points, 0.0, SMALL_SAMPLE_EM_ITERATIONS)) for points in point_groups]
    )
    medians = np.quantile(statistics, 0.5, axis=0, weights=file_weights, method="inverted_cdf")
    deviations, effective_counts = statistics - medians, 1 / (1 / row_counts + 1 / row_counts.sum())
    offsets, excess_distances = deviations[:, :-1], deviations[:, -1]
    is_deviant = np.array(
        [
            not shift_test.is_within_thresholds(*arguments, strict=True)
            for arguments in zip(offsets, excess_distances, effective_counts, strict=True)
        ]
    )
    severities = np.einsum("fi,ij,fj->f", offsets, mixture.colour_precision, offsets) + np.abs(excess_distances)
    is_deviant[severities.argmin()] = False
    order = np.argsort(-severities, kind="stable")
    return np.asarray(order[is_deviant[order]])
