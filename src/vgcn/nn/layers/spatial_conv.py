"""The layer of Danel et al., "Spatial Graph Convolutional Networks", 2020."""

import torch
from torch import Tensor, nn

from vgcn.nn.kernels.dense import linear
from vgcn.nn.kernels.gates import GatedAggregation
from vgcn.nn.kernels.memory import can_use_kernels, copy_to_device, promote_to_float32
from vgcn.nn.pyramid import AnyLevel, GraphLevel


class SpatialConv(nn.Module):
    """A convolution with ``filters`` position-dependent gates per input channel.

    With j over the neighbours of i and i itself::

        out_i = lin(flatten(sum_j relu(gates(pos_j - pos_i)) * x_j[:, None]))

    The layer maps (nodes, in_channels) to (nodes, out_channels).
    """

    def __init__(self, in_channels: int, out_channels: int, filters: int) -> None:
        super().__init__()
        self.gates = nn.Linear(2, in_channels * filters)
        self.lin = nn.Linear(in_channels * filters, out_channels)

    def forward(self, x: Tensor, level: AnyLevel) -> Tensor:
        dtype = x.dtype
        x = promote_to_float32(x)
        weight, channels = self.lin.weight, x.shape[1]
        if isinstance(level, GraphLevel) and can_use_kernels(x):
            # The kernel's layout is filter-major, so that a SIMD vector spans all channels.
            gates = torch.hstack([self.gates.weight, self.gates.bias[:, None]])
            filter_major_gates = gates.view(channels, -1, 3).permute(1, 2, 0)
            sums = GatedAggregation.apply(
                x, filter_major_gates, level.topology.csr_by_target, level.pos, dtype
            )
            weight = weight.view(len(weight), channels, -1).mT.flatten(1)
        else:
            offsets = copy_to_device(level.displacements, x.device)
            activations = linear(offsets.to(x.dtype), self.gates.weight) + self.gates.bias
            activations = activations.relu().view(len(offsets), channels, -1)
            sources, targets = level.topology.get_edge_tensors(x.device)
            messages = (activations * x.index_select(0, sources)[..., None]).flatten(1)
            sums = x.new_zeros(len(x), messages.shape[1]).index_add(0, targets, messages).to(dtype)
        return linear(sums, weight) + self.lin.bias.to(dtype)
