"""The keys of the random streams, which `SeedOptions.create_rng` takes as its first spawn key."""


class RandomStream:
    """The integer key of each independent use of random numbers.

    Changing a value changes the model trained from a given seed. Values repeat between methods, so this is not an enum.
    """

    SURVEY_SAMPLE = 9
    LOCUS_FIT = 0
    REDSHIFT_JITTER = 20
    FAST_SHIFT_TEST = 21
    EXTRA_FEATURE_LOCUS = 23
    SKY_MAP_FIRST_MIXTURE = 10
    SKY_MAP_SECOND_MIXTURE = 11
    SELECTION_GROUP_FIT = 26
    OFFSET_FIT = 12
    COMPARISON_NOISE = 13
    GOODNESS_OF_FIT = 15
    COVERAGE_SHUFFLE = 19
    IMPORTANCE_WEIGHT_NOISE = 14
    TRAINING_NOISE = 16
    AUGMENTED_ROW_NOISE = 17
    STAR_NOISE = 25
    RECALIBRATION_NOISE = 18
    NZ_CALIBRATION_NOISE = 22
    DOMAIN_CHECK_NOISE = 0
    MOCK_POSITIONS = 0
    SED_MATCH_TARGETS = 0
    SED_MATCH_LOCUS = 1
    SED_MATCH_DRAWS = 2
    TPZ_BOOTSTRAP = 1
    TPZ_CALIBRATION_ROWS = 2
    TPZ_PERMUTATION_IMPORTANCE = 3
    TPZ_OBLIQUE_FEATURES = 4
    TPZ_PERTURBED_COPY = 5
    TPZ_TREE = 6
    REFINER_FOLDS = 1
    REFINER_CALIBRATION_ROWS = 2
    REFINER_HYPERPARAMETER_TRIALS = 3
    REFINER_NETWORKS = 4
    NNC_FOLDS = 1
    NNC_REGRESSOR = 2
    NNC_CLASSIFIER = 3
    STAR_CLASSIFIER = 24
    NEIGHBOUR_TARGETS = 1
    NEIGHBOUR_FOLDS = 2
    NEZNET_NETWORKS = 3
    SHARPENER_THINNING = 3
    SHARPENER_NETWORKS = 4
