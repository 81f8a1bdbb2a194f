"""The kernel ``exp(-distance)`` between two sets of points, in one pass over their products."""

import numpy as np
import torch
from torch import Tensor

from vgcn._jit import inline, kernel

MAX_DISTANCE = np.float32(16)  # The kernel is about 1e-7 there, and constant beyond it.


def add_laplace_kernel(total: Tensor, points: Tensor, landmarks: Tensor, weight: Tensor) -> Tensor:
    """Return ``total + weight * exp(-cdist(points, landmarks))``. It may reuse ``total``."""
    if not points.is_cpu or points.dtype != torch.float32 or points.requires_grad:
        return torch.addcmul(total, weight, torch.cdist(points, landmarks).neg().exp())
    norms = (part.square().sum(1).numpy() for part in (points, landmarks))
    _add_from_products(
        (points @ landmarks.T).numpy(), *norms, np.float32(weight.item()), total.numpy()
    )
    return total


@inline
def evaluate_laplace_kernel(squared_distance: np.float32) -> np.float32:
    """Use ``exp(-d) = exp(-d / 16) ** 16`` and a Taylor series, so that a loop vectorizes."""
    distance, one = np.sqrt(squared_distance), np.float32(1)
    x = (distance if distance < MAX_DISTANCE else MAX_DISTANCE) * np.float32(-1 / 16)
    value = np.float32(1 / 24) + x * (np.float32(1 / 120) + x * np.float32(1 / 720))
    value = one + x * (one + x * (np.float32(1 / 2) + x * (np.float32(1 / 6) + x * value)))
    value *= value
    value *= value
    value *= value
    return value * value


@kernel
def _add_from_products(
    products: np.ndarray,
    row_norms: np.ndarray,
    column_norms: np.ndarray,
    weight: np.float32,
    total: np.ndarray,
) -> None:
    for i in range(len(products)):
        row, out, row_norm = products[i], total[i], row_norms[i]
        for j in range(len(row)):
            squared_distance = abs(row_norm + column_norms[j] - np.float32(2) * row[j])
            out[j] += weight * evaluate_laplace_kernel(squared_distance)
