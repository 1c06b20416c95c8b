"""Read qp ensembles of any parameterisation as gridded PDFs."""

import importlib.util
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from rail.afterburner.errors import InputError
from rail.afterburner.io.catalogue import ESTIMATOR_ATTRIBUTE
from rail.afterburner.io.hdf5 import open_hdf5
from rail.afterburner.io.outputs import ENSEMBLE_META_ATTRIBUTE, MIXTURE_GRID_ATTRIBUTE
from rail.afterburner.io.paths import require_file, wrap_read_errors
from rail.afterburner.io.tables import ColumnTable
from rail.afterburner.pdfs.encoder import inherit_pdf_metadata
from rail.afterburner.pdfs.gridded import GridOptions, Pdfs, compute_cell_edges, compute_off_grid_flags
from rail.afterburner.pdfs.mixtures import MixturePdfs
from rail.afterburner.pdfs.storage import unpack_densities
from rail.afterburner.utils.arrays import Array, Columns, concatenate_rows

NATIVE_ANCIL_COLUMNS = ("on_grid", "flags")
# The package that registers each parameterisation with qp. A file can trigger only the imports in this allowlist.
QP_PLUGINS = {"flexzboost": "qp_flexzboost"}
FLEXZBOOST_GRID_SIZE = 301  # The size of RAIL's default grid.
PDF_SAMPLE_BLOCK_COUNT = 20  # Files are often sorted, so a sample is spread over the whole file.


class EnsembleReader:
    """A reader of a qp file or ensemble. `read` fetches the stored arrays, and the thread-safe `decode` builds PDFs.

    Parameters
    ----------
    source
        The path of a qp file, or a `qp.Ensemble`.
    tag
        The name of the input in error messages.

    Attributes
    ----------
    grid
        The ensemble's native redshift grid, or None if its parameterisation has none.
    ancil
        The table of ancillary data.
    estimator_name
        The afterburner estimator that wrote the PDFs, if the ensemble records one.
    is_stored
        Whether the PDFs are read from storage, rather than predicted on demand.
    """

    is_stored = True

    def __init__(self, source: Any, tag: str = "pz") -> None:
        self.label = os.fspath(source) if isinstance(source, str | os.PathLike) else f"the {tag} ensemble"
        with wrap_read_errors(self.label, "a qp ensemble", f"Is {tag} an estimator's output?"):
            tables = _load_qp_tables(source, self.label)
            self.meta = {name: np.asarray(values) for name, values in tables["meta"].items()}
            self.parameterization = np.ravel(self.meta["pdf_name"]).astype(str)[0]
            self.data_arrays = {name: values for name, values in tables["data"].items() if np.ndim(values)}
            self.row_count = len(next(iter(self.data_arrays.values())))
        attributes = dict(getattr(tables, "attrs", None) or getattr(source, ENSEMBLE_META_ATTRIBUTE, {}))
        self.estimator_name: str | None = attributes.get(ESTIMATOR_ATTRIBUTE)
        _import_plugin(self.parameterization, self.label)
        self.ancil = ColumnTable(self.label, tables.get("ancil", {}).items(), attributes)
        self.grid = self._get_native_grid()
        if self.grid is not None and not (len(self.grid) > 1 and (np.diff(self.grid) > 0).all()):
            raise InputError(f"The redshift grid of {self.label} does not increase.")
        self.decode(self.read(slice(0, min(2, len(self)))), np.linspace(0, 3, 4))

    def __len__(self) -> int:
        return self.row_count

    @property
    def has_ids(self) -> bool:
        """Whether the ancillary data has an `id` or `object_id` column."""
        return self.ancil.has_column("id") or self.ancil.has_column("object_id")

    @property
    def is_native(self) -> bool:
        """Whether an afterburner stage wrote the ensemble, as shown by its `NATIVE_ANCIL_COLUMNS`."""
        return all(name in self.ancil.column_names for name in NATIVE_ANCIL_COLUMNS)

    def sample_pdfs(self, sample_size: int, points: Array) -> Pdfs:
        """Return a sample of the PDFs, read in `PDF_SAMPLE_BLOCK_COUNT` evenly spaced blocks.

        Parameters
        ----------
        sample_size
            The approximate number of PDFs. A smaller ensemble is returned whole.
        points
            The redshift grid to use if the ensemble has no native grid.
        """
        starts = np.linspace(0, len(self), PDF_SAMPLE_BLOCK_COUNT + 1).astype(int).tolist()
        blocks = (
            slice(start, min(start + sample_size // PDF_SAMPLE_BLOCK_COUNT, stop)) for start, stop in pairwise(starts)
        )
        return self.decode(concatenate_rows([self.read(rows) for rows in blocks]), points)

    def read(self, rows: slice) -> Columns:
        """Read the stored arrays, including the `NATIVE_ANCIL_COLUMNS` of a native ensemble.

        Parameters
        ----------
        rows
            The row range to read.
        """
        ancil_names = NATIVE_ANCIL_COLUMNS if self.is_native else ()
        with wrap_read_errors(self.label, "a qp ensemble"):
            return {name: np.asarray(values[rows]) for name, values in self.data_arrays.items()} | {
                name: np.asarray(self.ancil.columns[name][rows]) for name in ancil_names
            }

    def iter_chunks(self, slices: Sequence[slice]) -> Iterator[Columns]:
        """Yield the stored arrays of each row range.

        Parameters
        ----------
        slices
            Row ranges in ascending order.
        """
        return map(self.read, slices)

    def decode(self, stored: Columns, points: Array) -> Pdfs:
        """Convert stored arrays to gridded PDFs, on the ensemble's native grid if it has one.

        Parameters
        ----------
        stored
            The arrays from `read` or `iter_chunks`.
        points
            The redshift grid to use if the ensemble has no native grid.
        """
        data = {name: stored[name] for name in self.data_arrays}
        with wrap_read_errors(self.label, f"a qp ensemble of type {self.parameterization}"):
            if self.grid is None:
                pdfs = self._average_over_cells(data, points)
            elif self.parameterization == "mixmod":
                pdfs = MixturePdfs.from_columns(self.grid, data)
            elif self.parameterization == "interp":
                pdfs = Pdfs.from_unnormalized(self.grid, data["yvals"].reshape(-1, len(self.grid)))
            elif self.parameterization == "flexzboost":
                values = self._to_qp_ensemble(data).pdf(self.grid) if len(data["weights"]) else np.empty(0)
                pdfs = Pdfs.from_unnormalized(self.grid, values.reshape(-1, len(self.grid)))
            else:
                is_logarithmic, log_floor = self.meta["packing_type"].item(), self.meta["log_floor"].item()
                pdfs = Pdfs.from_unnormalized(
                    self.grid, unpack_densities(data["ypacked"], log_floor) if is_logarithmic else data["ypacked"]
                )
        return inherit_pdf_metadata(pdfs, stored) if "on_grid" in stored else pdfs

    def _get_native_grid(self) -> Array | None:
        """Return the native redshift grid, or None if the parameterisation has none."""
        if self.parameterization == "mixmod" and MIXTURE_GRID_ATTRIBUTE in self.ancil.meta:
            zmin, zmax, point_count = self.ancil.meta[MIXTURE_GRID_ATTRIBUTE]
            return GridOptions(zmin=zmin, zmax=zmax, nzbins=int(point_count)).points
        # qp normalises the FlexZBoost basis expansion, and removes its spurious peaks, on the evaluation grid.
        if self.parameterization == "flexzboost":
            return np.linspace(self.meta["z_min"].item(), self.meta["z_max"].item(), FLEXZBOOST_GRID_SIZE)
        return (
            np.ravel(self.meta["xvals"]).astype(float) if self.parameterization in ("interp", "packed_interp") else None
        )

    def _average_over_cells(self, data: Columns, points: Array) -> Pdfs:
        """Average each PDF over the cells of `points`, so that a peak narrower than the grid spacing is not lost."""
        arrays = [values.reshape(len(values), -1 if len(values) else 0) for values in data.values()]
        is_valid = np.logical_and.reduce(
            [np.isfinite(v).all(axis=1) & (v.any(axis=1) | (v.shape[1] == 1)) for v in arrays]
        )
        edges = compute_cell_edges(points)
        cdf = np.zeros((len(is_valid), len(edges) + 1))
        if is_valid.any():
            with np.errstate(all="ignore"):
                cdf[is_valid] = self._evaluate_cdf(
                    {name: values[is_valid] for name, values in data.items()}, np.append(0, edges)
                )
        pdfs = Pdfs.from_unnormalized(points, np.diff(cdf[:, 1:]) / np.diff(edges))
        on_grid_probability = np.nan_to_num((cdf[:, -1] - cdf[:, 1]) / np.maximum(1 - cdf[:, 0], 1e-9)).clip(0, 1)
        return replace(
            pdfs,
            on_grid_probability=on_grid_probability.astype(np.float32),
            flags=pdfs.flags | compute_off_grid_flags(on_grid_probability) * is_valid,
        )

    def _evaluate_cdf(self, data: Columns, z: Array) -> Array:
        """Evaluate the CDFs at `z`. The common parameterisations bypass qp, which is 10 to 100 times slower."""
        if self.parameterization == "hist":
            bins = self.meta["bins"].ravel()
            cumulative = np.cumsum(np.pad(data["pdfs"].clip(min=0) * np.diff(bins), ((0, 0), (1, 0))), axis=1)
            return np.array([np.interp(z, bins, row) for row in cumulative / cumulative[:, -1:]])
        if self.parameterization == "quant":
            quantiles = self.meta["quants"].ravel()
            return np.array([np.interp(z, locations, quantiles, 0, 1) for locations in data["locs"]])
        if self.parameterization == "mixmod":
            from scipy.special import ndtr

            weights = data["weights"] / data["weights"].sum(axis=1, keepdims=True)
            components = zip(weights.T[..., None], data["means"].T[..., None], data["stds"].T[..., None], strict=True)
            return np.add.reduce([weight * ndtr((z - mean) / width) for weight, mean, width in components])
        return self._to_qp_ensemble(data).cdf(z)

    def _to_qp_ensemble(self, data: Columns) -> Any:
        import qp

        return qp.from_tables({"meta": self.meta, "data": data})


def open_ensemble(source: Any) -> EnsembleReader:
    """Return a reader of `source`.

    Parameters
    ----------
    source
        The path of a qp file, a `qp.Ensemble`, or an `EnsembleReader`, which is returned unchanged.
    """
    return source if isinstance(source, EnsembleReader) else EnsembleReader(source)


def _import_plugin(parameterization: str, label: str) -> None:
    """Import the package that registers `parameterization` with qp, if it needs one."""
    try:
        if parameterization in QP_PLUGINS:
            importlib.import_module(QP_PLUGINS[parameterization])
    except ImportError as error:
        raise InputError(
            f"{label} holds PDFs of type {parameterization}. Install {QP_PLUGINS[parameterization]} to read them."
        ) from error


def _load_qp_tables(source: Any, label: str) -> Mapping[str, Any]:
    """Return qp's `meta`, `data` and `ancil` tables of `source`. HDF5 datasets are read lazily."""
    path = require_file(source) if isinstance(source, str | os.PathLike) else None
    if path and path.suffix.lower() not in (".fits", ".fit", ".pq"):
        return open_hdf5(path)
    import qp  # Imported lazily: HDF5 files need only h5py.

    if path:
        for plugin in filter(importlib.util.find_spec, QP_PLUGINS.values()):
            importlib.import_module(plugin)
        source = qp.read(str(path))
    if not isinstance(source, qp.Ensemble):
        raise InputError(f"{label} must be a qp ensemble or a file of one, not {type(source).__name__}.")
    shape = (source.npdf, -1 if source.npdf else source.shape[-1])
    data = {name: np.reshape(values, shape) for name, values in source.objdata.items() if np.ndim(values)}
    meta = {name: np.array([values]) if np.size(values) > 1 else values for name, values in source.metadata.items()}
    return {"meta": meta, "data": data, "ancil": source.ancil or {}}
