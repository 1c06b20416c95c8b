"""Options for SED matching."""

from dataclasses import dataclass

from rail.afterburner.utils.options import MethodOptions, option

MAX_SED_MATCH_TARGETS = 20_000_000


@dataclass(frozen=True, kw_only=True)
class SEDMatchOptions(MethodOptions):
    """Options that select the targets of SED matching and their donors."""

    n_samples: int | None = option(
        None,
        "Match a uniform random sample of this many targets. Unset: see `fill_gaps`.",
        within=(1, MAX_SED_MATCH_TARGETS),
    )
    fill_gaps: bool = option(
        True,
        "Without `n_samples`, add only enough rows to fill the deficit at each magnitude, not one for each target.",
        paper=False,
    )
    keep_real: bool = option(True, "Include the original spectroscopic rows in the output.", paper=False)
    n_donors: int = option(
        4,
        "Draw from this many nearest donors in colour and magnitude. 1: the largest dot product of unit flux vectors.",
        paper=1,
        within=(1, 256),
    )
    redshift_scatter: float = option(
        0.012,
        "Scatter of an augmented row's redshift about its donor's, in units of 1 + z.",
        paper=0.0,
        within=(0, 0.5),
    )
    correct_redshifts: bool = option(
        True, "Weight the donors to reproduce the training set's n(z) at each magnitude.", paper=False
    )
