"""Stages that prepare catalogues for other RAIL estimators, which read only RAIL's HDF5 layout."""

import math
from collections.abc import Mapping
from typing import Any

import yaml
from rail.core.common_params import SHARED_PARAMS
from rail.core.data import DataHandle, Hdf5Handle, TableHandle

from rail.afterburner.errors import InputError
from rail.afterburner.io.conversion import CatalogueConversionTask
from rail.afterburner.io.positions import PositionOptions
from rail.afterburner.io.settings import SurveyColumnOptions
from rail.afterburner.io.training_reader import SecureRedshiftRows
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.stages.config import read_config_blocks
from rail.afterburner.stages.output_writers import write_rows, write_table
from rail.afterburner.stages.stage import Stage
from rail.afterburner.training.group_split import SplitOptions, compute_estimator_split_mask
from rail.afterburner.utils.arrays import take_rows

EXAMPLE_MAG_LIMIT = 28.0


class CatalogueConverter(Stage):
    """Convert a catalogue from any supported format to RAIL's HDF5 layout, dropping text and vector columns."""

    name = "CatalogueConverter"
    entrypoint_function = "create"
    interactive_function = "catalogue_converter"
    option_groups = (SurveyColumnOptions,)
    inputs = [("input", TableHandle)]
    outputs = [("output", Hdf5Handle)]

    def create(self, input_data: Any, **kwargs: Any) -> DataHandle:
        """Convert the catalogue.

        Parameters
        ----------
        input_data : TableLike
            A catalogue, or its path.

        Returns
        -------
        Hdf5Handle
            Its numeric columns and ids.
        """
        return self.run_entry_point({"input": input_data}, kwargs)

    def prepare_task(self) -> CatalogueConversionTask:
        return CatalogueConversionTask(self.get_input_source("input"), self.settings)

    def run_task(self, task: CatalogueConversionTask) -> None:
        write_rows(self, task, as_catalogue=True)


class TrainingSplitter(Stage):
    """Split a training set in two, so that the afterburners are trained on galaxies held out from the estimator."""

    name = "TrainingSplitter"
    entrypoint_function = "split"
    interactive_function = "training_splitter"
    option_groups = (SplitOptions, PositionOptions)
    overriding_groups = (PhotometryOptions,)
    inputs = [("input", TableHandle)]
    outputs = [("estimator_set", Hdf5Handle), ("afterburner_set", Hdf5Handle)]

    def split(self, input_data: Any, **kwargs: Any) -> dict[str, DataHandle]:
        """Split the rows that have a secure redshift. The rows of one galaxy, and of one source_id, stay together.

        Parameters
        ----------
        input_data : TableLike
            The training catalogue, or its path.

        Returns
        -------
        dict
            The catalogues estimator_set and afterburner_set.
        """
        self.run_entry_point({"input": input_data}, kwargs)
        return {tag: self.get_handle(tag) for tag in self.output_tags()}

    def read_config(self, args: Mapping[str, Any]) -> None:
        super().read_config(args)
        # ceci constructs the estimator next, and it would report only one missing option at a time.
        if "bands" in self.global_option_names:
            _check_estimator_options(self.settings.user_options["bands"], read_config_blocks(args))

    def prepare_task(self) -> SecureRedshiftRows:
        return SecureRedshiftRows(self.get_input_source("input"), self.settings)

    def run_task(self, task: SecureRedshiftRows) -> None:
        bands = PhotometryOptions(bands=self.settings.user_options.get("bands", self.config.bands)).bands
        estimator_mask = compute_estimator_split_mask(
            task.columns, bands, task.group_labels, self.settings.get_options(SplitOptions)
        )
        for tag, row_mask in zip(self.output_tags(), (estimator_mask, ~estimator_mask), strict=True):
            write_table(self, tag, take_rows(task.columns, row_mask), task.units, **task.meta)


def _check_estimator_options(global_bands: Any, blocks: Mapping[str, Any]) -> None:
    """Raise `InputError` if `global_bands` require a `ref_band` or `mag_limits` that none of the `blocks` sets."""
    bands = PhotometryOptions(bands=global_bands).bands
    example_values: dict[str, Any] = {}
    if SHARED_PARAMS["ref_band"] not in bands:
        example_values["ref_band"] = bands[len(bands) // 2]
    if not set(bands) <= set(SHARED_PARAMS["mag_limits"]):
        example_values["mag_limits"] = dict.fromkeys(bands, EXAMPLE_MAG_LIMIT)
    configured_names = {name for block in blocks.values() if isinstance(block, Mapping) for name in block}
    if missing_options := {name: value for name, value in example_values.items() if name not in configured_names}:
        example_yaml = yaml.safe_dump(missing_options, default_flow_style=None, sort_keys=False, width=math.inf)
        raise InputError(
            f"With these bands, RAIL's estimators also need {' and '.join(missing_options)}. Add them to the "
            f"global block, with your survey's best band and 1σ depths, in this form:\n{example_yaml}"
        )
