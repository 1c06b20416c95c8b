"""Detection of domain shift between a catalogue and the data that a model was trained on or adapted to."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from rail.afterburner.adaptation.class_prior import SIZE_FEATURE
from rail.afterburner.adaptation.domain_shift import (
    ADAPT_MODEL_HINT,
    DomainShift,
    classify_shift,
    classify_subpopulations,
)
from rail.afterburner.adaptation.feature_shift import find_shifted_features
from rail.afterburner.adaptation.messages import format_rejection_message
from rail.afterburner.adaptation.offset_fit import MIN_OFFSET_FIT_ROWS
from rail.afterburner.adaptation.options import AdaptationOptions
from rail.afterburner.adaptation.overstated_errors import find_overstated_errors
from rail.afterburner.adaptation.result import Adaptation, AdaptationDiagnostics
from rail.afterburner.adaptation.survey_comparison import TrainingDomain, compare_survey, compute_sample_digest
from rail.afterburner.adaptation.thresholds import (
    MAX_MEAN_EXCESS_NOISE_WEIGHT,
    MAX_OUT_OF_DISTRIBUTION_FRACTION,
    MIN_SIZE_INFORMATION,
)
from rail.afterburner.errors import InputError
from rail.afterburner.estimators.base import TrainedEstimator
from rail.afterburner.flags import Flag
from rail.afterburner.identity.hashing import hash_rows
from rail.afterburner.io.galaxy_reader import GalaxyReader
from rail.afterburner.io.sampling import (
    draw_bottom_k_sample,
    draw_in_memory_sample,
    draw_survey_sample,
    make_evenly_spaced_slices,
)
from rail.afterburner.io.settings import Settings
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.selection.accuracy import AccuracyOptions
from rail.afterburner.training.preprocessor import Preprocessor
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.workflow.file_check import find_deviant_files
from rail.afterburner.workflow.model_settings import get_adaptation_options

DOMAIN_CHECK_ROW_COUNT, DOMAIN_CHECK_BLOCK_COUNT = 4000, 40
MAX_DOMAIN_COMPARISON_ROWS = 10_000


@dataclass(frozen=True)
class DomainCheckResult:
    """The severity of the domain shift between a catalogue and a model.

    Attributes
    ----------
    has_severe_shift
        Whether the model is invalid for the catalogue but the user chose to continue. Every galaxy is then flagged.
    has_moderate_shift
        Whether the shift is too large for an expected accuracy to be reported, although the PDFs may be usable.
    has_too_few_rows
        Whether the catalogue has too few galaxies to be checked. An accuracy limit then selects none.
    deviant_file_keys
        The `Galaxies.file_keys` of the files that differ from the rest of the survey. Their galaxies are flagged.
    """

    has_severe_shift: bool = False
    has_moderate_shift: bool = False
    has_too_few_rows: bool = False
    deviant_file_keys: tuple[int, ...] = ()

    def find_deviant_rows(self, galaxies: Galaxies) -> Array:
        """Return whether each galaxy is from one of the deviant files.

        Parameters
        ----------
        galaxies
            Galaxies of the catalogue that was checked.
        """
        if galaxies.file_keys is None or not self.deviant_file_keys:
            return np.zeros(len(galaxies), bool)
        return np.isin(galaxies.file_keys, np.array(self.deviant_file_keys, np.uint64))

    def filter_accuracy_metadata(self, cut_metadata: dict[str, Any]) -> dict[str, Any]:
        """Return `cut_metadata`, without its `expected_*` entries if there is or may be a shift.

        Parameters
        ----------
        cut_metadata
            The metadata of a selection cut.
        """
        if not (self.has_severe_shift or self.has_moderate_shift or self.has_too_few_rows):
            return cut_metadata
        return {name: value for name, value in cut_metadata.items() if not name.startswith("expected_")}


@dataclass(frozen=True)
class SurveySamples:
    """The samples of a catalogue that the domain check may need.

    Attributes
    ----------
    screening_sample
        Up to `DOMAIN_CHECK_ROW_COUNT` usable galaxies, in random order.
    draw_measurement_sample
        Draws the larger sample that an adaptation with the given options would measure.
    """

    screening_sample: Galaxies
    draw_measurement_sample: Callable[[AdaptationOptions], Galaxies]

    @functools.cached_property
    def distinct_sample(self) -> Galaxies:
        """The screening sample without repeated rows, which would overstate the significance of any difference."""
        first_indices = np.unique(hash_rows(self.screening_sample.magnitudes), return_index=True)[1]
        return self.screening_sample[np.sort(first_indices)]


def check_survey_domain(model: TrainedEstimator, reader: GalaxyReader, settings: Settings) -> DomainCheckResult:
    """Compare the files of a catalogue with each other, and test the rest with `check_sample_domain`.

    The measured shift is not used to correct any prediction.

    Parameters
    ----------
    model
        The trained model.
    reader
        The reader of the catalogue.
    settings
        The run's options.
    """
    samples = None
    if model.preprocessor.stored_sample is not None and not reader.is_adapted:
        row_slices = make_evenly_spaced_slices(len(reader.inputs), DOMAIN_CHECK_ROW_COUNT, DOMAIN_CHECK_BLOCK_COUNT)
        sample, _ = draw_bottom_k_sample(reader, row_slices, DOMAIN_CHECK_ROW_COUNT, np.random.default_rng(0))
        samples = SurveySamples(sample, functools.partial(draw_survey_sample, reader))
    deviant_file_keys = find_deviant_files(model, reader)
    return check_sample_domain(model, samples, settings, reader.inputs.catalogue.label, deviant_file_keys)


def check_sample_domain(
    model: TrainedEstimator,
    samples: SurveySamples | None,
    settings: Settings,
    label: str,
    deviant_file_keys: tuple[int, ...] = (),
) -> DomainCheckResult:
    """Test a catalogue's samples for domain shift.

    Parameters
    ----------
    model
        The trained model.
    samples
        The samples, or None to check only the failure reason of the model's adaptation.
    settings
        The run's options.
    label
        The catalogue's name in messages.
    deviant_file_keys
        The files that are flagged already, and are left out of the test.

    Raises
    ------
    InputError
        If the shift is moderate and an accuracy limit is set, or if it is severe and `insist` is not set. A severe
        photometric shift under user-specified zero points is flagged instead.
    """
    adaptation, result = model.adaptation, DomainCheckResult(deviant_file_keys=deviant_file_keys)
    if adaptation is not None and adaptation.failure_reason:
        log.warning(
            "Every galaxy is flagged, and no accuracy is guaranteed: the model is adapted to a survey where %s.",
            adaptation.failure_reason,
        )
        return replace(result, has_severe_shift=True)
    if samples is None:
        return result
    has_user_zero_points = adaptation is not None and adaptation.has_user_zero_points
    if len(samples.distinct_sample) < MIN_OFFSET_FIT_ROWS:
        return replace(result, has_too_few_rows=not has_user_zero_points)
    cut_options = settings.get_options(model.cut_options_class)
    has_accuracy_limit = isinstance(cut_options, AccuracyOptions) and bool(cut_options.accuracy_limits)
    domain_shift = _detect_domain_shift(model, samples, result, has_accuracy_limit)
    if domain_shift is None:
        return result
    if not domain_shift.is_severe:
        if has_accuracy_limit:
            raise InputError(domain_shift.accuracy_error_message)
        log.warning(
            "The results for %s may be less accurate than their confidence indicates: %s.", label, domain_shift.cause
        )
        return replace(result, has_moderate_shift=True)
    if not (
        get_adaptation_options(model, settings).insist or (domain_shift.is_photometric_shift and has_user_zero_points)
    ):
        raise InputError(format_rejection_message(label, domain_shift.cause))
    log.warning("Every galaxy of %s is flagged, and no accuracy is guaranteed: %s.", label, domain_shift.cause)
    return replace(result, has_severe_shift=True)


def check_accuracy_limit_validity(model: TrainedEstimator, galaxies: Galaxies, result: DomainCheckResult) -> None:
    """Raise `InputError` if domain shift invalidates an accuracy limit for `galaxies`.

    Parameters
    ----------
    model
        The trained model.
    galaxies, result
        Galaxies that `check_survey_domain` has checked without an accuracy limit, and so less strictly, and its result.
    """
    if model.preprocessor.stored_sample is None:
        return
    draw_sample = functools.cache(lambda seed: draw_in_memory_sample(galaxies, AdaptationOptions(seed=seed)))
    samples = SurveySamples(draw_sample(0)[:DOMAIN_CHECK_ROW_COUNT], lambda options: draw_sample(options.seed))
    if domain_shift := _detect_domain_shift(model, samples, result, has_accuracy_limit=True):
        raise InputError(domain_shift.accuracy_error_message)


def get_noise_failure_reason(model: TrainedEstimator, sample: Galaxies) -> str | None:
    """Return the failure reason if a survey is too noisy for `model`, or else None.

    Parameters
    ----------
    model
        The trained model.
    sample
        A sample of the survey.
    """
    if (
        model.is_noise_robust
        or model.preprocessor.transform(sample).excess_noise_weight.mean() < MAX_MEAN_EXCESS_NOISE_WEIGHT
    ):
        return None
    return (
        "it is far shallower than the training set, and the other estimator's PDFs do not allow for that. Put the "
        "Refiner before the NNC, or train both on the output of SurveyAdapter"
    )


def _detect_domain_shift(
    model: TrainedEstimator, samples: SurveySamples, result: DomainCheckResult, has_accuracy_limit: bool
) -> DomainShift | None:
    """Return the domain shift of a catalogue without the deviant files of `result`, or None.

    For an accuracy limit, the screening test is strict, and the catalogue is also searched for subpopulations.
    """
    preprocessor, adaptation = model.preprocessor, model.adaptation
    sample = samples.distinct_sample[~result.find_deviant_rows(samples.distinct_sample)]
    if len(sample) < MIN_OFFSET_FIT_ROWS:
        return None
    correct_zero_points, domain = (
        preprocessor.zero_point_corrector.correct_zero_points,
        preprocessor.get_training_domain(),
    )
    if failure_reason := find_overstated_errors(domain.galaxies, sample) or get_noise_failure_reason(model, sample):
        return DomainShift(failure_reason)
    corrected = correct_zero_points(sample)
    column_shift = _detect_column_shift(domain, corrected, preprocessor.extra_feature_names)
    is_consistent = _passes_screening(preprocessor, corrected, strict=has_accuracy_limit)
    if is_consistent and not (has_accuracy_limit or column_shift):
        return None

    diagnostics = _get_applied_diagnostics(adaptation)
    if diagnostics or has_accuracy_limit:
        sample = samples.draw_measurement_sample(AdaptationOptions(seed=diagnostics.sample_seed if diagnostics else 0))
        if adaptation and diagnostics and diagnostics.sample_digest == compute_sample_digest(sample, adaptation):
            return None  # The adaptation has measured and accepted this survey.
        corrected = correct_zero_points(sample[~result.find_deviant_rows(sample)][:MAX_DOMAIN_COMPARISON_ROWS])
    return column_shift or _measure_residual_shift(domain, corrected, is_consistent, has_accuracy_limit)


def _detect_column_shift(
    domain: TrainingDomain, corrected: Galaxies, feature_names: Sequence[str]
) -> DomainShift | None:
    """Return the shift of an extra feature or of the sizes at fixed photometry, or None."""
    adaptation = domain.adaptation
    used_names = set(feature_names) - set(adaptation.ignored_features if adaptation else ())
    if shifted_names := find_shifted_features(domain.galaxies, corrected, sorted(used_names), domain.stars):
        return DomainShift(
            f"its extra feature {shifted_names[0]!r} differs from the training set's at the same photometry. "
            f"Check its unit. {ADAPT_MODEL_HINT}"
        )
    if (
        corrected.sizes is not None
        and domain.evaluate_classes
        and (prior := adaptation and adaptation.class_prior)
        and SIZE_FEATURE in prior.feature_likelihoods
        and (bound := prior.compute_size_information_bound(domain.evaluate_classes(corrected))) < MIN_SIZE_INFORMATION
    ):
        return DomainShift(
            "its size_col or extendedness separates stars from galaxies differently than in the model's survey: its "
            f"mutual information with the colours is at most {bound:.3f} nats (minimum {MIN_SIZE_INFORMATION}). "
            f"Check its unit and the seeing. {ADAPT_MODEL_HINT}"
        )
    return None


def _get_applied_diagnostics(adaptation: Adaptation | None) -> AdaptationDiagnostics | None:
    """Return the diagnostics of the model's survey, or None if user-specified zero points replace the measured ones."""
    return None if adaptation is None or adaptation.has_user_zero_points else adaptation.diagnostics


def _passes_screening(preprocessor: Preprocessor, corrected: Galaxies, strict: bool) -> bool:
    """Test whether a sample is consistent with the training set, or with the survey that the model is adapted to."""
    assert preprocessor.stored_sample is not None
    diagnostics = _get_applied_diagnostics(preprocessor.adaptation)
    if diagnostics and diagnostics.shift_test and diagnostics.shift_test.is_consistent(corrected, strict):
        return True
    shift_test = preprocessor.stored_sample.fast_shift_test
    flags = preprocessor.locus.impute_photometry(preprocessor.bands.clean_photometry(corrected[:500])).flags
    return bool(
        Flag.FAR_FROM_TRAINING.is_set(flags).mean() < MAX_OUT_OF_DISTRIBUTION_FRACTION
        and shift_test is not None
        and shift_test.is_consistent(corrected, strict)
    )


def _measure_residual_shift(
    domain: TrainingDomain, corrected: Galaxies, is_consistent: bool, has_accuracy_limit: bool
) -> DomainShift | None:
    """Compare a corrected sample with the training galaxies as the model saw them, and classify the difference."""
    has_user_zero_points = domain.adaptation is not None and domain.adaptation.has_user_zero_points
    options = AdaptationOptions(
        zero_points="none" if has_user_zero_points else "auto",
        zero_point_map=has_accuracy_limit,
        match_depth=False,
        match_colours=False,
    )
    degraded = domain.sample_degraded_galaxies(options.create_rng(RandomStream.DOMAIN_CHECK_NOISE))
    degraded_domain = replace(domain, galaxies=degraded, adaptation=None, importance_weights=None)
    sample = replace(corrected, file_keys=None, extra_features={})
    with threadpool_limits(1):
        comparison = compare_survey(degraded_domain, sample, options, fit_global_shift=not is_consistent)
    if comparison.shift_estimate is None:
        return None
    shifts = (
        classify_subpopulations(comparison.adaptation, domain.adaptation, domain.band_names),
        classify_shift(comparison.shift_estimate, domain.band_names, has_user_zero_points),
    )
    return max(filter(None, shifts), key=lambda shift: shift.is_severe, default=None)
