"""An input layer that derives region shape from the edges, for features that omit it."""

import numpy as np
import torch
from torch import Tensor, nn

from vgcn._jit import kernel
from vgcn.nn.batch import AnyBatch, GraphBatch
from vgcn.nn.kernels.dense import linear
from vgcn.nn.kernels.memory import copy_to_device, promote_to_float32
from vgcn.nn.layers.geo_conv import GeoConv
from vgcn.nn.layers.norm_relu import NormReLU
from vgcn.nn.padded import PaddedLevel
from vgcn.nn.pyramid import AnyLevel

EDGE_FEATURE_COUNT = 4  # x offset, y offset, distance and boundary length.
EDGE_FEATURE_SCALE = 2  # Gives the edge features about the variance of whitened features.


class ShapeConv(nn.Module):
    """A `GeoConv` over edge embeddings, followed by batch norm and ReLU.

    An edge's embedding is ``relu(norm(W [x_i, x_j, offset, distance, boundary length]))``, with
    lengths relative to the graph's mean edge length.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        hidden_channels = out_channels // 2
        self.lin = nn.Linear(2 * in_channels + EDGE_FEATURE_COUNT, hidden_channels, bias=False)
        self.edge_norm, self.norm = NormReLU(hidden_channels), NormReLU(out_channels)
        self.conv = GeoConv(hidden_channels, out_channels)

    def forward(self, x: Tensor, batch: AnyBatch, level: AnyLevel) -> Tensor:
        if isinstance(level, PaddedLevel):
            endpoints, edge_features = _compute_padded_edge_features(level)
        else:
            assert isinstance(batch, GraphBatch)
            topology, lengths = level.topology, batch.read_boundary_lengths()
            endpoints, edge_features = (
                copy_to_device(array, x.device)
                for array in _compute_edge_features(*topology.csr_by_target, lengths, level.pos)
            )
        endpoint_features = (
            (promote_to_float32(x) if x.requires_grad else x).index_select(0, endpoints).to(x.dtype)
        )
        rows = torch.cat(
            [endpoint_features.view(len(edge_features), -1), edge_features.to(x.dtype)], 1
        )
        rows = self.edge_norm(linear(rows, self.lin.weight), mask=level.topology.edge_mask)
        sums = level.edge_directions.apply(rows, self.conv.weight)
        return self.norm(sums, mask=level.topology.node_mask)


def _compute_padded_edge_features(level: PaddedLevel) -> tuple[Tensor, Tensor]:
    """Return the result of `_compute_edge_features` with tensor operators."""
    distances, edge_graphs = level.displacements.norm(dim=1), level.graph_indices[level.targets]
    terms = torch.stack([(level.sources != level.targets).float(), distances], 1)
    sums = terms.new_zeros(len(level.node_counts), 2).index_add_(0, edge_graphs, terms)
    scales = torch.where(sums[:, 1] > 0, EDGE_FEATURE_SCALE * sums[:, 0] / sums[:, 1], 0)
    features = torch.column_stack([level.displacements, distances, level.boundary_lengths])
    endpoints = torch.stack([level.targets, level.sources], 1).flatten()
    return endpoints, features * scales[edge_graphs, None]


@kernel
def _compute_edge_features(
    node_offsets: np.ndarray,
    edge_offsets: np.ndarray,
    sources: np.ndarray,
    targets: np.ndarray,
    boundary_lengths: np.ndarray,
    pos: np.ndarray,
) -> tuple:
    """Return the interleaved (target, source) indices and the geometric features of each edge."""
    endpoints = np.empty(2 * len(sources), np.int32)
    out = np.empty((len(sources), EDGE_FEATURE_COUNT), np.float32)
    for graph in range(len(node_offsets) - 1):
        first_node, end_node = node_offsets[graph], node_offsets[graph + 1]
        edges, total_distance = range(edge_offsets[first_node], edge_offsets[end_node]), 0.0
        for e in edges:
            i, j = targets[e], sources[e]
            dx, dy = pos[j, 0] - pos[i, 0], pos[j, 1] - pos[i, 1]
            endpoints[2 * e], endpoints[2 * e + 1] = i, j
            out[e, 0], out[e, 1], out[e, 2] = dx, dy, np.sqrt(dx * dx + dy * dy)
            out[e, 3] = boundary_lengths[e]
            total_distance += out[e, 2]
        non_loop_count = len(edges) - (end_node - first_node)
        scale = np.float32(
            EDGE_FEATURE_SCALE * non_loop_count / total_distance if total_distance else 0
        )
        for e in edges:
            for c in range(EDGE_FEATURE_COUNT):
                out[e, c] *= scale
    return endpoints, out
