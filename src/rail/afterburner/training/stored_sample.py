"""The training galaxies that a model stores for comparison with other surveys."""

from dataclasses import dataclass

from rail.afterburner.adaptation.fast_shift_test import FastShiftTest
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.training.stars import StarSample
from rail.afterburner.utils.arrays import Array, check_model_consistency

MAX_STORED_TRAINING_ROWS = 100_000  # 6 MB with six bands. The n(z) error decreases with the row count.
MAX_TRAINING_SUBSAMPLE_ROWS = 30_000  # Sufficient for the other uses: depths, colours and calibrations.


@dataclass(frozen=True)
class StoredTrainingSample:
    """Observed training galaxies in random order, on the common zero points of their fields and with no added noise.

    Attributes
    ----------
    weights, importance_weights
        The user's weights, and the importance weights for the survey that the model is adapted to.
    training_row_indices
        Each galaxy's index in the `TrainingRowIndex`, which determines its out-of-bag members.
    fast_shift_test
        The shift test, fitted to the colours that the model was trained on.
    augmented_flux, augmented_flux_errors
        A subsample of the augmented rows, which can prevent a rejection for lack of coverage.
    selections
        As `Galaxies.selection_labels`.
    stars
        The stars of the training file, or None.
    label_uncertainties
        As `TrainingLabels.uncertainties`.
    """

    flux: Array
    flux_errors: Array
    redshift: Array
    weights: Array
    importance_weights: Array
    training_row_indices: Array
    fast_shift_test: FastShiftTest | None
    augmented_flux: Array
    augmented_flux_errors: Array
    features: dict[str, Array]
    selections: Array | None
    stars: StarSample | None
    label_uncertainties: Array | None

    def __post_init__(self) -> None:
        shapes = {
            self.flux.shape[:1],
            self.redshift.shape,
            self.weights.shape,
            self.importance_weights.shape,
            self.training_row_indices.shape,
        }
        shapes |= set() if self.selections is None else {self.selections.shape}
        check_model_consistency(len(shapes) == 1 and self.flux.shape == self.flux_errors.shape, "training galaxies")

    @property
    def galaxies(self) -> Galaxies:
        """The photometry and extra features of the observed rows."""
        flux, errors = self.flux.astype(float), self.flux_errors.astype(float)
        return Galaxies(flux, errors, extra_features=self.features, selection_labels=self.selections)

    @property
    def augmented_galaxies(self) -> Galaxies:
        """The photometry of the augmented rows."""
        return Galaxies(self.augmented_flux.astype(float), self.augmented_flux_errors.astype(float))
