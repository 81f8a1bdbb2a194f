"""Graph attention with one kernel per pass. A program handles one head of a block of nodes."""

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
from vgcn.nn.kernels.attention import LEAKY_RELU_SLOPE
from vgcn.nn.kernels.function import Context, Function
from vgcn.nn.neighbours import NeighbourLists

TILE_SIZE = 1024  # Nodes times channels.
SLOPE = tl.constexpr(LEAKY_RELU_SLOPE)
MIN_LOGIT = tl.constexpr(-1e30)  # Finite, so that the difference of two such values is 0.
# The columns of `state`, which has a row per node and head.
SOURCE_SCORE, TARGET_SCORE, LOG_DENOMINATOR, STATE_WIDTH = map(tl.constexpr, range(4))


class GraphAttention(Function):
    """GAT aggregation of the projected features ``h``. The backward pass needs symmetric edges."""

    @staticmethod
    def forward(
        ctx: Context,
        h: Tensor,
        att_src: Tensor,
        att_dst: Tensor,
        bias: Tensor,
        neighbours: NeighbourLists[Tensor],
    ) -> Tensor:
        h, (_, heads, channels) = h.contiguous(), att_src.shape
        block_channels = triton.next_power_of_2(channels)
        block_nodes = max(TILE_SIZE // block_channels, 1)
        grid = triton.cdiv(len(h), block_nodes), heads
        arguments = *neighbours, len(h), heads, channels, block_nodes, block_channels
        out = torch.empty_like(h)
        state = h.new_empty(len(h), heads, STATE_WIDTH.value, dtype=torch.float32)
        launch_kernel(_forward, grid, h, att_src, att_dst, bias, out, state, *arguments)
        ctx.kernel_args = grid, arguments
        ctx.save_for_backward(h, att_src, att_dst, bias, out, state)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (grid, arguments), saved = ctx.kernel_args, ctx.saved_tensors
        h, att_src = saved[:2]
        grad_h, sums = torch.empty_like(h), att_src.new_empty(grid[0], 3, *att_src.shape)
        launch_kernel(_backward, grid, *saved, grad.contiguous(), grad_h, sums, *arguments)
        grad_src, grad_dst, grad_bias = sums.sum(0)
        return grad_h, grad_src, grad_dst, grad_bias.flatten(), None


@triton.jit(do_not_specialize=["node_count"])
def _forward(
    h: tl.tensor,
    att_src: tl.tensor,
    att_dst: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    state: tl.tensor,
    first_edges: tl.tensor,
    degrees: tl.tensor,
    deltas: tl.tensor,
    node_count: int,
    heads: tl.constexpr,
    channels: tl.constexpr,
    block_nodes: tl.constexpr,
    block_channels: tl.constexpr,
) -> None:
    nodes, head, width = get_block_indices(0, block_nodes), tl.program_id(1), heads * channels
    is_node, is_column = nodes < node_count, tl.arange(0, block_channels) < channels
    columns = head * channels + tl.arange(0, block_channels)
    source_weights = tl.load(att_src + columns, is_column, 0.0)[None, :]
    own_rows = load_tile(h, width, nodes, is_node, columns, is_column)
    target_scores = tl.sum(own_rows * tl.load(att_dst + columns, is_column, 0.0)[None, :], 1)
    starts, counts = tl.load(first_edges + nodes, is_node, 0), tl.load(degrees + nodes, is_node, 0)

    # An online softmax: the sums are rescaled whenever the maximum logit grows.
    max_logits = tl.full([block_nodes], MIN_LOGIT, tl.float32)
    denominators = tl.zeros([block_nodes], tl.float32)
    sums = tl.zeros([block_nodes, block_channels], tl.float32)
    for k in range(tl.max(counts, 0)):
        is_edge = k < counts
        sources = nodes + tl.load(deltas + starts + k, is_edge, 0)
        rows = load_tile(h, width, sources, is_edge, columns, is_column)
        scores = tl.sum(rows * source_weights, 1) + target_scores
        logits = tl.where(is_edge, tl.maximum(scores, SLOPE * scores), MIN_LOGIT)
        new_max_logits = tl.maximum(max_logits, logits)
        decays, weights = tl.exp(max_logits - new_max_logits), tl.exp(logits - new_max_logits)
        max_logits, denominators = new_max_logits, denominators * decays + weights
        sums = sums * decays[:, None] + weights[:, None] * rows
    denominators = tl.maximum(denominators, 1.0)  # Only a padding node's can be smaller.
    results = sums / denominators[:, None] + tl.load(bias + columns, is_column, 0.0)[None, :]
    store_tile(out, width, nodes, is_node, columns, is_column, results)
    own_state = state + (nodes * heads + head) * STATE_WIDTH
    tl.store(own_state + SOURCE_SCORE, tl.sum(own_rows * source_weights, 1), is_node)
    tl.store(own_state + TARGET_SCORE, target_scores, is_node)
    tl.store(own_state + LOG_DENOMINATOR, max_logits + tl.log(denominators), is_node)


@triton.jit
def _compute_edge_weights(
    source_state: tl.tensor, target_state: tl.tensor, is_edge: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return each edge's attention weight, and that times the leaky ReLU's derivative."""
    scores = tl.load(source_state + SOURCE_SCORE, is_edge, 0.0)
    scores += tl.load(target_state + TARGET_SCORE, is_edge, 0.0)
    slopes = tl.where(scores > 0, 1.0, SLOPE)
    log_denominators = tl.load(target_state + LOG_DENOMINATOR, is_edge, -MIN_LOGIT)
    weights = tl.exp(slopes * scores - log_denominators)
    return weights, weights * slopes


@triton.jit(do_not_specialize=["node_count"])
def _backward(
    h: tl.tensor,
    att_src: tl.tensor,
    att_dst: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    state: tl.tensor,
    grad: tl.tensor,
    grad_h: tl.tensor,
    sums: tl.tensor,
    first_edges: tl.tensor,
    degrees: tl.tensor,
    deltas: tl.tensor,
    node_count: int,
    heads: tl.constexpr,
    channels: tl.constexpr,
    block_nodes: tl.constexpr,
    block_channels: tl.constexpr,
) -> None:
    """Fill ``grad_h``, and ``sums`` with a block's gradients of att_src, att_dst and the bias.

    The gradient of the logit of edge j -> i is ``weight * grad_i . (h_j - (out_i - bias))``.
    """
    nodes, head, width = get_block_indices(0, block_nodes), tl.program_id(1), heads * channels
    is_node, is_column = nodes < node_count, tl.arange(0, block_channels) < channels
    columns = head * channels + tl.arange(0, block_channels)
    biases = tl.load(bias + columns, is_column, 0.0)[None, :]
    own_rows = load_tile(h, width, nodes, is_node, columns, is_column)
    own_grads = load_tile(grad, width, nodes, is_node, columns, is_column)
    own_means = load_tile(out, width, nodes, is_node, columns, is_column) - biases
    own_state = state + (nodes * heads + head) * STATE_WIDTH
    starts, counts = tl.load(first_edges + nodes, is_node, 0), tl.load(degrees + nodes, is_node, 0)

    # The terms of the scores' gradients are summed over the channels only after the loop.
    results = tl.zeros([block_nodes, block_channels], tl.float32)
    source_terms, target_terms = tl.zeros_like(results), tl.zeros_like(results)
    for k in range(tl.max(counts, 0)):
        is_edge = k < counts
        others = nodes + tl.load(deltas + starts + k, is_edge, 0)
        other_state = state + (others * heads + head) * STATE_WIDTH
        rows = load_tile(h, width, others, is_edge, columns, is_column)
        grads = load_tile(grad, width, others, is_edge, columns, is_column)
        means = load_tile(out, width, others, is_edge, columns, is_column) - biases
        _, incoming_slopes = _compute_edge_weights(other_state, own_state, is_edge)
        outgoing_weights, outgoing_slopes = _compute_edge_weights(own_state, other_state, is_edge)
        target_terms += incoming_slopes[:, None] * (rows - own_means)
        source_terms += outgoing_slopes[:, None] * grads * (own_rows - means)
        results += outgoing_weights[:, None] * grads
    source_grads = tl.sum(source_terms, 1)[:, None]
    target_grads = tl.sum(target_terms * own_grads, 1)[:, None]
    results += source_grads * tl.load(att_src + columns, is_column, 0.0)[None, :]
    results += target_grads * tl.load(att_dst + columns, is_column, 0.0)[None, :]
    store_tile(grad_h, width, nodes, is_node, columns, is_column, results)
    block_sums = sums + tl.program_id(0).to(tl.int64) * 3 * width + columns
    tl.store(block_sums, tl.sum(source_grads * own_rows, 0), is_column)
    tl.store(block_sums + width, tl.sum(target_grads * own_rows, 0), is_column)
    tl.store(block_sums + 2 * width, tl.sum(own_grads, 0), is_column)
