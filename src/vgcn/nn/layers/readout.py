"""The global mean of each graph's nodes."""

from torch import Tensor

from vgcn.nn.batch import AnyTopology
from vgcn.nn.gpu_kernels.dispatch import can_use_gpu_kernels
from vgcn.nn.kernels.memory import copy_to_device


def compute_graph_means(x: Tensor, topology: AnyTopology) -> Tensor:
    """Return the mean of ``x`` over each graph, in the dtype of ``x`` or a wider one."""
    if can_use_gpu_kernels(x):
        from vgcn.nn.gpu_kernels.means import GraphMeans

        return GraphMeans.apply(x, copy_to_device(topology.node_offsets, x.device))
    return topology.graph_means.apply(x)
