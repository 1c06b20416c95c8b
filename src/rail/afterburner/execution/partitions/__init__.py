"""Dask and LSDB integration. Dask does all scheduling: these modules only supply the model and the tasks."""
