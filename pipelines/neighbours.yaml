# NezNet and the Sharpener. The DC2 sample has no positions, so the mock_ stages give it MOCK clustered ones, and
# the results do not represent real data. With real positions, remove those two stages, and replace
# mock_spectra with train and mock_survey with apply.
#
#     ceci pipelines/neighbours.yaml
#     ceci pipelines/neighbours.yaml inputs.train=SPECTRA.hdf5 inputs.apply=SURVEY.hdf5

inputs:  # The prefix rail: resolves to the installation directory of pz-rail-base.
  train: rail:examples_data/testdata/test_dc2_training_9816.hdf5
  apply: rail:examples_data/testdata/test_dc2_validation_9816.hdf5
config: pipelines/config.yaml
output_dir: outputs/neighbours
log_dir: outputs/neighbours/logs
resume: false  # ceci would otherwise reuse stale outputs.

modules: rail.afterburner_stages
launcher: {name: mini, interval: 0.2}
site: {name: local, max_threads: 2}

stages:
  - name: mock_spec
    classname: ClusteredMockCreator
    threads_per_process: 2
    aliases: {input: train, output: mock_spectra}
  - name: mock_targets
    classname: ClusteredMockCreator
    threads_per_process: 2
    aliases: {input: apply, output: mock_survey}
  - name: adapt
    classname: SurveyAdapter
    threads_per_process: 2
    aliases: {spec: mock_spectra, input: mock_survey, output: adapted}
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
  - name: neznet_inform
    classname: NezNetInformer
    threads_per_process: 2
    aliases: {input: adapted, model: neznet_model}
  - name: neznet_apply
    classname: NezNetClassifier
    threads_per_process: 2
    aliases: {model: neznet_model, input: mock_survey, spec: mock_spectra, output: neighbours}
  - name: sharpener_inform
    classname: SharpenerInformer
    threads_per_process: 2
    aliases: {input: adapted, pz: tpz_train_pz, model: sharpener_model}
  - name: sharpener_apply
    classname: SharpenerEstimator
    threads_per_process: 2
    aliases: {model: sharpener_model, input: mock_survey, pz: pz, spec: mock_spectra, output: sharpened}
