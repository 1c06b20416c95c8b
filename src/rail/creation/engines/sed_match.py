"""SED matching: augmentation of a training set to match the survey's photometry."""

from typing import Any

from rail.core.data import DataHandle, Hdf5Handle, TableHandle
from rail.creation.engine import Creator

from rail.afterburner.augmentation.options import SEDMatchOptions
from rail.afterburner.io.settings import SurveyColumnOptions
from rail.afterburner.io.training_reader import LabelOptions
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.stages.output_writers import write_table
from rail.afterburner.stages.stage import Stage
from rail.afterburner.workflow.augmentation import TrainingSetAugmenter


class SEDMatchCreator(Stage, Creator):
    """Simulate fainter versions of spectroscopic galaxies to match the targets, whose redshifts are never read."""

    name = "SEDMatchCreator"
    entrypoint_function = "sample"
    interactive_function = "sed_match_creator"
    option_groups = (SEDMatchOptions, PhotometryOptions, LabelOptions, SurveyColumnOptions)
    inputs = [("spec", TableHandle), ("input", TableHandle)]
    outputs = [("output", Hdf5Handle)]

    def sample(self, spec: Any = None, input_data: Any = None, **kwargs: Any) -> DataHandle:
        """Create an augmented training set.

        Parameters
        ----------
        spec : TableLike
            The donors: a catalogue with photometry and redshifts, or its path.
        input_data : TableLike
            The targets: the survey's catalogue with the same bands, or its path.

        Returns
        -------
        Hdf5Handle
            The photometry and redshift columns of spec, with source_id, augmented, object_id and flags.
        """
        return self.run_entry_point({"spec": spec, "input": input_data}, kwargs)

    def prepare_task(self) -> TrainingSetAugmenter:
        return TrainingSetAugmenter(self.get_input_source("spec"), self.get_input_source("input"), self.settings)

    def run_task(self, task: TrainingSetAugmenter) -> None:
        if self.rank == 0:
            table = task.build_table()
            write_table(self, "output", table, table.units, **table.meta)
