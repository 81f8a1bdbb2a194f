"""The spatial graph network of Danel et al., 2020."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from vgcn.nn.batch import AnyBatch, GraphBatch
from vgcn.nn.clustering import cluster_graclus
from vgcn.nn.kernels.pool import max_pool
from vgcn.nn.layers.spatial_conv import SpatialConv
from vgcn.nn.models.network import PaddableNetwork
from vgcn.nn.pyramid import GraphLevel

MAX_IMAGE_SIDE = 32  # In pixels. Positions in a larger image are scaled down to this size.


class SGCN(PaddableNetwork):
    """Three blocks of spatial convolution, ReLU, dropout and Graclus pooling, then a global mean.

    The defaults are those of the code of Danel et al., 2020. The input must have ``pos``.

    Args:
        features: The number of input features per node.
        classes: The number of classes.
        colours: The number of leading features that the network reads. 0 means all.
        width: The number of hidden features per node.
        filters: The number of gates per input channel of a convolution.
        dropout: The dropout probability after each convolution.

    Examples:
        >>> import numpy as np, vgcn
        >>> from vgcn.nn import SGCN, collate
        >>> graphs = vgcn.images_to_graphs(np.zeros((2, 8, 8), np.uint8), n_segments=4)
        >>> network = SGCN(graphs.num_features, 10)
        >>> network(collate(graphs, np.arange(2))).shape
        torch.Size([2, 10])
    """

    pooling_count = 3
    has_random_pooling = True

    def __init__(
        self,
        features: int,
        classes: int,
        colours: int = 0,
        *,
        width: int = 16,
        filters: int = 64,
        dropout: float = 0.3,
    ) -> None:
        super().__init__()
        self.input_count = colours or features
        self.convs = nn.ModuleList(
            SpatialConv(in_channels, width, filters)
            for in_channels in (self.input_count, width, width)
        )
        self.dropout, self.head = nn.Dropout(dropout), nn.Linear(width, classes)

    def build_level(self, batch: GraphBatch) -> GraphLevel:
        level = GraphLevel.from_batch(batch)
        scales = np.minimum(MAX_IMAGE_SIDE / level.extents.max(axis=1), 1, dtype=np.float32)
        pos = level.pos * scales.repeat(level.topology.node_counts)[:, None]
        return replace(level, pos=pos, cluster_nodes=self._match_nodes)

    def _match_nodes(self, level: GraphLevel) -> tuple[np.ndarray, np.ndarray]:
        return cluster_graclus(level, int(torch.randint(2**30, ())) if self.training else 0)

    def embed(self, batch: AnyBatch) -> Tensor:
        h, level = batch.x[:, : self.input_count].to(batch.dtype), self.get_level(batch)
        for conv in self.convs:
            h = self.dropout(conv(h, level).relu())
            level, members = level.pooled
            h = max_pool(h, members)
        return level.topology.graph_means.apply(h).to(batch.x.dtype)
