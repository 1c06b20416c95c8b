"""The NNC: the probability that a photometric redshift is not an outlier (Broussard & Gawiser 2021)."""
