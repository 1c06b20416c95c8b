"""Identify galaxies across catalogues, and record which of them a model was trained on."""
