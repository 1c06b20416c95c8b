"""Mock clustered positions for a catalogue with redshifts."""

from typing import Any

from rail.core.data import DataHandle, Hdf5Handle, TableHandle
from rail.creation.engine import Creator

from rail.afterburner.io.positions import PositionOptions
from rail.afterburner.stages.output_writers import write_rows
from rail.afterburner.stages.stage import Stage
from rail.afterburner.workflow.mock_positions import MockOptions, MockPositionTask


class ClusteredMockCreator(Stage, Creator):
    """Assign MOCK sky positions that cluster by true redshift, and mark them with the column mock_position."""

    name = "ClusteredMockCreator"
    entrypoint_function = "sample"
    interactive_function = "clustered_mock_creator"
    option_groups = (MockOptions, PositionOptions)
    inputs = [("input", TableHandle)]
    outputs = [("output", Hdf5Handle)]

    def sample(self, input_data: Any, **kwargs: Any) -> DataHandle:
        """Generate a mock sky position for each galaxy.

        Parameters
        ----------
        input_data : TableLike
            A catalogue, or its path.

        Returns
        -------
        Hdf5Handle
            Its numeric columns and ids, with ra, dec and mock_position.
        """
        return self.run_entry_point({"input": input_data}, kwargs)

    def prepare_task(self) -> MockPositionTask:
        return MockPositionTask(self.get_input_source("input"), self.settings)

    def run_task(self, task: MockPositionTask) -> None:
        write_rows(self, task, as_catalogue=True)
