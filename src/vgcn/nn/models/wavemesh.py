"""SplineCNN with WavePool, for WaveMesh's superpixels (Vasudevan et al., 2023)."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from torch import Tensor, nn
from torch.nn.functional import elu

from vgcn.nn.batch import AnyBatch, GraphBatch
from vgcn.nn.clustering import cluster_quadtree_siblings
from vgcn.nn.kernels.pool import max_pool
from vgcn.nn.layers.spline_conv import SplineConv
from vgcn.nn.models.network import PaddableNetwork
from vgcn.nn.pyramid import GraphLevel


class WaveMesh(PaddableNetwork):
    """Blocks of spline convolution, ELU and WavePool, then a global mean and an MLP with dropout.

    This is the network of Vasudevan et al., 2023. The input must have ``pos``.

    Args:
        features: The number of input features per node.
        classes: The number of classes.
        colours: The number of leading features that the network reads. 0 means all.
        widths: The number of output features of each block.

    Examples:
        >>> import numpy as np, vgcn
        >>> from vgcn.nn import WaveMesh, collate
        >>> graphs = vgcn.images_to_graphs(np.zeros((2, 8, 8), np.uint8), n_segments=4)
        >>> network = WaveMesh(graphs.num_features, 10)
        >>> network(collate(graphs, np.arange(2))).shape
        torch.Size([2, 10])
    """

    def __init__(
        self, features: int, classes: int, colours: int = 0, widths: Sequence[int] = (32, 64)
    ) -> None:
        super().__init__()
        self.input_count = colours or features
        self.convs = nn.ModuleList(
            SplineConv(in_channels, out_channels)
            for in_channels, out_channels in pairwise([self.input_count, *widths])
        )
        self.lin, self.dropout = nn.Linear(widths[-1], 2 * widths[-1]), nn.Dropout(0.5)
        self.head = nn.Linear(2 * widths[-1], classes)
        self.pooling_count = len(widths)

    def build_level(self, batch: GraphBatch) -> GraphLevel:
        return replace(GraphLevel.from_batch(batch), cluster_nodes=cluster_quadtree_siblings)

    def embed(self, batch: AnyBatch) -> Tensor:
        h, level = batch.x[:, : self.input_count], self.get_level(batch)
        for conv in self.convs:
            coarser, members = level.pooled
            # ELU is monotonic, so it commutes with max pooling.
            h, level = elu(max_pool(conv(h, level), members)), coarser
        return self.dropout(elu(self.lin(level.topology.graph_means.apply(h))))
