"""A plain Fisher forecast from pyccl's `angular_cl`, with an explicit data vector and covariance."""

import itertools

import numpy as np
import pyccl

from rail.afterburner.cosmology.forecast import COSMOLOGY_PRIOR_WIDTHS
from rail.afterburner.cosmology.limber import DERIVATIVE_STEPS, FIDUCIAL_COSMOLOGY


def compute_plain_forecast(grid, density, number_densities, shift_covariance, area, probes="both", band_count=30):
    """Return σ(S8) and the figure of merit with the error of n(z), for the default analysis options."""
    bin_count, edges = len(density), np.geomspace(20, 3000, band_count + 1)
    fiducial = FIDUCIAL_COSMOLOGY | {"amplitude": 1.0, "slope": 0.0}
    fiducial |= {f"bias_{index}": 1.0 for index in range(bin_count)} | {
        f"shift_{index}": 0.0 for index in range(bin_count)
    }
    cosmologies = {}

    def get_cosmology(values):
        key = tuple(values[name] for name in FIDUCIAL_COSMOLOGY)
        if key not in cosmologies:
            parameters = {name: values[name] for name in FIDUCIAL_COSMOLOGY if name != "Omega_m"}
            omega_c = values["Omega_m"] - values["Omega_b"]
            # With the default step of 0.025, the noise of the Limber integral changes the figure of merit by 1%.
            pyccl.spline_params.DLOGK_INTEGRATION = 0.008
            cosmologies[key] = pyccl.Cosmology(Omega_c=omega_c, transfer_function="eisenstein_hu", **parameters)
            pyccl.spline_params.reload()
        return cosmologies[key]

    means = np.trapezoid(density * grid, grid) / np.trapezoid(density, grid)
    max_multipoles = np.append(
        np.full(bin_count, 3000), 0.2 * get_cosmology(fiducial).comoving_radial_distance(1 / (1 + means))
    )
    edges = np.union1d(edges, max_multipoles.clip(20, 3000))
    multipoles = np.sqrt(edges[1:] * edges[:-1])
    tracer_indices = {
        "both": range(2 * bin_count),
        "lensing": range(bin_count),
        "clustering": range(bin_count, 2 * bin_count),
    }
    pairs = list(itertools.combinations_with_replacement(tracer_indices[probes], 2))

    def compute_spectra(**changes):
        values = {name: value + changes.get(name, 0) for name, value in fiducial.items()}
        cosmology, alignment = get_cosmology(values), values["amplitude"] * ((1 + grid) / 1.62) ** values["slope"]
        shifted = [np.interp(grid - values[f"shift_{index}"], grid, row, 0, 0) for index, row in enumerate(density)]
        tracers = [pyccl.WeakLensingTracer(cosmology, dndz=(grid, row), ia_bias=(grid, alignment)) for row in shifted]
        tracers += [
            pyccl.NumberCountsTracer(
                cosmology, has_rsd=False, dndz=(grid, row), bias=(grid, values[f"bias_{index}"] * (1 + 0.84 * grid))
            )
            for index, row in enumerate(shifted)
        ]
        return np.array(
            [
                pyccl.angular_cl(cosmology, tracers[i], tracers[j], multipoles, limber_integration_method="spline")
                for i, j in pairs
            ]
        ).T

    steps = dict.fromkeys(fiducial, 0.005) | DERIVATIVE_STEPS
    derivatives = np.array(
        [
            (compute_spectra(**{name: step}) - compute_spectra(**{name: -step})) / (2 * step)
            for name, step in steps.items()
        ]
    )
    noise = np.append(0.26**2 / number_densities, 1 / number_densities) * (np.pi / 180 / 60) ** 2
    fisher_matrix = np.zeros((len(steps), len(steps)))
    for band, spectra in enumerate(compute_spectra()):
        observed = np.diag(noise)
        for (i, j), value in zip(pairs, spectra, strict=True):
            observed[i, j] = observed[j, i] = observed[i, j] + value
        used = [index for index, (i, j) in enumerate(pairs) if multipoles[band] < min(max_multipoles[[i, j]])]
        covariance = [
            [observed[i, k] * observed[j, m] + observed[i, m] * observed[j, k] for k, m in (pairs[b] for b in used)]
            for i, j in (pairs[a] for a in used)
        ]
        if used:
            mode_count, rows = (edges[band + 1] ** 2 - edges[band] ** 2) * area / 41252.96, derivatives[:, band, used]
            fisher_matrix += mode_count * rows @ np.linalg.solve(covariance, rows.T)
    widths = [*COSMOLOGY_PRIOR_WIDTHS.values(), 3, 3, *[1] * bin_count]
    fisher_matrix[: len(widths), : len(widths)] += np.diag(np.array(widths, float) ** -2)
    fisher_matrix[len(widths) :, len(widths) :] += np.linalg.inv(shift_covariance)
    lcdm = np.linalg.inv(np.delete(np.delete(fisher_matrix, [2, 3], 0), [2, 3], 1))[:2, :2]
    gradient = np.sqrt(0.315 / 0.3) * np.array([0.83 / (2 * 0.315), 1])
    return np.sqrt(gradient @ lcdm @ gradient), np.linalg.det(np.linalg.inv(fisher_matrix)[2:4, 2:4]) ** -0.5
