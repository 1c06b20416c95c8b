"""The optional summary columns of RAIL's estimators, with RAIL's names."""

from dataclasses import dataclass

import numpy as np

from rail.afterburner.pdfs.gridded import Pdfs, compute_cell_edges
from rail.afterburner.pdfs.point_estimates import compute_rail_zbest
from rail.afterburner.utils.arrays import Columns
from rail.afterburner.utils.options import Options, option

RAIL_QUANTILE_COLUMNS = {"z_q2p5": 0.025, "z_q16": 0.16, "z_median": 0.5, "z_q84": 0.84, "z_97p5": 0.975}


@dataclass(frozen=True, kw_only=True)
class SummaryOptions(Options):
    """RAIL's options for additional ancillary columns."""

    calculated_point_estimates: tuple[str, ...] = option(
        (),
        "`zbest` adds the redshift of minimum risk under e² / (e² + 0.15²). The others are always written.",
        choices=("zmode", "zmean", "zmedian", "zbest", "mode", "mean", "median"),
    )
    calc_summary_stats: bool = option(
        False, f"Add z_mode, z_mean, z_std and the quantiles {', '.join(RAIL_QUANTILE_COLUMNS)}."
    )
    recompute_point_estimates: bool = option(False, "No effect: point estimates always come from the new PDFs.")


def compute_rail_columns(pdfs: Pdfs, summaries: Columns, options: SummaryOptions) -> Columns:
    """Return the optional summary columns.

    Parameters
    ----------
    pdfs
        Redshift PDFs.
    summaries
        Result of `pdfs.compute_summaries`.
    options
        Selects the columns.
    """
    columns = {}
    if "zbest" in options.calculated_point_estimates:
        columns["zbest"] = compute_rail_zbest(pdfs, summaries)
    if options.calc_summary_stats:
        columns |= dict(
            zip(RAIL_QUANTILE_COLUMNS, pdfs.compute_quantiles(tuple(RAIL_QUANTILE_COLUMNS.values())).T, strict=True)
        )
        widths = np.diff(compute_cell_edges(pdfs.grid))
        variance = (pdfs.density * widths * (pdfs.grid - summaries["zmean"][:, None]) ** 2).sum(axis=1)
        columns |= {"z_mode": summaries["zmode"], "z_mean": summaries["zmean"], "z_std": np.sqrt(variance)}
    return {name: values.astype(np.float32) for name, values in columns.items()}
