"""Attention over messages that depend on both endpoints of an edge, none stored per edge.

Row ``node * heads + head`` of a feature matrix belongs to one head of one node.
"""

import numpy as np
import torch
from torch import Tensor

from vgcn._jit import StaticInt, as_static_int
from vgcn._simd import (
    add_to_row,
    broadcast_scalar,
    load_row,
    maximum,
    select_if_greater,
    store_row,
    sum_lanes,
)
from vgcn.nn.kernels import memory
from vgcn.nn.kernels.function import Context, Function
from vgcn.nn.kernels.parallel import Parallel

SELF_LOOP_WEIGHT = 2.0


class FusedPairAttention(Function):
    """``sum_j softmax_j(scores_j) relu(h_source_j + h_target_i)``, in float32.

    A self-loop counts `SELF_LOOP_WEIGHT` times in the softmax.
    """

    @staticmethod
    def forward(
        ctx: Context, h_source: Tensor, h_target: Tensor, scores: Tensor, edges: tuple
    ) -> Tensor:
        width = as_static_int(h_source.shape[1] // scores.shape[1])
        out, _ = memory.allocate_tensor(h_source.shape[0], h_source.shape[1])
        ctx.kernel_args = width, edges, memory.allocate_array(len(edges[2]), scores.shape[1])
        _forward.run_over_graphs(
            edges[0],
            *ctx.kernel_args,
            memory.as_vectors(h_source, width),
            memory.as_vectors(h_target, width),
            memory.as_array(scores),
            memory.as_vectors(out, width),
        )
        ctx.save_for_backward(h_source, h_target, out)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        width, edges, weights = ctx.kernel_args
        grads = [memory.allocate_tensor(grad.shape[0], grad.shape[1])[0] for _ in range(2)]
        grad_scores = np.zeros((len(grad), weights.shape[1]), np.float32)
        arrays = (memory.as_vectors(tensor, width) for tensor in (*ctx.saved_tensors, grad, *grads))
        _backward.run_over_graphs(edges[0], *ctx.kernel_args, *arrays, grad_scores)
        return *grads, torch.from_numpy(grad_scores), None


@Parallel
def _forward(
    chunk: int,
    start: int,
    stop: int,
    width: StaticInt,
    edges: tuple,
    weights: np.ndarray,
    h_source: np.ndarray,
    h_target: np.ndarray,
    scores: np.ndarray,
    out: np.ndarray,
) -> None:
    node_offsets, edge_offsets, sources, _ = edges
    heads = scores.shape[1]
    for i in range(node_offsets[start], node_offsets[stop]):
        incoming_edges = range(edge_offsets[i], edge_offsets[i + 1])
        for k in range(heads):
            max_score, denominator = np.float32(-np.inf), np.float32(0)
            for e in incoming_edges:
                max_score = max(max_score, scores[sources[e], k])
            for e in incoming_edges:
                # The lower bound avoids denormals.
                shifted = max(scores[sources[e], k] - max_score, np.float32(-60))
                weights[e, k] = np.exp(shifted) * np.float32(
                    SELF_LOOP_WEIGHT if sources[e] == i else 1
                )
                denominator += weights[e, k]
            result, target_row = (
                broadcast_scalar(width, 0),
                load_row(h_target, i * heads + k, width),
            )
            for e in incoming_edges:
                weights[e, k] /= denominator
                result += weights[e, k] * maximum(
                    target_row + load_row(h_source, sources[e] * heads + k, width), 0
                )
            store_row(out, i * heads + k, result)


@Parallel
def _backward(
    chunk: int,
    start: int,
    stop: int,
    width: StaticInt,
    edges: tuple,
    weights: np.ndarray,
    h_source: np.ndarray,
    h_target: np.ndarray,
    out: np.ndarray,
    grad: np.ndarray,
    grad_source: np.ndarray,
    grad_target: np.ndarray,
    grad_scores: np.ndarray,
) -> None:
    node_offsets, edge_offsets, sources, _ = edges
    heads = grad_scores.shape[1]
    for graph in range(start, stop):
        for row in range(node_offsets[graph] * heads, node_offsets[graph + 1] * heads):
            store_row(grad_source, row, broadcast_scalar(width, 0))
        for i in range(node_offsets[graph], node_offsets[graph + 1]):
            for k in range(heads):
                row, result = i * heads + k, broadcast_scalar(width, 0)
                for e in range(edge_offsets[i], edge_offsets[i + 1]):
                    j, grad_message = (
                        sources[e] * heads + k,
                        weights[e, k] * load_row(grad, row, width),
                    )
                    message = maximum(
                        load_row(h_target, row, width) + load_row(h_source, j, width), 0
                    )
                    grad_scores[sources[e], k] += sum_lanes(
                        grad_message * (message - load_row(out, row, width))
                    )
                    grad_relu = select_if_greater(message, 0, grad_message, 0)
                    add_to_row(grad_source, j, grad_relu, width)
                    result += grad_relu
                store_row(grad_target, row, result)
