"""Graph attention with one fused kernel per pass: scores, softmax and aggregation.

The kernels process one graph at a time, so its rows stay in the cache, no two threads write to the
same node, and no feature vector is stored per edge. Row ``node * heads + head`` of a feature
matrix belongs to one head of one node.
"""

import numpy as np
import torch
from numpy import uintp
from torch import Tensor

from vgcn._jit import StaticInt, as_static_int, inline
from vgcn._simd import (
    add_to_row,
    broadcast_scalar,
    exp,
    load_row,
    maximum,
    select_if_greater,
    store_row,
    sum_lanes,
)
from vgcn.nn.kernels import memory
from vgcn.nn.kernels.function import Context, Function
from vgcn.nn.kernels.parallel import Parallel, count_chunks

LEAKY_RELU_SLOPE = 0.2
SCALAR_WIDTH = as_static_int(1)
EXP_VECTOR_WIDTH = as_static_int(16)
NO_AFFINE = np.empty(0, np.float32)


class FusedGraphAttention(Function):
    """GAT aggregation of the projected features ``h`` over ``edges``, a `Topology.csr_by_target`.

    In no-grad mode, ``affine`` from `fold_batch_norm` fuses batch norm and ReLU into the output.
    """

    @staticmethod
    def forward(
        ctx: Context,
        h: Tensor,
        att_src: Tensor,
        att_dst: Tensor,
        bias: Tensor,
        edges: tuple,
        affine: np.ndarray | None,
    ) -> Tensor:
        _, heads, channels = att_src.shape
        node_count, width = h.shape[0], as_static_int(channels)
        out, out_rows = memory.allocate_tensor(node_count, heads * channels, h.dtype)
        # Per node: its source score, its target score and its reciprocal softmax denominator.
        # Per edge: its softmax numerator.
        state = (
            memory.allocate_array(3 * node_count, heads).reshape(3, node_count, heads),
            memory.allocate_array(len(edges[2]), heads),
        )
        ctx.kernel_args = width, as_static_int(heads), edges, state
        ctx.save_for_backward(h, att_src, att_dst)
        _forward.run_over_graphs(
            edges[0],
            *ctx.kernel_args,
            *[memory.as_vectors(tensor, width) for tensor in (h, att_src, att_dst, bias)],
            (NO_AFFINE if affine is None else affine).reshape(-1, channels),
            out_rows.reshape(-1, channels),
        )
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        width, _, edges, _ = ctx.kernel_args
        h, att_src, _ = ctx.saved_tensors
        _, heads, channels = att_src.shape
        grad_h, grad_rows = memory.allocate_tensor(h.shape[0], heads * channels, h.dtype)
        sums = np.zeros((count_chunks(h.shape[0]), 3, heads, channels), np.float32)
        _backward.run_over_graphs(
            edges[0],
            *ctx.kernel_args,
            *[memory.as_vectors(tensor, width) for tensor in (*ctx.saved_tensors, grad)],
            grad_rows.reshape(-1, channels),
            sums,
        )
        grad_src, grad_dst, grad_bias = map(torch.from_numpy, sums.sum(0))
        return grad_h, grad_src[None], grad_dst[None], grad_bias.ravel(), None, None


@inline
def _apply_exp(values: np.ndarray) -> None:
    """Apply exp in place, across edges, since the heads of one edge do not fill a SIMD register."""
    aligned_length = len(values) - len(values) % len(EXP_VECTOR_WIDTH)
    rows, remainder = (
        values[:aligned_length].reshape(-1, len(EXP_VECTOR_WIDTH)),
        values[aligned_length:].reshape(-1, 1),
    )
    for i in range(len(rows)):
        store_row(rows, i, exp(load_row(rows, i, EXP_VECTOR_WIDTH)))
    for i in range(len(remainder)):
        store_row(remainder, i, exp(load_row(remainder, i, SCALAR_WIDTH)))


@Parallel
def _forward(
    chunk: int,
    start: int,
    stop: int,
    width: StaticInt,
    head_width: StaticInt,
    edges: tuple,
    state: tuple,
    h: np.ndarray,
    att_src: np.ndarray,
    att_dst: np.ndarray,
    bias: np.ndarray,
    affine: np.ndarray,
    out: np.ndarray,
) -> None:
    node_offsets, edge_offsets, sources, targets = edges
    scores, numerators = state
    source_scores, target_scores, scales = scores[0], scores[1], scores[2]
    max_logits = scales  # Shared storage: a node's scale overwrites its maximum logit.
    heads = len(head_width)
    for graph in range(start, stop):
        nodes = range(uintp(node_offsets[graph]), uintp(node_offsets[graph + 1]))
        for i in nodes:
            store_row(max_logits, i, broadcast_scalar(head_width, -np.inf))
            for k in range(heads):
                row = load_row(h, np.intp(i) * heads + k, width)
                source_scores[i, k] = sum_lanes(row * load_row(att_src, k, width))
                target_scores[i, k] = sum_lanes(row * load_row(att_dst, k, width))

        graph_edges = range(edge_offsets[nodes.start], edge_offsets[nodes.stop])
        for e in graph_edges:
            score = load_row(source_scores, sources[e], head_width) + load_row(
                target_scores, targets[e], head_width
            )
            logit = maximum(score, LEAKY_RELU_SLOPE * score)
            store_row(numerators, e, logit)
            store_row(
                max_logits, targets[e], maximum(logit, load_row(max_logits, targets[e], head_width))
            )
        for e in graph_edges:
            shifted = load_row(numerators, e, head_width) - load_row(
                max_logits, targets[e], head_width
            )
            store_row(numerators, e, shifted)
        _apply_exp(numerators[graph_edges.start : graph_edges.stop].reshape(-1))

        for i in nodes:
            for k in range(heads):
                result, denominator = broadcast_scalar(width, 0), np.float32(0)
                for e in range(edge_offsets[i], edge_offsets[i + uintp(1)]):
                    result += numerators[e, k] * load_row(h, sources[e] * heads + k, width)
                    denominator += numerators[e, k]
                scales[i, k] = scale = np.float32(1) / denominator
                result = result * scale + load_row(bias, k, width)
                if len(affine):
                    result = maximum(
                        result * load_row(affine, k, width) + load_row(affine, heads + k, width), 0
                    )
                store_row(out, np.intp(i) * heads + k, result)


@Parallel
def _backward(
    chunk: int,
    start: int,
    stop: int,
    width: StaticInt,
    head_width: StaticInt,
    edges: tuple,
    state: tuple,
    h: np.ndarray,
    att_src: np.ndarray,
    att_dst: np.ndarray,
    grad: np.ndarray,
    grad_h: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill ``grad_h``, and ``sums[chunk]`` with the gradients of att_src, att_dst and the bias."""
    node_offsets, edge_offsets, sources, targets = edges
    scores, numerators = state
    source_scores, target_scores, scales = scores[0], scores[1], scores[2]
    heads, channels = len(head_width), len(width)
    grad_src, grad_dst, grad_bias = sums[chunk, 0], sums[chunk, 1], sums[chunk, 2]

    # Scratch buffers for one graph at a time, in float32 regardless of the features' dtype.
    max_node_count = max_edge_count = 0
    for graph in range(start, stop):
        first_node, end_node = node_offsets[graph], node_offsets[graph + 1]
        max_node_count = max(max_node_count, end_node - first_node)
        max_edge_count = max(
            max_edge_count, int(np.intp(edge_offsets[end_node] - edge_offsets[first_node]))
        )
    grad_messages = np.empty((max_node_count * heads, channels), np.float32)
    grad_alpha = np.empty((max_edge_count, heads), np.float32)
    mean_grad_alpha = np.empty((max_node_count, heads), np.float32)
    grad_source_scores, grad_target_scores = (
        np.empty_like(mean_grad_alpha),
        np.empty_like(mean_grad_alpha),
    )

    for graph in range(start, stop):
        first_node, end_node = node_offsets[graph], node_offsets[graph + 1]
        first_edge = edge_offsets[first_node]
        for i in range(end_node - first_node):
            store_row(grad_source_scores, i, broadcast_scalar(head_width, 0))
            store_row(grad_target_scores, i, broadcast_scalar(head_width, 0))
            for k in range(heads):
                store_row(grad_messages, i * heads + k, broadcast_scalar(width, 0))

        for i in range(first_node, end_node):
            for k in range(heads):
                grad_out = load_row(grad, i * heads + k, width)
                add_to_row(grad_bias, k, grad_out, width)
                scale, mean = scales[uintp(i), k], np.float32(0)
                for e in range(edge_offsets[uintp(i)], edge_offsets[uintp(i + 1)]):
                    j, alpha = sources[e], numerators[e, k] * scale
                    dot_product = sum_lanes(grad_out * load_row(h, j * heads + k, width))
                    add_to_row(grad_messages, (j - first_node) * heads + k, alpha * grad_out, width)
                    grad_alpha[e - first_edge, k] = dot_product
                    mean += alpha * dot_product
                mean_grad_alpha[uintp(i - first_node), k] = mean

        # Backpropagate through the softmax and the leaky ReLU.
        for e in range(first_edge, edge_offsets[end_node]):
            j, i = sources[e], targets[e]
            alphas = load_row(numerators, e, head_width) * load_row(scales, i, head_width)
            edge_grad_alpha = load_row(grad_alpha, e - first_edge, head_width)
            grad_logit = alphas * (
                edge_grad_alpha - load_row(mean_grad_alpha, i - first_node, head_width)
            )
            score = load_row(source_scores, j, head_width) + load_row(target_scores, i, head_width)
            grad_score = select_if_greater(score, 0, grad_logit, LEAKY_RELU_SLOPE * grad_logit)
            add_to_row(grad_source_scores, j - first_node, grad_score, head_width)
            add_to_row(grad_target_scores, i - first_node, grad_score, head_width)

        for i in range(end_node - first_node):
            for k in range(heads):
                index = (first_node + i) * heads + k
                source_grad, target_grad = grad_source_scores[i, k], grad_target_scores[i, k]
                result = load_row(grad_messages, i * heads + k, width)
                result += source_grad * load_row(att_src, k, width) + target_grad * load_row(
                    att_dst, k, width
                )
                store_row(grad_h, index, result)
                row = load_row(h, index, width)
                add_to_row(grad_src, k, source_grad * row, width)
                add_to_row(grad_dst, k, target_grad * row, width)
