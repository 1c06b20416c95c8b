"""Neural networks: each architecture is defined once, trained in Keras and evaluated by Numba kernels."""
