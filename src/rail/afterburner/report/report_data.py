"""The data that the report shows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rail.afterburner.clustering.estimate import ClusteringEstimate
from rail.afterburner.cosmology.forecast import Forecast
from rail.afterburner.errors import InputError
from rail.afterburner.estimators.chain import TrainedChain
from rail.afterburner.estimators.nnc.model import TrainedNNC
from rail.afterburner.estimators.refiner.model import TrainedRefiner
from rail.afterburner.estimators.tpz.model import TrainedTPZ
from rail.afterburner.flags import Flag
from rail.afterburner.networks.layers import TrainedNetwork
from rail.afterburner.nz.result import NzEstimate
from rail.afterburner.photometry.bands import Bands
from rail.afterburner.selection.bins import BinAssignmentRule
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN
from rail.afterburner.training.preprocessor import Preprocessor
from rail.afterburner.utils.arrays import Array, Columns


def count_selected_and_flagged(scores: Columns) -> Counter[str]:
    """Count all galaxies ("galaxies"), the selected ones ("selected") and those with each flag (by its name).

    Parameters
    ----------
    scores
        A table with the columns `flags` and `selected`.
    """
    flag_counts = {str(flag.name): int(flag.is_set(scores["flags"]).sum()) for flag in Flag}
    return Counter(galaxies=len(scores["flags"]), selected=int(scores["selected"].sum()), **flag_counts)


@dataclass(frozen=True)
class TrainingReportData:
    """The report's data on the trained chain.

    Attributes
    ----------
    boundary
        The NNC's limit on |zphot − redshift| / (1 + redshift) for a correct redshift.
    held_out
        The NNC's out-of-fold results for the training galaxies: `confidence`, `zphot`, `redshift`, `cell`,
        `sample_weight` and diagnostics.
    networks
        The trained networks, by method name.
    method_summaries
        A text description of each method.
    is_calibrated_on_augmented_rows
        Whether `held_out` has augmented rows, for lack of observed galaxies.
    population_description
        The fit of the galaxy population and its weight, or None if the model has none.
    """

    bands: Bands
    id_col: str | None
    boundary: float
    held_out: Columns
    feature_importances: Mapping[str, float]
    networks: Mapping[str, Sequence[TrainedNetwork]]
    method_summaries: Sequence[str]
    preprocessor: Preprocessor
    is_calibrated_on_augmented_rows: bool
    population_description: str | None = None


def describe_training(tpz: TrainedTPZ | None, refiner: TrainedRefiner, nnc: TrainedNNC | None) -> TrainingReportData:
    """Collect the training diagnostics of the models for the HTML report.

    Parameters
    ----------
    tpz
        The TPZ model, or None if the Refiner was trained on another estimator's PDFs.
    refiner
        The Refiner model.
    nnc
        The NNC model. `InputError` is raised if it is None or has no held-out scores.
    """
    if nnc is None or nnc.held_out is None:
        raise InputError("This model has no NNC, so it has no confidences to report on. Train with with_nnc=True.")
    scores = {name: getattr(nnc.held_out, name) for name in ("confidence", "zphot", "redshift")}
    scores |= {"cell": nnc.held_out.cell_indices, SAMPLE_WEIGHT_COLUMN: nnc.held_out.weights}
    first_model = tpz or refiner
    return TrainingReportData(
        bands=nnc.bands,
        id_col=first_model.provenance.id_col,
        boundary=nnc.options.boundary,
        held_out=scores | nnc.held_out_diagnostics,
        feature_importances=tpz.feature_importances if tpz else {},
        networks={"Refiner": refiner.density_ensemble.networks, "NNC": nnc.classifier.networks},
        method_summaries=[repr(model) for model in (tpz, refiner, nnc) if model],
        preprocessor=first_model.preprocessor,
        is_calibrated_on_augmented_rows=nnc.provenance.is_calibrated_on_augmented_rows,
        population_description=refiner.population_blend.describe_blend() if refiner.population_blend else None,
    )


def describe_chain(chain: TrainedChain) -> TrainingReportData:
    """Collect the training diagnostics of a chain for the HTML report.

    Parameters
    ----------
    chain
        The trained chain. `InputError` is raised if it has no NNC.
    """
    return describe_training(chain.tpz, chain.refiner, chain.nnc)


@dataclass(frozen=True)
class SurveyReportData:
    """The report's data on a survey: counts, n(z), a uniform sample of its galaxies and example PDFs.

    Attributes
    ----------
    selection_metadata
        The metadata of the confidence cut, including its `threshold`.
    galaxy_counts
        The result of `count_selected_and_flagged` for the whole survey.
    sample
        The scores and bins of the sampled galaxies. `redshift` is the true redshift or NaN, and `drawn_redshift` is a
        draw from the PDF.
    has_redshift_column
        Whether a sampled catalogue has a column of true redshifts.
    grid
        The redshift grid of the example PDFs.
    example_pdfs
        The density and the table row of each example galaxy.
    clustering
        The clustering redshifts, or None.
    forecast, forecast_table
        The forecast from `nz`, and the result of `SelectionSearch.compute_table`. Each may be None.
    """

    label: str
    training: TrainingReportData
    selection_metadata: Mapping[str, Any]
    rule: BinAssignmentRule
    galaxy_counts: Counter[str]
    nz: NzEstimate
    sample: Columns = field(default_factory=dict)
    has_redshift_column: bool = False
    grid: Array = field(default_factory=lambda: np.empty(0))
    example_pdfs: list[tuple[Array, Columns]] = field(default_factory=list)
    clustering: ClusteringEstimate | None = None
    forecast: Forecast | None = None
    forecast_table: Columns | None = None
