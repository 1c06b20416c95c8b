"""TPZ, the Refiner and the NNC as one pair of stages, with one model file."""

from dataclasses import dataclass

from rail.core.data import QPHandle, TableHandle
from rail.estimation.estimator import CatEstimator
from rail.estimation.informer import CatInformer

from rail.afterburner.selection.accuracy import AccuracyOptions
from rail.afterburner.stages.applier import Applier, estimate_from_photometry
from rail.afterburner.stages.handles import ArrayModelHandle
from rail.afterburner.stages.informer import Informer
from rail.afterburner.utils.options import Options, option
from rail.afterburner.workflow.models import Afterburner
from rail.afterburner.workflow.training import CHAIN_OPTION_GROUPS, ChainTrainer


@dataclass(frozen=True, kw_only=True)
class TargetSurveyOptions(Options):
    """The target survey of a model."""

    survey: str | None = option(
        None, "The survey's catalogue, to which the model is adapted. Its redshifts are never read."
    )


class AfterburnerInformer(Informer, CatInformer):
    """Train TPZ, the Refiner and the NNC, each on the out-of-sample PDFs of the previous model."""

    name = "AfterburnerInformer"
    interactive_function = "afterburner_informer"
    option_groups = CHAIN_OPTION_GROUPS
    overriding_groups = (
        TargetSurveyOptions,
    )  # Skips the type check: in Python, `survey` may be a table instead of a path.
    inputs = [("input", TableHandle)]
    outputs = [("model", ArrayModelHandle)]

    def prepare_training(self) -> ChainTrainer:
        return ChainTrainer(self.get_input_source("input"), self.settings.user_options.get("survey"), self.settings)


class AfterburnerEstimator(Applier, CatEstimator):
    """Estimate PDFs with TPZ and the Refiner, with each galaxy's NNC confidence and selection as ancillary data."""

    name = "AfterburnerEstimator"
    interactive_function = "afterburner_estimator"
    option_groups = (AccuracyOptions,)
    model_class = Afterburner
    inputs = [("model", ArrayModelHandle), ("input", TableHandle)]
    outputs = [("output", QPHandle)]

    estimate = estimate_from_photometry
