"""The trained TPZ model."""

from dataclasses import dataclass, replace

import numpy as np

from rail.afterburner.estimators.base import PredictionBatch, TrainedMethod
from rail.afterburner.estimators.tpz.forest import DecisionForest
from rail.afterburner.estimators.tpz.options import TPZOptions
from rail.afterburner.flags import Flag
from rail.afterburner.pdfs.calibration import PdfCalibrator
from rail.afterburner.pdfs.gridded import GridOptions, Pdfs, compute_off_grid_flags
from rail.afterburner.photometry.features import LinearFeatures
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.locus import ImputedPhotometry
from rail.afterburner.training.preprocessor import PreprocessedBatch
from rail.afterburner.utils.arrays import Array, Columns
from rail.afterburner.utils.metrics import format_metrics
from rail.afterburner.utils.options import Options


def get_tree_photometry(preprocessed: PreprocessedBatch, options: TPZOptions) -> ImputedPhotometry:
    """Return the photometry that the trees take as input.

    Trees do not use photometric errors, so a calibrated forest cycles through draws of a noisy galaxy's denoised
    photometry.

    Parameters
    ----------
    preprocessed
        The preprocessed photometry of the galaxies.
    options
        `options.calibrate` selects the denoised photometry instead of the imputed photometry.
    """
    return preprocessed.denoised if options.calibrate else preprocessed.imputed


@dataclass(frozen=True, repr=False, eq=False)
class TrainedTPZ(TrainedMethod):
    """A trained forest, with its calibration and out-of-bag diagnostics.

    Attributes
    ----------
    oob_errors
        The CDE loss and PIT distance of the out-of-bag PDFs, and the NMAD, σ, outlier rate and bias of their modes.
    feature_importances
        The permutation importance of each feature: the relative increase in the out-of-bag mean |e|. In descending
        order.
    """

    kind = "TPZ"
    produces_pdfs = True

    options: TPZOptions
    grid: GridOptions
    features: LinearFeatures
    forest: DecisionForest
    calibrator: PdfCalibrator
    oob_errors: dict[str, float]
    feature_importances: dict[str, float]

    @property
    def estimator_name(self) -> str:
        return self.kind if self.options.calibrate else f"uncalibrated {self.kind}"

    @property
    def is_same_field(self) -> bool:
        # The paper preset keeps the training field's large-scale structure for any survey.
        return self.options.same_field and self.preset != "paper"

    def get_output_defaults(self) -> tuple[GridOptions, Options]:
        return self.grid, self.options

    def predict_batch(self, batch: PredictionBatch) -> Columns:
        preprocessed = self.preprocessor.transform(batch.galaxies, batch.training_row_indices)
        pdfs = self.estimate_pdfs(preprocessed, batch.pdf_encoder.grid_points)
        return batch.pdf_encoder.encode_pdfs(pdfs) | preprocessed.class_columns

    def get_leaf_redshifts(self, galaxies: Galaxies) -> tuple[Array, Array]:
        preprocessed = self.preprocessor.transform(galaxies)
        imputed, out_of_bag_mask = (
            get_tree_photometry(preprocessed, self.options),
            self.in_bag_mask.get_out_of_bag_mask(preprocessed.training_row_indices),
        )
        features = self.features(imputed.inputs)
        (histogram,) = self.forest.compute_histograms(
            features, imputed.draw_offsets, np.arange(1), out_of_bag_mask, self.options.pool_leaves
        )
        return self.calibrator.grid.redshifts[histogram > 0], histogram[histogram > 0] / histogram.sum()

    def estimate_pdfs(self, preprocessed: PreprocessedBatch, grid_points: Array) -> Pdfs:
        """Estimate the redshift PDFs. A training galaxy is predicted only by its out-of-bag trees.

        Parameters
        ----------
        preprocessed
            The preprocessed photometry of the galaxies.
        grid_points
            The redshifts at which to evaluate the PDFs, shape (points,).
        """
        imputed, out_of_bag_mask = (
            get_tree_photometry(preprocessed, self.options),
            self.in_bag_mask.get_out_of_bag_mask(preprocessed.training_row_indices),
        )
        features = self.features(imputed.inputs)
        in_distribution_weight = (
            imputed.in_distribution_weight if self.options.calibrate else ~Flag.NO_PHOTOMETRY.is_set(imputed.flags)
        )
        density, on_grid_probability = (
            np.empty((len(in_distribution_weight), len(grid_points)), np.float32),
            np.empty(len(in_distribution_weight), np.float32),
        )
        excess_noise_weight, noisy_blocks = preprocessed.excess_noise_weight * self.options.calibrate, []
        for rows in self.forest.partition_rows(features, imputed.draw_offsets):
            histograms = self.forest.compute_histograms(
                features, imputed.draw_offsets, rows, out_of_bag_mask[rows], self.options.pool_leaves
            )
            block_pdfs = self.calibrator.compute_pdfs(histograms, in_distribution_weight[rows], grid_points)
            density[rows], on_grid_probability[rows] = block_pdfs.density, block_pdfs.on_grid_probability
            noisy_blocks.append((rows[excess_noise_weight[rows] > 0], histograms[excess_noise_weight[rows] > 0]))

        noisy_rows, histograms = map(np.concatenate, zip(*noisy_blocks, strict=True))
        # Calibration removes the broadening due to finite leaves, but must not remove that due to excess noise.
        if len(noisy_rows):
            uncalibrated = replace(self.calibrator.drop_pit_correction(), sharpening=0).compute_pdfs(
                histograms, in_distribution_weight[noisy_rows], grid_points
            )
            density[noisy_rows] += excess_noise_weight[noisy_rows, None] * (uncalibrated.density - density[noisy_rows])
        return Pdfs(
            grid_points, density, on_grid_probability, compute_off_grid_flags(on_grid_probability) | preprocessed.flags
        )

    def format_summary_lines(self) -> list[str]:
        return [
            f"{len(self.forest)} {self.options.mode} trees on {len(self.features)} features",
            f"smoothing {self.calibrator.smoothing_bandwidth:.4f}, power {1 + self.calibrator.sharpening / 4:g}",
            f"out of bag: {format_metrics(self.oob_errors)}",
            f"most important: {format_metrics(dict(list(self.feature_importances.items())[:3]))}",
        ]
