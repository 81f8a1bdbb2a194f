"""The network of the paper's Table 2."""

from torch import Tensor, nn

from vgcn.nn.batch import AnyBatch
from vgcn.nn.layers.gat_conv import GATConv
from vgcn.nn.layers.gcn_conv import GCNConv
from vgcn.nn.layers.norm_relu import NormReLU
from vgcn.nn.layers.readout import compute_graph_means
from vgcn.nn.models.network import PaddableNetwork

HEAD_COUNT = 2


class Table2(PaddableNetwork):
    """The paper's network: three graph layers with batch norm and ReLU, a global mean and an MLP.

    Args:
        features: The number of input features per node.
        classes: The number of classes.
        attention: Whether the layers are two-head `GATConv`, or `GCNConv` of the same widths.

    Examples:
        >>> import numpy as np, vgcn
        >>> from vgcn.nn import Table2, collate
        >>> graphs = vgcn.images_to_graphs(np.zeros((2, 8, 8), np.uint8), n_segments=4)
        >>> network = Table2(graphs.num_features, 10)
        >>> network(collate(graphs, np.arange(2))).shape
        torch.Size([2, 10])
    """

    def __init__(self, features: int, classes: int, *, attention: bool = True) -> None:
        super().__init__()
        widths = [(features, 64), (64, 128), (128, 128)]
        self.convs = nn.ModuleList(
            GATConv(in_channels, out_channels // HEAD_COUNT, HEAD_COUNT)
            if attention
            else GCNConv(in_channels, out_channels)
            for in_channels, out_channels in widths
        )
        self.norms = nn.ModuleList(NormReLU(out_channels) for _, out_channels in widths)
        self.lin1, self.norm = nn.Linear(128, 32), NormReLU(32)
        self.lin2, self.head = nn.Linear(32, 32), nn.Linear(32, classes)

    def embed(self, batch: AnyBatch) -> Tensor:
        h, topology = batch.x.to(batch.dtype), batch.topology
        for conv, norm in zip(self.convs, self.norms, strict=True):
            if isinstance(conv, GATConv):
                h = conv(h, topology, norm)
            else:
                h = norm(conv(h, topology), mask=topology.node_mask)
        h = compute_graph_means(h, topology).to(self.lin1.weight.dtype)
        return self.lin2(self.norm(self.lin1(h), mask=topology.graph_mask)).relu()
