"""The base class of the stages that train a model."""

from typing import Any, ClassVar

from rail.core.data import DataHandle

from rail.afterburner.stages.output_writers import write_model
from rail.afterburner.stages.stage import Stage
from rail.afterburner.utils.options import Options
from rail.afterburner.workflow.training import METHOD_DEFINITIONS


class Informer(Stage):
    """A stage that trains a model on rank 0.

    Attributes
    ----------
    method_name
        The method's key in `METHOD_DEFINITIONS`, or None if the subclass overrides `prepare_training`.
    """

    method_name: ClassVar[str | None] = None

    @classmethod
    def get_all_option_groups(cls) -> tuple[type[Options], ...]:
        method_groups = METHOD_DEFINITIONS[cls.method_name].option_groups if cls.method_name else ()
        return tuple(dict.fromkeys((*method_groups, *super().get_all_option_groups())))

    def inform(self, training_data: Any, **kwargs: Any) -> DataHandle:
        """Train a model.

        Parameters
        ----------
        training_data : TableLike
            A catalogue with photometry and redshifts, or its path.

        Returns
        -------
        ModelHandle
            The trained model.
        """
        return self.run_entry_point({"input": training_data}, kwargs)

    def prepare_training(self) -> Any:
        """Read and validate the inputs, and return a trainer whose `run` method returns the model."""
        pz = self.get_input_source("pz") if "pz" in self.input_tags() else None
        return METHOD_DEFINITIONS[str(self.method_name)].prepare_training(
            self.get_input_source("input"), self.settings, pz
        )

    def prepare_task(self) -> Any:
        return self.prepare_training() if self.rank == 0 else None

    def run_task(self, task: Any) -> None:
        if self.rank > 0:
            return
        self.model = task.run()
        write_model(self, "model", self.model)


def inform_with_pdfs(self: Informer, training_data: Any, pz: Any = None, **kwargs: Any) -> DataHandle:
    """Train a model.

    Parameters
    ----------
    training_data : TableLike
        A catalogue with photometry and redshifts, or its path.
    pz : qp.Ensemble
        Its out-of-sample PDFs: from an estimator not trained on these galaxies, or from TPZ or the Refiner.

    Returns
    -------
    ModelHandle
        The trained model.
    """
    return self.run_entry_point({"input": training_data, "pz": pz}, kwargs)
