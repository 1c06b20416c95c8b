"""Every threshold at which a survey is rejected, flagged, or treated as matching a model."""

from rail.afterburner.adaptation.goodness_of_fit import ExcessNoise

# Rejection: no correction can make the redshifts right.
MIN_SURVEY_COVERED_FRACTION = 0.5
MIN_OBSERVED_COVERED_FRACTION = 0.1  # If augmented rows supply the rest. Only this overlap measures the zero points.
MAX_ERROR_OVERSTATEMENT = 3.0  # The ratio of the stated errors to the whole scatter of the colours.
# A survey is rejected if its excess noise exceeds both limits. Between cameras it is about 0.03 mag, or a factor of 2.
MAX_EXCESS_NOISE = ExcessNoise(magnitude_floor=0.06, error_factor=2.5)
# Without stated errors, all the additional noise of a shallower survey counts as excess noise.
MAX_EXCESS_NOISE_WITHOUT_ERRORS = ExcessNoise(magnitude_floor=0.15)

# Parts of a survey. A second calibration must gain this much log-likelihood per galaxy over a broader single one, and
# its galaxy population must be within this total variation distance of the first's.
MIN_SECOND_CALIBRATION_GAIN, MAX_CALIBRATION_POPULATION_DISTANCE = 0.025, 0.15
MAX_MAGNITUDE_DEPENDENT_OFFSET = 0.1  # Magnitudes, if the two calibrations have disjoint magnitude ranges.
MAX_MULTIBAND_OFFSET = 0.15  # Magnitudes. Rows that are off by more in two bands are unrepresented objects instead.
MIN_UNREPRESENTED_FRACTION = 0.005  # A smaller population is about as rare as the spectra's own stars and blends.
MAX_UNREPRESENTED_PROBABILITY = 0.2  # An object with a higher probability is flagged.
MAX_FEATURE_SHIFT = 0.25  # Of an extra feature, in units of its scatter at fixed photometry.
MIN_SIZE_INFORMATION = -0.02  # Nats per object, that the sizes give about the colours. Below it they are rejected.

# Domain shift that a model leaves uncorrected. A severe one rejects the survey, and a moderate one any accuracy limit.
# A shift of this `PhotometricShiftEstimate.chi_squared_per_galaxy` degrades the CDE score by at least a third.
# For LSST's bands it corresponds to 0.04 mag in r.
SEVERE_CHI_SQUARED_PER_GALAXY = 0.7
MODERATE_CHI_SQUARED_PER_GALAXY = 0.3
# In magnitudes. A colour offset along the locus has a low chi-squared but biases redshifts the most.
SEVERE_COLOUR_OFFSET, MODERATE_COLOUR_OFFSET = 0.07, 0.04
# Errors underestimated by a factor of 2 halve the CDE score. Most catalogues underestimate them slightly.
SEVERE_EXCESS_NOISE = ExcessNoise(magnitude_floor=0.045, error_factor=1.85)
MODERATE_EXCESS_NOISE = ExcessNoise(magnitude_floor=0.03, error_factor=1.6)
MAX_OUT_OF_DISTRIBUTION_FRACTION = 0.2  # Above this fraction, `FastShiftTest` is insufficient and the full fit runs.
MAX_MEAN_EXCESS_NOISE_WEIGHT = 0.5
MAX_UNREPRESENTED_GROWTH = 2.0  # The ratio of the unrepresented fraction to the one that the model allows for.

# `FastShiftTest`, which screens a survey before the full comparison.
# Each tuple holds the χ² per galaxy of the offsets and colour terms, the largest colour offset in magnitudes, and the
# excess mean log Mahalanobis distance. Below the lenient thresholds the full estimate would not reject the survey, and
# below the strict ones it would not report a moderate shift either.
LENIENT_SHIFT_THRESHOLDS, STRICT_SHIFT_THRESHOLDS = (0.45, 0.05, 0.42), (0.2, 0.03, 0.15)
MIN_RELATIVE_SELECTED_FRACTION = 0.7  # The fraction of the survey that passes the selection, over `selected_fraction`.

# A model is left unchanged if the survey agrees with its current adaptation within these tolerances.
UNCHANGED_OFFSET_TOLERANCE = 0.01  # Magnitudes, as the RMS over galaxies and bands.
UNCHANGED_WEIGHT_TOLERANCE = 0.2  # Total variation distance between the normalized importance weights.
UNCHANGED_EXCESS_NOISE_TOLERANCE = ExcessNoise(magnitude_floor=0.01, error_factor=0.25)
