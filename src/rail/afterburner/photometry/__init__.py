"""Conversion of catalogue columns to cleaned magnitudes and features."""
