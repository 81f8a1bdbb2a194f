"""The layer of Horn et al., "Topological Graph Neural Networks", 2022, with DeepSets."""

import numpy as np
import torch
from torch import Tensor, nn

from vgcn.nn.batch import Topology
from vgcn.nn.kernels.dense import linear
from vgcn.nn.kernels.memory import copy_to_device, promote_to_float32
from vgcn.nn.kernels.sparse import SparseAggregation
from vgcn.nn.layers.batch_norm import BatchNorm
from vgcn.nn.persistence import compute_persistence_pairs

FILTRATION_COUNT = 8
HIDDEN_CHANNELS = 32


class DeepSet(nn.Module):
    """``out_i = lin(x_i) - V mean_j(x_j)`` over the graph."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.lin = nn.Linear(in_channels, out_channels)
        self.mean = nn.Linear(in_channels, out_channels, bias=False)

    def forward(self, x: Tensor, topology: Topology) -> Tensor:
        means = self.lin.bias - self.mean(promote_to_float32(topology.graph_means.apply(x)))
        return linear(x, self.lin.weight) + topology.graph_broadcast.apply(means.to(x.dtype))


class TopologicalLayer(nn.Module):
    """Learns filtrations and embeds their persistence pairs.

    The outputs are new node features, from the connected components, and one vector per graph, from
    the cycles. The pairs are computed on the host, which synchronises a GPU.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.filtrations = nn.Sequential(
            nn.Linear(channels, HIDDEN_CHANNELS),
            nn.ReLU(),
            nn.Linear(HIDDEN_CHANNELS, FILTRATION_COUNT),
        )
        self.components = nn.Linear(2 * FILTRATION_COUNT, HIDDEN_CHANNELS)
        self.sets = nn.ModuleList(
            [DeepSet(HIDDEN_CHANNELS, HIDDEN_CHANNELS), DeepSet(HIDDEN_CHANNELS, channels)]
        )
        self.norm = BatchNorm(channels)
        self.cycles = nn.Linear(2 * FILTRATION_COUNT, HIDDEN_CHANNELS)
        self.mix = nn.Linear(HIDDEN_CHANNELS, HIDDEN_CHANNELS, bias=False)

    def forward(self, x: Tensor, topology: Topology) -> tuple[Tensor, Tensor]:
        values = self.filtrations(promote_to_float32(x))  # bfloat16 would cause many ties.
        deaths, cycles, sources = compute_persistence_pairs(
            values.float().numpy(force=True), topology
        )
        pairs = torch.stack([values, values.gather(0, copy_to_device(deaths, x.device))], 2)
        h = self.components(pairs.flatten(1)).relu().to(x.dtype)
        for layer in self.sets:
            h = layer(h, topology).relu()

        cycle_edges = np.flatnonzero(
            cycles.reshape(len(cycles), 2 * FILTRATION_COUNT).max(axis=1) >= 0
        )
        # Index -1, for no cycle in a filtration, selects the zero padding in row 0.
        padded = nn.functional.pad(values.repeat_interleave(2, 1), (0, 0, 1, 0))
        rows = padded.gather(0, copy_to_device(cycles[cycle_edges] + 1, x.device).flatten(1))
        graph_ids = topology.graph_means.targets[sources[cycle_edges]]
        weights = (1 / np.bincount(graph_ids)[graph_ids]).astype(np.float32)
        means = SparseAggregation(
            graph_ids,
            np.arange(len(graph_ids), dtype=np.int32),
            weights,
            (len(topology.node_offsets) - 1, len(graph_ids)),
        )
        return x + self.norm(h), self.mix(means.apply(self.cycles(rows).relu()))
