"""Detection of label leakage: training PDFs from an estimator that was trained on the same galaxies."""

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.photometry.features import fit_principal_colours
from rail.afterburner.training.training_set import TrainingSet
from rail.afterburner.utils.metrics import compute_scaled_error

MAX_LEAKAGE_TEST_ROWS = 5000
LEAKAGE_NEIGHBOUR_COUNT = 10
LEAKAGE_ERROR_QUANTILE = 0.9
# Out-of-sample PDFs have an interquartile coverage of 0.5 (up to 0.8 if too wide), and at least 0.6 times the error of
# the k-nearest-neighbour baseline. In sample, RAIL's FlexZBoost and KNN have over 0.99 and under 0.2.
MAX_INTERQUARTILE_COVERAGE, MIN_KNN_ERROR_RATIO = 0.8, 0.4


def check_label_leakage(training: TrainingSet, pdf_label: str) -> None:
    """Raise `InputError` if the PDFs both over-cover and are far more accurate than a k-nearest-neighbour baseline.

    Either alone is legitimate: PDFs may be too wide, or use more bands. The baseline is the median redshift of each
    galaxy's nearest neighbours in colour and brightness.

    Parameters
    ----------
    training
        The training set, with its incoming PDFs.
    pdf_label
        The name of the PDF input, for the error message.
    """
    from scipy.spatial import KDTree

    rows = np.unique(training.group_ids, return_index=True)[1][:MAX_LEAKAGE_TEST_ROWS]
    pdfs, redshift = training.pdfs[rows], training.redshift[rows]
    interquartile_coverage = np.mean(np.abs(pdfs.cdf(redshift) - 0.5) < 0.25)
    if interquartile_coverage <= MAX_INTERQUARTILE_COVERAGE:
        return
    magnitudes = training.photometry.magnitudes[rows]
    magnitudes = np.where(np.isnan(magnitudes), np.nanmedian(training.photometry.magnitudes, axis=0), magnitudes)
    knn_features = np.column_stack([fit_principal_colours(magnitudes)(magnitudes), magnitudes.mean(axis=1)])
    neighbour_indices = KDTree(knn_features).query(knn_features, LEAKAGE_NEIGHBOUR_COUNT + 1)[1][:, 1:]
    pdf_error, knn_error = (
        np.quantile(np.abs(compute_scaled_error(estimate, redshift)), LEAKAGE_ERROR_QUANTILE)
        for estimate in (pdfs.compute_quantiles((0.5,))[:, 0], np.median(redshift[neighbour_indices], axis=1))
    )
    if pdf_error < MIN_KNN_ERROR_RATIO * knn_error:
        raise InputError(
            f"The estimator behind {pdf_label} appears to have been trained on these galaxies (label leakage): "
            f"{interquartile_coverage:.0%} of the true redshifts lie in the interquartile range of their PDFs "
            f"(limit {MAX_INTERQUARTILE_COVERAGE:.0%}), and the error is {pdf_error / knn_error:.2f} times that of a "
            f"nearest-neighbour baseline (minimum {MIN_KNN_ERROR_RATIO}). "
            "Split the training set with TrainingSplitter, and pass the PDFs of afterburner_set."
        )
