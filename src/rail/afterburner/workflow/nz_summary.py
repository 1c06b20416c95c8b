"""Estimation of a catalogue's n(z) from its PDFs and bins, shared by the stages, the command and `Model.nz`."""

from pathlib import Path
from typing import Any, Self

from rail.afterburner.errors import InputError
from rail.afterburner.estimators.base import TrainedEstimator
from rail.afterburner.io.sampling import draw_survey_sample
from rail.afterburner.io.settings import Settings
from rail.afterburner.nz.estimator import DoublyRobustNzEstimator, NullNzEstimator
from rail.afterburner.nz.options import NzOptions
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.selection.bins import BinAssignmentRule, BinOptions
from rail.afterburner.workflow.binned_sample import BinnedSample
from rail.afterburner.workflow.binning_task import BinningTask
from rail.afterburner.workflow.model_settings import apply_zero_point_settings, get_adaptation_options
from rail.afterburner.workflow.nz_calibration import (
    ExternalCalibrationSpectra,
    build_model_nz_estimator,
    check_model_supports_nz,
)
from rail.afterburner.workflow.nz_result import Nz
from rail.afterburner.workflow.summary import finalize_nz
from rail.afterburner.workflow.task import PredictionTask


class NzSummaryTask:
    """The n(z) estimation for one survey, whose inputs are validated against each other.

    Parameters
    ----------
    source
        The source of the held-out calibration galaxies: a model, or external spectra.
    survey, pz, bins
        The catalogue, its PDFs and its bin assignments, each a file or in memory.
    settings
        The user's options.
    rule
        If given, overrides the bin assignment rule in the metadata of `bins`.
    """

    def __init__(
        self,
        source: TrainedEstimator | ExternalCalibrationSpectra,
        survey: Any,
        pz: Any,
        bins: Any,
        settings: Settings,
        rule: BinAssignmentRule | None = None,
    ) -> None:
        if isinstance(source, TrainedEstimator):
            check_model_supports_nz(source)
            settings.check_photometry_compatibility(source.bands.options)
            source = apply_zero_point_settings(source, settings)
            bands, id_col = source.bands.options, source.provenance.id_col
        else:
            bands, id_col = source.photometry_options, None
        self._source = source
        self._settings = settings
        self.binned_sample = BinnedSample(survey, pz, bins, bands, settings.to_survey_settings(id_col))
        self._rule = self.binned_sample.bins.rule if rule is None else rule

    def validate_inputs(self) -> Self:
        """Raise InputError if the held-out galaxies cannot represent the PDFs and bins. Otherwise return self.

        Without this check, `build_nz_estimator` returns a `NullNzEstimator` for such inputs if the source is a model.
        """
        if failure_reason := self._find_failure_reason():
            raise InputError(failure_reason)
        return self

    def _find_failure_reason(self) -> str | None:
        """Return why the held-out galaxies cannot represent the PDFs and bins, or None if they can."""
        source, ensemble = self._source, self.binned_sample.ensemble
        if self._rule.zphot_col == "z_neighbour":
            return (
                f"The selection in {self.binned_sample.bins.catalogue.label} cannot be repeated on training galaxies, "
                "because NezNet's scores depend on the field. Create the bins from the NNC's scores or without scores."
            )
        if isinstance(source, TrainedEstimator):
            is_same_estimator = ensemble.is_native and ensemble.estimator_name in (None, source.estimator_name)
        else:
            spectra_ensemble = source.ensemble
            is_same_estimator = (
                ensemble.is_native == spectra_ensemble.is_native
                and len({ensemble.estimator_name, spectra_ensemble.estimator_name} - {None}) < 2
            )
        if is_same_estimator:
            return None
        return (
            f"The PDFs in {ensemble.label} are from another estimator than those of the training galaxies. Pass the "
            "model that produced them, or use AnyEstimatorNzSummarizer with that estimator's PDFs of held-out spectra."
        )

    def build_nz_estimator(self, survey_sample: Galaxies | None = None) -> DoublyRobustNzEstimator | NullNzEstimator:
        """Build the estimator: measure the survey's photometric shift if needed, and bin the held-out galaxies.

        Parameters
        ----------
        survey_sample
            The result of `draw_survey_sample`. If None, it is drawn here.
        """
        source, rule, grid = self._source, self._rule, self.binned_sample.grid
        if isinstance(source, TrainedEstimator) and (failure_reason := self._find_failure_reason()):
            return NullNzEstimator.from_bands(
                rule, grid, source.bands, self._settings.get_options(NzOptions), f"There is no n(z). {failure_reason}"
            )
        settings, has_model = self._settings, isinstance(source, TrainedEstimator)
        options = (
            get_adaptation_options(source, settings)
            if isinstance(source, TrainedEstimator)
            else source.get_adaptation_options(settings)
        )
        if not rule.is_repeatable:
            survey_sample = self.binned_sample.draw_binned_sample(options, with_summaries=not has_model)
        galaxies = survey_sample or draw_survey_sample(self.binned_sample.reader, options)
        if isinstance(source, TrainedEstimator):
            return build_model_nz_estimator(source, galaxies, rule, grid, settings)
        return source.build_nz_estimator(galaxies, rule, grid)

    def estimate_nz(self, estimator: DoublyRobustNzEstimator | NullNzEstimator) -> Nz:
        """Estimate the n(z) from all chunks, in this process.

        Parameters
        ----------
        estimator
            The result of `build_nz_estimator`.
        """
        return finalize_nz(estimator, [self.binned_sample.compute_statistics(estimator.stacker)])


def estimate_survey_nz(
    output_directory: Path, model: TrainedEstimator, survey: Any, settings: Settings
) -> tuple[Nz, Path]:
    """Predict and bin a survey, and estimate its n(z).

    Parameters
    ----------
    output_directory
        The directory to which pz.hdf5 and bins.hdf5 are written.
    model
        A model that passes `check_model_supports_nz`.
    survey
        The catalogue, in a file or in memory.
    settings
        The user's options.

    Returns
    -------
    tuple
        The n(z), and the path of bins.hdf5.
    """
    check_model_supports_nz(model)
    for option_group in (BinOptions, NzOptions):
        settings.get_options(option_group)
    task, pz_path, bins_path = (
        PredictionTask(model, survey, settings),
        output_directory / "pz.hdf5",
        output_directory / "bins.hdf5",
    )
    task.write(pz_path)
    binning_task = BinningTask(pz_path, None, settings)
    if (
        not binning_task.rule.is_selected_by_nnc
        and settings.get_options(model.cut_options_class) != model.cut_options_class()
    ):
        raise InputError("This model has no NNC. To cut on the PDF-derived confidence, use predict(...).nz().")
    binning_task.write(bins_path)
    nz_task = NzSummaryTask(model, survey, pz_path, bins_path, settings)
    return nz_task.estimate_nz(nz_task.build_nz_estimator()), bins_path
