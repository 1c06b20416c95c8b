"""The stored names of a model's attributes, and the migrations from earlier formats.

A stored name never changes within a format. To rename an attribute, change its entry here and keep the stored name. To
change what is stored, increment `MODEL_FORMAT` and add a migration. Option groups are stored by option name.
"""

from typing import Any

MODEL_FORMAT = 3

type StoredDocument = dict[str, Any]


# Each stored class, as {stored name: attribute}, in the order in which the names are written.
MODEL_LAYOUT: dict[str, dict[str, str]] = {
    "TrainedChain": {"tpz": "tpz", "refiner": "refiner", "nnc": "nnc", "student": "student"},
    "Student": {
        "options": "options",
        "encoder": "encoder",
        "scaler": "scaler",
        "network": "network",
        "mixture_head": "mixture_head",
        "domain": "domain",
        "calibration_coefficients": "calibration_coefficients",
        "check_scores": "check_scores",
    },
    "StudentEncoder": {"features": "features", "incomplete_band_indices": "incomplete_band_indices"},
    "BoundedMixtureHead": {"zmin": "zmin", "zmax": "zmax", "initial_logits": "initial_logits"},
    "StudentDomain": {"locus": "locus", "band_patterns": "band_patterns"},
    "TrainedTPZ": {
        "training_set": "preprocessor",
        "members": "in_bag_mask",
        "origin": "provenance",
        "options": "options",
        "grid": "grid",
        "features": "features",
        "trees": "forest",
        "renderer": "calibrator",
        "oob_errors": "oob_errors",
        "feature_importances": "feature_importances",
    },
    "TrainedRefiner": {
        "training_set": "preprocessor",
        "members": "in_bag_mask",
        "origin": "provenance",
        "options": "options",
        "grid": "grid",
        "density": "density_ensemble",
        "blend": "blend_weight",
        "renderer": "calibrator",
        "incoming_scores": "incoming_scores",
        "refined_scores": "refined_scores",
        "flattening": "sample_variance_correction",
        "support": "support",
        "population": "population_blend",
    },
    "SpectroscopicSupport": {"projection": "projection", "points": "points", "spectra_per_point": "spectra_per_point"},
    "PopulationBlend": {
        "emulator": "emulator",
        "support": "support",
        "max_spectra_weight": "max_spectra_weight",
        "half_weight_count": "half_weight_count",
    },
    "PopulationEmulator": {
        "population": "population",
        "encoder": "encoder",
        "scaler": "scaler",
        "mixture_head": "mixture_head",
        "network": "network",
        "fold_hashes": "fold_hashes",
        "redshift_sample": "redshift_sample",
        "classifier": "classifier",
        "quasars": "quasars",
    },
    "ObjectClassifier": {"bands": "bands", "encoder": "encoder", "scaler": "scaler", "network": "network"},
    "ClassPrior": {
        "magnitude_knots": "magnitude_knots",
        "fractions": "fractions",
        "mean_fractions": "mean_fractions",
        "false_star_fractions": "false_star_fractions",
        "represented_quasar_fraction": "represented_quasar_fraction",
        "feature_likelihoods": "feature_likelihoods",
    },
    "FeatureLikelihood": {"edges": "edges", "ratios": "ratios"},
    "FluxEncoder": {"error_model": "error_model", "colours": "colours"},
    "CalibratedPopulation": {
        "bands": "bands",
        "filters": "filters",
        "parameters": "parameters",
        "prior_scale": "prior_scale",
        "spectra_count": "spectra_count",
        "has_own_filters": "has_own_filters",
    },
    "FilterCurve": {"name": "name", "wavelengths": "wavelengths", "transmission": "transmission"},
    "Population": {"parameters": "parameters", "stars": "stars", "quasars": "quasars"},
    "TrainedNNC": {
        "training_set": "preprocessor",
        "members": "in_bag_mask",
        "origin": "provenance",
        "options": "options",
        "grid": "grid",
        "features": "features",
        "regressor": "regressor",
        "classifier": "classifier",
        "calibration": "calibration_coefficients",
        "cells": "cells",
        "held_out": "held_out",
        "star_finder": "star_classifier",
        "held_out_diagnostics": "held_out_diagnostics",
        "spectra_magnitudes": "spectra_magnitudes",
    },
    "TrainedNezNet": {
        "training_set": "preprocessor",
        "members": "in_bag_mask",
        "origin": "provenance",
        "options": "options",
        "nodes": "node_encoder",
        "networks": "networks",
        "threshold": "threshold",
        "held_out_confidence": "held_out_confidence",
        "held_out_physical": "held_out_is_physical",
    },
    "TrainedSharpener": {
        "training_set": "preprocessor",
        "members": "in_bag_mask",
        "origin": "provenance",
        "options": "options",
        "grid": "grid",
        "pair_inputs": "pair_encoder",
        "scaler": "scaler",
        "networks": "networks",
        "strength": "neighbour_weight_scale",
        "incoming_scores": "incoming_scores",
        "sharpened_scores": "sharpened_scores",
    },
    "Preprocessor": {
        "galaxies": "training_row_index",
        "bands": "bands",
        "locus": "locus",
        "depth": "noise_model",
        "spectra": "stored_sample",
        "adaptation": "adaptation",
        "extras": "extra_features",
        "classifier": "classifier",
    },
    "ExtraFeatureTransformer": {"names": "names", "knots": "knots", "scores": "normal_scores", "locus": "locus"},
    "StarSample": {
        "flux": "flux",
        "flux_errors": "flux_errors",
        "features": "features",
        "hashes": "magnitude_hashes",
        "per_galaxy": "star_to_galaxy_ratio",
    },
    "Bands": {
        "columns": "options",
        "reference_band": "reference_index",
        "softening_magnitudes": "softening_magnitudes",
        "depths": "depths",
        "median_errors": "median_errors",
        "uses_upper_limits": "uses_upper_limits",
    },
    "LocusMixture": {
        "magnitude_range": "magnitude_range",
        "least_log_density": "log_density_threshold",
        "weights": "weights",
        "means": "means",
        "covariances": "covariances",
        "deviates": "normal_deviates",
    },
    "TrainingRowIndex": {"magnitude_hashes": "magnitude_hashes", "identities": "matcher"},
    "DuplicateMatcher": {
        "magnitudes": "magnitudes",
        "errors": "errors",
        "id_keys": "id_keys",
        "error_tolerances": "error_tolerances",
        "faintest_magnitudes": "faintest_magnitudes",
        "magnitude_tolerance": "magnitude_tolerance",
        "magnitude_tolerance_by_id": "magnitude_tolerance_by_id",
    },
    "InBagMask": {"trained_on": "packed_bits", "count": "member_count"},
    "TrainingProvenance": {
        "catalogue_rows": "row_count",
        "incoming_estimator": "estimator_description",
        "incoming_shapes": "pdf_shape_statistics",
        "id_col": "id_col",
        "calibrated_on_augmented_rows": "is_calibrated_on_augmented_rows",
        "observed_galaxy_count": "observed_galaxy_count",
        "augmented_row_count": "augmented_row_count",
        "has_population": "has_population",
    },
    "PdfShapeStatistics": {"log_width_edges": "log_width_edges", "medians": "medians", "scatters": "scatters"},
    "TrainingNoiseModel": {"depth": "depth", "noisy_from": "error_ratio_threshold"},
    "StoredTrainingSample": {
        "roster_places": "training_row_indices",
        "extra_features": "features",
        "flux": "flux",
        "flux_errors": "flux_errors",
        "redshift": "redshift",
        "weights": "weights",
        "survey_weights": "importance_weights",
        "glance": "fast_shift_test",
        "copy_flux": "augmented_flux",
        "copy_errors": "augmented_flux_errors",
        "selections": "selections",
        "stars": "stars",
        "label_uncertainties": "label_uncertainties",
    },
    "FastShiftTest": {
        "share_inside": "selected_fraction",
        "window": "common_selection",
        "mixture": "mixture",
        "remoteness": "mean_log_distance",
    },
    "CommonSelection": {
        "reference_band": "reference_band_index",
        "magnitude_range": "magnitude_range",
        "bands": "band_indices",
        "least_flux": "min_flux",
        "n_bands": "total_band_count",
    },
    "ColourMixture": {"weights": "weights", "means": "means", "precisions": "precisions"},
    "Adaptation": {
        "survey_zero_points": "survey_zero_points",
        "field_zero_points": "field_zero_points",
        "chosen_by_user": "has_user_zero_points",
        "covariance": "offset_covariance",
        "uncertainty": "relative_offset_error",
        "noise": "noise_model",
        "scatter": "excess_noise",
        "evidence": "diagnostics",
        "fault": "failure_reason",
        "second_calibration": "second_calibration",
        "unrepresented_population": "unrepresented_population",
        "ignored_features": "ignored_features",
        "class_prior": "class_prior",
    },
    "ZeroPoints": {
        "patches": "sky_partition",
        "offsets": "offsets",
        "errors": "errors",
        "terms": "colour_terms",
        "file_offsets": "file_offsets",
    },
    "FileOffsets": {"file_keys": "file_keys", "offsets": "offsets"},
    "SecondCalibration": {
        "offsets": "offsets",
        "fraction": "fraction",
        "reference_band_index": "reference_band_index",
        "magnitude_range": "magnitude_range",
        "logit_range": "logit_range",
    },
    "UnrepresentedPopulation": {
        "softening": "softening",
        "mixture": "mixture",
        "component_probabilities": "component_probabilities",
        "fraction": "fraction",
        "sky_partition": "sky_partition",
        "region_probabilities": "region_probabilities",
        "band_indices": "band_indices",
    },
    "ColourTerms": {"pairs": "band_pairs", "colours": "colour_quantiles", "coefficients": "coefficients"},
    "SkyPartitionTree": {"axes": "split_axes", "cuts": "split_thresholds", "children": "children", "bounds": "bounds"},
    "FluxErrorModel": {"variance_terms": "variance_coefficients", "ratio_range": "error_ratio_range"},
    "SurveyNoiseModel": {
        "reference_band": "reference_band_index",
        "depth": "error_model",
        "changes": "depth_change_signs",
        "brightness": "reference_fluxes",
        "patterns": "relative_errors",
        "thresholds": "detection_thresholds",
    },
    "ExcessNoise": {"floor": "magnitude_floor", "factor": "error_factor"},
    "AdaptationDiagnostics": {
        "n_rows": "row_count",
        "digest": "digest",
        "covered": "covered_fraction",
        "effective_spectra": "effective_sample_size",
        "limits": "limiting_magnitudes",
        "colour_edges": "colour_edges",
        "colour_counts": "colour_counts",
        "n_copies": "augmented_row_count",
        "leftover": "residual_offsets",
        "sample_digest": "sample_digest",
        "sample_seed": "sample_seed",
        "shift_test": "shift_test",
    },
    "LinearFeatures": {"names": "names", "weights": "weights"},
    "DecisionForest": {
        "roots": "root_indices",
        "links": "node_links",
        "thresholds": "thresholds",
        "member_starts": "leaf_sample_offsets",
        "member_weights": "leaf_sample_weights",
        "n_features": "feature_count",
        "grid_size": "grid_size",
        "member_nodes": "leaf_sample_grid_indices",
    },
    "PdfCalibrator": {
        "training_nz": "prior",
        "grid": "grid",
        "smoothing": "smoothing_bandwidth",
        "sharpening": "sharpening",
        "pit_density": "pit_density_coefficients",
    },
    "LogRedshiftGrid": {"log_step": "log_step", "size": "size"},
    "TrainedNetwork": {"losses": "loss_history", "kernels": "kernels", "biases": "biases"},
    "InputScaler": {"means": "means", "scales": "scales"},
    "MixtureDensityEnsemble": {"encoder": "encoder", "mixture": "mixture_head", "networks": "networks"},
    "RefinerInputEncoder": {
        "uses_errors": "uses_errors",
        "features": "features",
        "photometry_scaler": "photometry_scaler",
        "shape_scaler": "shape_scaler",
    },
    "MixtureDensityHead": {"anchors": "initial_means", "scale": "log_redshift_scale", "narrowest": "min_width"},
    "NetworkEnsemble": {"scaler": "scaler", "networks": "networks"},
    "StarGalaxyClassifier": {
        "features": "features",
        "extras": "extra_features",
        "scaler": "scaler",
        "networks": "networks",
    },
    "ColourMagnitudeCells": {
        "axes": "axis_features",
        "brightness_edges": "magnitude_edges",
        "colour_edges": "colour_edges",
    },
    "HeldOutScores": {
        "confidence": "confidence",
        "zphot": "zphot",
        "redshift": "redshift",
        "cells": "cell_indices",
        "weights": "weights",
    },
    "NezNetNodeEncoder": {"reach_arcsec": "search_radius_arcsec", "features": "features", "scaler": "scaler"},
    "SharpenerPairEncoder": {
        "training_nz": "prior_masses",
        "reach_arcsec": "search_radius_arcsec",
        "features": "features",
        "grid": "grid",
    },
}

_RENAMED_SINCE_FORMAT_1 = {
    "TrainedNNC": {"diagnostics": "held_out_diagnostics"},
    "Bands": {"options": "columns", "reference": "reference_band", "limits": "softening_magnitudes"},
    "LocusMixture": {"extent": "magnitude_range", "rarest": "least_log_density"},
    "DecisionForest": {"members": "member_nodes"},
    "PdfCalibrator": {"prior": "training_nz"},
    "LogRedshiftGrid": {"step": "log_step"},
    "TrainedNetwork": {"history": "losses"},
    "RefinerInputEncoder": {"errors": "uses_errors"},
    "NezNetNodeEncoder": {"reach": "reach_arcsec"},
    "SharpenerPairEncoder": {"prior": "training_nz", "reach": "reach_arcsec"},
}
_NEW_SINCE_FORMAT_1: dict[str, StoredDocument] = {
    "DecisionForest": {"member_weights": None},
    "TrainedChain": {"nnc": None},
    "Bands": {"uses_upper_limits": False},
    "TrainedRefiner": {"flattening": None},
    "TrainedNNC": {"star_finder": None, "spectra_magnitudes": None},
}
_NEW_SINCE_FORMAT_2: dict[str, StoredDocument] = {
    "Adaptation": {
        "second_calibration": None,
        "unrepresented_population": None,
        "ignored_features": [],
        "class_prior": None,
    },
    "Preprocessor": {"classifier": None},
    "TrainedChain": {"student": None},
    "AdaptationDiagnostics": {"sample_digest": "", "sample_seed": 0, "shift_test": None},
    "ZeroPoints": {"file_offsets": None},
    "StoredTrainingSample": {"stars": None, "label_uncertainties": None},
    "TrainingProvenance": {
        "calibrated_on_augmented_rows": False,
        "observed_galaxy_count": None,
        "augmented_row_count": None,
        "has_population": False,
    },
    "TrainedRefiner": {"support": None, "population": None},
}
FORMAT_1_KIND_ALIASES = {"TPZ and Refiner": "Afterburner"}  # The data challenge's model.


def get_layout_name(component_type: type) -> str:
    """Return the key in `MODEL_LAYOUT` of a class, or of its nearest base class that has one.

    Parameters
    ----------
    component_type
        The class of a model or of one of its components.
    """
    return next(base.__name__ for base in component_type.__mro__ if base.__name__ in MODEL_LAYOUT)


def migrate_from_format_2(class_name: str, stored: StoredDocument) -> StoredDocument:
    """Convert one stored component from format 2 to format 3. Options that format 2 lacks take their defaults.

    Parameters
    ----------
    class_name, stored
        As for `migrate_from_format_1`.
    """
    return stored | _NEW_SINCE_FORMAT_2.get(class_name, {})


def migrate_from_format_1(class_name: str, stored: StoredDocument) -> StoredDocument:
    """Convert one stored component from format 1 to format 2. Nested components are migrated as they are decoded.

    Parameters
    ----------
    class_name
        The component's class name, as a key of `MODEL_LAYOUT`.
    stored
        The component's JSON object in format 1.
    """
    renamed_keys = _RENAMED_SINCE_FORMAT_1.get(class_name, {})
    stored = {renamed_keys.get(name, name): value for name, value in stored.items()} | _NEW_SINCE_FORMAT_1.get(
        class_name, {}
    )
    if class_name == "Bands":  # Format 1 models were trained without an extinction correction.
        stored["columns"] = stored["columns"] | {"ebv_col": "none"}
    if "membership" not in stored:
        return stored
    membership = stored.pop("membership")
    training_row_index = {"magnitude_hashes": membership["hashes"], "identities": None}
    preprocessor = {"bands": stored.pop("bands"), "locus": stored.pop("locus"), "galaxies": training_row_index}
    preprocessor |= dict.fromkeys(("depth", "spectra", "adaptation", "extras"))
    if class_name in ("TrainedTPZ", "TrainedRefiner"):
        stored["options"] = stored["options"] | {"same_field": True}
    if class_name == "TrainedNNC":
        stored["options"] = stored["options"] | {"stars": False}
    in_bag_mask = {"trained_on": membership["bits"], "count": membership["n_members"]}
    return stored | {
        "training_set": preprocessor,
        "members": in_bag_mask,
        "origin": dict.fromkeys(("catalogue_rows", "incoming_estimator", "incoming_shapes", "id_col")),
    }
