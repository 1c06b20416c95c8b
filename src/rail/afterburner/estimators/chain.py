"""The chain of TPZ, the Refiner and the NNC as one model."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.estimators.base import PredictionBatch, TrainedEstimator, TrainedMethod
from rail.afterburner.estimators.nnc.model import TrainedNNC
from rail.afterburner.estimators.refiner.model import TrainedRefiner
from rail.afterburner.estimators.refiner.population_blend import SPECTROSCOPIC_SUPPORT_COLUMN
from rail.afterburner.estimators.risks import Risk
from rail.afterburner.estimators.student import Student
from rail.afterburner.estimators.tpz.model import TrainedTPZ
from rail.afterburner.pdfs.encoder import PdfColumnEncoder, decode_pdfs
from rail.afterburner.pdfs.gridded import GridOptions, Pdfs
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.population.spectral_fit import FittedSed
from rail.afterburner.selection.accuracy import AccuracyOptions
from rail.afterburner.selection.cuts import ConfidenceCut
from rail.afterburner.training.preprocessor import PreprocessedBatch, Preprocessor
from rail.afterburner.training.provenance import TrainingProvenance
from rail.afterburner.training.sample_variance import SampleVarianceWeights
from rail.afterburner.training.training_set import truncate_weights
from rail.afterburner.utils.arrays import Array, Columns, TableScan, iterate_slices
from rail.afterburner.utils.metrics import format_metrics
from rail.afterburner.utils.options import Options
from rail.afterburner.utils.threads import map_in_threads

TRAINING_PDF_ROWS_PER_CHUNK = 10_000  # The PDFs of one chunk occupy 12 MB.
TEACHER_ROWS_PER_BATCH = 5000  # Bounds the memory of a distilled model's large chunks.
RECALIBRATION_ROWS_PER_CHUNK = 2500  # Small enough to divide a typical training set among threads.


@dataclass(frozen=True, repr=False, eq=False)
class TrainedChain(TrainedEstimator):
    """The full chain, which gives each galaxy a refined PDF and a confidence.

    Attributes
    ----------
    tpz, refiner, nnc
        The trained methods. `nnc` is None in a chain that was trained for PDFs only.
    student
        In a distilled model, the network that replaces the three methods for the rows that it was trained for.
    """

    kind = "Afterburner"
    produces_pdfs = True
    cut_options_class = AccuracyOptions

    tpz: TrainedTPZ
    refiner: TrainedRefiner
    nnc: TrainedNNC | None
    student: Student | None = None

    def __repr__(self) -> str:
        student_lines = [f"Distilled: {format_metrics(self.student.check_scores)}"] if self.student else []
        return "\n".join([*map(repr, self.component_models), *student_lines])

    @property
    def component_models(self) -> list[TrainedMethod]:
        """The component models that are present, in order of application."""
        return [model for model in (self.tpz, self.refiner, self.nnc) if model is not None]

    @property
    def preprocessor(self) -> Preprocessor:  # type: ignore[override]
        return self.tpz.preprocessor

    @property
    def provenance(self) -> TrainingProvenance:  # type: ignore[override]
        return self.tpz.provenance

    @property
    def estimator_name(self) -> str:
        return self.refiner.estimator_name

    @property
    def preset(self) -> str:
        return self.tpz.preset

    @property
    def is_same_field(self) -> bool:
        return self.tpz.is_same_field

    def replace_preprocessor(self, preprocessor: Preprocessor) -> Self:
        def update_component(model: Any) -> Any:
            if model is None:
                return None
            is_shared = model.preprocessor is self.preprocessor
            return model.replace_preprocessor(
                preprocessor if is_shared else replace(model.preprocessor, adaptation=preprocessor.adaptation)
            )

        return replace(self, **{name: update_component(getattr(self, name)) for name in ("tpz", "refiner", "nnc")})

    def recalibrate_model(self, rng: np.random.Generator) -> Self:
        stored_sample = self.preprocessor.stored_sample
        assert stored_sample is not None
        galaxies = replace(self.preprocessor.get_training_domain().sample_degraded_galaxies(rng), is_corrected=True)
        subsample_rows = slice(len(galaxies))
        row_indices = stored_sample.training_row_indices[subsample_rows].astype(int)
        redshift, weights = (
            stored_sample.redshift[subsample_rows].astype(float),
            (stored_sample.weights * stored_sample.importance_weights)[subsample_rows],
        )
        sample_variance = SampleVarianceWeights.fit(redshift, np.arange(len(redshift)), redshift >= 0)
        pit_weights = truncate_weights(weights * (1 if self.refiner.options.same_field else sample_variance.weights))

        def predict_tpz_chunk(rows: slice) -> tuple[PreprocessedBatch, Pdfs]:
            preprocessed = self.preprocessor.transform(galaxies[rows], row_indices[rows])
            return preprocessed.with_preprocessor(self.refiner.preprocessor), _predict_next_stage_pdfs(
                self.tpz, None, preprocessed
            )

        def predict_refined_pdfs(refiner: TrainedRefiner) -> Pdfs:
            encoder = PdfColumnEncoder(refiner.grid.points)
            pdfs = map_in_threads(
                lambda chunk: encoder.round_trip_pdfs(refiner.refine_pdfs(*chunk, encoder.grid_points)), tpz_chunks
            )
            return Pdfs.from_chunks(pdfs, len(galaxies))

        tpz_chunks = list(
            map_in_threads(predict_tpz_chunk, iterate_slices(len(galaxies), RECALIBRATION_ROWS_PER_CHUNK))
        )
        refiner = replace(self.refiner, calibrator=self.refiner.calibrator.drop_pit_correction())
        refiner = replace(
            refiner,
            calibrator=refiner.calibrator.fit_pit_correction(predict_refined_pdfs(refiner).cdf(redshift), pit_weights),
        )
        if self.nnc is None:
            return replace(self, refiner=refiner, student=None)
        row_indices = self._map_to_nnc_row_indices(row_indices)
        rows = np.flatnonzero(self.nnc.in_bag_mask.get_out_of_bag_mask(row_indices).any(axis=1))
        held_out_batch, pdfs = (
            self.nnc.preprocessor.transform(galaxies[rows], row_indices[rows]),
            predict_refined_pdfs(refiner)[rows],
        )
        nnc = self.nnc.attach_held_out_scores(held_out_batch, pdfs, redshift[rows], truncate_weights(weights[rows]))
        return replace(self, refiner=refiner, nnc=nnc, student=None)

    def get_output_defaults(self) -> tuple[GridOptions, Options]:
        return self.refiner.get_output_defaults()

    def predict_batch(self, batch: PredictionBatch) -> Columns:
        preprocessed, encoder = (
            self.preprocessor.transform(batch.galaxies, batch.training_row_indices),
            batch.pdf_encoder,
        )
        if not (self.student and self.student.covers_grid(encoder.grid_points)):
            return self._predict_with_teacher(preprocessed, encoder)
        output = self.student.predict_outputs(preprocessed, encoder.grid_points)
        columns = encoder.encode_pdfs(output.pdfs) | preprocessed.class_columns
        if self.refiner.population_blend:
            columns[SPECTROSCOPIC_SUPPORT_COLUMN] = output.spectroscopic_support
        if self.nnc is not None:
            zphot = self.nnc.estimate_mixture_redshifts(output.pdfs)
            probability = self.student.compute_inlier_probability(output, zphot, self.nnc.options.boundary)
            nnc_batch = preprocessed.with_preprocessor(self.nnc.preprocessor)
            columns |= self.nnc.build_score_columns(nnc_batch, output.pdfs, probability, zphot)
        teacher_rows = np.flatnonzero(~output.is_valid)
        for start in range(0, len(teacher_rows), TEACHER_ROWS_PER_BATCH):
            rows = teacher_rows[start : start + TEACHER_ROWS_PER_BATCH]
            teacher_batch = self.preprocessor.transform(batch.galaxies[rows], preprocessed.training_row_indices[rows])
            for name, values in self._predict_with_teacher(teacher_batch, encoder).items():
                columns[name][rows] = values
        return columns

    def predict_pdf_columns(self, preprocessed: PreprocessedBatch, encoder: PdfColumnEncoder) -> Columns:
        """Compute the output columns of TPZ followed by the Refiner.

        Parameters
        ----------
        preprocessed
            The result of this model's preprocessor.
        encoder
            The encoder of the output PDFs.
        """
        tpz_pdfs = _predict_next_stage_pdfs(self.tpz, None, preprocessed)
        return self.refiner.compute_columns(
            preprocessed.with_preprocessor(self.refiner.preprocessor), tpz_pdfs, encoder
        )

    def _predict_with_teacher(self, preprocessed: PreprocessedBatch, encoder: PdfColumnEncoder) -> Columns:
        columns = self.predict_pdf_columns(preprocessed, encoder)
        if self.nnc is None:
            return columns
        scores = self.nnc.classify_galaxies(
            preprocessed.with_preprocessor(self.nnc.preprocessor), decode_pdfs(encoder.grid_points, columns)
        )
        return columns | scores | {"flags": columns["flags"] | scores["flags"]}

    def choose_cut(self, options: Any, scan: TableScan) -> tuple[ConfidenceCut, dict[str, float]]:
        if self.nnc is not None:
            return self.nnc.choose_cut(options, scan)
        if options.accuracy_limits:
            raise InputError("This model has no NNC, so it cannot enforce accuracy limits. Train with with_nnc=True.")
        return super().choose_cut(options, scan)

    def has_held_out_member(self, training_row_indices: Array) -> Array:
        if self.nnc is None:
            return super().has_held_out_member(training_row_indices)
        return np.asarray(
            self.nnc.in_bag_mask.get_out_of_bag_mask(self._map_to_nnc_row_indices(training_row_indices)).any(axis=1)
        )

    def _map_to_nnc_row_indices(self, training_row_indices: Array) -> Array:
        """Map TPZ's training row indices to the NNC's, by magnitude hash."""
        assert self.nnc is not None
        return self.nnc.preprocessor.training_row_index.find_indices_by_hash(
            self.preprocessor.training_row_index.magnitude_hashes[training_row_indices]
        )

    def compute_risks(self, galaxies: Galaxies) -> dict[Risk, Array]:
        return (self.nnc or self.tpz).compute_risks(galaxies)

    def fit_sed(self, galaxy: Galaxies, redshift: float) -> FittedSed | None:
        return self.refiner.fit_sed(galaxy, redshift)

    def get_leaf_redshifts(self, galaxies: Galaxies) -> tuple[Array, Array] | None:
        return self.tpz.get_leaf_redshifts(galaxies)


def predict_training_pdfs(galaxies: Galaxies, tpz: TrainedTPZ, refiner: TrainedRefiner | None = None) -> Pdfs:
    """Predict out-of-sample PDFs of the training galaxies, as the next method in the chain receives them.

    Parameters
    ----------
    galaxies
        The training galaxies.
    tpz
        The TPZ model.
    refiner
        The Refiner to apply to TPZ's PDFs, or None to return them unrefined.
    """

    def predict_chunk(rows: slice) -> Pdfs:
        return _predict_next_stage_pdfs(tpz, refiner, tpz.preprocessor.transform(galaxies[rows]))

    return Pdfs.from_chunks(
        map_in_threads(predict_chunk, iterate_slices(len(galaxies), TRAINING_PDF_ROWS_PER_CHUNK)), len(galaxies)
    )


def _predict_next_stage_pdfs(tpz: TrainedTPZ, refiner: TrainedRefiner | None, preprocessed: PreprocessedBatch) -> Pdfs:
    """Predict the PDFs of `tpz`, refined if `refiner` is given, and round-trip them through the output encoding."""
    grid_points = (refiner or tpz).grid.points
    pdfs = (
        tpz.estimate_pdfs(preprocessed, grid_points)
        if refiner is None
        else _predict_refined_pdfs(tpz, refiner, preprocessed, grid_points)
    )
    return PdfColumnEncoder(grid_points).round_trip_pdfs(pdfs)


def _predict_refined_pdfs(
    tpz: TrainedTPZ, refiner: TrainedRefiner, preprocessed: PreprocessedBatch, grid_points: Array
) -> Pdfs:
    return refiner.refine_pdfs(
        preprocessed.with_preprocessor(refiner.preprocessor),
        _predict_next_stage_pdfs(tpz, None, preprocessed),
        grid_points,
    )
