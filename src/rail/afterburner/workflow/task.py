"""Chunked prediction on a catalogue. The stages, the command and `predict` differ only in the output destination."""

import contextlib
import logging
from pathlib import Path
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.estimators.base import PredictionBatch, TrainedEstimator
from rail.afterburner.estimators.chain import TrainedChain
from rail.afterburner.flags import Flag
from rail.afterburner.io.catalogue import ESTIMATOR_ATTRIBUTE, CatalogueOptions, to_floats
from rail.afterburner.io.ensembles import EnsembleReader
from rail.afterburner.io.formats import open_catalogue
from rail.afterburner.io.galaxy_reader import GalaxyReader, open_inputs, validate_survey_columns
from rail.afterburner.io.hdf5 import open_hdf5
from rail.afterburner.io.inputs import InputChunk
from rail.afterburner.io.outputs import OutputWriter, open_output, write_atomically
from rail.afterburner.io.positions import report_missing_positions
from rail.afterburner.io.settings import Settings
from rail.afterburner.io.streaming import DEFAULT_CELLS_PER_ROW, RowTask
from rail.afterburner.pdfs.encoder import PdfColumnEncoder
from rail.afterburner.pdfs.shape_statistics import SHAPE_STATISTIC_DESCRIPTIONS, SHAPE_TEST_SAMPLE_ROWS
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.selection.bins import SURVEY_COLUMNS, BinOptions, check_no_bin_options
from rail.afterburner.selection.marking import fill_selected_column, scan_scores
from rail.afterburner.training.preprocessor import CLASS_COLUMNS
from rail.afterburner.utils.arrays import Columns, make_row_slices
from rail.afterburner.utils.progress import log
from rail.afterburner.workflow.domain_check import DomainCheckResult, check_survey_domain
from rail.afterburner.workflow.model_settings import apply_zero_point_settings, create_pdf_encoder, get_cut_options
from rail.afterburner.workflow.summary import select_galaxies

NNC_SCORE_COLUMNS = ("confidence", "zphot", "cell", "selected")  # The columns that the NNC adds to the chain's PDFs.
STUDENT_CELLS_PER_ROW = 80
SCORE_FILE_COLUMNS = ("object_id", "flags", *NNC_SCORE_COLUMNS, *CLASS_COLUMNS, *SURVEY_COLUMNS)


class PredictionTask(RowTask):
    """A prediction on one catalogue, whose inputs are validated against each other and the model.

    Parameters
    ----------
    model
        The trained model.
    survey, pz, spec
        The catalogue, its input PDFs and the spectra in its field, each a file or in memory. `pz` and `spec` must be
        given if and only if the model requires them.
    settings
        The user's options.
    domain_check
        The result for the whole survey of which this catalogue is a part. If None, this catalogue is checked.
    """

    def __init__(
        self,
        model: TrainedEstimator,
        survey: Any,
        settings: Settings,
        pz: Any = None,
        spec: Any = None,
        domain_check: DomainCheckResult | None = None,
    ) -> None:
        for name, value, is_required in (("pz", pz, model.requires_pdfs), ("spec", spec, model.requires_spectra)):
            if is_required != (value is not None):
                raise InputError(f"A {model.kind} model {'needs its' if is_required else 'takes no'} input {name!r}.")
        settings.check_photometry_compatibility(model.bands.options)
        self.model = model = apply_zero_point_settings(model, settings)
        self.cut_options = get_cut_options(model, settings)
        if "bin_col" in settings.user_options:
            check_no_bin_options(settings.get_options(BinOptions))
        self.pdf_encoder = create_pdf_encoder(model, settings) if model.produces_pdfs else None

        survey_settings = settings.to_survey_settings(model.provenance.id_col)
        inputs = open_inputs(survey, survey_settings, pz)
        create_reader = (
            GalaxyReader.create_with_required_positions
            if model.requires_spectra
            else GalaxyReader.create_with_optional_positions
        )
        self.reader = create_reader(inputs, model.bands.options, survey_settings)
        self._redshift_col = inputs.find_truth_column() if model.produces_pdfs else None
        validate_survey_columns(inputs.catalogue, survey_settings)
        super().__init__(inputs, settings, [*self.reader.required_columns, *filter(None, [self._redshift_col])])
        self.grid = None if self.pdf_encoder is None else self.pdf_encoder.grid_points
        self.cells_per_row = _count_cells_per_row(model, self.pdf_encoder)

        if inputs.ensemble is not None:
            _check_estimator_matches(inputs.ensemble, model)
        self.spectra_index = None
        if spec is not None:
            spectra_reader = open_field_spectra(spec, survey, model.bands.options, settings, model.provenance.id_col)
            self.spectra_index = _build_spectra_index(spectra_reader, model)
        self._has_zero_point_map = (
            model.adaptation is not None and len(model.adaptation.survey_zero_points.sky_partition) > 1
        )
        if domain_check is None:
            self._check_columns()
        self.domain_check = domain_check or check_survey_domain(model, self.reader, settings)

    def _check_columns(self) -> None:
        """Validate E(B−V) over the whole catalogue, and log unusable position and redshift columns."""
        inputs, redshift_col = self.inputs, self.inputs.options.redshift_col
        self.reader.check_extinction()
        if self._has_zero_point_map and not self.reader.is_adapted:
            consequence = "The model's map of zero points is replaced by its mean."
            report_missing_positions(inputs.catalogue, consequence, logging.WARNING)
        else:
            report_missing_positions(inputs.catalogue, "The output has no position columns.", logging.DEBUG)
        if self.pdf_encoder and inputs.catalogue.has_column(redshift_col) and not self._redshift_col:
            log.warning(
                "Column %r of %s does not hold numbers, so the results are not scored.",
                redshift_col,
                inputs.catalogue.label,
            )

    def process_chunk(self, chunk: InputChunk) -> Columns:
        return self.predict_batch(chunk, self.reader.decode_galaxies(chunk))

    def predict_batch(self, chunk: InputChunk, galaxies: Galaxies) -> Columns:
        """Compute the output columns for one chunk. Any `selected` column is False until the cut is applied.

        Parameters
        ----------
        chunk
            The input rows.
        galaxies
            The galaxies decoded from `chunk`.
        """
        ensemble = self.inputs.ensemble
        input_pdfs = None if ensemble is None else ensemble.decode(chunk.stored_pdfs, self.model.get_input_pdf_grid())
        columns = self.model.predict_batch(PredictionBatch(galaxies, input_pdfs, self.spectra_index, self.pdf_encoder))
        if self.domain_check.has_severe_shift:
            columns["flags"] = columns["flags"] | np.int32(Flag.UNADAPTED)
        if (is_deviant := self.domain_check.find_deviant_rows(galaxies)).any():
            columns["flags"] = columns["flags"] | Flag.UNADAPTED.to_bitmask(is_deviant)
            if "confidence" in columns:
                columns["confidence"] = np.where(is_deviant, 0, columns["confidence"])
        if galaxies.usable_mask is not None:
            columns["flags"] = columns["flags"] | Flag.EXCLUDED.to_bitmask(~galaxies.usable_mask)
            if "confidence" in columns:
                columns["confidence"] = np.where(galaxies.usable_mask, columns["confidence"], 0)
        if galaxies.positions is not None and (is_position_missing := np.isnan(galaxies.positions[:, 0])).any():
            columns["flags"] = columns["flags"] | Flag.BAD_POSITION.to_bitmask(is_position_missing)
            if self._has_zero_point_map and "confidence" in columns:  # The map gives no zero points for these rows.
                columns["confidence"] = np.where(is_position_missing, 0, columns["confidence"])
        if self.pdf_encoder and self.inputs.id_column:
            columns["id"] = chunk.ids  # The column name that RAIL's estimators use.
        if self._redshift_col:
            columns["redshift"] = to_floats(chunk.columns[self._redshift_col])
        columns |= galaxies.survey_columns
        if "confidence" in columns:
            columns["selected"] = np.zeros(len(galaxies), bool)
        return columns

    def finalize_output(self, output: OutputWriter) -> None:
        if self.pdf_encoder:
            output.meta[ESTIMATOR_ATTRIBUTE] = self.model.estimator_name
        if "confidence" in output.columns:
            self._apply_cut(output)

    def write_pdfs_and_scores(self, pz_path: Path, scores_path: Path, select: bool = True) -> None:
        """Write a chain's PDFs and scores to separate files, as its three stages would.

        Parameters
        ----------
        pz_path, scores_path
            The output files.
        select
            Whether to choose the cut and fill the `selected` column.
        """
        with contextlib.ExitStack() as stack:
            temporary_paths = [stack.enter_context(write_atomically(path)) for path in (scores_path, pz_path)]
            score_output = stack.enter_context(open_output(temporary_paths[0], len(self)))
            pdf_output = stack.enter_context(open_output(temporary_paths[1], len(self), self.grid))
            self.write_results(_SplitOutputWriter(pdf_output, score_output))
            self.finalize_output(pdf_output)
            if select:
                self._apply_cut(score_output)

    def _apply_cut(self, output: OutputWriter) -> None:
        """Choose the cut, fill the `selected` column of `output`, and record the cut in its metadata."""
        selection = select_galaxies(
            self.model, lambda: scan_scores(output.columns), self.cut_options, self.domain_check
        )
        fill_selected_column(output.columns, selection.cut)
        output.meta |= selection.metadata


class _SplitOutputWriter:
    """A writer that splits the output columns between a PDF file and a score file."""

    def __init__(self, pdfs: OutputWriter, scores: OutputWriter) -> None:
        self.pdfs = pdfs
        self.scores = scores

    def write(self, rows: slice, columns: Columns) -> None:
        self.pdfs.write(rows, {name: values for name, values in columns.items() if name not in NNC_SCORE_COLUMNS})
        self.scores.write(rows, {name: columns[name] for name in SCORE_FILE_COLUMNS if name in columns})


def move_scores_to_file(pz_path: Path, scores_path: Path) -> None:
    """Split the output of `AfterburnerEstimator` into the files that `PredictionTask.write_pdfs_and_scores` writes.

    Parameters
    ----------
    pz_path, scores_path
        The PDFs, which lose the NNC's columns, and the file that receives them.
    """
    with open_hdf5(pz_path, "r+") as pdfs, open_output(scores_path, len(pdfs["ancil/object_id"])) as scores:
        columns = {name: pdfs["ancil"][name] for name in SCORE_FILE_COLUMNS if name in pdfs["ancil"]}
        for rows in make_row_slices(scores.row_count):
            scores.write(rows, {name: values[rows] for name, values in columns.items()})
        scores.meta |= {name: pdfs.attrs.pop(name) for name in list(pdfs.attrs) if not name.startswith("afterburner_")}
        for name in NNC_SCORE_COLUMNS:
            del pdfs["ancil"][name]


def open_field_spectra(
    spec: Any, survey: Any, bands: PhotometryOptions, settings: Settings, id_col: str | None
) -> GalaxyReader:
    """Open a reader of the spectra in a survey's field.

    The survey's column settings apply if `spec` is the survey itself, or if `band_columns` is given and `spec` lacks
    one of the model's band columns. Otherwise the training settings apply.

    Parameters
    ----------
    spec, survey
        The spectra and the survey, each a file or in memory.
    bands
        The model's photometry options.
    settings
        The user's options.
    id_col
        The id column of the model's training set.
    """
    training_settings, survey_settings = (
        settings.to_training_settings().to_survey_settings(id_col),
        settings.to_survey_settings(id_col),
    )
    uses_survey_settings = spec is survey or (isinstance(spec, str | Path) and str(spec) == str(survey))
    if not uses_survey_settings and "band_columns" in settings.user_options:
        uses_survey_settings = not all(
            map(open_catalogue(spec, training_settings.get_options(CatalogueOptions), "spec").has_column, bands.columns)
        )
    reader_settings = survey_settings if uses_survey_settings else training_settings
    inputs = open_inputs(spec, reader_settings, tag="spec")
    for option_name, column_name in inputs.options.label_columns:
        inputs.catalogue.require_column(column_name, option_name)
    return GalaxyReader.create_with_required_positions(inputs, bands, reader_settings)


def _count_cells_per_row(model: TrainedEstimator, encoder: PdfColumnEncoder | None) -> int:
    """Return the `cells_per_row` of a prediction. A student's is smaller, so that it gets larger chunks."""
    point_count = 0 if encoder is None else len(encoder.grid_points)
    if encoder is not None and isinstance(model, TrainedChain) and model.student is not None:
        if model.student.covers_grid(encoder.grid_points):
            # It holds half as many copies of a gridded PDF as the chain does.
            return max(STUDENT_CELLS_PER_ROW, 0 if encoder.storage_options.storage == "mixture" else point_count // 2)
        log.warning("The student is not used: it was trained for another zmin or zmax. Pass those to distill.")
    return max(DEFAULT_CELLS_PER_ROW, point_count, model.count_cells_per_row())


def _build_spectra_index(reader: GalaxyReader, model: TrainedEstimator) -> Any:
    """Read all spectra from `reader` and build the neighbour index for `model`."""
    inputs = reader.inputs
    chunk = inputs.read_all_rows(reader.required_columns)
    spectra_index = model.build_spectra_index(
        reader.decode_galaxies(chunk), inputs.catalogue.read_training_redshifts(inputs.options), chunk.ids
    )
    if dropped_count := len(inputs) - len(spectra_index):
        log.warning("Dropped %s rows of spec without a position, a redshift or a detected band.", f"{dropped_count:,}")
    return spectra_index


def _check_estimator_matches(ensemble: EnsembleReader, model: TrainedEstimator) -> None:
    """Raise InputError if the PDFs' metadata or shapes indicate an estimator that `model` was not trained on."""
    provenance, mismatch = model.provenance, None
    if provenance.estimator_description and ensemble.is_native:
        if ensemble.estimator_name not in (None, provenance.estimator_description):
            mismatch = f"their estimator is {ensemble.estimator_name}, expected {provenance.estimator_description}"
    elif provenance.pdf_shape_statistics is not None:
        normalized_shifts = provenance.pdf_shape_statistics.compute_normalized_shifts(
            ensemble.sample_pdfs(SHAPE_TEST_SAMPLE_ROWS, model.get_input_pdf_grid())
        )
        if normalized_shifts.max() > 1:
            mismatch = f"at equal width, they differ in {SHAPE_STATISTIC_DESCRIPTIONS[normalized_shifts.argmax()]}"
    if mismatch:
        raise InputError(
            f"The PDFs in {ensemble.label} are from another estimator than the {model.kind} model's training PDFs: "
            f"{mismatch}. Pass PDFs from the same estimator in the same representation, or retrain the model on PDFs "
            "from the new estimator."
        )
