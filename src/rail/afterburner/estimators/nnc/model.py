"""The trained NNC model."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit

from rail.afterburner.adaptation.class_prior import STAR
from rail.afterburner.adaptation.thresholds import MAX_UNREPRESENTED_PROBABILITY
from rail.afterburner.errors import InputError
from rail.afterburner.estimators.base import PredictionBatch, TrainedMethod
from rail.afterburner.estimators.nnc.networks import (
    CandidateRedshifts,
    NetworkEnsemble,
    NNCInputs,
    build_nnc_architecture,
)
from rail.afterburner.estimators.nnc.options import NNCOptions
from rail.afterburner.estimators.nnc.star_classifier import StarGalaxyClassifier
from rail.afterburner.estimators.pdf_traits import get_incoming_pdf_traits
from rail.afterburner.estimators.risks import Risk
from rail.afterburner.flags import UNUSABLE_FLAGS, Flag
from rail.afterburner.kernels.search import count_values_below
from rail.afterburner.networks.inputs import compute_log_odds
from rail.afterburner.networks.layers import (
    average_member_outputs,
)
from rail.afterburner.pdfs.gridded import GridOptions, Pdfs
from rail.afterburner.pdfs.mixtures import MixturePdfs
from rail.afterburner.photometry.features import LinearFeatures
from rail.afterburner.photometry.galaxies import Galaxies
from rail.afterburner.photometry.locus import ImputedPhotometry
from rail.afterburner.selection.accuracy import (
    AccuracyOptions,
    ColourMagnitudeCells,
    HeldOutScores,
)
from rail.afterburner.selection.cuts import ConfidenceCut, choose_cut
from rail.afterburner.selection.systematic_margin import compute_systematic_margin, describe_limiting_parts
from rail.afterburner.training.preprocessor import PreprocessedBatch
from rail.afterburner.training.provenance import AUGMENTED_CALIBRATION_REASON
from rail.afterburner.training.validation import MIN_TRAINING_GALAXIES
from rail.afterburner.utils.arrays import Array, Columns, TableScan
from rail.afterburner.utils.metrics import compute_point_metrics, format_metrics, select_top_fraction

DEFAULT_CONFIDENCE_THRESHOLD = 0.9
POPULATION_UNSEEN_TYPE_RISK = 0.05
SIMILAR_MAGNITUDE_TOLERANCE = 0.25  # Magnitudes. The mix of galaxy types is nearly constant over this range.


def compute_unseen_type_probability(imputed: ImputedPhotometry, band_index: int, spectra_magnitudes: Array) -> Array:
    """Estimate the probability that each galaxy is of a type that is absent from the spectroscopic sample.

    New galaxy types appear towards the faint end. Augmented rows cannot represent them, and a small held-out sample
    cannot reveal their absence. By Laplace's rule of succession the probability is 1 / (n + 2), where n is the number
    of spectra that are about as faint as the galaxy, or fainter.

    Parameters
    ----------
    imputed
        The imputed photometry of the galaxies.
    band_index
        The index of the reference band.
    spectra_magnitudes
        The reference-band magnitudes of the observed training galaxies, in ascending order.
    """
    bright_limit = (
        imputed.average_draws(imputed.magnitudes[:, band_index] - imputed.errors[:, band_index])
        - SIMILAR_MAGNITUDE_TOLERANCE
    )
    return 1 / (len(spectra_magnitudes) - count_values_below(spectra_magnitudes, bright_limit) + 2)


@dataclass(frozen=True, repr=False, eq=False)
class TrainedNNC(TrainedMethod):
    """The trained networks, with their calibration and held-out scores.

    Attributes
    ----------
    calibration_coefficients
        The logit of the confidence is the dot product of these with (logit of the PDF's inlier probability, 1, network
        output).
    held_out_diagnostics
        Further columns for the galaxies of `held_out`: zsigma, zconf, pit, cde_loss, magnitude and colour.
    spectra_magnitudes
        The reference-band magnitudes of the observed training galaxies, in ascending order. None if the confidence does
        not use them.
    star_classifier
        None unless the training file had stars and the model has no population.
        Every redshift of a star counts as an outlier.
    """

    kind = "NNC"
    requires_pdfs = True
    cut_options_class = AccuracyOptions

    options: NNCOptions
    grid: GridOptions
    features: LinearFeatures
    regressor: NetworkEnsemble | None
    classifier: NetworkEnsemble
    calibration_coefficients: Array
    cells: ColourMagnitudeCells
    held_out: HeldOutScores | None
    held_out_diagnostics: dict[str, Array]
    spectra_magnitudes: Array | None = None
    star_classifier: StarGalaxyClassifier | None = None

    @property
    def is_noise_robust(self) -> bool:
        return get_incoming_pdf_traits(self.provenance).is_noise_robust

    def get_input_pdf_grid(self) -> Array:
        return self.grid.points

    def predict_batch(self, batch: PredictionBatch) -> Columns:
        return self.classify_galaxies(self.preprocessor.transform(batch.galaxies), batch.input_pdfs)

    def classify_galaxies(self, preprocessed: PreprocessedBatch, pdfs: Pdfs) -> Columns:
        """Compute the columns `zphot`, `confidence`, `flags` and `cell`, and those of any known classes.

        Parameters
        ----------
        preprocessed
            The preprocessed photometry of the galaxies.
        pdfs
            The input PDFs, one per galaxy.
        """
        return self.build_score_columns(preprocessed, pdfs, *self.predict_inlier_probability(preprocessed, pdfs))

    def predict_inlier_probability(self, preprocessed: PreprocessedBatch, pdfs: Pdfs) -> tuple[Array, Array]:
        """Return the networks' probability that each point estimate is an inlier, and those point estimates.

        A training galaxy is scored only by the networks that were not trained on it.

        Parameters
        ----------
        preprocessed, pdfs
            As for `classify_galaxies`.
        """
        imputed, out_of_bag_mask = (
            preprocessed.imputed,
            self.in_bag_mask.get_out_of_bag_mask(preprocessed.training_row_indices),
        )
        nnc_inputs = NNCInputs.from_pdfs(imputed, pdfs, self.features, self.options)
        candidates = CandidateRedshifts.from_inputs(nnc_inputs, self.regressor, out_of_bag_mask, self.options)
        outputs = self.classifier.predict_outputs(
            build_nnc_architecture(self.options, candidates.zphot.shape[1]), candidates.feature_matrix
        )
        base_logits = imputed.repeat_per_draw(
            self.calibration_coefficients[0] * compute_log_odds(candidates.pdf_probability)
            + self.calibration_coefficients[1]
        )
        if self.options.calibrate:
            probability = expit(
                base_logits
                + self.calibration_coefficients[2]
                * average_member_outputs(outputs, imputed.repeat_per_draw(out_of_bag_mask))
            )
        else:
            probability = average_member_outputs(
                [expit(output.astype(float)) for output in outputs], imputed.repeat_per_draw(out_of_bag_mask)
            )
        probability = imputed.average_draws(probability)

        # The PDF's probability is the fallback if no network is out of bag, and the upper bound if a band is missing.
        probability = np.where(out_of_bag_mask.any(axis=1, keepdims=True), probability, candidates.pdf_probability)
        if self.options.calibrate:  # The networks are unreliable at noise far above that of the training set.
            probability += preprocessed.excess_noise_weight[:, None] * (candidates.pdf_probability - probability)
        has_missing_band = Flag.NOT_OBSERVED.is_set(preprocessed.photometry.flags)
        probability[has_missing_band] = np.minimum(probability, candidates.pdf_probability)[has_missing_band]
        best_candidate = np.arange(len(pdfs)), probability.argmax(axis=1)
        return probability[best_candidate], candidates.zphot[best_candidate]

    def estimate_mixture_redshifts(self, pdfs: MixturePdfs) -> Array:
        """Return the point estimate that the option `point_estimate` names.

        Parameters
        ----------
        pdfs
            The PDFs, one per galaxy.
        """
        name = self.options.point_estimate
        return pdfs.compute_min_risk_redshifts() if name == "best" else pdfs.compute_summaries(self.options)[name]

    def build_score_columns(
        self, preprocessed: PreprocessedBatch, pdfs: Pdfs, probability: Array, zphot: Array
    ) -> Columns:
        """Lower the networks' probability by the risks that they cannot learn, and return `classify_galaxies`' columns.

        Parameters
        ----------
        preprocessed, pdfs
            As for `classify_galaxies`.
        probability, zphot
            The result of `predict_inlier_probability`, or a student's.
        """
        imputed, flags = preprocessed.imputed, preprocessed.flags | pdfs.flags
        confidence = np.minimum(probability, pdfs.on_grid_probability) * imputed.in_distribution_weight
        risks = self._compute_population_risks(preprocessed)
        if (unseen_probability := risks.pop(Risk.FEW_FAINT_SPECTRA, None)) is not None:
            # Add in quadrature so that the larger risk dominates: a wide PDF already covers many unseen types.
            confidence = 1 - np.hypot(1 - confidence, self._unseen_type_risk * unseen_probability)
            flags = flags | Flag.UNREPRESENTED.to_bitmask(
                (unseen_probability > MAX_UNREPRESENTED_PROBABILITY) & ~(UNUSABLE_FLAGS ^ Flag.STAR).is_set(flags)
            )
        for risk in risks.values():
            confidence = confidence * (1 - risk)
        star_columns = {"p_star": risks[Risk.STAR].astype(np.float32)} if Risk.STAR in risks else {}
        return (
            preprocessed.class_columns
            | star_columns
            | {
                "confidence": np.where(UNUSABLE_FLAGS.is_set(flags), 0.0, confidence.clip(0, 1)),
                "zphot": np.where(Flag.BAD_PDF.is_set(flags), np.float32(np.nan), zphot),
                "flags": flags,
                "cell": self.cells(imputed.average_draws(imputed.magnitudes)),
            }
        )

    def compute_risks(self, galaxies: Galaxies) -> dict[Risk, Array]:
        preprocessed = self.preprocessor.transform(galaxies)
        risks = super().compute_risks(galaxies) | self._compute_population_risks(preprocessed)
        if Risk.FEW_FAINT_SPECTRA in risks:
            risks[Risk.FEW_FAINT_SPECTRA] *= self._unseen_type_risk
        return risks

    @property
    def _unseen_type_risk(self) -> float:
        """The probability that a type which the spectra lack is also missing from the PDFs."""
        return POPULATION_UNSEEN_TYPE_RISK if self.provenance.has_population else 1.0

    def _compute_population_risks(self, preprocessed: PreprocessedBatch) -> dict[Risk, Array]:
        """Compute the probabilities that each object is of a kind to which the networks do not apply."""
        risks = {Risk.UNREPRESENTED: preprocessed.unrepresented_probability}
        if self.spectra_magnitudes is not None:
            risks[Risk.FEW_FAINT_SPECTRA] = compute_unseen_type_probability(
                preprocessed.imputed, self.bands.reference_index, self.spectra_magnitudes
            )
        if preprocessed.class_probabilities is not None:
            risks[Risk.STAR] = preprocessed.class_probabilities[:, STAR]
        elif self.star_classifier is not None:
            risks[Risk.STAR] = self.star_classifier.predict_star_probability(preprocessed)
        return risks

    def attach_held_out_scores(
        self, preprocessed: PreprocessedBatch, pdfs: Pdfs, redshift: Array, weights: Array
    ) -> Self:
        """Return a copy of the model whose accuracy estimates and report use the given held-out galaxies.

        Parameters
        ----------
        preprocessed
            The preprocessed photometry of training galaxies, each held out from at least one network.
        pdfs
            The input PDFs, one per galaxy.
        redshift, weights
            The true redshift and the calibration weight of each galaxy, shape (galaxies,).
        """
        scores, summaries = self.classify_galaxies(preprocessed, pdfs), pdfs.compute_summaries(self.options)
        true_redshift, weights = redshift.astype(np.float32), weights.astype(np.float32)
        held_out = HeldOutScores(scores["confidence"], scores["zphot"], true_redshift, scores["cell"], weights)
        diagnostics = {name: summaries[name] for name in ("zsigma", "zconf")} | pdfs.compute_diagnostics(redshift)
        diagnostics |= self.bands.compute_colour_magnitude(preprocessed.photometry)
        return replace(
            self,
            held_out=held_out,
            held_out_diagnostics={key: column.astype(np.float32) for key, column in diagnostics.items()},
        )

    def choose_cut(self, options: AccuracyOptions, scan: TableScan) -> tuple[ConfidenceCut, dict[str, float]]:
        """Choose the confidence cut for a catalogue, and estimate the accuracy of the selected sample.

        Parameters
        ----------
        options
            The requested cut or accuracy limits.
        scan
            Reads the scores of the catalogue in chunks.

        Returns
        -------
        cut
            The confidence cut.
        metadata
            Its `threshold`, the `boundary`, and the `expected_*` accuracy metrics.
        """
        assert self.held_out is not None
        if self.provenance.is_calibrated_on_augmented_rows:
            if options.accuracy_limits:
                raise InputError(
                    f"No accuracy limit can be met: {AUGMENTED_CALIBRATION_REASON}. Train with keep_real and "
                    f"{MIN_TRAINING_GALAXIES} or more spectra, or use min_confidence or keep_fraction."
                )
            cut = choose_cut(options, scan, DEFAULT_CONFIDENCE_THRESHOLD)
            return cut, {"threshold": cut.threshold, "boundary": self.options.boundary}
        accuracy = self.held_out.estimate_accuracy(
            scan, compute_systematic_margin(self.adaptation, self.held_out, self.options.boundary)
        )
        cut = (
            accuracy.find_loosest_cut(
                options.accuracy_limits, describe_limiting_parts(self.adaptation, self.bands.options.bands)
            )
            if options.accuracy_limits
            else choose_cut(options, scan, DEFAULT_CONFIDENCE_THRESHOLD)
        )
        expected_scores = {
            f"expected_{name}": value for name, value in accuracy.get_expected_scores(cut.threshold).items()
        }
        return cut, {"threshold": cut.threshold, "boundary": self.options.boundary} | expected_scores

    def format_summary_lines(self) -> list[str]:
        lines = [f"{len(self.classifier.networks)} networks predict whether |e| < {self.options.boundary:g}"]
        lines += ["objects that look like the training file's stars lose confidence"] * bool(self.star_classifier)
        if held_out := self.held_out:
            for fraction in (1.0, 0.75):
                selected = select_top_fraction(held_out.confidence, fraction)
                scores = compute_point_metrics(held_out.zphot[selected], held_out.redshift[selected])
                lines.append(f"held out, best {fraction:.0%}: {format_metrics(scores)}")
        return lines
