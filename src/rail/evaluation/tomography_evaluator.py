"""Evaluation of confidence thresholds and tomographic bin counts."""

from rail.afterburner.evaluation.tomography import TomographyOptions, compute_tomography_table
from rail.afterburner.stages.evaluator import EVALUATOR_INPUTS, EVALUATOR_OUTPUTS, Evaluator
from rail.afterburner.stages.output_writers import write_table
from rail.afterburner.utils.metrics import format_metrics
from rail.afterburner.utils.progress import log
from rail.afterburner.workflow.scored_sample import ScoredSample


class TomographyEvaluator(Evaluator):
    """Compute the contamination and clustering signal-to-noise for each confidence threshold and bin count."""

    name = "TomographyEvaluator"
    interactive_function = "tomography_evaluator"
    option_groups = (TomographyOptions,)
    inputs = EVALUATOR_INPUTS
    outputs = EVALUATOR_OUTPUTS

    def prepare_task(self) -> ScoredSample:
        return self.open_scored_sample()

    def run_task(self, task: ScoredSample) -> None:
        if self.rank == 0:
            task.check_scored_count(sum(len(chunk["zphot"]) for chunk in task.iterate_point_estimates()))
            table = compute_tomography_table(task.iterate_point_estimates, self.settings.get_options(TomographyOptions))
            column_names = ("min_confidence", "n_bins", "signal_to_noise") if table["best"].any() else ()
            best_metrics = {f"best_{name}": table[name][table["best"]][0] for name in column_names}
            log.info(
                "%s",
                format_metrics(best_metrics)
                or "No signal-to-noise: it is switched off, or no threshold in cuts satisfies max_contamination.",
            )
            write_table(self, "output", table, **best_metrics)
