"""The options of NezNet and the Sharpener."""

from dataclasses import dataclass

from rail.afterburner.estimators.neighbours.pairs import MAX_SKY_NEIGHBOURS
from rail.afterburner.pdfs.gridded import MAX_GRID_POINTS, ZConfOptions
from rail.afterburner.utils.options import MethodOptions, Options, option


@dataclass(frozen=True, kw_only=True)
class NezNetOptions(MethodOptions):
    """Pair selection, pair labels, network architecture and training."""

    n_neighbours: int = option(30, "Number of spectroscopic neighbours per target.", within=(1, MAX_SKY_NEIGHBOURS))
    delta_z: float = option(
        0.08, "A pair is physical if |Δz| is below this times 1 + the neighbour's z.", within=(1e-4, 1)
    )
    architecture: str = option(
        "edge_conv",
        "Pair layer: with message passing (edge_conv) or without (deep_set).",
        choices=("edge_conv", "deep_set"),
    )
    angular_input: str = option(
        "separation",
        "Geometric input of a pair: none, the separation, or the offsets in RA and Dec.",
        paper="none",
        choices=("none", "separation", "offsets"),
    )
    colours: bool = option(
        True, "Use standardised colours and brightness instead of magnitudes scaled to [0, 1].", paper=False
    )
    clustering: bool = option(
        True, "Add the count of other neighbours at each neighbour's redshift as an input.", paper=False
    )
    units: int = option(32, "Width of every layer.", within=(1, 1024))
    target_layers: tuple[int, ...] = option(
        (64, 64), "Widths of additional layers applied to the target node only.", paper=(), within=(1, 1024)
    )
    scatter: float = option(
        0.75, "Noise added to target magnitudes in training, in units of their errors.", paper=0.0, within=(0, 10)
    )
    n_networks: int = option(4, "Number of networks. Each holds out one fold of the targets.", within=(2, 100))
    n_averaged: int = option(
        2, "Number of networks averaged for a galaxy outside the training set.", paper=1, within=(1, 100)
    )
    epochs: int = option(40, "Number of training epochs.", paper=120, within=(1, 100_000))
    batch_size: int = option(32, "Targets per batch, each with all its pairs.", paper=16, within=(1, 100_000))
    learning_rate: float = option(0.005, "Adam's learning rate.", paper=0.001, within=(1e-6, 1))
    anneal: bool = option(True, "Decay the learning rate to zero instead of using early stopping.", paper=False)
    max_targets: int = option(
        30_000, "Maximum number of training targets. All rows are used as neighbours.", within=(50, 1_000_000)
    )


@dataclass(frozen=True, kw_only=True)
class SharpenerOptions(ZConfOptions, MethodOptions):
    """Pair network architecture and training. The Sharpener has no reference paper, so `preset` has no effect."""

    n_neighbours: int = option(60, "Number of spectroscopic neighbours per target.", within=(1, MAX_SKY_NEIGHBOURS))
    hidden_layers: tuple[int, ...] = option((32, 32), "Widths of the hidden layers.", within=(1, 1024))
    n_networks: int = option(4, "Number of networks. Each holds out one fold of the targets.", within=(2, 100))
    epochs: int = option(10, "Number of training epochs.", within=(1, 100_000))
    learning_rate: float = option(0.01, "Adam's peak learning rate.", within=(1e-6, 1))
    max_targets: int = option(
        30_000, "Maximum number of training targets. All rows are used as neighbours.", within=(50, 1_000_000)
    )


@dataclass(frozen=True, kw_only=True)
class FineGridOptions(Options):
    """The Sharpener's output grid, which must be finer than that of `nzbins`."""

    n_points: int = option(1450, "Number of evenly spaced grid points from zmin to zmax.", within=(50, MAX_GRID_POINTS))
