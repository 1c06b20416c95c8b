"""Input features of the afterburner networks, derived from a galaxy's photometry and PDF."""

import numpy as np

from rail.afterburner.pdfs.density_kernels import ONE_SIGMA_LEVELS
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.photometry.bands import Bands
from rail.afterburner.photometry.features import (
    LinearFeatures,
    build_difference_features,
    build_reference_magnitude_feature,
)
from rail.afterburner.utils.arrays import Array

PDF_SHAPE_HALF_WIDTHS = (0.01, 0.03, 0.075, 0.15, 0.3)
PDF_SHAPE_QUANTILES = (0.025, ONE_SIGMA_LEVELS[0], 0.5, ONE_SIGMA_LEVELS[1], 0.975)
LOGIT_EPSILON = 1e-4


def build_colour_features(bands: Bands, triplets: bool = True) -> LinearFeatures:
    """Build the linear features of the reference magnitude, the adjacent colours and, optionally, the band triplets.

    Parameters
    ----------
    bands
        The photometric bands.
    triplets
        Whether to include the band triplets, which are the differences of adjacent colours.
    """
    features = build_reference_magnitude_feature(bands) + build_difference_features(bands, 1)
    return features + build_difference_features(bands, 2) if triplets else features


def compute_log_odds(probability: Array) -> Array:
    """Return the logit, regularised by `LOGIT_EPSILON` so that it is finite and strictly increasing on [0, 1].

    Parameters
    ----------
    probability
        Probabilities of any shape.
    """
    return np.log((probability + LOGIT_EPSILON) / (1 - probability + LOGIT_EPSILON))


def compute_pdf_shape_features(pdfs: Pdfs, point_estimates: Array) -> Array:
    """Return features of the location, width and tails of each PDF, shape (rows, features).

    Parameters
    ----------
    pdfs
        The redshift PDFs.
    point_estimates
        The redshift about which each PDF is measured, shape (rows,).
    """
    log_estimates = np.log1p(point_estimates)
    offsets = np.log1p(pdfs.compute_quantiles(PDF_SHAPE_QUANTILES)) - log_estimates[:, None]
    return np.column_stack(
        [
            log_estimates,
            np.arcsinh(offsets / 0.02),
            np.log(offsets[:, 3] - offsets[:, 1] + 1e-4),
            compute_log_odds(
                pdfs.compute_inlier_probability(point_estimates[:, None], np.array(PDF_SHAPE_HALF_WIDTHS))
            ),
        ]
    )
