"""Compare each distilled model with its teacher, and the storage formats with each other.

python benchmarks/distillation.py [SECTION ...] [--keep DIR]
"""

import numpy as np
from another_field import drop_redshifts, format_calibration_error, load_or_fit_model
from catalogues import CROSS_FIELD_DATASETS, get_dataset, read_table
from nz import compute_rms
from running import format_pdf_scores, run_sections
from scoring import print_table

from rail.afterburner_stages import AfterburnerEstimator

DATASET_NAMES = (*CROSS_FIELD_DATASETS, "dc2", "hsc", "hsc_bright")


def score_model(model, table, output_directory, storage):
    """Return the table cells of the PDFs, the confidence, a 1% accuracy limit and n(z)."""
    truth, path = table["redshift"], output_directory / "pz.hdf5"
    result = model.predict(drop_redshifts(table), keep_fraction=0.75, storage=storage, progress=False)
    result.to_qp().write_to(str(path))
    selected, nz = result.select(max_outlier_rate=0.01)["selected"], result.nz(progress=False)
    is_outlier = np.abs(result["zphot"] - truth) > 0.15 * (1 + truth)
    return format_pdf_scores(path, truth) | {
        "Calibration error": format_calibration_error(result, truth),
        "1% limit: outliers": f"{is_outlier[selected].mean():.2%}",
        "Kept": f"{selected.mean():.0%}",
        "Pull": f"{compute_rms((nz.mean - result.true_nz(truth).mean) / nz.mean_error):.2f}",
    }


def benchmark_students(output_directory):
    """Print the scores of each teacher with gridded PDFs, and of its student with mixtures."""
    rows = []
    for name in DATASET_NAMES:
        table, teacher = read_table(get_dataset(name).test), load_or_fit_model(name, output_directory)
        distilled = teacher.distill(drop_redshifts(table), progress=False)
        teacher_cells = score_model(teacher, table, output_directory, "full")
        rows.append({"Set": name, "Model": "Teacher"} | teacher_cells)
        if distilled.student is None:
            rows.append({"Set": "", "Model": "Student: fails its check"} | dict.fromkeys(teacher_cells, ""))
        else:
            rows.append({"Set": "", "Model": "Student"} | score_model(distilled, table, output_directory, "mixture"))
    print_table("Distilled models", rows)


def benchmark_storage(output_directory):
    """Print the file size and the scores of the chain's PDFs in each storage format."""
    rows, path = [], output_directory / "stored.hdf5"
    for name in ("dc2", "hsc"):
        table, model = read_table(get_dataset(name).test), load_or_fit_model(name, output_directory)
        for storage in ("full", "compact", "mixture"):
            stage = AfterburnerEstimator.make_stage(model=model, storage=storage, output=str(path), progress=False)
            stage.estimate(table)
            size = {"Bytes per galaxy": f"{path.stat().st_size / len(table['redshift']):,.0f}"}
            rows.append({"Set": name, "Storage": storage} | size | format_pdf_scores(path, table["redshift"]))
    print_table("Storage formats", rows)


SECTIONS = {"students": benchmark_students, "storage": benchmark_storage}

if __name__ == "__main__":
    run_sections(SECTIONS, __doc__)
