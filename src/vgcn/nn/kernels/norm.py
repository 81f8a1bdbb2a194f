"""Fused batch normalisation, ReLU and optional skip connection.

The kernels view each row as ``vectors_per_row`` SIMD vectors, so vector v of row i is row
``i * vectors_per_row + v`` of their arrays.
"""

import numpy as np
import torch
from torch import Tensor

from vgcn._jit import StaticInt, inline, kernel
from vgcn._simd import (
    broadcast_scalar,
    choose_vector_width,
    load_row,
    maximum,
    select_if_greater,
    store_row,
)
from vgcn.nn.kernels import memory
from vgcn.nn.kernels.function import Context, Function
from vgcn.nn.kernels.parallel import Parallel, count_chunks

BLOCK_ROWS = 64  # A block fits the cache. It is summed in float32, then accumulated in float64.
MEAN, SCALE, BIAS, STD = range(4)  # Row indices of an `affine` matrix.


class FusedNormReLU(Function):
    """``relu(batch_norm(x)) + skip``.

    With a ``momentum``, the batch statistics normalise ``x`` and update the running statistics in
    place. With None, the running statistics normalise ``x``.
    """

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        skip: Tensor | None,
        running_mean: np.ndarray,
        running_variance: np.ndarray,
        momentum: float | None,
        eps: float,
    ) -> Tensor:
        row_count, channels = x.shape
        width = choose_vector_width(channels)
        vectors_per_row, rows = channels // len(width), memory.as_vectors(x, width)
        mean, variance = running_mean, running_variance
        if momentum is not None:
            sums = np.zeros((count_chunks(row_count), 2, channels))
            _sum_deviations.run_over_rows(row_count, width, vectors_per_row, rows, sums)
            mean, variance = _compute_moments(
                x[0].float().numpy(force=True),
                row_count,
                sums,
                running_mean,
                running_variance,
                momentum,
            )
        affine = _compute_affine(mean, variance, weight.numpy(), bias.numpy(), eps)
        ctx.kernel_args = width, vectors_per_row, affine, momentum
        ctx.save_for_backward(x)
        out, out_rows = memory.allocate_tensor(row_count, channels, x.dtype)
        skip_rows = rows[:0] if skip is None else memory.as_vectors(skip, width)
        _forward.run_over_rows(
            row_count,
            width,
            vectors_per_row,
            affine.reshape(-1, len(width)),
            rows,
            skip_rows,
            out_rows.reshape(rows.shape),
        )
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        row_count, channels = x.shape
        width, vectors_per_row, affine, momentum = ctx.kernel_args
        inputs = (
            affine.reshape(-1, len(width)),
            memory.as_vectors(x, width),
            memory.as_vectors(grad, width),
        )
        sums = np.zeros((count_chunks(row_count), 2, channels))
        _sum_gradients.run_over_rows(row_count, width, vectors_per_row, *inputs, sums)
        grad_weight, grad_bias, corrections = _reduce_gradients(
            sums, affine, 0.0 if momentum is None else 1 / row_count
        )
        grad_x, grad_rows = memory.allocate_tensor(row_count, channels, x.dtype)
        _backward.run_over_rows(
            row_count,
            width,
            vectors_per_row,
            *inputs,
            corrections.reshape(-1, len(width)),
            grad_rows.reshape(-1, len(width)),
        )
        return (
            grad_x,
            torch.from_numpy(grad_weight),
            torch.from_numpy(grad_bias),
            grad if ctx.needs_input_grad[3] else None,
            *[None] * 4,  # The running statistics, momentum and eps.
        )


@inline
def _accumulate_block(
    sums: np.ndarray, v: int, block: np.ndarray, first_sum: object, second_sum: object
) -> None:
    """Add two float32 vectors to the float64 ``sums`` of vector ``v``, through ``block``."""
    store_row(block, 0, first_sum)
    store_row(block, 1, second_sum)
    for c in range(block.shape[1]):
        sums[0, v * block.shape[1] + c] += block[0, c]
        sums[1, v * block.shape[1] + c] += block[1, c]


@inline
def _sum_chunks(sums: np.ndarray, c: int) -> tuple[float, float]:
    first_sum = second_sum = 0.0
    for chunk in range(len(sums)):
        first_sum += sums[chunk, 0, c]
        second_sum += sums[chunk, 1, c]
    return first_sum, second_sum


@Parallel
def _sum_deviations(
    chunk: int,
    start: int,
    stop: int,
    width: StaticInt,
    vectors_per_row: int,
    x: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Sum the deviations from row 0 and their squares. The shift avoids cancellation."""
    block = np.empty((2, x.shape[1]), np.float32)
    for block_start in range(start, stop, BLOCK_ROWS):
        for v in range(vectors_per_row):
            deviation_sum, square_sum = broadcast_scalar(width, 0), broadcast_scalar(width, 0)
            for i in range(block_start, min(block_start + BLOCK_ROWS, stop)):
                difference = load_row(x, i * vectors_per_row + v, width) - load_row(x, v, width)
                deviation_sum += difference
                square_sum += difference * difference
            _accumulate_block(sums[chunk], v, block, deviation_sum, square_sum)


@kernel
def _compute_moments(
    first_row: np.ndarray,
    row_count: int,
    sums: np.ndarray,
    running_mean: np.ndarray,
    running_variance: np.ndarray,
    momentum: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the batch mean and variance, and update the running statistics in place."""
    mean, variance = np.empty(len(first_row), np.float32), np.empty(len(first_row), np.float32)
    for c in range(len(mean)):
        deviation_sum, square_sum = _sum_chunks(sums, c)
        mean[c] = first_row[c] + deviation_sum / row_count
        variance[c] = max(square_sum / row_count - (deviation_sum / row_count) ** 2, 0)
        running_mean[c] += momentum * (mean[c] - running_mean[c])
        running_variance[c] += momentum * (
            variance[c] * row_count / (row_count - 1) - running_variance[c]
        )
    return mean, variance


@kernel
def _compute_affine(
    mean: np.ndarray, variance: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float
) -> np.ndarray:
    affine = np.empty((4, len(mean)), np.float32)
    for c in range(len(mean)):
        affine[STD, c] = std = np.sqrt(variance[c] + eps)
        affine[MEAN, c], affine[SCALE, c], affine[BIAS, c] = mean[c], weight[c] / std, bias[c]
    return affine


@kernel
def fold_batch_norm(
    mean: np.ndarray, variance: np.ndarray, weight: np.ndarray, bias: np.ndarray, eps: float
) -> np.ndarray:
    """Return batch norm with fixed statistics as a (2, channels) array of scales and shifts."""
    affine = _compute_affine(mean, variance, weight, bias, eps)
    for c in range(len(mean)):
        affine[BIAS, c] -= affine[MEAN, c] * affine[SCALE, c]
    return affine[SCALE : BIAS + 1]


@inline
def _normalise_vector(
    width: StaticInt, vectors_per_row: int, affine: np.ndarray, x: np.ndarray, i: int, v: int
) -> tuple:
    """Return vector ``v`` of row ``i`` after centring, and after the full batch norm."""
    centred = load_row(x, i * vectors_per_row + v, width) - load_row(
        affine, MEAN * vectors_per_row + v, width
    )
    return centred, centred * load_row(affine, SCALE * vectors_per_row + v, width) + load_row(
        affine, BIAS * vectors_per_row + v, width
    )


@Parallel
def _forward(
    chunk: int,
    start: int,
    stop: int,
    width: StaticInt,
    vectors_per_row: int,
    affine: np.ndarray,
    x: np.ndarray,
    skip: np.ndarray,
    out: np.ndarray,
) -> None:
    for i in range(start, stop):
        for v in range(vectors_per_row):
            result = maximum(_normalise_vector(width, vectors_per_row, affine, x, i, v)[1], 0)
            if len(skip):
                result += load_row(skip, i * vectors_per_row + v, width)
            store_row(out, i * vectors_per_row + v, result)


@Parallel
def _sum_gradients(
    chunk: int,
    start: int,
    stop: int,
    width: StaticInt,
    vectors_per_row: int,
    affine: np.ndarray,
    x: np.ndarray,
    grad: np.ndarray,
    sums: np.ndarray,
) -> None:
    block = np.empty((2, x.shape[1]), np.float32)
    for block_start in range(start, stop, BLOCK_ROWS):
        for v in range(vectors_per_row):
            grad_sum, weighted_sum = broadcast_scalar(width, 0), broadcast_scalar(width, 0)
            for i in range(block_start, min(block_start + BLOCK_ROWS, stop)):
                centred, normalised = _normalise_vector(width, vectors_per_row, affine, x, i, v)
                grad_relu = select_if_greater(
                    normalised, 0, load_row(grad, i * vectors_per_row + v, width), 0
                )
                grad_sum += grad_relu
                weighted_sum += grad_relu * centred
            _accumulate_block(sums[chunk], v, block, grad_sum, weighted_sum)


@kernel
def _reduce_gradients(
    sums: np.ndarray, affine: np.ndarray, row_weight: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the gradients of the weight and the bias, and the corrections to the input gradient.

    The corrections, a constant and a slope in ``x - mean``, are the gradient through the batch
    statistics. ``row_weight`` is 1 / rows, or 0 if the running statistics were used.
    """
    results = np.empty((4, affine.shape[1]), np.float32)
    for c in range(affine.shape[1]):
        grad_sum, weighted_sum = _sum_chunks(sums, c)
        results[0, c], results[1, c] = weighted_sum / affine[STD, c], grad_sum
        results[2, c], results[3, c] = (
            row_weight * grad_sum,
            row_weight * weighted_sum / affine[STD, c] ** 2,
        )
    return results[0], results[1], results[2:]


@Parallel
def _backward(
    chunk: int,
    start: int,
    stop: int,
    width: StaticInt,
    vectors_per_row: int,
    affine: np.ndarray,
    x: np.ndarray,
    grad: np.ndarray,
    corrections: np.ndarray,
    grad_x: np.ndarray,
) -> None:
    for i in range(start, stop):
        for v in range(vectors_per_row):
            centred, normalised = _normalise_vector(width, vectors_per_row, affine, x, i, v)
            grad_relu = select_if_greater(
                normalised, 0, load_row(grad, i * vectors_per_row + v, width), 0
            )
            corrected = (
                grad_relu
                - load_row(corrections, v, width)
                - centred * load_row(corrections, vectors_per_row + v, width)
            )
            store_row(
                grad_x,
                i * vectors_per_row + v,
                corrected * load_row(affine, SCALE * vectors_per_row + v, width),
            )
