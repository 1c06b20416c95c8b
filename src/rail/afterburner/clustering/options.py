"""Options of the clustering redshifts."""

from dataclasses import dataclass

from rail.afterburner.errors import InputError
from rail.afterburner.utils.options import SeedOptions, option


@dataclass(frozen=True, kw_only=True)
class ClusteringOptions(SeedOptions):
    """The columns of the reference catalogue, and the separations at which pairs are counted."""

    reference_redshift_col: str = option("redshift", "The column of redshifts in the reference catalogue.")
    reference_weight_col: str | None = option(
        None, "The column of weights in the reference catalogue, and in the randoms if they have it."
    )
    min_separation: float = option(0.1, "The smallest separation of a pair, in physical Mpc.", within=(0.01, 10))
    max_separation: float = option(1.0, "The largest separation of a pair, in physical Mpc.", within=(0.02, 20))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_separation <= self.min_separation:
            raise InputError(
                f"Option max_separation ({self.max_separation}) must be above min_separation ({self.min_separation})."
            )
