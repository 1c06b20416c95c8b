"""The base classes of all trained estimators: arrays in, arrays out."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from rail.afterburner.adaptation.result import Adaptation
from rail.afterburner.estimators.risks import Risk
from rail.afterburner.identity.membership import InBagMask
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.photometry.bands import Bands
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.locus import LocusMixture
from rail.afterburner.population.spectral_fit import FittedSed
from rail.afterburner.selection.cuts import ConfidenceCut, CutOptions, choose_cut
from rail.afterburner.training.preprocessor import Preprocessor
from rail.afterburner.training.provenance import TrainingProvenance
from rail.afterburner.utils.arrays import Array, Columns, TableScan, check_model_consistency
from rail.afterburner.utils.options import Options


@dataclass(frozen=True)
class PredictionBatch:
    """The inputs for predicting one chunk of a catalogue.

    Attributes
    ----------
    galaxies
        The galaxies of the chunk.
    input_pdfs
        Their PDFs from another estimator, for a model that `requires_pdfs`.
    spectra_index
        The result of `TrainedEstimator.build_spectra_index` for their field, for a model that `requires_spectra`.
    pdf_encoder
        The encoder of the output PDFs, for a model that `produces_pdfs`.
    training_row_indices
        For the model's stored training galaxies only: their indices in its `TrainingRowIndex`, shape (rows,).
    """

    galaxies: Galaxies
    input_pdfs: Any = None
    spectra_index: Any = None
    pdf_encoder: Any = None
    training_row_indices: Array | None = None


class TrainedEstimator(ABC):
    """A trained estimator, which turns a batch of galaxies into output columns: a single method, or the chain.

    Attributes
    ----------
    kind
        The model's name in files and messages. Its informer is this name followed by `Informer`.
    requires_pdfs, requires_spectra
        Whether prediction needs another estimator's PDFs, or the spectra in the survey's field.
    produces_pdfs
        Whether the output includes PDFs.
    cut_options_class
        The class of the options that select its galaxies.
    extra_option_groups
        The prediction option groups that are specific to this model.
    """

    kind: ClassVar[str]
    requires_pdfs: ClassVar[bool] = False
    requires_spectra: ClassVar[bool] = False
    produces_pdfs: ClassVar[bool] = False
    cut_options_class: ClassVar[type[CutOptions]] = CutOptions
    extra_option_groups: ClassVar[tuple[type[Options], ...]] = ()

    preprocessor: Preprocessor
    provenance: TrainingProvenance

    @property
    def bands(self) -> Bands:
        """The bands that the model was trained on."""
        return self.preprocessor.bands

    @property
    def estimator_name(self) -> str:
        """The name that identifies this estimator to a model trained on its PDFs."""
        return self.kind

    @property
    def adaptation(self) -> Adaptation | None:
        """The adaptation to a survey, or None if the model is not adapted."""
        return self.preprocessor.adaptation

    @property
    def is_same_field(self) -> bool:
        """Whether the user declared that the survey lies inside the training field."""
        return False

    @property
    def is_noise_robust(self) -> bool:
        """Whether the results account for a survey that is much shallower than the training set."""
        return True

    @property
    @abstractmethod
    def preset(self) -> str:
        """The preset that the model was trained with."""

    def apply_user_offsets(self, offsets: Array | None) -> Self:
        """Return this model with the user's zero-point offsets for the survey.

        Parameters
        ----------
        offsets
            The survey's magnitudes minus the training set's, shape (bands,). None returns the model unchanged.
        """
        if offsets is None:
            return self
        adaptation = (self.adaptation or Adaptation.create_unmeasured(len(offsets))).apply_user_offsets(offsets)
        return self.replace_preprocessor(replace(self.preprocessor, adaptation=adaptation))

    @abstractmethod
    def replace_preprocessor(self, preprocessor: Preprocessor) -> Self:
        """Return a copy of this model with the adaptation of `preprocessor`.

        Parameters
        ----------
        preprocessor
            This model's preprocessor, differing only in its adaptation.
        """

    def recalibrate_model(self, rng: np.random.Generator) -> Self:
        """Return this model recalibrated on its stored training galaxies, degraded to match the survey.

        A model that does not support recalibration returns itself.

        Parameters
        ----------
        rng
            The random generator for the added noise.
        """
        return self

    @abstractmethod
    def predict_batch(self, batch: PredictionBatch) -> Columns:
        """Compute the output columns for one chunk. Each row depends only on its galaxy and the model.

        Parameters
        ----------
        batch
            The galaxies, with the other inputs that the model requires.
        """

    def get_output_defaults(self) -> tuple[GridOptions, Options]:
        """Return the trained grid and the options that hold the zConf window, for a model that `produces_pdfs`."""
        raise NotImplementedError

    def get_input_pdf_grid(self) -> Array:
        """Return the redshift grid for input PDFs that have no native grid, for a model that `requires_pdfs`."""
        raise NotImplementedError

    def build_spectra_index(self, galaxies: Galaxies, redshift: Array, ids: Array) -> Any:
        """Build the neighbour index of a field's spectra, for a model that `requires_spectra`.

        Parameters
        ----------
        galaxies
            The photometry and positions of the spectroscopic galaxies.
        redshift, ids
            Their spectroscopic redshifts and object ids, shape (rows,).
        """
        raise NotImplementedError

    def has_held_out_member(self, training_row_indices: Array) -> Array:
        """Return a mask of the training galaxies that can be predicted out of sample, shape (rows,).

        Parameters
        ----------
        training_row_indices
            The galaxies' indices in the model's `TrainingRowIndex`, shape (rows,).
        """
        return np.ones(len(training_row_indices), bool)

    def count_cells_per_row(self) -> int:
        """Return the element count per galaxy of the model's largest array, or 0 if none is larger than a PDF."""
        return 0

    def choose_cut(self, options: Any, scan: TableScan) -> tuple[ConfidenceCut, dict[str, float]]:
        """Choose the confidence cut for a catalogue.

        Parameters
        ----------
        options
            An instance of `cut_options_class`.
        scan
            A function that returns the chunks of the catalogue's scores.

        Returns
        -------
        tuple
            The cut, and the metadata that records it.
        """
        cut = choose_cut(options, scan, 0.0)
        return cut, {"threshold": cut.threshold}

    def compute_risks(self, galaxies: Galaxies) -> dict[Risk, Array]:
        """Compute the size of each cause of a lower confidence that follows from the photometry, shape (rows,).

        Parameters
        ----------
        galaxies
            The galaxies to explain.
        """
        preprocessed = self.preprocessor.transform(galaxies)
        return {
            Risk.FAR_FROM_TRAINING: 1 - preprocessed.imputed.in_distribution_weight,
            Risk.EXCESS_NOISE: preprocessed.excess_noise_weight,
            Risk.UNREPRESENTED: preprocessed.unrepresented_probability,
        }

    def fit_sed(self, galaxy: Galaxies, redshift: float) -> FittedSed | None:
        """Return the population's best SED for one galaxy, or None for a model without a population.

        Parameters
        ----------
        galaxy
            A single galaxy.
        redshift
            The redshift at which to fit.
        """
        return None

    def get_leaf_redshifts(self, galaxies: Galaxies) -> tuple[Array, Array] | None:
        """Return the redshift distribution of the training galaxies in the same tree leaves as one galaxy.

        Parameters
        ----------
        galaxies
            A single galaxy.

        Returns
        -------
        tuple or None
            The redshifts and their weights, which sum to 1. None for a model without a forest.
        """
        return None


@dataclass(frozen=True, repr=False, eq=False)
class TrainedMethod(TrainedEstimator):
    """One trained method: a tree of dataclasses whose leaves are arrays and built-in values.

    Attributes
    ----------
    in_bag_mask
        Which training rows each ensemble member was trained on.
    """

    preprocessor: Preprocessor
    in_bag_mask: InBagMask
    provenance: TrainingProvenance

    def __post_init__(self) -> None:
        check_model_consistency(
            len(self.in_bag_mask.packed_bits) == len(self.preprocessor.training_row_index), "training rows"
        )

    def __repr__(self) -> str:
        galaxy_count, augmented_count = self.provenance.observed_galaxy_count, self.provenance.augmented_row_count
        if galaxy_count is None:  # Formats 1 and 2 do not record which rows are augmented.
            sample = f"{len(self.preprocessor.training_row_index):,} rows"
        elif augmented_count:
            kind = "simulated" if self.provenance.has_population else "augmented"
            sample = f"{galaxy_count:,} observed galaxies and {augmented_count:,} {kind} rows"
        else:
            sample = f"{galaxy_count:,} galaxies"
        lines = [
            f"{self.kind} model, trained on {sample}",
            f"bands: {', '.join(self.bands.options.bands)}",
            *self.format_summary_lines(),
        ]
        return "\n  ".join(lines)

    @property
    def locus(self) -> LocusMixture:
        """The distribution of the training galaxies in magnitude space."""
        return self.preprocessor.locus

    @property
    def preset(self) -> str:
        return self.options.preset  # type: ignore[attr-defined]

    def replace_preprocessor(self, preprocessor: Preprocessor) -> Self:
        return replace(self, preprocessor=preprocessor)

    def format_summary_lines(self) -> list[str]:
        """Return the lines of the `repr` that are specific to this kind of model."""
        return []
