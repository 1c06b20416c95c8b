"""The stage that applies TPZ, the Refiner and the NNC to a multi-file survey."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rail.core.data import DataHandle, TableHandle

from rail.afterburner.clustering.options import ClusteringOptions
from rail.afterburner.execution.output_directory import WORK_DIRECTORY, OutputDirectory
from rail.afterburner.execution.output_plan import PENDING_COMMIT_FILE
from rail.afterburner.execution.run import SurveyRun
from rail.afterburner.execution.survey_files import ValidatedSurveyFiles
from rail.afterburner.io.formats import find_catalogue_files, read_file_list
from rail.afterburner.io.paths import CatalogueFiles, expand_path, require_file, resolve_path
from rail.afterburner.nz.options import NzOptions
from rail.afterburner.selection.accuracy import AccuracyOptions
from rail.afterburner.selection.bins import BinOptions
from rail.afterburner.stages.applier import load_chain
from rail.afterburner.stages.handles import ArrayModelHandle, HtmlHandle
from rail.afterburner.stages.output_writers import write_report
from rail.afterburner.stages.stage import Stage
from rail.afterburner.training.sample_variance import FieldOptions
from rail.afterburner.utils.options import Options, option
from rail.afterburner.workflow.clustering_nz import ReferenceFileOptions
from rail.afterburner.workflow.flat_table import OutputFormatOptions, TableOptions
from rail.afterburner.workflow.model_settings import MODEL_DEFAULT_OPTION_GROUPS, get_prediction_option_groups
from rail.afterburner.workflow.models import Afterburner
from rail.afterburner.workflow.reporting import REPORT_OPTION_GROUPS


@dataclass(frozen=True, kw_only=True)
class SurveyOptions(Options):
    """The output directory of a multi-file survey."""

    survey_dir: str = option(
        "survey", "Directory for the n(z) and the subdirectories photoz, pz, scores and bins, also in return mode."
    )
    prune: bool = option(False, "Delete outputs of earlier runs that this run does not produce.")


class SurveyApplier(Stage):
    """Apply the three models to many files, each on one MPI rank, with a common threshold, set of bins and n(z).

    A file is skipped if its PDFs and scores already exist for the same models, options and input.
    """

    name = "SurveyApplier"
    entrypoint_function = "apply"
    interactive_function = "survey_applier"
    option_groups = (
        SurveyOptions,
        AccuracyOptions,
        BinOptions,
        NzOptions,
        FieldOptions,
        TableOptions,
        OutputFormatOptions,
        *REPORT_OPTION_GROUPS,
        ClusteringOptions,
        ReferenceFileOptions,
        *get_prediction_option_groups(Afterburner),
    )
    overriding_groups = MODEL_DEFAULT_OPTION_GROUPS
    inputs = [
        ("input", TableHandle),
        ("tpz_model", ArrayModelHandle),
        ("refiner_model", ArrayModelHandle),
        ("nnc_model", ArrayModelHandle),
    ]
    outputs = [("report", HtmlHandle)]

    def apply(self, input_data: Any, **kwargs: Any) -> DataHandle:
        """Apply the models, which are passed by keyword.

        Parameters
        ----------
        input_data : str
            A text file with one catalogue path per line, or the root directory of a HATS catalogue.

        Returns
        -------
        HtmlHandle
            The report on the whole survey.
        """
        return self.run_entry_point({"input": input_data}, kwargs)

    def prepare_task(self) -> tuple[Afterburner, ValidatedSurveyFiles]:
        model, source = load_chain(self), self.get_input_source("input")
        files = find_catalogue_files(source) or CatalogueFiles(read_file_list(require_file(source)), str(source))
        return model, ValidatedSurveyFiles(
            files, model.bands.options, self.settings.to_survey_settings(model.provenance.id_col), self.executor
        )

    def run_task(self, task: tuple[Afterburner, ValidatedSurveyFiles]) -> None:
        # Under MPI, the CLI runs this stage through ceci inside WORK_DIRECTORY. The CLI then holds the lock and
        # commits the staged outputs.
        options = self.settings.get_options(SurveyOptions)
        survey_directory = Path(options.survey_dir).resolve()
        is_cli_run = survey_directory.parent.name == WORK_DIRECTORY
        output_directory = OutputDirectory(survey_directory.parents[1] if is_cli_run else survey_directory)
        with output_directory.hold_lock() if self.rank == 0 and not is_cli_run else contextlib.nullcontext():
            if staged_outputs := SurveyRun(*task, self.settings, output_directory, self.executor).stage_outputs():
                pending_commit, html = staged_outputs
                pending_commit.survey_path = str(resolve_path(expand_path(self.get_input_source("input"))))
                write_report(self, html)
                if is_cli_run:
                    pending_commit.save(survey_directory / PENDING_COMMIT_FILE)
                else:
                    output_directory.commit_outputs(pending_commit, options.prune, only_products=True)
