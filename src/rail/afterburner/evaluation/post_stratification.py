"""Estimation of a survey's accuracy from reference galaxies with true redshifts, by post-stratification.

The strata are colour-magnitude cells, split by confidence, by selection and by the `EXCLUDED_FLAGS`. The reference
galaxies of a stratum share the survey's weight in it. The prior is that the survey's PDFs are calibrated: redshifts
drawn from them count as `PRIOR_GALAXY_COUNT` reference galaxies, so they alone describe a stratum that has none.
"""

from statistics import NormalDist

import numpy as np

from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.selection.accuracy import (
    EXCLUDED_FLAGS,
    NEAR_OUTLIER_BOUNDARY,
    PHOTOMETRIC_CELL_COUNT,
    UPPER_LIMIT_CONFIDENCE_LEVEL,
)
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN, get_sample_weights
from rail.afterburner.utils.arrays import Array, Columns, concatenate_rows, take_rows
from rail.afterburner.utils.metrics import compute_scaled_error, is_outlier

STRATUM_CONFIDENCE_EDGES = (0.5, 0.8, 0.9, 0.95, 0.98, 0.99)  # The risk, 1 − confidence, halves in each stratum.
STRATUM_SHAPE = (PHOTOMETRIC_CELL_COUNT, len(STRATUM_CONFIDENCE_EDGES) + 1, 2, 2)
PRIOR_GALAXY_COUNT = 1.0
MAX_PDF_DRAWS = 20_000  # Bounds the cost of the bootstrap.
GOLDEN_RATIO = (1 + 5**0.5) / 2
POST_STRATIFIED_COLUMNS = ("redshift", "zphot", "confidence", "zsigma", "zconf", "selected")


def draw_pdf_redshifts(pdfs: Pdfs, first_index: int = 0) -> Array:
    """Draw one redshift from each PDF, as (rows,), at the quantiles of a low-discrepancy sequence.

    Parameters
    ----------
    pdfs
        The PDFs of one chunk.
    first_index
        The number of rows in the earlier chunks, at which the sequence continues.
    """
    rows = np.arange(len(pdfs))
    masses = (pdfs.density[:, 1:] + pdfs.density[:, :-1]) * np.diff(pdfs.grid).astype(np.float32)
    cumulative = np.cumsum(masses, axis=1)
    targets = ((first_index + rows + 1) * GOLDEN_RATIO % 1) * cumulative[:, -1]
    intervals = (cumulative >= targets[:, None]).argmax(axis=1)
    excess = (cumulative[rows, intervals] - targets) / np.maximum(masses[rows, intervals], 1e-30)
    return np.asarray(pdfs.grid[intervals + 1] - excess.clip(0, 1) * np.diff(pdfs.grid)[intervals])


def resample_systematically(weights: Array, count: int) -> Array:
    """Return `count` row indices, in which each row occurs in proportion to its weight.

    Parameters
    ----------
    weights
        Non-negative weights, as (rows,).
    count
        The size of the sample.
    """
    return np.searchsorted(np.cumsum(weights), (np.arange(count) + 0.5) * weights.sum() / max(count, 1))


def post_stratify(reference: Columns, survey: Columns) -> tuple[Array, Columns]:
    """Build a weighted sample with redshifts that represents a survey.

    Parameters
    ----------
    reference
        Galaxies with the `POST_STRATIFIED_COLUMNS`, `cell`, `flags` and optional `sample_weight`, whose `redshift` is
        true. Their weights are relative within each stratum.
    survey
        A sample of the survey with the same columns, whose `redshift` is from `draw_pdf_redshifts`.

    Returns
    -------
    reference_weights
        The importance weight of each reference galaxy.
    sample
        The `POST_STRATIFIED_COLUMNS` of the reference galaxies and the PDF draws. `sample_weight` sums to that of
        `survey`, and `is_extrapolated` marks the draws in strata without reference galaxies.
    """
    reference_strata, survey_strata = _find_strata(reference), _find_strata(survey)
    initial_weights, survey_weights = get_sample_weights(reference), get_sample_weights(survey)
    stratum_count = int(np.prod(STRATUM_SHAPE))
    weight_sums, square_sums = (np.bincount(reference_strata, initial_weights**k, stratum_count) for k in (1, 2))
    effective_counts = weight_sums**2 / np.where(square_sums > 0, square_sums, 1)
    prior_fractions = PRIOR_GALAXY_COUNT / (effective_counts + PRIOR_GALAXY_COUNT)
    reference_totals = np.bincount(survey_strata, survey_weights, stratum_count) * (1 - prior_fractions)
    scales = reference_totals / np.where(weight_sums > 0, weight_sums, 1)
    reference_weights = initial_weights * scales[reference_strata]

    draw_weights = survey_weights * prior_fractions[survey_strata]
    if len(draw_weights) > MAX_PDF_DRAWS:
        draw_counts = np.bincount(resample_systematically(draw_weights, MAX_PDF_DRAWS), minlength=len(draw_weights))
        draw_weights = draw_counts * draw_weights.sum() / MAX_PDF_DRAWS
    sample = concatenate_rows(
        [{name: table[name] for name in POST_STRATIFIED_COLUMNS} for table in (reference, survey)]
    )
    sample[SAMPLE_WEIGHT_COLUMN] = np.concatenate([reference_weights, draw_weights])
    sample["is_extrapolated"] = effective_counts[np.concatenate([reference_strata, survey_strata])] == 0
    return reference_weights, take_rows(sample, sample[SAMPLE_WEIGHT_COLUMN] > 0)


def _find_strata(galaxies: Columns) -> Array:
    indices = (
        galaxies["cell"],
        np.digitize(galaxies["confidence"], STRATUM_CONFIDENCE_EDGES),
        galaxies["selected"],
        EXCLUDED_FLAGS.is_set(galaxies["flags"]),
    )
    return np.asarray(np.ravel_multi_index([index.astype(int) for index in indices], STRATUM_SHAPE))


def estimate_outlier_rate_error(
    sample: Columns, galaxy_count: float, relative_error: float = 0.0, has_photometric_shift: bool = False
) -> float:
    """Estimate the standard error of a post-stratified outlier rate, as a prediction of the survey's own rate.

    It combines the sampling errors of `sample` and of the survey with systematic errors. One is the whole contribution
    of the extrapolated rows, whose PDFs no true redshift has tested. The others are those of an accuracy limit.

    Parameters
    ----------
    sample
        Rows of the sample from `post_stratify`. The result is NaN if there are none.
    galaxy_count
        The effective number of survey galaxies that these rows represent.
    relative_error
        The relative error that the adaptation to the survey's photometry may leave in a rate.
    has_photometric_shift
        Whether the survey's photometry differs systematically from the reference galaxies'. The fraction with
        |e| ≥ `NEAR_OUTLIER_BOUNDARY` is then taken as the rate's upper limit at `UPPER_LIMIT_CONFIDENCE_LEVEL`.
    """
    if not len(sample["zphot"]):
        return np.nan
    fractions = get_sample_weights(sample) / get_sample_weights(sample).sum()
    scaled_errors = compute_scaled_error(sample["zphot"], sample["redshift"])
    outlier_mask = is_outlier(scaled_errors)
    rate = fractions[outlier_mask].sum()
    # One more outlier of typical weight keeps the error positive for a sample without outliers.
    sample_variance = ((fractions * (outlier_mask - rate)) ** 2).sum() + (fractions**2).sum() ** 2
    survey_variance = max(rate * (1 - rate), 0) / max(galaxy_count, 1)
    systematic_errors = [fractions[outlier_mask & sample["is_extrapolated"]].sum(), relative_error * rate]
    if has_photometric_shift:
        near_outlier_rate = fractions[np.abs(scaled_errors) >= NEAR_OUTLIER_BOUNDARY].sum()
        systematic_errors.append((near_outlier_rate - rate) / NormalDist().inv_cdf(UPPER_LIMIT_CONFIDENCE_LEVEL))
    return float(np.sqrt(sample_variance + survey_variance + np.square(systematic_errors).sum()))
