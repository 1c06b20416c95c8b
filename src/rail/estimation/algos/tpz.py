"""TPZ: redshift PDFs from a random forest on the photometry."""

from rail.core.data import QPHandle, TableHandle
from rail.estimation.estimator import CatEstimator
from rail.estimation.informer import CatInformer

from rail.afterburner.stages.applier import Applier, estimate_from_photometry
from rail.afterburner.stages.handles import ArrayModelHandle
from rail.afterburner.stages.informer import Informer
from rail.afterburner.workflow.models import TPZModel


class TPZInformer(Informer, CatInformer):
    """Train a TPZ random forest, and calibrate its PDFs on out-of-bag predictions."""

    name = "TPZInformer"
    interactive_function = "tpz_informer"
    method_name = "tpz"
    inputs = [("input", TableHandle)]
    outputs = [("model", ArrayModelHandle)]


class TPZEstimator(Applier, CatEstimator):
    """Estimate redshift PDFs with a TPZ forest. Galaxies in its training set get out-of-bag PDFs."""

    name = "TPZEstimator"
    interactive_function = "tpz_estimator"
    model_class = TPZModel
    inputs = [("model", ArrayModelHandle), ("input", TableHandle)]
    outputs = [("output", QPHandle)]

    estimate = estimate_from_photometry
