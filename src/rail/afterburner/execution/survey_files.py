"""The validation of a survey's files, before any is predicted."""

from rail.afterburner.errors import InputError
from rail.afterburner.execution.executor import Executor
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.formats import check_same_id_column, open_catalogue
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs, validate_survey_columns
from rail.afterburner.io.hats import HatsFiles
from rail.afterburner.io.paths import CatalogueFiles
from rail.afterburner.io.settings import Settings
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.workflow.flat_table import OutputFormatOptions, check_carried_columns


class ValidatedSurveyFiles:
    """The files of a survey, each validated for the required columns and for the same id column as the first.

    Parameters
    ----------
    files
        The survey's input files.
    bands
        The photometry columns that the model requires.
    settings
        The options for reading the files and writing the results.
    executor
        Distributes the validation among the ranks.

    Attributes
    ----------
    settings
        The given settings, plus the position columns of a HATS catalogue. Every file is read with them.
    row_counts
        The row count of each file.
    has_generated_ids
        Whether row numbers serve as ids, because there is no id column.
    index_columns
        The spatial index column of a HATS catalogue, which its results also require.
    """

    def __init__(self, files: CatalogueFiles, bands: PhotometryOptions, settings: Settings, executor: Executor) -> None:
        self.files, self.index_columns = files, tuple[str, ...]()
        if isinstance(files, HatsFiles):
            if settings.get_options(OutputFormatOptions).table_format != "parquet":
                raise InputError(
                    "table_format must be parquet for a HATS input, because the output is a HATS catalogue too."
                )
            settings = settings | dict(zip(("ra_col", "dec_col"), files.position_columns, strict=True))
        self.settings = settings
        options, row_counts = settings.get_options(CatalogueOptions), {}
        first_catalogue = open_catalogue(files.paths[0], options)
        if isinstance(files, HatsFiles) and first_catalogue.has_column(files.index_column):
            self.index_columns = (files.index_column,)
        for file in executor.get_local_tasks(files.paths):
            catalogue = first_catalogue if file == files.paths[0] else open_catalogue(file, options)
            inputs = open_inputs(catalogue, settings)
            GalaxyReader.create_with_optional_positions(inputs, bands, settings)
            check_same_id_column(first_catalogue, catalogue, options)
            check_carried_columns(inputs, settings, self.index_columns)
            validate_survey_columns(catalogue, settings)
            row_counts[file] = len(inputs)
        self.row_counts = list(map(executor.gather_dicts(row_counts).__getitem__, files.paths))
        self.has_generated_ids = first_catalogue.find_id_column(options) is None
