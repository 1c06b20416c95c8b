"""The galaxy population model: its fit to spectra, and the simulation of a survey's training set."""

from dataclasses import dataclass
from typing import Any

from rail.core.data import DataHandle, Hdf5Handle, TableHandle
from rail.creation.engine import Creator, Modeler

from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.io.positions import PositionOptions
from rail.afterburner.io.settings import SurveyColumnOptions
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.population.options import PopulationOptions
from rail.afterburner.stages.handles import ArrayModelHandle
from rail.afterburner.stages.output_writers import write_model, write_table
from rail.afterburner.stages.stage import Stage
from rail.afterburner.utils.options import Options, option
from rail.afterburner.workflow.population_training import PopulationTrainer
from rail.afterburner.workflow.simulated_training import SIMULATED_TRAINING_ROW_COUNT, SurveySimulator


@dataclass(frozen=True, kw_only=True)
class SimulatedSampleOptions(Options):
    """The size of a simulated training set."""

    n_samples: int = option(SIMULATED_TRAINING_ROW_COUNT, "Number of rows to simulate.", within=(100, 5_000_000))


class PopulationModeler(Stage, Modeler):
    """Fit the pre-trained galaxy population to a catalogue of spectra, and write it for the option `population`."""

    name = "PopulationModeler"
    entrypoint_function = "fit_model"
    interactive_function = "population_modeler"
    option_groups = (PopulationOptions, PhotometryOptions)
    inputs = [("input", TableHandle)]
    outputs = [("model", ArrayModelHandle)]

    def fit_model(self, input_data: Any, **kwargs: Any) -> DataHandle:
        """Fit the population.

        Parameters
        ----------
        input_data : TableLike
            A catalogue with photometry and redshifts, or its path.

        Returns
        -------
        ModelHandle
            The population's SEDs and luminosity functions.
        """
        return self.run_entry_point({"input": input_data}, kwargs)

    def prepare_task(self) -> PopulationTrainer:
        return PopulationTrainer(self.get_input_source("input"), self.settings)

    def run_task(self, task: PopulationTrainer) -> None:
        if self.rank == 0:
            write_model(self, "model", task.fit_population())


class PopulationCreator(Stage, Creator):
    """Fit the galaxy population to a survey's photometry, and simulate a training set for any RAIL estimator.

    This package's informers also read the fitted population from it. The survey's redshifts are never read.
    """

    name = "PopulationCreator"
    entrypoint_function = "sample"
    interactive_function = "population_creator"
    option_groups = (
        SimulatedSampleOptions,
        PopulationOptions,
        AdaptationOptions,
        PhotometryOptions,
        PositionOptions,
        SurveyColumnOptions,
    )
    inputs = [("input", TableHandle)]
    outputs = [("output", Hdf5Handle)]

    def sample(self, input_data: Any = None, **kwargs: Any) -> DataHandle:
        """Simulate the training set.

        Parameters
        ----------
        input_data : TableLike
            The survey's catalogue, or its path.

        Returns
        -------
        Hdf5Handle
            Galaxies with redshifts, in the survey's columns and with its magnitudes, zero points and noise.
        """
        return self.run_entry_point({"input": input_data}, kwargs)

    def prepare_task(self) -> SurveySimulator:
        row_count = self.settings.get_options(SimulatedSampleOptions).n_samples
        return SurveySimulator(self.get_input_source("input"), self.settings, row_count)

    def run_task(self, task: SurveySimulator) -> None:
        if self.rank == 0:
            table = task.build_table()
            write_table(self, "output", table, table.units, **table.meta)
