"""Evaluation of a selection: accuracy curves, tomographic bin contamination and clustering signal-to-noise."""
