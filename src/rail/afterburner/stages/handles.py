"""RAIL data handles for this package's file formats."""

from pathlib import Path
from typing import Any

from rail.core.data import DataHandle, ModelHandle, PqHandle

from rail.afterburner.io.models import load_model, save_model
from rail.afterburner.workflow.models import Model


class ArrayModelHandle(ModelHandle):
    """A handle for a model that is stored as NumPy arrays instead of a pickle."""

    suffix = "npz"
    interactive_type = "rail.afterburner.workflow.models.Model"

    @classmethod
    def make_name(cls, tag: str) -> str:
        """Return the file name for `tag`.

        Parameters
        ----------
        tag
            The output tag. One that starts with `model_inform_` gets the suffix of RAIL's `ModelHandle`, the only
            suffix under which pz-rail-projects searches for the models of its stages `inform_<name>`.
        """
        return (ModelHandle.make_name if tag.startswith("model_inform_") else super().make_name)(tag)

    @classmethod
    def _read(cls, path: str, **kwargs: Any) -> Model:
        return load_model(path)

    _open = _read

    @classmethod
    def _write(cls, data: Model, path: str, **kwargs: Any) -> None:
        save_model(data, path)


class ParquetHandle(PqHandle):
    """A handle for a Parquet table, with the suffix that tools outside RAIL expect."""

    suffix = "parquet"
    interactive_type = "pandas.DataFrame"


class SaccHandle(DataHandle):
    """A handle for a data set of the sacc library."""

    suffix = "sacc"
    interactive_type = "sacc.Sacc"

    @classmethod
    def make_name(cls, tag: str) -> str:
        """Return the file name for `tag`.

        Parameters
        ----------
        tag
            The output tag. Tags must be unique in a pipeline, so the suffix `_sacc` is removed: `nz_sacc` gives
            nz.sacc.
        """
        return super().make_name(tag.removesuffix("_sacc"))

    @classmethod
    def _read(cls, path: str, **kwargs: Any) -> Any:
        import sacc

        return sacc.Sacc.load_fits(path)


class HtmlHandle(DataHandle):
    """A handle for an HTML page, held as a string."""

    suffix = "html"
    interactive_type = "str"

    @classmethod
    def _read(cls, path: str, **kwargs: Any) -> str:
        return Path(path).read_text("utf-8")
