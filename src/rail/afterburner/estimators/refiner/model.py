"""The trained Refiner model."""

from dataclasses import dataclass, replace

import numpy as np

from rail.afterburner.estimators.base import PredictionBatch, TrainedMethod
from rail.afterburner.estimators.refiner.options import RefinerOptions
from rail.afterburner.estimators.refiner.population_blend import SPECTROSCOPIC_SUPPORT_COLUMN, PopulationBlend
from rail.afterburner.estimators.refiner.support import SpectroscopicSupport, mix_with_incoming
from rail.afterburner.flags import Flag
from rail.afterburner.networks.inputs import compute_pdf_shape_features
from rail.afterburner.networks.layers import InputScaler, TrainedNetwork, predict_members
from rail.afterburner.networks.mixture_density import MixtureDensityHead
from rail.afterburner.pdfs.calibration import LogRedshiftGrid, PdfCalibrator
from rail.afterburner.pdfs.encoder import PdfColumnEncoder
from rail.afterburner.pdfs.gaussians import add_gaussians
from rail.afterburner.pdfs.gridded import GridOptions, Pdfs
from rail.afterburner.photometry.features import LinearFeatures
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.population.encoder import select_bands
from rail.afterburner.population.spectral_fit import FittedSed
from rail.afterburner.training.preprocessor import PreprocessedBatch
from rail.afterburner.utils.arrays import Array, Columns, check_model_consistency
from rail.afterburner.utils.metrics import format_metrics
from rail.afterburner.utils.options import Options


@dataclass(frozen=True)
class RefinerInputEncoder:
    """The encoder of photometry and incoming PDF shapes into network inputs."""

    features: LinearFeatures
    uses_errors: bool
    photometry_scaler: InputScaler
    shape_scaler: InputScaler | None

    def encode_pdf_shapes(self, pdfs: Pdfs) -> Array:
        """Return the standardized shape features of each PDF, followed by a presence indicator of 1.

        A row of zeros represents an absent PDF. The result has no columns if `shape_scaler` is None.

        Parameters
        ----------
        pdfs
            The incoming PDFs, one per galaxy.
        """
        if self.shape_scaler is None:
            return np.empty((len(pdfs), 0), np.float32)
        return np.hstack(
            [
                self.shape_scaler(compute_pdf_shape_features(pdfs, pdfs.compute_modes())),
                np.ones((len(pdfs), 1), np.float32),
            ]
        )

    def __call__(self, magnitudes: Array, errors: Array, shapes: Array) -> Array:
        return np.hstack(
            [
                self.photometry_scaler(build_photometry_inputs(self.features, self.uses_errors, magnitudes, errors)),
                shapes,
            ]
        )


def build_photometry_inputs(features: LinearFeatures, uses_errors: bool, magnitudes: Array, errors: Array) -> Array:
    """Build the unscaled photometric inputs of the networks.

    Parameters
    ----------
    features
        The photometric features to compute.
    uses_errors
        Whether to append the logarithms of `errors`.
    magnitudes
        The magnitudes followed by any extra features, shape (rows, bands + extra features).
    errors
        The magnitude errors, shape (rows, bands).
    """
    return np.hstack([features(magnitudes), np.log(errors)]) if uses_errors else features(magnitudes)


@dataclass(frozen=True)
class MixtureDensityEnsemble:
    """The mixture density networks, with their input encoder and output decoder."""

    encoder: RefinerInputEncoder
    mixture_head: MixtureDensityHead
    networks: tuple[TrainedNetwork, ...]

    def predict_masses(
        self,
        preprocessed: PreprocessedBatch,
        pdfs: Pdfs,
        out_of_bag_mask: Array,
        grid: LogRedshiftGrid,
        options: RefinerOptions,
    ) -> Array:
        """Predict the probability masses, averaged over out-of-bag networks and draws, shape (galaxies, grid nodes).

        Parameters
        ----------
        preprocessed
            The preprocessed photometry of the galaxies.
        pdfs
            The incoming PDFs, one per galaxy.
        out_of_bag_mask
            True where a network was not trained on a galaxy, shape (galaxies, networks).
        grid
            The working grid.
        options
            The options that define the architecture.
        """
        imputed = preprocessed.imputed
        # A PDF from fewer or noisier bands is out of distribution, so its shape features are zeroed.
        uses_pdf_shape = ~(Flag.NOT_OBSERVED | Flag.BAD_PDF).is_set(imputed.flags | pdfs.flags) & (
            preprocessed.excess_noise_weight == 0
        )
        shapes = imputed.repeat_per_draw(self.encoder.encode_pdf_shapes(pdfs) * uses_pdf_shape[:, None])
        network_inputs = self.encoder(imputed.inputs, imputed.errors, shapes)
        outputs = predict_members(self.networks, options.architecture, network_inputs)
        gaussians = np.stack([self.mixture_head.decode_components(output) for output in outputs], axis=2)
        member_weights = (
            out_of_bag_mask
            * grid.log_step
            / np.maximum(out_of_bag_mask.sum(axis=1) * np.diff(imputed.draw_offsets), 1)[:, None]
        )
        gaussians[0] *= imputed.repeat_per_draw(member_weights.astype(np.float32))[..., None]
        masses = np.zeros((len(pdfs), grid.size), np.float32)
        component_offsets = imputed.draw_offsets * len(self.networks) * len(self.mixture_head.initial_means)
        add_gaussians(masses, grid.log_step * np.arange(grid.size), gaussians.reshape(3, -1), component_offsets)
        return masses


def compute_incoming_weight(preprocessed: PreprocessedBatch, pdfs: Pdfs) -> Array:
    """Compute the reliability weight of each incoming PDF, from 0 to 1.

    Other estimators treat a missing band as a non-detection, and excess noise as signal, so both lower the weight.

    Parameters
    ----------
    preprocessed
        The preprocessed photometry of the galaxies.
    pdfs
        The incoming PDFs, one per galaxy.
    """
    return np.where(
        _find_invalid_pdfs(preprocessed, pdfs),
        np.float32(0),
        pdfs.on_grid_probability * (1 - preprocessed.excess_noise_weight),
    )


def _find_invalid_pdfs(preprocessed: PreprocessedBatch, pdfs: Pdfs) -> Array:
    """Return a mask of the incoming PDFs that are empty, or whose estimator did not handle an unobserved band."""
    return Flag.NOT_OBSERVED.is_set(preprocessed.photometry.flags & ~pdfs.flags) | Flag.BAD_PDF.is_set(pdfs.flags)


def compute_incoming_masses(pdfs: Pdfs, grid: LogRedshiftGrid, sample_variance_correction: Array | None) -> Array:
    """Compute the incoming probability masses on the working grid, shape (galaxies, grid nodes).

    Parameters
    ----------
    pdfs
        The incoming PDFs, one per galaxy.
    grid
        The working grid.
    sample_variance_correction
        A factor for each grid node, or None. Each row is rescaled afterwards to preserve its sum.
    """
    masses = pdfs.compute_bin_probabilities(grid.edges)
    if sample_variance_correction is not None:
        original_totals = masses.sum(axis=1, keepdims=True)
        masses *= sample_variance_correction
        masses *= original_totals / np.maximum(masses.sum(axis=1, keepdims=True), np.float32(1e-30))
    return masses


def blend_masses(
    network_masses: Array, incoming_masses: Array, incoming_weight: Array, blend_weight: float, out: Array | None = None
) -> Array:
    """Blend the probability masses. The incoming fraction is `(1 - blend_weight) * incoming_weight`.

    Parameters
    ----------
    network_masses, incoming_masses
        The masses of the networks and of the incoming PDFs, shape (galaxies, grid nodes).
    incoming_weight
        The reliability weight of each incoming PDF, from 0 to 1, shape (galaxies,).
    blend_weight
        The mixing weight of the networks where `incoming_weight` is 1.
    out
        An optional output array, which may be `incoming_masses`.
    """
    masses = np.subtract(incoming_masses, network_masses, out=out)
    masses *= (np.float32(1 - blend_weight) * incoming_weight)[:, None]
    masses += network_masses
    return masses


@dataclass(frozen=True, repr=False, eq=False)
class TrainedRefiner(TrainedMethod):
    """Mixture density networks, with their blend weight and the calibration of the blend.

    Attributes
    ----------
    incoming_scores, refined_scores
        The CDE loss and PIT distance of the training galaxies' incoming PDFs, and of their out-of-fold refined PDFs.
    sample_variance_correction
        For each node of the working grid, the factor that removes the training field's large-scale structure from the
        incoming PDFs. None if they show no structure, or if `same_field` keeps it.
    support
        The observed spectra, beyond which the incoming PDFs are returned. None behind TPZ, and in formats 1 and 2.
    population_blend
        The galaxy population, whose PDFs take over where spectra are sparse, or None.
    """

    kind = "Refiner"
    requires_pdfs = produces_pdfs = True

    options: RefinerOptions
    grid: GridOptions
    density_ensemble: MixtureDensityEnsemble
    blend_weight: float
    calibrator: PdfCalibrator
    incoming_scores: dict[str, float]
    refined_scores: dict[str, float]
    sample_variance_correction: Array | None
    support: SpectroscopicSupport | None
    population_blend: PopulationBlend | None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_model_consistency(
            self.sample_variance_correction is None
            or self.sample_variance_correction.shape == (self.calibrator.grid.size,),
            "calibration",
        )

    def get_output_defaults(self) -> tuple[GridOptions, Options]:
        return self.grid, self.options

    def get_input_pdf_grid(self) -> Array:
        return self.grid.points

    def predict_batch(self, batch: PredictionBatch) -> Columns:
        preprocessed = self.preprocessor.transform(batch.galaxies)
        return self.compute_columns(preprocessed, batch.input_pdfs, batch.pdf_encoder)

    def compute_columns(self, preprocessed: PreprocessedBatch, pdfs: Pdfs, encoder: PdfColumnEncoder) -> Columns:
        """Refine and encode the PDFs. With a population, the result also has the spectra's weight in each.

        Parameters
        ----------
        preprocessed, pdfs
            As for `refine_pdfs`.
        encoder
            The encoder of the output PDFs.
        """
        refined, spectra_weights = self._refine_with_weights(preprocessed, pdfs, encoder.grid_points)
        columns = encoder.encode_pdfs(refined) | preprocessed.class_columns
        return columns if spectra_weights is None else columns | {SPECTROSCOPIC_SUPPORT_COLUMN: spectra_weights}

    def fit_sed(self, galaxy: Galaxies, redshift: float) -> FittedSed | None:
        if self.population_blend is None:
            return None
        population = self.population_blend.emulator.population
        galaxy = galaxy if population.has_own_filters else self.preprocessor.transform(galaxy).corrected
        galaxy = select_bands(galaxy, self.bands.options.bands, population.bands)
        return population.fit_sed(galaxy.flux[0], galaxy.flux_errors[0], redshift)

    def refine_pdfs(self, preprocessed: PreprocessedBatch, pdfs: Pdfs, grid_points: Array) -> Pdfs:
        """Refine the PDFs. A training galaxy is predicted only by the network that was not trained on it.

        Parameters
        ----------
        preprocessed
            The preprocessed photometry of the galaxies.
        pdfs
            The incoming PDFs, one per galaxy.
        grid_points
            The redshifts at which to evaluate the PDFs, shape (points,).
        """
        return self._refine_with_weights(preprocessed, pdfs, grid_points)[0]

    def _predict_spectra_masses(self, preprocessed: PreprocessedBatch, pdfs: Pdfs) -> Array:
        """Blend the networks with the incoming PDFs. The result is zero if the population has all the weight."""
        grid = self.calibrator.grid
        if self.population_blend and not self.population_blend.max_spectra_weight:
            return np.zeros((len(pdfs), grid.size), np.float32)
        out_of_bag_mask = self.in_bag_mask.get_out_of_bag_mask(preprocessed.training_row_indices)
        network_masses = self.density_ensemble.predict_masses(preprocessed, pdfs, out_of_bag_mask, grid, self.options)
        incoming_masses = compute_incoming_masses(pdfs, grid, self.sample_variance_correction)
        incoming_weight = compute_incoming_weight(preprocessed, pdfs)
        return blend_masses(network_masses, incoming_masses, incoming_weight, self.blend_weight, out=incoming_masses)

    def _refine_with_weights(
        self, preprocessed: PreprocessedBatch, pdfs: Pdfs, grid_points: Array
    ) -> tuple[Pdfs, Array | None]:
        imputed, grid = preprocessed.imputed, self.calibrator.grid
        masses = self._predict_spectra_masses(preprocessed, pdfs)
        spectra_weights = (
            self.population_blend.mix_masses(preprocessed, masses, grid) if self.population_blend else None
        )
        if self.support is None:
            # A quasar is far from the training galaxies, and keeps the population's PDF all the same.
            weights = np.maximum(imputed.in_distribution_weight, preprocessed.class_columns.get("p_quasar", 0))
            refined = self.calibrator.compute_pdfs(masses, weights, grid_points)
        else:
            # The training n(z) is the fallback only for a galaxy without a usable incoming PDF.
            has_fallback = ~(_find_invalid_pdfs(preprocessed, pdfs) | Flag.NO_PHOTOMETRY.is_set(imputed.flags))
            calibrator_weights = np.where(has_fallback, 1, imputed.in_distribution_weight)
            support_weights = self.support.compute_weights(preprocessed) * imputed.in_distribution_weight
            refined = mix_with_incoming(
                self.calibrator.compute_pdfs(masses, calibrator_weights, grid_points),
                pdfs,
                np.where(has_fallback, support_weights, np.float32(1)),
            )
        flags = refined.flags | preprocessed.flags | pdfs.flags
        on_grid_probability = np.minimum(refined.on_grid_probability, pdfs.on_grid_probability)
        return replace(refined, flags=flags, on_grid_probability=on_grid_probability), spectra_weights

    def format_summary_lines(self) -> list[str]:
        blend = self.population_blend
        if blend and not blend.max_spectra_weight:
            return [blend.describe_blend()]
        return [
            f"{len(self.density_ensemble.networks)} networks make up {self.blend_weight:.0%} of each PDF",
            *([blend.describe_blend()] if blend else []),
            f"incoming: {format_metrics(self.incoming_scores)}",
            f"refined, out of fold: {format_metrics(self.refined_scores)}",
        ]
