"""The population's fit to one survey, and the tests of whether it can be trusted."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from rail.afterburner.population.filters import EFFECTIVE_WAVELENGTH_RANGE, FilterCurve
from rail.afterburner.population.parameters import Parameters
from rail.afterburner.utils.arrays import Array

FOLD_COUNT = 2
MIN_FILTER_GAIN = 0.3  # In mean log-likelihood per galaxy.
MAX_COLOUR_OFFSET = 0.25  # In magnitudes. Calibrated catalogues differ from the population by up to 0.15.
MAX_MEDIAN_ERROR_FLOOR = 0.08  # As a fraction of the flux.
# If held-out spectra are this far from the modes in ln(1 + z), in the median, the population does not describe them.
MAX_MEDIAN_RESIDUAL, MIN_RESIDUAL_COUNT = 0.1, 10


def list_alternative_filters(filters: Sequence[FilterCurve]) -> dict[str, list[FilterCurve]]:
    """Return the filters that the usual mistakes would have replaced, by their description.

    Parameters
    ----------
    filters
        The filters as given. Adjacent ones are exchanged, all are reversed, and all are moved by one band.
    """
    permutations = [
        [*filters[:index], *filters[index : index + 2][::-1], *filters[index + 2 :]]
        for index in range(len(filters) - 1)
    ]
    alternatives = {
        f"in the order {', '.join(curve.name for curve in curves)}": curves
        for curves in (*permutations, list(filters[::-1]))
    }
    ascending = sorted(filters, key=lambda curve: curve.effective_wavelength)
    for direction, sequence in (("red", ascending), ("blue", ascending[::-1])):
        last, ratio = sequence[-1], sequence[-1].effective_wavelength / sequence[-2].effective_wavelength
        if EFFECTIVE_WAVELENGTH_RANGE[0] < ratio * last.effective_wavelength < EFFECTIVE_WAVELENGTH_RANGE[1]:
            successors = dict(itertools.pairwise([*sequence, replace(last, wavelengths=ratio * last.wavelengths)]))
            alternatives[f"each moved one band to the {direction}"] = [successors[curve] for curve in filters]
    return alternatives


@dataclass(frozen=True)
class SurveyFit:
    """The parameters of the population and of a survey's calibration and selection, with their diagnostics.

    Attributes
    ----------
    photometric_parameters
        The fit to the survey's photometry alone.
    filter_gains
        For each entry of `list_alternative_filters`, the gain in mean log-likelihood before calibration.
    is_quasar_survey
        Whether most objects are quasars, so that the parameters are those of the quasars and not of the galaxies.
    fold_parameters
        For each fold of the spectra, the fit to the photometry and the other folds. Empty without spectra.
    prior_scale
        The strength of the fine-tuning that cross-validation chose, or 0.
    held_out_residuals
        The mode minus the true ln(1 + z) of held-out spectra.
    """

    photometric_parameters: Parameters
    filter_gains: Array
    is_quasar_survey: bool = False
    fold_parameters: tuple[Parameters, ...] = ()
    prior_scale: float = 0.0
    held_out_residuals: Array = field(default_factory=lambda: np.empty(0))

    @property
    def parameters(self) -> Parameters:
        """The best estimate: the mean of the folds' fits, or the photometric fit if there are no spectra."""
        fits = self.fold_parameters or (self.photometric_parameters,)
        return {name: np.mean([fit[name] for fit in fits], axis=0) for name in fits[0]}

    def find_failure_reason(self, bands: Sequence[str], alternatives: Sequence[str], band_order: Array) -> str | None:
        """Return why the population does not describe the survey, or None if it does.

        Parameters
        ----------
        bands
            The names of the band columns.
        alternatives
            The keys of `list_alternative_filters`.
        band_order
            As in `ObservedCatalogue`.
        """
        if self.filter_gains.max() > MIN_FILTER_GAIN:
            alternative = alternatives[int(self.filter_gains.argmax())]
            return (
                f"its photometry is far more probable with the filters {alternative}. Check filters, "
                "the order of bands, and that all magnitudes are AB"
            )
        offsets = self.photometric_parameters["zero_point"][np.argsort(band_order)]
        offsets = offsets - np.median(offsets)
        if abs(offsets[worst_index := np.abs(offsets).argmax()]) > MAX_COLOUR_OFFSET:
            return (
                f"{bands[worst_index]} would need a zero point of {offsets[worst_index]:+.2f} mag (maximum "
                f"{MAX_COLOUR_OFFSET}). Check its filter, and that all magnitudes are AB"
            )
        if (floor := np.exp(np.median(self.photometric_parameters["log_floor"]))) > MAX_MEDIAN_ERROR_FLOOR:
            return (
                f"its fluxes scatter about the population's by {floor:.0%} more than their errors (maximum "
                f"{MAX_MEDIAN_ERROR_FLOOR:.0%}). Check filters and err_bands, and that all bands have one aperture"
            )
        residuals = np.abs(self.held_out_residuals)
        if len(residuals) >= MIN_RESIDUAL_COUNT and np.median(residuals) > MAX_MEDIAN_RESIDUAL:
            return (
                f"its redshifts miss half of the spectra by more than {np.median(residuals):.2f} (1 + z) (maximum "
                f"{MAX_MEDIAN_RESIDUAL}). Check filters and redshift_col"
            )
        return None
