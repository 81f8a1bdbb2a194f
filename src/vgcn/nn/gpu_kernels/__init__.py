"""Triton kernels for the layers whose operators are launch-bound or scatter atomically on a GPU.

Only `dispatch` can be imported without Triton, so layers import the other modules when needed.
"""
