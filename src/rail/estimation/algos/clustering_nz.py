"""The stage that estimates clustering redshifts, and tests and constrains a photometric n(z) with them."""

from typing import Any

from rail.core.data import DataHandle, Hdf5Handle, QPHandle, TableHandle

from rail.afterburner.execution.clustering import CLUSTERING_OPTION_GROUPS, find_table_parts, read_photometric_nz
from rail.afterburner.nz.result import NzEstimate
from rail.afterburner.stages.handles import SaccHandle
from rail.afterburner.stages.output_writers import write_nz, write_table
from rail.afterburner.stages.stage import Stage
from rail.afterburner.workflow.clustering_nz import ClusteringReference


class ClusteringNzSummarizer(Stage):
    """Estimate each bin's n(z) from its clustering with spectroscopic references, and combine it with a summarizer's.

    MPI ranks share the files of a HATS catalogue or of a `.files` list.

    Attributes
    ----------
    clustering
        The complete result, set on the root rank by `run_task`.
    """

    name = "ClusteringNzSummarizer"
    entrypoint_function = "summarize"
    interactive_function = "clustering_nz_summarizer"
    option_groups = CLUSTERING_OPTION_GROUPS
    inputs = [("input", TableHandle), ("nz", QPHandle), ("reference", TableHandle), ("randoms", TableHandle)]
    optional_inputs = ("randoms",)
    outputs = [("clustering", Hdf5Handle), ("output", QPHandle), ("single_NZ", QPHandle), ("sacc", SaccHandle)]

    def summarize(
        self, input_data: Any, nz: Any = None, reference: Any = None, randoms: Any = None, **kwargs: Any
    ) -> dict[str, DataHandle]:
        """Estimate the clustering redshifts.

        Parameters
        ----------
        input_data : TableLike
            The survey's flat table from PhotozTableWriter, or its path.
        nz : qp.Ensemble
            A summarizer's single_NZ of the same bins.
        reference : TableLike
            The positions and redshifts of the references.
        randoms : TableLike
            Random positions in the references' footprint. Default: the references' own, with shuffled redshifts.

        Returns
        -------
        dict
            The handle clustering, with each bin's estimate, and single_NZ, output and sacc, with the constrained n(z).
        """
        self.run_entry_point({"input": input_data, "nz": nz, "reference": reference, "randoms": randoms}, kwargs)
        return {tag: self.get_handle(tag) for tag in self.output_tags()}

    def prepare_task(self) -> tuple[ClusteringReference, list[Any], NzEstimate | None]:
        table, nz, reference, randoms = map(self.get_input_source, self.input_tags())
        sources, settings = find_table_parts(table, self.settings)
        return ClusteringReference(reference, randoms, settings), sources, read_photometric_nz(nz)

    def run_task(self, task: tuple[ClusteringReference, list[Any], NzEstimate | None]) -> None:
        reference, sources, nz = task
        parts = self.executor.map(ClusteringReference.count_pairs, reference, sources)
        if self.rank == 0:
            self.clustering = reference.estimate_nz(parts, nz)
            columns, meta = self.clustering.build_table()
            write_table(self, "clustering", columns, **meta)
            assert self.clustering.constrained_nz is not None
            write_nz(self, self.clustering.constrained_nz)
