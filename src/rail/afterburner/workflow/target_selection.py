"""The choice of the survey galaxies whose spectra would most improve n(z), which implements `Model.select_targets`."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rail.afterburner.adaptation.survey_comparison import MAX_SURVEY_COMPARISON_ROWS
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner.io.outputs import decode_bytes
from rail.afterburner.io.sampling import draw_bottom_k_sample, draw_survey_sample
from rail.afterburner.io.settings import Settings
from rail.afterburner.nz.estimator import DoublyRobustNzEstimator
from rail.afterburner.nz.held_out import build_galaxy_table
from rail.afterburner.nz.sufficient_statistics import make_nz_grid
from rail.afterburner.nz.targeting import StratifiedErrorModel
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.selection.bins import BinOptions
from rail.afterburner.selection.pdf_scores import compute_scores_from_pdfs
from rail.afterburner.utils.arrays import Array, Columns, make_row_slices
from rail.afterburner.utils.options import Options, option
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.workflow.flat_table import get_id_column_name
from rail.afterburner.workflow.model_settings import get_adaptation_options
from rail.afterburner.workflow.nz_calibration import build_model_nz_estimator, predict_sample
from rail.afterburner.workflow.summary import fit_bin_rule, select_galaxies
from rail.afterburner.workflow.task import PredictionTask

if TYPE_CHECKING:
    import pandas

CANDIDATES_PER_TARGET = 10  # Enough to fill the small strata.


@dataclass(frozen=True, kw_only=True)
class TargetOptions(Options):
    """The spectra that can be taken."""

    target_count: int = option(500, "The number of spectra to take.", within=(1, 20_000))
    magnitude_limit: float | None = option(
        None, "The faintest magnitude of a target, in the reference band. Unset: no limit.", within=(5, 35)
    )


@dataclass(frozen=True, eq=False, repr=False)
class SpectroscopicTargets:
    """The galaxies to observe, in order of decreasing priority. Index it by column name, as in `targets["ra"]`.

    Attributes
    ----------
    columns
        The id and any position, under their names in the catalogue, `magnitude`, `z_best` and `tomo_bin_index`.
    mean_error, forecast_mean_error
        The error of each bin's mean redshift now, and after every target has a secure redshift.
    """

    columns: Columns
    mean_error: Array
    forecast_mean_error: Array

    def __len__(self) -> int:
        return len(self.columns["magnitude"])

    def __getitem__(self, name: str) -> Array:
        return self.columns[name]

    def __repr__(self) -> str:
        counts = np.bincount(self.columns["tomo_bin_index"], minlength=len(self.mean_error))
        lines = (
            f"Bin {index}: {count:,} targets, mean_error {before:.4f} → {after:.4f}"
            for index, (count, before, after) in enumerate(
                zip(counts, self.mean_error, self.forecast_mean_error, strict=True)
            )
        )
        return "\n  ".join([f"{len(self):,} spectroscopic targets", *lines])

    def to_pandas(self) -> "pandas.DataFrame":
        """Return the `columns` as a table, whose index is the rank."""
        import pandas

        return pandas.DataFrame(self.columns).rename_axis("rank")


def select_targets(task: PredictionTask, settings: Settings) -> SpectroscopicTargets:
    """Choose a survey's spectroscopic targets. Only two random samples of it are predicted and held in memory.

    Parameters
    ----------
    task
        The prediction task of the survey, whose model passes `check_model_supports_nz`.
    settings
        The user's options.
    """
    model, options = task.model, settings.get_options(TargetOptions)
    assert task.grid is not None
    grid, adaptation_options = make_nz_grid(task.grid), get_adaptation_options(model, settings)

    def predict_scores(galaxies: Galaxies) -> tuple[Pdfs, Columns]:
        pdfs, table = predict_sample(model, galaxies, grid)
        return pdfs, compute_scores_from_pdfs(pdfs, table["zmode"]) | table

    full_sample = draw_survey_sample(task.reader, adaptation_options)
    sample = full_sample[:MAX_SURVEY_COMPARISON_ROWS]
    pdfs, table = predict_scores(sample)
    selection = select_galaxies(model, lambda: [table], task.cut_options, task.domain_check)
    table["selected"] = selection.cut.select_rows(table)
    rule = fit_bin_rule([table], settings.get_options(BinOptions), selection.metadata)
    estimator = build_model_nz_estimator(model, full_sample, rule, grid, settings)
    if not isinstance(estimator, DoublyRobustNzEstimator):
        raise InputError(estimator.failure_reason)
    stacker = estimator.stacker

    def assign_strata(galaxies: Galaxies, pdfs: Pdfs, table: Columns) -> Columns:
        table = table | rule.assign_rows(table | {"selected": selection.cut.select_rows(table)}, pdfs)
        return build_galaxy_table(stacker.zero_points.correct_photometry(galaxies), table, stacker)

    table = assign_strata(sample, pdfs, table)
    statistics = stacker.compute_statistics(sample, pdfs, table).scale_counts(len(task) / max(len(sample), 1))
    has_spectra = not model.provenance.is_calibrated_on_augmented_rows
    error_model = StratifiedErrorModel.from_estimator(estimator, statistics, table, has_spectra)

    candidates, ids = _draw_candidates(task, options, adaptation_options.create_rng(RandomStream.SURVEY_SAMPLE))
    table = assign_strata(candidates, *predict_scores(candidates))
    rows, added = _allocate_rows(error_model, table, options.target_count)
    columns = {get_id_column_name(task.inputs): decode_bytes(ids[rows])}
    if candidates.positions is not None:
        columns |= dict(zip(task.reader.position_columns, candidates.positions[rows].T, strict=True))
    columns |= {
        "magnitude": candidates.magnitudes[rows, model.bands.reference_index],
        "z_best": table["zphot"][rows],
        "tomo_bin_index": table["tomo_bin_index"][rows],
    }
    present_errors = np.sqrt(error_model.fixed_variances + error_model.sampling_variances)
    return SpectroscopicTargets(columns, present_errors, error_model.forecast_errors(added))


def _draw_candidates(task: PredictionTask, options: TargetOptions, rng: np.random.Generator) -> tuple[Galaxies, Array]:
    """Draw a random sample of the galaxies within the magnitude limit, and return it with its ids."""
    limit, reference_index = options.magnitude_limit or np.inf, task.model.bands.reference_index
    return draw_bottom_k_sample(
        task.reader,
        make_row_slices(len(task)),
        max(MAX_SURVEY_COMPARISON_ROWS, CANDIDATES_PER_TARGET * options.target_count),
        rng,
        is_candidate=lambda galaxies: galaxies.magnitudes[:, reference_index] < limit,
    )


def _allocate_rows(error_model: StratifiedErrorModel, table: Columns, target_count: int) -> tuple[Array, Array]:
    """Return the rows of the targets by rank, and their number in each stratum. `table` is in random order."""
    shape = error_model.fractions.shape
    rows = np.flatnonzero((table["tomo_bin_index"] >= 0) & ~Flag.TRAINING_ROW.is_set(table["flags"]))
    if not len(rows):
        raise InputError("No binned galaxy without a spectrum is within magnitude_limit. Raise it, or loosen the cut.")
    if len(rows) < target_count:
        log.warning("Only %s binned galaxies without a spectrum are within magnitude_limit.", f"{len(rows):,}")
    strata = np.ravel_multi_index((table["tomo_bin_index"][rows], table["cell"][rows]), shape)
    candidate_counts = np.bincount(strata, minlength=error_model.fractions.size)
    target_strata = error_model.allocate_targets(candidate_counts.reshape(shape), min(target_count, len(rows)))
    queues = {stratum: iter(rows[strata == stratum]) for stratum in set(target_strata)}
    target_rows = np.array([next(queues[stratum]) for stratum in target_strata])
    return target_rows, np.bincount(target_strata, minlength=error_model.fractions.size).reshape(shape)
