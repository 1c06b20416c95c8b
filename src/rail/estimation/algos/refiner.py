"""The Refiner: sharper, calibrated PDFs from any estimator's PDFs and the photometry."""

from typing import Any

from rail.core.data import DataHandle, QPHandle, TableHandle
from rail.estimation.estimator import CatEstimator
from rail.estimation.informer import CatInformer

from rail.afterburner.stages.applier import Applier
from rail.afterburner.stages.handles import ArrayModelHandle
from rail.afterburner.stages.informer import Informer, inform_with_pdfs
from rail.afterburner.workflow.models import RefinerModel


class RefinerInformer(Informer, CatInformer):
    """Train mixture density networks, and blend them with an estimator's PDFs on held-out folds."""

    name = "RefinerInformer"
    interactive_function = "refiner_informer"
    method_name = "refiner"
    inputs = [("input", TableHandle), ("pz", QPHandle)]
    outputs = [("model", ArrayModelHandle)]

    inform = inform_with_pdfs


class RefinerEstimator(Applier, CatEstimator):
    """Refine an estimator's PDFs. Galaxies in the model's training set get out-of-fold PDFs."""

    name = "RefinerEstimator"
    interactive_function = "refiner_estimator"
    model_class = RefinerModel
    inputs = [("model", ArrayModelHandle), ("input", TableHandle), ("pz", QPHandle)]
    outputs = [("output", QPHandle)]

    def estimate(self, input_data: Any, pz: Any = None, **kwargs: Any) -> DataHandle:
        """Refine redshift PDFs.

        Parameters
        ----------
        input_data : TableLike
            A catalogue with the model's bands, or its path.
        pz : qp.Ensemble
            Its PDFs, from the estimator whose PDFs the model was trained on.

        Returns
        -------
        QPHandle
            One PDF for each row, with its summaries and flags as ancillary data.
        """
        return self.run_entry_point({"input": input_data, "pz": pz}, kwargs)
