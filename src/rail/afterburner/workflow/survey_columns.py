"""Application of `sample_weight_col`, `bin_col` and `usable_if` to the scores or bins that an evaluator reads."""

import numpy as np

from rail.afterburner.flags import Flag
from rail.afterburner.io.catalogue import Catalogue
from rail.afterburner.io.galaxy_reader import decode_survey_columns, validate_survey_columns
from rail.afterburner.io.row_filters import apply_row_filter
from rail.afterburner.io.settings import Settings, SurveyColumnOptions
from rail.afterburner.selection.bins import UNASSIGNED_BIN_INDEX
from rail.afterburner.utils.arrays import Columns

EXCLUDED_ROW_VALUES = {"confidence": 0.0, "selected": False, "tomo_bin_index": UNASSIGNED_BIN_INDEX}


class SurveyColumnReader:
    """A reader of the catalogue columns that `sample_weight_col`, `bin_col` and `usable_if` name.

    Parameters
    ----------
    catalogue
        The survey. `InputError` is raised if it lacks one of these columns, or has an invalid weight.
    settings
        The source of the `SurveyColumnOptions`.

    Attributes
    ----------
    required_columns
        The catalogue columns that `update_table` needs.
    """

    def __init__(self, catalogue: Catalogue, settings: Settings) -> None:
        self._options = settings.get_options(SurveyColumnOptions)
        self._row_filter = self._options.usable_if or {}
        for name in self._row_filter:
            catalogue.require_column(name, "usable_if")
        self.required_columns = [*validate_survey_columns(catalogue, settings), *self._row_filter]

    def update_table(self, table: Columns, catalogue_columns: Columns) -> Columns:
        """Return `table` as if its rows had been predicted with these options.

        The catalogue's weights replace any stored `sample_weight`. A row that fails `usable_if` is flagged `EXCLUDED`,
        and gets the `EXCLUDED_ROW_VALUES`.

        Parameters
        ----------
        table
            One chunk of the scores or the bins.
        catalogue_columns
            The `required_columns` of the same rows.
        """
        table = table | decode_survey_columns(catalogue_columns, self._options)
        if self._row_filter:
            is_usable = apply_row_filter("usable_if", self._row_filter, catalogue_columns)
            for name in EXCLUDED_ROW_VALUES.keys() & table.keys():
                table[name] = np.where(is_usable, table[name], EXCLUDED_ROW_VALUES[name])
            if "flags" in table:
                table["flags"] = table["flags"] | Flag.EXCLUDED.to_bitmask(~is_usable)
        return table
