"""Build a job's training set by cross-matching a list of spectra to photometry."""

from pathlib import Path
from typing import Any

from rail.afterburner.errors import InputError
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.outputs import open_output
from rail.afterburner.io.settings import Settings, SurveyColumnOptions
from rail.afterburner.io.table_files import write_table_file
from rail.afterburner.workflow.cross_match import cross_match_catalogues

MATCHED_TRAINING_FILE, MATCH_OUTCOMES_FILE = "training.hdf5", "matches.parquet"


def write_matches(photometry: Any, redshifts: Path, settings: Settings, output_directory: Path) -> Path:
    """Cross-match spectra to photometry, and write the training set and each spectrum's match outcome.

    Parameters
    ----------
    photometry
        The photometric catalogue: the path of `--train`, or else the survey's path or files.
    redshifts
        The path of the list of spectra.
    settings
        The catalogue, photometry and match options.
    output_directory
        The directory for `MATCHED_TRAINING_FILE` and `MATCH_OUTCOMES_FILE`.

    Returns
    -------
    Path
        The training set's file.
    """
    survey_options = settings.get_options(SurveyColumnOptions)
    if survey_options.band_columns or survey_options.for_survey:
        raise InputError(
            "With --redshifts and no --train, the survey is also the training photometry. Describe it with the "
            "general options, such as --bands and --unit, and not with --band-columns or --for-survey."
        )
    matches = cross_match_catalogues(photometry, redshifts, settings.to_training_settings())
    table, group = matches.table, settings.get_options(CatalogueOptions).hdf5_groupname
    with open_output(output_directory / MATCHED_TRAINING_FILE, len(next(iter(table.values()))), group=group) as output:
        output.write_all_rows(table, table.units)
    write_table_file(output_directory / MATCH_OUTCOMES_FILE, [matches.outcomes], "parquet")
    return output_directory / MATCHED_TRAINING_FILE
