"""The two-head superpixel GAT of Avelar et al., 2020."""

from torch import Tensor, nn

from vgcn.nn.batch import AnyBatch
from vgcn.nn.kernels.memory import copy_to_device
from vgcn.nn.layers.pair_attention import PairAttention
from vgcn.nn.models.network import PaddableNetwork

HEAD_COUNT = 2


class HGNN(PaddableNetwork):
    """Three two-head attention layers, global sum pooling and an MLP (Avelar et al., 2020).

    Args:
        features: The number of input features per node.
        classes: The number of classes.

    Examples:
        >>> import numpy as np, vgcn
        >>> from vgcn.nn import HGNN, collate
        >>> graphs = vgcn.images_to_graphs(np.zeros((2, 8, 8), np.uint8), n_segments=4)
        >>> network = HGNN(graphs.num_features, 10)
        >>> network(collate(graphs, np.arange(2))).shape
        torch.Size([2, 10])
    """

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        widths = [(features, 32), (64, 64), (128, 64)]
        self.convs = nn.ModuleList(
            PairAttention(in_channels, out_channels, HEAD_COUNT)
            for in_channels, out_channels in widths
        )
        self.lin, self.head = nn.Linear(128, 32), nn.Linear(32, classes)

    def embed(self, batch: AnyBatch) -> Tensor:
        h = batch.x
        for conv in self.convs:
            h = conv(h, batch.topology)
        node_counts = copy_to_device(batch.topology.node_counts, h.device)
        return self.lin(batch.topology.graph_means.apply(h) * node_counts[:, None]).relu()
