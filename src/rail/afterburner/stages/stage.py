"""The base class of every stage."""

import contextlib
import inspect
import os
import sys
import traceback
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

from ceci.config import StageParameter
from ceci.stage import PipelineStage
from rail.core.data import DataHandle
from rail.core.stage import RailStage
from threadpoolctl import threadpool_limits

from rail.afterburner.errors import InputError
from rail.afterburner.execution.executor import Executor
from rail.afterburner.io.catalogue import CatalogueOptions
from rail.afterburner.io.locks import hold_file_lock
from rail.afterburner.io.outputs import OutputWriter, open_output
from rail.afterburner.io.paths import parse_path, resolve_path
from rail.afterburner.io.settings import RunOptions, Settings, SurveyColumnOptions
from rail.afterburner.pdfs.gridded import GridOptions
from rail.afterburner.stages import config
from rail.afterburner.stages.mpi_executor import MpiExecutor, check_world_size, wait_at_barrier
from rail.afterburner.utils.arrays import Array
from rail.afterburner.utils.options import Options
from rail.afterburner.utils.progress import enable_stage_logging


class Stage(RailStage):
    """A RAIL stage that declares its options as dataclasses and validates all inputs before it runs.

    A subclass opens and validates its inputs in `prepare_task`, and writes its outputs in `run_task`. Both pass
    `settings` to code that is independent of RAIL.

    Attributes
    ----------
    option_groups
        The option dataclasses that the stage reads.
    overriding_groups
        Option dataclasses whose defaults come from the model, not from RAIL.
    optional_inputs
        The tags of the inputs that may be omitted.
    """

    option_groups: ClassVar[tuple[type[Options], ...]] = ()
    overriding_groups: ClassVar[tuple[type[Options], ...]] = ()
    optional_inputs: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        inherited_options = {
            name: value
            for base in reversed(cls.__mro__[1:])
            for name, value in vars(base).get("config_options", {}).items()
        }
        # Drop the required options of RAIL base classes, such as Creator's n_samples. A stage declares those it uses.
        optional_options = {
            name: value
            for name, value in inherited_options.items()
            if not isinstance(value, StageParameter) or not value.required
        }
        cls.config_options = optional_options | config.build_ceci_parameters(cls.get_all_option_groups())
        super().__init_subclass__(**kwargs)

    @classmethod
    def get_all_option_groups(cls) -> tuple[type[Options], ...]:
        """Return every option group that the stage reads."""
        common_groups: list[type[Options]] = [CatalogueOptions, RunOptions, config.OutputOptions]
        return tuple(dict.fromkeys([*cls.option_groups, *cls.overriding_groups, *common_groups]))

    @classmethod
    def check_options(cls, settings: Settings) -> None:
        """Raise `InputError` for any option value that is invalid regardless of the inputs.

        Parameters
        ----------
        settings
            The options to validate.
        """
        for group in cls.get_all_option_groups():
            if group not in cls.overriding_groups:
                settings.get_options(group)
        if SurveyColumnOptions in cls.get_all_option_groups():
            settings.to_survey_settings().get_options(CatalogueOptions)

    @classmethod
    def make_stage(cls, **kwargs: Any) -> Self:
        """Create a stage.

        Parameters
        ----------
        **kwargs
            Options and inputs. `name` defaults to the stage class's `name` and is part of the output file names, so
            that unnamed stages of different classes do not write to the same file.
        """
        omitted_inputs = {
            tag: "None" for tag in cls.optional_inputs if kwargs.get(tag) is None
        }  # ceci's sentinel value.
        return super().make_stage(**{"name": cls.name} | kwargs | omitted_inputs)

    def read_config(self, args: Mapping[str, Any]) -> None:
        """Validate the raw options, then read them. ceci would ignore a misspelt name and cast "false" to True.

        Parameters
        ----------
        args
            The stage's constructor arguments, including `config`.
        """
        self._call_arguments: dict[str, Any] = {}
        self._prepared_tasks: list[Any] = []
        self._returns_data = False
        self._initial_config: dict[str, Any] = {}
        user_options, self.global_option_names = config.collect_user_options(args, self.instance_name)
        self._user_options = self._validate_option_names(user_options)
        self.check_options(self.settings)
        super().read_config(args)
        self._initial_config = dict(self.config.items())

    @property
    def settings(self) -> Settings:
        """The options that the user set: at construction, later on `config`, or in the current entry-point call."""
        changed_options = {
            name: self.config[name] for name, value in self._initial_config.items() if self.config[name] is not value
        }
        values = self._user_options | changed_options | self._call_arguments
        user_options = {
            name: value for name, value in values.items() if name in self.config_options and value is not None
        }
        return Settings(user_options, self._initial_config)

    def get_config_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Return the options to save with a pipeline, omitting defaults that would override a value from the inputs.

        Parameters
        ----------
        *args, **kwargs
            Passed to the base class's method.
        """
        user_options = self.settings.user_options
        derived_names = {
            *config.build_ceci_parameters(self.overriding_groups),
            *(name for name, default in vars(GridOptions()).items() if self._initial_config.get(name) == default),
            "object_id_col",
            *(("err_bands", "ref_band") if "bands" in user_options else ()),
        }
        config_dict = super().get_config_dict(*args, **kwargs)
        return {name: value for name, value in config_dict.items() if name in user_options or name not in derived_names}

    @property
    def executor(self) -> Executor:
        """The executor that distributes tasks over the stage's MPI ranks, or a serial one for a single process."""
        return MpiExecutor(self.comm) if self.size > 1 else Executor()

    def get_input_source(self, tag: str) -> Any:
        """Return an input without reading it: a path, in-memory data, or None for an omitted optional input.

        Parameters
        ----------
        tag
            The input tag.
        """
        value = self._call_arguments.get(tag)
        if value is None:
            value = self.data_store.get(self.get_aliased_tag(tag)) or self.get_input(tag)
        if isinstance(value, DataHandle):
            value = value.data if value.has_data and not value.partial else value.path
        if value is None or (isinstance(value, str) and value.lower() == "none"):
            if tag in self.optional_inputs:
                return None
            raise InputError(f"{self.name} needs its input {tag!r}.")
        return value

    def open_model(self, tag: str = "model", **kwargs: Any) -> None:
        """Record the model input without loading it. RAIL's method would unpickle it; `prepare_task` loads it instead.

        Parameters
        ----------
        tag
            The model's input tag.
        **kwargs
            `kwargs[tag]`, if present, is the model or its path.
        """
        if tag in self.input_tags() and kwargs.get(tag) is not None:
            self._inputs[self.get_aliased_tag(tag)] = kwargs[tag]

    def get_output_path(self, tag: str) -> Path | None:
        """Return the staged path of an output, which is renamed on success, or None in return mode.

        Parameters
        ----------
        tag
            The output tag.
        """
        return (
            None
            if self.settings.get_options(config.OutputOptions).output_mode == "return"
            else Path(self.get_output(tag))
        )

    def register_output(self, tag: str, data: Any) -> None:
        """Create a new handle for an output, so that handles returned by earlier calls are not modified.

        Parameters
        ----------
        tag
            The output tag.
        data
            The in-memory contents, or None if the output is only in a file.
        """
        alias = self.get_aliased_tag(tag)
        self.data_store.pop(alias, None)
        self.data_store[alias] = self.get_output_type(tag)(alias, data=data, creator=self.instance_name)

    @contextlib.contextmanager
    def open_output_writer(
        self, tag: str, row_count: int, grid: Array | None = None, group: str = ""
    ) -> Iterator[OutputWriter]:
        """Yield a writer for an output, and register the output when it is complete.

        Parameters
        ----------
        tag
            The output tag.
        row_count
            The total number of rows.
        grid
            The redshift grid of the PDFs, or None for a table.
        group
            The HDF5 group of the columns. Empty for the root group.
        """
        path = self.get_output_path(tag)
        with open_output(path, row_count, grid, group) as output:
            yield output
            self.register_output(tag, output.get_contents() if path is None or self._returns_data else None)

    def execute_in_process(self) -> None:
        """Validate, run and finalize the stage in the current process, as ceci does in a stage's subprocess."""
        self.validate()
        self.run()
        self.finalize()

    def run_entry_point(self, inputs: Mapping[str, Any], kwargs: Mapping[str, Any]) -> DataHandle:
        """Execute the stage for an entry-point call, and return the handle of its first output.

        Parameters
        ----------
        inputs
            The input data or paths, by tag.
        kwargs
            Options and further inputs, for this call only.
        """
        self._call_arguments, self._returns_data = self._validate_option_names(kwargs) | dict(inputs), True
        try:
            self.execute_in_process()
        finally:
            self._call_arguments, self._prepared_tasks, self._returns_data = {}, [], False
        return self.get_handle(self.output_tags()[0], allow_missing=True)

    @abstractmethod
    def prepare_task(self) -> Any:
        """Open and validate the inputs, and return the argument for `run_task`."""

    @abstractmethod
    def run_task(self, task: Any) -> None:
        """Compute and write the outputs.

        Parameters
        ----------
        task
            The return value of `prepare_task`.
        """

    def validate(self) -> None:
        """Validate the options, output paths and inputs, and prepare the task."""
        with self._log_and_abort_on_error():
            if self.config.get("mpi"):
                check_world_size(self.size)
            self.check_options(self.settings)
            self._validate_output_paths()
            self._prepared_tasks = [self.prepare_task()]

    def run(self) -> None:
        """Run the task. Native libraries are limited to one thread, because several calls to them run concurrently."""
        if not self._prepared_tasks:
            self.validate()
        with self._log_and_abort_on_error(), self._lock_outputs(), threadpool_limits(1):
            self.run_task(self._prepared_tasks.pop())  # No reference is kept, so its files close on return.
        wait_at_barrier(self.comm)

    def _finalize_tag(self, tag: str) -> str | None:
        handle = self.get_handle(tag, allow_missing=True)
        handle.path = PipelineStage._finalize_tag(self, tag) if self.get_output_path(tag) else None
        return handle.path

    def _validate_option_names(self, user_options: Mapping[str, Any]) -> dict[str, Any]:
        arguments = inspect.signature(getattr(self, self.entrypoint_function)).parameters
        allowed_names = {*self.input_tags(), *self.output_tags(), *self.get_aliases().values(), *arguments}
        config.validate_stage_option_names(user_options, self.global_option_names, self.config_options, allowed_names)
        return dict(user_options)

    def _validate_output_paths(self) -> None:
        sources = {tag: self.get_input_source(tag) for tag in self.input_tags()}
        for final_path in (
            Path(self.get_output(tag, final_name=True)) for tag in self.output_tags() if self.get_output_path(tag)
        ):
            if final_path.is_dir():
                raise InputError(f"The output {final_path} is a directory. Specify a file path.")
            for tag, source in sources.items():
                if isinstance(source, str | os.PathLike) and resolve_path(parse_path(source)) == final_path.resolve():
                    raise InputError(
                        f"The output {final_path} is also the input {tag!r}. Specify a different output path."
                    )

    @contextlib.contextmanager
    def _lock_outputs(self) -> Iterator[None]:
        """Lock each output on rank 0, so that two processes cannot write to the same staged file."""
        with contextlib.ExitStack() as locks:
            for staged_path in filter(None, map(self.get_output_path, self.output_tags() if self.rank == 0 else ())):
                staged_path.parent.mkdir(parents=True, exist_ok=True)
                locks.enter_context(
                    hold_file_lock(staged_path.with_name(f".{staged_path.name}.lock"), str(staged_path))
                )
            yield

    @contextlib.contextmanager
    def _log_and_abort_on_error(self) -> Iterator[None]:
        """Enable logging. Under MPI, abort the job on an exception, because the other ranks would deadlock."""
        try:
            options = self.settings.get_options(RunOptions)
            with enable_stage_logging(self.instance_name, options.progress and self.rank == 0, options.logging_level):
                yield
        except Exception as error:
            if self.size > 1:
                print(
                    f"{self.name}: {error}" if isinstance(error, InputError | OSError) else traceback.format_exc(),
                    file=sys.stderr,
                )
                sys.stderr.flush()
                self.comm.Abort(1)
            raise
