"""The graph convolution layer."""

import torch
from torch import Tensor, nn

from vgcn.nn.batch import AnyTopology, as_topology


class GCNConv(nn.Module):
    """Graph convolution (Kipf and Welling, 2017), equivalent to PyG's default ``GCNConv``.

    With j over the neighbours of i and i itself, and degrees that count the self-loop::

        out_i = bias + sum_j W x_j / sqrt(degree_i degree_j)

    The layer maps (nodes, in_channels) to (nodes, out_channels). Its state dict is compatible with
    PyG's.

    Args:
        in_channels: The number of input features per node.
        out_channels: The number of output features per node.
        add_self_loops: Whether the sum and the degrees include the node itself.

    Examples:
        >>> import torch
        >>> from vgcn.nn import GCNConv
        >>> x, edge_index = torch.ones(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> GCNConv(4, 8)(x, edge_index).shape
        torch.Size([3, 8])
    """

    def __init__(self, in_channels: int, out_channels: int, *, add_self_loops: bool = True) -> None:
        super().__init__()
        self.add_self_loops = add_self_loops
        self.lin = nn.Linear(in_channels, out_channels, bias=False)
        nn.init.xavier_uniform_(self.lin.weight)
        self.bias = nn.Parameter(torch.zeros(out_channels))

    def forward(self, x: Tensor, edges: AnyTopology | Tensor) -> Tensor:
        topology = as_topology(edges, x)
        aggregation = (
            topology.normalised_adjacency
            if self.add_self_loops
            else topology.normalised_adjacency_without_loops
        )
        return aggregation.apply(x, self.lin.weight, self.bias)
