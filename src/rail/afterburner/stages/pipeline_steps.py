"""The pipeline definitions, from which both the CLI's pipelines and the RailPipeline classes are built."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PipelineStep:
    """One stage of a pipeline.

    Attributes
    ----------
    name
        The stage's instance name.
    classname
        The name of the stage class.
    aliases
        The pipeline's tag for each input and output tag of the stage.
    """

    name: str
    classname: str
    aliases: dict[str, str]

    def to_ceci_entry(self, **execution_options: Any) -> dict[str, Any]:
        """Return the step's entry in the stage list of a ceci YAML file.

        Parameters
        ----------
        **execution_options
            Additional keys of the entry, such as `nprocess`.
        """
        return {"name": self.name, "classname": self.classname, "aliases": self.aliases} | execution_options


def make_step(name: str, classname: str, **aliases: str) -> PipelineStep:
    """Create a `PipelineStep` with its aliases as keyword arguments.

    Parameters
    ----------
    name, classname, **aliases
        As for `PipelineStep`.
    """
    return PipelineStep(name, classname, aliases)


def make_adaptation_step(train: str, survey: str = "apply") -> PipelineStep:
    """Create the step that writes `adapted`, the training set on which all methods are trained.

    Parameters
    ----------
    train, survey
        The tags of the training catalogue and of the survey catalogue.
    """
    return make_step("adapt", "SurveyAdapter", spec=train, input=survey, output="adapted")


def build_estimator_steps(
    prefix: str, method: str, train: str, afterburner_train: str, output: str
) -> list[PipelineStep]:
    """Return the steps that train an estimator and apply it to `afterburner_train` and to the survey, `apply`.

    Parameters
    ----------
    prefix
        The prefix of the step names and of the tags `<prefix>_model` and `<prefix>_train_pz`.
    method
        The prefix of the stage classes `<method>Informer` and `<method>Estimator`.
    train
        The tag of the estimator's training catalogue.
    afterburner_train
        The tag of the afterburners' training catalogue.
    output
        The tag of the survey's PDFs.
    """
    model = f"{prefix}_model"
    return [
        make_step(f"{prefix}_inform", f"{method}Informer", input=train, model=model),
        make_step(
            f"{prefix}_train", f"{method}Estimator", model=model, input=afterburner_train, output=f"{prefix}_train_pz"
        ),
        make_step(f"{prefix}_apply", f"{method}Estimator", model=model, input="apply", output=output),
    ]


def build_refiner_steps(train: str, upstream_prefix: str) -> list[PipelineStep]:
    """Return the steps that train the Refiner and write the refined PDFs `refiner_train_pz` and `pz`.

    Parameters
    ----------
    train
        The tag of the training catalogue.
    upstream_prefix
        The prefix of the input PDFs' tags, `<upstream_prefix>_train_pz` and `<upstream_prefix>_pz`.
    """
    model, train_pz = "refiner_model", f"{upstream_prefix}_train_pz"
    return [
        make_step("refiner_inform", "RefinerInformer", input=train, pz=train_pz, model=model),
        make_step(
            "refiner_train", "RefinerEstimator", model=model, input=train, pz=train_pz, output="refiner_train_pz"
        ),
        make_step(
            "refiner_apply", "RefinerEstimator", model=model, input="apply", pz=f"{upstream_prefix}_pz", output="pz"
        ),
    ]


def build_nnc_steps(train: str, upstream_prefix: str) -> list[PipelineStep]:
    """Return the steps that train the NNC and write `scores` for the survey's PDFs, `pz`.

    Parameters
    ----------
    train
        The tag of the training catalogue.
    upstream_prefix
        The prefix of the estimator that produced `pz`. The NNC is trained on `<upstream_prefix>_train_pz`.
    """
    return [
        make_step("nnc_inform", "NNCInformer", input=train, pz=f"{upstream_prefix}_train_pz", model="nnc_model"),
        make_step("nnc_apply", "NNCClassifier", model="nnc_model", input="apply", pz="pz", output="scores"),
    ]


def make_summarizer_step(classname: str, **calibration_inputs: str) -> PipelineStep:
    """Create the step that estimates the calibrated n(z) of each tomographic bin.

    Parameters
    ----------
    classname
        The name of the summarizer class.
    **calibration_inputs
        The aliases of the inputs that supply the held-out calibration sample.
    """
    outputs = {"output": "nz_samples", "single_NZ": "nz", "sacc": "nz_sacc", "txpipe": "nz_txpipe"}
    return make_step("summarize", classname, input="apply", pz="pz", bins="bins", **calibration_inputs, **outputs)


def make_clustering_step() -> PipelineStep:
    """Create the step that checks and constrains `nz` with the clustering of `photoz` around `reference`."""
    outputs = {"output": "nz_constrained_samples", "single_NZ": "nz_constrained", "sacc": "nz_constrained_sacc"}
    return make_step("cluster", "ClusteringNzSummarizer", input="photoz", clustering="clustering", **outputs)


def build_tpz_nnc_pipeline() -> list[PipelineStep]:
    """Return the steps of the NNC paper's pipeline: adaptation, TPZ and the NNC."""
    return [
        make_adaptation_step("train"),
        *build_estimator_steps("tpz", "TPZ", "adapted", "adapted", "pz"),
        *build_nnc_steps("adapted", "tpz"),
    ]


def build_afterburner_pipeline(train: str = "train") -> list[PipelineStep]:
    """Return the steps for adaptation, TPZ, the Refiner, the NNC, binning, the flat table, n(z) and the report.

    Parameters
    ----------
    train
        The tag of the training catalogue.
    """
    return [
        make_adaptation_step(train),
        *build_estimator_steps("tpz", "TPZ", "adapted", "adapted", "tpz_pz"),
        *build_refiner_steps("adapted", "tpz"),
        *build_nnc_steps("adapted", "refiner"),
        make_step("bin", "TomographicBinner", pz="pz", scores="scores", output="bins"),
        make_step("write_table", "PhotozTableWriter", input="apply", output="photoz"),
        make_step("assemble", "ModelAssembler", model="model"),
        make_summarizer_step("CalibratedNzSummarizer", model="model"),
        make_step("write_report", "ReportWriter", input="apply"),
    ]


def build_population_pipeline() -> list[PipelineStep]:
    """Return the afterburner pipeline's steps for a survey without spectra, whose training set is simulated."""
    return [make_step("adapt", "PopulationCreator", input="apply", output="adapted"), *build_afterburner_pipeline()[1:]]


def build_augmented_pipeline() -> list[PipelineStep]:
    """Return the afterburner pipeline's steps, preceded by augmentation of the training set to match the survey."""
    return [
        make_step("augment", "SEDMatchCreator", spec="train", input="apply", output="augmented"),
        *build_afterburner_pipeline("augmented"),
    ]


def build_neighbour_steps(train: str, targets: str, spec: str, train_pz: str, pz: str) -> list[PipelineStep]:
    """Return the steps that train and apply NezNet and the Sharpener.

    Parameters
    ----------
    train, targets, spec
        The tags of the training catalogue, the target catalogue and the catalogue of spectroscopic neighbours.
    train_pz, pz
        The tags of the PDFs of `train` and of `targets`.
    """
    return [
        make_step("neznet_inform", "NezNetInformer", input=train, model="neznet_model"),
        make_step(
            "neznet_apply", "NezNetClassifier", model="neznet_model", input=targets, spec=spec, output="neighbours"
        ),
        make_step("sharpener_inform", "SharpenerInformer", input=train, pz=train_pz, model="sharpener_model"),
        make_step(
            "sharpener_apply",
            "SharpenerEstimator",
            model="sharpener_model",
            input=targets,
            pz=pz,
            spec=spec,
            output="sharpened",
        ),
    ]


def build_neighbours_pipeline() -> list[PipelineStep]:
    """Return the steps that run TPZ, NezNet and the Sharpener on mock positions."""
    return [
        make_step("mock_spec", "ClusteredMockCreator", input="train", output="mock_spectra"),
        make_step("mock_targets", "ClusteredMockCreator", input="apply", output="mock_survey"),
        make_adaptation_step("mock_spectra", "mock_survey"),
        *build_estimator_steps("tpz", "TPZ", "adapted", "adapted", "pz"),
        *build_neighbour_steps("adapted", "mock_survey", "mock_spectra", "tpz_train_pz", "pz"),
    ]


def build_tomography_pipeline() -> list[PipelineStep]:
    """Return the afterburner pipeline's steps, followed by every evaluator."""
    return [
        *build_afterburner_pipeline(),
        make_step("evaluate_selection", "SelectionEvaluator", truth="apply", output="selection"),
        make_step("evaluate_nz", "NzEvaluator", truth="apply", output="nz_scores"),
        make_step("evaluate_tomography", "TomographyEvaluator", truth="apply", output="tomography"),
        make_step("evaluate_cosmology", "CosmologyEvaluator", model="model", input="apply", output="forecasts"),
    ]


def build_any_estimator_pipeline(method: str = "FlexZBoost") -> list[PipelineStep]:
    """Return the steps that run the Refiner and the NNC downstream of another RAIL estimator.

    Parameters
    ----------
    method
        The prefix of the estimator's stage classes, `<method>Informer` and `<method>Estimator`.
    """
    inform_step, train_step, apply_step = build_estimator_steps(
        "peer", method, "estimator_set", "afterburner_set", "peer_pz"
    )
    calibration_inputs = {"spec": "afterburner_set", "spec_pz": "refiner_train_pz", "spec_scores": "train_scores"}
    return [
        make_adaptation_step("train"),
        make_step(
            "split",
            "TrainingSplitter",
            input="adapted",
            estimator_set="estimator_set",
            afterburner_set="afterburner_set",
        ),
        make_step("convert", "SurveyCorrector", spec="adapted", input="apply", output="converted"),
        inform_step,
        train_step,
        PipelineStep(apply_step.name, apply_step.classname, apply_step.aliases | {"input": "converted"}),
        *build_refiner_steps("afterburner_set", "peer"),
        *build_nnc_steps("afterburner_set", "refiner"),
        make_step(
            "nnc_train",
            "NNCClassifier",
            model="nnc_model",
            input="afterburner_set",
            pz="refiner_train_pz",
            output="train_scores",
        ),
        make_step("bin", "TomographicBinner", pz="pz", scores="scores", output="bins"),
        make_step("write_table", "PhotozTableWriter", input="apply", output="photoz"),
        make_summarizer_step("AnyEstimatorNzSummarizer", **calibration_inputs),
        make_step("write_report", "AnyEstimatorReportWriter", input="apply", **calibration_inputs),
    ]


def substitute_distilled_model(steps: Sequence[PipelineStep]) -> list[PipelineStep]:
    """Return steps that apply the distilled chain `model` to the survey, in place of its three methods.

    Parameters
    ----------
    steps
        The steps of the afterburner pipeline. If they train the chain, they then distil it too. The PDFs then hold the
        scores, so the pipeline's input `scores` must be None.
    """
    model_aliases = dict.fromkeys(("tpz_model", "refiner_model", "nnc_model"), "model")
    substitutes = {
        "assemble": [
            make_step("assemble", "ModelAssembler", model="teacher_model"),
            make_step("distill", "ModelDistiller", model="teacher_model", input="apply", output="model"),
        ],
        "tpz_apply": [],
        "refiner_apply": [],
        "nnc_apply": [make_step("chain_apply", "AfterburnerEstimator", model="model", input="apply", output="pz")],
        "write_report": [make_step("write_report", "ReportWriter", input="apply", **model_aliases)],
        "survey_apply": [make_step("survey_apply", "SurveyApplier", input="apply", **model_aliases)],
    }
    return [substitute for step in steps for substitute in substitutes.get(step.name, [step])]


def is_training_step(step: PipelineStep) -> bool:
    """Test whether `step` is needed only to produce the models.

    Parameters
    ----------
    step
        The step, which is classified by its name.
    """
    return step.name in ("augment", "adapt", "assemble") or step.name.endswith(("_inform", "_train"))
