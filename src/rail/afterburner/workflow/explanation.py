"""Explanation of one galaxy's prediction and confidence."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rail.afterburner.estimators.refiner.population_blend import SPECTROSCOPIC_SUPPORT_COLUMN
from rail.afterburner.estimators.risks import Risk
from rail.afterburner.flags import FLAG_DESCRIPTIONS
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.population.spectral_fit import FittedSed
from rail.afterburner.utils.arrays import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MIN_REPORTED_RISK, MIN_REPORTED_CALIBRATION_CHANGE = 0.01, 0.02
MIN_SECOND_PEAK_PROBABILITY = 0.01  # Less probable second peaks are not reported.
# In ln(1 + z). Narrower peaks are large-scale structure in the training field, not alternative redshift solutions.
PEAK_SMOOTHING_BANDWIDTH = 0.02


@dataclass(frozen=True, repr=False)
class PredictionExplanation:
    """One galaxy's prediction and its supporting diagnostics.

    Attributes
    ----------
    inlier_interval
        The range of true redshifts for which `z_best` is an inlier. `confidence` is the probability of that range.
    pdf_inlier_probability
        The integral of the PDF over `inlier_interval`.
    second_peak
        The redshift and probability of the most probable peak outside `inlier_interval`, or None.
    flag_descriptions
        The description of each flag that is set.
    risk_descriptions
        The description of each cause that lowers the confidence, from the largest.
    leaf_redshifts
        The redshifts and normalized weights of the training galaxies in the same TPZ leaves. None for a model without
        trees.
    grid, density
        The redshift grid and the PDF on it, each of shape (n_grid,).
    true_redshift
        The true redshift, or NaN if it is unknown.
    spectroscopic_support, fitted_sed
        The spectra's weight in the PDF, and the population's best SED at `z_best`. None without a population. A
        star or a quasar has no SED.
    p_star, p_quasar
        The probability of each class, or NaN if the model cannot tell.
    """

    object_id: Any
    z_best: float
    confidence: float
    selected: bool
    inlier_interval: tuple[float, float]
    pdf_inlier_probability: float
    second_peak: tuple[float, float] | None
    flag_descriptions: list[str]
    risk_descriptions: list[str]
    leaf_redshifts: tuple[Array, Array] | None
    grid: Array
    density: Array
    true_redshift: float
    spectroscopic_support: float | None = None
    fitted_sed: FittedSed | None = None
    p_star: float = np.nan
    p_quasar: float = np.nan

    @classmethod
    def from_row(
        cls,
        row: Mapping[str, Any],
        pdf: Pdfs,
        boundary: float,
        leaf_redshifts: tuple[Array, Array] | None,
        risks: Mapping[Risk, float],
        fitted_sed: FittedSed | None = None,
    ) -> Self:
        """Build the explanation of one row of a prediction.

        Parameters
        ----------
        row
            The galaxy's `object_id`, `zphot`, `confidence`, `selected`, `flags` and optional `redshift`.
        pdf
            The galaxy's PDF, as a batch of one.
        boundary
            The inlier threshold on the scaled error |e| that the confidence refers to.
        leaf_redshifts, fitted_sed
            The values of those attributes.
        risks
            The galaxy's values from `TrainedEstimator.compute_risks`.
        """
        z_best = float(row["zphot"])
        low, high = _compute_inlier_interval(z_best, boundary)
        risks = {**risks, Risk.OFF_GRID: 1 - float(pdf.on_grid_probability[0])}
        ranked_risks = sorted(
            (item for item in risks.items() if item[1] >= MIN_REPORTED_RISK), key=lambda item: -item[1]
        )
        return cls(
            risk_descriptions=[risk.value.format(size) for risk, size in ranked_risks],
            object_id=row["object_id"].item(),
            z_best=z_best,
            confidence=float(row["confidence"]),
            selected=bool(row["selected"]),
            inlier_interval=(max(low, 0.0), high),
            pdf_inlier_probability=pdf.compute_inlier_probability(np.nan_to_num([z_best]), boundary).item(),
            second_peak=_find_second_peak(pdf, (low, high), boundary),
            flag_descriptions=[description for flag, description in FLAG_DESCRIPTIONS.items() if row["flags"] & flag],
            leaf_redshifts=leaf_redshifts,
            grid=pdf.grid,
            density=pdf.density[0],
            spectroscopic_support=row.get(SPECTROSCOPIC_SUPPORT_COLUMN),
            fitted_sed=fitted_sed,
            p_star=float(row.get("p_star", np.nan)),
            p_quasar=float(row.get("p_quasar", np.nan)),
            true_redshift=float(row.get("redshift", np.nan)),
        )

    def __repr__(self) -> str:
        return "\n".join(self.format_lines())

    def format_lines(self) -> list[str]:
        """Return the explanation as lines of text."""
        low, high = self.inlier_interval
        lines = [
            f"Galaxy {self.object_id} is {'selected' if self.selected else 'not selected'}. Its redshift is "
            f"{self.z_best:.3f}, with a confidence of {self.confidence:.3f} that the true one lies from {low:.2f} to "
            f"{high:.2f}.",
            f"Its PDF puts {self.pdf_inlier_probability:.0%} there"
            + (
                f", and {self.second_peak[1]:.0%} in a second peak at {self.second_peak[0]:.2f}."
                if self.second_peak
                else ", and has no second peak."
            ),
        ]
        if self.leaf_redshifts is not None:
            redshifts, weights = self.leaf_redshifts
            inlier_weight = weights[(redshifts > low) & (redshifts < high)].sum()
            lines.append(f"Of the training galaxies with photometry like its own, {inlier_weight:.0%} lie there.")
        if (support := self.spectroscopic_support) is not None:
            lines.append(f"The spectra make up {support:.0%} of its PDF, and the galaxy population {1 - support:.0%}.")
        if self.p_star + self.p_quasar >= MIN_REPORTED_RISK:
            lines.append(
                f"It is a star with a probability of {self.p_star:.0%}, and a quasar with {self.p_quasar:.0%}."
            )
        if self.risk_descriptions:
            lines.append(f"Its confidence is lowered because {'; and '.join(self.risk_descriptions)}.")
        elif self.confidence < self.pdf_inlier_probability - MIN_REPORTED_CALIBRATION_CHANGE and self.confidence:
            lines.append("Its confidence is below that because similar held-out spectra were wrong more often.")
        return [*lines, f"Flags: {'; '.join(self.flag_descriptions)}." if self.flag_descriptions else "It has no flag."]

    def plot(self) -> "Figure":
        """Plot the PDF, its inlier interval and second peak, the leaf redshifts and any fitted SED, with the text."""
        from rail.afterburner.report.notebook_figures import draw_explanation  # matplotlib is slow to import.

        return draw_explanation(self)


def _compute_inlier_interval(zphot: Any, boundary: float) -> tuple[Any, Any]:
    """Return the lower and upper true redshifts at which the scaled error |e| of `zphot` equals `boundary`."""
    return (1 + zphot) / (1 + boundary) - 1, (1 + zphot) / (1 - boundary) - 1


def _find_second_peak(pdf: Pdfs, primary_interval: tuple[float, float], boundary: float) -> tuple[float, float] | None:
    """Return the redshift and probability of the most probable peak outside `primary_interval`.

    A peak's probability is integrated over its inlier interval, excluding `primary_interval`. The result is None if no
    peak reaches `MIN_SECOND_PEAK_PROBABILITY`.
    """
    grid, log_grid = pdf.grid, np.log1p(pdf.grid.clip(min=0))
    smoothed_density = np.array(
        [np.exp(-0.5 * ((log_grid - centre) / PEAK_SMOOTHING_BANDWIDTH) ** 2) @ pdf.density[0] for centre in log_grid]
    )
    padded = np.pad(smoothed_density / (1 + grid), 1)  # The kernel covers more points at a higher redshift.
    is_peak = (padded[1:-1] > padded[:-2]) & (padded[1:-1] >= padded[2:])
    peaks = grid[is_peak & ((grid < primary_interval[0]) | (grid > primary_interval[1]))]
    if not len(peaks):
        return None
    lower_bounds, upper_bounds = _compute_inlier_interval(peaks, boundary)
    lower_bounds = np.where(peaks > primary_interval[1], np.maximum(lower_bounds, primary_interval[1]), lower_bounds)
    upper_bounds = np.where(peaks < primary_interval[0], np.minimum(upper_bounds, primary_interval[0]), upper_bounds)
    probabilities = (pdf.cdf(upper_bounds[None]) - pdf.cdf(lower_bounds[None]))[0] * pdf.on_grid_probability[0]
    best_index = probabilities.argmax()
    return (
        (float(peaks[best_index]), float(probabilities[best_index]))
        if probabilities[best_index] >= MIN_SECOND_PEAK_PROBABILITY
        else None
    )
