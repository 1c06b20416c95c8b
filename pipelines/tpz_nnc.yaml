# TPZ and the NNC: PDFs in pz.hdf5, and a confidence for each galaxy in scores.hdf5.
#
#     ceci pipelines/tpz_nnc.yaml
#     ceci pipelines/tpz_nnc.yaml inputs.train=SPECTRA.hdf5 inputs.apply=SURVEY.hdf5

inputs:  # The prefix rail: resolves to the installation directory of pz-rail-base.
  train: rail:examples_data/testdata/test_dc2_training_9816.hdf5
  apply: rail:examples_data/testdata/test_dc2_validation_9816.hdf5
config: pipelines/config.yaml
output_dir: outputs/tpz_nnc
log_dir: outputs/tpz_nnc/logs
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
    aliases: {model: tpz_model, input: apply, output: pz}
  - name: nnc_inform
    classname: NNCInformer
    threads_per_process: 2
    aliases: {input: adapted, pz: tpz_train_pz, model: nnc_model}
  - name: nnc_apply
    classname: NNCClassifier
    threads_per_process: 2
    aliases: {model: nnc_model, input: apply, pz: pz, output: scores}
