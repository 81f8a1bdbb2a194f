"""Neighbour sums in which each channel is scaled by several gates that depend on the offset."""

import numpy as np
import torch
from torch import Tensor

from vgcn._jit import StaticInt, as_static_int, inline
from vgcn._simd import add_to_row, broadcast_scalar, load_row, maximum, select_if_greater, store_row
from vgcn.nn.kernels import memory
from vgcn.nn.kernels.function import Context, Function
from vgcn.nn.kernels.parallel import Parallel, count_chunks

X_WEIGHT, Y_WEIGHT, BIAS = range(3)  # Row indices within one filter of `gates`.


class GatedAggregation(Function):
    """``out[i, f] = sum_j x[j] * relu((pos_j - pos_i, 1) @ gates[f])``, flattened, in ``dtype``.

    ``x`` is float32, and ``gates`` has shape (filters, 3, channels).
    """

    @staticmethod
    def forward(
        ctx: Context, x: Tensor, gates: Tensor, edges: tuple, pos: np.ndarray, dtype: torch.dtype
    ) -> Tensor:
        filters, _, channels = gates.shape
        out, rows = memory.allocate_tensor(len(x), filters * channels, dtype)
        ctx.kernel_args = (
            as_static_int(channels),
            edges,
            pos,
            memory.as_array(gates).reshape(-1, channels),
        )
        _forward.run_over_graphs(
            edges[0], *ctx.kernel_args, memory.as_array(x), rows.reshape(-1, channels)
        )
        ctx.save_for_backward(x)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        width, edges, _, gates = ctx.kernel_args
        grad_x = np.zeros(x.shape, np.float32)
        sums = np.zeros((count_chunks(len(x)), *gates.shape), np.float32)
        _backward.run_over_graphs(
            edges[0],
            *ctx.kernel_args,
            memory.as_array(x),
            memory.as_vectors(grad, width),
            grad_x,
            sums,
        )
        grad_gates = torch.from_numpy(sums.sum(0)).view(-1, 3, len(width))
        return torch.from_numpy(grad_x), grad_gates, None, None, None


@inline
def _compute_gate(
    gates: np.ndarray, filter_index: int, dx: float, dy: float, width: StaticInt
) -> object:
    gate = load_row(gates, 3 * filter_index + BIAS, width) + dx * load_row(
        gates, 3 * filter_index + X_WEIGHT, width
    )
    return maximum(gate + dy * load_row(gates, 3 * filter_index + Y_WEIGHT, width), 0)


@Parallel
def _forward(
    chunk: int,
    start: int,
    stop: int,
    width: StaticInt,
    edges: tuple,
    pos: np.ndarray,
    gates: np.ndarray,
    x: np.ndarray,
    out: np.ndarray,
) -> None:
    (node_offsets, edge_offsets, sources, _), filters = edges, len(gates) // 3
    for i in range(node_offsets[start], node_offsets[stop]):
        for filter_index in range(filters):
            result = broadcast_scalar(width, 0)
            for e in range(edge_offsets[i], edge_offsets[i + 1]):
                j = np.uintp(sources[e])
                dx, dy = pos[j, 0] - pos[i, 0], pos[j, 1] - pos[i, 1]
                result += load_row(x, j, width) * _compute_gate(gates, filter_index, dx, dy, width)
            store_row(out, i * filters + filter_index, result)


@Parallel
def _backward(
    chunk: int,
    start: int,
    stop: int,
    width: StaticInt,
    edges: tuple,
    pos: np.ndarray,
    gates: np.ndarray,
    x: np.ndarray,
    grad: np.ndarray,
    grad_x: np.ndarray,
    sums: np.ndarray,
) -> None:
    (node_offsets, edge_offsets, sources, _), filters = edges, len(gates) // 3
    grad_gates = sums[chunk]
    for i in range(node_offsets[start], node_offsets[stop]):
        for filter_index in range(filters):
            grad_out = load_row(grad, i * filters + filter_index, width)
            grad_x_weight, grad_y_weight, grad_bias = (
                broadcast_scalar(width, 0),
                broadcast_scalar(width, 0),
                broadcast_scalar(width, 0),
            )
            for e in range(edge_offsets[i], edge_offsets[i + 1]):
                j = np.uintp(sources[e])
                dx, dy = pos[j, 0] - pos[i, 0], pos[j, 1] - pos[i, 1]
                gate = _compute_gate(gates, filter_index, dx, dy, width)
                add_to_row(grad_x, j, grad_out * gate, width)
                grad_gate = select_if_greater(gate, 0, load_row(x, j, width) * grad_out, 0)
                grad_x_weight, grad_y_weight, grad_bias = (
                    grad_x_weight + dx * grad_gate,
                    grad_y_weight + dy * grad_gate,
                    grad_bias + grad_gate,
                )
            add_to_row(grad_gates, 3 * filter_index + X_WEIGHT, grad_x_weight, width)
            add_to_row(grad_gates, 3 * filter_index + Y_WEIGHT, grad_y_weight, width)
            add_to_row(grad_gates, 3 * filter_index + BIAS, grad_bias, width)
