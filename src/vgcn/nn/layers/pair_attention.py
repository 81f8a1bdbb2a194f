"""The attention layer of Avelar et al., "Superpixel Image Classification with GATs", 2020."""

import math

import torch
from torch import Tensor, nn

from vgcn.nn.batch import AnyTopology, Topology, as_topology
from vgcn.nn.kernels.dense import linear
from vgcn.nn.kernels.memory import can_use_kernels, promote_to_float32
from vgcn.nn.kernels.pairs import SELF_LOOP_WEIGHT, FusedPairAttention
from vgcn.nn.layers.gat_conv import compute_edge_softmax


class PairAttention(nn.Module):
    """Attention whose messages and scores depend on both endpoints of an edge.

    For each head, with z = [x_j, x_i], and j over the neighbours of i and twice over i itself::

        out_i = sum_j softmax_j(score(z)) relu(message(z))

    The layer maps (nodes, in_channels) to (nodes, heads * out_channels).
    """

    def __init__(self, in_channels: int, out_channels: int, heads: int) -> None:
        super().__init__()
        self.message = nn.Linear(2 * in_channels, heads * out_channels)
        self.score = nn.Linear(2 * in_channels, heads)
        for layer in self.message, self.score:
            for head in layer.weight.detach().chunk(heads):
                nn.init.xavier_uniform_(head)

    def forward(self, x: Tensor, edges: AnyTopology | Tensor) -> Tensor:
        topology = as_topology(edges, x)
        h_source, h_target = (linear(x, weight) for weight in self.message.weight.chunk(2, 1))
        h_target.add_(self.message.bias)
        # The target's term and the bias cancel in the softmax. The bias is multiplied by zero
        # because DistributedDataParallel requires a gradient for every parameter.
        scores = linear(x, self.score.weight.chunk(2, 1)[0]) + 0 * self.score.bias
        if isinstance(topology, Topology) and can_use_kernels(x):
            return FusedPairAttention.apply(h_source, h_target, scores, topology.csr_by_target)

        sources, targets = topology.get_edge_tensors(x.device)
        h_source, h_target, scores = map(promote_to_float32, (h_source, h_target, scores))
        loop_logits = (sources == targets).to(scores.dtype)[:, None] * math.log(SELF_LOOP_WEIGHT)
        weights = compute_edge_softmax(
            scores.index_select(0, sources) + loop_logits, targets, len(x)
        )
        messages = h_source.index_select(0, sources) + h_target.index_select(0, targets)
        messages = messages.relu().view(*weights.shape, -1)
        return torch.zeros_like(h_source).index_add(
            0, targets, (weights[..., None] * messages).flatten(1)
        )
