"""Two-way split of a training catalogue that keeps the duplicates of a galaxy in the same part."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rail.afterburner.identity.hashing import hash_table_rows, label_connected_rows
from rail.afterburner.identity.radius_index import (
    FALSE_MATCH_RATE,
    ChebyshevRadiusIndex,
    clip_rounding_tolerance,
    estimate_false_match_radius,
)
from rail.afterburner.utils.arrays import Array, Columns
from rail.afterburner.utils.options import SeedOptions, option


@dataclass(frozen=True, kw_only=True)
class SplitOptions(SeedOptions):
    """Options of the training set split."""

    estimator_fraction: float = option(
        0.5, "Fraction of the galaxies used to train the estimator.", within=(0.01, 0.99)
    )


def compute_estimator_split_mask(
    columns: Columns, bands: Sequence[str], group_labels: Sequence[Array], options: SplitOptions
) -> Array:
    """Return a mask of the rows that train the estimator, independent of the row order.

    Parameters
    ----------
    columns
        The training catalogue.
    bands
        The photometry columns. Rows that agree in them within a rounding tolerance stay together. If any is absent from
        `columns`, all floating-point columns are compared instead.
    group_labels
        Arrays of shape (rows,). Rows with an equal label in any of them stay together.
    options
        The `estimator_fraction` and the seed.
    """
    if not set(bands) <= set(columns):
        bands = sorted(name for name, column in columns.items() if column.dtype.kind == "f")
    values = np.stack([columns[name] for name in bands], axis=1, dtype=np.float32)
    values[~np.isfinite(values)] = -99
    duplicate_labels = ChebyshevRadiusIndex(
        values, clip_rounding_tolerance(float(estimate_false_match_radius(values, FALSE_MATCH_RATE)))
    ).label_duplicates()

    order = np.argsort(hash_table_rows(columns), kind="stable")
    group_ids = np.empty(len(order), int)
    group_ids[order] = label_connected_rows(len(order), *(label[order] for label in (duplicate_labels, *group_labels)))
    group_ranks = np.random.default_rng(options.seed).permutation(group_ids.max(initial=0) + 1)
    return group_ranks[group_ids] < options.estimator_fraction * len(group_ranks)
