"""Argument parsing and the entry point of the `rail-afterburner` command."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_origin

import yaml

from rail.afterburner import __version__
from rail.afterburner.adaptation.options import CorrectionOptions
from rail.afterburner.cli.job_runner import run_job
from rail.afterburner.clustering.options import ClusteringOptions
from rail.afterburner.cosmology.options import SearchOptions
from rail.afterburner.errors import InputError, find_closest_names
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.settings import SurveyColumnOptions
from rail.afterburner.io.training_reader import LabelOptions
from rail.afterburner.nz.options import NzOptions
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.pdfs.storage import StorageOptions
from rail.afterburner.photometry.measurements import PhotometryOptions
from rail.afterburner.population.options import PopulationOptions
from rail.afterburner.selection.accuracy import AccuracyOptions
from rail.afterburner.selection.bins import BinOptions
from rail.afterburner.training.sample_variance import FieldOptions
from rail.afterburner.utils.allocator import configure_allocator
from rail.afterburner.utils.options import Options
from rail.afterburner.workflow.cross_match import MatchOptions
from rail.afterburner.workflow.distillation import DistillOptions
from rail.afterburner.workflow.flat_table import OutputFormatOptions, TableOptions

OPTION_GROUPS_BY_SECTION: dict[str, tuple[type[Options], ...]] = {
    "photometry (lists are separated by commas)": (PhotometryOptions,),
    "catalogues": (CatalogueOptions,),
    "the training labels": (LabelOptions,),
    "the survey's weights, and column overrides for the survey (mappings are in YAML)": (SurveyColumnOptions,),
    "adapting to the survey": (CorrectionOptions, FieldOptions),
    "matching a list of spectra": (MatchOptions,),
    "the flat table": (TableOptions, OutputFormatOptions),
    "PDFs": (GridOptions, StorageOptions),
    "distillation": (DistillOptions,),
    "selection (default: a confidence of at least 0.9)": (AccuracyOptions,),
    "tomographic bins and their n(z)": (BinOptions, NzOptions),
    "the forecast, and --optimize-selection": (SearchOptions,),
    "clustering redshifts": (ClusteringOptions,),
    "the galaxy population, and the method": (PopulationOptions,),
}
CATALOG_TAG_OPTIONS = [
    "bands",
    "err_bands",
    "ref_band",
    "mag_limits",
    "nondetect_val",
    "nonobserved_val",
    "redshift_col",
    "zmin",
    "zmax",
    "nzbins",
]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"rail-afterburner: error: {message}. See {self.prog} --help.\n")


def build_parser() -> argparse.ArgumentParser:
    """Build the argument parser, with a flag for each option in `OPTION_GROUPS_BY_SECTION`."""
    parser = _Parser(prog="rail-afterburner", description="Photometric redshift PDFs, and which of them to trust.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="run the main job on the DC2 sample that pz-rail-base installs")
    demo.add_argument(
        "--out", type=Path, default=Path("afterburner_demo"), help="output directory (default: %(default)s)"
    )
    demo.add_argument(
        "--pipeline", choices=("afterburner", "tpz_nnc"), default="afterburner", help="the pipeline to run"
    )

    run = commands.add_parser("run", help="run the main job on your own files", allow_abbrev=False)
    run.add_argument(
        "--train",
        dest="training_catalogues",
        metavar="FILE",
        nargs="+",
        action="extend",
        help="one or more catalogues with redshifts, or photometry for --redshifts. Optional if the filters are known",
    )
    run.add_argument(
        "--redshifts",
        dest="redshift_list",
        metavar="FILE",
        help="a list of spectra to match to --train, or else to --apply",
    )
    run.add_argument(
        "--apply",
        dest="survey_catalogue",
        metavar="FILE",
        required=True,
        help="the survey: a file, a directory, a quoted glob pattern or HATS",
    )
    run.add_argument(
        "--out", dest="output_directory", metavar="DIR", type=Path, required=True, help="the output directory"
    )
    run.add_argument(
        "--models",
        dest="model_path",
        metavar="DIR",
        type=Path,
        help="use the model of an earlier run, or this model file",
    )
    run.add_argument("--augment", action="store_true", help="augment the training set even if validation shows no gain")
    run.add_argument("--neighbours", action="store_true", help="also run NezNet and the Sharpener")
    run.add_argument(
        "--spec",
        dest="field_spectra",
        metavar="FILE",
        help="the spectra of the survey's field (default: the training set)",
    )
    run.add_argument(
        "--optimize-selection", action="store_true", help="choose the threshold and the bins with the best forecast"
    )
    run.add_argument(
        "--reference", dest="reference_catalogue", metavar="FILE", help="spectra with which to check n(z) by clustering"
    )
    run.add_argument("--randoms", dest="random_catalogue", metavar="FILE", help="random positions for --reference")
    run.add_argument("--prune", action="store_true", help="delete the earlier outputs that this run does not produce")
    run.add_argument(
        "--nprocess", dest="process_count", metavar="N", type=int, default=1, help="MPI processes that apply the models"
    )
    run.add_argument(
        "--workers",
        dest="worker_count",
        metavar="N",
        type=int,
        help="local Dask workers (for HATS, default: one for each core)",
    )
    run.add_argument(
        "--scheduler",
        dest="scheduler_address",
        metavar="ADDRESS",
        help="the address or scheduler file of an existing Dask cluster",
    )
    run.add_argument(
        "--site",
        dest="site_file",
        metavar="FILE",
        type=Path,
        help="the ceci site configuration that launches MPI processes, as in pipelines/sites/slurm.yaml",
    )
    run.add_argument(
        "--catalog-tag", metavar="TAG", help="take the bands and their conventions from a RAIL catalog tag"
    )
    run.add_argument("--set", metavar="[STAGE.]NAME=VALUE", action="append", default=[], help="any option, in YAML")
    added_names = set()  # Several groups have `seed` and `number_density`.
    for title, groups in OPTION_GROUPS_BY_SECTION.items():
        section = run.add_argument_group(title)
        for group in groups:
            for option_field in (
                option_field for option_field in fields(group) if option_field.name not in added_names
            ):
                name = option_field.name
                _add_option_argument(section, name, group.get_field_types()[name], option_field.metadata)
                added_names.add(name)
    return parser


def _add_option_argument(section: Any, name: str, option_type: Any, metadata: Any) -> None:
    argument_kwargs: dict[str, Any] = {
        "choices": metadata["choices"] or None,
        "metavar": None if metadata["choices"] else "X",
    }
    if option_type is bool:
        argument_kwargs = {"action": "store_const", "const": True}
    elif option_type in (int, float):
        argument_kwargs["type"] = option_type
    elif option_type is Any:
        argument_kwargs["type"] = _parse_yaml_value
    elif get_origin(option_type) is dict:
        argument_kwargs["type"] = _parse_yaml_mapping
    elif option_type is not str:
        argument_kwargs["type"] = lambda text: [item.strip() for item in text.split(",") if item]
    help_text = metadata["doc"].replace("%", "%%")  # argparse applies %-formatting to it.
    section.add_argument(f"--{name.replace('_', '-')}", dest=f"option:{name}", help=help_text, **argument_kwargs)


def _parse_yaml_value(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{text!r} is not a YAML value, such as 3, false, [1, 2] or {{a: 1}}.") from error


def _parse_yaml_mapping(text: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a YAML mapping, such as {{a: 1, b: null}}") from error


def _get_catalog_tag_options(tag: str) -> dict[str, Any]:
    from rail.core.common_params import SHARED_PARAMS
    from rail.utils import catalog_utils

    try:
        catalog_utils.apply_defaults(tag)
    except KeyError as error:
        known_tags = catalog_utils.CatalogTagFactory.get_catalog_tag_names()
        raise InputError(
            f"RAIL has no catalog tag {tag!r}. The nearest are {find_closest_names(tag, known_tags)}."
        ) from error
    options = {name: SHARED_PARAMS[name] for name in CATALOG_TAG_OPTIONS}
    return options | {
        "extinction": SHARED_PARAMS["band_a_env"],
        "object_id_col": catalog_utils.get_active_tag().config.object_id_col,
    }


def _collect_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    settings = _get_catalog_tag_options(arguments.catalog_tag) if arguments.catalog_tag else {}
    user_options = {
        key[7:]: value for key, value in vars(arguments).items() if key.startswith("option:") and value is not None
    }
    # The tag's per-band options would not match other bands. RAIL's defaults still apply to the tag's bands.
    if "bands" in user_options:
        settings = {
            name: value for name, value in settings.items() if name not in ("err_bands", "ref_band", "mag_limits")
        }
    for assignment in arguments.set:
        name, separator, value = assignment.partition("=")
        if not separator:
            raise InputError(f"--set needs NAME=VALUE, not {assignment!r}.")
        user_options[name] = _parse_yaml_value(value)
    return settings | user_options


def _run_command(arguments: argparse.Namespace) -> None:
    if arguments.command == "demo":
        from rail.afterburner.cli.demo import run_demo

        run_demo(arguments.pipeline, arguments.out)
    else:
        from rail.afterburner.cli.job import Job

        job_arguments = {
            name: value for name, value in vars(arguments).items() if name in {f.name for f in fields(Job)}
        }
        print(f"Report: {run_job(Job(**job_arguments, settings=_collect_settings(arguments)))}")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status.

    Parameters
    ----------
    argv
        The arguments, without the program name. If None, `sys.argv` is parsed and the process-wide memory allocator is
        configured, since the command then owns the process.
    """
    if argv is None:
        configure_allocator()
    try:
        _run_command(build_parser().parse_args(argv))
    except (InputError, OSError) as error:
        print(f"rail-afterburner: error: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 1
    except MemoryError as error:
        print(f"rail-afterburner: error: Out of memory. {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
