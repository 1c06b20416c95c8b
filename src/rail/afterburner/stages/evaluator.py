"""The base class of the stages that evaluate PDFs and scores against true redshifts."""

from typing import Any

from rail.core.data import DataHandle, Hdf5Handle, QPHandle, TableHandle

from rail.afterburner.io.settings import SurveyColumnOptions
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.selection.bins import PointOptions
from rail.afterburner.stages.stage import Stage
from rail.afterburner.utils.options import Options
from rail.afterburner.workflow.scored_sample import ScoredSample

EVALUATOR_INPUTS = [("truth", TableHandle), ("pz", QPHandle), ("scores", TableHandle)]
EVALUATOR_OUTPUTS = [("output", Hdf5Handle)]


class Evaluator(Stage):
    """A stage that runs on rank 0 and evaluates a catalogue with true redshifts."""

    entrypoint_function = "evaluate"
    optional_inputs = ("scores",)

    @classmethod
    def get_all_option_groups(cls) -> tuple[type[Options], ...]:
        return (*super().get_all_option_groups(), SurveyColumnOptions, PointOptions, GridOptions)

    def evaluate(self, truth: Any, pz: Any = None, scores: Any = None, **kwargs: Any) -> DataHandle:
        """Evaluate the PDFs and scores against the true redshifts.

        Parameters
        ----------
        truth : TableLike
            A catalogue with true redshifts, or its path.
        pz : qp.Ensemble
            Its PDFs.
        scores : TableLike
            Its scores from the NNC or from NezNet. Default: the scores in the ancillary data of `pz`, or else
            probabilities computed from the PDFs.

        Returns
        -------
        Hdf5Handle
            The table of results.
        """
        return self.run_entry_point({"truth": truth, "pz": pz, "scores": scores}, kwargs)

    def open_scored_sample(self) -> ScoredSample:
        """Open the inputs, and validate that they are consistent and that `truth` has a redshift column."""
        truth, pz, scores = map(self.get_input_source, self.input_tags())
        sample = ScoredSample(truth, pz, scores, self.settings.to_survey_settings(), "truth")
        sample.check_redshift_column()
        return sample
