"""Redshift PDFs as arrays: summary statistics, metrics and calibration."""
