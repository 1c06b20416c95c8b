"""The Sharpener: PDFs conditioned on the redshifts of spectroscopic neighbours."""

from typing import Any

from rail.core.data import DataHandle, QPHandle, TableHandle
from rail.estimation.estimator import CatEstimator
from rail.estimation.informer import CatInformer

from rail.afterburner.stages.applier import Applier
from rail.afterburner.stages.handles import ArrayModelHandle
from rail.afterburner.stages.informer import Informer, inform_with_pdfs
from rail.afterburner.workflow.models import SharpenerModel


class SharpenerInformer(Informer, CatInformer):
    """Train a model of the weight of each spectroscopic neighbour's redshift, given the galaxy's PDF."""

    name = "SharpenerInformer"
    interactive_function = "sharpener_informer"
    method_name = "sharpener"
    inputs = [("input", TableHandle), ("pz", QPHandle)]
    outputs = [("model", ArrayModelHandle)]

    inform = inform_with_pdfs


class SharpenerEstimator(Applier, CatEstimator):
    """Add peaks at the neighbours' redshifts. The result is correlated with large-scale structure."""

    name = "SharpenerEstimator"
    interactive_function = "sharpener_estimator"
    model_class = SharpenerModel
    inputs = [("model", ArrayModelHandle), ("input", TableHandle), ("pz", QPHandle), ("spec", TableHandle)]
    outputs = [("output", QPHandle)]

    def estimate(self, input_data: Any, pz: Any = None, spec: Any = None, **kwargs: Any) -> DataHandle:
        """Sharpen redshift PDFs.

        Parameters
        ----------
        input_data : TableLike
            The targets: a catalogue with positions and the model's bands, or its path.
        pz : qp.Ensemble
            Their PDFs, from the estimator whose PDFs the model was trained on.
        spec : TableLike
            Galaxies of the same field that also have redshifts. It may include the targets.

        Returns
        -------
        QPHandle
            One PDF for each row on a fine grid, with its summaries and flags as ancillary data.
        """
        return self.run_entry_point({"input": input_data, "pz": pz, "spec": spec}, kwargs)
