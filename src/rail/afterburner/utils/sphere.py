"""Spherical coordinates."""

import numpy as np

from rail.afterburner.utils.arrays import Array

RADIANS_PER_ARCSEC = np.pi / 180 / 3600
FULL_SKY_SQUARE_DEGREES = 4 * np.pi * (180 / np.pi) ** 2


def to_unit_vectors(ra: Array, dec: Array) -> Array:
    """Convert sky coordinates to Cartesian unit vectors.

    Parameters
    ----------
    ra, dec
        The right ascension and declination in degrees, shape (rows,).

    Returns
    -------
    vectors
        Shape (rows, 3). A row is NaN if either coordinate is masked or NaN.
    """
    ra, dec = (np.radians(np.ma.filled(np.ma.asarray(angle, float), np.nan)) for angle in (ra, dec))
    return np.column_stack([np.cos(dec) * np.cos(ra), np.cos(dec) * np.sin(ra), np.sin(dec) + 0 * ra])
