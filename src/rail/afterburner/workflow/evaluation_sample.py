"""Loading of the per-galaxy table from which the selection curves are computed."""

from collections.abc import Mapping
from typing import Any

from rail.afterburner.evaluation.curves import CURVE_COLUMNS, select_rows_with_redshifts
from rail.afterburner.io.inputs import InputChunk
from rail.afterburner.io.outputs import OutputWriter
from rail.afterburner.io.photometry_reader import PhotometryReader
from rail.afterburner.pdfs.gridded import Pdfs
from rail.afterburner.photometry.measurements import NO_COLUMN, PhotometryOptions
from rail.afterburner.utils.arrays import Columns, take_rows
from rail.afterburner.utils.progress import log
from rail.afterburner.workflow.scored_sample import ScoredSample


def create_magnitude_reader(sample: ScoredSample, defaults: Mapping[str, Any]) -> PhotometryReader | None:
    """Create a photometry reader for the reference band only.

    Parameters
    ----------
    sample
        The catalogue to read, with its settings.
    defaults
        RAIL's default `bands` and `ref_band`.

    Returns
    -------
    PhotometryReader or None
        None if the band is mapped to no column, or if its column is missing and the user did not set `ref_band`.
    """
    catalogue, user_options = sample.inputs.catalogue, dict(sample.settings.user_options)
    user_options = {
        name: value
        for name, value in user_options.items()
        if name not in ("flag_bands", "extinction", "extra_features")
    }
    user_options["ebv_col"] = NO_COLUMN  # The magnitude only labels an axis.
    bands = PhotometryOptions(bands=user_options.get("bands", defaults["bands"])).bands
    band = user_options.get(
        "ref_band", defaults["ref_band"] if defaults["ref_band"] in bands else bands[len(bands) // 2]
    )
    column = user_options.get("band_columns", {}).get(band, band)
    if not column or not ("ref_band" in user_options or catalogue.has_column(column)):
        log.info("There is no column %r, so there is no curve against magnitude. Set ref_band for one.", band)
        return None
    options = PhotometryOptions.from_mapping(user_options | {"bands": [band], "err_bands": [], "ref_band": band})
    return PhotometryReader(catalogue, options, user_options | {"band_columns": {band: column}})


def load_scored_galaxies(sample: ScoredSample, reader: PhotometryReader | None) -> Columns:
    """Load the `CURVE_COLUMNS` of all galaxies that have a true and a photometric redshift.

    The result is held in memory, because exact medians need all rows.

    Parameters
    ----------
    sample
        The catalogue with its PDFs and scores.
    reader
        The result of `create_magnitude_reader`. If None, there is no `magnitude` column.
    """
    redshift_col = sample.inputs.options.redshift_col

    def build_curve_columns(chunk: InputChunk, pdfs: Pdfs, table: Columns) -> Columns:
        table = sample.survey_columns.update_table(table, chunk.columns)
        if reader:
            table["magnitude"] = reader.decode_photometry(chunk.columns).magnitudes[:, 0]
        table = sample.add_truth_diagnostics(table, pdfs, chunk.columns[redshift_col])
        return select_rows_with_redshifts({name: values for name, values in table.items() if name in CURVE_COLUMNS})

    buffer, row_count = OutputWriter(None, len(sample), None, ""), 0
    column_names = [redshift_col, *sample.survey_columns.required_columns, *(reader.required_columns if reader else ())]
    for chunk_table in sample.map_chunks(column_names, build_curve_columns):
        buffer.write(slice(row_count, row_count + len(chunk_table["zphot"])), chunk_table)
        row_count += len(chunk_table["zphot"])
    sample.check_scored_count(row_count)
    return take_rows(buffer.columns, slice(row_count))
