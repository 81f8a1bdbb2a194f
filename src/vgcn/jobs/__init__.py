"""Batch prediction over files, locally or on a Dask cluster."""
