"""GCN-4 and GCN-3-TOGL-1, as in Horn et al., 2022."""

import torch
from torch import Tensor, nn

from vgcn.nn.batch import AnyBatch
from vgcn.nn.layers.batch_norm import BatchNorm
from vgcn.nn.layers.gcn_conv import GCNConv
from vgcn.nn.layers.norm_relu import NormReLU
from vgcn.nn.layers.topological import HIDDEN_CHANNELS, TopologicalLayer
from vgcn.nn.models.network import PaddableNetwork

WIDTH = 146


class GCN4(PaddableNetwork):
    """A linear embedding, four residual GCN blocks, global mean pooling and an MLP.

    Args:
        features: The number of input features per node.
        classes: The number of classes.
        topological: Whether a TOGL layer (Horn et al., 2022) replaces the second block.

    Examples:
        >>> import numpy as np, vgcn
        >>> from vgcn.nn import GCN4, collate
        >>> graphs = vgcn.images_to_graphs(np.zeros((2, 8, 8), np.uint8), n_segments=4)
        >>> network = GCN4(graphs.num_features, 10)
        >>> network(collate(graphs, np.arange(2))).shape
        torch.Size([2, 10])
    """

    def __init__(self, features: int, classes: int, *, topological: bool = False) -> None:
        super().__init__()
        block_count = 3 if topological else 4
        self.embedding = nn.Linear(features, WIDTH)
        self.convs = nn.ModuleList(
            GCNConv(WIDTH, WIDTH, add_self_loops=False) for _ in range(block_count)
        )
        self.norms = nn.ModuleList(NormReLU(WIDTH) for _ in range(block_count - 1))
        self.last_norm = BatchNorm(WIDTH)
        self.topological = TopologicalLayer(WIDTH) if topological else None
        self.is_paddable = not topological  # The host pairs the learned filtration values.
        self.lin1 = nn.Linear(WIDTH + HIDDEN_CHANNELS if topological else WIDTH, WIDTH // 2)
        self.lin2, self.head = nn.Linear(WIDTH // 2, WIDTH // 4), nn.Linear(WIDTH // 4, classes)

    def embed(self, batch: AnyBatch) -> Tensor:
        topology, cycle_features = batch.topology, []
        h = self.embedding(batch.x).to(batch.dtype)
        for block, (conv, norm) in enumerate(zip(self.convs, self.norms, strict=False)):
            h = norm(conv(h, topology), h, mask=topology.node_mask)
            if self.topological and block == 0:
                h, *cycle_features = self.topological(h, topology)
        h = topology.graph_means.apply(
            h + self.last_norm(self.convs[-1](h, topology), mask=topology.node_mask)
        )
        return self.lin2(
            self.lin1(torch.hstack([h.to(batch.x.dtype), *cycle_features])).relu()
        ).relu()
