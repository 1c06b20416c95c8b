"""Every stage of pz-rail-afterburner, imported so that RAIL discovers them."""

from rail.creation.engines.clustered_mock import ClusteredMockCreator
from rail.creation.engines.galaxy_population import PopulationCreator, PopulationModeler
from rail.creation.engines.sed_match import SEDMatchCreator
from rail.estimation.algos.afterburner import AfterburnerEstimator, AfterburnerInformer
from rail.estimation.algos.afterburner_survey import SurveyApplier
from rail.estimation.algos.calibrated_nz import AnyEstimatorNzSummarizer, CalibratedNzSummarizer
from rail.estimation.algos.clustering_nz import ClusteringNzSummarizer
from rail.estimation.algos.neznet import NezNetClassifier, NezNetInformer
from rail.estimation.algos.nnc import NNCClassifier, NNCInformer
from rail.estimation.algos.refiner import RefinerEstimator, RefinerInformer
from rail.estimation.algos.sharpener import SharpenerEstimator, SharpenerInformer
from rail.estimation.algos.tomographic_binner import TomographicBinner
from rail.estimation.algos.tpz import TPZEstimator, TPZInformer
from rail.evaluation.afterburner_report import AnyEstimatorReportWriter, ReportWriter
from rail.evaluation.cosmology_evaluator import CosmologyEvaluator
from rail.evaluation.nz_evaluator import NzEvaluator
from rail.evaluation.selection_evaluator import SelectionEvaluator
from rail.evaluation.tomography_evaluator import TomographyEvaluator
from rail.tools.afterburner_adaptation import ModelAdapter, ModelAssembler, SurveyAdapter, SurveyCorrector
from rail.tools.afterburner_catalogues import CatalogueConverter, TrainingSplitter
from rail.tools.afterburner_distillation import ModelDistiller
from rail.tools.afterburner_table import PhotozTableWriter

__all__ = [
    "AfterburnerEstimator",
    "AfterburnerInformer",
    "AnyEstimatorNzSummarizer",
    "AnyEstimatorReportWriter",
    "CalibratedNzSummarizer",
    "CatalogueConverter",
    "ClusteredMockCreator",
    "ClusteringNzSummarizer",
    "CosmologyEvaluator",
    "ModelAdapter",
    "ModelAssembler",
    "ModelDistiller",
    "NNCClassifier",
    "NNCInformer",
    "NezNetClassifier",
    "NezNetInformer",
    "NzEvaluator",
    "PhotozTableWriter",
    "PopulationCreator",
    "PopulationModeler",
    "RefinerEstimator",
    "RefinerInformer",
    "ReportWriter",
    "SEDMatchCreator",
    "SelectionEvaluator",
    "SharpenerEstimator",
    "SharpenerInformer",
    "SurveyAdapter",
    "SurveyApplier",
    "SurveyCorrector",
    "TPZEstimator",
    "TPZInformer",
    "TomographicBinner",
    "TomographyEvaluator",
    "TrainingSplitter",
]
