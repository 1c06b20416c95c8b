"""Run stages from file to file, and score their outputs."""

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from catalogues import read_table
from scoring import compute_pdf_scores, compute_selection_scores

from rail import afterburner_stages as stages


@contextlib.contextmanager
def open_output_directory(keep_directory):
    """Yield `keep_directory`, or if it is None a temporary directory that is deleted afterwards."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        yield (keep_directory or Path(temporary_directory)).resolve()


def add_keep_argument(parser):
    """Add the option `--keep` to `parser`, and return `parser`."""
    parser.add_argument("--keep", type=Path, help="keep the outputs in this directory, and reuse existing ones")
    return parser


class StageRunner:
    """Runs stages from file to file in `output_directory`, and skips those whose output exists."""

    def __init__(self, output_directory, options):
        self.output_directory, self.options = output_directory, options
        output_directory.mkdir(parents=True, exist_ok=True)

    def __call__(self, stage_class, name, **settings):
        tag = stage_class.output_tags()[0]
        path = self.output_directory / stage_class.outputs[0][1].make_name(name)
        if not path.exists():
            files = {key: str(value) if isinstance(value, Path) else value for key, value in settings.items()}
            with contextlib.redirect_stdout(sys.stderr):
                stage = stage_class({"config": None, tag: str(path)} | self.options | files)
                stage.validate()
                stage.run()
                stage.finalize()
        return path

    def run_estimator(self, name, informer, estimator, train, validation, test, input_pdfs=None, **options):
        """Train on `train`, and return the paths of the PDFs of `validation` (if given) and of `test`."""
        validation_inputs, test_inputs = ({"pz": pz} if pz else {} for pz in input_pdfs or (None, None))
        model = self(informer, f"{name}_model", input=train, **validation_inputs, **options)
        return (
            validation and self(estimator, f"{name}_train", model=model, input=validation, **validation_inputs),
            self(estimator, name, model=model, input=test, **test_inputs),
        )

    def run_tpz(self, name, train, test, **options):
        """Train TPZ, and return the paths of its PDFs of `train` and `test`."""
        return self.run_estimator(name, stages.TPZInformer, stages.TPZEstimator, train, train, test, **options)

    def run_refiner(self, name, train, test, pdfs):
        """Train the Refiner, and return the paths of the refined `pdfs` of `train` and `test`."""
        return self.run_estimator(name, stages.RefinerInformer, stages.RefinerEstimator, train, train, test, pdfs)

    def run_nnc(self, name, train, test, pdfs, selection=None, **options):
        """Train the NNC on the `pdfs` of `train`, and return its scores for `test`."""
        model = self(stages.NNCInformer, f"{name}_model", input=train, pz=pdfs[0], **options)
        label = "_".join([name, *(str(value) for value in (selection or {}).values())])
        return read_table(self(stages.NNCClassifier, label, model=model, input=test, pz=pdfs[1], **selection or {}))


def format_pdf_scores(path, truth):
    """Return the table cells of the PDF scores of the qp file `path`."""
    metrics = compute_pdf_scores(path, truth)
    return {
        "CDE loss": f"{metrics['cde_loss']:.2f}",
        "PIT KS": f"{metrics['pit_ks']:.3f}",
        "NMAD": f"{metrics['nmad']:.4f}",
        "Outliers": f"{metrics['outliers']:.2%}",
    }


def format_selection_scores(zphot, truth, ranking, fraction=0.75):
    """Format the outlier rate and NMAD of the top `fraction` by `ranking`."""
    metrics = compute_selection_scores(zphot, truth, ranking, fraction)
    return f"{metrics['outliers']:.2%}, {metrics['nmad']:.4f}"


def run_sections(sections, description):
    """Run the functions of `sections` that the command line names, or all of them, each with the output directory."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)} (default: all)")
    arguments = add_keep_argument(parser).parse_args()
    with open_output_directory(arguments.keep) as output_directory:
        output_directory.mkdir(parents=True, exist_ok=True)
        for name in arguments.sections or sections:
            sections[name](output_directory)
