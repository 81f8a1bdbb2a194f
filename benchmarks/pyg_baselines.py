"""The baselines, written plainly in PyTorch Geometric. Their state dicts equal vgcn's.

PyG has no persistence and no WavePool, and its Graclus needs a compiled extra, so these use
vgcn's persistence pairs and clusters.
"""

from itertools import pairwise

import torch
from torch import nn
from torch.nn.functional import elu
from torch_geometric.data import Batch
from torch_geometric.nn import GCNConv, MessagePassing, global_add_pool, global_mean_pool, max_pool
from torch_geometric.utils import add_self_loops, scatter, softmax

from vgcn.nn.batch import as_batch
from vgcn.nn.clustering import cluster_graclus, cluster_quadtree_siblings
from vgcn.nn.persistence import compute_persistence_pairs
from vgcn.nn.pyramid import GraphLevel


def pool_clusters(data, h, cluster_nodes):
    parents, _ = cluster_nodes(GraphLevel.from_batch(as_batch(data)))
    batch = Batch(x=h, edge_index=data.edge_index, pos=data.pos, batch=data.batch)
    return max_pool(torch.from_numpy(parents).long(), batch)


class PairAttention(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.message, self.score = (
            nn.Linear(2 * in_channels, 2 * out_channels),
            nn.Linear(2 * in_channels, 2),
        )

    def forward(self, x, edge_index):
        z = torch.cat([x.index_select(0, nodes) for nodes in edge_index], 1)
        weights = softmax(self.score(z), edge_index[1], num_nodes=len(x))
        messages = weights[..., None] * self.message(z).relu_().view(len(z), 2, -1)
        return scatter(messages.flatten(1), edge_index[1], dim_size=len(x))


class HGNN(nn.Module):
    def __init__(self, feature_count, class_count):
        super().__init__()
        widths = [(feature_count, 32), (64, 64), (128, 64)]
        self.convs = nn.ModuleList(PairAttention(a, b) for a, b in widths)
        self.lin, self.head = nn.Linear(128, 32), nn.Linear(32, class_count)

    def forward(self, data):
        h, edge_index = data.x, data.edge_index
        for _ in range(2):
            edge_index, _ = add_self_loops(edge_index, num_nodes=len(h))
        for conv in self.convs:
            h = conv(h, edge_index)
        return self.head(self.lin(global_add_pool(h, data.batch)).relu())


class SpatialConv(MessagePassing):
    def __init__(self, in_channels, out_channels, filters):
        super().__init__()
        self.gates, self.lin = (
            nn.Linear(2, in_channels * filters),
            nn.Linear(in_channels * filters, out_channels),
        )

    def forward(self, x, data):
        edge_index, _ = add_self_loops(data.edge_index, num_nodes=len(x))
        return self.lin(self.propagate(edge_index, x=x, pos=data.pos))

    def message(self, x_j, pos_i, pos_j):
        gates = self.gates((pos_j - pos_i).to(x_j.dtype)).relu_()
        return (gates.view(*x_j.shape, -1) * x_j[..., None]).flatten(1)


class SGCN(nn.Module):
    def __init__(self, feature_count, class_count, colours, width=16, filters=64, dropout=0.3):
        super().__init__()
        self.colours = colours
        self.convs = nn.ModuleList(SpatialConv(a, width, filters) for a in (colours, width, width))
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(width, class_count)

    def forward(self, data):
        h = data.x[:, : self.colours]
        for conv in self.convs:
            data = pool_clusters(
                data, self.dropout(conv(h, data).relu()), lambda level: cluster_graclus(level, 0)
            )
            h = data.x
        return self.head(global_mean_pool(h, data.batch))


class DeepSet(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.lin, self.mean = (
            nn.Linear(in_channels, out_channels),
            nn.Linear(in_channels, out_channels, bias=False),
        )

    def forward(self, x, batch):
        return self.lin(x) - self.mean(global_mean_pool(x, batch)).index_select(0, batch)


class Topological(nn.Module):
    def __init__(self):
        super().__init__()
        self.filtrations = nn.Sequential(nn.Linear(146, 32), nn.ReLU(), nn.Linear(32, 8))
        self.components, self.cycles = nn.Linear(16, 32), nn.Linear(16, 32)
        self.sets = nn.ModuleList([DeepSet(32, 32), DeepSet(32, 146)])
        self.norm, self.mix = nn.BatchNorm1d(146), nn.Linear(32, 32, bias=False)

    def forward(self, x, data):
        f = self.filtrations(x)
        persistence_pairs = compute_persistence_pairs(
            f.detach().float().numpy(), as_batch(data).topology
        )
        deaths, cycles, edge_nodes = map(torch.from_numpy, persistence_pairs)
        h = self.components(torch.stack([f, f.gather(0, deaths)], 2).flatten(1)).relu()
        for layer in self.sets:
            h = layer(h, data.batch).relu()
        pairs = torch.stack([f.gather(0, cycles[..., k].clamp(min=0)) for k in range(2)], 2)
        closes_cycle = (cycles >= 0).flatten(1).any(1)
        cycle_features = self.cycles((pairs * (cycles >= 0)).flatten(1)[closes_cycle]).relu()
        means = global_mean_pool(
            cycle_features, data.batch[edge_nodes[closes_cycle]], data.num_graphs
        )
        return x + self.norm(h), self.mix(means)


class GCN4(nn.Module):
    def __init__(self, feature_count, class_count, topological=False):
        super().__init__()
        self.embedding, block_count = nn.Linear(feature_count, 146), 4 - topological
        self.convs = nn.ModuleList(
            GCNConv(146, 146, add_self_loops=False) for _ in range(block_count)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(146) for _ in range(block_count - 1))
        self.last_norm = nn.BatchNorm1d(146)
        self.topological = Topological() if topological else None
        self.lin1, self.lin2 = nn.Linear(146 + 32 * topological, 73), nn.Linear(73, 36)
        self.head = nn.Linear(36, class_count)

    def forward(self, data):
        h, cycles = self.embedding(data.x), []
        for index, norm in enumerate(self.norms):
            h = h + norm(self.convs[index](h, data.edge_index)).relu_()
            if self.topological and index == 0:
                h, *cycles = self.topological(h, data)
        h = global_mean_pool(h + self.last_norm(self.convs[-1](h, data.edge_index)), data.batch)
        return self.head(self.lin2(self.lin1(torch.cat([h, *cycles], 1)).relu()).relu())


class SplineConv(nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.weight = nn.Parameter(
            torch.randn(out_channels, 10 * in_channels) / (10 * in_channels) ** 0.5
        )
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x, data):
        j, i = data.edge_index
        offsets, graph_indices = data.pos[j] - data.pos[i], data.batch[i]
        max_offset = scatter(offsets.abs().amax(1), graph_indices, reduce="max")[
            graph_indices, None
        ]
        linear_basis = (1 - (1 + offsets / max_offset)[..., None].sub(torch.arange(3)).abs()).clamp(
            min=0
        )
        basis = (linear_basis[:, 1, :, None] * linear_basis[:, 0, None]).flatten(1)
        messages = (basis[..., None] * x.index_select(0, j)[:, None]).flatten(1)
        means = scatter(messages, i, dim_size=len(x), reduce="mean")
        return torch.cat([means, x], 1) @ self.weight.T + self.bias


class WaveMesh(nn.Module):
    def __init__(self, feature_count, class_count, colours, widths):
        super().__init__()
        self.colours = colours
        self.convs = nn.ModuleList(SplineConv(a, b) for a, b in pairwise([colours, *widths]))
        self.lin, self.dropout = nn.Linear(widths[-1], 2 * widths[-1]), nn.Dropout(0.5)
        self.head = nn.Linear(2 * widths[-1], class_count)

    def forward(self, data):
        h = data.x[:, : self.colours]
        for conv in self.convs:
            data = pool_clusters(data, elu(conv(h, data)), cluster_quadtree_siblings)
            h = data.x
        return self.head(self.dropout(elu(self.lin(global_mean_pool(h, data.batch)))))


BASELINES = {
    "hgnn": HGNN,
    "sgcn": SGCN,
    "sgcn-grid": SGCN,
    "gcn4": GCN4,
    "togl": lambda feature_count, class_count: GCN4(feature_count, class_count, topological=True),
    "wavemesh": WaveMesh,
}
