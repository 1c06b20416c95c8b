"""The reasons, besides the width of its PDF, for which a galaxy's redshift is less certain."""

import enum


class Risk(enum.Enum):
    """A cause of a lower confidence. Its value describes it, with a placeholder for its size from 0 to 1."""

    STAR = "it is a star, with a probability of {:.0%}"
    UNREPRESENTED = "it is of a kind that the spectra lack, such as a star, with a probability of {:.0%}"
    FEW_FAINT_SPECTRA = "few spectra are as faint, which leaves a probability of {:.0%} that its type is new"
    FAR_FROM_TRAINING = "its colours or magnitudes are rare among the spectra, which costs {:.0%} of the confidence"
    EXCESS_NOISE = "it is noisier than the spectra, so its PDF is widened, with a weight of {:.0%}"
    OFF_GRID = "{:.0%} of its probability lies off the redshift grid"
