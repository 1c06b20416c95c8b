"""Encoding of PDFs as an estimator's output columns, and decoding of those columns."""

from dataclasses import dataclass, field, replace

import numpy as np

from rail.afterburner.flags import Flag
from rail.afterburner.pdfs.gridded import Pdfs, ZConfOptions
from rail.afterburner.pdfs.mixture_fit import fit_mixtures
from rail.afterburner.pdfs.mixtures import MIXTURE_COLUMNS, MixturePdfs
from rail.afterburner.pdfs.rail_columns import SummaryOptions, compute_rail_columns
from rail.afterburner.pdfs.storage import MIN_SPIKE_PROBABILITY, StorageOptions, broaden_spikes, unpack_densities
from rail.afterburner.utils.arrays import Array, Columns

NON_INHERITED_FLAGS = Flag.TRAINING_ROW | Flag.BAD_POSITION  # These do not indicate an unreliable PDF.
# With fewer grid points, 8-bit quantisation shifts the mean, so zmean is recomputed to agree with qp's.
COARSE_GRID_POINT_THRESHOLD = 64


@dataclass(frozen=True)
class PdfColumnEncoder:
    """The output format of PDFs: the redshifts `grid_points`, the storage format and the summary columns."""

    grid_points: Array
    storage_options: StorageOptions = field(default_factory=StorageOptions)
    zconf_options: ZConfOptions = field(default_factory=ZConfOptions)
    summary_options: SummaryOptions = field(default_factory=SummaryOptions)

    def encode_pdfs(self, pdfs: Pdfs) -> Columns:
        """Return the stored densities, the summary columns, `flags` and `on_grid`.

        Parameters
        ----------
        pdfs
            PDFs on `grid_points`. Their endpoints may be tapered and their spikes broadened in place.
        """
        if self.storage_options.storage == "mixture":
            if not isinstance(pdfs, MixturePdfs):
                self.storage_options.taper_endpoints(pdfs)
                pdfs = fit_mixtures(pdfs)
            return self._append_summaries(pdfs.to_columns(), pdfs, pdfs.compute_summaries(self.zconf_options))
        pdfs = Pdfs(pdfs.grid, pdfs.density, pdfs.on_grid_probability, pdfs.flags)
        self.storage_options.taper_endpoints(pdfs)
        summaries = pdfs.compute_summaries(self.zconf_options)
        if broaden_spikes(pdfs, summaries["zsigma"]):
            summaries = pdfs.compute_summaries(self.zconf_options)
        stored = self.storage_options.encode_densities(pdfs.density)
        if "ypacked" in stored and len(self.grid_points) < COARSE_GRID_POINT_THRESHOLD:
            summaries["zmean"] = Pdfs.from_unnormalized(
                self.grid_points, unpack_densities(stored["ypacked"])
            ).compute_summaries(self.zconf_options)["zmean"]
        return self._append_summaries(stored, pdfs, summaries)

    def _append_summaries(self, stored: Columns, pdfs: Pdfs, summaries: Columns) -> Columns:
        columns = stored | summaries | compute_rail_columns(pdfs, summaries, self.summary_options)
        return columns | {"flags": pdfs.flags, "on_grid": pdfs.on_grid_probability}

    def round_trip_pdfs(self, pdfs: Pdfs) -> Pdfs:
        """Return the PDFs that `decode_pdfs` would give after `encode_pdfs` with gridded storage, without summaries.

        Parameters
        ----------
        pdfs
            PDFs on `grid_points`. Their endpoints are tapered and their spikes broadened in place.
        """
        self.storage_options.taper_endpoints(pdfs)
        narrow_rows = np.flatnonzero(
            pdfs.density.max(axis=1) * (self.grid_points[1] - self.grid_points[0]) > MIN_SPIKE_PROBABILITY
        )
        zsigma = np.full(len(pdfs), np.inf, np.float32)
        zsigma[narrow_rows] = pdfs[narrow_rows].compute_summaries(self.zconf_options)["zsigma"]
        broaden_spikes(pdfs, zsigma)
        stored = self.storage_options.encode_densities(pdfs.density)
        return decode_pdfs(self.grid_points, stored | {"flags": pdfs.flags, "on_grid": pdfs.on_grid_probability})


def decode_pdfs(points: Array, columns: Columns) -> Pdfs:
    """Decode PDFs exactly as a downstream method would read them from a file.

    Parameters
    ----------
    points
        Redshifts of the grid.
    columns
        Output of `PdfColumnEncoder.encode_pdfs`.
    """
    if MIXTURE_COLUMNS[0] in columns:
        return inherit_pdf_metadata(MixturePdfs.from_columns(points, columns), columns)
    density = columns["yvals"] if "yvals" in columns else unpack_densities(columns["ypacked"])
    return inherit_pdf_metadata(Pdfs.from_unnormalized(points, density), columns)


def inherit_pdf_metadata(pdfs: Pdfs, columns: Columns) -> Pdfs:
    """Return a copy of `pdfs` with the flags and on-grid probabilities that an afterburner estimator stored.

    Parameters
    ----------
    pdfs
        Decoded PDFs.
    columns
        Their columns `flags` and `on_grid`. The flags, except `NON_INHERITED_FLAGS`, are added to those of `pdfs`.
    """
    flags = columns["flags"].astype(np.int32) & ~np.int32(NON_INHERITED_FLAGS)
    return replace(pdfs, on_grid_probability=columns["on_grid"].astype(np.float32), flags=pdfs.flags | flags)
