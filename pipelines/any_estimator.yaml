# The Refiner and the NNC on another RAIL estimator's PDFs, here FlexZBoost (pip install pz-rail-flexzboost).
# For another, change `modules` and the three peer_ classnames. Half of the training set trains the estimator, and
# the other half the Refiner and the NNC.
#
#     ceci pipelines/any_estimator.yaml
#     ceci pipelines/any_estimator.yaml inputs.train=SPECTRA.hdf5 inputs.apply=SURVEY.hdf5

inputs:  # The prefix rail: resolves to the installation directory of pz-rail-base.
  train: rail:examples_data/testdata/test_dc2_training_9816.hdf5
  apply: rail:examples_data/testdata/test_dc2_validation_9816.hdf5
config: pipelines/config.yaml
output_dir: outputs/any_estimator
log_dir: outputs/any_estimator/logs
resume: false  # ceci would otherwise reuse stale outputs.

modules: rail.afterburner_stages rail.estimation.algos.flexzboost
launcher: {name: mini, interval: 0.2}
site: {name: local, max_threads: 2}

stages:
  - name: adapt
    classname: SurveyAdapter
    threads_per_process: 2
    aliases: {spec: train, input: apply, output: adapted}
  - name: split
    classname: TrainingSplitter
    threads_per_process: 2
    aliases: {input: adapted, estimator_set: estimator_set, afterburner_set: afterburner_set}
  - name: convert
    classname: SurveyCorrector
    threads_per_process: 2
    aliases: {spec: adapted, input: apply, output: converted}
  - name: peer_inform
    classname: FlexZBoostInformer
    threads_per_process: 2
    aliases: {input: estimator_set, model: peer_model}
  - name: peer_train
    classname: FlexZBoostEstimator
    threads_per_process: 2
    aliases: {model: peer_model, input: afterburner_set, output: peer_train_pz}
  - name: peer_apply
    classname: FlexZBoostEstimator
    threads_per_process: 2
    aliases: {model: peer_model, input: converted, output: peer_pz}
  - name: refiner_inform
    classname: RefinerInformer
    threads_per_process: 2
    aliases: {input: afterburner_set, pz: peer_train_pz, model: refiner_model}
  - name: refiner_train
    classname: RefinerEstimator
    threads_per_process: 2
    aliases: {model: refiner_model, input: afterburner_set, pz: peer_train_pz, output: refiner_train_pz}
  - name: refiner_apply
    classname: RefinerEstimator
    threads_per_process: 2
    aliases: {model: refiner_model, input: apply, pz: peer_pz, output: pz}
  - name: nnc_inform
    classname: NNCInformer
    threads_per_process: 2
    aliases: {input: afterburner_set, pz: refiner_train_pz, model: nnc_model}
  - name: nnc_apply
    classname: NNCClassifier
    threads_per_process: 2
    aliases: {model: nnc_model, input: apply, pz: pz, output: scores}
  - name: nnc_train
    classname: NNCClassifier
    threads_per_process: 2
    aliases: {model: nnc_model, input: afterburner_set, pz: refiner_train_pz, output: train_scores}
  - name: bin
    classname: TomographicBinner
    threads_per_process: 2
    aliases: {pz: pz, scores: scores, output: bins}
  - name: write_table
    classname: PhotozTableWriter
    threads_per_process: 2
    aliases: {input: apply, output: photoz}
  - name: summarize
    classname: AnyEstimatorNzSummarizer
    threads_per_process: 2
    aliases:
      input: apply
      pz: pz
      bins: bins
      spec: afterburner_set
      spec_pz: refiner_train_pz
      spec_scores: train_scores
      output: nz_samples
      single_NZ: nz
      sacc: nz_sacc
      txpipe: nz_txpipe
  - name: write_report
    classname: AnyEstimatorReportWriter
    threads_per_process: 2
    aliases: {input: apply, spec: afterburner_set, spec_pz: refiner_train_pz, spec_scores: train_scores}
