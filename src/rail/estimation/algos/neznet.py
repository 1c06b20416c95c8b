"""NezNet: classification of galaxies by whether a spectroscopic neighbour has the same redshift."""

from typing import Any

from rail.core.data import DataHandle, Hdf5Handle, TableHandle
from rail.estimation.classifier import CatClassifier
from rail.estimation.informer import CatInformer

from rail.afterburner.selection.cuts import CutOptions
from rail.afterburner.stages.applier import Applier
from rail.afterburner.stages.handles import ArrayModelHandle
from rail.afterburner.stages.informer import Informer
from rail.afterburner.workflow.models import NezNetModel


class NezNetInformer(Informer, CatInformer):
    """Train NezNet on the pairs within a spectroscopic sample."""

    name = "NezNetInformer"
    interactive_function = "neznet_informer"
    method_name = "neznet"
    inputs = [("input", TableHandle)]
    outputs = [("model", ArrayModelHandle)]


class NezNetClassifier(Applier, CatClassifier):
    """Find each galaxy's most probable neighbour, and select by its probability (default: the model's threshold)."""

    name = "NezNetClassifier"
    interactive_function = "neznet_classifier"
    option_groups = (CutOptions,)
    model_class = NezNetModel
    inputs = [("model", ArrayModelHandle), ("input", TableHandle), ("spec", TableHandle)]
    outputs = [("output", Hdf5Handle)]

    def classify(self, input_data: Any, spec: Any = None, **kwargs: Any) -> DataHandle:
        """Match each target to a spectroscopic neighbour in the same field.

        Parameters
        ----------
        input_data : TableLike
            The targets: a catalogue with positions and the model's bands, or its path.
        spec : TableLike
            Galaxies of the same field that also have redshifts. It may include the targets.

        Returns
        -------
        Hdf5Handle
            The columns confidence, z_neighbour, neighbour_id, separation, selected, flags and object_id.
        """
        return self.run_entry_point({"input": input_data, "spec": spec}, kwargs)
