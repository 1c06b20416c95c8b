"""Prediction into memory, which implements `Model.predict`."""

from dataclasses import replace
from typing import Any

from rail.afterburner.estimators.base import TrainedEstimator
from rail.afterburner.flags import Flag
from rail.afterburner.io.catalogue import to_floats
from rail.afterburner.io.inputs import InputChunk
from rail.afterburner.io.outputs import OutputWriter, decode_bytes
from rail.afterburner.io.positions import stack_positions
from rail.afterburner.io.settings import RunOptions, Settings
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.selection.bins import SURVEY_COLUMNS, BinOptions
from rail.afterburner.utils.arrays import Columns
from rail.afterburner.utils.progress import enable_stage_logging
from rail.afterburner.workflow.flat_table import get_id_column_name
from rail.afterburner.workflow.result import Prediction
from rail.afterburner.workflow.task import PredictionTask

RETAINED_FLUX_COLUMNS = ("<flux>", "<flux errors>")  # For `explain`. No catalogue uses these names.
RETAINED_FILE_COLUMN, RETAINED_SIZE_COLUMN = "<file key>", "<size>"


class _InMemoryPredictionTask(PredictionTask):
    """A prediction task whose output also retains each galaxy's position, fluxes and extra features."""

    def __init__(self, model: TrainedEstimator, survey: Any, settings: Settings, pz: Any, spec: Any) -> None:
        super().__init__(model, survey, settings, pz, spec)
        self.position_columns = self.reader.position_columns

    def process_chunk(self, chunk: InputChunk) -> Columns:
        galaxies = self.reader.decode_galaxies(chunk)
        retained_columns = dict(zip(RETAINED_FLUX_COLUMNS, (galaxies.flux, galaxies.flux_errors), strict=True))
        assert galaxies.file_keys is not None
        retained_columns[RETAINED_FILE_COLUMN] = galaxies.file_keys
        retained_columns |= {} if galaxies.sizes is None else {RETAINED_SIZE_COLUMN: galaxies.sizes}
        retained_columns |= {f"<feature {name}>": values for name, values in galaxies.extra_features.items()}
        retained_columns |= {f"<{name}>": to_floats(chunk.columns[name]) for name in self.position_columns}
        return self.predict_batch(chunk, galaxies) | retained_columns


def predict_in_memory(model: TrainedEstimator, survey: Any, settings: Settings, pz: Any, spec: Any) -> Prediction:
    """Apply a model to a catalogue and return the whole result in memory.

    Parameters
    ----------
    model
        The trained model.
    survey, pz, spec
        As for `Model.predict`.
    settings
        The user's options.
    """
    run_options, bin_options = settings.get_options(RunOptions), settings.get_options(BinOptions)
    with enable_stage_logging(model.kind, run_options.progress, run_options.logging_level):
        task = _InMemoryPredictionTask(model, survey, settings, pz.to_qp() if isinstance(pz, Prediction) else pz, spec)
        output = OutputWriter(None, len(task), task.grid, "")
        task.run(output)
    columns, inputs = {name: decode_bytes(values) for name, values in output.columns.items()}, task.inputs
    passthrough_columns = {get_id_column_name(inputs): columns["object_id"]}
    passthrough_columns |= {name: columns.pop(f"<{name}>") for name in task.position_columns}
    flux, flux_errors = map(columns.pop, RETAINED_FLUX_COLUMNS)
    positions = (
        stack_positions(*(passthrough_columns[name] for name in task.position_columns))
        if task.position_columns
        else None
    )
    galaxies = Galaxies(flux, flux_errors, output.columns["object_id"] if inputs.id_column else None, positions)
    feature_names = (name for name in model.bands.options.extra_features if f"<feature {name}>" in columns)
    features = {name: columns.pop(f"<feature {name}>") for name in feature_names}
    usable_mask, file_keys = ~Flag.EXCLUDED.is_set(columns["flags"]), columns.pop(RETAINED_FILE_COLUMN)
    sizes = columns.pop(RETAINED_SIZE_COLUMN, None)
    galaxies = replace(galaxies, extra_features=features, usable_mask=usable_mask, file_keys=file_keys, sizes=sizes)
    galaxies = replace(galaxies, survey_columns={name: columns[name] for name in SURVEY_COLUMNS if name in columns})
    result = Prediction(
        columns, task.grid, output.meta, passthrough_columns, bin_options, task.model, galaxies, task.domain_check
    )
    given_cut_options = {name: value for name, value in vars(task.cut_options).items() if value is not None}
    return result.select(**given_cut_options) if given_cut_options and "confidence" not in columns else result
