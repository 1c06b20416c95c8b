"""The base class of the stages that estimate n(z)."""

from abc import abstractmethod
from typing import Any

from rail.core.data import DataHandle, Hdf5Handle, QPHandle

from rail.afterburner.stages.handles import SaccHandle
from rail.afterburner.stages.output_writers import write_nz
from rail.afterburner.stages.stage import Stage
from rail.afterburner.workflow.models import Model
from rail.afterburner.workflow.nz_calibration import ExternalCalibrationSpectra
from rail.afterburner.workflow.nz_summary import NzSummaryTask
from rail.afterburner.workflow.summary import finalize_nz

SUMMARIZER_OUTPUTS = [("output", QPHandle), ("single_NZ", QPHandle), ("sacc", SaccHandle), ("txpipe", Hdf5Handle)]


class Summarizer(Stage):
    """A stage that distributes a survey's chunks over the MPI ranks and estimates each bin's n(z).

    Attributes
    ----------
    nz
        The complete n(z) estimate, set on the root rank by `run_task`.
    """

    def summarize(self, input_data: Any, pz: Any = None, bins: Any = None, **kwargs: Any) -> dict[str, DataHandle]:
        """Estimate n(z). The other inputs are passed by keyword.

        Parameters
        ----------
        input_data : TableLike
            The survey's catalogue, or its path.
        pz : qp.Ensemble
            Its PDFs.
        bins : TableLike
            Its bins, from TomographicBinner, a RAIL classifier or TXPipe. Omit them if bin_col is a column of the
            survey.

        Returns
        -------
        dict
            The handles single_NZ with each bin's n(z), output with the realisations, sacc and txpipe.
        """
        self.run_entry_point({"input": input_data, "pz": pz, "bins": bins}, kwargs)
        return {tag: self.get_handle(tag) for tag in self.output_tags()}

    @abstractmethod
    def load_calibration_source(self) -> Model | ExternalCalibrationSpectra:
        """Return the source of the held-out calibration sample: a model, or external spectra."""

    def prepare_task(self) -> NzSummaryTask:
        catalogue, pz, bins = map(self.get_input_source, ("input", "pz", "bins"))
        return NzSummaryTask(self.load_calibration_source(), catalogue, pz, bins, self.settings).validate_inputs()

    def run_task(self, task: NzSummaryTask) -> None:
        executor, sample = self.executor, task.binned_sample
        nz_estimator = task.build_nz_estimator() if executor.is_root else None
        stacker = executor.broadcast_from_root(nz_estimator and nz_estimator.stacker)
        statistics_by_rank = executor.gather_dicts(
            {self.rank: sample.compute_statistics(stacker, executor.get_local_tasks(sample.chunk_slices))}
        )
        if nz_estimator is None:
            return
        self.nz = finalize_nz(nz_estimator, statistics_by_rank.values())
        write_nz(self, self.nz)
