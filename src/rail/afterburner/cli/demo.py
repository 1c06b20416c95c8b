"""The `demo` command, which runs a pipeline on the DC2 sample that pz-rail-base installs."""

import shutil
from pathlib import Path
from typing import Any

import yaml
from rail.utils.path_utils import find_rail_file

from rail.afterburner.cli.ceci_files import run_ceci, write_yaml
from rail.afterburner.cli.job import Job
from rail.afterburner.cli.job_runner import run_job
from rail.afterburner.execution.output_directory import OutputDirectory, PendingCommit
from rail.afterburner.io.hdf5 import open_hdf5
from rail.afterburner.utils.metrics import compute_point_metrics, select_top_fraction

PIPELINE_DIRECTORY = Path(__file__).parents[1] / "pipelines"
DEMO_KEEP_FRACTION = 0.75


def run_demo(pipeline_name: str, output_directory: Path) -> None:
    """Run a bundled pipeline on the DC2 sample, and print the accuracy after each quality cut.

    Parameters
    ----------
    pipeline_name
        The stem of a YAML file in `PIPELINE_DIRECTORY`.
    output_directory
        The directory for the outputs.
    """
    workspace = OutputDirectory(output_directory)
    pipeline = yaml.safe_load((PIPELINE_DIRECTORY / f"{pipeline_name}.yaml").read_text())
    if pipeline_name == "afterburner":
        files = {tag: find_rail_file(file.removeprefix("rail:")) for tag, file in pipeline["inputs"].items()}
        job = Job(
            training_catalogues=[files["train"]],
            survey_catalogue=files["apply"],
            output_directory=output_directory,
            settings={"keep_fraction": DEMO_KEEP_FRACTION},
        )
        run_job(job)
    else:
        _run_with_ceci(pipeline | {"config": "config.yaml", "output_dir": ".", "log_dir": "logs"}, workspace)
    print(f"\n{format_accuracy_table(workspace.path)}\n\nOutputs: {workspace.path}")
    if (workspace.path / "report.html").exists():
        print(f"Report: {workspace.path / 'report.html'}")


def _run_with_ceci(pipeline: dict[str, Any], workspace: OutputDirectory) -> None:
    with workspace.hold_lock():
        staging_directory = workspace.work_directory / "demo"
        shutil.rmtree(staging_directory, ignore_errors=True)
        staging_directory.mkdir(parents=True)
        shutil.copyfile(PIPELINE_DIRECTORY / "config.yaml", staging_directory / "config.yaml")
        write_yaml(staging_directory / "pipeline.yaml", pipeline)
        run_ceci(pipeline, staging_directory)
        pending_commit = PendingCommit()
        workspace.add_staged_files(pending_commit, staging_directory, {})
        workspace.commit_outputs(pending_commit)


def format_accuracy_table(output_directory: Path) -> str:
    """Tabulate point metrics for all galaxies and for the top `DEMO_KEEP_FRACTION` by zsigma, zconf and confidence.

    Parameters
    ----------
    output_directory
        The directory with pz.hdf5 and scores.hdf5. The PDFs' ancillary data must include the true redshifts.
    """
    with open_hdf5(output_directory / "pz.hdf5") as pz, open_hdf5(output_directory / "scores.hdf5") as scores:
        zphot, redshift = scores["zphot"][:], pz["ancil/redshift"][:]
        rankings = {
            "zsigma": -pz["ancil/zsigma"][:],
            "zconf": pz["ancil/zconf"][:],
            "confidence": scores["confidence"][:],
        }
    samples = {"all galaxies": select_top_fraction(rankings["confidence"], 1.0)}
    samples |= {
        f"best {DEMO_KEEP_FRACTION:.0%} by {name}": select_top_fraction(ranking, DEMO_KEEP_FRACTION)
        for name, ranking in rankings.items()
    }
    lines = [f"{'Sample':<24}{'Galaxies':>9}{'NMAD':>9}{'sigma':>9}{'Outliers':>10}"]
    for label, rows in samples.items():
        metrics = compute_point_metrics(zphot[rows], redshift[rows])
        lines.append(
            f"{label:<24}{len(rows):>9,}{metrics['nmad']:>9.4f}{metrics['sigma']:>9.4f}{metrics['outliers']:>10.2%}"
        )
    return "\n".join(lines)
