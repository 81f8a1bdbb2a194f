"""A direction-aware graph convolution."""

import torch
from torch import Tensor, nn

from vgcn.nn.batch import GraphBatch, Topology, as_topology
from vgcn.nn.directions import DIRECTION_COUNT
from vgcn.nn.gpu_kernels.dispatch import can_use_gpu_kernels
from vgcn.nn.kernels.memory import copy_to_device
from vgcn.nn.pyramid import AnyLevel, GraphLevel


class GeoConv(nn.Module):
    """A graph convolution with one weight matrix for the node and one for each of four directions.

    For the directions d in left, right, above and below::

        out_i = W x_i + sum_d W_d sum_j c_ij x_j / max(1, sum_j c_ij)

    where c_ij is the squared cosine between d and the offset from i to its neighbour j.

    Args:
        in_channels: The number of input features per node.
        out_channels: The number of output features per node.

    Examples:
        >>> import torch
        >>> from vgcn.nn import GeoConv
        >>> x, edge_index = torch.ones(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> pos = torch.tensor([[0.0, 0], [1, 0], [1, 1]])
        >>> GeoConv(4, 8)(x, edge_index, pos).shape
        torch.Size([3, 8])
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        bound = (DIRECTION_COUNT * in_channels) ** -0.5
        weight = torch.empty(out_channels, DIRECTION_COUNT * in_channels).uniform_(-bound, bound)
        self.weight = nn.Parameter(weight)

    def forward(self, x: Tensor, edges: AnyLevel | Tensor, pos: Tensor | None = None) -> Tensor:
        """Apply the layer.

        Args:
            x: Node features, of shape (nodes, in_channels).
            edges: PyG's ``edge_index``, of shape (2, edges), or a ``GraphLevel``.
            pos: (x, y) positions, of shape (nodes, 2), required with an ``edge_index``. They
                receive no gradient.

        Returns:
            Node features, of shape (nodes, out_channels).

        Raises:
            ValueError: If ``edges`` is malformed, or ``pos`` is missing or not finite.

        Examples:
            >>> import torch
            >>> from vgcn.nn import GeoConv
            >>> x, edge_index = torch.ones(3, 4), torch.tensor([[0, 1], [1, 2]])
            >>> pos = torch.tensor([[0.0, 0], [1, 0], [1, 1]])
            >>> GeoConv(4, 2)(x, edge_index, pos).shape
            torch.Size([3, 2])
        """
        if isinstance(edges, Tensor):
            positions = None if pos is None else pos.float().numpy(force=True)
            topology = Topology.from_pyg(edges, len(x))
            edges = GraphLevel.from_batch(GraphBatch(x, positions, None, topology))
        if can_use_gpu_kernels(x, edges.topology):
            from vgcn.nn.gpu_kernels.directions import DirectionSums

            neighbours = as_topology(edges.topology, x).get_neighbour_tensors(x.device)
            sums = DirectionSums.apply(x, copy_to_device(edges.pos, x.device), neighbours)
            return nn.functional.linear(sums, self.weight.to(x.dtype))
        return edges.directions.apply(x, self.weight)
