"""Options of the n(z) estimator."""

from dataclasses import dataclass

from rail.afterburner.utils.options import Options, SeedOptions, option


@dataclass(frozen=True, kw_only=True)
class DensityOptions(Options):
    """The surface density of the survey, of which the catalogue may be only a sample."""

    number_density: float | None = option(
        None,
        "The survey's galaxies per square arcminute, before any selection. Unset: a forecast assumes 10, and the sacc "
        "tracers have no n_eff.",
        within=(1e-6, 1e4),
    )


@dataclass(frozen=True, kw_only=True)
class NzOptions(SeedOptions, DensityOptions):
    """How the uncertainty of n(z) is computed and sampled."""

    n_realizations: int = option(100, "The number of realisations of each bin's n(z).", within=(1, 1000))
    zero_point_error: float | None = option(
        None,
        "The error of each band's zero point relative to the training set's, in magnitudes. Unset: as measured.",
        within=(0, 1),
    )
    bins_from_photometry: bool = option(
        False,
        "State that bins or cuts of your own carry no redshift information beyond the model's bands and features.",
    )
