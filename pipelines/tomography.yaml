# From catalogues to tomographic bins, each bin's n(z), the evaluation and the report.
#
#     ceci pipelines/tomography.yaml
#     ceci pipelines/tomography.yaml inputs.train=SPECTRA.hdf5 inputs.apply=SURVEY.hdf5

inputs:  # The prefix rail: resolves to the installation directory of pz-rail-base.
  train: rail:examples_data/testdata/test_dc2_training_9816.hdf5
  apply: rail:examples_data/testdata/test_dc2_validation_9816.hdf5
config: pipelines/config.yaml
output_dir: outputs/tomography
log_dir: outputs/tomography/logs
resume: false  # ceci would otherwise reuse stale outputs.

modules: rail.afterburner_stages
launcher: {name: mini, interval: 0.2}
site: {name: local, max_threads: 2}

stages:
  - name: adapt
    classname: SurveyAdapter
    threads_per_process: 2
    aliases: {spec: train, input: apply, output: adapted}
  - name: tpz_inform
    classname: TPZInformer
    threads_per_process: 2
    aliases: {input: adapted, model: tpz_model}
  - name: tpz_train
    classname: TPZEstimator
    threads_per_process: 2
    aliases: {model: tpz_model, input: adapted, output: tpz_train_pz}
  - name: tpz_apply
    classname: TPZEstimator
    threads_per_process: 2
    aliases: {model: tpz_model, input: apply, output: tpz_pz}
  - name: refiner_inform
    classname: RefinerInformer
    threads_per_process: 2
    aliases: {input: adapted, pz: tpz_train_pz, model: refiner_model}
  - name: refiner_train
    classname: RefinerEstimator
    threads_per_process: 2
    aliases: {model: refiner_model, input: adapted, pz: tpz_train_pz, output: refiner_train_pz}
  - name: refiner_apply
    classname: RefinerEstimator
    threads_per_process: 2
    aliases: {model: refiner_model, input: apply, pz: tpz_pz, output: pz}
  - name: nnc_inform
    classname: NNCInformer
    threads_per_process: 2
    aliases: {input: adapted, pz: refiner_train_pz, model: nnc_model}
  - name: nnc_apply
    classname: NNCClassifier
    threads_per_process: 2
    aliases: {model: nnc_model, input: apply, pz: pz, output: scores}
  - name: bin
    classname: TomographicBinner
    threads_per_process: 2
    aliases: {pz: pz, scores: scores, output: bins}
  - name: write_table
    classname: PhotozTableWriter
    threads_per_process: 2
    aliases: {input: apply, output: photoz}
  - name: assemble
    classname: ModelAssembler
    threads_per_process: 2
    aliases: {model: model}
  - name: summarize
    classname: CalibratedNzSummarizer
    threads_per_process: 2
    aliases:
      input: apply
      pz: pz
      bins: bins
      model: model
      output: nz_samples
      single_NZ: nz
      sacc: nz_sacc
      txpipe: nz_txpipe
  - name: write_report
    classname: ReportWriter
    threads_per_process: 2
    aliases: {input: apply}
  - name: evaluate_selection
    classname: SelectionEvaluator
    threads_per_process: 2
    aliases: {truth: apply, output: selection}
  - name: evaluate_nz
    classname: NzEvaluator
    threads_per_process: 2
    aliases: {truth: apply, output: nz_scores}
  - name: evaluate_tomography
    classname: TomographyEvaluator
    threads_per_process: 2
    aliases: {truth: apply, output: tomography}
  - name: evaluate_cosmology
    classname: CosmologyEvaluator
    threads_per_process: 2
    aliases: {model: model, input: apply, output: forecasts}
