"""Fisher forecasts of cosmological constraints from tomographic n(z), and the search for the best sample."""
