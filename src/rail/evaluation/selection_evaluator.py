"""Evaluation of a selection by confidence, compared with selections by zsigma and zconf."""

from rail.afterburner.evaluation.curves import CurveOptions, compute_selection_curves
from rail.afterburner.io.photometry_reader import PhotometryReader
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.stages.evaluator import EVALUATOR_INPUTS, EVALUATOR_OUTPUTS, Evaluator
from rail.afterburner.stages.output_writers import write_table
from rail.afterburner.workflow.evaluation_sample import create_magnitude_reader, load_scored_galaxies
from rail.afterburner.workflow.scored_sample import ScoredSample


class SelectionEvaluator(Evaluator):
    """Compute accuracy against retained fraction, completeness, confidence calibration, the PIT and the CDE loss."""

    name = "SelectionEvaluator"
    interactive_function = "selection_evaluator"
    option_groups = (CurveOptions,)
    overriding_groups = (PhotometryOptions,)
    inputs = EVALUATOR_INPUTS
    outputs = EVALUATOR_OUTPUTS

    def prepare_task(self) -> tuple[ScoredSample, PhotometryReader | None]:
        sample = self.open_scored_sample()
        return sample, create_magnitude_reader(sample, self.config)

    def run_task(self, task: tuple[ScoredSample, PhotometryReader | None]) -> None:
        if self.rank == 0:
            curves = compute_selection_curves(load_scored_galaxies(*task), self.settings.get_options(CurveOptions))
            write_table(self, "output", curves.to_table())
