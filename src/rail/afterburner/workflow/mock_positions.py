"""Mock clustered positions, for testing the neighbour methods on a catalogue without positions."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from rail.afterburner.errors import InputError
from rail.afterburner.identity.hashing import draw_uniform_from_hashes, hash_table_rows
from rail.afterburner.io.conversion import CatalogueConversionTask
from rail.afterburner.io.inputs import InputChunk
from rail.afterburner.io.outputs import OutputWriter
from rail.afterburner.io.positions import PositionOptions
from rail.afterburner.io.settings import Settings
from rail.afterburner.training.training_set import is_valid_redshift
from rail.afterburner.utils.arrays import Array, Columns
from rail.afterburner.utils.options import MethodOptions, option
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.random_streams import RandomStream

MOCK_SHELL_THICKNESS = 0.002  # Thickness in ln(1 + z) of the shell in which a group's galaxies lie.


@dataclass(frozen=True, kw_only=True)
class MockOptions(MethodOptions):
    """Options for a square mock field on the equator. Catalogues with equal options have the same groups."""

    field_size: float = option(1.5, "Side of the field, in degrees.", within=(0.01, 20))
    groups_per_shell: int = option(8, "Groups in each shell of 0.002 in ln(1 + z).", within=(1, 10**9))
    group_radius: float = option(40.0, "Gaussian radius of a group, in arcseconds.", within=(0, 3600))
    clustered_fraction: float = option(0.6, "Fraction of the galaxies that are in groups.", within=(0, 1))


def generate_mock_positions(redshift: Array, hashes: Array, options: MockOptions) -> tuple[Array, Array]:
    """Return mock RA and Dec in degrees. Each position depends only on the galaxy's redshift and hash.

    Parameters
    ----------
    redshift
        The true redshifts, shape (n,). Galaxies with an invalid redshift are distributed uniformly.
    hashes
        The row hashes that seed each galaxy's random draws, shape (n,).
    options
        The field geometry, clustering parameters and seed.
    """
    hash_keys = options.create_rng(RandomStream.MOCK_POSITIONS).integers(2**63, size=8)
    uniform_draws, has_redshift = draw_uniform_from_hashes(hashes, hash_keys[:6]), is_valid_redshift(redshift)
    shell = (np.log1p(np.where(has_redshift, redshift, 0)) / MOCK_SHELL_THICKNESS).astype(np.uint64)
    group = shell * np.uint64(options.groups_per_shell) + (uniform_draws[:, 0] * options.groups_per_shell).astype(
        np.uint64
    )
    group_positions = (
        draw_uniform_from_hashes(group, hash_keys[6:])
        + ndtri(uniform_draws[:, 1:3]) * options.group_radius / 3600 / options.field_size
    )
    is_clustered = has_redshift & (uniform_draws[:, 3] < options.clustered_fraction)
    x, y = options.field_size * (np.where(is_clustered[:, None], group_positions, uniform_draws[:, 4:]) % 1 - 0.5).T
    return 180 + x, y


class MockPositionTask(CatalogueConversionTask):
    """A task that copies a catalogue and adds mock positions.

    Parameters
    ----------
    source
        A table or file with redshifts and without the columns `ra_col` and `dec_col`.
    settings
        The run's options.
    """

    def __init__(self, source: Any, settings: Settings) -> None:
        super().__init__(source, settings)
        catalogue, self._redshift_col = self.inputs.catalogue, self.inputs.options.redshift_col
        catalogue.require_column(self._redshift_col, "redshift_col")
        self.required_columns.append(self._redshift_col)
        self._options, self._position_options = settings.get_options(MockOptions), settings.get_options(PositionOptions)
        for name in filter(catalogue.has_column, vars(self._position_options).values()):
            raise InputError(f"{catalogue.label} has {name!r} already. Use its positions, or set ra_col and dec_col.")

    def process_chunk(self, chunk: InputChunk) -> Columns:
        columns = super().process_chunk(chunk)
        ra, dec = generate_mock_positions(columns[self._redshift_col], hash_table_rows(columns), self._options)
        position_columns = {
            self._position_options.ra_col: ra,
            self._position_options.dec_col: dec,
            "mock_position": np.ones(len(ra), bool),
        }
        return {"flags": np.zeros(len(ra), np.int32)} | columns | position_columns

    def finalize_output(self, output: OutputWriter) -> None:
        super().finalize_output(output)
        output.meta["positions"] = "mock"
        log.info("These positions are MOCK: results on them say nothing about a real sky.")
