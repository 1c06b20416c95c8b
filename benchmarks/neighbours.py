"""Score NezNet and the Sharpener on VIPERS, with the test half as its own leave-one-out spectroscopic sample."""

import argparse

import numpy as np
from catalogues import get_dataset, read_table, write_table
from running import StageRunner, add_keep_argument, open_output_directory
from scoring import (
    compute_pdf_scores,
    compute_point_scores,
    compute_selection_scores,
    print_table,
    read_ancillary_column,
)

from rail import afterburner_stages as stages
from rail.afterburner.neznet_diagnostics import shuffled, thinned
from rail.afterburner.utils.metrics import compute_roc_curve, is_physical_pair

KEEP_FRACTION = 0.745


def score_neznet(runner, name, train, test, **options):
    """Train and apply NezNet, and return its table row."""
    model = runner(stages.NezNetInformer, f"{name}_model", input=train, **options)
    scores, table = (
        read_table(runner(stages.NezNetClassifier, name, model=model, input=test, spec=test)),
        read_table(test),
    )
    row = {"NezNet": name}
    for label, zphot in (("Best neighbour", scores["z_neighbour"]), ("Cleaned z_sed", table["z_sed"])):
        metrics = compute_selection_scores(zphot, table["redshift"], scores["confidence"], KEEP_FRACTION)
        row[f"{label}: σ, outliers"] = f"{metrics['sigma']:.4f}, {metrics['outliers']:.2%}"
    roc = compute_roc_curve(scores["confidence"], is_physical_pair(table["redshift"], scores["z_neighbour"], 0.08))
    return row | {"AUC": f"{roc.auc:.3f}", "Kept by its own threshold": f"{scores['selected'].mean():.0%}"}


def score_sharpener(label, path, truth):
    """Return the table row for the qp file `path`."""
    pdf_metrics = compute_pdf_scores(path, truth)
    zmean_metrics = compute_point_scores(read_ancillary_column(path, "zmean"), truth)
    return {
        "PDFs": label,
        "CDE loss": f"{pdf_metrics['cde_loss']:.2f}",
        "Modes within 0.003": f"{pdf_metrics['within_0.003']:.1%}",
        "Outliers of zmean": f"{zmean_metrics['outliers']:.2%}",
        "Bytes a galaxy": f"{path.stat().st_size / len(truth):,.0f}",
    }


def main():
    arguments, dataset = (
        add_keep_argument(argparse.ArgumentParser(description=__doc__)).parse_args(),
        get_dataset("vipers"),
    )
    with open_output_directory(arguments.keep) as output_directory:
        runner, files, rng = (
            StageRunner(output_directory / "neighbours", dataset.options),
            (dataset.train, dataset.test),
            np.random.default_rng(0),
        )
        control = [
            write_table(runner.output_directory / f"shuffled_{index}.hdf5", shuffled(read_table(file), rng))
            for index, file in enumerate(files)
        ]
        sparse = write_table(runner.output_directory / "sparse.hdf5", thinned(read_table(dataset.test), 0.1, rng))
        files, control = (
            (runner(stages.SurveyAdapter, name, spec=train, input=test, augment=False), test)
            for name, (train, test) in (("adapted", files), ("adapted_control", control))
        )
        tpz_pdfs = runner.run_tpz("tpz", *files)
        pdfs, truth = runner.run_refiner("refined", *files, tpz_pdfs), read_table(dataset.test)["redshift"]

        def run_sharpener(name, train, test, spec, model_name=None):
            model = runner(stages.SharpenerInformer, f"{model_name or name}_model", input=train, pz=pdfs[0])
            return runner(stages.SharpenerEstimator, name, model=model, input=test, pz=pdfs[1], spec=spec)

        outputs = {
            "TPZ + Refiner, incoming": pdfs[1],
            "Sharpened": run_sharpener("sharpened", *files, dataset.test),
            "The same model with a tenth of the spectra": run_sharpener("thinned", *files, sparse, "sharpened"),
            "Trained and applied on shuffled positions": run_sharpener("control", *control, control[1]),
        }
        print_table("Sharpener", [score_sharpener(label, path, truth) for label, path in outputs.items()])
        rows = [score_neznet(runner, "default", *files), score_neznet(runner, "paper", *files, preset="paper")]
        print_table(
            f"NezNet, best {KEEP_FRACTION:.1%}", [*rows, score_neznet(runner, "default, shuffled positions", *control)]
        )


if __name__ == "__main__":
    main()
