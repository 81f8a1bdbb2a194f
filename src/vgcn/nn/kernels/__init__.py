"""Fused CPU kernels for the layers, with their threading and their memory pool."""
