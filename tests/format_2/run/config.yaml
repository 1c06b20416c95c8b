global:
  bands:
  - mag_u
  - mag_g
  - mag_r
  - mag_i
  - mag_z
  err_bands:
  - mag_err_u
  - mag_err_g
  - mag_err_r
  - mag_err_i
  - mag_err_z
  zmax: 2.4
  nzbins: 61
  n_realizations: 10
  signal_to_noise: false
nnc_apply:
  keep_fraction: 0.75
bin:
  n_bins: 3
tpz_inform:
  n_trees: 8
refiner_inform:
  n_networks: 2
  hidden_layers:
  - 8
  epochs: 10
  weight_decays:
  - 0.05
nnc_inform:
  n_networks: 2
  hidden_layers:
  - 8
  epochs: 10
  validation_fraction: 0.5
