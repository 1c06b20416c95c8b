"""Photometric redshift PDFs, and a confidence for every galaxy.

>>> import rail.afterburner as ab
>>> model = ab.fit("spectra.fits", bands=["g", "r", "i"], err_bands=["g_err", "r_err", "i_err"])
>>> table = model.predict("survey.parquet").to_pandas()
"""

import importlib
from typing import Any

__version__ = "0.3.0.dev0"

# RAIL imports this package whenever it looks for stages, so each name is imported only when it is first used.
_MODULE_BY_EXPORT = {
    "fit": "workflow.training",
    "load": "workflow.loading",
    "Afterburner": "workflow.models",
    "Prediction": "workflow.result",
    "Nz": "workflow.nz_result",
    "Forecast": "cosmology.forecast",
    "ClusteringNz": "workflow.clustering_nz",
    "SpectroscopicTargets": "workflow.target_selection",
    "match_redshifts": "workflow.cross_match",
    "predict_catalog": "execution.partitions.catalogs",
    "summarize_catalog": "execution.partitions.catalogs",
    "estimate_clustering_nz": "execution.clustering",
    "compare": "workflow.comparison",
    "InputError": "errors",
}
__all__ = list(_MODULE_BY_EXPORT)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_BY_EXPORT[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_MODULE_BY_EXPORT]
