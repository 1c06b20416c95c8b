"""The predefined pipelines as RailPipeline classes."""

from collections.abc import Callable
from typing import Any, ClassVar

from ceci.stage import PipelineStage
from rail.core.stage import RailPipeline

from rail import afterburner_stages
from rail.afterburner.stages import pipeline_steps


class PredefinedPipeline(RailPipeline):
    """A pipeline with the inputs `train` and `apply`, and the same steps as the corresponding YAML file.

    Parameters
    ----------
    **kwargs
        Passed to the subclass's `build_steps`.
    """

    build_steps: ClassVar[Callable[..., list[pipeline_steps.PipelineStep]]]
    default_input_dict = {
        "train": "rail:examples_data/testdata/test_dc2_training_9816.hdf5",
        "apply": "rail:examples_data/testdata/test_dc2_validation_9816.hdf5",
    }

    def __init__(self, **kwargs: Any) -> None:
        super().__init__()
        __import__(afterburner_stages.__name__)
        for step in type(self).build_steps(**kwargs):
            stage_class = PipelineStage.get_stage(step.classname)
            unset_inputs = dict.fromkeys(stage_class.input_tags(), "None")
            self.add_stage(stage_class({"name": step.name, "config": None} | unset_inputs, aliases=dict(step.aliases)))


class TPZNNCPipeline(PredefinedPipeline):
    """TPZ and the NNC."""

    build_steps = pipeline_steps.build_tpz_nnc_pipeline


class AfterburnerPipeline(PredefinedPipeline):
    """TPZ, the Refiner, the NNC, bins, n(z) and the report."""

    build_steps = pipeline_steps.build_afterburner_pipeline


class PopulationPipeline(PredefinedPipeline):
    """The steps of `AfterburnerPipeline` without the input `train`, on galaxies simulated from the population."""

    build_steps = pipeline_steps.build_population_pipeline
    default_input_dict = {"apply": PredefinedPipeline.default_input_dict["apply"]}


class AugmentedPipeline(PredefinedPipeline):
    """SED matching, followed by the steps of `AfterburnerPipeline`."""

    build_steps = pipeline_steps.build_augmented_pipeline


class NeighboursPipeline(PredefinedPipeline):
    """NezNet and the Sharpener on mock positions."""

    build_steps = pipeline_steps.build_neighbours_pipeline


class AfterburnerTomographyPipeline(PredefinedPipeline):
    """The steps of `AfterburnerPipeline`, followed by every evaluator."""

    build_steps = pipeline_steps.build_tomography_pipeline


class AnyEstimatorPipeline(PredefinedPipeline):
    """The Refiner and the NNC downstream of another RAIL estimator.

    Parameters
    ----------
    method
        The prefix of the estimator's stage classes, `<method>Informer` and `<method>Estimator`.
    module
        The module that defines those classes.
    """

    build_steps = pipeline_steps.build_any_estimator_pipeline

    def __init__(self, method: str = "FlexZBoost", module: str = "rail.estimation.algos.flexzboost") -> None:
        __import__(module)
        super().__init__(method=method)
