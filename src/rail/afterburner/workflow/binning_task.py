"""Chunked assignment of a catalogue's selected galaxies to tomographic bins."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rail.afterburner.io.catalogue import Catalogue, CatalogueOptions
from rail.afterburner.io.ensembles import open_ensemble
from rail.afterburner.io.inputs import AlignedInputs, InputChunk
from rail.afterburner.io.outputs import OutputWriter
from rail.afterburner.io.settings import Settings
from rail.afterburner.io.streaming import RowTask
from rail.afterburner.pdfs.gridded import GridOptions, ZConfOptions
from rail.afterburner.selection.bins import SURVEY_BIN_COLUMN, SURVEY_COLUMNS, BinOptions, PointOptions
from rail.afterburner.selection.cuts import SAMPLE_WEIGHT_COLUMN
from rail.afterburner.selection.marking import scan_scores
from rail.afterburner.selection.pdf_scores import compute_scores_from_pdfs
from rail.afterburner.utils.arrays import Columns, make_row_slices
from rail.afterburner.utils.progress import log
from rail.afterburner.workflow.scored_sample import resolve_score_table, resolve_zphot_column
from rail.afterburner.workflow.summary import fit_bin_rule


class BinningTask(RowTask):
    """The assignment of galaxies to tomographic bins.

    Parameters
    ----------
    pz
        The galaxies' PDFs, in a file or in memory.
    scores
        Their point estimates and selection. If None, see `resolve_score_table` and `compute_scores_from_pdfs`.
    settings
        The user's options.
    """

    def __init__(self, pz: Any, scores: Any, settings: Settings) -> None:
        self._ensemble = open_ensemble(pz)
        table, point_options = resolve_score_table(self._ensemble, scores), settings.get_options(PointOptions)
        zphot_col = resolve_zphot_column(table, point_options)
        self._grid_points = settings.get_options(GridOptions).points
        options = settings.get_options(BinOptions)
        is_default_estimate = point_options.zphot_col is None and zphot_col != "z_neighbour"
        self._fit_rule = functools.partial(
            fit_bin_rule,
            options=options,
            cut_metadata=_read_cut_metadata(table),
            zphot_col=zphot_col,
            is_default_zphot=is_default_estimate,
        )
        has_survey_bins = table.has_column(SURVEY_BIN_COLUMN)
        self._has_provisional_edges = options.bin_edges is None and not has_survey_bins  # Until `finalize_output`.
        self.rule = self._fit_rule(
            table.iter_chunks([SURVEY_BIN_COLUMN], make_row_slices(len(table))) if has_survey_bins else []
        )

        inputs = AlignedInputs(table, self._ensemble, CatalogueOptions())
        if table.has_column(zphot_col) and self.rule.min_bin_probability is None:
            inputs.ensemble = None  # The PDFs are validated, and binning does not read them.
        super().__init__(
            inputs, settings, list(filter(table.has_column, ("selected", "flags", zphot_col, *SURVEY_COLUMNS)))
        )

    def process_chunk(self, chunk: InputChunk) -> Columns:
        table, zphot_col = chunk.columns, self.rule.zphot_col
        pdfs = self._ensemble.decode(chunk.stored_pdfs, self._grid_points) if chunk.stored_pdfs else None
        if pdfs is not None and zphot_col not in table:
            table = table | pdfs.compute_summaries(ZConfOptions())
        if pdfs is not None and "selected" not in table:
            table = table | compute_scores_from_pdfs(pdfs, table[zphot_col]) | {"flags": pdfs.flags}
        selected = table["selected"] != 0
        if self._has_provisional_edges:
            bins = {"tomo_bin_index": selected.astype(np.int32)}  # The edges are not known yet.
        else:
            bins = self.rule.assign_rows(table | {"zphot": table[zphot_col]}, pdfs)
        weights = {SAMPLE_WEIGHT_COLUMN: table[SAMPLE_WEIGHT_COLUMN]} if SAMPLE_WEIGHT_COLUMN in table else {}
        return (
            {"zphot": table[zphot_col], "flags": table.get("flags", np.zeros(len(selected), np.int32))} | bins | weights
        )

    def finalize_output(self, output: OutputWriter) -> None:
        if self._has_provisional_edges:
            zphot, bins = output.columns["zphot"], output.columns["tomo_bin_index"]
            names = ("zphot", "selected", SAMPLE_WEIGHT_COLUMN)
            self.rule = self._fit_rule(scan_scores(output.columns | {"selected": bins}, names))
            for rows in make_row_slices(output.row_count):
                bins[rows] = self.rule.assign_galaxies(zphot[rows], bins[rows] == 1, None)["tomo_bin_index"]
        output.meta |= self.rule.metadata
        if self.rule.has_edges:
            edges_text = ", ".join(f"{edge:.4f}" for edge in self.rule.edges)
            log.info("Bin edges: %s (bin_by: %s)", edges_text, self.rule.option_values["bin_by"])


def _read_cut_metadata(scores: Catalogue) -> Mapping[str, Any]:
    """Return the metadata of the cut that selected the galaxies in `scores`.

    qp's writer drops attributes, in which case the threshold is recovered from the NNC's columns.
    """
    if not scores.has_column("selected"):
        return {"threshold": 0.0}
    if "threshold" in scores.meta or not (scores.has_column("cell") and scores.has_column("confidence")):
        return scores.meta
    chunks = scores.iter_chunks(["confidence", "selected"], make_row_slices(len(scores)))
    threshold = min(float(chunk["confidence"][chunk["selected"] != 0].min(initial=1)) for chunk in chunks)
    return {"threshold": threshold, "selected_by_nnc": True}
