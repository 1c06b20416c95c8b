"""The n(z) that users hold, with its output formats."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from threadpoolctl import threadpool_limits

from rail.afterburner.cosmology.forecast import Forecast, forecast_nz
from rail.afterburner.cosmology.options import ForecastOptions
from rail.afterburner.errors import InputError
from rail.afterburner.flags import Flag
from rail.afterburner.io.catalogue import ESTIMATOR_ATTRIBUTE
from rail.afterburner.io.ensembles import EnsembleReader
from rail.afterburner.io.nz_files import format_shift_priors, to_sacc, write_ensemble, write_sacc, write_txpipe
from rail.afterburner.io.outputs import to_ensemble, write_atomically, write_text_file
from rail.afterburner.io.paths import expand_path, is_file_name
from rail.afterburner.nz.correction import draw_shifted_realizations
from rail.afterburner.nz.options import DensityOptions, NzOptions
from rail.afterburner.nz.result import NzEstimate
from rail.afterburner.nz.uncertainty import NZ_ERROR_COMPONENTS
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.selection.bins import MAX_TOMOGRAPHIC_BINS
from rail.afterburner.utils.arrays import Array, Columns

if TYPE_CHECKING:
    import qp
    import sacc

NZ_FILE_SUFFIXES = {
    "single_NZ": ".hdf5",
    "output": "_samples.hdf5",
    "sacc": ".sacc",
    "txpipe": "_txpipe.hdf5",
    "values": "_values.ini",
    "priors": "_priors.ini",
    "covariance": "_covariance.txt",
}
"""The end of the file name of each n(z) output format, by its tag. The first four are the summarizers' outputs."""
NZ_FILE_NAMES = {tag: f"nz{suffix}" for tag, suffix in NZ_FILE_SUFFIXES.items()}
BIN_STATISTIC_COLUMNS = (
    "n_objects",
    "weight",
    "effective_fraction",
    "correction",
    "effective_spectra",
    "covered",
    "off_grid",
)


class Nz(NzEstimate):
    """Each tomographic bin's redshift distribution, with its uncertainty, its forecast and its file formats."""

    @classmethod
    def read(cls, source: Any) -> Self:
        """Read an n(z) that `write`, the command or a summarizer stored.

        Parameters
        ----------
        source
            An output directory, its nz.hdf5, or the ensemble `single_NZ`. The realisations are read from the
            nz_samples.hdf5 beside it. Without that file they are drawn again, as shifts of the n(z).
        """
        if not is_file_name(source):
            return cls.from_ensemble(EnsembleReader(source, "nz"), GridOptions().points)
        path = expand_path(source)
        path = path / NZ_FILE_NAMES["single_NZ"] if path.is_dir() else path
        nz = cls.from_ensemble(EnsembleReader(path, "nz"), GridOptions().points)
        if not (samples_path := path.with_name(path.stem + NZ_FILE_SUFFIXES["output"])).exists():
            return nz
        samples = EnsembleReader(samples_path, "nz")
        if len(samples) % len(nz) or not np.array_equal(samples.grid, nz.grid):  # type: ignore[arg-type]
            raise InputError(f"{samples_path} does not have the bins and the redshift grid of {path}.")
        return replace(nz, realizations=samples.data_arrays["yvals"][:].reshape(len(nz), -1, len(nz.grid)))

    @classmethod
    def from_ensemble(cls, ensemble: EnsembleReader, default_grid: Array) -> Self:
        """Build an n(z) from any summarizer's ensemble. What the ensemble does not record is NaN.

        Parameters
        ----------
        ensemble
            The reader of an ensemble with one row for each bin.
        default_grid
            The redshift grid to use if the ensemble has none.
        """
        ancil, bin_count = ensemble.ancil, len(ensemble)
        if ancil.has_column("i_realization") or not 0 < bin_count <= MAX_TOMOGRAPHIC_BINS:
            raise InputError(
                f"{ensemble.label} has {bin_count:,} rows, which are not one n(z) for each bin. Give nz.hdf5, which is "
                "a summarizer's single_NZ, and not its realisations."
            )
        stored = ensemble.read(slice(0, bin_count))
        pdfs, table = (
            ensemble.decode(stored, default_grid),
            ancil.read(list(filter(ancil.is_numeric, ancil.column_names))),
        )
        if "mean_covariance" in ancil.column_names:  # Earlier releases stored it as one square column.
            table |= {
                f"mean_covariance_{index}": column for index, column in enumerate(ancil.columns["mean_covariance"][:].T)
            }
        density = stored["yvals"] if "mean_error" in table else pdfs.density
        density = np.where(Flag.BAD_PDF.is_set(pdfs.flags)[:, None], np.nan, density)
        missing_values, covariances = np.full(bin_count, np.nan), _read_covariances(table, bin_count)
        options = NzOptions()
        return cls(
            pdfs.grid,
            density,
            draw_shifted_realizations(
                pdfs.grid, density, np.asarray(sum(covariances.values())), options.create_rng(), options.n_realizations
            ),
            np.append(table.get("z_low", missing_values), table.get("z_high", missing_values)[-1]),
            covariances,
            {name: table.get(name, missing_values) for name in BIN_STATISTIC_COLUMNS},
            [problem for problem in str(ancil.meta.get("problems", "")).split("\n") if problem],
            ancil.meta.get("number_density"),
            ensemble.estimator_name,
        )

    def forecast(self, truth: Any = None, **options: Any) -> Forecast:
        """Forecast σ(S₈) and the w₀–wₐ figure of merit, with and without the error of this n(z).

        Parameters
        ----------
        truth
            A second n(z) of the same bins, against which the bias is computed: an `Nz`, such as the result of
            `Prediction.true_nz`, or anything that `read` accepts.
        **options
            `area`, `number_density`, `probes`, `shape_noise`, `max_multipole` and `max_wavenumber`.
        """
        forecast_options = ForecastOptions(**{name: value for name, value in options.items() if value is not None})
        truth = truth if truth is None or isinstance(truth, NzEstimate) else Nz.read(truth)
        with threadpool_limits(1):
            return forecast_nz(self, forecast_options, None if truth is None else (truth.grid, truth.density))

    def to_qp(self) -> "qp.Ensemble":
        """Return an ensemble with one row per bin.

        Its ancillary data are the columns of `to_pandas`, and `mean_covariance_0`, `mean_covariance_1`…
        """
        return to_ensemble(self._build_ensemble_columns("single_NZ"), self.grid, self._metadata)

    def realizations_to_qp(self) -> "qp.Ensemble":
        """Return an ensemble of the realisations, bin by bin, with ancillary columns `bin_idx` and `i_realization`."""
        return to_ensemble(self._build_ensemble_columns("output"), self.grid, self._metadata)

    def txpipe_to_qp(self) -> "qp.Ensemble":
        """Return an ensemble with one row per bin, and a last row for all bins combined."""
        return to_ensemble(self._build_ensemble_columns("txpipe"), self.grid, self._metadata)

    def to_sacc(self, number_density: float | None = None) -> "sacc.Sacc":
        """Return SACC data with a tracer `source_0`, `source_1`… for each bin that has an n(z).

        The data include the prior `nz_shift` on the mean redshifts.

        Parameters
        ----------
        number_density
            The survey's galaxies per square arcminute before any selection, from which each tracer's `n_eff` follows.
            If None, the option of that name with which the n(z) was estimated.
        """
        metadata = {"n_objects": self.n_objects, "effective_fraction": self.effective_fractions}
        if number_density := DensityOptions(number_density=number_density).number_density or self.number_density:
            metadata["n_eff"] = number_density * self.effective_fractions
        return to_sacc(self.grid, self.density, self.covariance, metadata)

    def write(self, folder: str | os.PathLike[str], name: str = "nz") -> None:
        """Write nz.hdf5 and the other formats that docs/nz.md lists, each atomically.

        Parameters
        ----------
        folder
            The output directory.
        name
            The start of the file names.
        """
        for tag, suffix in NZ_FILE_SUFFIXES.items():
            with write_atomically(Path(folder) / f"{name}{suffix}") as staged_path:
                self.write_file(tag, staged_path)

    def write_file(self, tag: str, path: Path) -> None:
        """Write the n(z) in one output format.

        Parameters
        ----------
        tag
            The format, as a key of `NZ_FILE_NAMES`.
        path
            The output file.
        """
        if tag == "sacc":
            write_sacc(path, self.to_sacc())
        elif tag in ("values", "priors", "covariance"):
            write_text_file(path, format_shift_priors(self.covariance)[tag])
        else:
            (write_txpipe if tag == "txpipe" else write_ensemble)(
                path, self._build_ensemble_columns(tag), self.grid, self._metadata
            )

    @property
    def _metadata(self) -> dict[str, Any]:
        # An HDF5 attribute is limited to 64 kB.
        metadata = {"bin_edges": self.edges, "problems": "\n".join(self.problems)[:60_000]}
        optional_metadata = {"number_density": self.number_density, ESTIMATOR_ATTRIBUTE: self.estimator_name}
        return metadata | {name: value for name, value in optional_metadata.items() if value is not None}

    def _build_ensemble_columns(self, tag: str) -> Columns:
        if tag == "single_NZ":
            # qp cannot index an ensemble with a two-dimensional ancillary column.
            covariance = {
                f"{name}_covariance_{index}": column
                for name, matrix in ({"mean": self.covariance} | self.covariances).items()
                for index, column in enumerate(matrix.T)
            }
            return {"yvals": self.density} | self._build_summary_table() | covariance
        if tag == "output":
            bin_indices, realization_indices = np.indices(self.realizations.shape[:2]).reshape(2, -1)
            density = self.realizations.reshape(-1, len(self.grid))
            return {
                "yvals": density,
                "bin_idx": bin_indices,
                "i_realization": realization_indices,
                "mean": self._compute_moments(density)[0],
            }
        # The combined n(z) is NaN if that of any populated bin is.
        weights, is_populated = self.bin_statistics["weight"], self.bin_statistics["weight"] > 0
        combined_density = (
            np.average(self.density[is_populated], 0, weights[is_populated])
            if is_populated.any()
            else np.nan * self.grid
        )
        return {
            "yvals": np.vstack([self.density, combined_density]),
            "n_objects": np.append(self.n_objects, self.n_objects.sum()),
            "mean_error": np.append(self.mean_error, np.nan),
        }


def _read_covariances(table: Columns, bin_count: int) -> dict[str, Array]:
    """Return the covariance of each error component, from the ancillary columns of `single_NZ`.

    Earlier releases stored only the components' errors and the total covariance. Each of its elements is then divided
    among the components in proportion to the product of their errors.
    """

    def read_matrix(name: str) -> Array:
        missing_values = np.full(bin_count, np.nan)
        return np.column_stack([table.get(f"{name}_covariance_{index}", missing_values) for index in range(bin_count)])

    errors = {name: table[f"error_{name}"] for name in (*NZ_ERROR_COMPONENTS, "clustering") if f"error_{name}" in table}
    if not errors or "spectra_covariance_0" in table:
        return {name: read_matrix(name) for name in errors or NZ_ERROR_COMPONENTS}
    products = {name: np.outer(values, values) for name, values in errors.items()}
    correlation = read_matrix("mean") / np.maximum(sum(products.values()), 1e-300)
    return {name: correlation * product for name, product in products.items()}
