"""The validated training sample of a model."""

import functools
import logging
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from rail.afterburner.adaptation.fast_shift_test import FastShiftTest
from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner.identity.duplicate_matcher import MISSING_ID_KEY, DuplicateMatcher
from rail.afterburner.identity.hashing import hash_rows, label_connected_rows
from rail.afterburner.identity.membership import InBagMask, TrainingRowIndex
from rail.afterburner.pdfs.gridded import MAX_REDSHIFT, Pdfs
from rail.afterburner.pdfs.shape_statistics import PdfShapeStatistics
from rail.afterburner.photometry.bands import Bands, Photometry
from rail.afterburner.photometry.extra_features import ExtraFeatureTransformer
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.locus import LocusMixture
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.population.emulator import PopulationEmulator
from rail.afterburner.training.excess_noise import TrainingNoiseModel
from rail.afterburner.training.feature_selection import select_extra_features
from rail.afterburner.training.grouping import RepeatIndex, label_observed_galaxies, split_groups_by_redshift
from rail.afterburner.training.labels import TrainingLabels, TrainingRows
from rail.afterburner.training.preprocessor import Preprocessor
from rail.afterburner.training.provenance import TrainingProvenance
from rail.afterburner.training.sample_variance import SampleVarianceWeights, StructureOptions
from rail.afterburner.training.stars import StarSample
from rail.afterburner.training.stored_sample import (
    MAX_STORED_TRAINING_ROWS,
    MAX_TRAINING_SUBSAMPLE_ROWS,
    StoredTrainingSample,
)
from rail.afterburner.training.validation import MIN_TRAINING_GALAXIES, check_redshift_spread, check_training_size
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.options import MethodOptions
from rail.afterburner.utils.random_streams import RandomStream

MAX_OBSERVED_REDSHIFT = 15.0
MAX_WEIGHT_FRACTION = 0.01  # The maximum fraction of the total calibration weight in one row.
MAX_SHAPE_ROWS = 10_000  # Sufficient for the PDF shape statistics. The rows are in random order.

log = logging.getLogger(__name__)


def is_valid_redshift(values: Array) -> Array:
    """Return a mask of the values that are redshifts, rather than NaN or placeholders such as −99 and 9.9999.

    From `MAX_REDSHIFT` to `MAX_OBSERVED_REDSHIFT`, the placeholders are the integers, 9.9, and 9.99 to 10.

    Parameters
    ----------
    values
        The values of a redshift column.
    """
    is_placeholder = (values == np.rint(values)) | np.isclose(values, 9.9, rtol=1e-6) | (abs(values - 9.995) < 0.0051)
    return (values >= 0) & ((values < MAX_REDSHIFT) | ((values < MAX_OBSERVED_REDSHIFT) & ~is_placeholder))


@dataclass(frozen=True)
class TrainingSet:
    """Galaxies with a redshift and photometry, in an order independent of the catalogue's.

    Attributes
    ----------
    group_ids
        Rows with the same id may derive from one galaxy, and stay together in every bootstrap and fold.
    repeat_index
        The numbering of each galaxy's observed rows.
    weights
        Each row's weight, with a mean of 1.
    catalogue_indices
        Each row's index in the catalogue.
    duplicate_matcher
        The keys by which a model recognises each training row.
    adaptation, importance_weights
        If `galaxies` are adapted to a survey: the adaptation, and each row's importance weight for that survey.
    stars
        The stars of the same file, if it has at least `MIN_STARS`.
    population_emulator
        As in `AdaptedRows`.
    """

    galaxies: Galaxies
    bands: Bands
    photometry: Photometry
    labels: TrainingLabels
    group_ids: Array
    repeat_index: RepeatIndex
    weights: Array
    catalogue_indices: Array
    duplicate_matcher: DuplicateMatcher
    provenance: TrainingProvenance
    input_pdfs: Pdfs | None = None
    adaptation: Adaptation | None = None
    importance_weights: Array | float = 1.0
    stars: StarSample | None = None
    population_emulator: PopulationEmulator | None = None
    _preprocessor_cache: dict[int, Preprocessor] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.redshift)

    @property
    def redshift(self) -> Array:
        """The redshift of each label, shape (rows,)."""
        return self.labels.redshift

    @functools.cached_property
    def calibration_mask(self) -> Array:
        """One observed row of each galaxy, and the augmented rows if `provenance.is_calibrated_on_augmented_rows`."""
        is_eligible = self.labels.is_observed | self.provenance.is_calibrated_on_augmented_rows
        return np.asarray(is_eligible & self.repeat_index.select_observations())

    @functools.cached_property
    def loss_weights(self) -> Array:
        """The weights for a fit to all rows, in which a galaxy's repeat observations share its weight."""
        shares = 1 / self.repeat_index.counts
        return self.weights * shares / shares.mean()

    @property
    def pdfs(self) -> Pdfs:
        """The incoming PDFs, which the afterburners require."""
        if self.input_pdfs is None:
            raise InputError("This method trains on PDFs, and none were given.")
        return self.input_pdfs

    @functools.cached_property
    def calibration_weights(self) -> Array:
        """The truncated product of user and importance weights, for tuning and calibration on held-out rows.

        A galaxy's second and later observations have weight 0.
        """
        weights, is_counted = np.zeros(len(self)), self.repeat_index.select_observations()
        weights[is_counted] = truncate_weights((self.weights * self.importance_weights)[is_counted])
        return weights

    @functools.cached_property
    def sample_variance(self) -> SampleVarianceWeights:
        """The sample variance weights of the training field."""
        return SampleVarianceWeights.fit(self.redshift, self.group_ids, self.calibration_mask)

    @property
    def grid_redshifts(self) -> Array:
        """The redshifts that the output grid must cover: the spectra's, and those that the population expects."""
        redshift, emulator = self.redshift[self.calibration_mask], self.population_emulator
        return redshift if emulator is None else np.append(redshift, emulator.redshift_sample)

    def correct_sample_variance(self, options: StructureOptions) -> Self:
        """Return this set with its redshifts reweighted and jittered to remove the field's large-scale structure.

        Parameters
        ----------
        options
            The seed, and `same_field`, which disables the correction.
        """
        if options.same_field or not self.sample_variance.rms_overdensity:
            return self
        weights = self.weights * self.sample_variance.weights
        redshift = self.sample_variance.jitter_redshifts(
            self.redshift, options.create_rng(RandomStream.REDSHIFT_JITTER)
        )
        return replace(self, labels=replace(self.labels, redshift=redshift), weights=weights / weights.mean())

    def resample_noise(self, rows: Array, rng: np.random.Generator) -> Galaxies:
        """Return galaxies with a new realisation of the survey's noise, or unchanged if the adaptation adds none.

        Parameters
        ----------
        rows
            The indices of the galaxies in this set.
        rng
            The generator of the noise.
        """
        if self.adaptation is None or not self.adaptation.has_added_noise:
            return self.galaxies[rows]
        return self.adaptation.degrade_photometry(self.homogenized_galaxies[rows], rng)

    @functools.cached_property
    def homogenized_galaxies(self) -> Galaxies:
        """The photometry on the common zero points of the fields, with no added noise."""
        measured = replace(self.galaxies.unadapted, positions=self.galaxies.positions)
        homogenized = (
            measured if self.adaptation is None else self.adaptation.field_zero_points.correct_photometry(measured)
        )
        return Galaxies(
            np.ascontiguousarray(homogenized.flux),
            np.ascontiguousarray(homogenized.flux_errors),
            extra_features=self.galaxies.extra_features,
        )

    def with_pdfs(self, pdfs: Pdfs, estimator_description: str | None) -> Self:
        """Return this set with incoming PDFs attached.

        Parameters
        ----------
        pdfs
            One PDF per row, in the order of this set.
        estimator_description
            The description of the estimator of the PDFs, or None if it is unknown.
        """
        provenance = replace(
            self.provenance,
            estimator_description=estimator_description,
            pdf_shape_statistics=PdfShapeStatistics.fit(pdfs[:MAX_SHAPE_ROWS]),
        )
        return replace(self, input_pdfs=pdfs, provenance=provenance)

    def get_preprocessor(self, options: MethodOptions) -> Preprocessor:
        """Return the preprocessor of this set, fitting it on first use.

        Parameters
        ----------
        options
            The source of the seed. Methods with the same seed share one preprocessor.
        """
        if options.seed not in self._preprocessor_cache:
            locus = LocusMixture.fit(self.photometry.magnitudes, options.create_rng(RandomStream.LOCUS_FIT))
            training_row_index = self.build_training_row_index(np.arange(len(self)))
            stored_sample = self._build_stored_sample(training_row_index, options)
            noise_model = TrainingNoiseModel.fit(self.galaxies[:MAX_TRAINING_SUBSAMPLE_ROWS])
            extra_features = self._fit_extra_features(locus, options.create_rng(RandomStream.EXTRA_FEATURE_LOCUS))
            self._preprocessor_cache[options.seed] = Preprocessor(
                self.bands,
                locus,
                training_row_index,
                noise_model,
                stored_sample,
                self.adaptation,
                extra_features,
                self.population_emulator.classifier if self.population_emulator else None,
            )
        return self._preprocessor_cache[options.seed]

    def _fit_extra_features(self, locus: LocusMixture, rng: np.random.Generator) -> ExtraFeatureTransformer | None:
        if not self.galaxies.extra_features:
            return None
        rows = np.flatnonzero(self.calibration_mask)[:MAX_TRAINING_SUBSAMPLE_ROWS]
        imputed, features = locus.impute_photometry(self.photometry[rows]), self.galaxies[rows].extra_features
        ignored_names = self.adaptation.ignored_features if self.adaptation else ()
        features = {name: values for name, values in features.items() if name not in ignored_names}
        transformer = ExtraFeatureTransformer.fit(features, imputed.average_draws(imputed.magnitudes), rng)
        if dropped_names := [name for name in features if transformer is None or name not in transformer.names]:
            log.warning(
                "These extra_features are constant or have too few values, and are excluded: %s.",
                ", ".join(dropped_names),
            )
        if transformer is None:
            return None
        selected_names = select_extra_features(
            transformer, transformer.append_features(imputed, features), self.redshift[rows], self.group_ids[rows], rng
        )
        return ExtraFeatureTransformer.fit(
            {name: features[name] for name in selected_names}, imputed.average_draws(imputed.magnitudes), rng
        )

    def _build_stored_sample(
        self, training_row_index: TrainingRowIndex, options: MethodOptions
    ) -> StoredTrainingSample:
        rows = np.flatnonzero(self.calibration_mask)[:MAX_STORED_TRAINING_ROWS]
        augmented_rows = np.flatnonzero(~self.calibration_mask & ~self.labels.is_observed)
        observed = self.homogenized_galaxies[rows]
        augmented = self.homogenized_galaxies[augmented_rows[: MAX_TRAINING_SUBSAMPLE_ROWS // 3]]
        return StoredTrainingSample(
            flux=observed.flux.astype(np.float32),
            flux_errors=observed.flux_errors.astype(np.float32),
            redshift=self.redshift[rows].astype(np.float32),
            weights=self.weights[rows].astype(np.float32),
            importance_weights=np.broadcast_to(self.importance_weights, len(self))[rows].astype(np.float32),
            training_row_indices=training_row_index.find_indices_by_hash(
                self.photometry.fingerprints.magnitude_hashes[rows]
            ).astype(np.int32),
            fast_shift_test=FastShiftTest.fit(
                self.galaxies[rows[:MAX_TRAINING_SUBSAMPLE_ROWS]], options.create_rng(RandomStream.FAST_SHIFT_TEST)
            ),
            augmented_flux=augmented.flux.astype(np.float32),
            augmented_flux_errors=augmented.flux_errors.astype(np.float32),
            features=observed.extra_features,
            selections=self.galaxies[rows].selection_labels,
            stars=self.stars,
            label_uncertainties=self.labels[rows].uncertainties,
        )

    def build_training_row_index(self, rows: Array) -> TrainingRowIndex:
        """Build the index of some training rows, with one entry per distinct magnitude hash.

        Parameters
        ----------
        rows
            The indices of the rows in this set.
        """
        distinct_rows = rows[self._find_distinct_indices(rows)]
        return TrainingRowIndex(
            self.photometry.fingerprints.magnitude_hashes[distinct_rows], self.duplicate_matcher[distinct_rows]
        )

    def build_in_bag_mask(self, in_bag_mask: Array, rows: Array | None = None) -> InBagMask:
        """Pack an in-bag mask in the order of `build_training_row_index(rows)`.

        Parameters
        ----------
        in_bag_mask
            True where a member trains on a row, shape (rows, members).
        rows
            The indices in this set of the rows of `in_bag_mask`. By default, all rows.
        """
        return InBagMask.from_mask(
            in_bag_mask[self._find_distinct_indices(np.arange(len(self)) if rows is None else rows)]
        )

    def _find_distinct_indices(self, rows: Array) -> Array:
        return np.unique(self.photometry.fingerprints.magnitude_hashes[rows], return_index=True)[1]

    @classmethod
    def from_rows(
        cls,
        catalogue: TrainingRows,
        options: PhotometryOptions,
        provenance: TrainingProvenance,
        pdfs: Pdfs | None = None,
    ) -> Self:
        """Drop the invalid rows, clean the photometry and group the duplicates.

        Parameters
        ----------
        catalogue
            The rows of the training catalogue.
        options
            The photometry options, with which the bands are fitted.
        provenance
            The metadata of the training inputs.
        pdfs
            The incoming PDFs, one per row of `catalogue`.
        """
        galaxies, redshift = catalogue.galaxies, catalogue.labels.redshift
        weights = np.ones(len(redshift)) if galaxies.weights is None else galaxies.weights
        invalid_masks = {
            "a redshift that is not secure, NaN, too low or a placeholder": ~is_valid_redshift(redshift),
            "no detected band": ~galaxies.has_detection,
            "a weight that is not positive and finite": ~((weights > 0) & (weights < np.inf)),
        }
        if pdfs is not None:
            invalid_masks["a PDF that is empty or NaN"] = Flag.BAD_PDF.is_set(pdfs.flags)
        drop_reasons = [
            f"{np.count_nonzero(rows):,} with {reason}" for reason, rows in invalid_masks.items() if rows.any()
        ]
        rows = np.flatnonzero(~np.logical_or.reduce(list(invalid_masks.values())))
        if drop_reasons:
            log.warning("Dropped training rows: %s.", "; ".join(drop_reasons))
        check_training_size(len(rows), f"rows of {len(redshift):,}", drop_reasons)
        check_redshift_spread(redshift[rows])

        bands = Bands.fit(galaxies[rows], options)
        rows = rows[np.lexsort((redshift[rows], hash_rows(galaxies.unadapted.magnitudes[rows])))]
        valid_galaxies = galaxies[rows]
        photometry = bands.clean_photometry(valid_galaxies)
        labels = catalogue.labels[rows]
        # An augmented row has the id of its target.
        id_keys = np.where(labels.is_observed, photometry.fingerprints.id_keys, MISSING_ID_KEY)
        duplicate_matcher, duplicate_labels = DuplicateMatcher.fit(
            replace(photometry.fingerprints, id_keys=id_keys), bands.depths
        )
        source_ids = [] if catalogue.source_ids is None else [catalogue.source_ids[rows]]
        galaxy_labels = label_observed_galaxies(photometry.fingerprints, labels, valid_galaxies.positions)
        group_ids = label_connected_rows(len(rows), duplicate_labels, galaxy_labels, *source_ids)
        check_training_size(group_ids.max() + 1, "galaxies with distinct photometry and source_id", drop_reasons)
        galaxy_ids = split_groups_by_redshift(group_ids, galaxy_labels, labels)
        observed_count = len(np.unique(galaxy_ids[labels.is_observed]))
        augmented_count = int(np.count_nonzero(~labels.is_observed))
        provenance = replace(provenance, observed_galaxy_count=observed_count, augmented_row_count=augmented_count)
        if repeat_count := len(rows) - augmented_count - observed_count:
            log.info("%s training rows repeat another row's galaxy. Each galaxy counts once.", f"{repeat_count:,}")
        if observed_count < MIN_TRAINING_GALAXIES:
            log.warning(
                "%s (minimum %d), so the model is calibrated on %s rows. It gives no accuracy limit, and no n(z) "
                "errors.",
                "There are too few spectra"
                if provenance.has_population
                else f"Only {observed_count} training rows are observed galaxies",
                MIN_TRAINING_GALAXIES,
                "simulated" if provenance.has_population else "augmented",
            )
            provenance = replace(provenance, is_calibrated_on_augmented_rows=True)
        relative_weights = weights[rows] / weights[rows].max()  # Equal weights then become exactly 1.
        return cls(
            galaxies=valid_galaxies,
            bands=bands,
            photometry=photometry,
            labels=labels,
            group_ids=group_ids,
            repeat_index=RepeatIndex.from_galaxy_ids(galaxy_ids, labels.is_observed),
            weights=relative_weights / relative_weights.mean(),
            catalogue_indices=rows,
            duplicate_matcher=duplicate_matcher,
            provenance=provenance,
            input_pdfs=None if pdfs is None else pdfs[rows],
            adaptation=catalogue.adaptation,
            importance_weights=1.0 if catalogue.importance_weights is None else catalogue.importance_weights[rows],
        )


def truncate_weights(weights: Array) -> Array:
    """Truncate calibration weights, and scale them to sum to Kish's effective sample size.

    A calibration has few parameters, common to all galaxies, so no row may exceed `MAX_WEIGHT_FRACTION` of the total
    weight, or 5 / rows in a small set. The scaling gives the data the correct weight relative to a prior.

    Parameters
    ----------
    weights
        The weights, shape (rows,).
    """
    max_fraction = max(MAX_WEIGHT_FRACTION, 5 / len(weights))
    while weights.max() > 1.01 * max_fraction * weights.sum():
        weights = np.minimum(weights, max_fraction * weights.sum())
    return weights * weights.sum() / np.square(weights).sum()
