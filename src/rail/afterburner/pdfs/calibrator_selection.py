"""Selection of a `PdfCalibrator` by its CDE loss on held-out galaxies."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from rail.afterburner.pdfs.calibration import PdfCalibrator
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.threads import map_in_threads

MAX_CALIBRATOR_TUNING_ROWS = 15_000


@dataclass(frozen=True)
class HeldOutProbabilities:
    """Out-of-sample predictions, from ensemble members that were not trained on these galaxies.

    Attributes
    ----------
    raw_probabilities
        Uncalibrated probability masses on the working grid, shape (rows, nodes).
    redshift, weights
        True redshift and sample weight of each galaxy.
    """

    raw_probabilities: Array
    redshift: Array
    weights: Array

    def compute_pdfs(self, calibrator: PdfCalibrator, points: Array) -> Pdfs:
        """Return the calibrated PDFs, without mixing in the prior.

        Parameters
        ----------
        calibrator
            Calibrator to apply.
        points
            Redshifts of the output grid.
        """
        return calibrator.compute_pdfs(self.raw_probabilities, np.ones(len(self.raw_probabilities)), points)

    def evaluate_calibrator(
        self, calibrator: PdfCalibrator, points: Array, calibrate: bool
    ) -> tuple[float, PdfCalibrator]:
        """Return the weighted mean CDE loss of a calibrator, and the calibrator that was evaluated.

        Parameters
        ----------
        calibrator
            Candidate calibrator.
        points
            Redshifts of the grid on which the loss is computed.
        calibrate
            Whether to fit the calibrator's PIT correction first.
        """
        if calibrate:
            calibrator = calibrator.fit_pit_correction(
                self.compute_pdfs(calibrator, points).cdf(self.redshift), self.weights
            )
        return float(
            np.average(self.compute_pdfs(calibrator, points).compute_cde_losses(self.redshift), weights=self.weights)
        ), calibrator

    def select_calibrator(
        self, identity_calibrator: PdfCalibrator, points: Array, bandwidths: Iterable[float], sharpenings: range
    ) -> PdfCalibrator:
        """Return the calibrator with the minimum CDE loss in a grid search.

        Parameters
        ----------
        identity_calibrator
            Calibrator from which the candidates are derived.
        points
            Redshifts of the grid on which the loss is computed.
        bandwidths
            Candidate values of `smoothing_bandwidth`, in ln(1 + z).
        sharpenings
            Candidate values of `sharpening`. An empty range disables both sharpening and the PIT correction.
        """
        candidates = [
            replace(identity_calibrator, smoothing_bandwidth=bandwidth, sharpening=sharpening)
            for bandwidth in bandwidths
            for sharpening in sharpenings or [0]
        ]
        trials = map_in_threads(
            lambda candidate: self.evaluate_calibrator(candidate, points, bool(sharpenings)), candidates
        )
        return min(trials, key=lambda trial: trial[0])[1]


def build_tuning_grid(calibrator: PdfCalibrator, output_points: Array) -> Array:
    """Return a uniform redshift grid that spans the working grid, so that zmin and zmax do not affect tuning.

    Parameters
    ----------
    calibrator
        Calibrator whose working grid is spanned.
    output_points
        Redshifts of the output grid. Its step is used, limited to at least half of `log_step` and at most 1/50 of the
        span.
    """
    step = max(round(float(output_points[1] - output_points[0]), 9), calibrator.grid.log_step / 2)
    max_redshift = calibrator.grid.redshifts[-1]
    return np.arange(0, max_redshift + min(step, max_redshift / 50), min(step, max_redshift / 50))
