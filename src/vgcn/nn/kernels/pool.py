"""Channel-wise max pooling over disjoint groups of rows."""

import numpy as np
import torch
from torch import Tensor

from vgcn._jit import StaticInt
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
from vgcn.nn.kernels.parallel import Parallel
from vgcn.nn.kernels.sparse import CSRMatrix, SparseAggregation, TensorAggregation


def max_pool(x: Tensor, groups: SparseAggregation | TensorAggregation) -> Tensor:
    """Return the maximum of ``x`` over each group. Tied rows split the gradient equally.

    ``groups.targets[i]`` must be the group of row i. Only a `TensorAggregation` may have empty
    groups, whose result is 0.
    """
    group_count, node_count = groups.shape
    if x.ndim != 2 or x.shape[0] != node_count:
        raise ValueError(f"x must have shape ({node_count}, channels), not {tuple(x.shape)}.")
    if isinstance(groups, SparseAggregation) and memory.can_use_kernels(x):
        return _MaxPool.apply(x, groups.csr)
    group_indices = groups.to_device(x.device).rows[:, None].long().expand_as(x)
    promoted = memory.promote_to_float32(x)  # The backward pass counts the tied rows.
    initial = promoted.new_full((group_count, x.shape[1]), -np.inf)
    maxima = initial.scatter_reduce(0, group_indices, promoted, "amax")
    return maxima.masked_fill(maxima.isneginf(), 0).to(x.dtype)


class _MaxPool(Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, groups: CSRMatrix) -> Tensor:
        group_count, channels = len(groups.row_offsets) - 1, x.shape[1]
        width = choose_vector_width(channels, (16,))
        ctx.kernel_args = (
            group_count,
            width,
            channels // len(width),
            groups.row_offsets,
            groups.columns,
        )
        out, rows = memory.allocate_tensor(group_count, channels, x.dtype)
        _forward.run_over_rows(
            *ctx.kernel_args, memory.as_vectors(x, width), rows.reshape(-1, len(width))
        )
        ctx.save_for_backward(x, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, None]:
        x, out = ctx.saved_tensors
        grad_x, rows = memory.allocate_tensor(x.shape[0], x.shape[1], x.dtype)
        width = ctx.kernel_args[1]
        arrays = (memory.as_vectors(tensor, width) for tensor in (x, out, grad))
        _backward.run_over_rows(*ctx.kernel_args, *arrays, rows.reshape(-1, len(width)))
        return grad_x, None


@Parallel
def _forward(
    chunk: int,
    start: int,
    stop: int,
    width: StaticInt,
    vectors_per_row: int,
    group_offsets: np.ndarray,
    members: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
) -> None:
    for group in range(start, stop):
        for vector in range(vectors_per_row):
            result = load_row(x, members[group_offsets[group]] * vectors_per_row + vector, width)
            for m in range(group_offsets[group] + 1, group_offsets[group + 1]):
                result = maximum(result, load_row(x, members[m] * vectors_per_row + vector, width))
            store_row(out, group * vectors_per_row + vector, result)


@Parallel
def _backward(
    chunk: int,
    start: int,
    stop: int,
    width: StaticInt,
    vectors_per_row: int,
    group_offsets: np.ndarray,
    members: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
    grad: np.ndarray,
    grad_x: np.ndarray,
) -> None:
    for group in range(start, stop):
        for vector in range(vectors_per_row):
            group_max, tie_count = (
                load_row(out, group * vectors_per_row + vector, width),
                broadcast_scalar(width, 0),
            )
            for m in range(group_offsets[group], group_offsets[group + 1]):
                tie_count += select_if_greater(
                    group_max, load_row(x, members[m] * vectors_per_row + vector, width), 0, 1
                )
            tie_grad = load_row(grad, group * vectors_per_row + vector, width) / tie_count
            for m in range(group_offsets[group], group_offsets[group + 1]):
                row = members[m] * vectors_per_row + vector
                store_row(
                    grad_x, row, select_if_greater(group_max, load_row(x, row, width), 0, tie_grad)
                )
