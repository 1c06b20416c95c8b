"""Confidences that are derived from the PDFs alone."""

import numpy as np

from rail.afterburner.flags import UNUSABLE_FLAGS
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.utils.arrays import Array, Columns

DEFAULT_CONFIDENCE_BOUNDARY = 0.1  # The NNC's default, so that PDF-derived confidences are comparable with the NNC's.


def compute_scores_from_pdfs(pdfs: Pdfs, zphot: Array, boundary: float = DEFAULT_CONFIDENCE_BOUNDARY) -> Columns:
    """Compute `zphot`, `confidence` and `selected` for PDFs that have no classifier scores.

    The confidence is the PDF's inlier probability. Every usable galaxy is selected, and the others have confidence 0.

    Parameters
    ----------
    pdfs
        The redshift PDFs.
    zphot
        The point estimates, shape (n,).
    boundary
        The inlier threshold on the scaled error |e|.
    """
    is_usable = ~UNUSABLE_FLAGS.is_set(pdfs.flags)
    confidence = np.where(is_usable, pdfs.compute_inlier_probability(zphot, boundary).clip(0, 1), 0)
    return {"zphot": zphot, "confidence": confidence, "selected": is_usable}
