"""The Sharpener: a mixture of the incoming PDF and a narrow Gaussian at each neighbour's redshift."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from rail.afterburner.estimators.base import PredictionBatch
from rail.afterburner.estimators.neighbours.model import TrainedNeighbourMethod
from rail.afterburner.estimators.neighbours.options import FineGridOptions, SharpenerOptions
from rail.afterburner.estimators.neighbours.pairs import (
    NeighbourPairs,
    SkyGalaxies,
    SpectroscopicNeighbourIndex,
    compute_companion_counts,
    flag_far_from_spectra,
    stack_pair_inputs,
)
from rail.afterburner.flags import UNUSABLE_FLAGS, Flag
from rail.afterburner.networks.layers import (
    Architecture,
    InputScaler,
    LayerBuilder,
    Tensor,
    TrainedNetwork,
    add_dense_stack,
    average_member_outputs,
    compute_softplus,
)
from rail.afterburner.pdfs.calibration import LogRedshiftGrid
from rail.afterburner.pdfs.gaussians import add_gaussians
from rail.afterburner.pdfs.gridded import GridOptions, Pdfs, compute_cell_edges, compute_off_grid_flags
from rail.afterburner.photometry.features import LinearFeatures
from rail.afterburner.utils.arrays import Array, Columns
from rail.afterburner.utils.metrics import format_metrics
from rail.afterburner.utils.options import Options

MIN_NEIGHBOUR_PEAK_WIDTH, NEIGHBOUR_PEAK_WIDTH_SCALE = 0.0005, 0.002  # In units of 1 + z.
# In search radii. Weights decay beyond it, so that targets outside the spectroscopic footprint are not sharpened.
SCALED_SEPARATION_CUTOFF = 2.5
INCOMING_DENSITY_FLOOR = 1e-3  # Added to a density, so that its logarithm stays finite.
MIN_NEIGHBOUR_WEIGHT = 1e-4  # Relative to the incoming PDF. Peaks with lower weights are not rendered.
# Stored networks were trained on inputs that depend on the constants below, SCALED_SEPARATION_CUTOFF and
# INCOMING_DENSITY_FLOOR. Changing one requires a model migration.
SHARPENER_COMPANION_BANDWIDTHS = (0.002, 0.006, 0.05)  # In ln(1 + z): groups, large-scale structure, background.
PROXIMITY_COMPANION_BANDWIDTH = 0.003  # In ln(1 + z), for the proximity-weighted count.
PROXIMITY_HALF_WEIGHT_SEPARATION = 0.25  # In search radii: the separation with a proximity weight of 0.5.
# In search radii. They bound the logarithm of the separation.
SCALED_SEPARATION_FLOOR, MAX_SCALED_SEPARATION = 0.01, 4 * SCALED_SEPARATION_CUTOFF
PRIOR_DENSITY_FLOOR = 10 * INCOMING_DENSITY_FLOOR  # Bounds the weight at redshifts absent from the training set.


def build_sharpener_architecture(options: SharpenerOptions) -> Architecture:
    """Build the network that maps each pair's inputs to a log-weight correction and an unconstrained peak width.

    Parameters
    ----------
    options
        The layer widths, `hidden_layers`.
    """

    def compute_pair_outputs(layers: LayerBuilder, pairs: Tensor) -> Tensor:
        return layers.add_dense(
            "output", add_dense_stack(layers, "hidden", pairs, options.hidden_layers, "silu"), 2, zeros=True
        )

    return compute_pair_outputs


def compute_peak_widths(output: Tensor, redshift: Tensor, softplus: Any) -> Tensor:
    """Compute the standard deviation in redshift of each neighbour's Gaussian, shape (targets, neighbours).

    Parameters
    ----------
    output
        The network output, shape (targets, neighbours, 2).
    redshift
        The neighbours' redshifts, shape (targets, neighbours).
    softplus
        The softplus function for the array type of `output`.
    """
    return (MIN_NEIGHBOUR_PEAK_WIDTH + NEIGHBOUR_PEAK_WIDTH_SCALE * softplus(output[..., 1])) * (1 + redshift)


@dataclass(frozen=True)
class SharpenerPairEncoder:
    """Encodes each pair as network inputs.

    Attributes
    ----------
    grid, prior_masses
        The training n(z), as the probability mass at each node of the grid.
    search_radius_arcsec
        The median separation of the farthest neighbour in training. Separations are divided by it.
    """

    features: LinearFeatures
    grid: LogRedshiftGrid
    prior_masses: Array
    search_radius_arcsec: float

    def __call__(
        self, targets: SkyGalaxies, pdfs: Pdfs, spectra: SpectroscopicNeighbourIndex, pairs: NeighbourPairs
    ) -> tuple[Array, Array]:
        """Encode the pairs.

        Parameters
        ----------
        targets, pdfs
            The target galaxies and their incoming PDFs.
        spectra, pairs
            The spectroscopic sample, and each target's neighbours in it.

        Returns
        -------
        inputs
            Shape (targets, neighbours, inputs).
        base_log_weights
            Each pair's log-weight before the network's correction, shape (targets, neighbours).
        """
        redshift = spectra.redshift[pairs.neighbour_indices]
        prior_density = self.prior_masses[self.grid.find_nearest_nodes(redshift).clip(max=self.grid.size - 1)] / (
            self.grid.log_step * (1 + redshift)
        )
        log_density = np.log(pdfs.pdf(redshift).astype(np.float32) + np.float32(INCOMING_DENSITY_FLOOR))
        log_ratio = log_density - np.log(prior_density + np.float32(PRIOR_DENSITY_FLOOR))
        scaled_separation = np.minimum(pairs.separation / np.float32(self.search_radius_arcsec), MAX_SCALED_SEPARATION)
        proximity_weights = 1 / (1 + (scaled_separation / PROXIMITY_HALF_WEIGHT_SEPARATION) ** 2)
        counts = compute_companion_counts(spectra, pairs, SHARPENER_COMPANION_BANDWIDTHS, pairs.is_valid)
        counts += compute_companion_counts(spectra, pairs, (PROXIMITY_COMPANION_BANDWIDTH,), proximity_weights)
        target_features, neighbour_features = (
            self.features(targets.magnitudes).T[..., None],
            spectra.gather_features(self.features, pairs),
        )
        # The median neighbour separation measures the local surface density of spectra.
        log_median_separation = np.log(
            scaled_separation[:, [scaled_separation.shape[1] // 2]] + SCALED_SEPARATION_FLOOR
        )
        photometry = [*neighbour_features, *(target_features - neighbour_features)]
        geometry = [
            np.log(scaled_separation + SCALED_SEPARATION_FLOOR),
            np.broadcast_to(log_median_separation, scaled_separation.shape),
        ]
        inputs = [redshift, log_density, log_ratio, *geometry, *(np.log1p(count) for count in counts), *photometry]
        base_log_weights = (
            log_ratio - np.log(2 * scaled_separation.shape[1]) - (scaled_separation / SCALED_SEPARATION_CUTOFF) ** 4
        )
        return stack_pair_inputs(inputs), np.where(pairs.is_valid, base_log_weights, -1e4).astype(np.float32)


@dataclass(frozen=True, repr=False, eq=False)
class TrainedSharpener(TrainedNeighbourMethod):
    """The ensemble of pair networks.

    Attributes
    ----------
    neighbour_weight_scale
        A factor on the neighbours' weights, selected on held-out targets. It is 0 if they do not lower the CDE loss.
    incoming_scores, sharpened_scores
        The metrics of the held-out targets before and after sharpening.
    """

    kind = "Sharpener"
    requires_pdfs = produces_pdfs = True
    extra_option_groups = (FineGridOptions,)

    options: SharpenerOptions
    grid: GridOptions
    pair_encoder: SharpenerPairEncoder
    scaler: InputScaler
    networks: tuple[TrainedNetwork, ...]
    neighbour_weight_scale: float
    incoming_scores: dict[str, float]
    sharpened_scores: dict[str, float]

    def get_output_defaults(self) -> tuple[GridOptions, Options]:
        return self.grid, self.options

    def get_input_pdf_grid(self) -> Array:
        return self.grid.points

    def predict_batch(self, batch: PredictionBatch) -> Columns:
        targets = SkyGalaxies.from_galaxies(batch.galaxies, self.preprocessor)
        return batch.pdf_encoder.encode_pdfs(
            self.sharpen_pdfs(targets, batch.input_pdfs, batch.spectra_index, batch.pdf_encoder.grid_points)
        )

    def sharpen_pdfs(
        self, targets: SkyGalaxies, pdfs: Pdfs, spectra: SpectroscopicNeighbourIndex, grid_points: Array
    ) -> Pdfs:
        """Return the sharpened PDFs. A training galaxy is predicted only by its out-of-bag networks.

        Parameters
        ----------
        targets, pdfs
            The target galaxies and their incoming PDFs.
        spectra
            The spectroscopic sample to search for neighbours.
        grid_points
            The redshifts at which to evaluate the PDFs.
        """
        pairs = spectra.find_nearest(targets, self.options.n_neighbours)
        out_of_bag_mask, training_flags = self.get_out_of_bag_mask_and_flags(targets)
        inputs, base_log_weights = self.pair_encoder(targets, pdfs, spectra, pairs)
        scaled_inputs, redshift = self.scaler(inputs), spectra.redshift[pairs.neighbour_indices]
        output = average_member_outputs(
            [network.predict(build_sharpener_architecture(self.options), scaled_inputs) for network in self.networks],
            out_of_bag_mask,
        )
        flags = (
            targets.flags | pdfs.flags | flag_far_from_spectra(targets, pairs, self.pair_encoder.search_radius_arcsec)
        )
        weight_scales = (
            self.neighbour_weight_scale
            * targets.in_distribution_weight
            * ~(UNUSABLE_FLAGS | Flag.BAD_POSITION).is_set(flags)
        )
        weights = np.exp(np.minimum(base_log_weights + output[..., 0], 30)) * weight_scales[:, None]
        widths = compute_peak_widths(output, redshift, compute_softplus)

        edges = compute_cell_edges(grid_points)
        density = pdfs.compute_bin_probabilities(edges)
        # The neighbours' weights are relative to the whole incoming PDF, including its mass outside this grid.
        on_grid_probability = np.minimum(density.sum(axis=1), 1) * pdfs.on_grid_probability
        density /= np.diff(edges).astype(np.float32)
        is_rendered = (weights > MIN_NEIGHBOUR_WEIGHT) & (grid_points[0] <= redshift) & (redshift <= grid_points[-1])
        peaks = np.stack([weights * is_rendered, redshift, widths], dtype=np.float32)
        add_gaussians(density, grid_points, peaks.reshape(3, -1), np.arange(len(density) + 1) * redshift.shape[1])
        result = Pdfs.from_unnormalized(grid_points, density)
        flags |= training_flags | compute_off_grid_flags(on_grid_probability)
        return Pdfs(grid_points, result.density, on_grid_probability, flags)

    def format_summary_lines(self) -> list[str]:
        return [
            f"{self.options.n_neighbours} neighbours within about {self.pair_encoder.search_radius_arcsec:.0f} arcsec, "
            f"neighbour weight scale {self.neighbour_weight_scale:g}",
            f"incoming: {format_metrics(self.incoming_scores)}",
            f"sharpened, out of fold: {format_metrics(self.sharpened_scores)}",
        ]
