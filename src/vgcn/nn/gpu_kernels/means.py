"""The mean of each graph's rows. A program handles a block of channels of one graph."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vgcn.nn.gpu_kernels.tiles import (
    get_block_indices,
    launch_kernel,
    load_tile,
    store_tile,
)
from vgcn.nn.kernels.function import Context, Function

BLOCK_ROWS, BLOCK_CHANNELS = tl.constexpr(64), tl.constexpr(32)


class GraphMeans(Function):
    """The float32 mean of each range of ``x`` in ``node_offsets``, or 0 for an empty range."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, node_offsets: Tensor) -> Tensor:
        grid = len(node_offsets) - 1, triton.cdiv(x.shape[1], BLOCK_CHANNELS.value)
        out = x.new_empty(grid[0], x.shape[1], dtype=torch.float32)
        launch_kernel(_forward, grid, x.contiguous(), out, node_offsets, x.shape[1])
        ctx.kernel_args = grid, node_offsets, x.shape, x.dtype
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        grid, node_offsets, shape, dtype = ctx.kernel_args
        grad_x = grad.new_zeros(shape, dtype=dtype)  # Padding rows are in no range.
        launch_kernel(_backward, grid, grad.contiguous(), grad_x, node_offsets, shape[1])
        return grad_x, None


@triton.jit
def _forward(x: tl.tensor, out: tl.tensor, node_offsets: tl.tensor, channels: int) -> None:
    graph, columns = tl.program_id(0).to(tl.int64), get_block_indices(1, BLOCK_CHANNELS)
    start, stop = tl.load(node_offsets + graph), tl.load(node_offsets + graph + 1)
    sums = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    for first_row in range(start, stop, BLOCK_ROWS):
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        sums += load_tile(x, channels, rows, rows < stop, columns, columns < channels)
    means = tl.sum(sums, 0) / tl.maximum(stop - start, 1).to(tl.float32)
    tl.store(out + graph * channels + columns, means, columns < channels)


@triton.jit
def _backward(grad: tl.tensor, grad_x: tl.tensor, node_offsets: tl.tensor, channels: int) -> None:
    graph, columns = tl.program_id(0).to(tl.int64), get_block_indices(1, BLOCK_CHANNELS)
    start, stop = tl.load(node_offsets + graph), tl.load(node_offsets + graph + 1)
    grads = tl.load(grad + graph * channels + columns, columns < channels)
    grads /= tl.maximum(stop - start, 1).to(tl.float32)
    for first_row in range(start, stop, BLOCK_ROWS):
        rows = first_row + tl.arange(0, BLOCK_ROWS)
        store_tile(grad_x, channels, rows, rows < stop, columns, columns < channels, grads[None, :])
