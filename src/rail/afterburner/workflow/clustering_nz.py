"""The reading of the catalogues for clustering redshifts, and the result that users hold."""

import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from rail.afterburner.clustering.correlation import CrossCorrelations, find_usable_slices
from rail.afterburner.clustering.estimate import ClusteringEstimate
from rail.afterburner.clustering.options import ClusteringOptions
from rail.afterburner.clustering.pair_counts import (
    MIN_REFERENCE_REDSHIFT,
    AnnulusCentres,
    PairCounts,
    count_randoms,
)
from rail.afterburner.errors import InputError
from rail.afterburner.estimators.neighbours.sharpener import TrainedSharpener
from rail.afterburner.io.catalogue import ESTIMATOR_ATTRIBUTE, Catalogue, CatalogueOptions, to_floats
from rail.afterburner.io.formats import open_catalogue
from rail.afterburner.io.galaxy_reader import to_weights
from rail.afterburner.io.outputs import open_output, write_atomically
from rail.afterburner.io.positions import check_position_columns, select_position_columns, stack_positions
from rail.afterburner.io.settings import Settings, SurveyColumnOptions
from rail.afterburner.nz.result import NzEstimate
from rail.afterburner.selection.bins import to_bin_indices
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN
from rail.afterburner.training.training_set import is_valid_redshift
from rail.afterburner.utils.arrays import Array, Columns, iterate_slices, make_row_slices
from rail.afterburner.utils.options import Options, option
from rail.afterburner.utils.progress import log
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.workflow.flat_table import TableOptions
from rail.afterburner.workflow.nz_result import NZ_FILE_SUFFIXES, Nz

PAIR_COUNT_ROWS_PER_CHUNK = 1_000_000  # Each chunk is searched for every centre, and takes about 150 MB.
CLUSTERING_FILE, CONSTRAINED_NZ_NAME = "clustering.hdf5", "nz_constrained"
CLUSTERING_FILE_NAMES = (CLUSTERING_FILE, *(CONSTRAINED_NZ_NAME + suffix for suffix in NZ_FILE_SUFFIXES.values()))


@dataclass(frozen=True, kw_only=True)
class ReferenceFileOptions(Options):
    """The files with which a run checks its n(z) by clustering redshifts."""

    reference: str | None = option(None, "A catalogue of spectroscopic references that overlaps the survey.")
    randoms: str | None = option(None, "A catalogue of random positions in the references' footprint.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.randoms and not self.reference:
            raise InputError("Option randoms has no effect without reference.")


@dataclass(frozen=True, eq=False, repr=False)
class ClusteringNz(ClusteringEstimate):
    """Each bin's clustering redshifts, the test of the photometric n(z), and the two combined.

    Attributes
    ----------
    mean, mean_error, covariance
        The clustering estimate of the mean redshifts. A bin without one holds NaN.
    slice_edges, density, density_covariance
        The references' redshift slices, as (slices, 2), the measured n(z) in them, and its jackknife covariance.
    p_value, is_consistent
        The test of the photometric means.
    constrained_nz
        The photometric n(z), updated by the clustering means, or None if no n(z) was given.
    """

    constrained_nz: Nz | None = None

    def write(self, output_directory: str | os.PathLike[str]) -> None:
        """Write clustering.hdf5, and the constrained n(z) in every format, as nz_constrained.hdf5 and so on.

        Parameters
        ----------
        output_directory
            The output directory.
        """
        columns, meta = self.build_table()
        with write_atomically(Path(output_directory) / CLUSTERING_FILE) as path, open_output(path, len(self)) as output:
            output.write_all_rows(columns)
            output.meta |= meta
        if self.constrained_nz is not None:
            self.constrained_nz.write(output_directory, CONSTRAINED_NZ_NAME)

    def build_table(self) -> tuple[Columns, dict[str, Any]]:
        """Return the columns of clustering.hdf5, with one row for each bin, and its attributes."""
        arrays = {
            "mean_covariance": self.covariance,
            "density": self.density,
            "density_covariance": self.density_covariance,
        }
        meta = {"slice_edges": self.slice_edges, "p_value": self.p_value, "reference_count": self.reference_count}
        return self._build_summary_table() | arrays, meta | {"problems": "\n".join(self.problems)}


class ClusteringReference:
    """A validated reference catalogue with its randoms, which counts pairs with each part of a survey.

    Parameters
    ----------
    reference, randoms
        The catalogues, each a file or in memory. `randoms` may be None.
    settings
        The user's options. Those of the catalogue layout and the positions apply only to the survey's flat table.
    """

    def __init__(self, reference: Any, randoms: Any, settings: Settings) -> None:
        self._settings, self._options = settings, settings.get_options(ClusteringOptions)
        references = self._read_points(reference, "reference", None)
        max_random_count = 2 * count_randoms(len(references))
        random_points = None if randoms is None else self._read_points(randoms, "randoms", max_random_count)
        self._centres = AnnulusCentres.from_catalogues(references, random_points, self._options)

    @classmethod
    def from_survey_settings(cls, reference: Any, randoms: Any, survey: Catalogue, settings: Settings) -> Self:
        """Open the references for the flat table that a run will write, and check that the survey overlaps them.

        Parameters
        ----------
        reference, randoms
            As for the constructor.
        survey
            The survey's catalogue, as `open_inputs` returns it.
        settings
            The options with which the survey is read and its flat table is written.
        """
        names = check_position_columns(survey, settings)
        retained_names = (*ClusteringOptions.get_field_types(), "table_prefix")
        options = {name: value for name, value in settings.user_options.items() if name in retained_names}
        clustering = cls(reference, randoms, Settings(options | {"ra_col": names[0], "dec_col": names[1]}))
        is_inside = np.zeros(len(clustering._centres.radii), bool)
        for chunk in survey.iter_chunks(names, list(iterate_slices(len(survey), PAIR_COUNT_ROWS_PER_CHUNK))):
            positions = stack_positions(*(chunk[name] for name in names))
            positions = positions[np.isfinite(positions[:, 0])]
            zeros = np.zeros(len(positions), int)
            is_inside[clustering._centres.count_pairs(positions, zeros, zeros).centre_indices] = True
            if is_inside.mean() > 0.5:
                break
        find_usable_slices(clustering._centres, np.flatnonzero(is_inside))
        return clustering

    def open_table(self, source: Any) -> tuple[Catalogue, list[str]]:
        """Open a flat table, and return it with the names of its RA, Dec, bin and any weight column.

        Parameters
        ----------
        source
            The table, or one of its files or partitions.
        """
        settings = self._settings
        table = open_catalogue(source, settings.get_options(CatalogueOptions), "survey")
        check_estimator_is_independent(table.meta.get(ESTIMATOR_ATTRIBUTE), table.label)
        select_position_columns(table, settings)
        prefix, options = settings.get_options(TableOptions).table_prefix, settings.get_options(SurveyColumnOptions)
        bin_col = options.bin_col or f"{prefix}tomo_bin_index"
        table.require_column(bin_col, "bin_col or table_prefix")
        weight_col = options.sample_weight_col or next(filter(table.has_column, [prefix + SAMPLE_WEIGHT_COLUMN]), None)
        if weight_col:
            table.require_column(weight_col, "sample_weight_col")
        return table, [*check_position_columns(table, settings), bin_col, *filter(None, [weight_col])]

    def count_pairs(self, source: Any) -> PairCounts:
        """Count the pairs with one part of a survey, in constant memory.

        Parameters
        ----------
        source
            As for `open_table`.
        """
        table, names = self.open_table(source)

        def count_chunk_pairs(chunk: Columns) -> PairCounts:
            positions = stack_positions(chunk[names[0]], chunk[names[1]])
            bin_indices = to_bin_indices(to_floats(chunk[names[2]]), f"Column {names[2]!r} of {table.label}")
            weights = to_weights(chunk[names[3]]) if len(names) > 3 else np.ones(len(positions))
            rows = (bin_indices >= 0) & np.isfinite(positions[:, 0] + weights)
            return self._centres.count_pairs(positions[rows], bin_indices[rows], weights[rows])

        chunks = table.iter_chunks(names, list(iterate_slices(len(table), PAIR_COUNT_ROWS_PER_CHUNK)))
        return functools.reduce(lambda *parts: PairCounts.merge(list(parts)), map(count_chunk_pairs, chunks))

    def estimate_nz(self, parts: list[PairCounts], nz: NzEstimate | None) -> ClusteringNz:
        """Merge the counts of a survey's parts, fit each bin, and log the results.

        Parameters
        ----------
        parts
            The results of `count_pairs`.
        nz
            The photometric n(z) of the same bins, or None.
        """
        if nz is not None:
            parts = [*parts, PairCounts(np.empty(0, int), np.empty((0, len(nz))))]
        counts = PairCounts.merge(parts)
        if nz is not None and counts.densities.shape[1] > len(nz):
            raise InputError(f"The flat table has {counts.densities.shape[1]} bins, but its n(z) has {len(nz)}.")
        estimate = ClusteringEstimate.from_correlations(CrossCorrelations.from_pair_counts(self._centres, counts), nz)
        rng = self._options.create_rng(RandomStream.CLUSTERING_REALIZATIONS)
        for problem in estimate.problems:
            log.warning("%s", problem)
        if nz is None:
            return ClusteringNz(**vars(estimate))
        (log.warning if estimate.is_consistent is False else log.info)("%s", estimate.describe_agreement())
        return ClusteringNz(**vars(estimate), constrained_nz=Nz(**vars(estimate.constrain_nz(rng))))

    def _read_points(self, source: Any, tag: str, max_count: int | None) -> Array:
        """Read the usable RA, Dec, redshift and weight, as (rows, 4). Randoms are thinned to about `max_count`."""
        options, is_reference = self._options, max_count is None
        catalogue, position_settings = open_catalogue(source, CatalogueOptions(), tag), Settings({})
        select_position_columns(catalogue, position_settings)
        if not catalogue.position_columns:
            select_position_columns(catalogue, position_settings := self._settings)
        position_columns = check_position_columns(catalogue, position_settings)
        named_columns = {"reference_redshift_col": options.reference_redshift_col}
        named_columns |= {"reference_weight_col": options.reference_weight_col} if options.reference_weight_col else {}
        for option_name, name in named_columns.items() if is_reference else ():
            catalogue.require_column(name, option_name)
        names, points = [*position_columns, *filter(catalogue.has_column, named_columns.values())], []
        rng, fraction = (
            options.create_rng(RandomStream.CLUSTERING_RANDOMS, 1),
            (max_count or np.inf) / max(len(catalogue), 1),
        )
        unusable_count = 0
        for chunk in catalogue.iter_chunks(names, make_row_slices(len(catalogue))):
            positions = stack_positions(*(chunk[name] for name in position_columns))
            redshifts = to_floats(chunk.get(options.reference_redshift_col, np.full(len(positions), np.nan)))
            weights = to_weights(chunk.get(options.reference_weight_col or "", np.ones(len(positions))))
            is_usable = np.isfinite(positions[:, 0] + weights) & (weights > 0)
            if options.reference_redshift_col in chunk:
                is_usable &= is_valid_redshift(redshifts) & (redshifts >= MIN_REFERENCE_REDSHIFT)
            unusable_count += int(np.count_nonzero(~is_usable))
            is_usable &= rng.random(len(positions)) < fraction
            points.append(np.column_stack([positions, redshifts, weights])[is_usable])
        requirements = f"a position, a positive weight and a redshift of at least {MIN_REFERENCE_REDSHIFT}"
        if not sum(map(len, points)):
            raise InputError(f"No row of {catalogue.label} has {requirements}.")
        if unusable_count:
            log.warning("Left out %s rows of %s: each needs %s.", f"{unusable_count:,}", catalogue.label, requirements)
        return np.vstack(points)


def check_estimator_is_independent(estimator_name: str | None, label: str) -> None:
    """Raise `InputError` for the Sharpener's results, whose bins depend on the positions of spectra.

    Parameters
    ----------
    estimator_name
        The estimator of the PDFs, if it is known.
    label
        The input's name in the message.
    """
    if estimator_name == TrainedSharpener.kind:
        raise InputError(
            f"The redshifts in {label} are the Sharpener's, which takes them from spectroscopic neighbours, so their "
            "clustering with spectra is no independent test. Use the results from before the Sharpener."
        )
