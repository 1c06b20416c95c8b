"""Write ceci pipeline and configuration files, and run pipelines with ceci."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from rail.afterburner.errors import InputError
from rail.afterburner.stages.mpi_executor import RANK_COUNT_VARIABLE


class _Dumper(yaml.SafeDumper):
    """A YAML dumper that escapes opening braces in strings, because ceci parses its files as Jinja templates."""

    def write_double_quoted(self, text: str, split: bool = True) -> None:
        self.write_indicator(json.dumps(text, ensure_ascii=False).replace("{", r"\x7B"), True)

    def choose_scalar_style(self) -> str:
        return '"' if "{" in getattr(self.event, "value", "") else super().choose_scalar_style()

    def ignore_aliases(self, data: Any) -> bool:
        return True


def write_yaml(path: Path, document: dict[str, Any]) -> None:
    """Write a ceci pipeline or configuration file.

    Parameters
    ----------
    path
        The output file.
    document
        The mapping to serialize. Its key order is preserved.
    """
    path.write_text(yaml.dump(document, Dumper=_Dumper, sort_keys=False, width=120))


def run_ceci(document: dict[str, Any], working_directory: Path, rank_count: int = 1) -> None:
    """Run a pipeline in a ceci subprocess, and copy its stages' log messages to stderr.

    Parameters
    ----------
    document
        The contents of the pipeline file.
    working_directory
        The directory in which ceci runs.
    rank_count
        The number of ranks that the MPI stages must be started with.
    """
    # ceci's shell commands look up python3 and mpirun in PATH. They contain only generated or validated file names.
    search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    environment = os.environ | {"PATH": search_path, RANK_COUNT_VARIABLE: str(rank_count)}
    with tempfile.TemporaryDirectory(dir=working_directory) as temporary_directory:
        log_directory = Path(temporary_directory)
        write_yaml(log_directory / "pipeline.yaml", document | {"log_dir": log_directory.name})
        command = [sys.executable, "-m", "ceci.main", f"{log_directory.name}/pipeline.yaml"]
        result = subprocess.run(command, cwd=working_directory, env=environment, capture_output=True, text=True)
        stage_logs = [
            file.read_text(errors="replace") for file in sorted(log_directory.glob("*.out"), key=os.path.getmtime)
        ]
    if result.returncode:
        print(stage_logs[-1] if stage_logs else result.stderr, file=sys.stderr)
        raise InputError(f"A stage failed under ceci (exit status {result.returncode}). See the log above.")
    sys.stderr.writelines(
        line for text in stage_logs for line in text.splitlines(keepends=True) if line.startswith("[")
    )
