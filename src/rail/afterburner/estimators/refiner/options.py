"""The options of the Refiner."""

from dataclasses import dataclass, replace

from rail.afterburner.errors import InputError
from rail.afterburner.networks.layers import Architecture
from rail.afterburner.networks.mixture_density import build_mixture_architecture, build_schedule
from rail.afterburner.networks.tasks import TrainingSchedule
from rail.afterburner.pdfs.gridded import ZConfOptions
from rail.afterburner.training.sample_variance import StructureOptions
from rail.afterburner.utils.options import option


@dataclass(frozen=True, kw_only=True)
class RefinerOptions(ZConfOptions, StructureOptions):
    """Options for the mixture density networks. The Refiner is not from a paper, so `preset` has no effect."""

    n_networks: int = option(5, "Number of networks. Each holds out one fold of the galaxies.", within=(2, 100))
    hidden_layers: tuple[int, ...] = option((60, 60, 60, 60), "Widths of the hidden layers.", within=(1, 4096))
    n_gaussians: int | None = option(
        None, "Number of Gaussians in ln(1 + z) per network. Unset: 6, or 12 with `same_field`.", within=(1, 64)
    )
    errors: bool = option(True, "Use the photometric errors.")
    pdf_shape: bool | None = option(
        None, "Use the incoming PDF's position, quantiles and tails as inputs. Unset: true unless it is TPZ's."
    )
    scatter: float = option(0.5, "Jitter of the photometry in each epoch, in units of its errors.", within=(0, 10))
    epochs: int | None = option(
        None, "Passes over the training set. Unset: 120 for 10,000 galaxies, and fewer for more.", within=(1, 100_000)
    )
    learning_rate: float = option(0.005, "Adam's peak learning rate.", within=(1e-6, 1))
    weight_decays: tuple[float, ...] = option(
        (0.04, 0.2),
        "Weight decays to try on the first fold, for 10,000 galaxies. Chosen by the one-standard-error rule.",
        within=(0, 10),
    )
    blend: float | None = option(
        None, "Mixing weight of the networks in the PDF. Unset: chosen on held-out folds.", within=(0, 1)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.weight_decays:
            raise InputError("Option weight_decays needs at least one value.")

    @property
    def component_count(self) -> int:
        """The number of Gaussians per network. Resolving a field's large-scale structure needs more of them."""
        return self.n_gaussians or (12 if self.same_field else 6)

    @property
    def architecture(self) -> Architecture:
        """The architecture of each network."""
        return build_mixture_architecture(self.hidden_layers, self.component_count)

    def build_schedule(self, galaxy_count: int, weight_decay: float) -> TrainingSchedule:
        """Build the training schedule. A larger training set gets fewer epochs and less weight decay.

        Parameters
        ----------
        galaxy_count
            The number of training rows.
        weight_decay
            The weight decay for a training set of `mixture_density.REFERENCE_TRAINING_SET_SIZE` rows.
        """
        schedule = build_schedule(galaxy_count, self.learning_rate, weight_decay)
        return replace(schedule, epoch_count=self.epochs or schedule.epoch_count)
