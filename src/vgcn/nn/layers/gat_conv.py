"""The graph attention layer."""

import math

import torch
from torch import Tensor, nn

from vgcn.nn.batch import AnyTopology, Topology, as_topology
from vgcn.nn.gpu_kernels.dispatch import can_use_gpu_kernels
from vgcn.nn.kernels.attention import LEAKY_RELU_SLOPE, FusedGraphAttention
from vgcn.nn.kernels.dense import linear
from vgcn.nn.kernels.memory import can_use_kernels, promote_to_float32
from vgcn.nn.layers.norm_relu import NormReLU


class GATConv(nn.Module):
    """Graph attention (Veličković et al., 2018), equivalent to PyG's default ``GATConv``.

    For each head, with h = W x, and j over the neighbours of i and i itself::

        out_i = bias + sum_j softmax_j(leaky_relu(att_src . h_j + att_dst . h_i)) h_j

    The state dict is compatible with PyG's.

    Args:
        in_channels: The number of input features per node.
        out_channels: The number of output features per node and head.
        heads: The number of attention heads, whose outputs are concatenated.

    Examples:
        >>> import torch
        >>> from vgcn.nn import GATConv
        >>> x, edge_index = torch.ones(3, 4), torch.tensor([[0, 1], [1, 2]])
        >>> GATConv(4, 8, heads=2)(x, edge_index).shape
        torch.Size([3, 16])
    """

    def __init__(self, in_channels: int, out_channels: int, heads: int = 1) -> None:
        super().__init__()
        self.heads, self.out_channels = heads, out_channels
        self.lin = nn.Linear(in_channels, heads * out_channels, bias=False)
        nn.init.xavier_uniform_(self.lin.weight)
        bound = math.sqrt(6 / (heads + out_channels))
        self.att_src = nn.Parameter(torch.empty(1, heads, out_channels).uniform_(-bound, bound))
        self.att_dst = nn.Parameter(torch.empty(1, heads, out_channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(heads * out_channels))

    def forward(
        self, x: Tensor, edges: AnyTopology | Tensor, norm: NormReLU | None = None
    ) -> Tensor:
        """Apply the layer.

        Args:
            x: Node features, of shape (nodes, in_channels).
            edges: PyG's ``edge_index``, of shape (2, edges), or a batch's ``topology``.
            norm: A layer to apply to the output. In inference, it is fused into the kernel.

        Returns:
            Node features, of shape (nodes, heads * out_channels).

        Raises:
            ValueError: If ``edges`` is malformed or does not match the rows of ``x``.

        Examples:
            >>> import torch
            >>> from vgcn.nn import GATConv
            >>> x, edge_index = torch.ones(3, 4), torch.tensor([[0, 1], [1, 2]])
            >>> GATConv(4, 8)(x, edge_index).shape
            torch.Size([3, 8])
        """
        topology = as_topology(edges, x)
        h = linear(x, self.lin.weight)
        if isinstance(topology, Topology) and can_use_kernels(h):
            affine = norm.fold_parameters() if norm and norm.num_features == h.shape[1] else None
            out = FusedGraphAttention.apply(
                h,
                self.att_src.float(),
                self.att_dst.float(),
                self.bias.float(),
                topology.csr_by_target,
                affine,
            )
            return norm(out) if norm and affine is None else out

        if can_use_gpu_kernels(h, topology):
            from vgcn.nn.gpu_kernels.attention import GraphAttention

            parameters = (p.float() for p in (self.att_src, self.att_dst, self.bias))
            out = GraphAttention.apply(h, *parameters, topology.get_neighbour_tensors(h.device))
        else:
            h = promote_to_float32(h).view(len(x), self.heads, self.out_channels)
            sources, targets, weights = self._compute_weights(h, topology)
            messages = weights[..., None] * h.index_select(0, sources)
            out = weights.new_zeros(h.shape).index_add_(0, targets, messages)
            out = (out.flatten(1) + self.bias).to(x.dtype)
        return norm(out, mask=topology.node_mask) if norm else out

    def attention(self, x: Tensor, edges: AnyTopology | Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the attention weight of each edge, including one self-loop per node.

        Args:
            x: Node features, of shape (nodes, in_channels).
            edges: PyG's ``edge_index``, of shape (2, edges), or a batch's ``topology``.

        Returns:
            The source indices, the target indices, and weights of shape (edges + nodes, heads).

        Raises:
            ValueError: If ``edges`` is malformed or does not match the rows of ``x``.

        Examples:
            >>> import torch
            >>> from vgcn.nn import GATConv
            >>> x, edge_index = torch.ones(3, 4), torch.tensor([[0, 1], [1, 2]])
            >>> GATConv(4, 8, heads=2).attention(x, edge_index)[2].shape
            torch.Size([5, 2])
        """
        h = promote_to_float32(linear(x, self.lin.weight)).view(
            len(x), self.heads, self.out_channels
        )
        return self._compute_weights(h, as_topology(edges, x))

    def _compute_weights(self, h: Tensor, topology: AnyTopology) -> tuple[Tensor, Tensor, Tensor]:
        sources, targets = topology.get_edge_tensors(h.device)
        # Unlike indexing, `index_select` has a backward pass that needs no sorting.
        scores = (h * self.att_src).sum(-1).index_select(0, sources)
        scores = scores + (h * self.att_dst).sum(-1).index_select(0, targets)
        logits = nn.functional.leaky_relu(scores, LEAKY_RELU_SLOPE)
        return sources, targets, compute_edge_softmax(logits, targets, len(h))


def compute_edge_softmax(logits: Tensor, targets: Tensor, node_count: int) -> Tensor:
    """Return the softmax of ``logits``, of shape (edges, heads), over each target's edges."""
    shape, rows = (node_count, logits.shape[1]), targets[:, None].long().expand_as(logits)
    max_logits = logits.new_full(shape, -math.inf).scatter_reduce_(0, rows, logits.detach(), "amax")
    weights = (logits - max_logits.index_select(0, targets)).exp()
    totals = logits.new_zeros(shape).index_add_(0, targets, weights)
    return weights / totals.index_select(0, targets)
