"""The number of survey galaxies that SED matching takes as targets."""

from rail.afterburner.augmentation.options import MAX_SED_MATCH_TARGETS, SEDMatchOptions
from rail.afterburner.augmentation.sampling import MAX_AUGMENTATION_RATIO
from rail.afterburner.errors import InputError


def count_targets(options: SEDMatchOptions, training_row_count: int, survey_row_count: int) -> int:
    """Return the maximum number of targets.

    Parameters
    ----------
    options
        `n_samples` sets the number. Otherwise it scales with the training set if `fill_gaps`, and else is the survey's.
    training_row_count, survey_row_count
        The number of rows in the training set and in the survey.
    """
    gap_fill_count = round(2 * MAX_AUGMENTATION_RATIO * training_row_count)
    return options.n_samples or (gap_fill_count if options.fill_gaps else survey_row_count)


def check_target_count(target_count: int) -> None:
    """Raise `InputError` if there are more than `MAX_SED_MATCH_TARGETS` targets.

    Parameters
    ----------
    target_count
        The number of targets to read from the survey.
    """
    if target_count > MAX_SED_MATCH_TARGETS:
        raise InputError(f"{target_count:,} targets exceed the limit of {MAX_SED_MATCH_TARGETS:,}. Set n_samples.")
