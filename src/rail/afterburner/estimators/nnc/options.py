"""The options of the NNC."""

from dataclasses import dataclass

from rail.afterburner.networks.tasks import TrainingSchedule
from rail.afterburner.pdfs.gridded import ZConfOptions
from rail.afterburner.utils.options import MethodOptions, option


@dataclass(frozen=True, kw_only=True)
class NNCOptions(ZConfOptions, MethodOptions):
    """Options for the classifier's labels, input features and training."""

    boundary: float = option(0.10, "A redshift counts as an inlier if |e| is below this.", within=(1e-4, 0.9))
    point_estimate: str = option(
        "best",
        "The point estimate to score. `best` minimizes the risk under a loss that saturates for outliers.",
        paper="zmean",
        choices=("best", "zmean", "zmedian", "zmode"),
    )
    regressor: bool = option(False, "Also learn a corrected redshift, score both, and keep the more probable one.")
    triplets: bool = option(True, "Use band triplets in addition to the reference magnitude and the colours.")
    errors: bool = option(True, "Use the photometric errors.", paper=False)
    pdf_shape: bool = option(
        True, "Use the PDF's quantiles and tails in addition to its mean, σ and zconf.", paper=False
    )
    stars: bool = option(
        True, "If the training file has stars, lower the confidence of objects that look like them.", paper=False
    )
    calibrate: bool = option(
        True, "Learn a correction to the PDF's inlier probability, and calibrate it on held-out rows.", paper=False
    )
    n_networks: int = option(5, "Number of networks to average.", within=(2, 100))
    hidden_layers: tuple[int, ...] = option(
        (64, 64), "Widths of the hidden layers.", paper=(100, 200, 100, 50), within=(1, 4096)
    )
    activation: str = option(
        "silu", "Activation function of the hidden layers.", paper="selu", choices=("relu", "selu", "silu")
    )
    validation_fraction: float = option(
        0.2, "Fraction of the galaxies held out from each network.", paper=0.15, within=(0.01, 0.5)
    )
    epochs: int = option(30, "Maximum number of passes over the training set.", paper=1000, within=(1, 100_000))
    patience: int = option(
        8, "Stop after this many epochs without a lower validation loss.", paper=25, within=(1, 100_000)
    )
    batch_size: int = option(512, "Number of galaxies in each optimizer step.", paper=1000, within=(1, 1_000_000))
    learning_rate: float = option(0.004, "Adam's initial learning rate.", paper=0.005, within=(1e-6, 1))
    decay_steps: int = option(3500, "Number of steps over which the learning rate decays tenfold.", within=(1, 10**9))

    @property
    def schedule(self) -> TrainingSchedule:
        """The training schedule of each network."""
        return TrainingSchedule(self.epochs, self.batch_size, self.learning_rate, self.decay_steps, self.patience)
