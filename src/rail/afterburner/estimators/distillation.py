"""The training of a student on a chain's outputs, and its check against that teacher."""

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import expit

from rail.afterburner.estimators.chain import TrainedChain
from rail.afterburner.estimators.refiner.population_blend import SPECTROSCOPIC_SUPPORT_COLUMN
from rail.afterburner.estimators.student import (
    SCALAR_OUTPUT_COUNT,
    SCALAR_OUTPUT_OFFSETS,
    BoundedMixtureHead,
    Student,
    StudentDomain,
    StudentEncoder,
    StudentInputs,
    StudentOptions,
    StudentOutput,
    build_student_network,
    stack_confidence_terms,
)
from rail.afterburner.networks.inputs import build_colour_features, compute_log_odds
from rail.afterburner.networks.layers import InputScaler, Tensor, TrainedNetwork
from rail.afterburner.networks.logistic import fit_logistic_regression
from rail.afterburner.networks.tasks import TrainingSchedule, TrainingTask
from rail.afterburner.networks.trainer import train_ensemble
from rail.afterburner.pdfs.encoder import PdfColumnEncoder, decode_pdfs
from rail.afterburner.pdfs.gridded import Pdfs, compute_cell_edges
from rail.afterburner.pdfs.mixtures import MixturePdfs
from rail.afterburner.photometry.features import fit_principal_colours
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.locus import LocusMixture
from rail.afterburner.training.preprocessor import PreprocessedBatch
from rail.afterburner.utils.arrays import Array, Columns, concatenate_rows, iterate_slices
from rail.afterburner.utils.metrics import select_top_fraction
from rail.afterburner.utils.random_streams import RandomStream
from rail.afterburner.utils.threads import map_in_threads, run_concurrently

MAX_CHECK_ROWS, CHECK_ROW_FRACTION = 20_000, 0.2
TEACHER_ROWS_PER_CHUNK = 2500
DRAWS_PER_PDF = 12  # Stratified redshifts that stand for a teacher's PDF in the cross-entropy.
# A small survey is filled up with copies. Their scatter is this fraction of the errors, and this fraction of the flux.
COPY_ERROR_FRACTION, COPY_FLUX_FRACTION = 0.5, 0.015
MIN_BAND_PATTERN_FRACTION = 0.005
CDE_LOSS_WEIGHT = 0.5  # Of the CDE loss as a fraction of the teacher's score. It favours the sharp PDFs.
SCALAR_LOSS_WEIGHTS = np.array([0.05, 0.01, 0.01], np.float32)  # Of the squared errors of the scalar logits.
STUDENT_BATCH_SIZE, STUDENT_LEARNING_RATE = 512, 0.016
MIN_XLA_STEP_COUNT = 1500  # From about here, XLA saves more time than its compilation takes.
PIT_LEVELS = tuple(np.linspace(0.02, 0.98, 25))
CHECK_BIN_COUNT, CHECK_KEEP_FRACTION = 5, 0.75
# The range of each check score within which a student may be used.
CHECK_SCORE_RANGES = {
    "cde_fraction": (0.98, 1.0),
    "pit_ks": (0.0, 0.01),
    "mean_offset": (0.0, 0.001),
    "risk_ratio": (0.0, 1.2),
}


@dataclass(frozen=True)
class _TeacherOutput:
    """The teacher's PDFs, and its columns `inlier_probability`, `zphot` and `spectroscopic_support`."""

    preprocessed: PreprocessedBatch
    pdfs: Pdfs
    columns: Columns


def fit_student(teacher: TrainedChain, sample: Galaxies, grid_points: Array, options: StudentOptions) -> Student:
    """Train a student on part of a survey's sample, and calibrate and score it on the rest.

    Parameters
    ----------
    teacher
        The chain, adapted to the survey. Any student that it has is not used.
    sample
        A shuffled random sample of the survey.
    grid_points
        The redshift grid of the teacher's PDFs.
    options
        The size and the length of the training.
    """
    check_count, rng = (
        min(int(CHECK_ROW_FRACTION * len(sample)), MAX_CHECK_ROWS),
        options.create_rng(RandomStream.STUDENT),
    )
    observed = sample[check_count : check_count + options.student_rows]
    galaxies, slices = (
        _add_perturbed_copies(observed, options.student_rows, rng),
        list(iterate_slices(options.student_rows, TEACHER_ROWS_PER_CHUNK)),
    )

    def label_chunk(item: tuple[slice, float]) -> Columns:
        output = _predict_teacher(teacher, galaxies[item[0]], grid_points)
        return StudentInputs.from_preprocessed(output.preprocessed)._asdict() | _build_targets(output, item[1])

    level_offsets = (rng.permutation(len(slices)) + 0.5) / len(slices)
    table = concatenate_rows(list(map_in_threads(label_chunk, zip(slices, level_offsets, strict=True))))
    inputs = StudentInputs(*(table[name] for name in StudentInputs._fields))
    encoder = _fit_encoder(teacher, inputs)
    features = encoder.encode_inputs(inputs)
    scaler, head = InputScaler.fit(features), BoundedMixtureHead.fit(table["draws"], *grid_points[[0, -1]].tolist())
    network_rng, domain_rng = rng.spawn(2)
    network, (domain, check) = run_concurrently(
        lambda: _train_network(scaler(features), table, head, options, network_rng),
        lambda: (
            _fit_domain(StudentInputs(*(values[: len(observed)] for values in inputs)), domain_rng),
            _predict_teacher(teacher, sample[:check_count], grid_points),
        ),
    )
    student = Student(options, encoder, scaler, network, head, domain, np.array([1.0, 0.0, 0.0]), {})
    return _calibrate_and_score(student, teacher, check)


def find_failed_checks(student: Student) -> list[str]:
    """Describe each of a student's check scores that is outside its range.

    Parameters
    ----------
    student
        The result of `fit_student`.
    """
    return [
        f"{name} is {student.check_scores[name]:.3g} (allowed: {low:g} to {high:g})"
        for name, (low, high) in CHECK_SCORE_RANGES.items()
        if not low <= student.check_scores.get(name, low) <= high
    ]


def _add_perturbed_copies(observed: Galaxies, row_count: int, rng: np.random.Generator) -> Galaxies:
    """Return `observed`, followed by enough copies of it with added noise to make `row_count` rows."""
    galaxies = observed[np.arange(row_count) % len(observed)]
    copies, flux = galaxies[len(observed) :], galaxies.flux.copy()
    errors = np.nan_to_num(copies.flux_errors, posinf=0).clip(0, np.abs(copies.flux))
    scatter = np.hypot(COPY_ERROR_FRACTION * errors, COPY_FLUX_FRACTION * copies.flux)
    flux[len(observed) :] += np.where(copies.flux > 0, scatter * rng.normal(size=scatter.shape), 0)
    return replace(galaxies, flux=flux)


def _predict_teacher(teacher: TrainedChain, galaxies: Galaxies, grid_points: Array) -> _TeacherOutput:
    preprocessed = teacher.preprocessor.transform(galaxies)
    columns = teacher.predict_pdf_columns(preprocessed, PdfColumnEncoder(grid_points))
    pdfs, ones = decode_pdfs(grid_points, columns), np.ones(len(galaxies), np.float32)
    probability, zphot = (
        teacher.nnc.predict_inlier_probability(preprocessed.with_preprocessor(teacher.nnc.preprocessor), pdfs)
        if teacher.nnc
        else (ones / 2, columns["zmode"])
    )
    scores = {"inlier_probability": probability, "zphot": zphot, "zmean": columns["zmean"]}
    scores[SPECTROSCOPIC_SUPPORT_COLUMN] = columns.get(SPECTROSCOPIC_SUPPORT_COLUMN, ones / 2)
    return _TeacherOutput(preprocessed, pdfs, scores)


def _build_targets(output: _TeacherOutput, level_offset: float) -> Columns:
    """Return the `draws` from each PDF, its `squared_density` integral, and the `logits` of the scalar outputs."""
    probabilities = (
        output.columns["inlier_probability"].clip(0, 1),
        output.pdfs.on_grid_probability.clip(0, 1),
        output.columns[SPECTROSCOPIC_SUPPORT_COLUMN].clip(0.01, 0.99),
    )
    return {
        "draws": output.pdfs.compute_quantiles(tuple((np.arange(DRAWS_PER_PDF) + level_offset) / DRAWS_PER_PDF)),
        "squared_density": output.pdfs.compute_cde_losses(np.full(len(output.pdfs), -1.0)),
        "logits": compute_log_odds(np.transpose(probabilities)) - SCALAR_OUTPUT_OFFSETS,
    }


def _fit_encoder(teacher: TrainedChain, inputs: StudentInputs) -> StudentEncoder:
    features = build_colour_features(teacher.bands, triplets=False)
    features += fit_principal_colours(inputs.measurements[:, : len(teacher.bands)])
    return StudentEncoder(
        features.append_extra_features(teacher.preprocessor.extra_feature_names),
        np.flatnonzero(inputs.is_unobserved.mean(axis=0) >= MIN_BAND_PATTERN_FRACTION),
    )


def _fit_domain(inputs: StudentInputs, rng: np.random.Generator) -> StudentDomain:
    patterns, counts = np.unique(inputs.compute_band_patterns(), return_counts=True)
    locus = LocusMixture.fit(inputs.stack_continuous_values(), rng)
    return StudentDomain(locus, patterns[counts >= MIN_BAND_PATTERN_FRACTION * counts.sum()])


def _compute_student_loss(
    head: BoundedMixtureHead, cde_weight: float, ops: Any, output: Tensor, draws: Tensor, logits: Tensor
) -> Tensor:
    """Compute the mixture's cross-entropy and CDE loss against the teacher's PDF, plus the scalar logits' errors."""
    weights, means, sigmas = head.decode_components(ops, ops.transpose(output))
    weights, variances = weights / ops.sum(weights, axis=0), ops.square(sigmas)

    def evaluate_gaussians(offsets: Tensor, variances: Tensor) -> Tensor:
        """Return the sum over the components of their weighted densities, times √(2π)."""
        exponents = ops.maximum(ops.square(offsets) * (-0.5 / variances), -30.0)
        return ops.sum(weights * ops.rsqrt(variances) * ops.exp(exponents), axis=1)

    densities = evaluate_gaussians(ops.transpose(draws)[:, None] - means, variances)
    overlaps = evaluate_gaussians(means[:, None] - means, variances[:, None] + variances)
    cde_losses = ops.sum(weights * overlaps, axis=0) - 2 * ops.mean(densities, axis=0)
    squared_errors = ops.square(output[:, -SCALAR_OUTPUT_COUNT:] - logits) * SCALAR_LOSS_WEIGHTS
    return cde_weight * cde_losses + ops.sum(squared_errors, axis=1) - ops.mean(ops.log(densities + 1e-3), axis=0)


def _train_network(
    features: Array, targets: Columns, head: BoundedMixtureHead, options: StudentOptions, rng: np.random.Generator
) -> TrainedNetwork:
    features = np.ascontiguousarray(features)
    task = TrainingTask(
        "student",
        build_student_network,
        functools.partial(_compute_student_loss, head, CDE_LOSS_WEIGHT / targets["squared_density"].mean()),
        lambda rows, _: ([features[rows]], [targets["draws"][rows], targets["logits"][rows]]),
        np.ones(len(features)),
        uses_xla=options.student_epochs * len(features) >= MIN_XLA_STEP_COUNT * STUDENT_BATCH_SIZE,
    )
    schedule = TrainingSchedule(options.student_epochs, STUDENT_BATCH_SIZE, STUDENT_LEARNING_RATE, clip_norm=1.0)
    is_training_row = np.arange(len(features)) >= 100  # The others only record a validation loss.
    return train_ensemble(task, [schedule], is_training_row[:, None], rng)[0]


def _calibrate_and_score(student: Student, teacher: TrainedChain, check: _TeacherOutput) -> Student:
    """Calibrate the confidence and compute the check scores, on the rows of `check` that the student predicts."""
    output = student.predict_outputs(check.preprocessed, check.pdfs.grid)
    scores = {"student_fraction": float(output.is_valid.mean())}
    if not len(rows := np.flatnonzero(output.is_valid)):
        return replace(student, check_scores=scores | {"cde_fraction": 0.0})
    output = StudentOutput(output.pdfs[rows], *(values[rows] for values in output[1:]))
    teacher_pdfs = check.pdfs[rows]
    scores |= _score_pdfs(output.pdfs, teacher_pdfs, check.columns["zmean"][rows])
    if teacher.nnc is None:
        return replace(student, check_scores=scores)
    zphot, boundary = teacher.nnc.estimate_mixture_redshifts(output.pdfs), teacher.nnc.options.boundary
    # The teacher's confidence is moved to the student's point estimate by the odds ratio that its PDF gives.
    pdf_logits = [
        compute_log_odds(teacher_pdfs.compute_inlier_probability(estimate, boundary).clip(0, 1))
        for estimate in (zphot, check.columns["zphot"][rows])
    ]
    targets = expit(compute_log_odds(check.columns["inlier_probability"][rows]) + pdf_logits[0] - pdf_logits[1])
    terms = stack_confidence_terms(output, zphot, boundary)
    coefficients = fit_logistic_regression(list(terms), targets, np.ones(len(targets)), np.ones(3))
    student = replace(student, calibration_coefficients=coefficients)
    probability = student.compute_inlier_probability(output, zphot, boundary)
    selected = select_top_fraction(probability, CHECK_KEEP_FRACTION)
    risk_ratio = (np.sum(1 - targets[selected]) + 1) / (np.sum(1 - probability[selected]) + 1)
    return replace(student, check_scores=scores | {"risk_ratio": float(risk_ratio)})


def _score_pdfs(pdfs: MixturePdfs, teacher_pdfs: Pdfs, teacher_means: Array) -> dict[str, float]:
    """Score the student's PDFs as if the true redshifts were drawn from the teacher's."""
    cell_widths = np.diff(compute_cell_edges(teacher_pdfs.grid))
    gridded: Pdfs = pdfs
    squared_error, teacher_score = (
        np.square(density).sum(axis=0, dtype=float) @ cell_widths
        for density in (gridded.density - teacher_pdfs.density, teacher_pdfs.density)
    )
    pit_cdf = teacher_pdfs.cdf(pdfs.compute_quantiles(PIT_LEVELS)).mean(axis=0)
    offsets = (pdfs.compute_means() - teacher_means) / (1 + teacher_means)
    bins = np.array_split(offsets[np.argsort(pdfs.compute_modes(), kind="stable")], min(CHECK_BIN_COUNT, len(offsets)))
    significant_offsets = [abs(values.mean()) - 2 * values.std() / np.sqrt(len(values)) for values in bins]
    return {
        "cde_fraction": float(1 - squared_error / teacher_score),
        "pit_ks": float(np.abs(pit_cdf - PIT_LEVELS).max()),
        "mean_offset": float(max(0, *significant_offsets)),
    }
