"""The options of TPZ."""

from dataclasses import dataclass

from rail.afterburner.errors import InputError
from rail.afterburner.pdfs.gridded import ZConfOptions
from rail.afterburner.training.sample_variance import StructureOptions
from rail.afterburner.utils.options import option


@dataclass(frozen=True, kw_only=True)
class TPZOptions(ZConfOptions, StructureOptions):
    """Options for growing the forest and converting its leaves to PDFs."""

    mode: str = option(
        "regression",
        "Split on squared error, or on the impurity of `n_classes` redshift bins.",
        choices=("regression", "classification"),
    )
    n_trees: int = option(100, "Number of trees.", within=(2, 2000))
    n_random: int = option(
        10, "Number of training set copies, divided among the trees. All but the first are perturbed.", within=(1, 2000)
    )
    scatter: float = option(
        0.3, "Perturbation of the copies, in units of the photometric errors.", paper=1.0, within=(0, 10)
    )
    min_leaf: int = option(4, "Minimum number of galaxies in a leaf.", paper=30, within=(1, 100_000))
    feature_fraction: float = option(
        1.0, "Fraction of the features considered at each split.", paper=0.5, within=(0.001, 1)
    )
    thresholds: str = option(
        "random", "Try one random threshold for each feature, or all of them.", paper="best", choices=("random", "best")
    )
    split_terms: int = option(
        4,
        "Regress on this many cosines of the redshift's rank, which separates the modes of a PDF. 0: on the redshift.",
        paper=0,
        within=(0, 32),
    )
    n_classes: int = option(50, "Number of redshift bins in classification mode.", within=(2, 1000))
    split_rows: int = option(
        25_000,
        "Maximum number of galaxies used to fit a tree's splits. Its leaves hold the whole bootstrap sample.",
        paper=4_000_000,
        within=(50, 4_000_000),
    )
    magnitudes: bool = option(True, "Use the magnitudes as features.")
    colours: bool = option(True, "Use the colours of adjacent bands.")
    triplets: bool = option(True, "Use band triplets, the differences of adjacent colours.")
    mixed_colours: int = option(
        12,
        "Number of random linear combinations of the colours to add, which allow oblique splits.",
        paper=0,
        within=(0, 64),
    )
    augmented_share: float = option(
        0.5, "Fraction of the trees that are also trained on the rows marked `augmented`.", paper=1.0, within=(0, 1)
    )
    pool_leaves: bool = option(
        False, "Pool the galaxies of all leaves, instead of weighting each tree equally.", paper=True
    )
    smoothing: float | None = option(
        None, "Width of the Gaussian that smooths the PDFs, in ln(1 + z). Unset: chosen out of bag.", within=(0, 0.5)
    )
    calibrate: bool = option(True, "Sharpen the PDFs and make their PIT uniform, out of bag.", paper=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.magnitudes or self.colours or self.triplets):
            raise InputError("Options magnitudes, colours and triplets are all false. Set at least one to true.")
