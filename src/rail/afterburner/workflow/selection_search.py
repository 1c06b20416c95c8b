"""The search for a survey's best threshold and bins, which Python, the stage and the command share."""

from typing import Any

import numpy as np

from rail.afterburner.adaptation.survey_comparison import MAX_SURVEY_COMPARISON_ROWS
from rail.afterburner.cosmology.options import MAX_SEARCH_BINS, SearchOptions
from rail.afterburner.cosmology.search import SelectionSearch
from rail.afterburner.errors import InputError
from rail.afterburner.estimators.base import TrainedEstimator
from rail.afterburner.io.settings import Settings
from rail.afterburner.nz.estimator import DoublyRobustNzEstimator
from rail.afterburner.nz.sufficient_statistics import make_nz_grid
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.selection.accuracy import AccuracyOptions
from rail.afterburner.selection.bins import MAX_BIN_EDGE, BinAssignmentRule, BinOptions
from rail.afterburner.utils.options import validate_option_value
from rail.afterburner.utils.progress import log
from rail.afterburner.workflow.model_settings import create_pdf_encoder
from rail.afterburner.workflow.nz_calibration import build_model_nz_estimator, check_model_supports_nz, predict_sample

SEARCHED_OPTIONS = ({*AccuracyOptions.get_field_types(), *BinOptions.get_field_types()} - {"n_bins"}) | {"bin_col"}


def check_search_settings(settings: Settings) -> None:
    """Raise `InputError` for an invalid option of the search, or for one whose value the search chooses.

    Parameters
    ----------
    settings
        The user's options.
    """
    settings.get_options(SearchOptions)
    if "n_bins" in settings.user_options:
        validate_option_value("n_bins", settings.get_options(BinOptions).n_bins, (1, MAX_SEARCH_BINS))
    for name in sorted(SEARCHED_OPTIONS & settings.user_options.keys()):
        raise InputError(f"Option {name} conflicts with optimize_selection, which chooses the threshold and the edges.")


def create_selection_search(
    model: TrainedEstimator, sample: Galaxies, survey_row_count: int, settings: Settings
) -> SelectionSearch:
    """Predict a sample of a survey and the model's held-out spectra, and prepare the search.

    Parameters
    ----------
    model
        The chain or TPZ.
    sample
        The result of `draw_survey_sample`.
    survey_row_count
        The number of rows of the whole survey.
    settings
        The user's options.
    """
    check_model_supports_nz(model)
    options, grid = settings.get_options(SearchOptions), make_nz_grid(create_pdf_encoder(model, settings).grid_points)
    pdfs, table = predict_sample(model, sample[:MAX_SURVEY_COMPARISON_ROWS], grid)
    rule = BinAssignmentRule(np.array([0, MAX_BIN_EDGE]), threshold=0.0, is_selected_by_nnc="confidence" in table)
    estimator = build_model_nz_estimator(model, sample, rule, grid, settings)
    if not isinstance(estimator, DoublyRobustNzEstimator):
        raise InputError(estimator.failure_reason)
    return SelectionSearch(estimator, sample[:MAX_SURVEY_COMPARISON_ROWS], pdfs, table, survey_row_count, options)


def find_best_options(search: SelectionSearch, settings: Settings) -> dict[str, Any]:
    """Run the search, and return the `min_confidence`, `bin_edges` and `bin_by` of the best sample.

    Parameters
    ----------
    search
        The result of `create_selection_search`.
    settings
        The user's options. If they set `n_bins`, only that number of bins is tried.
    """
    has_bin_count = "n_bins" in settings.user_options
    best = search.find_best_candidate(
        [settings.get_options(BinOptions).n_bins] if has_bin_count else search.get_bin_counts()
    )
    threshold, edges = float(search.thresholds[best.tier]), search.slice_edges[list(best.boundaries)].tolist()
    log.info(
        "The best sample has min_confidence %.4g, which keeps %.0f%%, and bin_edges %s",
        threshold,
        100 * search.kept_fractions[best.tier],
        edges,
    )
    return {"min_confidence": threshold, "bin_edges": edges, "bin_by": "zphot"}
