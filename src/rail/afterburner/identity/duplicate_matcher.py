"""Match galaxies to the training set across files, even after their photometry was rounded or corrected.

Matching uses the photometry as it was read, so later flux corrections do not affect it. A galaxy matches in two ways:

- by magnitudes that all agree within a rounding tolerance, with or without ids;
- by id, if the photometry confirms the match. Unrelated catalogues often reuse the same ids.

Each tolerance is calibrated on the training set, so that the false-match rate stays low however dense that set is.
"""

import functools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from rail.afterburner.identity.hashing import hash_rows
from rail.afterburner.identity.radius_index import (
    FALSE_MATCH_RATE,
    MAX_ROUNDING_TOLERANCE,
    ChebyshevRadiusIndex,
    clip_rounding_tolerance,
    estimate_false_match_radius,
)
from rail.afterburner.utils.arrays import Array, check_model_consistency

MISSING_ID_KEY = np.uint64(0)
UNOBSERVED_BAND_FILL_VALUE = 0.0  # The sentinel magnitude of an unobserved band, far from any measured value.
MAX_ERROR_TOLERANCE = 1e-4  # Twice the maximum rounding error at four decimals.
MAX_MAGNITUDE_CORRECTION = 1.0  # The maximum shift of a band by zero points and extinction, in magnitudes.
# The expected number of false matches in an unrelated catalogue that contains every training id.
EXPECTED_FALSE_ID_MATCHES = 0.01


@dataclass(frozen=True)
class GalaxyFingerprints:
    """The values that identify galaxies.

    Attributes
    ----------
    magnitudes, errors
        The photometry as it was read, shape (rows, bands): +inf is a non-detection and NaN an unobserved band.
    id_keys
        The result of `compute_id_keys`, shape (rows,).
    """

    magnitudes: Array
    errors: Array
    id_keys: Array

    def __len__(self) -> int:
        return len(self.id_keys)

    def __getitem__(self, rows: Array | slice) -> Self:
        return type(self)(self.magnitudes[rows], self.errors[rows], self.id_keys[rows])

    @functools.cached_property
    def magnitude_hashes(self) -> Array:
        """A hash of each galaxy's magnitudes."""
        return hash_rows(self.magnitudes)

    def get_finite_magnitudes(self, faintest_magnitudes: Array) -> Array:
        """Return finite float32 magnitudes for comparison, with `UNOBSERVED_BAND_FILL_VALUE` for unobserved bands.

        Parameters
        ----------
        faintest_magnitudes
            The upper clipping limits, shape (bands,). Rounding a flux near zero changes its magnitude greatly.
        """
        return np.where(
            np.isnan(self.magnitudes), UNOBSERVED_BAND_FILL_VALUE, np.minimum(self.magnitudes, faintest_magnitudes)
        ).astype(np.float32)

    def get_finite_errors(self) -> Array:
        """Return finite float32 errors for comparison: 0 unless the band is detected and has a valid error."""
        is_valid = np.isfinite(self.magnitudes) & (np.abs(self.errors) < 1e6)
        return np.where(is_valid, self.errors, 0).astype(np.float32)


def compute_id_keys(ids: Array | None, row_count: int) -> Array:
    """Compute a uint64 key for each id.

    Parameters
    ----------
    ids
        Integer, float or byte-string ids, shape (rows,). With None, every key is `MISSING_ID_KEY`.
    row_count
        The number of rows.
    """
    if ids is None:
        return np.full(row_count, MISSING_ID_KEY)
    if ids.dtype.kind == "S":
        id_bytes = np.ascontiguousarray(ids).view(np.uint8).reshape(row_count, ids.dtype.itemsize)
        keys = np.zeros(row_count, np.uint64)
        for column in id_bytes.T[::-1]:  # In reverse, so that trailing NUL padding does not change the key.
            keys = keys * np.uint64(0x100000001B3) + column
        return keys
    if ids.dtype.kind == "f":
        is_integer = (ids == np.rint(ids)) & (np.abs(ids) < 2**63)
        ids = np.where(is_integer, np.where(is_integer, ids, 0).astype(np.int64), ids.astype(float).view(np.int64))
    return ids.astype(np.uint64) + np.uint64(1)


@dataclass(frozen=True)
class DuplicateMatcher:
    """The fingerprints of the training rows, and the tolerances within which another row matches one of them.

    Attributes
    ----------
    magnitudes, errors, id_keys
        The finite values of the `GalaxyFingerprints`.
    error_tolerances
        The tolerance on the errors of a row with the same id, shape (rows,). Zero points and extinction shift the
        magnitudes but not their errors. It is 0 if another training row has identical errors.
    faintest_magnitudes
        The limits at which `magnitudes` are clipped, shape (bands,).
    magnitude_tolerance
        The Chebyshev distance in magnitudes within which rows match, regardless of id.
    magnitude_tolerance_by_id
        The Chebyshev distance in magnitudes within which rows with the same id match.
    """

    magnitudes: Array
    errors: Array
    id_keys: Array
    error_tolerances: Array
    faintest_magnitudes: Array
    magnitude_tolerance: float
    magnitude_tolerance_by_id: float

    def __post_init__(self) -> None:
        shape = (len(self.id_keys), len(self.faintest_magnitudes))
        check_model_consistency(
            self.magnitudes.shape == self.errors.shape == shape and self.error_tolerances.shape == shape[:1],
            f"training rows: magnitudes {self.magnitudes.shape}, errors {self.errors.shape} and error_tolerances "
            f"{self.error_tolerances.shape} must have shapes {shape}, {shape} and {shape[:1]}",
        )
        check_model_consistency(
            self.magnitudes.dtype == np.float32 and self.id_keys.dtype == np.uint64 and self.magnitudes.size,
            "training rows: magnitudes must be non-empty float32, and id_keys uint64",
        )
        check_model_consistency(
            ((self.magnitudes >= 0) & (self.magnitudes < 100)).all(), "training magnitudes: values must be in [0, 100)"
        )
        check_model_consistency(
            0 < self.magnitude_tolerance <= MAX_ROUNDING_TOLERANCE,
            f"training magnitudes: magnitude_tolerance is {self.magnitude_tolerance}, "
            f"outside (0, {MAX_ROUNDING_TOLERANCE}]",
        )

    def __getitem__(self, rows: Array) -> Self:
        row_arrays = {
            name: getattr(self, name)[rows] for name in ("magnitudes", "errors", "id_keys", "error_tolerances")
        }
        return replace(self, **row_arrays)

    @classmethod
    def fit(cls, fingerprints: GalaxyFingerprints, faintest_magnitudes: Array) -> tuple[Self, Array]:
        """Calibrate a matcher on a training set.

        Parameters
        ----------
        fingerprints
            The training rows.
        faintest_magnitudes
            The upper clipping limits of the magnitudes, shape (bands,).

        Returns
        -------
        matcher
            The fitted matcher.
        duplicate_labels
            A group label for each row, shared by rows that are duplicates up to rounding.
        """
        from scipy.spatial import KDTree

        faintest_magnitudes = faintest_magnitudes.clip(1, 99)
        magnitudes = fingerprints.get_finite_magnitudes(faintest_magnitudes)
        false_match_radius, tolerance_by_id = estimate_false_match_radius(
            magnitudes, np.array([FALSE_MATCH_RATE, EXPECTED_FALSE_ID_MATCHES])
        ).tolist()
        radius_index = ChebyshevRadiusIndex(magnitudes, clip_rounding_tolerance(false_match_radius))
        errors, error_tolerances = fingerprints.get_finite_errors(), np.zeros(len(fingerprints), np.float32)
        unique_rows = np.flatnonzero(_is_unique(hash_rows(errors)) & (fingerprints.id_keys != MISSING_ID_KEY))
        if len(unique_rows):
            tree = KDTree(errors[unique_rows], balanced_tree=False, compact_nodes=False)
            distances = tree.query(errors[unique_rows], [2], p=np.inf, distance_upper_bound=4 * MAX_ERROR_TOLERANCE)[0][
                :, 0
            ]
            error_tolerances[unique_rows] = np.minimum(distances / 4, MAX_ERROR_TOLERANCE)
        return cls(
            radius_index.points,
            errors,
            fingerprints.id_keys,
            error_tolerances,
            faintest_magnitudes,
            radius_index.radius,
            tolerance_by_id,
        ), radius_index.label_duplicates()

    def find_indices(self, fingerprints: GalaxyFingerprints) -> Array:
        """Return the index of each galaxy's matching training row, or −1 if it has none.

        Parameters
        ----------
        fingerprints
            The galaxies to look up.
        """
        check_model_consistency(
            fingerprints.magnitudes.shape[1] == len(self.faintest_magnitudes),
            f"training rows: {len(self.faintest_magnitudes)} bands, expected {fingerprints.magnitudes.shape[1]}",
        )
        magnitudes = fingerprints.get_finite_magnitudes(self.faintest_magnitudes)
        indices = self._radius_index.find_nearest(magnitudes)

        keys, rows = self._id_index
        if len(keys):
            key_indices = np.searchsorted(keys, fingerprints.id_keys).clip(max=len(keys) - 1)
            id_matches = np.flatnonzero((keys[key_indices] == fingerprints.id_keys) & (indices < 0))
            candidates = rows[key_indices[id_matches]]
            indices[id_matches] = np.where(
                self._confirm_id_matches(
                    magnitudes[id_matches], fingerprints[id_matches].get_finite_errors(), candidates
                ),
                candidates,
                -1,
            )
        return indices

    def _confirm_id_matches(self, magnitudes: Array, errors: Array, rows: Array) -> Array:
        """Test whether each galaxy's photometry is consistent with its id match among the training `rows`."""
        differences = np.abs(magnitudes - self.magnitudes[rows])
        is_common_band = (magnitudes != UNOBSERVED_BAND_FILL_VALUE) & (
            self.magnitudes[rows] != UNOBSERVED_BAND_FILL_VALUE
        )
        magnitudes_agree = differences.max(axis=1) <= self.magnitude_tolerance_by_id
        common_bands_agree = (is_common_band.sum(axis=1) >= 2) & (
            (differences * is_common_band).max(axis=1) <= self.magnitude_tolerance
        )
        errors_agree = np.abs(errors - self.errors[rows]).max(axis=1) < self.error_tolerances[rows]
        return (
            magnitudes_agree
            | common_bands_agree
            | (errors_agree & (differences.max(axis=1) < MAX_MAGNITUDE_CORRECTION))
        )

    @functools.cached_property
    def _id_index(self) -> tuple[Array, Array]:
        """The sorted unique id keys, and the first training row with each."""
        rows = np.flatnonzero(self.id_keys != MISSING_ID_KEY)
        keys, first_indices = np.unique(self.id_keys[rows], return_index=True)
        return keys, rows[first_indices]

    @functools.cached_property
    def _radius_index(self) -> ChebyshevRadiusIndex:
        return ChebyshevRadiusIndex(self.magnitudes, self.magnitude_tolerance)


def _is_unique(values: Array) -> Array:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[inverse] == 1
