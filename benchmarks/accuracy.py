"""Measure the accuracy of this package's stages and of the peer estimators on every test set, as Markdown tables.

python benchmarks/accuracy.py [--sets dc2 hsc] [--peers KNN] [--keep DIR]
"""

import argparse
import importlib
from collections import defaultdict

import numpy as np
import qp
from catalogues import DATASET_NAMES, get_dataset, read_table
from running import StageRunner, add_keep_argument, format_pdf_scores, format_selection_scores, open_output_directory
from scoring import compute_point_scores, compute_selection_scores, print_table, read_ancillary_column

from rail import afterburner_stages as stages

PEERS = {
    "TPZlite": ("tpz_lite", "TPZliteInformer", "TPZliteEstimator"),
    "FlexZBoost": ("flexzboost", "FlexZBoostInformer", "FlexZBoostEstimator"),
    "KNN": ("k_nearneigh", "KNearNeighInformer", "KNearNeighEstimator"),
    "BPZ": ("bpz_lite", "BPZliteInformer", "BPZliteEstimator"),
}


def score_paper_preset(scores, pz, truth):
    """Compare the published NNC with a zsigma cut, with a bootstrap error on its gain in the best third."""
    zmean, zsigma_ranking = scores["zphot"], -read_ancillary_column(pz, "zsigma")
    full_sample = compute_point_scores(zmean, truth)
    best_third = compute_selection_scores(zmean, truth, scores["confidence"], 1 / 3)

    def compute_gain(indices):
        metrics = [
            compute_selection_scores(zmean[indices], truth[indices], ranking[indices], 1 / 3)
            for ranking in (zsigma_ranking, scores["confidence"])
        ]
        return metrics[0]["outliers"] - metrics[1]["outliers"]

    bootstrap_indices = np.random.default_rng(0).integers(len(truth), size=(200, len(truth)))
    return {
        "zsigma, 75%": format_selection_scores(zmean, truth, zsigma_ranking),
        "NNC, 75%": format_selection_scores(zmean, truth, scores["confidence"]),
        "All: σ, outliers": f"{full_sample['sigma']:.3f}, {full_sample['outliers']:.2%}",
        "NNC, best third": f"{best_third['sigma']:.3f}, {best_third['outliers']:.2%}",
        "Outliers saved in the best third": (
            f"{compute_gain(slice(None)):.2%} ± {np.std([compute_gain(indices) for indices in bootstrap_indices]):.2%}"
        ),
    }


def measure_afterburner(name, runner, dataset, tables):
    """Append the scores of TPZ, the Refiner and the published NNC on one dataset to `tables`."""
    files, truth = (dataset.train, dataset.test), read_table(dataset.test)["redshift"]
    tpz_pdfs = runner.run_tpz("tpz", *files)
    refined_pdfs = runner.run_refiner("refined", *files, tpz_pdfs)
    for method, pdfs in (("TPZ", tpz_pdfs), ("TPZ + Refiner", refined_pdfs)):
        tables["PDFs"].append({"Set": name, "Method": method} | format_pdf_scores(pdfs[1], truth))
    if name == "sdss":
        return
    paper_pdfs = runner.run_tpz("paper_tpz", *files, preset="paper")
    paper_scores = runner.run_nnc("paper_nnc", *files, paper_pdfs, preset="paper")
    tables["preset: paper"].append({"Set": name} | score_paper_preset(paper_scores, paper_pdfs[1], truth))


def measure_peer(name, peer, runner, dataset, should_refine, tables):
    """Append the scores of `peer` to `tables`, and with `should_refine` those of the Refiner and NNC on its PDFs."""
    module, *class_names = PEERS[peer]
    classes = [
        getattr(importlib.import_module(f"rail.estimation.algos.{module}"), class_name) for class_name in class_names
    ]
    peer_runner, truth = (
        StageRunner(runner.output_directory, dataset.get_peer_options()),
        read_table(dataset.test)["redshift"],
    )
    _, peer_pdfs = peer_runner.run_estimator(peer, *classes, dataset.train, None, dataset.test)
    tables["PDFs"].append({"Set": name, "Method": peer} | format_pdf_scores(peer_pdfs, truth))
    if not should_refine:
        return
    afterburner_set = runner.output_directory / "second.hdf5"
    estimator_set = runner(stages.TrainingSplitter, "first", input=dataset.train, afterburner_set=afterburner_set)
    pdfs = peer_runner.run_estimator(f"{peer}_half", *classes, estimator_set, afterburner_set, dataset.test)
    refined_pdfs = runner.run_refiner(f"{peer}_refined", afterburner_set, dataset.test, pdfs)
    scores = runner.run_nnc(f"{peer}_nnc", afterburner_set, dataset.test, refined_pdfs)
    paper_scores = runner.run_nnc(f"{peer}_paper_nnc", afterburner_set, dataset.test, pdfs, preset="paper")
    interval_width = np.diff(qp.read(str(pdfs[1])).ppf([0.16, 0.84]))[:, 0]
    tables["Behind the peers"].append(
        {
            "Set": name,
            "Estimator": peer,
            "CDE loss": format_pdf_scores(pdfs[1], truth)["CDE loss"],
            "Refined": format_pdf_scores(refined_pdfs[1], truth)["CDE loss"],
            "Mean, cut on σ": format_selection_scores(paper_scores["zphot"], truth, -interval_width),
            "Published NNC": format_selection_scores(paper_scores["zphot"], truth, paper_scores["confidence"]),
            "Refiner + NNC": format_selection_scores(scores["zphot"], truth, scores["confidence"]),
        }
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=["TPZlite", "FlexZBoost", "KNN", "BPZ"])
    parser.add_argument(
        "--behind", nargs="*", choices=DATASET_NAMES, default=["dc2"], help="sets on which to refine the peers"
    )
    arguments = add_keep_argument(parser).parse_args()
    tables = defaultdict(list)
    with open_output_directory(arguments.keep) as output_directory:
        for name in arguments.sets:
            dataset = get_dataset(name)
            runner = StageRunner(output_directory / name, dataset.options)
            measure_afterburner(name, runner, dataset, tables)
            for peer in arguments.peers:
                if peer != "BPZ" or name == "dc2":  # BPZ includes only the DC2 filter curves.
                    measure_peer(name, peer, runner, dataset, name in arguments.behind, tables)
    for title, rows in tables.items():
        print_table(title, rows)


if __name__ == "__main__":
    main()
