# The options of the shipped pipelines, by stage name. docs/reference.md lists them all.

global:
  # The defaults are RAIL's: LSST ugrizy as mag_u_lsst, mag_err_u_lsst and so on, and 301 redshifts from 0 to 3.
  # For another survey, set these:
  #   bands: [mag_g, mag_r, mag_i, mag_z, mag_y]
  #   err_bands: [mag_err_g, mag_err_r, mag_err_i, mag_err_z, mag_err_y]
  #   filters: [hsc_g, hsc_r, hsc_i, hsc_z, hsc_y]
  # In any_estimator.yaml, RAIL's own estimators then need these too:
  #   ref_band: mag_i
  #   mag_limits: {mag_g: 27.5, mag_r: 27.0, mag_i: 26.8, mag_z: 26.3, mag_y: 25.3}
  # For a survey that lies inside the training field:
  #   same_field: true
  # For the methods as published, with no adaptation:
  #   preset: paper
  seed: 0

nnc_apply:
  keep_fraction: 0.75  # Or min_confidence, max_outlier_rate or max_sigma.

bin:
  n_bins: 5

summarize:
  n_realizations: 100
