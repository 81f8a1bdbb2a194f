"""Layers. Each uses fused kernels on a CPU, and PyTorch operators on other devices."""
