"""Shared fixtures: DC2 samples, small models trained once per session, and a loopback HTTP server."""

import functools
import hashlib
import http.server
import threading
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    DC2_TEST_PATH,
    DC2_TRAIN_PATH,
    SMALL_CHAIN_OPTIONS,
    SMALL_FIELD_OPTIONS,
    SMALL_NEZNET_OPTIONS,
    SMALL_NNC_OPTIONS,
    SMALL_REFINER_OPTIONS,
    SMALL_SHARPENER_OPTIONS,
    copy_rows,
    make_quiet_stage,
    read_hdf5_table,
)
from hypothesis import settings

import rail.afterburner as ab
from rail import afterburner_stages as stages
from rail.afterburner.adaptation.survey_comparison import compare_survey
from rail.afterburner.cli.main import main
from rail.afterburner.io.models import save_model

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load_clustered_sample(path, size):
    """Return `size` random rows of the catalogue at `path`, with mock clustered positions and read-only columns."""
    table = read_hdf5_table(path)
    table = copy_rows(table, np.random.default_rng(0).permutation(len(table["id"]))[:size])
    table = dict(
        make_quiet_stage(stages.ClusteredMockCreator, **SMALL_FIELD_OPTIONS, hdf5_groupname="").sample(table).data
    )
    del table["object_id"], table["flags"]
    for column in table.values():
        column.flags.writeable = False  # A stage that mutates its input table raises an error.
    return table


@pytest.fixture(scope="session")
def train():
    return load_clustered_sample(DC2_TRAIN_PATH, 3000)


@pytest.fixture(scope="session")
def survey():
    return load_clustered_sample(DC2_TEST_PATH, 1200)


@pytest.fixture(scope="session")
def tpz(train):
    return make_quiet_stage(stages.TPZInformer, n_trees=40).inform(train).data


@pytest.fixture(scope="session")
def train_pz(tpz, train):
    return make_quiet_stage(stages.TPZEstimator, model=tpz).estimate(train).data


@pytest.fixture(scope="session")
def pz(tpz, survey):
    return make_quiet_stage(stages.TPZEstimator, model=tpz).estimate(survey).data


@pytest.fixture(scope="session")
def refiner(train, train_pz):
    return make_quiet_stage(stages.RefinerInformer, **SMALL_REFINER_OPTIONS).inform(train, train_pz).data


@pytest.fixture(scope="session")
def nnc(train, train_pz):
    return make_quiet_stage(stages.NNCInformer, **SMALL_NNC_OPTIONS).inform(train, train_pz).data


@pytest.fixture(scope="session")
def scores(nnc, survey, pz):
    return make_quiet_stage(stages.NNCClassifier, model=nnc).classify(survey, pz).data


@pytest.fixture(scope="session")
def models(tmp_path_factory, tpz, refiner, train, train_pz):
    """A directory with the TPZ, Refiner and NNC model files, in the layout that `--models` expects."""
    refined_pz = make_quiet_stage(stages.RefinerEstimator, model=refiner).estimate(train, train_pz)
    nnc_model = make_quiet_stage(stages.NNCInformer, **SMALL_NNC_OPTIONS).inform(train, refined_pz).data
    directory = tmp_path_factory.mktemp("models")
    for name, model in (("tpz", tpz), ("refiner", refiner), ("nnc", nnc_model)):
        save_model(model, directory / f"{name}_model.npz")
    return directory


@pytest.fixture(scope="session")
def chain(train):
    return ab.fit(train, **SMALL_CHAIN_OPTIONS)


@pytest.fixture(scope="session")
def adapted(train, survey):
    return ab.fit(train, survey, **SMALL_CHAIN_OPTIONS)


@pytest.fixture(scope="session")
def prediction(chain, survey):
    return chain.predict(survey)


@pytest.fixture
def estimate(tpz):
    return lambda source, **options: (
        make_quiet_stage(stages.TPZEstimator, **{"model": tpz, "chunk_size": 25} | options).estimate(source).data
    )


@pytest.fixture
def command(monkeypatch):
    """A function that runs `rail-afterburner run --out=out`, with the slow `Figure.savefig` stubbed out.

    `with_report=False` stubs out the whole page, for tests that concern only which files are written.
    """
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *arguments, **options: None)

    def run_command(*flags, with_report=True):
        with monkeypatch.context() as patch:
            if not with_report:
                patch.setattr("rail.afterburner.report.page.render_report", lambda data, options: data.label)
            return main(["run", "--out=out", "--set=forecast=false", *map(str, flags)])

    return run_command


@pytest.fixture(scope="session")
def neznet(train):
    return make_quiet_stage(stages.NezNetInformer, **SMALL_NEZNET_OPTIONS).inform(train).data


@pytest.fixture(scope="session")
def sharpener(train, train_pz):
    return make_quiet_stage(stages.SharpenerInformer, **SMALL_SHARPENER_OPTIONS).inform(train, train_pz).data


APPLIERS = {
    "tpz": stages.TPZEstimator,
    "refiner": stages.RefinerEstimator,
    "nnc": stages.NNCClassifier,
    "neznet": stages.NezNetClassifier,
    "sharpener": stages.SharpenerEstimator,
}


class Applier:
    """An estimator or classifier stage with its model. Input `pz` defaults to TPZ's PDFs, and `spec` is `train`."""

    def __init__(self, name, model, tpz, train):
        self.name, self.stage_class, self.model, self.tpz, self.train = name, APPLIERS[name], model, tpz, train
        self.tags = self.stage_class.input_tags()
        self.gives_pdfs = self.stage_class.entrypoint_function == "estimate"

    def inputs(self, table, pz=None, **options):
        inputs = {"spec": self.train} if "spec" in self.tags else {}
        if "pz" in self.tags:
            tpz_options = {name: value for name, value in options.items() if name in stages.TPZEstimator.config_options}
            tpz_options |= {"output_mode": "return", "model": self.tpz}
            inputs["pz"] = (
                make_quiet_stage(stages.TPZEstimator, **tpz_options).estimate(table).data if pz is None else pz
            )
        return inputs

    def __call__(self, table, pz=None, **options):
        stage = make_quiet_stage(self.stage_class, **{"model": self.model} | options)
        return getattr(stage, stage.entrypoint_function)(table, **self.inputs(table, pz, **options)).data


@pytest.fixture(scope="session")
def cached_compare_survey():
    """`compare_survey`, cached on the contents of its arguments. Every applier repeats it on the same small surveys."""
    comparisons = {}

    def get_comparison(domain, survey, options, fit_global_shift):
        arrays = [array for galaxies in (domain.galaxies, survey) for array in (galaxies.flux, galaxies.flux_errors)]
        key = (repr(options), fit_global_shift, *(hashlib.sha256(array.tobytes()).digest() for array in arrays))
        if key not in comparisons:
            comparisons[key] = compare_survey(domain, survey, options, fit_global_shift)
        return comparisons[key]

    return get_comparison


@pytest.fixture(params=APPLIERS)
def applier(request, tpz, train, cached_compare_survey, monkeypatch):
    monkeypatch.setattr("rail.afterburner.workflow.domain_check.compare_survey", cached_compare_survey)
    return Applier(request.param, request.getfixturevalue(request.param), tpz, train)


class RangeRequestHandler(http.server.SimpleHTTPRequestHandler):
    """Serves byte ranges and lists no directories, as an object store does."""

    def list_directory(self, path):
        self.send_error(404)

    def do_GET(self):
        path = Path(self.translate_path(self.path))
        if "Range" not in self.headers or not path.is_file():
            return super().do_GET()
        first_byte, last_byte = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        contents = path.read_bytes()[first_byte : last_byte + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(contents)))
        self.end_headers()
        return self.wfile.write(contents)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def http_root(tmp_path):
    """The URL of the test's directory on a loopback server."""
    handler = functools.partial(RangeRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
