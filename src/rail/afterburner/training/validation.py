"""Validation of the training redshifts and of the sample size."""

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.pdfs.gridded import MAX_REDSHIFT
from rail.afterburner.utils.arrays import Array

MIN_TRAINING_GALAXIES = 50
MIN_DISTINCT_REDSHIFTS = 10
MIN_REDSHIFT_SPAN = 0.02  # Of the central 90%, in ln(1 + z). One cluster of galaxies spans less.


def check_redshift_spread(redshift: Array) -> None:
    """Raise `InputError` for nearly constant redshifts, for which any estimate and confidence are trivially right.

    Parameters
    ----------
    redshift
        The valid training redshifts.
    """
    values, counts = np.unique(redshift, return_counts=True)
    low, high = np.quantile(redshift, (0.05, 0.95))
    if counts.max() > len(redshift) / 2:
        failure_reason = f"{counts.max():,} of the {len(redshift):,} training redshifts are {values[counts.argmax()]:g}"
    elif len(values) < MIN_DISTINCT_REDSHIFTS:
        failure_reason = f"The training redshifts have only {len(values)} values (minimum {MIN_DISTINCT_REDSHIFTS})"
    elif np.log1p(high) - np.log1p(low) < MIN_REDSHIFT_SPAN:
        failure_reason = (
            f"The central 90% of the training redshifts lie from {low:.4g} to {high:.4g} "
            f"(minimum span {MIN_REDSHIFT_SPAN} in ln(1 + z))"
        )
    elif low >= MAX_REDSHIFT:
        raise InputError(
            f"95% of the training redshifts are above {low:.4g}, which is implausible. Check redshift_col."
        )
    else:
        return
    raise InputError(
        f"{failure_reason}, so there is too little variation to train on. "
        "Check redshift_col, and drop placeholders with secure_if."
    )


def check_training_size(count: int, description: str, drop_reasons: list[str]) -> None:
    """Raise `InputError` if `count` is below `MIN_TRAINING_GALAXIES`.

    Parameters
    ----------
    count, description
        The number of usable rows or galaxies, and the noun phrase that follows it in the message.
    drop_reasons
        A description of each kind of dropped row.
    """
    if count < MIN_TRAINING_GALAXIES:
        details = f" Dropped: {'; '.join(drop_reasons)}." if drop_reasons else ""
        raise InputError(
            f"Only {count} {description} can be trained on (minimum {MIN_TRAINING_GALAXIES}).{details} With a survey "
            "and its filters, the galaxy population needs no spectra."
        )
