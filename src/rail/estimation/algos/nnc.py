"""The NNC afterburner: the probability that each galaxy's photometric redshift error is within the boundary."""

from typing import Any

from rail.core.data import DataHandle, Hdf5Handle, QPHandle, TableHandle
from rail.estimation.classifier import CatClassifier
from rail.estimation.informer import CatInformer

from rail.afterburner.selection.accuracy import AccuracyOptions
from rail.afterburner.stages.applier import Applier
from rail.afterburner.stages.handles import ArrayModelHandle
from rail.afterburner.stages.informer import Informer, inform_with_pdfs
from rail.afterburner.workflow.models import NNCModel


class NNCInformer(Informer, CatInformer):
    """Train neural networks to classify whether an estimator's redshift error is within the boundary."""

    name = "NNCInformer"
    interactive_function = "nnc_informer"
    method_name = "nnc"
    inputs = [("input", TableHandle), ("pz", QPHandle)]
    outputs = [("model", ArrayModelHandle)]

    inform = inform_with_pdfs


class NNCClassifier(Applier, CatClassifier):
    """Compute each galaxy's confidence, and select a sample (default: a confidence of at least 0.9)."""

    name = "NNCClassifier"
    interactive_function = "nnc_classifier"
    option_groups = (AccuracyOptions,)
    model_class = NNCModel
    inputs = [("model", ArrayModelHandle), ("input", TableHandle), ("pz", QPHandle)]
    outputs = [("output", Hdf5Handle)]

    def classify(self, input_data: Any, pz: Any = None, **kwargs: Any) -> DataHandle:
        """Compute the confidence of each photometric redshift in a catalogue.

        Parameters
        ----------
        input_data : TableLike
            A catalogue with the model's bands, or its path.
        pz : qp.Ensemble
            Its PDFs, from the estimator whose PDFs the model was trained on.

        Returns
        -------
        Hdf5Handle
            The columns confidence, zphot, selected, flags, cell and object_id.
        """
        return self.run_entry_point({"input": input_data, "pz": pz}, kwargs)
