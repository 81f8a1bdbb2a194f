"""Visualisation of graphs, region values and class maps."""
