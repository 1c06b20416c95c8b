"""The flat table: one row per galaxy, with its id, position, Rubin's redshift columns and the selection columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.estimators.refiner.population_blend import SPECTROSCOPIC_SUPPORT_COLUMN
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.ids import cast_column
from rail.afterburner.io.inputs import AlignedInputs, InputChunk, find_common_dtype
from rail.afterburner.io.positions import get_position_columns
from rail.afterburner.io.settings import Settings
from rail.afterburner.io.table_files import TABLE_FORMATS, check_fits_name, check_fits_text, write_table_file
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN
from rail.afterburner.training.preprocessor import CLASS_COLUMNS
from rail.afterburner.utils.arrays import Columns, make_row_slices
from rail.afterburner.utils.options import Options, option
from rail.afterburner.workflow.scored_sample import ScoredSample, open_bins

INTERVAL_QUANTILES = {"z_err68_low": 0.16, "z_err68_high": 0.84, "z_err95_low": 0.025, "z_err95_high": 0.975}
RUBIN_REDSHIFT_COLUMNS = {"z_mode": "zmode", "z_mean": "zmean", "z_median": "zmedian", "z_best": "zphot"}
"""The stage column name for each of Rubin's column names."""
SELECTION_COLUMNS = (
    "confidence",
    "selected",
    "tomo_bin_index",
    "bin_probability",
    *CLASS_COLUMNS,
    SPECTROSCOPIC_SUPPORT_COLUMN,
    SAMPLE_WEIGHT_COLUMN,
    "flags",
)


@dataclass(frozen=True, kw_only=True)
class TableOptions(Options):
    """Options for the columns of the flat table."""

    table_prefix: str = option("", "Prefix for the redshift and selection column names, such as `afterburner_`.")
    carry_columns: tuple[str, ...] = option(
        (), "Columns of the survey to copy into the table, after its id and position."
    )


@dataclass(frozen=True, kw_only=True)
class OutputFormatOptions(Options):
    """Options for the output files of a run."""

    table_format: str = option("parquet", "The format of the flat table.", choices=TABLE_FORMATS)
    without_pdfs: bool = option(False, "Write no PDFs, which are 90% of the output size. Other outputs are unaffected.")


def compute_credible_intervals(pdfs: Pdfs) -> Columns:
    """Compute the bounds of the central 68% and 95% credible intervals, named as in `INTERVAL_QUANTILES`.

    Parameters
    ----------
    pdfs
        The redshift PDFs.
    """
    return dict(
        zip(
            INTERVAL_QUANTILES,
            pdfs.compute_quantiles(tuple(INTERVAL_QUANTILES.values())).T.astype(np.float32),
            strict=True,
        )
    )


def build_photoz_columns(table: Columns, prefix: str = "") -> Columns:
    """Return the flat table's redshift and selection columns, omitting those that `table` lacks.

    The `CLASS_COLUMNS` are NaN instead.

    Parameters
    ----------
    table
        Columns with the names that the stages use.
    prefix
        The prefix of each output column name.
    """
    stage_names = RUBIN_REDSHIFT_COLUMNS | {name: name for name in INTERVAL_QUANTILES}
    columns = {
        name: table[stage_name].astype(np.float32) for name, stage_name in stage_names.items() if stage_name in table
    }
    table = {name: np.full(len(table["flags"]), np.nan, np.float32) for name in CLASS_COLUMNS} | table
    columns |= {name: table[name] for name in SELECTION_COLUMNS if name in table}
    return {prefix + name: values for name, values in columns.items()}


def resolve_carried_columns(inputs: AlignedInputs, settings: Settings, extra_columns: Sequence[str] = ()) -> list[str]:
    """Return the names of the survey columns that follow the id: the position, `extra_columns` and `carry_columns`.

    Parameters
    ----------
    inputs
        The survey catalogue.
    settings
        The run's options.
    extra_columns
        Survey columns to copy in addition to the position and `carry_columns`.
    """
    catalogue, options = inputs.catalogue, settings.get_options(TableOptions)
    for name in options.carry_columns:
        catalogue.require_column(name, "carry_columns")
    requested_names = [
        name if "[" in name else catalogue.resolve_column_name(name)
        for name in (*extra_columns, *options.carry_columns)
    ]
    names = [
        name
        for name in dict.fromkeys([*get_position_columns(catalogue, settings), *requested_names])
        if name != get_id_column_name(inputs)
    ]
    reserved_names = {
        (options.table_prefix + name).lower()
        for name in (*RUBIN_REDSHIFT_COLUMNS, *INTERVAL_QUANTILES, *SELECTION_COLUMNS)
    }
    for name in (name for name in (get_id_column_name(inputs), *names) if name.lower() in reserved_names):
        raise InputError(
            f"The table would have two columns {name!r}. Set table_prefix, or leave it out of carry_columns."
        )
    catalogue.read(names, 1, names)  # Raises for a vector-valued column.
    return names


def check_carried_columns(
    inputs: AlignedInputs, settings: Settings, extra_columns: Sequence[str] = ()
) -> dict[str, np.dtype[Any]]:
    """Raise `InputError` for a column name or value that the flat table's format cannot store.

    Parameters
    ----------
    inputs, settings, extra_columns
        As for `resolve_carried_columns`.

    Returns
    -------
    dict
        For each carried column, a dtype that can represent all its values.
    """
    catalogue = inputs.catalogue
    dtypes = {
        name: find_common_dtype(catalogue, name) for name in resolve_carried_columns(inputs, settings, extra_columns)
    }
    if settings.get_options(OutputFormatOptions).table_format == "fits":
        longest_output_name = settings.get_options(TableOptions).table_prefix + max(SELECTION_COLUMNS, key=len)
        for name, dtype in (
            dtypes | {get_id_column_name(inputs): inputs.id_dtype, longest_output_name: np.dtype(float)}
        ).items():
            check_fits_name(name)
            for chunk in (
                catalogue.iter_chunks([name], make_row_slices(len(catalogue)), [name]) if dtype.kind == "S" else ()
            ):
                check_fits_text(cast_column(chunk[name], dtype), f"Column {name!r} of {catalogue.label}")
    return dtypes


def get_id_column_name(inputs: AlignedInputs) -> str:
    """Return the name of the flat table's id column, which is its first.

    Parameters
    ----------
    inputs
        The survey catalogue.
    """
    return inputs.catalogue.resolve_column_name(inputs.id_column) if inputs.id_column else "object_id"


class FlatTable:
    """The flat table of one catalogue, built in chunks.

    Parameters
    ----------
    catalogue, pz, scores, settings
        As for `ScoredSample`.
    bins
        The output of `TomographicBinner`, or None.
    extra_columns
        Survey columns to copy in addition to the position and `carry_columns`.
    """

    def __init__(
        self, catalogue: Any, pz: Any, scores: Any, bins: Any, settings: Settings, extra_columns: Sequence[str] = ()
    ) -> None:
        self._sample = sample = ScoredSample(catalogue, pz, scores, settings)
        self._carried_dtypes = check_carried_columns(sample.inputs, settings, extra_columns)
        self._prefix = settings.get_options(TableOptions).table_prefix
        self._bins = None if bins is None else open_bins(bins)
        if self._bins is not None:
            AlignedInputs(self._bins, sample.ensemble, CatalogueOptions())

    def iterate_chunks(self) -> Iterator[Columns]:
        """Yield the table's rows in chunks."""
        sample, bins, row_slices = self._sample, self._bins, self._sample.chunk_slices
        stored_interval_names = [name for name in INTERVAL_QUANTILES if sample.ensemble.ancil.has_column(name)]
        model_column_names = list(
            filter(sample.ensemble.ancil.has_column, [*CLASS_COLUMNS, SPECTROSCOPIC_SUPPORT_COLUMN])
        )

        def add_pdf_columns(chunk: InputChunk, pdfs: Pdfs | None, table: Columns) -> tuple[InputChunk, Columns]:
            return chunk, table if pdfs is None else {"flags": pdfs.flags} | table | compute_credible_intervals(pdfs)

        chunk_iterators = (
            sample.map_chunks([], add_pdf_columns, with_pdfs=not stored_interval_names),
            sample.inputs.catalogue.iter_chunks(list(self._carried_dtypes), row_slices, list(self._carried_dtypes)),
            sample.ensemble.ancil.iter_chunks([*stored_interval_names, *model_column_names], row_slices),
            [{}] * len(row_slices)
            if bins is None
            else bins.iter_chunks(list(filter(bins.has_column, SELECTION_COLUMNS[2:4])), row_slices),
        )
        for (chunk, table), carried_columns, ancillary_columns, bin_columns in zip(*chunk_iterators, strict=True):
            carried_columns = {
                name: cast_column(values, self._carried_dtypes[name]) for name, values in carried_columns.items()
            }
            yield (
                {get_id_column_name(sample.inputs): chunk.ids}
                | carried_columns
                | build_photoz_columns(ancillary_columns | table | bin_columns, self._prefix)
            )

    def write(self, path: Path, table_format: str) -> None:
        """Write the table to a file.

        Parameters
        ----------
        path
            The output path.
        table_format
            One of `TABLE_FORMATS`.
        """
        write_table_file(path, self.iterate_chunks(), table_format, self._sample.ensemble.estimator_name)
