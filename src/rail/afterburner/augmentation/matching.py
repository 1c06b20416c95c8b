"""Match each target (survey) galaxy to a donor (training) galaxy, and scale the donor's SED to the target's flux."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtri

from rail.afterburner.augmentation.kd_tree import NearestNeighbourIndex
from rail.afterburner.augmentation.options import SEDMatchOptions
from rail.afterburner.augmentation.sampling import compute_augmentation_probabilities
from rail.afterburner.identity.hashing import draw_uniform_from_hashes, hash_rows
from rail.afterburner.kernels.compilation import compile_kernel
from rail.afterburner.photometry.bands import Bands, Photometry
from rail.afterburner.photometry.features import LinearFeatures, fit_principal_colours
from rail.afterburner.photometry.galaxies import POGSON_FACTOR, Galaxies
from rail.afterburner.photometry.locus import LocusMixture
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.arrays import Array, find_bottom_k_indices, iterate_slices
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.utils.threads import map_in_threads

SED_FLUX_ZERO_POINT = 25.0
TARGETS_PER_CHUNK = 25_000
DONOR_MAGNITUDE_ERROR_FLOOR = 0.02  # In magnitudes, added in quadrature to the errors in each band.
DONOR_SEARCH_MAGNITUDE_WEIGHT = 0.6  # Search distance per magnitude, in standard deviations of a principal colour.
MAX_DONOR_WEIGHT_FIT_ROWS = 30_000
DONOR_MAGNITUDE_BIN_COUNT, DONOR_REDSHIFT_BIN_COUNT = 12, 20
MIN_GALAXIES_PER_NZ = 60
MAX_DONOR_WEIGHT = 30.0


@dataclass(frozen=True)
class SedSample:
    """Donors or targets, as cleaned photometry and as fluxes. An unobserved band is NaN in both.

    Attributes
    ----------
    flux, flux_errors
        Of shape (galaxies, bands), at the zero point `SED_FLUX_ZERO_POINT`.
    """

    photometry: Photometry
    flux: Array
    flux_errors: Array

    def __len__(self) -> int:
        return len(self.flux)

    @classmethod
    def from_galaxies(cls, galaxies: Galaxies, bands: Bands) -> Self:
        """Create a sample from catalogue measurements.

        Parameters
        ----------
        galaxies
            The measured fluxes and errors.
        bands
            The bands, whose depths are used to clean the photometry.
        """
        return cls(bands.clean_photometry(galaxies), *bands.compute_scaled_fluxes(galaxies, SED_FLUX_ZERO_POINT))

    def get_band_magnitudes(self, band_index: int) -> Array:
        """Return each galaxy's magnitude in one band, or the mean of its other bands where that one is missing.

        Parameters
        ----------
        band_index
            The index of the band.
        """
        magnitudes = self.photometry.magnitudes
        values, is_missing = magnitudes[:, band_index].copy(), np.isnan(magnitudes[:, band_index])
        values[is_missing] = np.nanmean(magnitudes[is_missing], axis=1)
        return values


@dataclass(frozen=True)
class SedMatchResult:
    """The augmented rows that SED matching generates, one for each target.

    Attributes
    ----------
    donor_indices
        The index of each row's donor in the training set.
    redshift
        The donor's redshift, with `redshift_scatter` applied.
    flux, flux_errors
        Of shape (rows, bands), at the zero point `SED_FLUX_ZERO_POINT`.
    """

    donor_indices: Array
    redshift: Array
    flux: Array
    flux_errors: Array


class DonorPool:
    """The donors, with a cached k-d tree for each combination of bands that targets were observed in.

    Parameters
    ----------
    donors
        The SEDs of the training galaxies.
    options
        Sets the number of candidates for each target (`n_donors`) and the seed for imputing missing bands.
    """

    def __init__(self, donors: SedSample, options: SEDMatchOptions) -> None:
        self.donors, self.candidate_count = donors, min(options.n_donors, len(donors))
        self.imputed_magnitudes, self.imputed_flux = donors.photometry.magnitudes, donors.flux
        if np.isnan(self.imputed_flux).any():
            # A donor's missing bands are imputed only for matching: they remain missing in its augmented rows.
            imputed = LocusMixture.fit(
                self.imputed_magnitudes, options.create_rng(RandomStream.SED_MATCH_LOCUS)
            ).impute_photometry(donors.photometry)
            self.imputed_magnitudes = imputed.average_draws(imputed.magnitudes)
            self.imputed_flux = np.where(
                np.isnan(self.imputed_flux),
                np.exp((SED_FLUX_ZERO_POINT - self.imputed_magnitudes) / POGSON_FACTOR),
                self.imputed_flux,
            )
        self.imputed_flux, self.measured_flux, self.flux_errors = map(
            np.ascontiguousarray, (self.imputed_flux, donors.flux, donors.flux_errors)
        )
        self._search_indexes: dict[bytes, tuple[NearestNeighbourIndex, LinearFeatures | None]] = {}

    def find_candidates(self, targets: SedSample) -> tuple[Array, Array]:
        """Find the nearest donors of each target.

        Parameters
        ----------
        targets
            The SEDs to match.

        Returns
        -------
        candidate_indices, fit_weights
            The donors' indices and unnormalized goodness-of-fit weights, both of shape (targets, `candidate_count`).
        """
        candidate_indices = np.empty((len(targets), self.candidate_count), np.int64)
        is_observed = ~np.isnan(targets.flux)
        band_bitmasks = (is_observed << np.arange(is_observed.shape[1])).sum(axis=1)
        for bitmask in np.unique(band_bitmasks):
            rows = np.flatnonzero(band_bitmasks == bitmask)
            band_mask = is_observed[rows[0]]
            if band_mask.tobytes() not in self._search_indexes:
                self._search_indexes[band_mask.tobytes()] = self._build_search_index(band_mask)
            search_index, projection = self._search_indexes[band_mask.tobytes()]
            features = _compute_search_features(
                targets.flux[rows][:, band_mask], targets.photometry.magnitudes[rows][:, band_mask], projection
            )
            # Multiple candidates are reweighted by goodness of fit, so an approximate search is sufficient.
            candidate_indices[rows] = search_index.find_nearest(
                features, self.candidate_count, tolerance=float(self.candidate_count > 1)
            )
        photometry = targets.photometry
        return candidate_indices, _compute_fit_weights(
            photometry.magnitudes,
            photometry.errors,
            self.imputed_magnitudes,
            self.donors.photometry.errors,
            candidate_indices,
        )

    def simulate_fluxes(self, donor_indices: Array, targets: SedSample, normal_deviates: Array) -> Array:
        """Scale the donors' fluxes to the targets' norms, and add noise to reach the targets' flux errors.

        Parameters
        ----------
        donor_indices
            The donor of each target, of shape (targets,).
        targets
            The SEDs to match.
        normal_deviates
            Standard normal draws, of shape (targets, bands).

        Returns
        -------
        Array
            Fluxes of shape (targets, bands), NaN where the target or the donor was not observed.
        """
        is_observed = ~np.isnan(targets.flux)
        norms = [
            _compute_row_norms(np.where(is_observed, flux, 0))
            for flux in (targets.flux, self.imputed_flux.take(donor_indices, 0))
        ]
        scale = (norms[0] / np.maximum(norms[1], 1e-30))[:, None]
        added_sigma = np.sqrt(
            np.maximum(targets.flux_errors**2 - (scale * self.flux_errors.take(donor_indices, 0)) ** 2, 0)
        )
        noise = added_sigma * normal_deviates
        return np.where(is_observed, scale * self.measured_flux.take(donor_indices, 0) + noise, np.nan)

    def _build_search_index(self, band_mask: Array) -> tuple[NearestNeighbourIndex, LinearFeatures | None]:
        magnitudes, projection = self.imputed_magnitudes[:, band_mask], None
        if self.candidate_count > 1:
            # At fixed colour, redshift also depends on magnitude, so the distance includes the mean magnitude.
            brightness = np.full((band_mask.sum(), 1), DONOR_SEARCH_MAGNITUDE_WEIGHT / band_mask.sum())
            projection = fit_principal_colours(magnitudes) + LinearFeatures(("brightness",), brightness)
        return NearestNeighbourIndex(
            _compute_search_features(self.imputed_flux[:, band_mask], magnitudes, projection)
        ), projection


def _compute_search_features(flux: Array, magnitudes: Array, projection: LinearFeatures | None) -> Array:
    """Return the k-d tree coordinates: `projection` of the magnitudes or, if it is None, unit flux vectors."""
    if projection is not None:
        return projection(magnitudes)
    # For unit vectors, minimizing the distance maximizes the dot product.
    return flux / np.maximum(_compute_row_norms(flux), 1e-30)[:, None]


def _compute_row_norms(flux: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", flux, flux))  # Several times faster than linalg.norm on short rows.


@dataclass(frozen=True)
class DonorWeights:
    """Sampling weights for donors, as a function of the target's magnitude and the donor's redshift.

    Without them, dimmed donors would transfer the n(z) of bright galaxies to faint magnitudes.

    Attributes
    ----------
    magnitude_edges
        The interior edges of the bins of target magnitude.
    redshift_bin_indices
        The redshift bin of each donor.
    weights
        Of shape (magnitude bins, redshift bins).
    """

    magnitude_edges: Array
    redshift_bin_indices: Array
    weights: Array

    @classmethod
    def fit(
        cls,
        redshift: Array,
        donor_magnitudes: Array,
        target_magnitudes: Array,
        candidate_indices: Array,
        fit_weights: Array,
    ) -> Self:
        """Fit the weights by iterative scaling, so that the sampled donors have the training n(z) at each magnitude.

        Parameters
        ----------
        redshift, donor_magnitudes
            The donors' redshifts and reference-band magnitudes, of shape (donors,).
        target_magnitudes
            The targets' reference-band magnitudes, of shape (targets,).
        candidate_indices, fit_weights
            The result of `DonorPool.find_candidates`, of shape (targets, candidates).
        """
        from scipy.ndimage import gaussian_filter1d

        magnitude_edges = np.quantile(
            target_magnitudes, np.arange(1, DONOR_MAGNITUDE_BIN_COUNT) / DONOR_MAGNITUDE_BIN_COUNT
        )
        log_redshift = np.log1p(redshift)
        redshift_bin_indices = np.digitize(
            log_redshift, np.histogram_bin_edges(log_redshift, DONOR_REDSHIFT_BIN_COUNT)[1:-1]
        )
        donor_weights = cls(
            magnitude_edges, redshift_bin_indices, np.ones((DONOR_MAGNITUDE_BIN_COUNT, DONOR_REDSHIFT_BIN_COUNT))
        )

        def smooth_histograms(counts: Array) -> Array:
            counts = gaussian_filter1d(counts.astype(float), 1.0, axis=1) + 1e-9
            return counts / counts.sum(axis=1, keepdims=True) + 1e-3

        reference_counts = np.empty_like(donor_weights.weights)
        for index, centre in enumerate(
            np.quantile(target_magnitudes, (np.arange(DONOR_MAGNITUDE_BIN_COUNT) + 0.5) / DONOR_MAGNITUDE_BIN_COUNT)
        ):
            donor_count = max(
                MIN_GALAXIES_PER_NZ, np.count_nonzero(np.searchsorted(magnitude_edges, donor_magnitudes) == index)
            )
            reference_counts[index] = np.bincount(
                redshift_bin_indices[np.argsort(np.abs(donor_magnitudes - centre), kind="stable")[:donor_count]],
                minlength=DONOR_REDSHIFT_BIN_COUNT,
            )
        cell_indices = (
            np.searchsorted(magnitude_edges, target_magnitudes)[:, None] * DONOR_REDSHIFT_BIN_COUNT
            + redshift_bin_indices[candidate_indices]
        ).ravel()
        for _ in range(10):
            candidate_weights = fit_weights * donor_weights(target_magnitudes, candidate_indices)
            sampled_counts = np.bincount(
                cell_indices,
                (candidate_weights / candidate_weights.sum(axis=1, keepdims=True)).ravel(),
                reference_counts.size,
            )
            ratio = smooth_histograms(reference_counts) / smooth_histograms(
                sampled_counts.reshape(reference_counts.shape)
            )
            donor_weights.weights[:] = (donor_weights.weights * ratio).clip(1 / MAX_DONOR_WEIGHT, MAX_DONOR_WEIGHT)
        return donor_weights

    def __call__(self, target_magnitudes: Array, candidate_indices: Array) -> Array:
        """Return the weight of each candidate donor, of shape (targets, candidates).

        Parameters
        ----------
        target_magnitudes
            The targets' reference-band magnitudes, of shape (targets,).
        candidate_indices
            The indices of each target's candidate donors, of shape (targets, candidates).
        """
        return self.weights[
            np.searchsorted(self.magnitude_edges, target_magnitudes)[:, None],
            self.redshift_bin_indices[candidate_indices],
        ]


class SedMatcher:
    """Generates augmented training rows with the brightness and noise of survey galaxies.

    Parameters
    ----------
    training
        The training set, which provides the donors.
    sample
        The survey galaxies that are potential targets.
    options
        The SED matching options.

    Attributes
    ----------
    target_indices
        The indices in `sample` of the targets that get an augmented row.
    """

    def __init__(self, training: TrainingSet, sample: Galaxies, options: SEDMatchOptions) -> None:
        self.training_set, self.target_galaxies, self.options = training, sample, options
        self.bands, donors = (
            training.bands.replace_depths(sample),
            SedSample.from_galaxies(training.galaxies, training.bands),
        )
        self.donor_pool, self.random_keys = (
            DonorPool(donors, options),
            options.create_rng(RandomStream.SED_MATCH_DRAWS).integers(2**63, size=3 + len(self.bands)),
        )
        self.target_indices, self.donor_weights = np.arange(len(sample)), None
        fills_deficit = options.fill_gaps and options.n_samples is None
        corrects_redshifts = options.correct_redshifts and self.donor_pool.candidate_count > 1
        if not (fills_deficit or corrects_redshifts):
            return
        donor_magnitudes = donors.get_band_magnitudes(self.bands.reference_index)
        sampling_keys = draw_uniform_from_hashes(hash_rows(sample.magnitudes), self.random_keys[:1])[:, 0]
        if fills_deficit:
            chunk_slices = iterate_slices(len(sample), TARGETS_PER_CHUNK)
            magnitude_chunks = map_in_threads(
                lambda rows: self._get_target_seds(rows).get_band_magnitudes(self.bands.reference_index), chunk_slices
            )
            self.target_indices = np.flatnonzero(
                sampling_keys
                < compute_augmentation_probabilities(donor_magnitudes, np.concatenate(list(magnitude_chunks)))
            )
        if corrects_redshifts and len(self.target_indices):
            fit_targets = self._get_target_seds(
                self.target_indices[
                    find_bottom_k_indices(sampling_keys[self.target_indices], MAX_DONOR_WEIGHT_FIT_ROWS)
                ]
            )
            candidates = self.donor_pool.find_candidates(fit_targets)
            self.donor_weights = DonorWeights.fit(
                training.redshift,
                donor_magnitudes,
                fit_targets.get_band_magnitudes(self.bands.reference_index),
                *candidates,
            )

    def split_target_indices(self) -> list[Array]:
        """Split `target_indices` into chunks for `match_targets`."""
        return [
            self.target_indices[chunk_slice]
            for chunk_slice in iterate_slices(len(self.target_indices), TARGETS_PER_CHUNK)
        ]

    def match_targets(self, target_indices: Array) -> SedMatchResult:
        """Generate one augmented row for each target. This method is thread-safe.

        Parameters
        ----------
        target_indices
            The indices of the targets in `target_galaxies`.
        """
        targets = self._get_target_seds(target_indices)
        candidate_indices, candidate_weights = self.donor_pool.find_candidates(targets)
        if self.donor_weights is not None:
            candidate_weights *= self.donor_weights(
                targets.get_band_magnitudes(self.bands.reference_index), candidate_indices
            )
        uniform_draws, cumulative_weights = (
            draw_uniform_from_hashes(targets.photometry.fingerprints.magnitude_hashes, self.random_keys[1:]),
            np.cumsum(candidate_weights, axis=1),
        )
        donor_indices = candidate_indices[
            np.arange(len(target_indices)),
            (cumulative_weights < uniform_draws[:, 1:2] * cumulative_weights[:, -1:]).sum(axis=1),
        ]
        flux = self.donor_pool.simulate_fluxes(
            donor_indices, targets, ndtri(uniform_draws[:, 2:]) * bool(self.bands.options.err_bands)
        )
        redshift = self.training_set.redshift[donor_indices]
        scaled_redshift_offsets = self.options.redshift_scatter * ndtri(uniform_draws[:, 0])
        return SedMatchResult(
            donor_indices, np.abs(redshift + scaled_redshift_offsets * (1 + redshift)), flux, targets.flux_errors
        )

    def _get_target_seds(self, rows: Array | slice) -> SedSample:
        return SedSample.from_galaxies(self.target_galaxies[rows], self.bands)


@compile_kernel
def _compute_fit_weights(
    magnitudes: Array, errors: Array, donor_magnitudes: Array, donor_errors: Array, candidate_indices: Array
) -> Array:
    """Return the weight 1 / (χ² + band count)² of each candidate, with χ² minimized over a magnitude offset.

    Donors are sparse, so the likelihood exp(−χ²/2) would put all the weight on one candidate.
    """
    fit_weights = np.empty(candidate_indices.shape)
    for row in range(len(candidate_indices)):
        for column, donor in enumerate(candidate_indices[row]):
            weight_sum = first_moment = second_moment = band_count = 0.0
            for band in range(magnitudes.shape[1]):
                offset = magnitudes[row, band] - donor_magnitudes[donor, band]
                if offset == offset:
                    weight = 1 / (
                        errors[row, band] ** 2 + donor_errors[donor, band] ** 2 + DONOR_MAGNITUDE_ERROR_FLOOR**2
                    )
                    weight_sum, first_moment, second_moment = (
                        weight_sum + weight,
                        first_moment + weight * offset,
                        second_moment + weight * offset**2,
                    )
                    band_count += 1
            fit_weights[row, column] = 1 / (band_count + second_moment - first_moment**2 / weight_sum) ** 2
    return fit_weights
