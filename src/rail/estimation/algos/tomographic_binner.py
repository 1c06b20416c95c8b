"""Tomographic bins of the selected galaxies."""

from typing import Any

from rail.core.data import DataHandle, Hdf5Handle, QPHandle, TableHandle
from rail.estimation.classifier import PZClassifier

from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.selection.bins import BinOptions, PointOptions
from rail.afterburner.stages.output_writers import write_rows
from rail.afterburner.stages.stage import Stage
from rail.afterburner.workflow.binning_task import BinningTask


class TomographicBinner(Stage, PZClassifier):
    """Assign the selected galaxies to photometric redshift bins, in the format of RAIL's masked summarizers."""

    name = "TomographicBinner"
    interactive_function = "tomographic_binner"
    option_groups = (BinOptions, PointOptions, GridOptions)
    inputs = [("pz", QPHandle), ("scores", TableHandle)]
    optional_inputs = ("scores",)
    outputs = [("output", Hdf5Handle)]

    def classify(self, pz: Any, scores: Any = None, **kwargs: Any) -> DataHandle:
        """Assign each selected galaxy to a tomographic bin.

        Parameters
        ----------
        pz : qp.Ensemble
            The PDFs of a catalogue.
        scores : TableLike
            Its scores from the NNC or from NezNet. Default: the scores in the ancillary data of `pz`. Without any
            scores, every usable galaxy is selected.

        Returns
        -------
        Hdf5Handle
            The column tomo_bin_index, from 0 and -99 for unassigned, with zphot, flags and object_id.
        """
        return self.run_entry_point({"pz": pz, "scores": scores}, kwargs)

    def prepare_task(self) -> BinningTask:
        return BinningTask(self.get_input_source("pz"), self.get_input_source("scores"), self.settings)

    def run_task(self, task: BinningTask) -> None:
        write_rows(self, task)
