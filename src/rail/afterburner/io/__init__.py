"""Input and output of catalogues, qp ensembles and models."""
