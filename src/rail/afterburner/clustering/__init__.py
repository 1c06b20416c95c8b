"""Clustering redshifts: each bin's n(z) from its angular correlation with a spectroscopic reference sample."""
