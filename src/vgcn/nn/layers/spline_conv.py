"""The layer of Fey et al., "SplineCNN", 2018, with open splines of degree 1."""

import numpy as np
import torch
from torch import Tensor, nn

from vgcn._jit import kernel
from vgcn.nn.kernels.sparse import SparseAggregation, TensorAggregation
from vgcn.nn.padded import PaddedLevel
from vgcn.nn.pyramid import AnyLevel

KERNEL_SIZE = 3
ROOT_BLOCK = KERNEL_SIZE * KERNEL_SIZE  # The root weight's block follows the kernel's blocks.


class SplineConv(nn.Module):
    """``out_i = bias + R x_i + mean_j G(pos_j - pos_i) x_j`` over the neighbours j of i.

    G interpolates bilinearly on a 3x3 grid of weight matrices, which extends to the graph's largest
    offset in each direction. The layer maps (nodes, in_channels) to (nodes, out_channels).
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        weight = (
            torch.empty(out_channels, ROOT_BLOCK + 1, in_channels).uniform_(-1, 1)
            * in_channels**-0.5
        )
        weight[:, :ROOT_BLOCK] /= KERNEL_SIZE
        self.weight = nn.Parameter(weight.flatten(1))
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Tensor, level: AnyLevel) -> Tensor:
        if isinstance(level, PaddedLevel):
            return _build_padded_basis(level).apply(x, self.weight, self.bias)
        targets, sources, weights, block_indices = _compute_basis(
            *level.topology.csr_by_target, level.pos
        )
        aggregation = SparseAggregation(
            targets, sources, weights, (len(x), len(x)), block_indices, ROOT_BLOCK + 1
        )
        return aggregation.apply(x, self.weight, self.bias)


def _build_padded_basis(level: PaddedLevel) -> TensorAggregation:
    """Return the matrix of `_compute_basis` with tensor operators, with four entries per edge."""
    displacements, sources, targets = level.displacements, level.sources, level.targets
    edge_graphs, is_loop = level.graph_indices[targets], (sources == targets)[:, None]
    max_offsets = displacements.new_full(level.node_counts.shape, 1e-9).scatter_reduce_(
        0, edge_graphs, displacements.abs().amax(1), "amax"
    )
    coordinates = (KERNEL_SIZE - 1) * (0.5 + displacements / (2 * max_offsets[edge_graphs, None]))
    corners = torch.arange(4, device=targets.device)
    knots = coordinates.long().clamp(max=KERNEL_SIZE - 2)[..., None]
    knots = knots + torch.stack([corners % 2, corners // 2])  # (edges, axes, corners)
    u_weights, v_weights = (1 - (coordinates[..., None] - knots).abs()).unbind(1)
    degrees = displacements.new_zeros(level.node_count).index_add_(
        0, targets, (sources != targets).float()
    )
    weights = u_weights * v_weights / degrees.clamp(min=1)[targets, None]
    blocks = (knots[:, 1] * KERNEL_SIZE + knots[:, 0]).masked_fill(is_loop, ROOT_BLOCK)
    return TensorAggregation(
        ((ROOT_BLOCK + 1) * targets[:, None] + blocks).flatten(),
        sources.repeat_interleave(4),
        torch.where(is_loop, level.edge_mask[:, None] / 4, weights).flatten(),
        (level.node_count, level.node_count),
        ROOT_BLOCK + 1,
    )


@kernel
def _compute_basis(
    node_offsets: np.ndarray,
    edge_offsets: np.ndarray,
    edge_sources: np.ndarray,
    edge_targets: np.ndarray,
    pos: np.ndarray,
) -> tuple:
    """Return the COO entries of the B-spline basis: targets, sources, weights, block indices."""
    capacity, entry_count = 4 * len(edge_sources) + 1, 0
    targets, sources = np.empty(capacity, np.int32), np.empty(capacity, np.int32)
    weights, block_indices = np.empty(capacity, np.float32), np.empty(capacity, np.int32)
    for graph in range(len(node_offsets) - 1):
        edges = range(edge_offsets[node_offsets[graph]], edge_offsets[node_offsets[graph + 1]])
        max_offset = 1e-9
        for e in edges:
            for axis in range(2):
                max_offset = max(
                    max_offset, abs(pos[edge_sources[e], axis] - pos[edge_targets[e], axis])
                )
        for e in edges:
            i, j = edge_targets[e], edge_sources[e]
            if i == j:
                (
                    targets[entry_count],
                    sources[entry_count],
                    weights[entry_count],
                    block_indices[entry_count],
                ) = i, i, 1, ROOT_BLOCK
                entry_count += 1
                continue
            inverse_degree = 1 / (edge_offsets[i + 1] - edge_offsets[i] - 1.0)
            u = (KERNEL_SIZE - 1) * (0.5 + (pos[j, 0] - pos[i, 0]) / (2 * max_offset))
            v = (KERNEL_SIZE - 1) * (0.5 + (pos[j, 1] - pos[i, 1]) / (2 * max_offset))
            left, top = min(int(u), KERNEL_SIZE - 2), min(int(v), KERNEL_SIZE - 2)
            for row in range(top, top + 2):
                for column in range(left, left + 2):
                    weight = inverse_degree * (1 - abs(u - column)) * (1 - abs(v - row))
                    targets[entry_count], sources[entry_count] = i, j
                    weights[entry_count], block_indices[entry_count] = (
                        weight,
                        row * KERNEL_SIZE + column,
                    )
                    entry_count += weight > 0
    return (
        targets[:entry_count],
        sources[:entry_count],
        weights[:entry_count],
        block_indices[:entry_count],
    )
