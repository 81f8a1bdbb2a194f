"""The direction sums of `GeoConv`, computed from the positions without a sparse matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vgcn.nn import directions
from vgcn.nn.gpu_kernels.tiles import (
    get_block_indices,
    launch_kernel,
    load_tile,
    store_tile,
)
from vgcn.nn.kernels.function import Context, Function
from vgcn.nn.neighbours import NeighbourLists

BLOCK_NODES, BLOCK_CHANNELS = tl.constexpr(32), tl.constexpr(32)
SELF, LEFT, RIGHT, ABOVE, BELOW = map(tl.constexpr, range(directions.DIRECTION_COUNT))
DIRECTION_COUNT = tl.constexpr(directions.DIRECTION_COUNT)
MIN_DIRECTION_WEIGHT = tl.constexpr(directions.MIN_DIRECTION_WEIGHT)


class DirectionSums(Function):
    """`GraphLevel.directions` times ``x``. The backward pass needs symmetric edges."""

    @staticmethod
    def forward(ctx: Context, x: Tensor, pos: Tensor, neighbours: NeighbourLists[Tensor]) -> Tensor:
        node_count, channels = x.shape
        out = x.new_empty(node_count, directions.DIRECTION_COUNT * channels)
        scales = x.new_empty(node_count, directions.DIRECTION_COUNT, dtype=torch.float32)
        ctx.kernel_args = scales, pos.contiguous(), *neighbours, node_count, channels
        _launch_over_tiles(_forward, x, out, ctx.kernel_args)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad.new_empty(ctx.kernel_args[-2:])
        _launch_over_tiles(_backward, grad, grad_x, ctx.kernel_args)
        return grad_x, None, None


def _launch_over_tiles(
    kernel: triton.JITFunction, x: Tensor, out: Tensor, arguments: tuple
) -> None:
    node_count, channels = arguments[-2:]
    grid = triton.cdiv(node_count, BLOCK_NODES.value), triton.cdiv(channels, BLOCK_CHANNELS.value)
    launch_kernel(kernel, grid, x.contiguous(), out, *arguments, enable_fp_fusion=False)


@triton.jit
def _project_edges(
    pos: tl.tensor, sources: tl.tensor, targets: tl.tensor, is_edge: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return whether each source is right of its target, with a weight, and the same for below.

    Offsets in the ratio 1:3 are common and lie on the threshold, so this rounds like the CPU.
    """
    dx = tl.load(pos + 2 * sources, is_edge, 0.0) - tl.load(pos + 2 * targets, is_edge, 0.0)
    dy = tl.load(pos + 2 * sources + 1, is_edge, 0.0) - tl.load(pos + 2 * targets + 1, is_edge, 0.0)
    inverse_squares = tl.div_rn(tl.full(dx.shape, 1.0, tl.float32), dx * dx + dy * dy + 1e-12)
    x_weights, y_weights = dx * dx * inverse_squares, dy * dy * inverse_squares
    return (
        dx > 0,
        tl.where(x_weights >= MIN_DIRECTION_WEIGHT, x_weights, 0.0),
        dy > 0,
        tl.where(y_weights >= MIN_DIRECTION_WEIGHT, y_weights, 0.0),
    )


@triton.jit(do_not_specialize=["node_count"])
def _forward(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    pos: tl.tensor,
    first_edges: tl.tensor,
    degrees: tl.tensor,
    deltas: tl.tensor,
    node_count: int,
    channels: int,
) -> None:
    """Fill ``out``, and ``scales`` with the factor that normalises each direction's weights."""
    nodes, columns = get_block_indices(0, BLOCK_NODES), get_block_indices(1, BLOCK_CHANNELS)
    is_node, is_column = nodes < node_count, columns < channels
    starts, counts = tl.load(first_edges + nodes, is_node, 0), tl.load(degrees + nodes, is_node, 0)
    own_rows = load_tile(x, channels, nodes, is_node, columns, is_column)
    first_rows = nodes * DIRECTION_COUNT
    store_tile(out, channels, first_rows + SELF, is_node, columns, is_column, own_rows)

    left, right = tl.zeros_like(own_rows), tl.zeros_like(own_rows)
    above, below = tl.zeros_like(own_rows), tl.zeros_like(own_rows)
    zeros = tl.zeros([BLOCK_NODES], tl.float32)
    left_totals, right_totals, above_totals, below_totals = zeros, zeros, zeros, zeros
    for k in range(tl.max(counts, 0)):
        is_edge = k < counts
        sources = nodes + tl.load(deltas + starts + k, is_edge, 0)
        rows = load_tile(x, channels, sources, is_edge, columns, is_column)
        is_right, x_weights, is_below, y_weights = _project_edges(pos, sources, nodes, is_edge)
        right_weights = tl.where(is_right, x_weights, 0.0)
        below_weights = tl.where(is_below, y_weights, 0.0)
        left += (x_weights - right_weights)[:, None] * rows
        right += right_weights[:, None] * rows
        above += (y_weights - below_weights)[:, None] * rows
        below += below_weights[:, None] * rows
        left_totals += x_weights - right_weights
        right_totals += right_weights
        above_totals += y_weights - below_weights
        below_totals += below_weights
    sums = left, right, above, below
    totals = left_totals, right_totals, above_totals, below_totals
    for index in tl.static_range(DIRECTION_COUNT - LEFT):
        out_rows, factors = first_rows + LEFT + index, 1 / tl.maximum(totals[index], 1.0)
        means = sums[index] * factors[:, None]
        store_tile(out, channels, out_rows, is_node, columns, is_column, means)
        if tl.program_id(1) == 0:
            tl.store(scales + out_rows, factors, is_node)


@triton.jit(do_not_specialize=["node_count"])
def _backward(
    grad: tl.tensor,
    grad_x: tl.tensor,
    scales: tl.tensor,
    pos: tl.tensor,
    first_edges: tl.tensor,
    degrees: tl.tensor,
    deltas: tl.tensor,
    node_count: int,
    channels: int,
) -> None:
    nodes, columns = get_block_indices(0, BLOCK_NODES), get_block_indices(1, BLOCK_CHANNELS)
    is_node, is_column = nodes < node_count, columns < channels
    starts, counts = tl.load(first_edges + nodes, is_node, 0), tl.load(degrees + nodes, is_node, 0)
    results = load_tile(grad, channels, nodes * DIRECTION_COUNT + SELF, is_node, columns, is_column)
    for k in range(tl.max(counts, 0)):
        is_edge = k < counts
        targets = nodes + tl.load(deltas + starts + k, is_edge, 0)
        is_right, x_weights, is_below, y_weights = _project_edges(pos, nodes, targets, is_edge)
        x_rows = targets * DIRECTION_COUNT + tl.where(is_right, RIGHT, LEFT)
        y_rows = targets * DIRECTION_COUNT + tl.where(is_below, BELOW, ABOVE)
        x_weights *= tl.load(scales + x_rows, is_edge, 0.0)
        y_weights *= tl.load(scales + y_rows, is_edge, 0.0)
        x_grads = load_tile(grad, channels, x_rows, is_edge, columns, is_column)
        y_grads = load_tile(grad, channels, y_rows, is_edge, columns, is_column)
        results += x_weights[:, None] * x_grads + y_weights[:, None] * y_grads
    store_tile(grad_x, channels, nodes, is_node, columns, is_column, results)
