"""Segmentation labels from masks and vector files, and the classes that they define."""
