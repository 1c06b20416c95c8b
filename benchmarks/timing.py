"""Run one stage in a subprocess, through any interface, and measure its time and memory."""

import importlib
import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

from rail import afterburner_stages

PEER_MODULES = {
    "TPZlite": "tpz_lite",
    "FlexZBoost": "flexzboost",
    "KNearNeigh": "k_nearneigh",
    "TrainZ": "train_z",
    "GPz": "gpz",
}
ENVIRONMENT = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}

# The entry point receives file paths and keeps its result in memory, as in a notebook.
RUN_STAGE_PROGRAM = """
import functools, importlib, inspect, json, sys
interface, module, name, settings = sys.argv[1], sys.argv[2], sys.argv[3], json.loads(sys.argv[4])
stage_class = getattr(importlib.import_module(module), name)
arguments = inspect.signature(getattr(stage_class, stage_class.entrypoint_function)).parameters
tags = {argument: "input" if argument.endswith("_data") else argument for argument in arguments}
inputs = {argument: settings.pop(tag) for argument, tag in tags.items() if tag in settings}
if interface == "stage object":
    stage = stage_class.make_stage(**settings)
    getattr(stage, stage.entrypoint_function)(**inputs)
else:
    import rail.interactive
    path = [*module.split(".")[1:], stage_class.interactive_function]
    functools.reduce(getattr, path, rail.interactive)(**inputs, **settings)
"""
# A direct child would inherit this process's peak RSS, so a small intermediate process launches the command.
PEAK_MEMORY_PROGRAM = """
import resource, subprocess, sys
code = subprocess.call(sys.argv[1:])
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(code)
"""


@dataclass(frozen=True)
class Cost:
    """The wall time and peak resident memory of a process."""

    seconds: float
    megabytes: float


def measure_command(*command, threads=None):
    """Run `command`, and return its wall time and peak resident memory."""
    environment = ENVIRONMENT | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    os.sync()  # Flush the previous run's output, so that its disk writes are not timed.
    with Path("log.txt").open("w") as log:
        start_time = time.perf_counter()
        exit_code = subprocess.call(
            [sys.executable, "-c", PEAK_MEMORY_PROGRAM, *map(str, command)], stdout=log, stderr=log, env=environment
        )
        seconds = time.perf_counter() - start_time
    if exit_code:
        raise SystemExit(Path("log.txt").read_text())
    return Cost(seconds, int(Path("log.txt").read_text().split()[-1]) / 1024)


def get_stage_class(name):
    """Return the stage class called `name`, from this package or from a peer's."""
    peer_module = PEER_MODULES.get(name.removesuffix("Informer").removesuffix("Estimator"))
    return getattr(
        importlib.import_module(f"rail.estimation.algos.{peer_module}") if peer_module else afterburner_stages, name
    )


def run_stage(name, files, options=None, interface="ceci", ranks=1, threads=None):
    """Run the stage `name` on `files`, a dict by tag whose last entry is the output, and return its cost."""
    Path(list(files.values())[-1]).unlink(missing_ok=True)
    if interface != "ceci":
        settings = json.dumps({tag: str(path) for tag, path in files.items()} | (options or {}))
        return measure_command(
            sys.executable, "-c", RUN_STAGE_PROGRAM, interface, get_stage_class(name).__module__, name, settings
        )
    Path("config.yaml").write_text(yaml.safe_dump({name: options or {}}))
    flags = [f"--{tag}={path}" for tag, path in files.items()]
    command = [
        sys.executable,
        "-m",
        "ceci",
        f"{get_stage_class(name).__module__}.{name}",
        "--config=config.yaml",
        *flags,
    ]
    return measure_command(*(["mpiexec", "-n", ranks, *command, "--mpi"] if ranks > 1 else command), threads=threads)
