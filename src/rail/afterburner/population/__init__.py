"""A model of the galaxy population in the rest frame: filters, SEDs, luminosity functions, and their fit."""
