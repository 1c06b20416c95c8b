"""The wavelength and redshift grids of the population, and the basis functions on them.

An SED is a vector: the mean f_ν in each rest-frame wavelength cell, followed by ∫ f_ν d ln λ of each emission line.
ζ is ln(1 + z), and wavelengths are in Å.
"""

import numpy as np

from rail.afterburner.utils.arrays import Array, build_interpolation_basis


def _build_piecewise_uniform_grid(boundaries: Array, steps: tuple[float, ...]) -> Array:
    segments = zip(boundaries[:-1], boundaries[1:], steps, strict=True)
    points = [np.linspace(start, stop, round((stop - start) / step), endpoint=False) for start, stop, step in segments]
    return np.concatenate([*points, boundaries[-1:]])


LOG_WAVELENGTH_EDGES = _build_piecewise_uniform_grid(np.log([600, 912, 3000, 7000, 90_000]), (0.03, 0.01, 0.006, 0.025))
CELL_WAVELENGTHS = np.exp((LOG_WAVELENGTH_EDGES[1:] + LOG_WAVELENGTH_EDGES[:-1]) / 2)

# Each group has one fitted strength. Its lines are {vacuum wavelength: flux relative to the first line}.
EMISSION_LINE_GROUPS = {
    "Lyα": {1215.7: 1.0},
    "[O II]": {3728.5: 1.0, 3869.9: 0.12},
    "Hβ": {4862.7: 1.0, 4341.7: 0.43, 4102.9: 0.22},
    "[O III]": {5008.2: 1.0, 4960.3: 0.34},
    "Hα": {6564.6: 1.0, 6725.0: 0.25, 9533.2: 0.12, 10833.0: 0.06, 12821.6: 0.06, 18756.0: 0.13},
}
LINE_WAVELENGTHS = np.array([next(iter(lines)) for lines in EMISSION_LINE_GROUPS.values()])
SED_WAVELENGTHS = np.append(CELL_WAVELENGTHS, LINE_WAVELENGTHS)
IS_LINE = np.arange(len(SED_WAVELENGTHS)) >= len(CELL_WAVELENGTHS)

# fmt: off
CONTINUUM_KNOTS = np.array([
    800, 1000, 1200, 1350, 1550, 1850, 2175, 2500, 2800, 3100, 3400, 3650, 3850, 4050, 4300, 4650, 5050, 5500, 6100,
    6800, 7700, 9000, 11_000, 13_500, 16_500, 22_000, 30_000, 45_000,
])
# fmt: on
# The change of ln SED for each coefficient: one per continuum knot, which the lines follow, and one per line group.
SED_BASIS = np.vstack(
    [
        build_interpolation_basis(np.log(SED_WAVELENGTHS), np.log(CONTINUUM_KNOTS)),
        np.eye(len(SED_WAVELENGTHS), dtype=np.float32)[IS_LINE],
    ]
)
_IS_IN_LUMINOSITY_BAND = (SED_WAVELENGTHS > 4250) & (SED_WAVELENGTHS < 5200) & ~IS_LINE
LUMINOSITY_BAND_WEIGHTS = (_IS_IN_LUMINOSITY_BAND / _IS_IN_LUMINOSITY_BAND.sum()).astype(np.float32)

ZETA_EDGES = _build_piecewise_uniform_grid(np.array([0, 1.024, 2.56]), (0.008, 0.016))
ZETA_NODES = ((ZETA_EDGES[1:] + ZETA_EDGES[:-1]) / 2).astype(np.float32)
LOG_ZETA_WIDTHS = np.log(np.diff(ZETA_EDGES), dtype=np.float32)
ZETA_DERIVATIVE_MATRIX = np.array(np.gradient(np.eye(len(ZETA_NODES)), ZETA_NODES, axis=0), np.float32)

EVOLUTION_KNOTS = np.array([0, 0.2, 0.45, 0.7, 0.95, 1.25, 1.6, 2.0, 2.56])
EVOLUTION_BASIS = build_interpolation_basis(ZETA_NODES, EVOLUTION_KNOTS)
SELECTION_BASIS = build_interpolation_basis(ZETA_NODES, np.append(np.arange(0, 1.45, 0.1), (1.6, 1.8, 2.1, 2.56)))
REDSHIFT_BIAS_BASIS = np.vstack([np.ones_like(ZETA_NODES), SELECTION_BASIS])  # A constant, and departures from it.

HUBBLE_DISTANCE, MATTER_DENSITY = 4283.0, 0.3  # In Mpc, for h = 0.7. The fitted evolution absorbs any other cosmology.


def _compute_distance_terms() -> tuple[Array, Array]:
    """Return the distance modulus for f_ν, and ln dV/dζ, at `ZETA_NODES` in a flat ΛCDM cosmology."""
    zeta, step = np.linspace(0, ZETA_EDGES[-1], 5000, retstep=True)
    derivative = HUBBLE_DISTANCE * np.exp(zeta) / np.sqrt(MATTER_DENSITY * np.exp(3 * zeta) + 1 - MATTER_DENSITY)
    distance = np.interp(ZETA_NODES, zeta, step * (np.cumsum(derivative) - derivative))
    modulus = 25 + 5 * np.log10(distance) + 2.5 * ZETA_NODES / np.log(10)
    log_volume = np.log(distance**2 * np.interp(ZETA_NODES, zeta, derivative) / HUBBLE_DISTANCE**3)
    return modulus.astype(np.float32), log_volume.astype(np.float32)


DISTANCE_MODULI, LOG_VOLUMES = _compute_distance_terms()


def find_interpolation_nodes(zeta: Array) -> tuple[Array, Array]:
    """Return the index of the node below each ζ, and the weight of the next node in a linear interpolation.

    Parameters
    ----------
    zeta
        Values of ln(1 + z). Those beyond the grid get its first or last node.
    """
    positions = np.interp(zeta, ZETA_NODES, np.arange(len(ZETA_NODES)))
    indices = np.minimum(positions.astype(np.int32), len(ZETA_NODES) - 2)
    return indices, (positions - indices).astype(np.float32)
