"""Redshift information from spectroscopic neighbours on the sky: NezNet and the Sharpener."""
